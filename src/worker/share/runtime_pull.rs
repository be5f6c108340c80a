//! A pull by the runtime, with layers from peers.
//!
//! Every worker begins the ordinary pull, which fetches the manifest with the node's own access. If a peer can supply
//! the layers, the pull is cancelled. It is begun again once it has something to unpack.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use futures::future::{FutureExt, LocalBoxFuture, OptionFuture};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::Sharing;
use super::state::{Interest, Movement, State};
use crate::protocol::{Fault, Feed};
use crate::worker::containerd::{Lease, Writer};

const FIRST_LOOK: Duration = Duration::from_millis(20);
const LOOK: Duration = Duration::from_millis(100);
/// A pull that has just been cancelled takes a moment to let go of its downloads.
const CLAIM_PATIENCE: Duration = Duration::from_secs(1);

/// What the runtime should be doing about an image.
#[derive(Debug, PartialEq)]
enum Plan {
    /// Nothing: it would only download what peers are to supply.
    Hold,
    /// Pulling, but for the layers at these positions, which it waits for.
    Pull { claims: BTreeSet<usize> },
}

/// How one of the layers that the node lacked stands.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    Held,
    FromRegistry,
    FromPeer { is_advancing: bool },
}

impl Standing {
    fn of(interest: &Interest, state: &State) -> Self {
        match state.feed(&interest.layer) {
            _ if state.is_held(&interest.layer) => Self::Held,
            None | Some(Feed::Registry) => Self::FromRegistry,
            Some(Feed::Holder(_)) => Self::FromPeer { is_advancing: true },
            Some(Feed::Relay { is_advancing, .. }) => Self::FromPeer { is_advancing },
            Some(Feed::Wait) => Self::FromPeer { is_advancing: false },
        }
    }
}

/// A claim holds up every pull of its layer on the node, so there is none on a layer that is not on its way.
fn plan(layers: &[Standing]) -> Plan {
    let can_unpack =
        layers.first() == Some(&Standing::Held) && !layers.contains(&Standing::FromPeer { is_advancing: false });
    if !can_unpack && !layers.contains(&Standing::FromRegistry) {
        return Plan::Hold;
    }
    Plan::Pull {
        claims: (0..layers.len()).filter(|at| layers[*at] == Standing::FromPeer { is_advancing: true }).collect(),
    }
}

