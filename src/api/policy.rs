//! NodeImagePolicy.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::schema::{at_least_a_second, bounded_list};
use super::{
    Conditions, CountedJobs, Duration, NodeChoice, NodeSet, Object, Pace, Problem, PullPolicy, PullRow, Pulling,
    RemovalOptions, Resolved, Traffic, Upkeep, is_default, lenient,
};
use crate::image::{Pattern, Reference};

/// A NodeImagePolicy as the caches hold it. [`NodeImagePolicyResource`] is the full type.
pub type NodeImagePolicy = Object<PolicySpec, PolicyStatus>;

/// What the chosen nodes should hold. Images in `pull` and `keep` are protected there from every ImageJob.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "stowage.dev", version = "v1alpha1", kind = "NodeImagePolicy", root = "NodeImagePolicyResource")]
#[kube(status = "PolicyStatus", category = "stowage", schema = "disabled", derive = "PartialEq")]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".status.desired"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.ready"))]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].reason"#))]
#[kube(printcolumn(
    name = "Problem",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Stalled")].reason"#
))]
#[kube(printcolumn(name = "Last clean", type_ = "date", json_path = ".status.lastCleanTime"))]
#[kube(printcolumn(
    name = "Cleaned",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Cleaned")].reason"#
))]
#[kube(printcolumn(name = "Next clean", type_ = "string", json_path = ".status.nextCleanTime"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Pulling", type_ = "string", json_path = ".status.pullingSummary", priority = 1))]
#[kube(printcolumn(name = "Copies", type_ = "integer", json_path = ".status.copies", priority = 1))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].message"#,
    priority = 1
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.pull) || has(self.keep) || has(self.clean) || has(self.waitForImagePulls) && self.waitForImagePulls",
    "message": "a policy needs pull, keep or clean, unless it has waitForImagePulls"
}, {
    "rule": "!has(self.waitForImagePulls) || !self.waitForImagePulls || has(self.startupTaint)",
    "message": "waitForImagePulls needs a startupTaint"
}]), transform = describe_pull_policy)]
pub struct PolicySpec {
    #[serde(flatten)]
    pub nodes: NodeChoice,
    #[serde(flatten)]
    pub pulling: Pulling,
    #[serde(flatten)]
    pub pace: Pace,
    /// Pin the images in `pull` in the node's runtime, so that the kubelet does not collect them when the disk fills.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pin: bool,
    /// Patterns of images that no ImageJob may remove from these nodes.
    #[serde(default)]
    #[schemars(transform = bounded_list)]
    pub keep: Vec<Pattern>,
    /// How often to check for moved tags, evicted images and full disks.
    #[serde(default = "default_refresh")]
    #[schemars(transform = at_least_a_second)]
    pub refresh: Duration,
    /// When and what to remove.
    pub clean: Option<Clean>,
    /// The key of a taint that new nodes start with. It is lifted once the node has the images in `pull`.
    #[schemars(
        length(max = 317),
        regex(pattern = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?$")
    )]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "!self.matches('^([^/]*[.])?(kubernetes|k8s)[.]io/') || \
            self.matches('^(startup|ignore)-taint[.]cluster-autoscaler[.]kubernetes[.]io/')",
        "message": "this taint belongs to Kubernetes: use a key of your own, such as stowage.dev/warming"
    }]))]
    pub startup_taint: Option<String>,
    /// Keep the taint until the node also has the images of each ImagePull whose workload has pods that wait to be
    /// scheduled, and that could run there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wait_for_image_pulls: bool,
    /// Lift the taint this long after the node became Ready, even without the images.
    #[serde(default = "default_startup_timeout")]
    #[schemars(transform = at_least_a_second)]
    pub startup_timeout: Duration,
    /// Start no further jobs. Protection stays, and startup taints are still lifted at their timeout.
    #[serde(default)]
    pub suspend: bool,
}

impl PolicySpec {
    /// Whether a refresh asks the registry.
    pub fn follows_tags(&self) -> bool {
        self.pulling.image_pull_policy != Some(PullPolicy::IfNotPresent)
            && self.pulling.pull.iter().any(Reference::can_move)
    }

    pub fn pins(&self) -> bool {
        self.pin && !self.pulling.pull.is_empty()
    }
}

