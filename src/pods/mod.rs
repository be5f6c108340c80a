//! The pods that Stowage makes, and how to read what became of them. Pure.

mod ending;
mod kubelet;
mod observed;
mod scanner;
mod worker;

pub use ending::{PodOutcome, PullState, pull_states, rejection, template_outcome, waiting_cause, worker_outcome};
pub use kubelet::{DiskGuard, KubeletPod, Launcher, PullContainer};
pub use observed::{Container, Pod, PodPhase, State};
pub use worker::{JobPod, ORDER_MAP_ANNOTATION, WorkerPod};

use serde_json::{Value, json};

use crate::api::Owner;

/// On every pod of ours; the pod cache holds no others.
pub const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "stowage");
pub const JOB_UID_LABEL: &str = "stowage.dev/job-uid";
pub const JOB_LABEL: &str = "stowage.dev/job";
/// What the pod is for: `worker`, `probe`, `helper`, `warmer` or `placeholder`.
pub const ROLE_LABEL: &str = "stowage.dev/role";

const BINARY: &str = "/stowage";
/// Where the binary is put for containers of other images.
const SHARED_DIR: &str = "/.stowage";
const INSTALLER: &str = "stowage-install";
const SCANNER: &str = "scanner";
const NOBODY: u32 = 65532;

pub const WORKER: &str = "worker";

/// Who a pod is and whose.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub name: String,
    pub namespace: String,
    pub role: &'static str,
    pub owners: Vec<Owner>,
    pub labels: Vec<(String, String)>,
}

impl Identity {
    fn pod(&self, spec: Value) -> Value {
        // An injected sidecar would never exit, and would pull an image of its own.
        let fixed = [
            MANAGED,
            (ROLE_LABEL, self.role),
            ("sidecar.istio.io/inject", "false"),
            ("istio.io/dataplane-mode", "none"),
            ("kuma.io/sidecar-injection", "disabled"),
        ];
        let labels = self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str())).chain(fixed);
        let annotations = json!({"linkerd.io/inject": "disabled", "consul.hashicorp.com/connect-inject": "false"});
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": self.name,
                "namespace": self.namespace,
                "ownerReferences": self.owners,
                "labels": labels.collect::<Value>(),
                "annotations": annotations,
            },
            "spec": spec,
        })
    }
}

/// `name` as a label's value, if it can be one.
pub fn label(key: &str, name: &str) -> Option<(String, String)> {
    let fits = name.len() <= 63 && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    fits.then(|| (key.to_owned(), name.to_owned()))
}

/// Pins a pod to a node, whatever its taints.
pub fn pinned(node: &str) -> Value {
    json!({"nodeName": node, "tolerations": [{"operator": "Exists"}]})
}

/// Copies `more`'s members into `target`, replacing any of the same name.
pub fn overlay(target: &mut Value, more: Value) {
    if let Value::Object(members) = more {
        members.into_iter().for_each(|(key, value)| target[key] = value);
    }
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

fn secret_names<'a>(names: impl IntoIterator<Item = &'a String>) -> Value {
    let names: std::collections::BTreeSet<_> = names.into_iter().collect();
    names.into_iter().map(|name| json!({"name": name})).collect()
}

fn locked_down() -> Value {
    json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
}

fn base_spec() -> Value {
    json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": 1,
    })
}

/// The init container that puts Stowage's binary where containers of other images can run it.
fn installer(image: &str, pull_policy: &str) -> Value {
    json!({
        "name": INSTALLER,
        "image": image,
        "imagePullPolicy": pull_policy,
        "command": [BINARY, "install", SHARED_DIR],
        "securityContext": locked_down(),
        "volumeMounts": [{"name": "stowage", "mountPath": SHARED_DIR}],
    })
}

fn shared_volume() -> (Value, Value) {
    (json!({"name": "stowage", "emptyDir": {}}), json!({"name": "stowage", "mountPath": SHARED_DIR, "readOnly": true}))
}
