//! The pods of an ImageJob that reach the node's runtime.

use serde_json::{Value, json};

use super::{BINARY, Identity, WORKER, base_spec, locked_down, overlay, pinned, push, scanner, secret_names};
use crate::nodes::Node;
use crate::protocol::{ORDER_DIR, ORDER_FILE, Order, SECRETS_DIR, SOCKET_PATH, Task};
use crate::settings::Settings;

const ORDER_ANNOTATION: &str = "stowage.dev/order";
/// Marks a pod whose order is in a ConfigMap of the pod's name.
pub const ORDER_MAP_ANNOTATION: &str = "stowage.dev/order-in-configmap";
/// A pod's annotations may total 256 KiB. An order that fits there costs no further write.
const ANNOTATION_LIMIT: usize = 200 << 10;

pub struct JobPod<'a> {
    pub identity: Identity,
    pub node: &'a Node,
    pub settings: &'a Settings,
}

pub struct WorkerPod {
    pub pod: Value,
    /// To be created first.
    pub config_map: Option<Value>,
}

impl JobPod<'_> {
    pub fn worker(&self, order: &Order) -> WorkerPod {
        let settings = self.settings;
        let text = serde_json::to_string(order).unwrap_or_default();
        let is_inline = text.len() <= ANNOTATION_LIMIT;
        let field = json!({"path": ORDER_FILE, "fieldRef": {"fieldPath": format!("metadata.annotations['{ORDER_ANNOTATION}']")}});
        let mut volumes = vec![
            self.socket_volume(),
            json!({
                "name": "order",
                "downwardAPI": is_inline.then(|| json!({"items": [field]})),
                "configMap": (!is_inline).then(|| json!({"name": self.identity.name})),
            }),
        ];
        let mut mounts = vec![socket_mount(), json!({"name": "order", "mountPath": ORDER_DIR, "readOnly": true})];
        let secrets = if let Task::Pull(task) = &order.task { task.secrets.as_slice() } else { &[] };
        for (position, secret) in secrets.iter().enumerate() {
            let name = format!("secret-{position}");
            // Optional, so that the worker starts and can say which one is missing.
            volumes
                .push(json!({"name": name, "secret": {"secretName": secret, "optional": true, "defaultMode": 0o400}}));
            mounts.push(json!({"name": name, "mountPath": format!("{SECRETS_DIR}/{position}"), "readOnly": true}));
        }
        let mut spec = base_spec();
        overlay(&mut spec, pinned(&self.node.name));
        overlay(
            &mut spec,
            json!({
                "serviceAccountName": settings.worker_account,
                "priorityClassName": settings.priority_class,
                "imagePullSecrets": secret_names(&settings.pull_secrets),
                "securityContext": {
                    "seccompProfile": {"type": "RuntimeDefault"},
                    "seLinuxOptions": settings.selinux_type.as_ref().map(|kind| json!({"type": kind})),
                },
                "volumes": volumes,
                "containers": [{
                    "name": WORKER,
                    "image": settings.image,
                    "imagePullPolicy": settings.image_pull_policy,
                    "command": [BINARY, "worker"],
                    "securityContext": as_root(),
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "volumeMounts": mounts,
                }],
            }),
        );
        match order.task {
            Task::Trivy(_) => scanner::add_trivy(&mut spec, settings),
            Task::Relay(_) => scanner::add_custom(&mut spec, settings),
            _ => {}
        }
        let mut pod = self.identity.pod(spec);
        let config_map = (!is_inline).then(|| {
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": pod["metadata"], "immutable": true, "data": {ORDER_FILE: text}})
        });
        let (key, value) = if is_inline { (ORDER_ANNOTATION, text.as_str()) } else { (ORDER_MAP_ANNOTATION, "true") };
        pod["metadata"]["annotations"][key] = json!(value);
        WorkerPod { pod, config_map }
    }

    /// A PodTemplate's pod, with the socket and the node's name given to each container.
    pub fn templated(&self, template: &Value) -> Value {
        let mut spec = template["spec"].clone();
        overlay(&mut spec, pinned(&self.node.name));
        spec["restartPolicy"] = json!("Never");
        push(&mut spec["volumes"], self.socket_volume());
        for secret in &self.settings.pull_secrets {
            let secret = json!({"name": secret});
            if !spec["imagePullSecrets"].as_array().is_some_and(|secrets| secrets.contains(&secret)) {
                push(&mut spec["imagePullSecrets"], secret);
            }
        }
        for container in spec["containers"].as_array_mut().into_iter().flatten() {
            let mounts = container["volumeMounts"].as_array();
            if !mounts.is_some_and(|mounts| mounts.iter().any(|mount| mount["mountPath"] == SOCKET_PATH)) {
                push(&mut container["volumeMounts"], socket_mount());
            }
            push(&mut container["env"], node_name_variable());
        }
        let mut pod = self.identity.pod(spec);
        for field in ["labels", "annotations"] {
            let ours = std::mem::replace(&mut pod["metadata"][field], template["metadata"][field].clone());
            overlay(&mut pod["metadata"][field], ours);
        }
        pod
    }

    /// Without the type, a wrong path would leave a new folder on the host, where the socket may belong later.
    fn socket_volume(&self) -> Value {
        json!({"name": "stowage-runtime", "hostPath": {"path": self.settings.socket_of(self.node), "type": "Socket"}})
    }
}

pub(super) fn socket_mount() -> Value {
    json!({"name": "stowage-runtime", "mountPath": SOCKET_PATH})
}

pub(super) fn node_name_variable() -> Value {
    json!({"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
}

/// The socket belongs to root; nothing else of root's is needed.
fn as_root() -> Value {
    let mut context = locked_down();
    context["runAsUser"] = json!(0);
    context
}
