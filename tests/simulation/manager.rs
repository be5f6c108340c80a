//! The manager's work queue, and the carrying out of plans one request at a time, any of which may go wrong.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use stowage::api::{ImageJob, ImageJobStatus, Meta, NodeTask, Reason};
use stowage::cluster::{Child, Effect, Plan, Refusals, Requeue};
use stowage::controllers::{check, job, workload};
use stowage::eraser::ActiveConfig;
use stowage::limits::Slots;
use stowage::protocol::{Fault, Record};

use crate::server::Write;
use crate::sim::{SECOND, Sim, Step};

/// A controller, and the key of an object that it reconciles.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Job(String),
    Workload(String),
    Check(String),
    Policy(String),
    Pull(String),
    List(String),
    Schedule,
}

impl Key {
    /// The key under which its reconcile asks for slots, if it ever does.
    pub fn asker(&self) -> String {
        match self {
            Self::Job(name) => job::view::asker(name),
            Self::Check(name) => check::view::asker(name),
            Self::Workload(_) | Self::Policy(_) | Self::Pull(_) | Self::List(_) | Self::Schedule => String::new(),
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
    /// The logs that have been read, by the pod's UID.
    pub logs: BTreeMap<String, Option<Record>>,
    pub refusals: Refusals,
    pub workloads: workload::triggers::Memory,
    pub active_config: Arc<ActiveConfig>,
}

pub enum Work {
    /// For the job with this UID, whose logs have been read.
    PlanJob(String, Box<job::view::PodReports>),
    StartPod(Arc<ImageJob>, Arc<ImageJobStatus>, NodeTask),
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
    /// As `ApiClient::apply_plan` orders it.
    pub fn add<S>(&mut self, plan: Plan<S>, status: impl FnOnce(S) -> Write) {
        let status = plan.status.map(|it| Work::Send(status(it))).into_iter().collect();
        self.chains.push(Chain::new([sends(plan.before), status, sends(plan.effects)]));
        self.wake.merge(plan.requeue);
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
        self.trigger_for_startup();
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
            Work::PlanJob(uid, reports) => {
                let pass = self.plan_job(&key, &uid, &reports);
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
        } else if let Some(time) = pass.wake.at {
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
            Write::Act(Effect::Create(child)) => child.metadata().name.clone(),
            _ => None,
        };
        let is_refused = created.is_some() && self.mishap(30);
        if let Write::Act(Effect::Create(Child::Pod(pod))) = &write {
            let (key, now) = (Meta::from(&pod.metadata).key(), self.now());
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
            let note = if is_refused { Refusals::note_refusal } else { Refusals::note_failure };
            note(&mut self.manager.refusals, &name, Fault::new(Reason::PodRefused, fault), now);
        }
        false
    }
}
