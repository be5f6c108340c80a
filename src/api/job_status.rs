//! ImageJob's status: Eraser's six fields, and ours.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, NodeSet, Progress, Reason, Traffic, is_default, lenient, migrations, text};
use crate::image::Reference;

/// How far the job has come, and what it did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["desired", "failed", "phase", "skipped", "succeeded"]))]
pub struct ImageJobStatus {
    /// `Running`, then `Completed` or `Failed` for good.
    #[schemars(with = "String")]
    pub phase: Phase,
    /// How many nodes matched at the start. In the end it is the sum of `succeeded`, `failed` and `skipped`.
    pub desired: i64,
    /// Nodes on which all the work was done.
    pub succeeded: i64,
    /// Nodes on which some work could not be done.
    pub failed: i64,
    /// Nodes that were left alone; see `skips`.
    pub skipped: i64,
    /// Nodes that are being worked on. Those that wait for a slot do not count.
    pub active: i64,
    /// When the finished job will be deleted.
    #[serde(deserialize_with = "lenient::or_default")]
    pub delete_after: Option<Timestamp>,
    /// `Progressing`, `Complete` and `Failed`.
    #[serde(deserialize_with = "lenient::or_default")]
    pub conditions: Conditions,
    /// The `metadata.generation` that this status answers.
    pub observed_generation: i64,
    /// When the nodes were chosen.
    #[serde(deserialize_with = "lenient::or_default")]
    pub start_time: Option<Timestamp>,
    /// When the job finished.
    #[serde(deserialize_with = "lenient::or_default")]
    pub completion_time: Option<Timestamp>,
    /// Where the work comes from: `Spec`, or, for a job with none, `PodTemplate` or `DryRun`.
    pub mode: Option<Mode>,
    /// The sizes of the images that were pulled, over all nodes. Shared layers count once for each image.
    pub bytes_pulled: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// The 20 oldest pulls that have been running for over 5 seconds. It is written every 5 seconds at most.
    #[serde(skip_serializing_if = "is_default")]
    pub pulling: Vec<PullRow>,
    /// The sizes of the images that were removed, over all nodes. This is not disk space: shared layers may stay.
    pub bytes_freed: u64,
    /// What happened to which image: up to 200 rows, largest first.
    #[serde(skip_serializing_if = "is_default")]
    pub images: Vec<ImageRow>,
    /// The first 20 failures.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: Vec<Problem>,
    /// The first 20 nodes that were skipped, in whole or for removal alone.
    #[serde(skip_serializing_if = "is_default")]
    pub skips: Vec<Problem>,
    /// The first 20 warnings, such as a disk target that was not met or a pull secret that is missing.
    #[serde(skip_serializing_if = "is_default")]
    pub warnings: Vec<Problem>,
    /// Why the scanner condemned an image, or could not read it: up to 100 images.
    #[serde(skip_serializing_if = "is_default")]
    pub findings: Vec<Finding>,
    /// For a job with `requestedBy`: the nodes that have all its images, as a short hash of each one's UID.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "String")]
    pub ready_nodes: NodeSet,
    /// The same for the nodes that failed only because they had no room for an image or a pod.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "String")]
    pub cold_nodes: NodeSet,
    /// The same for the nodes that got a tag before it moved.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "String")]
    pub outdated_nodes: NodeSet,
    /// The digest that the registry last gave for each of the first 100 images, if it was asked.
    #[serde(skip_serializing_if = "is_default")]
    pub resolved: Vec<Resolved>,
    /// The counts and sizes as `kubectl get` shows them.
    pub summary: Option<Columns>,
    /// The controller's own notes. Their form may change.
    #[schemars(schema_with = "super::schema::opaque")]
    #[serde(deserialize_with = "migrations::job_progress")]
    pub progress: Option<Progress>,
}

impl ImageJobStatus {
    /// The most rows in `images`.
    pub const MAX_ROWS: usize = 200;

    /// The nodes that have been counted. Anyone may have written the counts, so all arithmetic on them saturates.
    pub fn done(&self) -> i64 {
        self.succeeded.saturating_add(self.failed).saturating_add(self.skipped)
    }

    /// The nodes whose turn has yet to come, given how many are in hand.
    pub fn untaken(&self, in_hand: usize) -> i64 {
        self.desired.saturating_sub(self.done()).saturating_sub_unsigned(in_hand as u64)
    }
}

