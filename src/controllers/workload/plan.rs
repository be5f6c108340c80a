//! What one workload needs, by its standing: an answer, the reset of an old one, or its pods deleted. Pure.

use jiff::Timestamp;

use super::View;
use super::helpers::{Crew, WARMER, evict};
use super::memo::Memo;
use super::placeholders;
use super::report::Status;
use super::round::Round;
use crate::api::{Meta, Reason, Target, Truth};
use crate::cluster::{Plan, in_namespace};
use crate::image::Fingerprint;
use crate::kueue::{CONTROLLER_NAME, CheckState, Standing};

#[derive(Debug)]
pub struct WorkloadPlan {
    pub target: Target,
    pub plan: Plan<Status>,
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
    let planned = plan_by_standing(view, key, now);
    let Some(stale) = &view.kueue.stale else { return planned };
    let mut wake = planned.plan.wake;
    // A write carries the Workload's resource version, and a stale cache of Workloads would not learn the next one.
    // That leaves one write, which is saved for the answer.
    let may_write = !stale.includes_workloads || planned.answer.is_some();
    if wake.reached(stale.grace_end(), now) && may_write {
        return planned;
    }
    WorkloadPlan { plan: Plan { wake, ..Plan::default() }, answer: None, ..planned }
}

fn plan_by_standing(view: &View<'_>, key: &str, now: Timestamp) -> WorkloadPlan {
    let workload = view.kueue.workloads.get(key);
    let mut out = WorkloadPlan::idle(view, workload.map_or(&Meta::default(), |workload| &workload.metadata));
    // The garbage collector waits for all of a pod's owners, and the job may outlive its workload.
    let pods = in_namespace(view.pods, key.split('/').next().unwrap_or_default());
    let orphans =
        pods.filter(|pod| super::key_of_owner(pod).as_deref() == Some(key) && view.workload_of(pod).is_none());
    out.plan.actions.extend(orphans.filter_map(evict));
    let Some(workload) = workload else { return out };

    let entries: Vec<_> = view.kueue.entries(workload, CONTROLLER_NAME).collect();
    let check = entries.iter().map(|entry| &entry.name).min().and_then(|name| view.kueue.check(name, CONTROLLER_NAME));
    let memo = Memo::of(workload);
    let mut keeps_placeholders = false;
    match (workload.standing, &workload.reservation, check) {
        (Standing::Reserved, Some(reservation), Some(check)) => {
            let settings = view.kueue.settings(check);
            if memo.reservation != reservation.key || entries.iter().any(|entry| entry.state == CheckState::Pending) {
                let crew = Crew::new(view, workload, &reservation.key, now);
                return Round { crew, reservation, check, settings, memo }.plan(out);
            }
            // They hold the room while other checks are open.
            keeps_placeholders = entries[0].state == CheckState::Ready
                && !out.plan.wake.reached(settings.timeout.after(reservation.since), now);
        }
        (Standing::Admitted, ..) => {
            keeps_placeholders = placeholders::awaits_handover(view, workload, &mut out.plan.wake, now)
        }
        // Kueue does not always reset an answer when it takes the quota away, and would act on it next time.
        (Standing::Queued, None, Some(_)) if entries.iter().any(|entry| entry.state != CheckState::Pending) => {
            let mut status = Status::of(view, workload, &memo, now);
            status.answer(view, workload, CheckState::Pending, "Waiting for quota", now);
            if status.conditions.is_true(crate::kueue::IMAGES_READY) {
                status.explain(workload, (Truth::Unknown, Reason::Requeued, "The workload lost its quota"), &memo, now);
            }
            out.plan.status = Some(status);
        }
        _ => {}
    }
    let spare = view
        .pods_of(workload)
        .filter(|pod| pod.role() != WARMER && !(keeps_placeholders && pod.role() == placeholders::ROLE));
    out.plan.actions.extend(spare.filter_map(evict));
    out
}
