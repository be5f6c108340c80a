//! Exclusion lists: ConfigMaps of images that no job may remove. Pure.

use serde::Deserialize;

use super::{ConfigMap, trim};
use crate::api::{Meta, text};
use crate::image::go_json::Members;
use crate::protocol::{Matcher, Rule};

/// ConfigMaps with this label are watched whatever its value, so that a value which is nearly right is noticed.
pub const LABEL: &str = "eraser.sh/exclude.list";
const SHAPE: &str = r#"write it like {"excluded": ["docker.io/library/alpine:*"]}"#;

/// A ConfigMap that has the [`LABEL`].
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "ConfigMap")]
pub struct ExclusionList {
    pub metadata: Meta,
    /// What it protects, or why the list cannot be read.
    pub rule: Result<Rule, String>,
    /// What is in it but protects nothing, or may not mean what its author thinks.
    pub warnings: Vec<String>,
}

/// What a ConfigMap, or one file of it, holds.
#[derive(Default)]
struct Contents {
    entries: Vec<String>,
    warnings: Vec<String>,
}

impl ExclusionList {
    /// Eraser takes no other spelling of the label, so a scanner that was written for it is shown only these.
    pub fn is_labelled_as_in_eraser(&self) -> bool {
        self.metadata.labels.get(LABEL) == Some("true")
    }
}

impl From<ConfigMap> for ExclusionList {
    fn from(map: ConfigMap) -> Self {
        let name = map.metadata.key();
        let Contents { entries, mut warnings } = match contents(&map) {
            Ok(contents) => contents,
            Err(cause) => {
                let rule = Err(format!("the exclusion list {name} cannot be read: {cause}"));
                return Self { metadata: map.metadata, rule, warnings: Vec::new() };
            }
        };
        let is_idle = |entry: &&String| matches!(matchers(entry)[..], [Matcher::Equals(_)]);
        let idle = text::some_of(entries.iter().filter(is_idle).map(|entry| format!("{entry:?}")));
        if !idle.is_empty() {
            warnings.push(format!("No image can match {idle}"));
        }
        let rule = Rule {
            matchers: entries.iter().flat_map(|entry| matchers(entry)).collect(),
            ..Rule::keep(format!("the exclusion list {name} protects it"), [])
        };
        Self { metadata: map.metadata, rule: Ok(rule), warnings }
    }
}

/// Eraser's own reading of an entry, and ours too: a short name removes an image here, so it must also protect one.
fn matchers(entry: &str) -> Vec<Matcher> {
    let before = |mark: char| Matcher::Prefix(entry.split(mark).next().unwrap_or_default().to_owned());
    let erasers = match entry {
        _ if entry.ends_with("/*") => before('*'),
        _ if entry.ends_with(":*") => before(':'),
        _ => Matcher::Equals(entry.to_owned()),
    };
    [erasers].into_iter().chain(entry.parse().ok().map(Matcher::Pattern)).collect()
}

fn contents(map: &ConfigMap) -> Result<Contents, String> {
    let mut all = Contents::default();
    match map.metadata.labels.get(LABEL).unwrap_or_default() {
        off if off.eq_ignore_ascii_case("false") => return Ok(all),
        on if on.eq_ignore_ascii_case("true") => {}
        // Keeping too much can be undone, and removing too much cannot.
        other => {
            all.warnings.push(format!("The label {LABEL} is {other:?}, which counts as true: write true or false"))
        }
    }
    let is_json = |key: &str| key.to_ascii_lowercase().ends_with(".json");
    if !map.files().any(|(key, _)| is_json(key)) {
        return Err("none of its keys ends in .json".to_owned());
    }
    for (key, text) in map.files() {
        match text.and_then(|text| file_contents(&text)) {
            Ok(file) => {
                all.entries.extend(file.entries);
                all.warnings.extend(file.warnings.iter().map(|warning| format!("{key}: {warning}")));
            }
            Err(cause) if is_json(key) => return Err(format!("{key}: {cause}")),
            // It may be a note, and not a list at all, so it does not stop removal.
            Err(cause) => all.warnings.push(format!("{key} protects nothing: {cause}")),
        }
    }
    Ok(all)
}

