//! One node's way through a job's steps, from being taken to being counted. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::advice::{OWN_ADMISSION_POLICY, helper_advice, worker_advice};
use super::names::pod_name;
use super::pulls::PullSteps;
use super::results::{Next, NodeResult, Results};
use super::scans::ScanSteps;
use super::verification::{self, Check};
use super::view::{STALL, View};
use crate::api::{
    Duration, ImageJobSpec, ImageState, Kind, Mode, NodeTask, Outcome, PullMethod, Reason, Step, whole_seconds,
};
use crate::cluster::{Effect, Requeue};
use crate::nodes::Node;
use crate::pods::{Pod, PodOutcome, State, WORKER, pull_states, template_outcome, worker_outcome};
use crate::protocol::{Fault, Item, ORDER_LIFE, Record, Summary};

/// A node is NotReady for a moment whenever its runtime restarts.
const UNREADY_GRACE: Duration = Duration::seconds(60);
/// How long the kubelet may keep complaining of a pod before it is given up.
const START_GRACE: Duration = Duration::seconds(60);
/// How long a companion has to report on the kubelet's pull, before another pod is made for that.
const MEASURE_GRACE: Duration = Duration::seconds(20);
const LOG_POLL: Duration = Duration::seconds(1);
const FIRST_BACKOFF: Duration = Duration::seconds(4);
const LONGEST_BACKOFF: Duration = Duration::seconds(300);

const UNDER_PRESSURE: Next = Next::skip(
    Reason::DiskPressure,
    "the node is under disk pressure: its kubelet admits no pod, and removes unused images itself",
);

/// Advances a job's tasks during one reconcile. Each ends up in `results`: among the tasks in hand, or in the counts.
pub struct TaskPlanner<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a ImageJobSpec,
    pub results: &'a mut Results,
    /// The tasks in hand that have yet to be advanced.
    pub pending: Vec<NodeTask>,
    pub requeue: &'a mut Requeue,
    pub now: Timestamp,
    /// The tasks that are due for a pod and have none.
    pub due: Vec<NodeTask>,
}

