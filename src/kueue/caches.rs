//! Follows Kueue as it is installed, upgraded and removed.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{ClusterQueue, Flavor, LimitRange, LocalQueue, Namespace, Staleness, Workload, limits};
use crate::api::{AdmissionCheck, ImageCheckConfig, Kind, Store};
use crate::cluster::{Api, Cache, Error, Query};

const POLL: Duration = Duration::from_secs(3);
// The most that one namespace may keep in each cache of objects that tenants create.
const WORKLOAD_BYTES: usize = 24 << 20;
const LOCAL_QUEUE_BYTES: usize = 1 << 20;
const LIMIT_RANGE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    /// Kueue 0.12 to 0.14 serve nothing else.
    #[default]
    Beta1,
    Beta2,
}

impl Version {
    fn kind(self, name: &'static str, plural: &'static str) -> Kind {
        Kind::new(if self == Self::Beta1 { "kueue.x-k8s.io/v1beta1" } else { "kueue.x-k8s.io/v1beta2" }, name, plural)
    }

    pub fn check(self) -> Kind {
        self.kind("AdmissionCheck", "admissionchecks")
    }

    pub fn workload(self) -> Kind {
        self.kind("Workload", "workloads")
    }
}

/// What discovery lists. Some kinds may be there without the others.
#[derive(Clone, Debug, PartialEq)]
struct Served {
    version: Version,
    plurals: Vec<String>,
}

pub struct Kueue {
    version: Cell<Version>,
    pub checks: Rc<Cache<AdmissionCheck>>,
    pub configs: Rc<Cache<ImageCheckConfig>>,
    pub workloads: Rc<Cache<Workload>>,
    pub cluster_queues: Rc<Cache<ClusterQueue>>,
    pub local_queues: Rc<Cache<LocalQueue>>,
    pub flavors: Rc<Cache<Flavor>>,
    pub namespaces: Rc<Cache<Namespace>>,
    pub limits: Rc<Cache<LimitRange>>,
}

/// All of those caches at one moment.
#[derive(Clone, Debug, Default)]
pub struct KueueState {
    pub version: Version,
    pub checks: Rc<Store<AdmissionCheck>>,
    pub configs: Rc<Store<ImageCheckConfig>>,
    pub workloads: Rc<Store<Workload>>,
    pub cluster_queues: Rc<Store<ClusterQueue>>,
    pub local_queues: Rc<Store<LocalQueue>>,
    pub flavors: Rc<Store<Flavor>>,
    pub namespaces: Rc<Store<Namespace>>,
    pub limits: Rc<Store<LimitRange>>,
    /// Set while any of them is out of date.
    pub stale: Option<Staleness>,
}

/// Whether one cache is current.
pub struct CacheHealth {
    pub resource: &'static str,
    /// `None` while it is current.
    pub stale_reason: Option<String>,
    stale_since: Timestamp,
}

impl Kueue {
    pub fn new(api: &Api) -> Rc<Self> {
        Rc::new(Self {
            version: Cell::default(),
            checks: Cache::written_through(api, "admissionchecks"),
            configs: Cache::new(Kind::CHECK_CONFIG.plural),
            workloads: Cache::written_through(api, "workloads")
                .with_budget(WORKLOAD_BYTES, limits::workload_bytes)
                .reducing_excess(Workload::reduced),
            cluster_queues: Cache::new("clusterqueues"),
            local_queues: Cache::new("localqueues").with_budget(LOCAL_QUEUE_BYTES, LocalQueue::footprint),
            flavors: Cache::new("resourceflavors"),
            namespaces: Cache::new(Kind::NAMESPACE.plural),
            limits: Cache::new(Kind::LIMIT_RANGE.plural).with_budget(LIMIT_RANGE_BYTES, LimitRange::footprint),
        })
    }

    pub fn version(&self) -> Version {
        self.version.get()
    }

