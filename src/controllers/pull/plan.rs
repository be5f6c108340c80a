//! Plans one reconcile of an ImagePull: reads its jobs, asks for the next one, and reports. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::json;

use super::demand::Demand;
use super::groundwork;
use super::jobs::{self, Purpose, WORK_ANNOTATION};
use super::next_job::NextJob;
use super::node_state::{Assessor, NodeState, State, has_digests};
use super::report::{self, Earlier, Facts, Verdict};
use super::rollout::Hold;
use super::view::View;
use crate::api::{
    Duration, HOLD_ANNOTATION, ImageJobStatus, ImagePull, ImagePullProgress, ImagePullStatus, Kind, NodeSet, Problem,
    PullRow, Reason, text, whole_seconds,
};
use crate::cluster::metrics::PullOutcome;
use crate::cluster::{Effect, Plan};
use crate::nodes::Node;
use crate::tenants::RequestedJob;

/// Helpers wait for a rollout no longer than a Deployment waits for its progress by default.
const LONGEST_HOLD: Duration = Duration::seconds(600);
const MAX_FAILURES: usize = 20;

/// What one reconcile of an ImagePull has decided.
#[derive(Debug, Default)]
pub struct PullPlan {
    pub plan: Plan<ImagePullStatus>,
    /// Set if it has just become `Ready` or `Stalled`.
    pub outcome: Option<PullOutcome>,
}

pub fn plan(view: &View<'_>, now: Timestamp) -> PullPlan {
    let delete = |job: &RequestedJob<'_>| Effect::Delete(Kind::IMAGE_JOB.target(&job.job.metadata));
    let mut plan = Plan::default();
    let Some(pull) = view.pull.filter(|pull| !pull.metadata.is_deleting()) else {
        plan.effects.extend(view.jobs.iter().map(delete));
        return PullPlan { plan, outcome: None };
    };
    let old = ImagePullStatus { conditions: pull.status.conditions.only(&report::CONDITIONS), ..pull.status.clone() };
    let demand = Demand::of(view, pull);
    let work = demand
        .as_ref()
        .map_or_else(|fault| format!("{}-{}", pull.metadata.generation, fault.reason), |it| it.work.clone());
    let is_current = |job: &&RequestedJob<'_>| {
        job.request.uid == pull.metadata.uid && job.job.metadata.annotations.get(WORK_ANNOTATION) == Some(&work)
    };
    // A finished job goes once the status holds its results. But one that has failed to bring Stowage's image stays
    // until its TTL, so that those nodes are not tried again and again.
    let has_left_a_node_out = |job: &RequestedJob<'_>| {
        let mut nodes = job.spec.nodes.node_names.iter().filter_map(|name| view.nodes.get(name));
        Purpose::of(job.job) == Purpose::Prepare && nodes.any(|node| groundwork::lacks_own_image(view, node, now))
    };
    let is_spent = |job: &&RequestedJob<'_>| !is_current(job) || job.job.is_finished() && !has_left_a_node_out(job);
    plan.effects.extend(view.jobs.iter().filter(is_spent).map(delete));

    let mut status = old.clone();
    let own_jobs = view.jobs.iter().filter(|it| it.request.uid == pull.metadata.uid);
    status.progress.counted.update(&mut status.traffic, own_jobs.map(|it| it.job));
    let is_new_work = status.progress.work != work;
    if is_new_work {
        let members = demand.as_ref().map(Demand::members).unwrap_or_default();
        let ImagePullStatus { conditions, traffic, progress: ImagePullProgress { counted, .. }, .. } = status;
        let progress =
            ImagePullProgress { work: work.clone(), members, began: whole_seconds(now), counted, ..Default::default() };
        status = ImagePullStatus { progress, conditions, traffic, ..ImagePullStatus::default() };
    }
    let verdict = match &demand {
        Ok(demand) => {
            let (upkeep, mut jobs): (Vec<_>, Vec<_>) =
                view.jobs.iter().filter(is_current).partition(|job| Purpose::of(job.job).is_upkeep());
            jobs.sort_by_key(|it| it.job.metadata.creation_timestamp);
            let earlier = if is_new_work { Earlier::Nothing } else { Earlier::of(&old.conditions) };
            let (jobs, upkeep_jobs) = (&jobs, &upkeep);
            Planner { view, pull, demand, jobs, upkeep_jobs, status: &mut status, plan: &mut plan, now }
                .advance(earlier)
        }
        Err(fault) => {
            status.progress.released = released_nodes(view, |_| false);
            Verdict::Stalled(fault.clone())
        }
    };
    if let Some(warning) = report::warn_workload(view, demand.as_ref().ok(), &verdict)
        && !std::mem::replace(&mut status.progress.has_warned, true)
    {
        plan.effects.push(warning);
    }
    let outcome = report::set_conditions(pull, &mut status, verdict, is_new_work, &mut plan.effects, now);

    let lifetime = pull.spec.ttl_seconds_after_finished.map(|ttl| Duration::seconds(ttl.into()));
    if let Some((lifetime, settled)) = lifetime.zip(status.progress.settled)
        && plan.requeue.reached_or_requeue(lifetime.after(settled), now)
    {
        plan.effects.push(Effect::Delete(Kind::IMAGE_PULL.target(&pull.metadata)));
    }
    plan.status = Some(status).filter(|status| *status != old);
    PullPlan { plan, outcome }
}

