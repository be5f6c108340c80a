//! The series on `/metrics`. Label values come from enums and from policies' names, never from error text.
//!
//! Every counter is there from the start, at zero: Prometheus sees no increase in a series' first value.

use std::fmt::Debug;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::api::{NodeImagePolicy, Phase, Reason, Store, Traffic};

type Labelled<M> = Family<Vec<(&'static str, String)>, M>;

/// What one reconcile added to a job's status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobMetrics {
    pub bytes_pulled: u64,
    pub traffic: Traffic,
    pub bytes_freed: u64,
    /// Numbers of images, by node.
    pub removed: Vec<(String, u64)>,
    pub condemned: Vec<(String, u64)>,
    pub failures: Vec<Reason>,
    pub end: Option<JobEnd>,
}

/// How a job has ended, for the metrics.
#[derive(Clone, Debug, PartialEq)]
pub struct JobEnd {
    pub phase: Phase,
    pub seconds: f64,
    pub succeeded: i64,
    pub failed: i64,
}

/// What an ImagePull has just become.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PullOutcome {
    Ready { seconds: f64 },
    Stalled,
}

/// The series of one controller.
pub struct ReconcileMetrics {
    pub controller: &'static str,
    pub errors: Counter,
    pub seconds: Histogram,
}

/// The series of one watch.
pub struct WatchMetrics {
    pub up: Gauge,
    pub errors: Counter,
    pub lists: Counter,
}

/// Every series of the manager's.
pub struct Metrics {
    registry: Registry,
    pub leader: Gauge,
    reconcile_errors: Labelled<Counter>,
    reconcile_seconds: Labelled<Histogram>,
    watch_up: Labelled<Gauge>,
    watch_errors: Labelled<Counter>,
    watch_lists: Labelled<Counter>,
    cache_stale: Labelled<Gauge>,
    jobs: Labelled<Counter>,
    job_seconds: Histogram,
    pulled: Counter,
    from_peers: Counter,
    from_registry: Counter,
    freed: Counter,
    removed: Counter,
    failures: Labelled<Counter>,
    verdicts: Labelled<Counter>,
    verdict_seconds: Histogram,
    admitted_pods: Labelled<Counter>,
    image_pulls: Labelled<Counter>,
    image_pull_seconds: Histogram,
    policy_desired: Labelled<Gauge>,
    policy_ready: Labelled<Gauge>,
    policy_evictions: Labelled<Gauge>,
    policy_stalled: Labelled<Gauge>,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("stowage");
        let all = &mut registry;
        let seconds = || Histogram::new(exponential_buckets(0.5, 2.0, 14));
        let reconcile_seconds: Labelled<Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9)));
        let metrics = Self {
            leader: add(all, "leader", "1 on the replica that runs the controllers", Gauge::default()),
            reconcile_errors: add(all, "reconcile_errors", "Reconciles that failed, by controller", Family::default()),
            reconcile_seconds: add(all, "reconcile_duration_seconds", "How long reconciles took", reconcile_seconds),
            watch_up: add(all, "watch_up", "1 while a watch keeps its cache current", Family::default()),
            watch_errors: add(all, "watch_errors", "Lists and watches that failed", Family::default()),
            watch_lists: add(all, "watch_lists", "Times that a cache listed all its objects", Family::default()),
            cache_stale: add(
                all,
                "cache_stale",
                "1 while a cache of the Kueue check is out of date",
                Family::default(),
            ),
            jobs: add(all, "jobs", "ImageJobs that finished, by phase", Family::default()),
            job_seconds: add(all, "job_duration_seconds", "How long ImageJobs took", seconds()),
            pulled: add(all, "pulled_bytes", "Sizes of the images that ImageJobs pulled", Counter::default()),
            from_peers: add(all, "peer_bytes", "Compressed layers that nodes took from each other", Counter::default()),
            from_registry: add(
                all,
                "registry_bytes",
                "Compressed layers that nodes took from registries",
                Counter::default(),
            ),
            freed: add(all, "freed_bytes", "Sizes of the images that ImageJobs removed", Counter::default()),
            removed: add(all, "removed_images", "Images that ImageJobs removed", Counter::default()),
            failures: add(all, "failures", "Failures of ImageJobs on nodes, by reason", Family::default()),
            verdicts: add(all, "verdicts", "Answers to Kueue, by state and reason", Family::default()),
            verdict_seconds: add(all, "verdict_duration_seconds", "Time from quota to the answer", seconds()),
            admitted_pods: add(
                all,
                "admitted_pods",
                "Checked pods that landed on a warm or a cold node",
                Family::default(),
            ),
            image_pulls: add(all, "imagepulls", "ImagePulls that became Ready or Stalled", Family::default()),
            image_pull_seconds: add(
                all,
                "imagepull_duration_seconds",
                "How long ImagePulls took to be Ready",
                seconds(),
            ),
            policy_desired: add(all, "policy_nodes_desired", "Nodes that a policy serves", Family::default()),
            policy_ready: add(all, "policy_nodes_ready", "Nodes that have a policy's images", Family::default()),
            policy_evictions: add(
                all,
                "policy_evictions",
                "Times that a node lost a policy's image",
                Family::default(),
            ),
            policy_stalled: add(all, "policy_stalled", "1 while a policy needs someone to act", Family::default()),
            registry: Registry::default(),
        };
        for phase in [Phase::Completed, Phase::Failed] {
            metrics.jobs(phase);
        }
        for condition in ["Ready", "Stalled"] {
            metrics.image_pulls(condition);
        }
        for reason in Reason::ALL.iter().filter(|reason| reason.fails_a_node()) {
            metrics.failures(*reason);
        }
        Self { registry, ..metrics }
    }
}

