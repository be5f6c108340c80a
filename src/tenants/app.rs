//! The Deployment, StatefulSet, DaemonSet, CronJob or Job that an ImagePull is for.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::PodSet;
use super::pod_set::Template;
use crate::api::{Labels, Meta, Object};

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
