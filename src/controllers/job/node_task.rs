//! One node's way through a job's steps. Pure.

use super::order::pod_name;
use super::plan::{Pass, STALL};
use crate::api::{Duration, ImageIndexes, Mode, NodeTask, Outcome, PullMethod, Reason, Step, whole_seconds};
use crate::nodes::Node;
use crate::pods::{Pod, PodOutcome, State, WORKER, template_outcome, worker_outcome};
use crate::protocol::{Fault, ORDER_LIFE, Record, Summary};

/// A node is NotReady for a moment whenever its runtime restarts.
const UNREADY_GRACE: Duration = Duration::seconds(60);
/// How long the kubelet may keep complaining of a pod before it is given up.
const START_GRACE: Duration = Duration::seconds(60);
const LOG_POLL: Duration = Duration::seconds(1);
const FIRST_BACKOFF: Duration = Duration::seconds(4);
const LONGEST_BACKOFF: Duration = Duration::seconds(300);

pub(super) enum Move {
    Stay,
    /// To a new pod, or to a wait for one.
    To(Step),
    Retry,
    Land(Landing),
}

pub(super) enum Landing {
    Succeeded,
    Failed,
    Skipped(Reason, &'static str),
}

impl Pass<'_> {
    pub(super) fn take(&mut self, node: &Node) {
        let todo: ImageIndexes = (0..self.spec.pulling.pull.len()).collect();
        let mut node_task =
            NodeTask { node: node.name.clone(), due: whole_seconds(self.now), todo, ..NodeTask::default() };
        let first = match node.skip_reason() {
            _ if !self.spec.nodes.matches(node) => {
                Move::Land(Landing::Skipped(Reason::NodeGone, "the node no longer matches"))
            }
            Some((reason, message)) => Move::Land(Landing::Skipped(reason, message)),
            None if self.status.mode == Some(Mode::PodTemplate) => Move::To(Step::Template),
            None if node_task.todo.is_empty() => self.after_pulls(&mut node_task),
            None => Move::To(Step::Pull),
        };
        self.follow(node_task, first);
    }

    pub(super) fn fly(&mut self, mut node_task: NodeTask) {
        let next = self.consider(&mut node_task);
        self.follow(node_task, next);
    }

    fn follow(&mut self, mut node_task: NodeTask, next: Move) {
        let delay = match next {
            Move::Stay => return self.progress.node_tasks.push(node_task),
            Move::Land(landing) => return self.land(&node_task, landing),
            Move::To(step) => {
                node_task.step = step;
                Duration::default()
            }
            Move::Retry => {
                node_task.attempt = node_task.attempt.saturating_add(1);
                FIRST_BACKOFF.doubled(node_task.attempt - 1, LONGEST_BACKOFF)
            }
        };
        node_task.serial = node_task.serial.wrapping_add(1);
        node_task.due = whole_seconds(delay.after(self.now));
        self.fly(node_task);
    }

    fn consider(&mut self, node_task: &mut NodeTask) -> Move {
        let name = pod_name(self.view.job, node_task);
        let pod = self.view.pods.get(&name);
        if self.view.nodes.get(&node_task.node).is_some_and(|node| !self.progress.members.contains(&node.uid)) {
            return Move::Land(Landing::Skipped(Reason::NodeGone, "the node was replaced by another of its name"));
        }
        // A result counts even if its node has gone since.
        if let Some(next) = pod.and_then(|pod| self.judge(node_task, pod)) {
            return next;
        }
        let Some(node) = self.view.nodes.get(&node_task.node) else {
            return Move::Land(Landing::Skipped(Reason::NodeGone, "the node was deleted"));
        };
        if !node.ready && self.has_reached(UNREADY_GRACE, node.ready_changed) {
            return Move::Land(Landing::Skipped(Reason::NodeNotReady, "the node stopped being Ready"));
        }
        match pod {
            Some(pod) => match self.overdue(node_task, node, pod) {
                Some(fault) => self.give_up_pod(node_task, pod, fault),
                None => Move::Stay,
            },
            None => self.launch(node_task, node, &name),
        }
    }

    pub(super) fn has_reached(&mut self, wait: Duration, since: jiff::Timestamp) -> bool {
        self.out.plan.requeue.reached_or_requeue(wait.after(since), self.now)
    }

    /// For a flight that has no pod yet.
    fn launch(&mut self, node_task: &mut NodeTask, node: &Node, name: &str) -> Move {
        if !is_pulling(node_task.step) {
            if !self.view.settings.node_filter.allows(node) {
                return Move::Land(Landing::Skipped(Reason::Filtered, "the node filter keeps removal off this node"));
            }
            if node.disk_pressure {
                return Move::Land(UNDER_PRESSURE);
            }
        }
        if let Some(next) = self.before_scan(node_task) {
            return next;
        }
        if node_task.step == Step::KubeletPull
            && let Some(next) = self.before_kubelet_pull(node_task)
        {
            return next;
        }
        if node_task.step == Step::Template && self.view.notes.template.is_none() {
            return self.setback(node_task, Fault::new(Reason::TemplateGone, "the job's PodTemplate was deleted"));
        }
        let refusal = self.view.refusals.get(name);
        if let Some(refusal) =
            refusal.filter(|it| it.definite || self.has_reached(self.spec.pace.node_timeout, it.first))
        {
            return self.setback(node_task, with_advice(&refusal.fault));
        }
        if self.out.plan.requeue.reached_or_requeue(node_task.due, self.now) {
            self.out.starts.push(node_task.clone());
        }
        Move::Stay
    }

