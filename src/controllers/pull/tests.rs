//! The planner, driven pass by pass with jobs that report as the test says.

use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::plan::plan;
use super::view::{AppReads, JOBS_PER_NAMESPACE, View};
use crate::api::{ImagePull, ImagePullStatus, Kind, Reason, Store};
use crate::cluster::{Child, Effect, Refusals};
use crate::context::ClusterState;
use crate::nodes::{InventorySummary, Node};
use crate::settings::Settings;
use crate::testing::{AskedJob, assert_pinned, at, from_json, node, nodes, seeded, store};

const PULLED: Option<Reason> = None;

struct Bench {
    pulls: Store<ImagePull>,
    nodes: Store<Node>,
    inventories: Store<InventorySummary>,
    jobs: Vec<AskedJob>,
    reads: AppReads,
    now: i64,
}

fn image_pull(name: &str, spec: &Value) -> Value {
    json!({"metadata": {"name": name, "namespace": "team", "uid": name, "generation": 1}, "spec": spec})
}

impl Bench {
    fn new(spec: Value, count: usize) -> Self {
        let nodes = nodes((0..count).map(|number| node(&format!("n{number}"), &[])));
        let (pulls, reads) = (store([image_pull("app", &spec)]), AppReads::default());
        Self { pulls, nodes, inventories: Store::new(), jobs: Vec::new(), reads, now: 0 }
    }

    /// Returns the nodes of the job that it asked for.
    fn pass_of(&mut self, key: &str) -> Vec<String> {
        let settings = Arc::new(Settings { serves_image_pulls: true, ..Settings::default() });
        let (mut state, refusals) = (ClusterState { settings, ..ClusterState::default() }, Refusals::default());
        state.tenants.pulls.objects = Arc::new(self.pulls.clone());
        (state.nodes.objects, state.inventories.objects) = (self.nodes.clone().into(), self.inventories.clone().into());
        state.jobs.objects = Arc::new(store(self.jobs.iter().map(|job| job.manifest.clone())));
        let plan = plan(&View::new(&state, key, &self.reads, &refusals).unwrap(), at(self.now)).plan;
        if let Some(status) = plan.status {
            // As it would come back from the API server.
            Arc::make_mut(self.pulls.get_mut(key).unwrap()).status = from_json(json!(status));
        }
        let mut nodes = Vec::new();
        for effect in plan.effects {
            match effect {
                Effect::Create(Child::Job(job)) => {
                    nodes.extend(job.spec.nodes.node_names.clone());
                    self.jobs.push(AskedJob::new(json!(job), self.now));
                }
                Effect::Delete(target) if target.kind == Kind::IMAGE_PULL => drop(self.pulls.remove(key)),
                Effect::Delete(target) => self.jobs.retain(|job| job.name() != target.name),
                _ => {}
            }
        }
        nodes
    }

    fn pass(&mut self) -> Vec<String> {
        self.pass_of("team/app")
    }

    fn report(&mut self, node: &str, failure: Option<Reason>) {
        self.jobs.iter_mut().for_each(|job| job.report(node, failure, self.now));
        self.pass();
    }

    fn edit(&mut self, spec: Value) {
        let pull = Arc::make_mut(self.pulls.get_mut("team/app").unwrap());
        (pull.spec, pull.metadata.generation) = (from_json(spec), pull.metadata.generation + 1);
    }

    fn status(&self) -> &ImagePullStatus {
        &self.pulls["team/app"].status
    }

    /// The condition that is true, if any, and the reason.
    fn verdict(&self) -> String {
        let conditions = &self.status().conditions;
        let holds = ["Ready", "Stalled"].into_iter().filter(|kind| conditions.is_true(kind));
        holds.chain([conditions.get("Ready").unwrap().reason.as_str()]).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn a_new_generation_is_not_ready_on_the_strength_of_the_last_and_drops_its_job() {
    let mut bench = Bench::new(json!({"images": ["app:1"]}), 2);
    assert_eq!(bench.pass(), ["n0", "n1"]);
    assert_pinned("pull-job", &bench.jobs[0].manifest);
    bench.report("", PULLED);
    assert_eq!((bench.verdict().as_str(), bench.jobs.len(), bench.pass().len()), ("Ready NodesReady", 0, 0));
    assert_pinned("pull-status", bench.status());
    for (generation, image) in [(2, "app:2"), (3, "app:3")] {
        bench.edit(json!({"images": [image]}));
        assert_eq!((bench.pass().len(), bench.verdict().as_str()), (2, "Pulling"));
        assert_eq!((bench.status().observed_generation, bench.status().ready, bench.jobs.len()), (generation, 0, 1));
    }
}

#[test]
fn later_nodes_change_only_the_counts() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 1);
    bench.pass();
    bench.nodes.extend(nodes([node("late", &[])]));
    assert_eq!(bench.pass(), ["late"]);
    bench.report("n0", PULLED);
    bench.report("late", Some(Reason::DiskFull));
    assert_eq!((bench.verdict().as_str(), bench.status().ready, bench.status().desired), ("Ready NodesReady", 1, 2));
    assert_eq!(bench.status().failures[0].node, "late");
}

