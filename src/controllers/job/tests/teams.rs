//! Jobs that pull for a team: their helpers, and the trials that find a mistyped image early.

use super::*;
use crate::testing::{assert_pinned, store};

fn requested(images: &[&str], nodes: usize) -> Bench {
    let request = json!({
        "apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "namespace": "team", "name": "app", "uid": "app",
        "serviceAccountName": "runner", "imagePullSecrets": ["registry"], "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "controller": {"apiVersion": "batch/v1", "kind": "Job", "name": "app", "uid": "job"},
    });
    let spec = json!({"pull": images, "pullMethod": "Kubelet", "retries": 0, "requestedBy": request});
    let mut bench = Bench::new(spec, nodes);
    (bench.settings.namespace, bench.settings.image) = ("stowage".to_owned(), "a.io/stowage:1".to_owned());
    bench
}

impl Bench {
    /// Ends each pulling worker as one does that leaves its images to the kubelet.
    fn reach_helpers(&mut self) {
        self.pass();
        for task in self.tasks().into_iter().filter(|task| task.step == Step::Pull) {
            let for_kubelet = task.step_images();
            self.end(&task, Record { summary: Summary { for_kubelet, ..Summary::default() }, ..Record::default() });
        }
        self.pass();
    }

    fn helper(&self, limit_ranges: &Store<LimitRange>) -> Value {
        let (Self { job, settings, .. }, task) = (self, &self.tasks()[0]);
        let builder = PodBuilder { job, status: self.status(), task, node: &self.nodes[&task.node], settings };
        json!(builder.build(Inputs { limit_ranges, ..no_inputs() }, at(0)).unwrap().pod)
    }

    fn deny(&mut self, task: &NodeTask) {
        let name = self.set_pod(task, State::Running);
        let missing = pod_of([("stowage-pull-0", waiting("ErrImagePull", "a.io/typo:1: not found"))]);
        self.pods.get_mut(&name).unwrap().containers = missing.containers;
        self.pass();
    }
}

#[test]
fn a_helper_has_the_teams_placement_and_credentials_and_none_of_stowages() {
    let mut bench = requested(&["app:1"], 1);
    bench.settings.pull_secrets = vec!["stowages-own".to_owned()];
    bench.reach_helpers();
    let helper = bench.helper(&Store::new());
    assert_eq!(helper["spec"]["imagePullSecrets"], json!([{"name": "registry"}]));
    assert_pinned("job-pod-helper", &helper);
}

#[test]
fn a_helper_fits_its_namespaces_limit_range_and_names_its_user_unless_the_cluster_assigns_one() {
    let limits = json!([{"type": "Container", "min": {"cpu": "50m"}, "maxLimitRequestRatio": {"memory": "2"}}]);
    let ranges = store([json!({"metadata": {"name": "limits", "namespace": "team"}, "spec": {"limits": limits}})]);
    let resources = json!({"requests": {"cpu": "50m", "memory": "32Mi"}, "limits": {"cpu": "100m", "memory": "32Mi"}});
    for (assigns_users, user) in [(false, json!(65532)), (true, Value::Null)] {
        let mut bench = requested(&["app:1"], 1);
        bench.settings.assigns_users = assigns_users;
        bench.reach_helpers();
        let spec = bench.helper(&ranges)["spec"].take();
        assert_eq!((&spec["containers"][0]["resources"], &spec["securityContext"]["runAsUser"]), (&resources, &user));
    }
}

#[test]
fn images_that_no_one_pod_has_room_for_get_several_helpers() {
    let limits = json!([{"type": "Container", "min": {"cpu": "100m"}}, {"type": "Pod", "max": {"cpu": "100m"}}]);
    let mut bench = requested(&["a.io/a:1", "a.io/b:1"], 1);
    bench.limit_ranges = store([json!({"metadata": {"name": "it", "namespace": "team"}, "spec": {"limits": limits}})]);
    for image in ["a.io/a:1", "a.io/b:1"] {
        bench.reach_helpers();
        let containers = bench.helper(&bench.limit_ranges)["spec"]["containers"].take();
        assert_eq!((containers.as_array().unwrap().len(), &containers[0]["image"]), (1, &json!(image)));
        let name = bench.set_pod(&bench.tasks()[0], State::Running);
        bench.pods.get_mut(&name).unwrap().containers = pod_of([("stowage-pull-0", exited(0, ""))]).containers;
        bench.pass();
        bench.end_all(&Summary::default(), None);
    }
    assert_eq!(bench.counts(), (Phase::Completed, 1, 0, 0));
}

