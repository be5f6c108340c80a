//! Which job a policy needs next, and for which nodes. Pure.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::jobs::{self, Details, JobOrigin, OwnedJob, Purpose};
use super::node_state::{Evaluation, NodeState, Room};
use super::progress::retry_backoff;
use super::refresh;
use crate::api::{Duration, MAX_ENTRIES, NodeChoice, PolicyStatus, whole_seconds};
use crate::cluster::{Effect, Plan};
use crate::nodes::Node;
use crate::nodes::upkeep::{ImageCopies, UpkeepJob};
use crate::nodes::visits::{self, FailedNode};

/// New nodes share a job: it waits this long after the latest of them, and no longer than the second after the first.
const QUIET_PERIOD: Duration = Duration::seconds(2);
const LONGEST_GATHERING: Duration = Duration::seconds(5);
/// Of one purpose. Jobs for new nodes have no limit, since each has nodes of its own.
const MAX_RUNNING: usize = 5;

/// A job that the policy could use now. It is created only if it has a node.
type Wanted<'a> = Option<(Purpose, Vec<&'a Node>)>;

/// Decides which job a policy creates next.
pub struct NextJob<'a> {
    pub evaluation: &'a Evaluation<'a>,
    pub image_copies: &'a ImageCopies<'a>,
    pub status: &'a mut PolicyStatus,
    pub has_bad_schedule: bool,
    pub plan: &'a mut Plan<PolicyStatus>,
}

impl<'a> NextJob<'a> {
    /// Creates one job at most. That triggers the next reconcile, which notes it before it creates another.
    ///
    /// Returns why the API server would not take the job, if it has refused it.
    pub fn create(mut self) -> Option<String> {
        if self.evaluation.spec.suspend {
            return None;
        }
        let needs = [
            Self::rollout,
            Self::new_nodes,
            Self::lack_of_room,
            Self::retry,
            Self::update,
            Self::look,
            Self::scheduled,
            Self::full_disks,
            Self::refresh,
            Self::upkeep,
        ];
        let mut wanted = needs.into_iter().filter_map(|need| need(&mut self));
        let (purpose, nodes) = wanted.find(|(_, nodes)| !nodes.is_empty())?;
        let (policy, number) = (self.evaluation.view.policy, self.status.progress.issued.saturating_add(1));
        let (name, refusals) = (jobs::name(&policy.metadata, purpose, number), self.evaluation.view.refusals);
        let refusal = refusals.definite(&name).map(|refusal| refusal.fault.message.clone());
        if refusals.backing_off(&name, &mut self.plan.requeue, self.evaluation.now).is_some() {
            return refusal;
        }
        let everywhere = nodes.len() == self.evaluation.nodes.len();
        let origin = JobOrigin {
            number,
            purpose,
            time: self.evaluation.now,
            work: purpose.work(self.evaluation.spec),
            everywhere,
        };
        let chosen = self
            .evaluation
            .nodes
            .iter()
            .filter(|state| purpose == Purpose::Room && nodes.iter().any(|node| node.name == state.node.name));
        let disk_percent = chosen.filter_map(|state| state.disk_percent).min();
        let details = Details {
            nodes: self.choice(&origin, &nodes),
            disk_percent,
            resolved: self.status.resolved.clone(),
            keep_layers_on: self
                .image_copies
                .keepers_among(&nodes[..nodes.len().min(if everywhere { usize::MAX } else { MAX_ENTRIES })]),
        };
        self.plan.effects.push(Effect::create_job(jobs::manifest(policy, &origin, details)));
        refusal
    }

    fn choice(&self, origin: &JobOrigin, wanted: &[&Node]) -> NodeChoice {
        // A clean that ignores `unusedFor` must reach no other node.
        if matches!(origin.purpose, Purpose::Disk | Purpose::Room) || !origin.everywhere && wanted.len() <= MAX_ENTRIES
        {
            return jobs::by_name(&self.evaluation.spec.nodes, wanted);
        }
        let is_other = |node: &&Node| wanted.binary_search_by_key(&&node.name, |wanted| &wanted.name).is_err();
        let others: Vec<_> = self.evaluation.nodes.iter().map(|state| state.node).filter(is_other).collect();
        // Those beyond one list get a job of their own in a moment.
        if others.len() > MAX_ENTRIES && origin.purpose == Purpose::Pull {
            return jobs::by_name(&self.evaluation.spec.nodes, wanted);
        }
        jobs::all_but(&self.evaluation.spec.nodes, &others)
    }

