//! Which changes may leave a pin that is not wanted, and what a reconcile reads. Pure.

use std::collections::BTreeSet;

use crate::api::{ImageJob, NodeImagePolicy, Store};
use crate::cluster::Refusals;
use crate::context::{Change, ClusterState};
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;
use crate::settings::Settings;

/// The names of the policies whose pins to look at after a change.
pub fn triggers(change: &Change<'_>, state: &ClusterState) -> Vec<String> {
    fn pinners<'a>(inventories: impl Iterator<Item = &'a InventorySummary>) -> Vec<String> {
        let names: BTreeSet<_> = inventories.flat_map(|inventory| &inventory.pins).map(|pin| &*pin.policy).collect();
        names.into_iter().map(str::to_owned).collect()
    }
    let all = || pinners(state.inventories.values().map(|inventory| &**inventory));
    match change {
        Change::Startup => all(),
        Change::Policy(policy) if policy.is_health_change() => all(),
        Change::Job(job) if job.is_health_change() => all(),
        Change::Node(node) if node.is_health_change() => all(),
        Change::Inventory(inventory) if inventory.is_health_change() => all(),
        Change::Policy(policy) => policy.iter().map(|policy| policy.metadata.name.clone()).collect(),
        Change::Job(job) => job.iter().filter_map(|job| job.spec.as_ref()?.pinned_by.clone()).collect(),
        Change::Node(node) => {
            pinners(node.iter().filter_map(|node| InventorySummary::even_if_empty(&state.inventories, node)))
        }
        Change::Inventory(inventory) => pinners(inventory.iter()),
        _ => Vec::new(),
    }
}

/// All that the planner reads.
pub struct View<'a> {
    pub policy_name: &'a str,
    pub policy: Option<&'a NodeImagePolicy>,
    pub jobs: &'a Store<ImageJob>,
    pub nodes: &'a Store<Node>,
    pub inventories: &'a Store<InventorySummary>,
    pub pods: &'a Store<Pod>,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
}

impl<'a> View<'a> {
    /// Returns `None` while a cache is stale, which could show a policy as gone. The cache's recovery is a trigger.
    pub fn new(state: &'a ClusterState, policy_name: &'a str, refusals: &'a Refusals) -> Option<Self> {
        let ClusterState { policies, jobs, nodes, inventories, pods, settings, .. } = state;
        if policies.is_stale() || jobs.is_stale() || nodes.is_stale() || inventories.is_stale() {
            return None;
        }
        let policy = policies.get(policy_name).map(|policy| &**policy).filter(|_| !settings.is_uninstalling);
        Some(Self { policy_name, policy, jobs, nodes, inventories, pods, refusals, settings })
    }
}
