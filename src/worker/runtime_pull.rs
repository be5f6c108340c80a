//! One pull through the runtime, under the disk guard. It is a plain pull, unless the image is worth sharing.

use std::cell::{Cell, OnceCell};
use std::convert::Infallible;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::{sleep, timeout};

use super::containerd::{Lease, NodeStore};
use super::credentials::Keyring;
use super::cri::Runtime;
use super::download_queue::DownloadQueue;
use super::fetch::Fetcher;
use super::guard::{Guard, LayerGuard};
use super::kept_layers;
use super::log::say;
use super::session::Session;
use crate::image::{PullFailure, Reference};
use crate::protocol::{Disk, Fault, ImageToPull, Layer, PullTask, Reason};

/// How often to ask containerd whether a pull has its manifest. Each node downloads for itself until then.
const RESOLVE_POLL: Duration = Duration::from_millis(20);
/// How often to ask it whether a pull has begun its layers.
const SIZE_POLL: Duration = Duration::from_millis(50);
/// How long a stopped pull keeps its lease, if containerd is slow to end it.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a pull brought no image.
pub enum Failure {
    /// The disk guard refused or stopped it. A stop can come too late, and the node then has the image.
    NoRoom { fault: Fault, bytes: Option<u64> },
    /// The runtime gave an error, before or after it had begun to download layers.
    Error { fault: Fault, had_begun: bool },
}

/// What ended a pull early.
enum Interruption {
    Error(Fault),
    Guard(Fault),
}

/// The runtime's pulls for one task.
pub struct RuntimePulls<'a, 's> {
    pub runtime: &'a Runtime,
    pub keyring: &'a Keyring,
    pub task: &'a PullTask,
    pub session: &'a Session<'s>,
    /// Set while the pulls that run together must all stop, because one of them has neared the disk limit.
    pub is_stopping: Cell<bool>,
}

/// What one pull holds.
struct Attempt<'s> {
    /// Set once the image has proved to be worth sharing.
    fetcher: OnceCell<Fetcher<'s, NodeStore>>,
    lease: Option<Lease>,
}

impl Attempt<'_> {
    /// The compressed bytes that have arrived, and all that are to, once the pull has begun its layers.
    async fn progress(&self) -> Option<(u64, u64)> {
        if let Some(fetcher) = self.fetcher.get() {
            return Some(fetcher.progress());
        }
        let size = self.lease.as_ref()?.pull_size().await.ok()??;
        Some((size.total - size.remaining, size.total))
    }
}

