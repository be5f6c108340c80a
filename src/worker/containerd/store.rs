//! containerd as a [`Store`].

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::OnceCell;
use tonic::Status;

use super::client::Containerd;
use super::content::{self, Content, ContentWriter};
use super::files::{FileReader, Files, READ_BYTES};
use super::implied_folders;
use super::snapshots::{ActiveSnapshot, Snapshots};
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
    refuses_implied_folders: Arc<OnceCell<bool>>,
}

impl NodeStore {
    /// `pod` is the worker's own. Fails with the reason why the node cannot share.
    pub async fn open(containerd: &Containerd, pod: &str, files: Option<Files>) -> Result<Self, String> {
        match containerd.snapshotter_of(pod).await {
            Ok(Some(name)) if EAGER_SNAPSHOTTERS.contains(&name.as_str()) => {
                let (containerd, snapshots) = (containerd.clone(), containerd.snapshots(&name));
                Ok(Self { containerd, snapshots, files, refuses_implied_folders: Arc::default() })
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
    type Unfinished = ActiveSnapshot;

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

    async fn can_rebase(&self) -> bool {
        self.snapshots.can_rebase().await.unwrap_or(false)
    }

    async fn apply_alone(&self, lease: &str, layer: &Layer) -> Result<ActiveSnapshot, Status> {
        let trial = || implied_folders::are_refused(&self.containerd.content, &self.snapshots, lease);
        if !*self.refuses_implied_folders.get_or_try_init(trial).await? {
            return Err(Status::unimplemented("this containerd does not show whether it needs the layers below it"));
        }
        self.snapshots.apply_alone(lease, layer).await.map_err(|status| match implied_folders::is_refusal(&status) {
            true => Status::failed_precondition("it has files in a folder that it does not list"),
            false => status,
        })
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
