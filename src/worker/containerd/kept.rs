//! Layers that hang on their image. A label on the manifest keeps each from the garbage collector, so they go with it.

use std::collections::BTreeSet;

use tonic::Status;

use super::client::Containerd;
use crate::protocol::{HeldLayers, LEASE_PREFIX};

/// On a manifest, followed by a layer's position. containerd's own pull sets these, unless it discards layers.
pub const RUNTIME_LAYER_LABEL: &str = "containerd.io/gc.ref.content.l.";
const KEPT_LAYER_LABEL: &str = "containerd.io/gc.ref.content.stowage.";
/// On a manifest that has any of those. Its value is the image's ID.
const KEPT_LABEL: &str = "stowage.dev/keeps-layers-of";

/// What a node has of one image's compressed layers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerHolding {
    /// Those that only a lease holds do not count.
    pub held: Option<HeldLayers>,
    /// Whether the runtime has let go of them.
    pub is_discarded: bool,
}

impl Containerd {
    pub async fn holding(&self, id: &str) -> Result<LayerHolding, Status> {
        let Some(image) = self.image(id).await? else { return Ok(LayerHolding::default()) };
        let labels = self.content.blob(image.manifest_digest()).await?.unwrap_or_default().labels;
        let with = |prefix| labels.iter().filter(move |(label, _)| label.starts_with(prefix)).map(|(_, digest)| digest);
        let referred: BTreeSet<_> = with(RUNTIME_LAYER_LABEL).chain(with(KEPT_LAYER_LABEL)).collect();
        let (layers, mut count) = (&image.manifest.layers, 0);
        for layer in layers.iter().filter(|layer| referred.contains(&layer.digest)) {
            count += usize::from(self.content.blob(&layer.digest).await?.is_some());
        }
        let held = (count > 0).then_some(if count == layers.len() { HeldLayers::All } else { HeldLayers::Some });
        Ok(LayerHolding { held, is_discarded: !layers.is_empty() && with(RUNTIME_LAYER_LABEL).next().is_none() })
    }

    /// Keeps the image's layers that are on the node now, unless the runtime does. Returns whether that is any.
    pub async fn keep_layers(&self, id: &str) -> Result<bool, Status> {
        let Some(image) = self.image(id).await? else { return Ok(false) };
        if !self.holding(id).await?.is_discarded {
            return Ok(false);
        }
        let mut labels = vec![(KEPT_LABEL.to_owned(), Some(id.to_owned()))];
        for (position, layer) in image.manifest.layers.iter().enumerate() {
            let label = (format!("{KEPT_LAYER_LABEL}{position}"), Some(layer.digest.clone()));
            labels.extend(self.content.blob(&layer.digest).await?.map(|_| label));
        }
        let has_any = labels.len() > 1;
        if has_any {
            self.content.relabel(image.manifest_digest(), labels).await?;
        }
        Ok(has_any)
    }

    /// The IDs of the images whose layers are kept.
    pub async fn kept_images(&self) -> Result<BTreeSet<String>, Status> {
        let manifests = self.content.with_label(KEPT_LABEL).await?;
        Ok(manifests.into_iter().filter_map(|mut manifest| manifest.labels.remove(KEPT_LABEL)).collect())
    }

    /// Returns once they have been collected, with whether there were any.
    pub async fn drop_kept_layers(&self) -> Result<bool, Status> {
        let manifests = self.content.with_label(KEPT_LABEL).await?;
        for manifest in &manifests {
            let own =
                manifest.labels.keys().filter(|label| *label == KEPT_LABEL || label.starts_with(KEPT_LAYER_LABEL));
            self.content.relabel(&manifest.digest, own.map(|label| (label.clone(), None)).collect()).await?;
        }
        if !manifests.is_empty() {
            self.leases.collect(&format!("{LEASE_PREFIX}collect-{}", jiff::Timestamp::now().as_nanosecond())).await?;
        }
        Ok(!manifests.is_empty())
    }
}
