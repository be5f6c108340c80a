//! When a node's startup taint is lifted. Pure.

use jiff::Timestamp;

use super::plan::View;
use super::standing::Judge;
use crate::api::{Kind, Meta, Reason};
use crate::cluster::{Action, Wake};
use crate::nodes::Node;

#[derive(Debug)]
pub struct Lift {
    pub untaint: Action,
    /// Recorded once the taint is off.
    pub events: Vec<Action>,
}

enum Consent {
    Given,
    /// The node goes without its images.
    Forced(Reason, String),
}

/// Every policy that matches a node and names the same key must consent. The first of them by name acts.
pub fn lifts(view: &View<'_>, wake: &mut Wake, now: Timestamp) -> Vec<Lift> {
    let Some(key) = view.policy.spec.startup_taint.as_ref().filter(|_| view.may_untaint) else { return Vec::new() };
    let peers =
        view.policies.values().filter(|it| it.spec.startup_taint.as_ref() == Some(key) && !it.metadata.is_deleting());
    let peers: Vec<_> = peers.map(|policy| Judge::new(policy, view, now)).collect();
    let lift = |node: &Node| {
        let judges: Vec<_> = peers.iter().filter(|judge| judge.policy.spec.nodes.matches(node)).collect();
        judges.first().filter(|first| first.policy.metadata.uid == view.policy.metadata.uid)?;
        let consents = judges.iter().map(|judge| Some((&judge.policy.metadata, consent(judge, node, wake, now)?)));
        let events = events(key, node, consents.collect::<Option<_>>()?);
        Some(Lift { untaint: Action::Untaint { node: node.name.clone(), key: key.clone() }, events })
    };
    let tainted = view.nodes.values().filter(|node| node.ready && node.taints.iter().any(|taint| taint.key == *key));
    tainted.map(|node| &**node).filter_map(lift).collect()
}

fn consent<'a>(judge: &Judge<'a>, node: &'a Node, wake: &mut Wake, now: Timestamp) -> Option<Consent> {
    let (policy, it) = (judge.policy, judge.standing(node, judge.awaits_rollout()));
    let Some(image) = it.lacks.or(policy.spec.pulling.pull.first()).filter(|_| !it.is_ready()) else {
        return Some(Consent::Given);
    };
    if let Some((reason, cause)) = node.unfit() {
        return Some(Consent::Forced(reason, format!("without {image}: {cause}")));
    }
    let failure = judge.failure_on(node);
    if let Some(problem) = failure.filter(|problem| !problem.reason.may_pass()) {
        return Some(Consent::Forced(problem.reason, format!("without {}: {}", problem.image, problem.message)));
    }
    let (timeout, start) = (policy.spec.startup_timeout, node.ready_changed.max(policy.metadata.creation_timestamp));
    let cause = failure.map_or(String::new(), |problem| format!(": {}", problem.message));
    wake.reached(timeout.after(start), now).then(|| {
        Consent::Forced(Reason::StartupTimeout, format!("without {image}, which did not come within {timeout}{cause}"))
    })
}

/// For each policy, and for the node.
fn events(key: &str, node: &Node, consents: Vec<(&Meta, Consent)>) -> Vec<Action> {
    let on_node = Kind::NODE.target(&Meta { name: node.name.clone(), uid: node.uid.clone(), ..Meta::default() });
    let (lifted, mut events) = (format!("Lifted {key} from {}", node.name), Vec::new());
    for (policy, consent) in consents {
        for about in [&Kind::POLICY.target(policy), &on_node] {
            events.push(match &consent {
                Consent::Given => Action::notice(
                    about,
                    Reason::TaintLifted,
                    format!("{lifted}, which has the images of {}", policy.name),
                ),
                Consent::Forced(reason, cause) => Action::warning(about, *reason, format!("{lifted} {cause}")),
            });
        }
    }
    events
}
