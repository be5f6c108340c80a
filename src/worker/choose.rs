//! Which images go, and why the others stay. Pure.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use jiff::Timestamp;

pub use super::usage::{InUse, Mentions};
use crate::image::{Name, Pattern, StoredImage};
use crate::protocol::{FROM_NO_REGISTRY, Item, Outcome, Selection, Verdict, short_id};

/// The images on a node, with what is needed to choose among them.
#[derive(Debug, Default)]
pub struct NodeImages {
    pub images: Vec<StoredImage>,
    pub pinned: HashSet<String>,
    pub in_use: InUse,
    /// The IDs of the images that came from no registry, and so could not be pulled again.
    pub local: HashSet<String>,
    /// By ID. Needed for `keepNewest` alone.
    pub built: HashMap<String, Timestamp>,
    /// The IDs that several artifacts share, each of which is an entry of `images` and can be removed by itself.
    pub split_artifacts: HashSet<String>,
    /// The IDs that several artifacts share, where the runtime can only remove them together.
    pub joined_artifacts: HashSet<String>,
}

/// The images that a selection matches, split into those that go and those that stay.
#[derive(Debug, Default)]
pub struct Choice<'a> {
    /// With the reason for each; the longest unused first.
    pub to_remove: Vec<(&'a StoredImage, String)>,
    /// The same for those that workloads refer to, which go only if the others do not free enough of a full disk.
    pub last_resort: Vec<(&'a StoredImage, String)>,
    /// Images that match, and stay.
    pub spared: Vec<Item>,
}

pub fn item(image: &StoredImage, outcome: Outcome, why: impl Into<String>) -> Item {
    let mut item =
        Item { id: image.id.clone(), bytes: image.bytes, why: why.into(), ..Item::new(image.title(), outcome) };
    if matches!(outcome, Outcome::Removed | Outcome::WouldRemove) {
        item.other_tags = image.tags.iter().filter(|tag| **tag != item.image).cloned().collect();
        item.other_tags.sort();
    }
    if !item.other_tags.is_empty() {
        item.why = format!("{}; also tagged {}", item.why, item.other_tags.join(", "));
    }
    item
}

pub fn choose<'a>(
    node: &'a NodeImages,
    selection: &Selection,
    verdicts: Option<&BTreeMap<String, Verdict>>,
) -> Choice<'a> {
    let last_active =
        |image: &StoredImage| selection.last_active.get(short_id(&image.id)).copied().unwrap_or(Timestamp::MAX);
    let newest = newest(node, selection.keep_newest as usize);
    let matching = |image: &StoredImage, is_wanted: fn(&Pattern) -> bool| {
        selection.remove.iter().find(|pattern| is_wanted(pattern) && pattern.matches(image))
    };
    let referenced = |image: &StoredImage| {
        let is_named = || matching(image, |pattern| !pattern.has_wildcard()).is_some();
        selection.referenced.as_ref().filter(|it| it.rule.covers(image) && (it.even_if_named || !is_named()))
    };
    let protection = |image: &StoredImage| -> Option<(Outcome, &str)> {
        if let Some(why) = node.in_use.why(image) {
            Some((Outcome::InUse, why))
        } else if node.pinned.contains(&image.id) {
            Some((Outcome::Kept, "the runtime pins it"))
        } else if let Some(rule) = selection.protect.iter().find(|rule| rule.covers(image)) {
            Some((rule.outcome, &rule.reason))
        } else if node.local.contains(&image.id) && matching(image, Pattern::spells_out_repository).is_none() {
            Some((Outcome::Kept, FROM_NO_REGISTRY))
        } else if let Some(referenced) = referenced(image).filter(|it| it.full_disk_percent.is_none()) {
            Some((referenced.rule.outcome, &referenced.rule.reason))
        } else if node.joined_artifacts.contains(&image.id) && !matches_every_name(selection, image) {
            Some((Outcome::Kept, "it shares its ID with other artifacts, and the runtime can only remove them all"))
        } else if newest.contains(image.id.as_str()) {
            Some((Outcome::Kept, "it is among the newest of its repository"))
        } else {
            let is_recent = selection.active_after.is_some_and(|cutoff| last_active(image) > cutoff);
            is_recent.then_some((Outcome::Kept, "it is new here, or was in use recently"))
        }
    };
    let mut choice = Choice::default();
    for image in &node.images {
        let Some(pattern) = matching(image, |_| true) else { continue };
        let why = format!("matches {pattern}");
        match (protection(image), verdicts.map(|verdicts| verdicts.get(short_id(&image.id)))) {
            (Some((outcome, why)), _) => choice.spared.push(item(image, outcome, why)),
            (None, None) => choice.to_remove.push((image, why)),
            (None, Some(Some(Verdict::Condemned(found)))) => choice.to_remove.push((image, format!("{why}; {found}"))),
            (None, Some(Some(Verdict::Clean))) => {
                choice.spared.push(item(image, Outcome::Kept, "the scanner passed it"))
            }
            (None, Some(Some(Verdict::Unscannable(error)))) => {
                choice.spared.push(item(image, Outcome::Unscanned, error))
            }
            (None, Some(None)) => choice.spared.push(item(image, Outcome::Unscanned, "the scanner gave no verdict")),
        }
    }
    choice.to_remove.sort_by_key(|(image, _)| (last_active(image), Reverse(image.bytes), &image.id));
    choice.last_resort = choice.to_remove.extract_if(.., |(image, _)| referenced(image).is_some()).collect();
    choice
}

