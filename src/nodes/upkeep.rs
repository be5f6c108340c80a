//! What is left to do for a policy or an ImagePull on nodes that have its images: keeping enough copies of the layers,
//! and having the registry confirm the names that were copied while it was down. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::holders::can_serve;
use super::inventory::InventorySummary;
use super::node::Node;
use crate::api::{HeldLayers, KEPT_LAYERS_PERCENT, Resolved, Store, Upkeep};
use crate::image::{Fingerprint, Reference};

/// Each try visits a node, which may be an idle one. So they end, until the number of copies changes.
const REPLICATION_TRIES: u32 = 6;

/// The images of one policy or ImagePull, on its nodes.
pub struct ImageCopies<'a> {
    inventories: &'a Store<InventorySummary>,
    /// Those that have all the images.
    ready: Vec<&'a Node>,
    names: Vec<Fingerprint>,
    /// The images whose layers count, by digest where that is known.
    counted: Vec<Fingerprint>,
    /// Whether those are to be kept. With none to keep, all are counted.
    has_any_to_keep: bool,
    can_replicate: bool,
    /// How many holders there should be.
    wanted: usize,
}

/// The images that an [`ImageCopies`] counts, and how many copies they should have.
pub struct Terms<'a> {
    pub images: &'a [Reference],
    pub resolved: &'a [Resolved],
    /// Whether holders serve only the images that have one of those digests, as they do for a team.
    pub needs_digests: bool,
    /// The size from which an image's layers are kept, if any are.
    pub min_bytes: Option<u64>,
    pub copies: usize,
}

