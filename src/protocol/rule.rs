//! The rules in an Order that protect images from removal.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Outcome;
use crate::image::{Name, Pattern, StoredImage};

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

    /// A rule for the images that have these hashes.
    pub fn hashed(reason: impl Into<String>, outcome: Outcome, hashes: BTreeSet<ImageHash>) -> Self {
        let matchers = if hashes.is_empty() { Vec::new() } else { vec![Matcher::Hashes(hashes)] };
        Self { reason: reason.into(), outcome, matchers }
    }

    pub fn covers(&self, image: &StoredImage) -> bool {
        self.matchers.iter().any(|matcher| matcher.matches(image))
    }
}

/// One way for a rule to name images.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Matcher {
    Pattern(Pattern),
    /// The ID, a name or a bare digest is exactly this text.
    Equals(String),
    /// The ID, a name or a bare digest starts with this text.
    Prefix(String),
    /// The ID, a name or a digest has one of these hashes. Tenants' images take this form, so that no text of theirs
    /// is in an Order.
    Hashes(BTreeSet<ImageHash>),
}

impl Matcher {
    fn matches(&self, image: &StoredImage) -> bool {
        let mut texts = image.names().chain(image.bare_digests()).chain([image.id.as_str()]);
        match self {
            Self::Pattern(pattern) => pattern.matches(image),
            Self::Equals(wanted) => texts.any(|text| text == wanted),
            Self::Prefix(prefix) => texts.any(|text| text.starts_with(prefix)),
            Self::Hashes(hashes) => ImageHash::all_of(image).any(|hash| hashes.contains(&hash)),
        }
    }
}

/// Stands for one image in 16 hex digits, however long its name is. A collision only keeps one image too many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ImageHash(u64);

impl ImageHash {
    /// The hash of the image that a pod names. Malformed text has a hash too, which no image has.
    pub fn of_reference(text: &str) -> Self {
        let name = Name::split(text);
        match name.digest {
            // A digest is the same content under any repository.
            Some(digest) => Self::of(digest),
            None if text.starts_with("sha256:") => Self::of(text),
            None => Self::of_tag(&name, name.tag.unwrap_or("latest")),
        }
    }

    /// The hash of every reference that leads to an image on a node.
    fn all_of(image: &StoredImage) -> impl Iterator<Item = Self> {
        let by_name = image.names().map(Name::split).flat_map(|name| {
            let by_tag = name.tag.map(|tag| Self::of_tag(&name, tag));
            by_tag.into_iter().chain(name.digest.map(Self::of))
        });
        by_name.chain([Self::of(&image.id)])
    }

    fn of_tag(name: &Name<'_>, tag: &str) -> Self {
        Self::of(&format!("{}/{}:{tag}", name.host.to_ascii_lowercase(), name.path))
    }

    fn of(text: &str) -> Self {
        Self(Sha256::digest(text).iter().take(8).fold(0, |hash, byte| (hash << 8) | u64::from(*byte)))
    }
}

impl TryFrom<String> for ImageHash {
    type Error = std::num::ParseIntError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&hex, 16).map(Self)
    }
}

impl From<ImageHash> for String {
    fn from(hash: ImageHash) -> Self {
        format!("{:016x}", hash.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, stored};

    #[test]
    fn a_hash_is_the_start_of_the_complete_names_sha256() {
        assert_eq!(String::from(ImageHash::of_reference("nginx")), "86cee2c10898a48f");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_hash_covers_the_image_that_a_reference_names_and_no_other(
            wanted in r"(docker\.io/|A\.io/|a\.io/)?[ab](:[12])?(@sha256:(01){32})?|sha256:(01){32}",
            name in r"(docker\.io/library|a\.io)/[ab](:[12]|:latest|@sha256:(01){32}|@sha256:(02){32})",
            id in 1..3u8,
        ) {
            let image = stored(id, &[&name]);
            let matcher = Matcher::Hashes([ImageHash::of_reference(&wanted)].into());
            prop_assert_eq!(matcher.matches(&image), Pattern::exactly(&wanted).unwrap().matches(&image));
        }
    }
}