    /// Why a pod that has not ended is given up, if it is.
    fn overdue(&mut self, node_task: &NodeTask, node: &Node, pod: &Pod) -> Option<Fault> {
        let (created, timeout) = (pod.metadata.creation_timestamp, self.spec.pace.node_timeout);
        let warning = self.view.notes.warnings.get(&pod.metadata.name).filter(|_| !pod.has_started());
        let removes = node_task.step == Step::Remove && !self.spec.removal.dry_run;
        if !pod.has_started() && self.has_reached(STALL, created) {
            self.out.plan.requeue.by(STALL.after(self.now));
        }
        match warning {
            Some(warning) if warning.contains("hostPath type check failed") => {
                let socket = self.view.settings.socket_of(node);
                let message = format!(
                    "there is no socket at {socket}: annotate the node with stowage.dev/runtime-socket, or set runtimeSocket in the chart"
                );
                Some(Fault::new(Reason::RuntimeUnreachable, message))
            }
            Some(warning) if self.has_reached(START_GRACE.min(timeout), created) => {
                Some(Fault::new(Reason::PodCannotStart, warning))
            }
            // Its worker would refuse the order, and until then it keeps every pull off the node.
            _ if removes && !pod.has_started() && self.has_reached(ORDER_LIFE, created) => {
                let message =
                    format!("nothing was removed: pod {} did not start within {ORDER_LIFE}", pod.metadata.name);
                Some(Fault::new(Reason::OrderExpired, message))
            }
            _ if !self.has_reached(timeout, created) => None,
            _ => {
                let stage = if pod.has_started() { "finish" } else { "start" };
                Some(Fault::new(Reason::Timeout, format!("pod {} did not {stage} within {timeout}", pod.metadata.name)))
            }
        }
    }

    /// What follows from a pod that has ended.
    fn judge(&mut self, node_task: &mut NodeTask, pod: &Pod) -> Option<Move> {
        let ending = match node_task.step {
            Step::KubeletPull => return self.judge_kubelet(node_task, pod),
            Step::Template => template_outcome(pod),
            _ => worker_outcome(pod, self.now),
        };
        let summary = match ending {
            PodOutcome::Open(requeue) => {
                requeue.inspect(|time| self.out.plan.requeue.by(*time));
                return None;
            }
            PodOutcome::Failed(fault) => return Some(self.give_up_pod(node_task, pod, fault)),
            PodOutcome::Done(_) if node_task.step == Step::Template => return Some(Move::Land(Landing::Succeeded)),
            PodOutcome::Done(summary) => *summary,
        };
        let Some(record) = self.view.notes.records.get(&pod.metadata.name) else { return Some(self.await_log()) };
        // A log that lacks the whole record has only partial ones.
        let record = record.as_ref().filter(|record| !record.is_partial);
        Some(self.conclude(node_task, pod, summary, record))
    }

    /// The log wakes the job when it is in. This is for a pod that changed after the logs were asked for.
    fn await_log(&mut self) -> Move {
        self.out.plan.requeue.by(LOG_POLL.after(self.now));
        Move::Stay
    }

    /// After a pod that has broken or run out of time. A pulling worker's log says how far it got.
    fn give_up_pod(&mut self, node_task: &mut NodeTask, pod: &Pod, fault: Fault) -> Move {
        let records = match pod.container(WORKER).map(|worker| &worker.state) {
            Some(State::Exited { .. }) if node_task.step == Step::Pull => &self.view.notes.records,
            Some(State::Running) if node_task.step == Step::Pull && fault.reason == Reason::Timeout => {
                &self.view.notes.overdue_records
            }
            _ => return self.setback(node_task, fault),
        };
        match records.get(&pod.metadata.name) {
            Some(Some(so_far)) if !so_far.summary.finished.is_empty() || fault.reason == Reason::Timeout => {
                self.after_broken_pull(node_task, pod, so_far, &fault)
            }
            Some(_) => self.setback(node_task, fault),
            None => self.await_log(),
        }
    }

