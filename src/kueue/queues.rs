//! Queues and flavors, and which waiting workloads are next.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Deserialize;

use super::{CONTROLLER_NAME, KueueState, MULTI_KUEUE, PodSet, Workload, WorkloadPhase};
use crate::api::{CheckSettings, ConditionStatus, Conditions, Labels, Object, Reason, Requirement};
use crate::nodes::{Taint, Toleration, has_labels};

const MAX_NAMESPACE_LABEL_BYTES: usize = 16 << 10;

/// A ResourceFlavor as the cache holds it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Flavor {
    #[serde(default)]
    pub spec: FlavorSpec,
}

/// Which nodes a flavor stands for, and what it adds to their pods.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FlavorSpec {
    pub node_labels: Labels,
    pub tolerations: Vec<Toleration>,
    node_taints: Vec<Taint>,
}

impl Flavor {
    fn suits(&self, pod_set: &PodSet) -> bool {
        let tolerations = [&pod_set.tolerations[..], &self.spec.tolerations].concat();
        let labels = &self.spec.node_labels;
        let allows = |it: &Requirement| labels.get(&it.key).is_none_or(|value| it.accepts(Some(value)));
        !self.spec.node_taints.iter().any(|taint| taint.repels(&tolerations))
            && pod_set.selector.iter().all(|(key, wanted)| labels.get(key).is_none_or(|value| value == wanted))
            && (pod_set.terms.is_empty() || pod_set.terms.iter().any(|term| term.match_expressions.iter().all(allows)))
    }
}

/// Its status changes with every workload, so it is cut down at once, and those changes trigger nothing.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<QueueSpec, QueueStatus>")]
pub struct ClusterQueue {
    is_open: bool,
    spec: QueueSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct QueueSpec {
    stop_policy: String,
    namespace_selector: Option<Selector>,
    resource_groups: Vec<ResourceGroup>,
    /// `v1beta1` alone has this form.
    admission_checks: Vec<String>,
    admission_checks_strategy: Strategy,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct QueueStatus {
    conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceGroup {
    covered_resources: Vec<String>,
    flavors: Vec<Named>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    admission_checks: Vec<Named>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Named {
    name: String,
    on_flavors: Vec<String>,
}

impl From<Object<QueueSpec, QueueStatus>> for ClusterQueue {
    fn from(Object { mut spec, status, .. }: Object<QueueSpec, QueueStatus>) -> Self {
        let everywhere = spec.admission_checks.drain(..).map(|name| Named { name, on_flavors: Vec::new() });
        spec.admission_checks_strategy.admission_checks.extend(everywhere);
        let is_inactive = status.conditions.get("Active").is_some_and(|active| active.status == ConditionStatus::False);
        Self { is_open: is_running(&spec.stop_policy) && !is_inactive, spec }
    }
}

fn is_running(stop_policy: &str) -> bool {
    matches!(stop_policy, "" | "None")
}

/// A LocalQueue as the cache holds it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct LocalQueue {
    #[serde(default)]
    spec: LocalQueueSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LocalQueueSpec {
    cluster_queue: String,
    stop_policy: String,
}

impl LocalQueue {
    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>() + self.spec.cluster_queue.len() + self.spec.stop_policy.len()
    }
}

/// A namespace, cut down to what a ClusterQueue selects it by.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<Unread, Unread>")]
pub struct Namespace {
    /// `None` if they are too large to keep. Its workloads are then checked, but not warmed ahead.
    labels: Option<Labels>,
}

type Unread = serde::de::IgnoredAny;

impl From<Object<Unread, Unread>> for Namespace {
    fn from(object: Object<Unread, Unread>) -> Self {
        Self { labels: Some(object.metadata.labels).filter(|labels| labels.heap_bytes() <= MAX_NAMESPACE_LABEL_BYTES) }
    }
}

/// A waiting workload that is near the front of a queue which uses a check of ours.
pub struct QueueHead<'a> {
    pub workload: &'a Workload,
    pub settings: CheckSettings,
    queue: &'a ClusterQueue,
    check: &'a Named,
}

impl QueueHead<'_> {
    /// For each resource group that the pod set draws on, the flavors that it could get, in Kueue's order. `None` if
    /// it could get none that our check applies to.
    pub fn flavors<'a>(&self, state: &'a KueueState, pod_set: &PodSet) -> Option<Vec<Vec<&'a Flavor>>> {
        let (requests, checked) = (pod_set.requests(), &self.check.on_flavors);
        let is_asked = |resource: &String| resource == "pods" || requests.get(resource).is_some();
        let groups =
            self.queue.spec.resource_groups.iter().filter(|group| group.covered_resources.iter().any(is_asked));
        let mut is_checked = checked.is_empty();
        let mut choices = Vec::new();
        for group in groups {
            let known =
                group.flavors.iter().filter_map(|named| Some((&named.name, &**state.flavors.get(&named.name)?)));
            let mut viable: Vec<_> = known.filter(|(_, flavor)| flavor.suits(pod_set)).collect();
            if viable.iter().any(|(name, _)| checked.contains(name)) {
                viable.retain(|(name, _)| checked.contains(name));
                is_checked = true;
            }
            viable.first()?;
            choices.push(viable.into_iter().map(|(_, flavor)| flavor).collect());
        }
        is_checked.then_some(choices)
    }
}

