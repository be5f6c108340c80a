//! Which of a job's nodes it takes next, and which of those get a slot for their pod. Pure.

use std::ops::Bound;

use super::order::{pod_name, task_pod};
use super::plan::Pass;
use super::rate_limit::{Allowance, TRIAL};
use crate::api::{Kind, Reason, Step, text};
use crate::cluster::Effect;
use crate::limits::{Slots, Wait, is_startup_pull};
use crate::nodes::Node;

/// Keeps the status small. Further nodes with a startup taint are taken when the cursor has caught up.
const MAX_TAKEN_EARLY: usize = 500;

/// The key under which a job asks for slots.
pub fn asker(job: &str) -> String {
    format!("{ASKER_PREFIX}{job}")
}

pub const ASKER_PREFIX: &str = "imagejob:";

impl<'a> Pass<'a> {
    /// Takes members until the job has as many in hand as it may work on.
    pub(super) fn take_nodes(&mut self) {
        let (job, nodes) = (&self.view.job.metadata, self.view.nodes);
        let limit = self.view.settings.max_nodes.min(self.spec.pace.parallelism as usize);
        let after_cursor = || -> Box<dyn Iterator<Item = &'a Node> + 'a> {
            let after = (Bound::Excluded(self.progress.cursor.clone()), Bound::Unbounded);
            Box::new(nodes.range(after).map(|(_, node)| &**node))
        };
        let (mut tainted, mut in_order) = (after_cursor().filter(|node| is_startup_pull(job, node)), after_cursor());
        while self.untaken() > 0 && self.progress.node_tasks.len() < limit {
            let has_room = self.progress.taken_early.len() < MAX_TAKEN_EARLY;
            if has_room && let Some(node) = tainted.find(|node| self.progress.is_untaken(&node.name, &node.uid)) {
                self.progress.taken_early.insert(node.name.clone());
                self.take(node);
            } else if let Some(node) = in_order.find(|node| self.progress.is_untaken(&node.name, &node.uid)) {
                self.progress.cursor.clone_from(&node.name);
                self.progress.taken_early.retain(|name| *name > node.name);
                self.take(node);
            } else {
                let message = format!("{} nodes were deleted before their turn", self.untaken());
                self.status.skipped = self.status.skipped.saturating_add(self.untaken());
                self.note_skip("", Reason::NodeGone, &message);
            }
        }
    }

    /// Keeps in `starts` the flights that may have their pod now. Waiting costs the others no attempt.
    pub(super) fn ask_for_slots(&mut self, slots: &mut Slots) {
        let (view, due) = (self.view, self.out.starts.len());
        self.hold_for_rate_limit();
        self.hold_for_parallelism();
        let tasks: Vec<_> = self
            .out
            .starts
            .iter()
            .filter_map(|node_task| {
                Some(task_pod(view.job, node_task, view.nodes.get(&node_task.node)?, view.settings))
            })
            .collect();
        let decision =
            slots.request(&asker(&view.job.metadata.name), tasks.clone(), view.all_pods, view.settings, self.now);
        let waits: Vec<_> =
            tasks.iter().filter_map(|task| Some((&task.node, *decision.waits.get(&task.pod)?))).collect();
        self.out.starts.retain(|node_task| waits.iter().all(|(node, _)| **node != node_task.node));
        self.waiting = due - self.out.starts.len();
        if let Some((node, wait)) = waits.first() {
            self.waiting_cause.get_or_insert_with(|| match wait {
                Wait::MaxNodes => wait.to_string(),
                _ => format!("{node} waits because {wait}"),
            });
        }
        if let Some(time) = decision.recheck {
            self.out.plan.requeue.by(time);
        }
        for pod in decision.preempted.iter().filter_map(|key| view.all_pods.get(key)) {
            self.out.plan.effects.push(Effect::Delete(Kind::POD.target(&pod.metadata)));
            let message = format!("Stopped pod {}, to have one of the chart's maxNodes", pod.metadata.name);
            self.out.plan.effects.push(Effect::notice(&self.target(), Reason::Preempted, message));
        }
    }

    /// Nodes that were taken before `parallelism` was lowered, and have had no pod, wait like those not yet taken.
    fn hold_for_parallelism(&mut self) {
        let first_pods = self.out.starts.iter().filter(|node_task| node_task.serial <= 1).count();
        let begun = self.progress.node_tasks.len().saturating_sub(first_pods);
        let mut room = (self.spec.pace.parallelism as usize).saturating_sub(begun);
        self.out.starts.retain(|node_task| {
            let may_start = node_task.serial > 1 || room > 0;
            room = room.saturating_sub((node_task.serial <= 1).into());
            may_start
        });
    }

    fn hold_for_rate_limit(&mut self) {
        let Some(limit) = &self.progress.rate_limit else { return };
        let asks_registry = |step: Step| matches!(step, Step::Pull | Step::KubeletPull);
        let pulling = self.progress.node_tasks.iter().filter(|node_task| asks_registry(node_task.step));
        let pods = pulling.filter_map(|node_task| self.view.pods.get(&pod_name(self.view.job, node_task)));
        let trial = pods.map(|pod| pod.metadata.creation_timestamp).filter(|time| limit.is_trial(*time)).min();
        let mut trials = match (limit.allowance(self.spec.retries, self.now), trial) {
            (Allowance::GiveUp, _) => return,
            (Allowance::WaitUntil(time), _) => {
                self.out.plan.requeue.by(time);
                0
            }
            (Allowance::OneTrial, Some(began))
                if self.out.plan.requeue.reached_or_requeue(TRIAL.after(began), self.now) =>
            {
                self.progress.rate_limit = None;
                return;
            }
            (Allowance::OneTrial, trial) => usize::from(trial.is_none()),
        };
        let hosts: std::collections::BTreeSet<_> =
            limit.images.pick(&self.spec.pulling.pull).map(|(_, image)| image.name().host).collect();
        self.waiting_cause =
            Some(format!("{} answered 429, and is asked again from {}", text::some_of(hosts), limit.until));
        self.out.starts.retain(|node_task| {
            let is_limited = asks_registry(node_task.step) && !node_task.todo.is_disjoint(&limit.images);
            let may_start = !is_limited || trials > 0;
            trials = trials.saturating_sub(is_limited.into());
            may_start
        });
    }
}
