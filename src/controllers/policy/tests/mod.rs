//! Runs the planner against a small model of a cluster.

mod cleaning;
mod pinned;
mod pulling;
mod refreshing;
mod taints;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::jobs::{Purpose, children};
use super::plan::{PolicyPlan, plan};
use super::view::View;
use crate::api::*;
use crate::cluster::{Effect, Refusals};
use crate::image::{Fingerprint, Reference};
use crate::nodes::{InventorySummary, LostImage, Node, Pin};
use crate::settings::Settings;
use crate::testing::{at, from_json, node};

const APP: &str = "docker.io/library/app:1";

#[derive(Default)]
struct World {
    now: i64,
    policies: Store<NodeImagePolicy>,
    jobs: Store<ImageJob>,
    nodes: Store<Node>,
    inventories: Store<InventorySummary>,
    pulls: Store<crate::api::ImagePull>,
    pending_pods: Store<crate::tenants::AppPod>,
    refusals: Refusals,
    may_not_untaint: bool,
    idle_nodes: BTreeSet<String>,
    /// The ID of the images that the registry has now.
    version: Mark,
    /// By node: why pulls fail there.
    faults: BTreeMap<String, Reason>,
    /// By node: how many more cleans will free something there. The last of them ends its fault.
    clutter: BTreeMap<String, u32>,
    /// Nodes on which a job never ends.
    slow: BTreeSet<String>,
    /// Decides, before each write, whether the manager is killed there.
    crashes: Option<fastrand::Rng>,
    made: Vec<Made>,
    events: Vec<(bool, Reason)>,
    writes: usize,
    /// When the policies asked to be planned next. Nothing else wakes them while nothing changes.
    requeue: Option<i64>,
}

#[derive(Debug, PartialEq)]
struct Made {
    time: i64,
    purpose: Purpose,
    nodes: Vec<String>,
    spec: ImageJobSpec,
}

impl World {
    /// With policy `p`, and nodes that have long been Ready.
    fn new(nodes: &[&str], spec: Value) -> Self {
        let nodes = crate::testing::nodes(nodes.iter().map(|name| node(name, &[])));
        let mut world = Self { now: 1000, nodes, ..Self::default() };
        world.apply("p", spec);
        world
    }

    fn add_node(&mut self, name: &str) {
        self.nodes.insert(name.to_owned(), Arc::new(Node { ready_changed: at(self.now), ..node(name, &[]) }));
    }

    fn node(&mut self, name: &str) -> &mut Node {
        Arc::make_mut(self.nodes.get_mut(name).unwrap())
    }

    fn inventory(&mut self, name: &str) -> &mut InventorySummary {
        let empty = || {
            Arc::new(InventorySummary {
                node_uid: format!("uid-{name}").into(),
                observed: at(1),
                ..InventorySummary::default()
            })
        };
        Arc::make_mut(self.inventories.entry(name.to_owned()).or_insert_with(empty))
    }

    /// As another job would find it.
    fn evict(&mut self, name: &str) {
        let loss = LostImage { name: Fingerprint::of(APP), last_seen: self.now - 1, found_missing: self.now };
        let inventory = self.inventory(name);
        (inventory.images, inventory.losses) = (Box::default(), [&[loss], &*inventory.losses].concat().into());
    }

    fn apply(&mut self, name: &str, spec: Value) {
        let metadata = json!({"name": name, "uid": format!("uid-{name}"), "creationTimestamp": at(self.now)});
        let new = || Arc::new(from_json(json!({"metadata": metadata, "spec": {}})));
        let policy = Arc::make_mut(self.policies.entry(name.to_owned()).or_insert_with(new));
        (policy.spec, policy.metadata.generation) = (from_json(spec), policy.metadata.generation + 1);
    }

    fn status(&self) -> &PolicyStatus {
        &self.policies["p"].status
    }

    /// Such as `False/BackingOff`, or nothing.
    fn condition(&self, kind: &str) -> String {
        self.status().conditions.get(kind).map_or(String::new(), |it| format!("{:?}/{}", it.status, it.reason))
    }

    fn times(&self, purpose: Purpose) -> Vec<i64> {
        self.made.iter().filter(|made| made.purpose == purpose).map(|made| made.time).collect()
    }

    fn last(&self) -> (Purpose, String) {
        self.made.last().map(|made| (made.purpose, made.nodes.join(" "))).unwrap()
    }

    /// Runs for so many seconds. A job takes one.
    fn run(&mut self, seconds: i64) {
        self.settle();
        for _ in 0..seconds {
            self.now += 1;
            if self.work() || self.requeue.is_some_and(|requeue| requeue <= self.now) {
                self.settle();
            }
        }
    }

    fn settle(&mut self) {
        for _ in 0..200 {
            self.requeue = None;
            let busy: Vec<_> = self.policies.clone().into_keys().filter(|name| self.pass(name)).collect();
            if busy.is_empty() {
                return;
            }
        }
        panic!("the planner does not come to rest");
    }

