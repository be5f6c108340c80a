//! A policy's counts, conditions and Events. Pure.

use super::jobs::Purpose;
use super::node_state::{Evaluation, NodeState, PinState};
use crate::api::{Phase, PolicyStatus, Problem, PullRow, Reason, text};
use crate::cluster::{Effect, Plan};

const MAX_STUCK_NODES: usize = 20;

const READY: &str = "Ready";
/// Present only while someone has to act. Flux, Helm and other readers of kstatus take it for a failure.
const STALLED: &str = "Stalled";
const REFRESHED: &str = "Refreshed";
const CLEAN_SCHEDULED: &str = "CleanScheduled";
const CLEANED: &str = "Cleaned";
const STARTUP_TAINT: &str = "StartupTaint";
const PINNED: &str = "Pinned";
pub const CONDITIONS: [&str; 7] = [READY, STALLED, REFRESHED, CLEAN_SCHEDULED, CLEANED, STARTUP_TAINT, PINNED];

/// What one condition is to say.
struct Verdict {
    holds: bool,
    reason: Reason,
    message: String,
}

impl Verdict {
    fn yes(reason: Reason, message: String) -> Self {
        Self { holds: true, reason, message }
    }

    fn no(reason: Reason, message: String) -> Self {
        Self { holds: false, reason, message }
    }
}

/// Writes a policy's counts and conditions, with an Event for each that is news.
pub struct Reporter<'a> {
    pub evaluation: &'a Evaluation<'a>,
    pub status: &'a mut PolicyStatus,
    /// What is wrong with the schedule or its time zone.
    pub bad_schedule: Option<String>,
    /// Why the API server would not take a job.
    pub refusal: Option<String>,
    pub plan: &'a mut Plan<PolicyStatus>,
}

