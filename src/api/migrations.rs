//! The readers of the forms that earlier releases stored. No other module knows of those forms.
//!
//! `tests/upgrade.rs` opens the objects that each release really stored.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{Condition, ImageIndexes, ImageState, ImageStates, NodeTask, Progress, Step, text};

/// Decodes a job's `status.progress`. One that cannot be decoded is returned empty, with the cause.
pub(super) fn job_progress<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Progress>, D::Error> {
    let Some(stored) = Option::<Value>::deserialize(deserializer)? else { return Ok(None) };
    let decode = || -> serde_json::Result<Progress> {
        let mut progress = Progress::deserialize(&stored)?;
        if let Some(flights) = stored.get("flights") {
            progress.tasks = Vec::<Flight>::deserialize(flights)?.into_iter().map(NodeTask::from).collect();
        }
        Ok(progress)
    };
    let damaged = |error: serde_json::Error| Progress { damage: Some(error.to_string()), ..Progress::default() };
    Ok(Some(decode().unwrap_or_else(damaged)))
}

/// A task as 0.1 and 0.2 stored it, with overlapping sets of images in place of a state for each.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Flight {
    /// The fields that have not changed.
    #[serde(flatten)]
    task: NodeTask,
    todo: ImageIndexes,
    kubelet: ImageIndexes,
    lost: ImageIndexes,
    later: ImageIndexes,
    timed_out: bool,
}

impl From<Flight> for NodeTask {
    fn from(Flight { task, todo, kubelet, lost, later, timed_out }: Flight) -> Self {
        // The earlier IDs were stored without their positions. Without them, `Present` is reported as `Pulled`.
        let earlier_id = None;
        let (of_kubelet, of_step) = match task.step {
            Step::Pull => (ImageState::WithKubelet { earlier_id }, ImageState::Wanted),
            Step::KubeletPull => (ImageState::Unmeasured { earlier_id }, ImageState::WithKubelet { earlier_id }),
            _ if timed_out => (ImageState::TimedOut { earlier_id }, ImageState::TimedOut { earlier_id }),
            _ => (ImageState::Unmeasured { earlier_id }, ImageState::Unmeasured { earlier_id }),
        };
        let mut images = ImageStates::default();
        if task.step.is_pulling() {
            for (positions, state) in [(later, ImageState::Queued), (kubelet, of_kubelet), (todo, of_step)] {
                positions.iter().for_each(|position| images.set(*position, state));
            }
        }
        lost.iter().for_each(|position| images.set(*position, ImageState::Failed));

        // Those releases' workers speak another protocol. A new serial has them replaced, at no cost in retries.
        let has_worker = !matches!(task.step, Step::KubeletPull | Step::Template);
        Self { images, serial: task.serial.wrapping_add(has_worker.into()), companion: None, ..task }
    }
}

/// Whether a node is among a job's members as 0.1 stored them: five hex digits for each. A job that is still running
/// keeps that form, since the longer marks cannot be made without the nodes' UIDs.
pub(super) fn has_short_mark(sorted: &str, uid: &str) -> bool {
    let (marks, _) = sorted.as_bytes().as_chunks::<5>();
    let mark = text::digest(&[uid], 5);
    marks.binary_search_by(|other| other.as_slice().cmp(mark.as_bytes())).is_ok()
}

/// 0.1 kept the Kueue check's progress in brackets, at the end of the message of `ImagesReady`. Returns that condition
/// without it, and the progress.
pub fn split_check_progress(mut images_ready: Condition) -> (Condition, String) {
    let in_brackets = images_ready.message.strip_suffix(']').and_then(|text| text.rsplit_once(" ["));
    let Some((message, progress)) = in_brackets else { return (images_ready, String::new()) };
    let progress = progress.to_owned();
    images_ready.message.truncate(message.len());
    (images_ready, progress)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::ImageJobStatus;
    use crate::testing::from_json;

    fn progress(stored: Value) -> Progress {
        from_json::<ImageJobStatus>(json!({"progress": stored})).progress.unwrap()
    }

    #[test]
    fn a_task_with_sets_of_images_gets_a_state_for_each_and_a_new_worker() {
        for (flight, images, serial) in [
            (json!({"step": "Pull", "todo": "3"}), "w w", 4),
            (json!({"step": "Pull", "todo": "2", "kubelet": "1", "lost": "4", "later": "8"}), "k w f q", 4),
            (json!({"step": "KubeletPull", "todo": "2", "kubelet": "3", "companion": 1}), "m k", 3),
            (json!({"step": "KubeletPull", "todo": "1"}), "k", 3),
            (json!({"step": "Measure", "todo": "6", "kubelet": "6", "known": ["0a0b0c0d"]}), "- m m", 4),
            (json!({"step": "Measure", "todo": "3", "kubelet": "3", "timedOut": true}), "t t", 4),
            (json!({"step": "Remove", "lost": "2"}), "- f", 4),
            (json!({"step": "Template", "todo": "1"}), "", 3),
        ] {
            let mut stored = flight.clone();
            (stored["node"], stored["serial"], stored["attempt"]) = (json!("n0"), json!(3), json!(1));
            let migrated = progress(json!({"cursor": "n0", "flights": [stored]}));
            let task = &migrated.tasks[0];
            assert_eq!((String::from(task.images.clone()).as_str(), task.serial), (images, serial), "{flight}");
            assert_eq!((task.node.as_str(), task.attempt, task.companion), ("n0", 1, None));
            assert_eq!(progress(json!(migrated)), migrated, "it is migrated once");
        }
    }

    #[test]
    fn progress_that_cannot_be_decoded_says_why() {
        assert!(progress(json!({"flights": [{"todo": "xyz"}]})).damage.unwrap().contains("hex"));
    }

    #[test]
    fn short_marks_find_their_nodes() {
        let mut marks = ["a", "b"].map(|uid| text::digest(&[uid], 5));
        marks.sort();
        let members = progress(json!({"members": marks.concat()})).members;
        assert_eq!(["a", "b", "c"].map(|uid| members.contains(uid)), [true, true, false]);
    }

    #[test]
    fn the_checks_progress_is_taken_out_of_its_brackets() {
        for (message, rest, progress) in [("Pulling [a] [r=1]", "Pulling [a]", "r=1"), ("Pulling", "Pulling", "")] {
            let stored = json!({
                "type": "t", "status": "True", "reason": "r", "message": message,
                "lastTransitionTime": "2020-01-01T00:00:00Z",
            });
            let (condition, found) = split_check_progress(from_json(stored));
            assert_eq!((condition.message.as_str(), found.as_str()), (rest, progress));
        }
    }
}
