//! Snapshots, which are unpacked layers.

use tonic::transport::Channel;
use tonic::{Code, Status};

use super::content::chain_id;
use crate::protocol::Layer;
use crate::worker::grpc::{call, found, leased, request, unless};
use crate::worker::messages::SnapshotMount;
use crate::worker::messages::diff::diff_client::DiffClient;
use crate::worker::messages::diff::{ApplyRequest, Descriptor};
use crate::worker::messages::introspection::PluginsRequest;
use crate::worker::messages::introspection::introspection_client::IntrospectionClient;
use crate::worker::messages::snapshots::snapshots_client::SnapshotsClient;
use crate::worker::messages::snapshots::{CommitRequest, FieldMask, Info, KeyRequest, PrepareRequest, UpdateRequest};
use crate::worker::store::Unfinished;

/// Starts the name of a snapshot that is being written, as in containerd's own pull.
pub const UNFINISHED_PREFIX: &str = "extract-";
/// With this label, preparing a snapshot fails if the one that it names exists, and the lease then holds that one.
const TARGET_LABEL: &str = "containerd.io/snapshot.ref";
/// Stands in for the layers below one that is unpacked alone. containerd looks there only for the owner and the mode
/// of a folder that the layer implies. Since this is no folder, that look fails, and the layer with it.
pub const NO_LOWER_LAYERS: &str = "/dev/null";

/// A client of one snapshotter.
#[derive(Clone)]
pub struct Snapshots {
    channel: Channel,
    pub snapshotter: String,
}

/// A snapshot that is not committed. It is removed when this is dropped, also with the future that was writing it.
pub struct ActiveSnapshot {
    snapshots: Snapshots,
    lease: String,
    layer: Layer,
    key: Option<String>,
    has_parent: bool,
}

impl Drop for ActiveSnapshot {
    fn drop(&mut self) {
        let snapshots = self.snapshots.clone();
        if let Some(key) = self.key.take() {
            // If this fails, it goes with its lease.
            tokio::spawn(async move { snapshots.remove(&key).await });
        }
    }
}

impl ActiveSnapshot {
    /// Dropping the future stops it, also within a file.
    async fn apply(&self, mounts: Vec<SnapshotMount>) -> Result<(), Status> {
        let Layer { media_type, digest, size, diff_id, .. } = self.layer.clone();
        let apply = leased(&self.lease, ApplyRequest { diff: Some(Descriptor { media_type, digest, size }), mounts });
        let applied = DiffClient::new(self.snapshots.channel.clone()).apply(apply).await?.into_inner().applied;
        // Nothing else checks this.
        match applied.unwrap_or_default().digest {
            found if found == diff_id => Ok(()),
            found => Err(Status::data_loss(format!("it unpacks to {found}, and its image says {diff_id}"))),
        }
    }
}

impl Unfinished for ActiveSnapshot {
    async fn commit(mut self, parent: Option<&Layer>) -> Result<(), Status> {
        let (layer, parent) = (&self.layer, parent.map(|parent| parent.chain_id.as_str()));
        // The layers may be another node's word, and every image with this base would get the snapshot.
        if layer.chain_id != chain_id(parent, &layer.diff_id) {
            return Err(Status::data_loss(format!("{} is not its chain ID", layer.chain_id)));
        }
        let commit = CommitRequest {
            snapshotter: self.snapshots.snapshotter.clone(),
            name: layer.chain_id.clone(),
            key: self.key.clone().unwrap_or_default(),
            labels: [(TARGET_LABEL.to_owned(), layer.chain_id.clone())].into(),
            parent: parent.filter(|_| !self.has_parent).unwrap_or_default().to_owned(),
        };
        // Another pull may have been faster.
        let committed = call(self.snapshots.service().commit(leased(&self.lease, commit))).await;
        if unless(Code::AlreadyExists, committed)?.is_some() {
            self.key = None;
        }
        Ok(())
    }
}

impl Snapshots {
    pub fn new(channel: Channel, snapshotter: &str) -> Self {
        Self { channel, snapshotter: snapshotter.to_owned() }
    }

    pub async fn exists(&self, key: &str) -> Result<bool, Status> {
        Ok(self.info(key).await?.is_some())
    }

    pub async fn info(&self, key: &str) -> Result<Option<Info>, Status> {
        Ok(found(call(self.service().stat(request(self.key(key)))).await)?.map(|reply| reply.info.unwrap_or_default()))
    }

