//! Drives the real planners against a model of a cluster, in seeded schedules. See `docs/simulation.md`.

#![cfg(test)]

mod invariants;
mod kueue;
mod manager;
mod nodes;
mod observing;
mod passes;
mod pulls;
mod server;
mod sharing;
mod sim;
mod table;
mod users;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use sim::{Sim, Tally};

const SCHEDULES: u64 = 10_000;
const FAILURES_SHOWN: usize = 10;
/// An invariant holds trivially if what it guards never happens.
const MUST_HAPPEN: [&str; 28] = [
    "holders replaced",
    "ImagePulls that were Ready",
    "nodes left cold",
    "typos that outlived their nodes",
    "typos tried on one node",
    "moved tags noticed",
    "refreshes that asked from one node",
    "imported images spared",
    "restarts",
    "lost requests",
    "lost replies",
    "late writes",
    "stale writes refused",
    "relists",
    "objects deleted by users",
    "images removed",
    "images spared by a rule",
    "jobs finished",
    "tasks that shared a node",
    "Ready answers",
    "Retry answers",
    "jobs for workloads",
    "workloads parked",
    "parked workloads released",
    "answers left by Kueue",
    "taints lifted",
    "list runs",
    "scheduled runs",
];

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

#[test]
fn every_schedule_keeps_the_invariants() {
    if let Some(seed) = number("SIMULATION_SEED") {
        return drop(Sim::new(seed, true).run());
    }
    let (count, started) = (number("SIMULATION_SCHEDULES").unwrap_or(SCHEDULES), Instant::now());
    let (next, total, failures) = (AtomicU64::new(0), Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    let work = || {
        while failures.lock().unwrap().len() < FAILURES_SHOWN {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= count {
                return;
            }
            match std::panic::catch_unwind(|| Sim::new(seed, false).run()) {
                Ok(tally) => {
                    let mut total = total.lock().unwrap();
                    tally.into_iter().for_each(|(what, times)| *total.entry(what).or_default() += times);
                }
                Err(panic) => {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                    failures.lock().unwrap().push((seed, text.to_owned()));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });

    let (total, mut failures) = (total.into_inner().unwrap(), failures.into_inner().unwrap());
    failures.sort();
    let lines: Vec<_> = failures.iter().map(|(seed, text)| format!("SIMULATION_SEED={seed}: {text}")).collect();
    assert!(lines.is_empty(), "\n{}", lines.join("\n"));
    println!("{count} schedules in {:.1?}: {total:#?}", started.elapsed());
    for what in MUST_HAPPEN.into_iter().filter(|_| count >= SCHEDULES) {
        assert!(total.contains_key(what), "there were no {what} in any schedule");
    }
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    for seed in 0..5 {
        assert_eq!(Sim::new(seed, false).run(), Sim::new(seed, false).run());
    }
}
