//! Finds out which of Kueue's kinds the API server serves, and in which version.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::api::Kind;
use crate::cluster::metrics::Metrics;
use crate::cluster::{ApiClient, Cache, Cacheable, Error, Query, Watch, with_timeout};

/// Kueue's CRDs are installed one after another, so the next look comes soon after a change, and ever later after that.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const KINDS: [fn(Version) -> Kind; 5] =
    [Version::check, Version::workload, Version::cluster_queue, Version::local_queue, Version::flavor];

/// A version of Kueue's API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    /// Kueue 0.12 to 0.14 serve nothing else.
    #[default]
    Beta1,
    Beta2,
}

impl Version {
    const fn api_version(self) -> &'static str {
        match self {
            Self::Beta1 => "kueue.x-k8s.io/v1beta1",
            Self::Beta2 => "kueue.x-k8s.io/v1beta2",
        }
    }

    pub const fn check(self) -> Kind {
        Kind::new(self.api_version(), "AdmissionCheck", "admissionchecks")
    }

    pub const fn workload(self) -> Kind {
        Kind::new(self.api_version(), "Workload", "workloads")
    }

    pub fn cluster_queue(self) -> Kind {
        Kind::new(self.api_version(), "ClusterQueue", "clusterqueues")
    }

    pub(super) fn local_queue(self) -> Kind {
        Kind::new(self.api_version(), "LocalQueue", "localqueues")
    }

    pub(super) fn flavor(self) -> Kind {
        Kind::new(self.api_version(), "ResourceFlavor", "resourceflavors")
    }
}

/// The kinds that are installed. Some may be there without the others.
#[derive(Clone, Debug, PartialEq)]
struct Served {
    version: Version,
    kinds: Vec<Kind>,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Found {
    #[default]
    NotYet,
    /// No look has succeeded so far.
    Error(String),
    Served(Served),
}

/// Polls the API server's discovery, and runs watches for what it finds.
#[derive(Default)]
pub(super) struct Discovery {
    found: watch::Sender<Found>,
    look_now: Notify,
}

impl Discovery {
    pub fn version(&self) -> Version {
        if let Found::Served(served) = &*self.found.borrow() { served.version } else { Version::default() }
    }

    pub async fn run(&self, api: &ApiClient) -> Infallible {
        let mut pause = FIRST_PAUSE;
        loop {
            let before = self.found.borrow().clone();
            match (discover(api).await, before) {
                (Ok(served), Found::Served(before)) if served == before => pause = LONGEST_PAUSE.min(2 * pause),
                (Ok(served), _) => {
                    tracing::info!(version = ?served.version, kinds = served.kinds.len(), "Kueue's API");
                    self.found.send_replace(Found::Served(served));
                    pause = FIRST_PAUSE;
                }
                (Err(error), before) => {
                    tracing::warn!(%error, "cannot look for Kueue");
                    if !matches!(before, Found::Served(_)) {
                        self.found.send_replace(Found::Error(error.to_string()));
                    }
                    pause = FIRST_PAUSE;
                }
            }
            if tokio::time::timeout(pause, self.look_now.notified()).await.is_ok() {
                pause = FIRST_PAUSE;
            }
        }
    }

    /// Keeps the cache of one of Kueue's kinds current, in whichever version is served.
    pub async fn watch<T: Cacheable>(
        &self,
        cache: &Cache<T>,
        kind_in: fn(Version) -> Kind,
        api: &ApiClient,
        metrics: &Metrics,
    ) -> Infallible {
        let mut found = self.found.subscribe();
        loop {
            let now_found = found.borrow_and_update().clone();
            let keep_current = async {
                match now_found {
                    Found::NotYet => {}
                    Found::Error(error) => cache.set_stale(&error),
                    Found::Served(served) if served.kinds.contains(&kind_in(served.version)) => {
                        let kind = kind_in(served.version);
                        cache.await_list();
                        let mut watch = Watch::new(cache, api, kind, Query::default(), metrics.watch(kind.plural));
                        loop {
                            watch.run_while_installed().await;
                            // It may be gone, or be served in another version now.
                            self.look_now.notify_one();
                            tokio::time::sleep(FIRST_PAUSE).await;
                        }
                    }
                    Found::Served(_) => cache.set_empty(),
                }
                std::future::pending().await
            };
            tokio::select! {
                never = keep_current => return never,
                Ok(()) = found.changed() => {}
            }
        }
    }
}

/// Takes `v1beta2` once it has all the kinds that `v1beta1` has, so that an upgrade hides none halfway.
async fn discover(api: &ApiClient) -> Result<Served, Error> {
    let newer = served_in(api, Version::Beta2).await?;
    if newer.kinds.len() == KINDS.len() {
        return Ok(newer);
    }
    let older = served_in(api, Version::Beta1).await?;
    Ok(if newer.kinds.len() >= older.kinds.len().max(1) { newer } else { older })
}

async fn served_in(api: &ApiClient, version: Version) -> Result<Served, Error> {
    let resources = match with_timeout(api.client().list_api_group_resources(version.api_version())).await {
        Err(error) if error.is_not_found() => Vec::new(),
        list => list?.resources,
    };
    let is_listed = |kind: &Kind| resources.iter().any(|resource| resource.name == kind.plural);
    Ok(Served { version, kinds: KINDS.into_iter().map(|kind_in| kind_in(version)).filter(is_listed).collect() })
}
