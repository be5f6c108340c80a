//! Leases, which keep containerd's garbage collector from what a pull writes, and show what that is.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::sleep;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::content::{Content, PullSize};
use crate::protocol::{Descriptor, Layer};
use crate::worker::grpc::{call, found, request, unless};
use crate::worker::log::say;
use crate::worker::messages::leases::leases_client::LeasesClient;
use crate::worker::messages::leases::{self, Resource};

pub const EXPIRY_LABEL: &str = "containerd.io/gc.expire";
/// On the lease of a worker that shares.
pub const CLAIMS_LABEL: &str = "stowage.dev/claims";
/// What a killed worker held is free after this. A worker that lives on renews its leases in good time.
const LIFETIME: Duration = Duration::from_secs(600);
const RENEWAL: Duration = Duration::from_secs(420);
// The types of resources. That of a snapshot is followed by the snapshotter's name.
const BLOB: &str = "content";
const DOWNLOAD: &str = "ingests";
const SNAPSHOT: &str = "snapshots/";
/// How often to ask containerd whether a cancelled pull is still unpacking.
const UNPACK_POLL: Duration = Duration::from_millis(10);

pub fn blobs(resources: &[Resource]) -> impl Iterator<Item = &str> {
    resources.iter().filter(|it| it.r#type == BLOB).map(|it| it.id.as_str())
}

/// By digest, with which a download's name ends.
pub fn downloads(resources: &[Resource]) -> BTreeSet<String> {
    let downloads = resources.iter().filter(|it| it.r#type == DOWNLOAD);
    downloads.filter_map(|it| Some(it.id.rsplit_once('-')?.1.to_owned())).collect()
}

/// Each with its snapshotter first.
pub fn snapshots(resources: &[Resource]) -> impl Iterator<Item = (&str, &str)> {
    resources.iter().filter_map(|it| Some((it.r#type.strip_prefix(SNAPSHOT)?, it.id.as_str())))
}

/// The chain IDs of what the runtime's pull is unpacking, with which such a snapshot's name ends. Those that a worker
/// is unpacking under the same lease have the lease's ID before that.
pub fn runtimes_snapshots(lease: &str, resources: &[Resource]) -> BTreeSet<String> {
    let unfinished = snapshots(resources).filter_map(|(_, name)| name.rsplit_once(' '));
    unfinished.filter(|(key, _)| !key.ends_with(lease)).map(|(_, chain_id)| chain_id.to_owned()).collect()
}

/// A client of the lease service.
#[derive(Clone)]
pub struct Leases {
    channel: Channel,
    content: Content,
    /// By ID, the leases that this worker holds.
    own: Arc<Mutex<BTreeMap<String, Own>>>,
}

#[derive(Clone, Copy)]
struct Own {
    has_claims: bool,
    renewals: u32,
}

impl Leases {
    pub fn new(channel: Channel, content: Content) -> Self {
        Self { channel, content, own: Arc::default() }
    }

    pub async fn open(&self, id: String, has_claims: bool) -> Result<Lease, Status> {
        self.own.lock().insert(id.clone(), Own { has_claims, renewals: 0 });
        // A second pull of one image by this worker may find that the first could not delete its lease.
        unless(Code::AlreadyExists, self.create(&id, has_claims).await)?;
        Ok(Lease { leases: self.clone(), id })
    }

    /// Frees what an earlier worker has left under these IDs.
    pub async fn clear(&self, ids: &BTreeSet<String>) -> Result<(), Status> {
        for left in self.list().await?.into_iter().filter(|lease| ids.contains(&lease.id)) {
            self.delete(&left.id, true).await?;
        }
        Ok(())
    }

    pub async fn list(&self) -> Result<Vec<leases::Lease>, Status> {
        Ok(call(self.service().list(request(leases::Empty {}))).await?.leases)
    }

    /// A lease that has just gone has none.
    pub async fn resources(&self, id: &str) -> Result<Vec<Resource>, Status> {
        let list = request(leases::ListResourcesRequest { id: id.to_owned() });
        Ok(found(call(self.service().list_resources(list)).await)?.unwrap_or_default().resources)
    }

    /// Keeps a blob, also one that is yet to be written.
    pub async fn hold(&self, id: &str, digest: &str) -> Result<(), Status> {
        self.add(id, Resource { id: digest.to_owned(), r#type: BLOB.to_owned() }).await
    }

    /// Returns once the garbage collector has run. Only the deletion of a lease can ask for that.
    pub async fn collect(&self, spare_id: &str) -> Result<(), Status> {
        self.open(spare_id.to_owned(), false).await?.release_and_collect().await;
        Ok(())
    }

    pub async fn keep_alive(&self) -> Infallible {
        loop {
            sleep(RENEWAL).await;
            self.renew_all().await;
        }
    }

    pub async fn renew_all(&self) {
        let ids: Vec<_> = self.own.lock().keys().cloned().collect();
        for id in ids {
            if let Err(status) = self.renew(&id).await {
                say(&format!("cannot renew lease {id}: {}", status.message()));
            }
        }
    }

    /// A lease cannot be changed, and a running pull knows it by its ID. So it is made anew, while another holds its
    /// resources.
    async fn renew(&self, id: &str) -> Result<(), Status> {
        let spare = self.open(format!("{id}-renewal"), true).await?;
        let renewed = async {
            let mut copied = Vec::new();
            while let Some(new) = self.resources(id).await?.into_iter().find(|it| !copied.contains(it)) {
                self.add(&spare.id, new.clone()).await?;
                copied.push(new);
            }
            let Some(own) = self.own.lock().get_mut(id).map(Own::count_renewal) else { return Ok(()) };
            self.delete(id, false).await?;
            self.create(id, own.has_claims).await?;
            for resource in copied {
                self.add(id, resource).await?;
            }
            // Its holder may have released it meanwhile.
            let is_released = !self.own.lock().contains_key(id);
            if is_released { self.delete(id, false).await } else { Ok(()) }
        };
        let outcome = renewed.await;
        spare.release().await;
        outcome
    }

    /// For a worker that is about to exit.
    pub async fn release_all(&self) {
        let ids: Vec<_> = self.own.lock().keys().cloned().collect();
        futures::future::join_all(ids.iter().map(|id| self.release(id, false))).await;
    }

    async fn release(&self, id: &str, sync: bool) {
        // containerd may be restarting, which a container survives.
        let patience = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(20);
        let is_down = |status: &Status| std::error::Error::source(status).is_some();
        if let Err(status) = (|| self.delete(id, sync)).retry(patience).when(is_down).await {
            say(&format!("cannot delete lease {id}, which will expire: {}", status.message()));
        }
        self.own.lock().remove(id);
    }

    async fn create(&self, id: &str, has_claims: bool) -> Result<(), Status> {
        let expiry = (EXPIRY_LABEL.to_owned(), format!("{:.0}", Timestamp::now() + LIFETIME));
        let labels = [expiry].into_iter().chain(has_claims.then(|| (CLAIMS_LABEL.to_owned(), "true".to_owned())));
        let create = leases::CreateRequest { id: id.to_owned(), labels: labels.collect() };
        call(self.service().create(request(create))).await.map(drop)
    }

    async fn add(&self, id: &str, resource: Resource) -> Result<(), Status> {
        let add = request(leases::AddResourceRequest { id: id.to_owned(), resource: Some(resource) });
        call(self.service().add_resource(add)).await.map(drop)
    }

    async fn delete(&self, id: &str, sync: bool) -> Result<(), Status> {
        found(call(self.service().delete(request(leases::DeleteRequest { id: id.to_owned(), sync }))).await).map(drop)
    }

    fn service(&self) -> LeasesClient<Channel> {
        LeasesClient::new(self.channel.clone())
    }
}

impl Own {
    fn count_renewal(&mut self) -> Self {
        self.renewals += 1;
        *self
    }
}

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
pub struct Lease {
    leases: Leases,
    pub id: String,
}

impl Lease {
    /// A pull that uses the lease in the moment of a renewal fails.
    pub fn renewals(&self) -> u32 {
        self.leases.own.lock().get(&self.id).map_or(0, |own| own.renewals)
    }

    /// The layers of the image that is being pulled, once its manifest and config are in.
    pub async fn layers(&self) -> Result<Option<Vec<Layer>>, Status> {
        let resources = self.leases.resources(&self.id).await?;
        Ok(self.leases.content.resolve(blobs(&resources)).await?.map(|image| image.layers))
    }

    /// Waits until a cancelled pull has stopped unpacking, and returns whether it unpacked the whole image.
    pub async fn wait_for_unpacking(&self) -> Result<bool, Status> {
        let Some(layers) = self.layers().await? else { return Ok(false) };
        let chain_ids: Vec<_> = layers.iter().map(|layer| layer.chain_id.as_str()).collect();
        loop {
            let resources = self.leases.resources(&self.id).await?;
            let names: Vec<_> = snapshots(&resources).map(|(_, name)| name).collect();
            match Unpacking::of(&chain_ids, &names) {
                Unpacking::UnderWay => sleep(UNPACK_POLL).await,
                Unpacking::Done => return Ok(true),
                Unpacking::Idle => return Ok(false),
            }
        }
    }

    /// What a plain pull has to download. That is known once it has begun its first layer: the runtime skips the
    /// layers that it has unpacked before, and fetches all from the first that it has not.
    pub async fn pull_size(&self) -> Result<Option<PullSize>, Status> {
        let (content, resources) = (&self.leases.content, self.leases.resources(&self.id).await?);
        let has_begun = |layer: &Descriptor| resources.iter().any(|resource| resource.id.ends_with(&layer.digest));
        for blob in blobs(&resources) {
            let Some(manifest) = content.manifest(blob).await? else { continue };
            let Some(first) = manifest.layers.iter().position(has_begun) else { continue };
            let layers = manifest.layers[first..].iter().map(|layer| (layer.digest.as_str(), layer.size));
            return content.pull_size(layers).await.map(Some);
        }
        Ok(None)
    }

    /// Leaves what no image refers to for the garbage collector's next run.
    pub async fn release(self) {
        self.leases.release(&self.id, false).await;
    }

    /// Returns once what no image refers to has been collected.
    pub async fn release_and_collect(self) {
        self.leases.release(&self.id, true).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_worker_unpacks_is_not_taken_for_the_work_of_the_runtime() {
        let resources = ["base", "extract-1-ab middle", "extract-2-stowage-1 top"]
            .map(|id| Resource { id: id.to_owned(), r#type: format!("{SNAPSHOT}overlayfs") });
        assert_eq!(runtimes_snapshots("stowage-1", &resources), ["middle".to_owned()].into());
    }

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
