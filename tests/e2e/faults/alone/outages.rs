//! Parts of the cluster fail in the middle of a job.

use crate::local_only;
use crate::support::*;

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn a_job_outlives_its_runtime_its_api_server_and_one_of_its_nodes() {
    local_only!();
    let (gate, doomed) = (Gate::shut(), add_node(7, &[]));
    let image = gate.sample("outage/app:1");
    let job = start_job("outages", json!({"pull": [image], "nodeNames": [node(2), node(3), "node7"], "retries": 5}));
    gate.until_pulls_wait(3);
    cluster(&["crash", &format!("{}-containerd", node(2))]);
    drop(doomed);
    gate.until_pulls_wait(4);
    cluster(&["crash", "apiserver"]);
    gate.open();
    let status = ends(&job, "Completed");
    assert_eq!(
        (&status["succeeded"], status["skips"][0]["reason"].text(), holders(&image)),
        (&json!(2), "NodeGone", vec![2, 3])
    );
    until_manager_settles();
    // Later tests need the controller manager's watches to be back.
    job.delete("Background");
    eventually("the job's pods to be collected", || pods_of(&job.uid).is_empty());
}

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn a_full_disk_fails_a_pull_and_disk_pressure_skips_a_removal() {
    local_only!();
    let _node = add_node(8, &["CLUSTER_NODE_DISK=400M"]);
    let pull = |name, image: &str| {
        ends(&start_job(name, json!({"pull": [image], "nodeNames": ["node8"], "retries": 0})), "Failed")
    };
    assert_eq!(pull("too-large", &sample_at(&reference("disk/large:1"), 220))["failures"][0]["reason"], "DiskFull");
    let _ = attempt(CLUSTER, &["on_node", "node8", "dd", "if=/dev/zero", "of=/var/lib/ballast", "bs=1M"], "");
    cluster(&["on_node", "node8", "truncate", "--size=-30M", "/var/lib/ballast"]);
    node_object("node8").until("disk pressure", |node| node.condition("DiskPressure")["status"] == "True");
    assert_eq!(
        complete("pressed", json!({"remove": ["*"], "nodeNames": ["node8"]}))["skips"][0]["reason"],
        "DiskPressure"
    );
    assert_eq!(pull("pressed-pull", &sample("disk/small:1"))["failures"][0]["reason"], "DiskPressure");
}
