//! Whether a node has an image, by its status, its inventory, and what helpers have lately pulled. Pure.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;

use crate::api::Duration;
use crate::image::{Fingerprint, Reference};
use crate::nodes::{InventorySummary, Node};
use crate::tenants::Access;

/// How long our own sight of an image is trusted.
const TRUST: Duration = Duration::seconds(600);
/// How long a namespace's access to an image is believed once a kubelet has granted it.
const ACCESS_TRUST: Duration = Duration::seconds(6 * 3600);
/// How long a Node's status may go on listing an image that has been removed.
const STATUS_LAG: Duration = Duration::seconds(60);
/// The most pulls that are remembered for one namespace on one node. One workload has at most 100 images.
const MAX_PULLS: usize = 300;

/// What the Nodes' statuses do not show yet. Losing it costs a helper that finds nothing to pull, or a pull after
/// admission.
#[derive(Clone, Debug, Default)]
pub struct RecentImages {
    /// By the node's UID.
    pulled: BTreeMap<String, Vec<RecentPull>>,
    /// By the node's UID.
    removed: BTreeMap<String, RecentRemoval>,
    /// By the namespace: when a kubelet last gave each image to one of our pods there.
    granted: BTreeMap<String, BTreeMap<Grant, Timestamp>>,
    next_sweep: Timestamp,
}

/// An image that one of Stowage's pods has been seen to have.
#[derive(Clone, Debug, PartialEq)]
pub struct PulledImage {
    pub node_uid: String,
    pub grant: Grant,
}

impl PulledImage {
    pub fn new(node_uid: String, image: &Reference, access: &Access) -> Self {
        Self { node_uid, grant: Grant::of(image, access) }
    }
}

/// An image, and a hash of the credentials with which a pod has got it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grant {
    pub image: Fingerprint,
    access: u64,
}

impl Grant {
    pub fn of(image: &Reference, access: &Access) -> Self {
        let mut hasher = DefaultHasher::new();
        access.hash(&mut hasher);
        Self { image: image.fingerprint(), access: hasher.finish() }
    }
}

#[derive(Clone, Debug)]
struct RecentPull {
    image: Fingerprint,
    /// The namespace whose helper pulled it.
    namespace: String,
    time: Timestamp,
}

/// The images that a Node's status lists and its latest inventory does not.
#[derive(Clone, Debug)]
struct RecentRemoval {
    images: Vec<Fingerprint>,
    time: Timestamp,
}

/// Whether an inventory is so new that the Node's status may not have caught up with it.
pub fn is_fresh(inventory: &InventorySummary, now: Timestamp) -> bool {
    now < STATUS_LAG.after(inventory.observed)
}

/// An inventory is not trusted if the node's clock was wrong, or if the kubelet has cleared the disk since.
fn is_trusted(inventory: &InventorySummary, node: &Node, now: Timestamp) -> bool {
    (TRUST.before(now)..STATUS_LAG.after(now)).contains(&inventory.observed)
        && inventory.observed >= node.pressure_changed
}

impl RecentImages {
    /// Whether anything that Stowage has seen shows the image to be on the node, for a workload of this namespace.
    pub fn shows_present(
        &self,
        node: &Node,
        inventory: Option<&InventorySummary>,
        image: Fingerprint,
        namespace: &str,
        now: Timestamp,
    ) -> bool {
        let is_this_pull =
            |pull: &RecentPull| pull.image == image && pull.namespace == namespace && now < TRUST.after(pull.time);
        let is_this_removal =
            |removal: &RecentRemoval| removal.images.contains(&image) && now < STATUS_LAG.after(removal.time);
        self.pulled.get(&node.uid).is_some_and(|pulls| pulls.iter().any(is_this_pull))
            || inventory.is_some_and(|inventory| inventory.has(image) && is_trusted(inventory, node, now))
            || node.images.contains(&image) && !self.removed.get(&node.uid).is_some_and(is_this_removal)
    }

    /// Whether a kubelet has lately let a pod of this namespace use the image with these credentials.
    pub fn is_granted(&self, namespace: &str, grant: Grant, now: Timestamp) -> bool {
        let time = self.granted.get(namespace).and_then(|grants| grants.get(&grant));
        time.is_some_and(|time| now < ACCESS_TRUST.after(*time))
    }

    fn note_grant(&mut self, namespace: &str, grant: Grant, now: Timestamp) {
        let grants = self.granted.entry(namespace.to_owned()).or_default();
        grants.insert(grant, now);
        if grants.len() > MAX_PULLS
            && let Some((&oldest, _)) = grants.iter().min_by_key(|(_, time)| **time)
        {
            grants.remove(&oldest);
        }
    }

    pub fn note_pulls(&mut self, namespace: &str, pulls: Vec<PulledImage>, now: Timestamp) {
        self.sweep(now);
        let is_own = |pull: &RecentPull| pull.namespace == namespace;
        for PulledImage { node_uid, grant } in pulls {
            self.note_grant(namespace, grant, now);
            let image = grant.image;
            let known = self.pulled.entry(node_uid).or_default();
            known.retain(|pull| now < TRUST.after(pull.time));
            if known.iter().any(|pull| pull.image == image && is_own(pull)) {
                continue;
            }
            if known.iter().filter(|pull| is_own(pull)).count() >= MAX_PULLS
                && let Some(oldest) = known.iter().position(is_own)
            {
                known.remove(oldest);
            }
            known.push(RecentPull { image, namespace: namespace.to_owned(), time: now });
        }
    }

    /// What a new inventory lacks has been removed, whatever the Node's status or an earlier helper says.
    pub fn note_inventory(&mut self, node: &Node, inventory: &InventorySummary, now: Timestamp) {
        if let Some(pulls) = self.pulled.get_mut(&node.uid) {
            pulls.retain(|pull| inventory.has(pull.image));
        }
        self.sweep(now);
        let images = node.images.iter().copied().filter(|image| !inventory.has(*image)).collect();
        self.removed.insert(node.uid.clone(), RecentRemoval { images, time: now });
    }

    /// This only frees memory. It visits every node, so it runs once a minute at most.
    fn sweep(&mut self, now: Timestamp) {
        if now >= self.next_sweep {
            self.next_sweep = STATUS_LAG.after(now);
            self.granted.retain(|_, grants| grants.values().any(|time| now < ACCESS_TRUST.after(*time)));
            self.pulled.retain(|_, pulls| pulls.iter().any(|pull| now < TRUST.after(pull.time)));
            self.removed.retain(|_, removal| !removal.images.is_empty() && now < STATUS_LAG.after(removal.time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_namespace_that_pulls_without_end_displaces_only_its_own_pulls() {
        let pull =
            |n: usize| PulledImage::new("node".to_owned(), &format!("app:{n}").parse().unwrap(), &Access::default());
        let mut recent = RecentImages::default();
        recent.note_pulls("other", vec![pull(0)], at(0));
        recent.note_pulls("flood", (0..1000).map(pull).collect(), at(1));
        let count = |namespace| recent.pulled["node"].iter().filter(|pull| pull.namespace == namespace).count();
        assert_eq!(["other", "flood"].map(count), [1, MAX_PULLS]);
    }
}
