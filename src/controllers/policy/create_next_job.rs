//! Which job a policy needs next, and for which nodes. Pure.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::jobs::{self, JobOrigin, OwnedJob, Purpose};
use super::node_state::{NodeState, Room};
use super::plan::Pass;
use crate::api::{Duration, Kind, MAX_ENTRIES, NodeChoice};
use crate::cluster::Effect;
use crate::nodes::Node;

/// New nodes share a job: it waits this long after the latest of them, and no longer than the second after the first.
const LULL: Duration = Duration::seconds(2);
const LONGEST_GATHERING: Duration = Duration::seconds(5);
/// Of one purpose. Jobs for new nodes have no limit, since each has nodes of its own.
const MAX_RUNNING: usize = 5;

type Wanted<'a> = Option<(Purpose, Vec<&'a Node>)>;

impl<'a> Pass<'a> {
    /// Makes one job at most. It wakes the policy, whose next pass takes it in before making another.
    pub(super) fn create_next_job(&mut self) {
        if self.spec.suspend {
            return;
        }
        let needs = [
            Self::rollout,
            Self::newcomers,
            Self::lack_of_room,
            Self::retry,
            Self::scheduled,
            Self::full_disks,
            Self::refresh,
        ];
        let mut wanted = needs.into_iter().filter_map(|need| need(self));
        let Some((purpose, nodes)) = wanted.find(|(_, nodes)| !nodes.is_empty()) else { return };
        let (policy, number) = (self.view.policy, self.status.progress.issued.saturating_add(1));
        let (name, refusals) = (jobs::name(&policy.metadata, purpose, number), self.view.refusals);
        self.refusal = refusals.definite(&name).map(|refusal| refusal.fault.message.clone());
        if refusals.backing_off(&name, &mut self.plan.requeue, self.now).is_some() {
            return;
        }
        let everywhere = nodes.len() == self.nodes.len();
        let origin = JobOrigin { number, purpose, time: self.now, work: purpose.work(self.spec), everywhere };
        let chosen = self
            .nodes
            .iter()
            .filter(|it| purpose == Purpose::Room && nodes.iter().any(|node| node.name == it.node.name));
        let disk_percent = chosen.filter_map(|it| it.disk_percent).min();
        let manifest = jobs::manifest(policy, &origin, self.choice(&origin, &nodes), disk_percent);
        self.plan.effects.push(Effect::Create(Kind::IMAGE_JOB, manifest));
    }

    fn choice(&self, origin: &JobOrigin, wanted: &[&Node]) -> NodeChoice {
        // A clean that ignores `unusedFor` must reach no other node.
        if matches!(origin.purpose, Purpose::Disk | Purpose::Room) || !origin.everywhere && wanted.len() <= MAX_ENTRIES
        {
            return jobs::by_name(&self.spec.nodes, wanted);
        }
        let is_other = |node: &&Node| wanted.binary_search_by_key(&&node.name, |wanted| &wanted.name).is_err();
        let others: Vec<_> = self.nodes.iter().map(|it| it.node).filter(is_other).collect();
        // Those beyond one list get a job of their own in a moment.
        if others.len() > MAX_ENTRIES && origin.purpose == Purpose::Pull {
            return jobs::by_name(&self.spec.nodes, wanted);
        }
        jobs::all_but(&self.spec.nodes, &others)
    }

    /// The nodes that could take a pull now, among those that `is_wanted`.
    fn open(&mut self, is_wanted: impl Fn(&Self, &NodeState<'_>) -> bool) -> Vec<&'a Node> {
        let mut open = Vec::new();
        // Under disk pressure the kubelet admits no pod, and would remove the image again.
        for it in self.nodes.iter().filter(|it| !it.is_covered && !it.node.disk_pressure) {
            if is_wanted(self, it) && self.plan.requeue.reached_or_requeue(it.held_until, self.now) {
                open.push(it.node);
            }
        }
        open
    }

    fn running(&self, purpose: Purpose) -> Vec<&'a OwnedJob<'a>> {
        self.evaluator.children.iter().filter(|child| child.origin.purpose == purpose && child.is_running()).collect()
    }

    fn has_room(&self, purpose: Purpose) -> bool {
        let running = self.running(purpose);
        running.len() < MAX_RUNNING && !running.iter().any(|child| child.has_queue())
    }

    /// A policy that only keeps has no use for a look at its nodes.
    fn looks(&self) -> bool {
        !self.spec.pulling.pull.is_empty() || self.spec.clean.is_some() && self.bad_schedule.is_none()
    }

    fn rollout(&mut self) -> Wanted<'a> {
        (self.looks() && !self.status.progress.rolled_out).then(|| (Purpose::Rollout, self.open(|_, _| true)))
    }

    fn newcomers(&mut self) -> Wanted<'a> {
        let nodes = self.open(|pass, it| it.missing_image.is_some() && !pass.is_stuck(it));
        let arrivals = || nodes.iter().map(|node| node.ready_changed);
        let due = LULL.after(arrivals().max()?).min(LONGEST_GATHERING.after(arrivals().min()?));
        // The times are by the nodes' clocks, which may be ahead.
        let is_due = due > LONGEST_GATHERING.after(self.now) || self.plan.requeue.reached_or_requeue(due, self.now);
        is_due.then_some((Purpose::Pull, nodes))
    }

