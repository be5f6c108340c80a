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
    // containerd writes a download in steps of 1 MiB, which a trickle takes a minute over.
    registry.trickle_after(6 * MIB);
    job.until("the bytes to grow", |job| done(job) > first);
    let table = kubectl(&["get", "imagejob", &job.name, "-o", "wide"]);
    assert!(table.contains("PULLING") && table.contains("/48.0Mi"), "{table}");

    registry.go_on();
    let status = ends(&job, "Completed");
    assert_landed(&image, nodes());
    assert_copies(&registry, 16, 1.0..1.3);
    assert_eq!(status["bytesFromPeers"].as_u64().unwrap() / MIB, 32, "{status:#}");
    assert!(status["pulling"].is_null() && status["warnings"].is_null(), "{status:#}");
    let metrics = manager_page("metrics");
    let from_peers = metrics.lines().find_map(|line| line.strip_prefix("stowage_peer_bytes_total ")).unwrap();
    assert!(from_peers.parse::<u64>().unwrap() >= 32 * MIB);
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
fn a_base_with_two_compressed_forms_is_downloaded_twice_at_most() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let base = crafted::tar("head -c 8M /dev/urandom >base", &[]);
    let images = [("gzip", crafted::Compression::Gzip), ("zstd", crafted::Compression::Zstd)].map(|(name, form)| {
        let layers = [base.clone(), crafted::tar(&format!("echo >{name}"), &[])].map(|tar| crafted::layer(&tar, form));
        crafted::push(&registry.name(&format!("share/{name}-base:1")), &layers)
    });
    let job = start_job("share-forms", json!({"pull": images}));
    let status = ends(&job, "Completed");
    assert_copies(&registry, 8, 1.0..2.1);
    assert!(status["warnings"].is_null(), "{status:#}");
    for image in &images {
        assert_landed(image, nodes());
        until_nothing_is_left(&job, image, nodes());
    }
}
