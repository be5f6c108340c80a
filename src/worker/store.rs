//! What fetching and unpacking need of a node's runtime. containerd is one store, and the tests have one in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use tonic::Status;

use crate::protocol::Layer;

/// A node's layers. All that is written belongs to a lease, and goes with that unless an image refers to it by then.
pub trait Store: Clone + Send + Sync + 'static {
    type Writer: Writer;
    type Reader: Reader;
    type Unfinished: Unfinished;

    /// Whether a [`Reader`] can read a layer that is still arriving.
    fn serves_partial(&self) -> bool;

    /// The result may be some milliseconds old.
    async fn activity(&self) -> Result<Arc<Activity>, Status>;

    /// `None` unless the node has all of the layer.
    async fn blob(&self, digest: &str) -> Result<Option<Blob>, Status>;

    /// Keeps a layer, also one that is yet to be written.
    async fn hold(&self, lease: &str, digest: &str) -> Result<(), Status>;

    /// Opens the runtime's own download of a layer. Every pull of that layer on this node then waits, until the
    /// writer commits or is dropped.
    async fn claim(&self, lease: &str, layer: &Layer) -> Result<Claim<Self::Writer>, Status>;

    /// Drops what has arrived of a layer that is not whole.
    async fn discard(&self, layer: &Layer);

    fn reader(&self, digest: &str) -> Self::Reader;

    async fn is_unpacked(&self, layer: &Layer) -> Result<bool, Status>;

    /// Makes the snapshot of a layer that the node holds. It fails, and keeps nothing, if the diffID is wrong.
    async fn unpack(&self, lease: &str, layer: &Layer, parent: Option<&Layer>) -> Result<(), Status>;

    /// Whether [`Self::apply_alone`] may be used.
    async fn can_rebase(&self) -> bool;

    /// Writes a layer's files without those of the layers below. It fails, and keeps nothing, unless they are certain
    /// to be what [`Self::unpack`] would write.
    async fn apply_alone(&self, lease: &str, layer: &Layer) -> Result<Self::Unfinished, Status>;
}

/// A layer's files, which are no snapshot yet. Dropping it removes them.
pub trait Unfinished {
    /// The parent's snapshot must be there.
    async fn commit(self, parent: Option<&Layer>) -> Result<(), Status>;
}

/// The answer to a claim.
pub enum Claim<W> {
    Open(W),
    /// The node has the layer, and the lease now holds it.
    Held,
    /// Someone else is writing it.
    Busy,
}

/// An open download of one layer. Dropping it keeps what has been written.
pub trait Writer {
    /// How much has been written, also by earlier writers.
    fn offset(&self) -> u64;

    async fn truncate(&mut self) -> Result<(), Status>;

    /// If this is cancelled, nothing of `data` has been written.
    async fn write(&mut self, data: Bytes) -> Result<(), Status>;

    /// Makes it a blob that came from `source`. It fails with `FailedPrecondition` if the digest is wrong.
    async fn commit(self, source: &str) -> Result<(), Status>;
}

/// Reads one layer as it grows.
pub trait Reader: Send + 'static {
    /// The next bytes from `offset`, or none if no more have arrived. `is_held` says whether the layer is whole.
    fn read(&mut self, offset: u64, is_held: bool) -> impl Future<Output = Result<Bytes, Status>> + Send;
}

/// A layer that is whole.
#[derive(Clone, Debug, Default)]
pub struct Blob {
    /// The repositories that pulls have named it in, as [`Name::source`](crate::image::Name::source) writes them.
    pub sources: BTreeSet<String>,
    pub created: Timestamp,
}

/// What is being pulled on a node.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// By digest, how much has arrived of each blob that anyone has begun and not finished.
    pub downloads: BTreeMap<String, u64>,
    pub pulls: Vec<Pull>,
}

/// One pull, which is known by its lease.
#[derive(Clone, Debug, Default)]
pub struct Pull {
    pub lease: String,
    pub began: Timestamp,
    pub owner: Owner,
    /// `None` until its manifest and config are in.
    pub image: Option<Arc<ResolvedImage>>,
    /// The digests of the blobs that it has begun to write.
    pub writing: BTreeSet<String>,
    /// The chain IDs of the layers that the runtime has begun to unpack for it, and not finished.
    pub unpacking: BTreeSet<String>,
}

/// Who has asked for a pull.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Owner {
    /// The kubelet, or any other client that is not Stowage.
    #[default]
    Kubelet,
    Worker,
    /// A worker whose claims look like downloads.
    SharingWorker,
}

/// What a manifest and its config say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResolvedImage {
    pub layers: Vec<Layer>,
    /// The repositories that the node has fetched this manifest from.
    pub sources: BTreeSet<String>,
}

impl Pull {
    pub fn needs(&self, digest: &str) -> bool {
        self.image.iter().flat_map(|image| &image.layers).any(|layer| layer.digest == digest)
    }
}

/// The layers from the first that is not unpacked. A pull downloads all of those.
pub async fn missing<'a>(store: &impl Store, layers: &'a [Layer]) -> Result<&'a [Layer], Status> {
    for (position, layer) in layers.iter().enumerate() {
        if !store.is_unpacked(layer).await? {
            return Ok(&layers[position..]);
        }
    }
    Ok(&[])
}

/// A layer that an image repeats counts once.
pub fn compressed_bytes(layers: &[Layer]) -> u64 {
    let sizes: BTreeMap<_, _> = layers.iter().map(|layer| (&layer.digest, layer.size)).collect();
    sizes.into_values().fold(0, u64::saturating_add)
}
