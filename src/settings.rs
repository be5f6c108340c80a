//! How this installation is set up. The manager fills it from its flags, and then from Eraser's configuration.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ResourceRequirements;

use crate::api::{DiskLimit, IfRegistryFails, Pulling};
use crate::nodes::InventorySummary;
use crate::nodes::{LabelSelector, Node};
use crate::protocol::TrivyOptions;

/// Eraser's label for a node that is left alone, or in an `include` filter, for one that is not.
pub const FILTER_LABEL: &str = "eraser.sh/cleanup.filter";
/// Eraser's label for the kind of run. A job's pods inherit it.
pub const TYPE_LABEL: &str = "eraser.sh/type";

pub const DEFAULT_COPIES: u16 = 2;
pub const DEFAULT_UNPACK_PARALLELISM: u16 = 4;
pub const DEFAULT_MAX_NODES: u16 = 250;
pub const DEFAULT_MAX_TASKS_PER_NODE: u16 = 2;
/// The kubelet collects images above 84%, and evicts pods at 85%, unless it is told otherwise.
pub const DEFAULT_MAX_DISK_PERCENT: u32 = 83;

/// How this installation is set up.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub namespace: String,
    /// Stowage's own image, and how to get it.
    pub image: String,
    pub image_pull_policy: String,
    pub pull_secrets: Vec<String>,
    pub worker_account: Option<String>,
    pub priority_class: Option<String>,
    pub pod_labels: BTreeMap<String, String>,
    pub selinux_type: Option<String>,
    pub runtime_socket: Option<String>,
    pub containerd_root: Option<String>,
    /// Nodes in flight over all jobs.
    pub max_nodes: usize,
    pub max_tasks_per_node: usize,
    /// For pulls that name no level of their own.
    pub max_disk_percent: u32,
    /// Whether the Kueue check is on.
    pub serves_kueue: bool,
    /// Whether ImagePulls are served.
    pub serves_image_pulls: bool,
    /// The level for their pulls, if it is to be lower than `max_disk_percent`.
    pub image_pull_max_disk_percent: Option<u32>,
    pub image_pull_if_registry_fails: IfRegistryFails,
    /// How many nodes keep the layers of a policy's or a lasting ImagePull's images.
    pub copies: usize,
    /// For jobs that do not say whether to share layers.
    pub share: bool,
    pub min_shared_bytes: u64,
    /// How many layers a worker may unpack at once.
    pub unpack_parallelism: usize,
    /// This replica's [`ManagerEndpoint`](crate::protocol::ManagerEndpoint) as JSON, if workers can reach it.
    pub endpoint: Option<String>,
    /// Whether the cluster's admission picks the user of pods in tenants' namespaces, as OpenShift's does.
    pub assigns_users: bool,
    /// Set in the uninstall hook, which takes every pin away and runs no other job.
    pub is_uninstalling: bool,
    /// When this process began.
    pub started: Timestamp,
    pub node_filter: NodeFilter,
    pub scanning: Scanning,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespace: String::new(),
            image: String::new(),
            image_pull_policy: String::new(),
            pull_secrets: Vec::new(),
            worker_account: None,
            priority_class: None,
            pod_labels: BTreeMap::new(),
            selinux_type: None,
            runtime_socket: None,
            containerd_root: None,
            max_nodes: DEFAULT_MAX_NODES.into(),
            max_tasks_per_node: DEFAULT_MAX_TASKS_PER_NODE.into(),
            max_disk_percent: DEFAULT_MAX_DISK_PERCENT,
            serves_kueue: true,
            serves_image_pulls: false,
            image_pull_max_disk_percent: None,
            image_pull_if_registry_fails: IfRegistryFails::Fail,
            copies: DEFAULT_COPIES.into(),
            share: true,
            min_shared_bytes: 64 << 20,
            unpack_parallelism: DEFAULT_UNPACK_PARALLELISM.into(),
            endpoint: None,
            assigns_users: false,
            is_uninstalling: false,
            started: Timestamp::default(),
            node_filter: NodeFilter::default(),
            scanning: Scanning::default(),
        }
    }
}

impl Settings {
    /// Whether the manager may create and delete pods in teams' namespaces.
    pub fn makes_helpers(&self) -> bool {
        self.serves_kueue || self.serves_image_pulls
    }

    /// The disk guard for a pull that names `own_percent`, or none.
    pub fn disk_limit(&self, own_percent: Option<u32>) -> Option<DiskLimit> {
        DiskLimit::new(own_percent.unwrap_or(self.max_disk_percent))
    }

    pub fn shares(&self, pulling: &Pulling) -> bool {
        pulling.share.unwrap_or(self.share)
    }

    /// The size from which an image's layers are worth keeping for other nodes, if any are. A pod needs its small
    /// images in an outage too.
    pub fn min_kept_bytes(&self, pulling: &Pulling) -> Option<u64> {
        if pulling.copies_from_nodes() { Some(0) } else { self.shares(pulling).then_some(self.min_shared_bytes) }
    }

    pub fn socket_of<'a>(&'a self, node: &'a Node) -> &'a str {
        let socket = node.annotated_socket.as_deref().or(self.runtime_socket.as_deref()).unwrap_or(node.usual_socket);
        socket.strip_prefix("unix://").unwrap_or(socket)
    }

    /// The folder in which containerd keeps its data on a node, unless that has another runtime.
    pub fn containerd_root_of(&self, node: &Node, inventory: Option<&InventorySummary>) -> Option<String> {
        let usual = node.usual_root?;
        let reported = inventory.and_then(|inventory| inventory.containerd_root.as_deref());
        let root = node.annotated_root.as_deref().or(self.containerd_root.as_deref()).or(reported).unwrap_or(usual);
        // The API server would refuse the whole pod for such a path.
        let is_valid = root.starts_with('/') && root.split('/').all(|part| part != "..");
        is_valid.then(|| root.to_owned())
    }
}

/// Which nodes images may be removed from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFilter {
    /// Whether the selectors name the only nodes to clean, and not those to leave alone.
    pub include: bool,
    pub selectors: Vec<LabelSelector>,
}

impl NodeFilter {
    pub fn allows(&self, node: &Node) -> bool {
        let selected =
            node.labels.get(FILTER_LABEL).is_some() || self.selectors.iter().any(|each| each.matches(&node.labels));
        selected == self.include
    }
}

/// How the pods that scan images are set up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scanning {
    pub trivy_image: String,
    pub trivy: TrivyOptions,
    /// A Secret with the database mirror's credentials.
    pub trivy_secret: Option<String>,
    pub custom: Option<CustomScanner>,
    /// A container's `resources`, for either scanner.
    pub resources: Option<ResourceRequirements>,
    /// Host folders that either scanner reads.
    pub host_paths: Vec<String>,
}

/// Someone else's scanner, and all that it expects to find in its pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CustomScanner {
    pub image: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// ConfigMap names, and where to mount them.
    pub config_maps: Vec<(String, String)>,
}
