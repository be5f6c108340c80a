//! The Deployment, StatefulSet, DaemonSet, CronJob or Job that an ImagePull is for.

use serde::Deserialize;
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
#[serde(from = "Object<Spec, Status>")]
pub struct App {
    pub metadata: Meta,
    pub pod_set: PodSet,
    /// Labels that its pods have, of whichever revision.
    pub pod_labels: Labels,
    /// How many pods it is to have. It is 0 for a Job or a CronJob.
    pub replicas: usize,
    /// Whether its controller replaces its pods by itself when the template changes.
    pub rolls_out: bool,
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
    pub replicas: Option<u32>,
    selector: Selector,
    paused: bool,
    update_strategy: Strategy,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Strategy {
    r#type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    desired_number_scheduled: Option<u32>,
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

impl From<Object<Spec, Status>> for App {
    fn from(Object { metadata, spec, status }: Object<Spec, Status>) -> Self {
        // A new DaemonSet's controller has yet to count its nodes.
        let replicas =
            spec.replicas.or(status.desired_number_scheduled.map(|count| count.max(1))).unwrap_or(0) as usize;
        let rolls_out = !spec.paused && spec.update_strategy.r#type != "OnDelete";
        let selected = Some(spec.selector.match_labels.clone()).filter(|labels| labels.iter().next().is_some());
        let template = spec.into_template();
        let pod_labels = selected.unwrap_or_else(|| template.labels().clone());
        let is_queued = metadata.labels.get("kueue.x-k8s.io/queue-name").is_some() || template.is_suspended_by_kueue();
        Self { metadata, pod_labels, replicas, rolls_out, pod_set: template.into(), is_queued }
    }
}
