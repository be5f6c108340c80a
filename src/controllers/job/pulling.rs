//! `status.pulling`: the bytes of the pulls that are under way. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::results::Results;
use crate::api::{Duration, ImageJobSpec, PullRow, whole_seconds};
use crate::cluster::Requeue;
use crate::share::RunningPull;

/// Five seconds, and one for the fraction that the stored time drops.
const UPDATE_PERIOD: Duration = Duration::seconds(6);

/// The rows of a node that is done go at once, since its count is being written anyway.
pub fn update(
    results: &mut Results,
    spec: &ImageJobSpec,
    pulls: &[RunningPull],
    requeue: &mut Requeue,
    now: Timestamp,
) {
    let Results { status, progress, .. } = results;
    let nodes: BTreeSet<_> =
        progress.tasks.iter().filter(|task| task.step.is_pulling()).map(|task| &task.node).collect();
    status.pulling.retain(|row| nodes.contains(&row.node));

    let mut oldest_first: Vec<_> = pulls.iter().filter(|pull| nodes.contains(&pull.node)).collect();
    oldest_first.sort_by_key(|pull| (pull.began, &pull.node, pull.progress.index));
    let row = |RunningPull { node, progress, .. }: &RunningPull| {
        // The API server stores signed numbers.
        let bytes_total = progress.bytes_total.min(i64::MAX.cast_unsigned());
        let image = spec.pulling.pull.get(progress.index)?.to_string();
        Some(PullRow { node: node.clone(), image, bytes_done: progress.bytes_done.min(bytes_total), bytes_total })
    };
    let rows: Vec<_> = oldest_first.into_iter().filter_map(row).take(PullRow::MAX).collect();
    if rows != status.pulling && requeue.reached_or_requeue(UPDATE_PERIOD.after(progress.pulling_updated), now) {
        (status.pulling, progress.pulling_updated) = (rows, whole_seconds(now));
    }
}
