//! The jobs and placeholder pods that one workload should have, as a reconcile gathers them. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::presence::PulledImage;
use super::view::View;
use crate::api::{Duration, Kind, RequesterKind};
use crate::cluster::{Effect, Requeue};
use crate::image::Reference;
use crate::kueue::Workload;
use crate::pods::Pod;
use crate::protocol::Fault;
use crate::tenants::RequestedJob;

/// A job that has finished stays for this long, for the other replicas that read it.
const JOB_LINGER: Duration = Duration::seconds(5);

/// Where the pulls to one node, or those of one placeholder, stand.
#[derive(Clone, Debug, PartialEq)]
pub enum PullProgress {
    Warm,
    /// Its job or its pod is yet to be made.
    Unstarted,
    /// The node has the images, but a removal that runs there may not know to spare them.
    UnderRemoval,
    /// The node has the images, and its kubelet has yet to show that the workload's pods may use them.
    CheckingAccess,
    /// With the last error, if it is being tried again.
    Pulling(Option<Fault>),
    /// The registry says that an image is missing or denied. It is certain once other nodes have said so too.
    Bad {
        image: Reference,
        fault: Fault,
        is_certain: bool,
    },
    /// This node will not get its images from us.
    Cold(Fault),
}

/// The progress on one node, and since when its job or pod has existed.
pub struct NodeReport {
    pub node: String,
    pub progress: PullProgress,
    pub since: Option<Timestamp>,
}

/// Gathers, for one workload, the jobs and pods that it should have.
pub struct Children<'a> {
    pub view: &'a View<'a>,
    pub workload: &'a Workload,
    pub now: Timestamp,
    /// The jobs of all the namespace's workloads, since replicas share them.
    pub jobs: Vec<RequestedJob<'a>>,
    /// The names of the jobs that it reads. Any other of its own is deleted.
    pub wanted_jobs: BTreeSet<String>,
    /// The same for its placeholders.
    pub wanted_pods: BTreeSet<String>,
    /// Whether any of those jobs brings images to a node, as opposed to checking access to them.
    pub has_pull: bool,
    pub creations: Vec<Effect>,
    pub pulled: Vec<PulledImage>,
    pub requeue: Requeue,
}

impl<'a> Children<'a> {
    pub fn new(view: &'a View<'a>, workload: &'a Workload, now: Timestamp) -> Self {
        Self {
            view,
            workload,
            now,
            jobs: RequestedJob::all(view.jobs, RequesterKind::Workload, &workload.metadata.namespace),
            wanted_jobs: BTreeSet::new(),
            wanted_pods: BTreeSet::new(),
            has_pull: false,
            creations: Vec::new(),
            pulled: Vec::new(),
            requeue: Requeue::default(),
        }
    }

    pub fn wanted(&self) -> impl Iterator<Item = &RequestedJob<'a>> {
        self.jobs.iter().filter(|it| self.wanted_jobs.contains(&it.job.metadata.name))
    }

    /// Deletions of the workload's own jobs that are not wanted. One that `may_finish` runs on.
    pub fn delete_unwanted_jobs(&mut self, may_finish: impl Fn(&RequestedJob<'_>) -> bool) -> Vec<Effect> {
        let is_spare = |it: &&RequestedJob<'_>| {
            it.request.uid == self.workload.metadata.uid && !self.wanted_jobs.contains(&it.job.metadata.name)
        };
        let spare = self.jobs.iter().filter(is_spare).filter(|it| it.job.is_finished() || !may_finish(it));
        spare.filter_map(|job| delete_job(job, &mut self.requeue, self.now)).collect()
    }

    /// Deletions of its placeholders that are not wanted.
    pub fn delete_unwanted_pods(&self) -> Vec<Effect> {
        let spare = self.view.pods_of(self.workload).filter(|pod| !self.wanted_pods.contains(&pod.metadata.name));
        spare.filter_map(force_delete).collect()
    }
}

/// Deletes a job that nobody reads, unless it has only just finished or is about to.
pub fn delete_job(job: &RequestedJob<'_>, requeue: &mut Requeue, now: Timestamp) -> Option<Effect> {
    let is_due = match job.job.status.as_ref().and_then(|status| status.completion_time) {
        Some(end) => requeue.reached_or_requeue(JOB_LINGER.after(end), now),
        None => !job.is_only_measuring(),
    };
    is_due.then(|| Effect::Delete(Kind::IMAGE_JOB.target(&job.job.metadata)))
}

/// Deletes a pod with no grace period: nothing in it needs to finish, and its node may be gone.
pub fn force_delete(pod: &Pod) -> Option<Effect> {
    (!pod.metadata.is_deleting()).then(|| Effect::ForceDelete(Kind::POD.target(&pod.metadata)))
}
