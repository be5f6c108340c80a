//! Tests that add nodes, stop the manager, or count its writes.

use super::*;
use crate::local_only;

const TAINT: &str = "stowage.dev/warming";

fn has_taint(node: &Value, key: &str) -> bool {
    node["spec"]["taints"].items().iter().any(|taint| taint["key"] == key)
}

fn join(number: usize) -> Undo {
    join_pool(number, "warm", &[TAINT, "other"], &[])
}

#[track_caller]
fn until_lifted(node: &str) -> Value {
    let node = node_object(node).until("the taint to be lifted", |node| !has_taint(node, TAINT));
    assert!(has_taint(&node, "other"));
    node
}

#[test]
fn a_new_node_gets_its_images_and_only_then_loses_its_taint() {
    local_only!();
    let (gate, never) = (Gate::shut(), Gate::shut());
    let image = gate.sample("warm/app:1");
    let spec = |image: &str, timeout: &str| json!({"pull": [image], "nodeSelector": {"pool": "warm"}, "startupTaint": TAINT, "startupTimeout": timeout});
    let warm = policy("warm", spec(&image, "10m"));
    let unpermitted = reaches(&warm, "StartupTaint", "PermissionMissing");
    assert_eq!(
        (unpermitted.condition("Ready")["status"].text(), &unpermitted["status"]["desired"]),
        ("True", &json!(0))
    );
    warm.until_event(&["Warning PermissionMissing", "startupTaint.enabled"]);
    let _values = helm_values(json!({"startupTaint": {"enabled": true}}));

    let _first = join(7);
    reaches(&warm, "StartupTaint", "Permitted");
    gate.until_pulls_wait(1);
    reaches(&warm, "Ready", "NodesPending");
    barrier();
    assert!(has_taint(&node_object("node7").get(), TAINT));
    gate.open();
    until_lifted("node7");
    assert!(has("node7", &image));
    warm.until_event(&["Normal TaintLifted", "node7"]);

    let second = join(8);
    let ready = time(&until_lifted("node8").condition("Ready")["lastTransitionTime"]);
    let took = Timestamp::now().duration_since(ready).as_secs_f64();
    assert!(has("node8", &image) && took < 45.0, "{took} s");
    // Past the harness's capture: the docs quote this figure.
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("Ready to untainted: {took:.1} s\n").as_bytes());
    assert_eq!(jobs_of(&warm, "").last().unwrap()["spec"]["nodeNames"], json!(["node8"]));
    assert!(!entry(&inventory("node8").get(), "images", &image).is_null());
    drop(second);
    inventory("node8").until_gone();

    // `warm` has its images, and still waits for each of these.
    for (name, image, timeout, warning, least) in [
        ("warm-slow", never.sample("warm/slow:1"), "5s", "Warning StartupTimeout", 5),
        ("warm-typo", reference("warm/typo:1"), "10m", "Warning ImageNotFound", 0),
    ] {
        let other = policy(name, spec(&image, timeout));
        let created =
            time(&other.until("a status", |it| it["status"]["desired"] == 1)["metadata"]["creationTimestamp"]);
        node_object("node7").patch(
            json!({"spec": {"taints": ([TAINT, "other"].map(|key| json!({"key": key, "effect": "NoSchedule"})))}}),
        );
        until_lifted("node7");
        assert!(Timestamp::now().duration_since(created).as_secs() >= least && !has("node7", &image));
        other.until_event(&[warning, "node7", &image]);
    }
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_missed_clean_runs_once_and_stops_at_the_target_and_a_filling_disk_does_not_wait() {
    local_only!();
    let (_node, here) = (add_node(9, &["CLUSTER_NODE_DISK=700M"]), "node9");
    // Each takes some 7% of the disk, whether or not the node keeps its packed layers too.
    let mebibytes = if std::env::var("CLUSTER_DISCARD_LAYERS").is_ok_and(|it| it == "true") { 40 } else { 20 };
    let images = [1, 2, 3, 4].map(|n| sample_at(&reference(&format!("disk/app:{n}")), mebibytes));
    let held = || images.each_ref().map(|image| has(here, image));
    complete("disk-pull", json!({"pull": images, "nodeNames": [here]}));
    // containerd discards packed layers in its own time, which may be after the worker has measured the disk.
    ctr(here, &["leases", "create", "--id", "collect"]);
    ctr(here, &["leases", "delete", "--sync", "collect"]);
    complete("disk-settled", json!({"remove": ["none"], "nodeNames": [here]}));
    age(here, &images.iter().map(String::as_str).zip([5, 9, 3, 7]).collect::<Vec<_>>());
    let full = disk_percent(here);
    assert!(inventory(here).get()["status"]["disk"]["usedPercent"].as_u64().unwrap().abs_diff(full) <= 1);

    let schedule = format!("{} * * * *", (Timestamp::now().as_second() / 60 + 30) % 60);
    let clean = json!({"schedule": schedule, "unusedFor": "1h", "targetDiskPercent": full - 10});
    let policy = policy("disk", json!({"nodeNames": [here], "clean": clean}));
    let due = reaches(&policy, "Refreshed", "Completed")["status"]["nextCleanTime"].take();
    assert_eq!(held(), [true; 4]);
    let stopped = stop_manager();
    // As after five hours of downtime.
    policy
        .try_patch("/status", &json!({"status": {"nextCleanTime": time(&due) - SignedDuration::from_hours(5)}}))
        .unwrap();
    drop(stopped);
    assert_eq!(reaches(&policy, "Cleaned", "Completed")["status"]["nextCleanTime"], due);
    assert_eq!((held(), disk_percent(here) <= full - 10), ([true, false, true, false], true));

    // No image is old enough for `unusedFor` now.
    let clean = json!({"unusedFor": "72h", "whenDiskAbovePercent": full - 10, "targetDiskPercent": full - 10});
    policy.patch(json!({"spec": {"refresh": "4s", "clean": clean}}));
    complete("disk-fill", json!({"pull": [images[1]], "nodeNames": [here]}));
    eventually("the longest unused image to go", || !has(here, &images[0]));
    reaches(&policy, "Cleaned", "Completed");
    assert_eq!((held(), jobs_of(&policy, "clean").len()), ([false, true, true, false], 1));

    let clean = json!({"whenDiskAbovePercent": 1, "targetDiskPercent": 1});
    policy.patch(json!({"spec": {"keep": [images[2]], "clean": clean}}));
    reaches(&policy, "Cleaned", "DiskTargetNotMet");
    policy.until_event(&["Warning DiskTargetNotMet", &images[2], "NodeImagePolicy disk protects it"]);
    assert_eq!(held(), [false, false, true, false]);
    policy.patch(json!({"spec": {"refresh": "1h"}}));
    until_at_rest(&policy);
    assert_silent("disk", || {});
}

