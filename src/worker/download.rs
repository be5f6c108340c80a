//! One pull through the runtime, under the disk guard.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::Duration;

use futures::future::OptionFuture;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use super::containerd::Lease;
use super::credentials::Keyring;
use super::cri::Runtime;
use super::say;
use super::share::{Channel, Interest, Sharing};
use crate::image::{PullFailure, Reference};
use crate::limits::disk::{DiskLimit, DiskWatch, Next};
use crate::protocol::{Disk, Fault, ImageToPull, PullTask, Reason};

/// How often to ask containerd whether a pull has begun its layers.
const SIZE_POLL: Duration = Duration::from_millis(50);
/// A runtime that has freed nothing for this long after a pull was stopped has finished cleaning up.
const CLEAN_UP_PAUSE: Duration = Duration::from_millis(300);
/// How long a stopped pull keeps its lease, if containerd is slow to end it.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a pull brought no image.
pub enum Failure {
    /// The disk guard refused or stopped it. A stop can come too late, and the node then has the image.
    NoRoom { fault: Fault, bytes: Option<u64> },
    /// The runtime gave an error, before or after it had begun to download layers.
    Error { fault: Fault, had_begun: bool },
}

/// Pulls for one task.
pub struct Downloader<'a, 's> {
    pub runtime: &'s Runtime,
    pub keyring: &'a Keyring,
    pub task: &'a PullTask,
    pub channel: Option<&'a Channel>,
    pub sharing: Option<&'a Sharing<'s>>,
    /// Set while the pulls that run together must all stop, because one of them has neared the disk limit.
    pub is_stopping: Cell<bool>,
}

