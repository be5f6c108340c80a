//! The caches that the Kueue check reads, and their watches.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::admissions::DryRuns;
use super::discovery::{Discovery, Version};
use super::pods::{JOB_PODS, KueuePod, QUEUED_PODS, StatefulSet, UNFINISHED};
use super::queues::{ClusterQueue, Flavor, LocalQueue, Namespace};
use super::staleness::Staleness;
use super::state::KueueState;
use super::workload::Workload;
use crate::api::{AdmissionCheck, ImageCheckConfig, Kind, Store};
use crate::cluster::metrics::Metrics;
use crate::cluster::{ApiClient, Budget, Cache, Cacheable, Query, Watch};
use crate::protocol::Rule;
use crate::tenants::{LimitRange, RuntimeClass, Tenants};

// The most that one namespace may keep in each cache of objects that tenants create.
const WORKLOAD_BYTES: usize = 24 << 20;
const POD_BYTES: usize = 16 << 20;
const STATEFUL_SET_BYTES: usize = 2 << 20;
const LOCAL_QUEUE_BYTES: usize = 1 << 20;

/// The caches of Kueue's resources, and of the others that only the Kueue check reads.
pub struct Kueue {
    pub checks: Arc<Cache<AdmissionCheck>>,
    pub configs: Cache<ImageCheckConfig>,
    pub workloads: Arc<Cache<Workload>>,
    pub cluster_queues: Cache<ClusterQueue>,
    pub local_queues: Cache<LocalQueue>,
    pub flavors: Cache<Flavor>,
    pub namespaces: Cache<Namespace>,
    pub queued_pods: Cache<KueuePod>,
    pub job_pods: Cache<KueuePod>,
    pub stateful_sets: Cache<StatefulSet>,
    /// [`Tenants`] keeps this and the next current. The check needs them too, so they count in its health.
    limits: Arc<Cache<LimitRange>>,
    runtime_classes: Arc<Cache<RuntimeClass>>,
    discovery: Discovery,
    /// By the workload's key.
    dry_runs: Arc<Mutex<Arc<Store<DryRuns>>>>,
    /// It is replaced with an empty one whenever a cache changes.
    protection: Arc<Mutex<Arc<OnceLock<Rule>>>>,
}

/// Whether one cache is current.
pub struct CacheHealth {
    pub resource: &'static str,
    /// `None` while it is current.
    pub stale_reason: Option<Arc<str>>,
    stale_since: Timestamp,
    is_listing: bool,
}

impl Kueue {
    pub fn new(api: &ApiClient, tenants: &Tenants) -> Arc<Self> {
        // Only a kind's plural matters here, which is the same in both versions.
        let (check, workload) = (Version::Beta2.check(), Version::Beta2.workload());
        let workload_budget = Budget { reduce: Workload::reduced, ..Budget::new(WORKLOAD_BYTES, Workload::footprint) };
        let kueue = Self {
            checks: Cache::new(check.plural).written_through(api, check),
            configs: Cache::new(Kind::CHECK_CONFIG.plural),
            workloads: Cache::new(workload.plural).with_budget(workload_budget).written_through(api, workload),
            cluster_queues: Cache::new("clusterqueues"),
            local_queues: Cache::new("localqueues").with_budget(Budget::new(LOCAL_QUEUE_BYTES, LocalQueue::footprint)),
            flavors: Cache::new("resourceflavors"),
            namespaces: Cache::new(Kind::NAMESPACE.plural),
            queued_pods: Cache::new("queued pods").with_budget(Budget::new(POD_BYTES, KueuePod::footprint)),
            job_pods: Cache::new("jobs' pods").with_budget(Budget::new(POD_BYTES, KueuePod::footprint)),
            stateful_sets: Cache::new(Kind::STATEFUL_SET.plural)
                .with_budget(Budget::new(STATEFUL_SET_BYTES, StatefulSet::footprint)),
            limits: tenants.limits.clone(),
            runtime_classes: tenants.runtime_classes.clone(),
            discovery: Discovery::default(),
            dry_runs: Arc::default(),
            protection: Arc::default(),
        };
        let dry_runs = kueue.dry_runs.clone();
        kueue.workloads.on_change(move |versions| {
            // A workload that has finished keeps no pod sets.
            let is_over = versions.new.is_none_or(|workload| workload.pod_sets.is_empty());
            if let Some(old) = versions.old.filter(|_| is_over) {
                Arc::make_mut(&mut dry_runs.lock()).remove(&old.metadata.key());
            }
        });
        kueue.forget_protection_on_change(&kueue.checks);
        kueue.forget_protection_on_change(&kueue.configs);
        kueue.forget_protection_on_change(&kueue.workloads);
        kueue.forget_protection_on_change(&kueue.cluster_queues);
        kueue.forget_protection_on_change(&kueue.local_queues);
        kueue.forget_protection_on_change(&kueue.flavors);
        kueue.forget_protection_on_change(&kueue.namespaces);
        kueue.forget_protection_on_change(&kueue.queued_pods);
        kueue.forget_protection_on_change(&kueue.stateful_sets);
        Arc::new(kueue)
    }

