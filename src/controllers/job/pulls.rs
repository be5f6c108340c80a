//! A node's pulling steps: which images are tried again, which are left to the kubelet, and which are lost. Pure.

use super::flight::{Landing, Move};
use super::plan::Pass;
use crate::api::{Bits, Flight, Outcome, Reason, Scanner, Step};
use crate::pods::{Pod, PullState, State, pull_states};
use crate::protocol::{Fault, ImageFault};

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
        let (mut lost, mut again, mut faults) = (Bits::default(), Bits::default(), Vec::new());
        for (&index, (image, state)) in flight.todo.iter().zip(states) {
            if let PullState::Failed(fault) = state {
                if fault.reason.may_pass() { &mut again } else { &mut lost }.insert(index);
                faults.push(ImageFault { index: Some(index), image: image.to_owned(), fault });
            } else if !flight.kubelet.contains(&index) {
                self.add_row(image, Outcome::Pulled, 0);
            }
        }
        Some(self.after_attempt(flight, &lost, &again, &faults))
    }

    /// After a pulling pod that dealt with each of its images.
    pub(super) fn after_attempt(
        &mut self,
        flight: &mut Flight,
        lost: &Bits,
        again: &Bits,
        faults: &[ImageFault],
    ) -> Move {
        let retries = !again.is_empty() && flight.attempt < self.spec.retries;
        let failed: Bits = lost.iter().chain(again.iter().filter(|_| !retries)).copied().collect();
        let mut reported = false;
        for each in faults.iter().filter(|each| each.index.is_some_and(|index| failed.contains(&index))) {
            self.note_failure(&flight.node, &each.image, &each.fault);
            reported = true;
        }
        if let Some((_, image)) = failed.pick(&self.spec.pulling.pull).next().filter(|_| !reported) {
            self.note_failure(
                &flight.node,
                image.as_str(),
                &Fault::new(Reason::PullFailed, "the pod's log has the cause"),
            );
        }
        self.lose(flight, &failed);
        if retries {
            flight.todo = again.clone();
            return Move::Retry;
        }
        self.after_pull_step(flight)
    }

    pub(super) fn lose(&mut self, flight: &mut Flight, images: &Bits) {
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

    /// The images are there; only their sizes stay unknown.
    pub(super) fn unmeasured(&mut self, flight: &mut Flight) -> Move {
        flight
            .todo
            .pick(&self.spec.pulling.pull)
            .for_each(|(_, image)| self.add_row(image.as_str(), Outcome::Pulled, 0));
        self.after_pulls(flight)
    }

    pub(super) fn after_pulls(&self, flight: &mut Flight) -> Move {
        (flight.todo, flight.kubelet, flight.known) = Default::default();
        match &self.spec.narrowing.scan {
            _ if self.spec.remove.is_empty() => Move::Land(Landing::Succeeded),
            Some(scan) if scan.scanner == Scanner::Trivy => Move::To(Step::Survey),
            Some(_) => Move::To(Step::Scan),
            None => Move::To(Step::Remove),
        }
    }
}