impl Metrics {
    pub fn cache_stale(&self, resource: &str) -> Gauge {
        self.cache_stale.get_or_create_owned(&vec![("resource", resource.to_owned())])
    }

    /// Like the next four, this makes the series if they are not there.
    pub fn reconciles(&self, controller: &'static str) -> ReconcileMetrics {
        let labels = vec![("controller", controller.to_owned())];
        let errors = self.reconcile_errors.get_or_create_owned(&labels);
        ReconcileMetrics { controller, errors, seconds: self.reconcile_seconds.get_or_create_owned(&labels) }
    }

    pub fn watch(&self, cache: &str) -> WatchMetrics {
        let labels = vec![("cache", cache.to_owned())];
        WatchMetrics {
            up: self.watch_up.get_or_create_owned(&labels),
            errors: self.watch_errors.get_or_create_owned(&labels),
            lists: self.watch_lists.get_or_create_owned(&labels),
        }
    }

    /// For a watch that has been stopped on purpose, which is no fault.
    pub fn forget_watch(&self, cache: &str) {
        self.watch_up.remove(&vec![("cache", cache.to_owned())]);
    }

    pub fn verdicts(&self, state: impl Debug, reason: Reason) -> Counter {
        self.verdicts.get_or_create_owned(&vec![("state", format!("{state:?}")), ("reason", reason.to_string())])
    }

    pub fn admitted_pods(&self, is_warm: bool) -> Counter {
        self.admitted_pods.get_or_create_owned(&vec![("node", if is_warm { "warm" } else { "cold" }.to_owned())])
    }

    fn failures(&self, reason: Reason) -> Counter {
        self.failures.get_or_create_owned(&vec![("reason", reason.to_string())])
    }

    fn jobs(&self, phase: Phase) -> Counter {
        self.jobs.get_or_create_owned(&vec![("phase", format!("{phase:?}"))])
    }

    fn image_pulls(&self, condition: &str) -> Counter {
        self.image_pulls.get_or_create_owned(&vec![("condition", condition.to_owned())])
    }

    pub fn image_pull_settled(&self, outcome: PullOutcome) {
        match outcome {
            PullOutcome::Ready { seconds } => {
                self.image_pulls("Ready").inc();
                self.image_pull_seconds.observe(seconds);
            }
            PullOutcome::Stalled => drop(self.image_pulls("Stalled").inc()),
        }
    }

    pub fn job_advanced(&self, added: &JobMetrics) {
        self.pulled.inc_by(added.bytes_pulled);
        self.from_peers.inc_by(added.traffic.bytes_from_peers);
        self.from_registry.inc_by(added.traffic.bytes_from_registry);
        self.freed.inc_by(added.bytes_freed);
        self.removed.inc_by(added.removed.iter().map(|(_, count)| count).sum());
        for reason in &added.failures {
            self.failures(*reason).inc();
        }
        if let Some(end) = &added.end {
            self.jobs(end.phase).inc();
            self.job_seconds.observe(end.seconds);
        }
    }

    pub fn verdict(&self, state: impl Debug, reason: Reason, seconds: f64) {
        self.verdicts(state, reason).inc();
        self.verdict_seconds.observe(seconds);
    }

    pub fn render(&self, policies: &Store<NodeImagePolicy>) -> String {
        let gauges = [&self.policy_desired, &self.policy_ready, &self.policy_evictions, &self.policy_stalled];
        gauges.iter().for_each(|gauge| gauge.clear());
        // A standby stays silent, so that sums over replicas are right.
        for (name, policy) in policies.iter().filter(|_| self.leader.get() == 1) {
            let (status, stalled) = (&policy.status, policy.status.conditions.is_true("Stalled").into());
            for (gauge, value) in gauges.iter().zip([status.desired, status.ready, status.evictions, stalled]) {
                gauge.get_or_create(&vec![("policy", name.clone())]).set(value.cast_signed());
            }
        }
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
