//! A pod of a Deployment or of another kind that an ImagePull can be for, cut down to where it stands with its images.

use jiff::Timestamp;
use serde::Deserialize;

use crate::api::{AppKind, AppReference, Meta, text};
use crate::image::Fingerprint;
use crate::pods::{Container, Pod, State};
use crate::protocol::Fault;

/// A workload with more images is not pulled for.
const MAX_IMAGES: usize = 100;
const MESSAGE_BYTES: usize = 400;

/// One pod.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Pod")]
pub struct AppPod {
    pub namespace: Box<str>,
    /// The workloads that it belongs to. A CronJob's pod has two, and a pod of any other owner has none.
    pub apps: Box<[AppReference]>,
    pub created: Timestamp,
    pub is_deleting: bool,
    pub scheduling: Scheduling,
    /// A kubelet pulls nothing for a pod while one of its init containers runs.
    pub runs_a_container: bool,
    images: Box<[(Fingerprint, ImageOfPod)]>,
}

/// Whether a pod has a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Scheduling {
    /// The scheduler has yet to look at it.
    Queued,
    Gated,
    Unschedulable,
    Bound(Box<str>),
}

/// How far the kubelet has come with one of a pod's images.
#[derive(Clone, Debug, PartialEq)]
pub enum ImageOfPod {
    Awaited,
    /// An image that came from no registry has no digest.
    Pulled {
        digest: Option<Box<str>>,
    },
    Failed(Box<Fault>),
}

impl AppPod {
    pub fn node(&self) -> Option<&str> {
        if let Scheduling::Bound(node) = &self.scheduling { Some(node) } else { None }
    }

    /// `None` unless the pod names the image.
    pub fn image(&self, name: Fingerprint) -> Option<&ImageOfPod> {
        let states = || self.images.iter().filter(|(own, _)| *own == name).map(|(_, state)| state);
        states().find(|state| **state != ImageOfPod::Awaited).or(states().next())
    }

    /// Whether it names all of these images, and is here to stay.
    pub fn is_for(&self, images: &[Fingerprint]) -> bool {
        !self.is_deleting && images.iter().all(|image| self.image(*image).is_some())
    }

    /// Whether another node is all that it waits for.
    pub fn waits_for_a_node(&self) -> bool {
        self.scheduling == Scheduling::Unschedulable && !self.is_deleting
    }

    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        let words = |(_, state): &(_, ImageOfPod)| match state {
            ImageOfPod::Awaited => 0,
            ImageOfPod::Pulled { digest } => digest.as_deref().map_or(0, str::len),
            ImageOfPod::Failed(fault) => size_of::<Fault>() + fault.message.len(),
        };
        let apps: usize = self.apps.iter().map(|app| size_of::<AppReference>() + app.name.len()).sum();
        let images = size_of_val(&*self.images) + self.images.iter().map(words).sum::<usize>();
        size_of::<Self>() + self.namespace.len() + self.node().map_or(0, str::len) + apps + images
    }
}

impl From<Pod> for AppPod {
    fn from(pod: Pod) -> Self {
        let state = |container: &Container| match container.pull_fault() {
            Some(fault) => {
                ImageOfPod::Failed(Box::new(Fault::new(fault.reason, text::clip(&fault.message, MESSAGE_BYTES))))
            }
            None if container.is_pulled() => ImageOfPod::Pulled { digest: container.digest.clone() },
            None => ImageOfPod::Awaited,
        };
        let of_containers = pod.containers.iter().map(|it| (Fingerprint::of(&it.image), state(it)));
        // The status says nothing of an image volume, but no container starts before that is there.
        let of_volume = if pod.has_started() { ImageOfPod::Pulled { digest: None } } else { ImageOfPod::Awaited };
        let of_volumes = pod.volume_images.iter().map(|image| (Fingerprint::of(image), of_volume.clone()));
        Self {
            namespace: pod.metadata.namespace.as_str().into(),
            apps: apps_of(&pod.metadata).into(),
            created: pod.metadata.creation_timestamp,
            is_deleting: pod.metadata.is_deleting(),
            scheduling: match pod.node.as_str() {
                "" if pod.gated => Scheduling::Gated,
                "" if pod.message.is_empty() => Scheduling::Queued,
                "" => Scheduling::Unschedulable,
                node => Scheduling::Bound(node.into()),
            },
            runs_a_container: pod.containers.iter().any(|container| container.state == State::Running),
            images: of_containers.chain(of_volumes).take(MAX_IMAGES).collect(),
        }
    }
}

/// A ReplicaSet is named after its Deployment, and a Job after its CronJob, so neither has to be read.
fn apps_of(pod: &Meta) -> Vec<AppReference> {
    let Some(owner) = pod.controller() else { return Vec::new() };
    let app = |kind, name: &str| AppReference { kind, name: name.to_owned() };
    let (stem, suffix) = owner.name.rsplit_once('-').unwrap_or_default();
    match owner.kind.as_str() {
        "ReplicaSet" if pod.labels.get("pod-template-hash") == Some(suffix) => vec![app(AppKind::Deployment, stem)],
        "StatefulSet" => vec![app(AppKind::StatefulSet, &owner.name)],
        "DaemonSet" => vec![app(AppKind::DaemonSet, &owner.name)],
        "Job" if suffix.parse::<u64>().is_ok() => vec![app(AppKind::Job, &owner.name), app(AppKind::CronJob, stem)],
        "Job" => vec![app(AppKind::Job, &owner.name)],
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn a_pods_workload_follows_from_the_name_of_its_controller() {
        for (kind, name, expected) in [
            ("ReplicaSet", "my-web-5f2c1", &["Deployment my-web"][..]),
            ("ReplicaSet", "bare-set", &[]),
            ("StatefulSet", "db-1", &["StatefulSet db-1"]),
            ("DaemonSet", "agent", &["DaemonSet agent"]),
            ("Job", "nightly-29000000", &["Job nightly-29000000", "CronJob nightly"]),
            ("Job", "once", &["Job once"]),
            ("Workflow", "other", &[]),
        ] {
            let owners = json!([{"kind": kind, "name": name, "controller": true}]);
            let pod: AppPod =
                from_json(json!({"metadata": {"labels": {"pod-template-hash": "5f2c1"}, "ownerReferences": owners}}));
            assert_eq!(Vec::from_iter(pod.apps.iter().map(ToString::to_string)), expected, "{kind} {name}");
        }
    }
}