    /// One clean after each pull that failed with `DiskFull`, so the backoff of the pulls paces these too.
    fn lack_of_room(&mut self) -> Wanted<'a> {
        self.spec.clean.as_ref().filter(|_| self.bad_schedule.is_none())?;
        let needs_clean = |it: &&NodeState<'_>| {
            self.is_stuck(it)
                && !it.node.disk_pressure
                && self.view.settings.node_filter.allows(it.node)
                && self.evaluator.room_on(it.node) == Some(Room::Lacking)
        };
        let nodes: Vec<_> = self.uncleaned().filter(needs_clean).map(|it| it.node).collect();
        self.has_room(Purpose::Room).then_some((Purpose::Room, nodes))
    }

    fn retry(&mut self) -> Wanted<'a> {
        let is_due = self.plan.requeue.reached_or_requeue(self.status.progress.retry_time?, self.now);
        let nodes = self.open(|pass, it| {
            pass.is_stuck(it)
                && match pass.evaluator.room_on(it.node) {
                    Some(Room::Freed) => true,
                    Some(Room::Cleaning) => false,
                    Some(Room::Lacking | Room::NothingFreed) | None => is_due,
                }
        });
        Some((Purpose::Retry, nodes))
    }

    fn refresh(&mut self) -> Wanted<'a> {
        let last = self.status.last_refresh_time.unwrap_or(self.view.policy.metadata.creation_timestamp);
        let is_due = self.looks() && self.plan.requeue.reached_or_requeue(self.spec.refresh.after(last), self.now);
        (is_due && self.has_room(Purpose::Refresh))
            .then(|| (Purpose::Refresh, self.open(|_, it| it.missing_image.is_none())))
    }

    /// The nodes that no clean of this policy has in hand.
    fn uncleaned(&self) -> impl Iterator<Item = &'a NodeState<'a>> + use<'a> {
        let cleans: Vec<_> =
            [Purpose::Clean, Purpose::Disk, Purpose::Room].into_iter().flat_map(|it| self.running(it)).collect();
        self.nodes.iter().filter(move |it| !cleans.iter().any(|child| child.covers(it.node)))
    }

    fn scheduled(&mut self) -> Wanted<'a> {
        let is_due = self.status.next_clean_time? <= self.now && self.has_room(Purpose::Clean);
        is_due.then(|| (Purpose::Clean, self.uncleaned().map(|it| it.node).collect()))
    }

    /// Once for each node and refresh, so that a target that cannot be met makes no loop.
    fn full_disks(&mut self) -> Wanted<'a> {
        let limit = self.spec.clean.as_ref()?.when_disk_above_percent.filter(|_| self.bad_schedule.is_none())?;
        let is_full = |it: &&NodeState<'_>| {
            it.disk_percent.is_some_and(|percent| percent > limit)
                && !it.is_covered
                && !it.node.disk_pressure
                && self.view.settings.node_filter.allows(it.node)
                && !self.status.progress.relieved.contains(&it.node.uid)
        };
        let mut full: Vec<_> = self.uncleaned().filter(is_full).collect();
        full.sort_by_key(|it| Reverse(it.disk_percent));
        // A refresh reports its nodes one by one.
        let due = self.status.last_clean_time.map_or(Timestamp::MIN, |last| LONGEST_GATHERING.after(last));
        let is_due =
            !full.is_empty() && self.has_room(Purpose::Disk) && self.plan.requeue.reached_or_requeue(due, self.now);
        is_due.then(|| (Purpose::Disk, full.iter().map(|it| it.node).collect()))
    }
}