impl<'s> Downloader<'_, 's> {
    /// With `is_present`, the node has an image of this name, and the pull may turn out to write nothing.
    pub async fn download(&self, wanted: &ImageToPull, is_present: bool) -> Result<(), Failure> {
        let guard = self.task.max_disk_percent.zip(self.runtime.disk());
        if let Some((limit, before)) = guard {
            if self.is_stopping.get() {
                return Err(Failure::NoRoom { fault: limit.stopped(&before, &before), bytes: None });
            }
            if !is_present {
                limit.check(&before, 0).map_err(|fault| Failure::NoRoom { fault, bytes: None })?;
            }
        }
        let (lease, bytes) = (self.lease(wanted).await, Cell::new(None));
        let watch = OptionFuture::from(guard.map(|(limit, before)| self.watch_disk(limit, before, &self.is_stopping)));
        let check = OptionFuture::from(guard.map(|(limit, _)| self.check_size(limit, lease.as_ref(), &bytes)));
        let outcome = tokio::select! {
            biased;
            pulled = self.pull_with_peers(&wanted.image, lease.as_ref()) => pulled.map_err(Interruption::Error),
            Some(fault) = watch => Err(Interruption::Guard(fault)),
            Some(fault) = check => Err(Interruption::Guard(fault)),
            never = self.show_progress(wanted, lease.as_ref()) => match never {},
        };
        let interruption = match outcome {
            Err(interruption) => interruption,
            Ok(layers) => {
                match (lease, self.sharing) {
                    (Some(lease), Some(sharing)) => sharing.keep(lease, layers).await,
                    (Some(lease), None) => lease.release().await,
                    (None, _) => {}
                }
                return Ok(());
            }
        };
        if let Some(lease) = lease {
            if let Interruption::Guard(_) = interruption {
                let _ = timeout(STOP_TIMEOUT, self.finish_if_unpacked(&wanted.image, &lease)).await;
            }
            if bytes.get().is_none() {
                bytes.set(lease.pull_size().await.ok().flatten().map(|size| size.total));
            }
            lease.release_and_collect().await;
        }
        match interruption {
            Interruption::Error(fault) => Err(Failure::Error { fault, had_begun: bytes.get().is_some() }),
            Interruption::Guard(fault) => {
                say(&format!("Stopped {} {fault}", wanted.image));
                self.until_freed().await;
                Err(Failure::NoRoom { fault, bytes: bytes.get() })
            }
        }
    }

    /// Once the last layer is unpacked, containerd records the image's name even if the pull was cancelled. Releasing
    /// the lease just then would leave a name with no content.
    async fn finish_if_unpacked(&self, image: &Reference, lease: &Lease<'_>) {
        let Ok(true) = lease.wait_for_unpacking().await else { return };
        let Some((limit, before)) = self.task.max_disk_percent.zip(self.runtime.disk()) else { return };
        // This pull has a flag of its own, since `self.is_stopping` may still be set and would cancel it at once.
        let is_stopping = Cell::new(false);
        // The layers are there, so this pull only records the image under its tag, digest and ID. The disk is still
        // watched, since a tag that has moved starts a new download.
        tokio::select! {
            _ = self.pull(image, Some(lease)) => {}
            _ = self.watch_disk(limit, before, &is_stopping) => {}
        }
    }

    /// For `bytes` of layers that come from peers before the kubelet pulls. Returns only if there is no room for them.
    pub async fn guard_receiving(&self, bytes: u64) -> Fault {
        let Some((limit, before)) = self.task.max_disk_percent.zip(self.runtime.disk()) else {
            return std::future::pending().await;
        };
        match limit.check(&before, bytes) {
            Ok(()) => self.watch_disk(limit, before, &self.is_stopping).await,
            Err(fault) => fault,
        }
    }

    /// Returns the layers that peers can then be served.
    async fn pull_with_peers(&self, image: &Reference, lease: Option<&Lease<'_>>) -> Result<Vec<Interest>, Fault> {
        let shares = self.task.channel.as_ref().is_some_and(|terms| terms.shares);
        match self.sharing.zip(lease).filter(|_| shares) {
            Some((sharing, lease)) => sharing.pull(lease, async || self.pull(image, Some(lease)).await).await,
            None => self.pull(image, lease).await.map(|()| Vec::new()),
        }
    }

    async fn show_progress(&self, wanted: &ImageToPull, lease: Option<&Lease<'_>>) -> Infallible {
        let Some(channel) = self.channel else { return std::future::pending().await };
        channel.show_progress(wanted.index, async || lease?.pull_size().await.ok()?).await
    }

    /// Without a lease, the guard has only the disk to go by.
    async fn lease(&self, wanted: &ImageToPull) -> Option<Lease<'s>> {
        let (containerd, terms) = self.runtime.containerd.as_ref().zip(self.task.lease.as_ref())?;
        let lease =
            containerd.lease(format!("{}-{}", terms.prefix, wanted.index), terms.lifetime.after(Timestamp::now()));
        lease.await.inspect_err(|status| say(&format!("pulling with no lease: {}", status.message()))).ok()
    }

    /// Returns only if the pull must stop. The pulls that have `is_stopping` in common stop together.
    async fn watch_disk(&self, limit: DiskLimit, before: Disk, is_stopping: &Cell<bool>) -> Fault {
        let (started, mut watch) = (Instant::now(), DiskWatch::new(limit, &before));
        while !is_stopping.get() {
            match watch.measured(started.elapsed(), &self.runtime.disk().unwrap_or(before)) {
                Next::MeasureIn(pause) => sleep(pause).await,
                Next::Stop => is_stopping.set(true),
            }
        }
        limit.stopped(&before, &self.runtime.disk().unwrap_or(before))
    }

    /// Notes the pull's compressed size in `bytes`, and returns only if that cannot fit.
    async fn check_size(&self, limit: DiskLimit, lease: Option<&Lease<'_>>, bytes: &Cell<Option<u64>>) -> Fault {
        let mut pause = SIZE_POLL;
        while let Some(lease) = lease.filter(|_| bytes.get().is_none()) {
            sleep(pause).await;
            pause = (2 * pause).min(10 * SIZE_POLL);
            let Ok(Some(size)) = lease.pull_size().await else { continue };
            bytes.set(Some(size.total));
            if let Some(disk) = self.runtime.disk().filter(|disk| size.remaining > limit.room(disk)) {
                let arrived = size.total - size.remaining;
                let without_it = Disk::new(disk.used_bytes.saturating_sub(arrived), disk.capacity_bytes);
                return limit.too_large(&without_it, size.total);
            }
        }
        std::future::pending().await
    }

    /// A runtime cleans up after a cancelled pull in its own time, and the next pull needs that room.
    async fn until_freed(&self) {
        let used = || self.runtime.disk().map(|disk| disk.used_bytes);
        for _ in 0..100 {
            let before = used();
            sleep(CLEAN_UP_PAUSE).await;
            if used() >= before {
                break;
            }
        }
    }

    /// Tries each credential that matches, as the kubelet does.
    async fn pull(&self, image: &Reference, lease: Option<&Lease<'_>>) -> Result<(), Fault> {
        let usable = self.keyring.matching(image).filter(|_| !self.task.is_anonymous);
        let mut credentials: Vec<_> = usable.cloned().map(Some).collect();
        if credentials.is_empty() {
            credentials.push(None);
        }
        let mut faults = Vec::new();
        for credential in credentials {
            let Err(status) = self.runtime.pull(image.as_str(), credential, lease).await else { return Ok(()) };
            faults.push(match std::error::Error::source(&status) {
                Some(_) => self.runtime.unreachable(&status),
                None => {
                    Fault::new(PullFailure::classify(status.message()).into(), self.keyring.scrub(status.message()))
                }
            });
        }
        // A credential that the registry accepted says more than one that it refused.
        faults.into_iter().min_by_key(|fault| fault.reason == Reason::PullDenied).map_or(Ok(()), Err)
    }
}

/// What ended a pull early.
enum Interruption {
    Error(Fault),
    Guard(Fault),
}