#[test]
fn a_helper_has_the_teams_runtime_class() {
    let mut bench = requested(&["app:1"], 1);
    bench.job.spec.as_mut().unwrap().requested_by.as_mut().unwrap().helper.runtime_class_name = Some("kata".to_owned());
    bench.reach_helpers();
    let spec = bench.helper(&Store::new())["spec"].take();
    assert_eq!((&spec["runtimeClassName"], &spec["initContainers"][0]["env"]), (&json!("kata"), &Value::Null));
}

#[test]
fn a_retry_whose_worker_cannot_start_leaves_every_image_to_the_kubelet() {
    let mut bench = requested(&["a.io/app:0", "a.io/app:1"], 1);
    bench.job.spec.as_mut().unwrap().retries = 2;
    bench.pass();
    let progress = bench.job.status.as_mut().unwrap().progress.as_mut().unwrap();
    progress.tasks[0].images = "w w".to_owned().try_into().unwrap();
    let mut first = failed_pulls(&[(1, Reason::DiskFull, "no room")]).summary;
    first.for_kubelet.insert(0);
    bench.end_all(&first, None);
    bench.now = 4;
    let helper = bench.end_all(&faulty(Reason::RuntimeUnreachable), None).starts.remove(0);
    assert_eq!((helper.step, helper.step_images()), (Step::KubeletPull, ImageIndexes::from_iter([0, 1])));
}

#[test]
fn a_tenant_that_cannot_pull_our_image_gets_a_helper_without_it() {
    let mut bench = requested(&["app:1"], 1);
    bench.reach_helpers();
    assert!(bench.helper(&Store::new())["spec"]["initContainers"].is_array());
    let name = bench.set_pod(&bench.tasks()[0], State::Running);
    let pod = pod_of([
        ("stowage-install", waiting("ErrImagePull", "unauthorized")),
        ("stowage-pull-0", waiting("PodInitializing", "")),
    ]);
    bench.pods.get_mut(&name).unwrap().containers = pod.containers;
    bench.pass();
    let helper = bench.helper(&Store::new());
    assert!(helper["spec"]["initContainers"].is_null() && helper["spec"]["containers"][0]["name"] == "stowage-pull-0");
}

#[test]
fn each_new_image_is_tried_alone_and_a_second_nodes_refusal_ends_the_job() {
    let mut bench = requested(&["a.io/large:1", "a.io/typo:1"], 10);
    bench.reach_helpers();
    let tried = |bench: &Bench| {
        bench.tasks().iter().map(|it| it.step_images().iter().copied().collect()).collect::<Vec<Vec<_>>>()
    };
    assert_eq!(tried(&bench), [[0], [1]]);
    bench.deny(&bench.tasks()[1]);
    assert_eq!((bench.status().phase, tried(&bench)), (Phase::Running, vec![vec![0], vec![1]]));
    bench.reach_helpers();
    bench.deny(&bench.tasks()[1]);
    assert_eq!(bench.counts(), (Phase::Failed, 0, 10, 0));
    assert!(bench.status().conditions.get("Failed").unwrap().because(Reason::BadImage));
}

#[test]
fn of_many_images_four_are_tried_alone_for_each_node_that_works_at_once() {
    let images: Vec<_> = (0..100).map(|number| format!("a.io/app:{number}")).collect();
    let images: Vec<_> = images.iter().map(String::as_str).collect();
    for (nodes, parallelism, expected) in [(1, 10, 4), (3, 10, 12), (30, 2, 8), (30, 30, 100)] {
        let mut bench = requested(&images, nodes);
        bench.job.spec.as_mut().unwrap().pace.parallelism = parallelism;
        bench.pass();
        let begun = bench.tasks().iter().filter(|task| task.trial_began.is_some()).count();
        let waiting = bench.status().progress.as_ref().unwrap().trials.len();
        assert_eq!(begun + waiting, expected, "{nodes} nodes, {parallelism} at once");
    }
}

#[test]
fn a_trial_that_goes_on_holds_up_the_other_nodes_for_ten_seconds() {
    let mut bench = requested(&["a.io/large:1", "a.io/small:1"], 10);
    for (now, nodes) in [(0, 2), (9, 2), (10, 10)] {
        bench.now = now;
        bench.pass();
        assert_eq!(bench.tasks().len(), nodes, "at {now}");
    }
}
