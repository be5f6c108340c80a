//! A policy's pins.

use super::*;
use crate::{local_only, skip_unless};

const PIN: &str = "io.cri-containerd.pinned=pinned";

fn id_of(image: &str) -> String {
    image_manifest(image)["config"]["digest"].text().to_owned()
}

fn labels(node: &str, id: &str) -> String {
    ctr(node, &["images", "list", &format!("name=={id}")])
}

fn is_pinned(node: &str, id: &str) -> bool {
    labels(node, id).contains(PIN)
}

fn inventory_entry(node: &str, id: &str) -> Value {
    let inventory = Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node).get();
    inventory["status"]["images"].items().iter().find(|image| image["id"] == id).cloned().unwrap_or_default()
}

fn until_pinned(policy: &Object) {
    policy.until("its images to be pinned", |policy| {
        let pinned = policy.condition("Pinned");
        pinned["status"] == "True" && pinned["observedGeneration"] == policy["metadata"]["generation"]
    });
}

fn can_pin() -> bool {
    env("CLUSTER_CONTAINERD") != "1.6"
}

#[test]
fn a_pin_follows_the_list_the_tag_and_the_selector_and_leaves_others_pins_alone() {
    local_only!();
    skip_unless!(can_pin(), "containerd 1.6.20 cannot pin");
    let (node, [moving, dropped, theirs]) =
        (node(2), ["moving", "dropped", "theirs"].map(|it| sample(&format!("pins/{it}:1"))));
    let [old_id, dropped_id, their_id] = [&moving, &dropped, &theirs].map(|image| id_of(image));
    complete("pins-before", json!({"pull": [theirs], "nodeNames": [node]}));
    ctr(node, &["images", "label", &their_id, PIN]);
    let selected = label(node, "pins", "yes");
    let spec = json!({"pull": [moving, dropped, theirs], "pin": true, "imagePullPolicy": "Always", "nodeSelector": {"pins": "yes"}});
    let (first, second) = (
        policy("pins-first", spec),
        policy("pins-second", json!({"pull": [dropped], "pin": true, "nodeNames": [node]})),
    );
    [&first, &second].into_iter().for_each(until_pinned);
    let entry = inventory_entry(node, &dropped_id);
    assert_eq!((&entry["pinned"], &entry["pinnedBy"]), (&json!(true), &json!(["pins-first", "pins-second"])));

    let new_id = id_of(&sample_at(&moving, 0));
    first.patch(json!({"spec": {"pull": [moving, theirs]}}));
    until_pinned(&first);
    assert_eq!([&old_id, &new_id, &dropped_id].map(|id| is_pinned(node, id)), [false, true, true]);

    second.patch(json!({"spec": {"pin": false}}));
    drop(selected);
    for id in [&new_id, &dropped_id, &their_id] {
        eventually("the pins to go", || !labels(node, id).contains("stowage.dev/"));
    }
    assert_eq!([&new_id, &dropped_id, &their_id].map(|id| is_pinned(node, id)), [false, false, true]);

    // A node that has the images already gets its pins without waiting for a refresh.
    let _selected = label(node, "pins", "yes");
    eventually("the pin to come back", || is_pinned(node, &new_id));
}

mod alone {
    use super::*;

    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn a_pinned_image_survives_the_kubelets_collection_and_is_unpinned_after_its_policy_has_gone_unseen() {
        local_only!();
        skip_unless!(can_pin(), "containerd 1.6.20 cannot pin");
        const NODE: &str = "node8";
        let _node = add_node(8, &["CLUSTER_NODE_DISK=600M", "CLUSTER_NODE_IMAGE_AGE=1s"]);
        let (pinned, plain) = (sample_at("cloud.test/pins/kept:1", 0), sample("pins/plain:1"));
        let policy = policy("pins-kept", json!({"pull": [pinned], "pin": true, "nodeNames": [NODE]}));
        until_pinned(&policy);
        complete("pins-plain", json!({"pull": [plain], "nodeNames": [NODE]}));
        // The containers through which the kubelet pulled would keep the image too.
        kubectl(&["-n", NAMESPACE, "delete", "pods", "--field-selector", &format!("spec.nodeName={NODE}")]);
        eventually("the containers to go", || ctr(NODE, &["containers", "list", "--quiet"]).is_empty());

        fill_disk(NODE, 92);
        eventually("the kubelet to collect images", || !has(NODE, &plain));
        cluster(&["on_node", NODE, "rm", "/var/lib/ballast"]);
        node_object(NODE).until("the pressure to end", |node| node.condition("DiskPressure")["status"] == "False");
        assert!(has(NODE, &pinned));

        let (stopped, id) = (stop_manager(), id_of(&pinned));
        policy.delete("Background");
        policy.until_gone();
        assert!(is_pinned(NODE, &id));
        drop(stopped);
        eventually("the inventory to show no pin", || inventory_entry(NODE, &id)["pinned"].is_null());
        assert!(!is_pinned(NODE, &id) && has(NODE, &pinned));
    }

    #[test]
    fn a_policy_says_where_the_runtime_cannot_pin() {
        local_only!();
        crate::skip_unless!(has_containerd("1.6"), "containerd 1.6 is not installed");
        let _node = add_node(8, &["CLUSTER_CONTAINERD=1.6"]);
        let policy = policy("pins-old", json!({"pull": [sample("pins/old:1")], "pin": true, "nodeNames": ["node8"]}));
        let seen = policy.until("it to be ready", |policy| policy.condition("Ready")["status"] == "True");
        let pinned = seen.condition("Pinned");
        assert!(pinned["reason"] == "CannotPin" && pinned["message"].text().contains("node8"), "{pinned}");
    }

    #[test]
    fn a_pin_goes_with_a_policy_that_is_deleted_before_the_pin_is_recorded() {
        local_only!();
        skip_unless!(can_pin(), "containerd 1.6.20 cannot pin");
        let gate = Gate::shut();
        let image = gate.sample("pins/unrecorded:1");
        let id = id_of(&image);
        let pinning = policy("pins-unrecorded", json!({"pull": [image], "pin": true, "nodeNames": [node(2)]}));
        gate.until_pulls_wait(1);
        let stopped = stop_manager();
        gate.open();
        eventually("the worker to pin the image", || is_pinned(node(2), &id));
        drop(pinning);
        let workers = || list("v1", "Pod", NAMESPACE, "labelSelector=stowage.dev/role=worker").into_iter();
        eventually("the worker to go with its policy", || {
            !workers().any(|pod| pod["metadata"]["name"].text().starts_with("pins-unrecorded"))
        });
        drop(stopped);
        eventually("the pin to go", || !is_pinned(node(2), &id));
    }
}
