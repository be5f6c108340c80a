//! A node's pulling steps: which images are tried again, which are left to the kubelet, and which are lost. Pure.

use super::node_task::{Landing, Move};
use super::plan::Pass;
use super::rate_limit::Allowance;
use crate::api::{ImageIndexes, NodeTask, Outcome, Problem, Reason, Scanner, Step};
use crate::image::PullFailure;
use crate::pods::{Pod, PullState, State, pull_states};
use crate::protocol::{Fault, ImageFault, Record, Summary};

impl Pass<'_> {
    pub(super) fn judge_kubelet(&mut self, node_task: &mut NodeTask, pod: &Pod) -> Option<Move> {
        let states = match pull_states(pod) {
            Ok(states) => states,
            Err(fault) => return Some(self.setback(node_task, fault)),
        };
        let is_busy = states.len() != node_task.todo.len()
            || states.iter().any(|(_, state)| *state == PullState::Pulling)
            || pod.containers.iter().any(|container| container.state == State::Running);
        if is_busy {
            return None;
        }
        let mut result = Summary::default();
        for ((index, image), (_, state)) in node_task.todo.pick(&self.spec.pulling.pull).zip(states) {
            if let PullState::Failed(fault) = state {
                result.rate_limited.extend(PullFailure::is_rate_limit(&fault.message).then_some(index));
                result.note_failed_pull(index, image.as_str(), fault);
            } else if !node_task.kubelet.contains(&index) {
                self.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        self.note_rate_limit(node_task, pod, &result);
        Some(self.after_attempt(node_task, &result))
    }

    /// After a worker that pulled, whether or not it got to the end.
    pub(super) fn after_pull_pod(&mut self, node_task: &mut NodeTask, pod: &Pod, summary: &Summary) -> Move {
        node_task.kubelet.extend(summary.for_kubelet.intersection(&node_task.todo));
        node_task.known.extend(summary.known.iter().take(50).cloned());
        let is_of_secret =
            |each: &&ImageFault| matches!(each.fault.reason, Reason::SecretNotFound | Reason::SecretInvalid);
        let unusable: Vec<_> = summary.warnings.iter().filter(is_of_secret).collect();
        let has_no_secret = unusable.len() >= self.spec.pulling.image_pull_secrets.len();
        self.progress.secret_problem = unusable.first().filter(|_| has_no_secret).map(|first| Problem {
            node: String::new(),
            image: String::new(),
            reason: first.fault.reason,
            message: first.fault.message.clone(),
        });
        self.note_rate_limit(node_task, pod, summary);
        self.after_attempt(node_task, summary)
    }

    /// After a pulling worker that timed out or crashed. `so_far` is from its log, and has the pulls that had ended.
    pub(super) fn after_broken_pull(
        &mut self,
        node_task: &mut NodeTask,
        pod: &Pod,
        so_far: &Record,
        fault: &Fault,
    ) -> Move {
        let mut summary = so_far.summary.clone();
        self.add_work(node_task, &summary, so_far.items.iter());
        let unfinished: ImageIndexes = node_task.todo.difference(&summary.finished).copied().collect();
        for (index, image) in unfinished.pick(&self.spec.pulling.pull) {
            summary.note_failed_pull(index, image.as_str(), fault.clone());
        }
        self.after_pull_pod(node_task, pod, &summary)
    }

    /// After a look at what the kubelet pulled.
    pub(super) fn after_measuring(
        &mut self,
        node_task: &mut NodeTask,
        summary: &Summary,
        record: Option<&Record>,
    ) -> Move {
        let mut lacking: ImageIndexes = summary.retry.union(&summary.failed).copied().collect();
        if node_task.timed_out {
            // An image that is as it was may be the very one whose registry never answered.
            let is_pulled = |name: &str| {
                let mut items = record.iter().flat_map(|record| &record.items);
                items.any(|item| item.image == name && item.outcome == Outcome::Pulled)
            };
            let images = node_task.todo.pick(&self.spec.pulling.pull);
            lacking = images.filter(|(_, image)| !is_pulled(image.as_str())).map(|(index, _)| index).collect();
        } else if record.is_none() {
            let present: ImageIndexes = node_task.todo.difference(&lacking).copied().collect();
            for (_, image) in present.pick(&self.spec.pulling.pull) {
                self.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        for (index, image) in lacking.pick(&self.spec.pulling.pull) {
            let own = summary.image_faults.iter().find(|each| each.index == Some(index));
            let fault = match own.or(summary.image_faults.first()) {
                Some(each) if !node_task.timed_out => each.fault.clone(),
                _ => self.kubelet_timeout(),
            };
            self.note_failure(&node_task.node, image.as_str(), &fault);
        }
        self.lose(node_task, &lacking);
        self.after_pulls(node_task)
    }

    /// No worker could look at what the kubelet pulled, so the kubelet's word stands.
    pub(super) fn unmeasured(&mut self, node_task: &mut NodeTask) -> Move {
        let todo = node_task.todo.clone();
        if node_task.timed_out {
            self.fail_together(node_task, &self.kubelet_timeout());
        } else {
            for (_, image) in todo.pick(&self.spec.pulling.pull) {
                self.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        self.after_pulls(node_task)
    }

    fn kubelet_timeout(&self) -> Fault {
        Fault::new(Reason::Timeout, format!("the kubelet did not finish within {}", self.spec.pace.node_timeout))
    }

    /// Gives up the step's images for a fault of the whole pod. That is no one image's, unless there is only one.
    pub(super) fn fail_together(&mut self, node_task: &mut NodeTask, fault: &Fault) {
        let todo = node_task.todo.clone();
        let images: Vec<_> = todo.pick(&self.spec.pulling.pull).map(|(_, image)| image.as_str()).collect();
        self.note_failure(&node_task.node, if let [only] = images[..] { only } else { "" }, fault);
        let may_have_pulled_some = images.len() > 1 && matches!(fault.reason, Reason::Timeout | Reason::WorkerFailed);
        if may_have_pulled_some {
            node_task.failed.extend(todo.iter());
            node_task.kubelet.retain(|index| !todo.contains(index));
        } else {
            self.lose(node_task, &todo);
        }
    }

    /// After a pulling pod that dealt with each of its images.
    fn after_attempt(&mut self, node_task: &mut NodeTask, result: &Summary) -> Move {
        let lacking_room = result.image_faults.iter().filter(|each| each.fault.reason == Reason::DiskFull);
        let lacking_room: ImageIndexes = lacking_room.filter_map(|each| each.index).collect();
        // Each try fills the disk up to the limit, so there is one more at most, and none for a registry given up on.
        let mut again =
            if node_task.attempt < self.spec.retries { result.retry.clone() } else { ImageIndexes::default() };
        again.retain(|index| !(node_task.lacked_room && lacking_room.contains(index) || self.has_given_up_on(*index)));
        node_task.lacked_room |= !lacking_room.is_empty();

        let failed: ImageIndexes = result.failed.iter().chain(result.retry.difference(&again)).copied().collect();
        let mut reported = false;
        for each in result.image_faults.iter().filter(|each| each.index.is_some_and(|index| failed.contains(&index))) {
            self.note_failure(&node_task.node, &each.image, &self.with_context(node_task, &each.fault));
            reported = true;
        }
        if let Some((_, image)) = failed.pick(&self.spec.pulling.pull).next().filter(|_| !reported) {
            let fault = Fault::new(Reason::PullFailed, "the pod's log has the cause");
            self.note_failure(&node_task.node, image.as_str(), &fault);
        }
        self.lose(node_task, &failed);
        if again.is_empty() {
            return self.after_pull_step(node_task);
        }
        node_task.todo = again;
        Move::Retry
    }

    /// Names the likelier cause of a failed pull, where the manager knows more than the node did.
    fn with_context(&self, node_task: &NodeTask, fault: &Fault) -> Fault {
        let is_under_pressure = self.view.nodes.get(&node_task.node).is_some_and(|node| node.disk_pressure);
        match (fault.reason, &self.progress.secret_problem) {
            (Reason::DiskFull, _) if is_under_pressure => Fault::new(Reason::DiskPressure, &fault.message),
            (Reason::PullDenied | Reason::ImageNotFound, Some(secret)) => {
                Fault::new(secret.reason, format!("{}. Without it: {}", secret.message, fault.message))
            }
            _ => fault.clone(),
        }
    }

    fn has_given_up_on(&self, index: usize) -> bool {
        self.progress.rate_limit.as_ref().is_some_and(|limit| {
            limit.images.contains(&index) && limit.allowance(self.spec.retries, self.now) == Allowance::GiveUp
        })
    }

    /// Fails, with no pod, the images that the kubelet would have to ask such a registry for.
    pub(super) fn before_kubelet_pull(&mut self, node_task: &mut NodeTask) -> Option<Move> {
        let refused: ImageIndexes =
            node_task.todo.iter().copied().filter(|index| self.has_given_up_on(*index)).collect();
        for (_, image) in refused.pick(&self.spec.pulling.pull) {
            let message = format!("not asked for, since {} answers 429 Too Many Requests", image.name().host);
            self.note_failure(&node_task.node, image.as_str(), &Fault::new(Reason::PullFailed, message));
        }
        self.lose(node_task, &refused);
        node_task.todo.retain(|index| !refused.contains(index));
        node_task.todo.is_empty().then(|| self.after_pull_step(node_task))
    }

    fn note_rate_limit(&mut self, node_task: &NodeTask, pod: &Pod, result: &Summary) {
        let progress = &mut self.progress;
        let is_news = progress.rate_limit.as_ref().is_none_or(|limit| limit.is_trial(pod.metadata.creation_timestamp));
        let is_left_to_kubelet = result.rate_limited.is_subset(&result.for_kubelet);
        if !is_news {
            return;
        }
        if result.rate_limited.is_empty() || is_left_to_kubelet && progress.kubelet_has_quota {
            let ended = progress.rate_limit.take_if(|limit| {
                !node_task.todo.is_subset(&result.for_kubelet) && !limit.images.is_disjoint(&node_task.todo)
            });
            progress.kubelet_has_quota |=
                ended.is_some_and(|limit| limit.refusals == 0 && node_task.step == Step::KubeletPull);
        } else {
            let limit = progress.rate_limit.get_or_insert_default();
            limit.extend(&self.spec.pulling.pull, &result.rate_limited, !is_left_to_kubelet, self.now);
        }
    }

    fn lose(&mut self, node_task: &mut NodeTask, images: &ImageIndexes) {
        for (index, image) in images.pick(&self.spec.pulling.pull) {
            self.add_row(image.as_str(), Outcome::Failed, 0);
            node_task.failed.insert(index);
            node_task.kubelet.remove(&index);
        }
    }

    pub(super) fn after_pull_step(&mut self, node_task: &mut NodeTask) -> Move {
        node_task.todo = node_task.kubelet.clone();
        match node_task.step {
            _ if node_task.todo.is_empty() => self.after_pulls(node_task),
            Step::Pull => Move::To(Step::KubeletPull),
            _ => Move::To(Step::Measure),
        }
    }

    pub(super) fn after_pulls(&self, node_task: &mut NodeTask) -> Move {
        (node_task.todo, node_task.kubelet, node_task.known, node_task.timed_out) = Default::default();
        match &self.spec.removal.scan {
            _ if self.spec.remove.is_empty() => Move::Land(Landing::Succeeded),
            Some(scan) if scan.scanner == Scanner::Trivy => Move::To(Step::Survey),
            Some(_) => Move::To(Step::Scan),
            None => Move::To(Step::Remove),
        }
    }
}