fn matches_every_name(selection: &Selection, image: &StoredImage) -> bool {
    let is_matched = |name: StoredImage| selection.remove.iter().any(|pattern| pattern.matches(&name));
    let unnamed = || StoredImage { id: image.id.clone(), ..StoredImage::default() };
    // Nothing tells which digest belongs to which tag, so with fewer tags than digests, some artifact has no tag.
    image.tags.iter().all(|tag| is_matched(StoredImage { tags: vec![tag.clone()], ..unnamed() }))
        && (image.tags.len() >= image.digests.len()
            || image
                .digests
                .iter()
                .all(|digest| is_matched(StoredImage { digests: vec![digest.clone()], ..unnamed() })))
}

/// The IDs of the `count` newest images of each repository: by build time, then by tag, as versions compare.
fn newest(node: &NodeImages, count: usize) -> HashSet<&str> {
    let mut repositories = BTreeMap::<String, BTreeSet<_>>::new();
    for image in node.images.iter().filter(|_| count > 0) {
        let version = image.tags.iter().map(|tag| numbers(Name::split(tag).tag.unwrap_or_default())).max();
        for name in image.names() {
            let rank = (node.built.get(&image.id), version.clone(), image.id.as_str());
            repositories.entry(Name::split(name).repository()).or_default().insert(rank);
        }
    }
    repositories.into_values().flat_map(|ranked| ranked.into_iter().rev().take(count)).map(|(_, _, id)| id).collect()
}

