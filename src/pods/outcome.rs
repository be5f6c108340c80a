//! How a pod ended, or why it never will.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::observed::{Container, Pod, PodPhase, State};
use super::spec::{INSTALLER, SCANNER, WORKER};
use crate::api::{Duration, Reason};
use crate::image::PullFailure;
use crate::protocol::{Fault, PULL_CONTAINER, Summary};

/// How long a scanner and its worker may outlive each other.
const PARTNER_GRACE: Duration = Duration::seconds(15);

/// Whether a pod has ended, and how.
#[derive(Clone, Debug, PartialEq)]
pub enum PodOutcome {
    /// It has not ended. With a time, it must be looked at again by then.
    Open(Option<Timestamp>),
    Done(Box<Summary>),
    Failed(Fault),
}

/// Why the kubelet turned the pod away, if it did.
pub fn rejection(pod: &Pod) -> Option<Fault> {
    let reason = match pod.reason.as_str() {
        _ if pod.phase != PodPhase::Failed => return None,
        "" => return None,
        "Evicted" if pod.message.contains("DiskPressure") => Reason::DiskPressure,
        full if full.starts_with("OutOf") => Reason::NodeFull,
        _ => Reason::PodCannotStart,
    };
    Some(Fault::new(reason, format!("the kubelet refused the pod ({}): {}", pod.reason, pod.message)))
}

const BACK_OFF: &str = "ImagePullBackOff";

/// The kubelet's words on a pull that has failed.
#[derive(Clone, Copy)]
struct PullError<'a> {
    reason: &'a str,
    message: &'a str,
}

impl<'a> PullError<'a> {
    fn of(container: &'a Container) -> Option<Self> {
        let State::Waiting { reason, message } = &container.state else { return None };
        let reasons =
            ["ErrImagePull", BACK_OFF, "RegistryUnavailable", "ImageInspectError", "SignatureValidationFailed"];
        reasons.contains(&reason.as_str()).then_some(Self { reason, message })
    }

    /// Before 1.32 a back-off says only `Back-off pulling image "NAME"`. Later kubelets add `: REASON: MESSAGE`.
    fn has_cause(&self) -> bool {
        self.reason != BACK_OFF || self.message.contains(": ")
    }

    /// The message of the back-off that follows this error, from 1.32 on.
    fn as_back_off(&self, image: &str) -> String {
        match self.reason {
            BACK_OFF => self.message.to_owned(),
            reason => format!("Back-off pulling image {image:?}: {reason}: {}", self.message),
        }
    }

    /// The kubelet waits out its own rate limit. A back-off without a cause may stand for that or for anything else,
    /// and the kubelet's next try will show which.
    fn is_failure(&self) -> bool {
        self.has_cause() && !self.message.contains("pull QPS exceeded")
    }
}

impl Container {
    /// Why the kubelet has failed to pull its image, if it has. An old kubelet's back-off gives no cause.
    pub fn pull_fault(&self) -> Option<Fault> {
        let error = PullError::of(self).filter(|error| error.is_failure() || !error.has_cause())?;
        let reason = if error.has_cause() { PullFailure::classify(error.message).into() } else { Reason::PullFailed };
        Some(Fault::new(reason, error.message))
    }
}

fn cannot_start(container: &Container) -> Option<Fault> {
    let State::Waiting { reason, message } = &container.state else { return None };
    let stuck = match PullError::of(container) {
        Some(error) => error.is_failure(),
        None => reason.ends_with("Error") || matches!(reason.as_str(), "InvalidImageName" | "ErrImageNeverPull"),
    };
    stuck.then(|| Fault::new(Reason::PodCannotStart, format!("{} cannot start ({reason}): {message}", container.image)))
}

fn crash(container: &Container, reason: Reason) -> Option<Fault> {
    match &container.state {
        State::Exited { code: 0, .. } => None,
        State::Exited { code, reason: why, message, .. } => {
            Some(Fault::new(reason, format!("container {} exited with code {code} ({why}) {message}", container.name)))
        }
        _ => None,
    }
}

