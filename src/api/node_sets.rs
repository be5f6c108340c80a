//! Sets of nodes that stay small in a status: each node is a short hash of its UID, which makes 40 kB at 5,000 nodes.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_URL_SAFE, Engine};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{migrations, text};

/// The nodes that matched when a job started. A stranger that passed for one would take a member's place, and that
/// member would never be served, so each has 48 bits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Members(String);

impl Members {
    /// Names the form of the marks.
    const PREFIX: &str = "v2:";

    pub fn of<'a>(uids: impl Iterator<Item = &'a str>) -> Self {
        let mut marks: Vec<_> = uids.map(Self::mark).collect();
        marks.sort_unstable();
        Self(Self::PREFIX.to_owned() + &marks.concat())
    }

    pub fn contains(&self, uid: &str) -> bool {
        let Some(sorted) = self.0.strip_prefix(Self::PREFIX) else { return migrations::has_short_mark(&self.0, uid) };
        let (marks, _) = sorted.as_bytes().as_chunks::<8>();
        let mark = Self::mark(uid);
        marks.binary_search_by(|other| other.as_slice().cmp(mark.as_bytes())).is_ok()
    }

    fn mark(uid: &str) -> String {
        BASE64_URL_SAFE.encode(&Sha256::digest(uid)[..6])
    }
}

/// Nodes that are being paced, or counted. A stranger that passed for one would only wait longer, or miss one pull in
/// a million, so 32 bits are enough.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct NodeSet(BTreeSet<u32>);

impl NodeSet {
    /// In hex digits.
    const WIDTH: usize = 8;

    pub fn contains(&self, uid: &str) -> bool {
        !self.0.is_empty() && self.0.contains(&Self::mark(uid))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, uid: &str) {
        self.0.insert(Self::mark(uid));
    }

    /// Moves all nodes of `other` into this set.
    pub fn append(&mut self, other: &mut Self) {
        self.0.append(&mut other.0);
    }

    /// Roughly how many bytes it holds on the heap.
    pub fn heap_bytes(&self) -> usize {
        self.0.len() * 8
    }

    fn mark(uid: &str) -> u32 {
        u32::from_str_radix(&text::digest(&[uid], Self::WIDTH), 16).unwrap_or_default()
    }
}

impl<'a> FromIterator<&'a str> for NodeSet {
    fn from_iter<I: IntoIterator<Item = &'a str>>(uids: I) -> Self {
        Self(uids.into_iter().map(Self::mark).collect())
    }
}

impl From<String> for NodeSet {
    fn from(packed: String) -> Self {
        let mark = |digits| u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        Self(packed.as_bytes().chunks(Self::WIDTH).filter_map(mark).collect())
    }
}

impl From<NodeSet> for String {
    fn from(set: NodeSet) -> Self {
        set.0.into_iter().map(|mark| format!("{mark:08x}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_is_stored_as_sorted_hashes() {
        let stored = String::from(NodeSet::from_iter(["a", "b"]));
        assert_eq!(stored, text::digest(&["b"], 8) + &text::digest(&["a"], 8));
        assert_eq!(["a", "b", "c"].map(|uid| NodeSet::from(stored.clone()).contains(uid)), [true, true, false]);
    }

    #[test]
    fn members_are_read_in_each_form_that_was_ever_stored() {
        for stored in ["1e57bffe9a", "v2:PiPoFgA5ypeBEsob"] {
            let members = Members(stored.to_owned());
            assert_eq!(["a", "b", "c"].map(|uid| members.contains(uid)), [true, true, false], "{stored}");
        }
        assert_eq!(Members::of(["a", "b"].into_iter()).0, "v2:PiPoFgA5ypeBEsob");
    }
}
