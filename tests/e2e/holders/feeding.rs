//! The registry is up, and serves only manifests.

use super::*;
use crate::support::tenant::Tenant;
use crate::{local_only, skip_unless};

#[test]
fn a_node_takes_an_image_and_a_new_tag_of_its_layers_from_one_that_got_it_through_a_pod() {
    local_only!();
    skip_unless!(env("CLUSTER_DISCARD_LAYERS") == "false", "the nodes discard layers");
    let (registry, layers) = (SlowRegistry::open(None), [Layer::of(6), Layer::of(6)]);
    let [image, new_tag] = [1, 2].map(|tag| runnable(&registry.name(&format!("held/by-pod:{tag}")), &layers));
    let _pod = run_pod("held-by-pod", node(2), &image, "IfNotPresent");
    node_object(node(2)).until("it to list the image", |node| node["status"]["images"].to_string().contains(&image));
    serve_only_manifests(&registry);
    for (name, image, number) in [("held-by-pod", &image, 3), ("held-new-tag", &new_tag, 1)] {
        let status = complete(name, json!({"pull": [image], "nodeNames": [node(number)]}));
        assert!(status["bytesFromPeers"].as_u64() > Some(12 * MIB), "{status:#}");
        assert_eq!((images_with(&status, "Pulled"), status["desired"].as_u64()), (vec![image.clone()], Some(1)));
    }
    assert_eq!(inventory_entry(node(2), &image)["layers"], "All");
    assert_copies(&registry, 12, 0.0..0.2);
}

#[test]
fn a_teams_later_nodes_are_fed_and_so_are_those_of_another_team_that_has_access() {
    local_only!();
    let (registry, team) = (SlowRegistry::cloud(None), Tenant::new("held-team"));
    let image = layered(&registry.name("held/team:1"), &[Layer::of(8)]);
    let _first = label(node(2), "held-team", "true");
    // A kubelet's layers are caught while it downloads them, where the runtime would discard them.
    registry.trickle_after(2 * MIB);
    let pull = team.pull("app", json!({"images": [image], "nodeSelector": {"held-team": "true"}}));
    pull.until("its progress", |pull| pull["status"]["pulling"][0]["bytesTotal"].as_u64() > Some(0));
    registry.go_on();
    until_copies(&pull, 1);

    serve_only_manifests(&registry);
    let _second = label(node(3), "held-team", "true");
    until_copies(&pull, 2);
    assert_copies(&registry, 8, 0.0..0.1);

    // Another team has the same access. A holder asks the registry for it first, and can then feed its other node.
    let other = Tenant::new("held-other-team");
    until_ready(&other.pull("app", json!({"images": [image]})), 3);
    assert_eq!(holders(&image), [1, 2, 3]);
    assert_copies(&registry, 8, 0.0..0.1);
}

#[test]
fn a_tag_that_has_moved_since_the_holder_pulled_it_costs_kubelets_one_download() {
    local_only!();
    let registry = SlowRegistry::open(Some(2 * MIB));
    let image = layered(&registry.name("held/moved:1"), &[Layer::of(5)]);
    complete("held-unmoved", json!({"pull": [image], "nodeNames": [node(1)], "keepLayersOn": [node(1)]}));
    let old = digests(&image_manifest(&image));
    let new_id = image_manifest(&layered(&image, &[Layer::of(10)]))["config"]["digest"].take();
    registry.take_copies(1);
    complete("held-moved", json!({"pull": [image], "nodeNames": [node(2), node(3)], "pullMethod": "Kubelet"}));
    assert_copies(&registry, 10, 1.0..1.3);
    for node in [node(2), node(3)] {
        assert!(has(node, new_id.text()));
        eventually("the old layers to be freed", || blobs_on(node, &old).is_empty());
    }
}
