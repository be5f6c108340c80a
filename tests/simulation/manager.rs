//! The manager's work queue, and the carrying out of plans one request at a time, any of which may go wrong.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use stowage::api::{ImageJob, ImageJobStatus, Kind, Meta, NodeTask, Reason};
use stowage::cluster::{Effect, Plan, Refusals, Requeue};
use stowage::controllers::job::plan::PodReports;
use stowage::controllers::job::turns;
use stowage::controllers::workload::presence::{self, RecentImages};
use stowage::controllers::workload::{self, WARMING, keys_for, needs_a_pass};
use stowage::eraser::{ActiveConfig, runs};
use stowage::limits::Slots;
use stowage::pods::Pod;
use stowage::protocol::Fault;

use crate::server::Write;
use crate::sim::{SECOND, Sim, Step, decode};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Job(String),
    Workload(String),
    Warming,
    Check,
    Policy,
    List,
    Schedule,
}

impl Key {
    fn of_workload(key: String) -> Self {
        if key == WARMING { Self::Warming } else { Self::Workload(key) }
    }

    /// The key under which its pass asks for slots.
    pub fn asker(&self) -> String {
        match self {
            Self::Job(name) => turns::asker(name),
            Self::Workload(key) => workload::asker(key),
            Self::Warming => workload::asker(WARMING),
            other => format!("{other:?}"),
        }
    }
}

/// All that a restart loses.
#[derive(Default)]
pub struct Manager {
    pub is_up: bool,
    pub due: BTreeMap<Key, i64>,
    passes: BTreeMap<Key, Pass>,
    pub slots: Slots,
    pub notes: BTreeMap<String, PodReports>,
    pub refusals: Refusals,
    pub recent: RecentImages,
    pub active_config: ActiveConfig,
}

pub enum Work {
    /// For the job with this UID, whose logs have been read.
    PlanJob(String),
    StartPod(Rc<ImageJob>, Rc<ImageJobStatus>, NodeTask),
    Send(Write),
}

/// Stages in order; the work of one stage in any order. A stage with a failure is the last.
pub struct Chain {
    stages: VecDeque<Vec<Work>>,
    has_failed: bool,
}

impl Chain {
    pub fn new(stages: impl IntoIterator<Item = Vec<Work>>) -> Self {
        Self { stages: stages.into_iter().filter(|stage| !stage.is_empty()).collect(), has_failed: false }
    }
}

/// Its chains run side by side.
#[derive(Default)]
pub struct Pass {
    pub chains: Vec<Chain>,
    pub wake: Requeue,
    has_failed: bool,
}

impl Pass {
    /// As `Api::carry_out` orders it.
    pub fn add<S>(&mut self, plan: Plan<S>, status: impl FnOnce(S) -> Write) {
        let status = plan.status.map(|it| Work::Send(status(it))).into_iter().collect();
        self.chains.push(Chain::new([sends(plan.before), status, sends(plan.effects)]));
        plan.requeue.0.inspect(|time| self.wake.by(*time));
    }
}

pub fn sends(effects: Vec<Effect>) -> Vec<Work> {
    effects.into_iter().map(|effect| Work::Send(Write::Act(effect))).collect()
}

impl Manager {
    pub fn offer(&self, clock: i64, steps: &mut Vec<Step>) {
        if !self.is_up {
            return steps.push(Step::Start);
        }
        for (key, due) in &self.due {
            if *due <= clock && !self.passes.contains_key(key) {
                steps.push(Step::Begin(key.clone()));
            }
        }
        steps.extend(self.passes.keys().cloned().map(Step::Continue));
    }
}

impl Sim {
    pub fn kill_manager(&mut self) {
        self.trace(format_args!("the manager is killed"));
        self.count("restarts");
        self.manager = Manager::default();
    }

    pub fn start_manager(&mut self) {
        // The old lease outlasts the old manager's requests.
        while !self.late.is_empty() {
            self.serve_late();
        }
        self.manager = Manager { is_up: true, ..Manager::default() };
        self.watches().into_iter().for_each(|watch| watch.list_afresh());
        self.wake_for_changes();
    }

    pub fn begin(&mut self, key: Key) {
        self.manager.due.remove(&key);
        self.count("passes");
        let pass = self.observe_and_plan(&key);
        self.resume(key, pass);
    }

    pub fn proceed(&mut self, key: Key) {
        let mut pass = self.manager.passes.remove(&key).unwrap();
        let index = self.rng.usize(..pass.chains.len());
        let chain = &mut pass.chains[index];
        let stage = &mut chain.stages[0];
        match stage.swap_remove(self.rng.usize(..stage.len())) {
            Work::PlanJob(uid) => {
                let pass = self.plan_job(&key, &uid);
                return self.resume(key, pass);
            }
            Work::StartPod(job, status, node_task) => match self.build_pod(&job, &status, &node_task) {
                Ok(pod) => stage.extend(sends(pod.into_iter().collect())),
                Err(()) => chain.has_failed = true,
            },
            Work::Send(write) => chain.has_failed |= !self.send(write),
        }
        pass.has_failed |= chain.has_failed;
        if chain.stages[0].is_empty() {
            chain.stages.drain(..if chain.has_failed { chain.stages.len() } else { 1 });
        }
        self.resume(key, pass);
    }

    fn resume(&mut self, key: Key, mut pass: Pass) {
        pass.chains.retain(|chain| !chain.stages.is_empty());
        if !pass.chains.is_empty() {
            self.manager.passes.insert(key, pass);
        } else if pass.has_failed {
            self.manager.slots.withdraw(&key.asker());
            self.manager.due.entry(key).or_insert(self.clock + SECOND / 5);
        } else if let Some(time) = pass.wake.0 {
            self.manager.due.entry(key).or_insert(time.as_millisecond());
        }
    }

