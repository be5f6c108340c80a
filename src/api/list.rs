//! Eraser's ImageList.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, Object, lenient};

/// An ImageList as the caches hold it. [`ImageListResource`] is the full type.
pub type ImageList = Object<ImageListSpec, Option<ImageListStatus>>;

/// What to remove from every node. Only the list named `imagelist` acts.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "eraser.sh", version = "v1", kind = "ImageList", root = "ImageListResource")]
#[kube(status = "ImageListStatus", category = "stowage", schema = "disabled", derive = "PartialEq")]
#[kube(printcolumn(name = "Success", type_ = "integer", json_path = ".status.success"))]
#[kube(printcolumn(name = "Failed", type_ = "integer", json_path = ".status.failed"))]
#[kube(printcolumn(name = "Skipped", type_ = "integer", json_path = ".status.skipped"))]
#[kube(printcolumn(name = "Last run", type_ = "date", json_path = ".status.timestamp"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct ImageListSpec {
    /// Names, patterns, digests or IDs; `*` alone is every unused image. Each change runs one ImageJob.
    pub images: Vec<String>,
}

/// The result of the last run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["failed", "skipped", "success", "timestamp"]))]
pub struct ImageListStatus {
    /// When it finished.
    #[serde(deserialize_with = "lenient::or_default")]
    pub timestamp: Timestamp,
    /// Nodes on which it succeeded.
    pub success: i64,
    /// Nodes on which it failed.
    pub failed: i64,
    /// Nodes that it left alone.
    pub skipped: i64,
    /// The `metadata.generation` that it ran.
    pub observed_generation: i64,
    /// `Complete`, with the cause of a failure and any entries that were not understood.
    #[serde(deserialize_with = "lenient::or_default")]
    pub conditions: Conditions,
}
