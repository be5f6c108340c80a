//! Pulls for workloads that are next in their queue, before they hold any quota. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::check_progress::CheckProgress;
use super::children::{Children, PullProgress};
use super::pulls::{Terms, is_urgent, progress_in_words, pull};
use super::report::{WorkloadPlan, WorkloadStatus, events};
use super::targets::{PodSetScope, Reach, Targets};
use super::view::View;
use crate::api::{ConditionStatus, Reason, RequesterKind};
use crate::kueue::{QueueHead, Workload, WorkloadPhase};

/// The plans for all queued workloads that are to be warmed, or that have a job left.
pub fn plan(view: &View<'_>, now: Timestamp) -> Vec<WorkloadPlan> {
    if view.kueue.stale.is_some() {
        return Vec::new();
    }
    let heads = view.kueue.heads();
    let requests = view.jobs.values().filter_map(|job| job.request()).filter(|it| it.kind == RequesterKind::Workload);
    let keys: BTreeSet<_> = requests.map(|request| request.key()).collect();
    let is_overtaken = |workload: &&Workload| {
        workload.phase == WorkloadPhase::Queued
            && heads.iter().all(|head| head.workload.metadata.uid != workload.metadata.uid)
    };
    let overtaken = keys.iter().filter_map(|key| Some(&**view.kueue.workloads.get(key)?)).filter(is_overtaken);
    let tidied = overtaken
        .map(|workload| finish(Children::new(view, workload, now), WorkloadPlan::idle(view, &workload.metadata)));
    heads.iter().map(|head| warm(view, head, now)).chain(tidied).collect()
}

/// A kubelet's pull would go on anyway, so a job that is no longer read may finish, unless it goes before others.
fn finish(mut children: Children<'_>, mut out: WorkloadPlan) -> WorkloadPlan {
    out.plan.effects.extend(children.delete_unwanted_jobs(|job| !is_urgent(job)));
    out.plan.effects.append(&mut children.creations);
    out.plan.requeue = children.requeue;
    WorkloadPlan { pulled: children.pulled, ..out }
}

fn warm<'a>(view: &'a View<'a>, head: &QueueHead<'a>, now: Timestamp) -> WorkloadPlan {
    let workload = head.workload;
    let (mut children, mut out) = (Children::new(view, workload, now), WorkloadPlan::idle(view, &workload.metadata));
    let current = workload.images_ready().filter(|ours| ours.observed_generation == Some(workload.metadata.generation));
    let is = |reason| current.is_some_and(|ours| ours.because(reason));
    // In a wide pool the choice of nodes follows the queue, so that is never over.
    let is_over = is(Reason::Warmed) || is(Reason::Timeout) || view.kueue.source_of(workload).is_missing;
    let has_begun = is(Reason::Warming) || is(Reason::PartlyWarmed);
    if let Some((images_ready, reason, message)) =
        (!is_over).then(|| progress(&mut children, head, has_begun)).flatten()
    {
        let check_progress = CheckProgress::of(workload);
        let old = WorkloadStatus::of(view, workload, &check_progress, now);
        let (mut status, with_bytes) = (old.clone(), format!("{message}{}", progress_in_words(&children)));
        if status.set_condition(workload, (images_ready, reason, &with_bytes), &check_progress, now) {
            out.plan.effects = events(view, workload, reason, &message);
        }
        out.plan.status = Some(status).filter(|status| *status != old);
    }
    finish(children, out)
}

/// Returns what the `ImagesReady` condition is to say, unless there has been nothing to pull.
fn progress<'a>(
    children: &mut Children<'a>,
    head: &QueueHead<'a>,
    has_begun: bool,
) -> Option<(ConditionStatus, Reason, String)> {
    let Children { view, workload, now, .. } = *children;
    let failed =
        |cause: String| Some((ConditionStatus::False, Reason::WarmingFailed, format!("Could not pull ahead: {cause}")));
    let scopes = match PodSetScope::queued(view, head) {
        Ok(scopes) => scopes,
        Err(error) => return failed(error.to_string()),
    };
    let mut targets = Targets::of(view, workload, &scopes, &head.settings, Reach::Candidates, now);
    targets.pulls.retain(|pull| !pull.node.disk_pressure);
    let began = workload.images_ready().filter(|_| has_begun).map_or(now, |ours| ours.last_transition_time);
    let terms = Terms { is_urgent: false, checks_access: false, since: began, node_timeout: head.settings.timeout };
    let (mut is_open, mut problems) = (false, Vec::new());
    for report in pull(children, &scopes, &targets.pulls, terms) {
        match report.progress {
            PullProgress::Warm => {}
            PullProgress::Bad { image, fault, .. } => {
                problems.insert(0, format!("{image} on {}: {fault}", report.node))
            }
            PullProgress::Cold(fault) | PullProgress::Pulling(Some(fault)) => {
                problems.push(format!("{}: {fault}", report.node))
            }
            PullProgress::Pulling(None)
            | PullProgress::Unstarted
            | PullProgress::UnderRemoval
            | PullProgress::CheckingAccess => is_open = true,
        }
    }
    match (problems.first(), targets.wide) {
        _ if is_open => {
            Some((ConditionStatus::Unknown, Reason::Warming, "Pulling its images while it waits for quota".to_owned()))
        }
        (Some(cause), _) => failed(cause.clone()),
        (None, Some(wide)) => {
            let message =
                format!("Its images are warm {}, chosen as the likeliest to have room first", wide.in_words(0));
            Some((ConditionStatus::False, Reason::PartlyWarmed, message))
        }
        (None, None) => has_begun.then(|| {
            (ConditionStatus::True, Reason::Warmed, "Its images were pulled while it waited for quota".to_owned())
        }),
    }
}
