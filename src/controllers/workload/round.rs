//! The answer to Kueue for one reservation that has none yet. Pure.

use jiff::Timestamp;

use super::helpers::{Crew, HELPER, WARMER};
use super::memo::{Gang, Memo};
use super::placeholders;
use super::plan::WorkloadPlan;
use super::report::{Requeue, Status, tell};
use super::targets::{Scope, Targets, Unservable};
use super::verdict::{Finding, by_helpers};
use crate::api::{
    AdmissionCheck, CheckSettings, Duration, Meta, OnBadImage, OnTimeout, Placement, Reason, Truth, whole_seconds,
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

pub struct Round<'a> {
    pub crew: Crew<'a>,
    pub reservation: &'a Reservation,
    pub check: &'a AdmissionCheck,
    pub settings: CheckSettings,
    pub memo: Memo,
}

struct Answer {
    state: CheckState,
    /// Whether the images are on the nodes.
    truth: Truth,
    reason: Reason,
    message: String,
}

impl Round<'_> {
    pub fn plan(mut self, mut out: WorkloadPlan) -> WorkloadPlan {
        let Crew { view, workload, now, .. } = self.crew;
        let old = Status::of(view, workload, &self.memo, now);
        let is_new_round = self.memo.reservation != self.reservation.key;
        if is_new_round {
            (self.memo.reservation, self.memo.gang) = (self.reservation.key.clone(), Gang::Unplaced);
        }
        let (finding, cold) = self.investigate();
        let holds_room = matches!(finding, Finding::Done(..)) && self.memo.gang == Gang::Placing;
        let Answer { state, truth, reason, message } = self.decide(finding);

        let mut status = old.clone();
        match state {
            CheckState::Ready | CheckState::Rejected => self.memo.settle(),
            CheckState::Retry => status.requeue_state = self.backoff().map(|requeue_at| Requeue { requeue_at }),
            CheckState::Pending => {}
        }
        status.answer(view, workload, state, &message, now);
        let is_news = status.explain(workload, (truth, reason, &message), &self.memo, now);
        let roles = [HELPER, placeholders::ROLE];
        if state == CheckState::Pending {
            out.plan.actions.extend(self.crew.dismiss(&roles));
            out.plan.actions.append(&mut self.crew.creations);
        } else {
            // Helpers go first: they may hold a ResourceQuota or a node's last slot, which the real pods need.
            self.crew.wanted.retain(|name| {
                holds_room && view.pods_of(workload).any(|pod| pod.metadata.name == *name && pod.role() != HELPER)
            });
            out.plan.before = self.crew.dismiss(&[HELPER, WARMER, placeholders::ROLE]);
            out.answer = Some((state, reason, now.duration_since(self.reservation.since).as_secs_f64()));
            out.plan.actions.extend(
                cold.iter().skip(1).take(5).flat_map(|node| tell(view, workload, true, Reason::NodeLeftCold, node)),
            );
        }
        if is_news || is_new_round && reason != Reason::BadImage {
            let is_trouble = matches!(
                reason,
                Reason::BadImage
                    | Reason::MalformedImage
                    | Reason::Rejected
                    | Reason::Timeout
                    | Reason::NodeLeftCold
                    | Reason::Unreadable
                    | Reason::CacheStale
            );
            out.plan.actions.extend(tell(view, workload, is_trouble, reason, &message));
        }
        out.plan.status = Some(status).filter(|status| *status != old);
        self.crew.wake.0.inspect(|time| out.plan.wake.by(*time));
        WorkloadPlan { pulled: self.crew.pulled, ..out }
    }

    fn investigate(&mut self) -> (Finding, Vec<String>) {
        let Crew { view, workload, now, .. } = self.crew;
        let finding = |finding| (finding, Vec::new());
        if let Some(cause) = &workload.unreadable {
            return finding(Finding::Done(
                Reason::Unreadable,
                format!("Not checked, and admitted all the same: {cause}"),
            ));
        }
        if let Some(stale) = &view.kueue.stale {
            // Pulls that are under way go on, in case the cache recovers in time.
            self.crew.wanted.extend(view.pods_of(workload).map(|pod| pod.metadata.name.clone()));
            return finding(Finding::Waiting(Reason::CacheStale, stale.cause.clone()));
        }
        if view.kueue.entries(workload, MULTI_KUEUE).next().is_some() {
            return finding(Finding::Done(
                Reason::NoCandidates,
                "Not pulled: MultiKueue runs this on another cluster".to_owned(),
            ));
        }
        let scopes = match Scope::reserved(view, workload) {
            Ok(scopes) => scopes,
            Err(Unservable::Malformed(error)) => return finding(Finding::Malformed(error.to_string())),
            Err(excess @ Unservable::TooManyImages(_)) => {
                return finding(Finding::Done(Reason::TooManyImages, format!("Not pulled: {excess}")));
            }
        };
        if view.kueue.entries(workload, PROVISIONING).any(|entry| entry.state != CheckState::Ready) {
            return finding(Finding::Waiting(
                Reason::WaitingForNodes,
                "Waiting for the ProvisioningRequest's nodes".to_owned(),
            ));
        }
        let obstacle = match (self.settings.placement, self.memo.gang) {
            (Placement::Candidates, _) => None,
            (_, Gang::Abandoned) => Some("they did not work here".to_owned()),
            _ => match placeholders::obstacle(&self.crew, &scopes) {
                Some(obstacle) => Some(obstacle.to_owned()),
                None => match placeholders::place(&mut self.crew, &scopes, &self.settings, &mut self.memo) {
                    Ok(found) => return found,
                    Err(cause) => {
                        self.memo.gang = Gang::Abandoned;
                        self.crew.wanted.clear();
                        self.crew.creations =
                            tell(view, workload, true, Reason::PodRefused, &format!("No placeholders: {cause}"));
                        // The next pass has room for helpers.
                        return finding(Finding::Waiting(Reason::Pulling, format!("No placeholders: {cause}")));
                    }
                },
            },
        };
        let (mut finding, cold) =
            by_helpers(&mut self.crew, &Targets::of(view, workload, &scopes, &self.settings, false, now));
        if let (Finding::Waiting(_, message) | Finding::Done(_, message), Some(obstacle)) = (&mut finding, obstacle) {
            *message = format!("{message} (no placeholders: {obstacle})");
        }
        (finding, cold)
    }

    fn decide(&mut self, finding: Finding) -> Answer {
        let answer = |state, truth, reason, message| Answer { state, truth, reason, message };
        // To evict this would stop the job that it resizes, or give up nodes that were bought for it.
        let provisioned = self
            .crew
            .view
            .kueue
            .entries(self.crew.workload, PROVISIONING)
            .map(|entry| entry.last_transition_time)
            .max();
        let must_pass = self.crew.workload.is_slice;
        match finding {
            Finding::Done(reason @ (Reason::ImagesPresent | Reason::ImagesPulled | Reason::NothingToPull), message) => {
                answer(CheckState::Ready, Truth::True, reason, message)
            }
            Finding::Done(reason, message) => answer(CheckState::Ready, Truth::False, reason, message),
            Finding::Malformed(error) if must_pass => {
                answer(CheckState::Ready, Truth::False, Reason::MalformedImage, error)
            }
            Finding::Malformed(error) => answer(
                CheckState::Rejected,
                Truth::False,
                Reason::MalformedImage,
                format!("{error}. Correct it and create the job again"),
            ),
            Finding::Bad { image, fault } => {
                let cause = if fault.reason == Reason::PullDenied {
                    "access is denied, or it does not exist"
                } else {
                    "it is not in the registry"
                };
                self.bad_image(format!("Cannot pull {image}: {cause}"), must_pass)
            }
            Finding::Waiting(Reason::WaitingForNodes, message) => {
                answer(CheckState::Pending, Truth::Unknown, Reason::WaitingForNodes, message)
            }
            Finding::Waiting(Reason::CacheStale, cause) => self.wait_for_caches(&cause),
            Finding::Waiting(reason, message) => {
                let timeout =
                    provisioned.map_or(self.settings.timeout, |_| self.settings.timeout.min(PROVISIONED_TIMEOUT));
                let deadline = timeout.after(self.reservation.since.max(provisioned.unwrap_or_default()));
                match &self.crew.workload.ours {
                    _ if self.crew.wake.reached(deadline, self.crew.now) => {
                        self.timed_out(timeout, &message, must_pass || provisioned.is_some())
                    }
                    // The cause stays on show until a later try knows better.
                    Some(ours) if ours.because(Reason::BadImage) && self.memo.bad_since.is_some() => {
                        let earlier = ours.message.rsplit_once(" [").map_or(&*ours.message, |parts| parts.0);
                        answer(CheckState::Pending, Truth::False, Reason::BadImage, earlier.to_owned())
                    }
                    _ => answer(CheckState::Pending, Truth::Unknown, reason, message),
                }
            }
        }
    }

    /// The fault is not the workload's, and a retry would meet it again, so `onTimeout` does not apply.
    fn wait_for_caches(&mut self, cause: &str) -> Answer {
        let (timeout, reason) = (self.settings.timeout, Reason::CacheStale);
        if self.crew.wake.reached(timeout.after(self.reservation.since), self.crew.now) {
            let message = format!("Not checked within {timeout}, and admitted all the same: Stowage {cause}");
            return Answer { state: CheckState::Ready, truth: Truth::False, reason, message };
        }
        let message = format!("Waiting for at most {timeout}: Stowage {cause}");
        Answer { state: CheckState::Pending, truth: Truth::Unknown, reason, message }
    }

    fn timed_out(&mut self, timeout: Duration, progress: &str, must_pass: bool) -> Answer {
        let pods = self.crew.view.pods_of(self.crew.workload);
        let trouble = pods.filter_map(crate::pods::holdup).next().map_or(String::new(), |cause| format!(". {cause}"));
        let retries = self.settings.on_timeout == OnTimeout::Retry
            && self.memo.timeouts < self.settings.max_retries
            && !must_pass;
        self.memo.timeouts += u32::from(retries);
        let (state, next) = match retries {
            true => {
                (CheckState::Retry, format!("queued again ({} of {})", self.memo.timeouts, self.settings.max_retries))
            }
            false => (CheckState::Ready, "admitted all the same".to_owned()),
        };
        Answer {
            state,
            truth: Truth::False,
            reason: Reason::Timeout,
            message: format!("Not ready after {timeout}, and {next}: {progress}{trouble}"),
        }
    }

    fn bad_image(&mut self, cause: String, must_pass: bool) -> Answer {
        let now = self.crew.now;
        let deadline = self.settings.bad_image_grace.after(*self.memo.bad_since.get_or_insert(whole_seconds(now)));
        let rejects = self.settings.on_bad_image == OnBadImage::Reject;
        let answer = |state, reason, message| Answer { state, truth: Truth::False, reason, message };
        if must_pass || now >= deadline && !rejects {
            return answer(CheckState::Ready, Reason::BadImage, format!("{cause}. Admitted all the same"));
        }
        if now >= deadline {
            let Meta { name, namespace, .. } = &self.crew.workload.metadata;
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
        let is_paced = self.crew.view.kueue.version == Version::Beta2 && self.memo.tries > 0;
        let pause = FIRST_PAUSE.doubled(self.memo.tries.saturating_sub(1), LONGEST_HOLD);
        if is_paced && !self.crew.wake.reached(pause.after(self.reservation.since), now) {
            self.crew.wake.by(deadline);
            return answer(CheckState::Pending, Reason::BadImage, message);
        }
        self.memo.tries = self.memo.tries.saturating_add(1);
        answer(CheckState::Retry, Reason::BadImage, message)
    }

    /// Before 0.15 Kueue frees the quota first, and then waits.
    fn backoff(&self) -> Option<Timestamp> {
        let longest = Duration::seconds(self.check.spec.retry_delay_minutes.clamp(0, 1 << 20).cast_unsigned() * 60)
            .max(FIRST_PAUSE);
        let attempts = self.memo.tries.saturating_add(self.memo.timeouts);
        let time = FIRST_PAUSE.doubled(attempts.saturating_sub(1), longest).after(self.crew.now);
        let deadline = self
            .memo
            .bad_since
            .map(|since| self.settings.bad_image_grace.after(since))
            .filter(|time| *time > self.crew.now);
        (self.crew.view.kueue.version == Version::Beta1).then(|| whole_seconds(time.min(deadline.unwrap_or(time))))
    }
}
