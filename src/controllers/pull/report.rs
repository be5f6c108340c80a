//! An ImagePull's conditions and Events. Pure.

use jiff::Timestamp;

use crate::api::{ImagePull, ImagePullSpec, ImagePullStatus, Kind, Reason, whole_seconds};
use crate::cluster::Effect;
use crate::cluster::metrics::PullOutcome;
use crate::nodes::Node;
use crate::protocol::Fault;

pub const READY: &str = "Ready";
/// Present only while someone has to act. Flux, Helm and other readers of kstatus take it for a failure.
const STALLED: &str = "Stalled";
pub const CONDITIONS: [&str; 2] = [READY, STALLED];

/// Where one node stands with an ImagePull.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeState {
    /// It has had no job for the present images.
    New,
    Pulling,
    Ready,
    /// Its last try failed, or it has lost an image.
    Failed,
    /// It counts as failed until this try has succeeded, so that the conditions do not flap.
    Retrying,
}

/// What the conditions are to say.
pub enum Verdict {
    Ready(Reason, String),
    Working(Reason, String),
    Stalled(Fault),
}

/// Only the nodes that the generation began with decide. Once it is `Ready`, it stays so.
pub fn judge(
    spec: &ImagePullSpec,
    status: &ImagePullStatus,
    states: &[(&Node, NodeState)],
    was_ready: bool,
) -> Verdict {
    if status.images.is_empty() {
        return Verdict::Ready(Reason::NothingToPull, "The workload has no image to pull".to_owned());
    }
    if states.is_empty() {
        return Verdict::Ready(Reason::NoNodes, "No Ready, schedulable node matches".to_owned());
    }
    let members: Vec<_> = states.iter().filter(|(node, _)| status.progress.members.contains(&node.uid)).collect();
    let count = |wanted: &[NodeState]| members.iter().filter(|(_, state)| wanted.contains(state)).count();
    let (failed, trying) =
        (count(&[NodeState::Failed, NodeState::Retrying]), count(&[NodeState::New, NodeState::Pulling]));
    let is_in_reach = (members.len() - failed) * 100 >= spec.success_percent as usize * members.len();
    // With a low `successPercent` too, a release must not go ahead on an image that no node can pull.
    let has_none = failed > 0 && failed == members.len() && status.failures.iter().any(|it| it.reason.is_bad_image());

    let counts = format!("{} of {} nodes have the images", status.ready, status.desired);
    let cause = status.failures.first();
    let with_cause = cause.map_or(counts.clone(), |cause| format!("{counts}. {cause}"));
    if was_ready || is_in_reach && !has_none && trying == 0 {
        Verdict::Ready(Reason::NodesReady, with_cause)
    } else if !is_in_reach || has_none {
        Verdict::Stalled(Fault { reason: cause.map_or(Reason::NodesFailed, |cause| cause.reason), message: with_cause })
    } else if status.progress.is_queued {
        Verdict::Working(Reason::Waiting, format!("{counts}. Waiting for other ImagePulls of this namespace"))
    } else {
        Verdict::Working(Reason::Pulling, with_cause)
    }
}

/// Sets the conditions, and adds an Event if that is news. Returns what the ImagePull has just become.
pub fn set_conditions(
    pull: &ImagePull,
    status: &mut ImagePullStatus,
    verdict: Verdict,
    is_new_work: bool,
    effects: &mut Vec<Effect>,
    now: Timestamp,
) -> Option<PullOutcome> {
    let (generation, target) = (pull.metadata.generation, Kind::IMAGE_PULL.target(&pull.metadata));
    status.observed_generation = generation;
    let (was_ready, conditions) = (status.conditions.is_true(READY) && !is_new_work, &mut status.conditions);
    if is_new_work || !matches!(verdict, Verdict::Stalled(_)) {
        conditions.remove(STALLED);
    }
    let outcome = match verdict {
        Verdict::Working(reason, message) => {
            conditions.set(READY, (false, reason, &message), generation, now);
            if is_new_work {
                effects.push(Effect::notice(&target, Reason::Started, format!("Started on {} nodes", status.desired)));
            }
            return None;
        }
        Verdict::Ready(reason, message) => {
            conditions.set(READY, (true, reason, &message), generation, now);
            effects.extend((!was_ready).then(|| Effect::notice(&target, reason, message)));
            (!was_ready)
                .then(|| PullOutcome::Ready { seconds: now.duration_since(status.progress.began).as_secs_f64() })
        }
        Verdict::Stalled(Fault { reason, message }) => {
            conditions.set(READY, (false, reason, &message), generation, now);
            let is_news = conditions.set(STALLED, (true, reason, &message), generation, now);
            effects.extend(is_news.then(|| Effect::warning(&target, reason, message)));
            is_news.then_some(PullOutcome::Stalled)
        }
    };
    status.progress.settled.get_or_insert(whole_seconds(now));
    outcome
}
