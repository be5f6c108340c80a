//! What a job's nodes have achieved so far, kept within the bounds of a status. Pure.

use std::cmp::Reverse;

use crate::api::{
    ImageJob, ImageJobSpec, ImageJobStatus, ImageRow, Kind, NodeTask, Outcome, Problem, Progress, Reason, Step, Target,
    text,
};
use crate::cluster::Effect;
use crate::cluster::metrics::JobMetrics;
use crate::protocol::{Fault, Item, Summary};

const MAX_OTHER_TAG_BYTES: usize = 32 << 10;
const MAX_REASON_BYTES: usize = 200;
const MAX_PROBLEMS: usize = 20;
/// A registry that is down fails every attempt of every node, and Events take room in etcd.
const MAX_RETRY_EVENTS: u32 = 100;

/// What a task does next.
#[derive(Debug, PartialEq)]
pub enum Next {
    /// It stays at its step.
    Wait,
    /// It goes on to this step, which has a pod of its own.
    Step(Step),
    /// It repeats its step, with a new pod, after a backoff.
    Retry,
    Finish(NodeResult),
}

impl Next {
    pub const fn skip(reason: Reason, message: &'static str) -> Self {
        Self::Finish(NodeResult::Skipped(reason, message))
    }
}

/// How a task's last step ended. A node on which a pull has failed counts as failed, whatever this says.
#[derive(Debug, PartialEq)]
pub enum NodeResult {
    Succeeded,
    Failed,
    Skipped(Reason, &'static str),
}

/// A job's status while one reconcile adds to it, with the Events and metrics that go with the additions.
pub struct Results {
    pub target: Target,
    /// Its `progress` is held apart, in the next field.
    pub status: ImageJobStatus,
    pub progress: Progress,
    pub effects: Vec<Effect>,
    pub metrics: JobMetrics,
    /// Whether any node had yet to have its turn when this reconcile began.
    pub has_untaken_nodes: bool,
}

impl Results {
    pub fn new(job: &ImageJob, mut status: ImageJobStatus) -> Self {
        let progress = status.progress.take().filter(|_| !job.is_finished()).unwrap_or_default();
        let target = Kind::IMAGE_JOB.target(&job.metadata);
        let has_untaken_nodes = status.untaken(progress.tasks.len()) > 0;
        Self { target, status, progress, effects: Vec::new(), metrics: JobMetrics::default(), has_untaken_nodes }
    }

    /// Anyone who may write the status can put any number there.
    pub fn raise_negative_counts(&mut self) {
        let ImageJobStatus { desired, succeeded, failed, skipped, .. } = &mut self.status;
        for count in [desired, succeeded, failed, skipped] {
            *count = 0.max(*count);
        }
    }

    /// How many nodes have yet to have their turn.
    pub fn untaken(&self) -> i64 {
        self.status.untaken(self.progress.tasks.len())
    }

    /// For when none of those is left in the cluster.
    pub fn skip_untaken_nodes(&mut self) {
        let count = self.untaken();
        self.status.skipped = self.status.skipped.saturating_add(count);
        self.note_skip("", Reason::NodeGone, &format!("{count} nodes were deleted before their turn"));
    }

    /// For a team's job that gives up on an image.
    pub fn fail_remaining_nodes(&mut self) {
        self.progress.tasks.clear();
        self.status.failed = self.status.failed.saturating_add(self.untaken().max(0));
    }

    pub fn count_node(&mut self, spec: &ImageJobSpec, task: &NodeTask, result: NodeResult) {
        if let NodeResult::Skipped(reason, message) = result {
            self.note_skip(&task.node, reason, message);
        }
        let (status, has_pulled) = (&mut self.status, !spec.pulling.pull.is_empty() && !task.step.is_pulling());
        let count = match result {
            _ if !task.failed_images().is_empty() => &mut status.failed,
            NodeResult::Failed => &mut status.failed,
            NodeResult::Skipped(Reason::Filtered | Reason::DiskPressure, _) if has_pulled => &mut status.succeeded,
            NodeResult::Skipped(..) => &mut status.skipped,
            NodeResult::Succeeded => &mut status.succeeded,
        };
        *count = count.saturating_add(1);
    }

    /// Adds one worker's bytes, images and warnings.
    pub fn add_work<'a>(&mut self, node: &str, summary: &Summary, items: impl Iterator<Item = &'a Item>) {
        // The API server stores signed numbers.
        let add = |total: &mut u64, more: u64| *total = total.saturating_add(more).min(i64::MAX.cast_unsigned());
        add(&mut self.status.bytes_pulled, summary.bytes_pulled);
        self.status.traffic.add(summary.traffic);
        add(&mut self.status.bytes_freed, summary.bytes_freed);
        add(&mut self.metrics.bytes_pulled, summary.bytes_pulled);
        self.metrics.traffic.add(summary.traffic);
        add(&mut self.metrics.bytes_freed, summary.bytes_freed);
        for item in items {
            self.add_row(&item.image, item.outcome, item.bytes);
            self.add_other_tags(item);
            self.add_reason(item);
        }
        for each in &summary.warnings {
            self.note_warning(node, &each.image, &each.fault);
        }
    }

