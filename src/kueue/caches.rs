//! Follows Kueue as it is installed, upgraded and removed.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{ClusterQueue, Flavor, LimitRange, LocalQueue, Namespace, Workload};
use crate::api::{AdmissionCheck, ImageCheckConfig, Kind, Store};
use crate::cluster::{Api, Cache, Error, Query};

const POLL: Duration = Duration::from_secs(3);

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
pub struct World {
    pub version: Version,
    pub checks: Rc<Store<AdmissionCheck>>,
    pub configs: Rc<Store<ImageCheckConfig>>,
    pub workloads: Rc<Store<Workload>>,
    pub cluster_queues: Rc<Store<ClusterQueue>>,
    pub local_queues: Rc<Store<LocalQueue>>,
    pub flavors: Rc<Store<Flavor>>,
    pub namespaces: Rc<Store<Namespace>>,
    pub limits: Rc<Store<LimitRange>>,
}

impl Kueue {
    pub fn new(api: &Api) -> Rc<Self> {
        Rc::new(Self {
            version: Cell::default(),
            checks: Cache::written_through(api, "admissionchecks"),
            configs: Cache::new(Kind::CHECK_CONFIG.plural),
            workloads: Cache::written_through(api, "workloads"),
            cluster_queues: Cache::new("clusterqueues"),
            local_queues: Cache::new("localqueues"),
            flavors: Cache::new("resourceflavors"),
            namespaces: Cache::new(Kind::NAMESPACE.plural),
            limits: Cache::new(Kind::LIMIT_RANGE.plural),
        })
    }

    pub fn version(&self) -> Version {
        self.version.get()
    }

    /// Fails, with the cause, while any cache may be out of date.
    pub fn world(&self) -> Result<World, String> {
        fn current<T: DeserializeOwned + PartialEq + 'static>(cache: &Cache<T>) -> Result<Rc<Store<T>>, String> {
            cache.trouble().map_or_else(|| Ok(cache.all()), Err)
        }
        Ok(World {
            version: self.version(),
            checks: current(&self.checks)?,
            configs: current(&self.configs)?,
            workloads: current(&self.workloads)?,
            cluster_queues: current(&self.cluster_queues)?,
            local_queues: current(&self.local_queues)?,
            flavors: current(&self.flavors)?,
            namespaces: current(&self.namespaces)?,
            limits: current(&self.limits)?,
        })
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

    pub async fn follow(&self, api: &Api) -> Infallible {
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
            never = self.configs.follow(api, Kind::CHECK_CONFIG, &all) => never,
            never = self.namespaces.follow(api, Kind::NAMESPACE, &all) => never,
            never = self.limits.follow(api, Kind::LIMIT_RANGE, &all) => never,
            never = follow_served(&self.checks, api, served.clone(), Version::check) => never,
            never = follow_served(&self.workloads, api, served.clone(), Version::workload) => never,
            never = follow_served(&self.cluster_queues, api, served.clone(), |it| it.kind("ClusterQueue", "clusterqueues")) => never,
            never = follow_served(&self.local_queues, api, served.clone(), |it| it.kind("LocalQueue", "localqueues")) => never,
            never = follow_served(&self.flavors, api, served, |it| it.kind("ResourceFlavor", "resourceflavors")) => never,
        }
    }
}

async fn follow_served<T: DeserializeOwned + PartialEq + 'static>(
    cache: &Cache<T>,
    api: &Api,
    mut served: watch::Receiver<Option<Served>>,
    kind_in: fn(Version) -> Kind,
) -> Infallible {
    loop {
        let found = served.borrow_and_update().clone();
        let follow = async {
            match found.map(|found| (kind_in(found.version), found.plurals)) {
                Some((kind, plurals)) if plurals.iter().any(|plural| plural == kind.plural) => {
                    cache.await_list();
                    return cache.follow(api, kind, &Query::default()).await;
                }
                Some(_) => cache.empty(),
                None => {}
            }
            std::future::pending().await
        };
        tokio::select! {
            never = follow => return never,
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