impl<'s> RuntimePulls<'_, 's> {
    /// With `is_present`, the node has an image of this name, and the pull may turn out to write nothing.
    pub async fn pull(&self, wanted: &ImageToPull, is_present: bool) -> Result<(), Failure> {
        let guard = Guard::start(self.runtime, self.task);
        let refusal = match guard {
            Some(guard) if self.is_stopping.get() => Err(guard.limit.stopped(&guard.before, &guard.before)),
            Some(guard) if !is_present => guard.check(0),
            _ => Ok(()),
        };
        refusal.map_err(|fault| Failure::NoRoom { fault, bytes: None })?;

        let attempt =
            Attempt { fetcher: OnceCell::new(), lease: self.session.lease(self.runtime, self.task, wanted).await };
        let progress =
            self.session.channel.map(|channel| channel.show_progress(wanted.index, async || attempt.progress().await));
        let outcome = tokio::select! {
            biased;
            pulled = self.resolve_and_fetch(wanted, &attempt, guard) => pulled,
            Some(fault) = OptionFuture::from(guard.map(|guard| guard.watch(&self.is_stopping))) => Err(Interruption::Guard(fault)),
            Some(fault) = OptionFuture::from(guard.map(|guard| self.check_size(guard, &attempt))) => Err(Interruption::Guard(fault)),
            Some(never) = OptionFuture::from(progress) => match never as Infallible {},
        };
        let Err(interruption) = outcome else {
            if let Some(lease) = attempt.lease {
                kept_layers::keep(self.runtime, self.task, &wanted.image).await;
                self.session.keep(attempt.fetcher.into_inner(), lease).await;
            }
            return Ok(());
        };

        let bytes = attempt.progress().await.map(|(_, total)| total);
        drop(attempt.fetcher);
        if let Some(lease) = attempt.lease {
            if let Interruption::Guard(_) = interruption {
                let _ = timeout(STOP_TIMEOUT, self.finish_if_unpacked(&wanted.image, &lease)).await;
            }
            lease.release_and_collect().await;
        }
        match interruption {
            Interruption::Error(fault) => Err(Failure::Error { fault, had_begun: bytes.is_some() }),
            Interruption::Guard(fault) => {
                say(&format!("Stopped {} {fault}", wanted.image));
                OptionFuture::from(guard.map(Guard::until_freed)).await;
                Err(Failure::NoRoom { fault, bytes })
            }
        }
    }

    /// The first pull fetches the manifest with the node's own access. It goes on as a plain pull unless that shows
    /// the node to lack enough for sharing.
    async fn resolve_and_fetch(
        &self,
        wanted: &ImageToPull,
        attempt: &Attempt<'s>,
        guard: Option<Guard<'_>>,
    ) -> Result<(), Interruption> {
        let room = &LayerGuard::new(guard);
        let outcome = self.pull_or_share(wanted, attempt, room).await;
        outcome.map_err(if room.has_refused.get() { Interruption::Guard } else { Interruption::Error })
    }

    async fn pull_or_share(
        &self,
        wanted: &ImageToPull,
        attempt: &Attempt<'s>,
        room: &LayerGuard<'_>,
    ) -> Result<(), Fault> {
        let plain_pull = async || self.pull_behind_others(&wanted.image, attempt.lease.as_ref()).await;
        let Some((peers, lease)) = self.session.peers.zip(attempt.lease.as_ref()) else { return plain_pull().await };
        let min_bytes = peers.channel.terms.min_bytes;
        let pull = async || peers.unpacker.beside_pull(&lease.id, room, layers_of(lease), min_bytes, &plain_pull).await;
        let worth_sharing = async {
            let layers = OptionFuture::from(peers.channel.terms.shares.then(|| layers_of(lease))).await?;
            peers.is_worth_fetching(&layers).await.then_some(layers)
        };
        let layers = tokio::select! {
            biased;
            outcome = pull() => return outcome,
            Some(layers) = worth_sharing => layers,
        };
        match self.session.start_fetcher(wanted, lease, layers).await {
            Some(fetcher) => attempt.fetcher.get_or_init(|| fetcher).pull_by_runtime(pull, room).await,
            None => pull().await,
        }
    }

    /// Once the last layer is unpacked, containerd records the image's name even if the pull was cancelled. Releasing
    /// the lease just then would leave a name with no content.
    async fn finish_if_unpacked(&self, image: &Reference, lease: &Lease) {
        let Ok(true) = lease.wait_for_unpacking().await else { return };
        let Some(guard) = Guard::start(self.runtime, self.task) else { return };
        // This pull has a flag of its own, since `self.is_stopping` may still be set and would cancel it at once.
        let is_stopping = Cell::new(false);
        // The layers are there, so this pull only records the image under its tag, digest and ID. The disk is still
        // watched, since a tag that has moved starts a new download.
        tokio::select! {
            _ = self.pull_with_credentials(image, Some(lease)) => {}
            _ = guard.watch(&is_stopping) => {}
        }
    }

    /// Returns only if the layers cannot fit, even compressed.
    async fn check_size(&self, guard: Guard<'_>, attempt: &Attempt<'_>) -> Fault {
        let mut pause = SIZE_POLL;
        while attempt.lease.is_some() {
            sleep(pause).await;
            pause = (2 * pause).min(10 * SIZE_POLL);
            let Some((arrived, total)) = attempt.progress().await else { continue };
            let Some(disk) = self.runtime.disk().filter(|disk| total - arrived > guard.limit.room(disk)) else { break };
            let without_it = Disk::new(disk.used_bytes.saturating_sub(arrived), disk.capacity_bytes);
            return guard.limit.too_large(&without_it, total);
        }
        std::future::pending().await
    }

    /// Leaves the node's download queue when another pull waits there, and joins it again behind that one. containerd
    /// resumes each layer where it was.
    async fn pull_behind_others(&self, image: &Reference, lease: Option<&Lease>) -> Result<(), Fault> {
        let containerd = self.runtime.containerd.as_ref().filter(|_| self.runtime.has_download_queue());
        let prefix = &self.task.lease_prefix;
        let mut queue =
            containerd.zip(lease).map(|(containerd, lease)| DownloadQueue::new(containerd, &lease.id, prefix));
        loop {
            let renewals = lease.map(Lease::renewals);
            let waiting = tokio::select! {
                biased;
                outcome = self.pull_with_credentials(image, lease) => match outcome {
                    Err(fault) if fault.message.contains("lease") && lease.map(Lease::renewals) != renewals => continue,
                    outcome => return outcome,
                },
                Some(waiting) = OptionFuture::from(queue.as_mut().map(DownloadQueue::until_another_waits)) => waiting,
            };
            say(&format!("Pausing {image}, since another pull waits behind it"));
            OptionFuture::from(queue.as_mut().map(|queue| queue.until_it_is_ahead(&waiting))).await;
        }
    }

    /// Tries each credential that matches, as the kubelet does.
    async fn pull_with_credentials(&self, image: &Reference, lease: Option<&Lease>) -> Result<(), Fault> {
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

/// Returns once the pull under this lease has the image's manifest and config.
async fn layers_of(lease: &Lease) -> Vec<Layer> {
    let mut pause = RESOLVE_POLL;
    loop {
        sleep(pause).await;
        pause = (pause + RESOLVE_POLL / 4).min(10 * RESOLVE_POLL);
        if let Ok(Some(layers)) = lease.layers().await {
            return layers;
        }
    }
}