/// The nodes whose startup taints wait for ImagePulls and need not wait for this one, while its workload lacks nodes.
fn released_nodes(view: &View<'_>, is_awaited: impl Fn(&Node) -> bool) -> NodeSet {
    let lacks_nodes = view.reads.pods.iter().any(|pod| pod.waits_for_a_node());
    let starting =
        view.nodes.values().filter(|node| lacks_nodes && node.ready && !view.awaited_taints(node).is_empty());
    starting.filter(|node| !is_awaited(node)).map(|node| node.uid.as_str()).collect()
}

struct Planner<'a> {
    view: &'a View<'a>,
    pull: &'a ImagePull,
    demand: &'a Demand<'a>,
    /// Those that pull for the present work, oldest first.
    jobs: &'a [&'a RequestedJob<'a>],
    upkeep_jobs: &'a [&'a RequestedJob<'a>],
    status: &'a mut ImagePullStatus,
    plan: &'a mut Plan<ImagePullStatus>,
    now: Timestamp,
}

impl<'a> Planner<'a> {
    fn advance(mut self, earlier: Earlier) -> Verdict {
        self.note_jobs();
        let status = self.status.clone();
        let Self { view, pull, demand, jobs, upkeep_jobs, now, .. } = self;
        let failed_pods = demand.rollout.failures().map(|(pod, _)| pod).collect();
        let assessor = Assessor { view, demand, jobs, failed_pods, status: &status, now };
        let mut states: Vec<_> =
            demand.choice.nodes.iter().map(|node| assessor.assess(node, &mut self.plan.requeue)).collect();
        self.after_recovery(&mut states);
        let mut failures: Vec<_> =
            states.iter().filter(|it| it.is_in_trouble()).flat_map(|it| assessor.failures_on(it)).collect();
        // A mistyped image matters more than a full disk.
        failures.sort_by_key(|problem| (problem.reason.is_transient(), problem.reason.is_lack_of_room()));
        if assessor.awaits_registry() {
            self.settle_unverified(&mut states, &failures);
        }
        self.warn_of_cold_nodes(&states, &failures);
        self.record(&assessor, &states, &failures);

        let ready = states.iter().filter(|it| it.state == State::Ready).map(|it| it.node).collect();
        let image_copies = &jobs::image_copies(view, pull, demand, &status.resolved, ready);
        self.status.copies = image_copies.copies();
        let hold = self.hold_helpers();
        let (states, failures, status, plan) = (&states, &failures, &mut *self.status, &mut *self.plan);
        let refusal =
            NextJob { view, pull, demand, jobs, upkeep_jobs, states, failures, image_copies, hold, status, plan, now }
                .ask();
        let waiting = self.jobs.iter().find_map(|job| job.waiting());
        let facts =
            Facts { spec: &self.pull.spec, demand: self.demand, status: self.status, states, waiting, hold, earlier };
        let verdict = match (facts.judge(), refusal) {
            (Verdict::Working(..) | Verdict::Stalled(_), Some(fault)) => Verdict::Stalled(fault),
            (verdict, _) => verdict,
        };
        // One team's trouble must not keep a node from the others.
        let is_stalled = matches!(verdict, Verdict::Stalled(_)) || demand.images.is_empty();
        let is_open = |it: &&NodeState<'_>| matches!(it.state, State::New | State::Unverified) && !is_stalled;
        let awaited: BTreeSet<_> = states.iter().filter(is_open).map(|it| &it.node.name).collect();
        self.status.progress.released = released_nodes(view, |node| awaited.contains(&node.name));
        verdict
    }

