//! A pull by the kubelet, with layers from peers.
//!
//! One node's kubelet pulls first, while its worker keeps the layers. The other workers receive them before their own
//! kubelets begin, so no kubelet ever waits for a claim of Stowage's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tonic::Status;

use super::Sharing;
use super::state::{Interest, Movement, State};
use crate::protocol::{Fault, Feed, ImageToPull, KubeletState, Layer, OfferedLayer, Pace, PullProgress, Stage, Turn};
use crate::protocol::{PROGRESS_AFTER, size};
use crate::worker::containerd::{Lease, PullSize};
use crate::worker::say;

/// A helper pod has to start before its download can, and its kubelet may have other pulls to finish.
const KUBELET_STALL: Duration = Duration::from_secs(30);
/// How often a node tries to get an image's layers from peers.
const ROUNDS: usize = 3;
const LOOK: Duration = Duration::from_millis(100);
const MEASURE: Duration = Duration::from_secs(1);

/// An image whose pull by the kubelet the worker stays to watch.
pub struct KubeletImage<'a> {
    wanted: ImageToPull,
    /// Holds `layers`.
    lease: Option<Lease<'a>>,
    layers: Vec<Interest>,
    /// The layers that the kubelet seems to be downloading for it, once it has begun.
    download: Option<Vec<Layer>>,
    size: PullSize,
}

impl<'a> Sharing<'a> {
    /// Waits for this node's turn, and receives what peers have of the image. `guard` is given the bytes that are to
    /// be received, and returns if the disk has no room.
    pub async fn prepare_for_kubelet(
        &self,
        wanted: &ImageToPull,
        guard: impl AsyncFn(u64) -> Fault,
    ) -> Result<(), Fault> {
        if wanted.bytes.is_some_and(|bytes| bytes < self.terms.min_bytes) {
            return Ok(());
        }
        let mut image = KubeletImage {
            wanted: wanted.clone(),
            lease: None,
            layers: Vec::new(),
            download: None,
            size: PullSize::default(),
        };
        let outcome = if self.terms.shares { self.take_turns(&mut image, guard).await } else { Ok(true) };
        let is_watched = matches!(outcome, Ok(true));
        self.shared.announce(|state| {
            state.report.kubelet_images.remove(&wanted.index);
            if is_watched && self.terms.shares {
                state.set_kubelet_state(wanted.index, KubeletState::Pulling(Pace::Starting));
            }
        });
        if is_watched {
            self.kubelet_images.borrow_mut().push(image);
        } else {
            image.release().await;
        }
        outcome.map(drop)
    }

    /// Returns whether the kubelet's pull may be large enough to watch.
    async fn take_turns(&self, image: &mut KubeletImage<'a>, guard: impl AsyncFn(u64) -> Fault) -> Result<bool, Fault> {
        let (index, mut lacks) = (image.wanted.index, None);
        for _ in 0..ROUNDS {
            self.shared.announce(|state| state.set_kubelet_state(index, KubeletState::Waiting { lacks: lacks.take() }));
            let Turn::Receive(offered) = self.shared.until(|state| self.turn(state, index)).await else { break };
            let all: Vec<_> = offered.iter().map(|it| it.layer.clone()).collect();
            let Some(missing) = self.worth_sharing(&all).await else { return Ok(false) };
            self.shared.announce(|state| drop(state.report.kubelet_images.remove(&index)));

            let is_offered = |layer: &&Layer| offered.iter().any(|it| it.is_held && it.layer.digest == layer.digest);
            let to_receive: Vec<_> = missing.iter().filter(|layer| !image.has(layer)).filter(is_offered).collect();
            let _turn = self.receiving.acquire().await;
            tokio::select! {
                biased;
                fault = guard(bytes_of(to_receive.iter().copied())) => return Err(fault),
                () = self.receive_before_kubelet(image, &to_receive) => {}
            }
            let left: Vec<_> = missing.iter().filter(|layer| !image.has(layer)).collect();
            if bytes_of(left.iter().copied()) < self.terms.min_bytes.max(1) {
                break;
            }
            lacks = left.iter().max_by_key(|layer| layer.size).map(|layer| layer.digest.clone());
        }
        Ok(true)
    }

    /// One helper pulls all of a node's images, so a node that others wait for must not wait for them in turn.
    fn turn(&self, state: &State, index: usize) -> Option<Turn> {
        if state.answer.turns.values().any(|turn| *turn == Turn::First) {
            self.is_first.set(true);
        }
        match state.answer.turns.get(&index) {
            _ if state.is_alone() => Some(Turn::Alone),
            Some(Turn::Wait) if self.is_first.get() => Some(Turn::First),
            Some(Turn::Wait) | None => None,
            Some(turn) => Some(turn.clone()),
        }
    }

