//! containerd as a [`Store`].

use std::sync::Arc;

use bytes::Bytes;
use tonic::Status;

use super::client::Containerd;
use super::content::{self, Content, ContentWriter};
use super::files::{FileReader, Files, READ_BYTES};
use super::snapshots::Snapshots;
use crate::protocol::Layer;
use crate::worker::store::{Activity, Blob, Claim, Reader, Store};

/// The snapshotters that download whole layers. Others fetch files when they are read, and have nothing to share.
const EAGER_SNAPSHOTTERS: [&str; 8] =
    ["overlayfs", "native", "btrfs", "zfs", "devmapper", "erofs", "blockfile", "fuse-overlayfs"];

/// A node's containerd, with the snapshotter that its CRI unpacks for.
#[derive(Clone)]
pub struct NodeStore {
    pub containerd: Containerd,
    snapshots: Snapshots,
    files: Option<Files>,
}

impl NodeStore {
    /// `pod` is the worker's own. Fails with the reason why the node cannot share.
    pub async fn open(containerd: &Containerd, pod: &str, files: Option<Files>) -> Result<Self, String> {
        match containerd.snapshotter_of(pod).await {
            Ok(Some(name)) if EAGER_SNAPSHOTTERS.contains(&name.as_str()) => {
                Ok(Self { containerd: containerd.clone(), snapshots: containerd.snapshots(&name), files })
            }
            Ok(Some(name)) => Err(format!("the snapshotter {name} is not known to download whole layers")),
            Ok(None) => Err("the runtime does not list the worker's own container".to_owned()),
            Err(status) => Err(format!("cannot learn the runtime's snapshotter: {}", status.message())),
        }
    }

    pub(super) fn snapshotter(&self) -> &str {
        &self.snapshots.snapshotter
    }
}

impl Store for NodeStore {
    type Writer = ContentWriter;
    type Reader = LayerReader;

    fn serves_partial(&self) -> bool {
        self.files.is_some()
    }

    async fn activity(&self) -> Result<Arc<Activity>, Status> {
        self.containerd.observer.activity().await
    }

    async fn blob(&self, digest: &str) -> Result<Option<Blob>, Status> {
        let blob = self.containerd.content.blob(digest).await?;
        Ok(blob
            .map(|blob| Blob { sources: content::sources(&blob), created: blob.created_at.unwrap_or_default().into() }))
    }

    async fn hold(&self, lease: &str, digest: &str) -> Result<(), Status> {
        self.containerd.leases.hold(lease, digest).await
    }

    async fn claim(&self, lease: &str, layer: &Layer) -> Result<Claim<ContentWriter>, Status> {
        self.containerd.content.claim(lease, layer).await
    }

    async fn discard(&self, layer: &Layer) {
        self.containerd.content.abort(layer).await;
    }

    fn reader(&self, digest: &str) -> LayerReader {
        match &self.files {
            Some(files) => LayerReader::File(files.reader(digest)),
            None => LayerReader::Api { content: self.containerd.content.clone(), digest: digest.to_owned() },
        }
    }

    async fn is_unpacked(&self, layer: &Layer) -> Result<bool, Status> {
        self.snapshots.exists(&layer.chain_id).await
    }

    async fn unpack(&self, lease: &str, layer: &Layer, parent: Option<&Layer>) -> Result<(), Status> {
        self.snapshots.unpack(lease, layer, parent).await
    }
}

/// Reads a layer from its file, or else through the API, which gives only whole ones.
pub enum LayerReader {
    File(FileReader),
    Api { content: Content, digest: String },
}

impl Reader for LayerReader {
    async fn read(&mut self, offset: u64, is_held: bool) -> Result<Bytes, Status> {
        match self {
            Self::File(reader) => Ok(reader.read(offset, is_held)?),
            Self::Api { content, digest } if is_held => content.read(digest, offset, READ_BYTES).await,
            Self::Api { .. } => Ok(Bytes::new()),
        }
    }
}
