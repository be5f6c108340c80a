//! Snapshots, which are unpacked layers.

use tonic::transport::Channel;
use tonic::{Code, Status};

use super::content::chain_id;
use crate::protocol::Layer;
use crate::worker::grpc::{call, found, leased, request, unless};
use crate::worker::messages::diff::diff_client::DiffClient;
use crate::worker::messages::diff::{ApplyRequest, Descriptor};
use crate::worker::messages::snapshots::snapshots_client::SnapshotsClient;
use crate::worker::messages::snapshots::{CommitRequest, KeyRequest, PrepareRequest};

/// Starts the name of a snapshot that is being written, as in containerd's own pull.
pub const UNFINISHED_PREFIX: &str = "extract-";
/// With this label, preparing a snapshot fails if the one that it names exists, and the lease then holds that one.
const TARGET_LABEL: &str = "containerd.io/snapshot.ref";

/// A client of one snapshotter.
#[derive(Clone)]
pub struct Snapshots {
    channel: Channel,
    pub snapshotter: String,
}

/// Removes a snapshot that was not committed, also if the future that was writing it is dropped.
struct Unfinished {
    snapshots: Snapshots,
    key: Option<String>,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let snapshots = self.snapshots.clone();
        if let Some(key) = self.key.take() {
            // If this fails, it goes with its lease.
            tokio::spawn(async move { snapshots.remove(&key).await });
        }
    }
}

impl Snapshots {
    pub fn new(channel: Channel, snapshotter: &str) -> Self {
        Self { channel, snapshotter: snapshotter.to_owned() }
    }

    pub async fn exists(&self, key: &str) -> Result<bool, Status> {
        Ok(found(call(self.service().stat(request(self.key(key)))).await)?.is_some())
    }

    /// Without the snapshot's parents.
    pub async fn bytes(&self, key: &str) -> Result<Option<u64>, Status> {
        Ok(found(call(self.service().usage(request(self.key(key)))).await)?.map(|usage| usage.size))
    }

    pub async fn remove(&self, key: &str) -> Result<(), Status> {
        found(call(self.service().remove(request(self.key(key)))).await).map(drop)
    }

    /// Does what a pull does for one layer. Dropping the future stops it, also within a file.
    pub async fn unpack(&self, lease: &str, layer: &Layer, parent: Option<&Layer>) -> Result<(), Status> {
        // The layers may be another node's word, and every image with this base would get the snapshot.
        if layer.chain_id != chain_id(parent.map(|parent| parent.chain_id.as_str()), &layer.diff_id) {
            return Err(Status::data_loss(format!("{} is not its chain ID", layer.chain_id)));
        }
        let snapshotter = self.snapshotter.clone();
        let key = format!("{UNFINISHED_PREFIX}{}-{lease} {}", jiff::Timestamp::now().as_nanosecond(), layer.chain_id);
        let labels = [(TARGET_LABEL.to_owned(), layer.chain_id.clone())].into();
        let parent = parent.map(|parent| parent.chain_id.clone()).unwrap_or_default();
        let prepare = PrepareRequest { snapshotter: snapshotter.clone(), key: key.clone(), parent, labels };
        let mut unfinished = Unfinished { snapshots: self.clone(), key: Some(key.clone()) };
        let prepared = call(self.service().prepare(leased(lease, prepare.clone()))).await;
        let Some(prepared) = unless(Code::AlreadyExists, prepared)? else { return Ok(()) };

        let diff = Descriptor { media_type: layer.media_type.clone(), digest: layer.digest.clone(), size: layer.size };
        let apply = leased(lease, ApplyRequest { diff: Some(diff), mounts: prepared.mounts });
        let applied = DiffClient::new(self.channel.clone()).apply(apply).await?.into_inner().applied;
        // Nothing else checks this.
        let diff_id = applied.unwrap_or_default().digest;
        if diff_id != layer.diff_id {
            return Err(Status::data_loss(format!("it unpacks to {diff_id}, and its image says {}", layer.diff_id)));
        }

        let commit = CommitRequest { snapshotter, name: layer.chain_id.clone(), key, labels: prepare.labels };
        // Another pull may have been faster.
        if unless(Code::AlreadyExists, call(self.service().commit(leased(lease, commit))).await)?.is_some() {
            unfinished.key = None;
        }
        Ok(())
    }

    fn key(&self, key: &str) -> KeyRequest {
        KeyRequest { snapshotter: self.snapshotter.clone(), key: key.to_owned() }
    }

    fn service(&self) -> SnapshotsClient<Channel> {
        SnapshotsClient::new(self.channel.clone())
    }
}
