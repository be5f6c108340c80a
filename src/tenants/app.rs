//! The Deployment, StatefulSet, DaemonSet, CronJob or Job that an ImagePull is for.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::PodSet;
use super::pod_set::Template;
use crate::api::{Labels, Meta, Object, Toleration};

/// The taints that the DaemonSet controller has its pods tolerate, as far as a helper could work there.
const TOLERATED_BY_DAEMONS: [&str; 4] = [
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/pid-pressure",
];

/// One of those objects, cut down to its pod template.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, IgnoredAny>")]
pub struct App {
    pub metadata: Meta,
    pub pod_set: PodSet,
    /// The labels of its pods.
    pub pod_labels: Labels,
    /// Whether Kueue queues its pods. Kueue leaves a pod alone whose controller it manages.
    pub is_queued: bool,
}

impl App {
    /// The `PodTemplateSpec` in the whole object, whichever of the kinds that is.
    pub fn template_in(object: &Value) -> &Value {
        object.pointer("/spec/jobTemplate/spec/template").unwrap_or(&object["spec"]["template"])
    }

    /// For a DaemonSet, whose pods get tolerations that its template does not show.
    #[must_use]
    pub fn with_daemon_tolerations(mut self) -> Self {
        let added = TOLERATED_BY_DAEMONS.map(Toleration::of_no_schedule);
        self.pod_set.tolerations = self.pod_set.tolerations.into_iter().chain(added).collect();
        self
    }
}

/// Any of those kinds' specs, and a ReplicaSet's.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound = "T: Default + Deserialize<'de>")]
pub(super) struct Spec<T = Template> {
    template: T,
    job_template: Option<JobTemplate<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "T: Default + Deserialize<'de>")]
struct JobTemplate<T> {
    spec: JobSpec<T>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "T: Default + Deserialize<'de>")]
struct JobSpec<T> {
    template: T,
}

impl<T> Spec<T> {
    pub(super) fn into_template(self) -> T {
        self.job_template.map_or(self.template, |job| job.spec.template)
    }
}

impl From<Object<Spec, IgnoredAny>> for App {
    fn from(Object { metadata, spec, .. }: Object<Spec, IgnoredAny>) -> Self {
        let template = spec.into_template();
        let is_queued = metadata.labels.get("kueue.x-k8s.io/queue-name").is_some() || template.is_suspended_by_kueue();
        Self { metadata, pod_labels: template.labels().clone(), pod_set: template.into(), is_queued }
    }
}
