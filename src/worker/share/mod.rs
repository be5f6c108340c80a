//! A worker's side of sharing layers, and its channel with the manager. See `docs/sharing.md`.

mod channel;
mod kubelet_pull;
mod receive;
mod relay;
mod reporting;
mod runtime_pull;
mod server;
mod state;

pub use channel::Channel;
pub use state::Interest;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use jiff::Timestamp;
use tokio::net::TcpListener;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;
use tonic::Status;

use self::kubelet_pull::{KubeletImage, bytes_of};
use self::receive::Receiver;
use self::state::{Link, STALL, Shared, State};
use super::containerd::{Containerd, Lease};
use super::cri::Runtime;
use super::say;
use crate::https;
use crate::protocol::{ChannelTerms, Layer, LeaseTerms, PullTask, Stage};

/// The snapshotters that download whole layers. Others fetch files when they are read, and have nothing to share.
const EAGER_SNAPSHOTTERS: [&str; 8] =
    ["overlayfs", "native", "btrfs", "zfs", "devmapper", "erofs", "blockfile", "fuse-overlayfs"];
const CONNECTIONS: usize = 128;
const IMAGES_AT_ONCE: usize = 6;
/// How long a worker that only serves waits for a peer to ask.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

/// What one worker holds for its peers, and how it reaches them.
pub struct Sharing<'a> {
    runtime: &'a Runtime,
    containerd: &'a Containerd,
    task: &'a PullTask,
    terms: &'a ChannelTerms,
    lease_terms: &'a LeaseTerms,
    channel: &'a Channel,
    shared: &'a Shared,
    /// `None` if this node's snapshotter cannot share.
    snapshotter: OnceCell<Option<String>>,
    is_listening: OnceCell<bool>,
    /// The layers of the images that have landed, with the leases that hold them.
    kept: RefCell<Vec<(Lease<'a>, Vec<Interest>)>>,
    kubelet_images: RefCell<Vec<KubeletImage<'a>>>,
    /// Whether other nodes wait for this node's kubelet.
    is_first: Cell<bool>,
    receiving: Semaphore,
}

impl<'a> Sharing<'a> {
    /// `None` unless the runtime is containerd.
    pub fn new(runtime: &'a Runtime, task: &'a PullTask, channel: &'a Channel) -> Option<Self> {
        Some(Self {
            runtime,
            containerd: runtime.containerd.as_ref()?,
            task,
            terms: task.channel.as_ref()?,
            lease_terms: task.lease.as_ref()?,
            channel,
            shared: &channel.shared,
            snapshotter: OnceCell::new(),
            is_listening: OnceCell::new(),
            kept: RefCell::default(),
            kubelet_images: RefCell::default(),
            is_first: Cell::new(false),
            receiving: Semaphore::new(IMAGES_AT_ONCE),
        })
    }

    /// Goes on serving `layers`, which `lease` holds. With none, it releases the lease.
    pub async fn keep(&self, lease: Lease<'a>, layers: Vec<Interest>) {
        if layers.is_empty() {
            lease.release().await;
        } else {
            self.kept.borrow_mut().push((lease, layers));
        }
    }

    /// Stops serving the layers of the images that have landed, and frees them.
    pub async fn release_kept(&self) {
        futures::future::join_all(self.kept.take().into_iter().map(|(lease, _)| lease.release_and_collect())).await;
    }

    /// For a worker that has logged its record. Returns when neither its node's kubelet nor any peer needs it.
    pub async fn serve(&self) {
        let is_beside_helper = !self.kubelet_images.borrow().is_empty();
        if !is_beside_helper && self.kept.borrow().is_empty() {
            return;
        }
        let stage = if is_beside_helper { Stage::BesideHelper } else { Stage::Serving };
        self.shared.announce(|state| state.report.stage = stage);
        let watch = async {
            if is_beside_helper {
                self.watch_kubelet().await;
            }
            let since = Instant::now();
            self.shared.until(|state| self.why_stop_serving(state, since)).await
        };
        let why = tokio::select! {
            why = watch => why,
            why = self.shared.until(why_leave) => why,
        };
        say(&format!("Leaving, since {why}"));
        self.release_kept().await;
    }

