//! The pods of an ImageJob that reach the node's runtime.

use k8s_openapi::api::core::v1::{
    ConfigMap, ConfigMapVolumeSource, Container, DownwardAPIProjection, DownwardAPIVolumeSource, HostPathVolumeSource,
    Pod, PodSecurityContext, PodSpec, PodTemplateSpec, ProjectedVolumeSource, SELinuxOptions, SecretProjection,
    SecretVolumeSource, SecurityContext, Volume, VolumeMount, VolumeProjection,
};
use kube::ResourceExt;

use super::identity::Identity;
use super::scanner;
use super::spec::{self, BINARY, SOCKET_VOLUME, WORKER};
use crate::nodes::Node;
use crate::protocol::{
    CHANNEL_DIR, CONTENT_DIR, ChannelTerms, MANAGER_FILE, ORDER_DIR, ORDER_FILE, Order, POD_IP_VARIABLE, PullTask,
    SECRETS_DIR, SOCKET_PATH, Task,
};
use crate::settings::Settings;

const ORDER_ANNOTATION: &str = "stowage.dev/order";
/// Marks a pod whose order is in a ConfigMap of the pod's name.
pub const ORDER_MAP_ANNOTATION: &str = "stowage.dev/order-in-configmap";
/// A pod's annotations may total 256 KiB. An order that fits there costs no further write.
const ANNOTATION_LIMIT: usize = 200 << 10;
const ORDER_VOLUME: &str = "order";
/// Tells a worker where to report. A new leader rewrites it on the workers that are running.
pub const MANAGER_ANNOTATION: &str = "stowage.dev/manager";
const CHANNEL_VOLUME: &str = "channel";
const CONTENT_VOLUME: &str = "content";

/// Builds a pod that mounts one node's runtime socket.
pub struct JobPod<'a> {
    pub identity: Identity,
    pub node: &'a Node,
    pub settings: &'a Settings,
}

/// A pod of a job, with the ConfigMap that holds its order if that is too large for an annotation.
pub struct WorkerPod {
    pub pod: Pod,
    /// It must be created before the pod.
    pub config_map: Option<ConfigMap>,
}

