//! What containerd knows of a node's images.

use tonic::Status;
use tonic::transport::Channel;

use super::activity::Observer;
use super::content::{self, Content, Manifest};
use super::lease::{self, Leases};
use super::snapshots::{Snapshots, UNFINISHED_PREFIX};
use crate::image::StoredImage;
use crate::protocol::{Descriptor, Layer};
use crate::worker::grpc::{call, found, request};
use crate::worker::messages::containers::containers_client::ContainersClient;
use crate::worker::messages::images::images_client::ImagesClient;
use crate::worker::messages::{containers, images};

/// On an image's config, followed by a snapshotter's name. Its value is the snapshot of the top layer.
pub const SNAPSHOT_LABEL: &str = "containerd.io/gc.ref.snapshot.";

/// A client of containerd's own services.
#[derive(Clone)]
pub struct Containerd {
    pub(super) channel: Channel,
    pub content: Content,
    pub leases: Leases,
    pub observer: Observer,
}

/// Something that takes space on the image disk, and that images can have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Blob(String),
    Snapshot { snapshotter: String, key: String },
}

/// What describes one image in the content store.
pub struct StoredDocuments {
    /// Its indexes, if it has any, its manifest and its config, in that order.
    pub documents: Vec<Descriptor>,
    pub manifest: Manifest,
}

impl StoredDocuments {
    pub fn id(&self) -> &str {
        &self.manifest.config.digest
    }

    pub fn manifest_digest(&self) -> &str {
        self.documents.iter().nth_back(1).map_or("", |manifest| &manifest.digest)
    }
}

impl Containerd {
    pub fn new(channel: Channel) -> Self {
        let content = Content::new(channel.clone());
        let leases = Leases::new(channel.clone(), content.clone());
        Self { observer: Observer::new(leases.clone(), content.clone()), channel, content, leases }
    }

    pub(super) fn snapshots(&self, snapshotter: &str) -> Snapshots {
        Snapshots::new(self.channel.clone(), snapshotter)
    }

    /// The digest of the manifest or index that a tag, a digest or an ID stands for.
    pub async fn target_of(&self, name: &str) -> Result<Option<String>, Status> {
        Ok(self.record(name).await?.and_then(|record| Some(record.target?.digest)))
    }

    pub(super) async fn record(&self, name: &str) -> Result<Option<images::ImageRecord>, Status> {
        let get = request(images::GetRequest { name: name.to_owned() });
        Ok(found(call(ImagesClient::new(self.channel.clone()).get(get)).await)?.and_then(|reply| reply.image))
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
        let Some(config) = self.content.blob(id).await? else { return Ok(false) };
        let Some(manifest) = self.manifest_with_config(&target, id).await? else { return Ok(false) };
        for (label, key) in &config.labels {
            let Some(snapshotter) = label.strip_prefix(SNAPSHOT_LABEL) else { continue };
            if self.snapshots(snapshotter).exists(key).await? {
                return Ok(true);
            }
        }
        for layer in &manifest.layers {
            if self.content.blob(&layer.digest).await?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a registry has ever served the image to this node. `None` if its config is gone, so that nothing tells.
    pub async fn was_pulled(&self, id: &str) -> Result<Option<bool>, Status> {
        Ok(self.content.blob(id).await?.map(|config| !content::sources(&config).is_empty()))
    }

    /// An artifact has none.
    pub async fn layers_of(&self, id: &str) -> Result<Vec<Layer>, Status> {
        let Some(image) = self.image(id).await? else { return Ok(Vec::new()) };
        Ok(self.content.layers(&image.manifest).await?.unwrap_or_default())
    }

    /// The blobs and snapshots that the image keeps on the disk.
    pub async fn parts_of(&self, id: &str) -> Result<Vec<Part>, Status> {
        let labels = self.content.blob(id).await?.map(|config| config.labels).unwrap_or_default();
        let mut parts = Vec::new();
        for layer in self.layers_of(id).await? {
            for snapshotter in labels.keys().filter_map(|label| label.strip_prefix(SNAPSHOT_LABEL)) {
                parts.push(Part::Snapshot { snapshotter: snapshotter.to_owned(), key: layer.chain_id.clone() });
            }
            parts.push(Part::Blob(layer.digest));
        }
        Ok(parts)
    }

    /// It is 0 for a part that is not there, as a layer's blob is where those are discarded.
    pub async fn bytes_of(&self, part: &Part) -> Result<u64, Status> {
        let bytes = match part.clone() {
            Part::Blob(digest) => self.content.blob(&digest).await?.map(|blob| blob.size),
            Part::Snapshot { snapshotter, key } => self.snapshots(&snapshotter).bytes(&key).await?,
        };
        Ok(bytes.unwrap_or(0))
    }

    /// The manifest under `target` whose config is `id`. Of an index, a node holds only its own platform's.
    pub async fn manifest_with_config(&self, target: &str, id: &str) -> Result<Option<Manifest>, Status> {
        let target = Descriptor { digest: target.to_owned(), ..Descriptor::default() };
        Ok(self.documents_of(target, id).await?.map(|image| image.manifest))
    }

    /// The way from `target` to the config `id`.
    pub async fn documents_of(&self, target: Descriptor, id: &str) -> Result<Option<StoredDocuments>, Status> {
        let mut unread = vec![(Vec::new(), target)];
        while let Some((mut documents, next)) = unread.pop() {
            let Some(manifest) = self.content.manifest(&next.digest).await? else { continue };
            documents.push(next);
            if manifest.config.digest == id {
                documents.push(manifest.config.clone());
                return Ok(Some(StoredDocuments { documents, manifest }));
            }
            unread.extend(manifest.manifests.into_iter().map(|child| (documents.clone(), child)));
        }
        Ok(None)
    }

    pub async fn image(&self, id: &str) -> Result<Option<StoredDocuments>, Status> {
        self.image_named(id, id).await
    }

    /// `id` is what CRI says that the name stands for.
    pub async fn image_named(&self, name: &str, id: &str) -> Result<Option<StoredDocuments>, Status> {
        let Some(images::Descriptor { media_type, digest, size }) = self.record(name).await?.and_then(|it| it.target)
        else {
            return Ok(None);
        };
        self.documents_of(Descriptor { media_type, digest, size }, id).await
    }

    /// The snapshotter of a running pod, which is the one that the runtime unpacks images for.
    pub async fn snapshotter_of(&self, pod: &str) -> Result<Option<String>, Status> {
        let list =
            request(containers::ListRequest { filters: vec![format!(r#"labels."io.kubernetes.pod.name"=={pod:?}"#)] });
        let reply = call(ContainersClient::new(self.channel.clone()).list(list)).await?;
        Ok(reply.containers.into_iter().next().map(|container| container.snapshotter))
    }

    /// Takes from another client's pull the snapshot that it is writing, or is about to. That pull then fails, at the
    /// end of the file that it has begun. `spare_id` is for a lease of a moment.
    pub async fn stop_unpacking(&self, lease: &str, spare_id: &str) -> Result<(), Status> {
        let resources = self.leases.resources(lease).await?;
        for (snapshotter, key) in lease::snapshots(&resources).filter(|(_, key)| key.starts_with(UNFINISHED_PREFIX)) {
            let snapshots = self.snapshots(snapshotter);
            if snapshots.exists(key).await? {
                snapshots.remove(key).await?;
                self.leases.collect(spare_id).await?;
            }
        }
        Ok(())
    }
}
