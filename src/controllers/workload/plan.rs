//! What one workload needs, by its phase: an answer, the reset of an old one, or its pods deleted. Pure.

use jiff::Timestamp;

use super::check_progress::CheckProgress;
use super::helpers::{DesiredPods, WARMER, force_delete};
use super::placeholders;
use super::report::{WorkloadPlan, WorkloadStatus};
use super::reservation::ReservationCheck;
use super::triggers::{WARMING, asker};
use super::view::{View, key_of_owner};
use super::warming;
use crate::api::{ConditionStatus, Meta, Reason, Target};
use crate::cluster::{Plan, SlotRequest, in_namespace};
use crate::kueue::{CONTROLLER_NAME, CheckState, WorkloadPhase};
use crate::limits::Slots;

/// The plans for one key, less the pods that have to wait for a slot.
pub fn plan_key(view: &View<'_>, key: &str, slots: &mut Slots, now: Timestamp) -> Vec<WorkloadPlan> {
    let mut plans = if key == WARMING { warming::plan(view, now) } else { vec![plan(view, key, now)] };
    let waiting_since = |target: &Target| {
        let workload = view.kueue.workloads.get(&format!("{}/{}", target.namespace, target.name))?;
        Some(workload.reservation.as_ref().map_or(workload.queued_since, |reservation| reservation.since))
    };
    let timed = plans.iter_mut().map(|it| (&mut it.plan, waiting_since(&it.target).unwrap_or(now))).collect();
    SlotRequest { asker: &asker(key), pods: view.pods, settings: view.settings, now }.hold_back(slots, timed);
    plans
}

/// The plan for the workload with this key, which may be gone.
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
    let orphans = pods.filter(|pod| key_of_owner(pod).as_deref() == Some(key) && view.workload_of(pod).is_none());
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
