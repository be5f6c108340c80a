//! Tests that stop the manager, add nodes, or change the chart's values.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::*;

const TAINT: &str = "stowage.dev/warming";

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn labelling_thirty_running_workloads_brings_no_image_but_stowages_to_any_node() {
    local_only!();
    let (team, _node) = (Tenant::new("thirty"), add_node(8, &[]));
    let images: Vec<_> = (0..30).map(|number| sample(&format!("thirty/app{number}:1"))).collect();
    let on_first_nodes = |number: usize| json!({"nodeSelector": (number > 0).then(|| json!({"thirty": "yes"}))});
    let _labels: Vec<_> = nodes().iter().map(|node| label(node, "thirty", "yes")).collect();
    node_object("node8").patch(json!({"spec": {"unschedulable": true}}));
    for (number, image) in images.iter().enumerate() {
        team.deploy(&format!("app{number}"), image, 1, on_first_nodes(number));
    }
    images.iter().enumerate().for_each(|(number, image)| drop(team.until_running(&format!("app{number}"), image, 1)));
    node_object("node8").patch(json!({"spec": {"unschedulable": false}}));
    let names = || -> BTreeSet<_> {
        let all = nodes().iter().map(String::as_str).chain(["node8"]);
        all.flat_map(|node| images_on(node).into_iter().map(move |name| (node, name)))
            .filter(|it| it.1.contains("thirty"))
            .collect()
    };
    let (before, own) = (names(), manager_pods()[0]["spec"]["containers"][0]["image"].text().to_owned());
    assert!(!has("node8", &own));

    team.label(Some("true"));
    eventually("30 ImagePulls to be ready", || {
        pulls_of(&team)
            .iter()
            .filter(|it| it.condition("Ready")["status"] == "True" && it["status"]["ready"] == 1)
            .count()
            == 30
    });
    eventually("Stowage's image to reach the new node", || has("node8", &own) && jobs_of(&team.name).is_empty());
    assert_eq!(names(), before);
    assert!(pods_made("").iter().all(|pod| !pod.starts_with("thirty/")));
    team.label(None);
    eventually("the ImagePulls to go", || pulls_of(&team).is_empty());
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_rollout_ends_with_the_manager_stopped_at_its_start_or_half_way() {
    local_only!();
    let (team, registry) = (Tenant::new("orphaned"), SlowRegistry::open(Some(8 * MIB)));
    let old = sample("orphaned/web:1");
    let [first, second] =
        ["2", "3"].map(|tag| runnable(&registry.name(&format!("orphaned/web:{tag}")), &[Layer::of(80)]));
    let web = team.workload("StatefulSet", &old, 3, |_| ());
    team.label(Some("true"));
    web.until_at_rest(&old);

    let stopped = stop_manager();
    web.set_image(&first);
    web.until_rolled_out(&first);
    drop(stopped);
    web.until_at_rest(&first);

    begin_shared_rollout(&web, &registry, &second);
    let stopped = stop_manager();
    let began = Instant::now();
    registry.go_on();
    web.until_rolled_out(&second);
    report(&format!(
        "the rest of the rollout took {:.0?}, and {:.2} copies",
        began.elapsed(),
        registry.take_copies(80 * MIB)
    ));
    drop(stopped);
    web.until_at_rest(&second);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_startup_taint_waits_for_the_image_of_a_pod_that_needs_the_node_and_not_for_a_typo() {
    local_only!();
    let _values = helm_values(json!({"startupTaint": {"enabled": true}, "share": {"minSize": "4Mi"}}));
    let (registry, _label) = (SlowRegistry::open(None), label(node(2), "pool", "waiting"));
    let [needy, content, careless] = ["needy", "content", "careless"].map(Tenant::new);
    let (image, other) = (runnable(&registry.name("needy/web:1"), &[Layer::of(16)]), sample("content/web:1"));
    let in_pool = |spec: &mut Value| spec["template"]["spec"]["nodeSelector"] = json!({"pool": "waiting"});
    let one_on_each_node = |spec: &mut Value| {
        in_pool(spec);
        spec["template"]["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 18080}]);
    };
    let (web, quiet) =
        (needy.workload("Deployment", &image, 1, one_on_each_node), content.workload("Deployment", &other, 1, in_pool));
    careless.deploy(
        "web",
        &reference("careless/web:typo"),
        1,
        json!({"nodeSelector": {"kubernetes.io/hostname": "node8"}}),
    );
    [&needy, &content, &careless].iter().for_each(|team| team.label(Some("true")));
    web.until_at_rest(&image);
    quiet.until_at_rest(&other);
    let spec = json!({"nodeSelector": {"pool": "waiting"}, "startupTaint": TAINT, "waitForImagePulls": true});
    let policy = policy("waiting", spec);
    until_true(&policy, "StartupTaint");
    web.object.patch(json!({"spec": {"replicas": 2}}));
    web.object.until("a pod that has no node", |it| it["status"]["unavailableReplicas"] == 1);

    registry.take_copies(1);
    let _node = join_pool(8, "waiting", &[TAINT], &[]);
    policy.until_event(&["Normal TaintLifted", "node8"]);
    assert!(has("node8", &image) && !has("node8", &other));
    let pods = needy.until_running("web", &image, 2);
    assert_started_without_a_pull(pods.iter().find(|pod| pod["spec"]["nodeName"] == "node8").unwrap());
    assert_copies(&registry, 16, 0.0..0.01);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn in_an_outage_a_pod_that_is_rescheduled_to_another_node_runs_within_45_seconds() {
    local_only!();
    let _values = helm_values(json!({"imagePull": {"ifRegistryFails": "CopyFromNodes"}}));
    let (team, registry) = (Tenant::new("moved"), SlowRegistry::open(None));
    let image = runnable(&registry.name("moved/web:1"), &[Layer::of(16)]);
    let web = team.workload("Deployment", &image, 1, |_| ());
    team.label(Some("true"));
    web.pull().until("the digest to be confirmed", |it| it["status"]["resolved"][0]["image"] == image);
    let old = web.until_rolled_out(&image).remove(0);
    assert_eq!((web.until_at_rest(&image)["status"]["desired"].as_u64(), holders(&image).len()), (Some(1), 1));

    registry.fail(Some(Failure::Status("503 Service Unavailable")));
    let home = old["spec"]["nodeName"].text().to_owned();
    kubectl(&["cordon", &home]);
    let _cordoned = undo(move || drop(kubectl(&["uncordon", &home])));
    let began = Instant::now();
    team.kubectl(&["delete", "pod", old["metadata"]["name"].text()]).unwrap();
    assert_ne!(web.until_rolled_out(&image)[0]["spec"]["nodeName"], old["spec"]["nodeName"]);
    report(&format!("the pod ran after {:.0?}", began.elapsed()));
    assert!(began.elapsed() < Duration::from_secs(45));
}