/// When a policy removes images, and which.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.schedule) || has(self.whenDiskAbovePercent)",
    "message": "clean needs a schedule or whenDiskAbovePercent"
}, {
    "rule": "!has(self.whenDiskAbovePercent) || !has(self.targetDiskPercent) || self.targetDiskPercent <= self.whenDiskAbovePercent",
    "message": "targetDiskPercent must not be above whenDiskAbovePercent"
}]))]
pub struct Clean {
    /// When to clean every node: a cron line of five fields, or a name such as `@daily`.
    #[schemars(length(max = 200))]
    pub schedule: Option<String>,
    /// The IANA time zone of `schedule`.
    #[serde(default = "utc")]
    #[schemars(length(max = 64))]
    pub time_zone: String,
    /// Also clean a node whose image disk is found fuller than this at a refresh. `unusedFor` does not apply then.
    #[schemars(range(max = 100))]
    pub when_disk_above_percent: Option<u32>,
    /// Patterns of images to remove; `*` alone is every unused image.
    #[serde(default = "everything")]
    #[schemars(length(min = 1), transform = bounded_list)]
    pub remove: Vec<Pattern>,
    #[serde(flatten)]
    pub removal: RemovalOptions,
}

/// How many nodes hold what they should, and when they are cleaned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyStatus {
    /// Matching nodes that can be served: Linux, not virtual, and Ready.
    pub desired: u64,
    /// Those of them that have every image in `pull`.
    pub ready: u64,
    /// Those of them that are not cordoned, and could serve the layers of all the large images to another node.
    pub copies: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Up to 20 of the nodes that lack an image and will not get it by waiting, each with the cause.
    #[serde(skip_serializing_if = "is_default")]
    pub stuck_nodes: Vec<Problem>,
    /// The digest that the registry last gave for each of the first 100 images.
    #[serde(skip_serializing_if = "is_default")]
    pub resolved: Vec<Resolved>,
    /// How often these nodes were found to have lost images in `pull`, as far as their inventories go back.
    pub evictions: u64,
    /// Up to 20 of the pulls that its jobs list as under way.
    #[serde(skip_serializing_if = "is_default")]
    pub pulling: Vec<PullRow>,
    /// The bytes of `pulling` as `kubectl get` shows them: done, of the total.
    #[serde(skip_serializing_if = "is_default")]
    pub pulling_summary: String,
    /// When the last refresh started.
    #[serde(deserialize_with = "lenient::or_default")]
    pub last_refresh_time: Option<Timestamp>,
    /// When a clean last started.
    #[serde(deserialize_with = "lenient::or_default")]
    pub last_clean_time: Option<Timestamp>,
    /// When the schedule is next due.
    #[serde(deserialize_with = "lenient::or_default")]
    pub next_clean_time: Option<Timestamp>,
    /// The `metadata.generation` that this status answers.
    pub observed_generation: i64,
    /// `Ready`, and, where they apply, `Stalled`, `Refreshed`, `CleanScheduled`, `Cleaned`, `StartupTaint` and `Pinned`.
    #[serde(deserialize_with = "lenient::or_default")]
    pub conditions: Conditions,
    /// The controller's own notes. Their form may change.
    #[schemars(schema_with = "super::schema::opaque")]
    #[serde(deserialize_with = "lenient::or_default")]
    pub progress: PolicyProgress,
}

/// What a policy must remember between reconciles. It is stored in `status.progress`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyProgress {
    /// The number of the last job that these notes take into account.
    pub issued: u64,
    /// A hash of what is pulled, how, and where to. The next four fields hold for that alone.
    pub pulling: String,
    /// Whether a first job has gone to the nodes.
    pub rolled_out: bool,
    /// Nodes that have had a job, and lack an image yet.
    #[serde(skip_serializing_if = "is_default")]
    pub tried: NodeSet,
    /// Further jobs that such nodes have had.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u32,
    pub retry_time: Option<Timestamp>,
    /// A hash of the schedule that `nextCleanTime` comes from.
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: String,
    /// A refresh has asked the registry, and has yet to look at the other nodes that need it.
    #[serde(skip_serializing_if = "is_default")]
    pub awaits_look: bool,
    /// Nodes that have been cleaned for a full disk since it was last measured.
    #[serde(skip_serializing_if = "is_default")]
    pub relieved: NodeSet,
    #[serde(skip_serializing_if = "is_default")]
    pub upkeep: Upkeep,
    #[serde(skip_serializing_if = "is_default")]
    pub counted: CountedJobs,
}

/// The field is ImageJob's, but its default is not.
fn describe_pull_policy(schema: &mut Schema) {
    if let Some(description) = schema.pointer_mut("/properties/imagePullPolicy/description") {
        *description = "Whether to ask the registry about an image that a node has. By default each refresh asks, \
            so that a moved tag is followed. `IfNotPresent` never asks."
            .into();
    }
}

fn default_refresh() -> Duration {
    Duration::seconds(3600)
}

fn default_startup_timeout() -> Duration {
    Duration::seconds(600)
}

fn utc() -> String {
    "UTC".to_owned()
}

fn everything() -> Vec<Pattern> {
    vec![Pattern::EVERYTHING]
}
