//! What we apply to a Workload's status, and the Events that go with it. Pure.

use jiff::Timestamp;
use serde::Serialize;

use super::check_progress::CheckProgress;
use super::presence::PulledImage;
use super::view::View;
use crate::api::{ConditionStatus, Conditions, Meta, Reason, Target, text, whole_seconds};
use crate::cluster::{Effect, Plan, Subject};
use crate::kueue::{CHECK_PROGRESS, CONTROLLER_NAME, CheckEntry, CheckState, IMAGES_READY, Version, Workload};

/// What one reconcile has decided for one workload.
#[derive(Debug)]
pub struct WorkloadPlan {
    pub target: Target,
    pub plan: Plan<WorkloadStatus>,
    pub pulled: Vec<PulledImage>,
    pub answer: Option<FinalAnswer>,
}

/// An answer other than `Pending`, for the metrics. Parking counts as `Retry`, since it too gives the quota back.
#[derive(Clone, Copy, Debug)]
pub struct FinalAnswer {
    pub state: CheckState,
    pub reason: Reason,
    /// Since the workload got its quota.
    pub seconds: f64,
}

impl WorkloadPlan {
    pub(super) fn idle(view: &View<'_>, meta: &Meta) -> Self {
        let target = view.kueue.version.workload().target(meta);
        Self { target, plan: Plan::default(), pulled: Vec::new(), answer: None }
    }
}

/// All that Stowage owns of a Workload's status. A field that is left out of an apply is removed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadStatus {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub admission_checks: Vec<CheckEntry>,
    pub conditions: Conditions,
    pub requeue_state: Option<RequeueState>,
}

/// Asks a Kueue before 0.15 to keep the workload out of its queue until then.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RequeueState {
    pub requeue_at: Timestamp,
}

impl WorkloadStatus {
    /// What Stowage owns of it now. That includes the check's entries only once it has answered a reservation.
    pub(super) fn of(view: &View<'_>, workload: &Workload, check_progress: &CheckProgress, now: Timestamp) -> Self {
        let entries = view.kueue.entries(workload, CONTROLLER_NAME).filter(|_| !check_progress.reservation.is_empty());
        let has_backed_off = view.kueue.version == Version::Beta1 && check_progress.timeouts > 0;
        Self {
            admission_checks: entries.cloned().collect(),
            conditions: workload
                .ours
                .iter()
                .flat_map(|ours| [ours.images_ready.clone(), ours.check_progress.clone()])
                .collect(),
            requeue_state: workload
                .requeue_at
                .filter(|time| has_backed_off && *time > now)
                .map(|requeue_at| RequeueState { requeue_at }),
        }
    }

    pub(super) fn answer(
        &mut self,
        view: &View<'_>,
        workload: &Workload,
        state: CheckState,
        message: &str,
        now: Timestamp,
    ) {
        let entry = |old: &CheckEntry| CheckEntry {
            state,
            message: text::clip(message, 1000),
            last_transition_time: if old.state == state { old.last_transition_time } else { whole_seconds(now) },
            ..old.clone()
        };
        self.admission_checks = view.kueue.entries(workload, CONTROLLER_NAME).map(entry).collect();
    }

    /// Sets both of Stowage's conditions. Returns whether the status or the reason that users read has changed.
    pub(super) fn set_condition(
        &mut self,
        workload: &Workload,
        (images_ready, reason, message): (ConditionStatus, Reason, &str),
        check_progress: &CheckProgress,
        now: Timestamp,
    ) -> bool {
        let generation = workload.metadata.generation;
        let is_news =
            self.conditions.set(IMAGES_READY, (images_ready, reason, &text::clip(message, 1500)), generation, now);
        self.conditions.set(CHECK_PROGRESS, (true, Reason::Recorded, &check_progress.to_string()), generation, now);
        is_news
    }
}

/// An Event on the Workload, and one on the user's own object, which is where the user looks.
pub(super) fn events(view: &View<'_>, workload: &Workload, reason: Reason, message: &str) -> Vec<Effect> {
    use Reason::*;
    let warning = matches!(
        reason,
        BadImage
            | MalformedImage
            | Rejected
            | Timeout
            | NodeLeftCold
            | Unreadable
            | CacheStale
            | PodRefused
            | WarmingFailed
    );
    let itself = view.kueue.version.workload().reference(&workload.metadata);
    let event = |object| {
        let about = Subject { namespace: workload.metadata.namespace.clone(), object };
        Effect::Event { about, warning, reason, message: message.to_owned() }
    };
    [itself].into_iter().chain(view.kueue.owner_of(workload).cloned()).map(event).collect()
}
