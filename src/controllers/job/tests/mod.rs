//! The planner, driven pass by pass with hand-made pods.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::names::pod_name;
use super::order::{Inputs, PodBuilder, task_pod};
use super::plan::{JobPlan, plan};
use super::view::{PodReports, View};
use crate::api::*;
use crate::cluster::{Effect, Refusals};
use crate::limits::{STARTUP_TAINT_ANNOTATION, Slots};
use crate::nodes::{InventorySummary, Node, Taint};
use crate::pods::{Pod, State, WORKER};
use crate::protect::Protection;
use crate::protocol::{Fault, ImageFault, Item, Order, Record, Summary, Task};
use crate::settings::Settings;
use crate::tenants::LimitRange;
use crate::testing::{at, exited, from_json, hash, node, nodes, pod_of, stored, waiting};

mod copying;
mod harm;
mod holders;
mod pinned;
mod sharing;
mod teams;
mod truth;

struct Bench {
    job: ImageJob,
    nodes: Store<Node>,
    inventories: Store<InventorySummary>,
    pods: BTreeMap<String, Pod>,
    reports: PodReports,
    refusals: Refusals,
    settings: Settings,
    limit_ranges: Store<LimitRange>,
    slots: Slots,
    now: i64,
}

impl Bench {
    fn new(spec: Value, count: usize) -> Self {
        let job = from_json(json!({"metadata": {"name": "job", "uid": "u", "generation": 1}, "spec": spec}));
        let nodes = nodes((0..count).map(|n| node(&format!("n{n}"), &[])));
        Self {
            job,
            nodes,
            inventories: Store::new(),
            pods: BTreeMap::new(),
            reports: PodReports::default(),
            refusals: Refusals::default(),
            settings: Settings::default(),
            limit_ranges: Store::new(),
            slots: Slots::default(),
            now: 0,
        }
    }

    fn pass(&mut self) -> JobPlan {
        let Self { job, nodes, inventories, pods, reports, refusals, settings, limit_ranges, slots, now } = self;
        let all_pods = &pods.iter().map(|(name, pod)| (format!("/{name}"), Arc::new(pod.clone()))).collect();
        let owned = pods.iter().map(|(name, pod)| (name.as_str(), pod)).collect();
        let references_warning = None;
        let view = View {
            job,
            jobs: &Store::new(),
            nodes,
            pods: owned,
            reports,
            refusals,
            all_pods,
            inventories,
            limit_ranges,
            references_warning,
            settings,
        };
        let out = plan(&view, slots, at(*now));
        assert!(
            out.metrics.failures.iter().all(|reason| reason.fails_a_node()),
            "{:?} has no series",
            out.metrics.failures
        );
        job.status = out.plan.status.clone().or(job.status.take());
        for effect in &out.plan.effects {
            if let Effect::Delete(target) = effect {
                pods.remove(&target.name);
            }
        }
        out
    }

    fn status(&self) -> &ImageJobStatus {
        self.job.status.as_ref().unwrap()
    }

    fn tasks(&self) -> Vec<NodeTask> {
        self.status().progress.iter().flat_map(|progress| progress.tasks.clone()).collect()
    }

    fn set_pod(&mut self, task: &NodeTask, state: State) -> String {
        let name = pod_name(&self.job, task);
        let metadata =
            Meta { name: name.clone(), uid: name.clone(), creation_timestamp: at(self.now), ..Meta::default() };
        self.pods.insert(name.clone(), Pod { metadata, ..pod_of([(WORKER, state)]) });
        name
    }

    /// Ends the pod of every task, and plans again.
    fn end_all(&mut self, summary: &Summary, items: Option<Vec<Item>>) -> JobPlan {
        for task in self.tasks() {
            let name = self.set_pod(&task, exited(i32::from(!summary.is_clean()), &summary.to_message()));
            self.reports.records.insert(name, items.clone().map(|items| Record { items, ..Record::default() }));
        }
        self.pass()
    }

    /// The one task, which must be due for its pod.
    fn start(&mut self) -> NodeTask {
        let mut starts = self.pass().starts;
        assert_eq!(starts.len(), 1, "{:?}", self.status());
        starts.remove(0)
    }

    fn end(&mut self, task: &NodeTask, record: Record) {
        let name = self.set_pod(task, exited(i32::from(!record.summary.is_clean()), &record.summary.to_message()));
        self.reports.records.insert(name, Some(record));
    }