    /// The nodes that could take a pull now, among those that `is_wanted`.
    fn available_nodes(&mut self, is_wanted: impl Fn(&Self, &NodeState<'_>) -> bool) -> Vec<&'a Node> {
        let mut open = Vec::new();
        // Under disk pressure the kubelet admits no pod, and would remove the image again.
        for state in self.evaluation.nodes.iter().filter(|state| !state.is_covered && !state.node.disk_pressure) {
            if is_wanted(self, state) && self.plan.requeue.reached_or_requeue(state.held_until, self.evaluation.now) {
                open.push(state.node);
            }
        }
        open
    }

    fn running(&self, purpose: Purpose) -> Vec<&'a OwnedJob<'a>> {
        self.evaluation
            .evaluator
            .children
            .iter()
            .filter(|child| child.origin.purpose == purpose && child.is_running())
            .collect()
    }

    fn has_room(&self, purpose: Purpose) -> bool {
        let running = self.running(purpose);
        running.len() < MAX_RUNNING && !running.iter().any(|child| child.has_queue())
    }

    /// A policy that only keeps has no use for a look at its nodes.
    fn needs_inventories(&self) -> bool {
        !self.evaluation.spec.pulling.pull.is_empty() || self.evaluation.spec.clean.is_some() && !self.has_bad_schedule
    }

    fn rollout(&mut self) -> Wanted<'a> {
        (self.needs_inventories() && !self.status.progress.rolled_out)
            .then(|| (Purpose::Rollout, self.available_nodes(|_, _| true)))
    }

    fn new_nodes(&mut self) -> Wanted<'a> {
        let nodes = self.available_nodes(|this, state| state.needs_job() && !state.is_stuck(&this.status.progress));
        let arrivals = || nodes.iter().map(|node| node.ready_changed);
        let due = QUIET_PERIOD.after(arrivals().max()?).min(LONGEST_GATHERING.after(arrivals().min()?));
        // The times are by the nodes' clocks, which may be ahead.
        let is_due = due > LONGEST_GATHERING.after(self.evaluation.now)
            || self.plan.requeue.reached_or_requeue(due, self.evaluation.now);
        is_due.then_some((Purpose::Pull, nodes))
    }

