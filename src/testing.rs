//! Small builders for unit tests.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use proptest::test_runner::{Config, RngSeed};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::{Meta, NodeSet, Reason, Store};
use crate::image::{Reference, StoredImage};
use crate::nodes::Node;
use crate::pods::{Container, Pod, State};

/// The seed of property tests: `TEST_SEED`, or 1. It is printed, and so shown with a test that fails.
pub fn seed() -> u64 {
    let seed = std::env::var("TEST_SEED").map_or(1, |seed| seed.parse().expect("TEST_SEED must be a number"));
    println!("TEST_SEED={seed}");
    seed
}

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(seed()), failure_persistence: None, ..Config::default() }
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn from_json<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

pub fn store<T: DeserializeOwned>(objects: impl IntoIterator<Item = Value>) -> Store<T> {
    let entry = |object: Value| (from_json::<Meta>(object["metadata"].clone()).key(), Arc::new(from_json(object)));
    objects.into_iter().map(entry).collect()
}

pub fn hash(n: u8) -> String {
    format!("sha256:{}", format!("{n:02x}").repeat(32))
}

pub fn stored(id: u8, names: &[&str]) -> StoredImage {
    let (digests, tags) = names.iter().map(|name| name.to_string()).partition(|name| name.contains('@'));
    StoredImage { id: hash(id), tags, digests, bytes: 100 }
}

pub fn node(name: &str, labels: &[(&str, &str)]) -> Node {
    from_json(json!({
        "metadata": {"name": name, "uid": format!("uid-{name}"), "labels": labels.iter().copied().collect::<Value>()},
        "status": {"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"cpu": "4", "memory": "8Gi"}},
    }))
}

/// The inventory of [`node`]`(name)`, from the first second.
pub fn holder_inventory(name: &str, images: Value) -> Value {
    let owner = json!({"kind": "Node", "uid": format!("uid-{name}"), "controller": true});
    json!({"metadata": {"name": name, "ownerReferences": [owner]}, "status": {"observedTime": at(1), "images": images}})
}

pub fn nodes(all: impl IntoIterator<Item = Node>) -> Store<Node> {
    all.into_iter().map(|node| (node.name.clone(), Arc::new(node))).collect()
}

pub fn waiting(reason: &str, message: &str) -> State {
    State::Waiting { reason: reason.into(), message: message.into() }
}

pub fn exited(code: i32, message: &str) -> State {
    State::Exited { code, reason: String::new(), message: message.into(), at: at(0) }
}

pub fn pod_of<const N: usize>(containers: [(&str, State); N]) -> Pod {
    let container = |(name, state): (&str, State)| Container {
        digest: None,
        name: name.into(),
        image: name.into(),
        has_image: matches!(state, State::Exited { .. }),
        state,
    };
    Pod { containers: containers.map(container).into(), ..Pod::default() }
}

/// Compares what would be sent to the API server with `src/snapshots/NAME.snap`. See `docs/testing.md`.
#[track_caller]
pub fn assert_pinned(name: &str, value: &impl Serialize) {
    let mut json = json!(value);
    crate::api::strip_nulls(&mut json);
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, serde_json::to_string_pretty(&json).unwrap());
    });
}

/// An ImageJob that a planner has asked for, whose nodes report as a test says.
pub struct AskedJob {
    pub manifest: Value,
    /// What the registry gives for its first image.
    pub digest: Option<String>,
    /// By node: the cause of its failure, or `None` if it has the images.
    reports: BTreeMap<String, Option<Reason>>,
}

impl AskedJob {
    pub fn new(mut manifest: Value, now: i64) -> Self {
        let metadata = &mut manifest["metadata"];
        (metadata["uid"], metadata["creationTimestamp"]) =
            (json!(format!("{}-{now}", metadata["name"])), json!(at(now)));
        Self { manifest, digest: None, reports: BTreeMap::new() }
    }

    pub fn name(&self) -> &str {
        self.manifest["metadata"]["name"].as_str().unwrap()
    }

    pub fn nodes(&self) -> Vec<String> {
        from_json(self.manifest["spec"]["nodeNames"].clone())
    }

    /// Ends the task of one node, or with `""` of all that have not ended. A failure is about the first image.
    pub fn report(&mut self, node: &str, failure: Option<Reason>, now: i64) {
        let (nodes, image) = (self.nodes(), self.manifest["spec"]["pull"][0].as_str().unwrap());
        if self.reports.len() == nodes.len() {
            return;
        }
        for name in nodes.iter().filter(|name| node.is_empty() || *name == node) {
            self.reports.entry(name.clone()).or_insert(failure);
        }
        let image = image.parse::<Reference>().unwrap().to_string();
        let problem = |node, reason: Reason| json!({"node": node, "image": image, "reason": reason, "message": "why"});
        let failures: Vec<_> = self.reports.iter().filter_map(|(node, it)| Some(problem(node, (*it)?))).collect();
        let ready: Vec<_> =
            self.reports.iter().filter(|(_, it)| it.is_none()).map(|(it, _)| format!("uid-{it}")).collect();
        let cold = self.reports.iter().filter(|(_, it)| it.is_some_and(Reason::is_lack_of_room));
        let cold: Vec<_> = cold.map(|(it, _)| format!("uid-{it}")).collect();
        let open = nodes.iter().filter(|node| !self.reports.contains_key(*node));
        let tasks: Vec<_> = open.map(|node| json!({"node": node, "step": "KubeletPull", "images": "k"})).collect();
        let mut status = json!({
            "desired": nodes.len(), "succeeded": ready.len(), "failed": failures.len(), "failures": failures,
            "readyNodes": ready.iter().map(String::as_str).collect::<NodeSet>(),
            "coldNodes": cold.iter().map(String::as_str).collect::<NodeSet>(),
            "resolved": self.digest.iter().filter(|_| !ready.is_empty()).map(|it| json!({"image": image, "digest": it})).collect::<Value>(),
        });
        if tasks.is_empty() {
            let is_bad = self.reports.values().all(|failure| failure.is_some_and(Reason::is_bad_image));
            let reason = if is_bad { "BadImage" } else { "NodesFailed" };
            (status["phase"], status["completionTime"]) =
                (json!(if failures.is_empty() { "Completed" } else { "Failed" }), json!(at(now)));
            status["conditions"] = json!([{"type": "Failed", "status": if failures.is_empty() { "False" } else { "True" }, "reason": reason}]);
        } else {
            (status["phase"], status["progress"]) = (json!("Running"), json!({"tasks": tasks}));
        }
        self.manifest["status"] = status;
    }
}
