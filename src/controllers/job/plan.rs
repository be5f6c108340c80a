//! A job as a whole: choosing its nodes, taking them in turn, finishing, and tidying up. Pure.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::Value;

use super::order::pod_name;
use super::turns::asker;
use crate::api::*;
use crate::cluster::metrics::{JobEnd, JobMetrics};
use crate::cluster::{Effect, Plan, Refusals};
use crate::image::Pattern;
use crate::limits::Slots;
use crate::nodes::Node;
use crate::pods::{ORDER_MAP_ANNOTATION, Pod, State};
use crate::protocol::Record;
use crate::settings::Settings;

/// A pod that has not started by now may have an Event that says why.
pub const STALL: Duration = Duration::seconds(4);
/// Two seconds, and one for the fraction that `creationTimestamp` drops.
const TEMPLATE_WAIT: Duration = Duration::seconds(3);
const KEPT_PODS: usize = 50;
/// How long a pod that succeeded stays for its log. One that failed stays as long as its job.
const SUCCESS_KEPT: Duration = Duration::seconds(30 * 60);
const CONDITIONS: [&str; 3] = ["Progressing", "Complete", "Failed"];

pub struct View<'a> {
    pub job: &'a ImageJob,
    pub nodes: &'a Store<Node>,
    /// The pods that the job owns, by name.
    pub pods: &'a BTreeMap<String, Pod>,
    pub notes: &'a PodReports,
    pub refusals: &'a Refusals,
    /// All of Stowage's pods, which show who holds a slot.
    pub all_pods: &'a Store<Pod>,
    pub settings: &'a Settings,
}

/// What had to be read outside the caches.
#[derive(Clone, Debug, Default)]
pub struct PodReports {
    /// By the name of a pod whose worker has exited. `None` if its log could not be read.
    pub records: BTreeMap<String, Option<Record>>,
    /// The same for a pulling worker that is past its `nodeTimeout`, with the pulls that it has finished.
    pub overdue_records: BTreeMap<String, Option<Record>>,
    /// The latest Warning about each pod that has not started.
    pub warnings: BTreeMap<String, String>,
    pub warnings_read: Timestamp,
    pub template: Option<Value>,
}

#[derive(Debug, Default)]
pub struct JobPlan {
    pub plan: Plan<ImageJobStatus>,
    /// Flights whose pod is to be made, once the status records them.
    pub starts: Vec<NodeTask>,
    pub news: JobMetrics,
}

/// One pass over a running job.
pub(super) struct Pass<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a ImageJobSpec,
    pub now: Timestamp,
    pub status: ImageJobStatus,
    pub progress: Progress,
    pub out: JobPlan,
    /// How many flights are due for a pod and may not have it yet, and why the first of them may not.
    pub waiting: usize,
    pub waiting_cause: Option<String>,
}

/// The work of a job, including one that has no spec.
pub fn spec_of(job: &ImageJob) -> Cow<'_, ImageJobSpec> {
    job.spec.as_ref().map(Cow::Borrowed).unwrap_or_else(|| {
        let removal = RemovalOptions { dry_run: true, ..RemovalOptions::default() };
        Cow::Owned(ImageJobSpec { remove: vec![Pattern::EVERYTHING], removal, ..ImageJobSpec::default() })
    })
}

/// `slots` learns which pods the job wants, and holds a slot for each of the plan's `starts`.
pub fn plan(view: &View<'_>, slots: &mut Slots, now: Timestamp) -> JobPlan {
    let (job, spec) = (view.job, spec_of(view.job));
    slots.withdraw(&asker(&job.metadata.name));
    let mut pass = Pass {
        view,
        spec: &spec,
        now,
        status: ImageJobStatus::default(),
        progress: Progress::default(),
        out: JobPlan::default(),
        waiting: 0,
        waiting_cause: None,
    };
    if job.metadata.is_deleting() {
        return pass.out;
    }
    let old =
        job.status.clone().map(|status| ImageJobStatus { conditions: status.conditions.only(&CONDITIONS), ..status });
    match old.clone() {
        Some(status) if job.is_finished() => pass.status = ImageJobStatus { progress: None, ..status },
        Some(ImageJobStatus { progress: Some(progress), .. }) if progress.members == Members::default() => {
            if !pass.begin() {
                return pass.out;
            }
            let cause = progress.damage.as_deref().unwrap_or("it names no nodes");
            let message = format!("Started again, since status.progress cannot be read: {cause}");
            pass.out.plan.effects.push(Effect::warning(&pass.target(), Reason::Restarted, message));
        }
        Some(ImageJobStatus { progress: Some(progress), .. }) => {
            (pass.status, pass.progress) = (old.clone().unwrap_or_default(), progress)
        }
        _ if !pass.begin() => return pass.out,
        _ => {}
    }
    if !job.is_finished() {
        pass.run(slots);
    }
    pass.tidy_pods();
    // A job that Eraser finished keeps its status as it is.
    if pass.status.start_time.is_some() {
        pass.describe();
    }
    if pass.status.delete_after.is_some_and(|time| pass.out.plan.requeue.reached_or_requeue(time, now)) {
        pass.out.plan.effects.push(Effect::Delete(pass.target()));
    }
    pass.out.plan.status = Some(pass.status).filter(|status| old.as_ref() != Some(status));
    pass.out
}

