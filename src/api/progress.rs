//! What a running job must remember. It is stored in `status.progress`, so a restart loses nothing.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

use super::{ImageIndexes, Members, Problem, is_default, lenient};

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
    #[serde(rename = "flights")]
    pub tasks: Vec<NodeTask>,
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
    /// Why what was stored cannot be decoded. All else is empty then.
    #[serde(skip)]
    pub damage: Option<String>,
}

impl Progress {
    /// Whether the node is a member whose turn has yet to come. A new node of a member's name is no member.
    pub fn is_untaken(&self, name: &str, uid: &str) -> bool {
        name > self.cursor.as_str() && !self.taken_early.contains(name) && self.members.contains(uid)
    }

    pub(super) fn decode_or_note_damage<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Self>, D::Error> {
        Ok(lenient::decode(deserializer)?.unwrap_or_else(|cause| Some(Self { damage: Some(cause), ..Self::default() })))
    }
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
    /// Positions in `spec.pull` that this step handles.
    #[serde(skip_serializing_if = "is_default")]
    pub todo: ImageIndexes,
    /// Positions in `spec.pull` that are left to the kubelet, and later those that it pulled.
    #[serde(skip_serializing_if = "is_default")]
    pub kubelet: ImageIndexes,
    /// Positions in `spec.pull` that failed for good.
    #[serde(rename = "lost", skip_serializing_if = "is_default")]
    pub failed: ImageIndexes,
    /// The starts of the IDs that images left to the kubelet had before, which tells `Present` from `Pulled`.
    #[serde(skip_serializing_if = "is_default")]
    pub known: Vec<String>,
    /// Positions in [`Progress::scans`] that this node could remove.
    #[serde(skip_serializing_if = "is_default")]
    pub candidates: ImageIndexes,
    /// The disk guard has refused or stopped a pull on this node.
    #[serde(skip_serializing_if = "is_default")]
    pub lacked_room: bool,
    /// The kubelet's pod ran out of time. It says nothing of single images until all have ended, so a worker looks.
    #[serde(skip_serializing_if = "is_default")]
    pub timed_out: bool,
    /// The `serial` of a worker that is done with its own pulls, and runs on beside this task's later pulling pods.
    #[serde(skip_serializing_if = "is_default")]
    pub companion: Option<u32>,
    /// Positions in `spec.pull` that wait until the node has tried one image alone.
    #[serde(skip_serializing_if = "is_default")]
    pub later: ImageIndexes,
    /// When that trial began.
    #[serde(skip_serializing_if = "is_default")]
    pub trial_began: Option<Timestamp>,
    /// The team's namespace cannot use Stowage's image, so its helper has none.
    #[serde(skip_serializing_if = "is_default")]
    pub is_bare: bool,
}

/// A stage of a task. Each has a pod of its own, except for `AwaitScans`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    #[default]
    Pull,
    KubeletPull,
    /// Learns the sizes of what the kubelet pulled.
    Measure,
    /// Lists what could be removed, for the scanner.
    Survey,
    /// Has no pod: other nodes are scanning this node's images.
    AwaitScans,
    Scan,
    Remove,
    Template,
}

impl Step {
    /// The step's part of a pod's name. A manager finds its predecessor's pods by it, so it must never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pull => "pull",
            Self::KubeletPull => "kubeletpull",
            Self::Measure => "measure",
            Self::Survey => "survey",
            Self::AwaitScans => "awaitscans",
            Self::Scan => "scan",
            Self::Remove => "remove",
            Self::Template => "template",
        }
    }

    /// Whether it belongs to a job's pulls, as opposed to its removal or its PodTemplate.
    pub fn is_pulling(self) -> bool {
        matches!(self, Self::Pull | Self::KubeletPull | Self::Measure)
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
