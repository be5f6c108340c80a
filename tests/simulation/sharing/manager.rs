//! The I/O of the job controller and of the manager's channel, against an API server that only counts writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};
use stowage::api::{ImageJob, Kind, NodeTask, Phase, Store};
use stowage::cluster::{Effect, Refusals};
use stowage::controllers::job::names::pod_name;
use stowage::controllers::job::order::{Inputs, PodBuilder};
use stowage::controllers::job::plan::{JobPlan, plan};
use stowage::controllers::job::view::{PodReports, View, WorkerState, logs_to_read};
use stowage::limits::Slots;
use stowage::nodes::{InventorySummary, Node};
use stowage::pods::{Pod, WORKER};
use stowage::protect::Protection;
use stowage::protocol::{Answer, Record, Report, Summary};
use stowage::settings::Settings;
use stowage::share::{Reporter, Workers};

use super::{Scenario, timestamp};
use crate::sim::{NAMESPACE, decode};

pub struct Manager {
    job: ImageJob,
    nodes: Store<Node>,
    inventories: Store<InventorySummary>,
    pods: Store<Pod>,
    /// By the pod's name, which is also its UID.
    manifests: BTreeMap<String, Value>,
    /// The pods whose workers have logged their record.
    logged: BTreeSet<String>,
    settings: Settings,
    memory: Memory,
    /// A restart puts it off.
    next_reconcile: f64,
    pub writes: u32,
}

/// All that a restart loses.
#[derive(Default)]
struct Memory {
    slots: Slots,
    workers: Workers,
    /// The pods whose logs have been read.
    read: BTreeSet<String>,
    /// Workers find a new manager only once it has reconciled their job.
    is_reachable: bool,
}

fn key(pod: &str) -> String {
    format!("{NAMESPACE}/{pod}")
}

impl Manager {
    pub fn new(scenario: Scenario) -> Self {
        let node = |number: usize| {
            let (name, zone) = (number.to_string(), (number % scenario.zones).to_string());
            let pool = if number < scenario.nodes { "new" } else { "old" };
            let labels = [("topology.kubernetes.io/zone", zone.as_str()), ("pool", pool)].into_iter().collect();
            let node =
                Node { name: name.clone(), uid: name.clone(), labels, ready: true, linux: true, ..Node::default() };
            (name, Arc::new(node))
        };
        let inventory = |number: usize| {
            let metadata = json!({"ownerReferences": [{"uid": number.to_string(), "controller": true}]});
            let images =
                json!([{"id": "sha256:00000000", "names": ["r.io/model:1"], "bytes": 1 << 30, "layers": "All"}]);
            let status = json!({"observedTime": timestamp(0.0), "images": images});
            (number.to_string(), Arc::new(decode(&json!({"metadata": metadata, "status": status}))))
        };
        let spec = json!({"pull": ["r.io/model:1"], "nodeSelector": {"pool": "new"}, "parallelism": scenario.parallelism, "nodeTimeout": "1h"});
        let (namespace, endpoint) = (NAMESPACE.to_owned(), Some("first".to_owned()));
        Self {
            job: decode(&json!({"metadata": {"name": "job", "uid": "job", "generation": 1}, "spec": spec})),
            nodes: (0..scenario.nodes + scenario.holders).map(node).collect(),
            inventories: (scenario.nodes..scenario.nodes + scenario.holders).map(inventory).collect(),
            pods: Store::new(),
            manifests: BTreeMap::new(),
            logged: BTreeSet::new(),
            settings: Settings { namespace, endpoint, max_nodes: scenario.parallelism, ..Settings::default() },
            memory: Memory::default(),
            next_reconcile: 0.0,
            // The job's Secret.
            writes: 1,
        }
    }

    pub fn phase(&self) -> Phase {
        self.job.status.as_ref().map_or(Phase::Running, |status| status.phase)
    }

    pub fn restart(&mut self, at: f64) {
        (self.memory, self.next_reconcile) = (Memory::default(), at);
        self.settings.endpoint = Some(at.to_string());
    }

    /// `None` if there is no manager. A pod that it no longer knows, or whose job has ended, is told to leave.
    pub fn answer(&mut self, report: &Report, clock: f64) -> Option<Answer> {
        let reporter =
            self.pods.get(&key(&report.pod)).filter(|_| self.phase() == Phase::Running).map(|pod| Reporter {
                job: &self.job,
                pod_uid: &report.pod,
                node: &self.nodes[&pod.node],
                is_companion: false,
                min_bytes: 1,
                attributions: BTreeMap::new(),
            });
        self.memory.is_reachable.then(|| match reporter {
            Some(reporter) => self.memory.workers.answer(report, &reporter, timestamp(clock)),
            None => Answer { may_leave: true, ..Answer::default() },
        })
    }

