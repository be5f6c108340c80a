//! Pulls for workloads that are next in their queue, before they hold any quota. Pure.
//!
//! A kubelet often pulls one image at a time and cannot cancel, so warming takes only nodes that are otherwise idle.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::View;
use super::helpers::{Crew, Progress, WARMER, evict};
use super::memo::Memo;
use super::plan::WorkloadPlan;
use super::report::{Status, tell};
use super::targets::{Scope, Targets};
use crate::api::{CheckSettings, Reason, Truth};
use crate::kueue::{Head, Standing};
use crate::pods::{Pod, PullState, pull_states};

fn is_pulling(pod: &Pod) -> bool {
    pull_states(pod).is_ok_and(|states| states.iter().any(|state| state.1 == PullState::Pulling))
}

pub fn plan(view: &View<'_>, now: Timestamp) -> Vec<WorkloadPlan> {
    if view.kueue.stale.is_some() {
        return Vec::new();
    }
    let tenants: Vec<_> = view.pods.values().filter_map(|pod| Some((&**pod, view.workload_of(pod)?))).collect();
    let mut busy: BTreeSet<_> =
        tenants.iter().filter(|(pod, _)| is_pulling(pod)).map(|(pod, _)| pod.node.clone()).collect();
    let heads = view.kueue.heads();
    let mut plans: Vec<_> = heads.iter().map(|head| warm(view, head, &mut busy, now)).collect();
    for (pod, workload) in tenants.into_iter().filter(|(pod, _)| pod.role() == WARMER) {
        if heads.iter().all(|head| head.workload.metadata.uid != workload.metadata.uid) {
            // One that was overtaken finishes its pull, which would go on anyway, so that its node still counts as busy.
            let mut out = WorkloadPlan::idle(view, &workload.metadata);
            let deadline = CheckSettings::default().timeout.after(pod.metadata.creation_timestamp);
            if workload.standing != Standing::Queued || !is_pulling(pod) || out.plan.wake.reached(deadline, now) {
                out.plan.actions.extend(evict(pod));
            }
            plans.push(out);
        }
    }
    plans
}

fn warm(view: &View<'_>, head: &Head<'_>, busy: &mut BTreeSet<String>, now: Timestamp) -> WorkloadPlan {
    let workload = head.workload;
    let (round, mut out) = (workload.metadata.generation.to_string(), WorkloadPlan::idle(view, &workload.metadata));
    let mut crew = Crew::new(view, workload, &round, now);
    let current = workload.ours.as_ref().filter(|ours| ours.observed_generation == Some(workload.metadata.generation));
    let has_begun = current.is_some_and(|ours| ours.because(Reason::Warming));
    let is_over = current.is_some_and(|ours| {
        [Reason::Warmed, Reason::WarmingFailed, Reason::Timeout].into_iter().any(|it| ours.because(it))
    });
    let state = if is_over { None } else { progress(&mut crew, head, busy, has_begun) };
    if let Some((truth, reason, message)) = state {
        let memo = Memo::of(workload);
        let old = Status::of(view, workload, &memo, now);
        let mut status = old.clone();
        if status.explain(workload, (truth, reason, &message), &memo, now) {
            out.plan.actions = tell(view, workload, reason == Reason::WarmingFailed, reason, &message);
        }
        out.plan.status = Some(status).filter(|status| *status != old);
        if reason != Reason::Warming {
            crew.wanted.clear();
        }
    }
    out.plan.actions.extend(crew.dismiss(&[WARMER]));
    out.plan.actions.append(&mut crew.creations);
    out.plan.wake = crew.wake;
    WorkloadPlan { pulled: crew.pulled, ..out }
}

/// The condition to show, unless there has been nothing to do.
fn progress(
    crew: &mut Crew<'_>,
    head: &Head<'_>,
    busy: &mut BTreeSet<String>,
    has_begun: bool,
) -> Option<(Truth, Reason, String)> {
    let failed = |cause: String| Some((Truth::False, Reason::WarmingFailed, format!("Could not pull ahead: {cause}")));
    let scopes = match Scope::queued(crew.view, head) {
        Ok(scopes) => scopes,
        Err(error) => return failed(error.to_string()),
    };
    let targets = Targets::of(crew.view, crew.workload, &scopes, &head.settings, false, crew.now);
    let (mut open, mut trouble) = (0, None);
    for errand in targets.errands.iter().filter(|errand| !errand.node.disk_pressure) {
        let (node, before) = (&errand.node.name, crew.creations.len());
        let (progress, pod) = crew.run(WARMER, errand, !busy.contains(node));
        busy.extend((crew.creations.len() > before).then(|| node.clone()));
        let is_late = pod.is_some_and(|pod| {
            crew.wake.reached(head.settings.timeout.after(pod.metadata.creation_timestamp), crew.now)
        });
        match progress {
            Progress::Warm => {}
            Progress::Bad(image, fault) => trouble = Some(format!("{image} on {node}: {fault}")),
            Progress::Cold(fault) | Progress::Pulling(Some(fault)) => {
                trouble = trouble.or(Some(format!("{node}: {fault}")))
            }
            Progress::Pulling(None) if is_late => {
                trouble = trouble.or(Some(format!("{node} was not done within {}", head.settings.timeout)))
            }
            Progress::Pulling(None) | Progress::Unstarted | Progress::UnderRemoval => open += 1,
        }
    }
    match trouble {
        _ if open > 0 => {
            Some((Truth::Unknown, Reason::Warming, "Pulling its images while it waits for quota".to_owned()))
        }
        Some(cause) => failed(cause),
        None => has_begun
            .then(|| (Truth::True, Reason::Warmed, "Its images were pulled while it waited for quota".to_owned())),
    }
}
