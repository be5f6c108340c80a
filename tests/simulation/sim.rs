//! One schedule: a stretch of disturbances, then calm until everything has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;
use stowage::api::{AdmissionCheck, ImageCheckConfig, ImageInventory, ImageJob, ImageList, ImagePull, NodeImagePolicy};
use stowage::eraser::ConfigMap;
use stowage::kueue::{KueueState, Workload};
use stowage::nodes::{InventorySummary, Node};
use stowage::pods::Pod;
use stowage::settings::Settings;

use crate::invariants::Ledger;
use crate::kueue::Tenant;
use crate::manager::{Key, Manager};
use crate::nodes::{Duty, Machine, OWN_IMAGE};
use crate::server::Write;
use crate::table::{Table, Watch};
use crate::users::Role;

pub type Tally = BTreeMap<&'static str, u64>;

pub const NAMESPACE: &str = "stowage";
/// Times are in milliseconds.
pub const SECOND: i64 = 1000;
const START: i64 = 1_800_000_000 * SECOND;
/// Longer than any backoff or timeout in play, and shorter than the gaps between hourly work.
const QUIET: i64 = 660 * SECOND;
/// A gentle schedule stays within every timeout.
const GENTLE_SPAN: i64 = 40 * SECOND;
const STEP_LIMIT: usize = 5000;
const WATCHES: usize = 12;

#[derive(Default)]
pub struct Sim {
    pub rng: Rng,
    pub clock: i64,
    /// Only the manager and its requests are disturbed, so the outcome must be that of an undisturbed run.
    pub is_gentle: bool,
    pub is_calm: bool,
    is_traced: bool,
    pub tally: Tally,
    pub settings: Arc<Settings>,
    pub cast: Vec<Role>,
    pub manager: Manager,
    pub ledger: Ledger,

    pub nodes: Table<Node>,
    pub inventories: Table<InventorySummary>,
    pub pods: Table<Pod>,
    pub jobs: Table<ImageJob>,
    pub policies: Table<NodeImagePolicy>,
    pub pulls: Table<ImagePull>,
    pub lists: Table<ImageList>,
    pub checks: Table<AdmissionCheck>,
    pub configs: Table<ImageCheckConfig>,
    pub workloads: Table<Workload>,
    /// Eraser's configuration, and the schedule's state.
    pub sources: Table<ConfigMap>,
    pub states: Table<ConfigMap>,
    pub full_inventories: BTreeMap<String, ImageInventory>,
    /// A bit for each watch that is silent for now, without the manager knowing.
    stalled: u16,
    /// When a watch last failed.
    pub last_severed: Timestamp,
    pub uids: u32,
    pub deleted: BTreeSet<String>,
    /// Requests that timed out, and have yet to be served.
    pub late: Vec<Write>,

    /// How often the tags have moved.
    pub version: u8,
    pub machines: BTreeMap<&'static str, Machine>,
    /// By the pod's UID.
    pub duties: BTreeMap<String, Duty>,
    pub tenants: BTreeMap<String, Tenant>,
    /// The parts of Kueue that never change.
    pub queues: KueueState,
    pub is_kueue_paused: bool,
    pub uses_placeholders: bool,
}

/// Something that can happen next without anyone being at fault.
#[derive(Debug)]
pub enum Step {
    Start,
    Deliver(usize),
    Begin(Key),
    Continue(Key),
    ServeLate,
    Collect,
    Kubelet(String),
    /// A kubelet updates its Node's list of images.
    ListImages(&'static str),
    Kueue(String),
}

pub fn decode<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

impl Sim {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut sim = Self { rng: Rng::with_seed(seed), clock: START, is_traced, ..Self::default() };
        sim.is_gentle = sim.one_in(4);
        let (namespace, image, max_nodes) = (NAMESPACE.to_owned(), OWN_IMAGE.to_owned(), sim.rng.usize(1..=3));
        let max_tasks_per_node = sim.rng.usize(1..=2);
        sim.settings = Arc::new(Settings {
            namespace,
            image,
            max_nodes,
            max_tasks_per_node,
            serves_image_pulls: true,
            // In half of the schedules, the images are large enough to have their layers kept.
            min_shared_bytes: seed % 2 * (64 << 20),
            ..Settings::default()
        });
        sim.choose_cast();
        sim.build_machines();
        sim.install_kueue();
        sim.start_manager();
        sim
    }

    pub fn run(mut self) -> Tally {
        let mut waiting = self.cast.clone();
        for _ in 0..self.rng.usize(40..160) {
            if !waiting.is_empty() && self.one_in(6) {
                self.create(waiting.remove(0));
            } else if self.one_in(8) {
                self.disturb();
            } else if !self.step() {
                self.stalled = 0;
                self.pass_time(SECOND);
            }
        }
        waiting.into_iter().for_each(|role| self.create(role));

        self.trace(format_args!("calm"));
        (self.is_calm, self.stalled, self.is_kueue_paused) = (true, 0, true);
        self.repair();
        self.settle();
        self.check_answers();
        self.is_kueue_paused = false;
        self.settle();
        self.check_end();
        self.check_pull_at_end();

        // A new manager plans everything, and must find nothing to do.
        self.ledger.is_at_rest = true;
        self.start_manager();
        while self.step() {}
        self.tally
    }

