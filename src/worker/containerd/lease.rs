//! Leases, which keep containerd's garbage collector from what a pull writes, and show what that is.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Status};

use super::content::{Descriptor, PullSize, Writer};
use super::{Containerd, request};
use crate::protocol::Layer;
use crate::worker::cri::{call, found};
use crate::worker::messages::leases;
use crate::worker::messages::leases::leases_client::LeasesClient;
use crate::worker::say;

/// The type of a resource that is a blob.
const CONTENT: &str = "content";
/// The type of a resource that is a snapshot, before the snapshotter's name.
const SNAPSHOTS: &str = "snapshots/";
/// How often to ask containerd whether a cancelled pull is still unpacking.
const UNPACK_POLL: Duration = Duration::from_millis(10);

/// How far a pull has unpacked its image.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Unpacking {
    /// Some layers are not unpacked, and none is being unpacked.
    Idle,
    /// A layer is being unpacked.
    UnderWay,
    /// The top layer is unpacked, and so are all below it.
    Done,
}

impl Unpacking {
    /// A layer's snapshot has a temporary name until it is whole, and then the layer's chain ID.
    fn of(chain_ids: &[&str], snapshots: &[&str]) -> Self {
        if chain_ids.last().is_some_and(|top| snapshots.contains(top)) {
            Self::Done
        } else if snapshots.iter().all(|name| chain_ids.contains(name)) {
            Self::Idle
        } else {
            Self::UnderWay
        }
    }
}

/// Holds all that one pull writes. Until it is released, the garbage collector takes none of that.
pub struct Lease<'a> {
    containerd: &'a Containerd,
    id: String,
    header: AsciiMetadataValue,
}

impl Containerd {
    /// Takes the place of a lease that a killed worker left under the same ID. If this worker is killed too, the
    /// lease ends at `expiry`.
    pub async fn lease(&self, id: String, expiry: Timestamp) -> Result<Lease<'_>, Status> {
        let header = id.parse().map_err(|_| Status::invalid_argument("a lease's ID must be ASCII"))?;
        let labels = [("containerd.io/gc.expire".to_owned(), format!("{expiry:.0}"))].into();
        let (create, mut client) = (leases::CreateRequest { id: id.clone(), labels }, self.lease_service());
        self.leases.borrow_mut().insert(id.clone());
        match call(client.create(request(create.clone()))).await {
            Err(status) if status.code() == tonic::Code::AlreadyExists => {
                call(client.delete(request(leases::DeleteRequest { id: id.clone(), sync: true }))).await?;
                call(client.create(request(create))).await?
            }
            reply => reply?,
        };
        Ok(Lease { containerd: self, id, header })
    }

    /// For a worker that is about to exit.
    pub async fn release_all(&self) {
        let ids = self.leases.borrow().clone();
        futures::future::join_all(ids.iter().map(|id| self.release(id, false))).await;
    }

    async fn release(&self, id: &str, sync: bool) {
        let delete = leases::DeleteRequest { id: id.to_owned(), sync };
        if let Err(status) = found(call(self.lease_service().delete(request(delete))).await) {
            say(&format!("cannot delete lease {id}, which will expire: {}", status.message()));
        }
        self.leases.borrow_mut().remove(id);
    }

    fn lease_service(&self) -> LeasesClient<Channel> {
        LeasesClient::new(self.channel.clone())
    }
}

