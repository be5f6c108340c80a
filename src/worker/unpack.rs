//! Makes snapshots of the layers that have landed, several at once where the runtime allows. See `docs/unpacking.md`.

use std::cmp::Reverse;
use std::time::Duration;

use futures::future::{OptionFuture, try_join, try_join_all};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::sleep;
use tonic::Status;

use super::log::say;
use super::store::{self, Owner, Pull, Store, Unfinished};
use crate::protocol::{Fault, Layer};

/// How often to look at what the runtime's own pull has done.
const POLL: Duration = Duration::from_millis(40);

/// The disk guard's word on a layer.
pub trait Room {
    /// Whether there is so much that no layer needs to be checked.
    fn is_ample(&self) -> bool;

    /// Whether the layer fits, if no other is being written.
    async fn check(&self, store: &impl Store, layer: &Layer) -> Result<(), Fault>;
}

/// One image's layers, whose snapshots are to belong to `lease`.
pub struct Stack<'a, R> {
    pub lease: &'a str,
    pub layers: &'a [Layer],
    pub room: &'a R,
}

/// Why the worker unpacks no more of an image.
enum Stop {
    NoRoom(Fault),
    /// The pull that names the image does the rest. It also has the runtime's own words for a layer that is broken.
    LeftToPull,
}

/// `None` where layers are unpacked in order.
type Turn<'a> = Option<SemaphorePermit<'a>>;

/// A worker has one, for all of its images.
pub struct Unpacker<S> {
    store: S,
    parallelism: usize,
    /// One for each layer that may be unpacked at once. Without them, each image is unpacked in order.
    turns: Option<Semaphore>,
}

impl<S: Store> Unpacker<S> {
    pub async fn new(store: S, parallelism: usize) -> Self {
        let turns = (parallelism > 1 && store.can_rebase().await).then(|| Semaphore::new(parallelism));
        Self { store, parallelism, turns }
    }

    /// Waits for a turn, unless the caller has `kept` one.
    async fn turn<'a>(&'a self, kept: Turn<'a>) -> Turn<'a> {
        match kept {
            Some(_) => kept,
            None => OptionFuture::from(self.turns.as_ref().map(Semaphore::acquire)).await?.ok(),
        }
    }

    /// Unpacks the layers from `first` on. `landed` returns once the node has the one at a position, or its snapshot.
    /// Someone else must unpack those below `first`. It fails only for lack of room.
    pub async fn unpack(
        &self,
        stack: &Stack<'_, impl Room>,
        first: usize,
        landed: &impl AsyncFn(usize),
    ) -> Result<(), Fault> {
        let unpacked = watch::Sender::new(0);
        let below = async {
            self.until_unpacked(&stack.layers[..first]).await;
            unpacked.send_replace(first);
            Ok(())
        };
        let mut positions: Vec<_> = (first..stack.layers.len()).collect();
        positions.sort_by_key(|position| Reverse(stack.layers[*position].size));
        // The largest layer lands last and takes longest. Until then the others leave a turn free, whose core receives it.
        let (largest, places) = (positions.first().copied(), Semaphore::new(self.parallelism.max(2) - 1));
        let unpack_one = async |position| {
            landed(position).await;
            let is_largest = Some(position) == largest;
            let place = if is_largest { None } else { places.acquire().await.ok() };
            let mut turn = self.turn(None).await;
            if is_largest {
                places.close();
            }
            let lacks_parent = *unpacked.borrow() < position;
            let applied = match turn.take_if(|_| lacks_parent) {
                Some(_turn) => self.apply_ahead(stack, &stack.layers[position]).await,
                None => None,
            };
            // Whoever has to wait for its parent has given up its turn, and must not keep its place.
            let _place = place.filter(|_| turn.is_some());
            let _ = unpacked.subscribe().wait_for(|count| *count >= position).await;
            self.finish(stack, position, applied, turn).await?;
            unpacked.send_replace(position + 1);
            Ok(())
        };
        match try_join(below, try_join_all(positions.into_iter().map(unpack_one))).await {
            Err(Stop::NoRoom(fault)) => Err(fault),
            Ok(_) | Err(Stop::LeftToPull) => Ok(()),
        }
    }

    async fn until_unpacked(&self, layers: &[Layer]) {
        while let Some(top) = layers.last()
            && !self.store.is_unpacked(top).await.unwrap_or(false)
        {
            sleep(POLL).await;
        }
    }

    /// Writes a layer's files before its parent is there. `None` if it has to wait for that after all.
    async fn apply_ahead(&self, stack: &Stack<'_, impl Room>, layer: &Layer) -> Option<S::Unfinished> {
        if !stack.room.is_ample() || self.is_awaited(layer).await {
            return None;
        }
        self.store.is_unpacked(layer).await.ok().filter(|is_unpacked| !is_unpacked)?;
        let applied = self.store.apply_alone(stack.lease, layer).await;
        applied.inspect_err(|status| say(&format!("Unpacking {} in order: {}", layer.digest, status.message()))).ok()
    }