impl Reporter<'_> {
    pub fn report(mut self) {
        self.count();
        let generation = self.evaluation.view.policy.metadata.generation;
        self.status.observed_generation = generation;
        let (schedule, taint) = (self.schedule(), self.taint());
        let faults = [&schedule, &taint].into_iter().flatten().filter(|verdict| !verdict.holds);
        let stalled = faults.map(|fault| Verdict::yes(fault.reason, fault.message.clone())).next();
        let verdicts = [
            Some(self.readiness()),
            stalled.or_else(|| self.stalled_pull()),
            // A look that follows a refresh must not hide what the registry has answered.
            self.last_job(|purpose| !purpose.cleans() && !matches!(purpose, Purpose::Look | Purpose::Replicate)),
            schedule,
            self.last_job(Purpose::cleans),
            taint,
            self.pins(),
        ];
        for (kind, verdict) in CONDITIONS.into_iter().zip(verdicts) {
            let Some(Verdict { holds, reason, message }) = verdict else {
                self.status.conditions.remove(kind);
                continue;
            };
            let is_news = self.status.conditions.set(kind, (holds, reason, &message), generation, self.evaluation.now);
            let event = match (kind, reason) {
                (STALLED, _)
                | (_, Reason::NodesPending | Reason::PinsPending | Reason::Suspended | Reason::ImagesEvicted) => {
                    continue;
                }
                (READY, _) if holds => Effect::notice,
                _ if holds => continue,
                _ => Effect::warning,
            };
            if is_news {
                self.plan.effects.push(event(&self.evaluation.target(), reason, message));
            }
        }
    }

    fn count(&mut self) {
        let evictions = self.evaluation.nodes.iter().map(|state| state.evictions).sum();
        if evictions > self.status.evictions {
            let mut losers: Vec<_> = self.evaluation.nodes.iter().filter(|state| state.evictions > 0).collect();
            losers.sort_by_key(|state| std::cmp::Reverse(state.evictions));
            let counts = text::some_of(losers.iter().map(|state| format!("{} ({})", state.node.name, state.evictions)));
            let message = format!(
                "Something other than Stowage, usually the kubelet when a disk fills, removed images in pull from {counts}"
            );
            self.plan.effects.push(Effect::warning(&self.evaluation.target(), Reason::ImagesEvicted, message));
        }
        self.status.evictions = evictions;
        self.status.desired = self.evaluation.nodes.len() as u64;
        self.status.ready = self.evaluation.nodes.iter().filter(|state| state.is_ready()).count() as u64;
        let running = self.evaluation.evaluator.children.iter().filter(|child| child.is_running());
        let rows = running.filter_map(|child| child.job.status.as_ref()).flat_map(|status| &status.pulling);
        self.status.pulling = rows.take(PullRow::MAX).cloned().collect();
        self.status.pulling_summary = PullRow::column(&self.status.pulling);
        let stuck = self.evaluation.nodes.iter().filter_map(|state| self.why_stuck(state)).take(MAX_STUCK_NODES);
        self.status.stuck_nodes = stuck.collect();
        let jobs = self.evaluation.evaluator.children.iter().map(|child| child.job);
        self.status.progress.counted.update(&mut self.status.traffic, jobs);
    }

    fn why_stuck(&self, state: &NodeState<'_>) -> Option<Problem> {
        let (node, image) = (state.node.name.clone(), state.missing_image?.to_string());
        let (reason, message) = match self.evaluation.evaluator.failure_on(state.node) {
            Some(problem) if self.has_failed(state) => return Some(Problem { node, ..problem.clone() }),
            _ if state.node.disk_pressure => (Reason::DiskPressure, "it gets no pull while it is under disk pressure"),
            _ if state.held_until > self.evaluation.now => (Reason::ImagesEvicted, "it keeps losing images"),
            _ if self.has_failed(state) => (Reason::BackingOff, "its job was deleted, or could not list its images"),
            _ => return None,
        };
        Some(Problem { node, image, reason, message: message.to_owned() })
    }

    fn readiness(&self) -> Verdict {
        let counts = format!("{} of {} nodes are ready", self.status.ready, self.status.desired);
        if self.status.ready == self.status.desired {
            let message =
                if self.evaluation.nodes.is_empty() { "No node that is Ready matches".to_owned() } else { counts };
            return Verdict::yes(Reason::NodesReady, message);
        }
        let lacking = |is: &dyn Fn(&NodeState<'_>) -> bool| {
            self.evaluation
                .nodes
                .iter()
                .filter(|state| is(state))
                .find_map(|state| Some((state, format!("{} lacks {}", state.node.name, state.missing_image?))))
        };
        let has_known_failure = |state: &NodeState<'_>| {
            self.has_failed(state) && self.evaluation.evaluator.failure_on(state.node).is_some()
        };
        let (reason, cause) = if self.evaluation.spec.suspend {
            (Reason::Suspended, "The policy is suspended".to_owned())
        } else if let Some(refusal) = &self.refusal {
            (Reason::BackingOff, refusal.clone())
        } else if let Some((state, lack)) =
            lacking(&has_known_failure).or_else(|| lacking(&|state| self.has_failed(state)))
        {
            let unexplained = || format!("{lack}: its job was deleted, or could not list its images");
            let cause = self.evaluation.evaluator.failure_on(state.node).map_or_else(unexplained, ToString::to_string);
            let retry = self.status.progress.retry_time.map_or("now".to_owned(), |time| format!("at {time}"));
            (Reason::BackingOff, format!("Trying again {retry}. {cause}"))
        } else if let Some((state, lack)) = lacking(&|state| state.held_until > self.evaluation.now) {
            (Reason::ImagesEvicted, format!("{lack}, and keeps losing images. Pulling again at {}", state.held_until))
        } else if let Some((_, lack)) = lacking(&|state| state.node.disk_pressure) {
            (Reason::DiskPressure, format!("{lack}, and gets no pull while it is under disk pressure"))
        } else {
            let waiting = self.evaluation.nodes.iter().filter(|state| !state.is_ready()).map(|state| &state.node.name);
            (Reason::NodesPending, format!("Waiting for {}", text::some_of(waiting)))
        };
        Verdict::no(reason, format!("{counts}. {cause}"))
    }

    /// True during a retry too, so that the conditions do not flap with each one.
    fn has_failed(&self, state: &NodeState<'_>) -> bool {
        state.missing_image.is_some() && state.is_stuck(&self.status.progress)
            || state.missing_image.is_some()
                && state.is_covered
                && self.evaluation.evaluator.failure_on(state.node).is_some()
    }

    fn stalled_pull(&self) -> Option<Verdict> {
        if let Some(refusal) = &self.refusal {
            return Some(Verdict::yes(Reason::BackingOff, refusal.clone()));
        }
        let mut failures = self
            .evaluation
            .nodes
            .iter()
            .filter(|state| state.missing_image.is_some())
            .filter_map(|state| self.evaluation.evaluator.failure_on(state.node));
        let problem = failures.find(|problem| !problem.reason.is_transient())?;
        Some(Verdict::yes(problem.reason, problem.to_string()))
    }

    fn schedule(&self) -> Option<Verdict> {
        match (&self.bad_schedule, self.status.next_clean_time) {
            (Some(fault), _) => Some(Verdict::no(Reason::InvalidSchedule, format!("Nothing is cleaned: {fault}"))),
            (None, Some(_)) if self.evaluation.spec.suspend => None,
            (None, due) => Some(Verdict::yes(Reason::Scheduled, format!("The next clean is due at {}", due?))),
        }
    }

    fn taint(&self) -> Option<Verdict> {
        let key = self.evaluation.spec.startup_taint.as_ref()?;
        if self.evaluation.spec.wait_for_image_pulls && !self.evaluation.view.settings.serves_image_pulls {
            let message = "waitForImagePulls has no effect until imagePull.enabled=true is set in the chart";
            return Some(Verdict::no(Reason::PermissionMissing, message.to_owned()));
        }
        if self.evaluation.view.may_untaint {
            return Some(Verdict::yes(Reason::Permitted, format!("Stowage may lift {key}")));
        }
        let message = format!(
            "{key} stays on new nodes, because Stowage may not patch nodes: set startupTaint.enabled=true in the chart"
        );
        Some(Verdict::no(Reason::PermissionMissing, message))
    }

    fn pins(&self) -> Option<Verdict> {
        self.evaluation.spec.pins().then_some(())?;
        let nodes = |pins| {
            let states = self.evaluation.nodes.iter().filter(|state| state.pins == pins);
            Some(text::some_of(states.map(|state| &state.node.name))).filter(|names| !names.is_empty())
        };
        Some(if let Some(names) = nodes(PinState::Unsupported) {
            let message =
                format!("The runtime of {names} cannot pin images: that takes containerd 1.6.22, 1.7.3 or later");
            Verdict::no(Reason::CannotPin, message)
        } else if let Some(names) = nodes(PinState::Wrong) {
            Verdict::no(Reason::PinsPending, format!("Waiting for {names}"))
        } else {
            Verdict::yes(Reason::ImagesPinned, format!("The images are pinned on {} nodes", self.status.desired))
        })
    }

    /// How the latest job of such a purpose ended.
    fn last_job(&self, is_wanted: fn(Purpose) -> bool) -> Option<Verdict> {
        let mut newest_first = self.evaluation.evaluator.children.iter().rev().filter(|child| child.is_current);
        let job = newest_first.find(|child| is_wanted(child.origin.purpose) && child.job.is_finished())?.job;
        let status = job.status.as_ref()?;
        // A job that could not share has still done all that the policy asks.
        let warnings = status.warnings.iter().filter(|warning| warning.reason != Reason::SharingUnavailable);
        let (holds, reason, outcome) = match status.failures.iter().chain(warnings).next() {
            Some(problem) => (false, problem.reason, problem.to_string()),
            None if status.phase == Phase::Failed => (false, Reason::NoNodes, "no node could be served".to_owned()),
            None => (true, Reason::Completed, format!("{} of {} nodes succeeded", status.succeeded, status.desired)),
        };
        Some(Verdict { holds, reason, message: format!("ImageJob {}: {outcome}", job.metadata.name) })
    }
}
