//! Nodes that take layers from each other. Tests that run side by side have a `share.minSize` of 4Mi.

mod alone;
mod copies;
mod faults;
mod files;
mod pins;
mod pods;

use crate::support::*;

/// Slow enough that a worker hears from the manager before its own pull has got far, even on a busy machine.
const RATE: Option<u64> = Some(2 * MIB);

fn layers<const N: usize>(mebibytes: u64) -> [Layer; N] {
    [(); N].map(|()| Layer::of(mebibytes))
}

/// The runtime checks each layer that it unpacks against the config, whose digest is the image's ID.
#[track_caller]
fn assert_landed(image: &str, nodes: &[impl AsRef<str>]) {
    let id = image_manifest(image)["config"]["digest"].take();
    for node in nodes.iter().map(AsRef::as_ref) {
        assert!(has(node, image) && has(node, id.text()), "{node} lacks {image}");
    }
}

/// Waits until the job's workers have gone, and have left no lease or partial download.
#[track_caller]
fn until_nothing_is_left(job: &Object, image: &str, nodes: &[impl AsRef<str>]) {
    let traces: Vec<_> = digests(&image_manifest(image)).into_iter().chain([job.uid.clone()]).collect();
    eventually("the workers to exit", || pods_of(&job.uid).iter().all(|pod| pod["status"]["phase"] != "Running"));
    for node in nodes.iter().map(AsRef::as_ref) {
        until(&format!("{node} to be clean"), || {
            let left = ctr(node, &["leases", "list", "--quiet"]) + &ctr(node, &["content", "active"]);
            if traces.iter().any(|trace| left.contains(trace)) { Err(left) } else { Ok(()) }
        });
    }
}

/// A pod that has its node's kubelet pull an image, which need not have a program.
fn pulling_pod(namespace: &str, node: &str, image: &str) -> Object {
    let containers = json!([{"name": "main", "image": image, "command": ["/none"]}]);
    let spec = json!({"nodeName": node, "restartPolicy": "Never", "containers": containers});
    create(manifest_of("v1", "Pod", namespace, &format!("pulling-{}", fastrand::u32(..)), spec))
}
