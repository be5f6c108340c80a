//! What a running worker and the manager tell each other. The worker posts a [`Report`], and gets an [`Answer`].
//!
//! Each report is the worker's whole state, so a manager that has just started needs nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::ImageIndexes;
use crate::api::{Duration, is_default};

pub const MANAGER_PORT: u16 = 8443;
/// Reports go to this path, followed by the job's name.
pub const REPORTS_PATH: &str = "/v1/reports/";
pub const PEER_PORT: u16 = 8444;
/// A worker serves each layer at this path, followed by its digest.
pub const BLOBS_PATH: &str = "/v1/blobs/";
/// A pull is reported once it has run for this long.
pub const PROGRESS_AFTER: Duration = Duration::seconds(5);

/// A worker, by the address at which it serves layers.
pub type Peer = SocketAddr;

/// Where the leading manager takes reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManagerEndpoint {
    pub address: SocketAddr,
    /// In PEM.
    pub certificate: String,
}

/// All that the manager needs to know of a running worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub pod: String,
    pub address: Peer,
    pub pulls: Vec<PullProgress>,
    /// By digest.
    pub layers: BTreeMap<String, LayerState>,
    /// The images that are left to the kubelet, by position in the job's list.
    pub kubelet_images: BTreeMap<usize, KubeletState>,
    /// Peers from which this worker could get nothing.
    pub unreachable: BTreeSet<Peer>,
    /// Peers that sent it a layer which failed its digest.
    pub corrupt: BTreeSet<Peer>,
    pub stage: Stage,
    /// Whether any manager has answered this worker before.
    pub has_had_answer: bool,
}

impl Report {
    /// That of a worker which has nothing to tell yet.
    pub fn new(pod: String, address: Peer) -> Self {
        Self {
            pod,
            address,
            pulls: Vec::new(),
            layers: BTreeMap::new(),
            kubelet_images: BTreeMap::new(),
            unreachable: BTreeSet::new(),
            corrupt: BTreeSet::new(),
            stage: Stage::Pulling,
            has_had_answer: false,
        }
    }

    pub fn avoids(&self, peer: Peer) -> bool {
        self.unreachable.contains(&peer) || self.corrupt.contains(&peer)
    }
}

/// How far a worker has come. In every stage but the first, its whole record is in its log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Pulling,
    /// It keeps layers for the kubelet's pull on its node, and watches that.
    BesideHelper,
    Serving,
}

/// One pull that is under way. The bytes are those of the compressed layers that the node lacked, or 0 if unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PullProgress {
    /// The image's position in the job's list.
    pub index: usize,
    pub seconds: u32,
    pub bytes_done: u64,
    pub bytes_total: u64,
}

/// Whether a worker has a layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LayerState {
    /// The runtime has checked it against its digest.
    Held,
    Lacking(Lack),
}

/// A worker's efforts to get one layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lack {
    /// What it was last told.
    #[serde(skip_serializing_if = "is_default")]
    pub feed: Option<Feed>,
    /// How much has come from that feed.
    #[serde(skip_serializing_if = "is_default")]
    pub percent: u8,
    /// Of the image's download from the registry.
    pub pace: Pace,
    /// Bytes that were passed on to it unchecked have failed the digest.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_holder: bool,
}

/// Whether a download moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pace {
    /// It has only just been asked for.
    #[default]
    Starting,
    Advancing,
    Stalled,
}

/// Where a worker gets a layer from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Feed {
    Registry,
    /// A peer that has the whole layer.
    Holder(Peer),
    /// A peer that is getting the layer itself. `is_advancing` says whether the download behind that moves.
    Relay {
        peer: Peer,
        is_advancing: bool,
    },
    /// Every peer that could serve it is busy.
    Wait,
}

impl Feed {
    pub fn peer(self) -> Option<Peer> {
        match self {
            Self::Holder(peer) | Self::Relay { peer, .. } => Some(peer),
            Self::Registry | Self::Wait => None,
        }
    }
}

/// Where a node stands with an image that its kubelet has to pull.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum KubeletState {
    /// For its turn. `lacks` is the digest of a layer that it needs, once it knows of any.
    Waiting {
        lacks: Option<String>,
    },
    Pulling(Pace),
    Pulled(Vec<OfferedLayer>),
    Failed,
}

/// One layer of an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layer {
    pub digest: String,
    pub size: u64,
    /// The key of the snapshot that it and the layers below it unpack to.
    pub chain_id: String,
}

/// A layer of an image that a kubelet has pulled, and whether that node can serve it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OfferedLayer {
    pub layer: Layer,
    pub is_held: bool,
}

/// What a waiting node is to do about an image that its kubelet has to pull.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Turn {
    /// Another node's kubelet is pulling it.
    Wait,
    /// Have the kubelet pull it, for the others too.
    First,
    /// Have the kubelet pull it. Other nodes have failed at that, so nobody waits any longer.
    Alone,
    /// These are its layers: get the missing ones from peers before the kubelet pulls.
    Receive(Vec<OfferedLayer>),
}

/// The manager's answer to a [`Report`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Answer {
    /// For each layer that the worker lacks, by digest.
    pub feeds: BTreeMap<String, Feed>,
    /// For each image that it waits for, by position in the job's list.
    pub turns: BTreeMap<usize, Turn>,
    /// The images that the kubelet of its node has reported as pulled.
    pub kubelet_pulled: ImageIndexes,
    /// That kubelet will pull no more for this job.
    pub has_kubelet_ended: bool,
    /// Nobody needs this worker once its own pulls are done.
    pub may_leave: bool,
    pub next_report_in: Duration,
}
