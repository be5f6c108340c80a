//! A node's pulling steps: which images are tried again, which are left to the kubelet, and which have failed. Pure.

use jiff::Timestamp;

use super::copying::{Copier, Source};
use super::rate_limit::Allowance;
use super::results::{Next, NodeResult, Results};
use super::trials;
use super::verification::Verifier;
use super::view::View;
use crate::api::{
    Duration, ImageIndexes, ImageJobSpec, ImageState, Kind, NodeTask, Outcome, Problem, Reason, Scanner, Step, text,
};
use crate::cluster::{Effect, Requeue};
use crate::image::PullFailure;
use crate::pods::{Container, Pod, PullState};
use crate::protocol::{Fault, ImageFault, Record, Summary};
use crate::tenants::HelperSize;

/// How long a node that is to copy an image waits to learn whether any other has it, and how often it looks.
const SOURCE_PATIENCE: Duration = Duration::seconds(30);
const SOURCE_POLL: Duration = Duration::seconds(1);
const MAX_REGISTRY_FAILURES: usize = 20;
/// A registry's answer is cut to this, so that what follows it fits into a message.
const ANSWER_BYTES: usize = 400;

/// Decides what follows the pulling steps of one task.
pub struct PullSteps<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a ImageJobSpec,
    pub results: &'a mut Results,
    pub task: &'a mut NodeTask,
    /// The job's tasks that this reconcile has yet to advance.
    pub pending: &'a [NodeTask],
    pub requeue: &'a mut Requeue,
    pub now: Timestamp,
}