    fn why_stop_serving(&self, state: &State, since: Instant) -> Option<&'static str> {
        let guard = self.task.max_disk_percent.zip(self.runtime.disk());
        if guard.is_some_and(|(limit, disk)| limit.room(&disk) == 0) {
            return Some("the disk needs the room");
        }
        (state.last_served.map_or(since, |last| last.max(since)).elapsed() > IDLE_LIMIT).then_some("no peer has asked")
    }

    /// The layers of an image that the node lacks, if they are enough to share and the node can.
    async fn worth_sharing(&self, layers: &[Layer]) -> Option<Vec<Layer>> {
        let is_enough = |layers: &[Layer]| bytes_of(layers.iter()) >= self.terms.min_bytes.max(1);
        if !self.terms.shares || !is_enough(layers) {
            return None;
        }
        self.missing(layers).await.filter(|missing| is_enough(missing))
    }

    /// Each once, though an image may repeat a layer.
    async fn missing(&self, layers: &[Layer]) -> Option<Vec<Layer>> {
        let unpacked = self.containerd.unpacked_count(self.snapshotter().await?, layers).await.ok()?;
        let mut seen = BTreeSet::new();
        Some(layers[unpacked..].iter().filter(|layer| seen.insert(&layer.digest)).cloned().collect())
    }

    async fn is_unpacked(&self, layers: &[Layer]) -> bool {
        self.missing(&layers[layers.len().saturating_sub(1)..]).await.is_some_and(|missing| missing.is_empty())
    }

    async fn snapshotter(&self) -> Option<&str> {
        let find = async || {
            let problem = match self.containerd.snapshotter_of(&self.terms.pod).await {
                Ok(Some(name)) if EAGER_SNAPSHOTTERS.contains(&name.as_str()) => return Some(name),
                Ok(Some(name)) => format!("the snapshotter {name} is not known to download whole layers"),
                Ok(None) => "the runtime does not list the worker's own container".to_owned(),
                Err(status) => format!("cannot learn the runtime's snapshotter: {}", status.message()),
            };
            self.shared.announce(|state| state.fail(problem));
            None
        };
        self.snapshotter.get_or_init(find).await.as_deref()
    }

    /// A worker is root on its node, so it opens its port only once it has something to share.
    async fn listen(&self) -> bool {
        let start = async {
            let listener = TcpListener::bind(self.shared.read(|state| state.report.address)).await?;
            let router = server::router(self.shared.clone(), self.containerd.content.clone());
            tokio::spawn(https::serve(listener, self.channel.identity.mutual_acceptor()?, router, CONNECTIONS));
            Ok::<_, https::Error>(())
        };
        let failed =
            |error: &https::Error| self.shared.announce(|state| state.fail(format!("cannot serve layers: {error}")));
        *self.is_listening.get_or_init(async || start.await.inspect_err(failed).is_ok()).await
    }

    fn receiver<'r>(&'r self, lease: &'r Lease<'r>, layers: &'r [Interest]) -> Receiver<'r> {
        Receiver { shared: self.shared, connector: &self.channel.connector, lease, layers }
    }

    async fn new_lease(&self, name: impl Display) -> Result<Lease<'a>, Status> {
        let LeaseTerms { prefix, lifetime } = self.lease_terms;
        self.containerd.lease(format!("{prefix}-{name}"), lifetime.after(Timestamp::now())).await
    }
}

/// Without a manager, the worker stays for the peers that it is serving.
fn why_leave(state: &State) -> Option<&'static str> {
    let is_serving = state.last_served.is_some_and(|last| last.elapsed() <= STALL);
    if state.answer.may_leave || state.link == Link::Closed {
        Some("nobody needs its layers")
    } else {
        (state.has_lost_manager() && !is_serving).then_some("the manager does not answer")
    }
}
