//! What a scan adds to a worker pod.

use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, Container, HostPathVolumeSource, KeyToPath, PodSpec, SecretVolumeSource, Volume, VolumeMount,
};

use super::spec::{self, INSTALLED_BINARY, SCANNER};
use crate::protocol::{PIPES_DIR, SCRATCH_DIR, SECRETS_DIR};
use crate::settings::Settings;

/// Returns the pod's containers. The worker runs inside Trivy's image, where it can call `trivy`.
pub fn with_trivy(worker: Container, pod: &mut PodSpec, settings: &Settings) -> Vec<Container> {
    pod.init_containers = Some(vec![spec::installer(settings)]);
    pod.volumes.get_or_insert_default().push(spec::install_volume());
    let mut mounts = worker.volume_mounts.clone().unwrap_or_default();
    mounts.extend(add_host_paths(pod, settings));
    mounts.extend([spec::install_mount(), add_scratch_space(pod, "scratch", SCRATCH_DIR)]);
    if let Some(secret) = &settings.scanning.trivy_secret {
        let file =
            KeyToPath { key: ".dockerconfigjson".to_owned(), path: "config.json".to_owned(), ..KeyToPath::default() };
        let source =
            SecretVolumeSource { secret_name: Some(secret.clone()), items: Some(vec![file]), ..Default::default() };
        mounts.push(add_read_only(pod, Volume { secret: Some(source), ..spec::volume("mirror") }, SECRETS_DIR));
    }
    vec![Container {
        image: Some(settings.scanning.trivy_image.clone()),
        image_pull_policy: None,
        command: spec::command(&[INSTALLED_BINARY, "worker"]),
        resources: settings.scanning.resources.clone(),
        volume_mounts: Some(mounts),
        ..worker
    }]
}

/// Returns the pod's containers. The scanner runs unchanged beside the worker, and they talk through pipes.
pub fn with_custom_scanner(mut worker: Container, pod: &mut PodSpec, settings: &Settings) -> Vec<Container> {
    let Some(custom) = &settings.scanning.custom else { return vec![worker] };
    let pipes = add_scratch_space(pod, "pipes", PIPES_DIR);
    let mut mounts = add_host_paths(pod, settings);
    mounts.extend([spec::socket_mount(), pipes.clone()]);
    for (index, (name, path)) in custom.config_maps.iter().enumerate() {
        let source = ConfigMapVolumeSource { name: name.clone(), optional: Some(true), ..Default::default() };
        let volume = Volume { config_map: Some(source), ..spec::volume(&format!("config-{index}")) };
        mounts.push(add_read_only(pod, volume, path));
    }
    worker.volume_mounts.get_or_insert_default().push(pipes);
    // The scanner makes one of the pipes, which only its own user may open.
    let capabilities = worker.security_context.get_or_insert_default().capabilities.get_or_insert_default();
    capabilities.add = Some(vec!["DAC_OVERRIDE".to_owned()]);
    let variables = custom.env.iter().map(|(name, value)| spec::variable(name, value));
    let scanner = Container {
        name: SCANNER.to_owned(),
        image: Some(custom.image.clone()),
        args: Some(custom.args.clone()),
        env: Some(variables.chain([spec::node_name_variable()]).collect()),
        resources: settings.scanning.resources.clone(),
        termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
        volume_mounts: Some(mounts),
        ..Container::default()
    };
    vec![worker, scanner]
}

fn add_scratch_space(pod: &mut PodSpec, name: &str, path: &str) -> VolumeMount {
    pod.volumes.get_or_insert_default().push(spec::empty_dir(name));
    VolumeMount { read_only: Some(false), ..spec::mount(name, path) }
}

fn add_read_only(pod: &mut PodSpec, volume: Volume, path: &str) -> VolumeMount {
    let mount = spec::read_only_mount(&volume.name, path);
    pod.volumes.get_or_insert_default().push(volume);
    mount
}

fn add_host_paths(pod: &mut PodSpec, settings: &Settings) -> Vec<VolumeMount> {
    let add = |(index, path): (usize, &String)| {
        let host_path = Some(HostPathVolumeSource { path: path.clone(), type_: None });
        add_read_only(pod, Volume { host_path, ..spec::volume(&format!("host-{index}")) }, path)
    };
    settings.scanning.host_paths.iter().enumerate().map(add).collect()
}