impl Lease<'_> {
    /// A request whose work this lease will hold.
    pub fn adopt<T>(&self, message: T) -> Request<T> {
        let mut request = request(message);
        request.metadata_mut().insert("containerd-lease", self.header.clone());
        request
    }

    /// Keeps a blob, also one that is yet to be written.
    pub async fn add(&self, digest: &str) -> Result<(), Status> {
        let resource = Some(leases::Resource { id: digest.to_owned(), r#type: CONTENT.to_owned() });
        let add = request(leases::AddResourceRequest { id: self.id.clone(), resource });
        call(self.containerd.lease_service().add_resource(add)).await.map(drop)
    }

    /// The digests of the blobs that it holds.
    pub async fn blobs(&self) -> Result<BTreeSet<String>, Status> {
        let resources = self.resources().await?.into_iter();
        Ok(resources.filter(|resource| resource.r#type == CONTENT).map(|resource| resource.id).collect())
    }

    async fn resources(&self) -> Result<Vec<leases::Resource>, Status> {
        let list = request(leases::ListResourcesRequest { id: self.id.clone() });
        Ok(call(self.containerd.lease_service().list_resources(list)).await?.resources)
    }

    /// The layers of the image that is being pulled, once its manifest and config are in.
    pub async fn layers(&self) -> Result<Option<Vec<Layer>>, Status> {
        let content = &self.containerd.content;
        for digest in self.blobs().await? {
            if let Some(manifest) = content.manifest(&digest).await?
                && let Some(layers) = content.layers(&manifest).await?
            {
                return Ok(Some(layers));
            }
        }
        Ok(None)
    }

    /// Waits until a cancelled pull has stopped unpacking, and returns whether it unpacked the whole image.
    pub async fn wait_for_unpacking(&self) -> Result<bool, Status> {
        let Some(layers) = self.layers().await? else { return Ok(false) };
        let chain_ids: Vec<_> = layers.iter().map(|layer| layer.chain_id.as_str()).collect();
        loop {
            let resources = self.resources().await?;
            let snapshots = resources.iter().filter(|resource| resource.r#type.starts_with(SNAPSHOTS));
            let names: Vec<_> = snapshots.map(|snapshot| snapshot.id.as_str()).collect();
            match Unpacking::of(&chain_ids, &names) {
                Unpacking::UnderWay => sleep(UNPACK_POLL).await,
                Unpacking::Done => return Ok(true),
                Unpacking::Idle => return Ok(false),
            }
        }
    }

    /// What the pull has to download. That is known once it has begun its first layer: the runtime skips the layers
    /// that it has unpacked before, and fetches all from the first that it has not.
    pub async fn pull_size(&self) -> Result<Option<PullSize>, Status> {
        let (content, resources) = (&self.containerd.content, self.resources().await?);
        // A download's ID ends with its blob's digest.
        let has_begun = |layer: &Descriptor| resources.iter().any(|resource| resource.id.ends_with(&layer.digest));
        for blob in resources.iter().filter(|resource| resource.r#type == CONTENT) {
            let Some(manifest) = content.manifest(&blob.id).await? else { continue };
            let Some(first) = manifest.layers.iter().position(has_begun) else { continue };
            let layers = manifest.layers[first..].iter().map(|layer| (layer.digest.as_str(), layer.size));
            return content.pull_size(layers).await.map(Some);
        }
        Ok(None)
    }

    /// Opens a download of this worker's own, which holds up no pull of the same layer. `None` if the node has it.
    pub async fn writer(&self, layer: &Layer) -> Result<Option<Writer>, Status> {
        self.containerd.content.writer(self, format!("{}-{}", self.id, layer.digest), layer).await
    }

    /// Opens the runtime's download of a layer, and writes nothing. Every pull of that layer on this node then waits
    /// until the layer is there or the result is dropped. Fails with `Unavailable` while a pull is writing it.
    pub async fn claim(&self, layer: &Layer) -> Result<Option<Writer>, Status> {
        self.containerd.content.writer(self, format!("layer-{}", layer.digest), layer).await
    }

    /// Leaves what no image refers to for the garbage collector's next run.
    pub async fn release(self) {
        self.containerd.release(&self.id, false).await;
    }

    /// Returns once what no image refers to has been collected.
    pub async fn release_and_collect(self) {
        self.containerd.release(&self.id, true).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_unpacked_once_its_top_layer_has_its_own_name() {
        for (snapshots, expected) in [
            (&[][..], Unpacking::Idle),
            (&["base"], Unpacking::Idle),
            (&["extract-1 base"], Unpacking::UnderWay),
            (&["base", "extract-2 top"], Unpacking::UnderWay),
            (&["base", "top"], Unpacking::Done),
            (&["extract-1 base", "base", "top"], Unpacking::Done),
        ] {
            assert_eq!(Unpacking::of(&["base", "top"], snapshots), expected, "{snapshots:?}");
        }
    }
}
