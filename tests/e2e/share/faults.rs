//! Workers that die or lie, jobs that are deleted, and strangers.

use super::*;
use crate::local_only;

/// The pod of the node that downloads from the registry.
fn source_of(job: &Object) -> Value {
    until_all_pull(job, 3);
    pods_of(&job.uid).into_iter().find(|pod| log_of(pod, "worker").contains("Downloading")).unwrap()
}

#[test]
fn killing_the_first_worker_half_way_costs_at_most_a_second_copy() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/killed:1"), &layers::<1>(16));
    registry.trickle_after(8 * MIB);
    let job = start_job("share-killed", json!({"pull": [image]}));
    registry.until_trickling();
    signal(&source_of(&job), "KILL");
    registry.go_on();
    ends(&job, "Completed");
    assert_landed(&image, nodes());
    assert_copies(&registry, 16, 1.0..2.0);
    job.until_event(&["WorkerFailed", "attempt 1 failed"]);
    until_nothing_is_left(&job, &image, nodes());
}

#[test]
fn a_job_that_is_deleted_half_way_leaves_nothing() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/deleted:1"), &[Layer::of(1), Layer::of(15)]);
    registry.trickle_after(8 * MIB);
    let job = start_job("share-deleted", json!({"pull": [image]}));
    job.until("the first layer to be everywhere", |job| {
        job["status"]["pulling"].items().iter().filter(|row| row["bytesDone"].as_u64() > Some(MIB)).count() == 3
    });
    job.delete("Background");
    until_nothing_is_left(&job, &image, nodes());
    let digests = digests(&image_manifest(&image));
    for node in nodes() {
        eventually("the layers to go", || blobs_on(node, &digests).is_empty());
        assert!(!has(node, &image));
    }
    let query = format!("labelSelector=stowage.dev/job-uid={}", job.uid);
    eventually("the key to go", || list("v1", "Secret", NAMESPACE, &query).is_empty());
}

/// A job that is paused after its first node, whose worker serves. Returns the job and that worker's pod.
pub fn paused_after_one_node(name: &str, registry: &SlowRegistry, image: &str) -> (Object, Value) {
    registry.trickle_after(0);
    let job = start_job(name, json!({"pull": [image], "parallelism": 1}));
    until_all_pull(&job, 1);
    let paused = job.patch(json!({"spec": {"parallelism": 0}}));
    job.until("the pause", |job| job["status"]["observedGeneration"] == paused["metadata"]["generation"]);
    registry.go_on();
    job.until("the first node to be counted", |job| job["status"]["succeeded"] == 1);
    let is_serving = |pod: &Value| pod["metadata"]["labels"]["stowage.dev/work"] == "serve";
    let pod = until("its worker to serve", || pods_of(&job.uid).into_iter().find(is_serving).ok_or("none does"));
    (job, pod)
}

#[test]
fn a_layer_that_a_peer_has_corrupted_is_fetched_from_the_registry() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/corrupt:1"), &layers::<1>(8));
    let (job, server) = paused_after_one_node("share-corrupt", &registry, &image);
    let blob = digests(&image_manifest(&image))[0]
        .replace("sha256:", "of=/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256/");
    let node = server["spec"]["nodeName"].text();
    cluster(&["on_node", node, "dd", "if=/dev/zero", &blob, "bs=1k", "seek=4000", "count=1", "conv=notrunc"]);

    job.patch(json!({"spec": {"parallelism": 2}}));
    ends(&job, "Completed");
    assert_landed(&image, nodes());
    assert_copies(&registry, 8, 2.0..2.6);
    assert!(pods_of(&job.uid).iter().any(|pod| log_of(pod, "worker").contains("does not match its digest")));
    until_nothing_is_left(&job, &image, nodes());
}

#[test]
fn a_worker_serves_only_its_jobs_layers_and_only_to_its_jobs_key() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/guarded:1"), &layers::<1>(5));
    let (job, server) = paused_after_one_node("share-guarded", &registry, &image);
    let other_image = sample("share/other:1");
    let other = start_job("share-other", json!({"pull": [other_image], "nodeNames": [server["spec"]["nodeName"]]}));
    ends(&other, "Completed");

    let (own_key, other_key) = (key_of(&job), key_of(&other));
    let get = |key: Option<&tempfile::NamedTempFile>, digest: &str| {
        let url = format!("https://{}:8444/v1/blobs/{digest}", server["status"]["podIP"].text());
        let mut arguments = vec!["-sk", "-o", "/dev/null", "-w", "%{http_code} %{size_download}", &url];
        arguments.extend(key.iter().flat_map(|key| ["--cert", key.path().to_str().unwrap()]));
        attempt("curl", &arguments, "").unwrap_or_else(|refused| refused)
    };
    let (own, foreign) = (image_manifest(&image), image_manifest(&other_image));
    let layer = own["layers"][0]["digest"].text();
    assert_eq!(get(Some(&own_key), layer), format!("200 {}", own["layers"][0]["size"]));
    assert_eq!([get(None, layer), get(Some(&other_key), layer)], ["000 0"; 2]);
    for blob in [&foreign["layers"][0], &foreign["config"], &own["config"]] {
        assert_eq!(get(Some(&own_key), blob["digest"].text()), "404 0");
    }

    // Nor does the manager take a report without the job's token.
    let url = format!("https://{}:8443/v1/reports/{}", manager_pods()[0]["status"]["podIP"].text(), job.name);
    let post = |header: &str| run("curl", &["-sk", "-w", "%{http_code}", "-H", header, "-d", "{}", &url]);
    assert_eq!([post("X: y"), post("Authorization: Bearer guess")], ["401", "410"]);
}
