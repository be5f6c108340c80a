//! The kubelet-pull pod: a container for each image, none of which runs anything of that image.

use serde_json::{Value, json};

use super::{
    BINARY, Identity, NOBODY, SHARED_DIR, base_spec, installer, locked_down, overlay, secret_names, shared_volume,
};
use crate::api::DiskLimit;
use crate::protocol::{MAX_DISK_PERCENT_VARIABLE, PULL_BYTES_VARIABLE, PULL_CONTAINER};
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// Stowage's binary, which exits at once.
    Exit,
    /// Stowage's binary, which waits to be stopped.
    Hold,
    /// For a namespace that cannot pull Stowage's image: a path in an empty volume. The containers fail to start,
    /// with their images pulled.
    Missing,
}

#[derive(Clone, Debug, Default)]
pub struct PullContainer {
    pub image: String,
    pub always: bool,
    pub resources: Value,
}

pub struct KubeletPod<'a> {
    pub identity: Identity,
    pub pullers: Vec<PullContainer>,
    pub launcher: Launcher,
    pub secrets: &'a [String],
    /// More of the pod's spec: where it goes, and as whom.
    pub placement: Value,
}

/// What the pod's init container checks before the kubelet goes on to the images.
#[derive(Clone, Copy, Debug)]
pub struct DiskGuard {
    pub limit: DiskLimit,
    /// The images' size, as far as it is known.
    pub bytes: u64,
}

impl KubeletPod<'_> {
    /// For a pod that pulls only Stowage's own image, or what a real pod is about to pull to the same node.
    pub fn build(self, settings: &Settings) -> Value {
        self.build_guarded(None, settings)
    }

    pub fn build_guarded(self, guard: Option<DiskGuard>, settings: &Settings) -> Value {
        let (volume, mount) = shared_volume();
        let verb = if self.launcher == Launcher::Hold { "hold" } else { "exit" };
        let container = |(position, puller): (usize, &PullContainer)| {
            json!({
                "name": format!("{PULL_CONTAINER}{position}"),
                "image": puller.image,
                "imagePullPolicy": if puller.always { "Always" } else { "IfNotPresent" },
                "command": [format!("{SHARED_DIR}{BINARY}"), verb],
                "workingDir": "/",
                "resources": puller.resources,
                "securityContext": locked_down(),
                "volumeMounts": [mount],
            })
        };
        let mut installer = installer(&settings.image, &settings.image_pull_policy);
        // An init container that asks no more than the first container adds nothing to the pod's requests.
        installer["resources"] = json!(self.pullers.first().map(|puller| &puller.resources));
        installer["env"] = json!(guard.map(|DiskGuard { limit, bytes }| {
            json!([
                {"name": MAX_DISK_PERCENT_VARIABLE, "value": limit.percent().to_string()},
                {"name": PULL_BYTES_VARIABLE, "value": bytes.to_string()},
            ])
        }));
        let user = (!settings.assigns_users || self.identity.namespace == settings.namespace).then_some(NOBODY);
        let mut spec = base_spec();
        overlay(
            &mut spec,
            json!({
                // With no user here, the kubelet refuses an image that would run as root, and does not report it as pulled.
                "securityContext": {"runAsNonRoot": true, "runAsUser": user, "runAsGroup": user, "seccompProfile": {"type": "RuntimeDefault"}},
                "imagePullSecrets": secret_names(self.secrets),
                "initContainers": (self.launcher != Launcher::Missing).then_some([installer]),
                "containers": self.pullers.iter().enumerate().map(container).collect::<Value>(),
                "volumes": [volume],
            }),
        );
        overlay(&mut spec, self.placement);
        self.identity.pod(spec)
    }
}