impl JobPod<'_> {
    /// The pod that carries out an order.
    pub fn worker(&self, order: &Order) -> WorkerPod {
        let text = serde_json::to_string(order).unwrap_or_default();
        if text.len() <= ANNOTATION_LIMIT {
            let file = spec::annotation_file(ORDER_FILE, ORDER_ANNOTATION);
            let downward_api = Some(DownwardAPIVolumeSource { items: Some(vec![file]), ..Default::default() });
            let mut pod = self.worker_pod(&order.task, Volume { downward_api, ..spec::volume(ORDER_VOLUME) });
            pod.annotations_mut().insert(ORDER_ANNOTATION.to_owned(), text);
            return WorkerPod { pod, config_map: None };
        }
        let source = ConfigMapVolumeSource { name: self.identity.name.clone(), ..Default::default() };
        let mut pod = self.worker_pod(&order.task, Volume { config_map: Some(source), ..spec::volume(ORDER_VOLUME) });
        let config_map = ConfigMap {
            metadata: pod.metadata.clone(),
            immutable: Some(true),
            data: Some([(ORDER_FILE.to_owned(), text)].into()),
            ..ConfigMap::default()
        };
        pod.annotations_mut().insert(ORDER_MAP_ANNOTATION.to_owned(), "true".to_owned());
        WorkerPod { pod, config_map: Some(config_map) }
    }

    fn worker_pod(&self, task: &Task, order_volume: Volume) -> Pod {
        let settings = self.settings;
        let mut volumes = vec![self.socket_volume(), order_volume];
        let mut mounts = vec![spec::socket_mount(), spec::read_only_mount(ORDER_VOLUME, ORDER_DIR)];
        let secrets = if let Task::Pull(task) = task { task.secrets.as_slice() } else { &[] };
        for (index, secret) in secrets.iter().enumerate() {
            let name = format!("secret-{index}");
            // The Secret is optional, so that the worker starts and can say which one is missing.
            let source = SecretVolumeSource {
                secret_name: Some(secret.clone()),
                optional: Some(true),
                default_mode: Some(0o400),
                ..SecretVolumeSource::default()
            };
            volumes.push(Volume { secret: Some(source), ..spec::volume(&name) });
            mounts.push(spec::read_only_mount(&name, &format!("{SECRETS_DIR}/{index}")));
        }
        let channel = if let Task::Pull(task) = task { task.channel.as_ref() } else { None };
        if let Some(channel) = channel {
            volumes.push(channel_volume(channel));
            mounts.push(spec::read_only_mount(CHANNEL_VOLUME, CHANNEL_DIR));
        }
        if let Task::Pull(PullTask { containerd_root: Some(path), .. }) = task {
            // Without the type, a wrong path would leave a new folder on the host.
            let source = HostPathVolumeSource { path: path.clone(), type_: Some("Directory".to_owned()) };
            volumes.push(Volume { host_path: Some(source), ..spec::volume(CONTENT_VOLUME) });
            // containerd makes this folder only for its first image, so on a new node the kubelet has to.
            let sub_path = Some("io.containerd.content.v1.content".to_owned());
            mounts.push(VolumeMount { sub_path, ..spec::read_only_mount(CONTENT_VOLUME, CONTENT_DIR) });
        }
        let worker = Container {
            name: WORKER.to_owned(),
            image: Some(settings.image.clone()),
            image_pull_policy: Some(settings.image_pull_policy.clone()),
            command: spec::command(&[BINARY, "worker"]),
            env: channel.map(|_| vec![spec::field_variable(POD_IP_VARIABLE, "status.podIP")]),
            // The socket belongs to root. The worker needs none of root's capabilities.
            security_context: Some(SecurityContext { run_as_user: Some(0), ..spec::locked_down() }),
            termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
            volume_mounts: Some(mounts),
            ..Container::default()
        };
        let selinux_options = |type_: String| SELinuxOptions { type_: Some(type_), ..SELinuxOptions::default() };
        let mut pod_spec = spec::run_once(PodSpec {
            service_account_name: settings.worker_account.clone(),
            priority_class_name: settings.priority_class.clone(),
            image_pull_secrets: Some(spec::secret_references(&settings.pull_secrets)),
            security_context: Some(PodSecurityContext {
                seccomp_profile: Some(spec::default_seccomp()),
                se_linux_options: settings.selinux_type.clone().map(selinux_options),
                ..PodSecurityContext::default()
            }),
            volumes: Some(volumes),
            ..spec::pinned(&self.node.name)
        });
        pod_spec.containers = match task {
            Task::Trivy(_) => scanner::with_trivy(worker, &mut pod_spec, settings),
            Task::Relay(_) => scanner::with_custom_scanner(worker, &mut pod_spec, settings),
            _ => vec![worker],
        };
        let mut pod = self.identity.pod(pod_spec);
        let endpoint = channel.and(settings.endpoint.clone());
        pod.annotations_mut().extend(endpoint.map(|endpoint| (MANAGER_ANNOTATION.to_owned(), endpoint)));
        pod
    }

    /// A PodTemplate's pod, with the socket and the node's name given to each container.
    pub fn templated(&self, template: &PodTemplateSpec) -> Pod {
        let PodSpec { node_name, tolerations, .. } = spec::pinned(&self.node.name);
        let restart_policy = Some("Never".to_owned());
        let mut pod_spec =
            PodSpec { node_name, tolerations, restart_policy, ..template.spec.clone().unwrap_or_default() };
        pod_spec.volumes.get_or_insert_default().push(self.socket_volume());
        for secret in spec::secret_references(&self.settings.pull_secrets) {
            let secrets = pod_spec.image_pull_secrets.get_or_insert_default();
            if !secrets.contains(&secret) {
                secrets.push(secret);
            }
        }
        for container in &mut pod_spec.containers {
            let mounts = container.volume_mounts.get_or_insert_default();
            if mounts.iter().all(|mount| mount.mount_path != SOCKET_PATH) {
                mounts.push(spec::socket_mount());
            }
            container.env.get_or_insert_default().push(spec::node_name_variable());
        }
        // Where the template has a label or an annotation that Stowage sets too, Stowage's value stands.
        let (mut pod, theirs) = (self.identity.pod(pod_spec), template.metadata.clone().unwrap_or_default());
        for (key, value) in theirs.labels.unwrap_or_default() {
            pod.labels_mut().entry(key).or_insert(value);
        }
        for (key, value) in theirs.annotations.unwrap_or_default() {
            pod.annotations_mut().entry(key).or_insert(value);
        }
        pod
    }

    /// Without the type, a wrong path would leave a new folder on the host, where the socket may belong later.
    fn socket_volume(&self) -> Volume {
        let path = self.settings.socket_of(self.node).to_owned();
        let source = HostPathVolumeSource { path, type_: Some("Socket".to_owned()) };
        Volume { host_path: Some(source), ..spec::volume(SOCKET_VOLUME) }
    }
}

/// The Secret is optional, so that a worker whose key someone has deleted still pulls.
fn channel_volume(channel: &ChannelTerms) -> Volume {
    let key = SecretProjection { name: channel.secret.clone(), optional: Some(true), items: None };
    let manager = DownwardAPIProjection { items: Some(vec![spec::annotation_file(MANAGER_FILE, MANAGER_ANNOTATION)]) };
    let sources = vec![
        VolumeProjection { secret: Some(key), ..VolumeProjection::default() },
        VolumeProjection { downward_api: Some(manager), ..VolumeProjection::default() },
    ];
    let projected = ProjectedVolumeSource { sources: Some(sources), default_mode: Some(0o400), ..Default::default() };
    Volume { projected: Some(projected), ..spec::volume(CHANNEL_VOLUME) }
}
