//! Decides from which nodes to take a policy's pins. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::api::ObjectMeta;

use super::view::View;
use crate::api::{ImageJob, ImageJobResource, ImageJobSpec, MAX_ENTRIES, NodeChoice, text};
use crate::cluster::{Effect, Plan};
use crate::nodes::{InventorySummary, Node};

/// A job has no owner, since its policy may be gone. A node on which it failed is tried again once it has expired.
const JOB_TTL_SECONDS: u32 = 120;

/// A policy that still pins on a node corrects its pins there through its own jobs.
pub fn plan(view: &View<'_>, now: Timestamp) -> Plan<()> {
    let mut plan = Plan::default();
    let is_wanted = |node: &Node| {
        view.policy.is_some_and(|it| it.spec.pins() && it.spec.nodes.matches(node) && !it.metadata.is_deleting())
    };
    let jobs = view.jobs.values().filter(|job| unpins(job, view.policy_name));
    // One that has done its work leaves inventories without the pins, so any that they show now are new.
    let unsettled = jobs.filter(|job| !job.is_finished() || !has_succeeded_everywhere(job));
    let in_hand: BTreeSet<_> =
        unsettled.filter_map(|job| job.spec.as_ref()).flat_map(|it| &it.nodes.node_names).collect();
    let is_open = |node: &&Node| node.skip_reason().is_none() && !is_wanted(node) && !in_hand.contains(&node.name);
    let pinned = |node: &'_ Node| {
        let inventory = InventorySummary::of(view.inventories, node)?;
        let is_pinned = inventory.pins.iter().any(|pin| *pin.policy == *view.policy_name);
        is_pinned.then(|| (node.name.clone(), inventory.observed.to_string()))
    };
    let (node_names, looks): (Vec<_>, Vec<_>) =
        view.nodes.values().map(|node| &**node).filter(is_open).filter_map(pinned).take(MAX_ENTRIES).unzip();

    // The name follows from what was seen, so the same sight never makes a second job.
    let identity: Vec<_> = node_names.iter().chain(&looks).map(String::as_str).chain([view.policy_name]).collect();
    let name = text::child_name(&[view.policy_name, "unpin"], &identity);
    let is_made = view.jobs.contains_key(&name);
    if !node_names.is_empty() && !is_made && view.refusals.backing_off(&name, &mut plan.requeue, now).is_none() {
        let spec = ImageJobSpec {
            nodes: NodeChoice { node_names, ..NodeChoice::default() },
            pinned_by: Some(view.policy_name.to_owned()),
            ttl_seconds_after_finished: Some(JOB_TTL_SECONDS),
            ..ImageJobSpec::default()
        };
        let metadata = ObjectMeta { name: Some(name), ..ObjectMeta::default() };
        plan.effects.push(Effect::create_job(ImageJobResource { metadata, spec, status: None }));
    }
    plan
}

fn unpins(job: &ImageJob, policy: &str) -> bool {
    job.spec.as_ref().is_some_and(|spec| spec.pinned_by.as_deref() == Some(policy) && spec.pulling.pull.is_empty())
}

fn has_succeeded_everywhere(job: &ImageJob) -> bool {
    job.status.as_ref().is_some_and(|status| status.succeeded == status.desired && status.warnings.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::NodeImagePolicy;
    use crate::cluster::{Child, Refusals};
    use crate::testing::{at, from_json, node, nodes, store};

    /// The nodes of the job that is created, where the policy `warm` has pins on the nodes `gpu` and `cpu`.
    fn unpinned(policy: Option<Value>, jobs: Vec<Value>) -> Vec<String> {
        let nodes = nodes(["gpu", "cpu", "bare"].map(|name| node(name, &[("pool", name)])));
        let inventory = |(name, policy): (&str, &str)| {
            let owners = json!([{"uid": nodes[name].uid, "controller": true}]);
            let status = json!({"observedTime": at(1), "images": [{"names": ["a.io/app:1"], "pinnedBy": [policy]}]});
            json!({"metadata": {"name": name, "ownerReferences": owners}, "status": status})
        };
        let inventories = store([("gpu", "warm"), ("cpu", "warm"), ("bare", "other")].map(inventory));
        let policy: Option<NodeImagePolicy> = policy.map(|spec| from_json(json!({"metadata": {}, "spec": spec})));
        let (policy, jobs, refusals) = (policy.as_ref(), &store(jobs), &Refusals::default());
        let view = View { policy_name: "warm", policy, jobs, nodes: &nodes, inventories: &inventories, refusals };
        match plan(&view, at(2)).effects.pop() {
            Some(Effect::Create(Child::Job(job))) => job.spec.nodes.node_names,
            _ => Vec::new(),
        }
    }

    #[test]
    fn pins_go_where_their_policy_no_longer_asks_for_them() {
        for (policy, expected) in [
            (None, &["cpu", "gpu"][..]),
            (Some(json!({"pull": ["a.io/app:1"]})), &["cpu", "gpu"]),
            (Some(json!({"keep": ["*"], "pin": true})), &["cpu", "gpu"]),
            (Some(json!({"pull": ["a.io/app:1"], "pin": true, "nodeSelector": {"pool": "gpu"}})), &["cpu"]),
            (Some(json!({"pull": ["a.io/app:2"], "pin": true})), &[]),
        ] {
            assert_eq!(unpinned(policy.clone(), Vec::new()), expected, "{policy:?}");
        }
    }

    #[test]
    fn a_node_gets_no_second_job_while_one_runs_or_has_lately_failed() {
        for (status, expected) in [
            (json!({"phase": "Running"}), &["gpu"][..]),
            (json!({"phase": "Failed", "desired": 1, "failed": 1}), &["gpu"]),
            (json!({"phase": "Completed", "desired": 1, "succeeded": 1}), &["cpu", "gpu"]),
        ] {
            let job = json!({"metadata": {"name": "old"}, "spec": {"pinnedBy": "warm", "nodeNames": ["cpu"]}, "status": status});
            assert_eq!(unpinned(None, vec![job]), expected, "{status}");
        }
    }
}
