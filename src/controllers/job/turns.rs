//! Which of a job's nodes it takes next, and which of its tasks may have their pod now. Pure.

use std::collections::BTreeSet;
use std::ops::Bound;

use jiff::Timestamp;

use super::node_task::TaskPlanner;
use super::order::task_pod;
use super::rate_limit::{Allowance, TRIAL};
use super::results::Results;
use super::trials;
use super::view::{View, asker};
use crate::api::{ImageJobSpec, ImageState, Kind, NodeTask, Progress, Reason, Step, text};
use crate::cluster::{Effect, Requeue};
use crate::limits::{Slots, TaskPod, Wait, is_startup_pull};

/// Keeps the status small. Further nodes with a startup taint are taken when the cursor has caught up.
const MAX_TAKEN_EARLY: usize = 500;

/// Takes members until the job has as many in hand as it may work on. Those with a startup taint go first.
pub fn take_nodes(planner: &mut TaskPlanner<'_>) {
    let view = planner.view;
    let limit = view.settings.max_nodes.min(planner.spec.pace.parallelism as usize);
    let mut in_order = view.nodes.range((Bound::Excluded(planner.results.progress.cursor.clone()), Bound::Unbounded));
    let mut tainted = in_order.clone().filter(|(_, node)| is_startup_pull(&view.job.metadata, node));
    while planner.results.untaken() > 0 && planner.results.progress.tasks.len() < limit {
        let progress = &mut planner.results.progress;
        if progress.bad_image.is_some() || trials::hold_other_nodes(progress, planner.requeue, planner.now) {
            return;
        }
        let has_room = progress.taken_early.len() < MAX_TAKEN_EARLY;
        if has_room && let Some((name, node)) = tainted.find(|(name, node)| progress.is_untaken(name, &node.uid)) {
            progress.taken_early.insert(name.clone());
            planner.begin(node);
        } else if let Some((name, node)) = in_order.find(|(name, node)| progress.is_untaken(name, &node.uid)) {
            progress.cursor.clone_from(name);
            progress.taken_early.retain(|early| early > name);
            planner.begin(node);
        } else {
            planner.results.skip_untaken_nodes();
        }
    }
}

/// What has become of the tasks that are due for a pod. Waiting costs a task no attempt.
#[derive(Default)]
pub struct Turns {
    /// Those that may have their pod now.
    pub starts: Vec<NodeTask>,
    /// How many others there are.
    pub waiting: usize,
    /// Why the first of those waits.
    pub waiting_cause: Option<String>,
}

impl Turns {
    /// Passes the `due` tasks through the job's rate limit, its `parallelism`, and the limits that all jobs share.
    pub fn take(
        due: Vec<NodeTask>,
        view: &View<'_>,
        results: &mut Results,
        slots: &mut Slots,
        requeue: &mut Requeue,
        now: Timestamp,
    ) -> Self {
        let (spec, due_count) = (view.job.effective_spec(), due.len());
        let mut turns = Self { starts: due, ..Self::default() };
        turns.hold_for_rate_limit(view, &spec, &mut results.progress, requeue, now);
        turns.hold_for_parallelism(&spec, &results.progress);
        turns.ask_for_slots(view, results, slots, requeue, now);
        turns.waiting = due_count - turns.starts.len();
        turns.waiting_cause.take_if(|_| turns.waiting == 0);
        turns
    }

