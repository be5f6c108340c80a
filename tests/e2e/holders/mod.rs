//! Nodes that take an image from those that had it before. Tests that run side by side have a `share.minSize` of 4Mi.

mod alone;
mod feeding;
mod outages;

use crate::support::*;

const UNAVAILABLE: Option<Failure> = Some(Failure::Status("503 Service Unavailable"));

/// Once this is called, the registry gives manifests at once and would take minutes over a layer.
fn serve_only_manifests(registry: &SlowRegistry) {
    registry.take_copies(1);
    registry.trickle_after(0);
}

fn until_ready(object: &Object, nodes: u64) -> Value {
    object.until(&format!("{nodes} nodes to be ready"), |it| it["status"]["ready"] == nodes)
}

fn until_copies(object: &Object, copies: u64) -> Value {
    object.until(&format!("{copies} copies"), |it| it["status"]["copies"] == copies)
}

/// The image's entry in the node's inventory, or null.
fn inventory_entry(node: &str, image: &str) -> Value {
    let inventory = Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node).get();
    let mut images = inventory["status"]["images"].items().iter();
    images.find(|entry| entry["names"].items().contains(&json!(image))).cloned().unwrap_or_default()
}

/// Waits until the node has no name, layer or download of the image.
#[track_caller]
fn until_no_trace(node: &str, image: &str) {
    let manifest = image_manifest(image);
    let (layers, id) = (digests(&manifest), manifest["config"]["digest"].text());
    assert!(!has(node, image) && !has(node, id), "{node} has {image}");
    eventually("what was fed to be freed", || {
        let downloads = ctr(node, &["content", "active"]);
        blobs_on(node, &layers).is_empty() && !layers.iter().any(|layer| downloads.contains(layer))
    });
}

/// Runs a pod that cannot pull, and returns its `imageID`.
fn image_id_in_pod(node: &str, image: &str) -> String {
    let pod = run_pod(&format!("held-{}", fastrand::u32(..)), node, image, "Never");
    pod.get()["status"]["containerStatuses"][0]["imageID"].text().to_owned()
}
