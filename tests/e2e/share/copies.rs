//! How often the registry serves an image.

use super::*;
use crate::local_only;

#[test]
fn three_nodes_take_one_copy_and_show_their_progress() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/one:1"), &layers::<4>(4));
    registry.trickle_after(MIB);
    let job = start_job("share-one", json!({"pull": [image]}));
    let rows = until_all_pull(&job, 3);
    assert!(
        rows.iter().all(|row| row["image"] == image && row["bytesTotal"].as_u64().unwrap() / MIB == 16),
        "{rows:?}"
    );
    let done = |job: &Value| job["status"]["pulling"].items().iter().filter_map(|it| it["bytesDone"].as_u64()).max();
    let first = done(&job.get());
    job.until("the bytes to grow", |job| done(job) > first);
    let table = kubectl(&["get", "imagejob", &job.name, "-o", "wide"]);
    assert!(table.contains("PULLING") && table.contains("/48.0Mi"), "{table}");

    registry.go_on();
    let status = ends(&job, "Completed");
    assert_landed(&image, nodes());
    assert_copies(&registry, 16, 1.0..1.3);
    assert_eq!(status["bytesFromPeers"].as_u64().unwrap() / MIB, 32, "{status:#}");
    assert!(status["pulling"].is_null() && status["warnings"].is_null(), "{status:#}");
    assert!(!manager_page("metrics").contains("stowage_peer_bytes_total 0\n"));
    until_nothing_is_left(&job, &image, nodes());
}

#[test]
fn with_share_false_each_node_takes_its_own() {
    local_only!();
    let registry = SlowRegistry::open(None);
    let image = layered(&registry.name("share/off:1"), &layers::<2>(4));
    let status = complete("share-off", json!({"pull": [image], "share": false}));
    assert!(status["bytesFromPeers"].is_null());
    assert_copies(&registry, 8, 3.0..3.1);
}

#[test]
fn an_image_that_only_the_kubelets_can_pull_is_shared_and_wrong_credentials_still_fail() {
    local_only!();
    let registry = SlowRegistry::cloud(RATE);
    let image = layered(&registry.name("share/cloud:1"), &layers::<2>(6));
    let job = start_job("share-cloud", json!({"pull": [image]}));
    let status = ends(&job, "Completed");
    assert_landed(&image, nodes());
    assert_copies(&registry, 12, 1.0..1.1);
    assert_eq!(status["bytesFromPeers"].as_u64().unwrap() / MIB, 24, "{status:#}");
    until_nothing_is_left(&job, &image, nodes());

    // It is the same repository, and every node has its layers.
    let secret = pull_secret(NAMESPACE, "share-wrong", "wrong");
    let spec = json!({"pull": ["private.test/share/cloud:1"], "imagePullSecrets": [{"name": secret.name}]});
    let status = ends(&start_job("share-wrong", spec), "Failed");
    let reasons: Vec<_> = status["failures"].items().iter().map(|failure| failure["reason"].text()).collect();
    assert_eq!(reasons, ["PullDenied"; 3]);
}

#[test]
fn a_policys_new_version_takes_one_copy_of_what_each_node_lacks_by_either_method() {
    local_only!();
    for method in ["Runtime", "Kubelet"] {
        let (registry, [base, old, new]) = (SlowRegistry::open(Some(4 * MIB)), layers(8));
        let name = format!("share-{}", method.to_lowercase());
        let [old, new] =
            [(1, old), (2, new)].map(|(tag, top)| layered(&registry.name(&format!("{name}:{tag}")), &[base, top]));
        complete(&name, json!({"pull": [old], "nodeNames": [node(1)], "pullMethod": "Runtime"}));
        registry.take_copies(1);

        let spec = json!({"pull": [new], "pullMethod": method});
        let policy = create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", &name, spec));
        policy.until("it to be ready", |policy| policy.condition("Ready")["status"] == "True");
        assert_landed(&new, nodes());
        // Two nodes lack the base too. Without sharing, the three would take 40 MiB.
        assert_copies(&registry, 16, 0.5..1.4);
    }
}

#[test]
fn a_tag_that_moves_during_a_job_leaves_each_node_with_one_whole_version() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/moving:1"), &layers::<2>(4));
    let old = image_manifest(&image);
    registry.trickle_after(0);
    let job = start_job("share-moving", json!({"pull": [image]}));
    until_all_pull(&job, 3);
    let new = image_manifest(&layered(&image, &layers::<2>(4)));
    registry.go_on();
    ends(&job, "Completed");
    until_nothing_is_left(&job, &image, nodes());
    let mut versions = Vec::new();
    for node in nodes() {
        let [has_old, has_new] = [&old, &new].map(|manifest| has(node, manifest["config"]["digest"].text()));
        assert!(has_old != has_new && has(node, &image), "{node}");
        let other = digests(if has_old { &new } else { &old });
        eventually("the other version's layers to go", || blobs_on(node, &other).is_empty());
        versions.push(has_new);
    }
    assert!(versions.contains(&true), "no node asked the registry again");
}

#[test]
fn two_jobs_with_a_layer_in_common_both_finish_and_a_pod_starts_meanwhile() {
    local_only!();
    let (registry, [first, common, a, b]) = (SlowRegistry::open(RATE), [1, 8, 1, 1].map(Layer::of));
    let images = [("a", a), ("b", b)]
        .map(|(name, top)| layered(&registry.name(&format!("share/{name}:1")), &[first, common, top]));
    // The first layer lands, so that workers hold claims on the others.
    registry.trickle_after(6 * MIB);
    let jobs = [0, 1].map(|n| start_job(&format!("share-both-{n}"), json!({"pull": [images[n]]})));
    registry.until_trickling();
    jobs.iter().for_each(|job| drop(until_all_pull(job, 3)));

    // That node's kubelet pulls one image at a time.
    let _pod = run_pod("share-meanwhile", node(1), &sample("share/meanwhile:1"), "IfNotPresent");
    assert!(jobs.iter().all(|job| job.get()["status"]["phase"] == "Running"));
    registry.go_on();
    for (job, image) in jobs.iter().zip(&images) {
        ends(job, "Completed");
        assert_landed(image, nodes());
    }
    jobs.iter().zip(&images).for_each(|(job, image)| until_nothing_is_left(job, image, nodes()));
}