#[test]
fn a_typo_stays_stalled_through_ever_rarer_tries_until_one_succeeds() {
    let mut bench = Bench::new(json!({"images": ["app"], "successPercent": 0}), 2);
    let mut tries = Vec::new();
    for now in 0..2000 {
        bench.now = now;
        if !bench.pass().is_empty() {
            assert_eq!(bench.verdict(), if now == 0 { "Pulling" } else { "Stalled ImageNotFound" });
            tries.push(now);
            bench.report("", Some(Reason::ImageNotFound));
        }
    }
    assert_eq!(tries, [0, 10, 30, 70, 150, 310, 630, 1230, 1830]);
    bench.now = 2430;
    bench.pass();
    bench.report("", PULLED);
    assert_eq!((bench.verdict().as_str(), bench.status().failures.len()), ("Ready NodesReady", 0));
}

#[test]
fn a_lost_image_is_pulled_again_only_after_a_pause() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 1);
    bench.pass();
    bench.report("", PULLED);
    let empty =
        InventorySummary { node: "n0".into(), node_uid: "uid-n0".into(), observed: at(50), ..Default::default() };
    (bench.now, bench.inventories) = (50, [("n0".to_owned(), Arc::new(empty))].into());
    assert_eq!((bench.pass().len(), bench.status().failures[0].reason), (0, Reason::ImagesEvicted));
    bench.now = 60;
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (1, "Ready NodesReady"));
}

#[test]
fn a_workload_lends_its_images_nodes_and_credentials_and_a_node_limit_starts_with_its_pods() {
    let target = json!({"kind": "Deployment", "name": "web"});
    let mut bench = Bench::new(json!({"for": target, "nodeLimit": 2, "imagePullSecrets": [{"name": "own"}]}), 9);
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (0, "Stalled WorkloadNotFound"));

    let pod = json!({
        "containers": [{"image": "web:1"}], "initContainers": [{"image": "init:1"}], "serviceAccountName": "web",
        "imagePullSecrets": [{"name": "lent"}], "nodeSelector": {"pool": "web"},
    });
    let metadata = json!({"name": "web", "uid": "web", "labels": {"kueue.x-k8s.io/queue-name": "queue"}});
    let app = from_json(json!({"metadata": metadata, "spec": {"template": {"spec": pod}}}));
    bench.reads = AppReads { app: Some(Ok(app)), running_on: ["web3".to_owned()].into() };
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (0, "Ready NoNodes"));

    bench.nodes.extend(nodes((0..9).map(|number| node(&format!("web{number}"), &[("pool", "web")]))));
    let chosen = bench.pass();
    assert!(chosen.len() == 2 && chosen.contains(&"web3".to_owned()) && chosen.iter().all(|it| it.starts_with("web")));
    let spec = &bench.jobs[0].manifest["spec"];
    let [secrets, account, controller] =
        ["imagePullSecrets", "serviceAccountName", "controller"].map(|it| &spec["requestedBy"][it]);
    assert_eq!(
        json!([spec["pull"], secrets, account, controller["kind"]]),
        json!([["init:1", "web:1"], ["lent", "own"], "web", "Deployment"])
    );

    bench.reads.running_on = (0..9).map(|number| format!("web{number}")).filter(|it| !chosen.contains(it)).collect();
    assert!(bench.pass().is_empty(), "the choice is stable");
}

#[test]
fn the_time_to_live_runs_from_the_first_verdict_and_jobs_go_with_their_image_pull() {
    let mut bench = Bench::new(json!({"images": ["app"], "ttlSecondsAfterFinished": 60}), 1);
    bench.pass();
    bench.now = 100;
    bench.report("", Some(Reason::PullDenied));
    for (now, pulls, jobs) in [(159, 1, 1), (160, 0, 1), (160, 0, 0)] {
        bench.now = now;
        bench.pass();
        assert_eq!((bench.pulls.len(), bench.jobs.len()), (pulls, jobs), "at {now}");
    }
}

#[test]
fn a_namespace_has_a_few_jobs_at_once_and_its_other_pulls_take_turns() {
    let (mut bench, spec) = (Bench::new(json!({}), 1), json!({"images": ["app"]}));
    bench.pulls = store((0..10).map(|number| image_pull(&format!("app{number}"), &spec)));
    let keys: Vec<_> = bench.pulls.keys().cloned().collect();
    for expected in [JOBS_PER_NAMESPACE, 2 * JOBS_PER_NAMESPACE, 10] {
        keys.iter().rev().chain(&keys).for_each(|key| drop(bench.pass_of(key)));
        assert!(bench.jobs.len() <= JOBS_PER_NAMESPACE);
        bench.jobs.iter_mut().for_each(|job| job.report("", PULLED, 0));
        keys[..expected].iter().for_each(|key| drop(bench.pass_of(key)));
        assert!(keys[..expected].iter().all(|key| bench.pulls[key].status.conditions.is_true("Ready")), "{expected}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn it_is_ready_once_enough_nodes_have_the_images_and_stalled_as_soon_as_that_is_out_of_reach(
        outcomes in prop::collection::vec(prop::bool::weighted(0.8), 1..12),
        percent in 0..=100usize,
    ) {
        let mut bench = Bench::new(json!({"images": ["app"], "successPercent": percent}), outcomes.len());
        bench.pass();
        let mut failed = 0;
        for (number, has_pulled) in outcomes.iter().enumerate() {
            failed += usize::from(!has_pulled);
            bench.report(&format!("n{number}"), (!has_pulled).then_some(Reason::DiskFull));
            let expected = match (outcomes.len() - failed) * 100 >= percent * outcomes.len() {
                false => "Stalled DiskFull",
                true if number + 1 == outcomes.len() => "Ready NodesReady",
                true => "Pulling",
            };
            prop_assert_eq!(bench.verdict(), expected);
        }
    }
}
