//! What a running worker and the manager tell each other. The worker posts a [`Report`], and gets an [`Answer`].
//!
//! Each report is the worker's whole state, so a manager that has just started needs nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{Fault, ImageIndexes, ImageToPull};
use crate::api::{Duration, is_default};

pub const MANAGER_PORT: u16 = 8443;
/// Reports go to this path, followed by the job's name.
pub const REPORTS_PATH: &str = "/v1/reports/";
pub const PEER_PORT: u16 = 8444;
/// A worker serves each layer at this path, followed by its digest.
pub const BLOBS_PATH: &str = "/v1/blobs/";
/// The largest config, manifest or index that a worker reads.
pub const LARGEST_DOCUMENT: u64 = 4 << 20;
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
    pub stage: Stage,
    pub pulls: Vec<PullProgress>,
    /// In the order in which they are unpacked.
    pub layers: Vec<LayerReport>,
    /// Whether its node can download some of an image's layers and leave the others to other nodes.
    pub can_split: bool,
    /// Whether it can serve a layer that is still arriving.
    pub serves_partial: bool,
    /// Peers from which it gets nothing, or too little.
    pub avoided: BTreeSet<Peer>,
    /// Peers that sent it a layer which failed its digest.
    pub corrupt: BTreeSet<Peer>,
    /// The images that are left to the kubelet, by position in the job's list.
    pub images: BTreeMap<usize, ImageReport>,
    /// For a holder's worker: the images that its node has, by position in the job's list.
    pub offers: BTreeMap<usize, Offer>,
    /// The images that it is copying.
    pub copying: ImageIndexes,
    /// Whether the kubelet is pulling another image, which a helper might keep a pod waiting behind.
    pub is_kubelet_busy: bool,
    /// Whether any manager has answered this worker before.
    pub has_had_answer: bool,
}

impl Report {
    /// That of a worker which has nothing to tell yet.
    pub fn new(pod: String, address: Peer) -> Self {
        Self {
            pod,
            address,
            stage: Stage::Pulling,
            pulls: Vec::new(),
            layers: Vec::new(),
            can_split: false,
            serves_partial: false,
            avoided: BTreeSet::new(),
            corrupt: BTreeSet::new(),
            images: BTreeMap::new(),
            offers: BTreeMap::new(),
            copying: ImageIndexes::default(),
            is_kubelet_busy: false,
            has_had_answer: false,
        }
    }

    pub fn avoids(&self, peer: Peer) -> bool {
        self.avoided.contains(&peer) || self.corrupt.contains(&peer)
    }
}

/// An image that a holder has. A worker that copies it believes none of this without checking it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Offer {
    /// Its index, if it has one, its manifest and its config, in that order. The holder serves them as it does layers.
    pub documents: Vec<Descriptor>,
    pub layers: Vec<Layer>,
    /// Whether it came from no registry.
    pub is_local: bool,
}

impl Offer {
    pub fn digest(&self) -> Option<&str> {
        self.documents.first().map(|target| target.digest.as_str())
    }

    pub fn id(&self) -> Option<&str> {
        self.documents.last().map(|config| config.digest.as_str())
    }
}

/// A reference to a blob, as in a manifest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: String,
    pub size: u64,
}

/// How far a worker has come. In every stage but the first, its record is in its log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Pulling,
    /// It watches the kubelet's pull on its node, and logs a second record when that has ended.
    BesideHelper,
    Serving,
    /// It has pulled nothing, and serves what its node had before.
    Holding,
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

/// One layer of an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layer {
    pub digest: String,
    pub size: u64,
    pub media_type: String,
    /// The digest of its uncompressed content.
    pub diff_id: String,
    /// The name of the snapshot that it and the layers below it unpack to.
    pub chain_id: String,
}

impl Layer {
    /// Only the runtime's own pull has the keys to an encrypted layer, and the address of a foreign one.
    pub fn is_plain(&self) -> bool {
        !["encrypted", "foreign", "nondistributable"].iter().any(|kind| self.media_type.contains(kind))
    }
}

/// A document is passed between workers as a layer is.
impl From<&Descriptor> for Layer {
    fn from(Descriptor { media_type, digest, size }: &Descriptor) -> Self {
        Self { digest: digest.clone(), size: *size, media_type: media_type.clone(), ..Self::default() }
    }
}

