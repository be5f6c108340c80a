//! Which job an ImagePull asks for next. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::demand::Demand;
use super::groundwork;
use super::jobs::{self, Purpose, Wanted};
use super::node_state::{NodeState, State};
use super::rollout::Hold;
use super::view::View;
use crate::api::{Duration, IfRegistryFails, ImagePull, ImagePullStatus, Problem, Reason, whole_seconds};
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
/// How long it is until the registry is asked again about digests that it has not confirmed.
const ASK_AGAIN: Duration = Duration::seconds(3600);

/// Asks for one job at most, whose creation triggers the next reconcile.
pub struct NextJob<'a, 'r> {
    pub view: &'a View<'a>,
    pub pull: &'a ImagePull,
    pub demand: &'a Demand<'a>,
    /// Those that pull for the present work.
    pub jobs: &'r [&'a RequestedJob<'a>],
    pub upkeep_jobs: &'r [&'a RequestedJob<'a>],
    pub states: &'r [NodeState<'a>],
    pub failures: &'r [Problem],
    pub image_copies: &'r ImageCopies<'a>,
    pub hold: Option<Hold>,
    pub status: &'r mut ImagePullStatus,
    pub plan: &'r mut Plan<ImagePullStatus>,
    pub now: Timestamp,
}

impl<'a> NextJob<'a, '_> {
    /// Returns why the job was refused, if it was.
    pub fn ask(mut self) -> Option<Fault> {
        let wanted = self.wanted().filter(|_| !self.demand.images.is_empty());
        self.status.progress.is_queued = wanted.is_some() && !self.view.may_start_job;
        let wanted = wanted.filter(|_| self.view.may_start_job)?;
        let job = jobs::request(self.view, self.pull, self.demand, self.status, &wanted, self.image_copies);
        let refusal = self.view.refusals.definite(&job.name).map(|refusal| refusal.fault.clone());
        if self.view.refusals.backing_off(&job.name, &mut self.plan.requeue, self.now).is_some() {
            return refusal;
        }
        let progress = &mut self.status.progress;
        match wanted.purpose {
            Purpose::Pull | Purpose::Ask | Purpose::Prepare | Purpose::AskDigests => {}
            Purpose::Retry => (progress.retries, progress.retry_time) = (progress.retries.saturating_add(1), None),
            Purpose::Replicate => progress.upkeep.replicating.note_try(),
            Purpose::Confirm => progress.upkeep.confirming.note_try(),
        }
        self.plan.effects.push(Effect::create_job(job.manifest()));
        refusal
    }

    fn wanted(&mut self) -> Option<Wanted<'a>> {
        let is_asking = |it: &&RequestedJob<'_>| {
            matches!(Purpose::of(it.job), Purpose::Ask | Purpose::AskDigests) && !it.job.is_finished()
        };
        let awaits_answer = self.jobs.iter().chain(self.upkeep_jobs).any(is_asking);
        let new = self.states.iter().filter(|it| it.state == State::New && !it.has_job && !awaits_answer);
        let new: Vec<_> = new.map(|it| it.node).collect();
        let to_retry = self.nodes_to_retry();
        let holds_helpers = self.hold.is_some();
        if new.is_empty() {
            let retry =
                (!to_retry.is_empty()).then(|| Wanted { holds_helpers, ..Wanted::new(Purpose::Retry, to_retry) });
            return retry.or_else(|| self.upkeep());
        }
        let pull = Wanted { holds_helpers, ..Wanted::new(Purpose::Pull, new) };
        match self.hold {
            // Only the nodes of one job feed each other, so the first pod's node has to be among them.
            Some(Hold::FirstPod) if self.demand.choice.is_partial => None,
            Some(_) => Some(pull),
            None => self.holder_to_ask_first().or_else(|| self.digests_to_ask_about()).or(Some(pull)),
        }
    }

    /// A holder among the nodes that have all the names. Its helper costs the registry one manifest, and the nodes that
    /// lack the images can then be fed.
    fn holder_to_ask_first(&self) -> Option<Wanted<'a>> {
        let is_first_job = self.jobs.is_empty() && self.status.progress.last_job_end == Timestamp::default();
        let unverified =
            Vec::from_iter(self.states.iter().filter(|it| it.state == State::Unverified).map(|it| it.node));
        let image_copies = jobs::image_copies(self.view, self.pull, self.demand, &[], unverified.clone());
        let is_holder = |node: &&Node| is_first_job && image_copies.has_any_to_keep() && image_copies.is_holder(node);
        Some(Wanted::new(Purpose::Ask, vec![unverified.into_iter().find(is_holder)?]))
    }

    /// The same for an ImagePull that does not ask about its tags.
    fn digests_to_ask_about(&mut self) -> Option<Wanted<'a>> {
        if self.demand.asks_registry || !self.jobs.is_empty() {
            return None;
        }
        let (node, images) = groundwork::digests_to_confirm(self.view, self.demand, &self.status.resolved)?;
        let last_time = self.status.progress.digests_asked;
        let is_due = last_time.is_none_or(|time| self.plan.requeue.reached_or_requeue(ASK_AGAIN.after(time), self.now));
        is_due.then(|| Wanted { images: Some(images), ..Wanted::new(Purpose::AskDigests, vec![node]) })
    }

    /// A job that brings the images to no node, if one is due. It waits for the others, which may leave nothing to do.
    fn upkeep(&mut self) -> Option<Wanted<'a>> {
        let is_record = |it: &&RequestedJob<'_>| Purpose::of(it.job) == Purpose::Prepare && it.job.is_finished();
        if !self.upkeep_jobs.iter().all(is_record) || !self.jobs.is_empty() || self.hold.is_some() {
            return None;
        }
        // Once the registry is down, it is too late to ask.
        let may_copy = self.view.settings.image_pull_if_registry_fails == IfRegistryFails::CopyFromNodes;
        if let Some(wanted) = self.preparation().or_else(|| may_copy.then(|| self.digests_to_ask_about()).flatten()) {
            return Some(wanted);
        }
        let (due, upkeep_job) = self.image_copies.next_job(&mut self.status.progress.upkeep, self.now)?;
        self.plan.requeue.reached_or_requeue(due, self.now).then_some(match upkeep_job {
            UpkeepJob::Replicate(nodes) => Wanted::new(Purpose::Replicate, nodes),
            UpkeepJob::Confirm(nodes) => Wanted::new(Purpose::Confirm, nodes),
        })
    }

    fn preparation(&self) -> Option<Wanted<'a>> {
        let mut nodes = self.demand.choice.for_next_rollout.clone();
        nodes.retain(|node| groundwork::lacks_own_image(self.view, node, self.now));
        let others =
            self.view.all_jobs.values().filter(|job| !nodes.is_empty() && Purpose::of(job) == Purpose::Prepare);
        let in_hand: BTreeSet<_> = others.flat_map(|job| &job.spec).flat_map(|spec| &spec.nodes.node_names).collect();
        nodes.retain(|node| !in_hand.contains(&node.name));
        let images = Some(vec![self.view.settings.image.parse().ok()?]);
        (!nodes.is_empty()).then(|| Wanted { images, ..Wanted::new(Purpose::Prepare, nodes) })
    }

    /// The nodes of a retry, if one is due.
    fn nodes_to_retry(&mut self) -> Vec<&'a Node> {
        let (states, failures) = (self.states, self.failures);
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
