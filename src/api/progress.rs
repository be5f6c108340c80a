//! What a running job must remember. It is stored in `status.progress`, so a restart loses nothing.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ImageIndexes, ImageState, ImageStates, Members, Problem, is_default};

/// How far a running job has come through its nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Progress {
    pub members: Members,
    /// Members are taken in name order; this is the last one taken.
    pub cursor: String,
    /// Members beyond the cursor that were taken out of turn, because a startup taint waits for them.
    #[serde(skip_serializing_if = "is_default")]
    pub taken_early: BTreeSet<String>,
    pub tasks: Vec<NodeTask>,
    #[serde(skip_serializing_if = "is_default")]
    pub holders: Holders,
    /// What the registry has answered about the first 20 images that nodes were to copy.
    #[serde(skip_serializing_if = "is_default")]
    pub registry_failures: Vec<Problem>,
    /// Why the first of the tasks that wait for their pod does so. It names no other job or team.
    #[serde(skip_serializing_if = "is_default")]
    pub waiting_cause: Option<String>,
    /// Every distinct image that a node offered for scanning.
    #[serde(skip_serializing_if = "is_default")]
    pub scans: Vec<ScanEntry>,
    /// Set once the scanner has proved unable to run.
    pub scanner_fault: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub rate_limit: Option<RateLimit>,
    /// The kubelet has pulled what the runtime got a 429 for, so that answer is no reason to wait.
    #[serde(skip_serializing_if = "is_default")]
    pub kubelet_has_quota: bool,
    /// Set while none of the job's pull secrets can be used.
    #[serde(skip_serializing_if = "is_default")]
    pub secret_problem: Option<Problem>,
    /// What a worker's token is checked against. Without it, the job has no key, and its workers do not report.
    #[serde(skip_serializing_if = "is_default")]
    pub token_hash: Option<String>,
    /// When `status.pulling` last got new figures.
    #[serde(skip_serializing_if = "is_default")]
    pub pulling_updated: Timestamp,
    /// How many Events tell of attempts that were repeated.
    #[serde(skip_serializing_if = "is_default")]
    pub retry_events: u32,
    /// For a team's job: the positions in `spec.pull` that one node has yet to try alone, in order.
    #[serde(skip_serializing_if = "is_default")]
    pub trials: Vec<usize>,
    /// For a team's job: the position of an image that is missing or denied, which ends the job.
    #[serde(skip_serializing_if = "is_default")]
    pub bad_image: Option<usize>,
    /// For a team's job: the positions in `spec.pull` that a kubelet has given to one of its helpers.
    #[serde(skip_serializing_if = "is_default")]
    pub confirmed: ImageIndexes,
    /// For a team's job: the positions in `spec.pull` about which the registry gave no answer.
    #[serde(skip_serializing_if = "is_default")]
    pub unanswered: ImageIndexes,
    /// Why what was stored cannot be decoded. All else is empty then.
    #[serde(skip)]
    pub damage: Option<String>,
}

impl Progress {
    /// Whether the node is a member whose turn has yet to come. A new node of a member's name is no member.
    pub fn is_untaken(&self, name: &str, uid: &str) -> bool {
        name > self.cursor.as_str() && !self.taken_early.contains(name) && self.members.contains(uid)
    }
}

/// The nodes that had a job's images before it began, and serve their layers to its nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Holders {
    /// Each is at [`Step::Serve`], and none is counted.
    pub tasks: Vec<NodeTask>,
    /// The nodes of those that have ended, in order.
    pub former: Vec<String>,
    /// Until then, no node turns to the registry while any of `tasks` has yet to offer its layers.
    pub awaited_until: Option<Timestamp>,
}

/// A pause of the whole job after a registry has answered 429.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RateLimit {
    /// Positions in `spec.pull` of that registry's images.
    pub images: ImageIndexes,
    /// How often in a row it has refused. Each time counts as an attempt of every node.
    pub refusals: u32,
    pub until: Timestamp,
}

