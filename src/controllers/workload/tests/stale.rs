//! While one of Kueue's caches is out of date.

use super::*;

fn stale_since(second: i64, includes_workloads: bool) -> Option<Staleness> {
    Some(Staleness {
        cause: "cannot read limitranges: forbidden".to_owned(),
        since: at(second),
        includes_workloads,
        ..Staleness::default()
    })
}

fn next_wake(bench: &mut Bench) -> i64 {
    let (now, requeue) = (at(bench.now), std::cell::Cell::new(None));
    bench.run(|view| {
        let planned = plan(view, "team/app", now);
        requeue.set(planned.plan.requeue.at);
        vec![planned]
    });
    requeue.get().unwrap().as_second()
}

#[test]
fn a_workload_is_told_why_it_waits_and_is_let_through_at_the_timeout() {
    let mut bench = Bench { config: json!({"timeout": "60s", "onTimeout": "Retry"}), ..Bench::new() };
    bench.pass();
    bench.stale = stale_since(0, false);
    bench.now = next_wake(&mut bench);
    assert_eq!((bench.now, bench.answer()), (15, is(CheckState::Pending, "Pulling")));
    bench.now = next_wake(&mut bench);
    assert_eq!((bench.now, bench.answer(), bench.jobs.len()), (60, is(CheckState::Pending, "CacheStale"), 1));
    bench.pass();
    bench.pass();
    assert_eq!((bench.answer(), bench.jobs.len()), (is(CheckState::Ready, "CacheStale"), 0));
    assert!(bench.workloads[0].to_string().contains("cannot read limitranges: forbidden"));
}

#[test]
fn the_check_resumes_when_the_cache_recovers() {
    let mut bench = Bench { stale: stale_since(0, false), now: 20, ..Bench::new() };
    bench.workloads.push(queued("next", 0));
    assert!(bench.pass().is_empty() && bench.warm().is_empty());
    bench.stale = None;
    assert_eq!((bench.helped_nodes().len(), bench.answer()), (2, is(CheckState::Pending, "Pulling")));
}

#[test]
fn with_stale_workloads_the_only_write_is_the_answer() {
    let mut bench = Bench { config: json!({"timeout": "60s"}), stale: stale_since(0, true), now: 20, ..Bench::new() };
    let before = bench.workloads.clone();
    bench.now = next_wake(&mut bench);
    assert_eq!((bench.now, &bench.workloads), (60, &before));
    bench.pass();
    assert_eq!(bench.answer(), is(CheckState::Ready, "CacheStale"));
}

#[test]
fn a_brief_relist_lets_no_overdue_workload_through_unchecked() {
    let mut bench = Bench { stale: stale_since(5000, false), now: 5001, ..Bench::new() };
    let before = bench.workloads.clone();
    assert_eq!((next_wake(&mut bench), &bench.workloads), (5015, &before));
}
