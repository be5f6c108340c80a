//! Which nodes to send a pod to, when most of them need none. Pure.
//!
//! Karpenter removes a node only once no pod has come or gone for a while, so regular visits keep an idle node alive.

use std::collections::{BTreeMap, BTreeSet};

use super::Node;
use crate::api::Reason;

/// After this many retries, the pause between them is at its longest, and an idle node's own trouble is left to it.
const RETRIES_FOR_IDLE_NODES: u32 = 6;

/// The names of the nodes that are known to run nothing but DaemonSets' pods.
pub type IdleNodes = BTreeSet<String>;

/// A node whose last pull has failed.
pub struct FailedNode<'a> {
    pub node: &'a Node,
    /// `None` if that is no longer known.
    pub cause: Option<Reason>,
}

/// The nodes that retry number `retries` goes to, in name order. Where a cause would be the same on every node, one
/// node of each platform finds out for the others whether it has gone.
pub fn to_retry<'a>(failed: &[FailedNode<'a>], idle: &IdleNodes, retries: u32) -> Vec<&'a Node> {
    let mut likeliest = BTreeMap::new();
    for FailedNode { node, cause } in failed {
        if let Some(cause) = cause.filter(|cause| cause.is_common_to_nodes()) {
            likeliest.entry(node.platform()).or_insert(cause);
        }
    }
    let mut chosen = Vec::new();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for FailedNode { node, cause } in failed {
        match cause.or(likeliest.get(node.platform()).copied()).filter(|cause| cause.is_common_to_nodes()) {
            Some(cause) => groups.entry((node.platform(), cause)).or_default().push(*node),
            None if retries < RETRIES_FOR_IDLE_NODES || !idle.contains(&node.name) => chosen.push(*node),
            None => {}
        }
    }
    for ((_, cause), mut nodes) in groups {
        if nodes.iter().any(|node| !idle.contains(&node.name)) {
            nodes.retain(|node| !idle.contains(&node.name));
        }
        // A registry that does not answer may be one node's trouble after all, so for that the nodes take turns.
        let turn = if matches!(cause, Reason::PullFailed | Reason::Timeout) { retries as usize } else { 0 };
        chosen.push(nodes[turn % nodes.len()]);
    }
    chosen.sort_by_key(|node| &node.name);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Reason::*;
    use crate::testing::node;

    #[test]
    fn a_retry_goes_to_one_busy_node_for_each_platform_and_common_cause() {
        let nodes = ["a", "b", "c", "d"]
            .map(|name| node(name, &[("kubernetes.io/arch", if name == "d" { "arm64" } else { "amd64" })]));
        let typo = Some(ImageNotFound);
        for (causes, idle, retries, expected) in [
            ([typo; 4], "", 0, "ad"),
            ([typo; 4], "", 7, "ad"),
            ([typo; 4], "ad", 7, "bd"),
            ([typo; 4], "abcd", 7, "ad"),
            ([typo, None, None, typo], "", 1, "ad"),
            ([typo, Some(PullDenied), typo, typo], "", 1, "abd"),
            ([Some(PullFailed); 4], "", 1, "bd"),
            ([Some(PullFailed); 4], "b", 1, "cd"),
            ([None; 4], "", 0, "abcd"),
            ([Some(DiskFull); 4], "ab", 5, "abcd"),
            ([Some(DiskFull); 4], "ab", 6, "cd"),
        ] {
            let failed: Vec<_> = nodes.iter().zip(causes).map(|(node, cause)| FailedNode { node, cause }).collect();
            let chosen = to_retry(&failed, &idle.chars().map(String::from).collect(), retries);
            let names: String = chosen.iter().map(|node| node.name.as_str()).collect();
            assert_eq!(names, expected, "{causes:?} with {idle:?} idle, at retry {retries}");
        }
    }
}
