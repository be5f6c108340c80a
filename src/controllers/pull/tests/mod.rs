//! The planner, driven pass by pass with jobs that report as the test says.

mod following;

use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::plan::plan;
use super::view::{JOBS_PER_NAMESPACE, Reads, View};
use crate::api::{ImagePull, ImagePullStatus, Kind, NodeImagePolicy, Reason, Store};
use crate::cluster::{Child, Effect, Refusals};
use crate::context::ClusterState;
use crate::nodes::{InventorySummary, Node};
use crate::settings::Settings;
use crate::tenants::{Admission, App};
use crate::testing::{AskedJob, assert_pinned, at, from_json, hash, node, nodes, seeded, store};

const PULLED: Option<Reason> = None;
const OWN_IMAGE: &str = "a.io/stowage:1";

struct Bench {
    pulls: Store<ImagePull>,
    nodes: Store<Node>,
    inventories: Store<InventorySummary>,
    jobs: Vec<AskedJob>,
    policies: Store<NodeImagePolicy>,
    reads: Reads,
    /// Each as the kind of its object, and its reason.
    events: Vec<String>,
    now: i64,
}

fn image_pull(name: &str, spec: &Value) -> Value {
    json!({"metadata": {"name": name, "namespace": "team", "uid": name, "generation": 1}, "spec": spec})
}

impl Bench {
    fn new(spec: Value, count: usize) -> Self {
        let nodes = nodes((0..count).map(|number| node(&format!("n{number}"), &[])));
        let (pulls, reads) = (store([image_pull("app", &spec)]), Reads::default());
        let (inventories, jobs, policies, events) = Default::default();
        Self { pulls, nodes, inventories, jobs, policies, reads, events, now: 0 }
    }

    /// Returns the nodes of the job that it asked for.
    fn pass_of(&mut self, key: &str) -> Vec<String> {
        let settings =
            Arc::new(Settings { serves_image_pulls: true, image: OWN_IMAGE.to_owned(), ..Settings::default() });
        let (mut state, refusals) = (ClusterState { settings, ..ClusterState::default() }, Refusals::default());
        state.tenants.pulls.objects = Arc::new(self.pulls.clone());
        (state.nodes.objects, state.inventories.objects) = (self.nodes.clone().into(), self.inventories.clone().into());
        state.policies.objects = self.policies.clone().into();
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
                Effect::Patch(target, patch) => {
                    let job = self.jobs.iter_mut().find(|job| job.name() == target.name).unwrap();
                    json_patch::merge(&mut job.manifest, &patch);
                }
                Effect::Event { about, reason, .. } => self.events.push(format!("{} {reason}", about.object.kind)),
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

    /// Ends the jobs' tasks on all nodes with this digest.
    fn resolve(&mut self, digest: u8) {
        self.jobs.iter_mut().for_each(|job| job.digest = Some(hash(digest)));
        self.report("", PULLED);
    }

    /// Gives the node an inventory and a status that list `app` at this digest.
    fn hold(&mut self, name: &str, digest: u8) {
        let names = ["docker.io/library/app:latest".to_owned(), format!("docker.io/library/app@{}", hash(digest))];
        let owners = json!([{"uid": format!("uid-{name}"), "controller": true}]);
        let status = json!({"observedTime": at(self.now - 1), "images": [{"id": hash(digest), "names": names}]});
        self.inventories
            .extend(store([json!({"metadata": {"name": name, "ownerReferences": owners}, "status": status})]));
        self.node(name).images = [crate::image::Fingerprint::of("app")].into();
    }

    fn node(&mut self, name: &str) -> &mut Node {
        Arc::make_mut(self.nodes.get_mut(name).unwrap())
    }

    fn message(&self) -> &str {
        &self.status().conditions.get("Ready").unwrap().message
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
    assert_eq!(bench.pass().len(), 1);
    // The other node follows the first one's success at once.
    bench.report("", PULLED);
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
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (1, "Pulling"), "no node has it now");
}

#[test]
fn a_loss_that_only_the_node_shows_is_noticed() {
    let mut bench = Bench::new(json!({"images": ["app"], "imagePullPolicy": "IfNotPresent"}), 2);
    ["n0", "n1"].into_iter().for_each(|name| bench.hold(name, 1));
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (0, "Ready NodesReady"));
    bench.node("n1").images = [crate::image::Fingerprint::of("other")].into();
    for (now, ready, nodes) in [(40, 2, 0), (50, 1, 0), (60, 1, 1)] {
        bench.now = now;
        assert_eq!((bench.pass().len(), bench.status().ready), (nodes, ready), "at {now}");
    }
}

