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
#[ignore = "slow: run by `make test-faults`"]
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

/// Kills the manager once in each run: after its first write, then after its second, and so on.
fn sweep(harness: &Harness, name: &str, scenario: Scenario) -> Value {
    let (expected, writes, _) = harness.with(Fault::None, || scenario(&format!("once-{name}")));
    let mut crashes = 0;
    for write in 1..=writes {
        let (outcome, _, injected) =
            harness.with(Fault::CrashAfter(write), || scenario(&format!("once-{name}-{write}")));
        assert_eq!(outcome, expected, "{name}, after write {write}");
        crashes += injected;
    }
    report(&format!("{name}: {crashes} crash points"));
    assert!(crashes > 0);
    expected
}

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn one_crash_after_any_write_changes_no_outcome() {
    local_only!();
    let harness = Harness::start();
    ALL.into_iter().for_each(|(name, scenario)| drop(sweep(&harness, name, scenario)));
}

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn a_scheduled_run_happens_once_whatever_the_fault() {
    local_only!();
    let harness = Harness::start();
    let expected = sweep(&harness, "schedule", schedule);
    let (outcome, _, faults) = harness.with(Fault::Flaky(2), || schedule("flaky-schedule"));
    report(&format!("schedule: {faults} faults"));
    assert_eq!(outcome, expected);
}