    /// Returns when peers have given all of `layers` that they can.
    async fn receive_before_kubelet(&self, image: &mut KubeletImage<'a>, layers: &[&Layer]) {
        if layers.is_empty() || !self.listen().await {
            return;
        }
        let wanted = image.wanted.index;
        let Ok(lease) = self.lease_of(image).await else { return };
        let interests: Vec<_> = layers.iter().map(|layer| self.shared.register(layer)).collect();
        let is_left_to_registry = |state: &State| {
            let mut feeds = interests.iter().map(|interest| state.feed(&interest.layer));
            feeds.any(|feed| feed == Some(Feed::Registry)).then_some(())
        };
        let size = async || self.size_of(layers.iter().copied()).await.ok();
        let receiver = self.receiver(lease, &interests);
        tokio::select! {
            () = receiver.run() => {}
            () = self.shared.until(is_left_to_registry) => {}
            never = self.channel.show_progress(wanted, size) => match never {},
        }
        image.layers.extend(interests.into_iter().filter(Interest::is_held));
    }

    async fn lease_of<'i>(&self, image: &'i mut KubeletImage<'a>) -> Result<&'i Lease<'a>, Status> {
        let lease = match image.lease.take() {
            Some(lease) => lease,
            None => self.new_lease(image.wanted.index).await?,
        };
        Ok(image.lease.insert(lease))
    }

    async fn size_of(&self, layers: impl Iterator<Item = &Layer>) -> Result<PullSize, Status> {
        self.containerd.content.pull_size(layers.map(|layer| (layer.digest.as_str(), layer.size))).await
    }

    /// Follows the kubelet's pulls until the manager says how each has ended, and then offers their layers.
    pub(super) async fn watch_kubelet(&self) {
        let mut watch = Watch {
            images: self.kubelet_images.take(),
            guesses: None,
            examined: BTreeSet::new(),
            began: Instant::now(),
            movement: Movement::Began(Instant::now()),
        };
        let mut next_measuring = Instant::now();
        while !watch.images.is_empty() {
            // If the runtime does not answer, the kubelet's pull fails too, and the manager says so.
            let _ = self.keep_new_downloads(&mut watch).await;
            if Instant::now() >= next_measuring {
                next_measuring = Instant::now() + MEASURE;
                let _ = self.measure(&mut watch).await;
            }
            let answer = self.shared.read(|state| state.answer.clone());
            let has_ended = |image: &mut KubeletImage<'_>| {
                answer.has_kubelet_ended || answer.kubelet_pulled.contains(&image.wanted.index)
            };
            for image in watch.images.extract_if(.., has_ended).collect::<Vec<_>>() {
                let is_pulled = answer.kubelet_pulled.contains(&image.wanted.index);
                self.settle(image, is_pulled).await;
            }
            sleep(LOOK).await;
        }
        if let Some(lease) = watch.guesses {
            lease.release().await;
        }
        self.shared.announce(|state| (state.report.stage, state.report.pulls) = (Stage::Serving, Vec::new()));
    }

    /// Nothing says whose pull a download belongs to. One that a manifest of the right repository lists is likely ours.
    async fn keep_new_downloads(&self, watch: &mut Watch<'a>) -> Result<(), Status> {
        let content = &self.containerd.content;
        let downloads = content.downloads().await?;
        for digest in downloads.into_keys().filter(|digest| watch.examined.insert(digest.clone())).collect::<Vec<_>>() {
            if watch.images.iter().flat_map(|image| image.download.iter().flatten()).any(|it| it.digest == digest) {
                continue;
            }
            let mut looked_in = BTreeSet::new();
            for image in watch.images.iter_mut().filter(|image| image.download.is_none()) {
                let name = image.wanted.image.name();
                if !looked_in.insert(name.repository()) {
                    continue;
                }
                let manifests = content.manifests_from(name).await?;
                let Some(manifest) = manifests.iter().find(|manifest| manifest.has_layer(&digest)) else { continue };
                let Some(layers) = content.layers(manifest).await? else { continue };
                if self.terms.shares {
                    let guesses = match watch.guesses.take() {
                        Some(lease) => lease,
                        None => self.new_lease("guesses").await?,
                    };
                    let guesses = &*watch.guesses.insert(guesses);
                    futures::future::try_join_all(layers.iter().map(|layer| guesses.add(&layer.digest))).await?;
                }
                image.download = Some(self.missing(&layers).await.unwrap_or(layers));
                break;
            }
        }
        Ok(())
    }

    /// Reports the progress of the kubelet's pulls. It may pull one image at a time, so one that moves speaks for all.
    async fn measure(&self, watch: &mut Watch<'a>) -> Result<(), Status> {
        let mut pulls = BTreeMap::new();
        for image in &mut watch.images {
            let Some(layers) = &image.download else { continue };
            // A runtime may discard the layers once it has unpacked them.
            if self.is_unpacked(layers).await {
                continue;
            }
            let size = self.size_of(layers.iter()).await?;
            if size != image.size || size.remaining == 0 {
                (image.size, watch.movement) = (size, Movement::Moved(Instant::now()));
            }
            pulls.insert(image.wanted.index, size);
        }
        let (age, pace) = (watch.began.elapsed(), watch.movement.pace(KUBELET_STALL));
        self.shared.update(|state| {
            let progress = |(index, size): (usize, PullSize)| PullProgress {
                index,
                seconds: age.as_secs() as u32,
                bytes_done: size.total - size.remaining,
                bytes_total: size.total,
            };
            state.report.pulls = pulls.into_iter().filter(|_| age >= PROGRESS_AFTER.as_std()).map(progress).collect();
            for image in state.report.kubelet_images.values_mut().filter(|it| matches!(it, KubeletState::Pulling(_))) {
                *image = KubeletState::Pulling(pace);
            }
        });
        Ok(())
    }

    /// Offers the layers of an image that the kubelet has pulled, or frees those of one that it has not.
    async fn settle(&self, mut image: KubeletImage<'a>, is_pulled: bool) {
        let offered = if is_pulled && self.terms.shares { self.offer(&mut image).await } else { None };
        let index = image.wanted.index;
        let state = offered.map_or(KubeletState::Failed, KubeletState::Pulled);
        if state == KubeletState::Failed {
            image.release().await;
        } else if let Some(lease) = image.lease {
            self.keep(lease, image.layers).await;
        }
        if self.terms.shares {
            self.shared.announce(|shared| shared.set_kubelet_state(index, state));
        }
    }

    /// Only the image that the name now stands for is served, whatever else was kept on a guess.
    async fn offer(&self, image: &mut KubeletImage<'a>) -> Option<Vec<OfferedLayer>> {
        let (containerd, name) = (self.containerd, image.wanted.image.as_str());
        let id = self.runtime.image(name).await.ok()??.image.id;
        let manifest = containerd.manifest_with_config(&containerd.target_of(&id).await.ok()??, &id).await.ok()??;
        // The other nodes have nothing to wait for in an artifact, and are told that it has no layers.
        let layers = containerd.content.layers(&manifest).await.ok()?.unwrap_or_default();
        let may_serve = bytes_of(layers.iter()) >= self.terms.min_bytes && self.listen().await;
        let mut interests = Vec::new();
        for layer in layers.iter().filter(|_| may_serve) {
            self.lease_of(image).await.ok()?.add(&layer.digest).await.ok()?;
            if containerd.content.blob(&layer.digest).await.ok()?.is_some() {
                interests.push(self.shared.register(layer));
                interests.last()?.mark_held();
            }
        }
        image.layers = interests;
        say(&format!("Offering {} of {}", size(bytes_of(image.layers.iter().map(|it| &it.layer))), image.wanted.image));
        Some(layers.into_iter().map(|layer| OfferedLayer { is_held: image.has(&layer), layer }).collect())
    }
}

/// The state of [`Sharing::watch_kubelet`].
struct Watch<'a> {
    /// Those whose pulls have yet to end.
    images: Vec<KubeletImage<'a>>,
    /// Keeps the layers that the kubelet seems to be downloading, which the runtime may otherwise discard.
    guesses: Option<Lease<'a>>,
    /// The digests of the downloads that have been looked into.
    examined: BTreeSet<String>,
    began: Instant,
    movement: Movement,
}

impl KubeletImage<'_> {
    fn has(&self, layer: &Layer) -> bool {
        self.layers.iter().any(|interest| interest.layer.digest == layer.digest)
    }

    async fn release(self) {
        drop(self.layers);
        if let Some(lease) = self.lease {
            lease.release_and_collect().await;
        }
    }
}

pub(super) fn bytes_of<'l>(layers: impl Iterator<Item = &'l Layer>) -> u64 {
    layers.fold(0, |sum, layer| sum.saturating_add(layer.size))
}