    /// Returns whether there was anything to write.
    fn pass(&mut self, name: &str) -> bool {
        let mut tenants = crate::tenants::TenantState::default();
        (tenants.pulls.objects, tenants.pending_pods.objects) =
            (self.pulls.clone().into(), self.pending_pods.clone().into());
        let view = View {
            tenants: &tenants,
            policy: &self.policies[name],
            policies: &self.policies,
            jobs: &self.jobs,
            nodes: &self.nodes,
            inventories: &self.inventories,
            refusals: &self.refusals,
            settings: &Settings { serves_image_pulls: true, ..Settings::default() },
            may_untaint: !self.may_not_untaint,
            idle_nodes: &self.idle_nodes,
        };
        let PolicyPlan { plan, lifts } = plan(&view, at(self.now));
        self.requeue = self.requeue.into_iter().chain(plan.requeue.at.map(|time| time.as_second())).min();
        let is_busy = !plan.writes_nothing() || !lifts.is_empty();
        if let Some(status) = plan.status {
            if !self.survives() {
                return true;
            }
            Arc::make_mut(self.policies.get_mut(name).unwrap()).status = from_json(json!(status));
        }
        let lifts = lifts.into_iter().flat_map(|lift| [lift.untaint].into_iter().chain(lift.events));
        for effect in plan.effects.into_iter().chain(lifts) {
            if !self.survives() {
                break;
            }
            self.act(name, effect);
        }
        is_busy
    }

    fn survives(&mut self) -> bool {
        self.writes += 1;
        self.crashes.as_mut().is_none_or(|rng| rng.u8(..3) > 0)
    }

    fn act(&mut self, policy: &str, effect: Effect) {
        match effect {
            Effect::Create(job) => {
                let job: ImageJob = from_json(json!(job));
                let name = job.metadata.name.clone();
                assert!(self.jobs.insert(name.clone(), Arc::new(job)).is_none(), "{name} was made twice");
                let child = children(&self.policies[policy], &self.jobs).pop().unwrap();
                let nodes = self.chosen(child.spec).map(|node| node.name.clone()).collect();
                self.made.push(Made { time: self.now, purpose: child.origin.purpose, nodes, spec: child.spec.clone() });
            }
            Effect::Delete(target) => drop(self.jobs.remove(&target.name)),
            Effect::Patch(target, patch) => {
                let job = Arc::make_mut(self.jobs.get_mut(&target.name).unwrap());
                job.spec.as_mut().unwrap().pace = from_json(patch["spec"].clone());
            }
            Effect::Untaint { node, key } => self.node(&node).taints.retain(|taint| taint.key != key),
            Effect::Event { warning, reason, .. } => self.events.push((warning, reason)),
            Effect::ForceDelete(_) => panic!("a policy has no pods"),
        }
    }

    fn chosen<'a>(&'a self, spec: &'a ImageJobSpec) -> impl Iterator<Item = &'a Node> {
        self.nodes.values().map(|node| &**node).filter(|node| spec.nodes.matches(node) && node.skip_reason().is_none())
    }

    /// Stands in for the job controller. Returns whether any job moved.
    fn work(&mut self) -> bool {
        let new: Vec<_> = self.jobs.values().filter(|job| job.status.is_none()).cloned().collect();
        for job in &new {
            let (spec, mut status) = (job.spec.as_ref().unwrap(), ImageJobStatus::default());
            let mut tasks = Vec::new();
            for node in self.chosen(spec).map(|node| node.name.clone()).collect::<Vec<_>>() {
                status.desired += 1;
                if self.slow.contains(&node) {
                    status.active += 1;
                    tasks.push(NodeTask { node, ..NodeTask::default() });
                } else if let Some(clutter) = self.clutter.get_mut(&node).filter(|_| !spec.remove.is_empty()) {
                    (status.succeeded, status.bytes_freed) = (status.succeeded + 1, u64::from(*clutter > 0));
                    if *clutter == 1 {
                        self.faults.remove(&node);
                    }
                    *clutter = clutter.saturating_sub(1);
                } else if let Some(&reason) = self.faults.get(&node) {
                    status.failed += 1;
                    let problem = Problem { node, image: APP.into(), reason, message: "no".into() };
                    status.failures.extend((status.failed <= 20).then_some(problem));
                } else {
                    status.succeeded += 1;
                    let version = self.version;
                    let inventory = self.inventory(&node);
                    let pulled = spec.pulling.pull.iter().map(|image| image.fingerprint());
                    inventory.images =
                        pulled.chain(inventory.images.clone()).collect::<BTreeSet<_>>().into_iter().collect();
                    if spec.pulling.image_pull_policy != Some(PullPolicy::IfNotPresent) {
                        inventory.ids = inventory.images.iter().map(|_| version).collect();
                    }
                    if let Some(policy) = spec.pinned_by.as_deref().filter(|_| !inventory.cannot_pin) {
                        let pin =
                            |image: &Reference| Pin { policy: policy.into(), names: [image.fingerprint()].into() };
                        inventory.pins = spec.pulling.pull.iter().map(pin).collect();
                    }
                }
            }
            if tasks.is_empty() {
                status.phase = if status.failed > 0 { Phase::Failed } else { Phase::Completed };
            } else {
                let members = Members::of(self.chosen(spec).map(|node| node.uid.as_str()));
                status.progress = Some(Progress { members, cursor: "~".into(), tasks, ..Progress::default() });
            }
            Arc::make_mut(self.jobs.get_mut(&job.metadata.name).unwrap()).status = Some(status);
        }
        !new.is_empty()
    }
}
