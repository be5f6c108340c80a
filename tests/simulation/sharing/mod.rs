//! One job whose nodes share layers, with time and bandwidth. The job's planner, the manager's answers and each
//! worker's scheduler are the real ones. The runtimes and the network are models. See `docs/simulation.md`.

mod manager;
mod network;
mod worker;

use std::collections::BTreeMap;

use fastrand::Rng;
use jiff::Timestamp;
use stowage::api::Phase;
use stowage::protocol::Peer;

use self::manager::Manager;
use self::network::{Network, Speeds};
use self::worker::{Health, Worker};

const MIB: f64 = (1 << 20) as f64;
// Times are in seconds.
/// The lease of a manager that is killed has to run out.
const TAKEOVER: f64 = 15.0;
const TIME_LIMIT: f64 = 3000.0;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    nodes: usize,
    /// Further nodes, which have the image and are not among the job's.
    holders: usize,
    zones: usize,
    parallelism: usize,
    layers: usize,
    layer_bytes: f64,
    speeds: Speeds,
    /// How far the clock moves in one step.
    tick: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Worker(Health),
    ManagerRestart,
}

#[derive(Debug)]
struct Outcome {
    seconds: f64,
    registry_copies: f64,
    copies_across_zones: f64,
    writes_per_node: f64,
}

fn timestamp(clock: f64) -> Timestamp {
    Timestamp::from_millisecond(1_800_000_000_000 + (clock * 1000.0).round() as i64).unwrap()
}

impl Scenario {
    /// Each fault strikes at its time. Panics unless the job completes with a sound image on every node.
    fn run(self, seed: u64, mut faults: Vec<(f64, Fault)>) -> Outcome {
        let (mut rng, mut manager, mut network) = (Rng::with_seed(seed), Manager::new(self), Network::new(self));
        let (mut workers, mut started, mut ended) = (BTreeMap::<Peer, Worker>::new(), 0u32, None);
        let mut has_image = vec![false; self.nodes];
        for clock in (0..).map(|tick| f64::from(tick) * self.tick) {
            assert!(clock < TIME_LIMIT, "the job or a worker never ends: {:?}", workers.values().next());
            for (_, fault) in faults.extract_if(.., |(time, _)| *time <= clock) {
                match fault {
                    Fault::ManagerRestart => manager.restart(clock + TAKEOVER),
                    Fault::Worker(health) => {
                        victim(&mut workers, &mut rng).into_iter().for_each(|it| it.health = health)
                    }
                }
            }
            for (pod, node) in manager.reconcile(clock) {
                started += 1;
                let address = Peer::from((started.to_be_bytes(), 1));
                // Pods take one to three seconds to start, so workers ask in no particular order.
                let worker = Worker::new(self, pod, node, address, clock + 1.0 + 2.0 * rng.f64());
                workers.insert(address, if node < self.nodes { worker } else { worker.into_holder() });
            }
            network.carry(&mut workers, clock);
            for worker in workers.values_mut() {
                worker.go_on(&mut manager, clock);
                has_image.get_mut(worker.node).into_iter().for_each(|has| *has |= worker.has_landed());
            }
            workers.retain(|_, worker| !worker.has_exited);
            ended = ended.or((manager.phase() != Phase::Running).then_some(clock));
            if ended.is_some() && workers.is_empty() {
                break;
            }
        }
        assert!(manager.phase() == Phase::Completed && !has_image.contains(&false));
        let image_bytes = self.layers as f64 * self.layer_bytes;
        Outcome {
            seconds: ended.unwrap(),
            registry_copies: network.from_registry / image_bytes,
            copies_across_zones: network.across_zones / image_bytes,
            writes_per_node: f64::from(manager.writes) / self.nodes as f64,
        }
    }
}

/// Half of the time it is the oldest worker, on which the most others depend.
fn victim<'a>(workers: &'a mut BTreeMap<Peer, Worker>, rng: &mut Rng) -> Option<&'a mut Worker> {
    let position = if rng.bool() { 0 } else { rng.usize(..workers.len().max(1)) };
    workers.values_mut().nth(position)
}

