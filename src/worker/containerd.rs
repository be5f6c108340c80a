//! containerd's own services, for what CRI cannot do: learn a pull's size, free its bytes, and look inside an image.

use std::cell::RefCell;
use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Deserialize;
use tonic::metadata::{AsciiMetadataValue, MetadataValue};
use tonic::transport::Channel;
use tonic::{Request, Status};

use super::cri::{call, found};
use super::messages::content::content_client::ContentClient;
use super::messages::images::images_client::ImagesClient;
use super::messages::leases::leases_client::LeasesClient;
use super::messages::snapshots::snapshots_client::SnapshotsClient;
use super::messages::{content, images, leases, snapshots};
use crate::image::StoredImage;

/// A larger blob is a layer. Registries take manifests of up to 4 MiB, but one of 500 layers is under 200 KiB.
const LARGEST_MANIFEST: u64 = 512 << 10;
/// On an image's config, followed by a snapshotter's name. Its value is the snapshot of the top layer.
const SNAPSHOT_LABEL: &str = "containerd.io/gc.ref.snapshot.";

/// A client of containerd's own services.
pub struct Containerd {
    channel: Channel,
    /// The IDs of the leases that this worker holds.
    leases: RefCell<BTreeSet<String>>,
}

/// An image manifest, or an index of them.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    config: Descriptor,
    layers: Vec<Descriptor>,
    manifests: Vec<Descriptor>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Descriptor {
    digest: String,
    size: u64,
}

impl Manifest {
    pub fn bytes(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.size))
    }
}

/// The compressed layers that a pull has to download.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PullSize {
    pub total: u64,
    /// Those that have yet to arrive.
    pub remaining: u64,
}

/// Holds all that one pull writes. Until it is released, the garbage collector takes none of that.
pub struct Lease<'a> {
    containerd: &'a Containerd,
    id: String,
    header: AsciiMetadataValue,
}

impl Containerd {
    pub fn new(channel: Channel) -> Self {
        Self { channel, leases: RefCell::default() }
    }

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

    /// For a worker that has been told to stop in the middle of its pulls.
    pub async fn release_all(&self) {
        let ids = self.leases.borrow().clone();
        futures::future::join_all(ids.iter().map(|id| self.release(id, false))).await;
    }

    async fn release(&self, id: &str, sync: bool) {
        let delete = leases::DeleteRequest { id: id.to_owned(), sync };
        if let Err(status) = found(call(self.lease_service().delete(request(delete))).await) {
            super::say(&format!("cannot delete lease {id}, which will expire: {}", status.message()));
        }
        self.leases.borrow_mut().remove(id);
    }

    /// The digest of the manifest or index that a tag, a digest or an ID stands for.
    pub async fn target_of(&self, name: &str) -> Result<Option<String>, Status> {
        let get = request(images::GetRequest { name: name.to_owned() });
        let reply = found(call(ImagesClient::new(self.channel.clone()).get(get)).await)?;
        Ok(reply.and_then(|reply| Some(reply.image?.target?.digest)))
    }

    /// Deletes one name, where CRI would delete every name of the image's ID.
    pub async fn delete_name(&self, name: &str) -> Result<(), Status> {
        let delete = request(images::DeleteRequest { name: name.to_owned(), sync: true });
        found(call(ImagesClient::new(self.channel.clone()).delete(delete)).await).map(drop)
    }

    /// Deletes the image's names that were stored without their registry, as `ctr images tag` allows. CRI lists such a
    /// name in its complete form, and so cannot delete it. Returns how many there were.
    pub async fn delete_short_names(&self, image: &StoredImage) -> Result<usize, Status> {
        let mut deleted = 0;
        for path in image.names().filter_map(|name| name.strip_prefix("docker.io/")) {
            let official = path.strip_prefix("library/").map(|name| [name.to_owned(), format!("docker.io/{name}")]);
            for name in official.into_iter().flatten().chain([path.to_owned()]) {
                if let Some(target) = self.target_of(&name).await?
                    && self.manifest_with_config(&target, &image.id).await?.is_some()
                {
                    self.delete_name(&name).await?;
                    deleted += 1;
                }
            }
        }
        Ok(deleted)
    }

