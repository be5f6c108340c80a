//! When a node's startup taint is lifted. Pure.

use jiff::Timestamp;

use super::node_state::PolicyEvaluator;
use super::view::View;
use crate::api::{ImagePull, Kind, Meta, Reason};
use crate::cluster::{Effect, Requeue};
use crate::nodes::Node;
use crate::tenants::TenantState;

/// The lifting of one node's startup taint.
#[derive(Debug)]
pub struct TaintLift {
    pub untaint: Effect,
    /// Recorded once the taint is off.
    pub events: Vec<Effect>,
}

enum Consent {
    Given,
    /// The node goes without its images.
    Forced(Reason, String),
}

/// Every policy that matches a node and names the same key must consent. The first of them by name acts.
pub fn lifts(view: &View<'_>, requeue: &mut Requeue, now: Timestamp) -> Vec<TaintLift> {
    let Some(key) = view.policy.spec.startup_taint.as_ref().filter(|_| view.may_untaint) else { return Vec::new() };
    let peers =
        view.policies.values().filter(|it| it.spec.startup_taint.as_ref() == Some(key) && !it.metadata.is_deleting());
    let peers: Vec<_> = peers.map(|policy| PolicyEvaluator::new(policy, view, now)).collect();
    let lift = |node: &Node| {
        let evaluators: Vec<_> = peers.iter().filter(|evaluator| evaluator.policy.spec.nodes.matches(node)).collect();
        evaluators.first().filter(|first| first.policy.metadata.uid == view.policy.metadata.uid)?;
        let consents = evaluators
            .iter()
            .map(|evaluator| Some((&evaluator.policy.metadata, consent(view, evaluator, node, requeue, now)?)));
        let events = events(key, node, consents.collect::<Option<_>>()?);
        Some(TaintLift { untaint: Effect::Untaint { node: node.name.clone(), key: key.clone() }, events })
    };
    let tainted = view.nodes.values().filter(|node| node.ready && node.taints.iter().any(|taint| taint.key == *key));
    tainted.map(|node| &**node).filter_map(lift).collect()
}

fn consent<'a>(
    view: &View<'_>,
    evaluator: &PolicyEvaluator<'a>,
    node: &'a Node,
    requeue: &mut Requeue,
    now: Timestamp,
) -> Option<Consent> {
    let (policy, it) = (evaluator.policy, evaluator.node_state(node, evaluator.awaits_rollout()));
    let own_image = it.missing_image.or(policy.spec.pulling.pull.first()).filter(|_| !it.is_ready());
    let of_teams = || policy.spec.wait_for_image_pulls.then(|| awaited_by_teams(view, node)).flatten();
    let Some(image) = own_image.map(ToString::to_string).or_else(of_teams) else { return Some(Consent::Given) };
    if let Some((reason, cause)) = node.skip_reason() {
        return Some(Consent::Forced(reason, format!("without {image}: {cause}")));
    }
    let failure = evaluator.failure_on(node);
    if let Some(problem) = failure.filter(|problem| !problem.reason.is_transient()) {
        return Some(Consent::Forced(problem.reason, format!("without {}: {}", problem.image, problem.message)));
    }
    let timeout = policy.spec.startup_timeout;
    let cause = failure.map_or(String::new(), |problem| format!(": {}", problem.message));
    requeue.reached_or_requeue(node.startup_deadline(policy), now).then(|| {
        Consent::Forced(Reason::StartupTimeout, format!("without {image}, which did not come within {timeout}{cause}"))
    })
}

/// Names what the node lacks of the workloads that wait for a node. Each ImagePull says for itself when a node may go on.
fn awaited_by_teams(view: &View<'_>, node: &Node) -> Option<String> {
    let TenantState { pulls, pending_pods, .. } = view.tenants;
    if !view.settings.serves_image_pulls {
        return None;
    }
    if pulls.is_stale() || pending_pods.is_stale() && pulls.values().any(|pull| pull.spec.workload.is_some()) {
        return Some("the images of ImagePulls".to_owned());
    }
    let is_awaited =
        |pull: &&ImagePull| !pull.metadata.is_deleting() && !pull.status.progress.released.contains(&node.uid);
    let awaited = view.tenants.pulls_that_lack_nodes().into_iter().find(is_awaited)?;
    Some(format!("the images of ImagePull {}", awaited.metadata.key()))
}

/// For each policy, and for the node.
fn events(key: &str, node: &Node, consents: Vec<(&Meta, Consent)>) -> Vec<Effect> {
    let on_node = Kind::NODE.target(&Meta { name: node.name.clone(), uid: node.uid.clone(), ..Meta::default() });
    let (lifted, mut events) = (format!("Lifted {key} from {}", node.name), Vec::new());
    for (policy, consent) in consents {
        for about in [&Kind::POLICY.target(policy), &on_node] {
            events.push(match &consent {
                Consent::Given => Effect::notice(
                    about,
                    Reason::TaintLifted,
                    format!("{lifted}, which has the images of {}", policy.name),
                ),
                Consent::Forced(reason, cause) => Effect::warning(about, *reason, format!("{lifted} {cause}")),
            });
        }
    }
    events
}
