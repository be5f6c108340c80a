//! What the manager and a worker say to each other: an [`Order`] in, a [`Record`] out, and [`Report`]s in between.

mod order;
mod record;
mod report;
mod rule;

pub use order::*;
pub use record::*;
pub use report::*;
pub use rule::*;

pub use crate::api::text::{clip, size, some_of};
pub use crate::api::{
    Disk, DiskLimit, FROM_NO_REGISTRY, HeldLayers, ImageIndexes, KEPT_LAYERS_PERCENT, Mark, Outcome, Reason, Scan,
    Traffic, short_id,
};

/// Raised when a worker of the last release would misread a message, or be misread. The migration of a job's stored
/// progress then has its pods made anew, so the manager speaks this version only.
pub const VERSION: u32 = 2;

pub const ORDER_DIR: &str = "/run/stowage/order";
pub const ORDER_FILE: &str = "order.json";
/// Holds a folder for each pull secret, named by its position.
pub const SECRETS_DIR: &str = "/run/stowage/secrets";
/// Holds the job's key, and the [`ManagerEndpoint`].
pub const CHANNEL_DIR: &str = "/run/stowage/channel";
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const KEY_FILE: &str = "tls.key";
pub const MANAGER_FILE: &str = "manager.json";
/// containerd's content store, read-only.
pub const CONTENT_DIR: &str = "/run/stowage/content";
/// Starts the ID of each of Stowage's leases in containerd.
pub const LEASE_PREFIX: &str = "stowage-";
pub const POD_IP_VARIABLE: &str = "POD_IP";
/// The same path as in Eraser's pods, where scanners expect it.
pub const SOCKET_PATH: &str = "/run/cri/cri.sock";
/// Where a custom scanner's pipes are.
pub const PIPES_DIR: &str = "/run/eraser.sh/shared-data";
pub const SCRATCH_DIR: &str = "/tmp";
/// The variable that tells a kubelet-pull pod's init container of the disk guard.
pub const MAX_DISK_PERCENT_VARIABLE: &str = "STOWAGE_MAX_DISK_PERCENT";
/// Names the containers of kubelet-pull pods, whose images are not in use once they have exited.
pub const PULL_CONTAINER: &str = "stowage-pull-";
