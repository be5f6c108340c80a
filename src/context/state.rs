//! What the controllers observe, as plain data. The manager builds it from its caches, and the simulation from its model.

use std::fmt;
use std::sync::Arc;

use crate::api::{AdmissionCheck, ImageJob, ImageList, NodeImagePolicy};
use crate::cluster::{Cached, Versions};
use crate::eraser::exclusions::ExclusionList;
use crate::eraser::{ConfigMap, EraserState};
use crate::kueue::{KueueState, Workload};
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;
use crate::settings::Settings;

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
    pub kueue: KueueState,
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
    EraserConfig(&'a Versions<'a, ConfigMap>),
    EraserState,
    ExclusionList(&'a Versions<'a, ExclusionList>),
    AdmissionCheck(&'a Versions<'a, AdmissionCheck>),
    Workload(&'a Versions<'a, Workload>),
    /// One of the other objects that the Kueue check reads, in words.
    KueueSetup(&'static str),
}

impl Change<'_> {
    /// Whether it may change the answer for every workload, or the conditions of every check.
    pub fn affects_all_of_kueue(&self) -> bool {
        match self {
            Self::Startup | Self::AdmissionCheck(_) | Self::KueueSetup(_) => true,
            Self::Workload(workload) => workload.is_health_change(),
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
            Self::EraserConfig(config) => describe("ConfigMap", config, |config| config.metadata.key()),
            Self::EraserState => "the stored state of Eraser's schedule changed".to_owned(),
            Self::ExclusionList(list) => describe("ConfigMap", list, |list| list.metadata.key()),
            Self::AdmissionCheck(check) => describe("AdmissionCheck", check, |check| check.metadata.key()),
            Self::Workload(workload) => describe("Workload", workload, |workload| workload.metadata.key()),
            Self::KueueSetup(what) => format!("{what} changed"),
        })
    }
}
