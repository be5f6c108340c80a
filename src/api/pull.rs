//! ImagePull: a team's own request to have images on the nodes that its pods could use.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::job::default_node_timeout;
use super::schema::{at_least_a_second, bounded_list};
use super::{
    Conditions, CountedJobs, Duration, Kind, NodeSet, Object, Problem, PullPolicy, PullRow, Resolved, SecretName,
    Toleration, Traffic, Upkeep, is_default, lenient,
};
use crate::image::Reference;

/// An ImagePull as the caches hold it. [`ImagePullResource`] is the full type.
pub type ImagePull = Object<ImagePullSpec, ImagePullStatus>;

/// On a Namespace or a workload, it asks for ImagePulls. Those have it too.
pub const PRE_PULL_LABEL: &str = "stowage.dev/pre-pull";

impl ImagePull {
    /// Whether Stowage has made it, for a workload that is labelled or whose namespace is.
    pub fn is_from_label(&self) -> bool {
        self.metadata.labels.get(PRE_PULL_LABEL) == Some("true") && self.spec.follows_workload()
    }
}

/// The most images of one ImagePull.
pub const MAX_PULL_IMAGES: usize = 20;

/// The images, and the nodes that are to have them. All of it can be changed.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "stowage.dev", version = "v1alpha1", kind = "ImagePull", root = "ImagePullResource", namespaced)]
#[kube(status = "ImagePullStatus", category = "stowage", schema = "disabled", derive = "PartialEq")]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".status.desired"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.ready"))]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].reason"#))]
#[kube(printcolumn(name = "Pulling", type_ = "string", json_path = ".status.pullingSummary"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Copies", type_ = "integer", json_path = ".status.copies", priority = 1))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].message"#,
    priority = 1
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.images) && size(self.images) > 0 || has(self.__for__)",
    "message": "an ImagePull needs images, or a workload in for"
}]))]
pub struct ImagePullSpec {
    /// Up to 20 images. If they are left out, those of `for` are pulled, as they change.
    #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "Reference::serialize_all_as_written")]
    #[schemars(transform = bounded_list, transform = few_images)]
    pub images: Vec<Reference>,
    /// A workload in this namespace. The images go to the nodes that its pods could run on, with its pull secrets and
    /// its service account.
    #[serde(rename = "for", default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<AppReference>,
    /// Labels that a node must have, on top of what `for` asks.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    pub node_selector: BTreeMap<String, String>,
    /// Taints that do not rule a node out, on top of those that `for` tolerates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub tolerations: Vec<Toleration>,
    /// Secrets in this namespace with registry credentials, on top of those of `for` and of the service account.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub image_pull_secrets: Vec<SecretName>,
    /// The service account to pull as, in place of that of `for`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"))]
    pub service_account_name: Option<String>,
    /// Pull to at most this many nodes, starting with those that run `for`. Pods may still land on others. A node on
    /// which such a pod fails to pull is added, whatever this says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100000))]
    pub node_limit: Option<u32>,
    /// With `Always`, each generation asks the registry about its tags, and all nodes get the digests that it gives.
    #[serde(default = "always")]
    pub image_pull_policy: PullPolicy,
    /// The share of the nodes that must have the images for the ImagePull to be `Ready`. A node that has no room for
    /// them is left out, unless this is 100.
    #[serde(default = "ninety")]
    #[schemars(range(max = 100))]
    pub success_percent: u32,
    /// How long one attempt on one node may take, including the wait for its pod to start.
    #[serde(default = "default_node_timeout")]
    #[schemars(transform = at_least_a_second)]
    pub node_timeout: Duration,
    /// Delete the ImagePull this long after its generation was first `Ready` or `Stalled`. Without it, it stays, and
    /// serves new nodes too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 2147483647))]
    pub ttl_seconds_after_finished: Option<u32>,
}

impl ImagePullSpec {
    /// Whether its images are those of `for`.
    pub fn follows_workload(&self) -> bool {
        self.images.is_empty() && self.workload.is_some()
    }
}

impl Default for ImagePullSpec {
    fn default() -> Self {
        Self {
            images: Vec::new(),
            workload: None,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            image_pull_secrets: Vec::new(),
            service_account_name: None,
            node_limit: None,
            image_pull_policy: always(),
            success_percent: ninety(),
            node_timeout: default_node_timeout(),
            ttl_seconds_after_finished: None,
        }
    }
}

/// A workload in the ImagePull's namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AppReference {
    /// Its kind.
    pub kind: AppKind,
    /// Its name.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub name: String,
}

/// The built-in kinds that make pods from a template. The code says app, since Kueue has taken the word Workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum AppKind {
    Deployment,
    StatefulSet,
    DaemonSet,
    CronJob,
    Job,
}

