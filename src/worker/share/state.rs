//! What the parts of a worker that shares have in common: its layers, and what the manager has said of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use super::relay::Reader;
use crate::protocol::{Answer, Feed, KubeletState, Lack, Layer, LayerState, Pace, Peer, Report, Stage};

/// A download that has not moved for this long has stalled.
pub const STALL: Duration = Duration::from_secs(10);
/// How long a worker waits for a manager that has stopped answering. A new one takes over well within this.
const MANAGER_PATIENCE: Duration = Duration::from_secs(60);
/// After this many failures with no layer from a peer in between, the worker pulls from the registry.
const FAILURES: u32 = 3;
/// Some conditions depend on the time, which announces no change.
const TICK: Duration = Duration::from_millis(500);

/// A handle to the [`State`].
#[derive(Clone)]
pub struct Shared(watch::Sender<State>);

/// A worker's part in sharing.
pub struct State {
    /// What it tells the manager, but for `layers`, which come from `blobs`.
    pub report: Report,
    /// Counts the changes that outdate an answer which is on its way.
    pub revision: u64,
    /// The last answer, but for `feeds`, which are in `blobs`.
    pub answer: Answer,
    pub link: Link,
    /// By digest.
    pub blobs: BTreeMap<String, Blob>,
    /// Since the last layer that came from a peer.
    pub failures: u32,
    /// The last of those failures.
    pub problem: Option<String>,
    pub bytes_from_peers: u64,
    pub last_received: Instant,
    pub last_served: Option<Instant>,
}

/// Whether the manager answers.
#[derive(Clone, Debug, PartialEq)]
pub enum Link {
    Untried,
    Up,
    /// `since` is `None` if no manager has ever answered.
    Down {
        since: Option<Instant>,
        cause: String,
    },
    /// The job has ended, or has been deleted.
    Closed,
}

/// A layer that the worker wants or holds.
pub struct Blob {
    pub size: u64,
    pub is_held: bool,
    pub feed: Option<Feed>,
    /// The bytes that have come from the registry, and from peers.
    pub downloaded: u64,
    pub received: u64,
    pub download: Movement,
    pub needs_holder: bool,
    /// Peers that wait for its bytes as they come in.
    pub readers: Vec<Reader>,
    /// Two images may have the layer in common, and one of them receives it.
    pub receiver: Arc<Mutex<()>>,
    interests: usize,
}

/// When a download was asked for, or last moved.
#[derive(Clone, Copy, Debug)]
pub enum Movement {
    Began(Instant),
    Moved(Instant),
}

impl Movement {
    pub fn pace(self, stall: Duration) -> Pace {
        match self {
            Self::Began(time) | Self::Moved(time) if time.elapsed() > stall => Pace::Stalled,
            Self::Began(_) => Pace::Starting,
            Self::Moved(_) => Pace::Advancing,
        }
    }
}

/// While one lasts, its layer is reported to the manager and served to peers.
pub struct Interest {
    shared: Shared,
    pub layer: Layer,
}

impl Shared {
    pub fn new(report: Report) -> Self {
        Self(watch::Sender::new(State {
            report,
            revision: 0,
            answer: Answer::default(),
            link: Link::Untried,
            blobs: BTreeMap::new(),
            failures: 0,
            problem: None,
            bytes_from_peers: 0,
            last_received: Instant::now(),
            last_served: None,
        }))
    }

    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.0.borrow())
    }

    /// For a change that nobody waits for.
    pub fn note(&self, change: impl FnOnce(&mut State)) {
        self.0.send_if_modified(|state| {
            change(state);
            false
        });
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.0.send_modify(change);
    }

    /// For a change that the manager must hear of at once.
    pub fn announce(&self, change: impl FnOnce(&mut State)) {
        self.update(|state| {
            change(state);
            state.revision += 1;
        });
    }

    /// Waits until `look` finds something.
    pub async fn until<T>(&self, mut look: impl FnMut(&State) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            let found = look(&changes.borrow_and_update());
            match found {
                Some(found) => return found,
                None => drop(tokio::time::timeout(TICK, changes.changed()).await),
            }
        }
    }

    pub fn register(&self, layer: &Layer) -> Interest {
        let new = || Blob {
            size: layer.size,
            is_held: false,
            feed: None,
            downloaded: 0,
            received: 0,
            download: Movement::Began(Instant::now()),
            needs_holder: false,
            readers: Vec::new(),
            receiver: Arc::default(),
            interests: 0,
        };
        self.announce(|state| state.blobs.entry(layer.digest.clone()).or_insert_with(new).interests += 1);
        Interest { shared: self.clone(), layer: layer.clone() }
    }
}

