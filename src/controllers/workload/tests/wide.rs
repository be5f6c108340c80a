//! Pools with more candidates than are warmed.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

/// `app` is queued with one pod. Each node is filled by a workload with this priority and this time limit.
fn full_pool(residents: &[(i32, Option<i64>)]) -> Bench {
    let mut bench = Bench { config: json!({"warmNodes": 2}), ..Bench::new() };
    bench.nodes = nodes((0..residents.len()).map(|number| node(&format!("n{number}"), &[("pool", "cpu")])));
    let container = json!({"image": "app:1", "resources": {"requests": {"cpu": "3"}}});
    bench.set("spec/podSets/0", json!({"name": "main", "count": 1, "template": {"spec": {"containers": [container]}}}));
    bench.set("status", json!({}));
    for (number, (priority, limit)) in residents.iter().enumerate() {
        let name = format!("resident{number}");
        let mut workload = queued(&name, *priority);
        workload["spec"]["maximumExecutionTimeSeconds"] = json!(limit);
        let conditions = [condition("QuotaReserved", 0), condition("Admitted", 0)];
        workload["status"] = json!({"conditions": conditions, "admission": {"podSetAssignments": []}});
        bench.workloads.push(workload);
        let metadata = json!({"name": name, "namespace": "team", "annotations": {"kueue.x-k8s.io/workload": name}});
        let spec = json!({"nodeName": format!("n{number}"), "containers": [container]});
        bench.queued_pods.push(json!({"metadata": metadata, "spec": spec}));
    }
    bench
}

#[test]
fn the_choice_follows_the_queue_and_the_status_never_says_warmed() {
    let mut bench = full_pool(&[(0, Some(80)), (0, Some(20)), (0, None), (0, Some(40)), (0, Some(60))]);
    assert_eq!(bench.warm(), ["app n1", "app n3"]);
    bench.report("", PULLED);
    assert!(bench.warm().is_empty() && bench.message().starts_with("Its images are warm on 2 of 5 candidates"));
    assert_eq!(bench.world().workloads["team/app"].images_ready().unwrap().reason, "PartlyWarmed");

    bench.queued_pods.remove(2);
    assert_eq!(bench.warm(), ["app n2"]);
    bench.report("", PULLED);
    bench.warm();
    bench.reserve("cpu");
    assert_eq!((bench.pass().len(), bench.answer()), (0, is(CheckState::Ready, "TooManyCandidates")));
    assert!(bench.message().starts_with("Warm on 3 of 5 candidates"), "{}", bench.message());
}

#[test]
fn what_would_be_preempted_goes_before_what_ends_but_only_if_the_queue_preempts() {
    for (policy, expected) in [("LowerPriority", ["app n0", "app n2"]), ("Never", ["app n1", "app n3"])] {
        let mut bench = full_pool(&[(-1, None), (0, Some(20)), (-5, None), (0, Some(40))]);
        bench.queue["preemption"] = json!({"withinClusterQueue": policy});
        assert_eq!(bench.warm(), expected, "{policy}");
    }
}

#[test]
fn twice_the_admitted_pods_are_warmed_and_max_nodes_still_says_what_warm_nodes_does() {
    for (config, count, expected) in
        [(json!({"maxNodes": 1}), 1, 2), (json!({"maxNodes": 1}), 2, 4), (json!({"maxNodes": 1, "warmNodes": 5}), 1, 5)]
    {
        let mut bench = Bench { config, ..full_pool(&[(0, None); 9]) };
        bench.reserve("cpu");
        bench.set("status/admission/podSetAssignments/0/count", json!(count));
        assert_eq!(bench.helped_nodes().len(), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..seeded() })]

    #[test]
    fn the_nodes_whose_workloads_end_first_are_chosen(limits in Just((1..=8).collect::<Vec<i64>>()).prop_shuffle()) {
        let residents: Vec<_> = limits.iter().map(|limit| (0, Some(20 * limit))).collect();
        let first = (0..limits.len()).filter(|node| limits[*node] <= 2).map(|node| format!("app n{node}"));
        prop_assert_eq!(full_pool(&residents).warm(), first.collect::<Vec<_>>());
    }
}