    /// Makes the snapshot of a layer whose parent is there.
    async fn finish(
        &self,
        stack: &Stack<'_, impl Room>,
        position: usize,
        applied: Option<S::Unfinished>,
        kept: Turn<'_>,
    ) -> Result<(), Stop> {
        let (layer, parent) = (&stack.layers[position], stack.layers[..position].last());
        let give_up = |status: Status| {
            say(&format!("cannot unpack {}: {}", layer.digest, status.message()));
            Stop::LeftToPull
        };
        if let Some(applied) = applied {
            applied.commit(parent).await.map_err(give_up)?;
            say(&format!("Unpacked {} beside the layers below it", layer.digest));
        } else if !self.store.is_unpacked(layer).await.map_err(give_up)? {
            let _turn = self.turn(kept).await;
            if self.is_awaited(layer).await {
                return Err(Stop::LeftToPull);
            }
            stack.room.check(&self.store, layer).await.map_err(Stop::NoRoom)?;
            self.store.unpack(stack.lease, layer, parent).await.map_err(give_up)?;
        }
        Ok(())
    }

    /// Whether a kubelet's pull is about to unpack the layer. A second copy would only take time and room.
    async fn is_awaited(&self, layer: &Layer) -> bool {
        let needs_it = |pull: &Pull| pull.owner == Owner::Kubelet && pull.needs(&layer.digest);
        self.store.activity().await.is_ok_and(|activity| activity.pulls.iter().any(needs_it))
    }

    /// Has the runtime `pull` an image. Once that has downloaded all of the `layers`, it finishes only the one that it
    /// is unpacking. The worker does the others meanwhile, if they have `min_bytes`, and another pull names the image.
    pub async fn beside_pull(
        &self,
        lease: &str,
        room: &impl Room,
        layers: impl Future<Output = Vec<Layer>>,
        min_bytes: u64,
        pull: impl AsyncFn() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut running = Box::pin(pull());
        let to_take_over = async {
            self.turns.as_ref()?;
            let layers = layers.await;
            let first = self.until_downloaded(lease, &layers, min_bytes).await?;
            room.is_ample().then_some((layers, first))
        };
        let (layers, first) = tokio::select! {
            biased;
            outcome = &mut running => return outcome,
            Some(found) = to_take_over => found,
        };
        let runtimes_part = async {
            let work = async {
                let _turn = self.turn(None).await;
                std::future::pending::<()>().await;
            };
            tokio::select! {
                biased;
                outcome = running => Some(outcome),
                () = self.until_unpacked(&layers[..first]) => None,
                () = work => None,
            }
        };
        let stack = Stack { lease, layers: &layers, room };
        tokio::select! {
            biased;
            Some(outcome) = runtimes_part => return outcome,
            outcome = self.unpack(&stack, first, &async |_| ()) => outcome?,
        }
        pull().await
    }

    /// Returns the position of the first layer that the pull has not begun to unpack, once all from there have landed.
    /// `None` if too little is left by then.
    async fn until_downloaded(&self, lease: &str, layers: &[Layer], min_bytes: u64) -> Option<usize> {
        let is_worth_it = |first: usize| {
            let rest = &layers[first.min(layers.len())..];
            store::compressed_bytes(rest) >= min_bytes.max(1) && rest.iter().all(Layer::is_plain)
        };
        // The pull is at work on the first that is missing, or about to be.
        let next_after = |missing: &[Layer]| layers.len() - missing.len() + 1;
        let mut missing = store::missing(&self.store, layers).await.ok()?;
        let mut to_land = missing;
        while is_worth_it(next_after(missing)) {
            while let Some((layer, rest)) = to_land.split_first()
                && (to_land.len() > missing.len() || self.store.blob(&layer.digest).await.ok()?.is_some())
            {
                to_land = rest;
            }
            if to_land.is_empty() {
                // A containerd that is set to unpack side by side itself has begun them all.
                let activity = self.store.activity().await.ok()?;
                let own = activity.pulls.iter().find(|pull| pull.lease == lease);
                let last_begun =
                    layers.iter().rposition(|it| own.is_some_and(|own| own.unpacking.contains(&it.chain_id)));
                return Some(next_after(missing).max(last_begun.map_or(0, |last| last + 1)))
                    .filter(|it| is_worth_it(*it));
            }
            sleep(POLL).await;
            missing = store::missing(&self.store, missing).await.ok()?;
        }
        None
    }
}
