//! The planners, on the cases of Kueue's contract that are hard to stage on a cluster.

mod answers;
mod gangs;
mod limits;
mod pinned;
mod queues;
mod stale;

use std::sync::Arc;

use serde_json::{Value, json};

use super::plan::plan;
use super::presence::RecentImages;
use super::report::{FinalAnswer, WorkloadPlan};
use super::view::View;
use super::warming;
use crate::api::Store;
use crate::cluster::{Effect, Refusals};
use crate::image::Fingerprint;
use crate::kueue::{
    CHECK_PROGRESS, CONTROLLER_NAME, CheckState, IMAGES_READY, KueueState, MULTI_KUEUE, PROVISIONING, Staleness,
    Version, Workload,
};
use crate::nodes::{InventorySummary, Node};
use crate::pods::{Pod, State};
use crate::settings::Settings;
use crate::testing::{at, exited, from_json, node, nodes, store, waiting};

const MISSING: &str = "a.io/app:1: not found";

struct Bench {
    workloads: Vec<Value>,
    config: Value,
    queue: Value,
    limits: Value,
    version: Version,
    stale: Option<Staleness>,
    nodes: Store<Node>,
    pods: Store<Pod>,
    recent: RecentImages,
    settings: Settings,
    now: i64,
}

fn condition(kind: &str, time: i64) -> Value {
    json!({"type": kind, "status": "True", "reason": kind, "message": "", "lastTransitionTime": at(time)})
}

fn queued(name: &str, priority: i32) -> Value {
    let pod_set =
        json!({"name": "main", "count": 2, "template": {"spec": {"containers": [{"image": format!("{name}:1")}]}}});
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": "job", "controller": true, "blockOwnerDeletion": true});
    json!({
        "metadata": {"name": name, "namespace": "team", "uid": name, "generation": 1, "ownerReferences": [owner]},
        "spec": {"queueName": "local", "priority": priority, "podSets": [pod_set]},
    })
}

impl Bench {
    /// One workload, `app`, that holds quota on the flavor of `gpu-1` and `gpu-2`.
    fn new() -> Self {
        let gpu = |name: &str| Node {
            taints: from_json(json!([{"key": "gpu", "effect": "NoSchedule"}])),
            ..node(name, &[("pool", "gpu"), ("kubernetes.io/hostname", &format!("host-{name}"))])
        };
        let groups = json!([{"coveredResources": ["pods"], "flavors": [{"name": "gpu"}, {"name": "cpu"}]}]);
        let mut bench = Self {
            workloads: vec![queued("app", 0)],
            config: json!({}),
            queue: json!({"namespaceSelector": {}, "resourceGroups": groups, "admissionChecks": ["images"]}),
            limits: json!([]),
            version: Version::Beta2,
            stale: None,
            nodes: nodes([gpu("gpu-1"), gpu("gpu-2"), node("cpu-1", &[("pool", "cpu")])]),
            pods: Store::new(),
            recent: RecentImages::default(),
            settings: Settings::default(),
            now: 0,
        };
        bench.reserve("gpu");
        bench
    }