/// A job that is due.
#[derive(Debug, PartialEq)]
pub enum UpkeepJob<'a> {
    /// These nodes are to take the layers from a holder, and keep them.
    Replicate(Vec<&'a Node>),
    /// These nodes are to ask the registry.
    Confirm(Vec<&'a Node>),
}

impl<'a> ImageCopies<'a> {
    pub fn new(terms: &Terms<'_>, ready: Vec<&'a Node>, inventories: &'a Store<InventorySummary>) -> Self {
        let is_to_keep = |image: &&Reference| {
            let size =
                ready.iter().find_map(|node| InventorySummary::of(inventories, node)?.size_of(image.fingerprint()));
            size.zip(terms.min_bytes).is_some_and(|(size, least)| size >= least)
        };
        let mut counted: Vec<_> = terms.images.iter().filter(is_to_keep).collect();
        let has_any_to_keep = !counted.is_empty();
        if !has_any_to_keep {
            counted.extend(terms.images);
        }
        let by_digest = |image: &Reference| match Resolved::digest_of(terms.resolved, image) {
            Some(digest) => Fingerprint::of(&image.at_digest(digest)),
            None => image.fingerprint(),
        };
        let has_digest = |image: &&Reference| Resolved::digest_of(terms.resolved, image).is_some();
        Self {
            can_replicate: has_any_to_keep && (!terms.needs_digests || counted.iter().all(has_digest)),
            inventories,
            ready,
            names: terms.images.iter().map(Reference::fingerprint).collect(),
            counted: counted.into_iter().map(by_digest).collect(),
            has_any_to_keep,
            wanted: terms.min_bytes.map_or(0, |_| terms.copies),
        }
    }

    /// Whether the node has all the layers that count.
    pub fn is_holder(&self, node: &Node) -> bool {
        let Some(inventory) = InventorySummary::of(self.inventories, node) else { return false };
        let has_all = |image: &Fingerprint| inventory.layers_of(*image) == Some(HeldLayers::All);
        !self.counted.is_empty() && self.counted.iter().all(has_all) && can_serve(node)
    }

    pub fn has_any_to_keep(&self) -> bool {
        self.has_any_to_keep
    }

    /// A cordoned holder does not count, so that it is replaced while it can still serve.
    fn lasting_holders(&self) -> impl Iterator<Item = &'a Node> {
        self.ready.iter().copied().filter(|node| !node.cordoned && self.is_holder(node))
    }

    pub fn copies(&self) -> u64 {
        self.lasting_holders().count() as u64
    }

    /// Which of a job's nodes keep the layers that it pulls. Those that are holders do, since a tag may have moved.
    pub fn keepers_among(&self, nodes: &[&'a Node]) -> Vec<String> {
        let holders = nodes.iter().copied().filter(|node| !node.cordoned && self.is_holder(node));
        let keepers = holders.chain(self.new_holders(nodes, 0)).take(self.wanted);
        keepers.map(|node| node.name.clone()).collect()
    }

    /// As many of `candidates` as there are holders too few: in new zones if possible, and then the oldest, since
    /// those tend to stay. With `turn`, that many of the best are passed over.
    fn new_holders(&self, candidates: &[&'a Node], turn: usize) -> Vec<&'a Node> {
        let holders: Vec<_> = self.lasting_holders().take(self.wanted).collect();
        if holders.len() == self.wanted {
            return Vec::new();
        }
        let has_room = |node: &Node| {
            let disk_percent = InventorySummary::of(self.inventories, node).and_then(|it| it.disk_percent);
            disk_percent.is_none_or(|percent| percent < KEPT_LAYERS_PERCENT)
        };
        let could_keep =
            |node: &&Node| can_serve(node) && !node.cordoned && node.usual_root.is_some() && has_room(node);
        let mut open: Vec<_> = candidates.iter().copied().filter(could_keep).filter(|it| !self.is_holder(it)).collect();
        open.sort_by_key(|node| node.created);
        let passed_over = turn.checked_rem(open.len()).unwrap_or(0);
        open.rotate_left(passed_over);

        let mut zones: BTreeSet<_> = holders.iter().map(|node| node.zone()).collect();
        let mut chosen = Vec::new();
        while holders.len() + chosen.len() < self.wanted && !open.is_empty() {
            let node = open.remove(open.iter().position(|node| !zones.contains(node.zone())).unwrap_or(0));
            zones.insert(node.zone());
            chosen.push(node);
        }
        chosen
    }

    /// The nodes that are to become holders. Layers never cross platforms, and are never downloaded for this.
    fn replacements(&self, turn: usize) -> Vec<&'a Node> {
        let holders = self.ready.iter().filter(|node| self.can_replicate && self.is_holder(node));
        let platforms: BTreeSet<_> = holders.map(|node| node.platform()).collect();
        let has_source = |node: &&Node| platforms.contains(node.platform());
        self.new_holders(&self.ready.iter().copied().filter(has_source).collect::<Vec<_>>(), turn)
    }

    fn unconfirmed(&self) -> Vec<&'a Node> {
        let has_copied = |inventory: &InventorySummary| {
            let mut ids = self.names.iter().filter_map(|name| inventory.id_of(*name));
            !inventory.unconfirmed.is_empty() && ids.any(|id| inventory.unconfirmed.contains(&id))
        };
        let is_open = |node: &&Node| InventorySummary::of(self.inventories, node).is_some_and(has_copied);
        self.ready.iter().copied().filter(is_open).filter(|node| can_serve(node)).collect()
    }

    /// Brings `upkeep` up to date, and returns the next job with the time at which it is due.
    pub fn next_job(&self, upkeep: &mut Upkeep, now: Timestamp) -> Option<(Timestamp, UpkeepJob<'a>)> {
        let Upkeep { replicating, confirming } = upkeep;
        let replacements = self.replacements(replicating.tries as usize);
        let replicate = replicating.update(replacements.len(), now).filter(|_| replicating.tries < REPLICATION_TRIES);

        let mut unconfirmed = self.unconfirmed();
        let confirm = confirming.update(unconfirmed.len(), now);
        // One node finds out for the others whether the registry is back.
        if !confirming.has_succeeded && !unconfirmed.is_empty() {
            unconfirmed = vec![unconfirmed[confirming.tries as usize % unconfirmed.len()]];
        }
        let upkeep_jobs = [
            replicate.zip(Some(UpkeepJob::Replicate(replacements))),
            confirm.zip(Some(UpkeepJob::Confirm(unconfirmed))),
        ];
        upkeep_jobs.into_iter().flatten().min_by_key(|(due, _)| *due)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{at, hash, holder_inventory, node, store};

    /// A letter for each node: a `H`older, one that is `C`ordoned, `n`ot one, `f`ull, or `u`nconfirmed. Two nodes in a
    /// row have a zone.
    fn cluster(letters: &str) -> (Vec<Node>, Store<InventorySummary>) {
        let node = |(number, letter): (usize, char)| Node {
            cordoned: letter == 'C',
            usual_root: Some("/"),
            ..node(&number.to_string(), &[("topology.kubernetes.io/zone", &(number / 2).to_string())])
        };
        let inventory = |(number, letter): (usize, char)| {
            let (layers, unconfirmed) = (letter.is_uppercase().then_some("All"), letter == 'u');
            let large = json!({"id": hash(1), "names": ["a.io/large:1"], "bytes": 100 << 20, "layers": layers, "unconfirmed": unconfirmed});
            let small = json!({"id": hash(2), "names": ["a.io/small:1"], "bytes": 1 << 20});
            let mut inventory = holder_inventory(&number.to_string(), json!([large, small]));
            inventory["status"]["disk"] = json!({"usedPercent": if letter == 'f' { 70 } else { 69 }});
            inventory
        };
        (letters.chars().enumerate().map(node).collect(), store(letters.chars().enumerate().map(inventory)))
    }

    fn image_copies<'a>(
        (nodes, inventories): &'a (Vec<Node>, Store<InventorySummary>),
        copies: usize,
    ) -> ImageCopies<'a> {
        let images = &["a.io/large:1", "a.io/small:1"].map(|name| name.parse().unwrap());
        ImageCopies::new(
            &Terms { images, resolved: &[], needs_digests: false, min_bytes: Some(64 << 20), copies },
            nodes.iter().collect(),
            inventories,
        )
    }

    fn upkeep_job(letters: &str, upkeep: &mut Upkeep, now: i64) -> String {
        let names = |nodes: Vec<&Node>| nodes.iter().map(|node| node.name.as_str()).collect::<String>();
        match image_copies(&cluster(letters), 2).next_job(upkeep, at(now)) {
            Some((due, UpkeepJob::Replicate(nodes))) => format!("replicate {} at {}", names(nodes), due.as_second()),
            Some((due, UpkeepJob::Confirm(nodes))) => format!("confirm {} at {}", names(nodes), due.as_second()),
            None => String::new(),
        }
    }

    #[test]
    fn a_holder_is_replaced_in_another_zone_from_one_that_is_left_and_never_from_the_registry() {
        for (letters, copies, expected) in [
            ("HnHn", 2, ""),
            ("Hnnn", 1, "replicate 2 at 10"),
            ("Hnff", 1, "replicate 1 at 10"),
            ("Cnnn", 0, "replicate 12 at 10"),
            ("Hfff", 1, ""),
            ("nnnn", 0, ""),
        ] {
            assert_eq!(image_copies(&cluster(letters), 2).copies(), copies, "{letters}");
            assert_eq!(upkeep_job(letters, &mut Upkeep::default(), 0), expected, "{letters}");
        }
    }

    #[test]
    fn tries_to_replace_a_holder_take_turns_slow_down_and_end() {
        let mut upkeep = Upkeep::default();
        let tries = [(); 7].map(|()| {
            let next = upkeep_job("Hfnn", &mut upkeep, 0);
            upkeep.replicating.note_try();
            next.replace("replicate ", "")
        });
        assert_eq!(tries, ["2 at 10", "3 at 20", "2 at 40", "3 at 80", "2 at 160", "3 at 320", ""]);
        upkeep_job("HfHn", &mut upkeep, 0);
        assert_eq!(upkeep, Upkeep::default());
    }

    #[test]
    fn one_node_asks_the_registry_until_that_is_back_and_then_all_do() {
        let mut upkeep = Upkeep::default();
        assert_eq!(upkeep_job("HHuuu", &mut upkeep, 0), "confirm 2 at 10");
        upkeep.confirming.note_try();
        assert_eq!(upkeep_job("HHuuu", &mut upkeep, 10), "confirm 3 at 30");
        upkeep.confirming.note_try();
        assert_eq!(upkeep_job("HHunu", &mut upkeep, 31), "confirm 24 at 41");
        assert_eq!(upkeep_job("HHnnn", &mut upkeep, 50), "");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_keepers_are_as_many_as_wanted_and_possible_in_as_many_zones(letters in "[nfC]{0,9}", copies in 0..5usize) {
            let cluster = cluster(&letters);
            let keepers = image_copies(&cluster, copies).keepers_among(&cluster.0.iter().collect::<Vec<_>>());
            let keepers: Vec<usize> = keepers.iter().map(|name| name.parse().unwrap()).collect();
            let open: Vec<_> = letters.match_indices('n').map(|(number, _)| number).collect();
            let zones = |numbers: &[usize]| numbers.iter().map(|number| number / 2).collect::<BTreeSet<_>>().len();
            prop_assert!(keepers.iter().all(|number| open.contains(number)));
            prop_assert_eq!((keepers.len(), zones(&keepers)), (copies.min(open.len()), copies.min(zones(&open))));
        }
    }
}