    /// Returns why helpers have to wait. Otherwise it lets those of the running jobs go ahead.
    fn hold_helpers(&mut self) -> Option<Hold> {
        // A worker that waits must still have the time to do its work.
        let half_timeout = Duration::seconds(self.pull.spec.node_timeout.as_std().as_secs() / 2);
        let (has_quota, began) = (self.view.reads.has_quota, self.status.progress.began);
        let hold = self.demand.rollout.hold(
            has_quota,
            began,
            LONGEST_HOLD.min(half_timeout),
            &mut self.plan.requeue,
            self.now,
        );
        // A node's startup taint waits for its helper, and a pod of the rollout may wait for that node.
        let hold = hold.filter(|_| self.demand.choice.starting.is_empty());
        for held in self.jobs.iter().filter(|it| hold.is_none() && it.job.holds_helpers() && !it.job.is_finished()) {
            let patch = json!({"metadata": {"annotations": {HOLD_ANNOTATION: null}}});
            self.plan.effects.push(Effect::Patch(Kind::IMAGE_JOB.target(&held.job.metadata), patch));
        }
        hold
    }

    /// Takes in when the jobs ended, and what the registry told them.
    fn note_jobs(&mut self) {
        let status = &mut *self.status;
        let has_just_ended =
            |it: &&ImageJobStatus| it.completion_time.is_some_and(|end| end > status.progress.last_job_end);
        let warnings =
            self.jobs.iter().filter_map(|it| it.job.status.as_ref()).filter(has_just_ended).flat_map(|it| &it.warnings);
        let target = Kind::IMAGE_PULL.target(&self.pull.metadata);
        let copies = warnings.filter(|warning| warning.reason == Reason::Copied);
        self.plan.effects.extend(copies.map(|copy| Effect::warning(&target, Reason::Copied, copy.to_string())));

        let ends = self.jobs.iter().filter_map(|it| it.job.status.as_ref()?.completion_time);
        status.progress.last_job_end = ends.fold(status.progress.last_job_end, Timestamp::max);

        let before = status.resolved.clone();
        for job in self.jobs {
            // A job begins with the digests that were known then, and those are no news.
            for answer in job.resolved().iter().filter(|answer| !job.request.resolved.contains(answer)) {
                answer.clone().replace_in(&mut status.resolved);
            }
            let warnings = job.job.status.iter().flat_map(|status| &status.warnings);
            let outage = job.failures().iter().chain(warnings).find(|problem| problem.reason == Reason::PullFailed);
            status.progress.outage = status.progress.outage.take().or(outage.cloned());
        }
        for asking in self.upkeep_jobs.iter().filter(|it| Purpose::of(it.job) == Purpose::AskDigests) {
            status.progress.digests_asked = Some(asking.job.metadata.creation_timestamp);
            for answer in groundwork::confirmed_digests(self.view, self.demand, asking) {
                answer.replace_in(&mut status.resolved);
            }
        }
        if status.resolved != before {
            let ready = self.view.nodes.values().filter(|node| status.progress.ready.contains(&node.uid));
            let (current, outdated): (Vec<_>, Vec<_>) =
                ready.partition(|node| has_digests(self.view, self.demand, &status.resolved, node));
            status.progress.ready = current.iter().map(|node| node.uid.as_str()).collect();
            outdated.iter().for_each(|node| status.progress.outdated.insert(&node.uid));
        }
    }

