//! containerd's content store: manifests, configs and compressed layers, each under its digest.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use futures::channel::mpsc;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use super::lease::Lease;
use super::{SOURCE_LABEL, request};
use crate::image::Name;
use crate::protocol::Layer;
use crate::worker::cri::{call, found};
use crate::worker::messages::content::content_client::ContentClient;
use crate::worker::messages::content::*;

/// A larger blob is a layer. Registries take manifests of up to 4 MiB, but one of 500 layers is under 200 KiB.
const LARGEST_MANIFEST: u64 = 512 << 10;
const LARGEST_CONFIG: u64 = 4 << 20;
/// So that the runtime hashes and stores one chunk while the next comes in.
const WRITES_IN_FLIGHT: usize = 2;

/// A client of the content store.
#[derive(Clone)]
pub struct Content(Channel);

/// An image manifest, or an index of them.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub(super) config: Descriptor,
    pub(super) layers: Vec<Descriptor>,
    pub(super) manifests: Vec<Descriptor>,
}

/// A manifest's reference to a blob.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Descriptor {
    pub digest: String,
    pub size: u64,
}

impl Manifest {
    pub fn bytes(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.size))
    }

    pub fn has_layer(&self, digest: &str) -> bool {
        self.layers.iter().any(|layer| layer.digest == digest)
    }
}

#[derive(Deserialize)]
struct Config {
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<String>,
}

/// The compressed layers that a pull has to download.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PullSize {
    pub total: u64,
    /// Those that have yet to arrive.
    pub remaining: u64,
}

impl Content {
    pub fn new(channel: Channel) -> Self {
        Self(channel)
    }

    pub async fn blob(&self, digest: &str) -> Result<Option<Blob>, Status> {
        let info = request(BlobRequest { digest: digest.to_owned(), ..BlobRequest::default() });
        Ok(found(call(self.service().info(info)).await)?.and_then(|reply| reply.info))
    }

    /// Reads a part of a blob to its end. A stream left half read would hold up every other call on the connection.
    pub async fn read(&self, digest: &str, offset: u64, size: u64) -> Result<Bytes, Status> {
        let read = request(BlobRequest { digest: digest.to_owned(), offset, size });
        let (mut chunks, mut data) = (call(self.service().read(read)).await?, BytesMut::with_capacity(size as usize));
        while let Some(chunk) = chunks.message().await? {
            data.extend_from_slice(&chunk.data);
        }
        Ok(data.freeze())
    }

    /// `None` if the blob is absent, or is something else.
    pub async fn manifest(&self, digest: &str) -> Result<Option<Manifest>, Status> {
        self.document(digest, LARGEST_MANIFEST).await
    }

    async fn document<T: DeserializeOwned>(&self, digest: &str, largest: u64) -> Result<Option<T>, Status> {
        let Some(blob) = self.blob(digest).await?.filter(|blob| blob.size <= largest) else { return Ok(None) };
        Ok(serde_json::from_slice(&self.read(digest, 0, blob.size).await?).ok())
    }

    /// `None` for an index or an artifact, and while the image's config is not in.
    pub async fn layers(&self, manifest: &Manifest) -> Result<Option<Vec<Layer>>, Status> {
        if manifest.config.digest.is_empty() {
            return Ok(None);
        }
        let config: Option<Config> = self.document(&manifest.config.digest, LARGEST_CONFIG).await?;
        let diff_ids = config.map(|config| config.rootfs.diff_ids).filter(|ids| ids.len() == manifest.layers.len());
        let layer =
            |(it, chain_id): (&Descriptor, String)| Layer { digest: it.digest.clone(), size: it.size, chain_id };
        Ok(diff_ids.map(|ids| manifest.layers.iter().zip(chain_ids(ids)).map(layer).collect()))
    }

    /// The manifests that any pull has fetched from a repository.
    pub async fn manifests_from(&self, name: Name<'_>) -> Result<Vec<Manifest>, Status> {
        // The label's key has the host without its port, and its value lists repositories.
        let host =
            name.host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(name.host, |(host, _)| host);
        let label = format!("{SOURCE_LABEL}{}", host.trim_matches(['[', ']']));
        let list = request(ListRequest { filters: vec![format!("labels.{label:?}~={:?}", name.path)] });
        let (mut pages, mut small) = (call(self.service().list(list)).await?, Vec::new());
        while let Some(page) = pages.message().await? {
            small.extend(page.info.into_iter().filter(|blob| blob.size <= LARGEST_MANIFEST).map(|blob| blob.digest));
        }
        let mut manifests = Vec::new();
        for digest in small {
            manifests.extend(self.manifest(&digest).await?);
        }
        Ok(manifests)
    }