/// How much a worker has of one layer, and how it gets the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LayerReport {
    pub digest: String,
    pub size: u64,
    pub bytes: u64,
    pub state: LayerState,
    /// The node has it from another repository, so it must not be passed on to a team's other nodes.
    #[serde(skip_serializing_if = "is_default")]
    pub is_private: bool,
    /// Bytes that were passed on to it unchecked have failed the digest.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_holder: bool,
}

/// What a worker is doing about a layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum LayerState {
    #[default]
    Wanted,
    /// Its node takes it from the registry.
    Downloading(Download),
    Receiving(Peer),
    /// The runtime has checked it against its digest.
    Held,
}

/// A node's download of one layer from the registry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Download {
    pub pace: Pace,
    /// In bytes a second, once that has been measured.
    pub rate: Option<u64>,
    /// It cannot give way to another node's, as a kubelet's cannot.
    pub is_fixed: bool,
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

/// Where a worker is to get a layer from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Feed {
    /// From the registry, for the other nodes too.
    Origin,
    Peer(Parent),
    /// Another job's worker is bringing it to this node.
    #[serde(rename_all = "camelCase")]
    Neighbor {
        is_advancing: bool,
    },
    /// Nobody can supply it yet.
    Wait,
}

/// The peer that a worker takes a layer from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Parent {
    pub peer: Peer,
    /// How much of the layer it could serve at its last report.
    pub bytes: u64,
    pub is_holder: bool,
    /// Whether the bytes come from a holder, or from a download that moves.
    pub is_advancing: bool,
    /// What the registry was last seen to give for this layer, in bytes a second, or 0.
    pub origin_rate: u64,
}

/// Where a node stands with an image that its kubelet has to pull.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageReport {
    pub state: KubeletState,
    /// Those of the image that the kubelet has pulled. Before that, those of a pull from the same repository that is
    /// running on the node, which may be anyone's.
    pub layers: Option<Vec<Layer>>,
    /// That pull began before the worker did, so the pod that asked for it may have gone.
    pub is_earlier: bool,
}

/// How far a kubelet's pull has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum KubeletState {
    /// The worker waits to learn the image's layers, or that its own kubelet is to find them out.
    #[default]
    Waiting,
    Pulling,
    Stalled,
    Pulled,
    Failed,
    /// The disk guard has refused or stopped it. `needs` is the room that it is known to take, or 0.
    NoRoom {
        fault: Fault,
        needs: u64,
    },
}

/// How a worker learns the layers of an image that kubelets pull.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Resolution {
    /// Another node's kubelet is about to show them.
    #[default]
    Wait,
    /// From its own kubelet's pull.
    ByKubelet,
    /// The registry has confirmed these to the job's requester.
    Layers(Vec<Layer>),
}

/// The manager's answer to an [`ImageReport`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageAnswer {
    pub resolution: Resolution,
    /// The layers that a holder has for the tag. They can be fetched while the resolution is open.
    pub suggestion: Option<Vec<Layer>>,
    /// The room that an earlier try on this node has shown the image to need, or 0.
    pub needs: u64,
    /// A real pod on the node waits for an image of its repository, so that pull must not be stopped.
    pub is_awaited_by_pod: bool,
    /// The kubelet has failed, and another worker is copying the image to this node.
    pub is_being_copied: bool,
}

/// Tells a worker that its node's kubelet will pull no more for the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeletEnd {
    pub pulled: ImageIndexes,
    /// The images that the worker's second record is to report on.
    pub to_measure: Vec<ImageToPull>,
}

/// The manager's answer to a [`Report`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Answer {
    /// For each layer that the worker lacks, by digest.
    pub feeds: BTreeMap<String, Feed>,
    /// By position in the job's list.
    pub images: BTreeMap<usize, ImageAnswer>,
    /// For each image that the worker is copying: what each holder offers.
    pub offers: BTreeMap<usize, BTreeMap<Peer, Offer>>,
    pub kubelet_end: Option<KubeletEnd>,
    /// Nobody needs this worker any more.
    pub may_leave: bool,
    pub next_report_in: Duration,
}
