//! Eraser's ImageList.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, Object, lenient};

pub type ImageList = Object<ImageListSpec, Option<ImageListStatus>>;

/// What to remove from every node. Only the list named `imagelist` acts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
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
