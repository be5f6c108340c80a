//! The answer to Kueue for one reservation that has none yet. Pure.

use jiff::Timestamp;

use super::check_progress::{CheckProgress, PlaceholderPhase};
use super::children::Children;
use super::pulls::{Terms, progress_in_words};
use super::report::{FinalAnswer, RequeueState, WorkloadPlan, WorkloadStatus, events};
use super::targets::{CannotPull, PodSetScope, Reach, Targets};
use super::verdict::{CheckFinding, Findings, by_jobs};
use super::{advice, parking, placeholders};
use crate::api::{
    AdmissionCheck, CheckSettings, ConditionStatus, Duration, OnBadImage, OnTimeout, Placement, Reason, whole_seconds,
};
use crate::kueue::{CheckState, MULTI_KUEUE, OwnerKind, PROVISIONING, Reservation, Version};

const FIRST_PAUSE: Duration = Duration::seconds(10);
/// A Workload and its pods come through different watches. After this, its own copy of their specs has to do.
const PODS_WAIT: Duration = Duration::seconds(3);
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
    pub children: Children<'a>,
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
        let Children { view, workload, now, .. } = self.children;
        let old = WorkloadStatus::of(view, workload, &self.check_progress, now);
        let is_new_reservation = self.check_progress.reservation != self.reservation.key;
        if is_new_reservation {
            (self.check_progress.reservation, self.check_progress.placeholders) =
                (self.reservation.key.clone(), PlaceholderPhase::Unplaced);
        }
        let was = |reason| !is_new_reservation && workload.images_ready().is_some_and(|ours| ours.because(reason));
        let seconds = now.duration_since(self.reservation.since).as_secs_f64();
        let is_pending = old.admission_checks.iter().all(|entry| entry.state == CheckState::Pending);
        if was(Reason::BadImage) && is_pending {
            // The last reconcile has said why.
            out.plan.effects.push(parking::park(&out.target, now));
            out.answer = Some(FinalAnswer { state: CheckState::Retry, reason: Reason::BadImage, seconds });
            return out;
        }
        let Findings { finding, cold, delay } = self.investigate(was(Reason::Pulling));
        let holds_room =
            matches!(finding, CheckFinding::Done(..)) && self.check_progress.placeholders == PlaceholderPhase::Placing;
        let Answer { state, images_ready, reason, message } = self.decide(finding, delay);

        let mut status = old.clone();
        match state {
            CheckState::Ready | CheckState::Rejected => self.check_progress.forget_tries(),
            CheckState::Retry => status.requeue_state = self.backoff().map(|requeue_at| RequeueState { requeue_at }),
            CheckState::Pending => {}
        }
        // Kueue makes an Event of each new message in the check's entry, so only the condition has the bytes.
        status.answer(view, workload, state, &message, now);
        let bytes = if state == CheckState::Pending { progress_in_words(&self.children) } else { String::new() };
        let condition = (images_ready, reason, &*format!("{message}{bytes}"));
        let is_news = status.set_condition(workload, condition, &self.check_progress, now);
        if state == CheckState::Pending {
            out.plan.effects.extend(self.children.delete_unwanted_pods());
            out.plan.effects.extend(self.children.delete_unwanted_jobs(|_| false));
            out.plan.effects.append(&mut self.children.creations);
        } else {
            // Placeholders go first, unless they hold room: they may use up a ResourceQuota, which the real pods need.
            self.children.wanted_pods.retain(|_| holds_room);
            out.plan.before = self.children.delete_unwanted_pods();
            out.answer = Some(FinalAnswer { state, reason, seconds });
            out.plan.effects.extend(
                cold.iter().skip(1).take(5).flat_map(|node| events(view, workload, Reason::NodeLeftCold, node)),
            );
        }
        if is_news || is_new_reservation {
            out.plan.effects.extend(events(view, workload, reason, &message));
        }
        out.plan.status = Some(status).filter(|status| *status != old);
        out.plan.requeue.merge(self.children.requeue);
        WorkloadPlan { pulled: self.children.pulled, ..out }
    }

    /// `has_waited` says whether this reservation has waited for a pull.
    fn investigate(&mut self, has_waited: bool) -> Findings {
        let Children { view, workload, now, .. } = self.children;
        let finding = Findings::from;
        if let Some(cause) = &workload.unreadable {
            return finding(CheckFinding::Done(
                Reason::Unreadable,
                format!("Not checked, and admitted all the same: {cause}"),
            ));
        }
        if let Some(stale) = &view.kueue.stale {
            // Pulls that are under way go on, in case the cache recovers in time.
            self.children.wanted_pods.extend(view.pods_of(workload).map(|pod| pod.metadata.name.clone()));
            self.children.wanted_jobs.extend(view.jobs.keys().cloned());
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
            Err(excess) => {
                return finding(CheckFinding::Done(Reason::TooManyImages, format!("Not pulled: {excess}")));
            }
        };
        if view.kueue.entries(workload, PROVISIONING).any(|entry| entry.state != CheckState::Ready) {
            return finding(CheckFinding::Waiting(
                Reason::WaitingForNodes,
                "Waiting for the ProvisioningRequest's nodes".to_owned(),
            ));
        }
        if view.kueue.source_of(workload).is_missing
            && !self.children.requeue.reached_or_requeue(PODS_WAIT.after(self.reservation.since), now)
        {
            return finding(CheckFinding::Waiting(Reason::Waiting, "Reading its pods".to_owned()));
        }
        let terms = Terms {
            is_urgent: true,
            checks_access: true,
            since: self.reservation.since,
            node_timeout: self.settings.timeout,
        };
        let obstacle = match (self.settings.placement, self.check_progress.placeholders) {
            (Placement::Candidates, _) => None,
            (_, PlaceholderPhase::Abandoned) => Some("they did not work here".to_owned()),
            _ => match placeholders::obstacle(&self.children, &scopes) {
                Some(obstacle) => Some(obstacle.to_owned()),
                None => match placeholders::place(
                    &mut self.children,
                    &scopes,
                    &self.settings,
                    terms,
                    &mut self.check_progress,
                ) {
                    Ok(found) => return found,
                    Err(cause) => {
                        self.check_progress.placeholders = PlaceholderPhase::Abandoned;
                        self.children.wanted_pods.clear();
                        self.children.creations =
                            events(view, workload, Reason::PodRefused, &format!("No placeholders: {cause}"));
                        // The next reconcile has room for helpers.
                        return finding(CheckFinding::Waiting(Reason::Pulling, format!("No placeholders: {cause}")));
                    }
                },
            },
        };
        let targets = Targets::of(view, workload, &scopes, &self.settings, Reach::Candidates, now);
        let mut found = by_jobs(&mut self.children, &scopes, &targets, terms, has_waited);
        if let (CheckFinding::Waiting(_, message) | CheckFinding::Done(_, message), Some(obstacle)) =
            (&mut found.finding, obstacle)
        {
            *message = format!("{message} (no placeholders: {obstacle})");
        }
        found
    }

    fn decide(&mut self, finding: CheckFinding, delay: Option<String>) -> Answer {
        let answer = |state, images_ready, reason, message| Answer { state, images_ready, reason, message };
        // To evict this would stop the job that it resizes, or give up nodes that were bought for it.
        let provisioned = self
            .children
            .view
            .kueue
            .entries(self.children.workload, PROVISIONING)
            .map(|entry| entry.last_transition_time)
            .max();
        let must_pass = self.children.workload.is_slice;
        match finding {
            CheckFinding::Done(
                reason @ (Reason::ImagesPresent | Reason::ImagesPulled | Reason::NothingToPull),
                message,
            ) => answer(CheckState::Ready, ConditionStatus::True, reason, message),
            CheckFinding::Done(reason, message) => answer(CheckState::Ready, ConditionStatus::False, reason, message),
            CheckFinding::Malformed(error) if must_pass => {
                answer(CheckState::Ready, ConditionStatus::False, Reason::MalformedImage, error)
            }
            // A pod's image can be corrected in place, and Kueue never queues a rejected workload again.
            CheckFinding::Malformed(error) if self.owner_kind() != OwnerKind::Job => self.bad_image(error, false),
            CheckFinding::Malformed(error) => answer(
                CheckState::Rejected,
                ConditionStatus::False,
                Reason::MalformedImage,
                format!("{error}. Correct it and create the job again"),
            ),
            CheckFinding::Bad { image, fault } => self.bad_image(advice::cause(&image, &fault), must_pass),
            CheckFinding::Waiting(Reason::WaitingForNodes, message) => {
                answer(CheckState::Pending, ConditionStatus::Unknown, Reason::WaitingForNodes, message)
            }
            CheckFinding::Waiting(Reason::CacheStale, cause) => self.wait_for_caches(&cause),
            CheckFinding::Waiting(reason, message) => {
                let timeout =
                    provisioned.map_or(self.settings.timeout, |_| self.settings.timeout.min(PROVISIONED_TIMEOUT));
                let deadline = timeout.after(self.reservation.since.max(provisioned.unwrap_or_default()));
                if self.children.requeue.reached_or_requeue(deadline, self.children.now) {
                    self.timed_out(timeout, &message, delay, must_pass || provisioned.is_some())
                } else {
                    answer(CheckState::Pending, ConditionStatus::Unknown, reason, message)
                }
            }
        }
    }

    /// The fault is not the workload's, and a retry would meet it again, so `onTimeout` does not apply.
    fn wait_for_caches(&mut self, cause: &str) -> Answer {
        let (timeout, reason) = (self.settings.timeout, Reason::CacheStale);
        if self.children.requeue.reached_or_requeue(timeout.after(self.reservation.since), self.children.now) {
            let message = format!("Not checked within {timeout}, and admitted all the same: Stowage {cause}");
            return Answer { state: CheckState::Ready, images_ready: ConditionStatus::False, reason, message };
        }
        let message = format!("Waiting for at most {timeout}: Stowage {cause}");
        Answer { state: CheckState::Pending, images_ready: ConditionStatus::Unknown, reason, message }
    }

    fn timed_out(&mut self, timeout: Duration, progress: &str, delay: Option<String>, must_pass: bool) -> Answer {
        let problem = delay.map_or(String::new(), |cause| format!(". {cause}"));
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

    /// A `Pending` answer with this reason makes the next reconcile park the workload.
    fn bad_image(&mut self, cause: String, must_pass: bool) -> Answer {
        let (now, on_bad_image) = (self.children.now, self.settings.on_bad_image);
        let deadline =
            self.settings.bad_image_grace.after(*self.check_progress.bad_since.get_or_insert(whole_seconds(now)));
        let (state, next) = if must_pass || now >= deadline && on_bad_image == OnBadImage::Admit {
            (CheckState::Ready, "Admitted all the same".to_owned())
        } else {
            (CheckState::Pending, advice::while_parked(self.owner_kind(), on_bad_image, deadline))
        };
        Answer {
            state,
            images_ready: ConditionStatus::False,
            reason: Reason::BadImage,
            message: format!("{cause}. {next}"),
        }
    }

    fn owner_kind(&self) -> OwnerKind {
        self.children.view.kueue.source_of(self.children.workload).kind
    }

    /// Before 0.15 Kueue frees the quota first, and then waits. Later ones would keep it through the wait.
    fn backoff(&self) -> Option<Timestamp> {
        let longest = Duration::seconds(self.check.spec.retry_delay_minutes.clamp(0, 1 << 20).cast_unsigned() * 60)
            .max(FIRST_PAUSE);
        let time =
            FIRST_PAUSE.doubled(self.check_progress.timeouts.saturating_sub(1), longest).after(self.children.now);
        (self.children.view.kueue.version == Version::Beta1).then(|| whole_seconds(time))
    }
}
