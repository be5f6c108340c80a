//! What we apply to a Workload's status, and the Events that go with it. Pure.

use jiff::Timestamp;
use serde::Serialize;

use super::View;
use super::check_progress::CheckProgress;
use super::helpers::owner_of;
use crate::api::{ConditionStatus, Conditions, Reason, text, whole_seconds};
use crate::cluster::{Effect, Subject};
use crate::kueue::{CONTROLLER_NAME, CheckEntry, CheckState, IMAGES_READY, Version, Workload};

/// All that we own: a field that is left out of an apply is removed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadStatus {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub admission_checks: Vec<CheckEntry>,
    pub conditions: Conditions,
    pub requeue_state: Option<RequeueState>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RequeueState {
    pub requeue_at: Timestamp,
}

impl WorkloadStatus {
    /// As it stands. Entries are ours only once we have answered a reservation.
    pub(super) fn of(view: &View<'_>, workload: &Workload, check_progress: &CheckProgress, now: Timestamp) -> Self {
        let entries = view.kueue.entries(workload, CONTROLLER_NAME).filter(|_| !check_progress.reservation.is_empty());
        let has_backed_off =
            view.kueue.version == Version::Beta1 && (check_progress.tries > 0 || check_progress.timeouts > 0);
        Self {
            admission_checks: entries.cloned().collect(),
            conditions: workload.ours.iter().map(|ours| (**ours).clone()).collect(),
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

    /// Returns whether that is news.
    pub(super) fn set_condition(
        &mut self,
        workload: &Workload,
        (truth, reason, message): (ConditionStatus, Reason, &str),
        check_progress: &CheckProgress,
        now: Timestamp,
    ) -> bool {
        let message = format!("{}{check_progress}", text::clip(message, 1500));
        self.conditions.set(IMAGES_READY, (truth, reason, &message), workload.metadata.generation, now)
    }
}

/// An Event on the Workload, and one on the user's own object, which is where the user looks.
pub(super) fn events(
    view: &View<'_>,
    workload: &Workload,
    warning: bool,
    reason: Reason,
    message: &str,
) -> Vec<Effect> {
    let objects = [view.kueue.version.workload().reference(&workload.metadata)]
        .into_iter()
        .chain(owner_of(view, workload).cloned());
    let subject = |object| Subject { namespace: workload.metadata.namespace.clone(), object };
    objects
        .map(|object| Effect::Event { about: subject(object), warning, reason, message: message.to_owned() })
        .collect()
}