    /// Returns whether the manager learns that it succeeded.
    fn send(&mut self, write: Write) -> bool {
        self.trace(format_args!("  {write}"));
        assert!(!self.ledger.is_at_rest, "no writes at rest: {write}");
        let created = match &write {
            // Its loss is only logged.
            Write::Act(Effect::Event { .. }) => return true,
            Write::Act(Effect::Create(_, manifest)) => manifest["metadata"]["name"].as_str().map(str::to_owned),
            _ => None,
        };
        let is_refused = created.is_some() && self.mishap(30);
        if let Write::Act(Effect::Create(Kind::POD, manifest)) = &write {
            let (key, now) = (decode::<Meta>(&manifest["metadata"]).key(), self.now());
            self.manager.slots.note_creation(&key, now);
            if is_refused {
                self.manager.slots.note_refusal(&key);
            }
        }
        let fault = match if self.is_calm { u8::MAX } else { self.rng.u8(..30) } {
            _ if is_refused => "refusals",
            0 => "lost requests",
            1..=3 => {
                self.serve(write, false);
                "lost replies"
            }
            4 => {
                self.late.push(write);
                "late writes"
            }
            _ => {
                created.inspect(|name| self.manager.refusals.forget(name));
                return self.serve(write, true);
            }
        };
        self.trace(format_args!("  one of the {fault}"));
        self.count(fault);
        if let Some(name) = created {
            let now = self.now();
            self.manager.refusals.note(&name, Fault::new(Reason::PodRefused, fault), is_refused, now);
        }
        false
    }

    /// The listeners that each controller's `new` sets up.
    pub fn wake_for_changes(&mut self) {
        let mut keys = Vec::new();
        let (mut unfinished_jobs, mut open_workloads, mut policy) = (false, false, false);
        if self.nodes.changed().is_some() {
            (unfinished_jobs, open_workloads, policy) = (true, true, true);
        }
        if let Some(inventories) = self.inventories.changed() {
            policy = true;
            let now = self.now();
            for node in self.nodes.cache.values() {
                let new = self.inventories.cache.get(&node.name).filter(|it| inventories.contains(it));
                if let Some(new) = new.filter(|it| *it.node_uid == node.uid && presence::is_fresh(it, now)) {
                    self.manager.recent.note_inventory(node, new, now);
                }
            }
        }
        for pod in self.pods.changed().into_iter().flatten() {
            keys.extend(self.manager.slots.askers(turns::ASKER_PREFIX).into_iter().map(Key::Job));
            keys.extend(self.manager.slots.askers(workload::ASKER_PREFIX).into_iter().map(Key::of_workload));
            keys.extend(pod.metadata.owner_of_kind(Kind::IMAGE_JOB.name).map(|job| Key::Job(job.name.clone())));
            keys.extend(pod.metadata.owner_of_kind("AdmissionCheck").map(|_| Key::Check));
            keys.extend(workload_of(&pod).into_iter().flat_map(|key| [key, Key::Warming]));
            open_workloads |= pod.role() == "placeholder";
        }
        if let Some(jobs) = self.jobs.changed() {
            (unfinished_jobs, policy) = (true, true);
            for job in jobs {
                keys.push(Key::Job(job.metadata.name.clone()));
                keys.extend(job.metadata.owner_of_kind(Kind::IMAGE_LIST.name).map(|_| Key::List));
                keys.extend(runs::is_scheduled(&job).then_some(Key::Schedule));
            }
        }
        policy |= self.policies.changed().is_some();
        keys.extend(self.lists.changed().filter(|lists| !lists.is_empty()).map(|_| Key::List));
        let (checks, configs) = (self.checks.changed(), self.configs.changed());
        let all_of_kueue = self.workloads.take_recovery() || checks.is_some() || configs.is_some();
        if all_of_kueue {
            keys.push(Key::Check);
        }
        for [old, new] in self.workloads.take_changes() {
            keys.extend(keys_for(old.as_deref(), new.as_deref()).map(Key::of_workload));
        }
        if all_of_kueue {
            keys.extend(self.pods.cache.values().filter_map(|pod| workload_of(pod)));
        }
        if self.sources.changed().is_some() | self.states.changed().is_some() {
            let source = self.sources.cache.values().next().cloned();
            if source != self.manager.active_config.source {
                self.manager.active_config = self.manager.active_config.next(source, None);
            }
            keys.push(Key::Schedule);
        }
        if unfinished_jobs {
            let jobs = self.jobs.cache.iter().filter(|(_, job)| !job.is_finished());
            keys.extend(jobs.map(|(name, _)| Key::Job(name.clone())));
        }
        if (open_workloads || all_of_kueue) && !self.queues.flavors.is_empty() {
            let open = self.workloads.cache.iter().filter(|(_, workload)| needs_a_pass(workload));
            keys.extend(open.map(|(key, _)| Key::Workload(key.clone())).chain([Key::Warming]));
        }
        if policy && !self.policies.cache.is_empty() {
            keys.push(Key::Policy);
        }
        for key in keys {
            self.manager.due.insert(key, self.clock);
        }
    }
}

fn workload_of(pod: &Pod) -> Option<Key> {
    let owner = pod.metadata.owner_of_kind("Workload")?;
    Some(Key::Workload(format!("{}/{}", pod.metadata.namespace, owner.name)))
}
