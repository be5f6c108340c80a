//! A node's store in memory, and a runtime that pulls into it, with containerd's rules for who may write a layer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures::future::try_join_all;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::Status;

use crate::api::text;
use crate::protocol::{Fault, Layer, Reason};
use crate::worker::store::{self, Activity, Blob, Claim, Store};
use crate::worker::unpack::Room;

pub const SOURCE: &str = "a.io/app";
pub const CHUNK: usize = 16 << 10;
pub const POLL: Duration = Duration::from_millis(2);

fn digest_of(content: &[u8]) -> String {
    format!("sha256:{}", text::digest(&[&String::from_utf8_lossy(content)], 32))
}

/// One image, whose layers are not compressed.
pub struct Registry {
    pub layers: Vec<Layer>,
    content: BTreeMap<String, Bytes>,
    served: AtomicU64,
    /// No download gets past this offset.
    pub limit: watch::Sender<usize>,
}

impl Registry {
    pub fn new(layers: usize, bytes: usize) -> Self {
        let random = |_| Bytes::from_iter(std::iter::repeat_with(|| fastrand::alphanumeric() as u8).take(bytes));
        let content: BTreeMap<_, _> = (0..layers).map(random).map(|it| (digest_of(&it), it)).collect();
        let layer = |digest: &String| Layer {
            digest: digest.clone(),
            size: bytes as u64,
            diff_id: digest.clone(),
            chain_id: digest.clone(),
            ..Layer::default()
        };
        let layers = content.keys().map(layer).collect();
        Self { layers, content, served: AtomicU64::new(0), limit: watch::Sender::new(usize::MAX) }
    }

    pub fn blobs(&self) -> BTreeMap<String, Vec<u8>> {
        self.content.iter().map(|(digest, content)| (digest.clone(), content.to_vec())).collect()
    }

    pub fn copies(&self) -> f64 {
        self.served.load(Ordering::Relaxed) as f64 / store::compressed_bytes(&self.layers) as f64
    }
}

/// What a node sends to its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Conduct {
    #[default]
    Honest,
    Stalls,
    Lies,
    /// It fails this many reads.
    Stumbles(u32),
}

#[derive(Default)]
pub struct Disk {
    pub blobs: BTreeMap<String, Vec<u8>>,
    pub downloads: BTreeMap<String, Vec<u8>>,
    /// The downloads that have a writer.
    open: BTreeSet<String>,
    pub snapshots: BTreeSet<String>,
    pub is_named: bool,
    pub conduct: Conduct,
    pub writes_to_fail: u32,
    pub hides_partial: bool,
    /// How often its downloads have been listed.
    pub looks: u32,
    pub pulls: u32,
    pub layers_from_peers: usize,
    pub can_rebase: bool,
    pub unpack_time: Duration,
    /// The digests of the layers that cannot be applied alone.
    pub imply_folders: BTreeSet<String>,
    pub applied_alone: usize,
    /// The snapshots that are neither committed nor removed, and those of them that are being written.
    pub unfinished: usize,
    unfinished_writes: usize,
    pub most_unfinished_writes: usize,
}

#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<Disk>>);

impl Memory {
    pub fn disk(&self) -> MutexGuard<'_, Disk> {
        self.0.lock().unwrap()
    }

    /// Downloads what is missing, waits for what another writer has open, unpacks, and names the image.
    pub async fn pull(&self, registry: &Registry) -> Result<(), Fault> {
        use store::Writer;
        let download = async |layer: &Layer| {
            let writer = loop {
                match self.claim("", layer).await? {
                    Claim::Open(writer) => break writer,
                    Claim::Held => return Ok(()),
                    Claim::Busy => sleep(POLL).await,
                }
            };
            let content = &registry.content[&layer.digest];
            while let Some(offset) = Some(writer.offset() as usize).filter(|offset| *offset < content.len()) {
                registry.limit.subscribe().wait_for(|limit| *limit > offset).await.unwrap();
                let chunk = content.slice(offset..content.len().min(offset + CHUNK));
                registry.served.fetch_add(chunk.len() as u64, Ordering::Relaxed);
                self.disk().downloads.get_mut(&layer.digest).unwrap().extend(chunk);
                sleep(POLL).await;
            }
            writer.commit("").await
        };
        let pull = async {
            let missing = store::missing(self, &registry.layers).await?;
            try_join_all(missing.iter().map(download)).await?;
            for position in registry.layers.len() - missing.len()..registry.layers.len() {
                self.unpack("", &registry.layers[position], registry.layers[..position].last()).await?;
            }
            Ok::<_, Status>(())
        };
        self.disk().pulls += 1;
        pull.await.map_err(|status| Fault::new(Reason::PullFailed, status.message()))?;
        self.disk().is_named = true;
        Ok(())
    }
}

/// How much room a node's disk has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Ample,
    Little,
    None,
}

impl Room for Space {
    fn is_ample(&self) -> bool {
        *self == Self::Ample
    }

    async fn check(&self, _: &impl Store, _: &Layer) -> Result<(), Fault> {
        if *self == Self::None { Err(Fault::new(Reason::DiskFull, "no room")) } else { Ok(()) }
    }
}

pub struct Active {
    store: Memory,
    chain_id: String,
    is_being_written: bool,
}

