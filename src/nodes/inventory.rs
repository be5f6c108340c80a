//! The little of an ImageInventory that the manager keeps in memory.

use jiff::Timestamp;
use serde::Deserialize;

use super::Node;
use crate::api::{ImageInventory, Store};
use crate::image::Fingerprint;

/// An ImageInventory as the cache holds it, with a hash in place of each name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "ImageInventory")]
pub struct InventorySummary {
    pub node: Box<str>,
    pub node_uid: Box<str>,
    pub observed: Timestamp,
    pub disk_percent: Option<u32>,
    pub images: Box<[Fingerprint]>,
    /// The size of each of `images`, in MiB.
    pub mebibytes: Box<[u32]>,
    /// Whether any image has a `pulledAs`, which a removal must then read.
    pub has_unlisted_names: bool,
    /// Newest first.
    pub losses: Box<[LostImage]>,
    pub pins: Box<[Pin]>,
    pub cannot_pin: bool,
}

/// One policy's pin on one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Pin {
    pub policy: Box<str>,
    pub names: Box<[Fingerprint]>,
}

/// The name of an image that left a node without Stowage removing it. Times are Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LostImage {
    pub name: Fingerprint,
    pub last_seen: i64,
    pub found_missing: i64,
}

impl InventorySummary {
    /// Not that of an earlier node of the same name, nor one that is yet to be filled in.
    pub fn of<'a>(all: &'a Store<Self>, node: &Node) -> Option<&'a Self> {
        let inventory = all.get(&node.name)?;
        (*inventory.node_uid == node.uid && inventory.observed != Timestamp::default()).then_some(inventory)
    }

    pub fn has(&self, image: Fingerprint) -> bool {
        self.images.binary_search(&image).is_ok()
    }

    /// The size that an image has on the first node that holds it, rounded down.
    pub fn size_anywhere(all: &Store<Self>, image: Fingerprint) -> Option<u64> {
        let size = |inventory: &Self| inventory.mebibytes.get(inventory.images.binary_search(&image).ok()?).copied();
        all.values().find_map(|inventory| size(inventory)).map(|mebibytes| u64::from(mebibytes) << 20)
    }
}

impl From<ImageInventory> for InventorySummary {
    fn from(ImageInventory { metadata, status, .. }: ImageInventory) -> Self {
        let (mut images, mut pins) = (Vec::new(), Vec::new());
        for image in &status.images {
            let names = || image.names.iter().chain(&image.pulled_as).map(|name| Fingerprint::of(name));
            pins.extend(
                image.pinned_by.iter().map(|policy| Pin { policy: policy.as_str().into(), names: names().collect() }),
            );
            let mebibytes = u32::try_from(image.bytes >> 20).unwrap_or(u32::MAX);
            images.extend(names().map(|name| (name, mebibytes)));
        }
        images.sort_unstable();
        let mut losses = Vec::new();
        for loss in &status.losses {
            let (last_seen, found_missing) = (loss.last_seen.as_second(), loss.time.as_second());
            losses.extend(loss.names.iter().map(|name| LostImage {
                name: Fingerprint::of(name),
                last_seen,
                found_missing,
            }));
        }
        Self {
            losses: losses.into(),
            pins: pins.into(),
            cannot_pin: status.cannot_pin,
            node_uid: metadata.controller().map_or("", |node| &node.uid).into(),
            node: metadata.name.into(),
            observed: status.observed_time,
            disk_percent: status.disk.map(|disk| disk.used_percent),
            mebibytes: images.iter().map(|(_, mebibytes)| *mebibytes).collect(),
            images: images.iter().map(|(name, _)| *name).collect(),
            has_unlisted_names: status.images.iter().any(|image| !image.pulled_as.is_empty()),
        }
    }
}
