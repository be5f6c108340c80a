//! A task: one pod of Stowage's on one node, as the limits see it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::api::{Duration, Meta, Store, in_namespace};
use crate::nodes::Node;
use crate::pods::Pod;
use crate::settings::Settings;

/// On a job that pulls for a policy: the key of the startup taint that waits for its images.
pub const STARTUP_TAINT_ANNOTATION: &str = "stowage.dev/startup-taint";
/// On a job that a workload's quota waits for.
pub const URGENT_ANNOTATION: &str = "stowage.dev/urgent";
/// On a job that pulls for a team, and on its workers: the team's namespace.
pub const TEAM_LABEL: &str = "stowage.dev/team";
const WORK_LABEL: &str = "stowage.dev/work";
const URGENT_LABEL: &str = "stowage.dev/urgent";

/// A deleted pod that is still there after this long has a kubelet that is down or stuck.
const TERMINATION: Duration = Duration::seconds(15);

/// One pod on one node, running or waiting for a slot.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskPod {
    /// The pod's `namespace/name`.
    pub pod: String,
    pub node: String,
    pub requester: Requester,
    /// The UID of its job. The pods of one job share a slot on their node.
    pub job: String,
    /// Whether its job holds that slot already.
    pub has_slot: bool,
    pub work: Work,
    /// Whether a startup taint or a workload's quota waits for it.
    pub is_urgent: bool,
    /// When it began to wait, or when its pod was created.
    pub since: Timestamp,
    /// When its pod was deleted, if that is still terminating.
    pub deleted: Option<Timestamp>,
}

/// Whose task it is. Turns are shared between requesters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Requester {
    /// An administrator's or a policy's ImageJob, by its UID.
    Job(String),
    /// The ImagePulls and Kueue workloads of one namespace.
    Namespace(String),
    /// Stowage itself, for a probe pod.
    Manager,
}

/// What a task does to its node's images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Pull,
    /// A pull that the disk guard has stopped before. Two of these would stop each other again.
    PullAfterDiskFull,
    /// A pod in a team's namespace, for which the kubelet pulls.
    Helper,
    Remove,
    /// A worker whose node is done or is a holder, and that only serves layers to other nodes.
    Serve,
    /// A worker that only waits, for another node's kubelet or for its own helper's turn. No label says so.
    Wait,
    /// A look, a scan, or a PodTemplate's pod.
    Other,
}

impl Work {
    const ALL: [Self; 6] = [Self::Pull, Self::PullAfterDiskFull, Self::Helper, Self::Remove, Self::Serve, Self::Other];

    /// The key and the value of the label by which a worker's pod tells its work.
    pub fn label(self) -> (&'static str, &'static str) {
        (WORK_LABEL, self.as_label())
    }

    fn as_label(self) -> &'static str {
        match self {
            Self::Pull => "pull",
            Self::PullAfterDiskFull => "pull-after-disk-full",
            Self::Helper => "helper",
            Self::Remove => "remove",
            Self::Serve => "serve",
            Self::Wait | Self::Other => "other",
        }
    }

    pub fn of_worker(pod: &Meta) -> Self {
        let label = pod.labels.get(WORK_LABEL);
        Self::ALL.into_iter().find(|work| Some(work.as_label()) == label).unwrap_or(Self::Other)
    }
}

