//! The worker's part in pulls by the kubelet. Beside the helper, it guards the disk, and offers to peers what the
//! kubelet downloads. `kubelet_feed.rs` has what it does before the helper.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{OptionFuture, join, join_all};
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::containerd::NodeStore;
use super::cri::Runtime;
use super::fetch::scheduler::KUBELET_STALL;
use super::fetch::{Fetcher, Peers, State};
use super::guard::Guard;
use super::log::say;
use super::session::{KubeletImage, Session};
use super::store::{self, Owner, Pull, Store};
use super::{growth, kept_layers};
use crate::protocol::{Fault, ImageReport, ImageToPull, KubeletEnd, KubeletState, Layer, PullTask, Resolution};

/// A small layer from a near registry can be here and unpacked within a few of these.
const LOOK: Duration = Duration::from_millis(40);

/// The kubelet's pulls for one task, on a node that can share.
pub struct KubeletPulls<'a, 's> {
    pub(super) runtime: &'a Runtime,
    pub(super) task: &'a PullTask,
    pub(super) session: &'a Session<'s>,
    pub(super) peers: &'s Peers<'s, NodeStore>,
    began: Timestamp,
}

/// The disk guard's verdict, with the room that the image is known to need, or 0.
pub(super) struct NoRoom {
    pub fault: Fault,
    pub needs: u64,
}

impl<'a, 's> KubeletPulls<'a, 's> {
    pub fn new(runtime: &'a Runtime, task: &'a PullTask, session: &'a Session<'s>) -> Option<Self> {
        Some(Self { runtime, task, session, peers: session.peers?, began: Timestamp::now() })
    }