#[test]
fn a_typo_stays_stalled_whatever_becomes_of_the_node_that_found_it() {
    let mut bench = Bench::new(json!({"images": ["app"], "nodeLimit": 1}), 2);
    let first = bench.pass().remove(0);
    bench.report("", Some(Reason::ImageNotFound));
    bench.node(&first).cordoned = true;
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (1, "Stalled ImageNotFound"));
    bench.nodes.clear();
    bench.pass();
    assert_eq!(bench.verdict(), "Stalled ImageNotFound");
}

#[test]
fn with_no_node_it_is_ready_only_if_none_could_ever_run_the_pods_and_only_until_one_comes() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 1);
    bench.node("n0").cordoned = true;
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (0, "WaitingForNodes"));
    bench.nodes.clear();
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (0, "Ready NoNodes"));
    bench.nodes.extend(nodes([node("late", &[])]));
    assert_eq!((bench.pass().len(), bench.verdict().as_str()), (1, "Pulling"));
    bench.report("", Some(Reason::ImageNotFound));
    assert_eq!(bench.verdict(), "Stalled ImageNotFound");
}

#[test]
fn a_node_with_no_room_is_left_out_unless_all_are_needed_or_all_are_full() {
    for (percent, full, verdict) in
        [(90, 1, "Ready NodesReady"), (100, 1, "Stalled DiskFull"), (0, 4, "Stalled DiskFull")]
    {
        let mut bench = Bench::new(json!({"images": ["app"], "successPercent": percent}), 4);
        bench.pass();
        (0..full).for_each(|number| bench.report(&format!("n{number}"), Some(Reason::DiskFull)));
        bench.report("", PULLED);
        assert_eq!(bench.verdict(), verdict, "{percent}");
        assert!(bench.message().contains("for lack of room: n0"), "{}", bench.message());
    }
}

#[test]
fn a_typo_is_retried_on_one_busy_node_and_the_others_follow_its_success_at_once() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 3);
    bench.reads.idle_nodes.insert("n0".to_owned());
    bench.pass();
    for now in [10, 30, 70] {
        bench.report("", Some(Reason::ImageNotFound));
        bench.now = now;
        assert_eq!(bench.pass(), ["n1"]);
    }
    bench.resolve(1);
    assert_eq!((bench.jobs[0].nodes(), bench.verdict().as_str()), (vec!["n0".to_owned(), "n2".to_owned()], "Pulling"));
}

#[test]
fn a_node_that_is_known_to_have_the_digest_gets_no_pod() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 3);
    [("n0", 1), ("n1", 2)].into_iter().for_each(|(name, digest)| bench.hold(name, digest));
    assert_eq!((bench.pass(), bench.status().ready), (vec!["n2".to_owned()], 0));
    bench.resolve(1);
    assert_eq!((bench.jobs[0].nodes(), bench.status().ready), (vec!["n1".to_owned()], 2));
    assert_eq!(bench.jobs[0].manifest["spec"]["requestedBy"]["resolved"][0]["digest"], hash(1));
}

#[test]
fn where_all_nodes_have_the_tag_one_asks_and_a_refusal_needs_a_second() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 4);
    ["n0", "n1", "n2", "n3"].into_iter().for_each(|name| bench.hold(name, 1));
    assert_eq!(bench.pass(), ["n0"]);
    bench.report("", Some(Reason::PullDenied));
    assert_eq!(bench.jobs[0].nodes(), ["n1"]);
    bench.report("", Some(Reason::PullDenied));
    assert_eq!((bench.verdict().as_str(), bench.status().ready, bench.jobs.len()), ("Stalled PullDenied", 0, 0));
}

