//! Brings what a policy remembers up to date: the jobs that it has created, its backoff, and its schedule. Pure.

use jiff::Timestamp;

use super::cron;
use super::jobs::{OwnedJob, Purpose};
use super::node_state::Evaluation;
use crate::api::{Duration, NodeSet, PolicyStatus, Reason, Resolved, text, whole_seconds};
use crate::cluster::{Effect, Plan};

const FIRST_BACKOFF: Duration = Duration::seconds(10);
const LONGEST_BACKOFF: Duration = Duration::seconds(600);

/// When the retry that follows so many others is due.
pub fn retry_backoff(retries: u32, now: Timestamp) -> Timestamp {
    whole_seconds(FIRST_BACKOFF.doubled(retries, LONGEST_BACKOFF).after(now))
}

/// One update of a policy's `status.progress` and of the times in its status.
pub struct ProgressUpdate<'a> {
    evaluation: &'a Evaluation<'a>,
    status: &'a mut PolicyStatus,
    plan: &'a mut Plan<PolicyStatus>,
    bad_schedule: Option<String>,
}

impl<'a> ProgressUpdate<'a> {
    /// Returns what is wrong with the schedule or its time zone, if anything is.
    pub fn run(
        evaluation: &'a Evaluation<'a>,
        status: &'a mut PolicyStatus,
        plan: &'a mut Plan<PolicyStatus>,
    ) -> Option<String> {
        let known_jobs = status.progress.issued;
        let mut update = Self { evaluation, status, plan, bad_schedule: None };
        update.follow_spec();
        for child in evaluation.evaluator.children.iter().filter(|child| child.origin.number > known_jobs) {
            update.note_job(child);
        }
        update.note_digests();
        update.time_retry();
        update.time_clean();
        update.bad_schedule
    }

    /// Starts afresh if what the policy pulls has changed.
    fn follow_spec(&mut self) {
        // An edit may let a clean remove what the last one had to leave.
        if self.status.observed_generation != self.evaluation.view.policy.metadata.generation {
            self.status.progress.relieved = NodeSet::default();
        }
        let (progress, work) = (&mut self.status.progress, Purpose::Rollout.work(self.evaluation.spec));
        if progress.pulling != work {
            (progress.pulling, progress.tried, progress.retries, progress.retry_time) =
                (work, NodeSet::default(), 0, None);
        }
        // With no node there is nothing to confirm: each one that comes is new.
        progress.rolled_out = !self.evaluation.awaits_rollout || self.evaluation.nodes.is_empty();
    }

    /// Notes a job that the status does not know of yet.
    fn note_job(&mut self, child: &OwnedJob<'_>) {
        let (origin, status) = (&child.origin, &mut *self.status);
        let chosen = self.evaluation.nodes.iter().filter(|state| child.was_for(state.node));
        status.progress.issued = origin.number;
        match origin.purpose {
            Purpose::Disk => chosen.for_each(|state| status.progress.relieved.insert(&state.node.uid)),
            Purpose::Clean | Purpose::Room => {}
            Purpose::Replicate => status.progress.upkeep.replicating.note_try(),
            Purpose::Confirm => status.progress.upkeep.confirming.note_try(),
            _ => {
                chosen.filter(|state| state.needs_job()).for_each(|state| status.progress.tried.insert(&state.node.uid))
            }
        }
        if origin.purpose.cleans() {
            status.last_clean_time = Some(whole_seconds(origin.time));
        } else if origin.everywhere && !origin.purpose.is_upkeep()
            || matches!(origin.purpose, Purpose::Rollout | Purpose::Refresh)
        {
            status.last_refresh_time = Some(whole_seconds(origin.time));
        }
        if matches!(origin.purpose, Purpose::Rollout | Purpose::Refresh | Purpose::Look) {
            let unmeasured = self.evaluation.nodes.iter().map(|state| state.node).filter(|node| !child.was_for(node));
            let uids = unmeasured.map(|node| node.uid.as_str());
            status.progress.relieved = uids.filter(|uid| status.progress.relieved.contains(uid)).collect();
            status.progress.awaits_look = origin.purpose == Purpose::Refresh && self.evaluation.spec.follows_tags();
        }
        if origin.purpose == Purpose::Retry && child.is_current {
            (status.progress.retries, status.progress.retry_time) = (status.progress.retries.saturating_add(1), None);
        }
        if origin.purpose == Purpose::Clean && status.next_clean_time.is_some_and(|due| due <= origin.time) {
            self.advance_schedule(origin.time);
        }
        // Routine refreshes would drown the other Events.
        if !matches!(origin.purpose, Purpose::Refresh | Purpose::Look) {
            let message = format!("Created ImageJob {}", child.job.metadata.name);
            self.plan.effects.push(Effect::notice(&self.evaluation.target(), Reason::JobCreated, message));
        }
    }

