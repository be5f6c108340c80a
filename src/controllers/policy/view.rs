//! Which changes trigger a policy's reconcile, and what that reads. Pure.

use jiff::Timestamp;

use crate::api::{Duration, ImageJob, NodeImagePolicy, Store};
use crate::cluster::Refusals;
use crate::context::{Change, ClusterState};
use crate::nodes::visits::IdleNodes;
use crate::nodes::{InventorySummary, Node};
use crate::settings::Settings;
use crate::tenants::TenantState;

/// The names of the policies to reconcile after a change.
pub fn triggers(change: &Change<'_>, state: &ClusterState) -> Vec<String> {
    match change {
        // Policies that share a taint wait for each other, so any of these may matter to any policy.
        Change::Startup | Change::Policy(_) | Change::Job(_) | Change::Node(_) | Change::Inventory(_) => {
            state.policies.keys().cloned().collect()
        }
        Change::ImagePull(_) | Change::PendingPod(_) => {
            let waiting = state.policies.iter().filter(|(_, policy)| policy.spec.wait_for_image_pulls);
            // The first policy of a taint lifts it for all.
            let taints: Vec<_> = waiting.map(|(_, policy)| &policy.spec.startup_taint).collect();
            let concerned = state.policies.iter().filter(|(_, policy)| taints.contains(&&policy.spec.startup_taint));
            concerned.map(|(name, _)| name.clone()).collect()
        }
        _ => Vec::new(),
    }
}

/// The names of the nodes of which the planner is about to need to know whether they are idle.
pub fn nodes_to_check(policy: &NodeImagePolicy, nodes: &Store<Node>, now: Timestamp) -> Vec<String> {
    let NodeImagePolicy { metadata, spec, status } = policy;
    let is_due = |time: Timestamp| time <= Duration::seconds(1).after(now);
    let last_refresh = status.last_refresh_time.unwrap_or(metadata.creation_timestamp);
    let is_refreshing = status.progress.awaits_look || is_due(spec.refresh.after(last_refresh));
    let is_retrying =
        |node: &Node| status.progress.retry_time.is_some_and(is_due) && status.progress.tried.contains(&node.uid);
    let makes_jobs = !spec.suspend && (!spec.pulling.pull.is_empty() || spec.clean.is_some());
    let wanted = nodes.values().filter(|node| makes_jobs && (is_refreshing || is_retrying(node)));
    wanted.filter(|node| node.ready && spec.nodes.matches(node)).map(|node| node.name.clone()).collect()
}

/// All that a policy's planner reads.
pub struct View<'a> {
    pub policy: &'a NodeImagePolicy,
    pub policies: &'a Store<NodeImagePolicy>,
    pub jobs: &'a Store<ImageJob>,
    pub nodes: &'a Store<Node>,
    pub inventories: &'a Store<InventorySummary>,
    pub tenants: &'a TenantState,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
    /// Whether the manager has the permission to patch nodes.
    pub may_untaint: bool,
    /// Among [`nodes_to_check`].
    pub idle_nodes: &'a IdleNodes,
}

impl<'a> View<'a> {
    /// Returns `None` if the policy is gone, or while a cache is stale, which would show work that is done as yet to
    /// do. The cache's recovery is a trigger.
    pub fn new(
        state: &'a ClusterState,
        name: &str,
        refusals: &'a Refusals,
        may_untaint: bool,
        idle_nodes: &'a IdleNodes,
    ) -> Option<Self> {
        let ClusterState { policies, jobs, nodes, inventories, tenants, settings, .. } = state;
        if policies.is_stale() || jobs.is_stale() || nodes.is_stale() || inventories.is_stale() {
            return None;
        }
        Some(Self {
            policy: policies.get(name)?,
            policies,
            jobs,
            nodes,
            inventories,
            tenants,
            refusals,
            settings,
            may_untaint,
            idle_nodes,
        })
    }
}