impl TaskPlanner<'_> {
    /// Begins the task of a node whose turn has come.
    pub fn begin(&mut self, node: &Node) {
        let mut task = NodeTask { node: node.name.clone(), due: whole_seconds(self.now), ..NodeTask::default() };
        let first = if !self.spec.nodes.matches(node) {
            Next::skip(Reason::NodeGone, "the node no longer matches")
        } else if let Some((reason, message)) = node.skip_reason() {
            Next::skip(reason, message)
        } else if self.results.status.mode == Some(Mode::PodTemplate) {
            Next::Step(Step::Template)
        } else if self.spec.pulling.pull.is_empty() && self.spec.pinned_by.is_some() {
            Next::Step(Step::Pull)
        } else {
            // Two spellings of one name are one image.
            let mut seen = BTreeSet::new();
            let distinct = self.spec.pulling.pull.iter().enumerate().filter(|(_, image)| seen.insert(*image));
            task.images = distinct.map(|(index, _)| (index, ImageState::Queued)).collect();
            self.pulls(&mut task).next_step()
        };
        self.go_on(task, first);
    }

    /// Takes a task as far as it can go now.
    pub fn advance(&mut self, mut task: NodeTask) {
        let next = self.next_for(&mut task);
        self.go_on(task, next);
    }

    fn go_on(&mut self, mut task: NodeTask, next: Next) {
        if next != Next::Wait {
            tracing::debug!(node = task.node, from = task.step.name(), ?next, "the task goes on");
        }
        let delay = match next {
            Next::Wait => return self.results.progress.tasks.push(task),
            Next::Finish(result) => {
                self.scans(&mut task).release_claims();
                self.tell_requester(&task, &result);
                return self.results.count_node(self.spec, &task, result);
            }
            Next::Step(step) => {
                task.step = step;
                Duration::default()
            }
            Next::Retry => {
                task.attempt = task.attempt.saturating_add(1);
                FIRST_BACKOFF.doubled(task.attempt - 1, LONGEST_BACKOFF)
            }
        };
        task.serial = task.serial.wrapping_add(1);
        task.due = whole_seconds(delay.after(self.now));
        self.advance(task);
    }

    /// Records how a node has ended, which the few rows of `failures` could not do for all.
    fn tell_requester(&mut self, task: &NodeTask, result: &NodeResult) {
        let Some(node) = self.view.nodes.get(&task.node).filter(|_| self.is_for_team()) else { return };
        let status = &mut self.results.status;
        let nodes = if task.images.any(|state| state == ImageState::Failed) {
            return;
        } else if task.images.any(|state| state == ImageState::NoRoom) {
            &mut status.cold_nodes
        } else if *result != NodeResult::Succeeded {
            return;
        } else if verification::is_outdated(self.spec, status, task) {
            &mut status.outdated_nodes
        } else {
            &mut status.ready_nodes
        };
        nodes.insert(&node.uid);
    }

    fn is_for_team(&self) -> bool {
        self.spec.requested_by.is_some()
    }

    /// A namespace may be unable to use Stowage's image. The kubelet pulls just as well for a helper without it.
    fn without_launcher(&self, task: &mut NodeTask) -> Option<Next> {
        let is_first_time = self.is_for_team() && !std::mem::replace(&mut task.is_bare, true);
        is_first_time.then_some(Next::Step(Step::KubeletPull))
    }

    fn pulls<'t>(&'t mut self, task: &'t mut NodeTask) -> PullSteps<'t> {
        let Self { view, spec, results, pending, requeue, now, .. } = self;
        PullSteps { view, spec, results, task, pending, requeue, now: *now }
    }

    fn scans<'t>(&'t mut self, task: &'t mut NodeTask) -> ScanSteps<'t> {
        ScanSteps { spec: self.spec, settings: self.view.settings, results: self.results, task }
    }

    fn next_for(&mut self, task: &mut NodeTask) -> Next {
        if task.step == Step::Measure && task.companion.is_some() && !self.can_companion_measure(task) {
            task.companion = None;
        }
        let (node, pod) = (self.view.nodes.get(&task.node), self.view.pod_of(task));
        if node.is_some_and(|node| !self.results.progress.members.contains(&node.uid)) {
            return Next::skip(Reason::NodeGone, "the node was replaced by another of its name");
        }
        // A result counts even if its node has gone since.
        if let Some(next) = pod.and_then(|pod| self.after_pod(task, pod)) {
            return next;
        }
        let Some(node) = node else { return Next::skip(Reason::NodeGone, "the node was deleted") };
        if !node.ready && self.requeue.reached_or_requeue(UNREADY_GRACE.after(node.ready_changed), self.now) {
            return Next::skip(Reason::NodeNotReady, "the node stopped being Ready");
        }
        let Some(pod) = pod else { return self.without_pod(task, node) };
        if task.step == Step::Measure && task.companion.is_some() {
            return Next::Wait;
        }
        if !pod.has_started() {
            // A worker can do without the content store, at the cost of serving only whole layers.
            if task.step == Step::Pull && self.view.lacks_content_store(pod) && !task.lacks_content_store {
                task.lacks_content_store = true;
                return Next::Step(Step::Pull);
            }
            // No watch reports the Events that say why, so they are read again and again.
            let first_look = STALL.after(pod.metadata.creation_timestamp);
            self.requeue.by(if self.now < first_look { first_look } else { STALL.after(self.now) });
        }
        for (deadline, fault) in self.deadlines(task, node, pod) {
            if self.requeue.reached_or_requeue(deadline, self.now) {
                return self.give_up_pod(task, pod, fault);
            }
        }
        Next::Wait
    }

    /// A companion's first record leaves images to the kubelet, and its second does not.
    fn can_companion_measure(&mut self, task: &NodeTask) -> bool {
        let Some(pod) = self.view.companion_of(task) else { return false };
        match worker_outcome(pod, self.now) {
            PodOutcome::Done(summary) => summary.for_kubelet.is_empty(),
            PodOutcome::Open(_) => {
                pod.is_live() && !self.requeue.reached_or_requeue(MEASURE_GRACE.after(task.due), self.now)
            }
            PodOutcome::Failed(_) => false,
        }
    }

    /// The kubelet can pull without the companion, so on a node that has room for only one of them the helper has it.
    fn make_room_for_helper(&mut self, task: &mut NodeTask) -> Next {
        match self.view.companion_of(task).filter(|companion| !companion.is_finished()) {
            Some(companion) => {
                let delete = Effect::Delete(Kind::POD.target(&companion.metadata));
                self.results.effects.extend((!companion.metadata.is_deleting()).then_some(delete));
                Next::Wait
            }
            None => {
                task.companion = None;
                Next::Step(Step::KubeletPull)
            }
        }
    }

    /// Asks for the task's pod, unless something has settled the step without one.
    fn without_pod(&mut self, task: &mut NodeTask, node: &Node) -> Next {
        if !task.step.is_pulling() {
            if !self.view.settings.node_filter.allows(node) {
                return Next::skip(Reason::Filtered, "the node filter keeps removal off this node");
            }
            if node.disk_pressure {
                return UNDER_PRESSURE;
            }
        }
        let settled = match task.step {
            Step::Pull => self.pulls(task).before_copying(),
            Step::KubeletPull if self.view.job.holds_helpers() => Some(Next::Wait),
            Step::KubeletPull => self.pulls(task).before_kubelet_pull(),
            Step::Measure if task.has_no_worker => Some(self.pulls(task).without_measuring()),
            Step::AwaitRegistry => Some(self.pulls(task).next_step()),
            Step::Template if self.view.reports.template.is_none() => {
                Some(self.after_fault(task, Fault::new(Reason::TemplateGone, "the job's PodTemplate was deleted")))
            }
            _ => self.scans(task).before_pod(),
        };
        if let Some(next) = settled {
            return next;
        }
        if let Some(refusal) = self.view.refusals.get(&pod_name(self.view.job, task)) {
            // A webhook has rewritten our image's name, and our own admission policy no longer knows it.
            if refusal.fault.message.contains(OWN_ADMISSION_POLICY)
                && let Some(next) = self.without_launcher(task)
            {
                return next;
            }
            let deadline = self.spec.pace.node_timeout.after(refusal.first);
            if refusal.definite || self.requeue.reached_or_requeue(deadline, self.now) {
                let is_helper = self.is_for_team() && task.step == Step::KubeletPull;
                let advice =
                    if is_helper { Some(helper_advice(&refusal.fault)) } else { worker_advice(&refusal.fault) };
                let message = advice.map_or(String::new(), |advice| format!("{advice}. ")) + &refusal.fault.message;
                return self.after_fault(task, Fault::new(refusal.fault.reason, message));
            }
        }
        if self.requeue.reached_or_requeue(task.due, self.now) {
            self.due.push(task.clone());
        }
        Next::Wait
    }

    /// The times at which a pod that has not ended is given up, each with its fault. The most telling comes first.
    fn deadlines(&self, task: &NodeTask, node: &Node, pod: &Pod) -> Vec<(Timestamp, Fault)> {
        let (name, created, timeout) =
            (&pod.metadata.name, pod.metadata.creation_timestamp, self.spec.pace.node_timeout);
        if pod.has_started() {
            let fault = Fault::new(Reason::Timeout, format!("pod {name} did not finish within {timeout}"));
            return vec![(timeout.after(created), fault)];
        }
        let mut deadlines = Vec::new();
        match self.view.reports.warnings.get(name) {
            Some(warning) if warning.contains("hostPath type check failed") => {
                let socket = self.view.settings.socket_of(node);
                let message = format!(
                    "there is no socket at {socket}: annotate the node with stowage.dev/runtime-socket, or set runtimeSocket in the chart"
                );
                deadlines.push((Timestamp::MIN, Fault::new(Reason::RuntimeUnreachable, message)));
            }
            Some(warning) => {
                deadlines.push((START_GRACE.min(timeout).after(created), Fault::new(Reason::PodCannotStart, warning)));
            }
            None => {}
        }
        // Its worker would refuse the order by then, and until then it keeps every pull off the node.
        if task.step == Step::Remove && !self.spec.removal.dry_run {
            let message = format!("nothing was removed: pod {name} did not start within {ORDER_LIFE}");
            deadlines.push((ORDER_LIFE.after(created), Fault::new(Reason::OrderExpired, message)));
        }
        let message = format!("pod {name} did not start within {timeout}");
        deadlines.push((timeout.after(created), Fault::new(Reason::Timeout, message)));
        deadlines
    }

    /// What follows from the task's pod, if that has ended.
    fn after_pod(&mut self, task: &mut NodeTask, pod: &Pod) -> Option<Next> {
        let outcome = match task.step {
            Step::KubeletPull => {
                if pod.lacks_launcher()
                    && let Some(next) = self.without_launcher(task)
                {
                    return Some(next);
                }
                return match pull_states(pod) {
                    Ok(states) => self.pulls(task).after_kubelet_pod(pod, states),
                    Err(fault) if fault.reason == Reason::NodeFull && task.companion.is_some() => {
                        Some(self.make_room_for_helper(task))
                    }
                    Err(fault) => Some(self.after_fault(task, fault)),
                };
            }
            Step::Template => template_outcome(pod),
            _ => worker_outcome(pod, self.now),
        };
        let summary = match outcome {
            PodOutcome::Open(look_again) => {
                // A worker that runs on to serve its layers has its result in its log already.
                if let Some(Some(record)) = self.view.reports.landed_records.get(&pod.metadata.name) {
                    if !record.summary.for_kubelet.is_empty() {
                        task.companion = Some(task.serial);
                    }
                    return Some(self.after_worker(task, pod, record.summary.clone(), Some(record)));
                }
                if let Some(time) = look_again {
                    self.requeue.by(time);
                }
                return None;
            }
            PodOutcome::Failed(fault) => return Some(self.give_up_pod(task, pod, fault)),
            PodOutcome::Done(_) if task.step == Step::Template => return Some(Next::Finish(NodeResult::Succeeded)),
            PodOutcome::Done(summary) => *summary,
        };
        let Some(record) = self.view.reports.records.get(&pod.metadata.name) else { return Some(self.await_log()) };
        // A log that lacks the whole record has only partial ones.
        Some(self.after_worker(task, pod, summary, record.as_ref().filter(|record| !record.is_partial)))
    }

    /// The log triggers a reconcile when it is in. The requeue is for a pod that changed after the logs were asked for.
    fn await_log(&mut self) -> Next {
        self.requeue.by(LOG_POLL.after(self.now));
        Next::Wait
    }

    /// After a pod that has failed or run out of time. A pulling worker's log says how far it got.
    fn give_up_pod(&mut self, task: &mut NodeTask, pod: &Pod, fault: Fault) -> Next {
        let (reports, has_timed_out) = (self.view.reports, fault.reason == Reason::Timeout);
        let records = match pod.container(WORKER).map(|worker| &worker.state) {
            Some(State::Exited { .. }) if task.step == Step::Pull => &reports.records,
            Some(State::Running) if task.step == Step::Pull && has_timed_out => &reports.overdue_records,
            _ => return self.after_fault(task, fault),
        };
        match records.get(&pod.metadata.name) {
            Some(Some(so_far)) if !so_far.summary.finished.is_empty() || has_timed_out => {
                self.add_work(task, &so_far.summary, so_far.items.iter());
                self.pulls(task).after_interrupted_worker(pod, so_far, &fault)
            }
            Some(_) => self.after_fault(task, fault),
            None => self.await_log(),
        }
    }

    /// After a worker that got to its end. `summary` is from its termination message, and `record` from its log.
    fn after_worker(&mut self, task: &mut NodeTask, pod: &Pod, mut summary: Summary, record: Option<&Record>) -> Next {
        // The termination message is small, so the log may list more problems.
        if let Some(record) = record.filter(|record| !record.summary.image_faults.is_empty()) {
            summary.image_faults.clone_from(&record.summary.image_faults);
        }
        if let Some(record) = record.filter(|record| !record.summary.warnings.is_empty()) {
            summary.warnings.clone_from(&record.summary.warnings);
        }
        let will_repeat = task.step == Step::Remove && !summary.is_clean() && task.attempt < self.spec.retries;
        // The next attempt will report again whatever is still there.
        let items = record.iter().flat_map(|record| &record.items);
        self.add_work(task, &summary, items.filter(|item| !will_repeat || item.outcome == Outcome::Removed));
        if task.step == Step::Remove && !self.spec.removal.dry_run {
            self.results.metrics.removed.push((task.node.clone(), summary.removed));
        }
        if let Some(fault) = summary.fault {
            return self.after_fault(task, fault);
        }
        match (task.step, record) {
            (Step::Pull, _) => self.pulls(task).after_worker(pod, &summary),
            (Step::Measure, _) => self.pulls(task).after_measuring(&summary, record),
            (Step::Survey | Step::Scan, Some(record)) => self.scans(task).after_worker(record),
            (Step::Survey | Step::Scan, None) => {
                let fault = Fault::new(Reason::WorkerFailed, "the pod's log, which lists the images, cannot be read");
                self.after_fault(task, fault)
            }
            _ if will_repeat => {
                if let Some(each) = summary.image_faults.first() {
                    self.results.note_retry(task, &each.image, &each.fault);
                }
                Next::Retry
            }
            _ => self.after_removal(task, &summary),
        }
    }

    /// Adds a worker's results, but for the images that it found on the node and that do not count on its word alone.
    fn add_work<'i>(&mut self, task: &NodeTask, summary: &Summary, items: impl Iterator<Item = &'i Item> + Clone) {
        let node = self.view.nodes.get(&task.node).map(|node| &**node);
        let mut in_doubt = BTreeSet::new();
        for (index, image) in task.step_images().pick(&self.spec.pulling.pull) {
            let is_unverified = task.step == Step::Pull && Check::of(self.spec, node, image).is_some();
            if is_unverified || matches!(task.images.get(index), Some(ImageState::TimedOut { .. })) {
                in_doubt.insert(image.as_str());
            }
        }
        let counts = |item: &&Item| item.outcome != Outcome::Present || !in_doubt.contains(item.image.as_str());
        self.results.add_work(&task.node, summary, items.clone().filter(counts));
        verification::note_digests(self.spec, &mut self.results.status, items);
    }

    fn after_removal(&mut self, task: &NodeTask, summary: &Summary) -> Next {
        for each in &summary.image_faults {
            self.results.note_failure(&task.node, &each.image, &each.fault);
        }
        if let Some(warning) = &summary.warning {
            self.results.note_warning(&task.node, "", warning);
        }
        Next::Finish(if summary.image_faults.is_empty() { NodeResult::Succeeded } else { NodeResult::Failed })
    }

    /// After a fault that stopped a whole pod, as opposed to one image.
    fn after_fault(&mut self, task: &mut NodeTask, fault: Fault) -> Next {
        tracing::debug!(node = task.node, step = task.step.name(), %fault, "the task's pod did not do its work");
        let has_no_worker = matches!(fault.reason, Reason::RuntimeUnreachable | Reason::PodRefused);
        let kubelet_only = self.spec.pulling.pull_method == PullMethod::Kubelet && !self.spec.removal.dry_run;
        let may_retry = fault.reason.is_transient() && task.attempt < self.spec.retries;
        match task.step {
            Step::Measure => self.pulls(task).without_measuring(),
            Step::Pull if kubelet_only && has_no_worker => self.pulls(task).without_worker(),
            step if fault.reason == Reason::DiskPressure && !step.is_pulling() => UNDER_PRESSURE,
            Step::Scan if matches!(fault.reason, Reason::ScannerFailed | Reason::Timeout) => {
                self.scans(task).fail_scanner(&fault.message)
            }
            _ if may_retry => {
                self.results.note_retry(task, "", &fault);
                Next::Retry
            }
            Step::Scan if matches!(fault.reason, Reason::PodCannotStart | Reason::WorkerFailed) => {
                self.scans(task).fail_scanner(&fault.message)
            }
            step if step.is_pulling() => self.pulls(task).after_last_fault(&fault),
            _ => {
                self.pulls(task).fail_together(&fault);
                Next::Finish(NodeResult::Failed)
            }
        }
    }
}
