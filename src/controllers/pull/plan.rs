//! Plans one reconcile of an ImagePull: reads its jobs, asks for the next one, and reports. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::demand::Demand;
use super::jobs::{self, Purpose, WORK_ANNOTATION};
use super::node_state::{Assessor, NodeState, State, has_digests};
use super::report::{self, Earlier, Facts, Verdict};
use super::view::View;
use crate::api::{
    Duration, ImageJobStatus, ImagePull, ImagePullProgress, ImagePullStatus, Kind, Problem, PullRow, Reason, text,
    whole_seconds,
};
use crate::cluster::metrics::PullOutcome;
use crate::cluster::{Effect, Plan};
use crate::nodes::Node;
use crate::nodes::upkeep::{ImageCopies, UpkeepJob};
use crate::nodes::visits::{self, FailedNode};
use crate::protocol::Fault;
use crate::tenants::RequestedJob;

const FIRST_BACKOFF: Duration = Duration::seconds(10);
const LONGEST_BACKOFF: Duration = Duration::seconds(600);
/// After this long without a job, the next failure starts from the first backoff again.
const QUIET: Duration = Duration::seconds(6 * 3600);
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
    // A finished job goes once the status holds its results.
    plan.effects.extend(view.jobs.iter().filter(|job| !is_current(job) || job.job.is_finished()).map(delete));

    let mut status = old.clone();
    let is_new_work = status.progress.work != work;
    if is_new_work {
        let members = demand.as_ref().map(|demand| demand.set_of(|_| true)).unwrap_or_default();
        let progress =
            ImagePullProgress { work: work.clone(), members, began: whole_seconds(now), ..Default::default() };
        status = ImagePullStatus { progress, conditions: status.conditions, ..ImagePullStatus::default() };
    }
    let verdict = match &demand {
        Ok(demand) => {
            let (upkeep, mut jobs): (Vec<_>, Vec<_>) =
                view.jobs.iter().filter(is_current).partition(|job| Purpose::of(job).is_upkeep());
            jobs.sort_by_key(|it| it.job.metadata.creation_timestamp);
            let earlier = if is_new_work { Earlier::Nothing } else { Earlier::of(&old.conditions) };
            let has_upkeep_job = !upkeep.is_empty();
            Planner { view, pull, demand, jobs: &jobs, has_upkeep_job, status: &mut status, plan: &mut plan, now }
                .advance(earlier)
        }
        Err(fault) => Verdict::Stalled(fault.clone()),
    };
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

struct Planner<'a> {
    view: &'a View<'a>,
    pull: &'a ImagePull,
    demand: &'a Demand<'a>,
    /// Those that pull for the present work, oldest first.
    jobs: &'a [&'a RequestedJob<'a>],
    has_upkeep_job: bool,
    status: &'a mut ImagePullStatus,
    plan: &'a mut Plan<ImagePullStatus>,
    now: Timestamp,
}

impl<'a> Planner<'a> {
    fn advance(mut self, earlier: Earlier) -> Verdict {
        self.note_jobs();
        let status = self.status.clone();
        let assessor =
            Assessor { view: self.view, demand: self.demand, jobs: self.jobs, status: &status, now: self.now };
        let mut states: Vec<_> =
            self.demand.nodes.iter().map(|node| assessor.assess(node, &mut self.plan.requeue)).collect();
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

        let with = |wanted: &[State]| states.iter().filter(|it| wanted.contains(&it.state)).map(|it| it.node).collect();
        let image_copies =
            jobs::image_copies(self.view, self.pull, self.demand, &status.resolved, with(&[State::Ready]));
        self.status.copies = image_copies.copies();
        let first = self.holder_to_ask_first(with(&[State::Unverified]));
        let refusal = self.ask_for_job(&states, &failures, &image_copies, first);
        let waiting = self.jobs.iter().find_map(|job| job.waiting());
        let facts = Facts {
            spec: &self.pull.spec,
            demand: self.demand,
            status: self.status,
            states: &states,
            waiting,
            earlier,
        };
        match (facts.judge(), refusal) {
            (Verdict::Working(..) | Verdict::Stalled(_), Some(fault)) => Verdict::Stalled(fault),
            (verdict, _) => verdict,
        }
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
        let is_away = |node: &&Node| self.demand.nodes.binary_search_by_key(&&node.name, |it| &it.name).is_err();
        let away = self.view.nodes.values().map(|node| &**node).filter(is_away);
        let progress = &mut status.progress;
        let away = away.filter(|node| progress.ready.contains(&node.uid));
        let away: Vec<_> = away.filter(|node| !assessor.has_lost_an_image(node, &mut self.plan.requeue)).collect();
        progress.ready = with(State::Ready).chain(away.iter().map(|node| node.uid.as_str())).collect();
        progress.failed = with(State::Failed).collect();
        progress.cold = with(State::Cold).collect();
        progress.outdated = with(State::Outdated).collect();
        progress.chosen = self.demand.set_of(|_| self.pull.spec.node_limit.is_some());
        progress.written_images.clone_from(&self.demand.written_images);
        progress.outage.take_if(|_| !assessor.awaits_registry());
    }

