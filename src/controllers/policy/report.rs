//! A policy's counts, conditions and Events. Pure.

use super::node_state::NodeState;
use super::plan::Pass;
use crate::api::{Phase, Reason, text};
use crate::cluster::Effect;

const READY: &str = "Ready";
/// Present only while someone has to act. Flux, Helm and other readers of kstatus take it for a failure.
const STALLED: &str = "Stalled";
const REFRESHED: &str = "Refreshed";
const CLEAN_SCHEDULED: &str = "CleanScheduled";
const CLEANED: &str = "Cleaned";
const STARTUP_TAINT: &str = "StartupTaint";
pub const CONDITIONS: [&str; 6] = [READY, STALLED, REFRESHED, CLEAN_SCHEDULED, CLEANED, STARTUP_TAINT];

type Verdict = (bool, Reason, String);

impl Pass<'_> {
    pub(super) fn report(&mut self) {
        self.count();
        let generation = self.view.policy.metadata.generation;
        self.status.observed_generation = generation;
        let (schedule, taint) = (self.schedule(), self.taint());
        let faults = [&schedule, &taint].into_iter().flatten().filter(|verdict| !verdict.0);
        let stalled = faults.map(|(_, reason, message)| (true, *reason, message.clone())).next();
        let verdicts = [
            Some(self.readiness()),
            stalled.or_else(|| self.stalled_pull()),
            self.last_job(false),
            schedule,
            self.last_job(true),
            taint,
        ];
        for (kind, verdict) in CONDITIONS.into_iter().zip(verdicts) {
            let Some((holds, reason, message)) = verdict else {
                self.status.conditions.remove(kind);
                continue;
            };
            let is_news = self.status.conditions.set(kind, (holds, reason, &message), generation, self.now);
            let event = match (kind, reason) {
                (STALLED, _) | (_, Reason::NodesPending | Reason::Suspended | Reason::ImagesEvicted) => continue,
                (READY, _) if holds => Effect::notice,
                _ if holds => continue,
                _ => Effect::warning,
            };
            if is_news {
                self.plan.effects.push(event(&self.target(), reason, message));
            }
        }
    }

    fn count(&mut self) {
        let evictions = self.nodes.iter().map(|it| it.evictions).sum();
        if evictions > self.status.evictions {
            let mut losers: Vec<_> = self.nodes.iter().filter(|it| it.evictions > 0).collect();
            losers.sort_by_key(|it| std::cmp::Reverse(it.evictions));
            let counts = text::some_of(losers.iter().map(|it| format!("{} ({})", it.node.name, it.evictions)));
            let message = format!(
                "Something other than Stowage, usually the kubelet when a disk fills, removed images in pull from {counts}"
            );
            self.plan.effects.push(Effect::warning(&self.target(), Reason::ImagesEvicted, message));
        }
        self.status.evictions = evictions;
        self.status.desired = self.nodes.len() as u64;
        self.status.ready = self.nodes.iter().filter(|it| it.is_ready()).count() as u64;
    }

    fn readiness(&self) -> Verdict {
        let counts = format!("{} of {} nodes are ready", self.status.ready, self.status.desired);
        if self.status.ready == self.status.desired {
            let message = if self.nodes.is_empty() { "No node that is Ready matches".to_owned() } else { counts };
            return (true, Reason::NodesReady, message);
        }
        let lacking = |is: &dyn Fn(&NodeState<'_>) -> bool| {
            self.nodes
                .iter()
                .filter(|it| is(it))
                .find_map(|it| Some((it, format!("{} lacks {}", it.node.name, it.missing_image?))))
        };
        let (reason, cause) = if self.spec.suspend {
            (Reason::Suspended, "The policy is suspended".to_owned())
        } else if let Some(refusal) = &self.refusal {
            (Reason::BackingOff, refusal.clone())
        } else if let Some((it, lack)) = lacking(&|it| self.has_failed(it)) {
            let unexplained = || format!("{lack}: its job was deleted, or could not list its images");
            let cause = self.evaluator.failure_on(it.node).map_or_else(unexplained, ToString::to_string);
            let retry = self.status.progress.retry_time.map_or("now".to_owned(), |time| format!("at {time}"));
            (Reason::BackingOff, format!("Trying again {retry}. {cause}"))
        } else if let Some((it, lack)) = lacking(&|it| it.held_until > self.now) {
            (Reason::ImagesEvicted, format!("{lack}, and keeps losing images. Pulling again at {}", it.held_until))
        } else if let Some((_, lack)) = lacking(&|it| it.node.disk_pressure) {
            (Reason::DiskPressure, format!("{lack}, and gets no pull while it is under disk pressure"))
        } else {
            let waiting = self.nodes.iter().filter(|it| !it.is_ready()).map(|it| &it.node.name);
            (Reason::NodesPending, format!("Waiting for {}", text::some_of(waiting)))
        };
        (false, reason, format!("{counts}. {cause}"))
    }

    /// True during a retry too, so that the conditions do not flap with each one.
    fn has_failed(&self, it: &NodeState<'_>) -> bool {
        self.is_stuck(it) || it.missing_image.is_some() && it.is_covered && self.evaluator.failure_on(it.node).is_some()
    }

    fn stalled_pull(&self) -> Option<Verdict> {
        if let Some(refusal) = &self.refusal {
            return Some((true, Reason::BackingOff, refusal.clone()));
        }
        let mut failures = self
            .nodes
            .iter()
            .filter(|it| it.missing_image.is_some())
            .filter_map(|it| self.evaluator.failure_on(it.node));
        let problem = failures.find(|problem| !problem.reason.is_transient())?;
        Some((true, problem.reason, problem.to_string()))
    }

    fn schedule(&self) -> Option<Verdict> {
        match (&self.bad_schedule, self.status.next_clean_time) {
            (Some(fault), _) => Some((false, Reason::InvalidSchedule, format!("Nothing is cleaned: {fault}"))),
            (None, Some(_)) if self.spec.suspend => None,
            (None, due) => Some((true, Reason::Scheduled, format!("The next clean is due at {}", due?))),
        }
    }

    fn taint(&self) -> Option<Verdict> {
        let key = self.spec.startup_taint.as_ref()?;
        if self.view.may_untaint {
            return Some((true, Reason::Permitted, format!("Stowage may lift {key}")));
        }
        let message = format!(
            "{key} stays on new nodes, because Stowage may not patch nodes: set startupTaint.enabled=true in the chart"
        );
        Some((false, Reason::PermissionMissing, message))
    }

    /// How the latest job that cleaned, or that did not, ended.
    fn last_job(&self, cleans: bool) -> Option<Verdict> {
        let mut newest_first = self.evaluator.children.iter().rev().filter(|child| child.is_current);
        let job = newest_first.find(|child| child.origin.purpose.cleans() == cleans && child.job.is_finished())?.job;
        let status = job.status.as_ref()?;
        let (holds, reason, outcome) = match status.failures.iter().chain(&status.warnings).next() {
            Some(problem) => (false, problem.reason, problem.to_string()),
            None if status.phase == Phase::Failed => (false, Reason::NoNodes, "no node could be served".to_owned()),
            None => (true, Reason::Completed, format!("{} of {} nodes succeeded", status.succeeded, status.desired)),
        };
        Some((holds, reason, format!("ImageJob {}: {outcome}", job.metadata.name)))
    }
}
