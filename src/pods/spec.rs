//! The pieces of a pod's spec that several kinds of pod share.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{
    Capabilities, Container, DownwardAPIVolumeFile, EmptyDirVolumeSource, EnvVar, EnvVarSource, LocalObjectReference,
    ObjectFieldSelector, PodSpec, SeccompProfile, SecurityContext, Toleration, Volume, VolumeMount,
};

use crate::protocol::SOCKET_PATH;
use crate::settings::Settings;

// The names of containers.
pub const WORKER: &str = "worker";
pub const INSTALLER: &str = "stowage-install";
pub const SCANNER: &str = "scanner";

pub const BINARY: &str = "/stowage";
/// Where containers of other images find the binary.
pub const INSTALLED_BINARY: &str = "/.stowage/stowage";
const INSTALL_DIR: &str = "/.stowage";
const INSTALL_VOLUME: &str = "stowage";
pub const SOCKET_VOLUME: &str = "stowage-runtime";

/// The fields that put a pod on one node, whatever its taints.
pub fn pinned(node: &str) -> PodSpec {
    let everything = Toleration { operator: Some("Exists".to_owned()), ..Toleration::default() };
    PodSpec { node_name: Some(node.to_owned()), tolerations: Some(vec![everything]), ..PodSpec::default() }
}

/// Adds the fields of a pod that runs once and has no access to the API server.
pub fn run_once(spec: PodSpec) -> PodSpec {
    PodSpec {
        restart_policy: Some("Never".to_owned()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        termination_grace_period_seconds: Some(1),
        ..spec
    }
}

pub fn secret_references(names: &[String]) -> Vec<LocalObjectReference> {
    let distinct: BTreeSet<_> = names.iter().collect();
    distinct.into_iter().map(|name| LocalObjectReference { name: name.clone() }).collect()
}

pub fn default_seccomp() -> SeccompProfile {
    SeccompProfile { type_: "RuntimeDefault".to_owned(), ..SeccompProfile::default() }
}

pub fn locked_down() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
        ..SecurityContext::default()
    }
}

pub fn command(words: &[&str]) -> Option<Vec<String>> {
    Some(words.iter().map(|word| (*word).to_owned()).collect())
}

/// The init container that copies Stowage's binary to [`INSTALLED_BINARY`].
pub fn installer(settings: &Settings) -> Container {
    Container {
        name: INSTALLER.to_owned(),
        image: Some(settings.image.clone()),
        image_pull_policy: Some(settings.image_pull_policy.clone()),
        command: command(&[BINARY, "install", INSTALL_DIR]),
        security_context: Some(locked_down()),
        volume_mounts: Some(vec![mount(INSTALL_VOLUME, INSTALL_DIR)]),
        ..Container::default()
    }
}

pub fn install_volume() -> Volume {
    empty_dir(INSTALL_VOLUME)
}

/// The mount of a container that runs [`INSTALLED_BINARY`].
pub fn install_mount() -> VolumeMount {
    read_only_mount(INSTALL_VOLUME, INSTALL_DIR)
}

pub fn socket_mount() -> VolumeMount {
    mount(SOCKET_VOLUME, SOCKET_PATH)
}

/// A volume whose source the caller has yet to set.
pub fn volume(name: &str) -> Volume {
    Volume { name: name.to_owned(), ..Volume::default() }
}

pub fn empty_dir(name: &str) -> Volume {
    Volume { empty_dir: Some(EmptyDirVolumeSource::default()), ..volume(name) }
}

pub fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.to_owned(), mount_path: path.to_owned(), ..VolumeMount::default() }
}

pub fn read_only_mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { read_only: Some(true), ..mount(volume, path) }
}

pub fn variable(name: &str, value: impl ToString) -> EnvVar {
    EnvVar { name: name.to_owned(), value: Some(value.to_string()), value_from: None }
}

pub fn node_name_variable() -> EnvVar {
    field_variable("NODE_NAME", "spec.nodeName")
}

/// A variable that holds a field of the pod.
pub fn field_variable(name: &str, field_path: &str) -> EnvVar {
    let field = ObjectFieldSelector { field_path: field_path.to_owned(), api_version: None };
    let source = EnvVarSource { field_ref: Some(field), ..EnvVarSource::default() };
    EnvVar { name: name.to_owned(), value: None, value_from: Some(source) }
}

/// A file that holds an annotation of the pod. The kubelet rewrites it when the annotation changes.
pub fn annotation_file(path: &str, annotation: &str) -> DownwardAPIVolumeFile {
    let field = ObjectFieldSelector { field_path: format!("metadata.annotations['{annotation}']"), api_version: None };
    DownwardAPIVolumeFile { path: path.to_owned(), field_ref: Some(field), ..DownwardAPIVolumeFile::default() }
}
