//! Which changes trigger the reconcile of which workloads. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::placeholders;
use super::presence::{self, RecentImages};
use super::view::key_of_owner;
use crate::cluster::Versions;
use crate::context::{Change, ClusterState};
use crate::kueue::Workload;
use crate::limits::Slots;
use crate::nodes::InventorySummary;

/// The key of the one reconcile that plans all warming. No workload's key is like it.
pub const WARMING: &str = "warming";
const ASKER_PREFIX: &str = "workload:";

/// The key under which a reconcile asks for slots.
pub fn asker(key: &str) -> String {
    format!("{ASKER_PREFIX}{key}")
}

/// What the controller keeps between reconciles. A new leader starts without it.
#[derive(Debug, Default)]
pub struct Memory {
    pub recent: RecentImages,
    /// The keys of the workloads that concern a check. Thousands of others may be queued, with nothing to plan.
    open: BTreeSet<String>,
}

impl Memory {
    /// Takes note of a change, and returns the keys to reconcile because of it.
    pub fn triggers(
        &mut self,
        change: &Change<'_>,
        state: &ClusterState,
        slots: &Slots,
        now: Timestamp,
    ) -> Vec<String> {
        let mut keys = Vec::new();
        match change {
            Change::Startup => {
                let open = state.kueue.workloads.iter().filter(|(_, workload)| workload.concerns_checks());
                self.open = open.map(|(key, _)| key.clone()).collect();
                state.inventories.values().for_each(|inventory| self.note_inventory(inventory, state, now));
                keys.extend(slots.askers(ASKER_PREFIX));
            }
            Change::Inventory(Versions { new: Some(inventory), .. }) => self.note_inventory(inventory, state, now),
            Change::Node(_) => keys.extend(self.all_open()),
            Change::Workload(workload) => keys = self.after_workload_change(workload, now),
            Change::Pod(pod) => {
                for (pod, owner) in pod.iter().filter_map(|pod| Some((pod, key_of_owner(pod)?))) {
                    keys.extend([owner, WARMING.to_owned()]);
                    // Other workloads' placeholders may be waiting for the same room.
                    if pod.role() == placeholders::ROLE {
                        keys.extend(self.all_open());
                    }
                }
                keys.extend(slots.askers(ASKER_PREFIX));
            }
            _ => {}
        }
        if change.affects_all_of_kueue() {
            keys.extend(self.all_open().chain(state.pods.values().filter_map(|pod| key_of_owner(pod))));
        }
        keys
    }

    fn after_workload_change(&mut self, workload: &Versions<'_, Workload>, now: Timestamp) -> Vec<String> {
        let Versions { old, new } = *workload;
        if let Some(old) = old {
            self.open.remove(&old.metadata.key());
        }
        self.open.extend(new.filter(|new| new.concerns_checks()).map(|new| new.metadata.key()));

        // A workload that has gone may leave pods which will never change again.
        let has_gone = old.is_some_and(|old| new.is_none_or(|new| new.metadata.uid != old.metadata.uid));
        let own = workload.iter().find(|workload| has_gone || workload.concerns_checks());
        let mut keys: Vec<_> = own.map(|own| own.metadata.key()).into_iter().chain([WARMING.to_owned()]).collect();
        if workload.iter().filter_map(placeholders::handover_end).any(|end| now < end) {
            keys.extend(self.all_open());
        }
        keys
    }

    fn all_open(&self) -> impl Iterator<Item = String> {
        self.open.iter().cloned().chain([WARMING.to_owned()])
    }

    fn note_inventory(&mut self, inventory: &InventorySummary, state: &ClusterState, now: Timestamp) {
        let node = state.nodes.get(&*inventory.node).filter(|node| *node.uid == *inventory.node_uid);
        if let Some(node) = node.filter(|_| presence::is_fresh(inventory, now)) {
            self.recent.note_inventory(node, inventory, now);
        }
    }
}
