//! What a worker does next about each layer. It owns rates, stalls and blame. Pure, so the simulation runs it too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::protocol::{Download, Feed, Layer, LayerReport, LayerState, Pace, Parent, Peer, Report};

/// The time since the worker began.
pub type Time = Duration;

/// A download or a transfer that has not moved for this long has stalled.
pub const STALL: Duration = Duration::from_secs(10);
/// A helper pod has to start before its download can, and its kubelet may have other pulls to finish.
pub const KUBELET_STALL: Duration = Duration::from_secs(30);
/// How long a claim that does not advance may keep a pod's pull waiting.
const CLAIM_PATIENCE: Duration = Duration::from_secs(5);
/// How long the runtime waits to hear of a layer. It can still give way later, which a kubelet cannot.
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);
/// How long a worker waits for a manager that has never answered, and for one that has stopped.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
const MANAGER_PATIENCE: Duration = Duration::from_secs(60);
const RATE_WINDOW: Duration = Duration::from_secs(1);
/// After this many setbacks with no layer from a peer in between, the worker turns to the registry.
const SETBACKS: u32 = 3;
/// How many of an image's layers come from peers at once.
const TRANSFERS: usize = 12;

/// What is to be done about one layer now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Done,
    /// Have the runtime or the kubelet take it from the registry.
    Download,
    Receive(Peer),
    /// Keep the node's pulls from downloading it, since a peer is to send it.
    Claim,
    /// Leave it open to whoever else is writing it, or waits for it.
    Wait,
}

/// Who would download a layer for which this node is the origin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Puller {
    Runtime {
        can_split: bool,
    },
    /// The kubelet, once the worker is ready for the helper.
    KubeletToCome,
    /// The kubelet, whose helper has been asked for. It takes all that the node still lacks.
    Kubelet,
}

/// Whether a layer on this node may be passed on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Access {
    #[default]
    Unknown,
    Granted,
    Denied,
}

/// What a look at the store has shown of a layer that is not held.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub bytes: u64,
    /// A pull that does not share, such as a pod's, is downloading it.
    pub has_other_download: bool,
    /// A kubelet's pull needs it.
    pub is_awaited: bool,
}

/// One worker's layers.
#[derive(Debug)]
pub struct Scheduler {
    pub puller: Puller,
    /// By position in the job's list, the digests of each image's layers, in order.
    images: BTreeMap<usize, Vec<String>>,
    layers: BTreeMap<String, Fetch>,
    avoided: BTreeSet<Peer>,
    corrupt: BTreeSet<Peer>,
    setbacks: u32,
    /// The last of those setbacks.
    problem: Option<String>,
    manager: Manager,
    /// When any download by the runtime or the kubelet last moved. They take a few layers at a time.
    download_moved: Option<Time>,
    last_received: Time,
    bytes_received: u64,
}

#[derive(Debug, Default)]
struct Manager {
    has_answered: bool,
    /// Since when it has not answered, and why.
    silence: Option<(Time, String)>,
    has_ended_job: bool,
}

/// The fetch of one layer.
#[derive(Debug, Default)]
struct Fetch {
    size: u64,
    chain_id: String,
    bytes: u64,
    is_held: bool,
    is_claimed: bool,
    access: Access,
    feed: Option<Feed>,
    /// When its way to the node last changed.
    since: Time,
    /// When it last grew, here or on its parent.
    moved: Time,
    has_other_download: bool,
    is_awaited: bool,
    /// The start of the present measurement of its download, with the bytes then.
    meter: Option<(Time, u64)>,
    rate: Option<u64>,
    transfer: Option<Transfer>,
    sender: Sender,
    /// The peer to which the last request has failed, unless bytes have come since.
    failed_peer: Option<Peer>,
    failed_writes: u32,
    needs_holder: bool,
}

/// The present period of watching a request to a peer.
#[derive(Clone, Copy, Debug)]
struct Transfer {
    peer: Peer,
    began: Time,
    own_bytes: u64,
    all_bytes: u64,
    /// Set while the store holds the transfer up, which is not the peer's fault.
    writing_since: Option<Time>,
}

/// Whom the bytes of a layer have come from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Sender {
    #[default]
    Nobody,
    /// One peer, which had checked them.
    Holder(Peer),
    Unchecked,
}

impl Fetch {
    fn parent(&self) -> Option<Parent> {
        if let Some(Feed::Peer(parent)) = self.feed { Some(parent) } else { None }
    }
}