/// A node that has been taken and not yet counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTask {
    pub node: String,
    pub step: Step,
    /// Retries used so far.
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// Counts this node's pods, so that each has a name of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub serial: u32,
    /// The step's pod is not made before this.
    pub due: Timestamp,
    /// Where each image of `spec.pull` stands on this node. The pulling steps follow from it.
    #[serde(skip_serializing_if = "is_default")]
    pub images: ImageStates,
    /// Positions in [`Progress::scans`] that this node could remove.
    #[serde(skip_serializing_if = "is_default")]
    pub candidates: ImageIndexes,
    /// The disk guard has refused or stopped a pull on this node.
    #[serde(skip_serializing_if = "is_default")]
    pub lacked_room: bool,
    /// No worker can run on the node, so the kubelet pulls alone and nothing is measured.
    #[serde(skip_serializing_if = "is_default")]
    pub has_no_worker: bool,
    /// The node has no folder where containerd's content store was expected, so its workers do not mount that.
    #[serde(skip_serializing_if = "is_default")]
    pub lacks_content_store: bool,
    /// The `serial` of a worker that has left images to the kubelet, and runs on to watch and measure that pull.
    #[serde(skip_serializing_if = "is_default")]
    pub companion: Option<u32>,
    /// When the node began to try one image alone.
    #[serde(skip_serializing_if = "is_default")]
    pub trial_began: Option<Timestamp>,
    /// The team's namespace cannot use Stowage's image, so its helper has none.
    #[serde(skip_serializing_if = "is_default")]
    pub is_bare: bool,
}

impl NodeTask {
    /// The positions in `spec.pull` that the present step handles.
    pub fn step_images(&self) -> ImageIndexes {
        self.images.positions(|state| state.step() == Some(self.step))
    }

    /// The positions in `spec.pull` that have failed for good.
    pub fn failed_images(&self) -> ImageIndexes {
        self.images.positions(|state| matches!(state, ImageState::Failed | ImageState::NoRoom))
    }
}

/// A stage of a task. Each has a pod of its own, except for `AwaitRegistry` and `AwaitScans`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    #[default]
    Pull,
    KubeletPull,
    /// Learns the sizes and digests of what the kubelet pulled. The companion does that, if the task has one.
    Measure,
    /// Has no pod: another node is asking the registry about an image that this node has.
    AwaitRegistry,
    /// Lists what could be removed, for the scanner.
    Survey,
    /// Has no pod: other nodes are scanning this node's images.
    AwaitScans,
    Scan,
    Remove,
    Template,
    /// The only step of a holder's task.
    Serve,
}

impl Step {
    /// The step's part of a pod's name. A manager finds its predecessor's pods by it, so it must never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pull => "pull",
            Self::KubeletPull => "kubeletpull",
            Self::Measure => "measure",
            Self::AwaitRegistry => "awaitregistry",
            Self::Survey => "survey",
            Self::AwaitScans => "awaitscans",
            Self::Scan => "scan",
            Self::Remove => "remove",
            Self::Template => "template",
            Self::Serve => "serve",
        }
    }

    /// Whether it belongs to a job's pulls, as opposed to its removal or its PodTemplate.
    pub fn is_pulling(self) -> bool {
        matches!(self, Self::Pull | Self::KubeletPull | Self::Measure | Self::AwaitRegistry)
    }
}

/// One distinct image that a job has to scan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScanEntry {
    /// See [`short_id`].
    pub id: String,
    pub state: ScanState,
}

/// Whether an image has been scanned, and with what result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ScanState {
    Open,
    /// The node that scans it, by a hash of its name.
    Claimed(String),
    Clean,
    Condemned,
    Unscannable,
}

/// The first 128 bits of an image ID: enough that no other image can be made to share them.
pub fn short_id(id: &str) -> &str {
    let hex = id.strip_prefix("sha256:").unwrap_or(id);
    hex.get(..32).unwrap_or(hex)
}
