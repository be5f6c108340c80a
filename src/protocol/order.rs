//! The work for one pod.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Mark, Rule, Scan, VERSION};
use crate::api::{DiskLimit, Duration, is_default};
use crate::image::{Pattern, Reference};

/// What is protected changes, so an order to remove is good for this long.
pub const ORDER_LIFE: Duration = Duration::seconds(60);

/// What the manager tells a worker to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub version: u32,
    pub issued: Timestamp,
    /// The socket's path on the node, for messages.
    pub host_socket: String,
    pub task: Task,
}

impl Order {
    pub fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let unreadable = |error| format!("the order cannot be read: {error}");
        match serde_json::from_str::<Versioned>(json).map_err(unreadable)?.version {
            VERSION => serde_json::from_str(json).map_err(unreadable),
            other => Err(format!("the order has version {other}, and this worker reads version {VERSION}")),
        }
    }
}

/// The work in an order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Pull(PullTask),
    /// Reports on images that the kubelet pulled. It has a pod of its own only if the pulling worker could not stay.
    Measure {
        images: Vec<ImageToPull>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pins: Option<Pins>,
        /// That of the worker which could not stay. One that loses its runtime's socket leaves its leases behind.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lease_prefix: Option<String>,
    },
    /// Lists what a removal could take.
    Survey(Selection),
    Trivy(TrivyTask),
    /// Offers what a removal could take to a custom scanner, and returns its choice.
    Relay(Selection),
    Remove(RemoveTask),
}

/// The images that a worker is to pull, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PullTask {
    pub images: Vec<ImageToPull>,
    pub secrets: Vec<String>,
    pub fetch: Fetch,
    /// Whether the runtime pulls without the Secrets. A kubelet that checks pods' credentials exempts the images that
    /// it has not pulled itself, so a private one must be left to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_anonymous: bool,
    /// Without it, the disk guard is off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_disk_percent: Option<DiskLimit>,
    /// Starts the ID of each containerd lease. It is the same for every attempt, so that each clears up after one that
    /// was killed.
    pub lease_prefix: String,
    /// The host folder in which the pod looks for containerd's content store, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub containerd_root: Option<String>,
    /// Whether the job has no retry left on this node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_last_attempt: bool,
    /// Without it, the worker neither reports progress nor shares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<ChannelTerms>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pins: Option<Pins>,
    /// The node keeps the layers of the images that have at least this size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_kept_bytes: Option<u64>,
    /// How many layers may be unpacked at once, where the runtime allows more than one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unpack_parallelism: usize,
}

/// How a worker reports to the manager while it runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChannelTerms {
    pub job: String,
    pub pod: String,
    /// The Secret that holds the job's key.
    pub secret: String,
    pub shares: bool,
    /// A team's worker passes on only the layers that have come from the repositories of the team's own images.
    pub is_for_team: bool,
    /// An image of which the node lacks less is pulled from the registry.
    pub min_bytes: u64,
}

/// The images that one policy pins on a node. It pins no others afterwards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pins {
    pub policy: String,
    pub images: Vec<Reference>,
}

/// What to do about an image that has to be pulled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fetch {
    Pull,
    /// Pull, and leave to the kubelet what the registry does not give to the runtime.
    PullOrLeave,
    /// Leave it to the kubelet.
    Leave,
    /// Only say that it would be pulled.
    Report,
    /// Pull nothing, and serve to the job's nodes what this one has of it.
    Serve,
}

/// One image to pull.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageToPull {
    /// Its position in the job's list.
    pub index: usize,
    #[serde(serialize_with = "Reference::serialize_as_written")]
    pub image: Reference,
    /// Whether to ask the registry even if the node has it. For [`Task::Measure`]: whether the kubelet has.
    pub always: bool,
    /// The digest that the registry has given for it. A node that has that one does not ask again, and a holder serves
    /// that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The ID that the name had before the kubelet pulled it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_id: Option<Mark>,
    /// Its size on another node, if any has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// Its registry has used up the job's retries with 429s, and is not to be asked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_rate_limited: bool,
    /// Its layers that are newer than this on the node are counted. Without it, none are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counts_since: Option<Timestamp>,
    /// Set if the registry has failed, and the image is to come from other nodes alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<CopyTerms>,
}

/// Which of the images that other nodes offer under a name may be copied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CopyTerms {
    pub identity: ImageIdentity,
    /// The registry has refused the name, so only an image that came from no registry will do.
    pub must_be_local: bool,
}

/// What a name stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageIdentity {
    Digest(String),
    /// The ID on which all holders agree.
    Id(Mark),
}

impl ImageToPull {
    pub fn new(index: usize, image: Reference) -> Self {
        Self {
            index,
            image,
            always: false,
            digest: None,
            earlier_id: None,
            bytes: None,
            is_rate_limited: false,
            counts_since: None,
            copy: None,
        }
    }
}

/// Which images may be removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Selection {
    pub remove: Vec<Pattern>,
    pub protect: Vec<Rule>,
    /// When each image, by short ID, was first seen or last seen in use. One that is not listed is new.
    pub last_active: BTreeMap<String, Timestamp>,
    /// Spare what has been active after this.
    pub active_after: Option<Timestamp>,
    pub keep_newest: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub referenced: Option<Referenced>,
}

/// The images that `keepReferenced` spares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Referenced {
    pub rule: Rule,
    /// Whether they are spared from a pattern that has no wildcard too.
    pub even_if_named: bool,
    /// For a clean of a full disk: they go after all others, if that brings the disk down to this.
    pub full_disk_percent: Option<u32>,
}

/// The removal that a worker is to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RemoveTask {
    pub selection: Selection,
    /// With a scan, the verdicts by short ID. An image with none stays.
    pub verdicts: Option<BTreeMap<String, Verdict>>,
    pub target_disk_percent: Option<u32>,
    pub dry_run: bool,
}

/// What a scanner has said of one image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Clean,
    /// With what was found.
    Condemned(String),
    /// With the scanner's error.
    Unscannable(String),
}

/// The images that a worker is to scan with Trivy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrivyTask {
    pub short_ids: Vec<String>,
    pub scan: Scan,
    pub options: TrivyOptions,
}

/// The options of Trivy's that Eraser's configuration and the chart can set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrivyOptions {
    /// Trivy's own default if empty; likewise the lists.
    pub db_repository: String,
    pub java_db_repository: String,
    pub package_types: Vec<String>,
    pub ignored_statuses: Vec<String>,
    pub image_timeout: Duration,
}

impl Default for TrivyOptions {
    fn default() -> Self {
        Self {
            db_repository: String::new(),
            java_db_repository: String::new(),
            package_types: Vec::new(),
            ignored_statuses: Vec::new(),
            image_timeout: Duration::seconds(600),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_of_another_version_is_refused_by_name() {
        let error = Order::parse(r#"{"version": 3, "task": "new"}"#).unwrap_err();
        assert_eq!(error, "the order has version 3, and this worker reads version 2");
    }
}