    /// Nodes may spare one image for different reasons, and the row gives as many as fit.
    fn add_reason(&mut self, item: &Item) {
        if !matches!(item.outcome, Outcome::Kept | Outcome::InUse | Outcome::Unscanned) {
            return;
        }
        let is_its_row = |row: &&mut ImageRow| row.image == item.image && row.outcome == item.outcome;
        let Some(row) = self.status.images.iter_mut().find(is_its_row) else { return };
        if row.reason.is_empty() {
            row.reason = text::clip(&item.why, MAX_REASON_BYTES);
        } else if !row.reason.contains(&item.why) && row.reason.len() + item.why.len() < MAX_REASON_BYTES {
            row.reason = format!("{}; {}", row.reason, item.why);
        }
    }

    fn add_other_tags(&mut self, item: &Item) {
        let rows = &mut self.status.images;
        for tag in item.other_tags.iter().map(|tag| text::clip(tag, 600)) {
            let bytes: usize = rows.iter().flat_map(|row| &row.other_tags).map(String::len).sum();
            let row = rows.iter_mut().find(|row| row.image == item.image && row.outcome == item.outcome);
            let Some(row) = row.filter(|_| bytes + tag.len() <= MAX_OTHER_TAG_BYTES) else { return };
            if let Err(place) = row.other_tags.binary_search(&tag) {
                row.other_tags.insert(place, tag);
            }
        }
    }

    pub fn add_row(&mut self, image: &str, outcome: Outcome, bytes: u64) {
        let rows = &mut self.status.images;
        let found = rows.iter().position(|row| row.image == image && row.outcome == outcome);
        let mut row = found.map_or_else(
            || ImageRow {
                image: text::clip(image, 600),
                other_tags: Vec::new(),
                outcome,
                reason: String::new(),
                nodes: 0,
                bytes: 0,
            },
            |at| rows.remove(at),
        );
        row.nodes = row.nodes.saturating_add(1).min(i64::MAX.cast_unsigned());
        row.bytes = row.bytes.saturating_add(bytes).min(i64::MAX.cast_unsigned());
        let place = rows.partition_point(|other| {
            (Reverse(other.bytes), &other.image, other.outcome) < (Reverse(row.bytes), &row.image, row.outcome)
        });
        rows.insert(place, row);
        // Dropping by the size on one node means that a dropped row cannot come back with a short count.
        let rank = |row: &ImageRow| (row.outcome == Outcome::Failed, row.bytes / row.nodes.max(1));
        if rows.len() > ImageJobStatus::MAX_ROWS
            && let Some(least) = (0..rows.len()).min_by_key(|at| (rank(&rows[*at]), Reverse(&rows[*at].image)))
        {
            rows.remove(least);
        }
    }

    pub fn note_failure(&mut self, node: &str, image: &str, fault: &Fault) {
        self.metrics.failures.push(fault.reason);
        let event = note(&mut self.status.failures, node, image, fault);
        self.warn(fault.reason, event);
    }

    /// Records an Event about an attempt that has failed, and is followed by another.
    pub fn note_retry(&mut self, task: &NodeTask, image: &str, fault: &Fault) {
        if self.progress.retry_events < MAX_RETRY_EVENTS {
            self.progress.retry_events += 1;
            let message = format!("attempt {} failed, and another follows: {}", task.attempt + 1, fault.message);
            let problem =
                Problem { node: task.node.clone(), image: text::clip(image, 600), reason: fault.reason, message };
            self.warn(fault.reason, Some(problem.to_string()));
        }
    }

    /// Each attempt repeats its warnings, and they are listed once. `SharingUnavailable` is listed for one node only.
    pub fn note_warning(&mut self, node: &str, image: &str, fault: &Fault) {
        let is_same = |old: &Problem| old.node == node && old.image == image && old.message == fault.message;
        let is_about_sharing = |old: &Problem| [old.reason, fault.reason] == [Reason::SharingUnavailable; 2];
        if self.status.warnings.iter().any(|old| is_same(old) || is_about_sharing(old)) {
            return;
        }
        let event = note(&mut self.status.warnings, node, image, fault);
        self.warn(fault.reason, event);
    }

    fn note_skip(&mut self, node: &str, reason: Reason, message: &str) {
        // The rows are few, and a node that was missed matters more than one that is never served.
        let is_never_served = |reason| matches!(reason, Reason::Filtered | Reason::NotLinux | Reason::VirtualNode);
        let skips = &mut self.status.skips;
        if skips.len() >= MAX_PROBLEMS
            && !is_never_served(reason)
            && let Some(index) = skips.iter().rposition(|skip| is_never_served(skip.reason))
        {
            skips.remove(index);
        }
        note(skips, node, "", &Fault::new(reason, message));
    }

    fn warn(&mut self, reason: Reason, message: Option<String>) {
        self.effects.extend(message.map(|message| Effect::warning(&self.target, reason, message)));
    }
}

/// Returns the problem in words, if the list had room for it.
fn note(list: &mut Vec<Problem>, node: &str, image: &str, fault: &Fault) -> Option<String> {
    let problem = Problem {
        node: node.to_owned(),
        image: text::clip(image, 600),
        reason: fault.reason,
        message: text::clip(&fault.message, 600),
    };
    let words = (list.len() < MAX_PROBLEMS).then(|| problem.to_string())?;
    list.push(problem);
    Some(words)
}
