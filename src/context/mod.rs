//! What all controllers share: the client, the caches, and the metrics.

mod activity;
mod state;
mod team_jobs;

pub use activity::NodeActivity;
pub use state::{Change, ClusterState};
pub use team_jobs::TeamJobs;

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;

use crate::api::{ImageJob, ImageList, Kind, NodeImagePolicy};
use crate::cluster::metrics::{JobMetrics, Metrics};
use crate::cluster::{ApiClient, Budget, Cache, Cacheable, Triggers, Versions};
use crate::eraser::{Eraser, otlp};
use crate::kueue::Kueue;
use crate::limits::Slots;
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;
use crate::tenants::Tenants;

/// Any tenant can put Stowage's label on its own pods.
const POD_BYTES_PER_NAMESPACE: usize = 16 << 20;

/// Returns the keys of the objects that a controller must reconcile after a change.
type KeysFor = Box<dyn Fn(&Change<'_>, &ClusterState, &Slots) -> Vec<String> + Send + Sync>;

struct Subscriber {
    /// It is gone once its controller has stopped.
    triggers: Weak<Triggers>,
    keys_for: KeysFor,
}

/// The context of every controller. There is one, for as long as the process runs.
pub struct Context {
    pub api: ApiClient,
    pub metrics: Metrics,
    pub nodes: Arc<Cache<Node>>,
    pub inventories: Arc<Cache<InventorySummary>>,
    /// Stowage's own pods, and any that claim to be.
    pub pods: Arc<Cache<Pod>>,
    pub jobs: Arc<Cache<ImageJob>>,
    pub policies: Arc<Cache<NodeImagePolicy>>,
    pub lists: Arc<Cache<ImageList>>,
    pub eraser: Arc<Eraser>,
    pub tenants: Tenants,
    /// `None` if the Kueue check is turned off.
    pub kueue: Option<Arc<Kueue>>,
    /// The manager's channel writes it, and the job controller reads it.
    pub workers: parking_lot::Mutex<crate::share::Workers>,
    pub activity: NodeActivity,
    pub team_jobs: TeamJobs,
    otlp: otlp::Exporter,
    subscribers: RwLock<Vec<Subscriber>>,
}

impl Context {
    /// The caches are empty until their watches run.
    pub fn new(
        api: ApiClient,
        eraser: Arc<Eraser>,
        tenants: Tenants,
        kueue: Option<Arc<Kueue>>,
        otlp: otlp::Exporter,
    ) -> Arc<Self> {
        fn cache<T: Cacheable>(api: &ApiClient, kind: Kind) -> Arc<Cache<T>> {
            Cache::new(kind.plural).written_through(api, kind)
        }
        let exempt = Some(eraser.settings().namespace.clone());
        let pods = Cache::new(Kind::POD.plural)
            .merging(|old, new: Pod| new.with_pull_errors_of(old))
            .with_budget(Budget { exempt, ..Budget::new(POD_BYTES_PER_NAMESPACE, Pod::footprint) });
        let context = Arc::new(Self {
            nodes: cache(&api, Kind::NODE),
            inventories: cache(&api, Kind::INVENTORY),
            pods: pods.written_through(&api, Kind::POD),
            jobs: cache(&api, Kind::IMAGE_JOB),
            policies: cache(&api, Kind::POLICY),
            lists: cache(&api, Kind::IMAGE_LIST),
            api,
            metrics: Metrics::default(),
            eraser,
            tenants,
            kueue,
            workers: Default::default(),
            activity: NodeActivity::default(),
            team_jobs: TeamJobs::default(),
            otlp,
            subscribers: RwLock::default(),
        });
        context.forward_changes();
        context
    }

    fn forward_changes(self: &Arc<Self>) {
        self.forward(&self.nodes, |node| Change::Node(node));
        self.forward(&self.inventories, |inventory| Change::Inventory(inventory));
        self.forward(&self.pods, |pod| Change::Pod(pod));
        self.forward(&self.jobs, |job| Change::Job(job));
        self.forward(&self.policies, |policy| Change::Policy(policy));
        self.forward(&self.lists, |list| Change::List(list));
        self.forward(&self.eraser.configs, |config| Change::EraserConfig(config));
        self.forward(&self.eraser.states, |_| Change::EraserState);
        for lists in self.eraser.exclusions.values() {
            self.forward(lists, |list| Change::ExclusionList(list));
        }
        self.forward(&self.tenants.pulls, |pull| Change::ImagePull(pull));
        self.forward(&self.tenants.limits, |_| Change::KueueSetup("a LimitRange"));
        self.forward(&self.tenants.runtime_classes, |_| Change::RuntimeClass);
        for apps in self.tenants.apps.iter().chain(&self.tenants.labelled_apps) {
            self.forward(apps, |app| Change::App(app));
        }
        self.forward(&self.tenants.labelled_namespaces, |namespace| Change::Namespace(namespace));
        self.forward(&self.tenants.pending_pods, |pod| Change::PendingPod(pod));
        self.note_needs_on_change(&self.tenants.labelled_namespaces);
        self.note_needs_on_change(&self.jobs);
        self.note_needs_on_change(&self.tenants.pulls);
        let Some(kueue) = &self.kueue else { return };
        self.tenants.forget_references_on_change(&kueue.workloads);
        self.forward(&kueue.checks, |check| Change::AdmissionCheck(check));
        self.forward(&kueue.workloads, |workload| Change::Workload(workload));
        self.forward(&kueue.queued_pods, |pod| Change::KueuePod(pod));
        self.forward(&kueue.job_pods, |pod| Change::KueuePod(pod));
        self.forward(&kueue.stateful_sets, |set| Change::StatefulSet(set));
        self.forward(&kueue.configs, |_| Change::KueueSetup("an ImageCheckConfig"));
        self.forward(&kueue.cluster_queues, |_| Change::KueueSetup("a ClusterQueue"));
        self.forward(&kueue.local_queues, |_| Change::KueueSetup("a LocalQueue"));
        self.forward(&kueue.flavors, |_| Change::KueueSetup("a ResourceFlavor"));
        self.forward(&kueue.namespaces, |_| Change::KueueSetup("a Namespace"));
    }

    fn note_needs_on_change<T: Cacheable>(self: &Arc<Self>, cache: &Cache<T>) {
        let context = Arc::downgrade(self);
        cache.on_change(move |_| {
            if let Some(context) = context.upgrade() {
                context.tenants.note_needs(&context.jobs.all());
            }
        });
    }

    fn forward<T: Cacheable>(
        self: &Arc<Self>,
        cache: &Cache<T>,
        change: for<'a> fn(&'a Versions<'a, T>) -> Change<'a>,
    ) {
        let context = Arc::downgrade(self);
        cache.on_change(move |versions| {
            if let Some(context) = context.upgrade() {
                context.notify(&context.subscribers.read(), &change(versions));
            }
        });
    }

    fn notify(&self, subscribers: &[Subscriber], change: &Change<'_>) {
        if subscribers.is_empty() {
            return;
        }
        let (state, slots) = (self.state(), self.api.slots.read());
        for subscriber in subscribers {
            let Some(triggers) = subscriber.triggers.upgrade() else { continue };
            for key in (subscriber.keys_for)(change, &state, &slots) {
                triggers.trigger(key, change);
            }
        }
    }

    /// Tells the controllers of a change that no cache shows.
    pub fn announce(&self, change: &Change<'_>) {
        self.notify(&self.subscribers.read(), change);
    }

    /// From now on, triggers the keys that `keys_for` returns for each change. The first is [`Change::Startup`].
    pub fn subscribe(
        &self,
        triggers: &Arc<Triggers>,
        keys_for: impl Fn(&Change<'_>, &ClusterState, &Slots) -> Vec<String> + Send + Sync + 'static,
    ) {
        let new = [Subscriber { triggers: Arc::downgrade(triggers), keys_for: Box::new(keys_for) }];
        self.notify(&new, &Change::Startup);
        let mut subscribers = self.subscribers.write();
        subscribers.retain(|subscriber| subscriber.triggers.strong_count() > 0);
        subscribers.extend(new);
    }

    /// What the caches hold now.
    pub fn state(&self) -> ClusterState {
        ClusterState {
            settings: self.eraser.settings(),
            nodes: self.nodes.snapshot(),
            inventories: self.inventories.snapshot(),
            pods: self.pods.snapshot(),
            jobs: self.jobs.snapshot(),
            policies: self.policies.snapshot(),
            lists: self.lists.snapshot(),
            eraser: self.eraser.state(),
            tenants: self.tenants.state(),
            kueue: self.kueue.as_ref().map(|kueue| kueue.state()).unwrap_or_default(),
        }
    }

    /// Counts what one reconcile has added to a job's status, in Stowage's metrics and in Eraser's.
    pub fn count_job_progress(&self, added: &JobMetrics) {
        self.metrics.job_advanced(added);
        if let Some(endpoint) = &self.eraser.active_config().config.otlp_endpoint {
            self.otlp.export(endpoint, added);
        }
    }

    /// The name of a controller that has a reconcile which has been running for longer than `limit`.
    pub fn stuck_controller(&self, limit: Duration) -> Option<&'static str> {
        self.subscribers.read().iter().find_map(|subscriber| subscriber.triggers.upgrade()?.stuck_for(limit))
    }
}
