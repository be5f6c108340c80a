//! Makes an image of blobs and snapshots that are on the node, as the end of a pull does.

use tonic::{Code, Status};

use super::client::{SNAPSHOT_LABEL, StoredDocuments};
use super::kept::RUNTIME_LAYER_LABEL;
use super::store::NodeStore;
use crate::protocol::Layer;
use crate::worker::grpc::{call, request, unless};
use crate::worker::messages::images::images_client::ImagesClient;
use crate::worker::messages::images::{CreateRequest, Descriptor, ImageRecord};

const CONFIG_LABEL: &str = "containerd.io/gc.ref.content.config";
const MANIFEST_LABEL: &str = "containerd.io/gc.ref.content.m.copied";

impl NodeStore {
    /// Has each document keep what it refers to, and the config its snapshots. With `keeps_layers`, the manifest keeps
    /// the compressed layers too.
    pub async fn link(&self, image: &StoredDocuments, layers: &[Layer], keeps_layers: bool) -> Result<(), Status> {
        let content = &self.containerd.content;
        for pair in image.documents.windows(2) {
            let label = if pair[1].digest == image.id() { CONFIG_LABEL } else { MANIFEST_LABEL };
            content.relabel(&pair[0].digest, vec![(label.to_owned(), Some(pair[1].digest.clone()))]).await?;
        }
        let of_layer = |(position, layer): (usize, &Layer)| {
            (format!("{RUNTIME_LAYER_LABEL}{position}"), Some(layer.digest.clone()))
        };
        let labels = layers.iter().enumerate().filter(|_| keeps_layers).map(of_layer);
        content.relabel(image.manifest_digest(), labels.collect()).await?;
        let top =
            layers.last().map(|top| (format!("{SNAPSHOT_LABEL}{}", self.snapshotter()), Some(top.chain_id.clone())));
        content.relabel(image.id(), top.into_iter().collect()).await
    }

    /// CRI never checks an image's snapshots, so this comes last. A name that a pull has written meanwhile stays.
    pub async fn name(&self, name: &str, image: &StoredDocuments) -> Result<(), Status> {
        let target = image.documents.first().map(|it| Descriptor {
            media_type: it.media_type.clone(),
            digest: it.digest.clone(),
            size: it.size,
        });
        // CRI adds its own label, and a record under the image's ID, only to a record that lacks that label.
        let labels = Default::default();
        let create = request(CreateRequest { image: Some(ImageRecord { name: name.to_owned(), labels, target }) });
        unless(Code::AlreadyExists, call(ImagesClient::new(self.containerd.channel.clone()).create(create)).await)
            .map(drop)
    }
}
