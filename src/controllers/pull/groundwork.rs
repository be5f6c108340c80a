//! The two jobs that download nothing of the workload's, and that let later pulls share. Pure.

use jiff::Timestamp;

use super::demand::Demand;
use super::view::View;
use crate::api::{Pulling, Resolved};
use crate::image::{Fingerprint, Reference};
use crate::nodes::{InventorySummary, Listing, Node};
use crate::tenants::{AppPod, ImageOfPod, NodeProgress, RequestedJob};

/// Whether a worker would have to be downloaded there first. A kubelet that pulls serially would queue that behind the
/// very download that the worker is to share.
pub fn lacks_own_image(view: &View<'_>, node: &Node, now: Timestamp) -> bool {
    let own = Fingerprint::of(&view.settings.image);
    let is_shown_by = |inventory: &InventorySummary| match inventory.has(own) {
        true => inventory.listing(node, own, now) != Listing::Missing,
        // One of this manager's workers has been there, so a webhook must have renamed the image.
        false => inventory.observed >= view.settings.started,
    };
    !node.images.contains(&own) && !InventorySummary::even_if_empty(view.inventories, node).is_some_and(is_shown_by)
}

/// A holder on which one of the workload's pods runs, with the names by digest of its images that are not `resolved`.
///
/// That a pod runs an image does not show that the registry would give it to this namespace, so a helper has to ask.
/// By its digest, that downloads nothing even if the tag has moved.
pub fn digests_to_confirm<'a>(
    view: &View<'a>,
    demand: &Demand<'a>,
    resolved: &[Resolved],
) -> Option<(&'a Node, Vec<Reference>)> {
    let pulling = Pulling { if_registry_fails: view.settings.image_pull_if_registry_fails, ..Pulling::default() };
    let min_bytes = view.settings.min_kept_bytes(&pulling)?;
    let on_node_of = |pod: &AppPod| {
        let node = *demand.choice.nodes.iter().find(|node| Some(node.name.as_str()) == pod.node())?;
        let by_digest = |image: &Reference| {
            let ImageOfPod::Pulled { digest: Some(digest) } = pod.image(image.fingerprint())? else { return None };
            may_be_holder(view, node, Fingerprint::of(&image.at_digest(digest)), min_bytes).then_some(())?;
            if image.can_move() { format!("{image}@{digest}").parse().ok() } else { Some(image.clone()) }
        };
        let open = demand.images.iter().filter(|image| Resolved::digest_of(resolved, image).is_none());
        Some((node, open.filter_map(by_digest).collect::<Vec<_>>())).filter(|(_, images)| !images.is_empty())
    };
    demand.rollout.pods_with_images().find_map(on_node_of)
}

/// For an image that a pod runs on the node. Neither its inventory nor its status may show that yet.
fn may_be_holder(view: &View<'_>, node: &Node, image: Fingerprint, min_bytes: u64) -> bool {
    let inventory = InventorySummary::of(view.inventories, node);
    let bytes = inventory.and_then(|inventory| inventory.size_of(image)).or(node.listed_bytes(image));
    let has_layers =
        |it: &InventorySummary| if it.has(image) { it.layers_of(image).is_some() } else { !it.discards_layers };
    bytes.is_none_or(|bytes| bytes >= min_bytes) && inventory.is_none_or(has_layers)
}

/// What such a job has had confirmed.
pub fn confirmed_digests(view: &View<'_>, demand: &Demand<'_>, job: &RequestedJob<'_>) -> Vec<Resolved> {
    let node = job.spec.nodes.node_names.first().and_then(|name| view.nodes.get(name));
    if node.is_none_or(|node| job.progress_on(node) != Some(NodeProgress::Ready)) {
        return Vec::new();
    }
    let answer = |asked: &Reference| {
        let (tag, digest) = asked.as_str().split_once('@')?;
        let image = demand.images.iter().find(|image| *image == asked || image.as_str() == tag)?;
        Some(Resolved { image: image.to_string(), digest: digest.to_owned() })
    };
    job.spec.pulling.pull.iter().filter_map(answer).collect()
}