fn installer_fault(pod: &Pod) -> Option<Fault> {
    let installer = pod.container(INSTALLER)?;
    // Its disk guard reports as a worker does.
    let reported = match &installer.state {
        State::Exited { message, .. } => Summary::from_message(message).and_then(|summary| summary.fault),
        _ => None,
    };
    reported.or(cannot_start(installer)).or(crash(installer, Reason::PodCannotStart))
}

pub fn worker_outcome(pod: &Pod, now: Timestamp) -> PodOutcome {
    let state = |name| pod.container(name).map(|container| &container.state);
    let scanner_crash = pod.container(SCANNER).and_then(|scanner| crash(scanner, Reason::ScannerFailed));
    let within_grace = |since: &Timestamp, message: &str| match PARTNER_GRACE.after(*since) {
        end if now < end => PodOutcome::Open(Some(end)),
        _ => PodOutcome::Failed(Fault::new(Reason::ScannerFailed, message)),
    };
    if let Some(State::Exited { message, at, .. }) = state(WORKER)
        && let Some(summary) = Summary::from_message(message)
    {
        return match (scanner_crash, state(SCANNER)) {
            _ if summary.fault.is_some() => PodOutcome::Done(Box::new(summary)),
            (Some(fault), _) => PodOutcome::Failed(fault),
            (None, Some(State::Running)) => within_grace(at, "the scanner answered, but did not exit"),
            (None, _) => PodOutcome::Done(Box::new(summary)),
        };
    }
    // Whoever deletes a pod also ends its containers. It is made again once it has gone.
    if pod.metadata.is_deleting() {
        return PodOutcome::Open(None);
    }
    let fault =
        rejection(pod).or(installer_fault(pod)).or(scanner_crash).or(pod.containers.iter().find_map(cannot_start));
    let fault = fault.or(pod.container(WORKER).and_then(|worker| crash(worker, Reason::WorkerFailed)));
    match (fault, state(SCANNER)) {
        (Some(fault), _) => PodOutcome::Failed(fault),
        _ if pod.is_finished() => {
            PodOutcome::Failed(Fault::new(Reason::WorkerFailed, "the worker ended without a readable result"))
        }
        (None, Some(State::Exited { at, .. })) => within_grace(at, "the scanner exited without an answer"),
        (None, _) => PodOutcome::Open(None),
    }
}

/// One broken container ends the pod, since the others may wait for it for ever.
pub fn template_outcome(pod: &Pod) -> PodOutcome {
    let broken = |container| crash(container, Reason::WorkerFailed).or(cannot_start(container));
    match (pod.phase, rejection(pod).or(pod.containers.iter().find_map(broken))) {
        (PodPhase::Succeeded, _) => PodOutcome::Done(Box::default()),
        _ if pod.metadata.is_deleting() => PodOutcome::Open(None),
        (_, Some(fault)) => PodOutcome::Failed(fault),
        (PodPhase::Failed, None) => PodOutcome::Failed(Fault::new(Reason::WorkerFailed, "the pod failed")),
        _ => PodOutcome::Open(None),
    }
}

/// How far the kubelet has come with one container's image.
#[derive(Clone, Debug, PartialEq)]
pub enum PullState {
    Pulling,
    Pulled,
    Failed(Fault),
}

/// Each image of a kubelet-pull pod in order, or why the pod will pull none. The phase says nothing here: one
/// missing image keeps the pod Pending while the others arrive.
pub fn pull_states(pod: &Pod) -> Result<Vec<(&str, PullState)>, Fault> {
    let state = |container: &Container| match &container.state {
        _ if container.is_pulled() => PullState::Pulled,
        State::Waiting { message, .. } if PullError::of(container).is_some_and(|error| error.is_failure()) => {
            PullState::Failed(Fault::new(PullFailure::classify(message).into(), message))
        }
        State::Waiting { reason, message } if reason == "InvalidImageName" => {
            PullState::Failed(Fault::new(Reason::ImageNotFound, message))
        }
        _ => PullState::Pulling,
    };
    let pullers = pod.containers.iter().filter(|container| container.name.starts_with(PULL_CONTAINER));
    let states: Vec<_> = pullers.map(|container| (container.image.as_str(), state(container))).collect();
    if states.iter().all(|(_, state)| *state == PullState::Pulled) || pod.metadata.is_deleting() {
        return Ok(states);
    }
    let ended = pod.is_finished().then(|| Fault::new(Reason::PodCannotStart, "the pod ended before it had its images"));
    rejection(pod).or(installer_fault(pod)).or(ended).map_or(Ok(states), Err)
}