impl Sharing<'_> {
    /// Runs `pull`, which must use `lease`, as often as it takes. Returns the layers that peers can then be served.
    pub async fn pull(
        &self,
        lease: &Lease<'_>,
        pull: impl AsyncFn() -> Result<(), Fault>,
    ) -> Result<Vec<Interest>, Fault> {
        let mut first_pull = pull().boxed_local();
        let mut layers = tokio::select! {
            biased;
            outcome = &mut first_pull => return outcome.map(|()| Vec::new()),
            layers = self.join(lease) => layers,
        };
        let receive = async {
            self.receiver(lease, &layers).run().await;
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            biased;
            outcome = self.steer(lease, &layers, first_pull, &pull) => outcome?,
            never = receive => match never {},
            never = self.watch_downloads(lease, &layers) => match never {},
        }
        // A tag that has moved since the first pull leaves some of them unfetched.
        let _ = self.look(lease, &layers).await;
        layers.retain(Interest::is_held);
        Ok(layers)
    }

    /// Returns only once the pull has shown that the node lacks enough to share.
    async fn join(&self, lease: &Lease<'_>) -> Vec<Interest> {
        let mut pause = FIRST_LOOK;
        let layers = loop {
            sleep(pause).await;
            pause = LOOK.min(2 * pause);
            if let Ok(Some(layers)) = lease.layers().await {
                break layers;
            }
        };
        match self.worth_sharing(&layers).await {
            Some(missing) if self.listen().await => missing.iter().map(|layer| self.shared.register(layer)).collect(),
            _ => std::future::pending().await,
        }
    }

    /// Cancels and begins the runtime's pull as the [`Plan`] changes, until it ends by itself.
    async fn steer<'p>(
        &self,
        lease: &Lease<'_>,
        layers: &[Interest],
        first_pull: LocalBoxFuture<'p, Result<(), Fault>>,
        pull: &'p impl AsyncFn() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let plan_in = |state: &State| plan(&layers.iter().map(|it| Standing::of(it, state)).collect::<Vec<_>>());
        let mut claimed = BTreeMap::<usize, Option<Writer>>::new();
        let (mut running, mut current) = (Some(first_pull), Plan::Pull { claims: BTreeSet::new() });
        loop {
            current = tokio::select! {
                biased;
                Some(outcome) = OptionFuture::from(running.as_mut()) => return outcome,
                new = self.shared.until(|state| Some(plan_in(state)).filter(|new| *new != current)) => new,
            };
            let Plan::Pull { claims } = &current else {
                (running, claimed) = (None, BTreeMap::new());
                continue;
            };
            // A running pull may be downloading a layer that is newly to be claimed.
            running.take_if(|_| claims.iter().any(|at| !claimed.contains_key(at)));
            claimed.retain(|at, _| claims.contains(at));
            let deadline = Instant::now() + CLAIM_PATIENCE;
            for at in claims {
                if !claimed.contains_key(at) {
                    claimed.insert(*at, claim(lease, &layers[*at], deadline).await);
                }
            }
            running.get_or_insert_with(|| pull().boxed_local());
        }
    }

    async fn watch_downloads(&self, lease: &Lease<'_>, layers: &[Interest]) -> Infallible {
        loop {
            let has_downloads =
                |state: &State| layers.iter().any(|it| Standing::of(it, state) == Standing::FromRegistry);
            self.shared.until(|state| has_downloads(state).then_some(())).await;
            // The pull itself reports a runtime that has stopped answering.
            let _ = self.look(lease, layers).await;
            sleep(LOOK).await;
        }
    }

    /// Notes which layers the runtime has finished, and whether its downloads move.
    async fn look(&self, lease: &Lease<'_>, layers: &[Interest]) -> Result<(), Status> {
        let (downloads, blobs) = futures::try_join!(self.containerd.content.downloads(), lease.blobs())?;
        let finished: Vec<_> = layers.iter().filter(|it| blobs.contains(&it.layer.digest) && !it.is_held()).collect();
        finished.iter().for_each(|interest| interest.mark_held());
        self.shared.note(|state| {
            // The runtime downloads a few layers at a time, so one that moves speaks for all.
            let mut is_moving = !finished.is_empty();
            for Interest { layer, .. } in layers {
                let bytes = downloads.get(&layer.digest).copied().unwrap_or(0);
                state.change_blob(layer, |blob| {
                    // Storing a large layer that has all arrived takes a while.
                    is_moving |= !blob.is_held && (bytes > blob.downloaded || bytes == blob.size);
                    blob.downloaded = bytes;
                });
            }
            for interest in layers {
                // So does a claimed layer for those after it, since it takes one of those few turns.
                is_moving |= Standing::of(interest, state) == Standing::FromPeer { is_advancing: true };
                if is_moving {
                    state.change_blob(&interest.layer, |blob| blob.download = Movement::Moved(Instant::now()));
                }
            }
        });
        Ok(())
    }
}

/// Without a claim, the layer is being written by another pull, which the runtime waits for in the same way.
async fn claim(lease: &Lease<'_>, interest: &Interest, deadline: Instant) -> Option<Writer> {
    loop {
        match lease.claim(&interest.layer).await {
            Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => sleep(FIRST_LOOK).await,
            outcome => return outcome.ok().flatten(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::{FromRegistry, Held};
    use super::*;

    #[test]
    fn the_runtime_pulls_when_it_has_something_to_do_and_waits_only_for_layers_that_are_on_their_way() {
        let [coming, stalled] = [true, false].map(|is_advancing| Standing::FromPeer { is_advancing });
        let pull = |claims: &[usize]| Plan::Pull { claims: claims.iter().copied().collect() };
        for (layers, expected) in [
            ([FromRegistry, FromRegistry, FromRegistry], pull(&[])),
            ([coming, coming, coming], Plan::Hold),
            ([coming, Held, Held], Plan::Hold),
            ([Held, coming, coming], pull(&[1, 2])),
            ([Held, coming, stalled], Plan::Hold),
            ([Held, Held, Held], pull(&[])),
            ([FromRegistry, coming, stalled], pull(&[1])),
        ] {
            assert_eq!(plan(&layers), expected, "{layers:?}");
        }
    }
}
