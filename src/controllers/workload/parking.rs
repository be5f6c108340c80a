//! A workload with a bad image waits deactivated, which is the only way to wait without quota in every Kueue. Pure.
//!
//! Each step is a status and then a patch, in two reconciles. The patch carries the resource version, so it never
//! undoes what someone else has done to the workload meanwhile.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::advice;
use super::check_progress::CheckProgress;
use super::children::Children;
use super::pulls::{Terms, progress_in_words};
use super::report::{FinalAnswer, WorkloadPlan, WorkloadStatus, events};
use super::targets::{CannotPull, PodSetScope, Reach, Targets};
use super::verdict::{CheckFinding, by_jobs};
use crate::api::{CheckSettings, ConditionStatus, Duration, OnBadImage, Reason, Target, whole_seconds};
use crate::cluster::Effect;
use crate::kueue::{CheckState, PARKED_ANNOTATION, QueueHead, WorkloadPhase};

const FIRST_PAUSE: Duration = Duration::seconds(10);
const LONGEST_PAUSE: Duration = Duration::seconds(120);
/// With no node to try an image on, a workload is queued again after this, since only its pods would bring one.
const WITHOUT_NODES: Duration = Duration::seconds(300);

/// Deactivates the workload, with the annotation that lets Stowage reactivate it.
pub fn park(target: &Target, now: Timestamp) -> Effect {
    patch(target, json!(whole_seconds(now)), false)
}

/// Takes the annotation away, and leaves the workload active or not.
pub fn release(target: &Target, is_active: bool) -> Effect {
    patch(target, Value::Null, is_active)
}

fn patch(target: &Target, annotation: Value, is_active: bool) -> Effect {
    let metadata = json!({"resourceVersion": target.resource_version, "annotations": {PARKED_ANNOTATION: annotation}});
    Effect::Patch(target.clone(), json!({"metadata": metadata, "spec": {"active": is_active}}))
}

/// What becomes of a parked workload.
enum Outcome {
    /// With what its condition is to say, if that has changed.
    Stay(Option<String>),
    Resume(String),
    Reject(String),
}

/// Tries the workload's images on one node, and reactivates or rejects it.
pub(super) fn plan(mut children: Children<'_>, parked: Timestamp, mut out: WorkloadPlan) -> WorkloadPlan {
    let Children { view, workload, now, .. } = children;
    let mut progress = CheckProgress::of(workload);
    let bad_since = progress.bad_since.unwrap_or(parked);
    let decided =
        workload.images_ready().filter(|ours| !ours.because(Reason::BadImage) && !ours.because(Reason::MalformedImage));
    if let Some(decided) = decided {
        out.plan.effects.push(release(&out.target, !decided.because(Reason::Rejected)));
        return out;
    }
    let outcome = match view.kueue.in_queue(workload) {
        // A change of mind in the middle of the eviction would leave Kueue's conditions at odds.
        _ if workload.phase == WorkloadPhase::Leaving || view.kueue.stale.is_some() => return out,
        Some(head) if workload.unreadable.is_none() => try_images(&mut children, &head, parked, bad_since),
        _ => Outcome::Resume("Queued again, since its images can no longer be checked".to_owned()),
    };
    let old = WorkloadStatus::of(view, workload, &progress, now);
    let condition = match outcome {
        Outcome::Stay(message) => message.map(|message| (ConditionStatus::False, Reason::BadImage, message)),
        Outcome::Resume(message) => Some((ConditionStatus::Unknown, Reason::Requeued, message)),
        Outcome::Reject(message) => {
            progress.forget_tries();
            let seconds = now.duration_since(bad_since).as_secs_f64();
            out.answer = Some(FinalAnswer { state: CheckState::Rejected, reason: Reason::Rejected, seconds });
            Some((ConditionStatus::False, Reason::Rejected, message))
        }
    };
    if let Some((images_ready, reason, message)) = condition {
        let mut status = old.clone();
        if reason != Reason::BadImage {
            status.answer(view, workload, CheckState::Pending, &message, now);
        }
        if status.set_condition(workload, (images_ready, reason, &message), &progress, now) {
            out.plan.effects.extend(events(view, workload, reason, &message));
        }
        out.plan.status = Some(status).filter(|status| *status != old);
    }
    out.plan.effects.extend(children.delete_unwanted_jobs(|_| false));
    out.plan.effects.append(&mut children.creations);
    out.plan.requeue.merge(children.requeue);
    WorkloadPlan { pulled: children.pulled, ..out }
}

