//! Nodes that discard layers, and that come and go; and teams in an outage, which takes a value of the chart.

use jiff::Timestamp;

use super::*;
use crate::local_only;
use crate::support::tenant::Tenant;

const DISCARDS: &str = "CLUSTER_DISCARD_LAYERS=true";
const TAINT: &str = "stowage.dev/warming";

fn holders_among<'a>(nodes: &[&'a str], image: &str) -> Vec<&'a str> {
    let layers = digests(&image_manifest(image));
    nodes.iter().copied().filter(|node| blobs_on(node, &layers) == layers).collect()
}

#[test]
fn a_pod_runs_on_a_new_node_while_the_registry_is_down_and_a_drained_holder_is_replaced() {
    local_only!();
    let _values = helm_values(json!({"startupTaint": {"enabled": true}, "share": {"copies": 1}}));
    let registry = SlowRegistry::open(None);
    let image = runnable(&registry.name("held/joining:1"), &[Layer::of(2), Layer::of(2)]);
    let _old = join_pool(7, "held", &[], &[DISCARDS]);
    let spec = json!({"pull": [image], "nodeSelector": {"pool": "held"}, "startupTaint": TAINT, "ifRegistryFails": "CopyFromNodes"});
    let policy = policy("held-joining", spec);
    until_copies(&policy, 1);

    registry.fail(Some(Failure::RefusesConnections));
    let containers = json!([{"name": "main", "image": image}]);
    let spec = json!({"nodeSelector": {"kubernetes.io/hostname": "node8"}, "terminationGracePeriodSeconds": 0, "containers": containers});
    let pod = create(manifest_of("v1", "Pod", "default", "held-joining", spec));
    let _new = join_pool(8, "held", &[TAINT], &[DISCARDS]);
    let container =
        pod.until("it to run", |pod| pod["status"]["phase"] == "Running")["status"]["containerStatuses"][0].take();
    assert!(container["imageID"].text().ends_with(&digest_on("node7", &image).unwrap()), "{container:#}");
    let time = |value: &Value| value.text().parse::<Timestamp>().unwrap().as_second();
    let ready = time(&node_object("node8").get().condition("Ready")["lastTransitionTime"]);
    report(&format!(
        "The pod ran {} s after its node was Ready",
        time(&container["state"]["running"]["startedAt"]) - ready
    ));
    eventually("one node to keep the layers", || holders_among(&["node7", "node8"], &image) == ["node7"]);

    kubectl(&["cordon", "node7"]);
    eventually("the other node to take the layers", || inventory_entry("node8", &image)["layers"] == "All");
    until_copies(&policy, 1);
    assert_eq!(holders_among(&["node8"], &image), ["node8"]);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_holder_that_is_deleted_half_way_costs_only_time_and_the_copies_are_restored() {
    local_only!();
    let _values = helm_values(json!({"share": {"minSize": "4Mi"}}));
    let registry = SlowRegistry::open(None);
    let image = layered(&registry.name("held/leaving:1"), &[Layer::of(20), Layer::of(20)]);
    let first = join_pool(5, "held", &[], &[DISCARDS]);
    let _others = [6, 7].map(|number| join_pool(number, "held", &[], &[DISCARDS]));
    let spec = json!({"pull": [image], "nodeSelector": {"pool": "held"}, "ifRegistryFails": "CopyFromNodes"});
    let policy = policy("held-leaving", spec);
    until_ready(&policy, 3);
    until_copies(&policy, 2);
    eventually("the two oldest to keep the layers", || {
        holders_among(&["node5", "node6", "node7"], &image) == ["node5", "node6"]
    });

    // A layer whose file is a pipe stops in the middle of the image.
    let layers = digests(&image_manifest(&image));
    let blob = layers[1].replace("sha256:", "/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256/");
    cluster(&["on_node", "node5", "sh", "-c", &format!("rm {blob}; mkfifo {blob}")]);
    registry.take_copies(1);
    registry.fail(UNAVAILABLE);
    let _new = join_pool(8, "held", &[], &[DISCARDS]);
    eventually("the new node to ask for it", || ctr("node8", &["content", "active"]).contains(&layers[1]));
    drop(first);
    eventually("the new node to have the image", || has("node8", &image));
    policy.until("two copies on three nodes", |it| {
        it["status"]["desired"] == 3 && it["status"]["ready"] == 3 && it["status"]["copies"] == 2
    });
    assert_copies(&registry, 40, 0.0..0.01);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn kept_layers_go_with_their_image_and_before_an_image_is_refused_and_a_full_node_keeps_none() {
    local_only!();
    let _values = helm_values(json!({"share": {"minSize": "4Mi"}}));
    let _node = add_node(8, &[DISCARDS, "CLUSTER_NODE_DISK=600M", "CLUSTER_NODE_IMAGE_AGE=1s"]);
    let registry = SlowRegistry::open(None);
    let image = layered(&registry.name("held/kept:1"), &[Layer::of(100)]);
    let is_kept = || holders_among(&["node8"], &image) == ["node8"];
    let on_node = |name: &str, mut spec: Value| {
        spec["nodeNames"] = json!(["node8"]);
        complete(name, spec)
    };
    let keep = |name| on_node(name, json!({"pull": [image], "keepLayersOn": ["node8"]}));
    let remove = |name| on_node(name, json!({"remove": [registry.name("held/*")], "keepReferenced": false}));
    let empty_disk = || cluster(&["on_node", "node8", "rm", "/var/lib/ballast"]);

    keep("held-kept");
    assert_eq!(inventory_entry("node8", &image)["layers"], "All");
    remove("held-kept-remove");
    until_no_trace("node8", &image);

    // The other image fits only in the room that the kept layers take. Most of that is left for the guard's margin.
    keep("held-kept-again");
    fill_disk("node8", 66);
    assert!(is_kept());
    let other = layered(&registry.name("held/other:1"), &[Layer::of(52)]);
    assert_eq!(images_with(&on_node("held-other", json!({"pull": [other]})), "Pulled"), [other.as_str()]);
    assert!(!is_kept() && has("node8", &image));
    empty_disk();
    remove("held-other-remove");

    keep("held-kept-once-more");
    fill_disk("node8", 74);
    on_node("held-look", json!({"remove": ["none"]}));
    assert!(!is_kept() && inventory_entry("node8", &image)["layers"].is_null());
    empty_disk();
    remove("held-look-remove");

    keep("held-kept-last");
    fill_disk("node8", 90);
    eventually("the kubelet to remove the image", || !has("node8", &image));
    until_no_trace("node8", &image);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_team_copies_only_what_the_registry_has_confirmed_to_it() {
    local_only!();
    let _values = helm_values(
        json!({"imagePull": {"enabled": true, "ifRegistryFails": "CopyFromNodes"}, "share": {"minSize": "4Mi"}}),
    );
    let (registry, team, rival) =
        (SlowRegistry::cloud(Some(4 * MIB)), Tenant::new("held-copier"), Tenant::new("held-rival"));
    let image = runnable(&registry.name("held/team-outage:1"), &[Layer::of(8)]);
    let _first = label(node(2), "held-copier", "true");
    let _secret = pull_secret("held-copier", "own", PASSWORD);
    let spec =
        json!({"images": [image], "nodeSelector": {"held-copier": "true"}, "imagePullSecrets": [{"name": "own"}]});
    let pull = team.pull("app", spec);
    let digest = until_copies(&pull, 1)["status"]["resolved"][0]["digest"].take();

    let until_failed = |pull: &Object, words: &str| {
        drop(pull.until("a failure", |it| it["status"]["failures"].to_string().contains(words)))
    };
    registry.fail(UNAVAILABLE);
    let by_digest = image.replace(":1", &format!("@{}", digest.text()));
    let on_third = json!({"kubernetes.io/hostname": node(3)});
    let attempts = [("tag", &image), ("digest", &by_digest)]
        .map(|(name, image)| rival.pull(name, json!({"images": [image], "nodeSelector": on_third})));
    for attempt in &attempts {
        until_failed(attempt, "503");
        assert!(!attempt.get()["status"].to_string().contains(node(2)));
    }
    until_no_trace(node(3), &image);
    drop(attempts);

    // Some registries answer a wrong Secret with 404.
    registry.fail(Some(Failure::Status("404 Not Found")));
    let _second = label(node(3), "held-copier", "true");
    until_failed(&pull, "not found");
    until_no_trace(node(3), &image);

    registry.fail(UNAVAILABLE);
    until_ready(&pull, 2);
    pull.until_event(&["Warning Copied", "503"]);
    assert_eq!(image_id_in_pod(node(3), &image), by_digest);
    registry.fail(None);
    eventually("the name to be confirmed", || inventory_entry(node(3), &image)["unconfirmed"].is_null());
}