    /// One clean after each pull that failed with `DiskFull`, so the backoff of the pulls paces these too.
    fn lack_of_room(&mut self) -> Wanted<'a> {
        self.evaluation.spec.clean.as_ref().filter(|_| !self.has_bad_schedule)?;
        let needs_clean = |state: &&NodeState<'_>| {
            state.is_stuck(&self.status.progress)
                && !state.node.disk_pressure
                && self.evaluation.view.settings.node_filter.allows(state.node)
                && self.evaluation.evaluator.room_on(state.node) == Some(Room::Lacking)
        };
        let nodes: Vec<_> = self.uncleaned().filter(needs_clean).map(|state| state.node).collect();
        self.has_room(Purpose::Room).then_some((Purpose::Room, nodes))
    }

    fn retry(&mut self) -> Wanted<'a> {
        let is_due = self.plan.requeue.reached_or_requeue(self.status.progress.retry_time?, self.evaluation.now);
        let evaluation = self.evaluation;
        let evaluator = evaluation.evaluator;
        let stuck = self.available_nodes(|this, state| state.is_stuck(&this.status.progress));
        let mut nodes = Vec::new();
        let mut failed = Vec::new();
        for node in stuck {
            match evaluator.room_on(node) {
                Some(Room::Freed) => nodes.push(node),
                Some(Room::Cleaning) => {}
                _ => failed.push(FailedNode { node, cause: evaluator.failure_on(node).map(|problem| problem.reason) }),
            }
        }
        let progress = &mut self.status.progress;
        if is_due && !failed.is_empty() {
            // A retry that is under way stands for the nodes that it has left out.
            let is_retrying =
                evaluator.children.iter().any(|it| it.origin.purpose == Purpose::Retry && it.is_running());
            let is_own_trouble = |it: &FailedNode<'_>| it.cause.is_some_and(|cause| !cause.is_common_to_nodes());
            failed.retain(|it| !is_retrying || is_own_trouble(it));
            nodes.extend(visits::to_retry(&failed, evaluation.view.idle_nodes, progress.retries));
            if nodes.is_empty() {
                progress.retry_time = Some(retry_backoff(progress.retries, evaluation.now));
            }
        }
        nodes.sort_by_key(|node| &node.name);
        Some((Purpose::Retry, nodes))
    }

    /// The nodes that have all the images, and could take a job now.
    fn refreshable_nodes(&mut self) -> Vec<&'a Node> {
        self.available_nodes(|_, state| state.missing_image.is_none())
    }

    fn refresh(&mut self) -> Wanted<'a> {
        let evaluation = self.evaluation;
        let last = self.status.last_refresh_time.unwrap_or(evaluation.view.policy.metadata.creation_timestamp);
        let is_due = self.needs_inventories()
            && self.plan.requeue.reached_or_requeue(evaluation.spec.refresh.after(last), evaluation.now);
        if !is_due || !self.has_room(Purpose::Refresh) {
            return None;
        }
        let available = Some(self.refreshable_nodes()).filter(|nodes| !nodes.is_empty())?;
        let nodes = if evaluation.spec.follows_tags() {
            refresh::nodes_that_ask(evaluation, self.image_copies, available)
        } else {
            refresh::nodes_to_look_at(evaluation, available)
        };
        if nodes.is_empty() {
            self.status.last_refresh_time = Some(whole_seconds(evaluation.now));
        }
        Some((Purpose::Refresh, nodes))
    }

    fn look(&mut self) -> Wanted<'a> {
        self.status.progress.awaits_look.then_some(())?;
        let available = if self.has_room(Purpose::Look) { self.refreshable_nodes() } else { Vec::new() };
        let nodes = refresh::nodes_to_look_at(self.evaluation, available);
        self.status.progress.awaits_look = !nodes.is_empty();
        Some((Purpose::Look, nodes))
    }

    fn update(&mut self) -> Wanted<'a> {
        let behind = refresh::nodes_behind(self.evaluation);
        let is_behind = |state: &NodeState<'_>| behind.contains(state.node.name.as_str());
        self.has_room(Purpose::Update).then(|| (Purpose::Update, self.available_nodes(|_, state| is_behind(state))))
    }

    /// It waits for the policy's other jobs, which may leave nothing to do.
    fn upkeep(&mut self) -> Wanted<'a> {
        let evaluation = self.evaluation;
        let makes_holders =
            |child: &OwnedJob<'_>| child.origin.purpose.is_upkeep() || !child.spec.keep_layers_on.is_empty();
        if evaluation.evaluator.children.iter().any(|child| child.is_running() && makes_holders(child)) {
            return None;
        }
        let (due, upkeep_job) = self.image_copies.next_job(&mut self.status.progress.upkeep, evaluation.now)?;
        let (purpose, mut nodes) = match upkeep_job {
            UpkeepJob::Replicate(nodes) => (Purpose::Replicate, nodes),
            UpkeepJob::Confirm(nodes) => (Purpose::Confirm, nodes),
        };
        nodes.sort_by_key(|node| &node.name);
        let is_in_hand = |state: &NodeState<'_>| state.is_covered && nodes.iter().any(|it| it.name == state.node.name);
        let is_due = self.plan.requeue.reached_or_requeue(due, evaluation.now);
        (is_due && !evaluation.nodes.iter().any(is_in_hand)).then_some((purpose, nodes))
    }

    /// The nodes that no clean of this policy has in hand.
    fn uncleaned(&self) -> impl Iterator<Item = &'a NodeState<'a>> + use<'a> {
        let cleans: Vec<_> =
            [Purpose::Clean, Purpose::Disk, Purpose::Room].into_iter().flat_map(|state| self.running(state)).collect();
        self.evaluation.nodes.iter().filter(move |state| !cleans.iter().any(|child| child.covers(state.node)))
    }

    fn scheduled(&mut self) -> Wanted<'a> {
        let is_due = self.status.next_clean_time? <= self.evaluation.now && self.has_room(Purpose::Clean);
        is_due.then(|| (Purpose::Clean, self.uncleaned().map(|state| state.node).collect()))
    }

    /// Once for each measurement of a disk, so that a target that cannot be met makes no loop.
    fn full_disks(&mut self) -> Wanted<'a> {
        let limit = self.evaluation.spec.clean.as_ref()?.when_disk_above_percent.filter(|_| !self.has_bad_schedule)?;
        let is_full = |state: &&NodeState<'_>| {
            state.disk_percent.is_some_and(|percent| percent > limit)
                && !state.is_covered
                && !state.node.disk_pressure
                && self.evaluation.view.settings.node_filter.allows(state.node)
                && !self.status.progress.relieved.contains(&state.node.uid)
        };
        let mut full: Vec<_> = self.uncleaned().filter(is_full).collect();
        full.sort_by_key(|state| Reverse(state.disk_percent));
        // A refresh reports its nodes one by one.
        let due = self.status.last_clean_time.map_or(Timestamp::MIN, |last| LONGEST_GATHERING.after(last));
        let is_due = !full.is_empty()
            && self.has_room(Purpose::Disk)
            && self.plan.requeue.reached_or_requeue(due, self.evaluation.now);
        is_due.then(|| (Purpose::Disk, full.iter().map(|state| state.node).collect()))
    }
}