    fn ask_for_slots(
        &mut self,
        view: &View<'_>,
        results: &mut Results,
        slots: &mut Slots,
        requeue: &mut Requeue,
        now: Timestamp,
    ) {
        let pod_of = |task: &NodeTask| {
            let pod = task_pod(view.job, task, view.nodes.get(&task.node)?, view.settings);
            Some(TaskPod { has_slot: view.companion_of(task).is_some_and(|companion| companion.is_live()), ..pod })
        };
        let wanted: Vec<_> = self.starts.iter().filter_map(pod_of).collect();
        let asker = asker(&view.job.metadata.name);
        let workers = &view.reports.workers;
        let is_waiting = |uid: &String| {
            workers.waiting.contains(uid) || view.job.holds_helpers() && workers.landed.contains_key(uid)
        };
        let waiting = view.pods.values().filter(|pod| is_waiting(&pod.metadata.uid));
        slots.note_waiting_workers(&asker, waiting.map(|pod| pod.metadata.key()).collect());
        let decision = slots.request(&asker, wanted.clone(), view.all_pods, view.settings, now);
        for pod in wanted {
            let Some(wait) = decision.waits.get(&pod.pod) else { continue };
            tracing::debug!(node = pod.node, "its pod waits because {wait}");
            self.starts.retain(|task| task.node != pod.node);
            self.waiting_cause.get_or_insert_with(|| match wait {
                Wait::MaxNodes => wait.to_string(),
                _ => format!("{} waits because {wait}", pod.node),
            });
        }
        if let Some(time) = decision.recheck {
            requeue.by(time);
        }
        let servers = decision.servers.iter().filter_map(|key| view.all_pods.get(key));
        results.effects.extend(servers.map(|pod| Effect::Delete(Kind::POD.target(&pod.metadata))));
        for pod in decision.preempted.iter().filter_map(|key| view.all_pods.get(key)) {
            let message = format!("Stopped pod {}, to have one of the chart's maxNodes", pod.metadata.name);
            results.effects.push(Effect::Delete(Kind::POD.target(&pod.metadata)));
            results.effects.push(Effect::notice(&results.target, Reason::Preempted, message));
        }
    }

    /// Nodes that were taken before `parallelism` was lowered, and have had no pod, wait like those not yet taken.
    fn hold_for_parallelism(&mut self, spec: &ImageJobSpec, progress: &Progress) {
        let is_first_pod = |task: &NodeTask| task.serial <= 1;
        let begun = progress.tasks.len().saturating_sub(self.starts.iter().filter(|task| is_first_pod(task)).count());
        self.keep_at_most((spec.pace.parallelism as usize).saturating_sub(begun), is_first_pod);
    }

    fn hold_for_rate_limit(
        &mut self,
        view: &View<'_>,
        spec: &ImageJobSpec,
        progress: &mut Progress,
        requeue: &mut Requeue,
        now: Timestamp,
    ) {
        let Some(limit) = &progress.rate_limit else { return };
        let asks_registry = |task: &NodeTask| {
            matches!(task.step, Step::Pull | Step::KubeletPull) && !task.images.any(ImageState::is_to_copy)
        };
        let pods = progress.tasks.iter().filter(|task| asks_registry(task)).filter_map(|task| view.pod_of(task));
        let trial_began = pods.map(|pod| pod.metadata.creation_timestamp).filter(|time| limit.is_trial(*time)).min();
        let new_trials = match (limit.allowance(spec.retries, now), trial_began) {
            (Allowance::GiveUp, _) => return,
            (Allowance::WaitUntil(time), _) => {
                requeue.by(time);
                0
            }
            (Allowance::OneTrial, None) => 1,
            (Allowance::OneTrial, Some(began)) => {
                if requeue.reached_or_requeue(TRIAL.after(began), now) {
                    progress.rate_limit = None;
                    return;
                }
                0
            }
        };
        let hosts: BTreeSet<_> = limit.images.pick(&spec.pulling.pull).map(|(_, image)| image.name().host).collect();
        self.waiting_cause =
            Some(format!("{} answered 429, and is asked again from {}", text::some_of(hosts), limit.until));
        self.keep_at_most(new_trials, |task| asks_registry(task) && !task.step_images().is_disjoint(&limit.images));
    }

    /// Of the starts that `is_limited`, only the first `count` stay.
    fn keep_at_most(&mut self, count: usize, is_limited: impl Fn(&NodeTask) -> bool) {
        let mut seen = 0;
        self.starts.retain(|task| {
            seen += usize::from(is_limited(task));
            !is_limited(task) || seen <= count
        });
    }
}
