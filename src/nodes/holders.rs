//! Holders, which are the nodes that have an image's compressed layers, and which of them serves a job. Pure.

use jiff::Timestamp;

use super::inventory::{InventorySummary, Listing};
use super::node::Node;
use crate::api::{HeldLayers, Mark, Store};
use crate::image::{Fingerprint, Reference};

/// What is known of a node's layers for an image, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holding {
    /// Its inventory shows all of them.
    All,
    /// Its Node lists the image, and no worker has looked at that yet.
    Listed,
    Some,
    /// It has those of another image of the repository, which may be the same.
    OtherVersion,
}

/// A node that may be able to serve an image.
#[derive(Clone, Copy, Debug)]
pub struct Holder<'a> {
    pub node: &'a Node,
    pub holding: Holding,
    /// The image's ID there, if its inventory has the image.
    pub id: Option<Mark>,
}

/// A search for the holders of one image.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    name: Fingerprint,
    /// Set if other versions count.
    repository: Option<u32>,
    /// Smaller images do not count. With 0, nor does it matter whether a node discards layers: it keeps those of an
    /// image that was imported.
    min_bytes: u64,
}

impl Search {
    /// With a digest, it does not matter what the tag stands for on a node.
    pub fn new(image: &Reference, digest: Option<&str>, min_bytes: u64) -> Self {
        let name = digest.map_or(image.fingerprint(), |digest| Fingerprint::of(&image.at_digest(digest)));
        Self { name, repository: None, min_bytes }
    }

    #[must_use]
    pub fn or_other_versions_of(self, image: &Reference) -> Self {
        Self { repository: Some(image.name().short_hash_of_repository()), ..self }
    }

    /// In name order.
    pub fn among<'a>(
        self,
        nodes: impl Iterator<Item = &'a Node>,
        inventories: &Store<InventorySummary>,
        now: Timestamp,
    ) -> Vec<Holder<'a>> {
        let holder = |node| {
            let inventory = InventorySummary::of(inventories, node);
            let holding = self.holding(node, inventory, now)?;
            Some(Holder { node, holding, id: inventory.and_then(|inventory| inventory.id_of(self.name)) })
        };
        nodes.filter_map(holder).filter(|holder| can_serve(holder.node)).collect()
    }

    fn holding(self, node: &Node, inventory: Option<&InventorySummary>, now: Timestamp) -> Option<Holding> {
        let is_listed = || node.listed_bytes(self.name).is_some_and(|bytes| bytes >= self.min_bytes);
        let Some(inventory) = inventory else { return is_listed().then_some(Holding::Listed) };
        if let Some(bytes) = inventory.size_of(self.name) {
            let layers = inventory.layers_of(self.name).filter(|_| bytes >= self.min_bytes)?;
            let holding = if layers == HeldLayers::All { Holding::All } else { Holding::Some };
            return (inventory.listing(node, self.name, now) != Listing::Missing).then_some(holding);
        }
        if (!inventory.discards_layers || self.min_bytes == 0) && is_listed() {
            return Some(Holding::Listed);
        }
        let mut large = inventory.held.iter().filter(|held| u64::from(held.mebibytes) << 20 >= self.min_bytes);
        large.any(|held| Some(held.repository) == self.repository).then_some(Holding::OtherVersion)
    }

    /// Whether the node is not known to have the image.
    pub fn is_lacking_on(self, node: &Node, inventories: &Store<InventorySummary>, now: Timestamp) -> bool {
        match InventorySummary::of(inventories, node) {
            Some(inventory) if inventory.has(self.name) => inventory.listing(node, self.name, now) == Listing::Missing,
            Some(inventory) if !inventory.is_older_than_node_status(now) => true,
            _ => !node.images.contains(&self.name),
        }
    }
}

/// Under disk pressure the kubelet admits no pod.
pub fn can_serve(node: &Node) -> bool {
    node.skip_reason().is_none() && !node.disk_pressure
}

/// The holder to serve nodes in this zone. One that is cordoned may be drained at any moment.
pub fn best<'a>(holders: impl Iterator<Item = Holder<'a>>, zone: &str) -> Option<Holder<'a>> {
    holders.min_by_key(|it| (it.holding, it.node.cordoned, it.node.zone() != zone, it.node.created))
}

