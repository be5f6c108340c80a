//! Plans one reconcile of an ImagePull: reads its jobs, asks for the next one, and reports. Pure.

use jiff::Timestamp;

use super::demand::Demand;
use super::report::{self, NodeState, Verdict};
use super::view::View;
use crate::api::{
    Duration, ImageJobSpec, ImagePull, ImagePullProgress, ImagePullStatus, Kind, MAX_ENTRIES, Problem, PullRow, Reason,
    Request, text, whole_seconds,
};
use crate::cluster::metrics::PullOutcome;
use crate::cluster::{Effect, Plan};
use crate::nodes::{InventorySummary, Node};
use crate::protocol::Fault;
use crate::tenants::{JobRequest, NodeProgress, RequestedJob};

/// On a job: the [`Demand::work`] that it was made for.
const WORK_ANNOTATION: &str = "stowage.dev/work";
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
            let jobs = view.jobs.iter().filter(is_current).collect();
            let was_ready = !is_new_work && old.conditions.is_true(report::READY);
            Planner { view, pull, demand, jobs, status: &mut status, plan: &mut plan, now }.advance(was_ready)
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
    /// Those for the present work.
    jobs: Vec<&'a RequestedJob<'a>>,
    status: &'a mut ImagePullStatus,
    plan: &'a mut Plan<ImagePullStatus>,
    now: Timestamp,
}

impl<'a> Planner<'a> {
    fn advance(mut self, was_ready: bool) -> Verdict {
        let ends = self.jobs.iter().filter_map(|it| it.job.status.as_ref()?.completion_time);
        self.status.progress.last_job_end = ends.fold(self.status.progress.last_job_end, Timestamp::max);
        let states: Vec<_> = self.demand.nodes.iter().map(|node| (*node, self.state_of(node))).collect();
        self.record(&states);
        let refusal = self.ask_for_job(&states);
        match refusal {
            Some(fault) if !was_ready => Verdict::Stalled(fault),
            _ => report::judge(&self.pull.spec, self.status, &states, was_ready),
        }
    }

