//! A node's pulling steps: which images are tried again, which are left to the kubelet, and which are lost. Pure.

use super::flight::{Landing, Move};
use super::plan::Pass;
use super::rate_limit::Allowance;
use crate::api::{Bits, Flight, Outcome, Problem, Reason, Scanner, Step};
use crate::image::PullFailure;
use crate::pods::{Pod, PullState, State, pull_states};
use crate::protocol::{Fault, ImageFault, Record, Summary};

impl Pass<'_> {
    pub(super) fn judge_kubelet(&mut self, flight: &mut Flight, pod: &Pod) -> Option<Move> {
        let states = match pull_states(pod) {
            Ok(states) => states,
            Err(fault) => return Some(self.setback(flight, fault)),
        };
        let is_busy = states.len() != flight.todo.len()
            || states.iter().any(|(_, state)| *state == PullState::Pulling)
            || pod.containers.iter().any(|container| container.state == State::Running);
        if is_busy {
            return None;
        }
        let mut result = Summary::default();
        for ((index, image), (_, state)) in flight.todo.pick(&self.spec.pulling.pull).zip(states) {
            if let PullState::Failed(fault) = state {
                result.rate_limited.extend(PullFailure::is_rate_limit(&fault.message).then_some(index));
                result.note_failed_pull(index, image.as_str(), fault);
            } else if !flight.kubelet.contains(&index) {
                self.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        self.note_rate_limit(flight, pod, &result);
        Some(self.after_attempt(flight, &result))
    }

    /// After a worker that pulled, whether or not it got to the end.
    pub(super) fn after_pull_pod(&mut self, flight: &mut Flight, pod: &Pod, summary: &Summary) -> Move {
        flight.kubelet.extend(summary.left.intersection(&flight.todo));
        flight.known.extend(summary.known.iter().take(50).cloned());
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
        self.note_rate_limit(flight, pod, summary);
        self.after_attempt(flight, summary)
    }

    /// After a pulling worker that timed out or crashed. `so_far` is from its log, and has the pulls that had ended.
    pub(super) fn after_broken_pull(&mut self, flight: &mut Flight, pod: &Pod, so_far: &Record, fault: &Fault) -> Move {
        let mut summary = so_far.summary.clone();
        self.add_work(flight, &summary, so_far.items.iter());
        let unfinished: Bits = flight.todo.difference(&summary.finished).copied().collect();
        for (index, image) in unfinished.pick(&self.spec.pulling.pull) {
            summary.note_failed_pull(index, image.as_str(), fault.clone());
        }
        self.after_pull_pod(flight, pod, &summary)
    }

    /// After a look at what the kubelet pulled.
    pub(super) fn after_measuring(&mut self, flight: &mut Flight, summary: &Summary, record: Option<&Record>) -> Move {
        let mut lacking: Bits = summary.again.union(&summary.lost).copied().collect();
        if flight.timed_out {
            // An image that is as it was may be the very one whose registry never answered.
            let is_pulled = |name: &str| {
                let mut items = record.iter().flat_map(|record| &record.items);
                items.any(|item| item.image == name && item.outcome == Outcome::Pulled)
            };
            let images = flight.todo.pick(&self.spec.pulling.pull);
            lacking = images.filter(|(_, image)| !is_pulled(image.as_str())).map(|(index, _)| index).collect();
        } else if record.is_none() {
            let present: Bits = flight.todo.difference(&lacking).copied().collect();
            for (_, image) in present.pick(&self.spec.pulling.pull) {
                self.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        for (index, image) in lacking.pick(&self.spec.pulling.pull) {
            let own = summary.image_faults.iter().find(|each| each.index == Some(index));
            let fault = match own.or(summary.image_faults.first()) {
                Some(each) if !flight.timed_out => each.fault.clone(),
                _ => self.kubelet_timeout(),
            };
            self.note_failure(&flight.node, image.as_str(), &fault);
        }
        self.lose(flight, &lacking);
        self.after_pulls(flight)
    }

    /// No worker could look at what the kubelet pulled, so the kubelet's word stands.
    pub(super) fn unmeasured(&mut self, flight: &mut Flight) -> Move {
        let todo = flight.todo.clone();
        if flight.timed_out {
            self.fail_together(flight, &self.kubelet_timeout());
        } else {
            for (_, image) in todo.pick(&self.spec.pulling.pull) {
                self.add_row(image.as_str(), Outcome::Pulled, 0);
            }
        }
        self.after_pulls(flight)
    }

    fn kubelet_timeout(&self) -> Fault {
        Fault::new(Reason::Timeout, format!("the kubelet did not finish within {}", self.spec.pace.node_timeout))
    }

    /// Gives up the step's images for a fault of the whole pod. That is no one image's, unless there is only one.
    pub(super) fn fail_together(&mut self, flight: &mut Flight, fault: &Fault) {
        let todo = flight.todo.clone();
        let images: Vec<_> = todo.pick(&self.spec.pulling.pull).map(|(_, image)| image.as_str()).collect();
        self.note_failure(&flight.node, if let [only] = images[..] { only } else { "" }, fault);
        let may_have_pulled_some = images.len() > 1 && matches!(fault.reason, Reason::Timeout | Reason::WorkerFailed);
        if may_have_pulled_some {
            flight.lost.extend(todo.iter());
            flight.kubelet.retain(|index| !todo.contains(index));
        } else {
            self.lose(flight, &todo);
        }
    }

    /// After a pulling pod that dealt with each of its images.
    fn after_attempt(&mut self, flight: &mut Flight, result: &Summary) -> Move {
        let lacking_room = result.image_faults.iter().filter(|each| each.fault.reason == Reason::DiskFull);
        let lacking_room: Bits = lacking_room.filter_map(|each| each.index).collect();
        // Each try fills the disk up to the limit, so there is one more at most, and none for a registry given up on.
        let mut again = if flight.attempt < self.spec.retries { result.again.clone() } else { Bits::default() };
        again.retain(|index| !(flight.lacked_room && lacking_room.contains(index) || self.has_given_up_on(*index)));
        flight.lacked_room |= !lacking_room.is_empty();

        let failed: Bits = result.lost.iter().chain(result.again.difference(&again)).copied().collect();
        let mut reported = false;
        for each in result.image_faults.iter().filter(|each| each.index.is_some_and(|index| failed.contains(&index))) {
            self.note_failure(&flight.node, &each.image, &self.with_context(flight, &each.fault));
            reported = true;
        }
        if let Some((_, image)) = failed.pick(&self.spec.pulling.pull).next().filter(|_| !reported) {
            let fault = Fault::new(Reason::PullFailed, "the pod's log has the cause");
            self.note_failure(&flight.node, image.as_str(), &fault);
        }
        self.lose(flight, &failed);
        if again.is_empty() {
            return self.after_pull_step(flight);
        }
        flight.todo = again;
        Move::Retry
    }

    /// Names the likelier cause of a failed pull, where the manager knows more than the node did.
    fn with_context(&self, flight: &Flight, fault: &Fault) -> Fault {
        let is_under_pressure = self.view.nodes.get(&flight.node).is_some_and(|node| node.disk_pressure);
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
    pub(super) fn before_kubelet_pull(&mut self, flight: &mut Flight) -> Option<Move> {
        let refused: Bits = flight.todo.iter().copied().filter(|index| self.has_given_up_on(*index)).collect();
        for (_, image) in refused.pick(&self.spec.pulling.pull) {
            let message = format!("not asked for, since {} answers 429 Too Many Requests", image.name().host);
            self.note_failure(&flight.node, image.as_str(), &Fault::new(Reason::PullFailed, message));
        }
        self.lose(flight, &refused);
        flight.todo.retain(|index| !refused.contains(index));
        flight.todo.is_empty().then(|| self.after_pull_step(flight))
    }

    fn note_rate_limit(&mut self, flight: &Flight, pod: &Pod, result: &Summary) {
        let progress = &mut self.progress;
        let is_news = progress.rate_limit.as_ref().is_none_or(|limit| limit.is_trial(pod.metadata.creation_timestamp));
        let is_left_to_kubelet = result.rate_limited.is_subset(&result.left);
        if !is_news {
            return;
        }
        if result.rate_limited.is_empty() || is_left_to_kubelet && progress.kubelet_has_quota {
            let ended = progress
                .rate_limit
                .take_if(|limit| !flight.todo.is_subset(&result.left) && !limit.images.is_disjoint(&flight.todo));
            progress.kubelet_has_quota |=
                ended.is_some_and(|limit| limit.refusals == 0 && flight.step == Step::KubeletPull);
        } else {
            let limit = progress.rate_limit.get_or_insert_default();
            limit.extend(&self.spec.pulling.pull, &result.rate_limited, !is_left_to_kubelet, self.now);
        }
    }

    fn lose(&mut self, flight: &mut Flight, images: &Bits) {
        for (index, image) in images.pick(&self.spec.pulling.pull) {
            self.add_row(image.as_str(), Outcome::Failed, 0);
            flight.lost.insert(index);
            flight.kubelet.remove(&index);
        }
    }

    pub(super) fn after_pull_step(&mut self, flight: &mut Flight) -> Move {
        flight.todo = flight.kubelet.clone();
        match flight.step {
            _ if flight.todo.is_empty() => self.after_pulls(flight),
            Step::Pull => Move::To(Step::KubeletPull),
            _ => Move::To(Step::Measure),
        }
    }

    pub(super) fn after_pulls(&self, flight: &mut Flight) -> Move {
        (flight.todo, flight.kubelet, flight.known, flight.timed_out) = Default::default();
        match &self.spec.narrowing.scan {
            _ if self.spec.remove.is_empty() => Move::Land(Landing::Succeeded),
            Some(scan) if scan.scanner == Scanner::Trivy => Move::To(Step::Survey),
            Some(_) => Move::To(Step::Scan),
            None => Move::To(Step::Remove),
        }
    }
}
