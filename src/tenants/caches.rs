//! The caches of what teams keep in their namespaces, and their watches.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;

use super::{AppImages, AppPod, LimitRange, ReferencedImages, Revision, RuntimeClass};
use crate::api::{AppKind, ImageJob, ImagePull, Kind, Meta, PRE_PULL_LABEL, Store, in_namespace};
use crate::cluster::metrics::Metrics;
use crate::cluster::{ApiClient, Budget, Cache, Cacheable, Cached, Query, Watch};
use crate::pods::{MANAGED_BY, MANAGED_BY_LABEL};
use crate::settings::Settings;

// The most that one namespace may keep in each cache.
const PULL_BYTES: usize = 4 << 20;
const LIMIT_RANGE_BYTES: usize = 256 << 10;
const APP_BYTES: usize = 6 << 20;
const PENDING_POD_BYTES: usize = 2 << 20;
const REVISION_KINDS: [Kind; 2] = [Kind::REPLICA_SET, Kind::CONTROLLER_REVISION];
/// A watch stays for this long after its last use, since one clean is often followed by another.
const LINGER: Duration = Duration::from_secs(120);

/// A Namespace that has [`PRE_PULL_LABEL`].
#[derive(Debug, PartialEq, Deserialize)]
pub struct LabelledNamespace {
    pub metadata: Meta,
}

/// The caches of ImagePulls, and of the objects that say where teams' pods go and which images they need.
pub struct Tenants {
    pub pulls: Arc<Cache<ImagePull>>,
    pub limits: Arc<Cache<LimitRange>>,
    pub runtime_classes: Arc<Cache<RuntimeClass>>,
    /// In the order of [`AppKind::ALL`]. Like `revisions`, each is filled only while something needs it.
    pub apps: [Cache<AppImages>; 5],
    revisions: [Cache<Revision>; 2],
    /// Those that have [`PRE_PULL_LABEL`] themselves, in the order of [`AppKind::LABELLED`].
    pub labelled_apps: [Cache<AppImages>; 4],
    pub labelled_namespaces: Cache<LabelledNamespace>,
    /// It is filled only while any ImagePull is for a workload.
    pub pending_pods: Cache<AppPod>,
    /// The plurals of the kinds that something needs.
    needed: watch::Sender<BTreeSet<&'static str>>,
    /// It is replaced with an empty one whenever a cache changes.
    referenced: Arc<Mutex<Arc<OnceLock<ReferencedImages>>>>,
}

/// All of those caches at one moment.
#[derive(Debug, Default)]
pub struct TenantState {
    pub pulls: Cached<ImagePull>,
    pub limits: Arc<Store<LimitRange>>,
    pub runtime_classes: Cached<RuntimeClass>,
    pub apps: [Cached<AppImages>; 5],
    pub revisions: [Cached<Revision>; 2],
    pub labelled_apps: [Cached<AppImages>; 4],
    pub labelled_namespaces: Cached<LabelledNamespace>,
    pub pending_pods: Cached<AppPod>,
    /// Keeps what `keepReferenced` spares, which is the same for every node, and costly with many workloads.
    pub known_references: Arc<OnceLock<ReferencedImages>>,
}

impl TenantState {
    /// The ImagePulls that are for this pod's workload.
    pub fn pulls_for<'a>(&'a self, pod: &'a AppPod) -> impl Iterator<Item = &'a ImagePull> {
        let is_for_it = |pull: &&ImagePull| pull.spec.workload.as_ref().is_some_and(|it| pod.apps.contains(it));
        in_namespace(&self.pulls, &pod.namespace).filter(is_for_it)
    }

    /// The ImagePulls whose workloads have pods that no node can take.
    pub fn pulls_that_lack_nodes(&self) -> Vec<&ImagePull> {
        let mut waiting: Vec<_> = self.pending_pods.values().filter(|pod| pod.waits_for_a_node()).collect();
        waiting.dedup_by_key(|pod| (&pod.namespace, &pod.apps));
        waiting.into_iter().flat_map(|pod| self.pulls_for(pod)).collect()
    }
}

