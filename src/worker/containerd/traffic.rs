//! Tells from what a node has where an image's new layers came from, whoever pulled them.

use jiff::Timestamp;
use tonic::Status;

use super::client::{Containerd, SNAPSHOT_LABEL};
use super::content::FROM_PEER_LABEL;
use crate::protocol::Traffic;

/// On a snapshot whose layer has been counted, so that no other job counts it too.
const COUNTED_LABEL: &str = "stowage.dev/counted";
/// A smaller layer is not worth the write.
const LEAST_MARKED_BYTES: u64 = 64 << 10;

impl Containerd {
    /// Counts the layers of an image that were unpacked `since` then, and that nobody has counted.
    pub async fn count_new_layers(&self, id: &str, since: Timestamp) -> Result<Traffic, Status> {
        let mut traffic = Traffic::default();
        let labels = self.content.blob(id).await?.map(|config| config.labels).unwrap_or_default();
        let top =
            labels.iter().find_map(|(label, top)| Some((self.snapshots(label.strip_prefix(SNAPSHOT_LABEL)?), top)));
        let Some((snapshots, top)) = top else { return Ok(traffic) };
        let if_new = async |chain_id: &str| {
            let found = snapshots.info(chain_id).await?;
            Ok::<_, Status>(found.filter(|it| Timestamp::from(it.created_at.unwrap_or_default()) >= since))
        };
        // Most images that a worker looks at are old.
        if if_new(top).await?.is_none() {
            return Ok(traffic);
        }
        let (mut layers, mut seen) = (self.layers_of(id).await?, Vec::new());
        while let Some(layer) = layers.pop() {
            let Some(snapshot) = if_new(&layer.chain_id).await? else { break };
            if snapshot.labels.contains_key(COUNTED_LABEL) {
                continue;
            }
            if layer.size >= LEAST_MARKED_BYTES {
                snapshots.label(&layer.chain_id, COUNTED_LABEL).await?;
            }
            // A worker's lease holds what it was fed, so a layer that is gone came from the registry.
            match self.content.blob(&layer.digest).await? {
                _ if seen.contains(&layer.digest) => {}
                Some(blob) if Timestamp::from(blob.created_at.unwrap_or_default()) < since => {}
                Some(blob) if blob.labels.contains_key(FROM_PEER_LABEL) => traffic.bytes_from_peers += layer.size,
                _ => traffic.bytes_from_registry += layer.size,
            }
            seen.push(layer.digest);
        }
        Ok(traffic)
    }
}
