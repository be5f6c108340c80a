//! Whether a pod waits or has waited for its images, from its status and the kubelet's Events. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Deserialize;

use crate::api::{HeldLayers, ImagePull, Meta, Object, text};
use crate::cli::answer::Answer;
use crate::cli::output::age;
use crate::image::{Fingerprint, PullFailure, RegistryFailure};

/// All that the answer rests on.
pub struct Facts {
    pub pod: Pod,
    pub events: Vec<Event>,
    /// Those of its namespace, if the user may read them.
    pub pulls: Option<Vec<ImagePull>>,
    /// Of the pod's own images, if the user may read inventories.
    pub copies: Option<Vec<ImageOnNode>>,
}

/// One name of an image in one node's inventory.
pub struct ImageOnNode {
    pub name: Fingerprint,
    pub node: String,
    pub layers: Option<HeldLayers>,
}

/// A pod, as far as its images are concerned.
pub type Pod = Object<PodSpec, PodStatus>;

/// Its spec.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    node_name: String,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    image: String,
    image_pull_policy: String,
}

/// Its status.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    conditions: Vec<Words>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    #[serde(rename = "imageID")]
    image_id: String,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: Words,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Words {
    r#type: String,
    reason: String,
    message: String,
}

/// An Event about the pod.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event {
    metadata: Meta,
    reason: String,
    message: String,
}

/// How it has gone with one image.
enum Course<'a> {
    /// With the kubelet's words.
    Failing(&'a str),
    Pulling(Timestamp),
    /// With how long that took, in the kubelet's words.
    Pulled(&'a str),
    Warm,
    NotAskedFor,
    /// The node has it, and the Events have expired.
    Forgotten,
}

impl Pod {
    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().chain(&self.spec.containers)
    }

    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.containers().map(|container| container.image.as_str())
    }
}

