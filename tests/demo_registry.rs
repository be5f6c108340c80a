//! The demo's slow registry, `slow0.test`. usage: demo_registry MIB_A_SECOND FILE
//!
//! It keeps the number of bytes that it has served in that file, until it is killed. Once `FILE.stop` exists, it
//! refuses connections.
#![cfg(test)]

#[path = "support/mod.rs"]
pub mod support;

use std::time::Duration;

use support::{Failure, MIB, SlowRegistry};

fn main() {
    let [_, rate, file] = &std::env::args().collect::<Vec<_>>()[..] else { panic!("give a rate and a file") };
    let (registry, mut served) = (SlowRegistry::open(Some(rate.parse::<u64>().unwrap() * MIB)), 0.0);
    loop {
        served += registry.take_copies(1);
        registry.fail(std::fs::exists(format!("{file}.stop")).unwrap().then_some(Failure::RefusesConnections));
        // A reader must never find the file empty.
        std::fs::write(format!("{file}.new"), served.to_string()).unwrap();
        std::fs::rename(format!("{file}.new"), file).unwrap();
        std::thread::sleep(Duration::from_millis(100));
    }
}
