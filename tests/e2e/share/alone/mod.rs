//! Sharing with the chart's defaults, on more nodes, and with the network or the manager gone.

mod tenants;
mod unpacking;

use super::*;
use crate::local_only;

const FAST: Option<u64> = Some(24 * MIB);
const DISCARDS: &str = "CLUSTER_DISCARD_LAYERS=true";

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn six_nodes_in_waves_take_one_copy_and_a_node_that_is_denied_keeps_nothing() {
    local_only!();
    let older = if has_containerd("1.7") { "CLUSTER_CONTAINERD=1.7" } else { DISCARDS };
    let _nodes =
        [add_node(4, &[DISCARDS, older]), add_node(5, &[DISCARDS]), add_node(6, &["CLUSTER_NODE_CREDENTIALS=none"])];
    let all: Vec<_> = (1..=6).map(|number| format!("node{number}")).collect();
    let registry = SlowRegistry::open(FAST);
    let image = layered(&registry.name("share/waves:1"), &layers::<4>(17));
    let job = start_job("share-waves", json!({"pull": [image], "parallelism": 2}));
    ends(&job, "Completed");
    assert_landed(&image, &all);
    assert_copies(&registry, 68, 1.0..1.3);
    until_nothing_is_left(&job, &image, &all);
    let layers_left = |node: &str, image: &str| blobs_on(node, &digests(&image_manifest(image)));
    eventually("the layers to be discarded", || all[3..5].iter().all(|node| layers_left(node, &image).is_empty()));

    // The first node discards layers, so its worker has to catch them while the kubelet pulls.
    let registry = SlowRegistry::cloud(FAST);
    let image = layered(&registry.name("share/waves:1"), &layers::<4>(17));
    let job = start_job("share-denied", json!({"pull": [image], "nodeNames": all[3..], "parallelism": 1}));
    let status = ends(&job, "Failed");
    assert_eq!(
        (&status["failures"][0]["node"], &status["failures"][0]["reason"]),
        (&json!("node6"), &json!("PullDenied"))
    );
    assert_landed(&image, &all[3..5]);
    assert_copies(&registry, 68, 1.0..1.1);
    until_nothing_is_left(&job, &image, &all);
    eventually("the layers to be freed", || all[3..].iter().all(|node| layers_left(node, &image).is_empty()));
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn where_pods_cannot_reach_each_other_each_node_pulls_and_the_job_says_so_once() {
    local_only!();
    let rule = |verb: &str| {
        // Every packet between two nodes' pods is routed through here.
        run("ip", &["rule", verb, "ipproto", "tcp", "dport", "8444", "blackhole"]);
    };
    let registry = SlowRegistry::open(FAST);
    let image = layered(&registry.name("share/cut:1"), &[Layer::of(1), Layer::of(64)]);
    registry.trickle_after(8 * MIB);
    let job = start_job("share-cut", json!({"pull": [image]}));
    until_all_pull(&job, 3);
    rule("add");
    let _mend = undo(move || rule("delete"));
    registry.go_on();
    let status = ends(&job, "Completed");
    assert_landed(&image, nodes());
    let reasons: Vec<_> = status["warnings"].items().iter().map(|warning| warning["reason"].text()).collect();
    assert_eq!(reasons, ["SharingUnavailable"], "{status:#}");
    until_nothing_is_left(&job, &image, nodes());
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn killing_the_manager_changes_nothing() {
    local_only!();
    let registry = SlowRegistry::open(FAST);
    let image = layered(&registry.name("share/headless:1"), &layers::<4>(17));
    registry.trickle_after(30 * MIB);
    let job = start_job("share-headless", json!({"pull": [image], "parallelism": 2}));
    until_all_pull(&job, 2);
    let endpoints =
        || pods_of(&job.uid).into_iter().map(|mut pod| pod["metadata"]["annotations"]["stowage.dev/manager"].take());
    let old = endpoints().next().unwrap();
    kill_manager();
    eventually("the workers to be told of the new manager", || endpoints().all(|endpoint| endpoint != old));
    let before = job.get()["status"]["pulling"].take();
    job.until("them to report to it", |job| {
        job["status"]["pulling"].items().len() == 2 && job["status"]["pulling"] != before
    });
    registry.go_on();
    let status = ends(&job, "Completed");
    assert_landed(&image, nodes());
    assert_copies(&registry, 68, 1.0..1.3);
    assert!(status["warnings"].is_null(), "{status:#}");
}

#[test]
fn a_worker_that_only_serves_gives_its_slot_to_another_job() {
    local_only!();
    let _values = helm_values(json!({"maxTasksPerNode": 1, "maxNodes": 1, "share": {"minSize": "4Mi"}}));
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/yielding:1"), &layers::<1>(5));
    let (job, server) = super::faults::paused_after_one_node("share-yielding", &registry, &image);
    let other =
        |node: &str| drop(complete("share-next", json!({"pull": [sample("share/next:1")], "nodeNames": [node]})));
    other(node(2));
    assert_eq!(pods_of(&job.uid)[0]["status"]["phase"], "Running");
    other(server["spec"]["nodeName"].text());
    until_nothing_is_left(&job, &image, nodes());
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn with_a_wrong_content_store_a_job_takes_one_copy_and_doctor_names_the_setting() {
    local_only!();
    let values = helm_values(json!({"containerdRoot": "/var/lib/elsewhere", "share": {"minSize": "4Mi"}}));
    let registry = SlowRegistry::open(Some(8 * MIB));
    let image = layered(&registry.name("share/elsewhere:1"), &layers::<1>(24));
    let job = start_job("share-elsewhere", json!({"pull": [image]}));
    ends(&job, "Completed");
    assert_landed(&image, nodes());
    assert_copies(&registry, 24, 1.0..1.1);
    until_nothing_is_left(&job, &image, nodes());
    let report = tenant::stowage(&["doctor"]).unwrap_err();
    assert_says(&report, &["ContentStoreNotFound", "containerd's root is /var/lib/containerd", "containerdRoot"]);

    let annotate = |root: Value| {
        let patch = json!({"metadata": {"annotations": {"stowage.dev/containerd-root": root}}});
        nodes().iter().for_each(|node| drop(node_object(node).patch(patch.clone())));
    };
    let annotated = (annotate(json!("/var/lib/containerd")), undo(move || annotate(Value::Null)));
    assert_says(&tenant::stowage(&["doctor"]).unwrap(), &["works on all 3 nodes"]);
    drop((annotated, values));
}

#[test]
fn a_node_with_room_for_one_pod_gets_a_teams_image() {
    local_only!();
    let _node = add_node(8, &["CLUSTER_NODE_PODS=1"]);
    let (team, image) = (tenant::Tenant::new("share-one-slot"), sample("share/one-slot:1"));
    until_true(
        &team.pull("app", json!({"images": [image], "nodeSelector": {"kubernetes.io/hostname": "node8"}})),
        "Ready",
    );
    assert!(has("node8", &image));
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_layer_may_take_longer_than_containerd_waits_for_progress() {
    local_only!();
    let _nodes = [4, 5, 6].map(|number| add_node(number, &["CLUSTER_NODE_PULL_PATIENCE=10s"]));
    let (registry, all) = (SlowRegistry::per_connection(5 * MIB / 2), ["node4", "node5", "node6"]);
    let image = layered(&registry.name("share/patience:1"), &layers::<1>(100));
    let job = start_job("share-patience", json!({"pull": [image], "nodeNames": all, "retries": 0}));
    ends(&job, "Completed");
    assert_landed(&image, &all);
    assert_copies(&registry, 100, 1.0..1.1);
    until_nothing_is_left(&job, &image, &all);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn killing_containerd_under_a_teams_pull_leaves_no_lease() {
    local_only!();
    let (team, registry) = (tenant::Tenant::new("share-crash"), SlowRegistry::open(FAST));
    let image = layered(&registry.name("share/crash:1"), &layers::<1>(70));
    registry.trickle_after(8 * MIB);
    let pull = team.pull("app", json!({"images": [image], "successPercent": 100}));
    registry.until_trickling();
    nodes().iter().for_each(|node| drop(cluster(&["crash", &format!("{node}-containerd")])));
    registry.go_on();
    until_true(&pull, "Ready");
    for node in nodes() {
        eventually("the leases to go", || !ctr(node, &["leases", "list", "--quiet"]).contains("stowage"));
    }
}
