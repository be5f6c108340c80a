//! Helpers and the limits that every pod of Stowage's passes through.

use super::*;
use crate::controllers::workload::plan::plan_key;
use crate::limits::Slots;

impl Bench {
    fn add_worker(&mut self, name: &str, node: &str, work: &str) {
        let labels = json!({"stowage.dev/role": "worker", "stowage.dev/work": work});
        let owners = json!([{"kind": "ImageJob", "name": name, "uid": name, "controller": true}]);
        let metadata = json!({"name": name, "namespace": "stowage", "labels": labels, "ownerReferences": owners});
        self.settings.namespace = "stowage".to_owned();
        self.pods.extend(store([json!({"metadata": metadata, "spec": {"nodeName": node}})]));
    }

    /// The nodes that get a helper.
    fn pass_with_slots(&mut self) -> Vec<String> {
        let now = at(self.now);
        let pods = self.run(|view| plan_key(view, "team/app", &mut Slots::default(), now));
        pods.iter().map(|pod| pod["spec"]["nodeName"].as_str().unwrap().to_owned()).collect()
    }
}

#[test]
fn a_helper_has_one_slot_beyond_the_limit_and_waits_for_a_removal() {
    for (works, expected) in [
        (vec!["pull", "pull"], vec!["gpu-1", "gpu-2"]),
        (vec!["pull", "pull", "pull"], vec!["gpu-2"]),
        (vec!["remove"], vec!["gpu-2"]),
    ] {
        let mut bench = Bench::new();
        works.iter().enumerate().for_each(|(number, work)| bench.add_worker(&format!("job-{number}"), "gpu-1", work));
        assert_eq!(bench.pass_with_slots(), expected, "{works:?}");
        bench.pods.retain(|key, _| key.starts_with("team/"));
        assert_eq!(bench.pass_with_slots().len(), 2 - expected.len(), "{works:?}");
    }
}

#[test]
fn an_image_does_not_count_as_present_while_a_removal_runs_on_its_node() {
    let mut bench = Bench::new();
    for node in bench.nodes.values_mut().map(Arc::make_mut) {
        node.images = [Fingerprint::of("docker.io/library/app:1")].into_iter().collect();
    }
    bench.add_worker("prune", "gpu-1", "remove");
    assert_eq!((bench.pass_with_slots().len(), bench.answer()), (0, is(CheckState::Pending, "Waiting")));
    bench.pods.clear();
    bench.pass();
    assert_eq!(bench.answer(), is(CheckState::Ready, "ImagesPresent"));
}

#[test]
fn what_a_helper_pulled_does_not_count_for_a_new_node_of_the_same_name() {
    let mut bench = Bench::new();
    bench.pass();
    bench.report("gpu-1", &exited(0, ""));
    bench.pass();
    bench.now = 10;
    let node = Arc::make_mut(bench.nodes.get_mut("gpu-1").unwrap());
    (node.uid, node.created) = ("another".to_owned(), at(10));
    bench.report("gpu-2", &exited(0, ""));
    let helped = [bench.helped_nodes(), bench.helped_nodes()].concat();
    assert_eq!((helped, bench.answer().0), (vec!["gpu-1".to_owned()], CheckState::Pending));
}

#[test]
fn a_helper_names_its_user_unless_the_cluster_assigns_one() {
    for (assigns_users, user) in [(false, json!(65532)), (true, Value::Null)] {
        let mut bench = Bench::new();
        bench.settings.assigns_users = assigns_users;
        let context = bench.pass()[0]["spec"]["securityContext"].take();
        assert_eq!((&context["runAsUser"], &context["runAsNonRoot"]), (&user, &json!(true)));
    }
}