    fn order(&self, task: &NodeTask, inventory: Option<ImageInventory>) -> Task {
        let Self { job, settings, .. } = self;
        let launch = PodBuilder { job, status: self.status(), task, node: &self.nodes[&task.node], settings };
        let pod = launch.build(Inputs { inventory, ..no_inputs() }, at(self.now)).unwrap().pod;
        Order::parse(&pod.metadata.annotations.unwrap()["stowage.dev/order"]).unwrap().task
    }

    fn failures(&self) -> Vec<(&str, Reason)> {
        self.status().failures.iter().map(|problem| (problem.image.as_str(), problem.reason)).collect()
    }

    fn counts(&self) -> (Phase, i64, i64, i64) {
        (self.status().phase, self.status().succeeded, self.status().failed, self.status().skipped)
    }
}

fn no_inputs() -> Inputs<'static> {
    static SIZES: BTreeMap<usize, u64> = BTreeMap::new();
    static LIMIT_RANGES: Store<LimitRange> = Store::new();
    let protection = Protection::Known(Vec::new());
    Inputs {
        protection,
        inventory: None,
        template: None,
        sizes: &SIZES,
        referenced: None,
        containerd_root: None,
        limit_ranges: &LIMIT_RANGES,
    }
}

fn faulty(reason: Reason) -> Summary {
    Summary { fault: Some(Fault::new(reason, "why")), ..Summary::default() }
}

/// That of a worker whose pulls at these positions failed.
fn failed_pulls(failures: &[(usize, Reason, &str)]) -> Record {
    let mut record = Record::default();
    for (index, reason, message) in failures {
        record.summary.note_failed_pull(*index, &format!("a.io/app:{index}"), Fault::new(*reason, message));
        record.summary.rate_limited.extend(message.contains("429").then_some(*index));
    }
    record
}

fn item(image: &str, outcome: Outcome, bytes: u64) -> Item {
    Item { bytes, ..Item::new(image, outcome) }
}

#[test]
fn status_stays_small_at_5000_nodes_and_50_pods_are_kept_failed_first() {
    let mut bench = Bench::new(json!({"remove": ["*"], "retries": 0, "successPercent": 97}), 5000);
    bench.pass();
    for round in 0..50 {
        assert_eq!(bench.tasks().len(), 100);
        assert!(serde_json::to_string(bench.status()).unwrap().len() < 64 << 10);
        let items = (0..10).map(|n| item(&format!("a.io/app:{round}-{n}"), Outcome::Removed, round * 10 + n)).collect();
        let summary = if round == 7 {
            faulty(Reason::RuntimeUnreachable)
        } else {
            Summary { bytes_freed: 1, ..Summary::default() }
        };
        bench.end_all(&summary, Some(items));
    }
    let status = bench.status();
    assert_eq!(
        (bench.counts(), status.bytes_freed, status.failures.len()),
        ((Phase::Completed, 4900, 100, 0), 4900, 20)
    );
    assert_eq!((status.images.len(), status.images[0].bytes, status.images[199].bytes), (200, 49_900, 30_000));
    assert!(bench.pods.len() == 50 && bench.pods.values().all(Pod::has_failed));
    assert!(bench.pass().plan.writes_nothing());
}

#[test]
fn success_is_a_real_ratio() {
    for (percent, phase) in [(99, Phase::Completed), (100, Phase::Failed)] {
        let mut bench =
            Bench::new(json!({"remove": ["*"], "retries": 0, "successPercent": percent, "parallelism": 272}), 273);
        bench.settings.max_nodes = 1000;
        bench.pass();
        bench.end_all(&Summary::default(), None);
        bench.end_all(&faulty(Reason::WorkerFailed), None);
        assert_eq!(bench.counts(), (phase, 272, 1, 0));
    }
}

#[test]
fn serves_the_nodes_that_matched_at_the_start_within_the_managers_limit() {
    let mut bench = Bench::new(json!({"remove": ["*"]}), 3);
    bench.settings.max_nodes = 1;
    let mut other = Bench::new(json!({"remove": ["*"], "nodeNames": ["n2"]}), 3);
    (other.job.metadata.name, other.job.metadata.uid) = ("other".into(), "other".into());
    other.pass();
    bench.slots = other.slots;
    assert_eq!((bench.pass().starts.len(), bench.status().active), (0, 0));
    assert!(bench.status().conditions.get("Progressing").unwrap().because(Reason::Waiting));
    bench.nodes.extend(nodes([node("a-newcomer", &[])]));
    bench.nodes.remove("n1");
    bench.slots.withdraw(&super::view::asker("other"));
    assert_eq!(bench.pass().starts[0].node, "n0");
    assert_eq!(bench.end_all(&Summary::default(), None).starts[0].node, "n2");
    bench.end_all(&Summary::default(), None);
    assert_eq!(bench.counts(), (Phase::Completed, 2, 0, 1));
}

