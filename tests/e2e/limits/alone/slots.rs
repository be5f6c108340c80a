//! Many jobs whose registry stalls.

use crate::local_only;
use crate::support::*;

const TAINT: &str = "stowage.dev/warming";

fn unfinished_pods() -> Vec<Value> {
    let selectors = "labelSelector=stowage.dev/role=worker&fieldSelector=status.phase!=Succeeded,status.phase!=Failed";
    list("v1", "Pod", NAMESPACE, selectors)
}

fn join(number: usize) -> Undo {
    add_node(number, &["CLUSTER_NODE_PODS=8", &format!("CLUSTER_NODE_TAINT={TAINT}:NoSchedule")])
}

#[track_caller]
fn until_lifted_with(node: &str, image: &str) {
    node_object(node).until("the taint to be lifted", |node| !node["spec"]["taints"].to_string().contains(TAINT));
    assert!(has(node, image));
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn twenty_stalled_jobs_leave_room_for_a_users_pod_and_for_startup_pulls() {
    local_only!();
    let _values = helm_values(json!({"maxNodes": 4, "startupTaint": {"enabled": true}}));
    let (gate, _first) = (Gate::shut(), join(7));
    let (stalled, image) = (gate.sample("slots/stalled:1"), sample("slots/startup:1"));
    let start = |number| start_job(&format!("stalled-{number}"), json!({"pull": [stalled], "nodeNames": ["node7"]}));
    let mut jobs: Vec<_> = (0..20).map(start).collect();
    let is_waiting = |job: &&Object| job.get().condition("Progressing")["message"].text().contains("maxTasksPerNode");
    eventually("all but two to wait", || jobs.iter().filter(is_waiting).count() == 18);
    gate.until_pulls_wait(2);
    let _pod = run_pod("beside-stalled", "node7", &sample("slots/tenant:1"), "IfNotPresent");
    assert_eq!(unfinished_pods().len(), 2);

    // This one takes what is left of maxNodes.
    jobs.push(start_job("stalled-wide", json!({"pull": [stalled], "nodeNames": nodes()})));
    gate.until_pulls_wait(4);
    let spec =
        json!({"pull": [image], "nodeNames": ["node7", "node8"], "startupTaint": TAINT, "startupTimeout": "10m"});
    let _policy = create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", "startup", spec));
    until_lifted_with("node7", &image);
    eventually("maxNodes to be used up again", || unfinished_pods().len() == 4);
    let _second = join(8);
    until_lifted_with("node8", &image);

    // Neither waiting nor giving way has cost any job an attempt.
    gate.open();
    for job in &jobs {
        assert_eq!(ends(job, "Completed")["failed"], 0);
    }
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_small_job_gets_a_turn_while_a_large_one_has_all_of_max_nodes() {
    local_only!();
    let _values = helm_values(json!({"maxNodes": 3}));
    let gate = Gate::shut();
    let large = start_job("turns-large", json!({"pull": [gate.sample("turns/large:1")], "retries": 0}));
    gate.until_pulls_wait(3);
    let small = start_job("turns-small", json!({"pull": [sample("turns/small:1")]}));
    assert_eq!(ends(&small, "Completed")["succeeded"], 3);
    small.until_event(&["Preempted", "turns-large"]);
    gate.open();
    assert_eq!(ends(&large, "Completed")["succeeded"], 3);
}