    fn disturb(&mut self) {
        match self.rng.u8(..if self.is_gentle { 6 } else { 20 }) {
            0 => self.kill_manager(),
            1..=3 => self.stalled ^= 1 << self.busy_watch(),
            4 | 5 => self.pass_time(2 * SECOND),
            6 => {
                let watch = self.busy_watch();
                self.trace(format_args!("watch {watch} fails"));
                self.watches()[watch].sever();
                self.last_severed = self.now();
                self.trigger_for_changes();
                self.stalled |= 1 << watch;
            }
            7 | 8 => {
                let seconds = self.pick(&[5, 12, 30, 70, 130, 3600]);
                self.pass_time(seconds * SECOND);
            }
            9..=12 => self.disturb_node(),
            _ => self.meddle(),
        }
    }

    /// Mostly one that this cast depends on.
    fn busy_watch(&mut self) -> usize {
        let own: &[usize] = match self.rng.choice(&self.cast).unwrap() {
            Role::PullContainer | Role::Remover => &[0, 2, 3, 3],
            Role::Policy => &[0, 1, 3, 4, 4],
            Role::ImagePull => &[0, 1, 2, 3, 11],
            Role::List => &[3, 5],
            Role::Workload(_) => &[0, 2, 3, 6, 7, 8, 8],
            Role::Schedule => &[3, 9, 10],
        };
        self.pick(own)
    }

    pub fn watches(&mut self) -> [&mut dyn Watch; WATCHES] {
        let Self {
            nodes,
            inventories,
            pods,
            jobs,
            policies,
            lists,
            checks,
            configs,
            workloads,
            sources,
            states,
            pulls,
            ..
        } = self;
        [nodes, inventories, pods, jobs, policies, lists, checks, configs, workloads, sources, states, pulls]
    }

    fn pass_time(&mut self, span: i64) {
        // The API server gives a request up after a minute.
        while span >= 60 * SECOND && !self.late.is_empty() {
            self.serve_late();
            self.trigger_for_changes();
        }
        if !self.is_gentle || self.clock + span < START + GENTLE_SPAN {
            self.clock += span;
        }
    }

    /// Only wakes drive the manager here, so a planner that forgets to ask for one leaves its work unfinished.
    fn settle(&mut self) {
        for _ in 0..STEP_LIMIT {
            if !self.step() {
                match self.manager.due.values().copied().chain(self.next_requeue()).min() {
                    Some(due) if due < self.clock + QUIET => self.clock = due,
                    _ => return,
                }
            }
        }
        panic!("everything ends: still busy after {STEP_LIMIT} steps");
    }

    /// Takes one of the possible steps, if there is any.
    fn step(&mut self) -> bool {
        let mut steps = Vec::new();
        let deaf = if self.manager.is_up { self.stalled } else { u16::MAX };
        for (index, watch) in self.watches().into_iter().enumerate() {
            if deaf & (1 << index) == 0 && watch.is_behind() {
                steps.push(Step::Deliver(index));
            }
        }
        self.manager.offer(self.clock, &mut steps);
        self.offer_server(&mut steps);
        self.offer_kubelets(&mut steps);
        self.offer_kueue(&mut steps);
        if steps.is_empty() {
            return false;
        }
        let step = steps.swap_remove(self.rng.usize(..steps.len()));
        self.clock += 3;
        self.trace(format_args!("{step:?}"));
        self.count("steps");
        match step {
            Step::Start => self.start_manager(),
            Step::Deliver(index) => self.deliver(index),
            Step::Begin(key) => self.begin(key),
            Step::Continue(key) => self.proceed(key),
            Step::ServeLate => self.serve_late(),
            Step::Collect => self.collect_garbage(),
            Step::Kubelet(pod) => self.kubelet(&pod),
            Step::ListImages(node) => self.list_images(node),
            Step::Kueue(workload) => self.kueue(&workload),
        }
        self.trigger_for_changes();
        true
    }

    fn deliver(&mut self, index: usize) {
        let catches_up = self.rng.bool();
        if self.watches()[index].deliver() {
            self.count("relists");
        }
        while catches_up && self.watches()[index].is_behind() {
            self.watches()[index].deliver();
        }
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_millisecond(self.clock).unwrap()
    }

    /// As the API server writes times.
    pub fn second(&self) -> Timestamp {
        Timestamp::from_second(self.clock / SECOND).unwrap()
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// Whether something other than the manager fails now.
    pub fn mishap(&mut self, odds: u32) -> bool {
        !self.is_calm && !self.is_gentle && self.one_in(odds)
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:9.3} {line}", (self.clock - START) as f64 / 1000.0);
        }
    }
}