    /// Takes in what the registry has told the jobs, of which the latest has the last word.
    fn note_digests(&mut self) {
        let statuses = self.evaluation.evaluator.children.iter().filter_map(|child| child.job.status.as_ref());
        let resolved = &mut self.status.resolved;
        for answer in statuses.flat_map(|status| &status.resolved) {
            answer.clone().replace_in(resolved);
        }
        let images = || self.evaluation.spec.pulling.pull.iter().take(Resolved::MAX);
        resolved.retain(|answer| images().any(|image| image.as_str() == answer.image));
    }

    /// Sets when the nodes that a job has left without their images are tried again.
    fn time_retry(&mut self) {
        let mut tried = NodeSet::default();
        let successful_retry = self.successful_retry();
        for state in self.evaluation.nodes.iter().filter(|state| state.needs_job()) {
            // The nodes that a successful retry stood for count as new, and so get a job at once.
            let was_left_out = successful_retry.is_some_and(|retry| !retry.was_for(state.node));
            if state.is_covered || self.status.progress.tried.contains(&state.node.uid) && !was_left_out {
                tried.insert(&state.node.uid);
            }
        }
        let progress = &mut self.status.progress;
        progress.tried = tried;
        if progress.tried.is_empty() {
            progress.retries = 0;
        }
        let any_stuck = self.evaluation.nodes.iter().any(|state| state.is_stuck(progress));
        let after_backoff = retry_backoff(progress.retries, self.evaluation.now);
        progress.retry_time = any_stuck.then(|| progress.retry_time.unwrap_or(after_backoff));
    }

    /// The retry that has given a node its images since the last reconcile, if any has.
    fn successful_retry(&self) -> Option<&'a OwnedJob<'a>> {
        let tried = &self.status.progress.tried;
        let recovered =
            self.evaluation.nodes.iter().filter(|state| !state.needs_job() && tried.contains(&state.node.uid));
        let mut jobs = recovered.filter_map(|state| self.evaluation.evaluator.latest_pull_for(state.node));
        jobs.find(|job| job.origin.purpose == Purpose::Retry)
    }

    /// Sets when the next scheduled clean is due.
    fn time_clean(&mut self) {
        let Some(clean) = &self.evaluation.spec.clean else {
            (self.status.progress.schedule, self.status.next_clean_time) = Default::default();
            return;
        };
        let (meta, line) = (&self.evaluation.view.policy.metadata, clean.schedule.as_deref().unwrap_or_default());
        let schedule = text::digest(&[line, &clean.time_zone], 16);
        if self.status.progress.schedule != schedule || self.status.next_clean_time.is_none() {
            self.status.progress.schedule = schedule;
            // An edit may be of any age, but a first schedule holds from the policy's creation.
            self.advance_schedule(if meta.generation == 1 { meta.creation_timestamp } else { self.evaluation.now });
        }
        let has_no_node = || !self.evaluation.view.nodes.values().any(|node| self.evaluation.spec.nodes.matches(node));
        if self.status.next_clean_time.is_some_and(|due| self.plan.requeue.reached_or_requeue(due, self.evaluation.now))
            && has_no_node()
        {
            self.advance_schedule(self.evaluation.now);
        }
    }

    fn advance_schedule(&mut self, from: Timestamp) {
        let Some(clean) = &self.evaluation.spec.clean else { return };
        let next = clean.schedule.as_ref().map(|line| cron::next_after(line, &clean.time_zone, from)).transpose();
        self.status.next_clean_time = next.clone().ok().flatten();
        self.bad_schedule = next.err();
        if let Some(due) = self.status.next_clean_time {
            self.plan.requeue.by(due);
        }
    }
}
