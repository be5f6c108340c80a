//! The manager's command line.

use std::net::{IpAddr, SocketAddr};

use super::logging::LogFormat;
use crate::api::{IfRegistryFails, MAX_COPIES};
use crate::image::Reference;
use crate::nodes::Quantity;
use crate::protocol::{POD_IP_VARIABLE, TrivyOptions};
use crate::settings::{
    DEFAULT_COPIES, DEFAULT_MAX_DISK_PERCENT, DEFAULT_MAX_NODES, DEFAULT_MAX_TASKS_PER_NODE,
    DEFAULT_UNPACK_PARALLELISM, Scanning, Settings,
};

/// The flags of `stowage manager`.
#[derive(Debug, clap::Args)]
pub struct Flags {
    /// The namespace for worker pods, pull secrets and the lease
    #[arg(long, env = "POD_NAMESPACE", default_value = "stowage-system")]
    pub namespace: String,
    /// Stowage's own image, for the pods that it starts
    #[arg(long, env = "STOWAGE_IMAGE", value_parser = image)]
    pub image: String,
    /// The pull policy for that image
    #[arg(long, default_value = "IfNotPresent", value_parser = ["IfNotPresent", "Always", "Never"])]
    pub image_pull_policy: String,
    /// A Secret for pulling that image; may be repeated
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pub image_pull_secrets: Vec<String>,
    /// The service account of worker pods, which get no token
    #[arg(long)]
    pub worker_service_account: Option<String>,
    /// The priority class of worker pods
    #[arg(long)]
    pub worker_priority_class: Option<String>,
    /// The SELinux type of worker pods, such as spc_t
    #[arg(long)]
    pub worker_selinux_type: Option<String>,
    /// The runtime's socket on nodes that have no stowage.dev/runtime-socket annotation [default: by distribution]
    #[arg(long)]
    pub runtime_socket: Option<String>,
    /// containerd's root folder on nodes that have no stowage.dev/containerd-root annotation [default: as each node reports]
    #[arg(long)]
    pub containerd_root: Option<String>,
    /// How many nodes all jobs together may work on at once
    #[arg(long, default_value_t = DEFAULT_MAX_NODES, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub max_nodes: u16,
    /// How many pods all jobs and checks together may run on one node; urgent ones get one more
    #[arg(long, default_value_t = DEFAULT_MAX_TASKS_PER_NODE, value_parser = clap::value_parser!(u16).range(1..=100))]
    pub max_tasks_per_node: u16,
    /// How full a pull may make a node's image disk, unless its job says otherwise; 100 turns the guard off
    #[arg(long, default_value_t = DEFAULT_MAX_DISK_PERCENT, value_parser = clap::value_parser!(u32).range(..=100))]
    pub max_disk_percent: u32,
    /// Whether the nodes of a job take layers from each other, unless the job says otherwise
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub share: bool,
    /// A node that lacks less than this of an image takes it from the registry
    #[arg(long, default_value = "64Mi", value_parser = bytes)]
    pub share_min_size: u64,
    /// How many nodes keep the layers of each policy's and each lasting ImagePull's images, where containerd discards them
    #[arg(long, default_value_t = DEFAULT_COPIES, value_parser = clap::value_parser!(u16).range(..=MAX_COPIES as i64))]
    pub share_copies: u16,
    /// How many layers a worker unpacks at once on containerd 2.2 or later, up to the node's cores; 1 turns that off
    #[arg(long, default_value_t = DEFAULT_UNPACK_PARALLELISM, value_parser = clap::value_parser!(u16).range(1..=64))]
    pub unpack_parallelism: u16,
    /// The address at which workers reach this replica. Without it, jobs neither share layers nor show progress
    #[arg(long, env = POD_IP_VARIABLE)]
    pub pod_ip: Option<IpAddr>,
    /// Leave the user of pods in tenants' namespaces to the cluster's admission, as OpenShift requires
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    pub cluster_assigns_users: bool,
    /// The image that holds Trivy
    #[arg(long, default_value = "ghcr.io/aquasecurity/trivy:0.70.0", value_parser = image)]
    pub trivy_image: String,
    /// A mirror of Trivy's vulnerability database
    #[arg(long)]
    pub trivy_db_repository: Option<String>,
    /// A mirror of Trivy's Java database
    #[arg(long)]
    pub trivy_java_db_repository: Option<String>,
    /// A Secret with credentials for those mirrors
    #[arg(long)]
    pub trivy_db_secret: Option<String>,
    /// Serve Kueue's admission checks
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub kueue: bool,
    /// Serve teams' ImagePulls
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    pub image_pulls: bool,
    /// How full an ImagePull may make a node's image disk, if that is less than --max-disk-percent
    #[arg(long, value_parser = clap::value_parser!(u32).range(..=100))]
    pub image_pull_max_disk_percent: Option<u32>,
    /// What an ImagePull's node does if the registry cannot be reached, or answers 5xx, 429 or 404
    #[arg(long, value_enum, default_value = "Fail")]
    pub image_pull_if_registry_fails: IfRegistryFails,
    /// The ConfigMap that holds Eraser's configuration
    #[arg(long, env = "ERASER_CONFIGMAP_NAME", default_value = "eraser-manager-config")]
    pub eraser_config: String,
    /// A further namespace to read Eraser's exclusion lists from; may be repeated
    #[arg(long = "exclusion-namespace", value_name = "NAME")]
    pub exclusion_namespaces: Vec<String>,
    /// Run the controllers only while holding the lease
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub leader_elect: bool,
    /// This replica's name in the lease [default: a new one for each process]
    #[arg(long, env = "POD_NAME")]
    pub identity: Option<String>,
    /// Where to serve /healthz, /readyz and /metrics [default: port 8080 of every address]
    #[arg(long)]
    pub listen: Option<SocketAddr>,
    /// error, warn, info, debug or trace
    #[arg(long, default_value = "info")]
    pub log_level: tracing::Level,
    /// How each line of the log is written
    #[arg(long, value_enum, default_value = "text")]
    pub log_format: LogFormat,
}

