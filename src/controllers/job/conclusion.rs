//! A job's phase, conditions and columns, which follow from its counts. Pure.

use jiff::Timestamp;

use super::results::Results;
use super::view::View;
use crate::api::{
    Columns, Duration, ImageJob, ImageJobSpec, ImageJobStatus, Mode, Phase, Problem, PullRow, Reason, text,
};
use crate::cluster::Effect;
use crate::cluster::metrics::JobEnd;
use crate::protect;

const PROGRESSING: &str = "Progressing";
const COMPLETE: &str = "Complete";
const FAILED: &str = "Failed";

/// The part of a status that Stowage applies.
pub fn without_others_conditions(status: ImageJobStatus) -> ImageJobStatus {
    ImageJobStatus { conditions: status.conditions.only(&[PROGRESSING, COMPLETE, FAILED]), ..status }
}

/// Ends a job whose nodes have all been counted.
pub fn finish(&View { job, jobs, .. }: &View<'_>, results: &mut Results, now: Timestamp) {
    let (reason, message) = outcome(&job.effective_spec(), results);
    let (status, is_complete) = (&mut results.status, reason == Reason::Completed);
    for (kind, holds) in [(PROGRESSING, false), (COMPLETE, is_complete), (FAILED, !is_complete)] {
        status.conditions.set(kind, (holds, reason, &message), job.metadata.generation, now);
    }
    status.phase = if is_complete { Phase::Completed } else { Phase::Failed };
    (status.active, status.completion_time) = (0, Some(protect::completion_time(job, jobs, now)));
    let seconds = now.duration_since(status.start_time.unwrap_or(now)).as_secs_f64();
    results.metrics.end =
        Some(JobEnd { phase: status.phase, seconds, succeeded: status.succeeded, failed: status.failed });
    let event = if is_complete { Effect::notice } else { Effect::warning };
    results.effects.push(event(&results.target, reason, message));
}

fn outcome(spec: &ImageJobSpec, Results { status, progress, .. }: &Results) -> (Reason, String) {
    let ImageJobStatus { desired, succeeded, failed, skipped, .. } = *status;
    let needed = i128::from(spec.success_percent);
    let counts = format!("{succeeded} of {desired} nodes succeeded, {failed} failed, {skipped} skipped");
    let first = |problems: &[Problem]| problems.first().map_or(String::new(), |problem| format!(". {problem}"));
    if let Some(fault) = &progress.scanner_fault {
        return (Reason::ScannerFailed, format!("{counts}. {fault}"));
    }
    if let Some(image) = progress.bad_image.and_then(|index| spec.pulling.pull.get(index)) {
        let cause = status.failures.iter().position(|problem| problem.image == image.as_str()).unwrap_or(0);
        return (Reason::BadImage, format!("Given up on all nodes{}", first(&status.failures[cause..])));
    }
    if desired == 0 && needed > 0 {
        return (Reason::NoNodes, "No node matches".to_owned());
    }
    if skipped == desired && !spec.pulling.pull.is_empty() && needed > 0 {
        return (Reason::NoNodes, format!("Every matching node was skipped{}", first(&status.skips)));
    }
    if i128::from(succeeded) * 100 < needed * (i128::from(succeeded) + i128::from(failed)) {
        return (Reason::NodesFailed, counts + &first(&status.failures));
    }
    let message = match status.mode {
        Some(Mode::DryRun) => format!("Dry run, since there is no spec and no PodTemplate: {counts}"),
        Some(Mode::PodTemplate) => format!("Ran the PodTemplate: {counts}"),
        _ if spec.removal.dry_run => format!("Dry run: {counts}"),
        _ => counts + &first(&status.warnings),
    };
    (Reason::Completed, message)
}

/// Fills in what follows from the counts and the spec. `waiting_cause` says why a task may not have its pod yet.
pub fn describe(job: &ImageJob, status: &mut ImageJobStatus, waiting_cause: Option<&str>, now: Timestamp) {
    let (spec, generation) = (job.effective_spec(), job.metadata.generation);
    status.observed_generation = generation;
    status.summary = Some(Columns {
        nodes: format!("{}/{}", status.succeeded, status.desired),
        pulled: text::size(status.bytes_pulled),
        freed: text::size(status.bytes_freed),
        pulling: PullRow::column(&status.pulling),
        from_peers: match status.traffic.bytes_from_peers {
            0 => String::new(),
            bytes => text::size(bytes),
        },
    });
    if job.spec.is_some() {
        let lifetime = spec.ttl_seconds_after_finished.map(|ttl| Duration::seconds(ttl.into()));
        status.delete_after = lifetime.zip(status.completion_time).map(|(lifetime, end)| lifetime.after(end));
    }
    if status.phase != Phase::Running {
        return;
    }
    let counts = format!("{} of {} nodes done", status.done(), status.desired);
    let (holds, reason, message) = match waiting_cause {
        _ if spec.pace.parallelism == 0 => (false, Reason::Paused, format!("{counts}; parallelism is 0")),
        Some(cause) if status.active == 0 => (true, Reason::Waiting, format!("{counts}; {cause}")),
        Some(cause) => (true, Reason::Running, format!("{counts}; {cause}")),
        None => (true, Reason::Running, counts),
    };
    status.conditions.set(PROGRESSING, (holds, reason, &message), generation, now);
}
