//! Status conditions.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Reason, text, whole_seconds};

/// Whether a condition holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    #[default]
    Unknown,
}

impl From<bool> for ConditionStatus {
    fn from(value: bool) -> Self {
        if value { Self::True } else { Self::False }
    }
}

/// One status condition, as Kubernetes' `metav1.Condition`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Condition {
    /// What the condition is about.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// The cause, as one word that programs can match.
    pub reason: String,
    /// The cause, for people.
    pub message: String,
    /// When `status` last changed.
    pub last_transition_time: Timestamp,
    /// The `metadata.generation` that was judged.
    #[serde(default)]
    pub observed_generation: Option<i64>,
}

impl Condition {
    pub fn because(&self, reason: Reason) -> bool {
        self.reason == reason.as_str()
    }
}

/// An object's status conditions, at most one of each type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
pub struct Conditions(#[serde(deserialize_with = "super::meta::without_spare_room")] Vec<Condition>);

impl FromIterator<Condition> for Conditions {
    fn from_iter<I: IntoIterator<Item = Condition>>(conditions: I) -> Self {
        Self(conditions.into_iter().collect())
    }
}

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    pub fn is_true(&self, kind: &str) -> bool {
        self.get(kind).is_some_and(|condition| condition.status == ConditionStatus::True)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Only these kinds: to apply another manager's condition would take it over.
    pub fn only(&self, kinds: &[&str]) -> Self {
        Self(self.0.iter().filter(|condition| kinds.contains(&condition.kind.as_str())).cloned().collect())
    }

    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.kind != kind);
    }

    /// Returns whether the status or the reason changed, which is when an Event is due.
    pub fn set(
        &mut self,
        kind: &str,
        (status, reason, message): (impl Into<ConditionStatus>, Reason, &str),
        generation: i64,
        now: Timestamp,
    ) -> bool {
        let status = status.into();
        let unchanged = self.get(kind).filter(|old| old.status == status);
        let is_news = !unchanged.is_some_and(|old| old.because(reason));
        let condition = Condition {
            kind: kind.to_owned(),
            status,
            reason: reason.to_string(),
            message: text::clip(message, 2048),
            last_transition_time: unchanged.map_or(whole_seconds(now), |old| old.last_transition_time),
            observed_generation: Some(generation),
        };
        match self.0.iter_mut().find(|old| old.kind == kind) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
        is_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let mut conditions = Conditions::default();
        assert!(conditions.set("Ready", (false, Reason::Running, "a"), 1, at(1)));
        assert!(!conditions.set("Ready", (false, Reason::Running, "b"), 1, at(2)));
        assert!(conditions.set("Ready", (false, Reason::Paused, "c"), 2, at(3)));
        assert_eq!(conditions.get("Ready").unwrap().last_transition_time, at(1));
        assert!(conditions.set("Ready", (true, Reason::Paused, "c"), 2, at(4)));
        assert_eq!(conditions.get("Ready").unwrap().last_transition_time, at(4));
    }
}
