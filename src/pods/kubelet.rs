//! The pod through which the kubelet pulls: a container for each image, none of which runs anything of that image.

use k8s_openapi::api::core::v1::{Container, Pod, PodSecurityContext, PodSpec, ResourceRequirements};

use super::identity::Identity;
use super::spec::{self, INSTALLED_BINARY};
use crate::api::DiskLimit;
use crate::protocol::{MAX_DISK_PERCENT_VARIABLE, PULL_CONTAINER};
use crate::settings::Settings;

const NOBODY: i64 = 65532;

/// What each container runs in place of its image's command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// Stowage's binary, which exits at once.
    Exit,
    /// The same, with a last container that starts whatever the pulls did. A kubelet reports a failed pull at the pod's
    /// next sync, which is up to 15 s away unless a container starts, and a release or a queue may wait for that.
    ExitAndReport,
    /// Stowage's binary, which waits to be stopped.
    Hold,
    /// For a namespace that cannot pull Stowage's image: a path in an empty volume. The containers fail to start,
    /// with their images pulled.
    Missing,
}

/// A container that exists so that the kubelet pulls its image.
#[derive(Clone, Debug, Default)]
pub struct PullContainer {
    pub image: String,
    /// Whether the kubelet asks the registry even if the node has the image.
    pub always: bool,
    pub resources: Option<ResourceRequirements>,
}

/// Builds a pod through which the kubelet pulls images.
pub struct KubeletPod<'a> {
    pub identity: Identity,
    pub pullers: Vec<PullContainer>,
    pub launcher: Launcher,
    pub secrets: &'a [String],
    /// The fields of the pod's spec that say where it runs, and as which service account.
    pub placement: PodSpec,
    /// What the init container checks before the kubelet goes on to the images.
    /// `None` for a pod that pulls only Stowage's own image, or what a real pod is about to pull to the same node.
    pub guard: Option<DiskLimit>,
}

impl KubeletPod<'_> {
    pub fn build(self, settings: &Settings) -> Pod {
        let user = (!settings.assigns_users || self.identity.namespace == settings.namespace).then_some(NOBODY);
        // With no user here, the kubelet refuses an image that would run as root, and does not report it as pulled.
        let security_context = PodSecurityContext {
            run_as_non_root: Some(true),
            run_as_user: user,
            run_as_group: user,
            seccomp_profile: Some(spec::default_seccomp()),
            ..PodSecurityContext::default()
        };
        let pullers = self.pullers.iter().enumerate().map(|(index, puller)| self.container(index, puller));
        self.identity.pod(spec::run_once(PodSpec {
            security_context: Some(security_context),
            image_pull_secrets: Some(spec::secret_references(self.secrets)),
            init_containers: (self.launcher != Launcher::Missing).then(|| vec![self.installer(settings)]),
            containers: pullers.chain(self.last_container(settings)).collect(),
            volumes: Some(vec![spec::install_volume()]),
            ..self.placement.clone()
        }))
    }

    fn installer(&self, settings: &Settings) -> Container {
        let variables = |limit: DiskLimit| vec![spec::variable(MAX_DISK_PERCENT_VARIABLE, limit.percent())];
        Container {
            // An init container that asks no more than the first container adds nothing to the pod's requests.
            resources: self.pullers.first().and_then(|puller| puller.resources.clone()),
            env: self.guard.map(variables),
            ..spec::installer(settings)
        }
    }

    fn last_container(&self, settings: &Settings) -> Option<Container> {
        let first = self.pullers.first().filter(|_| self.launcher == Launcher::ExitAndReport)?;
        let own = PullContainer { image: settings.image.clone(), always: false, resources: first.resources.clone() };
        Some(Container { name: "stowage-done".to_owned(), ..self.container(0, &own) })
    }

    fn container(&self, index: usize, puller: &PullContainer) -> Container {
        let verb = if self.launcher == Launcher::Hold { "hold" } else { "exit" };
        Container {
            name: format!("{PULL_CONTAINER}{index}"),
            image: Some(puller.image.clone()),
            image_pull_policy: Some(if puller.always { "Always" } else { "IfNotPresent" }.to_owned()),
            command: spec::command(&[INSTALLED_BINARY, verb]),
            working_dir: Some("/".to_owned()),
            resources: puller.resources.clone(),
            security_context: Some(spec::locked_down()),
            volume_mounts: Some(vec![spec::install_mount()]),
            ..Container::default()
        }
    }
}
