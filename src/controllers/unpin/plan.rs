//! Decides from which nodes to take a policy's pins. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::api::ObjectMeta;

use super::view::View;
use crate::api::{Duration, ImageJob, ImageJobResource, ImageJobSpec, MAX_ENTRIES, NodeChoice, in_namespace, text};
use crate::cluster::{Effect, Plan};
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;

/// Pods are no trigger here, since nearly all of their changes do not matter.
const WORKER_POLL: Duration = Duration::seconds(2);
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
    let still_pinning = nodes_with_pinning_workers(view);
    let pinned = |node: &'_ Node| {
        let inventory = InventorySummary::even_if_empty(view.inventories, node)?;
        if !inventory.has_pins_of(view.policy_name) {
            return None;
        }
        if still_pinning.contains(node.name.as_str()) {
            plan.requeue.by(WORKER_POLL.after(now));
            return None;
        }
        Some((node.name.clone(), inventory.observed.to_string()))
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

/// A worker whose job has gone may have been the policy's, and could set its pins after they were taken away.
fn nodes_with_pinning_workers<'a>(view: &View<'a>) -> BTreeSet<&'a str> {
    let may_pin = |pod: &&Pod| {
        let Some(owner) = pod.job().filter(|_| !pod.has_ended()) else { return false };
        let job = view.jobs.get(owner.name).filter(|job| job.metadata.uid == owner.uid);
        job.is_none_or(|job| job.spec.as_ref().is_some_and(|it| it.pinned_by.as_deref() == Some(view.policy_name)))
    };
    in_namespace(view.pods, &view.settings.namespace).filter(may_pin).map(|pod| pod.node.as_str()).collect()
}

fn unpins(job: &ImageJob, policy: &str) -> bool {
    job.only_unpins() && job.effective_spec().pinned_by.as_deref() == Some(policy)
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
    use crate::settings::Settings;
    use crate::testing::{at, from_json, node, nodes, store};

    /// The nodes of the job that is created, where the policy `warm` has pins on the nodes `gpu` and `cpu`.
    fn unpinned(policy: Option<Value>, jobs: Vec<Value>) -> Vec<String> {
        let status =
            |policy: &str| json!({"observedTime": at(1), "images": [{"names": ["a.io/app:1"], "pinnedBy": [policy]}]});
        unpinned_among(status, policy, jobs, Vec::new())
    }

    fn unpinned_among(
        status: fn(&str) -> Value,
        policy: Option<Value>,
        jobs: Vec<Value>,
        pods: Vec<Value>,
    ) -> Vec<String> {
        let nodes = nodes(["gpu", "cpu", "bare"].map(|name| node(name, &[("pool", name)])));
        let inventory = |(name, policy): (&str, &str)| {
            let owners = json!([{"uid": nodes[name].uid, "controller": true}]);
            json!({"metadata": {"name": name, "ownerReferences": owners}, "status": status(policy)})
        };
        let inventories = store([("gpu", "warm"), ("cpu", "warm"), ("bare", "other")].map(inventory));
        let policy: Option<NodeImagePolicy> = policy.map(|spec| from_json(json!({"metadata": {}, "spec": spec})));
        let (policy, jobs, refusals) = (policy.as_ref(), &store(jobs), &Refusals::default());
        let settings = &Settings { namespace: "own".to_owned(), ..Settings::default() };
        let pods = &store(pods);
        let view = View {
            policy_name: "warm",
            policy,
            jobs,
            nodes: &nodes,
            inventories: &inventories,
            pods,
            refusals,
            settings,
        };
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
    fn pins_that_no_worker_has_reported_go_once_that_worker_has_ended() {
        let pending = |policy: &str| json!({"pendingPins": [policy]});
        let owners = json!([{"kind": "ImageJob", "name": "gone", "uid": "gone"}]);
        let worker = json!({"metadata": {"name": "it", "namespace": "own", "ownerReferences": owners}, "spec": {"nodeName": "cpu"}});
        assert_eq!(unpinned_among(pending, None, Vec::new(), vec![worker]), ["gpu"]);
        assert_eq!(unpinned_among(pending, None, Vec::new(), Vec::new()), ["cpu", "gpu"]);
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
