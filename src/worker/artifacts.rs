//! OCI artifacts that share an image ID.
//!
//! An ID is the digest of a config. An image's config lists its layers, so one ID means one content. But ORAS gives
//! every artifact the config `{}`, so CRI lists unrelated artifacts as one image, and would remove them together.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Status;

use super::containerd::Containerd;
use super::cri::Runtime;
use crate::image::StoredImage;
use crate::protocol::Fault;

/// Whether what CRI lists as one image may be several artifacts.
pub async fn is_several(runtime: &Runtime, image: &StoredImage) -> Result<bool, Fault> {
    // One that was imported, and not pulled, is listed with no digest.
    if image.tags.len() < 2 && image.bare_digests().collect::<BTreeSet<_>>().len() < 2 {
        return Ok(false);
    }
    Ok(runtime.image(&image.id).await?.is_some_and(|found| found.is_artifact))
}

/// One entry for each manifest, with its own names and size. `None` if containerd cannot account for every name.
pub async fn split(containerd: &Containerd, all: &StoredImage) -> Option<Vec<StoredImage>> {
    let mut by_manifest = BTreeMap::<String, StoredImage>::new();
    for name in all.names() {
        let artifact = by_manifest.entry(containerd.target_of(name).await.ok()??).or_default();
        if name.contains('@') { &mut artifact.digests } else { &mut artifact.tags }.push(name.to_owned());
    }
    for (digest, artifact) in &mut by_manifest {
        artifact.id.clone_from(&all.id);
        artifact.bytes = containerd.manifest_with_config(digest, &all.id).await.ok()?.unwrap_or_default().bytes();
    }
    Some(by_manifest.into_values().collect())
}

/// Removes one entry of [`split`].
pub async fn remove(containerd: &Containerd, artifact: &StoredImage) -> Result<(), Status> {
    let manifest = containerd.target_of(artifact.title()).await?;
    // The ID's record points at the artifact that was pulled last, and would keep its layers.
    if manifest.is_some() && containerd.target_of(&artifact.id).await? == manifest {
        containerd.delete_name(&artifact.id).await?;
    }
    for name in artifact.names() {
        containerd.delete_name(name).await?;
    }
    Ok(())
}
