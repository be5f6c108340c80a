//! Queues and flavors, and which waiting workloads are next.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Deserialize;

use super::{CONTROLLER_NAME, KueueState, MULTI_KUEUE, Outlook, Workload, WorkloadPhase};
use crate::api::{CheckSettings, ConditionStatus, Conditions, Labels, Object, Reason, Requirement, Toleration};
use crate::nodes::{Quantity, Taint, has_labels};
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
    fn suits(&self, pod_set: &PodSet) -> bool {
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
    is_open: bool,
    spec: QueueSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct QueueSpec {
    stop_policy: String,
    namespace_selector: Option<Selector>,
    resource_groups: Vec<ResourceGroup>,
    #[serde(alias = "cohortName")]
    cohort: String,
    preemption: Preemption,
    /// `v1beta1` alone has this form.
    admission_checks: Vec<String>,
    admission_checks_strategy: Strategy,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Preemption {
    within_cluster_queue: String,
    reclaim_within_cohort: String,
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
    flavors: Vec<FlavorQuotas>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct FlavorQuotas {
    name: String,
    resources: Vec<Quota>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Quota {
    name: String,
    nominal_quota: Quantity,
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

impl ClusterQueue {
    /// Whether the workload would fit once the queue is empty. What a cohort could lend, only Kueue knows.
    fn could_admit(&self, workload: &Workload) -> bool {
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

/// A workload without quota, in a queue that uses a check of ours.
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

    /// The flavors of the other resource groups, on which a pod with resource claims may draw. Only Kueue's own
    /// configuration says which devices count as which resource.
    pub fn flavors_for_claims<'a>(&self, state: &'a KueueState, pod_set: &PodSet) -> Vec<&'a Flavor> {
        let named =
            self.queue.spec.resource_groups.iter().filter(|_| pod_set.has_claims).flat_map(|group| &group.flavors);
        named.filter_map(|named| Some(&**state.flavors.get(&named.name)?)).collect()
    }
}

impl KueueState {
    fn queue_of(&self, workload: &Workload) -> Option<(&LocalQueueSpec, &ClusterQueue)> {
        let local = &self.local_queues.get(&format!("{}/{}", workload.metadata.namespace, workload.queue))?.spec;
        Some((local, self.cluster_queues.get(&local.cluster_queue)?))
    }

    /// Whether its queue lets it evict workloads of a lower priority.
    pub fn may_preempt(&self, workload: &Workload) -> bool {
        self.queue_of(workload).is_some_and(|(_, queue)| {
            let Preemption { within_cluster_queue, reclaim_within_cohort } = &queue.spec.preemption;
            [within_cluster_queue, reclaim_within_cohort].iter().any(|policy| !matches!(policy.as_str(), "" | "Never"))
        })
    }

    /// The workload in its queue, wherever in line it stands. `None` unless that uses a check of ours.
    pub fn in_queue<'a>(&'a self, workload: &'a Workload) -> Option<QueueHead<'a>> {
        let (_, queue) = self.queue_of(workload)?;
        let checks = &queue.spec.admission_checks_strategy.admission_checks;
        let ours = checks.iter().filter_map(|named| Some((named, self.check(&named.name, CONTROLLER_NAME)?)));
        let (check, object) = ours.min_by_key(|(named, _)| &named.name)?;
        let is_remote = checks.iter().any(|named| self.check(&named.name, MULTI_KUEUE).is_some());
        (!is_remote).then(|| QueueHead { workload, settings: self.settings(object), queue, check })
    }

    /// The first `warmAhead` waiting workloads of each queue. Those that cannot be admitted do not count.
    pub fn heads(&self) -> Vec<QueueHead<'_>> {
        let mut lines = BTreeMap::<&str, Vec<&Workload>>::new();
        let readable = self.workloads.values().filter(|workload| workload.unreadable.is_none());
        for workload in readable.filter(|workload| workload.phase == WorkloadPhase::Queued) {
            let Some((local, queue)) = self.queue_of(workload) else { continue };
            // One that could not be warmed would only keep the next from it.
            let has_failed = workload.images_ready().is_some_and(|ours| {
                ours.because(Reason::WarmingFailed) && ours.observed_generation == Some(workload.metadata.generation)
            });
            if is_running(&local.stop_policy) && queue.is_open && !has_failed {
                lines.entry(&local.cluster_queue).or_default().push(workload);
            }
        }
        lines.into_values().flat_map(|line| self.heads_of(line)).collect()
    }

    fn heads_of<'a>(&'a self, mut line: Vec<&'a Workload>) -> Vec<QueueHead<'a>> {
        let Some(any) = line.first().and_then(|workload| self.in_queue(workload)) else { return Vec::new() };
        // With no selector at all, the queue serves no namespace.
        let Some(selector) = &any.queue.spec.namespace_selector else { return Vec::new() };
        let is_served = |workload: &&Workload| {
            self.namespaces.get(&workload.metadata.namespace).and_then(|it| it.labels.as_ref()).is_some_and(|labels| {
                has_labels(labels, selector.match_labels.iter())
                    && selector.match_expressions.iter().all(|it| it.accepts(labels.get(&it.key)))
            })
        };
        let has_flavor =
            |head: &QueueHead<'_>| head.workload.pod_sets.iter().any(|it| head.flavors(self, it).is_some());
        line.sort_by_key(|workload| (Reverse(workload.priority), workload.queued_since));
        let admissible = line.into_iter().filter(is_served).filter(|workload| any.queue.could_admit(workload));
        let heads = admissible.map(|workload| QueueHead { workload, settings: any.settings.clone(), ..any });
        heads.filter(has_flavor).take(any.settings.warm_ahead as usize).collect()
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