    /// A holder among the nodes that have all the names. Its helper costs the registry one manifest, and the nodes that
    /// lack the images can then be fed.
    fn holder_to_ask_first(&self, unverified: Vec<&'a Node>) -> Option<&'a Node> {
        let is_first_job = self.jobs.is_empty() && self.status.progress.last_job_end == Timestamp::default();
        let image_copies = jobs::image_copies(self.view, self.pull, self.demand, &[], unverified.clone());
        unverified
            .into_iter()
            .find(|node| is_first_job && image_copies.has_any_to_keep() && image_copies.is_holder(node))
    }

    /// Asks for one job at most, whose creation triggers the next reconcile. Returns why it was refused, if it was.
    fn ask_for_job(
        &mut self,
        states: &[NodeState<'a>],
        failures: &[Problem],
        image_copies: &ImageCopies<'a>,
        first: Option<&'a Node>,
    ) -> Option<Fault> {
        let awaits_answer = self.jobs.iter().any(|it| Purpose::of(it) == Purpose::Ask && !it.job.is_finished());
        let new = states.iter().filter(|it| it.state == State::New && !it.has_job && !awaits_answer);
        let new: Vec<_> = new.map(|it| it.node).collect();
        let to_retry = self.nodes_to_retry(states, failures);
        let wanted = match first {
            Some(holder) if !new.is_empty() => Some((Purpose::Ask, vec![holder])),
            _ if !new.is_empty() => Some((Purpose::Pull, new)),
            _ if !to_retry.is_empty() => Some((Purpose::Retry, to_retry)),
            _ => self.upkeep(image_copies),
        };
        let wanted = wanted.filter(|_| !self.demand.images.is_empty());
        self.status.progress.is_queued = wanted.is_some() && !self.view.may_start_job;
        let (purpose, nodes) = wanted.filter(|_| self.view.may_start_job)?;
        let job = jobs::request(self.view, self.pull, self.demand, self.status, purpose, &nodes, image_copies);
        let refusal = self.view.refusals.definite(&job.name).map(|refusal| refusal.fault.clone());
        if self.view.refusals.backing_off(&job.name, &mut self.plan.requeue, self.now).is_some() {
            return refusal;
        }
        let progress = &mut self.status.progress;
        match purpose {
            Purpose::Pull | Purpose::Ask => {}
            Purpose::Retry => (progress.retries, progress.retry_time) = (progress.retries.saturating_add(1), None),
            Purpose::Replicate => progress.upkeep.replicating.note_try(),
            Purpose::Confirm => progress.upkeep.confirming.note_try(),
        }
        self.plan.effects.push(Effect::create_job(job.manifest()));
        refusal
    }

    /// The job for the nodes that are ready, if one is due. It waits for the other jobs, which may leave nothing to do.
    fn upkeep(&mut self, image_copies: &ImageCopies<'a>) -> Option<(Purpose, Vec<&'a Node>)> {
        if self.has_upkeep_job || !self.jobs.is_empty() {
            return None;
        }
        let (due, upkeep_job) = image_copies.next_job(&mut self.status.progress.upkeep, self.now)?;
        self.plan.requeue.reached_or_requeue(due, self.now).then_some(match upkeep_job {
            UpkeepJob::Replicate(nodes) => (Purpose::Replicate, nodes),
            UpkeepJob::Confirm(nodes) => (Purpose::Confirm, nodes),
        })
    }

    /// The nodes of a retry, if one is due.
    fn nodes_to_retry(&mut self, states: &[NodeState<'a>], failures: &[Problem]) -> Vec<&'a Node> {
        let troubled = || states.iter().filter(|it| it.is_in_trouble());
        let progress = &mut self.status.progress;
        if troubled().next().is_none() {
            progress.retry_time = None;
            return Vec::new();
        }
        if progress.retry_time.is_none() && self.now > QUIET.after(progress.last_job_end) && self.jobs.is_empty() {
            progress.retries = 0;
        }
        let after_backoff = whole_seconds(FIRST_BACKOFF.doubled(progress.retries, LONGEST_BACKOFF).after(self.now));
        let due = *progress.retry_time.get_or_insert(after_backoff);
        // Their job has to be gone first, or it would speak for them again.
        if !self.plan.requeue.reached_or_requeue(due, self.now) || troubled().any(|it| it.has_job) {
            return Vec::new();
        }
        let causes: BTreeMap<_, _> = failures.iter().rev().map(|problem| (&problem.node, problem.reason)).collect();
        let failed = |it: &NodeState<'a>| {
            let cause = match it.state {
                State::Cold => Some(Reason::DiskFull),
                State::Outdated => Some(Reason::ImagesEvicted),
                _ => causes.get(&it.node.name).copied(),
            };
            FailedNode { node: it.node, cause }
        };
        let failed: Vec<_> = troubled().map(failed).collect();
        let nodes = visits::to_retry(&failed, &self.view.reads.idle_nodes, progress.retries);
        if nodes.is_empty() {
            progress.retry_time = Some(after_backoff);
        }
        nodes
    }
}
