//! Which changes trigger the reconcile of which workloads. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::placeholders;
use super::presence::{self, RecentImages};
use super::view::key_of_owner;
use crate::api::{ImageJob, Request, RequesterKind, in_namespace};
use crate::cluster::Versions;
use crate::context::{Change, ClusterState};
use crate::kueue::{CONTROLLER_NAME, Workload};
use crate::nodes::InventorySummary;

/// The key of the one reconcile that plans all warming. No workload's key is like it.
pub const WARMING: &str = "warming";

/// What the controller keeps between reconciles. A new leader starts without it.
#[derive(Debug, Default)]
pub struct Memory {
    pub recent: RecentImages,
    /// The keys of the workloads that concern a check. Thousands of others may be queued, with nothing to plan.
    open: BTreeSet<String>,
}

impl Memory {
    /// Takes note of a change, and returns the keys to reconcile because of it.
    pub fn triggers(&mut self, change: &Change<'_>, state: &ClusterState, now: Timestamp) -> Vec<String> {
        let mut keys = Vec::new();
        match change {
            Change::Startup => {
                let open = state.kueue.workloads.iter().filter(|(_, workload)| workload.concerns_checks());
                self.open = open.map(|(key, _)| key.clone()).collect();
                state.inventories.values().for_each(|inventory| self.note_inventory(inventory, state, now));
            }
            Change::Job(job) => {
                // Any workload of the namespace may be reading the job.
                for request in job.iter().filter_map(request_of) {
                    keys.extend(self.open_in(&request.namespace).chain([request.key()]));
                }
            }
            // A pod that is given a node, or leaves one, changes which nodes have room first.
            Change::KueuePod(pod) => match pod.iter().find(|pod| pod.waiting.is_some()) {
                Some(pod) => keys.extend(
                    self.open_in(&pod.namespace)
                        .filter(|key| state.kueue.workloads.get(key).is_none_or(|workload| pod.belongs_to(workload))),
                ),
                None => keys.push(WARMING.to_owned()),
            },
            Change::StatefulSet(set) => {
                keys.extend(
                    set.iter().filter_map(|set| set.queued.as_ref()).flat_map(|set| self.open_in(&set.namespace)),
                );
            }
            Change::Inventory(Versions { new: Some(inventory), .. }) => self.note_inventory(inventory, state, now),
            Change::Node(_) => keys.extend(self.all_open()),
            Change::Workload(workload) => keys = self.after_workload_change(workload, now),
            Change::Pod(pod) => {
                for owner in pod.iter().filter_map(key_of_owner) {
                    keys.push(owner);
                    // Other workloads' placeholders may be waiting for the same room.
                    keys.extend(self.all_open());
                }
            }
            _ => {}
        }
        if change.affects_all_of_kueue() {
            keys.extend(self.all_open().chain(state.pods.values().filter_map(|pod| key_of_owner(pod))));
            keys.extend(state.jobs.values().filter_map(|job| Some(request_of(job)?.key())));
        }
        keys
    }

    fn after_workload_change(&mut self, workload: &Versions<'_, Workload>, now: Timestamp) -> Vec<String> {
        let Versions { old, new } = *workload;
        if let Some(old) = old {
            self.open.remove(&old.metadata.key());
        }
        self.open.extend(new.filter(|new| new.concerns_checks()).map(|new| new.metadata.key()));

        // A workload that has gone, or has left its queue, may leave jobs and pods which will never change again.
        let has_left = old.is_some_and(|old| {
            new.is_none_or(|new| new.metadata.uid != old.metadata.uid || new.phase != old.phase && new.ours.is_some())
        });
        let own = workload.iter().find(|workload| has_left || workload.concerns_checks());
        let mut keys: Vec<_> = own.map(|own| own.metadata.key()).into_iter().chain([WARMING.to_owned()]).collect();
        if workload.iter().filter_map(placeholders::handover_end).any(|end| now < end) {
            keys.extend(self.all_open());
        }
        keys
    }

    fn all_open(&self) -> impl Iterator<Item = String> {
        self.open.iter().cloned().chain([WARMING.to_owned()])
    }

    fn open_in(&self, namespace: &str) -> impl Iterator<Item = String> + use<'_> {
        // `0` is the character after `/`.
        self.open.range(format!("{namespace}/")..format!("{namespace}0")).cloned().chain([WARMING.to_owned()])
    }

    /// If a pod of a workload that the check has answered has just been scheduled: whether its node had its images.
    pub fn has_landed_warm(&self, change: &Change<'_>, state: &ClusterState, now: Timestamp) -> Option<bool> {
        let Change::KueuePod(Versions { old: Some(old), new: Some(pod) }) = change else { return None };
        let node = state.nodes.get(&*pod.node).filter(|_| old.node.is_empty())?;
        let workload = in_namespace(&state.kueue.workloads, &pod.namespace).find(|it| pod.belongs_to(it))?;
        state.kueue.entries(workload, CONTROLLER_NAME).next()?;
        let inventory = InventorySummary::of(&state.inventories, node);
        Some(pod.images.iter().all(|image| self.recent.shows_present(node, inventory, *image, &pod.namespace, now)))
    }

    fn note_inventory(&mut self, inventory: &InventorySummary, state: &ClusterState, now: Timestamp) {
        let node = state.nodes.get(&*inventory.node).filter(|node| *node.uid == *inventory.node_uid);
        if let Some(node) = node.filter(|_| presence::is_fresh(inventory, now)) {
            self.recent.note_inventory(node, inventory, now);
        }
    }
}

fn request_of(job: &ImageJob) -> Option<&Request> {
    job.request().filter(|request| request.kind == RequesterKind::Workload)
}
