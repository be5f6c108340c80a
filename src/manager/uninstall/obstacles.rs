//! What would be stranded if Stowage went now. Pure.

use serde_json::Value;

use crate::api::text;
use crate::context::ClusterState;
use crate::kueue::CONTROLLER_NAME;
use crate::nodes::{InventorySummary, Node};

/// The nodes whose inventories show a pin of Stowage's.
pub fn pinned_nodes(state: &ClusterState) -> Vec<&Node> {
    let has_pins =
        |node: &&Node| InventorySummary::even_if_empty(&state.inventories, node).is_some_and(|it| !it.pins.is_empty());
    state.nodes.values().map(|node| &**node).filter(has_pins).collect()
}

/// Each names its objects, and what to do. `checks` and `queues` are Kueue's AdmissionChecks and ClusterQueues.
pub fn find(state: &ClusterState, checks: &[Value], queues: &[Value]) -> Vec<String> {
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let mut obstacles = Vec::new();
    for check in checks.iter().filter(|check| check["spec"]["controllerName"] == CONTROLLER_NAME).map(name) {
        let uses_it = |queue: &&Value| {
            let lists =
                [&queue["spec"]["admissionChecks"], &queue["spec"]["admissionChecksStrategy"]["admissionChecks"]];
            lists.into_iter().filter_map(Value::as_array).flatten().any(|it| *it == check || it["name"] == check)
        };
        let users = text::some_of(queues.iter().filter(uses_it).map(name));
        obstacles.extend((!users.is_empty()).then(|| {
            format!("The ClusterQueue {users} would admit nothing: take the AdmissionCheck {check} out of its spec")
        }));
    }
    let policies = || state.policies.values().map(|policy| &**policy);
    let tainted: Vec<_> =
        state.nodes.values().filter_map(|node| Some((&node.name, *node.startup_taints(policies()).first()?))).collect();
    if let Some((_, key)) = tainted.first() {
        let nodes = text::some_of(tainted.iter().map(|(node, _)| node));
        obstacles.push(format!(
            "{nodes} would keep a startup taint: take {key} out of the node pool, and run `kubectl taint node NODE {key}-`"
        ));
    }
    let away = text::some_of(pinned_nodes(state).into_iter().filter(|node| !node.ready).map(|node| &node.name));
    obstacles.extend(
        (!away.is_empty())
            .then(|| format!("{away} would keep pinned images, and is not Ready: repair or delete the node")),
    );
    obstacles
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{from_json, holder_inventory, node, nodes, store};

    #[test]
    fn a_queue_with_our_check_a_startup_taint_and_a_pin_out_of_reach_are_each_named() {
        let object = |name: &str, spec: Value| json!({"metadata": {"name": name}, "spec": spec});
        let checks = [
            object("ours", json!({"controllerName": CONTROLLER_NAME})),
            object("other", json!({"controllerName": "a"})),
        ];
        let queues = [
            object("old", json!({"admissionChecks": ["ours"]})),
            object("new", json!({"admissionChecksStrategy": {"admissionChecks": [{"name": "ours"}]}})),
            object("free", json!({"admissionChecks": ["other"]})),
        ];
        let mut state = ClusterState::default();
        assert_eq!(find(&state, &checks, &queues[2..]), [""; 0]);

        let with_taint = |name, key| Node { taints: vec![from_json(json!({"key": key}))], ..node(name, &[]) };
        let away = Node { ready: false, ..node("away", &[]) };
        state.nodes.objects = nodes([with_taint("young", "warming"), with_taint("gpu", "dedicated"), away]).into();
        state.policies.objects = store([object("pool", json!({"startupTaint": "warming"}))]).into();
        state.inventories.objects =
            store([holder_inventory("away", json!([{"names": ["a.io/app:1"], "pinnedBy": ["pool"]}]))]).into();
        let found = find(&state, &checks, &queues);
        let starts = [
            "The ClusterQueue old, new would",
            "young would keep a startup taint: take warming",
            "away would keep pinned",
        ];
        assert!(
            found.len() == 3 && found.iter().zip(starts).all(|(words, start)| words.starts_with(start)),
            "{found:#?}"
        );
    }
}
