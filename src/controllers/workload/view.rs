//! What a workload's reconcile reads. Pure.

use jiff::Timestamp;

use super::presence::RecentImages;
use crate::api::{ImageJob, Store, in_namespace};
use crate::cluster::Refusals;
use crate::context::ClusterState;
use crate::image::{Fingerprint, Reference};
use crate::kueue::{KueueState, Workload};
use crate::nodes::{InventorySummary, Node};
use crate::pods::{PLACEHOLDER, Pod};
use crate::settings::Settings;
use crate::tenants::{LimitRange, RuntimeClass};

/// All that the planners read, for any workload.
pub struct View<'a> {
    pub kueue: &'a KueueState,
    pub nodes: &'a Store<Node>,
    pub inventories: &'a Store<InventorySummary>,
    pub pods: &'a Store<Pod>,
    pub jobs: &'a Store<ImageJob>,
    pub limit_ranges: &'a Store<LimitRange>,
    pub runtime_classes: &'a Store<RuntimeClass>,
    pub recent: &'a RecentImages,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
}

impl<'a> View<'a> {
    pub fn new(state: &'a ClusterState, recent: &'a RecentImages, refusals: &'a Refusals) -> Self {
        let ClusterState { kueue, nodes, inventories, pods, jobs, tenants, settings, .. } = state;
        let (limit_ranges, runtime_classes) = (&tenants.limits, &tenants.runtime_classes);
        Self { kueue, nodes, inventories, pods, jobs, limit_ranges, runtime_classes, recent, refusals, settings }
    }

    /// Its placeholders. Its helpers are their jobs' concern.
    pub(super) fn pods_of(&self, workload: &'a Workload) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let pods = in_namespace(self.pods, &workload.metadata.namespace);
        pods.filter(|pod| pod.metadata.is_owned_by(&workload.metadata) && pod.role() == PLACEHOLDER)
    }

    pub(super) fn workload_of(&self, pod: &Pod) -> Option<&'a Workload> {
        let workload = self.kueue.workloads.get(&key_of_owner(pod)?)?;
        pod.metadata.is_owned_by(&workload.metadata).then_some(workload)
    }

    /// Whether the node has the image. The kubelet still decides whether a pod of this namespace may use it.
    pub(super) fn has(&self, node: &Node, image: Fingerprint, namespace: &str, now: Timestamp) -> bool {
        self.recent.shows_present(node, InventorySummary::of(self.inventories, node), image, namespace, now)
    }

    /// Whether any node has the image, which shows that its name is no typo.
    pub(super) fn is_known(&self, workload: &Workload, image: &Reference, now: Timestamp) -> bool {
        let image = image.fingerprint();
        self.nodes.values().any(|node| self.has(node, image, &workload.metadata.namespace, now))
    }
}

/// The key of the workload that a placeholder says it belongs to.
pub(super) fn key_of_owner(pod: &Pod) -> Option<String> {
    pod.metadata
        .owner_of_kind("Workload")
        .filter(|_| pod.role() == PLACEHOLDER)
        .map(|owner| format!("{}/{}", pod.metadata.namespace, owner.name))
}