impl Active {
    async fn write(store: &Memory, layer: &Layer) -> Result<Self, Status> {
        let mut active = Self { store: store.clone(), chain_id: layer.chain_id.clone(), is_being_written: true };
        let time = {
            let mut disk = store.disk();
            (disk.unfinished, disk.unfinished_writes) = (disk.unfinished + 1, disk.unfinished_writes + 1);
            disk.most_unfinished_writes = disk.most_unfinished_writes.max(disk.unfinished_writes);
            disk.unpack_time
        };
        sleep(time).await;
        active.is_being_written = false;
        store.disk().unfinished_writes -= 1;
        let is_sound = digest_of(&store.disk().blobs[&layer.digest]) == layer.diff_id;
        if is_sound { Ok(active) } else { Err(Status::failed_precondition("wrong diff id")) }
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        let mut disk = self.store.disk();
        disk.unfinished -= 1;
        disk.unfinished_writes -= usize::from(self.is_being_written);
    }
}

impl store::Unfinished for Active {
    async fn commit(self, parent: Option<&Layer>) -> Result<(), Status> {
        assert!(parent.is_none_or(|parent| self.store.disk().snapshots.contains(&parent.chain_id)));
        self.store.disk().snapshots.insert(self.chain_id.clone());
        Ok(())
    }
}

impl Store for Memory {
    type Unfinished = Active;
    type Writer = Open;
    type Reader = Tail;

    fn serves_partial(&self) -> bool {
        !self.disk().hides_partial
    }

    async fn activity(&self) -> Result<Arc<Activity>, Status> {
        self.disk().looks += 1;
        let downloads = self.disk().downloads.iter().map(|(digest, it)| (digest.clone(), it.len() as u64)).collect();
        Ok(Arc::new(Activity { downloads, pulls: Vec::new() }))
    }

    async fn blob(&self, digest: &str) -> Result<Option<Blob>, Status> {
        let blob = || Blob { sources: [SOURCE.to_owned()].into(), created: Timestamp::now() };
        Ok(self.disk().blobs.contains_key(digest).then(blob))
    }

    async fn hold(&self, _: &str, _: &str) -> Result<(), Status> {
        Ok(())
    }

    async fn claim(&self, _: &str, layer: &Layer) -> Result<Claim<Open>, Status> {
        let (mut disk, digest) = (self.disk(), layer.digest.clone());
        Ok(if disk.blobs.contains_key(&digest) {
            Claim::Held
        } else if disk.open.insert(digest.clone()) {
            disk.downloads.entry(digest.clone()).or_default();
            Claim::Open(Open { store: self.clone(), digest })
        } else {
            Claim::Busy
        })
    }

    async fn discard(&self, layer: &Layer) {
        self.disk().downloads.remove(&layer.digest);
    }

    fn reader(&self, digest: &str) -> Tail {
        Tail { store: self.clone(), digest: digest.to_owned() }
    }

    async fn is_unpacked(&self, layer: &Layer) -> Result<bool, Status> {
        Ok(self.disk().snapshots.contains(&layer.chain_id))
    }

    async fn unpack(&self, _: &str, layer: &Layer, parent: Option<&Layer>) -> Result<(), Status> {
        if self.is_unpacked(layer).await? {
            return Ok(());
        }
        store::Unfinished::commit(Active::write(self, layer).await?, parent).await
    }

    async fn can_rebase(&self) -> bool {
        self.disk().can_rebase
    }

    async fn apply_alone(&self, _: &str, layer: &Layer) -> Result<Active, Status> {
        assert!(self.can_rebase().await);
        if self.disk().imply_folders.contains(&layer.digest) {
            return Err(Status::failed_precondition("it implies a folder"));
        }
        self.disk().applied_alone += 1;
        Active::write(self, layer).await
    }
}

pub struct Open {
    store: Memory,
    digest: String,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.store.disk().open.remove(&self.digest);
    }
}

impl store::Writer for Open {
    fn offset(&self) -> u64 {
        self.store.disk().downloads[&self.digest].len() as u64
    }

    async fn truncate(&mut self) -> Result<(), Status> {
        self.store.disk().downloads.insert(self.digest.clone(), Vec::new());
        Ok(())
    }

    async fn write(&mut self, data: Bytes) -> Result<(), Status> {
        let mut disk = self.store.disk();
        if let Some(left) = disk.writes_to_fail.checked_sub(1) {
            disk.writes_to_fail = left;
            return Err(Status::unavailable("containerd is restarting"));
        }
        disk.downloads.get_mut(&self.digest).unwrap().extend(data);
        Ok(())
    }

    /// The runtime's own pull gives no `source`.
    async fn commit(self, source: &str) -> Result<(), Status> {
        let mut disk = self.store.disk();
        if digest_of(&disk.downloads[&self.digest]) != self.digest {
            return Err(Status::failed_precondition("unexpected commit digest"));
        }
        let content = disk.downloads.remove(&self.digest).unwrap();
        disk.blobs.insert(self.digest.clone(), content);
        disk.layers_from_peers += usize::from(!source.is_empty());
        Ok(())
    }
}

pub struct Tail {
    store: Memory,
    digest: String,
}

impl store::Reader for Tail {
    async fn read(&mut self, offset: u64, _: bool) -> Result<Bytes, Status> {
        let mut disk = self.store.disk();
        let partial = disk.downloads.get(&self.digest).filter(|_| !disk.hides_partial);
        let rest =
            disk.blobs.get(&self.digest).or(partial).and_then(|it| it.get(offset as usize..)).unwrap_or_default();
        let chunk = Bytes::copy_from_slice(&rest[..rest.len().min(CHUNK)]);
        match &mut disk.conduct {
            Conduct::Honest | Conduct::Stumbles(0) => Ok(chunk),
            Conduct::Stalls => Ok(Bytes::new()),
            Conduct::Lies => Ok(vec![b'!'; chunk.len()].into()),
            Conduct::Stumbles(left) => {
                *left -= 1;
                Err(Status::not_found("no such blob"))
            }
        }
    }
}