    pub fn health(&self) -> [CacheHealth; 8] {
        fn of<T: DeserializeOwned + PartialEq + 'static>(resource: &'static str, cache: &Cache<T>) -> CacheHealth {
            CacheHealth { resource, stale_reason: cache.stale_reason(), stale_since: cache.stale_since() }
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
        ]
    }

    /// Describes the cache that has been out of date for longest, if any is.
    pub fn staleness(&self) -> Option<Staleness> {
        let includes_workloads = self.workloads.stale_reason().is_some();
        let stale = self.health().into_iter().filter_map(|cache| {
            Some(Staleness { cause: cache.stale_reason?, since: cache.stale_since, includes_workloads })
        });
        stale.min_by_key(|stale| stale.since)
    }

    /// Fails, with the cause, while any cache may be out of date.
    pub fn state(&self) -> Result<KueueState, String> {
        self.staleness().map_or_else(|| Ok(self.last_known()), |stale| Err(stale.cause))
    }

    /// What the caches hold, even if that is out of date.
    pub fn last_known(&self) -> KueueState {
        KueueState {
            version: self.version(),
            checks: self.checks.all(),
            configs: self.configs.all(),
            workloads: self.workloads.all(),
            cluster_queues: self.cluster_queues.all(),
            local_queues: self.local_queues.all(),
            flavors: self.flavors.all(),
            namespaces: self.namespaces.all(),
            limits: self.limits.all(),
            stale: self.staleness(),
        }
    }

    /// Calls `listener` when anything but a single workload changes.
    pub fn on_change(&self, listener: impl Fn() + Clone + 'static) {
        fn tell<T: DeserializeOwned + PartialEq + 'static>(cache: &Cache<T>, listener: impl Fn() + 'static) {
            cache.on_change(move |_, _| listener());
        }
        tell(&self.checks, listener.clone());
        tell(&self.configs, listener.clone());
        tell(&self.cluster_queues, listener.clone());
        tell(&self.local_queues, listener.clone());
        tell(&self.flavors, listener.clone());
        tell(&self.namespaces, listener.clone());
        tell(&self.limits, listener.clone());
        self.workloads.on_change(move |old, new| old.or(new).map_or_else(&listener, drop));
    }

    pub async fn run(&self, api: &Api) -> Infallible {
        let (sender, served) = watch::channel(None);
        let all = Query::default();
        let discover = async {
            loop {
                match discover(api).await {
                    Ok(found) if sender.borrow().as_ref() != Some(&found) => {
                        tracing::info!(version = ?found.version, kinds = found.plurals.len(), "Kueue's API");
                        self.version.set(found.version);
                        sender.send_replace(Some(found));
                    }
                    Ok(_) => {}
                    Err(error) => tracing::warn!(%error, "cannot look for Kueue"),
                }
                tokio::time::sleep(POLL).await;
            }
        };
        tokio::select! {
            never = discover => never,
            never = self.configs.run(api, Kind::CHECK_CONFIG, &all) => never,
            never = self.namespaces.run(api, Kind::NAMESPACE, &all) => never,
            never = self.limits.run(api, Kind::LIMIT_RANGE, &all) => never,
            never = run_while_served(&self.checks, api, served.clone(), Version::check) => never,
            never = run_while_served(&self.workloads, api, served.clone(), Version::workload) => never,
            never = run_while_served(&self.cluster_queues, api, served.clone(), |it| it.kind("ClusterQueue", "clusterqueues")) => never,
            never = run_while_served(&self.local_queues, api, served.clone(), |it| it.kind("LocalQueue", "localqueues")) => never,
            never = run_while_served(&self.flavors, api, served, |it| it.kind("ResourceFlavor", "resourceflavors")) => never,
        }
    }
}

async fn run_while_served<T: DeserializeOwned + PartialEq + 'static>(
    cache: &Cache<T>,
    api: &Api,
    mut served: watch::Receiver<Option<Served>>,
    kind_in: fn(Version) -> Kind,
) -> Infallible {
    loop {
        let found = served.borrow_and_update().clone();
        let run = async {
            match found.map(|found| (kind_in(found.version), found.plurals)) {
                Some((kind, plurals)) if plurals.iter().any(|plural| plural == kind.plural) => {
                    cache.await_list();
                    return cache.run(api, kind, &Query::default()).await;
                }
                Some(_) => cache.empty(),
                None => {}
            }
            std::future::pending().await
        };
        tokio::select! {
            never = run => return never,
            Ok(()) = served.changed() => {}
        }
    }
}

/// Takes `v1beta2` once it has all the kinds that `v1beta1` has, so that an upgrade hides none halfway.
async fn discover(api: &Api) -> Result<Served, Error> {
    #[derive(Deserialize)]
    struct Resources {
        resources: Vec<Resource>,
    }
    #[derive(Deserialize)]
    struct Resource {
        name: String,
    }
    const NEEDED: [&str; 5] = ["admissionchecks", "clusterqueues", "localqueues", "resourceflavors", "workloads"];
    let served = async |version: Version| {
        let listed = api
            .read::<Resources>(&format!("/apis/{}", version.check().api_version))
            .await?
            .map_or(Vec::new(), |it| it.resources);
        let plurals = NEEDED.into_iter().filter(|plural| listed.iter().any(|resource| resource.name == *plural));
        Ok::<_, Error>(Served { version, plurals: plurals.map(str::to_owned).collect() })
    };
    let newer = served(Version::Beta2).await?;
    if newer.plurals.len() == NEEDED.len() {
        return Ok(newer);
    }
    let older = served(Version::Beta1).await?;
    Ok(if newer.plurals.len() >= older.plurals.len().max(1) { newer } else { older })
}
