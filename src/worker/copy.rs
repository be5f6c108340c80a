//! Takes a whole image from other nodes while its registry is down: its manifest too, and the name is written here.

use std::cell::Cell;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::containerd::{Lease, NodeStore, StoredDocuments};
use super::cri::Runtime;
use super::fetch::{Fetcher, Goal, Peers, State};
use super::guard::{Guard, LayerGuard};
use super::kept_layers;
use super::log::say;
use super::session::Session;
use super::store::Store;
use crate::image::StoredImage;
use crate::protocol::{
    CopyTerms, Fault, ImageIdentity, ImageToPull, LARGEST_DOCUMENT, Layer, Mark, Offer, Peer, PullTask, Reason,
};

/// A holder that fails has been replaced within this.
const PATIENCE: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(50);
/// CRI learns of a name through an event.
const LISTING_POLLS: usize = 200;
/// An index of indexes, a manifest and a config.
const MOST_DOCUMENTS: usize = 4;

/// Where a copied image came from in the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Registry,
    /// It was imported, or built on a node.
    Local,
}

/// One image's copy.
struct ImageCopy<'a, 's> {
    runtime: &'a Runtime,
    task: &'a PullTask,
    peers: &'s Peers<'s, NodeStore>,
    wanted: &'a ImageToPull,
    terms: &'a CopyTerms,
    lease: &'a Lease,
}

/// If it fails, no name has been written, and what was fetched is freed.
pub async fn copy(
    runtime: &Runtime,
    task: &PullTask,
    session: &Session<'_>,
    wanted: &ImageToPull,
    terms: &CopyTerms,
) -> Result<Origin, Fault> {
    let peers = session.peers.ok_or_else(|| failed(session.problem().unwrap_or_default()))?;
    let lease = session.lease(runtime, task, wanted).await.ok_or_else(|| failed("containerd gives no lease"))?;
    let shared = &peers.channel.shared;
    shared.change_and_report(|state, _| _ = state.report.copying.insert(wanted.index));
    let outcome = ImageCopy { runtime, task, peers, wanted, terms, lease: &lease }.run().await;
    shared.change_and_report(|state, _| _ = state.report.copying.remove(&wanted.index));
    match outcome {
        Ok((origin, fetcher)) => {
            kept_layers::keep(runtime, task, &wanted.image).await;
            session.keep(Some(fetcher), lease).await;
            Ok(origin)
        }
        Err(fault) => {
            lease.release_and_collect().await;
            Err(fault)
        }
    }
}

fn failed(cause: impl AsRef<str>) -> Fault {
    Fault::new(Reason::PullFailed, cause)
}

fn refused(status: Status) -> Fault {
    failed(status.message())
}

impl CopyTerms {
    fn matches(&self, offer: &Offer) -> bool {
        match &self.identity {
            ImageIdentity::Digest(digest) => offer.digest() == Some(digest),
            ImageIdentity::Id(id) => offer.id().and_then(Mark::of) == Some(*id),
        }
    }
}

