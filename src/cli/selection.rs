//! The arguments that choose nodes: label selectors as `kubectl get -l` reads them, and taints as `kubectl taint` does.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::names;
use crate::api::{Operator, Requirement, Toleration};

/// Requirements on a node's labels, which must all hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector(pub Vec<Requirement>);

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // kubectl takes an empty selector for every node, but here an unset variable must not widen a removal.
        if text.trim().is_empty() {
            return Err("it is empty: write KEY=VALUE, or leave the flag out for every node".to_owned());
        }
        let mut is_in_set = false;
        let ends_requirement = |c: char| {
            is_in_set = c == '(' || is_in_set && c != ')';
            c == ',' && !is_in_set
        };
        text.split(ends_requirement).map(|part| requirement(part.trim())).collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(text: &str) -> Result<Requirement, String> {
    let build = |key: &str, operator, values: &[&str]| {
        let key = names::key(key.trim())?;
        let values = values.iter().map(|value| names::value(value.trim())).collect::<Result<_, _>>()?;
        Ok(Requirement { key, operator, values })
    };
    if let Some((head, set)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) {
        let values: Vec<_> = set.split(',').collect();
        return match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, "in"] => build(key, Operator::In, &values),
            [key, "notin"] => build(key, Operator::NotIn, &values),
            _ => Err("write a set as KEY in (A,B) or KEY notin (A,B)".to_owned()),
        };
    }
    // The longer signs come first, since they contain `=`.
    let signs =
        [("!=", Operator::NotIn), ("==", Operator::In), ("=", Operator::In), (">", Operator::Gt), ("<", Operator::Lt)];
    for (sign, operator) in signs {
        let Some((key, value)) = text.split_once(sign) else { continue };
        if matches!(operator, Operator::Gt | Operator::Lt) && value.trim().parse::<i64>().is_err() {
            return Err(format!("{sign} needs a whole number after it"));
        }
        return build(key, operator, &[value]);
    }
    match text.strip_prefix('!') {
        Some(key) => build(key, Operator::DoesNotExist, &[]),
        None => build(text, Operator::Exists, &[]),
    }
}

/// The selectors as a pod's `nodeSelector`, which is all that an ImagePull has.
pub fn labels(selectors: &[Selector]) -> Result<BTreeMap<String, String>, String> {
    let mut labels = BTreeMap::new();
    for Requirement { key, operator, values } in selectors.iter().flat_map(|selector| &selector.0) {
        let (Operator::In, [value]) = (operator, values.as_slice()) else {
            return Err(format!("an ImagePull chooses nodes only by KEY=VALUE, so give {key} one value, or use --for"));
        };
        if let Some(other) = labels.insert(key.clone(), value.clone()).filter(|other| other != value) {
            return Err(format!("no node can have both {key}={other} and {key}={value}"));
        }
    }
    Ok(labels)
}

/// Reads `KEY[=VALUE][:EFFECT]`. A part that is left out matches anything.
pub fn toleration(text: &str) -> Result<Toleration, String> {
    let text = text.trim();
    let (taint, effect) = match text.split_once(':') {
        None => (text, ""),
        Some(parts @ (_, "NoSchedule" | "PreferNoSchedule" | "NoExecute")) => parts,
        Some(_) => return Err("the effect must be NoSchedule, PreferNoSchedule or NoExecute".to_owned()),
    };
    let (key, operator, value) = match taint.split_once('=') {
        Some((key, value)) => (key, "Equal", value),
        None => (taint, "Exists", ""),
    };
    Ok(Toleration {
        key: names::key(key)?,
        operator: operator.to_owned(),
        value: names::value(value)?,
        effect: effect.to_owned(),
        ..Toleration::default()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn selectors_are_read_as_kubectl_reads_them() {
        let selector: Selector = "a=1, b==2,c!=,d in (1, 2),acme.io/e notin (3),f,!g,h>4,i<5".parse().unwrap();
        let expected = json!([
            {"key": "a", "operator": "In", "values": ["1"]},
            {"key": "b", "operator": "In", "values": ["2"]},
            {"key": "c", "operator": "NotIn", "values": [""]},
            {"key": "d", "operator": "In", "values": ["1", "2"]},
            {"key": "acme.io/e", "operator": "NotIn", "values": ["3"]},
            {"key": "f", "operator": "Exists"},
            {"key": "g", "operator": "DoesNotExist"},
            {"key": "h", "operator": "Gt", "values": ["4"]},
            {"key": "i", "operator": "Lt", "values": ["5"]},
        ]);
        assert_eq!(json!(selector.0), expected);
        for text in ["", "a=1,", "=1", "a=b=c", "a===b", "a b", "a in (1", "a of (1)", "a>b", "!a=1", "a/b/c", "a=-"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn tolerations_are_read_as_kubectl_writes_taints() {
        for (text, expected) in [
            ("gpu", json!({"key": "gpu", "operator": "Exists"})),
            ("gpu=true", json!({"key": "gpu", "operator": "Equal", "value": "true"})),
            ("acme.io/gpu:NoExecute", json!({"key": "acme.io/gpu", "operator": "Exists", "effect": "NoExecute"})),
            ("gpu=:NoSchedule", json!({"key": "gpu", "operator": "Equal", "effect": "NoSchedule"})),
        ] {
            assert_eq!(json!(toleration(text).unwrap()), expected);
        }
        for text in ["", "gpu:", "gpu:noschedule", "gpu:NoSchedule-", "=true", "a,b", "gpu=a b"] {
            assert!(toleration(text).is_err(), "{text}");
        }
    }
}
