//! Which changes trigger a job's reconcile, and what that reads. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, PodTemplateSpec};

use super::names::{companion_name, pod_key, pod_name};
use crate::api::{Duration, ImageJob, ImageJobStatus, Members, Mode, NodeTask, Resolved, Step, Store, in_namespace};
use crate::cluster::Refusals;
use crate::context::{Change, ClusterState};
use crate::limits::Slots;
use crate::nodes::{InventorySummary, Node};
use crate::pods::{HELPER, Pod, State, WORKER};
use crate::protocol::{Record, Stage};
use crate::settings::Settings;
use crate::share::JobReports;
use crate::tenants::LimitRange;

/// A pod that has not started by now may have an Event that says why.
pub const STALL: Duration = Duration::seconds(4);
const ASKER_PREFIX: &str = "imagejob:";

/// The key under which a job asks for slots.
pub fn asker(job: &str) -> String {
    format!("{ASKER_PREFIX}{job}")
}

/// The names of the jobs to reconcile after a change.
pub fn triggers(change: &Change<'_>, state: &ClusterState, slots: &Slots) -> Vec<String> {
    let unfinished = || state.jobs.iter().filter(|(_, job)| !job.is_finished()).map(|(name, _)| name.clone());
    match change {
        Change::Startup => {
            let owners = state.pods.values().filter_map(|pod| Some(pod.job()?.name.to_owned()));
            state.jobs.keys().cloned().chain(owners).chain(slots.askers(ASKER_PREFIX)).collect()
        }
        // A job that ends or goes may free slots for the others.
        Change::Job(job) => job.iter().map(|job| job.metadata.name.clone()).chain(unfinished()).collect(),
        Change::WorkerReport(job) => vec![(*job).to_owned()],
        Change::Node(_) => unfinished().collect(),
        Change::Pod(pod) => {
            let owners = pod.iter().filter_map(|pod| pod.job());
            owners.map(|job| job.name.to_owned()).chain(slots.askers(ASKER_PREFIX)).collect()
        }
        _ => Vec::new(),
    }
}

/// All that a job's planner reads.
pub struct View<'a> {
    pub job: &'a ImageJob,
    /// All jobs, this one too.
    pub jobs: &'a Store<ImageJob>,
    pub nodes: &'a Store<Node>,
    /// The pods that work for the job, by name.
    pub pods: BTreeMap<&'a str, &'a Pod>,
    pub reports: &'a PodReports,
    pub refusals: &'a Refusals,
    /// All of Stowage's pods, which show who holds a slot.
    pub all_pods: &'a Store<Pod>,
    pub inventories: &'a Store<InventorySummary>,
    pub limit_ranges: &'a Store<LimitRange>,
    /// For a job with `keepReferenced`: that some of the images are past the limit, and not spared.
    pub references_warning: Option<&'a str>,
    pub settings: &'a Settings,
}

impl<'a> View<'a> {
    pub fn new(state: &'a ClusterState, job: &'a ImageJob, reports: &'a PodReports, refusals: &'a Refusals) -> Self {
        let ClusterState { jobs, nodes, pods: all_pods, inventories, settings, .. } = state;
        // A tenant's pod can name any job, so only a helper is taken from the team's namespace.
        let of_team = job.request().into_iter().flat_map(|request| in_namespace(all_pods, &request.namespace));
        let all = of_team.filter(|pod| pod.role() == HELPER).chain(in_namespace(all_pods, &settings.namespace));
        let owned = all.filter(|pod| pod.works_for(&job.metadata));
        let pods = owned.map(|pod| (pod.metadata.name.as_str(), pod)).collect();
        let keeps_referenced = !job.is_finished() && job.effective_spec().keeps_referenced();
        let referenced = keeps_referenced.then(|| state.referenced_images()?.ok()).flatten();
        let references_warning = referenced.and_then(|referenced| referenced.warning.as_deref());
        let limit_ranges = &state.tenants.limits;
        Self {
            job,
            jobs,
            nodes,
            pods,
            reports,
            refusals,
            all_pods,
            inventories,
            limit_ranges,
            references_warning,
            settings,
        }
    }

    pub fn pod_of(&self, task: &NodeTask) -> Option<&'a Pod> {
        let (pod, is_helper) = (self.pods.get(pod_name(self.job, task).as_str())?, task.step == Step::KubeletPull);
        Some(*pod).filter(|pod| is_helper || pod.role() != HELPER)
    }

    /// Whether a worker cannot start because the node has no folder where containerd's content store was expected.
    pub fn lacks_content_store(&self, pod: &Pod) -> bool {
        let warning = self.reports.warnings.get(&pod.metadata.name);
        !pod.has_started() && warning.is_some_and(|warning| warning.contains("is not a directory"))
    }

    pub fn companion_of(&self, task: &NodeTask) -> Option<&'a Pod> {
        self.pods.get(companion_name(self.job, task)?.as_str()).copied().filter(|pod| pod.role() != HELPER)
    }
}

/// What is known of a job's pods besides what the cache holds.
#[derive(Clone, Debug, Default)]
pub struct PodReports {
    /// By the name of a pod whose worker has exited. The record is `None` if its log could not be read.
    pub records: BTreeMap<String, Option<Record>>,
    /// The same for a pulling worker that is past its `nodeTimeout`, with the pulls that it has finished.
    pub overdue_records: BTreeMap<String, Option<Record>>,
    /// The same for a worker that has done its pulls, and runs on.
    pub landed_records: BTreeMap<String, Option<Record>>,
    pub workers: JobReports,
    /// For a job that is about to begin: the hash of its new key's token, or why it has no key.
    pub key: Option<Result<String, String>>,
    /// For a Kueue workload's job that is about to begin: what the registry has lately confirmed to its namespace.
    pub confirmed: Vec<Resolved>,
    /// The latest Warning about each pod that has not started.
    pub warnings: BTreeMap<String, String>,
    pub warnings_read: Timestamp,
    /// The PodTemplate of a job that has no spec.
    pub template: Option<PodTemplateSpec>,
}

