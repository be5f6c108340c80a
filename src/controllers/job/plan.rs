//! Plans one reconcile of a job: begins it, advances its nodes, finishes it, and cleans up. Pure.

use jiff::Timestamp;

use super::holders::HolderPlanner;
use super::node_task::TaskPlanner;
use super::results::Results;
use super::turns::{self, Turns};
use super::view::{View, asker};
use super::{cleanup, conclusion, pulling, trials};
use crate::api::{Duration, ImageJobSpec, ImageJobStatus, Members, Mode, NodeTask, Phase, Reason, whole_seconds};
use crate::cluster::metrics::JobMetrics;
use crate::cluster::{Effect, Plan, Requeue};
use crate::limits::Slots;
use crate::protocol::Fault;

/// Two seconds, and one for the fraction that `creationTimestamp` drops.
const TEMPLATE_WAIT: Duration = Duration::seconds(3);

/// What one reconcile of a job has decided.
#[derive(Debug, Default)]
pub struct JobPlan {
    pub plan: Plan<ImageJobStatus>,
    /// The tasks whose pod is to be created, once the status records them.
    pub starts: Vec<NodeTask>,
    pub metrics: JobMetrics,
}

/// `slots` learns which pods the job wants, and holds a slot for each of the plan's `starts`.
pub fn plan(view: &View<'_>, slots: &mut Slots, now: Timestamp) -> JobPlan {
    let (job, spec, mut requeue) = (view.job, view.job.effective_spec(), Requeue::default());
    slots.withdraw(&asker(&job.metadata.name));
    if job.metadata.is_deleting() {
        return JobPlan::default();
    }
    let old = job.status.clone().map(conclusion::without_others_conditions);
    let mut results = Results::new(job, old.clone().unwrap_or_default());
    let mut turns = Turns::default();
    if !job.is_finished() {
        if results.progress.members == Members::default() {
            let Some(mode) = mode(view, &mut requeue, now) else {
                return JobPlan { plan: Plan { requeue, ..Plan::default() }, ..JobPlan::default() };
            };
            results = begin(view, &spec, mode, now);
        }
        turns = advance(view, &spec, &mut results, slots, &mut requeue, now);
    }
    pulling::update(&mut results, &spec, &view.reports.workers.pulls, &mut requeue, now);
    let pod_changes =
        cleanup::tidy_pods(view, &results.progress.tasks, results.status.completion_time, &mut requeue, now);
    let Results { mut status, progress, mut effects, metrics, target, .. } = results;
    status.progress = (status.phase == Phase::Running).then_some(progress);
    effects.extend(pod_changes);
    // A job that Eraser finished keeps its status as it is.
    if status.start_time.is_some() {
        conclusion::describe(job, &mut status, turns.waiting_cause.as_deref(), now);
    }
    if status.delete_after.is_some_and(|time| requeue.reached_or_requeue(time, now)) {
        effects.push(Effect::Delete(target));
    }
    let status = Some(status).filter(|status| old.as_ref() != Some(status));
    JobPlan { plan: Plan { before: Vec::new(), status, effects, requeue }, starts: turns.starts, metrics }
}

/// Returns `None` while a job with no spec waits for its PodTemplate, which Eraser's users create after the job.
fn mode(view: &View<'_>, requeue: &mut Requeue, now: Timestamp) -> Option<Mode> {
    if view.job.spec.is_some() {
        return Some(Mode::Spec);
    }
    if view.reports.template.is_some() {
        return Some(Mode::PodTemplate);
    }
    requeue.reached_or_requeue(TEMPLATE_WAIT.after(view.job.metadata.creation_timestamp), now).then_some(Mode::DryRun)
}

/// Chooses the job's nodes. A job whose stored progress cannot be used begins again.
fn begin(view: &View<'_>, spec: &ImageJobSpec, mode: Mode, now: Timestamp) -> Results {
    let members: Vec<_> = view.nodes.values().filter(|node| spec.nodes.matches(node)).map(|node| &*node.uid).collect();
    let (desired, start_time) = (members.len() as i64, Some(whole_seconds(now)));
    let mut results =
        Results::new(view.job, ImageJobStatus { desired, mode: Some(mode), start_time, ..Default::default() });
    results.progress.trials = trials::needed(view, spec, members.len());
    results.progress.members = Members::of(members.into_iter());
    let confirmed = view.job.request().into_iter().flat_map(|request| &request.resolved).chain(&view.reports.confirmed);
    results.status.resolved = confirmed.cloned().collect();
    let work = match mode {
        Mode::Spec => "",
        Mode::PodTemplate => ", with the PodTemplate of the job's name",
        Mode::DryRun => ", as a dry run: the job has no spec and no PodTemplate",
    };
    results.effects.push(Effect::notice(&results.target, Reason::Started, format!("Started on {desired} nodes{work}")));
    match &view.reports.key {
        Some(Ok(token_hash)) => results.progress.token_hash = Some(token_hash.clone()),
        Some(Err(cause)) => {
            let message =
                format!("no layers are shared and no progress is shown, for lack of the job's Secret: {cause}");
            results.note_warning("", "", &Fault::new(Reason::SharingUnavailable, message));
        }
        None => {}
    }
    if let Some(unusable) = view.job.status.as_ref().and_then(|status| status.progress.as_ref()) {
        let cause = unusable.damage.as_deref().unwrap_or("it names no nodes");
        let message = format!("Started again, since status.progress cannot be read: {cause}");
        results.effects.push(Effect::warning(&results.target, Reason::Restarted, message));
    }
    results
}

/// Advances the tasks in hand, takes further nodes, and finishes the job once every node is counted.
fn advance(
    view: &View<'_>,
    spec: &ImageJobSpec,
    results: &mut Results,
    slots: &mut Slots,
    requeue: &mut Requeue,
    now: Timestamp,
) -> Turns {
    results.raise_negative_counts();
    let mut pending = std::mem::take(&mut results.progress.tasks);
    pending.reverse();
    let mut planner = TaskPlanner { view, spec, results, pending, requeue, now, due: Vec::new() };
    while let Some(task) = planner.pending.pop() {
        planner.advance(task);
    }
    turns::take_nodes(&mut planner);
    let due = planner.due;
    if let Some(warning) = view.references_warning {
        results.note_warning("", "", &Fault::new(Reason::TooManyReferences, warning));
    }
    if results.progress.bad_image.is_some() {
        results.fail_remaining_nodes();
    }

    if results.status.done() >= results.status.desired {
        // Only counts that someone else wrote can leave a task over.
        results.progress.tasks.clear();
        conclusion::finish(view, results, now);
        return Turns::default();
    }
    let mut turns = Turns::take(due, view, results, slots, requeue, now);
    let holders = HolderPlanner { view, spec, results, slots, requeue, now }.advance(&turns.starts);
    // The other workers wait for theirs.
    turns.starts.splice(..0, holders);
    results.progress.waiting_cause.clone_from(&turns.waiting_cause);
    results.status.active = results.progress.tasks.len().saturating_sub(turns.waiting) as i64;
    turns
}
