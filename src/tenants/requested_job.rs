//! The ImageJobs through which ImagePulls and Kueue workloads pull: how one is asked for, and how it is read. Pure.

use std::collections::BTreeSet;

use kube::api::ObjectMeta;

use crate::api::{
    Duration, IfRegistryFails, ImageJob, ImageJobResource, ImageJobSpec, ImageState, MAX_ENTRIES, NodeChoice, NodeTask,
    Pace, Problem, PullMethod, PullPolicy, Pulling, Reason, Request, RequesterKind, Resolved, Step, Store,
};
use crate::image::Reference;
use crate::limits::TEAM_LABEL;
use crate::nodes::Node;

/// Its requester deletes a job long before this. It is for an installation that no longer serves that kind.
const TTL_SECONDS: u32 = 24 * 3600;

/// How many jobs the objects of one kind and namespace may have running.
pub const fn jobs_per_namespace(kind: RequesterKind) -> usize {
    match kind {
        RequesterKind::ImagePull => 4,
        RequesterKind::Workload => 32,
    }
}

/// A job to create for a team.
pub struct JobRequest<'a> {
    pub name: String,
    pub request: Request,
    pub images: Vec<Reference>,
    /// A job takes the first [`MAX_ENTRIES`] of them.
    pub nodes: &'a [&'a Node],
    pub pull_policy: PullPolicy,
    pub node_timeout: Duration,
    pub retries: u32,
    pub max_disk_percent: Option<u32>,
    pub if_registry_fails: IfRegistryFails,
    pub keep_layers_on: Vec<String>,
    pub annotations: Vec<(&'static str, String)>,
}

impl JobRequest<'_> {
    pub fn manifest(self) -> ImageJobResource {
        let metadata = ObjectMeta {
            name: Some(self.name),
            labels: Some([(TEAM_LABEL.to_owned(), self.request.namespace.clone())].into()),
            annotations: Some(self.annotations.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()),
            ..ObjectMeta::default()
        };
        let node_names = self.nodes.iter().take(MAX_ENTRIES).map(|node| node.name.clone()).collect();
        let spec = ImageJobSpec {
            nodes: NodeChoice { node_names, ..NodeChoice::default() },
            pulling: Pulling {
                pull: self.images,
                image_pull_policy: Some(self.pull_policy),
                pull_method: PullMethod::Kubelet,
                max_disk_percent: self.max_disk_percent,
                if_registry_fails: self.if_registry_fails,
                ..Pulling::default()
            },
            keep_layers_on: self.keep_layers_on,
            requested_by: Some(Box::new(self.request)),
            pace: Pace { node_timeout: self.node_timeout, ..Pace::default() },
            retries: self.retries,
            ttl_seconds_after_finished: Some(TTL_SECONDS),
            ..ImageJobSpec::default()
        };
        ImageJobResource { metadata, spec, status: None }
    }
}

/// A job that pulls for a team.
pub struct RequestedJob<'a> {
    pub job: &'a ImageJob,
    pub spec: &'a ImageJobSpec,
    pub request: &'a Request,
    nodes: BTreeSet<&'a str>,
}

/// Where one node stands in such a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeProgress<'a> {
    /// Its turn has yet to come, or its kubelet is pulling.
    Pulling,
    /// The kubelet has pulled the images, and the inventory has yet to show them.
    Pulled,
    Ready,
    /// It got a tag before that moved.
    Outdated,
    /// With the cause. A job lists only its first problems, which then stand for the rest.
    Failed(Option<&'a Problem>),
}

/// Why a job cannot start a pod, in words that name no other job or team.
pub struct Waiting<'a> {
    pub cause: &'a str,
    /// Whether it is at work on no node at all.
    pub is_whole_job: bool,
}

impl<'a> RequestedJob<'a> {
    /// The jobs that objects of one kind and namespace have asked for, but for those that are being deleted.
    pub fn all(jobs: &'a Store<ImageJob>, kind: RequesterKind, namespace: &str) -> Vec<Self> {
        let requested = |job: &'a ImageJob| {
            let request = job.request().filter(|it| it.kind == kind && it.namespace == namespace)?;
            let spec = job.spec.as_ref().filter(|_| !job.metadata.is_deleting())?;
            Some(Self { job, spec, request, nodes: spec.nodes.node_names.iter().map(String::as_str).collect() })
        };
        jobs.values().filter_map(|job| requested(job)).collect()
    }

    /// `None` unless the job was made for this node, as opposed to an earlier one of its name.
    pub fn progress_on(&self, node: &Node) -> Option<NodeProgress<'a>> {
        if !self.nodes.contains(node.name.as_str()) || !node.has_run(&self.job.metadata) {
            return None;
        }
        let Some(status) = &self.job.status else { return Some(NodeProgress::Pulling) };
        let progress = status.progress.as_ref().filter(|_| !self.job.is_finished());
        let task = progress.and_then(|progress| progress.tasks.iter().find(|task| task.node == node.name));
        Some(match task {
            Some(task) if task.step == Step::Measure && !task.images.any(|it| !it.is_on_node()) => NodeProgress::Pulled,
            Some(_) => NodeProgress::Pulling,
            None if status.ready_nodes.contains(&node.uid) => NodeProgress::Ready,
            None if status.outdated_nodes.contains(&node.uid) => NodeProgress::Outdated,
            None if progress.is_some_and(|it| it.is_untaken(&node.name, &node.uid)) => NodeProgress::Pulling,
            None => {
                let own = status.failures.iter().chain(&status.skips).find(|problem| problem.node == node.name);
                let is_alike = |it: &&Problem| it.reason.is_lack_of_room() == self.lacked_room_on(node);
                let alike = status.failures.iter().find(is_alike);
                NodeProgress::Failed(own.or(self.bad_image()).or(alike).or(status.failures.first()))
            }
        })
    }

    /// Whether lack of room is all that it failed for on the node.
    pub fn lacked_room_on(&self, node: &Node) -> bool {
        self.job.status.as_ref().is_some_and(|status| status.cold_nodes.contains(&node.uid))
    }

    pub fn failures(&self) -> &'a [Problem] {
        self.job.status.as_ref().map_or(&[], |status| &status.failures)
    }

    pub fn resolved(&self) -> &'a [Resolved] {
        self.job.status.as_ref().map_or(&[], |status| &status.resolved)
    }

    pub fn waiting(&self) -> Option<Waiting<'a>> {
        let status = self.job.status.as_ref()?;
        Some(Waiting { cause: status.progress.as_ref()?.waiting_cause.as_deref()?, is_whole_job: status.active == 0 })
    }

    /// Whether all that is left of it is to refresh inventories, which is worth waiting for.
    pub fn is_only_measuring(&self) -> bool {
        let Some((status, progress)) = self.job.status.as_ref().and_then(|it| Some((it, it.progress.as_ref()?))) else {
            return false;
        };
        let is_last_step =
            |task: &NodeTask| task.step == Step::Measure && !task.images.any(|it| it == ImageState::Queued);
        status.untaken(progress.tasks.len()) == 0 && progress.tasks.iter().all(is_last_step)
    }

    /// The failure for which the job gave up on all its nodes, if it did.
    pub fn bad_image(&self) -> Option<&'a Problem> {
        let status = self.job.status.as_ref()?;
        status.conditions.get("Failed").filter(|failed| failed.because(Reason::BadImage))?;
        status.failures.iter().rfind(|problem| problem.reason.is_bad_image())
    }
}