impl KueueState {
    /// The first `warmAhead` waiting workloads of each queue.
    pub fn heads(&self) -> Vec<QueueHead<'_>> {
        let mut lines = BTreeMap::<&str, Vec<&Workload>>::new();
        let readable = self.workloads.values().filter(|workload| workload.unreadable.is_none());
        for workload in readable.filter(|workload| workload.phase == WorkloadPhase::Queued) {
            let local = self.local_queues.get(&format!("{}/{}", workload.metadata.namespace, workload.queue));
            // One that was sent back for a bad image would only keep the next from being warmed.
            let is_bad = workload.images_ready().is_some_and(|ours| ours.because(Reason::BadImage));
            if let Some(local) = local.filter(|local| is_running(&local.spec.stop_policy) && !is_bad) {
                lines.entry(&local.spec.cluster_queue).or_default().push(workload);
            }
        }
        lines
            .into_iter()
            .filter_map(|(name, line)| self.heads_of(self.cluster_queues.get(name)?, line))
            .flatten()
            .collect()
    }

    fn heads_of<'a>(&'a self, queue: &'a ClusterQueue, mut line: Vec<&'a Workload>) -> Option<Vec<QueueHead<'a>>> {
        let checks = &queue.spec.admission_checks_strategy.admission_checks;
        let ours = checks.iter().filter_map(|named| Some((named, self.check(&named.name, CONTROLLER_NAME)?)));
        let (check, object) = ours.min_by_key(|(named, _)| &named.name).filter(|_| queue.is_open)?;
        if checks.iter().any(|named| self.check(&named.name, MULTI_KUEUE).is_some()) {
            return None;
        }
        // With no selector at all, the queue serves no namespace.
        let selector = queue.spec.namespace_selector.as_ref()?;
        let is_served = |workload: &&Workload| {
            self.namespaces.get(&workload.metadata.namespace).and_then(|it| it.labels.as_ref()).is_some_and(|labels| {
                has_labels(labels, selector.match_labels.iter())
                    && selector.match_expressions.iter().all(|it| it.accepts(labels.get(&it.key)))
            })
        };
        line.sort_by_key(|workload| (Reverse(workload.priority), workload.queued_since));
        let settings = self.settings(object);
        let first = line.into_iter().filter(is_served).take(settings.warm_ahead as usize);
        Some(first.map(|workload| QueueHead { workload, settings: settings.clone(), queue, check }).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn a_namespaces_labels_are_kept_unless_they_are_huge() {
        let labels_of = |count: usize| {
            let labels: Value = (0..count).map(|n| (format!("label{n}"), "value")).collect();
            from_json::<Namespace>(json!({"metadata": {"labels": labels}})).labels
        };
        assert_eq!(labels_of(100).unwrap().get("label99"), Some("value"));
        assert_eq!(labels_of(10_000), None);
    }
}
