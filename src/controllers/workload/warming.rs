//! Pulls for workloads that are next in their queue, before they hold any quota. Pure.
//!
//! A kubelet often pulls one image at a time and cannot cancel, so warming takes only nodes that are otherwise idle.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::check_progress::CheckProgress;
use super::helpers::{DesiredPods, PullProgress, WARMER, force_delete};
use super::report::{WorkloadPlan, WorkloadStatus, events};
use super::targets::{PodSetScope, Reach, Targets};
use super::view::View;
use crate::api::{CheckSettings, ConditionStatus, Reason};
use crate::kueue::{QueueHead, WorkloadPhase};
use crate::pods::{Pod, PullState, pull_states};

fn is_pulling(pod: &Pod) -> bool {
    pull_states(pod).is_ok_and(|states| states.iter().any(|(_, state)| *state == PullState::Pulling))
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
            if workload.phase != WorkloadPhase::Queued
                || !is_pulling(pod)
                || out.plan.requeue.reached_or_requeue(deadline, now)
            {
                out.plan.effects.extend(force_delete(pod));
            }
            plans.push(out);
        }
    }
    plans
}

fn warm(view: &View<'_>, head: &QueueHead<'_>, busy: &mut BTreeSet<String>, now: Timestamp) -> WorkloadPlan {
    let workload = head.workload;
    let (attempt_key, mut out) =
        (workload.metadata.generation.to_string(), WorkloadPlan::idle(view, &workload.metadata));
    let mut desired = DesiredPods::new(view, workload, &attempt_key, now);
    let current = workload.images_ready().filter(|ours| ours.observed_generation == Some(workload.metadata.generation));
    let has_begun = current.is_some_and(|ours| ours.because(Reason::Warming));
    let is_over = current.is_some_and(|ours| {
        [Reason::Warmed, Reason::WarmingFailed, Reason::Timeout].into_iter().any(|it| ours.because(it))
    });
    desired.busy_nodes = std::mem::take(busy);
    let state = if is_over { None } else { progress(&mut desired, head, has_begun) };
    *busy = std::mem::take(&mut desired.busy_nodes);
    if let Some((images_ready, reason, message)) = state {
        let check_progress = CheckProgress::of(workload);
        let old = WorkloadStatus::of(view, workload, &check_progress, now);
        let mut status = old.clone();
        if status.set_condition(workload, (images_ready, reason, &message), &check_progress, now) {
            out.plan.effects = events(view, workload, reason, &message);
        }
        out.plan.status = Some(status).filter(|status| *status != old);
        if reason != Reason::Warming {
            desired.wanted.clear();
        }
    }
    out.plan.effects.extend(desired.delete_unwanted(&[WARMER]));
    out.plan.effects.append(&mut desired.creations);
    out.plan.requeue = desired.requeue;
    WorkloadPlan { pulled: desired.pulled, ..out }
}

/// Returns what the `ImagesReady` condition is to say, unless there has been nothing to pull.
fn progress(
    desired: &mut DesiredPods<'_>,
    head: &QueueHead<'_>,
    has_begun: bool,
) -> Option<(ConditionStatus, Reason, String)> {
    let failed =
        |cause: String| Some((ConditionStatus::False, Reason::WarmingFailed, format!("Could not pull ahead: {cause}")));
    let scopes = match PodSetScope::queued(desired.view, head) {
        Ok(scopes) => scopes,
        Err(error) => return failed(error.to_string()),
    };
    let targets =
        Targets::of(desired.view, desired.workload, &scopes, &head.settings, Reach::AllCandidates, desired.now);
    let (mut open, mut problem) = (0, None);
    for pull in targets.pulls.iter().filter(|pull| !pull.node.disk_pressure) {
        let (node, before) = (&pull.node.name, desired.creations.len());
        let (progress, pod) = desired.want_pull(WARMER, pull);
        if desired.creations.len() > before {
            desired.busy_nodes.insert(node.clone());
        }
        let is_late = pod.is_some_and(|pod| {
            desired
                .requeue
                .reached_or_requeue(head.settings.timeout.after(pod.metadata.creation_timestamp), desired.now)
        });
        match progress {
            PullProgress::Warm => {}
            PullProgress::Bad(image, fault) => problem = Some(format!("{image} on {node}: {fault}")),
            PullProgress::Cold(fault) | PullProgress::Pulling(Some(fault)) => {
                problem = problem.or(Some(format!("{node}: {fault}")))
            }
            PullProgress::Pulling(None) if is_late => {
                problem = problem.or(Some(format!("{node} was not done within {}", head.settings.timeout)))
            }
            PullProgress::Pulling(None) | PullProgress::Unstarted | PullProgress::UnderRemoval => open += 1,
        }
    }
    match problem {
        _ if open > 0 => {
            Some((ConditionStatus::Unknown, Reason::Warming, "Pulling its images while it waits for quota".to_owned()))
        }
        Some(cause) => failed(cause),
        None => has_begun.then(|| {
            (ConditionStatus::True, Reason::Warmed, "Its images were pulled while it waited for quota".to_owned())
        }),
    }
}
