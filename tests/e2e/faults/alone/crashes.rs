//! The end state is that of an undisturbed run, whatever happens to the manager or to its requests.

use crate::faults::proxy::{Fault, Harness};
use crate::faults::scenarios::{ALL, Scenario, schedule};
use crate::local_only;
use crate::support::*;

fn all_at_once(run: &str) -> Vec<Value> {
    std::thread::scope(|scope| {
        let threads = ALL.map(|(name, scenario)| scope.spawn(move || scenario(&format!("{run}-{name}"))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_crash_after_every_write_or_a_flaky_api_server_changes_no_outcome() {
    local_only!();
    let harness = Harness::start();
    let (expected, ..) = harness.with(Fault::None, || all_at_once("calm"));
    for (run, fault) in [("crashing", Fault::CrashAfterEach), ("flaky", Fault::Flaky(1))] {
        let (outcome, writes, injected) = harness.with(fault, || all_at_once(run));
        report(&format!("{fault:?}: {injected} faults in {writes} writes"));
        assert_eq!((outcome, injected > 10), (expected.clone(), true), "{fault:?}");
    }
}

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn one_crash_after_any_write_changes_no_outcome() {
    local_only!();
    let harness = Harness::start();
    for (seed, (name, scenario)) in (2..).zip(ALL.into_iter().chain([("schedule", schedule as Scenario)])) {
        let (expected, writes, _) = harness.with(Fault::None, || scenario(&format!("once-{name}")));
        let mut crashes = 0;
        for write in 1..=writes {
            let (outcome, _, injected) =
                harness.with(Fault::CrashAfter(write), || scenario(&format!("once-{name}-{write}")));
            assert_eq!(outcome, expected, "{name}, after write {write}");
            crashes += injected;
        }
        let (outcome, _, faults) = harness.with(Fault::Flaky(seed), || scenario(&format!("once-{name}-flaky")));
        assert_eq!(outcome, expected, "{name}, with a flaky API server");
        report(&format!("{name}: {crashes} crash points, {faults} faults"));
        assert!(crashes > 0);
    }
}
