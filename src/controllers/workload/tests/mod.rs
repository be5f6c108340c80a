//! The planners, on the cases of Kueue's contract that are hard to stage on a cluster.

mod access;
mod answers;
mod gangs;
mod limits;
mod owners;
mod parking;
mod pinned;
mod queues;
mod stale;
mod wide;

use std::sync::Arc;

use serde_json::{Value, json};

use super::plan::plan;
use super::presence::RecentImages;
use super::report::{FinalAnswer, WorkloadPlan};
use super::view::View;
use super::warming;
use crate::api::{Kind, Reason, Store};
use crate::cluster::{Child, Effect, Refusals};
use crate::image::Fingerprint;
use crate::kueue::{
    CHECK_PROGRESS, CONTROLLER_NAME, CheckState, IMAGES_READY, KueueState, MULTI_KUEUE, PROVISIONING, Staleness,
    Version, Workload,
};
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;
use crate::settings::Settings;
use crate::testing::{AskedJob, at, from_json, node, nodes, store};

const MISSING: Option<Reason> = Some(Reason::ImageNotFound);
const PULLED: Option<Reason> = None;

struct Bench {
    workloads: Vec<Value>,
    config: Value,
    queue: Value,
    /// The pods and StatefulSets that Kueue manages.
    queued_pods: Vec<Value>,
    stateful_sets: Vec<Value>,
    runtime_classes: Vec<Value>,
    dry_runs: Store<crate::kueue::DryRuns>,
    jobs: Vec<AskedJob>,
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
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": true, "blockOwnerDeletion": true});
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
            queued_pods: Vec::new(),
            stateful_sets: Vec::new(),
            runtime_classes: Vec::new(),
            dry_runs: Store::new(),
            jobs: Vec::new(),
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
            dry_runs: Arc::new(self.dry_runs.clone()),
            checks: Arc::new(store(
                [named("images", ours.clone()), named("more-images", ours)].into_iter().chain(others),
            )),
            configs: Arc::new(store([named("config", self.config.clone())])),
            workloads: Arc::new(store(self.workloads.clone())),
            cluster_queues: Arc::new(store([named("main", self.queue.clone())])),
            local_queues: Arc::new(store([in_team("local", json!({"clusterQueue": "main"}))])),
            flavors: Arc::new(store([named("gpu", gpu), named("cpu", json!({"nodeLabels": {"pool": "cpu"}}))])),
            namespaces: Arc::new(store([named("team", json!({}))])),
            queued_pods: Arc::new(store(self.queued_pods.clone())),
            job_pods: Arc::default(),
            stateful_sets: Arc::new(store(self.stateful_sets.clone())),
        }
    }

    /// Plans, and carries the plans out. Returns the manifests of the jobs and pods that were made.
    fn run(&mut self, planner: impl Fn(&View<'_>) -> Vec<WorkloadPlan>) -> Vec<Value> {
        let plans = planner(&View {
            kueue: &self.world(),
            nodes: &self.nodes,
            inventories: &Store::new(),
            pods: &self.pods,
            jobs: &store(self.jobs.iter().map(|job| job.manifest.clone())),
            limit_ranges: &Store::new(),
            runtime_classes: &store(self.runtime_classes.clone()),
            recent: &self.recent,
            refusals: &Refusals::default(),
            settings: &self.settings,
        });
        let mut created = Vec::new();
        for WorkloadPlan { target, plan, pulled, answer } in plans {
            let has_series = |answer: FinalAnswer| super::final_answers().any(|it| it == (answer.state, answer.reason));
            assert!(answer.is_none_or(has_series), "{answer:?} has no series");
            self.recent.note_pulls("team", pulled, at(self.now));
            if let Some(new) = plan.status {
                let status = &mut self.workload(&target.name)["status"];
                for (list, key) in [("conditions", "type"), ("admissionChecks", "name")] {
                    let ours = json!(new)[list].as_array().cloned().unwrap_or_default();
                    let old = status[list].as_array().into_iter().flatten();
                    let others = old.filter(|old| ours.iter().all(|new| new[key] != old[key]));
                    status[list] = ours.iter().chain(others).cloned().collect();
                }
                status["requeueState"] = new.requeue_state.map_or(json!({}), |requeue| json!(requeue));
            }
            created.extend(plan.before.into_iter().chain(plan.effects).filter_map(|effect| self.carry_out(effect)));
        }
        created
    }

    fn workload(&mut self, name: &str) -> &mut Value {
        self.workloads.iter_mut().find(|it| it["metadata"]["name"] == name).unwrap()
    }

    /// Returns the manifest of what it has created.
    fn carry_out(&mut self, effect: Effect) -> Option<Value> {
        match effect {
            Effect::Create(Child::Job(job)) => {
                let job = AskedJob::new(json!(job), self.now);
                let manifest = self.jobs.iter().all(|it| it.name() != job.name()).then(|| job.manifest.clone())?;
                self.jobs.push(job);
                return Some(manifest);
            }
            Effect::Create(pod) => {
                let mut pod = json!(pod);
                pod["metadata"]["creationTimestamp"] = json!(at(self.now));
                self.pods.extend(store([pod.clone()]));
                return Some(pod);
            }
            Effect::Delete(target) => self.jobs.retain(|job| job.name() != target.name),
            Effect::ForceDelete(target) => drop(self.pods.remove(&format!("team/{}", target.name))),
            Effect::Patch(target, mut patch) if target.kind == Kind::IMAGE_JOB => {
                let job = self.jobs.iter_mut().find(|job| job.name() == target.name).unwrap();
                job.manifest["metadata"]["annotations"] = patch["metadata"]["annotations"].take();
            }
            Effect::Patch(target, mut patch) => {
                crate::api::strip_nulls(&mut patch);
                let workload = self.workload(&target.name);
                workload["metadata"]["annotations"] = patch["metadata"]["annotations"].take();
                workload["spec"]["active"] = patch["spec"]["active"].take();
                // Kueue takes the quota of a workload that is deactivated.
                workload["status"]["conditions"].as_array_mut().unwrap().retain(|it| it["type"] != "QuotaReserved");
            }
            _ => {}
        }
        None
    }

    fn pass(&mut self) -> Vec<Value> {
        let now = at(self.now);
        self.run(|view| vec![plan(view, "team/app", now)])
    }

    /// For each node of each new job, the workload's name and the node's.
    fn warm(&mut self) -> Vec<String> {
        let now = at(self.now);
        let jobs = self.run(|view| warming::plan(view, now));
        let describe = |job: &Value| {
            let name = job["spec"]["requestedBy"]["name"].as_str().unwrap();
            nodes_of(job).iter().map(|node| format!("{name} {node}")).collect::<Vec<_>>()
        };
        jobs.iter().flat_map(describe).collect()
    }

    fn helped_nodes(&mut self) -> Vec<String> {
        self.pass().iter().flat_map(nodes_of).collect()
    }

    /// Ends the task of every job on a node, or with `""`, on all nodes.
    fn report(&mut self, node: &str, failure: Option<Reason>) {
        self.jobs.iter_mut().for_each(|job| job.report(node, failure, self.now));
    }

    /// Asks for jobs, lets them end, and plans again.
    fn pull(&mut self, failure: Option<Reason>) {
        self.pass();
        self.report("", failure);
        self.pass();
    }

    fn message(&self) -> String {
        self.world().workloads["team/app"].images_ready().unwrap().message.clone()
    }

    fn standing(&self) -> Standing {
        match (self.workloads[0]["spec"]["active"] != false, self.world().workloads["team/app"].parking.is_some()) {
            (true, false) => Standing::Active,
            (false, true) => Standing::Parked,
            (false, false) => Standing::Rejected,
            (true, true) => panic!("an active workload is marked as parked"),
        }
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

#[derive(Debug, PartialEq)]
enum Standing {
    Active,
    Parked,
    Rejected,
}

fn nodes_of(job: &Value) -> Vec<String> {
    from_json(job["spec"]["nodeNames"].clone())
}
