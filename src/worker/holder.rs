//! A holder's worker: it offers to a job's nodes the layers that its own node has had since before the job.

use std::collections::BTreeSet;

use tonic::Status;

use super::containerd::{Containerd, NodeStore};
use super::cri::Runtime;
use super::fetch::Peers;
use super::log::say;
use super::messages::Image;
use super::session::Session;
use crate::image::Name;
use crate::protocol::{Fault, ImageToPull, LARGEST_DOCUMENT, Layer, Offer, PullTask, Reason, size};
use crate::worker::store::{self, Store};

/// How many other images of a repository have their layers offered too.
const OTHER_VERSIONS: usize = 8;

/// Returns whether there is anything to serve.
pub async fn offer(runtime: &Runtime, task: &PullTask, session: &Session<'_>) -> Result<bool, Fault> {
    let cannot_serve = |cause: String| Fault::new(Reason::SharingUnavailable, cause);
    let peers = session.peers.ok_or_else(|| cannot_serve(session.problem().unwrap_or_default()))?;
    let (containerd, images) = (&peers.store.containerd, runtime.images().await?);
    let failed = |status: Status| runtime.unreachable(&status);
    // It lasts until the worker exits, so that a removal does not cut a transfer short.
    let lease = containerd.leases.open(task.lease_prefix.clone(), true).await.map_err(failed)?;
    let limits = match peers.channel.terms.is_for_team {
        true => Some(TeamLimits::new(containerd, task, &images).await.map_err(failed)?),
        false => None,
    };
    let mut has_any = false;
    for wanted in &task.images {
        let offer = offer_of(runtime, containerd, wanted).await.map_err(failed)?;
        let mut layers = offer.as_ref().map(|offer| offer.layers.clone()).unwrap_or_default();
        if limits.is_none() {
            layers.extend(other_versions(containerd, wanted, &images).await.map_err(failed)?);
        }
        let held = held(&peers.store, &lease.id, layers, limits.as_ref()).await.map_err(failed)?;
        if !held.is_empty() {
            say(&format!("Serving {} of {}", size(store::compressed_bytes(&held)), wanted.image));
            serve(peers, wanted.index, &held, offer).await.map_err(cannot_serve)?;
            has_any = true;
        }
    }
    Ok(has_any)
}

/// The image that has the order's digest, or else the name.
async fn offer_of(runtime: &Runtime, containerd: &Containerd, wanted: &ImageToPull) -> Result<Option<Offer>, Status> {
    let name = wanted.digest.as_ref().map_or(wanted.image.to_string(), |digest| wanted.image.at_digest(digest));
    let Ok(Some(found)) = runtime.image(&name).await else { return Ok(None) };
    let Some(image) = containerd.image_named(&name, &found.image.id).await? else { return Ok(None) };
    let is_local = containerd.was_pulled(image.id()).await? == Some(false);
    let layers = containerd.content.layers(&image.manifest).await?;
    Ok(layers.map(|layers| Offer { documents: image.documents, layers, is_local }))
}

async fn other_versions(containerd: &Containerd, wanted: &ImageToPull, images: &[Image]) -> Result<Vec<Layer>, Status> {
    let repository = wanted.image.name().repository();
    let is_version = |image: &&Image| {
        image.repo_tags.iter().chain(&image.repo_digests).any(|name| Name::split(name).repository() == repository)
    };
    let (mut layers, mut count) = (Vec::new(), 0);
    for image in images.iter().filter(is_version) {
        if count < OTHER_VERSIONS && containerd.holding(&image.id).await?.held.is_some() {
            layers.extend(containerd.layers_of(&image.id).await?);
            count += 1;
        }
    }
    Ok(layers)
}

/// A team's manifest can name any layer, and a pull takes one that is on the node without asking the registry.
struct TeamLimits {
    /// The repositories of the team's images.
    sources: BTreeSet<String>,
    /// The layers of the images that came from no registry. Such a pull would be their only known source.
    imported: BTreeSet<String>,
}

impl TeamLimits {
    async fn new(containerd: &Containerd, task: &PullTask, images: &[Image]) -> Result<Self, Status> {
        let mut imported = BTreeSet::new();
        for image in images {
            if containerd.was_pulled(&image.id).await? == Some(false) {
                imported.extend(containerd.layers_of(&image.id).await?.into_iter().map(|layer| layer.digest));
            }
        }
        Ok(Self { sources: task.images.iter().map(|wanted| wanted.image.name().source()).collect(), imported })
    }

    fn allow(&self, layer: &Layer, blob: &store::Blob) -> bool {
        !blob.sources.is_empty() && blob.sources.is_subset(&self.sources) && !self.imported.contains(&layer.digest)
    }
}

async fn held(
    store: &NodeStore,
    lease: &str,
    layers: Vec<Layer>,
    limits: Option<&TeamLimits>,
) -> Result<Vec<Layer>, Status> {
    let mut held = Vec::new();
    for layer in layers {
        if store.blob(&layer.digest).await?.is_some_and(|blob| limits.is_none_or(|it| it.allow(&layer, &blob))) {
            store.hold(lease, &layer.digest).await?;
            held.push(layer);
        }
    }
    Ok(held)
}

/// An image's documents are served beside its layers, for a node that has to copy it.
async fn serve(
    peers: &Peers<'_, NodeStore>,
    index: usize,
    layers: &[Layer],
    offer: Option<Offer>,
) -> Result<(), String> {
    let offer = offer.filter(|offer| offer.documents.iter().all(|it| it.size <= LARGEST_DOCUMENT));
    let documents = offer.iter().flat_map(|offer| &offer.documents).map(Layer::from);
    peers.offer(index, &layers.iter().cloned().chain(documents).collect::<Vec<_>>()).await?;
    peers.channel.shared.change_quietly(|state, _| state.report.offers.extend(offer.map(|offer| (index, offer))));
    Ok(())
}
