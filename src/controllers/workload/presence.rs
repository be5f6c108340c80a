//! Whether a node has an image. A Node's status lags and is partial, so what Stowage has seen itself comes first.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::View;
use crate::api::Duration;
use crate::image::Fingerprint;
use crate::nodes::{InventorySummary, Node};

/// How long our own sight of an image is trusted.
const TRUST: Duration = Duration::seconds(600);
/// How long a Node's status may go on listing an image that has been removed.
const STATUS_LAG: Duration = Duration::seconds(60);
/// The most pulls that are remembered for one namespace on one node. One workload has at most 100 images.
const MAX_PULLS: usize = 300;

/// By the node's UID. Losing it costs a helper that finds nothing to pull, or a pull after admission.
#[derive(Clone, Debug, Default)]
pub struct RecentImages {
    /// Each with the namespace whose helper pulled it.
    pulled: BTreeMap<String, Vec<(Fingerprint, String, Timestamp)>>,
    removed: BTreeMap<String, Vec<(Fingerprint, Timestamp)>>,
    next_sweep: Timestamp,
}

pub fn is_fresh(inventory: &InventorySummary, now: Timestamp) -> bool {
    now < STATUS_LAG.after(inventory.observed)
}

/// Not one from a node whose clock was wrong, nor one from before the kubelet cleared its disk.
fn is_trusted(inventory: &InventorySummary, node: &Node, now: Timestamp) -> bool {
    (TRUST.before(now)..STATUS_LAG.after(now)).contains(&inventory.observed)
        && inventory.observed >= node.pressure_changed
}

impl RecentImages {
    pub fn note_pulls(&mut self, namespace: &str, pulls: Vec<(String, Fingerprint)>, now: Timestamp) {
        self.sweep(now);
        for (node, image) in pulls {
            let known = self.pulled.entry(node).or_default();
            known.retain(|pull| now < TRUST.after(pull.2));
            if !known.iter().any(|pull| pull.0 == image && pull.1 == namespace) {
                if known.iter().filter(|(_, owner, _)| owner == namespace).count() >= MAX_PULLS
                    && let Some(oldest) = known.iter().position(|(_, owner, _)| owner == namespace)
                {
                    known.remove(oldest);
                }
                known.push((image, namespace.to_owned(), now));
            }
        }
    }

    /// What a new inventory lacks has been removed, whoever says otherwise.
    pub fn note_inventory(&mut self, node: &Node, inventory: &InventorySummary, now: Timestamp) {
        self.pulled.get_mut(&node.uid).into_iter().for_each(|pulls| pulls.retain(|pull| inventory.has(pull.0)));
        self.sweep(now);
        let gone: Vec<_> =
            node.images.iter().filter(|image| !inventory.has(**image)).map(|image| (*image, now)).collect();
        self.removed.insert(node.uid.clone(), gone);
    }

    /// Only frees memory. It visits every node, so it must not run for each node's news.
    fn sweep(&mut self, now: Timestamp) {
        if now >= self.next_sweep {
            self.next_sweep = STATUS_LAG.after(now);
            self.pulled.retain(|_, pulls| pulls.iter().any(|pull| now < TRUST.after(pull.2)));
            self.removed.retain(|_, gone| gone.iter().any(|image| now < STATUS_LAG.after(image.1)));
        }
    }
}

impl View<'_> {
    /// This shows presence, not access: the kubelet still decides whether a pod may use the image.
    pub(super) fn has(&self, node: &Node, image: Fingerprint, namespace: &str, now: Timestamp) -> bool {
        let mut pulled = self.recent.pulled.get(&node.uid).into_iter().flatten();
        let mut removed = self.recent.removed.get(&node.uid).into_iter().flatten();
        pulled.any(|pull| pull.0 == image && pull.1 == namespace && now < TRUST.after(pull.2))
            || InventorySummary::of(self.inventories, node)
                .is_some_and(|inventory| inventory.has(image) && is_trusted(inventory, node, now))
            || node.images.contains(&image) && !removed.any(|gone| gone.0 == image && now < STATUS_LAG.after(gone.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_namespace_that_pulls_without_end_displaces_only_its_own_pulls() {
        let pull = |n: usize| ("node".to_owned(), Fingerprint::of(&format!("app:{n}")));
        let mut recent = RecentImages::default();
        recent.note_pulls("other", vec![pull(0)], at(0));
        recent.note_pulls("flood", (0..1000).map(pull).collect(), at(1));
        let count = |namespace| recent.pulled["node"].iter().filter(|(_, owner, _)| owner == namespace).count();
        assert_eq!(["other", "flood"].map(count), [1, MAX_PULLS]);
    }
}