fn numbers(tag: &str) -> Vec<u64> {
    tag.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::image::Pattern;
    use crate::protocol::Rule;
    use crate::testing::{at, hash, seeded, stored};

    fn everything() -> Selection {
        Selection { remove: vec![Pattern::EVERYTHING], ..Selection::default() }
    }

    fn to_remove(node: &NodeImages, selection: &Selection) -> Vec<String> {
        choose(node, selection, None).to_remove.iter().map(|(image, _)| image.title().to_owned()).collect()
    }

    #[test]
    fn one_protected_name_protects_the_image() {
        let node =
            NodeImages { images: vec![stored(1, &["a.io/app:old", "a.io/app:stable"])], ..NodeImages::default() };
        let mut selection = Selection { remove: vec!["a.io/app:old".parse().unwrap()], ..Selection::default() };
        assert_eq!(to_remove(&node, &selection), ["a.io/app:old"]);
        selection.protect = vec![Rule::keep("keep", ["a.io/app:stable".parse().unwrap()])];
        assert!(to_remove(&node, &selection).is_empty());
    }

    #[test]
    fn an_image_from_no_registry_goes_only_when_its_repository_is_spelled_out() {
        let node =
            NodeImages { images: vec![stored(1, &["a.io/app:1"])], local: [hash(1)].into(), ..NodeImages::default() };
        let by_id = hash(1);
        for (patterns, goes) in [
            (&["*"][..], false),
            (&["a.io/*", "*.io/app:1", "a.io/ap*:1", "a.io/other:*"], false),
            (&["a.io/app:1"], true),
            (&["*", "a.io/app:*"], true),
            (&[by_id.as_str()], true),
        ] {
            let remove = patterns.iter().map(|pattern| pattern.parse().unwrap()).collect();
            let choice = choose(&node, &Selection { remove, ..Selection::default() }, None);
            let spared: Vec<_> = choice.spared.iter().map(|item| (item.outcome, item.why.as_str())).collect();
            assert_eq!(spared, Vec::from_iter((!goes).then_some((Outcome::Kept, FROM_NO_REGISTRY))), "{patterns:?}");
        }
    }

    #[test]
    fn a_referenced_image_goes_if_it_is_named_or_last_from_a_full_disk() {
        let node = NodeImages { images: vec![stored(1, &["a.io/app:1"])], ..NodeImages::default() };
        for (pattern, even_if_named, full_disk_percent, expected) in [
            ("a.io/app:*", false, None, [1, 0, 0]),
            ("a.io/app:1", true, None, [1, 0, 0]),
            ("a.io/app:1", false, None, [0, 1, 0]),
            ("*", false, Some(60), [0, 0, 1]),
        ] {
            let rule = Rule::keep("referenced", ["a.io/app:1".parse().unwrap()]);
            let referenced = Some(crate::protocol::Referenced { rule, even_if_named, full_disk_percent });
            let selection = Selection { remove: vec![pattern.parse().unwrap()], referenced, ..Selection::default() };
            let choice = choose(&node, &selection, None);
            assert_eq!([choice.spared.len(), choice.to_remove.len(), choice.last_resort.len()], expected, "{pattern}");
        }
    }

    #[test]
    fn the_longest_unused_go_first_and_unknown_images_are_new() {
        let node = NodeImages {
            images: (1..=4).map(|n| stored(n, &[&format!("a.io/app:{n}")])).collect(),
            ..NodeImages::default()
        };
        let last_active = [(1, 20), (2, 10), (3, 90)].map(|(n, time)| (short_id(&hash(n)).to_owned(), at(time))).into();
        let selection = Selection { last_active, active_after: Some(at(50)), ..everything() };
        assert_eq!(to_remove(&node, &selection), ["a.io/app:2", "a.io/app:1"]);
    }

    #[test]
    fn keeps_the_newest_of_each_repository() {
        let names = ["a.io/app:1.9", "a.io/app:1.10", "a.io/app:0.1", "a.io/db:1"];
        let mut node =
            NodeImages { images: (0..4).map(|n| stored(n, &[names[n as usize]])).collect(), ..NodeImages::default() };
        let selection = Selection { keep_newest: 1, ..everything() };
        assert_eq!(to_remove(&node, &selection), ["a.io/app:1.9", "a.io/app:0.1"]);
        node.built = [(0, 1), (1, 2), (2, 3)].map(|(n, time)| (hash(n), at(time))).into();
        assert_eq!(to_remove(&node, &selection), ["a.io/app:1.9", "a.io/app:1.10"]);
    }

    #[test]
    fn with_a_scan_only_the_condemned_go() {
        let node = NodeImages { images: (1..=4).map(|n| stored(n, &[])).collect(), ..NodeImages::default() };
        let verdicts =
            [(1, Verdict::Condemned("CVE-1".into())), (2, Verdict::Clean), (3, Verdict::Unscannable("x".into()))];
        let verdicts = verdicts.map(|(n, verdict)| (short_id(&hash(n)).to_owned(), verdict)).into();
        let choice = choose(&node, &everything(), Some(&verdicts));
        assert_eq!(choice.to_remove, [(&node.images[0], "matches *; CVE-1".to_owned())]);
        let outcomes: Vec<_> = choice.spared.iter().map(|item| item.outcome).collect();
        assert_eq!(outcomes, [Outcome::Kept, Outcome::Unscanned, Outcome::Unscanned]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn exactly_the_unprotected_go(roles in prop::collection::vec(0..5u8, 0..30)) {
            let images: Vec<_> = (0..roles.len()).map(|n| stored(n as u8, &[&format!("a.io/app:{n}")])).collect();
            let with = |role| images.iter().zip(&roles).filter(move |(_, own)| **own == role).map(|(image, _)| image);
            let node = NodeImages {
                images: images.clone(),
                pinned: with(1).map(|image| image.id.clone()).collect(),
                in_use: InUse { containers: with(2).map(|image| &image.id).collect(), sandboxes: with(3).map(StoredImage::title).collect() },
                ..NodeImages::default()
            };
            let protect = vec![Rule::keep("keep", with(4).map(|image| image.title().parse().unwrap()))];
            let choice = choose(&node, &Selection { protect, ..everything() }, None);
            prop_assert_eq!(choice.to_remove.iter().map(|to_remove| to_remove.0).collect::<Vec<_>>(), with(0).collect::<Vec<_>>());
            prop_assert_eq!(choice.to_remove.len() + choice.spared.len(), roles.len());
        }
    }
}
