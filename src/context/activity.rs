//! Which nodes are idle. No cache holds all pods, so a node's pods are listed when that matters.

use std::collections::BTreeMap;

use futures::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::api::Duration;
use crate::cluster::ApiClient;
use crate::nodes::visits::IdleNodes;
use crate::pods::Pod;

const LISTS_AT_ONCE: usize = 16;
/// A reconcile waits this long at most. A node that has not been listed by then counts as busy.
const TIME_LIMIT: Duration = Duration::seconds(10);

/// What the latest lists have shown, by the node's name.
#[derive(Default)]
pub struct NodeActivity(Mutex<BTreeMap<String, Sight>>);

struct Sight {
    is_idle: bool,
    expires: Timestamp,
}

impl NodeActivity {
    pub async fn idle_among(&self, nodes: Vec<String>, api: &ApiClient) -> IdleNodes {
        let now = Timestamp::now();
        // The reconciles that follow each other share one round of lists, which takes longer in a larger cluster.
        let expires = Duration::milliseconds(3000 + 10 * nodes.len() as u64).after(now);
        let unknown: Vec<_> = {
            let mut known = self.0.lock();
            known.retain(|_, sight| now < sight.expires);
            nodes.iter().filter(|node| !known.contains_key(*node)).cloned().collect()
        };
        let list = |node: String| async move {
            let mut is_idle = true;
            match api.for_each_pod_on(&node, |pod: Pod| is_idle &= !pod.occupies_its_node()).await {
                Ok(()) => drop(self.0.lock().insert(node, Sight { is_idle, expires })),
                Err(error) => tracing::warn!(node, %error, "cannot tell whether the node is idle"),
            }
        };
        let lists = futures::stream::iter(unknown).for_each_concurrent(LISTS_AT_ONCE, list);
        let _ = tokio::time::timeout(TIME_LIMIT.as_std(), lists).await;
        let known = self.0.lock();
        nodes.into_iter().filter(|node| known.get(node).is_some_and(|sight| sight.is_idle)).collect()
    }
}
