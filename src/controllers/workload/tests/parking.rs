//! A workload with a bad image waits without quota.

use super::*;

impl Bench {
    /// Until the workload is parked, and has had its first reconcile since.
    pub fn park(&mut self) {
        self.pull(MISSING);
        assert_eq!(self.answer(), is(CheckState::Pending, "BadImage"));
        self.pass();
        assert_eq!(self.standing(), Standing::Parked);
        self.pass();
    }

    /// Lets time pass, ends the try that is due, and carries out what follows.
    pub fn try_again(&mut self, seconds: i64, failure: Option<Reason>) {
        self.now += seconds;
        assert_eq!(self.helped_nodes().len(), 1, "one node tries at {}", self.now);
        self.pull(failure);
        self.pass();
    }
}

#[test]
fn it_is_tried_on_one_node_ever_less_often_and_resumes_once_that_pulls() {
    let mut bench = Bench { config: json!({"badImageGrace": "1h"}), ..Bench::new() };
    bench.park();
    let mut tries = Vec::new();
    for now in 1..1800 {
        bench.now = now;
        tries.extend(bench.helped_nodes().iter().map(|_| now));
        bench.report("", MISSING);
    }
    let pauses: Vec<_> = tries.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(pauses.is_sorted() && (pauses[0], pauses[pauses.len() - 1]) == (11, 121), "{pauses:?}");
    assert!(bench.jobs.len() == 1 && bench.standing() == Standing::Parked);
    bench.try_again(121, PULLED);
    assert_eq!((bench.standing(), bench.answer()), (Standing::Active, is(CheckState::Pending, "Requeued")));
}

#[test]
fn after_the_grace_a_batch_workload_gets_on_bad_image() {
    let mut bench = Bench { config: json!({"badImageGrace": "60s"}), ..Bench::new() };
    bench.park();
    bench.try_again(60, MISSING);
    assert_eq!((bench.standing(), bench.answer().1), (Standing::Rejected, "Rejected".to_owned()));
    bench.set("spec/active", json!(true));
    bench.now += 1;
    bench.reserve("gpu");
    bench.park();
    assert!(bench.message().contains(&format!("At {} it is rejected", at(121))), "it has a new grace");

    let mut bench = Bench { config: json!({"badImageGrace": "60s", "onBadImage": "Admit"}), ..Bench::new() };
    bench.park();
    bench.try_again(60, MISSING);
    assert_eq!(bench.standing(), Standing::Active);
    bench.reserve("gpu");
    bench.pull(MISSING);
    assert_eq!(bench.answer(), is(CheckState::Ready, "BadImage"));
}

#[test]
fn an_outage_or_a_full_disk_rejects_nothing() {
    for failure in [Reason::PullFailed, Reason::DiskFull] {
        let mut bench = Bench { config: json!({"badImageGrace": "60s"}), ..Bench::new() };
        bench.park();
        bench.try_again(60, Some(failure));
        assert_eq!(bench.standing(), Standing::Active, "{failure}");
    }
}

#[test]
fn only_what_bears_the_annotation_is_reactivated_and_a_users_reactivation_stands() {
    let mut bench = Bench::new();
    bench.park();
    bench.set("metadata/annotations", json!({}));
    bench.now = 100;
    assert!(bench.pass().is_empty() && bench.jobs.is_empty() && bench.standing() == Standing::Rejected);

    let mut bench = Bench::new();
    bench.park();
    bench.set("spec/active", json!(true));
    bench.pass();
    assert_eq!(bench.standing(), Standing::Active);
}