/// Whether a job is running, or how it has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Completed,
    Failed,
    /// Eraser's schema allows any text; only the two above end a job.
    #[default]
    #[serde(other)]
    Running,
}

/// Where a job's work comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Spec,
    PodTemplate,
    DryRun,
}

/// The `reason` of a row for an image that was imported, or built on the node.
pub const FROM_NO_REGISTRY: &str =
    "it came from no registry, so only a pattern that spells out its repository removes it";

/// One outcome of one image, summed over nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct ImageRow {
    /// The image's full name, or its ID if it has none.
    pub image: String,
    /// For a removal, the image's other tags, which go with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub other_tags: Vec<String>,
    /// What happened to it.
    pub outcome: Outcome,
    /// Why it was spared, if it was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// On how many nodes.
    pub nodes: u64,
    /// Its size, added up over those nodes.
    pub bytes: u64,
}

/// The digest that a registry gave for a tag.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct Resolved {
    /// The image's full name.
    #[schemars(length(max = 600))]
    pub image: String,
    /// The digest of its index or manifest.
    #[schemars(length(max = 135))]
    pub digest: String,
}

impl Resolved {
    /// Only this many of a list's first images have one, which keeps a status small.
    pub const MAX: usize = 100;

    pub fn digest_of<'a>(all: &'a [Self], image: &Reference) -> Option<&'a str> {
        all.iter().find(|it| it.image == image.as_str()).map(|it| it.digest.as_str())
    }

    /// Takes this answer into `all`, and returns whether it was news there.
    pub fn replace_in(self, all: &mut Vec<Self>) -> bool {
        let is_news = !all.contains(&self);
        all.retain(|old| old.image != self.image);
        all.push(self);
        all.sort_by(|a, b| a.image.cmp(&b.image));
        is_news
    }
}

/// One pull that is under way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(description = "")]
pub struct PullRow {
    /// The node that pulls.
    pub node: String,
    /// The image's full name.
    pub image: String,
    /// How many of `bytesTotal` have arrived. Unpacking goes on after the last of them.
    pub bytes_done: u64,
    /// The compressed layers that the node lacked. It is 0 until the runtime has the manifest, and on CRI-O.
    pub bytes_total: u64,
}

impl PullRow {
    /// The most rows in a status.
    pub const MAX: usize = 20;

    /// The rows added up for a printer column, such as `1.5Gi/6.0Gi`. It is empty if there are none.
    pub fn column(rows: &[Self]) -> String {
        let sum = |bytes: fn(&Self) -> u64| text::size(rows.iter().map(bytes).fold(0, u64::saturating_add));
        if rows.is_empty() {
            String::new()
        } else {
            format!("{}/{}", sum(|it| it.bytes_done), sum(|it| it.bytes_total))
        }
    }
}

/// What became of an image on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Outcome {
    Pulled,
    Copied,
    Present,
    Removed,
    WouldPull,
    WouldRemove,
    InUse,
    Kept,
    Unscanned,
    Failed,
}

impl Outcome {
    /// Whether the image is new on the node.
    pub fn is_arrival(self) -> bool {
        matches!(self, Self::Pulled | Self::Copied)
    }
}

/// A failure, a skip or a warning on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct Problem {
    /// The node. It is empty for nodes that were deleted before their turn.
    #[serde(default)]
    pub node: String,
    /// The image, if the problem is with one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: String,
    /// The cause, as one word that programs can match.
    #[schemars(with = "String")]
    pub reason: Reason,
    /// The cause, for people.
    pub message: String,
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for subject in [&self.node, &self.image].into_iter().filter(|subject| !subject.is_empty()) {
            write!(f, "{subject}: ")?;
        }
        write!(f, "{}: {}", self.reason, self.message)
    }
}

/// What a scanner found in one image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct Finding {
    /// The image's full name, or its ID if it has none.
    pub image: String,
    /// The image's ID.
    pub id: String,
    /// The gravest vulnerabilities with their packages, or the scanner's error.
    pub message: String,
}

/// The text that `kubectl get` shows, since a printer column cannot format a number.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Columns {
    /// Nodes that succeeded, of `desired`.
    pub nodes: String,
    /// `bytesPulled`, with a unit.
    pub pulled: String,
    /// `bytesFreed`, with a unit.
    pub freed: String,
    /// The bytes of `pulling`, added up: done, of the total.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pulling: String,
    /// `bytesFromPeers`, with a unit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub from_peers: String,
}