impl Pass<'_> {
    pub fn target(&self) -> Target {
        Kind::IMAGE_JOB.target(&self.view.job.metadata)
    }

    /// Returns false while a job with no spec waits for its template.
    fn begin(&mut self) -> bool {
        let View { job, nodes, notes, .. } = self.view;
        let (mode, work) = match (&job.spec, &notes.template) {
            (Some(_), _) => (Mode::Spec, ""),
            (None, Some(_)) => (Mode::PodTemplate, ", with the PodTemplate of the job's name"),
            _ if !self
                .out
                .plan
                .requeue
                .reached_or_requeue(TEMPLATE_WAIT.after(job.metadata.creation_timestamp), self.now) =>
            {
                return false;
            }
            _ => (Mode::DryRun, ", as a dry run: the job has no spec and no PodTemplate"),
        };
        let members: Vec<_> =
            nodes.values().filter(|node| self.spec.nodes.matches(node)).map(|node| node.uid.as_str()).collect();
        self.status.desired = members.len() as i64;
        self.status.mode = Some(mode);
        self.status.start_time = Some(whole_seconds(self.now));
        self.progress.members = Members::of(members.into_iter());
        let message = format!("Started on {} nodes{work}", self.status.desired);
        self.out.plan.effects.push(Effect::notice(&self.target(), Reason::Started, message));
        true
    }

    pub fn untaken(&self) -> i64 {
        self.status.untaken(self.progress.node_tasks.len())
    }

    fn run(&mut self, slots: &mut Slots) {
        // Anyone who may write the status can put any number there.
        let ImageJobStatus { desired, succeeded, failed, skipped, .. } = &mut self.status;
        for count in [desired, succeeded, failed, skipped] {
            *count = 0.max(*count);
        }
        for node_task in std::mem::take(&mut self.progress.node_tasks) {
            self.fly(node_task);
        }
        self.take_nodes();
        let is_done = self.status.done() >= self.status.desired;
        if is_done {
            // Only counts that someone else wrote can leave a flight over.
            (self.progress.node_tasks, self.out.starts) = Default::default();
        }
        self.ask_for_slots(slots);
        self.status.active = self.progress.node_tasks.len().saturating_sub(self.waiting) as i64;
        if is_done {
            self.finish();
        } else {
            self.status.progress = Some(self.progress.clone());
        }
    }

    fn finish(&mut self) {
        let ImageJobStatus { desired, succeeded, failed, skipped, .. } = self.status;
        let needed = i128::from(self.spec.success_percent);
        let counts = format!("{succeeded} of {desired} nodes succeeded, {failed} failed, {skipped} skipped");
        let first = |problems: &[Problem]| problems.first().map_or(String::new(), |problem| format!(". {problem}"));
        let (reason, message) = match &self.progress.scanner_fault {
            Some(fault) => (Reason::ScannerFailed, format!("{counts}. {fault}")),
            None if desired == 0 && needed > 0 => (Reason::NoNodes, "No node matches".to_owned()),
            None if skipped == desired && !self.spec.pulling.pull.is_empty() && needed > 0 => {
                (Reason::NoNodes, format!("Every matching node was skipped{}", first(&self.status.skips)))
            }
            None if i128::from(succeeded) * 100 < needed * (i128::from(succeeded) + i128::from(failed)) => {
                (Reason::NodesFailed, counts + &first(&self.status.failures))
            }
            None if self.status.mode == Some(Mode::DryRun) => {
                (Reason::Completed, format!("Dry run, since there is no spec and no PodTemplate: {counts}"))
            }
            None if self.status.mode == Some(Mode::PodTemplate) => {
                (Reason::Completed, format!("Ran the PodTemplate: {counts}"))
            }
            None if self.spec.removal.dry_run => (Reason::Completed, format!("Dry run: {counts}")),
            None => (Reason::Completed, counts + &first(&self.status.warnings)),
        };
        let is_complete = reason == Reason::Completed;
        let generation = self.view.job.metadata.generation;
        for (kind, holds) in CONDITIONS.into_iter().zip([false, is_complete, !is_complete]) {
            self.status.conditions.set(kind, (holds, reason, &message), generation, self.now);
        }
        self.status.phase = if is_complete { Phase::Completed } else { Phase::Failed };
        self.status.completion_time = Some(whole_seconds(self.now));
        self.status.progress = None;
        let seconds = self.now.duration_since(self.status.start_time.unwrap_or(self.now)).as_secs_f64();
        self.out.news.end = Some(JobEnd { phase: self.status.phase, seconds, succeeded, failed });
        let event = if is_complete { Effect::notice } else { Effect::warning };
        let target = self.target();
        self.out.plan.effects.push(event(&target, reason, message));
    }

    /// Fills in what follows from the counts and the spec.
    fn describe(&mut self) {
        let (done, generation) = (self.status.done(), self.view.job.metadata.generation);
        let status = &mut self.status;
        status.observed_generation = generation;
        status.summary = Some(Columns {
            nodes: format!("{}/{}", status.succeeded, status.desired),
            pulled: text::size(status.bytes_pulled),
            freed: text::size(status.bytes_freed),
        });
        let lifetime = self.spec.ttl_seconds_after_finished.map(|ttl| Duration::seconds(ttl.into()));
        if self.view.job.spec.is_some() {
            status.delete_after = lifetime.zip(status.completion_time).map(|(lifetime, end)| lifetime.after(end));
        }
        if status.phase != Phase::Running {
            return;
        }
        let counts = format!("{done} of {} nodes done", status.desired);
        let (holds, reason, message) = match self.waiting_cause.as_ref().filter(|_| self.waiting > 0) {
            _ if self.spec.pace.parallelism == 0 => (false, Reason::Paused, format!("{counts}; parallelism is 0")),
            Some(cause) if status.active == 0 => (true, Reason::Waiting, format!("{counts}; {cause}")),
            Some(cause) => (true, Reason::Running, format!("{counts}; {cause}")),
            None => (true, Reason::Running, counts),
        };
        status.conditions.set("Progressing", (holds, reason, &message), generation, self.now);
    }

    /// Pods that no flight needs go, but for some that have ended, which stay for their logs.
    fn tidy_pods(&mut self) {
        let needed: BTreeSet<_> =
            self.progress.node_tasks.iter().map(|node_task| pod_name(self.view.job, node_task)).collect();
        let spare =
            self.view.pods.values().filter(|pod| !needed.contains(&pod.metadata.name) && !pod.metadata.is_deleting());
        // Such a pod's ConfigMap is large, and has no other way to go before the job does.
        let has_map = |pod: &Pod| pod.metadata.annotations.get(ORDER_MAP_ANNOTATION).is_some();
        let (ended, mut unwanted): (Vec<_>, Vec<_>) = spare.partition(|pod| pod.has_ended());
        let mut kept = Vec::new();
        for pod in ended {
            let expiry = SUCCESS_KEPT.after(exit_time(pod, self.spec.pace.node_timeout));
            let has_expired = !pod.has_failed() && self.out.plan.requeue.reached_or_requeue(expiry, self.now);
            if has_expired { &mut unwanted } else { &mut kept }.push(pod);
        }
        kept.sort_by_key(|pod| (!pod.has_failed(), pod.metadata.creation_timestamp));
        for pod in unwanted.into_iter().chain(kept.into_iter().skip(KEPT_PODS)) {
            let target = Kind::POD.target(&pod.metadata);
            let map = has_map(pod).then(|| Target { kind: Kind::CONFIG_MAP, uid: String::new(), ..target.clone() });
            self.out.plan.effects.extend(map.into_iter().chain([target]).map(Effect::Delete));
        }
    }
}

/// The node's clock gives it, so it is kept within what the API server's clock allows.
fn exit_time(pod: &Pod, timeout: Duration) -> Timestamp {
    let created = pod.metadata.creation_timestamp;
    let exits =
        pod.containers.iter().filter_map(|it| if let State::Exited { at, .. } = it.state { Some(at) } else { None });
    exits.max().unwrap_or(created).clamp(created, timeout.after(created))
}
