//! Fetches and unpacks one image, whoever pulls it, and then holds its layers for peers.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tonic::Status;

use super::peers::Peers;
use super::receiver::Receiver;
use super::scheduler::{Access, Observation, Step, Time};
use super::state::{Shared, State};
use crate::https;
use crate::protocol::{Fault, Layer, Reason, size};
use crate::worker::log::say;
use crate::worker::store::{self, Activity, Owner, Store};
use crate::worker::unpack::{Room, Stack};

/// How often to look at the store while someone else writes the image's layers, and while only this worker does.
const OFTEN: Duration = Duration::from_millis(60);
const SELDOM: Duration = Duration::from_millis(500);
/// How long an origin's pull waits for the claims that keep it from the other layers.
const CLAIMS_TIMEOUT: Duration = Duration::from_secs(3);

/// What a fetch is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// The image's snapshots, so a layer that is unpacked is not wanted.
    Image,
    /// The compressed layers of an image that the node has.
    Blobs,
}

impl Goal {
    /// How many of the first of these layers need not be fetched.
    async fn count_done(self, store: &impl Store, layers: &[Layer]) -> Result<usize, Status> {
        match self {
            Self::Image => Ok(layers.len() - store::missing(store, layers).await?.len()),
            Self::Blobs => Ok(0),
        }
    }
}

/// While one lasts, its image's layers are reported to the manager and served to peers.
pub struct Fetcher<'a, S: Store> {
    peers: &'a Peers<'a, S>,
    shared: &'a Shared,
    connector: &'a TlsConnector,
    lease: String,
    /// The image's position in the job's list.
    image: usize,
    source: String,
    pub layers: Vec<Layer>,
    goal: Goal,
    /// How many of the first layers were unpacked when it began, and how many are now.
    unpacked_before: usize,
    unpacked: Cell<usize>,
    /// The runtime's pull unpacks what it can while it runs.
    is_runtime_pulling: Cell<bool>,
}

impl<'a, S: Store> Fetcher<'a, S> {
    /// `source` is the image's repository.
    pub async fn start(
        peers: &'a Peers<'a, S>,
        lease: &str,
        image: usize,
        source: String,
        layers: Vec<Layer>,
        goal: Goal,
    ) -> Result<Self, https::Error> {
        let connector = peers.listen().await?;
        let unpacked_before = goal.count_done(&peers.store, &layers).await?;
        let mut held = Vec::new();
        for (position, layer) in layers.iter().enumerate() {
            let blob = peers.store.blob(&layer.digest).await?;
            if blob.is_some() || position >= unpacked_before {
                // A runtime that discards layers would take them from under this worker's peers.
                peers.store.hold(lease, &layer.digest).await?;
            }
            held.extend(blob.map(|blob| (position, blob)));
        }
        let activity = peers.store.activity().await?;
        let fetcher = Self {
            peers,
            shared: &peers.channel.shared,
            connector,
            lease: lease.to_owned(),
            image,
            source,
            layers,
            goal,
            unpacked_before,
            unpacked: Cell::new(unpacked_before),
            is_runtime_pulling: Cell::new(false),
        };
        fetcher.shared.change_and_report(|state, now| {
            state.sources.insert(fetcher.source.clone());
            state.scheduler.set_layers(image, fetcher.layers.iter(), now);
            let held = held.iter().map(|(position, blob)| (&fetcher.layers[*position], blob));
            fetcher.take_in(state, &activity, held, now);
        });
        Ok(fetcher)
    }

    /// Keeps the scheduler informed, and does what it says about peers.
    pub async fn run(&self) -> Infallible {
        let receive = async |layer| {
            let Self { peers, shared, connector, lease, image, source, .. } = self;
            Receiver { store: &peers.store, shared, connector, lease, image: *image, source, layer }.run().await;
        };
        let mut seen = BTreeSet::new();
        let receivers = self.layers.iter().filter(|layer| seen.insert(&layer.digest)).map(receive);
        let watch = async {
            loop {
                let has_other_writers = |state: &State, now| {
                    let mut steps = state.scheduler.steps(self.image, now);
                    steps.any(|(digest, step)| step != Step::Done && !is_claimed(state, digest))
                };
                sleep(OFTEN).await;
                let _ = timeout(SELDOM - OFTEN, self.shared.until_true(has_other_writers)).await;
                // The pull that names the image reports a runtime that has stopped answering.
                let _ = self.look().await;
            }
        };
        futures::future::join(FuturesUnordered::from_iter(receivers).collect::<()>(), watch).await.1
    }