/// What a kubelet-pull pod is still waiting for, in words.
pub fn waiting_cause(pod: &Pod) -> Option<String> {
    if pod.node.is_empty() {
        return Some(format!("A pod has no node: {}", pod.message));
    }
    pull_states(pod).ok()?.into_iter().find_map(|(image, state)| match state {
        PullState::Pulled => None,
        PullState::Pulling => Some(format!("{} is still pulling {image}", pod.node)),
        PullState::Failed(fault) => Some(format!("{} cannot pull {image}: {}", pod.node, fault.message)),
    })
}

impl Pod {
    /// Gives each back-off without a cause the cause that `previous`, the last version seen of this pod, showed.
    ///
    /// A kubelet shows `ErrImagePull` for one sync of the pod, which may be under a second, and then backs off for up
    /// to five minutes. With this, a back-off reads on every kubelet as it does from 1.32 on.
    #[must_use]
    pub fn with_pull_errors_of(mut self, previous: &Self) -> Self {
        if self.metadata.uid != previous.metadata.uid {
            return self;
        }
        // Containers of one image share a back-off, and only the first of them is shown the error.
        let mut causes = BTreeMap::new();
        for container in previous.containers.iter().chain(&self.containers) {
            if let Some(error) = PullError::of(container).filter(PullError::has_cause) {
                causes.insert(container.image.clone(), error.as_back_off(&container.image));
            }
        }
        for container in &mut self.containers {
            let is_bare = PullError::of(container).is_some_and(|error| !error.has_cause());
            if let Some(message) = causes.get(&container.image).filter(|_| is_bare) {
                container.state = State::Waiting { reason: BACK_OFF.to_owned(), message: message.clone() };
            }
        }
        self
    }

    /// Whether Stowage's own image is what holds a kubelet-pull pod up.
    pub fn lacks_launcher(&self) -> bool {
        rejection(self).is_none() && installer_fault(self).is_some_and(|fault| fault.reason != Reason::DiskFull)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, exited, pod_of, waiting};

