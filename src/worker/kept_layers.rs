//! Keeps an image's layers for nodes that come later, for as long as the disk has room to spare.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::sleep;

use super::containerd::LayerHolding;
use super::cri::Runtime;
use super::log::say;
use crate::image::{Reference, StoredImage};
use crate::protocol::{DiskLimit, HeldLayers, KEPT_LAYERS_PERCENT, PullTask};

/// Besides those whose layers Stowage keeps, this many of a node's largest images are looked at.
const MOST_IMAGES: usize = 100;
const AT_ONCE: usize = 8;
const DISK_POLL: Duration = Duration::from_millis(200);

/// How much can be written before the disk is too full to keep layers. It is 0 if the disk cannot be measured.
pub fn room(runtime: &Runtime, limit: Option<DiskLimit>) -> u64 {
    let limits = DiskLimit::new(KEPT_LAYERS_PERCENT).into_iter().chain(limit);
    runtime.disk().and_then(|disk| limits.map(|limit| limit.room(&disk)).min()).unwrap_or(0)
}

pub fn is_to_keep(task: &PullTask, image: &StoredImage) -> bool {
    task.min_kept_bytes.is_some_and(|least| image.bytes >= least)
}

/// For an image that has landed, while a lease still holds its layers.
pub async fn keep(runtime: &Runtime, task: &PullTask, name: &Reference) {
    let Some(containerd) = runtime.containerd.as_ref().filter(|_| task.min_kept_bytes.is_some()) else { return };
    let Ok(Some(found)) = runtime.image(name.as_str()).await else { return };
    if !is_to_keep(task, &found.image) || room(runtime, task.max_disk_percent) == 0 {
        return;
    }
    match containerd.keep_layers(&found.image.id).await {
        Ok(true) => say(&format!("Keeping the layers of {name}")),
        Ok(false) => {}
        Err(status) => say(&format!("cannot keep the layers of {name}: {}", status.message())),
    }
}

/// Returns whether there were any. No image is refused for room while there are.
pub async fn drop_all(runtime: &Runtime) -> bool {
    let Some(containerd) = &runtime.containerd else { return false };
    let has_dropped = containerd.drop_kept_layers().await.unwrap_or(false);
    if has_dropped {
        say("Dropped the layers that were kept for other nodes, since the disk needs the room");
    }
    has_dropped
}

fn is_too_full(runtime: &Runtime) -> bool {
    runtime.disk().is_some_and(|disk| disk.used_percent > KEPT_LAYERS_PERCENT)
}

pub async fn drop_if_too_full(runtime: &Runtime) {
    if is_too_full(runtime) {
        drop_all(runtime).await;
    }
}

/// Runs beside a pull, so that they are gone well before the disk guard would stop that.
pub async fn drop_whenever_too_full(runtime: &Runtime) -> Infallible {
    let mut was_too_full = is_too_full(runtime);
    loop {
        sleep(DISK_POLL).await;
        let is_too_full = is_too_full(runtime);
        if !std::mem::replace(&mut was_too_full, is_too_full) && is_too_full {
            drop_all(runtime).await;
        }
    }
}

/// By ID, the images of which the node has layers; and whether its runtime discards layers.
pub async fn list(runtime: &Runtime, images: &[StoredImage]) -> (BTreeMap<String, HeldLayers>, bool) {
    let Some(containerd) = &runtime.containerd else { return (BTreeMap::new(), true) };
    let mut largest: Vec<_> = images.iter().collect();
    largest.sort_by_key(|image| std::cmp::Reverse(image.bytes));
    let mut ids = containerd.kept_images().await.unwrap_or_default();
    ids.extend(largest.into_iter().take(MOST_IMAGES).map(|image| image.id.clone()));
    let look = async |id: String| {
        let holding = containerd.holding(&id).await.unwrap_or_default();
        (id, holding)
    };
    let found: Vec<(String, LayerHolding)> =
        futures::stream::iter(ids).map(look).buffer_unordered(AT_ONCE).collect().await;
    let discards = found.iter().any(|(_, holding)| holding.is_discarded);
    (found.into_iter().filter_map(|(id, holding)| Some((id, holding.held?))).collect(), discards)
}
