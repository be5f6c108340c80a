//! One node's way through a job's steps. Pure.

use super::order::pod_name;
use super::plan::{Pass, STALL};
use crate::api::{Bits, Duration, Flight, Mode, Outcome, PullMethod, Reason, Step, whole_seconds};
use crate::nodes::Node;
use crate::pods::{Ending, Pod, State, WORKER, template_ending, worker_ending};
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
        let todo: Bits = (0..self.spec.pulling.pull.len()).collect();
        let mut flight = Flight { node: node.name.clone(), due: whole_seconds(self.now), todo, ..Flight::default() };
        let first = match node.unfit() {
            _ if !self.spec.nodes.matches(node) => {
                Move::Land(Landing::Skipped(Reason::NodeGone, "the node no longer matches"))
            }
            Some((reason, message)) => Move::Land(Landing::Skipped(reason, message)),
            None if self.status.mode == Some(Mode::PodTemplate) => Move::To(Step::Template),
            None if flight.todo.is_empty() => self.after_pulls(&mut flight),
            None => Move::To(Step::Pull),
        };
        self.follow(flight, first);
    }

    pub(super) fn fly(&mut self, mut flight: Flight) {
        let next = self.consider(&mut flight);
        self.follow(flight, next);
    }

    fn follow(&mut self, mut flight: Flight, next: Move) {
        let delay = match next {
            Move::Stay => return self.progress.flights.push(flight),
            Move::Land(landing) => return self.land(&flight, landing),
            Move::To(step) => {
                flight.step = step;
                Duration::default()
            }
            Move::Retry => {
                flight.attempt = flight.attempt.saturating_add(1);
                FIRST_BACKOFF.doubled(flight.attempt - 1, LONGEST_BACKOFF)
            }
        };
        flight.serial = flight.serial.wrapping_add(1);
        flight.due = whole_seconds(delay.after(self.now));
        self.fly(flight);
    }

    fn consider(&mut self, flight: &mut Flight) -> Move {
        let name = pod_name(self.view.job, flight);
        let pod = self.view.pods.get(&name);
        if self.view.nodes.get(&flight.node).is_some_and(|node| !self.progress.members.contains(&node.uid)) {
            return Move::Land(Landing::Skipped(Reason::NodeGone, "the node was replaced by another of its name"));
        }
        // A result counts even if its node has gone since.
        if let Some(next) = pod.and_then(|pod| self.judge(flight, pod)) {
            return next;
        }
        let Some(node) = self.view.nodes.get(&flight.node) else {
            return Move::Land(Landing::Skipped(Reason::NodeGone, "the node was deleted"));
        };
        if !node.ready && self.has_reached(UNREADY_GRACE, node.ready_changed) {
            return Move::Land(Landing::Skipped(Reason::NodeNotReady, "the node stopped being Ready"));
        }
        match pod {
            Some(pod) => match self.overdue(flight, node, pod) {
                Some(fault) => self.give_up_pod(flight, pod, fault),
                None => Move::Stay,
            },
            None => self.launch(flight, node, &name),
        }
    }

    pub(super) fn has_reached(&mut self, wait: Duration, since: jiff::Timestamp) -> bool {
        self.out.plan.wake.reached(wait.after(since), self.now)
    }

    /// For a flight that has no pod yet.
    fn launch(&mut self, flight: &mut Flight, node: &Node, name: &str) -> Move {
        if !is_pulling(flight.step) {
            if !self.view.settings.node_filter.allows(node) {
                return Move::Land(Landing::Skipped(Reason::Filtered, "the node filter keeps removal off this node"));
            }
            if node.disk_pressure {
                return Move::Land(UNDER_PRESSURE);
            }
        }
        if let Some(next) = self.before_scan(flight) {
            return next;
        }
        if flight.step == Step::KubeletPull
            && let Some(next) = self.before_kubelet_pull(flight)
        {
            return next;
        }
        if flight.step == Step::Template && self.view.notes.template.is_none() {
            return self.setback(flight, Fault::new(Reason::TemplateGone, "the job's PodTemplate was deleted"));
        }
        let refusal = self.view.refusals.get(name);
        if let Some(refusal) =
            refusal.filter(|it| it.definite || self.has_reached(self.spec.pace.node_timeout, it.first))
        {
            return self.setback(flight, with_advice(&refusal.fault));
        }
        if self.out.plan.wake.reached(flight.due, self.now) {
            self.out.starts.push(flight.clone());
        }
        Move::Stay
    }

    /// Why a pod that has not ended is given up, if it is.
    fn overdue(&mut self, flight: &Flight, node: &Node, pod: &Pod) -> Option<Fault> {
        let (created, timeout) = (pod.metadata.creation_timestamp, self.spec.pace.node_timeout);
        let warning = self.view.notes.warnings.get(&pod.metadata.name).filter(|_| !pod.has_started());
        let removes = flight.step == Step::Remove && !self.spec.narrowing.dry_run;
        if !pod.has_started() && self.has_reached(STALL, created) {
            self.out.plan.wake.by(STALL.after(self.now));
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
    fn judge(&mut self, flight: &mut Flight, pod: &Pod) -> Option<Move> {
        let ending = match flight.step {
            Step::KubeletPull => return self.judge_kubelet(flight, pod),
            Step::Template => template_ending(pod),
            _ => worker_ending(pod, self.now),
        };
        let summary = match ending {
            Ending::Open(wake) => {
                wake.inspect(|time| self.out.plan.wake.by(*time));
                return None;
            }
            Ending::Broke(fault) => return Some(self.give_up_pod(flight, pod, fault)),
            Ending::Done(_) if flight.step == Step::Template => return Some(Move::Land(Landing::Succeeded)),
            Ending::Done(summary) => *summary,
        };
        let Some(record) = self.view.notes.records.get(&pod.metadata.name) else { return Some(self.await_log()) };
        // A log that lacks the whole record has only partial ones.
        let record = record.as_ref().filter(|record| !record.is_partial);
        Some(self.conclude(flight, pod, summary, record))
    }

    /// The log wakes the job when it is in. This is for a pod that changed after the logs were asked for.
    fn await_log(&mut self) -> Move {
        self.out.plan.wake.by(LOG_POLL.after(self.now));
        Move::Stay
    }

    /// After a pod that has broken or run out of time. A pulling worker's log says how far it got.
    fn give_up_pod(&mut self, flight: &mut Flight, pod: &Pod, fault: Fault) -> Move {
        let records = match pod.container(WORKER).map(|worker| &worker.state) {
            Some(State::Exited { .. }) if flight.step == Step::Pull => &self.view.notes.records,
            Some(State::Running) if flight.step == Step::Pull && fault.reason == Reason::Timeout => {
                &self.view.notes.overdue_records
            }
            _ => return self.setback(flight, fault),
        };
        match records.get(&pod.metadata.name) {
            Some(Some(so_far)) if !so_far.summary.finished.is_empty() || fault.reason == Reason::Timeout => {
                self.after_broken_pull(flight, pod, so_far, &fault)
            }
            Some(_) => self.setback(flight, fault),
            None => self.await_log(),
        }
    }

    fn conclude(&mut self, flight: &mut Flight, pod: &Pod, mut summary: Summary, record: Option<&Record>) -> Move {
        if let Some(record) = record.filter(|record| !record.summary.image_faults.is_empty()) {
            summary.image_faults.clone_from(&record.summary.image_faults);
        }
        if let Some(record) = record.filter(|record| !record.summary.warnings.is_empty()) {
            summary.warnings.clone_from(&record.summary.warnings);
        }
        let will_repeat = flight.step == Step::Remove && !summary.is_clean() && flight.attempt < self.spec.retries;
        // The next attempt will report again whatever is still there.
        let items = record
            .iter()
            .flat_map(|record| &record.items)
            .filter(|item| !will_repeat || item.outcome == Outcome::Removed)
            .filter(|item| !flight.timed_out || item.outcome == Outcome::Pulled);
        self.add_work(flight, &summary, items);
        if let Some(fault) = summary.fault {
            return self.setback(flight, fault);
        }
        match flight.step {
            Step::Pull => self.after_pull_pod(flight, pod, &summary),
            Step::Measure => self.after_measuring(flight, &summary, record),
            Step::Survey | Step::Scan => match record {
                Some(record) => self.after_scan_step(flight, record),
                None => self.setback(
                    flight,
                    Fault::new(Reason::WorkerFailed, "the pod's log, which lists the images, cannot be read"),
                ),
            },
            _ if will_repeat => Move::Retry,
            _ => {
                summary.image_faults.iter().for_each(|each| self.note_failure(&flight.node, &each.image, &each.fault));
                if let Some(warning) = &summary.warning {
                    self.note_warning(&flight.node, "", warning);
                }
                Move::Land(if summary.image_faults.is_empty() { Landing::Succeeded } else { Landing::Failed })
            }
        }
    }

    /// After a fault that stopped a whole pod.
    pub(super) fn setback(&mut self, flight: &mut Flight, fault: Fault) -> Move {
        let has_no_worker = matches!(fault.reason, Reason::RuntimeUnreachable | Reason::PodRefused);
        let kubelet_only = self.spec.pulling.pull_method == PullMethod::Kubelet && !self.spec.narrowing.dry_run;
        let may_retry = fault.reason.may_pass() && flight.attempt < self.spec.retries;
        match flight.step {
            Step::Measure => self.unmeasured(flight),
            // The kubelet needs no socket.
            Step::Pull if kubelet_only && has_no_worker => Move::To(Step::KubeletPull),
            step if fault.reason == Reason::DiskPressure && !is_pulling(step) => Move::Land(UNDER_PRESSURE),
            Step::Scan if matches!(fault.reason, Reason::ScannerFailed | Reason::Timeout) => {
                self.scanner_failed(flight, &fault.message)
            }
            _ if may_retry => Move::Retry,
            Step::Scan if matches!(fault.reason, Reason::PodCannotStart | Reason::WorkerFailed) => {
                self.scanner_failed(flight, &fault.message)
            }
            // The kubelet reports on no image until it is done with all, so a worker looks which have landed.
            Step::KubeletPull if fault.reason == Reason::Timeout && flight.todo.len() > 1 => {
                flight.timed_out = true;
                flight.kubelet.extend(flight.todo.clone().iter());
                self.after_pull_step(flight)
            }
            step => {
                self.fail_together(flight, &fault);
                // After any other fault, the node's next pod would fare no better.
                let is_of_pulls = matches!(
                    fault.reason,
                    Reason::SecretNotFound | Reason::SecretInvalid | Reason::Timeout | Reason::DiskFull
                );
                if is_pulling(step) && is_of_pulls { self.after_pull_step(flight) } else { Move::Land(Landing::Failed) }
            }
        }
    }

    fn land(&mut self, flight: &Flight, landing: Landing) {
        self.release_claims(flight);
        if let Landing::Skipped(reason, message) = landing {
            self.note_skip(&flight.node, reason, message);
        }
        let has_pulled = !self.spec.pulling.pull.is_empty() && !is_pulling(flight.step);
        let count = match landing {
            _ if !flight.lost.is_empty() => &mut self.status.failed,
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
