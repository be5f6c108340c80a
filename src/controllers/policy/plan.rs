//! One pass over a policy: taking in its jobs, keeping its clocks, and tidying up. Pure.

use jiff::Timestamp;
use serde_json::json;

use super::cron;
use super::jobs::{OwnedJob, Purpose};
use super::node_state::{NodeState, PolicyEvaluator};
use super::report::CONDITIONS;
use super::taint::{TaintLift, lifts};
use crate::api::*;
use crate::cluster::{Effect, Plan, Refusals};
use crate::nodes::{InventorySummary, Node};
use crate::settings::Settings;

/// Finished jobs that stay: this many that pull, and this many that clean.
const HISTORY: usize = 3;
const FIRST_BACKOFF: Duration = Duration::seconds(10);
const LONGEST_BACKOFF: Duration = Duration::seconds(600);

pub struct View<'a> {
    pub policy: &'a NodeImagePolicy,
    pub policies: &'a Store<NodeImagePolicy>,
    pub jobs: &'a Store<ImageJob>,
    pub nodes: &'a Store<Node>,
    pub inventories: &'a Store<InventorySummary>,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
    pub may_untaint: bool,
}

pub(super) struct Pass<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a PolicySpec,
    pub evaluator: &'a PolicyEvaluator<'a>,
    /// The nodes that are served, in name order.
    pub nodes: &'a [NodeState<'a>],
    pub now: Timestamp,
    pub status: PolicyStatus,
    /// What is wrong with the schedule or its zone.
    pub bad_schedule: Option<String>,
    /// Why the API server would not take a job.
    pub refusal: Option<String>,
    pub plan: Plan<PolicyStatus>,
}

pub fn plan(view: &View<'_>, now: Timestamp) -> (Plan<PolicyStatus>, Vec<TaintLift>) {
    let (policy, spec) = (view.policy, &view.policy.spec);
    if policy.metadata.is_deleting() {
        return Default::default();
    }
    let evaluator = PolicyEvaluator::new(policy, view, now);
    let awaits_rollout = evaluator.awaits_rollout();
    let served = view.nodes.values().filter(|node| spec.nodes.matches(node) && node.skip_reason().is_none());
    let nodes: Vec<_> = served.map(|node| evaluator.node_state(node, awaits_rollout)).collect();
    let old = PolicyStatus { conditions: policy.status.conditions.only(&CONDITIONS), ..policy.status.clone() };
    let mut pass = Pass {
        view,
        spec,
        evaluator: &evaluator,
        nodes: &nodes,
        now,
        status: old.clone(),
        bad_schedule: None,
        refusal: None,
        plan: Plan::default(),
    };
    pass.follow_spec(awaits_rollout);
    evaluator.children.iter().filter(|child| child.origin.number > old.progress.issued).for_each(|it| pass.take_in(it));
    pass.time_retry();
    pass.time_clean();
    pass.create_next_job();
    pass.tidy();
    pass.report();
    let lifts = lifts(view, &mut pass.plan.requeue, now);
    pass.plan.status = Some(pass.status).filter(|status| *status != old);
    (pass.plan, lifts)
}