/// Every `excluded` counts, in any case of letters, where Eraser would keep only the last.
fn file_contents(json: &str) -> Result<Contents, String> {
    let json = json.trim_start_matches('\u{feff}');
    // This names a mistake, such as a trailing comma, more exactly than the parser of members does.
    serde_json::from_str::<serde_json::Value>(json).map_err(|error| format!("not JSON: {error}"))?;
    let members = Members::parse(json).map_err(|_| format!("it is not an object: {SHAPE}"))?;
    let (lists, others): (Vec<_>, Vec<_>) =
        members.0.iter().partition(|(key, _)| trim(key).eq_ignore_ascii_case("excluded"));
    if let Some((other, _)) = others.first().filter(|_| lists.is_empty()) {
        return Err(format!("it has {other:?}, but no \"excluded\": {SHAPE}"));
    }
    let mut entries = Vec::new();
    for (key, list) in lists {
        let items: Option<Vec<Option<String>>> =
            serde_json::from_str(list.get()).map_err(|_| format!("{key:?} is not a list of strings: {SHAPE}"))?;
        let items = items.iter().flatten().flatten().map(|entry| trim(entry));
        entries.extend(items.filter(|entry| !entry.is_empty()).map(str::to_owned));
    }
    let stray_lists = others.iter().filter(|(_, value)| value.get().starts_with(['[', '{']));
    let warnings = stray_lists.map(|(key, _)| format!("{key:?} protects nothing, since only \"excluded\" is read"));
    Ok(Contents { entries, warnings: warnings.collect() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{from_json, hash, seeded, stored};

    fn labelled(value: &str, data: Value) -> ExclusionList {
        from_json(json!({"metadata": {"name": "base", "namespace": "ns", "labels": {LABEL: value}}, "data": data}))
    }

    fn list(data: Value) -> ExclusionList {
        labelled("true", data)
    }

    fn of(entries: &[&str]) -> ExclusionList {
        list(json!({"a.json": json!({"excluded": entries}).to_string()}))
    }

    #[test]
    fn protects_by_erasers_rule_and_by_ours() {
        let by_digest = format!("a.io/app@{}", hash(7));
        for (entry, name, expected) in [
            ("docker.io/library/*", "docker.io/library/nginx:1", true),
            ("docker.io/library/*", "docker.io/acme/nginx:1", false),
            ("a.io/app:*", "a.io/app2:1", true),
            ("host:5000/a:*", "host:5000/b:1", true),
            ("a.io/*/app/*", "a.io/other:1", true),
            ("a.io/app:1", "a.io/app:10", false),
            (&hash(1), "a.io/app:1", true),
            (&hash(7), &by_digest, true),
            ("nginx", "docker.io/library/nginx:latest", true),
            ("nginx:*", "docker.io/library/nginx:1", true),
            ("a.io/app:pr-*", "a.io/app:pr-1", true),
        ] {
            assert_eq!(of(&[entry]).rule.unwrap().covers(&stored(1, &[name])), expected, "{entry} {name}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for data in [
            json!({"a.json": "\u{feff}{\r\n \"excluded\": [\r\n\"a:*\",\r\n\"b\"]\r\n}\r\n"}),
            json!({"a.json": r#"{"excluded": [" a:* ", "", null, " ", "b\r\u00a0"]}"#}),
            json!({"A.JSON": r#"{"Excluded": ["a:*", "b"], "comment": 1}"#}),
            json!({"a.json": r#"{"excluded": ["a:*"], "excluded": ["b"], "excluded": null}"#}),
            json!({"a.json": r#"{"excluded": ["a:*"]}"#, "more": r#"{"excluded": ["b"]}"#}),
            json!({"0.json": "{}", "1.json": r#"{"excluded": ["a:*"]}"#, "2.json": r#"{"excluded": ["b"]}"#}),
        ] {
            assert_eq!(list(data.clone()), of(&["a:*", "b"]), "{data}");
        }
    }

    #[test]
    fn an_unreadable_list_says_which_and_why() {
        for (data, cause) in [
            (json!({"list.txt": "{}"}), "none of its keys ends in .json"),
            (
                json!({"a.json": "{}", "b.json": "{\"excluded\": [\"a\",\n]}"}),
                "b.json: not JSON: trailing comma at line 2",
            ),
            (json!({"a.json": ""}), "a.json: not JSON"),
            (json!({"a.json": r#"["a"]"#}), "a.json: it is not an object"),
            (json!({"a.json": r#"{"exclude": ["a"]}"#}), "a.json: it has \"exclude\", but no \"excluded\""),
            (json!({"a.json": r#"{"excluded": "a"}"#}), "a.json: \"excluded\" is not a list of strings"),
        ] {
            let error = list(data).rule.unwrap_err();
            assert!(error.starts_with(&format!("the exclusion list ns/base cannot be read: {cause}")), "{error}");
        }
        let binary = |encoded| from_json::<ExclusionList>(json!({"binaryData": {"a.json": encoded}})).rule;
        assert!(binary("//57AH0A").unwrap_err().ends_with("a.json: it is not UTF-8: save it as UTF-8"));
        assert_eq!(binary("eyJleGNsdWRlZCI6WyJhIl19").unwrap().matchers, matchers("a"));
    }

    #[test]
    fn an_entry_that_can_match_nothing_is_pointed_out() {
        assert_eq!(of(&["a, b", "a", "A/*", "sha256:abc"]).warnings, [r#"No image can match "a, b", "sha256:abc""#]);
    }

    #[test]
    fn only_the_label_false_turns_a_list_off() {
        for (value, protects, warnings) in [
            ("True", true, 0),
            ("yes", true, 1),
            ("", true, 1),
            ("no", true, 1),
            ("false", false, 0),
            ("False", false, 0),
        ] {
            let list = labelled(value, json!({"a.json": r#"{"excluded": ["a.io/b:1"]}"#}));
            assert!(!list.is_labelled_as_in_eraser());
            let covers = list.rule.unwrap().covers(&stored(1, &["a.io/b:1"]));
            assert_eq!((covers, list.warnings.len()), (protects, warnings), "{value}");
        }
    }

    #[test]
    fn what_is_not_read_is_named_and_the_rest_protects() {
        for (data, warning) in [
            (
                json!({"a.json": r#"{"excluded": ["a"]}"#, "b.yaml": "excluded: [b]"}),
                "b.yaml protects nothing: not JSON",
            ),
            (json!({"a.json": r#"{"excluded": ["a"], "exclude": ["b"]}"#}), r#"a.json: "exclude" protects nothing"#),
        ] {
            let list = list(data);
            assert_eq!(list.rule, of(&["a"]).rule);
            assert!(matches!(&list.warnings[..], [only] if only.starts_with(warning)), "{:?}", list.warnings);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_eraser_excludes_is_excluded(
            name in r"(a\.io|h:5)/[ab]{1,2}(/[ab])?:[12]",
            shared in 0..14usize,
            ending in r"|/\*|:\*|\*/x/\*|:9/x:\*",
        ) {
            let entry = format!("{}{ending}", &name[..shared.min(name.len())]);
            let starts_as = |mark| entry.find(mark).is_some_and(|end| name.starts_with(&entry[..end]));
            let erasers = entry == name || entry.ends_with("/*") && starts_as('*') || entry.ends_with(":*") && starts_as(':');
            prop_assert!(!erasers || of(&[&entry]).rule.unwrap().covers(&stored(1, &["other.io/alias:1", &name])));
        }
    }
}