fn try_images<'a>(
    children: &mut Children<'a>,
    head: &QueueHead<'a>,
    parked: Timestamp,
    bad_since: Timestamp,
) -> Outcome {
    let Children { view, workload, now, .. } = *children;
    let CheckSettings { bad_image_grace, on_bad_image, timeout, .. } = head.settings;
    let (kind, deadline) = (view.kueue.source_of(workload).kind, bad_image_grace.after(bad_since));
    let is_patient = kind.is_serving() && on_bad_image == OnBadImage::Reject;
    let is_overdue = !is_patient && children.requeue.reached_or_requeue(deadline, now);
    let still_bad = |cause: String| match on_bad_image {
        _ if !is_overdue => {
            Outcome::Stay(Some(format!("{cause}. {}", advice::while_parked(kind, on_bad_image, deadline))))
        }
        OnBadImage::Admit => Outcome::Resume(format!("{cause}. Queued all the same")),
        OnBadImage::Reject => {
            Outcome::Reject(format!("{cause}. {}", advice::after_rejection(kind, &workload.metadata)))
        }
    };
    let scopes = match PodSetScope::queued(view, head) {
        Ok(scopes) => scopes,
        Err(CannotPull::Malformed(error)) => return still_bad(error.to_string()),
        Err(excess) => return Outcome::Resume(format!("Queued again, unchecked: {excess}")),
    };
    // A failure stands for a pause that grows with the wait. The last try is made once the grace is over.
    let waited = Duration::seconds(now.duration_since(bad_since).as_secs().max(0).cast_unsigned() / 8);
    let pause = waited.clamp(FIRST_PAUSE, LONGEST_PAUSE);
    let has_grace = deadline > FIRST_PAUSE.after(bad_since);
    let since = if is_overdue && has_grace { deadline.max(pause.before(now)) } else { pause.before(now) };
    let targets = Targets::of(view, workload, &scopes, &head.settings, Reach::Trial, now);
    let terms = Terms { is_urgent: false, checks_access: true, since, node_timeout: timeout };
    let found = by_jobs(children, &scopes, &targets, terms, false);
    let last_end = children.wanted().filter_map(|it| it.job.status.as_ref()?.completion_time).max();
    if let Some(end) = last_end {
        children.requeue.by(Duration::seconds(1).after(pause.after(end)));
    }
    match found.finding {
        CheckFinding::Bad { image, fault } => still_bad(advice::cause(&image, &fault)),
        // With no node to try it on, the try that parked it after the grace was the last.
        CheckFinding::Done(Reason::NoCandidates, _) if is_overdue && parked >= deadline => {
            let said = workload.images_ready().map_or("", |it| &it.message);
            let advice = format!(". {}", advice::while_parked(kind, on_bad_image, deadline));
            still_bad(said.strip_suffix(&advice).unwrap_or(said).to_owned())
        }
        CheckFinding::Done(Reason::NoCandidates, _)
            if !children.requeue.reached_or_requeue(WITHOUT_NODES.after(parked), now) =>
        {
            Outcome::Stay(None)
        }
        CheckFinding::Done(Reason::NoCandidates, _) => {
            Outcome::Resume("Queued again, since no node can try its images".to_owned())
        }
        // A node's trouble or an outage says nothing of the image, and is no reason to reject.
        CheckFinding::Done(Reason::NodeLeftCold, _) | CheckFinding::Waiting(..)
            if last_end.is_some() && now >= deadline =>
        {
            Outcome::Resume("Queued again, since its images could not be tried".to_owned())
        }
        CheckFinding::Done(Reason::NodeLeftCold, _) => Outcome::Stay(None),
        CheckFinding::Done(..) => Outcome::Resume("Queued again, since its images can be pulled now".to_owned()),
        CheckFinding::Waiting(..) | CheckFinding::Malformed(_) => {
            let bytes = progress_in_words(children);
            Outcome::Stay((!bytes.is_empty()).then(|| format!("It resumes once one node has its images{bytes}")))
        }
    }
}
