//! containerd's content store: manifests, configs and compressed layers, each under its digest.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Bytes, BytesMut};
use futures::channel::mpsc;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::protocol::{Descriptor, LARGEST_DOCUMENT, Layer};
use crate::worker::grpc::{call, found, leased, request, unless};
use crate::worker::messages::content::content_client::ContentClient;
use crate::worker::messages::content::*;
use crate::worker::store::{Claim, ResolvedImage, Writer};

/// On every blob that a pull has fetched, followed by the registry's host. Its value lists the repositories.
const SOURCE_LABEL: &str = "containerd.io/distribution.source.";

/// On every blob that a worker has written.
pub const FROM_PEER_LABEL: &str = "stowage.dev/from-peer";

/// A larger blob is a layer. Registries take manifests of up to 4 MiB, but one of 500 layers is under 200 KiB.
const LARGEST_MANIFEST: u64 = 512 << 10;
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

impl Manifest {
    /// The compressed size of its layers.
    pub fn bytes(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.size))
    }
}

/// The repositories that pulls have named a blob in.
pub fn sources(blob: &Blob) -> BTreeSet<String> {
    let hosts = blob.labels.iter().filter_map(|(label, paths)| Some((label.strip_prefix(SOURCE_LABEL)?, paths)));
    hosts.flat_map(|(host, paths)| paths.split(',').map(move |path| format!("{host}/{path}"))).collect()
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

    pub async fn with_label(&self, label: &str) -> Result<Vec<Blob>, Status> {
        let list = request(ListRequest { filters: vec![format!("labels.{label:?}")] });
        let (mut pages, mut blobs) = (call(self.service().list(list)).await?, Vec::new());
        while let Some(page) = pages.message().await? {
            blobs.extend(page.info);
        }
        Ok(blobs)
    }

    /// Sets these labels and no others. `None` deletes one.
    pub async fn relabel(&self, digest: &str, changes: Vec<(String, Option<String>)>) -> Result<(), Status> {
        // An empty mask would replace all labels.
        if changes.is_empty() {
            return Ok(());
        }
        let paths = changes.iter().map(|(label, _)| format!("labels.{label}")).collect();
        let labels = changes.into_iter().filter_map(|(label, value)| Some((label, value?))).collect();
        let info = Some(Blob { digest: digest.to_owned(), labels, ..Blob::default() });
        call(self.service().update(request(UpdateRequest { info, update_mask: Some(FieldMask { paths }) })))
            .await
            .map(drop)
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
        let config: Option<Config> = self.document(&manifest.config.digest, LARGEST_DOCUMENT).await?;
        let diff_ids = config.map(|config| config.rootfs.diff_ids).filter(|ids| ids.len() == manifest.layers.len());
        let layer = |(it, (diff_id, chain_id)): (&Descriptor, (&String, String))| Layer {
            digest: it.digest.clone(),
            size: it.size,
            media_type: it.media_type.clone(),
            diff_id: diff_id.clone(),
            chain_id,
        };
        Ok(diff_ids.map(|ids| manifest.layers.iter().zip(ids.iter().zip(chain_ids(&ids))).map(layer).collect()))
    }

    /// The image whose manifest is among these blobs, once its config is in.
    pub async fn resolve(&self, digests: impl Iterator<Item = &str>) -> Result<Option<ResolvedImage>, Status> {
        for digest in digests {
            if let Some(manifest) = self.manifest(digest).await?
                && let Some(layers) = self.layers(&manifest).await?
                && let Some(sources) = self.blob(digest).await?.as_ref().map(sources).filter(|it| !it.is_empty())
            {
                return Ok(Some(ResolvedImage { layers, sources }));
            }
        }
        Ok(None)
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

    /// See [`Store::claim`](crate::worker::store::Store::claim).
    pub async fn claim(&self, lease: &str, layer: &Layer) -> Result<Claim<ContentWriter>, Status> {
        let (requests, stream) = mpsc::unbounded();
        let (total, expected) = (layer.size, layer.digest.clone());
        let stat = WriteRequest { r#ref: download_name(layer), total, expected, ..Default::default() };
        requests.unbounded_send(stat).map_err(|_| closed())?;
        let open = async {
            let mut responses = call(self.service().write(leased(lease, stream))).await?;
            let offset = responses.message().await?.ok_or_else(closed)?.offset;
            Ok(Claim::Open(ContentWriter { layer: layer.clone(), requests, responses, unanswered: 0, offset }))
        };
        open.await.or_else(|status: Status| match status.code() {
            Code::AlreadyExists => Ok(Claim::Held),
            Code::Unavailable => Ok(Claim::Busy),
            _ => Err(status),
        })
    }

    /// Drops what has been written of a layer. If that fails, it goes with its lease.
    pub async fn abort(&self, layer: &Layer) {
        let _ = call(self.service().abort(request(AbortRequest { r#ref: download_name(layer) }))).await;
    }

    fn service(&self) -> ContentClient<Channel> {
        ContentClient::new(self.0.clone())
    }
}

/// Every pull of a layer writes under this name, and waits while another does.
fn download_name(layer: &Layer) -> String {
    format!("layer-{}", layer.digest)
}

/// An open download of one layer.
pub struct ContentWriter {
    layer: Layer,
    requests: mpsc::UnboundedSender<WriteRequest>,
    responses: Streaming<WriteResponse>,
    unanswered: usize,
    offset: u64,
}

impl Writer for ContentWriter {
    fn offset(&self) -> u64 {
        self.offset
    }

    async fn truncate(&mut self) -> Result<(), Status> {
        if std::mem::take(&mut self.offset) > 0 {
            self.send(WriteRequest { action: WriteAction::Write.into(), ..Default::default() })?;
        }
        self.await_answers(0).await
    }

    async fn write(&mut self, data: Bytes) -> Result<(), Status> {
        self.await_answers(WRITES_IN_FLIGHT - 1).await?;
        let (offset, length) = (self.offset, data.len() as u64);
        self.send(WriteRequest { action: WriteAction::Write.into(), offset, data, ..Default::default() })?;
        self.offset += length;
        Ok(())
    }

    async fn commit(mut self, source: &str) -> Result<(), Status> {
        let label = source.split_once('/').map(|(host, path)| (format!("{SOURCE_LABEL}{host}"), path.to_owned()));
        self.send(WriteRequest {
            action: WriteAction::Commit.into(),
            total: self.layer.size,
            expected: self.layer.digest.clone(),
            offset: self.offset,
            labels: label.into_iter().chain([(FROM_PEER_LABEL.to_owned(), "true".to_owned())]).collect(),
            ..Default::default()
        })?;
        unless(Code::AlreadyExists, self.await_answers(0).await).map(drop)
    }
}

impl ContentWriter {
    fn send(&mut self, request: WriteRequest) -> Result<(), Status> {
        self.unanswered += 1;
        self.requests
            .unbounded_send(WriteRequest { r#ref: download_name(&self.layer), ..request })
            .map_err(|_| closed())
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

/// The OCI image specification's name for a layer together with those below it.
pub fn chain_id(below: Option<&str>, diff_id: &str) -> String {
    below.map_or(diff_id.to_owned(), |below| format!("sha256:{:x}", Sha256::digest(format!("{below} {diff_id}"))))
}

fn chain_ids(diff_ids: &[String]) -> impl Iterator<Item = String> {
    diff_ids.iter().scan(None, |below: &mut Option<String>, diff_id| {
        Some(below.insert(chain_id(below.as_deref(), diff_id)).clone())
    })
}