impl Tenants {
    pub fn new(api: &ApiClient) -> Self {
        fn cache<T: Cacheable>(kind: Kind, bytes: usize, footprint: fn(&T) -> usize) -> Cache<T> {
            Cache::new(kind.plural).with_budget(Budget::new(bytes, footprint))
        }
        let tenants = Self {
            pulls: cache(Kind::IMAGE_PULL, PULL_BYTES, pull_footprint).written_through(api, Kind::IMAGE_PULL),
            limits: Arc::new(cache(Kind::LIMIT_RANGE, LIMIT_RANGE_BYTES, LimitRange::footprint)),
            runtime_classes: Arc::new(Cache::new(Kind::RUNTIME_CLASS.plural)),
            apps: AppKind::ALL.map(|app| cache(app.kind(), APP_BYTES, AppImages::footprint)),
            revisions: REVISION_KINDS.map(|kind| cache(kind, APP_BYTES, Revision::footprint)),
            labelled_apps: AppKind::LABELLED.map(|app| cache(app.kind(), APP_BYTES, AppImages::footprint)),
            labelled_namespaces: Cache::new(Kind::NAMESPACE.plural),
            pending_pods: cache(Kind::POD, PENDING_POD_BYTES, AppPod::footprint),
            needed: watch::Sender::default(),
            referenced: Arc::default(),
        };
        tenants.apps.iter().for_each(|cache| tenants.forget_references_on_change(cache));
        tenants.revisions.iter().for_each(|cache| tenants.forget_references_on_change(cache));
        tenants
    }

    /// For each cache whose objects `keepReferenced` reads.
    pub fn forget_references_on_change<T: Cacheable>(&self, cache: &Cache<T>) {
        let referenced = self.referenced.clone();
        cache.on_change(move |_| *referenced.lock() = Arc::default());
    }

    /// Starts and stops watches. To be called when a job, an ImagePull or a labelled namespace has changed.
    pub fn note_needs(&self, jobs: &Store<ImageJob>) {
        let needed = needed_kinds(jobs, &self.pulls.all(), &self.labelled_namespaces.all());
        self.needed.send_if_modified(|old| std::mem::replace(old, needed) != *old);
    }

    pub fn state(&self) -> TenantState {
        TenantState {
            pulls: self.pulls.snapshot(),
            limits: self.limits.all(),
            runtime_classes: self.runtime_classes.snapshot(),
            apps: self.apps.each_ref().map(Cache::snapshot),
            revisions: self.revisions.each_ref().map(Cache::snapshot),
            labelled_apps: self.labelled_apps.each_ref().map(Cache::snapshot),
            labelled_namespaces: self.labelled_namespaces.snapshot(),
            pending_pods: self.pending_pods.snapshot(),
            known_references: self.referenced.lock().clone(),
        }
    }

    pub async fn run_watches(&self, settings: Arc<Settings>, api: &ApiClient, metrics: &Metrics) -> Infallible {
        let mut watches = vec![run(&self.pulls, Scope::All(Kind::IMAGE_PULL), api, metrics).boxed_local()];
        if settings.makes_helpers() {
            watches.push(run(&self.limits, Scope::All(Kind::LIMIT_RANGE), api, metrics).boxed_local());
            watches.push(run(&self.runtime_classes, Scope::All(Kind::RUNTIME_CLASS), api, metrics).boxed_local());
        }
        if settings.serves_image_pulls {
            watches.push(run(&self.labelled_namespaces, Scope::Labelled(Kind::NAMESPACE), api, metrics).boxed_local());
            for (cache, app) in self.labelled_apps.iter().zip(AppKind::LABELLED) {
                watches.push(run(cache, Scope::Labelled(app.kind()), api, metrics).boxed_local());
            }
            watches.push(self.run_while_needed(&self.pending_pods, Scope::PendingPods, api, metrics).boxed_local());
        }
        for (cache, app) in self.apps.iter().zip(AppKind::ALL) {
            watches.push(self.run_while_needed(cache, Scope::All(app.kind()), api, metrics).boxed_local());
        }
        for (cache, kind) in self.revisions.iter().zip(REVISION_KINDS) {
            watches.push(self.run_while_needed(cache, Scope::All(kind), api, metrics).boxed_local());
        }
        futures::future::select_all(watches).await.0
    }

    async fn run_while_needed<T: Cacheable>(
        &self,
        cache: &Cache<T>,
        scope: Scope,
        api: &ApiClient,
        metrics: &Metrics,
    ) -> Infallible {
        let (mut needed, kind) = (self.needed.subscribe(), scope.kind());
        // It fails only if the sender is gone, and that is a field of `self`.
        let mut until = async |is_needed| drop(needed.wait_for(|kinds| kinds.contains(kind.plural) == is_needed).await);
        loop {
            until(true).await;
            let unused = async {
                until(false).await;
                while tokio::time::timeout(LINGER, until(true)).await.is_ok() {
                    until(false).await;
                }
            };
            tokio::select! {
                never = run(cache, scope, api, metrics) => return never,
                () = unused => {}
            }
            cache.forget();
            metrics.forget_watch(&scope.name());
        }
    }
}

/// Which objects a watch is for.
#[derive(Clone, Copy)]
enum Scope {
    All(Kind),
    Labelled(Kind),
    /// Those that are not Stowage's own.
    PendingPods,
}