    fn progress_on(&self, node: &Node) -> Option<NodeProgress<'a>> {
        let of_jobs =
            self.jobs.iter().filter_map(|it| Some((it.job.metadata.creation_timestamp, it.progress_on(node)?)));
        of_jobs.max_by_key(|(created, _)| *created).map(|(_, progress)| progress)
    }

    fn state_of(&self, node: &Node) -> NodeState {
        let progress = &self.status.progress;
        match self.progress_on(node) {
            Some(NodeProgress::Ready) => NodeState::Ready,
            Some(NodeProgress::Failed(_)) => NodeState::Failed,
            Some(_) if progress.failed.contains(&node.uid) => NodeState::Retrying,
            Some(_) => NodeState::Pulling,
            None if progress.ready.contains(&node.uid) && !self.has_lost_an_image(node) => NodeState::Ready,
            None if progress.ready.contains(&node.uid) || progress.failed.contains(&node.uid) => NodeState::Failed,
            None => NodeState::New,
        }
    }

    fn has_lost_an_image(&self, node: &Node) -> bool {
        // The stored time has whole seconds, and a job that is still running has not set it.
        let since = Duration::seconds(1).after(self.status.progress.last_job_end);
        InventorySummary::of(self.view.inventories, node).is_some_and(|inventory| {
            inventory.observed > since && self.demand.images.iter().any(|image| !inventory.has(image.fingerprint()))
        })
    }

    fn record(&mut self, states: &[(&Node, NodeState)]) {
        let with = |wanted: &'static [NodeState]| {
            states.iter().filter(|(_, state)| wanted.contains(state)).map(|(node, _)| *node)
        };
        let (ready, failed) = (with(&[NodeState::Ready]), with(&[NodeState::Failed, NodeState::Retrying]));
        let mut failures: Vec<_> = failed.clone().flat_map(|node| self.failures_on(node)).take(MAX_FAILURES).collect();
        // A mistyped image matters more than a full disk.
        failures.sort_by_key(|problem| problem.reason.is_transient());

        let running = self.jobs.iter().filter_map(|it| it.job.status.as_ref());
        let status = &mut *self.status;
        status.pulling = running.flat_map(|it| &it.pulling).take(PullRow::MAX).cloned().collect();
        status.pulling_summary = PullRow::column(&status.pulling);
        status.images = self.demand.images.iter().map(ToString::to_string).collect();
        (status.desired, status.ready, status.failures) = (states.len() as u64, ready.clone().count() as u64, failures);

        // A node that is cordoned for a while keeps its images, so it stays in the set.
        let is_away = |node: &&Node| self.demand.nodes.binary_search_by_key(&&node.name, |it| &it.name).is_err();
        let away = self.view.nodes.values().map(|node| &**node).filter(is_away);
        let away: Vec<_> = away.filter(|node| status.progress.ready.contains(&node.uid)).collect();
        status.progress.ready = ready.chain(away).map(|node| node.uid.as_str()).collect();
        status.progress.failed = failed.map(|node| node.uid.as_str()).collect();
        status.progress.chosen = self.demand.set_of(|_| self.pull.spec.node_limit.is_some());
    }

    /// From the node's latest job, or else as they were recorded.
    fn failures_on(&self, node: &Node) -> Vec<Problem> {
        let is_own = |problem: &&Problem| problem.node == node.name;
        match self.progress_on(node) {
            Some(NodeProgress::Failed(cause)) => {
                let listed = self.jobs.iter().filter_map(|it| it.job.status.as_ref()).flat_map(|it| &it.failures);
                let own: Vec<_> = listed.filter(is_own).cloned().collect();
                let shared = || cause.map(|cause| Problem { node: node.name.clone(), ..cause.clone() });
                if own.is_empty() { shared().into_iter().collect() } else { own }
            }
            None if self.status.progress.ready.contains(&node.uid) => vec![Problem {
                node: node.name.clone(),
                image: String::new(),
                reason: Reason::ImagesEvicted,
                message: "the node has lost an image, to the kubelet or to a clean of its full disk".to_owned(),
            }],
            _ => self.status.failures.iter().filter(is_own).cloned().collect(),
        }
    }

    /// Asks for one job at most, whose creation triggers the next reconcile. Returns why it was refused, if it was.
    fn ask_for_job(&mut self, states: &[(&Node, NodeState)]) -> Option<Fault> {
        let with =
            |wanted| states.iter().filter(|(_, state)| *state == wanted).map(|(node, _)| *node).collect::<Vec<_>>();
        let (new, failed) = (with(NodeState::New), with(NodeState::Failed));
        let is_retry = new.is_empty();
        // Their job has to be gone first, or it would speak for them again.
        let is_retry_due =
            self.is_retry_due(!failed.is_empty()) && failed.iter().all(|it| self.progress_on(it).is_none());
        let nodes = if is_retry && is_retry_due { failed } else { new };
        let needs_job = !nodes.is_empty() && !self.demand.images.is_empty();
        let (meta, progress) = (&self.pull.metadata, &mut self.status.progress);
        progress.is_queued = needs_job && !self.view.may_start_job;
        if !needs_job || progress.is_queued {
            return None;
        }
        let retries = if is_retry { progress.retries.to_string() } else { String::new() };
        let uids = nodes.iter().take(MAX_ENTRIES).map(|node| node.uid.as_str());
        let identity: Vec<_> = [meta.uid.as_str(), &self.demand.work, &retries].into_iter().chain(uids).collect();
        let name = text::child_name(&[&meta.namespace, &meta.name], &identity);
        let refusal = self.view.refusals.definite(&name).map(|refusal| refusal.fault.clone());
        if self.view.refusals.backing_off(&name, &mut self.plan.requeue, self.now).is_some() {
            return refusal;
        }
        if is_retry {
            (progress.retries, progress.retry_time) = (progress.retries.saturating_add(1), None);
        }
        let job = JobRequest {
            name,
            request: Request::new(Kind::IMAGE_PULL, meta, self.demand.helper.clone()),
            images: self.demand.images.clone(),
            nodes: &nodes,
            pull_policy: self.pull.spec.image_pull_policy,
            node_timeout: self.pull.spec.node_timeout,
            retries: ImageJobSpec::default().retries,
            max_disk_percent: self.view.settings.image_pull_max_disk_percent,
            annotations: vec![(WORK_ANNOTATION, self.demand.work.clone())],
        };
        self.plan.effects.push(Effect::create_job(job.manifest()));
        refusal
    }

    fn is_retry_due(&mut self, has_failed_nodes: bool) -> bool {
        let progress = &mut self.status.progress;
        if !has_failed_nodes {
            progress.retry_time = None;
            return false;
        }
        if progress.retry_time.is_none() && self.now > QUIET.after(progress.last_job_end) && self.jobs.is_empty() {
            progress.retries = 0;
        }
        let backoff = FIRST_BACKOFF.doubled(progress.retries, LONGEST_BACKOFF);
        let time = *progress.retry_time.get_or_insert(whole_seconds(backoff.after(self.now)));
        self.plan.requeue.reached_or_requeue(time, self.now)
    }
}
