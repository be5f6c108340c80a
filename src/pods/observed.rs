//! A pod, cut down to what planners read.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;

use super::identity::{HELPER, JOB_LABEL, JOB_UID_LABEL, ROLE_LABEL};
use crate::api::{Kind, Labels, Meta, Object, text};

// Any tenant can put Stowage's label on a pod of its own. These limits are far above what a real pod needs.
const MAX_CONTAINERS: usize = 1000;
const MAX_OWNERS: usize = 8;
const MAX_LABEL_BYTES: usize = 8 << 10;
const MAX_IMAGE_BYTES: usize = 1024;
const MAX_DIGEST_BYTES: usize = 135;
const MAX_MESSAGE_BYTES: usize = 8 << 10;

/// A pod as the cache holds it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, Status>")]
pub struct Pod {
    pub metadata: Meta,
    /// Empty until it is scheduled.
    pub node: String,
    pub phase: PodPhase,
    /// Why the kubelet refused or evicted it.
    pub reason: String,
    /// The kubelet's words on that, or the scheduler's on why it has no node.
    pub message: String,
    pub gated: bool,
    /// Admission may have added those of its service account.
    pub has_pull_secrets: bool,
    /// Init containers first.
    pub containers: Vec<Container>,
    pub volume_images: Vec<String>,
}

/// How a pod names its ImageJob.
#[derive(Clone, Copy, Debug)]
pub struct JobOfPod<'a> {
    pub name: &'a str,
    pub uid: &'a str,
}

/// A pod's `status.phase`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum PodPhase {
    Running,
    Succeeded,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

/// One of a pod's containers, init containers included, with its status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub name: String,
    pub image: String,
    pub has_image: bool,
    /// The digest by which a registry gave that image to the node.
    pub digest: Option<Box<str>>,
    pub state: State,
}

/// What the kubelet last reported of a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Unreported,
    Waiting {
        reason: String,
        message: String,
    },
    Running,
    Exited {
        code: i32,
        reason: String,
        message: String,
        at: Timestamp,
    },
}

impl Container {
    /// Whether the kubelet is done with its image, which it is before it tries to create the container.
    pub fn is_pulled(&self) -> bool {
        match &self.state {
            _ if self.has_image => true,
            State::Running => true,
            State::Waiting { reason, .. } => reason.starts_with("CreateContainer") || reason == "RunContainerError",
            State::Unreported | State::Exited { .. } => false,
        }
    }

    /// A kubelet shows a container that it has created, and not yet started, as waiting for no reason.
    pub fn is_running_or_about_to(&self) -> bool {
        match &self.state {
            State::Running => true,
            State::Waiting { reason, .. } => self.has_image && reason.is_empty(),
            State::Unreported | State::Exited { .. } => false,
        }
    }
}

impl Pod {
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    /// True a moment before [`Self::is_finished`], which waits for the sandbox to be torn down.
    pub fn has_ended(&self) -> bool {
        let exited = |container: &Container| matches!(container.state, State::Exited { .. });
        self.is_finished() || !self.containers.is_empty() && self.containers.iter().all(exited)
    }

    /// Whether it is at work, or will be.
    pub fn is_live(&self) -> bool {
        !self.has_ended() && !self.metadata.is_deleting()
    }

    /// Whether it may yet start a container. Stowage's own pods restart none and have no more work once deleted, so their
    /// phase need not be waited for.
    pub fn needs_its_images(&self) -> bool {
        if self.role().is_empty() { !self.is_finished() } else { self.is_live() }
    }

    pub fn has_failed(&self) -> bool {
        let crashed = |container: &Container| matches!(container.state, State::Exited { code, .. } if code != 0);
        self.phase == PodPhase::Failed || self.containers.iter().any(crashed)
    }