    fn reason(ending: PodOutcome) -> Result<&'static str, Reason> {
        match ending {
            PodOutcome::Open(_) => Ok("open"),
            PodOutcome::Done(_) => Ok("done"),
            PodOutcome::Failed(fault) => Err(fault.reason),
        }
    }

    #[test]
    fn classifies_a_worker() {
        let result = Summary::default().to_message();
        let refused = |reason: &str, message: &str| Pod {
            phase: PodPhase::Failed,
            reason: reason.into(),
            message: message.into(),
            ..pod_of([(WORKER, State::Unreported)])
        };
        for (pod, expected) in [
            (pod_of([(WORKER, waiting("ContainerCreating", ""))]), Ok("open")),
            (pod_of([(WORKER, exited(0, &result))]), Ok("done")),
            (pod_of([(WORKER, exited(137, ""))]), Err(Reason::WorkerFailed)),
            (Pod { phase: PodPhase::Succeeded, ..pod_of([(WORKER, exited(0, "garbage"))]) }, Err(Reason::WorkerFailed)),
            (pod_of([(WORKER, waiting("ErrImagePull", "not found"))]), Err(Reason::PodCannotStart)),
            (refused("OutOfpods", ""), Err(Reason::NodeFull)),
            (refused("Evicted", "The node had condition: [DiskPressure]."), Err(Reason::DiskPressure)),
            (pod_of([(WORKER, State::Running), (SCANNER, exited(137, ""))]), Err(Reason::ScannerFailed)),
            (pod_of([(WORKER, exited(0, &result)), (SCANNER, exited(1, ""))]), Err(Reason::ScannerFailed)),
            (pod_of([(WORKER, exited(0, &result)), (SCANNER, exited(0, ""))]), Ok("done")),
            (pod_of([(WORKER, State::Running), (SCANNER, exited(0, ""))]), Ok("open")),
        ] {
            assert_eq!(reason(worker_outcome(&pod, at(1))), expected, "{pod:?}");
        }
        let silent = pod_of([(WORKER, State::Running), (SCANNER, exited(0, ""))]);
        assert_eq!(reason(worker_outcome(&silent, at(15))), Err(Reason::ScannerFailed));
    }

    const BARE_BACK_OFF: &str = r#"Back-off pulling image "stowage-pull-0""#;

    fn puller(reason: &str, message: &str) -> Pod {
        pod_of([("stowage-pull-0", waiting(reason, message))])
    }

    fn failure(pod: &Pod) -> Option<Reason> {
        match pull_states(pod).unwrap().pop().unwrap() {
            (_, PullState::Failed(fault)) => Some(fault.reason),
            _ => None,
        }
    }

    #[test]
    fn a_back_off_has_the_same_reason_on_every_kubelet() {
        for (reason, message, expected) in [
            ("ErrImagePull", "a.io/b:1: not found", Some(Reason::ImageNotFound)),
            ("ErrImagePull", "401 Unauthorized", Some(Reason::PullDenied)),
            ("ErrImagePull", "no match for platform in manifest: not found", Some(Reason::NoPlatformMatch)),
            ("RegistryUnavailable", "pull failed for b because the registry is unavailable", Some(Reason::PullFailed)),
            ("ErrImagePull", "pull QPS exceeded", None),
        ] {
            let error = puller(reason, message);
            let from_new_kubelet = puller(BACK_OFF, &format!("{BARE_BACK_OFF}: {reason}: {message}"));
            let from_old_kubelet = puller(BACK_OFF, BARE_BACK_OFF).with_pull_errors_of(&error);
            assert_eq!(from_old_kubelet, from_new_kubelet);
            assert_eq!(puller(BACK_OFF, BARE_BACK_OFF).with_pull_errors_of(&from_old_kubelet), from_new_kubelet);
            assert_eq!([failure(&error), failure(&from_new_kubelet)], [expected; 2], "{message}");
        }
    }

    #[test]
    fn a_back_off_whose_cause_was_never_seen_is_waited_out() {
        let mut namesake = puller("ErrImagePull", "not found");
        namesake.metadata.uid = "another".into();
        assert_eq!(failure(&puller(BACK_OFF, BARE_BACK_OFF).with_pull_errors_of(&namesake)), None);
        for state in [waiting(BACK_OFF, BARE_BACK_OFF), waiting("ErrImagePull", "pull QPS exceeded")] {
            assert_eq!(reason(worker_outcome(&pod_of([(WORKER, state)]), at(1))), Ok("open"));
        }
    }

    #[test]
    fn a_second_container_of_an_image_shares_the_error_of_the_first() {
        let mut pod = pod_of([
            ("stowage-pull-0", waiting("ErrImagePull", "not found")),
            ("stowage-pull-1", waiting(BACK_OFF, BARE_BACK_OFF)),
        ]);
        assert_eq!(failure(&pod.clone().with_pull_errors_of(&Pod::default())), None);
        pod.containers[1].image = pod.containers[0].image.clone();
        assert_eq!(failure(&pod.with_pull_errors_of(&Pod::default())), Some(Reason::ImageNotFound));
    }

    #[test]
    fn judges_each_image_of_a_pull_pod() {
        let pod = pod_of([
            (INSTALLER, exited(0, "")),
            ("stowage-pull-0", exited(128, "")),
            (
                "stowage-pull-1",
                waiting("ImagePullBackOff", "Back-off pulling image: ErrImagePull: a.io/b:1: not found"),
            ),
            ("stowage-pull-2", waiting("PodInitializing", "")),
        ]);
        let states: Vec<_> = pull_states(&pod).unwrap().into_iter().map(|state| state.1).collect();
        assert!(
            matches!(&states[..], [PullState::Pulled, PullState::Failed(fault), PullState::Pulling] if fault.reason == Reason::ImageNotFound)
        );

        let stuck =
            pod_of([(INSTALLER, waiting("ErrImagePull", "unauthorized")), ("stowage-pull-0", State::Unreported)]);
        assert_eq!(pull_states(&stuck).unwrap_err().reason, Reason::PodCannotStart);
        assert!(stuck.lacks_launcher());
    }
}