impl Interest {
    pub fn is_held(&self) -> bool {
        self.shared.read(|state| state.is_held(&self.layer))
    }

    pub fn mark_held(&self) {
        self.shared.update(|state| {
            state.change_blob(&self.layer, |blob| (blob.is_held, blob.readers) = (true, Vec::new()));
        });
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.shared.announce(|state| {
            state.change_blob(&self.layer, |blob| blob.interests -= 1);
            state.blobs.retain(|_, blob| blob.interests > 0);
        });
    }
}

impl State {
    pub fn change_blob(&mut self, layer: &Layer, change: impl FnOnce(&mut Blob)) {
        if let Some(blob) = self.blobs.get_mut(&layer.digest) {
            change(blob);
        }
    }

    pub fn is_held(&self, layer: &Layer) -> bool {
        self.blobs.get(&layer.digest).is_some_and(|blob| blob.is_held)
    }

    /// Where a layer that is not held is to come from. `None` until the manager has said.
    pub fn feed(&self, layer: &Layer) -> Option<Feed> {
        let blob = self.blobs.get(&layer.digest).filter(|blob| !blob.is_held)?;
        match blob.feed {
            _ if self.is_alone() => Some(Feed::Registry),
            Some(feed) if feed.peer().is_some_and(|peer| self.report.avoids(peer)) => Some(Feed::Wait),
            // Only the bytes themselves show that without a manager.
            Some(Feed::Relay { peer, .. }) if self.manager_is_down_for(STALL) => {
                Some(Feed::Relay { peer, is_advancing: self.last_received.elapsed() <= STALL })
            }
            feed => feed,
        }
    }

    /// Whether the worker expects nothing more of its peers.
    pub fn is_alone(&self) -> bool {
        let is_idle = !self.report.has_had_answer || self.last_received.elapsed() > MANAGER_PATIENCE;
        self.failures >= FAILURES || self.link == Link::Closed || self.has_lost_manager() && is_idle
    }

    pub fn has_lost_manager(&self) -> bool {
        self.manager_is_down_for(MANAGER_PATIENCE)
    }

    fn manager_is_down_for(&self, time: Duration) -> bool {
        matches!(self.link, Link::Down { since, .. } if since.is_none_or(|since| since.elapsed() > time))
    }

    pub fn has_anything_to_report(&self) -> bool {
        let Report { pulls, kubelet_images, stage, .. } = &self.report;
        !self.blobs.is_empty() || !pulls.is_empty() || !kubelet_images.is_empty() || *stage != Stage::Pulling
    }

    pub fn whole_report(&self) -> Report {
        let layer = |(digest, blob): (&String, &Blob)| {
            let bytes = if blob.feed.and_then(Feed::peer).is_some() { blob.received } else { blob.downloaded };
            let percent = (u128::from(bytes) * 100).div_ceil(blob.size.max(1).into()).min(100) as u8;
            let lack =
                Lack { feed: blob.feed, percent, pace: blob.download.pace(STALL), needs_holder: blob.needs_holder };
            (digest.clone(), if blob.is_held { LayerState::Held } else { LayerState::Lacking(lack) })
        };
        // The others would wait for it in vain.
        let layers = self.blobs.iter().filter(|_| self.failures < FAILURES).map(layer).collect();
        Report { layers, ..self.report.clone() }
    }

    pub fn take_in(&mut self, mut answer: Answer) {
        for (digest, feed) in std::mem::take(&mut answer.feeds) {
            let Some(blob) = self.blobs.get_mut(&digest) else { continue };
            if feed == Feed::Registry && blob.feed.is_some_and(|old| old != feed) {
                blob.download = Movement::Began(Instant::now());
            }
            blob.feed = Some(feed);
        }
        self.answer = answer;
    }

    pub fn set_kubelet_state(&mut self, index: usize, state: KubeletState) {
        self.answer.turns.remove(&index);
        self.report.kubelet_images.insert(index, state);
    }

    /// Notes a peer from which nothing could be had. Several layers may find that out together.
    pub fn avoid(&mut self, peer: Peer, cause: String) {
        if self.report.unreachable.insert(peer) {
            self.fail(format!("cannot get layers from the worker at {peer}: {cause}"));
        }
    }

    pub fn fail(&mut self, problem: String) {
        crate::worker::say(&problem);
        self.failures += 1;
        self.problem = Some(problem);
    }
}