pub fn explain(facts: &Facts, now: Timestamp) -> Vec<Answer> {
    let pod = &facts.pod;
    if pod.spec.node_name.is_empty() {
        let scheduled = pod.status.conditions.iter().find(|condition| condition.r#type == "PodScheduled");
        let (waited, words) = (age(pod.metadata.creation_timestamp, now), scheduled.map_or("", |it| &it.message));
        let next =
            "if a node that should take it has a startup taint, `stowage why node/NAME` says what that waits for";
        return vec![Answer::with_next(
            format!("It has waited {waited} for a node, and not for an image. {words}"),
            next,
        )];
    }
    let mut seen = BTreeSet::new();
    let distinct = pod.containers().filter(|container| seen.insert(&container.image));
    distinct.map(|container| facts.about(container, now)).collect()
}

impl Facts {
    fn course(&self, container: &Container) -> Course<'_> {
        let mut statuses = self.pod.status.init_container_statuses.iter().chain(&self.pod.status.container_statuses);
        let status = statuses.find(|status| status.name == container.name);
        let quoted = format!("{:?}", container.image);
        let events = |start: &'static str| {
            let of_image = self.events.iter().filter(|event| event.message.contains(&quoted));
            of_image.filter(move |event| event.message.starts_with(start))
        };
        let time = |event: &&Event| event.metadata.creation_timestamp;
        let failures = ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];
        if let Some(waiting) = status.map(|it| &it.state.waiting).filter(|it| failures.contains(&it.reason.as_str())) {
            // An old kubelet's back-off does not repeat the cause.
            return Course::Failing(
                events("Failed to pull").max_by_key(time).map_or(&waiting.message, |it| &it.message),
            );
        }
        if let Some(pulled) = events("Successfully pulled").min_by_key(time) {
            let after_name = pulled.message.split_once(&quoted).map_or("", |(_, rest)| rest);
            return Course::Pulled(after_name.split(". Image size").next().unwrap_or_default().trim());
        }
        match events("Pulling").min_by_key(time) {
            _ if events("Container image").any(|event| event.reason == "Pulled") => Course::Warm,
            _ if status.is_some_and(|status| !status.image_id.is_empty()) => Course::Forgotten,
            Some(event) => Course::Pulling(time(&event)),
            None => Course::NotAskedFor,
        }
    }

    fn about(&self, container: &Container, now: Timestamp) -> Answer {
        let (image, node) = (&container.image, &self.pod.spec.node_name);
        let (waited, others) = (age(self.pod.metadata.creation_timestamp, now), self.other_nodes(image));
        match self.course(container) {
            Course::Failing(words) => {
                let (cause, next) = self.failure(container, words);
                Answer::with_next(
                    format!(
                        "It has waited {waited} for {image} on {node}, since {cause}.{others} The kubelet says: {words}"
                    ),
                    next,
                )
            }
            Course::Pulling(since) => {
                let cause = format!(
                    "It waits for {image}, which {node} has been pulling for {}{}.{others}",
                    age(since, now),
                    self.bytes(image)
                );
                Answer::with_next(cause, self.prevention(container))
            }
            Course::Pulled(time) => Answer::with_next(
                format!("It waited for {image}: {node} pulled that {time}.{others}"),
                self.prevention(container),
            ),
            Course::Warm => {
                let next = "if it was slow all the same, `kubectl describe` shows its other steps";
                Answer::with_next(format!("It did not wait for {image}, which was on {node} already"), next)
            }
            Course::NotAskedFor => {
                let next = "`kubectl describe` shows what comes first: its volumes, its network or an init container";
                Answer::with_next(format!("After {waited}, the kubelet of {node} has not yet asked for {image}"), next)
            }
            Course::Forgotten => {
                Answer::fact(format!("It has {image} on {node}. The Events that would tell of a wait have expired"))
            }
        }
    }

    fn failure(&self, container: &Container, words: &str) -> (&'static str, String) {
        match (RegistryFailure::classify(words), PullFailure::classify(words)) {
            (Some(RegistryFailure::Outage), _) => {
                ("the registry is down, or cannot be reached", self.in_an_outage(container))
            }
            (_, PullFailure::Missing) => {
                ("the registry has no such image", "correct its name or tag, or push it".to_owned())
            }
            (_, PullFailure::Denied) => {
                let next = "check its name, and give the pod or its service account an imagePullSecret for it";
                ("the registry refuses it", next.to_owned())
            }
            (_, PullFailure::NoPlatform) => (
                "it is not built for that node",
                "build it for the node's architecture, or select other nodes".to_owned(),
            ),
            (_, PullFailure::NoSpace) => {
                ("the node's disk is full", "ask an administrator to run `stowage clean`".to_owned())
            }
            _ => ("the kubelet cannot pull it", "correct what the kubelet names".to_owned()),
        }
    }

    fn in_an_outage(&self, container: &Container) -> String {
        let setting = "the chart's imagePull.ifRegistryFails=CopyFromNodes";
        match self.pull_of(&container.image) {
            _ if container.image_pull_policy == "Always" => {
                "with `imagePullPolicy: Always` no node can start it until the registry is back. IfNotPresent would"
                    .to_owned()
            }
            Some(_) => {
                format!("move it to a node that has the image. With {setting}, its node would copy that from others")
            }
            None => format!(
                "move it to a node that has the image. With the label stowage.dev/pre-pull=true on its namespace and {setting}, its node would copy that from others"
            ),
        }
    }

    fn prevention(&self, container: &Container) -> String {
        let (image, namespace) = (&container.image, &self.pod.metadata.namespace);
        let always = match container.image_pull_policy.as_str() {
            "Always" => ". With `imagePullPolicy: Always`, each start asks the registry all the same",
            _ => "",
        };
        let first = format!("`stowage pull {image} -n {namespace} --wait` before the pod is made");
        match self.pull_of(image).map(|pull| &pull.metadata.name) {
            Some(name) => format!(
                "the ImagePull {name} had not reached that node. {first} avoids the wait, and on a new node a startup taint with waitForImagePulls does{always}"
            ),
            None => format!(
                "{first} avoids the wait. The label stowage.dev/pre-pull=true on the namespace leaves it to the first pod of each rollout{always}"
            ),
        }
    }

    fn pull_of(&self, image: &str) -> Option<&ImagePull> {
        let has_it =
            |pull: &&ImagePull| pull.status.images.iter().any(|name| Fingerprint::of(name) == Fingerprint::of(image));
        self.pulls.iter().flatten().find(has_it)
    }

    fn bytes(&self, image: &str) -> String {
        let mut rows = self.pull_of(image).into_iter().flat_map(|pull| &pull.status.pulling);
        let row = rows
            .find(|row| row.node == self.pod.spec.node_name && Fingerprint::of(&row.image) == Fingerprint::of(image));
        row.map_or(String::new(), |row| format!(" ({} of {})", text::size(row.bytes_done), text::size(row.bytes_total)))
    }

    /// A sentence on the other nodes that have the image, with a space before it, as far as the user may know of them.
    fn other_nodes(&self, image: &str) -> String {
        let Some(copies) = &self.copies else {
            let words =
                |it: &ImagePull| format!(" The ImagePull {} has it on {} nodes.", it.metadata.name, it.status.ready);
            return self.pull_of(image).map(words).unwrap_or_default();
        };
        let others =
            || copies.iter().filter(|it| it.name == Fingerprint::of(image) && it.node != self.pod.spec.node_name);
        let all: BTreeSet<_> = others().map(|it| &it.node).collect();
        let holders: BTreeSet<_> =
            others().filter(|it| it.layers == Some(HeldLayers::All)).map(|it| &it.node).collect();
        match (all.is_empty(), holders.len()) {
            (true, _) => " No other node is known to have it.".to_owned(),
            (false, holders) => format!(" It is on {}, of which {holders} could serve its layers.", text::some_of(all)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, from_json};

    #[test]
    fn each_course_of_a_pull_has_its_cause_and_its_next_step() {
        let pulling = ("Pulling", r#"Pulling image "app:1""#);
        let pulled = r#"Successfully pulled image "app:1" in 41.2s (50s including waiting). Image size: 9 bytes."#;
        let failed = |words| ("Failed", words);
        for (waiting, image_id, event, cause, next) in [
            ("ContainerCreating", "", pulling, "has been pulling for 60s", "stowage pull app:1 -n team"),
            ("", "id", ("Pulled", pulled), "pulled that in 41.2s (50s including waiting). No other", "pre-pull=true"),
            ("", "id", ("Pulled", r#"Container image "app:1" already present on machine"#), "did not wait", "describe"),
            ("", "id", ("Pulled", r#"Container image "app:10" already present on machine"#), "have expired", ""),
            ("ContainerCreating", "", ("FailedMount", "no volume"), "not yet asked", "volumes"),
            (
                "ImagePullBackOff",
                "",
                failed(r#"Failed to pull image "app:1": app:1: not found"#),
                "no such image",
                "correct",
            ),
            (
                "ErrImagePull",
                "",
                failed(r#"Failed to pull image "app:1": 401 Unauthorized"#),
                "refuses",
                "imagePullSecret",
            ),
            (
                "ErrImagePull",
                "",
                failed(r#"Failed to pull image "app:1": dial tcp: refused"#),
                "is down",
                "CopyFromNodes",
            ),
        ] {
            let status = json!({"name": "main", "imageID": image_id, "state": {"waiting": {"reason": waiting}}});
            let pod = from_json(json!({
                "metadata": {"namespace": "team", "creationTimestamp": at(0)},
                "spec": {"nodeName": "n", "containers": [{"name": "main", "image": "app:1"}]},
                "status": {"containerStatuses": [status]},
            }));
            let event =
                from_json(json!({"metadata": {"creationTimestamp": at(0)}, "reason": event.0, "message": event.1}));
            let answer =
                explain(&Facts { pod, events: vec![event], pulls: None, copies: Some(Vec::new()) }, at(60)).remove(0);
            assert!(
                answer.cause.contains(cause) && answer.next.as_deref().unwrap_or_default().contains(next),
                "{answer:?}"
            );
        }
    }
}
