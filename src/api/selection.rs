//! The fields that choose nodes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::{bounded_list, some_nodes};

/// The fields that choose nodes. A node must meet all that are set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct NodeChoice {
    /// Labels that a node must have. Without any of the three node fields, every node is chosen.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    pub node_selector: BTreeMap<String, String>,
    /// Terms as in a pod's required node affinity. A node must meet at least one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), transform = some_nodes)]
    pub node_selector_terms: Vec<Term>,
    /// The only nodes to consider, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(length(min = 1, max = 253)), transform = bounded_list, transform = some_nodes)]
    pub node_names: Vec<String>,
}

/// One alternative of a node selector, as in a pod's node affinity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Term {
    /// Requirements on labels. All must hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub match_expressions: Vec<Requirement>,
    /// Requirements on `metadata.name`. All must hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), extend("x-kubernetes-validations" = [{
        "rule": "self.all(field, field.key == 'metadata.name')",
        "message": "the only field that can be matched is metadata.name"
    }]))]
    pub match_fields: Vec<Requirement>,
}

/// One condition on a node's label or field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.operator in ['Exists', 'DoesNotExist'] ? !has(self.values) || size(self.values) == 0 : \
        has(self.values) && (self.operator in ['Gt', 'Lt'] ? size(self.values) == 1 : size(self.values) > 0)",
    "message": "In and NotIn need values, Gt and Lt need exactly one, Exists and DoesNotExist take none"
}]))]
#[schemars(description = "")]
pub struct Requirement {
    /// The label or field.
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    /// How it is compared with `values`.
    pub operator: Operator,
    /// What it is compared with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(length(max = 253)), transform = bounded_list)]
    pub values: Vec<String>,
}

/// How a requirement compares a label with its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

impl From<&Term> for NodeSelectorTerm {
    fn from(term: &Term) -> Self {
        let convert = |all: &[Requirement]| (!all.is_empty()).then(|| all.iter().map(Into::into).collect());
        Self { match_expressions: convert(&term.match_expressions), match_fields: convert(&term.match_fields) }
    }
}

impl From<&Requirement> for NodeSelectorRequirement {
    fn from(Requirement { key, operator, values }: &Requirement) -> Self {
        let operator = match operator {
            Operator::In => "In",
            Operator::NotIn => "NotIn",
            Operator::Exists => "Exists",
            Operator::DoesNotExist => "DoesNotExist",
            Operator::Gt => "Gt",
            Operator::Lt => "Lt",
        };
        Self { key: key.clone(), operator: operator.to_owned(), values: (!values.is_empty()).then(|| values.clone()) }
    }
}

/// A toleration of a pod. An empty field was not set.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(description = "")]
pub struct Toleration {
    /// The taint's key. With the operator `Exists`, an empty key stands for every taint.
    #[serde(skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 317))]
    pub key: String,
    /// `Equal`, which is the default, or `Exists`.
    #[serde(skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 6), regex(pattern = "^(Equal|Exists)?$"))]
    pub operator: String,
    /// The taint's value, for `Equal`.
    #[serde(skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 63))]
    pub value: String,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`. If it is empty, every effect is tolerated.
    #[serde(skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 16), regex(pattern = "^(NoSchedule|PreferNoSchedule|NoExecute)?$"))]
    pub effect: String,
    /// It has no effect on a pull. It is accepted so that a pod's tolerations can be copied as they are.
    #[serde(rename = "tolerationSeconds", skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

impl Toleration {
    /// Tolerates a `NoSchedule` taint of this key, whatever its value.
    pub fn of_no_schedule(key: &str) -> Self {
        Self { key: key.to_owned(), operator: "Exists".to_owned(), effect: "NoSchedule".to_owned(), ..Self::default() }
    }
}

impl From<Toleration> for k8s_openapi::api::core::v1::Toleration {
    fn from(Toleration { key, operator, value, effect, .. }: Toleration) -> Self {
        let (key, operator, value, effect) = (Some(key), Some(operator), Some(value), Some(effect));
        Self { key, operator, value, effect, toleration_seconds: None }
    }
}