#[test]
fn nodes_that_have_the_tag_count_while_the_registry_is_down() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 4);
    ["n0", "n1", "n2"].into_iter().for_each(|name| bench.hold(name, 1));
    assert_eq!(bench.pass(), ["n3"]);
    bench.report("", Some(Reason::PullFailed));
    assert!(bench.message().starts_with("3 of 4 nodes have the images. n3: "), "{}", bench.message());
}

#[test]
fn when_a_later_node_finds_the_tag_moved_the_others_get_that_digest_too() {
    let mut bench = Bench::new(json!({"images": ["app"]}), 1);
    bench.pass();
    bench.resolve(1);
    bench.nodes.extend(nodes([node("late", &[])]));
    bench.pass();
    bench.resolve(2);
    assert_eq!((bench.status().ready, bench.status().failures[0].reason), (1, Reason::TagMoved));
    bench.now = 10;
    assert_eq!(bench.pass(), ["n0"]);
    bench.resolve(2);
    assert_eq!((bench.status().ready, &bench.status().resolved[0].digest), (2, &hash(2)));
}

fn app_of(pod: Value) -> App {
    from_json(json!({"metadata": {"name": "web", "uid": "web"}, "spec": {"template": {"spec": pod}}}))
}

#[test]
fn the_images_nodes_and_secrets_are_those_after_admission_and_a_later_refusal_changes_no_image() {
    let spec = json!({"for": {"kind": "Deployment", "name": "web"}, "imagePullSecrets": [{"name": "own"}]});
    let mut bench = Bench::new(spec, 2);
    bench.node("n1").labels = [("team", "a")].into_iter().collect();
    bench.reads.app = Some(Ok(app_of(json!({"containers": [{"image": "auto"}]}))));
    let images = Some(vec!["a.io/proxy:1".to_owned()]);
    bench.reads.workload_pod =
        Some(Admission { images, selector: [("team", "a")].into_iter().collect(), ..Default::default() });
    bench.reads.plain_pod = Some(Admission { secrets: vec!["accounts".to_owned()], ..Default::default() });
    assert_eq!(bench.pass(), ["n1"]);
    let job = &bench.jobs[0].manifest["spec"];
    assert_eq!(
        json!([job["pull"], job["requestedBy"]["imagePullSecrets"]]),
        json!([["a.io/proxy:1"], ["accounts", "own"]])
    );
    let rule = crate::protect::image_pulls(&bench.pulls);
    assert!(
        ["a.io/proxy:1", "docker.io/library/auto:latest"]
            .iter()
            .all(|it| rule.covers(&crate::testing::stored(1, &[it])))
    );

    bench.reads.workload_pod = None;
    bench.pass();
    assert_eq!(bench.status().images, ["a.io/proxy:1"]);
}

#[test]
fn a_daemon_sets_nodes_include_cordoned_ones_and_an_image_that_is_never_pulled_is_named() {
    let mut bench = Bench::new(json!({"for": {"kind": "DaemonSet", "name": "web"}}), 2);
    bench.node("n0").cordoned = true;
    let mut containers = json!([{"image": "local:1", "imagePullPolicy": "Never"}, {"image": "web:1"}]);
    bench.reads.app = Some(Ok(app_of(json!({"containers": containers})).with_daemon_tolerations()));
    assert_eq!(bench.pass(), ["n0", "n1"]);
    containers.as_array_mut().unwrap().pop();
    bench.reads.app = Some(Ok(app_of(json!({"containers": containers}))));
    bench.pass();
    assert_eq!(bench.message(), "The workload has no image to pull. Left out, for its imagePullPolicy: Never: local:1");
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
    bench.reads =
        Reads { app: Some(Ok(app)), pods: vec![following::pod("web3", "web:0", "Running")], ..Reads::default() };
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

    let others = (0..9).map(|number| format!("web{number}")).filter(|it| !chosen.contains(it));
    bench.reads.pods = others.map(|node| following::pod(&node, "web:0", "Running")).collect();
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
            bench.report(&format!("n{number}"), (!has_pulled).then_some(Reason::WorkerFailed));
            let expected = match failed < outcomes.len() && (outcomes.len() - failed) * 100 >= percent * outcomes.len() {
                false => "Stalled WorkerFailed",
                true if number + 1 == outcomes.len() => "Ready NodesReady",
                true => "Pulling",
            };
            prop_assert_eq!(bench.verdict(), expected);
        }
    }
}