    fn conclude(&mut self, node_task: &mut NodeTask, pod: &Pod, mut summary: Summary, record: Option<&Record>) -> Move {
        if let Some(record) = record.filter(|record| !record.summary.image_faults.is_empty()) {
            summary.image_faults.clone_from(&record.summary.image_faults);
        }
        if let Some(record) = record.filter(|record| !record.summary.warnings.is_empty()) {
            summary.warnings.clone_from(&record.summary.warnings);
        }
        let will_repeat =
            node_task.step == Step::Remove && !summary.is_clean() && node_task.attempt < self.spec.retries;
        // The next attempt will report again whatever is still there.
        let items = record
            .iter()
            .flat_map(|record| &record.items)
            .filter(|item| !will_repeat || item.outcome == Outcome::Removed)
            .filter(|item| !node_task.timed_out || item.outcome == Outcome::Pulled);
        self.add_work(node_task, &summary, items);
        if let Some(fault) = summary.fault {
            return self.setback(node_task, fault);
        }
        match node_task.step {
            Step::Pull => self.after_pull_pod(node_task, pod, &summary),
            Step::Measure => self.after_measuring(node_task, &summary, record),
            Step::Survey | Step::Scan => match record {
                Some(record) => self.after_scan_step(node_task, record),
                None => self.setback(
                    node_task,
                    Fault::new(Reason::WorkerFailed, "the pod's log, which lists the images, cannot be read"),
                ),
            },
            _ if will_repeat => Move::Retry,
            _ => {
                summary
                    .image_faults
                    .iter()
                    .for_each(|each| self.note_failure(&node_task.node, &each.image, &each.fault));
                if let Some(warning) = &summary.warning {
                    self.note_warning(&node_task.node, "", warning);
                }
                Move::Land(if summary.image_faults.is_empty() { Landing::Succeeded } else { Landing::Failed })
            }
        }
    }

    /// After a fault that stopped a whole pod.
    pub(super) fn setback(&mut self, node_task: &mut NodeTask, fault: Fault) -> Move {
        let has_no_worker = matches!(fault.reason, Reason::RuntimeUnreachable | Reason::PodRefused);
        let kubelet_only = self.spec.pulling.pull_method == PullMethod::Kubelet && !self.spec.removal.dry_run;
        let may_retry = fault.reason.is_transient() && node_task.attempt < self.spec.retries;
        match node_task.step {
            Step::Measure => self.unmeasured(node_task),
            // The kubelet needs no socket.
            Step::Pull if kubelet_only && has_no_worker => Move::To(Step::KubeletPull),
            step if fault.reason == Reason::DiskPressure && !is_pulling(step) => Move::Land(UNDER_PRESSURE),
            Step::Scan if matches!(fault.reason, Reason::ScannerFailed | Reason::Timeout) => {
                self.scanner_failed(node_task, &fault.message)
            }
            _ if may_retry => Move::Retry,
            Step::Scan if matches!(fault.reason, Reason::PodCannotStart | Reason::WorkerFailed) => {
                self.scanner_failed(node_task, &fault.message)
            }
            // The kubelet reports on no image until it is done with all, so a worker looks which have landed.
            Step::KubeletPull if fault.reason == Reason::Timeout && node_task.todo.len() > 1 => {
                node_task.timed_out = true;
                node_task.kubelet.extend(node_task.todo.clone().iter());
                self.after_pull_step(node_task)
            }
            step => {
                self.fail_together(node_task, &fault);
                // After any other fault, the node's next pod would fare no better.
                let is_of_pulls = matches!(
                    fault.reason,
                    Reason::SecretNotFound | Reason::SecretInvalid | Reason::Timeout | Reason::DiskFull
                );
                if is_pulling(step) && is_of_pulls {
                    self.after_pull_step(node_task)
                } else {
                    Move::Land(Landing::Failed)
                }
            }
        }
    }

    fn land(&mut self, node_task: &NodeTask, landing: Landing) {
        self.release_claims(node_task);
        if let Landing::Skipped(reason, message) = landing {
            self.note_skip(&node_task.node, reason, message);
        }
        let has_pulled = !self.spec.pulling.pull.is_empty() && !is_pulling(node_task.step);
        let count = match landing {
            _ if !node_task.failed.is_empty() => &mut self.status.failed,
            Landing::Failed => &mut self.status.failed,
            Landing::Skipped(Reason::Filtered | Reason::DiskPressure, _) if has_pulled => &mut self.status.succeeded,
            Landing::Skipped(..) => &mut self.status.skipped,
            Landing::Succeeded => &mut self.status.succeeded,
        };
        *count = count.saturating_add(1);
    }
}

const UNDER_PRESSURE: Landing = Landing::Skipped(
    Reason::DiskPressure,
    "the node is under disk pressure: its kubelet admits no pod, and removes unused images itself",
);

/// Pod Security and GKE Autopilot both refuse a worker for its socket.
fn with_advice(refusal: &Fault) -> Fault {
    if !refusal.message.to_lowercase().contains("hostpath") {
        return refusal.clone();
    }
    let advice = "workers need the runtime's socket, so allow host paths in Stowage's namespace; where that cannot \
        be done, as on GKE Autopilot, only pullMethod: Kubelet works";
    Fault::new(refusal.reason, format!("{advice}. {}", refusal.message))
}

fn is_pulling(step: Step) -> bool {
    matches!(step, Step::Pull | Step::KubeletPull | Step::Measure)
}