impl Flags {
    pub fn settings(&self) -> Settings {
        let trivy = TrivyOptions {
            db_repository: self.trivy_db_repository.clone().unwrap_or_default(),
            java_db_repository: self.trivy_java_db_repository.clone().unwrap_or_default(),
            ..TrivyOptions::default()
        };
        Settings {
            namespace: self.namespace.clone(),
            image: self.image.clone(),
            image_pull_policy: self.image_pull_policy.clone(),
            pull_secrets: self.image_pull_secrets.clone(),
            worker_account: self.worker_service_account.clone(),
            priority_class: self.worker_priority_class.clone(),
            selinux_type: self.worker_selinux_type.clone(),
            runtime_socket: self.runtime_socket.clone(),
            containerd_root: self.containerd_root.clone(),
            max_nodes: self.max_nodes.into(),
            max_tasks_per_node: self.max_tasks_per_node.into(),
            max_disk_percent: self.max_disk_percent,
            serves_kueue: self.kueue,
            serves_image_pulls: self.image_pulls,
            image_pull_max_disk_percent: self.image_pull_max_disk_percent.filter(|it| *it < self.max_disk_percent),
            image_pull_if_registry_fails: self.image_pull_if_registry_fails,
            copies: self.share_copies.into(),
            share: self.share,
            min_shared_bytes: self.share_min_size,
            unpack_parallelism: self.unpack_parallelism.into(),
            assigns_users: self.cluster_assigns_users,
            scanning: Scanning {
                trivy_image: self.trivy_image.clone(),
                trivy,
                trivy_secret: self.trivy_db_secret.clone(),
                ..Scanning::default()
            },
            ..Settings::default()
        }
    }
}

fn image(text: &str) -> Result<String, crate::image::Malformed> {
    text.parse::<Reference>().map(|_| text.to_owned())
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    Quantity::parse(text).map(|Quantity(thousandths)| thousandths / 1000).ok_or("write a size like 64Mi or 1Gi")
}
