//! The bounds on a namespace's jobs, and what counts as being on a node.

use super::*;

#[test]
fn the_workloads_of_one_namespace_have_a_limited_number_of_jobs() {
    let mut bench = Bench { config: json!({"warmAhead": 40}), ..Bench::new() };
    for number in 0..40 {
        bench.workloads.push(queued(&format!("next{number}"), 0));
        bench.warm();
    }
    assert_eq!(bench.jobs.len(), 32);
}

#[test]
fn an_image_does_not_count_as_present_while_a_removal_runs_on_its_node() {
    let mut bench = Bench::new();
    for node in bench.nodes.values_mut().map(Arc::make_mut) {
        node.images = [Fingerprint::of("docker.io/library/app:1")].into_iter().collect();
    }
    let labels = json!({"stowage.dev/role": "worker", "stowage.dev/work": "remove"});
    let owners = json!([{"kind": "ImageJob", "name": "prune", "uid": "prune", "controller": true}]);
    let metadata = json!({"name": "prune", "namespace": "stowage", "labels": labels, "ownerReferences": owners});
    bench.settings.namespace = "stowage".to_owned();
    bench.pods = store([json!({"metadata": metadata, "spec": {"nodeName": "gpu-1"}})]);
    assert_eq!((bench.pass().len(), bench.answer()), (0, is(CheckState::Pending, "Waiting")));
    bench.pods.clear();
    assert_eq!((bench.pass().len(), bench.answer()), (0, is(CheckState::Ready, "ImagesPresent")));
}

#[test]
fn what_a_job_pulled_does_not_count_for_a_new_node_of_the_same_name() {
    let mut bench = Bench::new();
    bench.pass();
    bench.report("gpu-1", PULLED);
    bench.pass();
    bench.now = 10;
    let node = Arc::make_mut(bench.nodes.get_mut("gpu-1").unwrap());
    (node.uid, node.created) = ("another".to_owned(), at(10));
    bench.report("gpu-2", PULLED);
    let helped = [bench.helped_nodes(), bench.helped_nodes()].concat();
    assert_eq!((helped, bench.answer().0), (vec!["gpu-1".to_owned()], CheckState::Pending));
}
