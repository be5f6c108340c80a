//! Moves bytes. Transfers share the registry's rate, and each node's link, in equal parts.

use std::collections::{BTreeMap, HashMap};

use stowage::protocol::Peer;
use stowage::worker::scheduler::Step;

use super::Scenario;
use super::worker::{Health, Worker};

/// containerd's `max_concurrent_downloads`.
const DOWNLOADS_AT_ONCE: usize = 3;

/// In bytes a second.
#[derive(Clone, Copy, Debug)]
pub struct Speeds {
    /// For all nodes together.
    pub registry: f64,
    /// For each download from the registry.
    pub connection: f64,
    /// In each direction.
    pub link: f64,
    pub unpacking: f64,
}

pub struct Network {
    scenario: Scenario,
    pub from_registry: f64,
    pub across_zones: f64,
}

/// A request for which there are bytes.
struct Transfer {
    from: Peer,
    to: Peer,
    layer: usize,
    /// How far the sender has come.
    available: f64,
    is_corrupt: bool,
    crosses_zones: bool,
}

impl Network {
    pub fn new(scenario: Scenario) -> Self {
        Self { scenario, from_registry: 0.0, across_zones: 0.0 }
    }

    pub fn carry(&mut self, workers: &mut BTreeMap<Peer, Worker>, clock: f64) {
        self.download(workers, clock);
        let (mut transfers, mut refused) = (Vec::new(), Vec::new());
        for (to, receiver) in workers.iter() {
            for (layer, from) in receiver.requests() {
                let Some(sender) = workers.get(&from) else {
                    refused.push((from, *to, layer));
                    continue;
                };
                let theirs = sender.blobs[layer];
                if sender.health != Health::Stalled && theirs.bytes > receiver.blobs[layer].bytes {
                    let is_corrupt = sender.health == Health::Lying || theirs.is_corrupt;
                    let crosses_zones = sender.node % self.scenario.zones != receiver.node % self.scenario.zones;
                    transfers.push(Transfer {
                        from,
                        to: *to,
                        layer,
                        available: theirs.bytes,
                        is_corrupt,
                        crosses_zones,
                    });
                }
            }
        }
        for (from, to, layer) in refused {
            workers.get_mut(&to).unwrap().fail_request(layer, from, clock);
        }

        let (mut sending, mut receiving) = (HashMap::<Peer, usize>::new(), HashMap::<Peer, usize>::new());
        for transfer in &transfers {
            *sending.entry(transfer.from).or_default() += 1;
            *receiving.entry(transfer.to).or_default() += 1;
        }
        for Transfer { from, to, layer, available, is_corrupt, crosses_zones } in transfers {
            let (shares, receiver) = (sending[&from].max(receiving[&to]), workers.get_mut(&to).unwrap());
            let before = receiver.blobs[layer].bytes;
            let reached = available.min(before + self.scenario.speeds.link * self.scenario.tick / shares as f64);
            self.across_zones += if crosses_zones { reached - before } else { 0.0 };
            receiver.receive(layer, reached, is_corrupt, clock);
        }
    }

    fn download(&mut self, workers: &mut BTreeMap<Peer, Worker>, clock: f64) {
        let Scenario { speeds, layer_bytes, tick, .. } = self.scenario;
        let mut downloads = Vec::new();
        for (peer, worker) in workers.iter() {
            let layers = worker.blobs.iter().enumerate().filter(|(_, blob)| blob.step == Step::Download);
            downloads.extend(layers.take(DOWNLOADS_AT_ONCE).map(|(layer, _)| (*peer, layer)));
        }
        let share = speeds.connection.min(speeds.registry / downloads.len() as f64) * tick;
        for (peer, layer) in downloads {
            let worker = workers.get_mut(&peer).unwrap();
            let before = worker.blobs[layer].bytes;
            let reached = layer_bytes.min(before + share);
            self.from_registry += reached - before;
            worker.download(layer, reached, clock);
        }
    }
}