impl AppKind {
    pub const ALL: [Self; 5] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::CronJob, Self::Job];
    /// Those on which [`PRE_PULL_LABEL`] has an effect. They are the first of [`Self::ALL`].
    pub const LABELLED: [Self; 4] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::CronJob];
    /// Those for which their namespace's label counts too.
    pub const LABELLED_BY_NAMESPACE: [Self; 3] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet];

    pub fn kind(self) -> Kind {
        match self {
            Self::Deployment => Kind::DEPLOYMENT,
            Self::StatefulSet => Kind::STATEFUL_SET,
            Self::DaemonSet => Kind::DAEMON_SET,
            Self::CronJob => Kind::CRON_JOB,
            Self::Job => Kind::JOB,
        }
    }
}

impl std::fmt::Display for AppReference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind.kind().name, self.name)
    }
}

/// How many nodes have the images, and why the others do not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ImagePullStatus {
    /// The images that are pulled: those of the spec, or else those that `for` has now. They are named as a pod would
    /// have them after mutating webhooks.
    #[serde(skip_serializing_if = "is_default")]
    pub images: Vec<String>,
    /// The digest that the registry last gave for each tag.
    #[serde(skip_serializing_if = "is_default")]
    pub resolved: Vec<Resolved>,
    /// The Ready nodes that are to have them.
    pub desired: u64,
    /// Those of them that have every image.
    pub ready: u64,
    /// Those of them that could serve the layers of all the large images to another node.
    pub copies: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Up to 20 of the pulls that have been running for over 5 seconds.
    #[serde(skip_serializing_if = "is_default")]
    pub pulling: Vec<PullRow>,
    /// The bytes of `pulling` as `kubectl get` shows them: done, of the total.
    #[serde(skip_serializing_if = "is_default")]
    pub pulling_summary: String,
    /// Up to 20 failures, of nodes that still lack an image.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: Vec<Problem>,
    /// The `metadata.generation` that this status answers.
    pub observed_generation: i64,
    /// `Ready`, and `Stalled` while someone has to act.
    #[serde(deserialize_with = "lenient::or_default")]
    pub conditions: Conditions,
    /// The controller's own notes. Their form may change.
    #[schemars(schema_with = "super::schema::opaque")]
    #[serde(deserialize_with = "lenient::or_default")]
    pub progress: ImagePullProgress,
}

/// What an ImagePull must remember between reconciles. It is stored in `status.progress`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImagePullProgress {
    /// A hash of the generation, its images and its credentials. All else here holds for that alone.
    pub work: String,
    /// The nodes that the generation began with, which decide whether it is `Ready`.
    pub members: NodeSet,
    /// The nodes that have been chosen, under a `nodeLimit` or for a labelled workload.
    #[serde(skip_serializing_if = "is_default")]
    pub chosen: NodeSet,
    pub ready: NodeSet,
    /// The nodes on which the last try failed.
    #[serde(skip_serializing_if = "is_default")]
    pub failed: NodeSet,
    /// The nodes that had no room at the last try.
    #[serde(skip_serializing_if = "is_default")]
    pub cold: NodeSet,
    /// The nodes that have lost an image, or whose tag has moved.
    #[serde(skip_serializing_if = "is_default")]
    pub outdated: NodeSet,
    /// Set if the registry gave no answer, so that nodes count as ready with whatever their tags stand for.
    #[serde(skip_serializing_if = "is_default")]
    pub outage: Option<Problem>,
    /// The images as they were written, if a webhook renames any.
    #[serde(skip_serializing_if = "is_default")]
    pub written_images: Vec<String>,
    /// How often those have been tried again.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u32,
    pub retry_time: Option<Timestamp>,
    /// When the last job ended. Only an inventory from after that can show a loss.
    pub last_job_end: Timestamp,
    /// When the generation began.
    pub began: Timestamp,
    /// When it was first `Ready` or `Stalled`.
    pub settled: Option<Timestamp>,
    /// It needs a job, and its namespace has as many as it may.
    #[serde(skip_serializing_if = "is_default")]
    pub is_queued: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub upkeep: Upkeep,
    /// While the workload has pods that no node can take: the nodes whose startup taint need not wait for it.
    #[serde(skip_serializing_if = "is_default")]
    pub released: NodeSet,
    /// When the registry was last asked about the digests that the workload's pods run.
    #[serde(skip_serializing_if = "is_default")]
    pub digests_asked: Option<Timestamp>,
    /// Unlike the rest, it outlasts a change of `work`.
    #[serde(skip_serializing_if = "is_default")]
    pub counted: CountedJobs,
    /// Whether the workload has had its Event about an image that cannot be pulled.
    #[serde(skip_serializing_if = "is_default")]
    pub has_warned: bool,
}

fn few_images(schema: &mut Schema) {
    schema.insert("maxItems".into(), MAX_PULL_IMAGES.into());
}

fn always() -> PullPolicy {
    PullPolicy::Always
}

fn ninety() -> u32 {
    90
}