impl Scheduler {
    pub fn new(puller: Puller) -> Self {
        Self {
            puller,
            images: BTreeMap::new(),
            layers: BTreeMap::new(),
            avoided: BTreeSet::new(),
            corrupt: BTreeSet::new(),
            setbacks: 0,
            problem: None,
            manager: Manager::default(),
            download_moved: None,
            last_received: Time::ZERO,
            bytes_received: 0,
        }
    }

    /// Sets the layers that the worker wants or serves for one image. With none, the image is forgotten.
    pub fn set_layers<'a>(&mut self, image: usize, layers: impl Iterator<Item = &'a Layer>, now: Time) {
        let mut digests = Vec::new();
        for layer in layers {
            let new = || Fetch {
                size: layer.size,
                chain_id: layer.chain_id.clone(),
                since: now,
                moved: now,
                ..Fetch::default()
            };
            self.layers.entry(layer.digest.clone()).or_insert_with(new);
            digests.extend((!digests.contains(&layer.digest)).then(|| layer.digest.clone()));
        }
        self.images.insert(image, digests);
        self.layers.retain(|digest, _| self.images.values().any(|digests| digests.contains(digest)));
    }

    pub fn answered(&mut self, feeds: &BTreeMap<String, Feed>, now: Time) {
        self.manager = Manager { has_answered: true, ..Manager::default() };
        for (digest, feed) in feeds {
            let Some(fetch) = self.layers.get_mut(digest) else { continue };
            match (fetch.feed.replace(*feed), *feed) {
                (Some(Feed::Peer(old)), Feed::Peer(new)) if new.bytes > old.bytes => fetch.moved = now,
                (old, Feed::Origin) if old != Some(Feed::Origin) => fetch.since = now,
                _ => {}
            }
        }
    }

    pub fn unanswered(&mut self, cause: String, now: Time) {
        self.manager.silence.get_or_insert((now, cause));
    }

    pub fn job_ended(&mut self) {
        self.manager.has_ended_job = true;
    }

    pub fn observed(&mut self, digest: &str, seen: Observation, now: Time) {
        let Some(fetch) = self.layers.get_mut(digest).filter(|fetch| !fetch.is_held) else { return };
        fetch.is_awaited = seen.is_awaited;
        if fetch.is_claimed {
            return;
        }
        if seen.has_other_download && !fetch.has_other_download {
            // containerd writes in steps of 1 MiB. Until the first, another node's helper would not wait for this one.
            (fetch.since, self.download_moved) = (now, Some(now));
        }
        fetch.has_other_download = seen.has_other_download;
        // Storing a large layer that has all arrived takes a while.
        if seen.bytes > fetch.bytes || seen.bytes == fetch.size {
            fetch.moved = now;
            self.download_moved = Some(now);
            let (began, bytes_then) = *fetch.meter.get_or_insert((now, seen.bytes));
            if now - began >= RATE_WINDOW {
                fetch.rate = Some((seen.bytes.saturating_sub(bytes_then) as f64 / (now - began).as_secs_f64()) as u64);
                fetch.meter = Some((now, seen.bytes));
            }
        }
        fetch.bytes = seen.bytes;
    }

    /// The node has the layer, and this worker has not written it.
    pub fn found(&mut self, digest: &str, now: Time) {
        let Some(fetch) = self.layers.get_mut(digest) else { return };
        if fetch.feed == Some(Feed::Origin) {
            self.download_moved = Some(now);
        }
        let chain_id = std::mem::take(&mut fetch.chain_id);
        *fetch = Fetch {
            size: fetch.size,
            chain_id,
            bytes: fetch.size,
            is_held: true,
            access: fetch.access,
            ..Fetch::default()
        };
        // A peer that failed this worker once is worth another try for the next image.
        if self.layers.values().all(|fetch| fetch.is_held) {
            self.avoided.clear();
            self.setbacks = 0;
        }
    }

    pub fn set_access(&mut self, digest: &str, access: Access) {
        self.change(digest, |fetch| fetch.access = access);
    }

    pub fn set_claimed(&mut self, digest: &str, is_claimed: bool) {
        self.change(digest, |fetch| {
            fetch.is_claimed = is_claimed;
            fetch.has_other_download = false;
            fetch.transfer = None;
            fetch.meter = None;
        });
    }

    /// A request for the layer's bytes from `offset` is about to be sent.
    pub fn requesting(&mut self, digest: &str, peer: Peer, offset: u64, now: Time) {
        let all_bytes = self.bytes_received;
        self.change(digest, |fetch| {
            let is_holder = fetch.parent().is_some_and(|parent| parent.peer == peer && parent.is_holder);
            let is_only_sender = offset == 0 || fetch.sender == Sender::Holder(peer);
            fetch.sender = if is_holder && is_only_sender { Sender::Holder(peer) } else { Sender::Unchecked };
            fetch.bytes = offset;
            fetch.transfer = Some(Transfer { peer, began: now, own_bytes: offset, all_bytes, writing_since: None });
        });
    }

    /// Bytes have come from a peer, and are being written.
    pub fn writing(&mut self, digest: &str, now: Time) {
        self.change(digest, |fetch| fetch.transfer.iter_mut().for_each(|it| it.writing_since = Some(now)));
    }

    pub fn written(&mut self, digest: &str, offset: u64, now: Time) {
        let Some(fetch) = self.layers.get_mut(digest) else { return };
        self.bytes_received += offset.saturating_sub(fetch.bytes);
        self.last_received = now;
        fetch.bytes = offset;
        fetch.moved = now;
        fetch.failed_peer = None;
        if let Some(transfer) = &mut fetch.transfer {
            transfer.began += now - transfer.writing_since.take().unwrap_or(now);
        }
    }

    /// A peer is avoided once two requests to it in a row have brought nothing.
    pub fn request_failed(&mut self, digest: &str, peer: Peer, cause: &str) {
        let Some(fetch) = self.layers.get_mut(digest) else { return };
        fetch.transfer = None;
        if fetch.failed_peer.replace(peer) == Some(peer) {
            fetch.failed_peer = None;
            self.avoid(peer, cause);
        }
    }

    /// The peer does not offer the layer. That is no fault, unless the manager goes on naming it.
    pub fn withdrawn(&mut self, digest: &str, peer: Peer, now: Time) {
        let Some(fetch) = self.layers.get_mut(digest) else { return };
        fetch.transfer = None;
        if now - fetch.moved >= STALL {
            self.avoid(peer, "it does not offer a layer that it is said to have");
        }
    }

    pub fn write_failed(&mut self, digest: &str, cause: &str) {
        self.change(digest, |fetch| fetch.failed_writes += 1);
        self.problem = Some(format!("cannot store {digest}: {cause}"));
    }

    /// The bytes from peers have passed the layer's digest.
    pub fn accepted(&mut self, digest: &str, now: Time) {
        self.setbacks = 0;
        self.problem = None;
        self.found(digest, now);
    }

    /// They have not. A peer passes on what it gets, so only one that had checked all of them is to blame.
    pub fn rejected(&mut self, digest: &str) {
        let Some(fetch) = self.layers.get_mut(digest) else { return };
        let is_setback = match std::mem::take(&mut fetch.sender) {
            Sender::Holder(peer) => self.corrupt.insert(peer),
            Sender::Nobody | Sender::Unchecked => fetch.needs_holder,
        };
        fetch.needs_holder = true;
        fetch.bytes = 0;
        if is_setback {
            self.setbacks += 1;
            self.problem = Some(format!("the layer {digest} from another worker does not match its digest"));
        }
    }

    /// Drops each peer that has had bytes to send for [`STALL`], and has sent none, or has left this node with less
    /// than half of the registry's rate. Returns whether there was any.
    pub fn drop_slow_peers(&mut self, now: Time) -> bool {
        let mut slow = Vec::new();
        for fetch in self.layers.values_mut() {
            let parent = fetch.parent();
            let Some(transfer) = fetch.transfer.as_mut().filter(|it| it.writing_since.is_none()) else { continue };
            let parent = parent.filter(|parent| parent.peer == transfer.peer && parent.bytes > fetch.bytes);
            if let Some(parent) = parent {
                if now - transfer.began < STALL {
                    continue;
                }
                let enough = parent.origin_rate / 2 * STALL.as_secs();
                let is_slow = fetch.bytes == transfer.own_bytes || self.bytes_received - transfer.all_bytes < enough;
                slow.extend(is_slow.then_some(parent.peer));
            }
            *transfer = Transfer { began: now, own_bytes: fetch.bytes, all_bytes: self.bytes_received, ..*transfer };
        }
        slow.iter().for_each(|peer| self.avoid(*peer, &format!("it has sent too little for {STALL:?}")));
        !slow.is_empty()
    }

    pub fn avoids(&self, peer: Peer) -> bool {
        self.avoided.contains(&peer) || self.corrupt.contains(&peer)
    }

    pub fn avoid(&mut self, peer: Peer, cause: &str) {
        if self.avoided.insert(peer) {
            self.setbacks += 1;
            self.problem = Some(format!("cannot get layers from the worker at {peer}: {cause}"));
        }
    }

    fn change(&mut self, digest: &str, change: impl FnOnce(&mut Fetch)) {
        if let Some(fetch) = self.layers.get_mut(digest) {
            change(fetch);
        }
    }

    /// The step for each of an image's layers, in order.
    pub fn steps(&self, image: usize, now: Time) -> impl Iterator<Item = (&str, Step)> {
        // Layers whose download has yet to begin must not keep those that could arrive now waiting.
        let mut transfers = [0; 2];
        self.fetches(image).map(move |(digest, fetch)| {
            let step = match self.feed(fetch, now) {
                _ if fetch.is_held => Step::Done,
                _ if self.puller == Puller::Kubelet || self.has_other_download(fetch, now) => Step::Wait,
                Some(Feed::Origin) if self.has_other_form(fetch, now) => Step::Claim,
                Some(Feed::Origin) => Step::Download,
                Some(Feed::Neighbor { .. }) => Step::Wait,
                _ if fetch.is_awaited && now - fetch.moved > CLAIM_PATIENCE => Step::Wait,
                Some(Feed::Peer(parent)) => {
                    let count = &mut transfers[usize::from(parent.is_advancing)];
                    *count += 1;
                    if *count <= TRANSFERS { Step::Receive(parent.peer) } else { Step::Claim }
                }
                Some(Feed::Wait) => Step::Claim,
                None => Step::Wait,
            };
            (digest, step)
        })
    }

    pub fn step(&self, image: usize, digest: &str, now: Time) -> Step {
        self.steps(image, now).find(|(other, _)| *other == digest).map_or(Step::Done, |(_, step)| step)
    }

    fn fetches(&self, image: usize) -> impl Iterator<Item = (&str, &Fetch)> {
        let digests = self.images.get(&image).into_iter().flatten();
        digests.filter_map(|digest| Some((digest.as_str(), self.layers.get(digest)?)))
    }

    /// The manager's last word, as far as that still holds.
    fn feed(&self, fetch: &Fetch, now: Time) -> Option<Feed> {
        match fetch.feed {
            _ if self.is_alone(now) || fetch.failed_writes >= SETBACKS => Some(Feed::Origin),
            None if matches!(self.puller, Puller::Runtime { .. }) && now - fetch.since > ANSWER_PATIENCE => {
                Some(Feed::Origin)
            }
            Some(Feed::Peer(Parent { peer, is_holder, .. }))
                if self.avoids(peer) || fetch.needs_holder && !is_holder =>
            {
                Some(Feed::Wait)
            }
            feed => feed,
        }
    }

    /// Whether the layer's snapshot is about to be made from another image's layer, which is compressed differently.
    fn has_other_form(&self, fetch: &Fetch, now: Time) -> bool {
        let is_at_hand = |other: &Fetch| other.is_held || other.parent().is_some_and(|parent| parent.is_holder);
        let is_same = |other: &Fetch| !fetch.chain_id.is_empty() && other.chain_id == fetch.chain_id;
        now - fetch.since < STALL && self.layers.values().any(|it| is_same(it) && is_at_hand(it))
    }

    fn has_other_download(&self, fetch: &Fetch, now: Time) -> bool {
        fetch.has_other_download && self.pace(fetch, now) != Pace::Stalled
    }

    fn pace(&self, fetch: &Fetch, now: Time) -> Pace {
        let limit = if matches!(self.puller, Puller::Runtime { .. }) { STALL } else { KUBELET_STALL };
        let is_recent = |time: Time| now - time <= limit;
        let has_begun = fetch.has_other_download || self.puller != Puller::KubeletToCome;
        if has_begun && self.download_moved.is_some_and(is_recent) {
            Pace::Advancing
        } else if is_recent(fetch.since) || !has_begun && is_recent(self.last_received) {
            Pace::Starting
        } else {
            Pace::Stalled
        }
    }

    /// Whether the worker expects nothing more of its peers.
    pub fn is_alone(&self, now: Time) -> bool {
        let is_idle = !self.manager.has_answered || now - self.last_received > MANAGER_PATIENCE;
        self.setbacks >= SETBACKS || self.has_lost_manager(now) && is_idle
    }

    pub fn has_lost_manager(&self, now: Time) -> bool {
        let patience = if self.manager.has_answered { MANAGER_PATIENCE } else { FIRST_CONTACT };
        self.manager.has_ended_job || self.manager.silence.as_ref().is_some_and(|(since, _)| now - *since > patience)
    }

    /// Whether any layer of the image is on its way without this worker's own puller.
    pub fn is_arriving(&self, image: usize, now: Time) -> bool {
        let is_arriving = |fetch: &Fetch| match self.feed(fetch, now) {
            _ if self.has_other_download(fetch, now) => true,
            Some(Feed::Peer(Parent { is_advancing, .. }) | Feed::Neighbor { is_advancing }) => is_advancing,
            _ => false,
        };
        self.fetches(image).any(|(_, fetch)| !fetch.is_held && is_arriving(fetch))
    }

    pub fn images(&self) -> impl Iterator<Item = usize> {
        self.images.keys().copied()
    }

    /// The compressed size of the image's layers that are not whole.
    pub fn lacking_bytes(&self, image: usize) -> u64 {
        self.fetches(image).filter(|(_, fetch)| !fetch.is_held).map(|(_, fetch)| fetch.size).sum()
    }

    /// `None` for a layer that the worker neither wants nor serves.
    pub fn status(&self, digest: &str) -> Option<Status> {
        let Fetch { size, bytes, is_held, is_claimed, is_awaited, access, .. } = *self.layers.get(digest)?;
        Some(Status { size, bytes, is_held, is_claimed, is_awaited, access })
    }

    pub fn has_received(&self) -> bool {
        self.bytes_received > 0
    }

    /// What has kept the worker from its peers, unless it has had a layer from one since.
    pub fn problem(&self) -> Option<String> {
        match &self.manager.silence {
            Some((_, cause)) if !self.manager.has_answered => Some(format!("cannot reach the manager at {cause}")),
            _ => self.problem.clone(),
        }
    }

    /// Fills in the parts of a report that are about layers.
    pub fn describe(&self, report: &mut Report, now: Time) {
        let mut seen = BTreeSet::new();
        let fetches = self.images().flat_map(|image| self.fetches(image)).filter(|(digest, _)| seen.insert(*digest));
        let layer_report = |(digest, fetch): (&str, &Fetch)| LayerReport {
            digest: digest.to_owned(),
            size: fetch.size,
            bytes: fetch.bytes,
            state: self.state(fetch, now),
            is_private: fetch.access == Access::Denied,
            needs_holder: fetch.needs_holder,
        };
        report.layers = fetches.map(layer_report).collect();
        report.can_split = self.puller == Puller::Runtime { can_split: true };
        report.avoided.clone_from(&self.avoided);
        report.corrupt.clone_from(&self.corrupt);
        report.has_had_answer = self.manager.has_answered;
    }

    fn state(&self, fetch: &Fetch, now: Time) -> LayerState {
        let has_given_up = self.setbacks >= SETBACKS || fetch.failed_writes >= SETBACKS;
        let is_fixed = has_given_up || self.puller == Puller::Kubelet || self.has_other_download(fetch, now);
        match self.feed(fetch, now) {
            _ if fetch.is_held => LayerState::Held,
            feed if is_fixed || feed == Some(Feed::Origin) => {
                LayerState::Downloading(Download { pace: self.pace(fetch, now), rate: fetch.rate, is_fixed })
            }
            Some(Feed::Peer(parent)) => LayerState::Receiving(parent.peer),
            _ => LayerState::Wanted,
        }
    }

    /// The helper has been asked for. Its downloads have [`KUBELET_STALL`] from now to begin.
    pub fn leave_to_kubelet(&mut self, now: Time) {
        self.puller = Puller::Kubelet;
        self.layers.values_mut().for_each(|fetch| fetch.since = now);
    }
}

/// How one layer stands on this node.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub size: u64,
    pub bytes: u64,
    pub is_held: bool,
    pub is_claimed: bool,
    pub is_awaited: bool,
    pub access: Access,
}