    /// As Kueue does after an eviction: the entries are reset, and our condition stays.
    fn reserve(&mut self, flavor: &str) {
        let (now, status) = (self.now, &mut self.workloads[0]["status"]);
        let ours = status["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["type"] == IMAGES_READY || it["type"] == CHECK_PROGRESS)
            .cloned();
        status["conditions"] = [condition("QuotaReserved", now)].into_iter().chain(ours).collect();
        status["admission"] = json!({"podSetAssignments": [{"name": "main", "flavors": {"pods": flavor}}]});
        status["admissionChecks"] = json!([{"name": "images", "state": "Pending"}]);
        let evictions = status["schedulingStats"]["evictions"][0]["count"].as_i64().map_or(0, |count| count + 1);
        status["schedulingStats"] = json!({"evictions": [{"count": evictions}]});
    }

    fn set(&mut self, path: &str, value: Value) {
        *path.split('/').fold(&mut self.workloads[0], |at, key| match key.parse::<usize>() {
            Ok(index) => &mut at[index],
            Err(_) => &mut at[key],
        }) = value;
    }

    fn add_check(&mut self, entry: Value) {
        self.workloads[0]["status"]["admissionChecks"].as_array_mut().unwrap().push(entry);
    }

    fn world(&self) -> KueueState {
        let named = |name: &str, spec: Value| json!({"metadata": {"name": name}, "spec": spec});
        let in_team = |name: &str, spec: Value| json!({"metadata": {"name": name, "namespace": "team"}, "spec": spec});
        let ours = json!({"controllerName": CONTROLLER_NAME, "retryDelayMinutes": 1, "parameters": {"apiGroup": "stowage.dev", "kind": "ImageCheckConfig", "name": "config"}});
        let others = [("provision", PROVISIONING), ("multi", MULTI_KUEUE)]
            .map(|(name, controller)| named(name, json!({"controllerName": controller})));
        let gpu = json!({"nodeLabels": {"pool": "gpu"}, "tolerations": [{"key": "gpu", "operator": "Exists"}]});
        KueueState {
            version: self.version,
            stale: self.stale.clone(),
            known_protection: Arc::default(),
            checks: Arc::new(store(
                [named("images", ours.clone()), named("more-images", ours)].into_iter().chain(others),
            )),
            configs: Arc::new(store([named("config", self.config.clone())])),
            workloads: Arc::new(store(self.workloads.clone())),
            cluster_queues: Arc::new(store([named("main", self.queue.clone())])),
            local_queues: Arc::new(store([in_team("local", json!({"clusterQueue": "main"}))])),
            flavors: Arc::new(store([named("gpu", gpu), named("cpu", json!({"nodeLabels": {"pool": "cpu"}}))])),
            namespaces: Arc::new(store([named("team", json!({}))])),
            limits: Arc::new(store([in_team("limits", json!({"limits": self.limits}))])),
        }
    }

    /// Plans, and carries the plans out. Returns the manifests of the pods that were made.
    fn run(&mut self, planner: impl Fn(&View<'_>) -> Vec<WorkloadPlan>) -> Vec<Value> {
        let (kueue, inventories, refusals, settings) =
            (&self.world(), &Store::new(), &Refusals::default(), &self.settings);
        let plans = planner(&View {
            kueue,
            nodes: &self.nodes,
            inventories,
            pods: &self.pods,
            recent: &self.recent,
            refusals,
            settings,
        });
        let mut created = Vec::new();
        for WorkloadPlan { target, plan, pulled, answer } in plans {
            let has_series = |answer: FinalAnswer| super::final_answers().any(|it| it == (answer.state, answer.reason));
            assert!(answer.is_none_or(has_series), "{answer:?} has no series");
            self.recent.note_pulls("team", pulled, at(self.now));
            if let Some(new) = plan.status {
                let status = &mut self
                    .workloads
                    .iter_mut()
                    .find(|it| it["metadata"]["name"] == target.name.as_str())
                    .unwrap()["status"];
                for (list, key) in [("conditions", "type"), ("admissionChecks", "name")] {
                    let ours = json!(new)[list].as_array().cloned().unwrap_or_default();
                    let others = status[list]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter(|old| ours.iter().all(|new| new[key] != old[key]));
                    status[list] = ours.iter().chain(others).cloned().collect();
                }
                status["requeueState"] = new.requeue_state.map_or(json!({}), |requeue| json!(requeue));
            }
            for effect in plan.before.into_iter().chain(plan.effects) {
                match effect {
                    Effect::Create(pod) => {
                        let mut pod = json!(pod);
                        pod["metadata"]["creationTimestamp"] = json!(at(self.now));
                        self.pods.extend(store([pod.clone()]));
                        created.push(pod);
                    }
                    Effect::ForceDelete(target) => drop(self.pods.remove(&format!("team/{}", target.name))),
                    _ => {}
                }
            }
        }
        created
    }

    fn pass(&mut self) -> Vec<Value> {
        let now = at(self.now);
        self.run(|view| vec![plan(view, "team/app", now)])
    }

    fn warm(&mut self) -> Vec<String> {
        let now = at(self.now);
        let describe = |pod: &Value| {
            format!("{} {}", pod["metadata"]["labels"]["stowage.dev/workload"], pod["spec"]["nodeName"])
                .replace('"', "")
        };
        self.run(|view| warming::plan(view, now)).iter().map(describe).collect()
    }

    fn helped_nodes(&mut self) -> Vec<String> {
        self.pass().iter().map(|pod| pod["spec"]["nodeName"].as_str().unwrap().to_owned()).collect()
    }

    /// The kubelet's report on every pod of a node, or with `""`, of all nodes.
    fn report(&mut self, node: &str, state: &State) {
        for pod in self.pods.values_mut().filter(|pod| node.is_empty() || pod.node == node) {
            for container in Arc::make_mut(pod).containers.iter_mut().filter(|it| it.name.contains("pull")) {
                (container.state, container.has_image) = (state.clone(), matches!(state, State::Exited { .. }));
            }
        }
    }

    /// Makes pods, lets them fail, and plans again.
    fn fail_with(&mut self, message: &str) {
        self.pass();
        self.report("", &waiting("ErrImagePull", message));
        self.pass();
    }

    fn answer(&self) -> (CheckState, String) {
        let workload = self.world().workloads["team/app"].clone();
        (
            workload.checks.iter().find(|entry| entry.name == "images").unwrap().state,
            workload.images_ready().unwrap().reason.clone(),
        )
    }
}

fn is(state: CheckState, reason: &str) -> (CheckState, String) {
    (state, reason.to_owned())
}