    /// Whether containerd has the image under its ID or under any name that CRI lists.
    pub async fn has_record_of(&self, image: &StoredImage) -> Result<bool, Status> {
        for name in image.names().chain([image.id.as_str()]) {
            if self.target_of(name).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a container could start from the image: its manifest and config are there, and its layers are too,
    /// unpacked or not. CRI goes on listing an image that has lost any of these.
    pub async fn is_complete(&self, id: &str) -> Result<bool, Status> {
        // CRI makes this record for every image, but a moment after one is imported.
        let Some(target) = self.target_of(id).await? else { return Ok(true) };
        let Some(config) = self.blob(id).await? else { return Ok(false) };
        let Some(manifest) = self.manifest_with_config(&target, id).await? else { return Ok(false) };
        for (label, key) in &config.labels {
            let Some(snapshotter) = label.strip_prefix(SNAPSHOT_LABEL) else { continue };
            let stat = request(snapshots::StatRequest { snapshotter: snapshotter.to_owned(), key: key.clone() });
            if found(call(SnapshotsClient::new(self.channel.clone()).stat(stat)).await)?.is_some() {
                return Ok(true);
            }
        }
        for layer in &manifest.layers {
            if self.blob(&layer.digest).await?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The manifest under `target` whose config is `id`. Of an index, a node holds only its own platform's.
    pub async fn manifest_with_config(&self, target: &str, id: &str) -> Result<Option<Manifest>, Status> {
        let mut unread = vec![target.to_owned()];
        while let Some(digest) = unread.pop() {
            match self.manifest(&digest).await? {
                Some(manifest) if manifest.config.digest == id => return Ok(Some(manifest)),
                Some(index) => unread.extend(index.manifests.into_iter().map(|child| child.digest)),
                None => {}
            }
        }
        Ok(None)
    }

    /// `None` if the blob is absent, or is something else.
    async fn manifest(&self, digest: &str) -> Result<Option<Manifest>, Status> {
        if self.blob(digest).await?.is_none_or(|blob| blob.size > LARGEST_MANIFEST) {
            return Ok(None);
        }
        let read = request(content::BlobRequest { digest: digest.to_owned() });
        let (mut chunks, mut json) = (call(self.content_service().read(read)).await?, Vec::new());
        while let Some(chunk) = chunks.message().await? {
            json.extend(chunk.data);
        }
        Ok(serde_json::from_slice(&json).ok())
    }

    async fn blob(&self, digest: &str) -> Result<Option<content::Blob>, Status> {
        let info = request(content::BlobRequest { digest: digest.to_owned() });
        Ok(found(call(self.content_service().info(info)).await)?.and_then(|reply| reply.info))
    }

    fn lease_service(&self) -> LeasesClient<Channel> {
        LeasesClient::new(self.channel.clone())
    }

    fn content_service(&self) -> ContentClient<Channel> {
        ContentClient::new(self.channel.clone())
    }
}

impl Lease<'_> {
    /// A CRI request whose work this lease will hold.
    pub fn adopt<T>(&self, message: T) -> Request<T> {
        let mut request = request(message);
        request.metadata_mut().insert("containerd-lease", self.header.clone());
        request
    }

    /// What the pull has to download. That is known once it has begun its first layer: the runtime skips the layers
    /// that it has unpacked before, and fetches all from the first that it has not.
    pub async fn pull_size(&self) -> Result<Option<PullSize>, Status> {
        let containerd = self.containerd;
        let list = request(leases::ListResourcesRequest { id: self.id.clone() });
        let resources = call(containerd.lease_service().list_resources(list)).await?.resources;
        // A download's ID ends with its blob's digest.
        let has_begun = |layer: &Descriptor| resources.iter().any(|resource| resource.id.ends_with(&layer.digest));
        for blob in resources.iter().filter(|resource| resource.r#type == "content") {
            let Some(manifest) = containerd.manifest(&blob.id).await? else { continue };
            let Some(first) = manifest.layers.iter().position(has_begun) else { continue };
            let downloads =
                call(containerd.content_service().list_statuses(request(content::Empty {}))).await?.statuses;
            let (mut size, mut counted) = (PullSize::default(), BTreeSet::new());
            for layer in manifest.layers[first..].iter().filter(|layer| counted.insert(&layer.digest)) {
                let download = downloads.iter().find(|download| download.r#ref.ends_with(&layer.digest));
                let arrived = match containerd.blob(&layer.digest).await? {
                    Some(_) => layer.size,
                    None => download.map_or(0, |download| download.offset),
                };
                size.total = size.total.saturating_add(layer.size);
                size.remaining = size.remaining.saturating_add(layer.size.saturating_sub(arrived));
            }
            return Ok(Some(size));
        }
        Ok(None)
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

/// Kubernetes' images are in one of containerd's namespaces.
fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    request
}