    /// By digest, how much has arrived of each blob that anyone on the node has begun and not finished.
    pub async fn downloads(&self) -> Result<BTreeMap<String, u64>, Status> {
        let mut downloads = BTreeMap::<String, u64>::new();
        for download in call(self.service().list_statuses(request(Empty {}))).await?.statuses {
            let digest = download.r#ref.rsplit_once('-').map_or("", |(_, digest)| digest);
            let furthest = downloads.entry(digest.to_owned()).or_default();
            *furthest = download.offset.max(*furthest);
        }
        Ok(downloads)
    }

    /// `layers` are digests with their sizes.
    pub async fn pull_size(&self, layers: impl Iterator<Item = (&str, u64)>) -> Result<PullSize, Status> {
        let (downloads, mut sum) = (self.downloads().await?, PullSize::default());
        for (digest, size) in layers.collect::<BTreeMap<_, _>>() {
            let arrived = match self.blob(digest).await? {
                Some(_) => size,
                None => downloads.get(digest).copied().unwrap_or(0),
            };
            sum.total = sum.total.saturating_add(size);
            sum.remaining = sum.remaining.saturating_add(size.saturating_sub(arrived));
        }
        Ok(sum)
    }

    /// Opens the download that is called `name`, under `lease`. `None` if the node has the layer.
    pub(super) async fn writer(
        &self,
        lease: &Lease<'_>,
        name: String,
        layer: &Layer,
    ) -> Result<Option<Writer>, Status> {
        let (requests, stream) = mpsc::unbounded();
        let stat = WriteRequest {
            r#ref: name.clone(),
            total: layer.size,
            expected: layer.digest.clone(),
            ..Default::default()
        };
        requests.unbounded_send(stat).map_err(|_| closed())?;
        let open = async {
            let mut responses = call(self.service().write(lease.adopt(stream))).await?;
            let offset = responses.message().await?.ok_or_else(closed)?.offset;
            Ok(Writer { content: self.clone(), name, layer: layer.clone(), requests, responses, unanswered: 0, offset })
        };
        match open.await {
            Err::<_, Status>(status) if status.code() == Code::AlreadyExists => Ok(None),
            writer => writer.map(Some),
        }
    }

    fn service(&self) -> ContentClient<Channel> {
        ContentClient::new(self.0.clone())
    }
}

/// An open download of one layer. Dropping it keeps what has been written, for as long as its lease lasts.
pub struct Writer {
    content: Content,
    name: String,
    layer: Layer,
    requests: mpsc::UnboundedSender<WriteRequest>,
    responses: Streaming<WriteResponse>,
    unanswered: usize,
    offset: u64,
}

impl Writer {
    /// How much has been written.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// If this is cancelled, nothing of `data` has been written.
    pub async fn write(&mut self, data: Bytes) -> Result<(), Status> {
        self.await_answers(WRITES_IN_FLIGHT - 1).await?;
        let (offset, length) = (self.offset, data.len() as u64);
        self.send(WriteRequest { action: WriteAction::Write.into(), offset, data, ..Default::default() })?;
        self.offset += length;
        Ok(())
    }

    /// Makes it a blob. If that fails, as it does with `FailedPrecondition` for a wrong digest, the bytes are dropped.
    pub async fn commit(mut self) -> Result<(), Status> {
        let (total, expected, offset) = (self.layer.size, self.layer.digest.clone(), self.offset);
        self.send(WriteRequest { action: WriteAction::Commit.into(), total, expected, offset, ..Default::default() })?;
        let outcome = self.await_answers(0).await;
        if outcome.is_err() {
            self.abort().await;
        }
        outcome.or_else(|status| if status.code() == Code::AlreadyExists { Ok(()) } else { Err(status) })
    }

    /// Drops what has been written. If that fails, it goes with the lease.
    pub async fn abort(self) {
        let _ = call(self.content.service().abort(request(AbortRequest { r#ref: self.name.clone() }))).await;
    }

    fn send(&mut self, request: WriteRequest) -> Result<(), Status> {
        self.unanswered += 1;
        self.requests.unbounded_send(WriteRequest { r#ref: self.name.clone(), ..request }).map_err(|_| closed())
    }

    async fn await_answers(&mut self, until_left: usize) -> Result<(), Status> {
        while self.unanswered > until_left {
            self.responses.message().await?.ok_or_else(closed)?;
            self.unanswered -= 1;
        }
        Ok(())
    }
}

fn closed() -> Status {
    Status::aborted("the runtime closed the download")
}

/// The OCI image specification's name for each layer together with those below it.
fn chain_ids(diff_ids: Vec<String>) -> impl Iterator<Item = String> {
    diff_ids.into_iter().scan(None, |below: &mut Option<String>, diff_id| {
        let combined = below.as_ref().map(|below| format!("sha256:{:x}", Sha256::digest(format!("{below} {diff_id}"))));
        Some(below.insert(combined.unwrap_or(diff_id)).clone())
    })
}
