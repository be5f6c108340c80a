//! The rules in an Order that protect images from removal.

use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::image::{Pattern, Stored};

/// Images that must stay, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub reason: String,
    /// `InUse` or `Kept`.
    pub outcome: Outcome,
    pub matchers: Vec<Matcher>,
}

impl Rule {
    pub fn keep(reason: impl Into<String>, patterns: impl IntoIterator<Item = Pattern>) -> Self {
        let mut matchers: Vec<_> = patterns.into_iter().map(Matcher::Pattern).collect();
        matchers.sort();
        matchers.dedup();
        Self { reason: reason.into(), outcome: Outcome::Kept, matchers }
    }

    pub fn covers(&self, image: &Stored) -> bool {
        self.matchers.iter().any(|matcher| matcher.matches(image))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Matcher {
    Pattern(Pattern),
    /// The ID, a name or a bare digest is exactly this text.
    Equals(String),
    /// The ID, a name or a bare digest starts with this text.
    Prefix(String),
}

impl Matcher {
    fn matches(&self, image: &Stored) -> bool {
        let mut texts = image.names().chain(image.bare_digests()).chain([image.id.as_str()]);
        match self {
            Self::Pattern(pattern) => pattern.matches(image),
            Self::Equals(wanted) => texts.any(|text| text == wanted),
            Self::Prefix(prefix) => texts.any(|text| text.starts_with(prefix)),
        }
    }
}