    pub fn container(&self, name: &str) -> Option<&Container> {
        self.containers.iter().find(|container| container.name == name)
    }

    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.containers.iter().map(|container| &container.image).chain(&self.volume_images).map(String::as_str)
    }

    /// Whether it keeps an autoscaler from taking its node for empty. Stowage's pods on nodes do not count.
    pub fn occupies_its_node(&self) -> bool {
        // A static pod's mirror is owned by its Node.
        let is_part_of_node = self.metadata.controller().is_some_and(|it| matches!(&*it.kind, "DaemonSet" | "Node"));
        !self.is_finished() && !is_part_of_node && self.role().is_empty()
    }

    pub fn role(&self) -> &str {
        self.metadata.labels.get(ROLE_LABEL).unwrap_or_default()
    }

    /// The ImageJob that it says it works for. A helper belongs to the job's requester, and so says it in labels.
    pub fn job(&self) -> Option<JobOfPod<'_>> {
        let meta = &self.metadata;
        if self.role() == HELPER {
            return Some(JobOfPod { name: meta.labels.get(JOB_LABEL)?, uid: meta.labels.get(JOB_UID_LABEL)? });
        }
        meta.owner_of_kind(Kind::IMAGE_JOB.name).map(|job| JobOfPod { name: &job.name, uid: &job.uid })
    }

    pub fn works_for(&self, job: &Meta) -> bool {
        self.job().is_some_and(|own| own.uid == job.uid)
    }

    /// Roughly how many bytes it takes in a cache.
    pub fn footprint(&self) -> usize {
        let container_bytes = |container: &Container| {
            let words = match &container.state {
                State::Waiting { reason, message } | State::Exited { reason, message, .. } => {
                    reason.len() + message.len()
                }
                State::Unreported | State::Running => 0,
            };
            let digest = container.digest.as_deref().map_or(0, str::len);
            size_of::<Container>() + container.name.len() + container.image.len() + digest + words
        };
        let containers: usize = self.containers.iter().map(container_bytes).sum();
        let volumes: usize = self.volume_images.iter().map(|image| size_of::<String>() + image.len()).sum();
        let words = self.node.len() + self.reason.len() + self.message.len();
        size_of::<Self>() + self.metadata.heap_bytes() + containers + volumes + words
    }

    /// Whether the kubelet has got as far as a container.
    pub fn has_started(&self) -> bool {
        self.containers.iter().any(|container| matches!(container.state, State::Running | State::Exited { .. }))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    init_containers: Vec<Declared>,
    containers: Vec<Declared>,
    ephemeral_containers: Vec<Declared>,
    scheduling_gates: Vec<serde::de::IgnoredAny>,
    image_pull_secrets: Vec<serde::de::IgnoredAny>,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Declared {
    name: String,
    image: String,
}

#[derive(Deserialize)]
struct Volume {
    image: Option<VolumeImage>,
}

#[derive(Deserialize)]
struct VolumeImage {
    reference: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: PodPhase,
    reason: String,
    message: String,
    conditions: Vec<PodCondition>,
    init_container_statuses: Vec<Reported>,
    container_statuses: Vec<Reported>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodCondition {
    r#type: String,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reported {
    name: String,
    #[serde(rename = "imageID")]
    image_id: String,
    state: States,
}

#[derive(Default, Deserialize)]
struct States {
    waiting: Option<Detail>,
    running: Option<Detail>,
    terminated: Option<Detail>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Detail {
    reason: String,
    message: String,
    exit_code: i32,
    finished_at: Option<Timestamp>,
}

impl From<States> for State {
    fn from(states: States) -> Self {
        match states {
            States { terminated: Some(Detail { reason, message, exit_code, finished_at }), .. } => {
                let message = shortened(message, MAX_MESSAGE_BYTES);
                Self::Exited { code: exit_code, reason, message, at: finished_at.unwrap_or_default() }
            }
            States { running: Some(_), .. } => Self::Running,
            States { waiting: Some(Detail { reason, message, .. }), .. } => {
                Self::Waiting { reason, message: shortened(message, MAX_MESSAGE_BYTES) }
            }
            _ => Self::Unreported,
        }
    }
}

impl From<Object<Spec, Status>> for Pod {
    fn from(Object { metadata, spec, status }: Object<Spec, Status>) -> Self {
        let reports = status.init_container_statuses.into_iter().chain(status.container_statuses);
        let mut reports: BTreeMap<_, _> = reports.map(|report| (report.name.clone(), report)).collect();
        let declared = spec.init_containers.into_iter().chain(spec.containers).chain(spec.ephemeral_containers);
        let containers = declared.take(MAX_CONTAINERS).map(|Declared { name, image }| {
            let report = reports.remove(&name).unwrap_or_default();
            let image = shortened(image, MAX_IMAGE_BYTES);
            let digest = report.image_id.split_once('@').map(|(_, digest)| digest);
            let digest = digest.filter(|digest| digest.len() <= MAX_DIGEST_BYTES).map(Box::from);
            Container { name, image, has_image: !report.image_id.is_empty(), digest, state: report.state.into() }
        });
        let unscheduled =
            status.conditions.into_iter().find(|each| each.r#type == "PodScheduled" && spec.node_name.is_empty());
        let volume_images = spec.volumes.into_iter().filter_map(|volume| volume.image?.reference);
        Self {
            metadata: trimmed(metadata),
            containers: containers.collect(),
            node: spec.node_name,
            phase: status.phase,
            reason: status.reason,
            message: shortened(unscheduled.map_or(status.message, |condition| condition.message), MAX_MESSAGE_BYTES),
            gated: !spec.scheduling_gates.is_empty(),
            has_pull_secrets: !spec.image_pull_secrets.is_empty(),
            volume_images: volume_images.take(MAX_CONTAINERS).map(|image| shortened(image, MAX_IMAGE_BYTES)).collect(),
        }
    }
}

/// Text within the limit is left exactly as it is.
fn shortened(words: String, limit: usize) -> String {
    if words.len() <= limit { words } else { text::clip(&words, limit) }
}

fn trimmed(mut metadata: Meta) -> Meta {
    metadata.owner_references.retain(|owner| owner.is_plausible());
    metadata.owner_references.truncate(MAX_OWNERS);
    metadata.owner_references.shrink_to_fit();
    if metadata.labels.heap_bytes() > MAX_LABEL_BYTES {
        let read_by_planners = [ROLE_LABEL, JOB_LABEL, JOB_UID_LABEL];
        metadata.labels = metadata.labels.iter().filter(|(key, _)| read_by_planners.contains(key)).collect();
    }
    if metadata.annotations.heap_bytes() > MAX_LABEL_BYTES {
        metadata.annotations = Labels::default();
    }
    metadata
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{exited, from_json, pod_of, waiting};

    #[test]
    fn only_a_pod_of_stowages_is_done_with_its_images_before_its_phase_says_so() {
        let (deleted, stuck) = (Some("2026-01-01T00:00:00Z"), || waiting("ImagePullBackOff", ""));
        for (role, state, deletion, expected) in [
            ("worker", exited(0, ""), None, false),
            ("worker", State::Running, None, true),
            ("worker", stuck(), None, true),
            ("worker", stuck(), deleted, false),
            ("", exited(1, ""), None, true),
            ("", stuck(), deleted, true),
        ] {
            let metadata = from_json(json!({"labels": {ROLE_LABEL: role}, "deletionTimestamp": deletion}));
            assert_eq!(Pod { metadata, ..pod_of([("main", state)]) }.needs_its_images(), expected, "{role}");
        }
    }

    #[test]
    fn a_container_that_has_been_created_is_about_to_run() {
        let with = |has_image, state| Container { has_image, state, ..Container::default() }.is_running_or_about_to();
        assert!(with(true, waiting("", "")));
        assert!(!with(false, waiting("", "")) && !with(true, waiting("RunContainerError", "")));
    }

    #[test]
    fn little_is_kept_of_a_huge_pod() {
        let many = |item: fn(usize) -> Value| (0..20_000).map(item).collect::<Value>();
        let mut labels: Value = (0..20_000).map(|n| (format!("stowage.dev/{n}"), "x")).collect();
        labels[crate::pods::ROLE_LABEL] = json!("helper");
        let mut containers = many(|n| json!({"name": n.to_string(), "image": "a"}));
        containers[0]["image"] = json!("g".repeat(1 << 20));
        let pod: Pod = from_json(json!({
            "metadata": {"labels": labels, "annotations": labels, "ownerReferences": many(|_| json!({"name": "a"}))},
            "spec": {"containers": containers},
            "status": {"message": "g".repeat(1 << 20), "containerStatuses": many(|n| json!({"name": n.to_string()}))},
        }));
        assert_eq!((pod.role(), pod.containers.len()), ("helper", MAX_CONTAINERS));
        assert!(pod.footprint() < 256 << 10 && format!("{pod:?}").len() < 256 << 10);
    }
}