impl TaskPod {
    /// The labels from which [`running_task_pods`] reads a job's task back.
    pub fn labels(&self) -> Vec<(String, String)> {
        let urgent = self.is_urgent.then_some((URGENT_LABEL, "true"));
        let team =
            if let Requester::Namespace(name) = &self.requester { Some((TEAM_LABEL, name.as_str())) } else { None };
        let labels = [self.work.label()].into_iter().chain(urgent).chain(team);
        labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    /// Whether it takes up one of the chart's `maxNodes`. A pod that a dead node never lets go must not do so for ever.
    pub fn counts_against_max_nodes(&self, now: Timestamp) -> bool {
        self.requester != Requester::Manager
            && !self.has_slot
            && self.work != Work::Serve
            && self.deleted.is_none_or(|time| now < TERMINATION.after(time))
    }

    /// `None` for a pod that holds no slot.
    pub fn of_pod(pod: &Pod, own_namespace: &str) -> Option<Self> {
        let meta = &pod.metadata;
        if pod.node.is_empty() || pod.is_finished() {
            return None;
        }
        let job = pod.job().map(|job| job.uid.to_owned());
        let (requester, work) = match (pod.role(), &job) {
            ("worker", Some(job)) if meta.namespace == own_namespace => {
                let team = meta.labels.get(TEAM_LABEL).map(|namespace| Requester::Namespace(namespace.to_owned()));
                (team.unwrap_or_else(|| Requester::Job(job.clone())), Work::of_worker(meta))
            }
            ("probe", _) if meta.namespace == own_namespace => (Requester::Manager, Work::Other),
            // These are deleted with no grace period, so only a tenant's finalizer can keep one. A tenant can also
            // make a pod that looks like one. The job that it names deletes it at once.
            ("helper", Some(_)) if !meta.is_deleting() => (Requester::Namespace(meta.namespace.clone()), Work::Helper),
            // A placeholder stands for a real pod.
            _ => return None,
        };
        Some(Self {
            pod: meta.key(),
            node: pod.node.clone(),
            requester,
            job: job.unwrap_or_else(|| meta.key()),
            has_slot: false,
            work,
            is_urgent: meta.labels.get(URGENT_LABEL).is_some(),
            since: meta.creation_timestamp,
            deleted: meta.deletion_timestamp,
        })
    }
}

/// The tasks whose pods hold a slot on their node.
///
/// A tenant can make pods that look like helpers, so no more of a namespace's count than Stowage would give it.
pub fn running_task_pods(pods: &Store<Pod>, settings: &Settings) -> Vec<TaskPod> {
    // A worker that runs on beside its job's next pod on the node shares that pod's slot.
    let rank = |work| match work {
        Work::Serve => 0,
        Work::Wait | Work::Other => 1,
        Work::Pull | Work::PullAfterDiskFull | Work::Remove => 2,
        Work::Helper => 3,
    };
    let mut tasks = Vec::new();
    let mut by_job_and_node = BTreeMap::new();
    for (pod, task) in pods.values().filter_map(|pod| Some((pod, TaskPod::of_pod(pod, &settings.namespace)?))) {
        if !pod.is_live() {
            // A helper that has ended pulls no more, and must not keep the next one waiting.
            tasks.extend((task.work != Work::Helper).then_some(task));
            continue;
        }
        let key = (task.requester.clone(), task.job.clone(), &pod.node);
        let slot = by_job_and_node.entry(key).or_insert_with(|| task.clone());
        if rank(task.work) > rank(slot.work) {
            *slot = task;
        }
    }
    tasks.extend(by_job_and_node.into_values());
    tasks.sort_by_key(|task| task.is_urgent);
    let mut counted = BTreeMap::<(String, String), usize>::new();
    tasks.retain(|task| {
        let (Requester::Namespace(namespace), Work::Helper) = (&task.requester, task.work) else { return true };
        let count = counted.entry((task.node.clone(), namespace.clone())).or_default();
        let is_counted =
            settings.makes_helpers() && *count < if task.is_urgent { settings.max_tasks_per_node } else { 1 };
        *count += usize::from(is_counted);
        is_counted
    });
    tasks
}

/// The nodes from which a worker is removing images, so that what they hold is in doubt.
pub fn nodes_under_removal(pods: &Store<Pod>, settings: &Settings) -> BTreeSet<String> {
    let tasks = in_namespace(pods, &settings.namespace).filter_map(|pod| TaskPod::of_pod(pod, &settings.namespace));
    tasks.filter(|task| task.work == Work::Remove).map(|task| task.node).collect()
}

/// Whether the node holds the startup taint that this job's images will lift.
pub fn is_startup_pull(job: &Meta, node: &Node) -> bool {
    job.annotations.get(STARTUP_TAINT_ANNOTATION).is_some_and(|key| node.taints.iter().any(|taint| taint.key == key))
}

/// Whether a startup taint or a workload's quota waits for the job's pull to this node.
pub fn is_urgent(job: &Meta, node: &Node) -> bool {
    is_startup_pull(job, node) || job.annotations.get(URGENT_ANNOTATION).is_some()
}