impl Pass<'_> {
    pub fn target(&self) -> Target {
        Kind::POLICY.target(&self.view.policy.metadata)
    }

    /// Whether a job has been and gone, and left the node without its images.
    pub fn is_stuck(&self, it: &NodeState<'_>) -> bool {
        it.missing_image.is_some() && !it.is_covered && self.status.progress.tried.contains(&it.node.uid)
    }

    fn follow_spec(&mut self, awaits_rollout: bool) {
        let (progress, work) = (&mut self.status.progress, Purpose::Rollout.work(self.spec));
        if progress.pulling != work {
            (progress.pulling, progress.tried, progress.retries, progress.retry_time) =
                (work, NodeSet::default(), 0, None);
        }
        // With no node there is nothing to confirm: each one that comes is new.
        progress.rolled_out = !awaits_rollout || self.nodes.is_empty();
    }

    /// Notes a job that the status does not know of yet.
    fn take_in(&mut self, child: &OwnedJob<'_>) {
        let (origin, status) = (&child.origin, &mut self.status);
        let chosen = self.nodes.iter().filter(|it| child.was_for(it.node));
        status.progress.issued = origin.number;
        match origin.purpose {
            Purpose::Disk => chosen.for_each(|it| status.progress.relieved.insert(&it.node.uid)),
            Purpose::Clean | Purpose::Room => {}
            _ => {
                chosen.filter(|it| it.missing_image.is_some()).for_each(|it| status.progress.tried.insert(&it.node.uid))
            }
        }
        if origin.purpose.cleans() {
            status.last_clean_time = Some(whole_seconds(origin.time));
        } else if origin.everywhere || matches!(origin.purpose, Purpose::Rollout | Purpose::Refresh) {
            status.last_refresh_time = Some(whole_seconds(origin.time));
            status.progress.relieved = NodeSet::default();
        }
        if origin.purpose == Purpose::Retry && child.is_current {
            (status.progress.retries, status.progress.retry_time) = (status.progress.retries.saturating_add(1), None);
        }
        if origin.purpose == Purpose::Clean && status.next_clean_time.is_some_and(|due| due <= origin.time) {
            self.advance_schedule(origin.time);
        }
        // Routine refreshes would drown the other Events.
        if origin.purpose != Purpose::Refresh {
            let message = format!("Created ImageJob {}", child.job.metadata.name);
            self.plan.effects.push(Effect::notice(&self.target(), Reason::JobCreated, message));
        }
    }

    fn time_retry(&mut self) {
        let mut tried = NodeSet::default();
        for it in self.nodes.iter().filter(|it| it.missing_image.is_some()) {
            if it.is_covered || self.status.progress.tried.contains(&it.node.uid) {
                tried.insert(&it.node.uid);
            }
        }
        let any_stuck = self.nodes.iter().any(|it| self.is_stuck(it));
        let progress = &mut self.status.progress;
        if tried.is_empty() {
            progress.retries = 0;
        }
        let after_backoff = whole_seconds(FIRST_BACKOFF.doubled(progress.retries, LONGEST_BACKOFF).after(self.now));
        progress.retry_time = any_stuck.then(|| progress.retry_time.unwrap_or(after_backoff));
        progress.tried = tried;
    }

    fn time_clean(&mut self) {
        let Some(clean) = &self.spec.clean else {
            (self.status.progress.schedule, self.status.next_clean_time) = Default::default();
            return;
        };
        let (meta, line) = (&self.view.policy.metadata, clean.schedule.as_deref().unwrap_or_default());
        let schedule = text::digest(&[line, &clean.time_zone], 16);
        if self.status.progress.schedule != schedule || self.status.next_clean_time.is_none() {
            self.status.progress.schedule = schedule;
            // An edit may be of any age, but a first schedule holds from the policy's creation.
            self.advance_schedule(if meta.generation == 1 { meta.creation_timestamp } else { self.now });
        }
        let has_no_node = || !self.view.nodes.values().any(|node| self.spec.nodes.matches(node));
        if self.status.next_clean_time.is_some_and(|due| self.plan.requeue.reached_or_requeue(due, self.now))
            && has_no_node()
        {
            self.advance_schedule(self.now);
        }
    }

    fn advance_schedule(&mut self, from: Timestamp) {
        let Some(clean) = &self.spec.clean else { return };
        let next = clean.schedule.as_ref().map(|line| cron::next_after(line, &clean.time_zone, from)).transpose();
        self.status.next_clean_time = next.clone().ok().flatten();
        self.bad_schedule = next.err();
        self.status.next_clean_time.inspect(|due| self.plan.requeue.by(*due));
    }

    /// Stops superseded jobs, passes a changed pace on to running ones, and drops the oldest finished ones.
    fn tidy(&mut self) {
        let mut finished = [0, 0];
        for child in self.evaluator.children.iter().rev().filter(|child| !child.job.metadata.is_deleting()) {
            let target = Kind::IMAGE_JOB.target(&child.job.metadata);
            let is_unwanted = if child.job.is_finished() {
                let count = &mut finished[usize::from(child.origin.purpose.cleans())];
                *count += 1;
                *count > HISTORY
            } else {
                !child.is_current
            };
            if is_unwanted {
                self.plan.effects.push(Effect::Delete(target));
            } else if child.is_running() && child.spec.pace != self.spec.pace {
                self.plan.effects.push(Effect::Patch(target, json!({"spec": self.spec.pace})));
            }
        }
    }
}