    /// The image's fetcher, which is made anew unless it has these layers.
    pub(super) async fn fetcher_of(
        &self,
        image: &KubeletImage<'s>,
        layers: Vec<Layer>,
    ) -> Option<Rc<Fetcher<'s, NodeStore>>> {
        let fetcher = match image.fetcher.take().filter(|fetcher| fetcher.layers == layers) {
            Some(fetcher) => fetcher,
            None => {
                image.top_layer.borrow_mut().get_or_insert(layers.last()?.chain_id.clone());
                Rc::new(self.session.start_fetcher(&image.wanted, &image.lease, layers).await?)
            }
        };
        image.fetcher.replace(Some(fetcher.clone()));
        Some(fetcher)
    }

    /// Watches the kubelet's pulls until `end` comes, and then keeps for peers what has landed.
    pub async fn beside_helper(&self, end: impl Future<Output = KubeletEnd>) -> KubeletEnd {
        let images = self.session.kubelet_images.take();
        let offers = join_all(images.iter().map(|image| join(self.offer(image), self.show_progress(image))));
        let end = tokio::select! {
            end = end => end,
            (never, _) = join(self.follow_pulls(&images, true), offers) => match never {},
        };
        for image in images {
            let is_pulled = end.pulled.contains(&image.wanted.index);
            self.settle(image, is_pulled).await;
        }
        end
    }

    /// Offers the layers that are confirmed, as the kubelet brings them, until that has failed for good.
    async fn offer(&self, image: &KubeletImage<'s>) {
        let shared = &self.peers.channel.shared;
        let is_being_copied =
            |state: &State, _| state.answer.images.get(&image.wanted.index).is_some_and(|it| it.is_being_copied);
        let run = async {
            let layers = shared.until(|state, _| confirmed(state, image).map(<[Layer]>::to_vec)).await;
            let fetcher = if self.peers.can_share(&layers) { self.fetcher_of(image, layers).await } else { None };
            OptionFuture::from(fetcher.as_deref().map(Fetcher::run)).await
        };
        tokio::select! {
            Some(never) = run => match never {},
            () = shared.until_true(is_being_copied) => {}
        }
        // The worker that copies must not wait for this one's kubelet.
        image.fetcher.borrow().iter().for_each(|fetcher| _ = fetcher.keep_held_layers());
        self.set_state(image, KubeletState::Failed);
    }

    async fn show_progress(&self, image: &KubeletImage<'s>) {
        let channel = self.peers.channel;
        let has_download = || !image.missing.borrow().is_empty();
        let bytes = async || {
            let missing = image.missing.borrow().clone();
            let layers = missing.iter().map(|layer| (layer.digest.as_str(), layer.size));
            let size = self.peers.store.containerd.content.pull_size(layers).await.ok()?;
            Some((size.total - size.remaining, size.total))
        };
        channel.shared.until_true(|_, _| has_download()).await;
        tokio::select! {
            () = channel.shared.until_true(|_, _| !has_download()) => {}
            never = channel.show_progress(image.wanted.index, bytes) => match never {},
        }
    }

    /// Finds the kubelet's pulls from the images' repositories. With `is_beside_helper`, new ones are taken for the
    /// helper's, and guarded.
    pub(super) async fn follow_pulls(&self, images: &[KubeletImage<'s>], is_beside_helper: bool) -> Infallible {
        let since = Timestamp::now();
        let mut known = BTreeSet::new();
        let mut followed = FuturesUnordered::new();
        let mut downloads = BTreeMap::new();
        let mut last_moved = Instant::now();
        loop {
            let follow = async {
                while followed.next().await.is_some() {}
                std::future::pending::<Infallible>().await
            };
            let look = async {
                let activity = self.peers.store.activity().await;
                if activity
                    .as_ref()
                    .map_or(true, |it| it.pulls.iter().all(|pull| pull.image.is_none() || known.contains(&pull.lease)))
                {
                    sleep(LOOK).await;
                }
                activity
            };
            // If the runtime does not answer, the kubelet's pull fails too, and the manager says so.
            let Ok(activity) = (tokio::select! { activity = look => activity, never = follow => match never {} })
            else {
                continue;
            };
            let mut is_busy = false;
            for pull in activity.pulls.iter().filter(|pull| pull.image.is_some()) {
                let image = image_of(images, pull).filter(|_| pull.owner != Owner::SharingWorker);
                is_busy |= pull.owner == Owner::Kubelet && image.is_none();
                if let (true, Some(image)) = (known.insert(pull.lease.clone()), image) {
                    let is_helpers = is_beside_helper && pull.owner == Owner::Kubelet && pull.began >= since;
                    followed.push(self.follow(image, pull.clone(), is_helpers));
                }
            }
            if activity.downloads != downloads {
                downloads.clone_from(&activity.downloads);
                last_moved = Instant::now();
            }
            let pace = if last_moved.elapsed() > KUBELET_STALL { KubeletState::Stalled } else { KubeletState::Pulling };
            self.peers.channel.shared.change_quietly(|state, _| {
                state.report.is_kubelet_busy = is_busy;
                let states = state.report.images.values_mut().map(|image| &mut image.state);
                states
                    .filter(|it| matches!(it, KubeletState::Pulling | KubeletState::Stalled))
                    .for_each(|it| *it = pace.clone());
            });
        }
    }

    /// Reports one pull and holds its layers, for as long as it runs.
    async fn follow(&self, image: &KubeletImage<'s>, pull: Pull, is_helpers: bool) -> Result<(), Status> {
        let (store, shared) = (&self.peers.store, &self.peers.channel.shared);
        let layers = pull.image.as_ref().map_or(&[][..], |resolved| &resolved.layers);
        let guard = Guard::start(self.runtime, self.task).filter(|_| is_helpers);
        let missing = store::missing(store, layers).await?;
        let is_tight = guard.is_some_and(|guard| growth::could_exceed(missing, guard.room()));
        image.missing.replace(missing.to_vec());
        shared.change_and_report(|state, _| {
            // The manager lists the node's pods for each such report.
            let is_news = self.peers.channel.terms.shares && confirmed(state, image) != Some(layers);
            if let Some(report) = state.report.images.get_mut(&image.wanted.index).filter(|_| is_news || is_tight) {
                report.layers = Some(layers.to_vec());
                report.is_earlier = pull.began < self.began;
            }
        });
        let hold = async {
            for layer in missing.iter().filter(|_| self.peers.can_share(layers) || self.task.min_kept_bytes.is_some()) {
                let _ = store.hold(&image.lease.id, &layer.digest).await;
            }
        };
        let guard = guard.filter(|_| !missing.is_empty()).map(|guard| self.guard(guard, image, &pull, missing));
        let until_ended = async {
            while store.activity().await?.pulls.iter().any(|other| other.lease == pull.lease) {
                sleep(5 * LOOK).await;
            }
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = until_ended => outcome,
            (_, Some(never)) = join(hold, OptionFuture::from(guard)) => match never {},
        };
        image.missing.take();
        outcome
    }

    /// Stops the helper's pull if it would fill the disk, unless a real pod waits for it too.
    async fn guard(
        &self,
        mut guard: Guard<'a>,
        image: &KubeletImage<'s>,
        pull: &Pull,
        missing: &[Layer],
    ) -> Infallible {
        let store = &self.peers.store;
        let NoRoom { fault, needs } = loop {
            let verdict = self.until_no_room(guard, pull, missing).await;
            let has_more_room = kept_layers::drop_all(self.runtime).await;
            match Guard::start(self.runtime, self.task).filter(|_| has_more_room) {
                Some(roomier) => guard = roomier,
                None => break verdict,
            }
        };
        let is_awaited =
            |state: &State, _| state.answer.images.get(&image.wanted.index).is_some_and(|it| it.is_awaited_by_pod);
        if self.peers.channel.shared.read(is_awaited) {
            say(&format!("Not stopping {}, since a pod waits for it. {fault}", image.wanted.image));
            return std::future::pending().await;
        }
        say(&format!("Stopping {} {fault}", image.wanted.image));
        self.set_state(image, KubeletState::NoRoom { fault, needs });
        loop {
            let _ = store.containerd.stop_unpacking(&pull.lease, &format!("{}-stop", image.lease.id)).await;
            sleep(LOOK).await;
        }
    }

    async fn until_no_room(&self, guard: Guard<'_>, pull: &Pull, missing: &[Layer]) -> NoRoom {
        let store = &self.peers.store;
        let size = store.containerd.content.pull_size(missing.iter().map(|it| (it.digest.as_str(), it.size))).await;
        let size = size.unwrap_or_default();
        let unpacked = async {
            match guard.room().checked_sub(size.remaining) {
                // Layers take at least as much again when they are unpacked.
                None => size.total,
                Some(room) if growth::could_exceed(missing, room) => growth::until_larger(store, missing, room).await,
                Some(_) => std::future::pending().await,
            }
        };
        let is_stopping = Cell::new(false);
        tokio::select! {
            unpacked = unpacked => {
                let needs = size.total.saturating_add(unpacked);
                NoRoom { fault: guard.limit.too_large(&guard.before, needs), needs }
            }
            fault = guard.watch(&is_stopping) => self.after_stop(Some(guard), fault, &pull.lease).await,
        }
    }

    /// A pull that has filled the disk by itself needs more room than there was. Beside another, nothing is known.
    pub(super) async fn after_stop(&self, guard: Option<Guard<'_>>, fault: Fault, lease: &str) -> NoRoom {
        let is_other = |pull: &Pull| pull.lease != lease && !pull.lease.starts_with(&self.task.lease_prefix);
        let was_alone = self.peers.store.activity().await.is_ok_and(|activity| !activity.pulls.iter().any(is_other));
        NoRoom { fault, needs: guard.filter(|_| was_alone).map_or(0, |guard| guard.room() + guard.room() / 20) }
    }

    /// Only the image that the name now stands for is served, whatever else was held on a guess.
    async fn settle(&self, image: KubeletImage<'s>, is_pulled: bool) {
        let mut fetcher = image.fetcher.take().and_then(Rc::into_inner);
        let layers = if is_pulled { self.layers_on_node(&image.wanted).await } else { None };
        fetcher.take_if(|fetcher| Some(&fetcher.layers) != layers.as_ref());
        match (&fetcher, &layers) {
            (Some(fetcher), _) => drop(fetcher.look().await),
            (None, Some(layers)) if self.peers.can_share(layers) => {
                fetcher = self.session.start_fetcher(&image.wanted, &image.lease, layers.clone()).await;
            }
            (None, _) => {}
        }
        let report = |state: &mut State, _| match (state.report.images.get_mut(&image.wanted.index), layers) {
            (Some(report), layers @ Some(_)) => {
                *report = ImageReport { state: KubeletState::Pulled, layers, is_earlier: false }
            }
            (Some(ImageReport { state: state @ (KubeletState::Pulling | KubeletState::Stalled), .. }), None) => {
                *state = KubeletState::Failed;
            }
            _ => {}
        };
        self.peers.channel.shared.change_quietly(report);
        if is_pulled {
            kept_layers::keep(self.runtime, self.task, &image.wanted.image).await;
            self.session.keep(fetcher, image.lease).await;
        } else {
            image.lease.release_and_collect().await;
        }
    }

    async fn layers_on_node(&self, wanted: &ImageToPull) -> Option<Vec<Layer>> {
        let id = self.runtime.image(wanted.image.as_str()).await.ok()??.image.id;
        self.peers.store.containerd.layers_of(&id).await.ok()
    }

    pub(super) fn set_state(&self, image: &KubeletImage<'_>, new: KubeletState) {
        let set = |state: &mut State, _| state.report.images.entry(image.wanted.index).or_default().state = new;
        self.peers.channel.shared.change_and_report(set);
    }
}

pub(super) fn confirmed<'a>(state: &'a State, image: &KubeletImage<'_>) -> Option<&'a [Layer]> {
    match &state.answer.images.get(&image.wanted.index)?.resolution {
        Resolution::Layers(layers) => Some(layers),
        Resolution::Wait | Resolution::ByKubelet => None,
    }
}

/// A pull shows only its repository. A kubelet goes through a pod's images in order, which tells two tags apart.
fn image_of<'i, 's>(images: &'i [KubeletImage<'s>], pull: &Pull) -> Option<&'i KubeletImage<'s>> {
    let resolved = pull.image.as_ref()?;
    let top = resolved.layers.last().map(|layer| layer.chain_id.clone());
    let candidates = || images.iter().filter(|image| resolved.sources.contains(&image.wanted.image.name().source()));
    let image = candidates().find(|image| *image.top_layer.borrow() == top);
    let image = image.or_else(|| candidates().find(|image| image.top_layer.borrow().is_none()));
    let image = image.or_else(|| candidates().next())?;
    image.top_layer.replace(top);
    Some(image)
}
