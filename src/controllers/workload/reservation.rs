//! The answer to Kueue for one reservation that has none yet. Pure.

use jiff::Timestamp;

use super::check_progress::{CheckProgress, PlaceholderPhase};
use super::helpers::{DesiredPods, HELPER, WARMER};
use super::placeholders;
use super::report::{FinalAnswer, RequeueState, WorkloadPlan, WorkloadStatus, events};
use super::targets::{CannotPull, PodSetScope, Reach, Targets};
use super::verdict::{CheckFinding, by_helpers};
use crate::api::{
    AdmissionCheck, CheckSettings, ConditionStatus, Duration, Meta, OnBadImage, OnTimeout, Placement, Reason,
    whole_seconds,
};
use crate::kueue::{CheckState, MULTI_KUEUE, PROVISIONING, Reservation, Version};

const FIRST_PAUSE: Duration = Duration::seconds(10);
/// A later try gives its quota back by now, which leaves Kueue a moment within the 30 s that we promise.
const LONGEST_HOLD: Duration = Duration::seconds(25);
/// A booking of nodes expires, so pulls to provisioned nodes are brief.
const PROVISIONED_TIMEOUT: Duration = Duration::seconds(60);

/// Every final answer, with its reason.
pub fn final_answers() -> impl Iterator<Item = (CheckState, Reason)> {
    use Reason::*;
    let served = [ImagesPresent, ImagesPulled, NothingToPull];
    let let_pass = [NoCandidates, TooManyCandidates, TooManyImages, NodeLeftCold, MalformedImage, BadImage, Timeout];
    let unchecked = [Unreadable, CacheStale];
    let ready = served.into_iter().chain(let_pass).chain(unchecked).map(|reason| (CheckState::Ready, reason));
    let retry = [BadImage, Timeout].map(|reason| (CheckState::Retry, reason));
    ready.chain(retry).chain([MalformedImage, Rejected].map(|reason| (CheckState::Rejected, reason)))
}

/// Works out the answer for a workload that holds quota.
pub struct ReservationCheck<'a> {
    pub desired: DesiredPods<'a>,
    pub reservation: &'a Reservation,
    pub check: &'a AdmissionCheck,
    pub settings: CheckSettings,
    pub check_progress: CheckProgress,
}

/// What the check's entry and the `ImagesReady` condition are to say.
struct Answer {
    state: CheckState,
    /// Whether the images are on the nodes.
    images_ready: ConditionStatus,
    reason: Reason,
    message: String,
}