impl Scope {
    fn kind(self) -> Kind {
        match self {
            Self::All(kind) | Self::Labelled(kind) => kind,
            Self::PendingPods => Kind::POD,
        }
    }

    /// For the watch's metrics.
    fn name(self) -> String {
        match self {
            Self::All(kind) => kind.plural.to_owned(),
            Self::Labelled(kind) => format!("labelled-{}", kind.plural),
            Self::PendingPods => "pending-pods".to_owned(),
        }
    }

    fn query(self) -> Query {
        match self {
            Self::All(_) => Query::default(),
            Self::Labelled(_) => Query { labels: format!("{PRE_PULL_LABEL}=true"), ..Query::default() },
            Self::PendingPods => Query {
                labels: format!("{MANAGED_BY_LABEL}!={MANAGED_BY}"),
                fields: "status.phase=Pending".to_owned(),
                ..Query::default()
            },
        }
    }
}

async fn run<T: Cacheable>(cache: &Cache<T>, scope: Scope, api: &ApiClient, metrics: &Metrics) -> Infallible {
    Watch::new(cache, api, scope.kind(), scope.query(), metrics.watch(&scope.name())).run().await
}

fn needed_kinds(
    jobs: &Store<ImageJob>,
    pulls: &Store<ImagePull>,
    namespaces: &Store<LabelledNamespace>,
) -> BTreeSet<&'static str> {
    let mut kinds = Vec::new();
    let keeps = |job: &ImageJob| !job.is_finished() && job.spec.as_ref().is_some_and(|it| it.reads_workloads());
    if jobs.values().any(|job| keeps(job)) {
        kinds.extend(AppKind::ALL.map(AppKind::kind).into_iter().chain(REVISION_KINDS));
    }
    // No selector picks objects by the labels of their namespace.
    if !namespaces.is_empty() {
        kinds.extend(AppKind::LABELLED_BY_NAMESPACE.map(AppKind::kind));
    }
    let mut needed: BTreeSet<_> = kinds.into_iter().map(|kind| kind.plural).collect();
    for pull in pulls.values() {
        let Some(workload) = &pull.spec.workload else { continue };
        needed.insert(Kind::POD.plural);
        needed.extend((!pull.is_from_label()).then(|| workload.kind.kind().plural));
    }
    needed
}

/// Roughly how many bytes an ImagePull takes in a cache.
fn pull_footprint(pull: &ImagePull) -> usize {
    let (spec, status, progress) = (&pull.spec, &pull.status, &pull.status.progress);
    // Each entry is counted at the most that the CRD allows, or that Stowage writes.
    let entries = spec.node_selector.len() + spec.tolerations.len() + spec.image_pull_secrets.len();
    let rows = 2 * spec.images.len() + status.images.len() + status.pulling.len() + 2 * status.failures.len();
    let rows = rows + status.resolved.len() + progress.written_images.len() + 2;
    let sets =
        [&progress.members, &progress.chosen, &progress.ready, &progress.failed, &progress.cold, &progress.outdated];
    size_of::<ImagePull>()
        + pull.metadata.heap_bytes()
        + 512 * (entries + rows + 2)
        + sets.iter().map(|set| set.heap_bytes()).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::store;

    #[test]
    fn workloads_are_watched_only_while_a_job_or_an_image_pull_needs_them() {
        let job = |spec, phase| store([json!({"metadata": {"name": "a"}, "spec": spec, "status": {"phase": phase}})]);
        let pull = |spec| store([json!({"metadata": {"name": "a"}, "spec": spec})]);
        let (keeping, plain) = (json!({"remove": ["*"]}), pull(json!({"images": ["app"]})));
        let none = Store::new();
        assert_eq!(needed_kinds(&job(&keeping, "Running"), &plain, &none).len(), 7);
        assert!(needed_kinds(&job(&keeping, "Completed"), &plain, &none).is_empty());
        let for_cron_job = pull(json!({"for": {"kind": "CronJob", "name": "nightly"}}));
        let not_keeping = json!({"remove": ["*"], "keepReferenced": false});
        assert_eq!(needed_kinds(&job(&not_keeping, "Running"), &for_cron_job, &none), ["cronjobs", "pods"].into());
    }

    #[test]
    fn workloads_without_the_label_are_watched_only_for_a_labelled_namespace() {
        let metadata = json!({"name": "a", "labels": {PRE_PULL_LABEL: "true"}});
        let pulls = store([json!({"metadata": metadata, "spec": {"for": {"kind": "Deployment", "name": "a"}}})]);
        assert_eq!(needed_kinds(&Store::new(), &pulls, &Store::new()), ["pods"].into());
        assert_eq!(needed_kinds(&Store::new(), &pulls, &store([json!({"metadata": metadata})])).len(), 4);
    }
}
