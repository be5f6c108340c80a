//! What one workload needs, by its phase: an answer, the reset of an old one, a trial, or its children deleted. Pure.

use std::sync::Arc;

use jiff::Timestamp;

use super::check_progress::CheckProgress;
use super::children::{Children, delete_job, force_delete};
use super::report::{WorkloadPlan, WorkloadStatus};
use super::reservation::ReservationCheck;
use super::triggers::WARMING;
use super::view::{View, key_of_owner};
use super::{parking, placeholders, warming};
use crate::api::{ConditionStatus, Meta, Reason, RequesterKind};
use crate::cluster::{Plan, in_namespace};
use crate::kueue::{CONTROLLER_NAME, CheckState, Parking, Workload, WorkloadPhase};
use crate::tenants::RequestedJob;

/// The plans for one key.
pub fn plan_key(view: &View<'_>, key: &str, now: Timestamp) -> Vec<WorkloadPlan> {
    if key == WARMING { warming::plan(view, now) } else { vec![plan(view, key, now)] }
}

/// The workloads whose `plans` rest on templates that no dry run has shown as pods. Those plans are not to be applied.
pub fn awaiting_dry_runs(view: &View<'_>, key: &str, plans: &[WorkloadPlan], now: Timestamp) -> Vec<Arc<Workload>> {
    let kueue = view.kueue;
    let reads_images = |workload: &Workload| {
        let awaits_answer = || kueue.entries(workload, CONTROLLER_NAME).any(|entry| entry.state == CheckState::Pending);
        key == WARMING || workload.parking.is_some() || workload.phase == WorkloadPhase::Reserved && awaits_answer()
    };
    let planned =
        plans.iter().filter_map(|it| kueue.workloads.get(&format!("{}/{}", it.target.namespace, it.target.name)));
    let unknown = planned.filter(|it| kueue.stale.is_none() && reads_images(it) && kueue.needs_dry_run(it, now));
    unknown.cloned().collect()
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
    let namespace = key.split('/').next().unwrap_or_default();
    let pods = in_namespace(view.pods, namespace);
    let orphans = pods.filter(|pod| key_of_owner(pod).as_deref() == Some(key) && view.workload_of(pod).is_none());
    out.plan.effects.extend(orphans.filter_map(force_delete));
    for job in RequestedJob::all(view.jobs, RequesterKind::Workload, namespace) {
        if job.request.key() == key && workload.is_none_or(|workload| workload.metadata.uid != job.request.uid) {
            out.plan.effects.extend(delete_job(&job, &mut out.plan.requeue, now));
        }
    }
    let Some(workload) = workload else { return out };
    let mut children = Children::new(view, workload, now);
    match workload.parking {
        Some(Parking::Since(parked)) => {
            out.plan.effects.extend(children.delete_unwanted_pods());
            return parking::plan(children, parked, out);
        }
        Some(Parking::Overruled) => {
            out.plan.effects.push(parking::release(&out.target, true));
            return out;
        }
        None => {}
    }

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
                return ReservationCheck { children, reservation, check, settings, check_progress }.plan(out);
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
    let spare = view.pods_of(workload).filter(|_| !keeps_placeholders);
    out.plan.effects.extend(spare.filter_map(force_delete));
    // Warming looks after the jobs of a queued workload.
    if workload.phase != WorkloadPhase::Queued {
        out.plan.effects.extend(children.delete_unwanted_jobs(|_| false));
        out.plan.requeue.merge(children.requeue);
    }
    out
}
