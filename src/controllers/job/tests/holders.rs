//! A team's job on nodes that have its image already.

use super::*;
use crate::testing::hash;

const APP: &str = "a.io/app:1";

fn for_team(kind: &str, nodes: usize, resolved: Value) -> Bench {
    let request = json!({"apiVersion": "v", "kind": kind, "namespace": "team", "name": "app", "uid": "app", "resolved": resolved});
    let policy = if kind == "ImagePull" { "Always" } else { "IfNotPresent" };
    let spec = json!({"pull": [APP], "pullMethod": "Kubelet", "imagePullPolicy": policy, "retries": 0, "requestedBy": request});
    let mut bench = Bench::new(spec, nodes);
    bench.nodes.values_mut().for_each(|node| Arc::make_mut(node).may_check_credentials = true);
    bench.pass();
    bench
}

/// Of a worker that has found the tag at this digest.
fn found(digest: u8) -> Summary {
    Summary { present: ImageIndexes::from_iter([0]), digests: [(0, hash(digest))].into(), ..Summary::default() }
}

fn left_to_kubelet() -> Summary {
    Summary { for_kubelet: ImageIndexes::from_iter([0]), ..Summary::default() }
}

impl Bench {
    fn task_on(&self, node: &str) -> NodeTask {
        self.tasks().into_iter().find(|task| task.node == node).unwrap()
    }

    fn end_worker(&mut self, node: &str, summary: Summary) {
        self.end(&self.task_on(node), Record { summary, ..Record::default() });
        self.pass();
        self.pass();
    }

    fn end_helper(&mut self, node: &str, state: State) {
        let name = self.set_pod(&self.task_on(node), State::Running);
        self.pods.get_mut(&name).unwrap().containers = pod_of([("stowage-pull-0", state)]).containers;
        self.pass();
        self.pass();
    }

    fn steps(&self) -> Vec<(String, Step)> {
        self.tasks().into_iter().map(|task| (task.node, task.step)).collect()
    }

    fn ready_nodes(&self) -> Vec<&str> {
        let ready = self.nodes.values().filter(|node| self.status().ready_nodes.contains(&node.uid));
        ready.map(|node| node.name.as_str()).collect()
    }
}

#[test]
fn a_node_that_has_the_digest_gets_no_helper_and_one_that_has_another_pulls() {
    let mut bench = for_team("ImagePull", 3, json!([]));
    bench.end_worker("n0", found(1));
    bench.end_worker("n1", found(2));
    bench.end_worker("n2", left_to_kubelet());
    bench.end_helper("n2", exited(0, ""));
    assert_eq!(bench.steps()[..2], ["n0", "n1"].map(|node| (node.to_owned(), Step::AwaitRegistry)));

    bench.end_worker("n2", found(1));
    assert_eq!((bench.ready_nodes(), bench.steps()), (vec!["n0", "n2"], vec![("n1".to_owned(), Step::Pull)]));
    let Task::Pull(order) = bench.order(&bench.task_on("n1"), None) else { panic!() };
    assert_eq!((order.images[0].always, order.images[0].digest.clone()), (true, Some(hash(1))));
}

#[test]
fn where_all_nodes_have_the_tag_one_asks_the_registry() {
    let mut bench = for_team("ImagePull", 3, json!([]));
    ["n0", "n1", "n2"].into_iter().for_each(|node| bench.end_worker(node, found(1)));
    let asking: Vec<_> = bench.steps().into_iter().filter(|(_, step)| *step == Step::Pull).collect();
    let [(node, _)] = &asking[..] else { panic!("{asking:?}") };
    bench.end_worker(node, left_to_kubelet());
    bench.end_helper(node, exited(0, ""));
    bench.end_worker(node, found(1));
    assert_eq!((bench.counts(), bench.ready_nodes().len()), ((Phase::Completed, 3, 0, 0), 3));
}

#[test]
fn nodes_that_got_a_tag_before_it_moved_are_not_ready() {
    let mut bench = for_team("ImagePull", 2, json!([{"image": APP, "digest": hash(1)}]));
    bench.end_worker("n0", found(1));
    assert_eq!(bench.ready_nodes(), ["n0"]);
    bench.end_worker("n1", left_to_kubelet());
    bench.end_helper("n1", exited(0, ""));
    bench.end_worker("n1", found(2));
    assert_eq!((bench.ready_nodes(), &bench.status().resolved[0].digest), (vec!["n1"], &hash(2)));
    assert!(bench.status().outdated_nodes.contains("uid-n0"));
}

#[test]
fn an_outage_fails_only_the_node_that_lacks_the_image_and_a_refusal_fails_all() {
    for (answer, ready) in [("503 Service Unavailable", vec!["n0"]), ("401 Unauthorized", vec![])] {
        let mut bench = for_team("ImagePull", 2, json!([]));
        bench.end_worker("n0", found(1));
        bench.end_worker("n1", left_to_kubelet());
        bench.end_helper("n1", waiting("ErrImagePull", answer));
        if ready.is_empty() {
            bench.end_worker("n0", left_to_kubelet());
            bench.end_helper("n0", waiting("ErrImagePull", answer));
        }
        assert_eq!((bench.status().phase, bench.ready_nodes()), (Phase::Failed, ready), "{answer}");
    }
}

#[test]
fn only_a_node_that_lacked_room_and_nothing_else_is_cold() {
    let mut bench = for_team("ImagePull", 2, json!([]));
    bench.end_worker("n0", failed_pulls(&[(0, Reason::DiskFull, "no room")]).summary);
    bench.end_worker("n1", failed_pulls(&[(0, Reason::PullFailed, "broken")]).summary);
    assert_eq!(["uid-n0", "uid-n1"].map(|uid| bench.status().cold_nodes.contains(uid)), [true, false]);
}

#[test]
fn a_workloads_job_has_the_kubelet_grant_an_image_that_is_there_once() {
    let mut bench = for_team("Workload", 2, json!([]));
    bench.end_worker("n0", found(1));
    let task = bench.task_on("n0");
    let builder = PodBuilder {
        job: &bench.job,
        status: bench.status(),
        task: &task,
        node: &bench.nodes["n0"],
        settings: &bench.settings,
    };
    let helper = json!(builder.build(no_inputs(), at(0)).unwrap().pod);
    assert_eq!(helper["spec"]["containers"][0]["imagePullPolicy"], "IfNotPresent");
    bench.end_helper("n0", exited(0, ""));
    bench.end_worker("n1", found(1));
    assert_eq!((bench.counts(), bench.ready_nodes().len()), ((Phase::Completed, 2, 0, 0), 2));
}
