//! Adds nodes' results to a job's status, within its bounds. Pure.

use std::cmp::Reverse;

use super::plan::Pass;
use crate::api::{ImageRow, NodeTask, Outcome, Problem, Reason, Step, text};
use crate::cluster::Effect;
use crate::protocol::{Fault, Item, Summary};

const MAX_ROWS: usize = 200;
const MAX_OTHER_TAG_BYTES: usize = 32 << 10;
const MAX_PROBLEMS: usize = 20;

impl Pass<'_> {
    pub(super) fn add_work<'a>(
        &mut self,
        node_task: &NodeTask,
        summary: &Summary,
        items: impl Iterator<Item = &'a Item>,
    ) {
        // The API server stores signed numbers.
        let add = |total: &mut u64, more: u64| *total = total.saturating_add(more).min(i64::MAX.cast_unsigned());
        add(&mut self.status.bytes_pulled, summary.bytes_pulled);
        add(&mut self.status.bytes_freed, summary.bytes_freed);
        add(&mut self.out.news.bytes_pulled, summary.bytes_pulled);
        add(&mut self.out.news.bytes_freed, summary.bytes_freed);
        if node_task.step == Step::Remove && !self.spec.removal.dry_run {
            self.out.news.removed.push((node_task.node.clone(), summary.removed));
        }
        for item in items {
            self.add_row(&item.image, item.outcome, item.bytes);
            self.add_other_tags(item);
        }
        for each in &summary.warnings {
            self.note_warning(&node_task.node, &each.image, &each.fault);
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

    pub(super) fn add_row(&mut self, image: &str, outcome: Outcome, bytes: u64) {
        let rows = &mut self.status.images;
        let found = rows.iter().position(|row| row.image == image && row.outcome == outcome);
        let mut row = found.map_or_else(
            || ImageRow { image: text::clip(image, 600), other_tags: Vec::new(), outcome, nodes: 0, bytes: 0 },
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
        if rows.len() > MAX_ROWS
            && let Some(least) = (0..rows.len()).min_by_key(|at| (rank(&rows[*at]), Reverse(&rows[*at].image)))
        {
            rows.remove(least);
        }
    }

    pub(super) fn note_failure(&mut self, node: &str, image: &str, fault: &Fault) {
        self.out.news.failures.push(fault.reason);
        let event = note(&mut self.status.failures, node, image, fault);
        self.warn(fault.reason, event);
    }

    /// Each attempt repeats its warnings, and they are listed once.
    pub(super) fn note_warning(&mut self, node: &str, image: &str, fault: &Fault) {
        let is_same = |old: &Problem| old.node == node && old.image == image && old.message == fault.message;
        if self.status.warnings.iter().any(is_same) {
            return;
        }
        let event = note(&mut self.status.warnings, node, image, fault);
        self.warn(fault.reason, event);
    }

    pub(super) fn note_skip(&mut self, node: &str, reason: Reason, message: &str) {
        // The rows are few, and a node that was missed matters more than one that is never served.
        let is_never_served = |reason| matches!(reason, Reason::Filtered | Reason::NotLinux | Reason::VirtualNode);
        let skips = &mut self.status.skips;
        if skips.len() >= MAX_PROBLEMS && !is_never_served(reason) {
            skips.iter().rposition(|skip| is_never_served(skip.reason)).map(|index| skips.remove(index));
        }
        note(skips, node, "", &Fault::new(reason, message));
    }

    fn warn(&mut self, reason: Reason, message: Option<String>) {
        let target = self.target();
        self.out.plan.effects.extend(message.map(|message| Effect::warning(&target, reason, message)));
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
