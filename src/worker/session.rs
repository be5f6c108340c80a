//! What a pulling worker has besides its runtime: the manager, its peers, and the layers that it keeps for them.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::containerd::{Lease, NodeStore};
use super::cri::Runtime;
use super::fetch::{Channel, Fetcher, Goal, Peers, State};
use super::guard::Guard;
use super::log::say;
use crate::protocol::{ImageToPull, Layer, PullTask, Stage};

/// How long a worker that only serves waits for a peer to ask.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

/// Without a channel, the worker pulls and exits.
#[derive(Default)]
pub struct Session<'a> {
    pub channel: Option<&'a Channel>,
    pub peers: Option<&'a Peers<'a, NodeStore>>,
    /// Why there are no `peers`, if the job has a key.
    pub obstacle: Option<String>,
    /// The images that have landed, whose layers peers may want.
    pub kept: RefCell<Vec<(Fetcher<'a, NodeStore>, Lease)>>,
    pub kubelet_images: RefCell<Vec<KubeletImage<'a>>>,
}

/// An image that the kubelet is to pull.
pub struct KubeletImage<'a> {
    pub wanted: ImageToPull,
    /// Holds its layers, which the runtime may discard once it has unpacked them.
    pub lease: Lease,
    /// It is replaced if the name turns out to stand for other layers.
    pub fetcher: RefCell<Option<Rc<Fetcher<'a, NodeStore>>>>,
    /// The pull that seems to be the kubelet's for this image: its top layer, and the layers that the node lacked.
    pub top_layer: RefCell<Option<String>>,
    pub missing: RefCell<Vec<Layer>>,
}

impl<'a> Session<'a> {
    /// Without a lease, the guard has only the disk to go by, and nothing is shared.
    pub async fn lease(&self, runtime: &Runtime, task: &PullTask, wanted: &ImageToPull) -> Option<Lease> {
        let has_claims = self.peers.is_some_and(|peers| peers.channel.terms.shares);
        let lease = runtime.containerd.as_ref()?.leases.open(lease_id(&task.lease_prefix, wanted), has_claims).await;
        lease.inspect_err(|status| say(&format!("pulling with no lease: {}", status.message()))).ok()
    }

    pub async fn start_fetcher(
        &self,
        wanted: &ImageToPull,
        lease: &Lease,
        layers: Vec<Layer>,
    ) -> Option<Fetcher<'a, NodeStore>> {
        let started =
            Fetcher::start(self.peers?, &lease.id, wanted.index, wanted.image.name().source(), layers, Goal::Image)
                .await;
        started.inspect_err(|error| say(&format!("cannot share {}: {error}", wanted.image))).ok()
    }

    /// For an image that has landed: goes on serving its layers, if there are any.
    pub async fn keep(&self, fetcher: Option<Fetcher<'a, NodeStore>>, lease: Lease) {
        match fetcher.filter(Fetcher::keep_held_layers) {
            Some(fetcher) => self.kept.borrow_mut().push((fetcher, lease)),
            None => lease.release().await,
        }
    }

    /// Stops serving the layers of the images that have landed, and frees them.
    pub async fn release_kept(&self) {
        futures::future::join_all(self.kept.take().into_iter().map(|(_, lease)| lease.release_and_collect())).await;
    }

    /// What has kept the worker from its peers, if anything has.
    pub fn problem(&self) -> Option<String> {
        self.obstacle.clone().or_else(|| self.peers?.problem())
    }

    /// Tells the manager that the last record is in the log, and returns when no peer needs this worker.
    pub async fn serve(&self, runtime: &Runtime, task: &PullTask, stage: Stage) {
        let Some(channel) = self.channel else { return };
        channel.shared.change_and_report(|state, _| state.report.stage = stage);
        let began = channel.shared.read(|_, now| now);
        let why_leave = |state: &State, now: Duration| {
            if Guard::start(runtime, task).is_some_and(|guard| guard.room() == 0) && !self.kept.borrow().is_empty() {
                return Some("the disk needs the room");
            }
            (now - state.last_served.unwrap_or(began).max(began) > IDLE_LIMIT).then_some("no peer has asked")
        };
        let why = tokio::select! {
            () = channel.until_dismissed() => "nobody needs it",
            why = channel.shared.until(why_leave) => why,
        };
        say(&format!("Leaving, since {why}"));
        self.release_kept().await;
    }
}

/// Frees what an earlier worker of the job has left of these images. If this fails, the leases expire.
pub async fn clear_leases(runtime: &Runtime, prefix: &str, images: &[ImageToPull]) {
    if let Some(containerd) = &runtime.containerd {
        let _ = containerd.leases.clear(&images.iter().map(|wanted| lease_id(prefix, wanted)).collect()).await;
    }
}

fn lease_id(prefix: &str, wanted: &ImageToPull) -> String {
    // While an image is copied, the worker that waited for the kubelet's pull still holds what it was fed.
    format!("{prefix}-{}{}", wanted.index, if wanted.copy.is_some() { "-copy" } else { "" })
}