impl PullSteps<'_> {
    fn verifier(&mut self) -> Verifier<'_> {
        Verifier { view: self.view, spec: self.spec, results: self.results, task: self.task, pending: self.pending }
    }

    fn copier(&self) -> Copier<'_> {
        let Self { view, spec, results, task, pending, now, .. } = self;
        Copier { view, spec, results, task, pending, now: *now }
    }

    /// After the kubelet's pod, whose containers are in these states. Returns `None` while any is still pulling.
    pub fn after_kubelet_pod(&mut self, pod: &Pod, states: Vec<(&str, PullState)>) -> Option<Next> {
        let tried = self.task.step_images();
        let is_busy = states.len() != tried.len()
            || states.iter().any(|(_, state)| *state == PullState::Pulling)
            || pod.containers.iter().any(Container::is_running_or_about_to);
        if is_busy {
            return None;
        }
        let stopped = &self.view.reports.workers.stopped;
        let mut result = Summary::default();
        for ((index, image), (_, state)) in tried.pick(&self.spec.pulling.pull).zip(states) {
            match (state, self.task.images.get(index)) {
                // The kubelet's error says only that its snapshot has gone, and another try would fill the disk again.
                (PullState::Failed(_), _) if let Some(fault) = stopped.get(&(self.task.node.clone(), index)) => {
                    result.note_failed_pull(index, image.as_str(), fault.clone());
                    self.task.lacked_room = true;
                }
                (PullState::Failed(fault), _) => {
                    result.rate_limited.extend(PullFailure::is_rate_limit(&fault.message).then_some(index));
                    result.note_failed_pull(index, image.as_str(), fault);
                }
                (_, Some(ImageState::Rechecking)) => {
                    self.results.progress.confirmed.insert(index);
                    self.verifier().land(index, image, None);
                }
                (_, before) => {
                    let earlier_id = before.and_then(ImageState::earlier_id);
                    self.task.images.set(index, ImageState::Unmeasured { earlier_id });
                }
            }
        }
        self.note_rate_limit(pod, &tried, &result);
        Some(self.after_attempt(&result, pod.has_pull_secrets))
    }

    /// After a worker that pulled, whether or not it got to the end.
    pub fn after_worker(&mut self, pod: &Pod, summary: &Summary) -> Next {
        let (tried, copied) = (self.task.step_images(), self.task.images.positions(ImageState::is_to_copy));
        for (index, image) in tried.pick(&self.spec.pulling.pull) {
            if summary.for_kubelet.contains(&index) {
                let earlier_id = summary.earlier_ids.get(&index).copied();
                self.task.images.set(index, ImageState::WithKubelet { earlier_id });
            } else if !summary.failed.contains(&index) && !summary.retry.contains(&index) {
                self.verifier().after_worker(index, image, summary);
                if copied.contains(&index) && !summary.present.contains(&index) {
                    let message = format!(
                        "copied from other nodes, since the registry failed: {}",
                        self.registry_failure(index).message
                    );
                    self.results.note_warning(&self.task.node, image.as_str(), &Fault::new(Reason::Copied, message));
                }
            }
        }
        self.note_secret_problem(summary);
        self.note_rate_limit(pod, &tried.difference(&copied).copied().collect(), summary);
        self.after_attempt(summary, false)
    }

    fn note_secret_problem(&mut self, summary: &Summary) {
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
    }

    /// After a pulling worker that timed out or crashed. `so_far` is from its log, and has the pulls that had ended.
    pub fn after_interrupted_worker(&mut self, pod: &Pod, so_far: &Record, fault: &Fault) -> Next {
        let mut summary = so_far.summary.clone();
        let unfinished: ImageIndexes = self.task.step_images().difference(&summary.finished).copied().collect();
        for (index, image) in unfinished.pick(&self.spec.pulling.pull) {
            summary.note_failed_pull(index, image.as_str(), fault.clone());
        }
        self.after_worker(pod, &summary)
    }

    /// No worker can run on the node, and the kubelet needs none.
    pub fn without_worker(&mut self) -> Next {
        self.task.has_no_worker = true;
        self.task.images.change(&self.task.step_images(), |_| ImageState::WithKubelet { earlier_id: None });
        self.next_step()
    }

    /// After a look at what the kubelet pulled.
    pub fn after_measuring(&mut self, summary: &Summary, record: Option<&Record>) -> Next {
        let is_pulled = |name: &str| {
            let mut items = record.iter().flat_map(|record| &record.items);
            items.any(|item| item.image == name && item.outcome == Outcome::Pulled)
        };
        for (index, image) in self.task.step_images().pick(&self.spec.pulling.pull) {
            let is_absent = summary.retry.contains(&index) || summary.failed.contains(&index);
            let fault = if matches!(self.task.images.get(index), Some(ImageState::TimedOut { .. })) {
                // An image that is as it was may be the very one whose registry never answered.
                (!is_pulled(image.as_str())).then(|| self.kubelet_timeout())
            } else if is_absent && self.spec.requested_by.is_none() {
                let own = summary.image_faults.iter().find(|each| each.index == Some(index));
                Some(own.or(summary.image_faults.first()).map_or(self.kubelet_timeout(), |each| each.fault.clone()))
            } else {
                // A webhook that renames a helper's images does the same to the team's pods, so the kubelet's word stands.
                if record.is_none() {
                    self.results.add_row(image.as_str(), Outcome::Pulled, 0);
                }
                None
            };
            match fault {
                Some(fault) => self.fail_image(index, &fault),
                None => self.verifier().after_kubelet(index, image, summary.digests.get(&index)),
            }
        }
        self.next_step()
    }

    /// No worker could look at what the kubelet pulled, so the kubelet's word stands.
    pub fn without_measuring(&mut self) -> Next {
        let pulled = self.task.images.positions(|state| matches!(state, ImageState::Unmeasured { .. }));
        for (index, image) in pulled.pick(&self.spec.pulling.pull) {
            self.results.add_row(image.as_str(), Outcome::Pulled, 0);
            self.verifier().after_kubelet(index, image, None);
        }
        if !self.task.step_images().is_empty() {
            self.fail_together(&self.kubelet_timeout());
        }
        self.next_step()
    }

    fn kubelet_timeout(&self) -> Fault {
        Fault::new(Reason::Timeout, format!("the kubelet did not finish within {}", self.spec.pace.node_timeout))
    }

    /// After a fault of a whole pod that is not tried again.
    pub fn after_last_fault(&mut self, fault: &Fault) -> Next {
        let tried = self.task.step_images();
        if self.task.step == Step::KubeletPull && fault.reason == Reason::Timeout && tried.len() > 1 {
            self.task.images.change(&tried, |state| ImageState::TimedOut { earlier_id: state.earlier_id() });
            return self.next_step();
        }
        self.fail_together(fault);
        match fault.reason {
            // The pod was only to take pins away.
            _ if self.spec.pulling.pull.is_empty() => Next::Finish(NodeResult::Failed),
            Reason::SecretNotFound | Reason::SecretInvalid | Reason::Timeout | Reason::DiskFull => self.next_step(),
            // After any other fault, the node's next pod would fare no better.
            _ => Next::Finish(NodeResult::Failed),
        }
    }

    /// Gives up the step's images for a fault of the whole pod. That is no one image's, unless there is only one.
    pub fn fail_together(&mut self, fault: &Fault) {
        let tried = self.task.step_images();
        let images: Vec<_> = tried.pick(&self.spec.pulling.pull).map(|(_, image)| image.as_str()).collect();
        self.results.note_failure(&self.task.node, if let [only] = images[..] { only } else { "" }, fault);
        let may_have_pulled_some = images.len() > 1 && matches!(fault.reason, Reason::Timeout | Reason::WorkerFailed);
        if !may_have_pulled_some {
            images.into_iter().for_each(|image| self.results.add_row(image, Outcome::Failed, 0));
        }
        self.task.images.change(&tried, |_| ImageState::after_failure(fault.reason));
    }

    /// After a pulling pod that dealt with each of its images. Those that are still at its step have failed.
    fn after_attempt(&mut self, result: &Summary, has_secret: bool) -> Next {
        let failed: ImageIndexes = result.failed.union(&result.retry).copied().collect();
        let failed: ImageIndexes = self.task.step_images().intersection(&failed).copied().collect();
        let mut faults = result.image_faults.clone();
        faults.iter_mut().for_each(|each| self.explain_failed_copy(each));
        let fault_of = |index| faults.iter().find(|each| each.index == Some(index));
        let lacks_room = |index| fault_of(index).is_some_and(|each| each.fault.reason == Reason::DiskFull);
        let mut retry = Vec::new();
        for index in failed.iter().copied() {
            if self.task.images.get(index).is_some_and(ImageState::is_to_copy) {
                self.start_over(index);
            } else if fault_of(index).is_some_and(|each| self.turn_to_holders(index, &each.fault, has_secret)) {
                continue;
            }
            // Each try fills the disk up to the limit, so there is one more at most.
            let is_worth_retrying = result.retry.contains(&index)
                && self.task.attempt < self.spec.retries
                && !(self.task.lacked_room && lacks_room(index))
                && !self.has_given_up_on(index);
            if is_worth_retrying {
                retry.push(index);
            } else {
                self.after_last_attempt(index, fault_of(index).map(|each| &each.fault));
            }
        }
        self.task.lacked_room |= failed.iter().any(|index| lacks_room(*index));
        if retry.is_empty() {
            return self.next_step();
        }
        if let Some(each) = retry.into_iter().find_map(fault_of) {
            self.results.note_retry(self.task, &each.image, &each.fault);
        }
        Next::Retry
    }

    /// Returns whether the image is now to be copied from other nodes.
    fn turn_to_holders(&mut self, index: usize, fault: &Fault, has_secret: bool) -> bool {
        let Some(image) = self.spec.pulling.pull.get(index) else { return false };
        let Some(state) = self.copier().state_after(index, image, fault, has_secret) else { return false };
        self.task.images.set(index, state);
        let (reason, message) = (fault.reason, text::clip(&fault.message, ANSWER_BYTES));
        let known = &mut self.results.progress.registry_failures;
        known.retain(|failure| failure.image != image.as_str());
        known.truncate(MAX_REGISTRY_FAILURES - 1);
        known.push(Problem { node: String::new(), image: image.to_string(), reason, message });
        true
    }

    /// Why the image was to be copied. If there was no room for that, another image's answer stands in.
    fn registry_failure(&self, index: usize) -> Fault {
        let (known, image) = (&self.results.progress.registry_failures, self.spec.pulling.pull.get(index));
        let own = known.iter().find(|failure| image.is_some_and(|image| failure.image == image.as_str()));
        own.or(known.last()).map_or(Fault::new(Reason::PullFailed, ""), |it| Fault::new(it.reason, &it.message))
    }

    fn explain_failed_copy(&self, ImageFault { index, fault, .. }: &mut ImageFault) {
        let index = index.filter(|index| self.task.images.get(*index).is_some_and(ImageState::is_to_copy));
        if let Some(answer) = index.filter(|_| !fault.reason.is_lack_of_room()).map(|it| self.registry_failure(it)) {
            *fault = Fault::new(answer.reason, format!("{}. It was not copied: {}", answer.message, fault.message));
        }
    }

    /// After a copy has failed, the next attempt begins with the registry, and has a companion of its own.
    fn start_over(&mut self, index: usize) {
        self.task.images.set(index, ImageState::Wanted);
        let companion = self.view.companion_of(self.task).filter(|pod| pod.is_live());
        self.results.effects.extend(companion.map(|pod| Effect::Delete(Kind::POD.target(&pod.metadata))));
        self.task.companion = None;
    }

    /// Finds out, with no pod, what each image that is to be copied stands for.
    pub fn before_copying(&mut self) -> Option<Next> {
        let (mut result, mut must_wait) = (Summary::default(), false);
        for (index, image) in self.task.images.positions(ImageState::is_to_copy).pick(&self.spec.pulling.pull) {
            let cause = match self.copier().source(index, image) {
                Source::Found(id) if matches!(self.task.images.get(index), Some(ImageState::ToCopy { .. })) => {
                    self.task.images.set(index, ImageState::ToCopy { id });
                    continue;
                }
                Source::Found(id) => {
                    self.task.images.set(index, ImageState::ToCopyIfLocal { id });
                    continue;
                }
                Source::Unknown if self.now < SOURCE_PATIENCE.after(self.task.due) => {
                    must_wait = true;
                    continue;
                }
                Source::Unknown => "no node has been found to have its layers".to_owned(),
                Source::Lacking(cause) => cause,
            };
            result.note_failed_pull(index, image.as_str(), Fault::new(self.registry_failure(index).reason, cause));
        }
        if must_wait {
            // No change of an inventory triggers a job.
            self.requeue.by(SOURCE_POLL.after(self.now));
            return Some(Next::Wait);
        }
        (!result.is_clean()).then(|| self.after_attempt(&result, false))
    }

    /// `fault` is `None` if it did not fit into the termination message, and the log could not be read.
    fn after_last_attempt(&mut self, index: usize, fault: Option<&Fault>) {
        let Some(image) = self.spec.pulling.pull.get(index) else { return };
        let unexplained = || Fault::new(Reason::PullFailed, "the pod's log has the cause");
        let mut fault = fault.map_or_else(unexplained, |fault| self.with_context(fault));
        if let Some(advice) = self.copier().advice(image, &fault) {
            fault = Fault::new(fault.reason, format!("{}. {advice}", text::clip(&fault.message, ANSWER_BYTES)));
        }
        if self.verifier().survives_failure(index, image, &fault) {
            return;
        }
        self.fail_image(index, &fault);
        if fault.reason.is_bad_image() {
            trials::note_bad_image(self.results, self.spec, self.task, self.pending, index);
        }
    }

    /// Names the likelier cause of a failed pull, where the manager knows more than the node did.
    fn with_context(&self, fault: &Fault) -> Fault {
        let has_disk_pressure = self.view.nodes.get(&self.task.node).is_some_and(|node| node.disk_pressure);
        match (fault.reason, &self.results.progress.secret_problem) {
            (Reason::DiskFull, _) if has_disk_pressure => Fault::new(Reason::DiskPressure, &fault.message),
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
        for (index, image) in self.task.step_images().pick(&self.spec.pulling.pull) {
            if self.has_given_up_on(index) {
                let message = format!("not asked for, since {} answers 429 Too Many Requests", image.name().host);
                self.after_last_attempt(index, Some(&Fault::new(Reason::PullFailed, message)));
            }
        }
        self.task.step_images().is_empty().then(|| self.next_step())
    }

    /// Begins, lengthens or ends the job's pause, by what a registry has answered this pod about the `tried` images.
    fn note_rate_limit(&mut self, pod: &Pod, tried: &ImageIndexes, result: &Summary) {
        let progress = &mut self.results.progress;
        let is_news = progress.rate_limit.as_ref().is_none_or(|limit| limit.is_trial(pod.metadata.creation_timestamp));
        let is_left_to_kubelet = result.rate_limited.is_subset(&result.for_kubelet);
        if !is_news {
            return;
        }
        if result.rate_limited.is_empty() || is_left_to_kubelet && progress.kubelet_has_quota {
            let ended = progress
                .rate_limit
                .take_if(|limit| !tried.is_subset(&result.for_kubelet) && !limit.images.is_disjoint(tried));
            progress.kubelet_has_quota |=
                ended.is_some_and(|limit| limit.refusals == 0 && self.task.step == Step::KubeletPull);
        } else {
            let limit = progress.rate_limit.get_or_insert_default();
            limit.extend(&self.spec.pulling.pull, &result.rate_limited, !is_left_to_kubelet, self.now);
        }
    }

    fn fail_image(&mut self, index: usize, fault: &Fault) {
        let Some(image) = self.spec.pulling.pull.get(index) else { return };
        self.results.note_failure(&self.task.node, image.as_str(), fault);
        self.results.add_row(image.as_str(), Outcome::Failed, 0);
        self.task.images.set(index, ImageState::after_failure(fault.reason));
    }

    /// Goes on to the step that the images' states call for.
    pub fn next_step(&mut self) -> Next {
        if self.task.images.next_step() == Some(Step::AwaitRegistry) {
            self.task.companion = None;
            let Self { view, spec, results, task, pending, requeue, now } = self;
            Verifier { view, spec, results, task, pending }.compare_digests(requeue, *now);
        }
        match self.task.images.next_step() {
            Some(Step::AwaitRegistry) if self.task.step == Step::AwaitRegistry => Next::Wait,
            Some(step) => Next::Step(step),
            None => self.after_pulls(),
        }
    }

    /// Goes on to the images that are queued, or to the removal, if the job has one.
    fn after_pulls(&mut self) -> Next {
        self.task.companion = None;
        self.task.has_no_worker = false;
        if self.task.images.any(|state| state == ImageState::Queued) && self.task.failed_images().is_empty() {
            let size = self.spec.requested_by.as_ref().map(|it| HelperSize::of(self.view.limit_ranges, &it.namespace));
            let most = size.map_or(usize::MAX, HelperSize::images);
            trials::assign(self.task, most, &mut self.results.progress, self.now);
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