impl<'s> ImageCopy<'_, 's> {
    async fn run(&self) -> Result<(Origin, Fetcher<'s, NodeStore>), Fault> {
        let no_offer = |_| failed(format!("no node has offered it within {} s", PATIENCE.as_secs()));
        let (origin, image) = timeout(PATIENCE, self.resolve()).await.map_err(no_offer)??;
        let layers = self.peers.store.containerd.content.layers(&image.manifest).await.map_err(refused)?;
        let layers = layers.ok_or_else(|| failed("its config does not match its manifest"))?;
        let fetcher =
            Fetcher::start(self.peers, &self.lease.id, self.wanted.index, self.source(origin), layers, Goal::Image);
        let fetcher = fetcher.await.map_err(|error| failed(error.to_string()))?;

        let guard = Guard::start(self.runtime, self.task);
        let (arrived, total) = fetcher.progress();
        guard.map_or(Ok(()), |guard| guard.check(total - arrived))?;
        let is_stopping = Cell::new(false);
        tokio::select! {
            outcome = self.unpack(&fetcher, guard) => outcome?,
            fault = self.until_stalled(&fetcher) => return Err(fault),
            Some(fault) = OptionFuture::from(guard.map(|guard| guard.watch(&is_stopping))) => return Err(fault),
            never = fetcher.run() => match never {},
            never = self.peers.channel.show_progress(self.wanted.index, async || Some(fetcher.progress())) => match never {},
        }
        self.name(&image, &fetcher.layers, origin).await?;
        Ok((origin, fetcher))
    }

    /// What the blobs are labelled with. An image that has no such label is known as one that no registry has.
    fn source(&self, origin: Origin) -> String {
        if origin == Origin::Local { String::new() } else { self.wanted.image.name().source() }
    }

    /// Takes the image's documents from the first holder whose offer holds up.
    async fn resolve(&self) -> Result<(Origin, StoredDocuments), Fault> {
        let shared = &self.peers.channel.shared;
        let next_offer = |state: &State, _| {
            let mut offers = state.answer.offers.get(&self.wanted.index)?.iter();
            let found = offers.find(|(peer, offer)| self.terms.matches(offer) && !state.scheduler.avoids(**peer))?;
            Some((*found.0, found.1.clone()))
        };
        loop {
            let (peer, offer) = shared.until(next_offer).await;
            if self.terms.must_be_local && !offer.is_local {
                return Err(Fault::new(
                    Reason::PullDenied,
                    "other nodes have it from the registry that has refused it",
                ));
            }
            let origin = if offer.is_local { Origin::Local } else { Origin::Registry };
            match self.fetch_documents(peer, &offer, origin).await {
                Ok(image) => return Ok((origin, image)),
                Err(error) => {
                    say(&format!("cannot take the manifest from the worker at {peer}: {error}"));
                    shared.change_and_report(|state, _| state.scheduler.avoid(peer, &error.to_string()));
                }
            }
        }
    }

    /// containerd checks each against its digest. They are then read back from the first, so that each has been named
    /// by the one before it.
    async fn fetch_documents(
        &self,
        peer: Peer,
        offer: &Offer,
        origin: Origin,
    ) -> Result<StoredDocuments, crate::https::Error> {
        let documents = &offer.documents;
        if documents.len() > MOST_DOCUMENTS || documents.iter().any(|it| it.size > LARGEST_DOCUMENT) {
            return Err("it offers too much".into());
        }
        for document in documents {
            self.peers.fetch_whole(peer, &self.lease.id, &document.into(), &self.source(origin)).await?;
        }
        let (target, id) = documents.first().zip(offer.id()).ok_or("it offers nothing")?;
        let image = self.peers.store.containerd.documents_of(target.clone(), id).await?;
        Ok(image.ok_or("its documents do not belong together")?)
    }

    async fn unpack(&self, fetcher: &Fetcher<'s, NodeStore>, guard: Option<Guard<'_>>) -> Result<(), Fault> {
        fetcher.unpack(&LayerGuard::new(guard)).await?;
        // No pull follows that would finish the work, or say why a layer is broken. This also leases every snapshot.
        for (position, layer) in fetcher.layers.iter().enumerate() {
            self.peers.store.unpack(&self.lease.id, layer, fetcher.layers[..position].last()).await.map_err(refused)?;
        }
        Ok(())
    }

    async fn until_stalled(&self, fetcher: &Fetcher<'s, NodeStore>) -> Fault {
        let (mut arrived, mut moved) = (0, Instant::now());
        let has_stalled = |state: &State, now| {
            let (bytes, _) = fetcher.progress_in(state);
            if std::mem::replace(&mut arrived, bytes) != bytes {
                moved = Instant::now();
            }
            !fetcher.is_fetched(state) && (moved.elapsed() > PATIENCE || state.scheduler.is_alone(now))
        };
        self.peers.channel.shared.until_true(has_stalled).await;
        failed(self.peers.problem().unwrap_or("no node has all of its layers".to_owned()))
    }

    async fn name(&self, image: &StoredDocuments, layers: &[Layer], origin: Origin) -> Result<(), Fault> {
        let (store, name) = (&self.peers.store, &self.wanted.image);
        let others: Vec<_> = self.runtime.images().await?.into_iter().map(StoredImage::from).collect();
        let (_, discards_layers) = kept_layers::list(self.runtime, &others).await;
        store.link(image, layers, !discards_layers).await.map_err(refused)?;

        let by_digest = image.documents.first().filter(|_| origin == Origin::Registry || !name.can_move());
        let names = by_digest.map(|target| name.at_digest(&target.digest)).into_iter();
        for name in names.chain(name.can_move().then(|| name.to_string())) {
            store.name(&name, image).await.map_err(refused)?;
        }
        for _ in 0..LISTING_POLLS {
            if self.runtime.image(name.as_str()).await?.is_some() {
                break;
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}