#[test]
fn a_pool_in_a_large_cluster_is_served_whole_and_no_other_node_is_counted() {
    let mut bench = Bench::new(json!({"pull": ["app"], "nodeSelector": {"pool": "0"}, "parallelism": 250}), 0);
    bench.nodes = nodes((0..5000).map(|n| node(&format!("n{n}"), &[("pool", &(n % 2).to_string())])));
    bench.pass();
    while bench.status().phase == Phase::Running {
        bench.end_all(&Summary::default(), None);
    }
    assert_eq!(bench.counts(), (Phase::Completed, 2500, 0, 0));
}

#[test]
fn a_retry_waits_and_covers_only_what_failed() {
    let mut bench = Bench::new(json!({"pull": ["good", "flaky", "typo"], "retries": 1}), 1);
    bench.pass();
    let fault = |index, reason| ImageFault {
        index: Some(index),
        image: format!("image{index}"),
        fault: Fault::new(reason, "why"),
    };
    let first = Summary {
        retry: ImageIndexes::from_iter([1]),
        failed: ImageIndexes::from_iter([2]),
        image_faults: vec![fault(1, Reason::PullFailed), fault(2, Reason::ImageNotFound)],
        ..Summary::default()
    };
    let out = bench.end_all(&first, None);
    assert_eq!((out.starts.len(), out.plan.requeue.at), (0, Some(at(4))));
    bench.now = 4;
    assert_eq!(bench.pass().starts[0].step_images(), ImageIndexes::from_iter([1]));
    bench.end_all(&Summary::default(), None);
    assert_eq!(bench.counts(), (Phase::Failed, 0, 1, 0));
    assert_eq!(bench.status().failures.iter().map(|it| it.reason).collect::<Vec<_>>(), [Reason::ImageNotFound]);
}

#[test]
fn a_node_that_is_not_ready_for_a_moment_is_not_skipped() {
    let mut bench = Bench::new(json!({"pull": ["app"]}), 1);
    let task = bench.pass().starts.remove(0);
    bench.set_pod(&task, State::Running);
    bench.nodes = nodes([Node { ready: false, ready_changed: at(10), ..node("n0", &[]) }]);
    bench.now = 69;
    assert_eq!(bench.pass().plan.requeue.at, Some(at(70)));
    bench.now = 70;
    bench.pass();
    assert_eq!((bench.counts(), bench.pods.len()), ((Phase::Failed, 0, 0, 1), 0));
    assert!(bench.status().conditions.get("Failed").unwrap().because(Reason::NoNodes));
}

#[test]
fn disk_pressure_skips_a_removal_but_a_pull_still_counts() {
    for (spec, counts) in [(json!({"remove": ["*"]}), (0, 1)), (json!({"pull": ["app"], "remove": ["*"]}), (1, 0))] {
        let mut bench = Bench::new(spec, 0);
        bench.nodes = nodes([Node { disk_pressure: true, ..node("n0", &[]) }]);
        bench.pass();
        bench.end_all(&Summary::default(), None);
        assert_eq!(
            (bench.counts(), bench.status().skips[0].reason),
            ((Phase::Completed, counts.0, 0, counts.1), Reason::DiskPressure)
        );
    }
}

#[test]
fn a_pod_that_can_never_be_created_fails_its_node_at_the_timeout() {
    let mut bench = Bench::new(json!({"pull": ["app"], "retries": 0, "nodeTimeout": "1m"}), 1);
    let task = bench.pass().starts.remove(0);
    bench.refusals.note_failure(&pod_name(&bench.job, &task), Fault::new(Reason::PodRefused, "500"), at(0));
    bench.now = 59;
    assert_eq!(bench.pass().starts.len(), 1);
    bench.now = 60;
    bench.pass();
    assert_eq!(bench.counts(), (Phase::Failed, 0, 1, 0));
}

#[test]
fn a_job_with_no_spec_waits_for_its_template_and_one_being_deleted_does_nothing() {
    let mut bench = Bench::new(Value::Null, 1);
    assert!(bench.pass().plan.writes_nothing());
    bench.now = 3;
    bench.pass();
    assert_eq!(bench.status().mode, Some(Mode::DryRun));
    bench.job.metadata.deletion_timestamp = Some(at(3));
    let out = bench.pass();
    assert!(out.plan.writes_nothing() && out.starts.is_empty());
}