    /// Notes what others have downloaded and unpacked.
    pub async fn look(&self) -> Result<(), Status> {
        let store = &self.peers.store;
        let known = self.unpacked.get();
        let unpacked = known + self.goal.count_done(store, &self.layers[known..]).await?;
        let activity = store.activity().await?;
        let mut held = Vec::new();
        for layer in &self.layers {
            let status = self.shared.read(|state, _| state.scheduler.status(&layer.digest));
            if status.is_some_and(|status| !status.is_held && !status.is_claimed) {
                held.extend(store.blob(&layer.digest).await?.map(|blob| (layer, blob)));
            }
        }
        self.unpacked.update(|count| count.max(unpacked));
        self.shared.change(|state, now| {
            self.take_in(state, &activity, held.iter().map(|(layer, blob)| (*layer, blob)), now);
            // An origin that has finished a layer can take another.
            state.revision += u64::from(state.scheduler.drop_slow_peers(now) || !held.is_empty());
        });
        Ok(())
    }

    fn take_in<'l>(
        &self,
        state: &mut State,
        activity: &Activity,
        held: impl Iterator<Item = (&'l Layer, &'l store::Blob)>,
        now: Time,
    ) {
        let State { scheduler, sources, .. } = state;
        let is_own = |theirs: &BTreeSet<String>| !theirs.is_empty() && theirs.is_subset(sources);
        let is_of_own_repository = |pull: &&store::Pull| pull.image.as_ref().is_some_and(|it| is_own(&it.sources));
        let began = activity.pulls.iter().filter(is_of_own_repository).map(|pull| pull.began);
        self.peers.since.update(|since| began.fold(since, Timestamp::min));
        let is_for_team = self.peers.channel.terms.is_for_team;
        let access = |is_own: bool| if is_own || !is_for_team { Access::Granted } else { Access::Denied };

        for (layer, blob) in held {
            let Some(status) = scheduler.status(&layer.digest).filter(|status| !status.is_held) else { continue };
            // A pull labels a layer a moment after it has stored it.
            let has_own_source = is_own(&blob.sources) || blob.sources.is_empty() && status.access == Access::Granted;
            scheduler.set_access(&layer.digest, access(has_own_source && blob.created >= self.peers.since.get()));
            scheduler.found(&layer.digest, now);
        }
        for Layer { digest, .. } in &self.layers {
            let others = || activity.pulls.iter().filter(|pull| pull.lease != self.lease);
            let writers = || others().filter(|pull| pull.writing.contains(digest));
            let is_open = scheduler.status(digest).is_some_and(|status| !status.is_held && !status.is_claimed);
            if is_open && (!is_for_team || writers().next().is_some()) {
                scheduler.set_access(digest, access(writers().all(|pull| is_of_own_repository(&pull))));
            }
            let seen = Observation {
                bytes: activity.downloads.get(digest).copied().unwrap_or(0),
                has_other_download: writers().any(|pull| pull.owner != Owner::SharingWorker),
                is_awaited: others().any(|pull| pull.owner == Owner::Kubelet && pull.needs(digest)),
            };
            scheduler.observed(digest, seen, now);
        }
        // No pull downloads a layer whose snapshot exists, which another image's layer of the same content may have made.
        // But one that has begun it goes on to the end, and peers would otherwise turn to the registry for the rest.
        let is_worth_serving = |layer: &&Layer| {
            scheduler.status(&layer.digest).is_some_and(|status| {
                status.is_held || self.is_runtime_pulling.get() && !status.is_claimed && status.bytes > 0
            })
        };
        let (unpacked, missing) = self.layers.split_at(self.unpacked.get());
        let wanted: Vec<_> = unpacked.iter().filter(is_worth_serving).chain(missing).collect();
        scheduler.set_layers(self.image, wanted.into_iter(), now);
    }

    /// Whether no layer has yet to arrive.
    pub fn is_fetched(&self, state: &State) -> bool {
        state.scheduler.lacking_bytes(self.image) == 0
    }

    /// The layers that the node lacked when this began.
    pub fn missing(&self) -> &[Layer] {
        &self.layers[self.unpacked_before..]
    }

    /// The compressed bytes of those that have arrived, and of all.
    pub fn progress(&self) -> (u64, u64) {
        self.shared.read(|state, _| self.progress_in(state))
    }

    pub fn progress_in(&self, state: &State) -> (u64, u64) {
        let total = store::compressed_bytes(self.missing());
        let digests: BTreeSet<_> = self.missing().iter().map(|layer| &layer.digest).collect();
        let statuses = digests.iter().filter_map(|digest| state.scheduler.status(digest));
        let remaining = statuses.map(|status| status.size.saturating_sub(status.bytes)).sum();
        (total.saturating_sub(remaining), total)
    }

    /// Unpacks each layer as it lands, and returns once all have landed. It fails only for lack of room.
    pub async fn unpack(&self, room: &impl Room) -> Result<(), Fault> {
        let landed = async |position: usize| {
            let is_held =
                |state: &State| state.scheduler.status(&self.layers[position].digest).is_some_and(|it| it.is_held);
            let is_ready =
                |state: &State, _| self.unpacked.get() > position || is_held(state) && !self.is_runtime_pulling.get();
            self.shared.until_true(is_ready).await;
        };
        let stack = Stack { lease: &self.lease, layers: &self.layers, room };
        self.peers.unpacker.unpack(&stack, self.unpacked.get(), &landed).await?;
        self.shared.until_true(|state, _| self.is_fetched(state)).await;
        Ok(())
    }

    /// Fetches, unpacks and names the image. `pull` has the runtime pull it, under this fetcher's lease.
    pub async fn pull_by_runtime(
        &self,
        pull: impl AsyncFn() -> Result<(), Fault>,
        room: &impl Room,
    ) -> Result<(), Fault> {
        let outcome = tokio::select! {
            biased;
            outcome = self.download(&pull) => Some(outcome),
            outcome = self.unpack_all(room) => outcome.err().map(Err),
            never = self.run() => match never {},
        };
        let outcome = match outcome {
            Some(outcome) => outcome,
            None => pull().await,
        };
        let _ = self.look().await;
        outcome
    }

    async fn unpack_all(&self, room: &impl Room) -> Result<(), Fault> {
        self.unpack(room).await?;
        self.shared.until_true(|_, _| !self.is_runtime_pulling.get()).await;
        Ok(())
    }

    /// Runs the runtime's pull whenever this node is the origin of any layer. Returns only if that ends by itself.
    async fn download(&self, pull: &impl AsyncFn() -> Result<(), Fault>) -> Result<(), Fault> {
        let with_step = |state: &State, now, is_wanted: fn(Step) -> bool| -> BTreeSet<String> {
            let steps = state.scheduler.steps(self.image, now).filter(|(_, step)| is_wanted(*step));
            steps.map(|(digest, _)| digest.to_owned()).collect()
        };
        let to_download = |state: &State, now| with_step(state, now, |step| step == Step::Download);
        let to_claim =
            |state: &State, now| with_step(state, now, |step| matches!(step, Step::Claim | Step::Receive(_)));
        let mut has_started_over = false;
        loop {
            self.shared.until_true(|state, now| !to_download(state, now).is_empty()).await;
            let has_claims = |state: &State, now| to_claim(state, now).iter().all(|digest| is_claimed(state, digest));
            let _ = timeout(CLAIMS_TIMEOUT, self.shared.until_true(has_claims)).await;

            let lacking = self.shared.read(|state, now| with_step(state, now, |step| step != Step::Done));
            let mut own = self.shared.read(to_download);
            if own.is_empty() {
                continue;
            }
            let own_layers: Vec<_> = self.layers.iter().filter(|it| own.contains(&it.digest)).cloned().collect();
            say(&format!("Downloading {} from {}", size(store::compressed_bytes(&own_layers)), self.source));
            // A pull that downloads all that is lacking goes on to unpack and name the image.
            let must_stop = self.shared.until_true(|state, now| {
                let left = to_download(state, now);
                own.extend(left.iter().cloned());
                !own.is_disjoint(&to_claim(state, now)) || left.is_empty() && !own.is_superset(&lacking)
            });
            self.is_runtime_pulling.set(true);
            let outcome = tokio::select! {
                biased;
                outcome = pull() => Some(outcome),
                () = must_stop => None,
            };
            match outcome {
                None => {}
                // The runtime has resumed what a peer began, and that may have been wrong.
                Some(Err(Fault { reason: Reason::PullFailed, .. }))
                    if !has_started_over && self.shared.read(|state, _| state.scheduler.has_received()) =>
                {
                    has_started_over = true;
                    for layer in self.layers.iter().filter(|layer| own.contains(&layer.digest)) {
                        self.peers.store.discard(layer).await;
                    }
                }
                Some(outcome) => return outcome,
            }
            self.is_runtime_pulling.set(false);
            self.shared.change(|_, _| {});
        }
    }

    /// Stops wanting the layers that never came, as after a tag has moved. Returns whether any are left to serve.
    pub fn keep_held_layers(&self) -> bool {
        let mut has_any = false;
        self.shared.change_and_report(|state, now| {
            let is_held = |layer: &&Layer| state.scheduler.status(&layer.digest).is_some_and(|status| status.is_held);
            let held: Vec<_> = self.layers.iter().filter(is_held).collect();
            has_any = !held.is_empty();
            state.scheduler.set_layers(self.image, held.into_iter(), now);
        });
        has_any
    }
}

fn is_claimed(state: &State, digest: &str) -> bool {
    state.scheduler.status(digest).is_some_and(|status| status.is_claimed)
}

impl<S: Store> Drop for Fetcher<'_, S> {
    fn drop(&mut self) {
        self.shared.change_and_report(|state, now| state.scheduler.set_layers(self.image, [].iter(), now));
    }
}
