//! A node's pulling steps: which images are tried again, which are left to the kubelet, and which have failed. Pure.

use jiff::Timestamp;

use super::rate_limit::Allowance;
use super::results::{Next, NodeResult, Results};
use super::trials;
use crate::api::{ImageIndexes, ImageJobSpec, NodeTask, Outcome, Problem, Reason, Scanner, Step};
use crate::image::PullFailure;
use crate::pods::{Pod, PullState, State};
use crate::protocol::{Fault, ImageFault, Record, Summary};

/// Decides what follows the `Pull`, `KubeletPull` and `Measure` steps of one task.
pub struct PullSteps<'a> {
    pub spec: &'a ImageJobSpec,
    pub results: &'a mut Results,
    pub task: &'a mut NodeTask,
    /// Whether the task's node is under disk pressure.
    pub has_disk_pressure: bool,
    pub now: Timestamp,
}

impl PullSteps<'_> {
    /// After the kubelet's pod, whose containers are in these states. Returns `None` while any is still pulling.
    pub fn after_kubelet_pod(&mut self, pod: &Pod, states: Vec<(&str, PullState)>) -> Option<Next> {
        let is_busy = states.len() != self.task.todo.len()
            || states.iter().any(|(_, state)| *state == PullState::Pulling)
            || pod.containers.iter().any(|container| container.state == State::Running);
        if is_busy {
            return None;
        }
        let mut result = Summary::default();
        for ((index, image), (_, state)) in self.task.todo.clone().pick(&self.spec.pulling.pull).zip(states) {
            if let PullState::Failed(fault) = state {
                result.rate_limited.extend(PullFailure::is_rate_limit(&fault.message).then_some(index));
                result.note_failed_pull(index, image.as_str(), fault);
            } else if !self.task.kubelet.contains(&index) {
                self.results.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        self.note_rate_limit(pod, &result);
        Some(self.after_attempt(&result))
    }

    /// After a worker that pulled, whether or not it got to the end.
    pub fn after_worker(&mut self, pod: &Pod, summary: &Summary) -> Next {
        self.task.kubelet.extend(summary.for_kubelet.intersection(&self.task.todo));
        self.task.known.extend(summary.known.iter().take(50).cloned());
        let is_of_secret =
            |each: &&ImageFault| matches!(each.fault.reason, Reason::SecretNotFound | Reason::SecretInvalid);
        let unusable: Vec<_> = summary.warnings.iter().filter(is_of_secret).collect();
        let has_no_secret = unusable.len() >= self.spec.pulling.image_pull_secrets.len();
        self.results.progress.secret_problem = unusable.first().filter(|_| has_no_secret).map(|first| Problem {
            node: String::new(),
            image: String::new(),
            reason: first.fault.reason,
            message: first.fault.message.clone(),
        });
        self.note_rate_limit(pod, summary);
        self.after_attempt(summary)
    }

    /// After a pulling worker that timed out or crashed. `so_far` is from its log, and has the pulls that had ended.
    pub fn after_interrupted_worker(&mut self, pod: &Pod, so_far: &Record, fault: &Fault) -> Next {
        let mut summary = so_far.summary.clone();
        self.results.add_work(&self.task.node, &summary, so_far.items.iter());
        let unfinished: ImageIndexes = self.task.todo.difference(&summary.finished).copied().collect();
        for (index, image) in unfinished.pick(&self.spec.pulling.pull) {
            summary.note_failed_pull(index, image.as_str(), fault.clone());
        }
        self.after_worker(pod, &summary)
    }

    /// After a look at what the kubelet pulled.
    pub fn after_measuring(&mut self, summary: &Summary, record: Option<&Record>) -> Next {
        let mut lacking: ImageIndexes = summary.retry.union(&summary.failed).copied().collect();
        // A webhook that renames a helper's images does the same to the team's own pods, so the kubelet's word stands.
        lacking.retain(|_| self.spec.requested_by.is_none());
        if self.task.timed_out {
            // An image that is as it was may be the very one whose registry never answered.
            let is_pulled = |name: &str| {
                let mut items = record.iter().flat_map(|record| &record.items);
                items.any(|item| item.image == name && item.outcome == Outcome::Pulled)
            };
            let images = self.task.todo.pick(&self.spec.pulling.pull);
            lacking = images.filter(|(_, image)| !is_pulled(image.as_str())).map(|(index, _)| index).collect();
        } else if record.is_none() {
            let present: ImageIndexes = self.task.todo.difference(&lacking).copied().collect();
            for (_, image) in present.pick(&self.spec.pulling.pull) {
                self.results.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        for (index, image) in lacking.pick(&self.spec.pulling.pull) {
            let own = summary.image_faults.iter().find(|each| each.index == Some(index));
            let fault = match own.or(summary.image_faults.first()) {
                Some(each) if !self.task.timed_out => each.fault.clone(),
                _ => self.kubelet_timeout(),
            };
            self.results.note_failure(&self.task.node, image.as_str(), &fault);
        }
        self.fail_images(&lacking);
        self.after_pulls()
    }

    /// No worker could look at what the kubelet pulled, so the kubelet's word stands.
    pub fn without_measuring(&mut self) -> Next {
        let todo = self.task.todo.clone();
        if self.task.timed_out {
            let fault = self.kubelet_timeout();
            self.fail_together(&fault);
        } else {
            for (_, image) in todo.pick(&self.spec.pulling.pull) {
                self.results.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        self.after_pulls()
    }

    fn kubelet_timeout(&self) -> Fault {
        Fault::new(Reason::Timeout, format!("the kubelet did not finish within {}", self.spec.pace.node_timeout))
    }

    /// After a fault of a whole pod that is not tried again.
    pub fn after_last_fault(&mut self, fault: &Fault) -> Next {
        // The kubelet reports on no image until it is done with all, so a worker looks which have landed.
        if self.task.step == Step::KubeletPull && fault.reason == Reason::Timeout && self.task.todo.len() > 1 {
            self.task.timed_out = true;
            self.task.kubelet.extend(self.task.todo.clone().iter());
            return self.after_pull_step();
        }
        self.fail_together(fault);
        match fault.reason {
            // The pod was only to take pins away.
            _ if self.spec.pulling.pull.is_empty() => Next::Finish(NodeResult::Failed),
            Reason::SecretNotFound | Reason::SecretInvalid | Reason::Timeout | Reason::DiskFull => {
                self.after_pull_step()
            }
            // After any other fault, the node's next pod would fare no better.
            _ => Next::Finish(NodeResult::Failed),
        }
    }

    /// Gives up the step's images for a fault of the whole pod. That is no one image's, unless there is only one.
    pub fn fail_together(&mut self, fault: &Fault) {
        let todo = self.task.todo.clone();
        let images: Vec<_> = todo.pick(&self.spec.pulling.pull).map(|(_, image)| image.as_str()).collect();
        self.results.note_failure(&self.task.node, if let [only] = images[..] { only } else { "" }, fault);
        let may_have_pulled_some = images.len() > 1 && matches!(fault.reason, Reason::Timeout | Reason::WorkerFailed);
        if may_have_pulled_some {
            self.task.failed.extend(todo.iter());
            self.task.kubelet.retain(|index| !todo.contains(index));
        } else {
            self.fail_images(&todo);
        }
    }

    /// After a pulling pod that dealt with each of its images.
    fn after_attempt(&mut self, result: &Summary) -> Next {
        let lacking_room = result.image_faults.iter().filter(|each| each.fault.reason == Reason::DiskFull);
        let lacking_room: ImageIndexes = lacking_room.filter_map(|each| each.index).collect();
        // Each try fills the disk up to the limit, so there is one more at most, and none for a registry given up on.
        let mut retry =
            if self.task.attempt < self.spec.retries { result.retry.clone() } else { ImageIndexes::default() };
        retry.retain(|index| !(self.task.lacked_room && lacking_room.contains(index) || self.has_given_up_on(*index)));
        self.task.lacked_room |= !lacking_room.is_empty();

        let failed: ImageIndexes = result.failed.iter().chain(result.retry.difference(&retry)).copied().collect();
        let mut reported = false;
        for each in result.image_faults.iter().filter(|each| each.index.is_some_and(|index| failed.contains(&index))) {
            let fault = self.with_context(&each.fault);
            self.results.note_failure(&self.task.node, &each.image, &fault);
            if let Some(index) = each.index.filter(|_| fault.reason.is_bad_image()) {
                trials::note_bad_image(self.results, self.spec, self.task, index);
            }
            reported = true;
        }
        if let Some((_, image)) = failed.pick(&self.spec.pulling.pull).next().filter(|_| !reported) {
            let fault = Fault::new(Reason::PullFailed, "the pod's log has the cause");
            self.results.note_failure(&self.task.node, image.as_str(), &fault);
        }
        self.fail_images(&failed);
        if retry.is_empty() {
            return self.after_pull_step();
        }
        if let Some(each) = result.image_faults.iter().find(|each| each.index.is_some_and(|it| retry.contains(&it))) {
            self.results.note_retry(self.task, &each.image, &each.fault);
        }
        self.task.todo = retry;
        Next::Retry
    }

    /// Names the likelier cause of a failed pull, where the manager knows more than the node did.
    fn with_context(&self, fault: &Fault) -> Fault {
        match (fault.reason, &self.results.progress.secret_problem) {
            (Reason::DiskFull, _) if self.has_disk_pressure => Fault::new(Reason::DiskPressure, &fault.message),
            (Reason::PullDenied | Reason::ImageNotFound, Some(secret)) => {
                Fault::new(secret.reason, format!("{}. Without it: {}", secret.message, fault.message))
            }
            _ => fault.clone(),
        }
    }

    fn has_given_up_on(&self, index: usize) -> bool {
        self.results.progress.rate_limit.as_ref().is_some_and(|limit| {
            limit.images.contains(&index) && limit.allowance(self.spec.retries, self.now) == Allowance::GiveUp
        })
    }

    /// Fails, with no pod, the images that the kubelet would have to ask such a registry for.
    pub fn before_kubelet_pull(&mut self) -> Option<Next> {
        let refused: ImageIndexes =
            self.task.todo.iter().copied().filter(|index| self.has_given_up_on(*index)).collect();
        for (_, image) in refused.pick(&self.spec.pulling.pull) {
            let message = format!("not asked for, since {} answers 429 Too Many Requests", image.name().host);
            self.results.note_failure(&self.task.node, image.as_str(), &Fault::new(Reason::PullFailed, message));
        }
        self.fail_images(&refused);
        self.task.todo.retain(|index| !refused.contains(index));
        self.task.todo.is_empty().then(|| self.after_pull_step())
    }

    /// Begins, lengthens or ends the job's pause, by what a registry has answered this pod.
    fn note_rate_limit(&mut self, pod: &Pod, result: &Summary) {
        let progress = &mut self.results.progress;
        let is_news = progress.rate_limit.as_ref().is_none_or(|limit| limit.is_trial(pod.metadata.creation_timestamp));
        let is_left_to_kubelet = result.rate_limited.is_subset(&result.for_kubelet);
        if !is_news {
            return;
        }
        if result.rate_limited.is_empty() || is_left_to_kubelet && progress.kubelet_has_quota {
            let ended = progress.rate_limit.take_if(|limit| {
                !self.task.todo.is_subset(&result.for_kubelet) && !limit.images.is_disjoint(&self.task.todo)
            });
            progress.kubelet_has_quota |=
                ended.is_some_and(|limit| limit.refusals == 0 && self.task.step == Step::KubeletPull);
        } else {
            let limit = progress.rate_limit.get_or_insert_default();
            limit.extend(&self.spec.pulling.pull, &result.rate_limited, !is_left_to_kubelet, self.now);
        }
    }

    fn fail_images(&mut self, images: &ImageIndexes) {
        for (index, image) in images.pick(&self.spec.pulling.pull) {
            self.results.add_row(image.as_str(), Outcome::Failed, 0);
            self.task.failed.insert(index);
            self.task.kubelet.remove(&index);
        }
    }

    /// Goes on to the kubelet's pull or its measuring, if any image is left to the kubelet.
    fn after_pull_step(&mut self) -> Next {
        self.task.todo = self.task.kubelet.clone();
        match self.task.step {
            _ if self.task.todo.is_empty() => self.after_pulls(),
            Step::Pull => Next::Step(Step::KubeletPull),
            _ => Next::Step(Step::Measure),
        }
    }

    /// Goes on to the images that waited for a trial, or to the removal, if the job has one.
    pub fn after_pulls(&mut self) -> Next {
        (self.task.todo, self.task.kubelet, self.task.known, self.task.timed_out) = Default::default();
        self.task.companion = None;
        let later = std::mem::take(&mut self.task.later);
        if !later.is_empty() && self.task.failed.is_empty() {
            trials::assign(self.task, later, &mut self.results.progress, self.now);
            return Next::Step(Step::Pull);
        }
        match &self.spec.removal.scan {
            _ if self.spec.remove.is_empty() => Next::Finish(NodeResult::Succeeded),
            Some(scan) if scan.scanner == Scanner::Trivy => Next::Step(Step::Survey),
            Some(_) => Next::Step(Step::Scan),
            None => Next::Step(Step::Remove),
        }
    }
}
