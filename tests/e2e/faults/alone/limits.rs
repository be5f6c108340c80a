//! The largest node and the largest workload.

use crate::local_only;
use crate::support::stand_in::{is_real, version};
use crate::support::team::*;
use crate::support::*;

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn a_node_with_5000_images_is_listed_and_cleaned() {
    local_only!();
    let _node = add_node(9, &["CLUSTER_NODE_DISK=memory"]);
    let architecture = node_object(node(1)).get()["status"]["nodeInfo"]["architecture"].take();
    let image = |number: usize| {
        let (config, rootfs) =
            (json!({"Labels": {"n": number.to_string()}}), json!({"type": "layers", "diff_ids": []}));
        let config = json!({"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs});
        (reference(&format!("crowd/app:{number}")), config)
    };
    // containerd refuses an archive with more than 10,000 descriptors.
    for first in (0..5000).step_by(1000) {
        import("node9", (first..first + 1000).map(image));
    }
    let ids = || images_on("node9").iter().filter(|name| name.starts_with("sha256:")).count();
    eventually("the runtime to know them all", || ids() >= 5000);

    let (inventory, all) =
        (Object::named("stowage.dev/v1alpha1", "ImageInventory", "", "node9"), reference("crowd/app:*"));
    let dry = complete("crowd-dry", json!({"remove": [all], "nodeNames": ["node9"], "dryRun": true}));
    let listed = inventory.get()["status"].take();
    assert_eq!((images_with(&dry, "WouldRemove").len(), listed["images"].items().len()), (200, 1000));
    assert_eq!(listed["imageCount"], 5002, "with the sandbox image, and Stowage's");

    let keep: Vec<_> = (0..500).map(|number| reference(&format!("crowd/*:{number}"))).collect();
    let job = start_job("crowd", json!({"remove": [all], "keep": keep, "nodeNames": ["node9"]}));
    for left in [4000, 3000, 2000, 1000] {
        eventually("images to go", || ids() <= left);
    }
    ends(&job, "Completed");
    let listed = inventory.get()["status"].take();
    assert_eq!((ids(), &listed["imageCount"], listed["removals"].items().len()), (502, &json!(502), 100));
}

/// The answer to a workload of 18 pod sets, which is the most that Kueue allows, of 100 containers each.
fn answer_to_largest(name: &str, images: &[String]) -> Value {
    let team = Team::new(name, Setup { quota: 18, config: json!({"warmAhead": 0}), ..Setup::default() });
    let container = |number: usize| json!({"name": format!("c{number}"), "image": images[number % images.len()]});
    let template =
        |set: usize| json!({"spec": {"containers": (100 * set..100 * set + 100).map(container).collect::<Value>()}});
    let pod_sets: Value =
        (0..18).map(|set| json!({"name": format!("set{set}"), "count": 1, "template": template(set)})).collect();
    let (metadata, spec) =
        (json!({"name": name, "namespace": name}), json!({"queueName": "default", "podSets": pod_sets}));
    let workload = create(json!({"apiVersion": version(), "kind": "Workload", "metadata": metadata, "spec": spec}));
    if !is_real() {
        // The stand-in serves only Jobs.
        let now = format!("{:.0}", jiff::Timestamp::now());
        let assignments: Value =
            (0..18).map(|set| json!({"name": format!("set{set}"), "flavors": {"pods": name}})).collect();
        let status = json!({
            "conditions": [{"type": "QuotaReserved", "status": "True", "reason": "", "message": "", "lastTransitionTime": now}],
            "admission": {"podSetAssignments": assignments},
            "admissionChecks": [{"name": team.name, "state": "Pending", "message": "", "lastTransitionTime": now}],
        });
        workload.try_patch("/status", &json!({"status": status})).unwrap();
    }
    let answered = workload.until("the answer", |it| it["status"]["admissionChecks"][0]["state"] == "Ready");
    eventually("its helper to go", || pods_of(&workload.uid).is_empty());
    answered.condition(IMAGES_READY).clone()
}

#[test]
fn the_largest_workload_with_too_many_images_passes_at_once_and_says_why() {
    let images: Vec<_> = (0..101).map(|number| reference(&format!("excess/app:{number}"))).collect();
    let condition = answer_to_largest("excess", &images);
    assert_eq!((condition["status"].text(), condition["reason"].text()), ("False", "TooManyImages"));
    assert!(condition["message"].text().starts_with("Not pulled: it names 101 different images, and the limit is 100"));
}

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn the_largest_workload_gets_its_100_images() {
    let images: Vec<_> = (0..100).map(|number| sample(&format!("largest/app:{number}"))).collect();
    assert_eq!(answer_to_largest("largest", &images)["reason"], "ImagesPulled");
    let held = images_on(node(2));
    assert!(images.iter().all(|image| held.contains(image)));
}
