//! Which changes trigger an ImagePull's reconcile, and what that reads. Pure.

use std::collections::BTreeSet;

use std::sync::Arc;

use jiff::Timestamp;

use crate::api::{ImageJob, ImagePull, NodeImagePolicy, RequesterKind, Store, in_namespace};
use crate::cluster::{Refusals, Versions};
use crate::context::{Change, ClusterState};
use crate::image::Fingerprint;
use crate::nodes::visits::IdleNodes;
use crate::nodes::{InventorySummary, Node};
use crate::settings::Settings;
use crate::tenants::{Admission, App, AppPod, RequestedJob, RuntimeClass, jobs_per_namespace};

/// The others wait in line.
pub const JOBS_PER_NAMESPACE: usize = jobs_per_namespace(RequesterKind::ImagePull);

/// The keys of the ImagePulls to reconcile after a change. Some may be gone, and have left a job.
pub fn triggers(change: &Change<'_>, state: &ClusterState) -> Vec<String> {
    let pulls = &state.tenants.pulls;
    let requester = |job: &ImageJob| job.request().filter(|it| it.kind == RequesterKind::ImagePull).cloned();
    let all =
        || pulls.keys().cloned().chain(state.jobs.values().filter_map(|job| Some(requester(job)?.key()))).collect();
    let next_in_line = |namespace: &str| {
        line(pulls, namespace).into_iter().take(JOBS_PER_NAMESPACE).map(|pull| pull.metadata.key()).collect::<Vec<_>>()
    };
    let pulls_of = |gone: BTreeSet<&Fingerprint>| {
        let has_lost = |pull: &ImagePull| pull.status.images.iter().any(|it| gone.contains(&Fingerprint::of(it)));
        pulls.iter().filter(|(_, pull)| !gone.is_empty() && has_lost(pull)).map(|(key, _)| key.clone()).collect()
    };
    let lacking_nodes = || state.tenants.pulls_that_lack_nodes().into_iter().map(|pull| pull.metadata.key());
    match change {
        Change::Startup | Change::RuntimeClass => all(),
        Change::ImagePull(pull) if pull.is_health_change() => all(),
        Change::Job(job) if job.is_health_change() => all(),
        Change::Inventory(inventory) if inventory.is_health_change() => all(),
        Change::Node(Versions { old: Some(old), new: Some(new) }) if !old.is_scheduled_unlike(new) => {
            pulls_of(old.images.iter().filter(|image| !new.images.contains(image)).collect())
        }
        Change::Node(node) if node.is_health_change() => all(),
        // There may be thousands of labelled workloads, and a node concerns only those that have it or need another.
        Change::Node(node) => {
            let has_it = |pull: &ImagePull, node: &Node| {
                pull.status.progress.chosen.contains(&node.uid) || pull.status.progress.ready.contains(&node.uid)
            };
            let concerned =
                pulls.iter().filter(|(_, it)| !it.is_from_label() || node.iter().any(|node| has_it(it, node)));
            concerned.map(|(key, _)| key.clone()).chain(lacking_nodes()).collect()
        }
        Change::Policy(policy) if policy.iter().any(|it| it.spec.wait_for_image_pulls) => lacking_nodes().collect(),
        Change::PendingPod(pod) => {
            pod.iter().flat_map(|pod| state.tenants.pulls_for(pod)).map(|pull| pull.metadata.key()).collect()
        }
        Change::ImagePull(pull) => {
            let has_left_line = pull.old.is_some_and(is_in_line) && !pull.new.is_some_and(is_in_line);
            let next = pull.old.filter(|_| has_left_line).map(|pull| next_in_line(&pull.metadata.namespace));
            pull.iter().map(|pull| pull.metadata.key()).chain(next.unwrap_or_default()).collect()
        }
        Change::Job(job) => {
            let Some(request) = job.iter().find_map(requester) else { return Vec::new() };
            let has_ended = job.new.is_none_or(|job| job.is_finished());
            [request.key()]
                .into_iter()
                .chain(if has_ended { next_in_line(&request.namespace) } else { Vec::new() })
                .collect()
        }
        Change::App(app) => {
            let Some((namespace, name)) = app.iter().find_map(|app| app.key.split_once('/')) else { return all() };
            let is_for_it = |pull: &&ImagePull| pull.spec.workload.as_ref().is_some_and(|it| it.name == name);
            in_namespace(pulls, namespace).filter(is_for_it).map(|pull| pull.metadata.key()).collect()
        }
        Change::Inventory(Versions { old: Some(old), new: Some(new) })
            if (&old.held, &old.unconfirmed) == (&new.held, &new.unconfirmed) =>
        {
            pulls_of(old.images.iter().filter(|image| !new.has(**image)).collect())
        }
        // The node may have become a holder of any of its images, or have ceased to be one.
        Change::Inventory(inventory) => pulls_of(inventory.iter().flat_map(|it| &it.images).collect()),
        _ => Vec::new(),
    }
}

