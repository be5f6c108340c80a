//! Before a kubelet's helper starts, the worker learns each image's layers from the manager, and fetches and unpacks what
//! peers have.

use std::cell::Cell;
use std::collections::BTreeMap;

use futures::future::{OptionFuture, join_all};

use super::fetch::State;
use super::fetch::scheduler::{Puller, Step, Time};
use super::guard::{Guard, LayerGuard};
use super::kept_layers;
use super::kubelet_pull::{KubeletPulls, NoRoom, confirmed};
use super::session::KubeletImage;
use crate::protocol::{Fault, ImageReport, ImageToPull, KubeletState, Layer, Resolution};

/// What follows for an image before its helper.
enum Next {
    /// Fetching the layers that the registry has confirmed for it.
    Confirmed(Vec<Layer>),
    /// Fetching those that a holder has for its tag.
    Suggested(Vec<Layer>),
    Helper,
}

impl<'a, 's> KubeletPulls<'a, 's> {
    /// Returns once the helper may start, with the images that have no room, by position.
    pub async fn before_helper(&self, wanted: impl Iterator<Item = &ImageToPull>) -> BTreeMap<usize, Fault> {
        let mut images = Vec::new();
        for wanted in wanted {
            let Some(lease) = self.session.lease(self.runtime, self.task, wanted).await else { continue };
            let (fetcher, top_layer, missing) = Default::default();
            images.push(KubeletImage { wanted: wanted.clone(), lease, fetcher, top_layer, missing });
        }
        let shared = &self.peers.channel.shared;
        shared.change_and_report(|state, _| {
            state.scheduler.puller = Puller::KubeletToCome;
            state.report.images.extend(images.iter().map(|image| (image.wanted.index, ImageReport::default())));
        });
        let outcomes = tokio::select! {
            outcomes = join_all(images.iter().map(|image| self.receive(image, &images))) => outcomes,
            never = self.follow_pulls(&images, false) => match never {},
        };
        shared.change_and_report(|state, now| state.scheduler.leave_to_kubelet(now));
        let mut refused = BTreeMap::new();
        for (image, outcome) in images.into_iter().zip(outcomes) {
            if let Err(NoRoom { fault, needs }) = outcome {
                refused.insert(image.wanted.index, fault.clone());
                self.set_state(&image, KubeletState::NoRoom { fault, needs });
                drop(image.fetcher);
                image.lease.release_and_collect().await;
            } else {
                self.set_state(&image, KubeletState::Pulling);
                self.session.kubelet_images.borrow_mut().push(image);
            }
        }
        refused
    }

    /// Takes from peers what they have of one image.
    async fn receive(&self, image: &KubeletImage<'s>, all: &[KubeletImage<'s>]) -> Result<(), NoRoom> {
        let (channel, index) = (self.peers.channel, image.wanted.index);
        let first_answer = |state: &State, now| {
            let needs = state.answer.images.get(&index).map(|answer| answer.needs);
            needs.or(channel.has_lost_manager(state, now).then_some(0))
        };
        let needs = channel.shared.until(first_answer).await;
        self.check_room(needs, needs).await?;
        if !self.may_be_shared(image) {
            return Ok(());
        }
        let mut has_taken_suggestion = false;
        loop {
            let next = |state: &State, now| {
                let suggestion = state.answer.images.get(&index).and_then(|answer| answer.suggestion.as_ref());
                match (confirmed(state, image), suggestion.filter(|_| !has_taken_suggestion)) {
                    (Some(layers), _) => Some(Next::Confirmed(layers.to_vec())),
                    (None, Some(layers)) => Some(Next::Suggested(layers.clone())),
                    (None, None) => self.must_start_helper(all, state, now, true).then_some(Next::Helper),
                }
            };
            match channel.shared.until(next).await {
                Next::Confirmed(layers) => return self.fetch(image, layers, all, true).await,
                Next::Suggested(layers) => self.fetch(image, layers, all, false).await?,
                Next::Helper => return Ok(()),
            }
            has_taken_suggestion = true;
        }
    }

    /// Returns the guard for what follows. `needs` is what a refusal is to remember.
    async fn check_room(&self, bytes: u64, needs: u64) -> Result<Option<Guard<'a>>, NoRoom> {
        loop {
            let guard = Guard::start(self.runtime, self.task);
            match guard.map_or(Ok(()), |guard| guard.check(bytes)) {
                Ok(()) => return Ok(guard),
                Err(_) if kept_layers::drop_all(self.runtime).await => {}
                Err(fault) => return Err(NoRoom { fault, needs }),
            }
        }
    }

    /// Layers that are only suggested are not cut short for a helper that is to resolve the image, since that would
    /// download them.
    async fn fetch(
        &self,
        image: &KubeletImage<'s>,
        layers: Vec<Layer>,
        all: &[KubeletImage<'s>],
        is_confirmed: bool,
    ) -> Result<(), NoRoom> {
        let (channel, index) = (self.peers.channel, image.wanted.index);
        if !self.peers.is_worth_fetching(&layers).await {
            return Ok(());
        }
        let Some(fetcher) = self.fetcher_of(image, layers).await else { return Ok(()) };
        let (arrived, total) = fetcher.progress();
        let guard = self.check_room(total - arrived, total).await?;

        let is_left_to_kubelet = |state: &State, now| {
            let is_little = state.scheduler.lacking_bytes(index) < channel.terms.min_bytes;
            let is_superseded = confirmed(state, image).is_some_and(|layers| layers != fetcher.layers);
            !is_confirmed && is_superseded
                || !fetcher.is_fetched(state)
                    && (is_little && !state.scheduler.is_arriving(index, now)
                        || self.must_start_helper(all, state, now, is_confirmed))
        };
        let is_stopping = Cell::new(false);
        let room = LayerGuard::new(guard);
        tokio::select! {
            outcome = fetcher.unpack(&room) => match outcome {
                Ok(()) => Ok(()),
                Err(fault) => Err(self.after_stop(guard, fault, &image.lease.id).await),
            },
            () = channel.shared.until_true(is_left_to_kubelet) => Ok(()),
            Some(fault) = OptionFuture::from(guard.map(|guard| guard.watch(&is_stopping))) => {
                Err(self.after_stop(guard, fault, &image.lease.id).await)
            }
            never = fetcher.run() => match never {},
            never = channel.show_progress(index, async || Some(fetcher.progress())) => match never {},
        }
    }

    fn may_be_shared(&self, image: &KubeletImage<'_>) -> bool {
        let terms = &self.peers.channel.terms;
        terms.shares && image.wanted.bytes.is_none_or(|bytes| bytes >= terms.min_bytes)
    }

    /// One helper pulls all of a node's images. So a node that others wait for waits only for bytes that are on their
    /// way, and never for another node that may be waiting in turn.
    fn must_start_helper(&self, all: &[KubeletImage<'_>], state: &State, now: Time, may_resolve: bool) -> bool {
        let indexes = || all.iter().filter(|image| self.may_be_shared(image)).map(|image| image.wanted.index);
        let is_origin = |index| {
            may_resolve
                && state.answer.images.get(&index).is_some_and(|answer| answer.resolution == Resolution::ByKubelet)
                || state.scheduler.steps(index, now).any(|(_, step)| step == Step::Download)
        };
        state.scheduler.is_alone(now)
            || indexes().any(is_origin) && !indexes().any(|index| state.scheduler.is_arriving(index, now))
    }
}