    /// Once a retry has succeeded on one node, the others that it stood for are tried at once.
    fn after_recovery(&mut self, states: &mut [NodeState<'_>]) {
        let progress = &mut self.status.progress;
        if states.iter().any(|it| it.state == State::Ready && progress.failed.contains(&it.node.uid)) {
            progress.retries = 0;
            for waiting in states.iter_mut().filter(|it| it.state == State::Failed && !it.has_job) {
                waiting.state = State::New;
            }
        }
    }

    /// Nodes that have all the names wait for the registry's answer to another node. If none is coming, one of them asks.
    fn settle_unverified(&self, states: &mut [NodeState<'_>], failures: &[Problem]) {
        let is_answer_coming =
            self.jobs.iter().any(|it| !it.job.is_finished()) || states.iter().any(|it| it.state == State::New);
        if is_answer_coming {
            return;
        }
        let could_not_tell_digest = states.iter().any(|it| it.state == State::Ready);
        let common_failures = failures.iter().filter(|problem| problem.reason.is_common_to_nodes());
        let has_second_opinion = common_failures.map(|problem| &problem.node).collect::<BTreeSet<_>>().len() >= 2;
        let mut unverified = states.iter_mut().filter(|it| it.state == State::Unverified);
        if could_not_tell_digest {
            unverified.for_each(|it| it.state = State::New);
        } else if has_second_opinion {
            unverified.for_each(|it| it.state = State::Failed);
        } else if let Some(first) = unverified.next() {
            first.state = State::New;
        }
    }

    fn warn_of_cold_nodes(&mut self, states: &[NodeState<'_>], failures: &[Problem]) {
        let is_news =
            |it: &&NodeState<'_>| it.state == State::Cold && !self.status.progress.cold.contains(&it.node.uid);
        let nodes: Vec<_> = states.iter().filter(is_news).map(|it| &it.node.name).collect();
        let Some(first) = nodes.first() else { return };
        let cause = failures.iter().find(|problem| problem.node == **first).map_or("", |problem| &problem.message);
        let message = format!("Left cold, for lack of room: {}. {cause}", text::some_of(&nodes));
        let target = Kind::IMAGE_PULL.target(&self.pull.metadata);
        self.plan.effects.push(Effect::warning(&target, Reason::NodeLeftCold, message));
    }

    fn record(&mut self, assessor: &Assessor<'_>, states: &[NodeState<'_>], failures: &[Problem]) {
        let with = |wanted| states.iter().filter(move |it| it.state == wanted).map(|it| it.node.uid.as_str());
        let running = self.jobs.iter().filter_map(|it| it.job.status.as_ref());
        let status = &mut *self.status;
        status.pulling = running.flat_map(|it| &it.pulling).take(PullRow::MAX).cloned().collect();
        status.pulling_summary = PullRow::column(&status.pulling);
        status.images = self.demand.images.iter().map(ToString::to_string).collect();
        status.desired = states.len() as u64;
        status.ready = with(State::Ready).count() as u64;
        status.failures = failures.iter().take(MAX_FAILURES).cloned().collect();

        // A node that is cordoned for a while keeps its images, so it stays in the set.
        let choice = &self.demand.choice;
        let is_away = |node: &&Node| choice.nodes.binary_search_by_key(&&node.name, |it| &it.name).is_err();
        let away = self.view.nodes.values().map(|node| &**node).filter(is_away);
        let progress = &mut status.progress;
        let away = away.filter(|node| progress.ready.contains(&node.uid));
        let away: Vec<_> = away.filter(|node| !assessor.has_lost_an_image(node, &mut self.plan.requeue)).collect();
        progress.ready = with(State::Ready).chain(away.iter().map(|node| node.uid.as_str())).collect();
        progress.failed = with(State::Failed).collect();
        progress.cold = with(State::Cold).collect();
        progress.outdated = with(State::Outdated).collect();
        // A labelled workload's image that a node has dropped is not brought back, since no pod was using it there.
        let stays_chosen = |it: &&NodeState<'_>| match self.pull.is_from_label() {
            true => it.state != State::Outdated && !choice.observed.contains(it.node.name.as_str()),
            false => self.pull.spec.node_limit.is_some(),
        };
        progress.chosen = states.iter().filter(stays_chosen).map(|it| it.node.uid.as_str()).collect();
        progress.written_images.clone_from(&self.demand.written_images);
        progress.outage.take_if(|_| !assessor.awaits_registry());
    }
}
