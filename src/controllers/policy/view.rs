//! Which changes trigger a policy's reconcile, and what that reads. Pure.

use crate::api::{ImageJob, NodeImagePolicy, Store};
use crate::cluster::Refusals;
use crate::context::{Change, ClusterState};
use crate::nodes::{InventorySummary, Node};
use crate::settings::Settings;

/// The names of the policies to reconcile after a change.
pub fn triggers(change: &Change<'_>, state: &ClusterState) -> Vec<String> {
    match change {
        // Policies that share a taint wait for each other, so any of these may matter to any policy.
        Change::Startup | Change::Policy(_) | Change::Job(_) | Change::Node(_) | Change::Inventory(_) => {
            state.policies.keys().cloned().collect()
        }
        _ => Vec::new(),
    }
}

/// All that a policy's planner reads.
pub struct View<'a> {
    pub policy: &'a NodeImagePolicy,
    pub policies: &'a Store<NodeImagePolicy>,
    pub jobs: &'a Store<ImageJob>,
    pub nodes: &'a Store<Node>,
    pub inventories: &'a Store<InventorySummary>,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
    /// Whether the manager has the permission to patch nodes.
    pub may_untaint: bool,
}

impl<'a> View<'a> {
    /// Returns `None` if the policy is gone, or while a cache is stale, which would show work that is done as yet to
    /// do. The cache's recovery is a trigger.
    pub fn new(state: &'a ClusterState, name: &str, refusals: &'a Refusals, may_untaint: bool) -> Option<Self> {
        let ClusterState { policies, jobs, nodes, inventories, settings, .. } = state;
        if policies.is_stale() || jobs.is_stale() || nodes.is_stale() || inventories.is_stale() {
            return None;
        }
        Some(Self { policy: policies.get(name)?, policies, jobs, nodes, inventories, refusals, settings, may_untaint })
    }
}
