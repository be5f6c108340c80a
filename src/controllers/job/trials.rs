//! Finds a team's mistyped image early. Pure.
//!
//! A kubelet reports on none of a pod's images until it is done with all, so a typo would wait for a large image. Each
//! image is therefore first pulled alone by one node, and the job ends as soon as one proves to be missing or denied.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::results::Results;
use super::view::View;
use crate::api::{
    Duration, ImageIndexes, ImageJobSpec, ImageRow, ImageState, NodeTask, Outcome, Progress, whole_seconds,
};
use crate::cluster::Requeue;
use crate::nodes::InventorySummary;

/// A missing image shows within this, so a trial that runs for longer holds up no other node.
const TRIAL: Duration = Duration::seconds(10);
/// One node's failure may be its own, as when it lacks the cloud's credentials.
const OPINIONS: i64 = 2;
/// A trial costs its node two more pods, or about three seconds, so a long list of images is not tried to its end.
const TRIALS_PER_NODE: usize = 4;

/// The images to try alone, those that no node has first. One that is known to be small hides nothing.
pub fn needed(view: &View<'_>, spec: &ImageJobSpec, nodes: usize) -> Vec<usize> {
    let images = &spec.pulling.pull;
    // A workload's own pod finds a typo too, and every node has to be ready for whichever image that pod downloads.
    if spec.requested_by.is_none() || images.len() < 2 || view.job.holds_helpers() {
        return Vec::new();
    }
    let size = |index: &usize| InventorySummary::size_anywhere(view.inventories, images[*index].fingerprint());
    let (mut trials, known): (Vec<_>, Vec<_>) = (0..images.len()).partition(|index| size(index).is_none());
    if !trials.is_empty() {
        trials.extend(known.into_iter().filter(|index| size(index) >= Some(view.settings.min_shared_bytes)));
    }
    let nodes_at_once = nodes.min(view.settings.max_nodes).min(spec.pace.parallelism as usize);
    trials.truncate(TRIALS_PER_NODE * nodes_at_once);
    trials
}

/// Gives a task the next of its queued images: one that is yet to be tried, or else up to `most` of them.
pub fn assign(task: &mut NodeTask, most: usize, progress: &mut Progress, now: Timestamp) {
    let queued = task.images.positions(|state| state == ImageState::Queued);
    let position = progress.trials.iter().position(|index| queued.contains(index));
    let trial = position.map(|position| progress.trials.remove(position));
    task.trial_began = trial.map(|_| whole_seconds(now));
    let next: ImageIndexes = match trial {
        Some(index) => ImageIndexes::from_iter([index]),
        None => queued.iter().copied().take(most).collect(),
    };
    task.images.change(&next, |_| ImageState::Wanted);
}

/// Whether nodes that would get all images have to wait, since one of them may be needed for a second opinion.
pub fn hold_other_nodes(progress: &Progress, requeue: &mut Requeue, now: Timestamp) -> bool {
    let latest = progress.tasks.iter().filter_map(|task| task.trial_began).max();
    progress.trials.is_empty() && latest.is_some_and(|began| !requeue.reached_or_requeue(TRIAL.after(began), now))
}

/// After the registry has told `task`'s node that the image at `index` is missing or denied.
/// `pending` are the tasks that this reconcile has yet to advance.
pub fn note_bad_image(results: &mut Results, spec: &ImageJobSpec, task: &NodeTask, pending: &[NodeTask], index: usize) {
    let Some(image) = spec.pulling.pull.get(index).map(|image| image.as_str()) else { return };
    let status = &results.status;
    let has_landed = |row: &ImageRow| row.image == image && row.outcome != Outcome::Failed;
    let may_use_it =
        |other: &NodeTask| other.images.get(index).is_some_and(|it| it.is_on_node() || it == ImageState::Rechecking);
    let is_sound = status.images.iter().any(has_landed)
        || results.progress.tasks.iter().chain(pending).any(may_use_it)
        || status.pulling.iter().any(|row| row.image == image && row.bytes_total > 0 && row.node != task.node);
    if spec.requested_by.is_none() || is_sound {
        return;
    }
    let failures = status.failures.iter().filter(|problem| problem.image == image && problem.reason.is_bad_image());
    let opinions = failures.map(|problem| &problem.node).collect::<BTreeSet<_>>().len() as i64;
    if task.trial_began.is_some() && opinions < OPINIONS && results.has_untaken_nodes {
        results.progress.trials.insert(0, index);
    } else if task.trial_began.is_some() || opinions >= OPINIONS.min(status.desired) {
        results.progress.bad_image = Some(index);
    }
}