impl PodReports {
    pub fn add_record(&mut self, log: &WorkerLog, record: Option<Record>) {
        let records = match log.state {
            WorkerState::Exited(_) => &mut self.records,
            WorkerState::Landed | WorkerState::Measured => &mut self.landed_records,
            WorkerState::Overdue => &mut self.overdue_records,
        };
        records.insert(log.pod.metadata.name.clone(), record);
    }
}

/// A worker whose log is to be read.
#[derive(Clone, Debug)]
pub struct WorkerLog {
    pub pod: Arc<Pod>,
    pub state: WorkerState,
}

/// Why a worker's log is of interest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkerState {
    Exited(Timestamp),
    /// It has done its own pulls, and runs on.
    Landed,
    /// It has logged a second record, on what the kubelet has pulled.
    Measured,
    /// It is still pulling at its `nodeTimeout`, so the log has only the pulls that have ended so far.
    Overdue,
}

/// The step and the pod of each of the job's tasks that has a pod.
pub fn task_pods(state: &ClusterState, job: &ImageJob) -> Vec<(Step, Arc<Pod>)> {
    let with_pod = |task: &NodeTask| {
        let pod = state.pods.get(&pod_key(job, task, &state.settings))?;
        pod.works_for(&job.metadata).then(|| (task.step, pod.clone()))
    };
    let progress = job.status.as_ref().and_then(|status| status.progress.as_ref());
    progress
        .iter()
        .flat_map(|progress| progress.tasks.iter().chain(&progress.holders.tasks))
        .filter_map(with_pod)
        .collect()
}

/// The UIDs of the job's pods that have neither ended nor been deleted.
pub fn live_pods(state: &ClusterState, job: &ImageJob) -> BTreeSet<String> {
    let pods = in_namespace(&state.pods, &state.settings.namespace);
    pods.filter(|pod| pod.metadata.is_owned_by(&job.metadata) && pod.is_live())
        .map(|pod| pod.metadata.uid.clone())
        .collect()
}

/// `landed` is [`JobReports::landed`].
pub fn logs_to_read(
    job: &ImageJob,
    task_pods: Vec<(Step, Arc<Pod>)>,
    landed: &BTreeMap<String, Stage>,
    now: Timestamp,
) -> Vec<WorkerLog> {
    let timeout = job.effective_spec().pace.node_timeout;
    let log_of = |(step, pod): (Step, Arc<Pod>)| match pod.container(WORKER)?.state {
        _ if step == Step::KubeletPull => None,
        State::Exited { at, .. } => Some(WorkerLog { pod, state: WorkerState::Exited(at) }),
        // The API server gives no log before the kubelet has reported the container as running.
        State::Running if step == Step::Measure => {
            let has_measured = landed.get(&pod.metadata.uid) == Some(&Stage::Serving);
            has_measured.then_some(WorkerLog { pod, state: WorkerState::Measured })
        }
        State::Running if landed.contains_key(&pod.metadata.uid) => Some(WorkerLog { pod, state: WorkerState::Landed }),
        State::Running if step == Step::Pull && now >= timeout.after(pod.metadata.creation_timestamp) => {
            Some(WorkerLog { pod, state: WorkerState::Overdue })
        }
        _ => None,
    };
    task_pods.into_iter().filter_map(log_of).collect()
}

pub fn is_stalled(pod: &Pod, now: Timestamp) -> bool {
    !pod.has_started() && now >= STALL.after(pod.metadata.creation_timestamp)
}

/// By the pod's name, the last of `events` that may keep it from starting.
pub fn warnings_about<'a>(pods: impl Iterator<Item = &'a Pod>, events: Vec<Event>) -> BTreeMap<String, String> {
    let names: BTreeMap<_, _> = pods.map(|pod| (&pod.metadata.uid, &pod.metadata.name)).collect();
    // The kubelet warns of a missing pull secret, and starts the pod all the same.
    let obstacles =
        events.into_iter().filter(|event| event.reason.as_deref() != Some("FailedToRetrieveImagePullSecret"));
    obstacles.filter_map(|event| Some(((*names.get(&event.involved_object.uid?)?).clone(), event.message?))).collect()
}

/// Whether the job is about to begin, and its workers will have something to report.
pub fn needs_key(job: &ImageJob, settings: &Settings) -> bool {
    let (spec, progress) = (job.effective_spec(), job.status.as_ref().and_then(|status| status.progress.as_ref()));
    let is_new = !job.is_finished() && progress.is_none_or(|progress| progress.members == Members::default());
    let pulls = !spec.pulling.pull.is_empty() && !spec.removal.dry_run;
    is_new && pulls && !job.metadata.is_deleting() && settings.endpoint.is_some()
}

pub fn needs_template(job: &ImageJob) -> bool {
    let mode = job.status.as_ref().and_then(|status| status.mode);
    job.spec.is_none() && !job.is_finished() && mode != Some(Mode::DryRun)
}

/// A task's node, unless that is gone or has been replaced by another of its name.
pub fn node_of(nodes: &Store<Node>, status: &ImageJobStatus, task: &NodeTask) -> Option<Arc<Node>> {
    let members = &status.progress.as_ref()?.members;
    nodes.get(&task.node).filter(|node| task.step == Step::Serve || members.contains(&node.uid)).cloned()
}
