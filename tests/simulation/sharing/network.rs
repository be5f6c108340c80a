//! Moves bytes. Transfers share the registry's rate, and each node's link, in equal parts.

use std::collections::{BTreeMap, BTreeSet};

use stowage::protocol::{Feed, Peer};
use stowage::share::MAX_CHILDREN;

use super::worker::{Health, STALL, Worker};
use super::{Scenario, TICK};

/// containerd's `max_concurrent_downloads`.
const DOWNLOADS_AT_ONCE: usize = 3;
const TRANSFERS_AT_ONCE: usize = 4;

/// In bytes a second.
#[derive(Clone, Copy, Debug)]
pub struct Speeds {
    /// For all nodes together.
    pub registry: f64,
    /// In each direction.
    pub link: f64,
    pub unpacking: f64,
}

pub struct Network {
    scenario: Scenario,
    pub from_registry: f64,
    pub across_zones: f64,
    /// The transfers that are in step with a relay: to whom, and which layer.
    relayed: BTreeSet<(Peer, usize)>,
}

/// A layer that a worker asks a peer for.
#[derive(Clone, Copy)]
struct Request {
    from: Peer,
    to: Peer,
    layer: usize,
}

/// A request for which there are bytes.
struct Transfer {
    request: Request,
    /// How far the sender has come.
    available: f64,
    is_corrupt: bool,
    is_from_holder: bool,
    crosses_zones: bool,
}

impl Network {
    pub fn new(scenario: Scenario) -> Self {
        Self { scenario, from_registry: 0.0, across_zones: 0.0, relayed: BTreeSet::new() }
    }

    pub fn carry(&mut self, workers: &mut BTreeMap<Peer, Worker>, clock: f64) {
        self.download(workers, clock);
        let requests = workers.iter().flat_map(|(to, worker)| {
            let from_peer =
                move |(layer, blob)| Some(Request { from: worker.feed(blob, clock)?.peer()?, to: *to, layer });
            worker.blobs.iter().enumerate().filter_map(from_peer).take(TRANSFERS_AT_ONCE)
        });
        let requests: Vec<_> = requests.collect();
        let transfers: Vec<_> = requests.into_iter().filter_map(|it| self.connect(workers, it, clock)).collect();

        let (mut sending, mut receiving) = (BTreeMap::<Peer, Vec<Peer>>::new(), BTreeMap::<Peer, usize>::new());
        for Transfer { request, .. } in &transfers {
            sending.entry(request.from).or_default().push(request.to);
            *receiving.entry(request.to).or_default() += 1;
        }
        // A new manager cannot count the children that have yet to report to it.
        assert!(sending.values().all(|to| BTreeSet::from_iter(to).len() <= 2 * MAX_CHILDREN));
        for Transfer { request, available, is_corrupt, is_from_holder, crosses_zones } in transfers {
            let shares = sending[&request.from].len().max(receiving[&request.to]);
            let blob = &mut workers.get_mut(&request.to).unwrap().blobs[request.layer];
            let reached = available.min(blob.received + self.scenario.speeds.link * TICK / shares as f64);
            self.across_zones += if crosses_zones { reached - blob.received } else { 0.0 };
            (blob.received, blob.silent_since) = (reached, None);
            blob.is_corrupt |= is_corrupt;
            blob.is_mixed |= !is_from_holder;
            // A relay waits only a little for a reader, which then gets the rest when the layer is whole.
            if available - reached <= self.scenario.speeds.link * TICK {
                self.relayed.insert((request.to, request.layer));
            }
        }
    }

    fn download(&mut self, workers: &mut BTreeMap<Peer, Worker>, clock: f64) {
        let mut downloads = Vec::new();
        for (peer, worker) in workers.iter_mut() {
            let before = downloads.len();
            for layer in 0..worker.blobs.len() {
                let (feed, blob) = (worker.feed(&worker.blobs[layer], clock), &mut worker.blobs[layer]);
                if feed == Some(Feed::Registry) {
                    (blob.received, blob.is_corrupt, blob.is_mixed) = (0.0, false, false);
                    downloads.extend((downloads.len() - before < DOWNLOADS_AT_ONCE).then_some((*peer, layer)));
                }
            }
        }
        let share = self.scenario.speeds.registry * TICK / downloads.len() as f64;
        for (peer, layer) in downloads {
            let blob = &mut workers.get_mut(&peer).unwrap().blobs[layer];
            let reached = self.scenario.layer_bytes.min(blob.downloaded + share);
            self.from_registry += reached - std::mem::replace(&mut blob.downloaded, reached);
        }
    }

    /// A runtime's download cannot be read until it is whole, and a relay cannot send what has gone by.
    fn connect(&mut self, workers: &mut BTreeMap<Peer, Worker>, request: Request, clock: f64) -> Option<Transfer> {
        let Request { from, to, layer } = request;
        let was_in_step = self.relayed.remove(&(to, layer));
        let Some(sender) = workers.get(&from) else {
            workers.get_mut(&to)?.avoid(from);
            return None;
        };
        let (theirs, health, their_node) = (sender.blobs[layer].clone(), sender.health, sender.node);
        let receiver = workers.get_mut(&to)?;
        let own = &mut receiver.blobs[layer];
        let is_from_holder = matches!(own.feed, Some(Feed::Holder(_)));
        let available = match health {
            Health::Stalled => 0.0,
            _ if theirs.is_held => self.scenario.layer_bytes,
            _ if was_in_step || own.received >= theirs.received => theirs.received,
            _ => 0.0,
        };
        if available > own.received {
            let is_corrupt = health == Health::Lying || theirs.is_corrupt && !theirs.is_held;
            let crosses_zones = their_node % self.scenario.zones != receiver.node % self.scenario.zones;
            return Some(Transfer { request, available, is_corrupt, is_from_holder, crosses_zones });
        }
        if own.received >= theirs.received {
            self.relayed.insert((to, layer));
        }
        if is_from_holder && clock - *own.silent_since.get_or_insert(clock) > STALL {
            receiver.avoid(from);
        }
        None
    }
}