    /// Adds this label, and leaves the others.
    pub async fn label(&self, key: &str, label: &str) -> Result<(), Status> {
        let info =
            Info { name: key.to_owned(), labels: [(label.to_owned(), "true".to_owned())].into(), created_at: None };
        let update_mask = Some(FieldMask { paths: vec![format!("labels.{label}")] });
        let update = UpdateRequest { snapshotter: self.snapshotter.clone(), info: Some(info), update_mask };
        call(self.service().update(request(update))).await.map(drop)
    }

    /// Without the snapshot's parents.
    pub async fn bytes(&self, key: &str) -> Result<Option<u64>, Status> {
        Ok(found(call(self.service().usage(request(self.key(key)))).await)?.map(|usage| usage.size))
    }

    pub async fn remove(&self, key: &str) -> Result<(), Status> {
        found(call(self.service().remove(request(self.key(key)))).await).map(drop)
    }

    /// Whether a snapshot can be given its parent when it is committed. An older containerd would ignore the parent,
    /// and store a broken image. Only for overlayfs is it known what a layer takes from those below it.
    pub async fn can_rebase(&self) -> Result<bool, Status> {
        if self.snapshotter != "overlayfs" {
            return Ok(false);
        }
        let filters = vec![r#"type=="io.containerd.snapshotter.v1",id==overlayfs"#.to_owned()];
        let reply =
            call(IntrospectionClient::new(self.channel.clone()).plugins(request(PluginsRequest { filters }))).await?;
        Ok(reply.plugins.iter().flat_map(|plugin| &plugin.capabilities).any(|capability| capability == "rebase"))
    }

    /// Does what a pull does for one layer.
    pub async fn unpack(&self, lease: &str, layer: &Layer, parent: Option<&Layer>) -> Result<(), Status> {
        let prepared = self.prepare(lease, layer, parent).await;
        let Some((snapshot, mounts)) = unless(Code::AlreadyExists, prepared)? else { return Ok(()) };
        snapshot.apply(mounts).await?;
        snapshot.commit(parent).await
    }

    /// Writes a layer's files with no parent.
    pub async fn apply_alone(&self, lease: &str, layer: &Layer) -> Result<ActiveSnapshot, Status> {
        let (snapshot, mounts) = self.prepare(lease, layer, None).await?;
        let [SnapshotMount { r#type, source, .. }] = &mounts[..] else {
            return Err(Status::unimplemented("it has several mounts"));
        };
        if r#type != "bind" {
            return Err(Status::unimplemented(format!("it has a mount of the type {type}")));
        }
        // In a bind mount a whiteout would only delete a file, and not hide those of the layers below.
        let options = vec![format!("upperdir={source}"), format!("lowerdir={NO_LOWER_LAYERS}")];
        let overlay = "overlay".to_owned();
        let mount = SnapshotMount { r#type: overlay.clone(), source: overlay, options, ..SnapshotMount::default() };
        snapshot.apply(vec![mount]).await?;
        Ok(snapshot)
    }

    async fn prepare(
        &self,
        lease: &str,
        layer: &Layer,
        parent: Option<&Layer>,
    ) -> Result<(ActiveSnapshot, Vec<SnapshotMount>), Status> {
        let key = format!("{UNFINISHED_PREFIX}{}-{lease} {}", jiff::Timestamp::now().as_nanosecond(), layer.chain_id);
        let prepare = PrepareRequest {
            snapshotter: self.snapshotter.clone(),
            key: key.clone(),
            parent: parent.map(|parent| parent.chain_id.clone()).unwrap_or_default(),
            labels: [(TARGET_LABEL.to_owned(), layer.chain_id.clone())].into(),
        };
        let snapshot = ActiveSnapshot {
            snapshots: self.clone(),
            lease: lease.to_owned(),
            layer: layer.clone(),
            key: Some(key),
            has_parent: parent.is_some(),
        };
        Ok((snapshot, call(self.service().prepare(leased(lease, prepare))).await?.mounts))
    }

    fn key(&self, key: &str) -> KeyRequest {
        KeyRequest { snapshotter: self.snapshotter.clone(), key: key.to_owned() }
    }

    fn service(&self) -> SnapshotsClient<Channel> {
        SnapshotsClient::new(self.channel.clone())
    }
}