    fn forget_protection_on_change<T: Cacheable>(&self, cache: &Cache<T>) {
        let protection = self.protection.clone();
        cache.on_change(move |_| *protection.lock() = Arc::default());
    }

    /// Finds out what admission makes of the workload's pods.
    pub async fn dry_run(&self, api: &ApiClient, workload: &Workload) {
        let owner = self.state().owner_of(workload).cloned();
        let admissions = DryRuns::admit(api, self.discovery.version().workload(), workload, owner.as_ref()).await;
        let key = workload.metadata.key();
        if self.workloads.get(&key).is_some() {
            let mut all = self.dry_runs.lock();
            let runs = DryRuns::new(workload, admissions, all.get(&key).map(|runs| &**runs), Timestamp::now());
            Arc::make_mut(&mut all).insert(key, Arc::new(runs));
            *self.protection.lock() = Arc::default();
        }
    }

    pub fn health(&self) -> [CacheHealth; 12] {
        fn of<T: Cacheable>(resource: &'static str, cache: &Cache<T>) -> CacheHealth {
            let (stale_reason, stale_since) = (cache.stale_reason(), cache.stale_since());
            CacheHealth { resource, stale_reason, stale_since, is_listing: cache.is_listing() }
        }
        [
            of("admissionchecks", &self.checks),
            of(Kind::CHECK_CONFIG.plural, &self.configs),
            of("workloads", &self.workloads),
            of("clusterqueues", &self.cluster_queues),
            of("localqueues", &self.local_queues),
            of("resourceflavors", &self.flavors),
            of(Kind::NAMESPACE.plural, &self.namespaces),
            of(Kind::LIMIT_RANGE.plural, &self.limits),
            of(Kind::RUNTIME_CLASS.plural, &self.runtime_classes),
            of("queued-pods", &self.queued_pods),
            of("job-pods", &self.job_pods),
            of("queued-statefulsets", &self.stateful_sets),
        ]
    }

    /// Describes the cache that has been out of date for longest, if any is.
    fn staleness(&self) -> Option<Staleness> {
        let health = self.health();
        let stale = || health.iter().filter(|cache| cache.stale_reason.is_some());
        let longest = stale().min_by_key(|cache| cache.stale_since)?;
        Some(Staleness {
            cause: longest.stale_reason.as_deref()?.to_owned(),
            since: longest.stale_since,
            includes_workloads: self.workloads.stale_reason().is_some(),
            includes_configs: self.configs.stale_reason().is_some(),
            is_listing: stale().all(|cache| cache.is_listing),
        })
    }

    /// What the caches hold, even if that is out of date.
    pub fn state(&self) -> KueueState {
        KueueState {
            version: self.discovery.version(),
            checks: self.checks.all(),
            configs: self.configs.all(),
            workloads: self.workloads.all(),
            cluster_queues: self.cluster_queues.all(),
            local_queues: self.local_queues.all(),
            flavors: self.flavors.all(),
            namespaces: self.namespaces.all(),
            queued_pods: self.queued_pods.all(),
            job_pods: self.job_pods.all(),
            stateful_sets: self.stateful_sets.all(),
            dry_runs: self.dry_runs.lock().clone(),
            stale: self.staleness(),
            known_protection: self.protection.lock().clone(),
        }
    }

    /// Keeps the caches current as Kueue is installed, upgraded and removed.
    pub async fn run_watches(&self, api: &ApiClient, metrics: &Metrics) -> Infallible {
        fn watch<'a, T: Cacheable>(
            cache: &'a Cache<T>,
            kind: Kind,
            api: &ApiClient,
            metrics: &Metrics,
        ) -> Watch<'a, T> {
            Watch::new(cache, api, kind, Query::default(), metrics.watch(kind.plural))
        }
        let discovery = &self.discovery;
        let pods = |cache, labels: &str, name| {
            let query = Query { labels: labels.to_owned(), fields: UNFINISHED.to_owned(), ..Query::default() };
            Watch::new(cache, api, Kind::POD, query, metrics.watch(name))
        };
        let series = metrics.watch("queued-statefulsets");
        let stateful_sets = Watch::new(&self.stateful_sets, api, Kind::STATEFUL_SET, Query::default(), series);
        tokio::select! {
            never = discovery.run(api) => never,
            never = pods(&self.queued_pods, QUEUED_PODS, "queued-pods").run() => never,
            never = pods(&self.job_pods, JOB_PODS, "job-pods").run() => never,
            never = stateful_sets.run() => never,
            never = watch(&self.configs, Kind::CHECK_CONFIG, api, metrics).run() => never,
            never = watch(&self.namespaces, Kind::NAMESPACE, api, metrics).run() => never,
            never = discovery.watch(&self.checks, Version::check, api, metrics) => never,
            never = discovery.watch(&self.workloads, Version::workload, api, metrics) => never,
            never = discovery.watch(&self.cluster_queues, Version::cluster_queue, api, metrics) => never,
            never = discovery.watch(&self.local_queues, Version::local_queue, api, metrics) => never,
            never = discovery.watch(&self.flavors, Version::flavor, api, metrics) => never,
        }
    }
}
