//! ImageCheckConfig, and our stand-in for Kueue's AdmissionCheck.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::at_least_a_second;
use super::{Conditions, Duration, Object};

/// An ImageCheckConfig as the caches hold it. [`ImageCheckConfigResource`] is the full type.
pub type ImageCheckConfig = Object<CheckSettings, Option<()>>;

/// How an AdmissionCheck with `controllerName: stowage.dev/images` treats workloads.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "stowage.dev", version = "v1alpha1", kind = "ImageCheckConfig", root = "ImageCheckConfigResource")]
#[kube(category = "stowage", schema = "disabled", derive = "PartialEq")]
#[kube(printcolumn(name = "Placement", type_ = "string", json_path = ".spec.placement"))]
#[kube(printcolumn(name = "Warm ahead", type_ = "integer", json_path = ".spec.warmAhead"))]
#[kube(printcolumn(name = "Timeout", type_ = "string", json_path = ".spec.timeout"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(default, rename_all = "camelCase")]
pub struct CheckSettings {
    /// `Candidates` pulls to every node that could run the workload. `Placeholders` lets the scheduler place one idle
    /// pod for each real one, which pulls the images and holds the room.
    pub placement: Placement,
    /// How many nodes to pull to, where more could run a workload. One with many pods gets up to two nodes for each.
    /// The default is `maxNodes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 5000))]
    pub warm_nodes: Option<u32>,
    /// The earlier name of `warmNodes`, which goes before it. It has nothing to do with the chart's `maxNodes`.
    #[schemars(range(min = 1, max = 5000))]
    pub max_nodes: u32,
    /// How many queued workloads of each ClusterQueue to pull for before they have quota. 0 turns that off.
    #[schemars(range(max = 100))]
    pub warm_ahead: u32,
    /// How long a workload may hold quota while it waits for its images.
    #[schemars(transform = at_least_a_second)]
    pub timeout: Duration,
    /// After `timeout`: `Admit` the workload, or `Retry`, which gives its quota back and queues it again.
    pub on_timeout: OnTimeout,
    /// How many timeouts may end in `Retry`. The next one admits the workload.
    #[schemars(range(max = 100))]
    pub max_retries: u32,
    /// How long a missing or denied image may take to appear.
    pub bad_image_grace: Duration,
    /// After `badImageGrace`: `Reject` the workload, or `Admit` it all the same. A serving workload is never rejected.
    pub on_bad_image: OnBadImage,
}

impl Default for CheckSettings {
    fn default() -> Self {
        Self {
            placement: Placement::Candidates,
            warm_nodes: None,
            max_nodes: 8,
            warm_ahead: 1,
            timeout: Duration::seconds(15 * 60),
            on_timeout: OnTimeout::Admit,
            max_retries: 3,
            bad_image_grace: Duration::seconds(5 * 60),
            on_bad_image: OnBadImage::Reject,
        }
    }
}

impl CheckSettings {
    /// How many nodes get the images of a pod set with this many pods.
    pub fn nodes_to_warm(&self, pods: u32) -> usize {
        (self.warm_nodes.unwrap_or(self.max_nodes) as usize).max(2 * pods as usize)
    }
}

/// How the nodes that get a workload's images are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Placement {
    Candidates,
    Placeholders,
}

/// What becomes of a workload whose images have not come in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnTimeout {
    Admit,
    Retry,
}

/// What becomes of a workload whose image stays missing or denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnBadImage {
    Reject,
    Admit,
}

/// An AdmissionCheck as the caches hold it. [`AdmissionCheckResource`] is the full type.
pub type AdmissionCheck = Object<AdmissionCheckSpec, AdmissionCheckStatus>;

/// Which controller answers the check, and with what settings.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "kueue.x-k8s.io", version = "v1beta1", kind = "AdmissionCheck", root = "AdmissionCheckResource")]
#[kube(status = "AdmissionCheckStatus", schema = "disabled", derive = "PartialEq")]
#[kube(printcolumn(name = "Controller", type_ = "string", json_path = ".spec.controllerName"))]
#[kube(printcolumn(
    name = "Active",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Active")].status"#
))]
#[kube(printcolumn(
    name = "HelperReady",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="HelperReady")].status"#
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct AdmissionCheckSpec {
    /// The controller that answers this check. Stowage's name is `stowage.dev/images`.
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "field is immutable"}]))]
    pub controller_name: String,
    /// The longest wait, in minutes, between two tries of a workload that has timed out.
    #[serde(default = "default_retry_delay")]
    pub retry_delay_minutes: i64,
    /// The object that holds the check's settings.
    pub parameters: Option<Parameters>,
}

fn default_retry_delay() -> i64 {
    15
}

const DNS_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

/// A reference to the object that holds a check's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Parameters {
    /// Its API group: `stowage.dev` for Stowage.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub api_group: String,
    /// Its kind: `ImageCheckConfig` for Stowage.
    #[schemars(length(max = 63), regex(pattern = "^(?i)[a-z]([-a-z0-9]*[a-z0-9])?$"))]
    pub kind: String,
    /// Its name.
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
}

/// Whether the check can be used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AdmissionCheckStatus {
    /// Stowage sets `Active`, `HelperReady` and `CachesSynced`.
    pub conditions: Conditions,
}
