//! What one workload needs, by its standing: an answer, the reset of an old one, or its pods deleted. Pure.

use jiff::Timestamp;

use super::View;
use super::check_progress::CheckProgress;
use super::helpers::{DesiredPods, WARMER, force_delete};
use super::placeholders;
use super::report::WorkloadStatus;
use super::reservation::ReservationCheck;
use crate::api::{ConditionStatus, Meta, Reason, Target};
use crate::cluster::{Plan, in_namespace};
use crate::image::Fingerprint;
use crate::kueue::{CONTROLLER_NAME, CheckState, WorkloadPhase};

#[derive(Debug)]
pub struct WorkloadPlan {
    pub target: Target,
    pub plan: Plan<WorkloadStatus>,
    /// The UIDs of nodes, and images that they have just been seen to have.
    pub pulled: Vec<(String, Fingerprint)>,
    /// A final answer, with the seconds that it took.
    pub answer: Option<(CheckState, Reason, f64)>,
}

impl WorkloadPlan {
    pub(super) fn idle(view: &View<'_>, meta: &Meta) -> Self {
        Self {
            target: view.kueue.version.workload().target(meta),
            plan: Plan::default(),
            pulled: Vec::new(),
            answer: None,
        }
    }
}

pub fn plan(view: &View<'_>, key: &str, now: Timestamp) -> WorkloadPlan {
    let planned = plan_by_phase(view, key, now);
    let Some(stale) = &view.kueue.stale else { return planned };
    let mut requeue = planned.plan.requeue;
    // A write carries the Workload's resource version, and a stale cache of Workloads would not learn the next one.
    // That leaves one write, which is saved for the answer.
    let may_write = !stale.includes_workloads || planned.answer.is_some();
    if requeue.reached_or_requeue(stale.grace_end(), now) && may_write {
        return planned;
    }
    WorkloadPlan { plan: Plan { requeue, ..Plan::default() }, answer: None, ..planned }
}

fn plan_by_phase(view: &View<'_>, key: &str, now: Timestamp) -> WorkloadPlan {
    let workload = view.kueue.workloads.get(key);
    let mut out = WorkloadPlan::idle(view, workload.map_or(&Meta::default(), |workload| &workload.metadata));
    // The garbage collector waits for all of a pod's owners, and the job may outlive its workload.
    let pods = in_namespace(view.pods, key.split('/').next().unwrap_or_default());
    let orphans =
        pods.filter(|pod| super::key_of_owner(pod).as_deref() == Some(key) && view.workload_of(pod).is_none());
    out.plan.effects.extend(orphans.filter_map(force_delete));
    let Some(workload) = workload else { return out };

    let entries: Vec<_> = view.kueue.entries(workload, CONTROLLER_NAME).collect();
    let check = entries.iter().map(|entry| &entry.name).min().and_then(|name| view.kueue.check(name, CONTROLLER_NAME));
    let check_progress = CheckProgress::of(workload);
    let mut keeps_placeholders = false;
    match (workload.phase, &workload.reservation, check) {
        (WorkloadPhase::Reserved, Some(reservation), Some(check)) => {
            let settings = view.kueue.settings(check);
            if check_progress.reservation != reservation.key
                || entries.iter().any(|entry| entry.state == CheckState::Pending)
            {
                let desired = DesiredPods::new(view, workload, &reservation.key, now);
                return ReservationCheck { desired, reservation, check, settings, check_progress }.plan(out);
            }
            // They hold the room while other checks are open.
            keeps_placeholders = entries[0].state == CheckState::Ready
                && !out.plan.requeue.reached_or_requeue(settings.timeout.after(reservation.since), now);
        }
        (WorkloadPhase::Admitted, ..) => {
            keeps_placeholders = placeholders::awaits_handover(view, workload, &mut out.plan.requeue, now)
        }
        // Kueue does not always reset an answer when it takes the quota away, and would act on it next time.
        (WorkloadPhase::Queued, None, Some(_)) if entries.iter().any(|entry| entry.state != CheckState::Pending) => {
            let mut status = WorkloadStatus::of(view, workload, &check_progress, now);
            status.answer(view, workload, CheckState::Pending, "Waiting for quota", now);
            if status.conditions.is_true(crate::kueue::IMAGES_READY) {
                status.set_condition(
                    workload,
                    (ConditionStatus::Unknown, Reason::Requeued, "The workload lost its quota"),
                    &check_progress,
                    now,
                );
            }
            out.plan.status = Some(status);
        }
        _ => {}
    }
    let spare = view
        .pods_of(workload)
        .filter(|pod| pod.role() != WARMER && !(keeps_placeholders && pod.role() == placeholders::ROLE));
    out.plan.effects.extend(spare.filter_map(force_delete));
    out
}
