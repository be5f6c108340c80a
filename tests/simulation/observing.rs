//! Shows the model's caches to the real controllers: as the state that they read, and as the changes that trigger them.

use std::sync::Arc;

use stowage::cluster::Versions;
use stowage::context::{Change, ClusterState};
use stowage::controllers::{check, job, list, policy, pull, schedule};
use stowage::eraser::EraserState;
use stowage::kueue::{KueueState, Staleness};
use stowage::tenants::TenantState;

use crate::manager::Key;
use crate::sim::Sim;
use crate::table::STALE;

impl Sim {
    pub fn state(&self) -> ClusterState {
        let staleness = || Staleness {
            cause: STALE.to_owned(),
            since: self.last_severed,
            includes_workloads: self.workloads.broken,
            includes_configs: self.configs.broken,
            is_listing: false,
        };
        ClusterState {
            settings: self.settings.clone(),
            nodes: self.nodes.cached(),
            inventories: self.inventories.cached(),
            pods: self.pods.cached(),
            jobs: self.jobs.cached(),
            policies: self.policies.cached(),
            lists: self.lists.cached(),
            eraser: EraserState {
                active_config: self.manager.active_config.clone(),
                configs: self.sources.cached(),
                states: self.states.cached(),
                exclusions: Vec::new(),
            },
            tenants: TenantState { pulls: self.pulls.cached(), ..TenantState::default() },
            kueue: KueueState {
                checks: self.checks.cache.clone(),
                configs: self.configs.cache.clone(),
                workloads: self.workloads.cache.clone(),
                stale: (self.checks.broken || self.configs.broken || self.workloads.broken).then(staleness),
                known_protection: Arc::default(),
                ..self.queues.clone()
            },
        }
    }

    pub fn trigger_for_startup(&mut self) {
        self.load_config();
        self.trigger(&Change::Startup);
    }

    pub fn trigger_for_changes(&mut self) {
        self.load_config();
        let changes = self.nodes.take_changes();
        self.trigger_each(changes, |node| Change::Node(node));
        let changes = self.inventories.take_changes();
        self.trigger_each(changes, |inventory| Change::Inventory(inventory));
        let changes = self.pods.take_changes();
        self.trigger_each(changes, |pod| Change::Pod(pod));
        let changes = self.jobs.take_changes();
        self.trigger_each(changes, |job| Change::Job(job));
        let changes = self.policies.take_changes();
        self.trigger_each(changes, |policy| Change::Policy(policy));
        let changes = self.pulls.take_changes();
        self.trigger_each(changes, |pull| Change::ImagePull(pull));
        let changes = self.lists.take_changes();
        self.trigger_each(changes, |list| Change::List(list));
        let changes = self.checks.take_changes();
        self.trigger_each(changes, |check| Change::AdmissionCheck(check));
        let changes = self.configs.take_changes();
        self.trigger_each(changes, |_| Change::KueueSetup("an ImageCheckConfig"));
        let changes = self.workloads.take_changes();
        self.trigger_each(changes, |workload| Change::Workload(workload));
        let changes = self.sources.take_changes();
        self.trigger_each(changes, |config| Change::EraserConfig(config));
        let changes = self.states.take_changes();
        self.trigger_each(changes, |_| Change::EraserState);
    }

    fn load_config(&mut self) {
        let source = self.sources.cache.values().next().cloned();
        if source != self.manager.active_config.source {
            self.manager.active_config = Arc::new(self.manager.active_config.next(source, None));
        }
    }

    fn trigger_each<T>(
        &mut self,
        changes: Vec<[Option<Arc<T>>; 2]>,
        change: for<'a> fn(&'a Versions<'a, T>) -> Change<'a>,
    ) {
        for [old, new] in changes {
            self.trigger(&change(&Versions { old: old.as_deref(), new: new.as_deref() }));
        }
    }

    fn trigger(&mut self, change: &Change<'_>) {
        let (state, now, manager) = (&self.state(), self.now(), &mut self.manager);
        let mut keys: Vec<_> = job::view::triggers(change, state, &manager.slots).into_iter().map(Key::Job).collect();
        keys.extend(policy::view::triggers(change, state).into_iter().map(Key::Policy));
        keys.extend(pull::view::triggers(change, state).into_iter().map(Key::Pull));
        keys.extend(list::view::triggers(change, state).into_iter().map(Key::List));
        keys.extend(schedule::view::triggers(change, state).into_iter().map(|_| Key::Schedule));
        // A schedule without Kueue runs as with `--kueue=false`.
        if !self.queues.flavors.is_empty() {
            keys.extend(check::view::triggers(change, state).into_iter().map(Key::Check));
            keys.extend(manager.workloads.triggers(change, state, now).into_iter().map(Key::Workload));
        }
        for key in keys {
            manager.due.insert(key, self.clock);
        }
    }
}