/// One that has not been looked at yet will most likely need a job too.
fn is_in_line(pull: &ImagePull) -> bool {
    let is_new = pull.status.observed_generation != pull.metadata.generation;
    (is_new || pull.status.progress.is_queued) && !pull.metadata.is_deleting()
}

/// The ImagePulls of a namespace that wait for a job, oldest first.
fn line<'a>(pulls: &'a Store<ImagePull>, namespace: &str) -> Vec<&'a ImagePull> {
    let mut line: Vec<_> = in_namespace(pulls, namespace).filter(|pull| is_in_line(pull)).collect();
    line.sort_by_key(|pull| pull.metadata.creation_timestamp);
    line
}

/// What has been read for an ImagePull besides the caches.
#[derive(Debug, Default)]
pub struct Reads {
    /// The workload that it is for, or `None` if that does not exist. An error says why it cannot be decoded.
    pub app: Option<Result<App, String>>,
    /// Its pods. Unless the ImagePull follows it or has a `nodeLimit`, only those that are Pending.
    pub pods: Vec<Arc<AppPod>>,
    /// If they are from an earlier list: when there can be a new one.
    pub pods_expire: Option<Timestamp>,
    /// Whether a ResourceQuota may count helpers. It is looked up only at a rollout.
    pub has_quota: bool,
    /// What admission makes of the workload's pods. `None` if the dry run was refused.
    pub workload_pod: Option<Admission>,
    /// The same for a pod of the ImagePull's own images.
    pub plain_pod: Option<Admission>,
    /// It is filled in only when a retry is due.
    pub idle_nodes: IdleNodes,
}

/// All that an ImagePull's planner reads.
pub struct View<'a> {
    /// `None` if it is gone.
    pub pull: Option<&'a ImagePull>,
    pub reads: &'a Reads,
    /// The jobs that name it, or an earlier ImagePull of its name.
    pub jobs: Vec<RequestedJob<'a>>,
    /// Whether its namespace has room for another job of its.
    pub may_start_job: bool,
    /// Those of all namespaces.
    pub all_jobs: &'a Store<ImageJob>,
    /// Those with `waitForImagePulls`.
    waiting_policies: Vec<&'a NodeImagePolicy>,
    pub nodes: &'a Store<Node>,
    pub inventories: &'a Store<InventorySummary>,
    pub runtime_classes: &'a Store<RuntimeClass>,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
}

impl<'a> View<'a> {
    /// Returns `None` while a cache is stale, which could show an ImagePull as gone. The cache's recovery is a trigger.
    pub fn new(state: &'a ClusterState, key: &str, reads: &'a Reads, refusals: &'a Refusals) -> Option<Self> {
        let ClusterState { jobs, nodes, inventories, policies, settings, tenants, .. } = state;
        let (pulls, runtime_classes) = (&tenants.pulls, &tenants.runtime_classes);
        let awaits_classes = settings.serves_image_pulls && runtime_classes.is_listing;
        if pulls.is_stale() || jobs.is_stale() || nodes.is_stale() || inventories.is_stale() || awaits_classes {
            return None;
        }
        let (namespace, _) = key.split_once('/')?;
        let all_jobs = jobs;
        let mut jobs = RequestedJob::all(all_jobs, RequesterKind::ImagePull, namespace);
        let running = jobs.iter().filter(|it| !it.job.is_finished()).count();
        let ahead = line(pulls, namespace).iter().take_while(|pull| pull.metadata.key() != key).count();
        jobs.retain(|job| job.request.key() == key);
        let (pull, may_start_job) = (pulls.get(key).map(|pull| &**pull), running + ahead < JOBS_PER_NAMESPACE);
        Some(Self {
            pull,
            reads,
            jobs,
            may_start_job,
            all_jobs,
            waiting_policies: policies.values().map(|it| &**it).filter(|it| it.spec.wait_for_image_pulls).collect(),
            nodes,
            inventories,
            runtime_classes,
            refusals,
            settings,
        })
    }

    /// The keys of the node's startup taints that wait for ImagePulls.
    pub fn awaited_taints(&self, node: &Node) -> Vec<&'a str> {
        let policies = self.waiting_policies.iter().filter(|policy| policy.spec.nodes.matches(node));
        let keys = policies.filter_map(|policy| policy.spec.startup_taint.as_deref());
        keys.filter(|key| node.taints.iter().any(|taint| taint.key == *key)).collect()
    }
}
