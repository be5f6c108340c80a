//! Tests that add nodes, break them, or change the chart's values.

use super::*;
use crate::local_only;

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_node_that_joins_gets_the_image_and_one_that_is_too_full_for_teams_fails_no_release() {
    local_only!();
    let _values = helm_values(json!({"imagePull": {"maxDiskPercent": 50}}));
    let (team, images) =
        (Tenant::new("joining"), ["joining/app:1", "joining/app:2"].map(|it| sample_at(&reference(it), 8)));
    let pull = team.pull("app", json!({"images": [images[0]], "successPercent": 75}));
    until_true(&pull, "Ready");
    let _node = add_node(8, &["CLUSTER_NODE_DISK=1G"]);
    pull.until("the new node", |it| it["status"]["ready"] == 4);
    assert!(has("node8", &images[0]));

    // The last helper's copy of the binary may still be on the disk, and goes.
    fill_disk("node8", 70);
    pull.patch(json!({"spec": {"images": [images[1]]}}));
    assert_says(until_true(&pull, "Ready")["message"].text(), &["3 of 4 nodes", "node8", "DiskFull"]);
    assert!(!has("node8", &images[1]));
    complete("joining", json!({"pull": [images[1]], "nodeNames": ["node8"]}));
}

#[test]
fn doctor_names_the_fix_for_a_wrong_socket_a_full_node_and_a_namespace_that_forbids_workers() {
    local_only!();
    assert_says(&stowage(&["doctor"]).unwrap(), &["works on all 3 nodes"]);

    let enforce = |level: Value| {
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        Object::named("v1", "Namespace", "", NAMESPACE).patch(json!({"metadata": {"labels": labels}}))
    };
    let relaxed = (enforce(json!("baseline")), undo(move || drop(enforce(Value::Null))));
    assert_says(&stowage(&["doctor"]).unwrap_err(), &["PodRefused", "kubectl label namespace stowage-system"]);
    drop(relaxed);

    let annotate = |socket: Value| {
        node_object(node(2)).patch(json!({"metadata": {"annotations": {"stowage.dev/runtime-socket": socket}}}))
    };
    let _annotated = (annotate(json!("/run/absent.sock")), undo(move || drop(annotate(Value::Null))));
    let _node = add_node(8, &["CLUSTER_NODE_DISK=1G"]);
    complete("doctor-image", json!({"remove": ["none"], "nodeNames": ["node8"]}));
    fill_disk("node8", 84);
    let report = stowage(&["doctor"]).unwrap_err();
    assert_says(&report, &["node2: RuntimeUnreachable", "stowage.dev/runtime-socket=PATH"]);
    assert_says(&report, &["node8: DiskFull", "maxDiskPercent", "2 problems"]);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_flood_of_image_pulls_lets_another_team_go_first_and_goes_with_its_namespace() {
    let (flood, other) = (Tenant::new("flood"), Tenant::new("flood-other"));
    let [image, wanted] = ["flood/app:1", "flood/other:1"].map(sample);
    let manifest = |n| manifest_of(IMAGE_PULLS, "ImagePull", "flood", &format!("pull-{n}"), json!({"images": [image]}));
    let pulls: Vec<_> = (0..200).map(|number| create(manifest(number))).collect();
    until_true(&pulls[0], "Ready");

    other.stowage(&["pull", &wanted, "--wait"]).unwrap();
    let all = list(IMAGE_PULLS, "ImagePull", "flood", "");
    let done = all.iter().filter(|it| it.condition("Ready")["status"] == "True").count();
    assert!(done < 20, "the other team waited for {done} pulls");
    assert_says(pulls[199].get().condition("Ready")["message"].text(), &["Waiting for other ImagePulls"]);

    flood.namespace.delete("Background");
    flood.namespace.until_gone();
    eventually("its jobs and workers to go", || {
        jobs_of("flood").is_empty() && list("v1", "Pod", NAMESPACE, "labelSelector=stowage.dev/team=flood").is_empty()
    });
}

#[test]
fn with_the_charts_default_a_team_gains_nothing() {
    let (team, image) = (Tenant::new("unasked"), sample("unasked/app:1"));
    let _values = helm_values(json!({"imagePull": {"enabled": false}}));
    eventually("the permission to go", || team.kubectl(&["auth", "can-i", "create", "imagepulls"]).is_err());
    assert_says(&team.stowage(&["pull", &image]).unwrap_err(), &["imagePull.enabled=true"]);
    assert_says(&stowage(&["-n", "unasked", "pull", &image, "--wait"]).unwrap_err(), &["imagePull.enabled=true"]);
    assert!(holders(&image).is_empty());
}
