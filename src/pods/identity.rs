//! The name, owners and labels of a pod of Stowage's.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::ObjectMeta;

use crate::api::Owner;

/// Every pod of Stowage's has this label, with the value [`MANAGED_BY`]. The pod cache holds no others.
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub const MANAGED_BY: &str = "stowage";
pub const JOB_UID_LABEL: &str = "stowage.dev/job-uid";
pub const JOB_LABEL: &str = "stowage.dev/job";
/// What the pod is for: `worker`, `probe`, `helper` or `placeholder`.
pub const ROLE_LABEL: &str = "stowage.dev/role";
/// The role of a pod in a team's namespace, for which the kubelet pulls.
pub const HELPER: &str = "helper";
/// The role of an idle pod that holds the room of a Kueue workload's pod.
pub const PLACEHOLDER: &str = "placeholder";

// An injected sidecar would never exit, and would pull an image of its own. An injected agent would also make Stowage's
// own admission policy refuse a helper. These are the opt-outs of the common meshes and monitoring agents.
const NO_INJECTION_LABELS: [(&str, &str); 4] = [
    ("sidecar.istio.io/inject", "false"),
    ("istio.io/dataplane-mode", "none"),
    ("kuma.io/sidecar-injection", "disabled"),
    ("admission.datadoghq.com/enabled", "false"),
];
const NO_INJECTION_ANNOTATIONS: [(&str, &str); 12] = [
    ("linkerd.io/inject", "disabled"),
    ("consul.hashicorp.com/connect-inject", "false"),
    ("dynatrace.com/inject", "false"),
    ("sidecar.opentelemetry.io/inject", "false"),
    ("instrumentation.opentelemetry.io/inject-apache-httpd", "false"),
    ("instrumentation.opentelemetry.io/inject-dotnet", "false"),
    ("instrumentation.opentelemetry.io/inject-go", "false"),
    ("instrumentation.opentelemetry.io/inject-java", "false"),
    ("instrumentation.opentelemetry.io/inject-nginx", "false"),
    ("instrumentation.opentelemetry.io/inject-nodejs", "false"),
    ("instrumentation.opentelemetry.io/inject-python", "false"),
    ("instrumentation.opentelemetry.io/inject-sdk", "false"),
];
/// Without it, a pod that has no replicating controller or that has an `emptyDir` keeps its node from being scaled down.
const SAFE_TO_EVICT: (&str, &str) = ("cluster-autoscaler.kubernetes.io/safe-to-evict", "true");

/// The metadata of a pod that is to be created.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub name: String,
    pub namespace: String,
    pub role: &'static str,
    pub owners: Vec<Owner>,
    pub labels: Vec<(String, String)>,
}

impl Identity {
    pub(super) fn pod(&self, spec: PodSpec) -> Pod {
        let owned = |(key, value): (&str, &str)| (key.to_owned(), value.to_owned());
        let fixed = [(MANAGED_BY_LABEL, MANAGED_BY), (ROLE_LABEL, self.role)].into_iter().chain(NO_INJECTION_LABELS);
        let metadata = ObjectMeta {
            name: Some(self.name.clone()),
            namespace: Some(self.namespace.clone()),
            owner_references: Some(self.owners.iter().cloned().map(Into::into).collect()),
            labels: Some(self.labels.iter().cloned().chain(fixed.map(owned)).collect()),
            annotations: Some(NO_INJECTION_ANNOTATIONS.into_iter().chain([SAFE_TO_EVICT]).map(owned).collect()),
            ..ObjectMeta::default()
        };
        Pod { metadata, spec: Some(spec), status: None }
    }
}

/// Returns the label `key=name`, unless `name` cannot be a label's value.
pub fn label(key: &str, name: &str) -> Option<(String, String)> {
    let fits = name.len() <= 63 && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    fits.then(|| (key.to_owned(), name.to_owned()))
}
