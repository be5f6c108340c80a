//! Queues, flavors and namespaces, as the caches keep them.

use serde::Deserialize;

use super::workload::{Outlook, Workload};
use crate::api::{ConditionStatus, Conditions, Labels, Object, Requirement, Toleration};
use crate::nodes::{Quantity, Taint};
use crate::tenants::{PodSet, extended_resource_tolerations};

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
    pub(super) fn suits(&self, pod_set: &PodSet) -> bool {
        let tolerations =
            [&pod_set.tolerations[..], &self.spec.tolerations, &extended_resource_tolerations(pod_set)].concat();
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
    pub(super) is_open: bool,
    pub(super) spec: QueueSpec,
}

/// A ClusterQueue's spec.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct QueueSpec {
    pub stop_policy: String,
    pub namespace_selector: Option<Selector>,
    pub resource_groups: Vec<ResourceGroup>,
    #[serde(alias = "cohortName")]
    pub cohort: String,
    pub preemption: Preemption,
    /// `v1beta1` alone has this form.
    pub admission_checks: Vec<String>,
    pub admission_checks_strategy: Strategy,
}

/// Whom a queue may evict.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Preemption {
    pub within_cluster_queue: String,
    pub reclaim_within_cohort: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct QueueStatus {
    conditions: Conditions,
}

/// A label selector.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Selector {
    pub match_labels: Labels,
    pub match_expressions: Vec<Requirement>,
}

/// Resources that come from one flavor together.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ResourceGroup {
    pub covered_resources: Vec<String>,
    pub flavors: Vec<FlavorQuotas>,
}

/// One flavor of a resource group.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct FlavorQuotas {
    pub name: String,
    resources: Vec<Quota>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Quota {
    name: String,
    nominal_quota: Quantity,
}

/// The checks of a queue.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Strategy {
    pub admission_checks: Vec<Named>,
}

/// A check, and the flavors that it applies to.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Named {
    pub name: String,
    pub on_flavors: Vec<String>,
}

impl From<Object<QueueSpec, QueueStatus>> for ClusterQueue {
    fn from(Object { mut spec, status, .. }: Object<QueueSpec, QueueStatus>) -> Self {
        let everywhere = spec.admission_checks.drain(..).map(|name| Named { name, on_flavors: Vec::new() });
        spec.admission_checks_strategy.admission_checks.extend(everywhere);
        let is_inactive = status.conditions.get("Active").is_some_and(|active| active.status == ConditionStatus::False);
        Self { is_open: is_running(&spec.stop_policy) && !is_inactive, spec }
    }
}

impl ClusterQueue {
    /// Whether the workload would fit once the queue is empty. What a cohort could lend, only Kueue knows.
    pub(super) fn could_admit(&self, workload: &Workload) -> bool {
        let fits = |pod_set: &PodSet| {
            let requests = pod_set.requests();
            let each = |name: &str| if name == "pods" { Some(Quantity(1000)) } else { requests.get(name) };
            let is_within = |quota: &Quota| {
                each(&quota.name)
                    .is_none_or(|each| each.0.saturating_mul(pod_set.min_count.into()) <= quota.nominal_quota.0)
            };
            self.spec
                .resource_groups
                .iter()
                .all(|group| group.flavors.iter().any(|it| it.resources.iter().all(is_within)))
        };
        match workload.outlook {
            Outlook::Blocked => false,
            Outlook::Waiting if !self.spec.cohort.is_empty() => true,
            Outlook::Waiting | Outlook::Unknown => workload.pod_sets.iter().all(fits),
        }
    }
}

pub(super) fn is_running(stop_policy: &str) -> bool {
    matches!(stop_policy, "" | "None")
}

/// A LocalQueue as the cache holds it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct LocalQueue {
    #[serde(default)]
    pub(super) spec: LocalQueueSpec,
}

/// A LocalQueue's spec.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct LocalQueueSpec {
    pub cluster_queue: String,
    pub stop_policy: String,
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
    pub(super) labels: Option<Labels>,
}

type Unread = serde::de::IgnoredAny;

impl From<Object<Unread, Unread>> for Namespace {
    fn from(object: Object<Unread, Unread>) -> Self {
        Self { labels: Some(object.metadata.labels).filter(|labels| labels.heap_bytes() <= MAX_NAMESPACE_LABEL_BYTES) }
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
