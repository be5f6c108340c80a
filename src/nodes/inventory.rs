//! The little of an ImageInventory that the manager keeps in memory.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Deserialize;

use super::Node;
use super::node::CONTAINERD_ROOT;
use crate::api::{Duration, HeldLayers, ImageInventory, InventoryImage, Mark, Store};
use crate::image::{Fingerprint, Name};

/// A kubelet lists its images every 30 s, and updates its Node every 10 s.
const NODE_STATUS_LAG: Duration = Duration::seconds(45);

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
    /// The ID of each of `images`.
    pub ids: Box<[Mark]>,
    /// Whether any image has a `pulledAs`, which a removal must then read.
    pub has_unlisted_names: bool,
    /// Newest first.
    pub losses: Box<[LostImage]>,
    pub pins: Box<[Pin]>,
    pub cannot_pin: bool,
    pub held: Box<[HeldImage]>,
    pub discards_layers: bool,
    /// The IDs of the images that were copied, and that the registry has yet to confirm.
    pub unconfirmed: Box<[Mark]>,
    /// `None` if it is containerd's default, or unknown.
    pub containerd_root: Option<Box<str>>,
}

/// An image of which the node has compressed layers. It is listed once for each of its repositories.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeldImage {
    pub id: Mark,
    /// See [`Name::short_hash_of_repository`].
    pub repository: u32,
    pub mebibytes: u16,
    pub layers: HeldLayers,
}

impl HeldImage {
    fn all_of(image: &InventoryImage) -> Vec<Self> {
        let Some((layers, id)) = image.layers.zip(Mark::of(&image.id)) else { return Vec::new() };
        let mebibytes = u16::try_from(image.bytes >> 20).unwrap_or(u16::MAX);
        let repositories: BTreeSet<_> =
            image.names.iter().map(|name| Name::split(name).short_hash_of_repository()).collect();
        repositories.into_iter().map(|repository| Self { id, repository, mebibytes, layers }).collect()
    }
}

/// What a Node's own status says of an image that its inventory lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    Listed,
    /// It is not listed, but the inventory is so new that the status has until this time to catch up.
    NotYet(Timestamp),
    /// The status has no room for so small an image, or lists none at all.
    Unknown,
    Missing,
}

/// One policy's pin on one image. One that a worker has yet to report has no names.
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
        Self::even_if_empty(all, node).filter(|inventory| inventory.observed != Timestamp::default())
    }

    /// One that is yet to be filled in may have pending pins.
    pub fn even_if_empty<'a>(all: &'a Store<Self>, node: &Node) -> Option<&'a Self> {
        all.get(&node.name).map(|inventory| &**inventory).filter(|inventory| *inventory.node_uid == node.uid)
    }

    pub fn has_pins_of(&self, policy: &str) -> bool {
        self.pins.iter().any(|pin| *pin.policy == *policy)
    }

    /// The ID of the image that has this name.
    pub fn id_of(&self, image: Fingerprint) -> Option<Mark> {
        self.ids.get(self.images.binary_search(&image).ok()?).copied()
    }

    pub fn listing(&self, node: &Node, image: Fingerprint, now: Timestamp) -> Listing {
        let id = self.id_of(image);
        // A Node lists at most five names of an image.
        let is_same = |listed: &Fingerprint| *listed == image || id.is_some() && self.id_of(*listed) == id;
        let caught_up = NODE_STATUS_LAG.after(self.observed);
        if node.images.iter().any(is_same) {
            Listing::Listed
        } else if now < caught_up {
            Listing::NotYet(caught_up)
        } else if node.images.is_empty() || self.size_of(image).unwrap_or(0) < node.smallest_listed_bytes {
            Listing::Unknown
        } else {
            Listing::Missing
        }
    }

    pub fn has(&self, image: Fingerprint) -> bool {
        self.images.binary_search(&image).is_ok()
    }

    /// Whether the Node's own list of images is the later word.
    pub fn is_older_than_node_status(&self, now: Timestamp) -> bool {
        now >= NODE_STATUS_LAG.after(self.observed)
    }

    pub fn layers_of(&self, image: Fingerprint) -> Option<HeldLayers> {
        let id = self.id_of(image)?;
        self.held.iter().find(|held| held.id == id).map(|held| held.layers)
    }

    /// Rounded down.
    pub fn size_of(&self, image: Fingerprint) -> Option<u64> {
        self.mebibytes.get(self.images.binary_search(&image).ok()?).map(|mebibytes| u64::from(*mebibytes) << 20)
    }

    /// The size that an image has on the first node that holds it.
    pub fn size_anywhere(all: &Store<Self>, image: Fingerprint) -> Option<u64> {
        all.values().find_map(|inventory| inventory.size_of(image))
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
            let id = Mark::of(&image.id).unwrap_or_default();
            images.extend(names().map(|name| (name, mebibytes, id)));
        }
        pins.extend(
            status.pending_pins.iter().map(|policy| Pin { policy: policy.as_str().into(), names: Box::default() }),
        );
        images.sort_unstable_by_key(|(name, ..)| *name);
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
            held: status.images.iter().flat_map(HeldImage::all_of).collect(),
            discards_layers: status.discards_layers,
            unconfirmed: status.images.iter().filter(|it| it.unconfirmed).filter_map(|it| Mark::of(&it.id)).collect(),
            containerd_root: status.containerd_root.as_deref().filter(|root| *root != CONTAINERD_ROOT).map(Box::from),
            node_uid: metadata.controller().map_or("", |node| &node.uid).into(),
            node: metadata.name.into(),
            observed: status.observed_time,
            disk_percent: status.disk.map(|disk| disk.used_percent),
            mebibytes: images.iter().map(|(_, mebibytes, _)| *mebibytes).collect(),
            ids: images.iter().map(|(.., id)| *id).collect(),
            images: images.iter().map(|(name, ..)| *name).collect(),
            has_unlisted_names: status.images.iter().any(|image| !image.pulled_as.is_empty()),
        }
    }
}