#[test]
fn a_thousand_nodes_take_little_longer_than_one() {
    // The nodes have links of 10 Gbit/s.
    let speeds = Speeds { registry: 100.0 * MIB, connection: f64::MAX, link: 1.25e9, unpacking: 200.0 * MIB };
    let all = Scenario {
        nodes: 1000,
        holders: 0,
        zones: 3,
        parallelism: 1000,
        layers: 10,
        layer_bytes: 2048.0 * MIB,
        speeds,
        tick: 0.25,
    };
    let (one, many) = (Scenario { nodes: 1, ..all }.run(0, Vec::new()), all.run(0, Vec::new()));
    println!("20 GiB to one node: {one:.2?}\nand to 1,000: {many:.2?}");
    assert!(many.seconds <= 1.3 * one.seconds && many.registry_copies <= 1.1);
    assert!(many.copies_across_zones <= 3.0 && many.writes_per_node <= 5.0);
}

#[test]
fn where_each_connection_is_limited_a_thousand_nodes_take_half_as_long_as_one() {
    let speeds = Speeds { registry: f64::MAX, connection: 50.0 * MIB, link: 1.25e9, unpacking: 400.0 * MIB };
    let all = Scenario {
        nodes: 1000,
        holders: 0,
        zones: 3,
        parallelism: 1000,
        layers: 40,
        layer_bytes: 512.0 * MIB,
        speeds,
        tick: 0.25,
    };
    let (one, many) = (Scenario { nodes: 1, ..all }.run(0, Vec::new()), all.run(0, Vec::new()));
    println!("20 GiB in 40 layers to one node: {one:.2?}\nand to 1,000: {many:.2?}");
    assert!(many.seconds <= 0.5 * one.seconds && many.registry_copies <= 1.1);
}

#[test]
fn a_hundred_nodes_that_join_two_holders_take_little_longer_than_one() {
    let speeds = Speeds { registry: 100.0 * MIB, connection: f64::MAX, link: 1.25e9, unpacking: 200.0 * MIB };
    let all = Scenario {
        nodes: 100,
        holders: 2,
        zones: 3,
        parallelism: 100,
        layers: 10,
        layer_bytes: 2048.0 * MIB,
        speeds,
        tick: 0.25,
    };
    let (one, many) = (Scenario { nodes: 1, ..all }.run(0, Vec::new()), all.run(0, Vec::new()));
    println!("20 GiB from two holders to one node: {one:.2?}\nand to 100: {many:.2?}");
    assert!(many.seconds <= 1.3 * one.seconds && many.registry_copies + one.registry_copies == 0.0);
}

#[test]
fn a_fault_costs_only_time_and_at_most_two_more_copies() {
    use Health::{Dead, Lying, Mute, Stalled};
    let faults = [Dead, Stalled, Lying, Mute].map(Fault::Worker).into_iter().chain([Fault::ManagerRestart]);
    let (faults, speeds) = (
        Vec::from_iter(faults),
        Speeds { registry: 20.0 * MIB, connection: f64::MAX, link: 1.25e8, unpacking: 100.0 * MIB },
    );
    let mut failures = Vec::new();
    for seed in crate::number("SIMULATION_SEED").map_or(0..300, |seed| seed..seed + 1) {
        let mut rng = Rng::with_seed(seed);
        let (nodes, zones, layers) = (rng.usize(2..=24), rng.usize(1..=3), rng.usize(1..=5));
        let (parallelism, layer_bytes) = (rng.usize(1..=2 * nodes), 600.0 * MIB / layers as f64);
        let holders = seed as usize % 3;
        let scenario = Scenario { nodes, holders, zones, parallelism, layers, layer_bytes, speeds, tick: 0.1 };
        let chosen = Vec::from_iter((0..rng.usize(0..=2)).map(|_| (45.0 * rng.f64(), *rng.choice(&faults).unwrap())));
        let what = format!("SIMULATION_SEED={seed}: {scenario:?} with {chosen:.1?}");
        // Workers that start while there is no manager download for themselves until there is one.
        let cost = |(_, fault): &(f64, Fault)| if *fault == Fault::ManagerRestart { 0.55 } else { 2.0 };
        match std::panic::catch_unwind(|| scenario.run(seed, chosen.clone())) {
            Ok(outcome)
                if outcome.registry_copies
                    <= if holders == 0 { 1.25 } else { 0.0 } + chosen.iter().map(cost).sum::<f64>() => {}
            outcome => failures.push(format!("{what}: {:.2?}", outcome.ok())),
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