/// The ID that all of them have for a name. It fails with the IDs' holders, if they differ or there are none.
pub fn agreed_id<'a>(holders: &[Holder<'a>]) -> Result<Mark, Vec<&'a str>> {
    let known: Vec<_> = holders.iter().filter_map(|holder| Some((holder.id?, holder.node.name.as_str()))).collect();
    match known.first() {
        Some((id, _)) if known.iter().all(|(other, _)| other == id) => Ok(*id),
        _ => Err(known.into_iter().map(|(_, node)| node).collect()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{at, hash, holder_inventory, node, store};

    const MIB: u64 = 1 << 20;

    fn image(name: &str, layers: Value) -> Value {
        json!({"id": hash(1), "names": [name, format!("a.io/app@{}", hash(9))], "bytes": 100 * MIB, "layers": layers})
    }

    #[test]
    fn the_inventory_is_believed_before_the_node_and_small_images_do_not_count() {
        let name: Reference = "a.io/app:1".parse().unwrap();
        let search = Search::new(&name, None, 64 * MIB).or_other_versions_of(&name);
        let (own, other) = (|layers| json!([image("a.io/app:1", layers)]), json!([image("a.io/app:0", json!("All"))]));
        for (case, search, images, discards, listed, expected) in [
            ("kept", search, Some(own(json!("All"))), true, 100, Some(Holding::All)),
            ("a part", search, Some(own(json!("Some"))), true, 100, Some(Holding::Some)),
            ("discarded", search, Some(own(Value::Null)), true, 100, None),
            ("small", Search::new(&name, None, 200 * MIB), Some(own(json!("All"))), false, 100, None),
            ("by its digest", Search::new(&name, Some(&hash(9)), 0), Some(other.clone()), false, 0, Some(Holding::All)),
            ("by another digest", Search::new(&name, Some(&hash(8)), 0), Some(own(json!("All"))), false, 100, None),
            ("a pod's", search, Some(json!([])), false, 100, Some(Holding::Listed)),
            ("a pod's, never visited", search, None, false, 100, Some(Holding::Listed)),
            ("a pod's, small", search, None, false, 10, None),
            ("a pod's, discarded", search, Some(json!([])), true, 100, None),
            ("perhaps imported", Search::new(&name, None, 0), Some(json!([])), true, 1, Some(Holding::Listed)),
            ("another version", search, Some(other.clone()), true, 0, Some(Holding::OtherVersion)),
            ("another version, for a team", Search::new(&name, None, 0), Some(other), true, 0, None),
        ] {
            let mut node = node("n", &[]);
            if listed > 0 {
                (node.images, node.image_mebibytes) = ([name.fingerprint()].into(), [listed].into());
            }
            let mut inventory = images.map(|images| holder_inventory("n", images));
            inventory.iter_mut().for_each(|it| it["status"]["discardsLayers"] = json!(discards));
            let found = search.among([&node].into_iter(), &store(inventory), at(10));
            assert_eq!(found.first().map(|holder| holder.holding), expected, "{case}");
        }
    }

    #[test]
    fn a_holder_in_the_same_zone_serves_unless_it_has_less_or_is_cordoned() {
        let in_zone = |name| node(name, &[("topology.kubernetes.io/zone", name)]);
        let (far, near) = (in_zone("far"), in_zone("near"));
        let cordoned = Node { cordoned: true, ..in_zone("near") };
        let holder = |node, holding| Holder { node, holding, id: None };
        for (second, expected) in [
            (holder(&near, Holding::All), "near"),
            (holder(&near, Holding::Some), "far"),
            (holder(&cordoned, Holding::All), "far"),
        ] {
            assert_eq!(best([holder(&far, Holding::All), second].into_iter(), "near").unwrap().node.name, expected);
        }
    }

    #[test]
    fn a_tag_has_an_id_only_if_all_its_holders_agree() {
        let nodes = ["a", "b", "c"].map(|name| node(name, &[]));
        let with = |ids: [Option<u8>; 3]| {
            let holder = |(node, id): (_, Option<u8>)| Holder {
                node,
                holding: Holding::All,
                id: id.and_then(|id| Mark::of(&hash(id))),
            };
            agreed_id(&nodes.iter().zip(ids).map(holder).collect::<Vec<_>>())
        };
        assert_eq!(with([Some(1), None, Some(1)]).ok(), Mark::of(&hash(1)));
        assert_eq!(with([Some(1), None, Some(2)]), Err(vec!["a", "c"]));
        assert_eq!(with([None; 3]), Err(vec![]));
    }
}