/// Until its status answers its spec, and it has dealt with the end of its last job.
fn until_at_rest(policy: &Object) {
    policy.until("the policy to rest", |it| {
        let jobs = jobs_of(policy, "");
        let names_one = |job: &Value| it["status"]["conditions"].to_string().contains(job["metadata"]["name"].text());
        let is_relieved =
            it["spec"]["clean"]["whenDiskAbovePercent"].is_null() || it["status"]["progress"]["relieved"].is_string();
        it["status"]["observedGeneration"] == it["metadata"]["generation"]
            && jobs.iter().all(|job| job["status"]["completionTime"].is_string())
            && jobs.last().is_some_and(names_one)
            && is_relieved
    });
    barrier();
}

/// A changed node and another job each make the policy plan again.
fn assert_silent(name: &str, disturb: fn()) {
    let writes =
        || manager_writes().into_iter().filter(|write| write.contains(&format!(" {name}"))).collect::<Vec<_>>();
    let before = writes();
    disturb();
    let _label = label(node(1), "poked", "yes");
    barrier();
    assert_eq!((writes(), before.is_empty()), (before, false));
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_satisfied_policy_writes_nothing_and_makes_no_pod() {
    local_only!();
    let image = sample("calm/app:1");
    let clean = json!({"schedule": "0 0 29 2 *", "remove": ["none"]});
    let policy = policy("calm", json!({"pull": [image], "clean": clean}));
    assert_eq!(
        (reaches(&policy, "Ready", "NodesReady")["status"]["ready"].as_u64(), holders(&image)),
        (Some(3), vec![1, 2, 3])
    );
    until_at_rest(&policy);
    assert_silent("calm", restart_manager);
    let jobs = jobs_of(&policy, "");
    assert_eq!((jobs.len(), pods_of(jobs[0]["metadata"]["uid"].text()).len()), (1, 3));
}