    /// Returns the name and node of each new pod. It runs as often as the controller's pause lets it.
    pub fn reconcile(&mut self, clock: f64) -> Vec<(String, usize)> {
        if clock < self.next_reconcile {
            return Vec::new();
        }
        (self.next_reconcile, self.memory.is_reachable) =
            (clock + (0.005 * self.nodes.len() as f64).clamp(0.2, 1.0), true);
        let (reports, refusals) = (&self.read_reports(clock), &Refusals::default());
        let Self { job, nodes, inventories, pods: all_pods, settings, memory, .. } = self;
        let pods = all_pods.values().map(|pod| (pod.metadata.name.as_str(), &**pod)).collect();
        let references_warning = None;
        let limit_ranges = &Default::default();
        let view = View {
            job,
            jobs: &Default::default(),
            nodes,
            pods,
            reports,
            refusals,
            all_pods,
            inventories,
            limit_ranges,
            references_warning,
            settings,
        };
        let JobPlan { plan, starts, .. } = plan(&view, &mut memory.slots, timestamp(clock));
        self.writes += (usize::from(plan.status.is_some()) + plan.effects.len() + starts.len()) as u32;
        self.job.status = plan.status.or(self.job.status.take());
        for effect in plan.effects {
            match effect {
                Effect::Patch(target, patch) => self.patch(&target.name, &patch),
                Effect::Delete(target) if target.kind == Kind::POD => drop(self.pods.remove(&key(&target.name))),
                _ => {}
            }
        }
        starts.iter().map(|task| (self.create_pod(task, clock), task.node.parse().unwrap())).collect()
    }

    fn read_reports(&mut self, clock: f64) -> PodReports {
        let is_running = |uid: &str| self.pods.get(&key(uid)).is_some_and(|pod| pod.is_live());
        let workers = self.memory.workers.reports_of(&self.job, is_running);
        let mut reports = PodReports { workers, key: Some(Ok("0".repeat(64))), ..Default::default() };
        let tasks = self.job.status.iter().flat_map(|status| &status.progress).flat_map(|progress| &progress.tasks);
        let with_pod = |task: &NodeTask| {
            let name = pod_name(&self.job, task);
            Some((task.step, self.pods.get(&key(&name))?.clone()))
        };
        for log in
            logs_to_read(&self.job, tasks.filter_map(with_pod).collect(), &reports.workers.landed, timestamp(clock))
        {
            let name = &log.pod.metadata.name;
            let is_whole = self.logged.contains(name) && log.state != WorkerState::Overdue;
            // The node's inventory is written.
            self.writes += u32::from(is_whole && self.memory.read.insert(name.clone()));
            reports.add_record(&log, Some(Record { is_partial: !is_whole, ..Record::default() }));
        }
        reports
    }

    fn create_pod(&mut self, task: &NodeTask, clock: f64) -> String {
        let (status, node, now) = (self.job.status.as_ref().unwrap(), &self.nodes[&task.node], timestamp(clock));
        let builder = PodBuilder { job: &self.job, status, task, node, settings: &self.settings };
        let (protection, sizes) = (Protection::Known(Vec::new()), &BTreeMap::new());
        let limit_ranges = &Default::default();
        let inputs = Inputs {
            protection,
            inventory: None,
            template: None,
            sizes,
            referenced: None,
            limit_ranges,
            containerd_root: None,
        };
        let pod = builder.build(inputs, now).unwrap().pod;
        let name = pod.metadata.name.clone().unwrap();
        self.manifests.insert(name.clone(), json!(pod));
        self.patch(&name, &json!({"metadata": {"uid": name, "creationTimestamp": now}}));
        name
    }

    fn patch(&mut self, pod: &str, patch: &Value) {
        let manifest = self.manifests.get_mut(pod).unwrap();
        json_patch::merge(manifest, patch);
        self.pods.insert(key(pod), Arc::new(decode(manifest)));
    }

    pub fn note_start(&mut self, pod: &str) {
        self.set_state(pod, "Running", &json!({"running": {}}));
    }

    pub fn note_record(&mut self, pod: &str) {
        self.logged.insert(pod.to_owned());
    }

    pub fn note_exit(&mut self, pod: &str, is_killed: bool, clock: f64) {
        let (phase, code, message) =
            if is_killed { ("Failed", 137, String::new()) } else { ("Succeeded", 0, Summary::default().to_message()) };
        let state = json!({"terminated": {"exitCode": code, "message": message, "finishedAt": timestamp(clock)}});
        self.set_state(pod, phase, &state);
    }

    fn set_state(&mut self, pod: &str, phase: &str, state: &Value) {
        if self.pods.contains_key(&key(pod)) {
            self.patch(
                pod,
                &json!({"status": {"phase": phase, "containerStatuses": [{"name": WORKER, "state": state}]}}),
            );
        }
    }
}