impl ReservationCheck<'_> {
    pub fn plan(mut self, mut out: WorkloadPlan) -> WorkloadPlan {
        let DesiredPods { view, workload, now, .. } = self.desired;
        let old = WorkloadStatus::of(view, workload, &self.check_progress, now);
        let is_new_reservation = self.check_progress.reservation != self.reservation.key;
        if is_new_reservation {
            (self.check_progress.reservation, self.check_progress.placeholders) =
                (self.reservation.key.clone(), PlaceholderPhase::Unplaced);
        }
        let (finding, cold) = self.investigate();
        let holds_room =
            matches!(finding, CheckFinding::Done(..)) && self.check_progress.placeholders == PlaceholderPhase::Placing;
        let Answer { state, images_ready, reason, message } = self.decide(finding);

        let mut status = old.clone();
        match state {
            CheckState::Ready | CheckState::Rejected => self.check_progress.forget_tries(),
            CheckState::Retry => status.requeue_state = self.backoff().map(|requeue_at| RequeueState { requeue_at }),
            CheckState::Pending => {}
        }
        status.answer(view, workload, state, &message, now);
        let is_news = status.set_condition(workload, (images_ready, reason, &message), &self.check_progress, now);
        let roles = [HELPER, placeholders::ROLE];
        if state == CheckState::Pending {
            out.plan.effects.extend(self.desired.delete_unwanted(&roles));
            out.plan.effects.append(&mut self.desired.creations);
        } else {
            // Helpers go first: they may hold a ResourceQuota or a node's last slot, which the real pods need.
            self.desired.wanted.retain(|name| {
                holds_room && view.pods_of(workload).any(|pod| pod.metadata.name == *name && pod.role() != HELPER)
            });
            out.plan.before = self.desired.delete_unwanted(&[HELPER, WARMER, placeholders::ROLE]);
            out.answer =
                Some(FinalAnswer { state, reason, seconds: now.duration_since(self.reservation.since).as_secs_f64() });
            out.plan.effects.extend(
                cold.iter().skip(1).take(5).flat_map(|node| events(view, workload, Reason::NodeLeftCold, node)),
            );
        }
        if is_news || is_new_reservation && reason != Reason::BadImage {
            out.plan.effects.extend(events(view, workload, reason, &message));
        }
        out.plan.status = Some(status).filter(|status| *status != old);
        out.plan.requeue.merge(self.desired.requeue);
        WorkloadPlan { pulled: self.desired.pulled, ..out }
    }

    /// Returns what has been found, and a message for each node that will not get its images.
    fn investigate(&mut self) -> (CheckFinding, Vec<String>) {
        let DesiredPods { view, workload, now, .. } = self.desired;
        let finding = |finding| (finding, Vec::new());
        if let Some(cause) = &workload.unreadable {
            return finding(CheckFinding::Done(
                Reason::Unreadable,
                format!("Not checked, and admitted all the same: {cause}"),
            ));
        }
        if let Some(stale) = &view.kueue.stale {
            // Pulls that are under way go on, in case the cache recovers in time.
            self.desired.wanted.extend(view.pods_of(workload).map(|pod| pod.metadata.name.clone()));
            return finding(CheckFinding::Waiting(Reason::CacheStale, stale.cause.clone()));
        }
        if view.kueue.entries(workload, MULTI_KUEUE).next().is_some() {
            return finding(CheckFinding::Done(
                Reason::NoCandidates,
                "Not pulled: MultiKueue runs this on another cluster".to_owned(),
            ));
        }
        let scopes = match PodSetScope::reserved(view, workload) {
            Ok(scopes) => scopes,
            Err(CannotPull::Malformed(error)) => return finding(CheckFinding::Malformed(error.to_string())),
            Err(excess @ CannotPull::TooManyImages(_)) => {
                return finding(CheckFinding::Done(Reason::TooManyImages, format!("Not pulled: {excess}")));
            }
        };
        if view.kueue.entries(workload, PROVISIONING).any(|entry| entry.state != CheckState::Ready) {
            return finding(CheckFinding::Waiting(
                Reason::WaitingForNodes,
                "Waiting for the ProvisioningRequest's nodes".to_owned(),
            ));
        }
        let obstacle = match (self.settings.placement, self.check_progress.placeholders) {
            (Placement::Candidates, _) => None,
            (_, PlaceholderPhase::Abandoned) => Some("they did not work here".to_owned()),
            _ => match placeholders::obstacle(&self.desired, &scopes) {
                Some(obstacle) => Some(obstacle.to_owned()),
                None => match placeholders::place(&mut self.desired, &scopes, &self.settings, &mut self.check_progress)
                {
                    Ok(found) => return found,
                    Err(cause) => {
                        self.check_progress.placeholders = PlaceholderPhase::Abandoned;
                        self.desired.wanted.clear();
                        self.desired.creations =
                            events(view, workload, Reason::PodRefused, &format!("No placeholders: {cause}"));
                        // The next reconcile has room for helpers.
                        return finding(CheckFinding::Waiting(Reason::Pulling, format!("No placeholders: {cause}")));
                    }
                },
            },
        };
        let (mut finding, cold) = by_helpers(
            &mut self.desired,
            &Targets::of(view, workload, &scopes, &self.settings, Reach::AllCandidates, now),
        );
        if let (CheckFinding::Waiting(_, message) | CheckFinding::Done(_, message), Some(obstacle)) =
            (&mut finding, obstacle)
        {
            *message = format!("{message} (no placeholders: {obstacle})");
        }
        (finding, cold)
    }

    fn decide(&mut self, finding: CheckFinding) -> Answer {
        let answer = |state, images_ready, reason, message| Answer { state, images_ready, reason, message };
        // To evict this would stop the job that it resizes, or give up nodes that were bought for it.
        let provisioned = self
            .desired
            .view
            .kueue
            .entries(self.desired.workload, PROVISIONING)
            .map(|entry| entry.last_transition_time)
            .max();
        let must_pass = self.desired.workload.is_slice;
        match finding {
            CheckFinding::Done(
                reason @ (Reason::ImagesPresent | Reason::ImagesPulled | Reason::NothingToPull),
                message,
            ) => answer(CheckState::Ready, ConditionStatus::True, reason, message),
            CheckFinding::Done(reason, message) => answer(CheckState::Ready, ConditionStatus::False, reason, message),
            CheckFinding::Malformed(error) if must_pass => {
                answer(CheckState::Ready, ConditionStatus::False, Reason::MalformedImage, error)
            }
            CheckFinding::Malformed(error) => answer(
                CheckState::Rejected,
                ConditionStatus::False,
                Reason::MalformedImage,
                format!("{error}. Correct it and create the job again"),
            ),
            CheckFinding::Bad { image, fault } => {
                let cause = if fault.reason == Reason::PullDenied {
                    "access is denied, or it does not exist"
                } else {
                    "it is not in the registry"
                };
                self.bad_image(format!("Cannot pull {image}: {cause}"), must_pass)
            }
            CheckFinding::Waiting(Reason::WaitingForNodes, message) => {
                answer(CheckState::Pending, ConditionStatus::Unknown, Reason::WaitingForNodes, message)
            }
            CheckFinding::Waiting(Reason::CacheStale, cause) => self.wait_for_caches(&cause),
            CheckFinding::Waiting(reason, message) => {
                let timeout =
                    provisioned.map_or(self.settings.timeout, |_| self.settings.timeout.min(PROVISIONED_TIMEOUT));
                let deadline = timeout.after(self.reservation.since.max(provisioned.unwrap_or_default()));
                match self.desired.workload.images_ready() {
                    _ if self.desired.requeue.reached_or_requeue(deadline, self.desired.now) => {
                        self.timed_out(timeout, &message, must_pass || provisioned.is_some())
                    }
                    // The cause stays on show until a later try knows better.
                    Some(ours) if ours.because(Reason::BadImage) && self.check_progress.bad_since.is_some() => {
                        answer(CheckState::Pending, ConditionStatus::False, Reason::BadImage, ours.message.clone())
                    }
                    _ => answer(CheckState::Pending, ConditionStatus::Unknown, reason, message),
                }
            }
        }
    }

    /// The fault is not the workload's, and a retry would meet it again, so `onTimeout` does not apply.
    fn wait_for_caches(&mut self, cause: &str) -> Answer {
        let (timeout, reason) = (self.settings.timeout, Reason::CacheStale);
        if self.desired.requeue.reached_or_requeue(timeout.after(self.reservation.since), self.desired.now) {
            let message = format!("Not checked within {timeout}, and admitted all the same: Stowage {cause}");
            return Answer { state: CheckState::Ready, images_ready: ConditionStatus::False, reason, message };
        }
        let message = format!("Waiting for at most {timeout}: Stowage {cause}");
        Answer { state: CheckState::Pending, images_ready: ConditionStatus::Unknown, reason, message }
    }

    fn timed_out(&mut self, timeout: Duration, progress: &str, must_pass: bool) -> Answer {
        let pods = self.desired.view.pods_of(self.desired.workload);
        let problem =
            pods.filter_map(crate::pods::waiting_cause).next().map_or(String::new(), |cause| format!(". {cause}"));
        let retries = self.settings.on_timeout == OnTimeout::Retry
            && self.check_progress.timeouts < self.settings.max_retries
            && !must_pass;
        self.check_progress.timeouts += u32::from(retries);
        let (state, next) = match retries {
            true => (
                CheckState::Retry,
                format!("queued again ({} of {})", self.check_progress.timeouts, self.settings.max_retries),
            ),
            false => (CheckState::Ready, "admitted all the same".to_owned()),
        };
        Answer {
            state,
            images_ready: ConditionStatus::False,
            reason: Reason::Timeout,
            message: format!("Not ready after {timeout}, and {next}: {progress}{problem}"),
        }
    }

    fn bad_image(&mut self, cause: String, must_pass: bool) -> Answer {
        let now = self.desired.now;
        let deadline =
            self.settings.bad_image_grace.after(*self.check_progress.bad_since.get_or_insert(whole_seconds(now)));
        let rejects = self.settings.on_bad_image == OnBadImage::Reject;
        let answer = |state, reason, message| Answer { state, images_ready: ConditionStatus::False, reason, message };
        if must_pass || now >= deadline && !rejects {
            return answer(CheckState::Ready, Reason::BadImage, format!("{cause}. Admitted all the same"));
        }
        if now >= deadline {
            let Meta { name, namespace, .. } = &self.desired.workload.metadata;
            // Kueue does not queue a rejected workload again when it is reactivated, but it replaces a deleted one.
            let resume = format!("kubectl -n {namespace} delete workload {name}");
            return answer(
                CheckState::Rejected,
                Reason::Rejected,
                format!(
                    "{cause}. Create the job again with the right image; or push it, or add its pull secret, and run: {resume}"
                ),
            );
        }
        let end = if rejects { "rejected" } else { "admitted all the same" };
        let message =
            format!("{cause}. Push it, or correct the job or its pull secret, by {deadline}; then it is {end}");
        // From 0.15 Kueue would keep the quota through any delay that we asked for, so later tries are paced here.
        let is_paced = self.desired.view.kueue.version == Version::Beta2 && self.check_progress.tries > 0;
        let pause = FIRST_PAUSE.doubled(self.check_progress.tries.saturating_sub(1), LONGEST_HOLD);
        if is_paced && !self.desired.requeue.reached_or_requeue(pause.after(self.reservation.since), now) {
            self.desired.requeue.by(deadline);
            return answer(CheckState::Pending, Reason::BadImage, message);
        }
        self.check_progress.tries = self.check_progress.tries.saturating_add(1);
        answer(CheckState::Retry, Reason::BadImage, message)
    }

    /// Before 0.15 Kueue frees the quota first, and then waits.
    fn backoff(&self) -> Option<Timestamp> {
        let longest = Duration::seconds(self.check.spec.retry_delay_minutes.clamp(0, 1 << 20).cast_unsigned() * 60)
            .max(FIRST_PAUSE);
        let attempts = self.check_progress.tries.saturating_add(self.check_progress.timeouts);
        let time = FIRST_PAUSE.doubled(attempts.saturating_sub(1), longest).after(self.desired.now);
        let deadline = self
            .check_progress
            .bad_since
            .map(|since| self.settings.bad_image_grace.after(since))
            .filter(|time| *time > self.desired.now);
        (self.desired.view.kueue.version == Version::Beta1).then(|| whole_seconds(time.min(deadline.unwrap_or(time))))
    }
}
