//! Which waiting workloads are next, and which flavors they could get.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::queues::*;
use super::state::{CONTROLLER_NAME, KueueState, MULTI_KUEUE};
use super::workload::{Workload, WorkloadPhase};
use crate::api::{CheckSettings, Reason};
use crate::nodes::has_labels;
use crate::tenants::PodSet;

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
