//! ImageInventory: what one node holds.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Object, is_default};

/// Layers are kept for other nodes only while the image disk is under this level, since the kubelet cannot free those
/// of an image that is in use.
pub const KEPT_LAYERS_PERCENT: u32 = 70;

/// An ImageInventory as the caches hold it. [`ImageInventoryResource`] is the full type.
pub type ImageInventory = Object<Option<()>, InventoryStatus>;

/// An ImageInventory has no spec.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(group = "stowage.dev", version = "v1alpha1", kind = "ImageInventory", root = "ImageInventoryResource")]
#[kube(status = "InventoryStatus", category = "stowage", no_spec, schema = "disabled", derive = "PartialEq")]
#[kube(printcolumn(name = "Images", type_ = "integer", json_path = ".status.imageCount"))]
#[kube(printcolumn(name = "Disk%", type_ = "integer", json_path = ".status.disk.usedPercent"))]
#[kube(printcolumn(name = "Observed", type_ = "date", json_path = ".status.observedTime"))]
#[kube(printcolumn(name = "Job", type_ = "string", json_path = ".status.job"))]
pub struct NoSpec {}

/// The node's images as the last job on it found them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InventoryStatus {
    /// When the node was last looked at.
    pub observed_time: Timestamp,
    /// The ImageJob that looked.
    pub job: String,
    /// How many images the node has. `images` may list fewer.
    pub image_count: u64,
    /// The filesystem that holds the images, as the kernel reports it.
    pub disk: Option<Disk>,
    /// Set if the node's runtime cannot pin images.
    #[serde(skip_serializing_if = "is_default")]
    pub cannot_pin: bool,
    /// Set if the node's runtime drops compressed layers once it has unpacked them, or is not containerd.
    #[serde(skip_serializing_if = "is_default")]
    pub discards_layers: bool,
    /// The folder in which the node's containerd keeps its data. Workers serve layers from there.
    #[serde(skip_serializing_if = "is_default")]
    pub containerd_root: Option<String>,
    /// The NodeImagePolicies whose workers may have set pins that `images` does not show yet.
    #[serde(skip_serializing_if = "is_default")]
    pub pending_pins: Vec<String>,
    /// Up to 1,000 images, largest first.
    pub images: Vec<InventoryImage>,
    /// The latest 100 removals by Stowage, newest first.
    pub removals: Vec<Removal>,
    /// The latest 50 images that went without Stowage removing them, newest first. The usual cause is the kubelet's
    /// own image collection.
    #[serde(skip_serializing_if = "is_default")]
    pub losses: Vec<Loss>,
}

/// The size and usage of the filesystem that holds a node's images.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Disk {
    /// Its size.
    pub capacity_bytes: u64,
    /// What is not available, whether images or anything else hold it.
    pub used_bytes: u64,
    /// `usedBytes` as a share of `capacityBytes`, rounded up.
    pub used_percent: u32,
}

impl Disk {
    pub fn new(used_bytes: u64, capacity_bytes: u64) -> Self {
        let percent = (u128::from(used_bytes) * 100).div_ceil(capacity_bytes.max(1).into());
        Self { capacity_bytes, used_bytes, used_percent: u32::try_from(percent).unwrap_or(u32::MAX) }
    }
}

/// One image on a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(description = "")]
pub struct InventoryImage {
    /// The image's ID.
    pub id: String,
    /// Its tags and digests.
    #[serde(skip_serializing_if = "is_default")]
    pub names: Vec<String>,
    /// Up to four names that it was pulled by and that the runtime does not list, such as a tag written beside a
    /// digest. Whatever protects such a name protects the image.
    #[serde(skip_serializing_if = "is_default")]
    pub pulled_as: Vec<String>,
    /// Its size as the runtime reports it. Layers that images share count in each, so sizes do not add up to disk use.
    pub bytes: u64,
    /// Whether a container, running or exited, or a sandbox used it.
    pub in_use: bool,
    /// Whether it is pinned, so that the kubelet does not collect it.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned: bool,
    /// The NodeImagePolicies that pin it.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned_by: Vec<String>,
    /// How many of its compressed layers the node has, and could serve: `All` or `Some`. It is left out if there are
    /// none, and for all but the 100 largest images.
    #[serde(skip_serializing_if = "is_default")]
    pub layers: Option<HeldLayers>,
    /// Whether it was copied from other nodes, and the registry has yet to confirm its name to this one.
    #[serde(skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
    /// When Stowage first saw it on this node, or last had to pull it.
    pub first_seen: Timestamp,
    /// When Stowage last saw it in use.
    pub last_used: Option<Timestamp>,
}

/// How many of an image's compressed layers a node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HeldLayers {
    All,
    Some,
}

/// An image that Stowage removed from a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(description = "")]
pub struct Removal {
    /// The image's full name, or its ID if it had none.
    pub image: String,
    /// The image's ID.
    pub id: String,
    /// Its size as the runtime reported it.
    pub bytes: u64,
    /// When it was removed.
    pub time: Timestamp,
    /// The ImageJob that removed it.
    pub job: String,
    /// Why: the pattern that matched, and what a scanner found.
    pub reason: String,
}

/// An image that left a node without Stowage removing it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Loss {
    /// The image's ID.
    pub id: String,
    /// Up to four of its tags and digests.
    #[serde(skip_serializing_if = "is_default")]
    pub names: Vec<String>,
    /// Its size as the runtime reported it.
    pub bytes: u64,
    /// When it was last seen on the node.
    pub last_seen: Timestamp,
    /// When it was found to be gone.
    pub time: Timestamp,
}
