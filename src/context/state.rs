//! What the controllers observe, as plain data. The manager builds it from its caches, and the simulation from its model.

use std::fmt;
use std::sync::Arc;

use crate::api::{AdmissionCheck, ImageJob, ImageList, ImagePull, NodeImagePolicy};
use crate::cluster::{Cached, Versions};
use crate::eraser::exclusions::ExclusionList;
use crate::eraser::{ConfigMap, EraserState};
use crate::kueue::{KueuePod, KueueState, StatefulSet, Workload};
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;
use crate::protocol::ImageHash;
use crate::settings::Settings;
use crate::tenants::{
    AppImages, AppPod, LabelledNamespace, Member, NamedImage, ReferencedImages, Referrer, TenantState,
};

/// Every cache at one moment. It is cheap to make, and must not be kept across an `await`.
#[derive(Debug, Default)]
pub struct ClusterState {
    pub settings: Arc<Settings>,
    pub nodes: Cached<Node>,
    pub inventories: Cached<InventorySummary>,
    pub pods: Cached<Pod>,
    pub jobs: Cached<ImageJob>,
    pub policies: Cached<NodeImagePolicy>,
    pub lists: Cached<ImageList>,
    pub eraser: EraserState,
    pub tenants: TenantState,
    pub kueue: KueueState,
}

impl ClusterState {
    /// What `keepReferenced` spares, or why that is not known. It is `None` until the workloads have been listed.
    pub fn referenced_images(&self) -> Option<Result<&ReferencedImages, String>> {
        let TenantState { apps, revisions, known_references, .. } = &self.tenants;
        if apps.iter().any(|cache| cache.is_listing) || revisions.iter().any(|cache| cache.is_listing) {
            return None;
        }
        let reasons = apps.iter().map(|it| &it.stale_reason).chain(revisions.iter().map(|it| &it.stale_reason));
        if let Some(reason) = reasons.flatten().next() {
            return Some(Err(reason.to_string()));
        }
        Some(Ok(known_references.get_or_init(|| {
            let images_of = |workload: &Workload| -> Vec<_> {
                let members = workload.pod_sets.iter().flat_map(|pod_set| &pod_set.members);
                let named = |member: &Member| NamedImage {
                    hash: ImageHash::of_reference(&member.image),
                    is_never_pulled: member.preloaded,
                };
                members.map(named).collect()
            };
            let workloads: Vec<_> = self.kueue.workloads.values().map(|it| (&it.metadata, images_of(it))).collect();
            let queued = workloads.iter().map(|(meta, images)| Referrer {
                namespace: &meta.namespace,
                created: meta.creation_timestamp.as_second(),
                images,
            });
            ReferencedImages::of(apps.iter().map(|it| &**it), revisions.iter().map(|it| &**it), queued)
        })))
    }
}

/// Something that may call for a reconcile. Each controller's `triggers` says of which objects.
#[derive(Debug)]
pub enum Change<'a> {
    /// The controller has just started, and has heard of nothing that is in the caches.
    Startup,
    Node(&'a Versions<'a, Node>),
    Inventory(&'a Versions<'a, InventorySummary>),
    Pod(&'a Versions<'a, Pod>),
    Job(&'a Versions<'a, ImageJob>),
    /// A worker of the job with this name has reported something new.
    WorkerReport(&'a str),
    Policy(&'a Versions<'a, NodeImagePolicy>),
    List(&'a Versions<'a, ImageList>),
    ImagePull(&'a Versions<'a, ImagePull>),
    /// A Deployment, or another kind that an ImagePull can be for.
    App(&'a Versions<'a, AppImages>),
    /// One that has, or had, the label for pre-pulling.
    Namespace(&'a Versions<'a, LabelledNamespace>),
    /// A pod that is, or was, Pending.
    PendingPod(&'a Versions<'a, AppPod>),
    RuntimeClass,
    EraserConfig(&'a Versions<'a, ConfigMap>),
    EraserState,
    ExclusionList(&'a Versions<'a, ExclusionList>),
    AdmissionCheck(&'a Versions<'a, AdmissionCheck>),
    Workload(&'a Versions<'a, Workload>),
    KueuePod(&'a Versions<'a, KueuePod>),
    StatefulSet(&'a Versions<'a, StatefulSet>),
    /// One of the other objects that the Kueue check reads, in words.
    KueueSetup(&'static str),
}

impl Change<'_> {
    /// Whether it may change the answer for every workload, or the conditions of every check.
    pub fn affects_all_of_kueue(&self) -> bool {
        match self {
            Self::Startup | Self::AdmissionCheck(_) | Self::KueueSetup(_) | Self::RuntimeClass => true,
            Self::Workload(workload) => workload.is_health_change(),
            Self::KueuePod(pod) => pod.is_health_change(),
            Self::StatefulSet(set) => set.is_health_change(),
            _ => false,
        }
    }
}

impl fmt::Display for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn describe<T>(kind: &str, versions: &Versions<'_, T>, key: fn(&T) -> String) -> String {
            match (versions.old, versions.new) {
                (None, Some(new)) => format!("{kind} {} was added", key(new)),
                (Some(_), Some(new)) => format!("{kind} {} changed", key(new)),
                (Some(old), None) => format!("{kind} {} was deleted", key(old)),
                (None, None) => format!("the health of the {kind} cache changed"),
            }
        }
        f.write_str(&match self {
            Self::Startup => "the controller started".to_owned(),
            Self::Node(node) => describe("Node", node, |node| node.name.clone()),
            Self::Inventory(inventory) => describe("ImageInventory", inventory, |it| it.node.to_string()),
            Self::Pod(pod) => describe("Pod", pod, |pod| pod.metadata.key()),
            Self::Job(job) => describe("ImageJob", job, |job| job.metadata.key()),
            Self::WorkerReport(_) => "a worker reported".to_owned(),
            Self::Policy(policy) => describe("NodeImagePolicy", policy, |policy| policy.metadata.key()),
            Self::List(list) => describe("ImageList", list, |list| list.metadata.key()),
            Self::ImagePull(pull) => describe("ImagePull", pull, |pull| pull.metadata.key()),
            Self::App(app) => describe("workload", app, |app| app.key.to_string()),
            Self::Namespace(namespace) => describe("labelled Namespace", namespace, |it| it.metadata.key()),
            Self::PendingPod(pod) => describe("a Pending pod in", pod, |pod| pod.namespace.to_string()),
            Self::RuntimeClass => "a RuntimeClass changed".to_owned(),
            Self::EraserConfig(config) => describe("ConfigMap", config, |config| config.metadata.key()),
            Self::EraserState => "the stored state of Eraser's schedule changed".to_owned(),
            Self::ExclusionList(list) => describe("ConfigMap", list, |list| list.metadata.key()),
            Self::AdmissionCheck(check) => describe("AdmissionCheck", check, |check| check.metadata.key()),
            Self::Workload(workload) => describe("Workload", workload, |workload| workload.metadata.key()),
            Self::KueuePod(pod) => describe("a workload's pod in", pod, |pod| pod.namespace.to_string()),
            Self::StatefulSet(_) => "a StatefulSet changed".to_owned(),
            Self::KueueSetup(what) => format!("{what} changed"),
        })
    }
}
