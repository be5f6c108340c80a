//! Tests that remove everything, stop the manager, or change nodes.

use super::failures::fails;
use crate::local_only;
use crate::support::*;

#[test]
fn a_star_removes_exactly_what_a_dry_run_names() {
    local_only!();
    // What earlier tests' containers hold may be let go at any moment, so this test has a node of its own beside one.
    let _node = add_node(4, &[]);
    let both = json!([node(2), "node4"]);
    let [used, kept, unused, moved] = ["star/used:1", "star/kept:1", "star/unused:1", "star/moved:1"].map(sample);
    complete("star-pull", json!({"pull": [used, kept, unused, moved], "nodeNames": both}));
    let untagged = images_on("node4").into_iter().find(|name| name.starts_with(&reference("star/moved@"))).unwrap();
    sample("star/moved:1");
    complete("star-move", json!({"pull": [moved], "imagePullPolicy": "Always", "nodeNames": both}));
    let _pods = [run_pod("star-2", node(2), &used, "Never"), run_pod("star-4", "node4", &used, "Never")];

    let before = images_on("node4");
    let dry = complete("star-dry", json!({"remove": ["*"], "keep": [kept], "nodeNames": ["node4"], "dryRun": true}));
    assert_eq!((images_on("node4"), &dry["bytesFreed"]), (before.clone(), &json!(0)));
    assert_eq!(images_with(&dry, "WouldRemove"), [moved.as_str(), &untagged, &unused]);
    let bare = complete("star-bare", Value::Null);
    assert_eq!((bare["mode"].text(), images_on("node4")), ("DryRun", before));
    assert!(images_with(&bare, "WouldRemove").contains(&kept));

    let real = complete("star", json!({"remove": ["*"], "keep": [kept], "nodeNames": ["node4"]}));
    assert_eq!(images_with(&real, "Removed"), images_with(&dry, "WouldRemove"));
    assert!(real["bytesFreed"].as_u64() > Some(3 << 20));
    complete("star-2", json!({"remove": ["*"], "keep": [kept], "nodeNames": [node(2)]}));
    for node in [node(2), "node4"] {
        let left = images_on(node);
        let stays = |name: &str| left.iter().any(|image| image.starts_with(name));
        assert_eq!([&used, &kept, "registry.k8s.io/pause:", &reference("stowage:")].map(stays), [true; 4], "{left:?}");
        assert_eq!([&unused, &moved, &untagged].map(|name| stays(name)), [false; 3], "{left:?}");
    }
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn counts_stay_exact_through_kills_and_deleted_pods_and_then_all_is_quiet() {
    local_only!();
    let (gate, second) = (Gate::shut(), Gate::shut());
    let image = gate.sample("exact/app:1");
    let job = start_job("exact", json!({"pull": [image], "parallelism": 2}));
    gate.until_pulls_wait(2);
    kill_manager();
    let doomed = start_job("exact-doomed", json!({"pull": [second.sample("exact/other:1")]}));
    second.until_pulls_wait(3);

    let stopped = stop_manager();
    doomed.delete("Background");
    gate.open();
    eventually("the workers to finish", || pods_of(&job.uid).iter().all(|pod| pod["status"]["phase"] == "Succeeded"));
    let uncounted = Object::named("v1", "Pod", NAMESPACE, pods_of(&job.uid)[0]["metadata"]["name"].text());
    uncounted.delete("Background");
    uncounted.until_gone();
    eventually("the deleted job's pods to go", || pods_of(&doomed.uid).is_empty());
    drop(stopped);
    let status = ends(&job, "Completed");
    assert_eq!((&status["succeeded"], holders(&image)), (&json!(3), vec![1, 2, 3]));
    assert_eq!(status["images"].items().iter().map(|row| row["nodes"].as_u64().unwrap()).sum::<u64>(), 3);

    job.until_event(&["Completed"]);
    let writes = || manager_writes().into_iter().filter(|write| write.contains(" exact")).collect::<Vec<_>>();
    let before = writes();
    kubectl(&["-n", NAMESPACE, "delete", "pods", "-l", "stowage.dev/job=exact"]);
    restart_manager();
    barrier();
    assert_eq!((&job.get()["status"], writes()), (&status, before));
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn nodes_that_cannot_run_a_worker_fail_in_bounded_time() {
    local_only!();
    let image = sample("unable/app:1");
    let _node = add_node(5, &["CLUSTER_NODE_PODS=1"]);
    let _filler = run_pod("filler", "node5", &image, "IfNotPresent");
    let annotate = |node: &str, socket: Value| {
        node_object(node).patch(json!({"metadata": {"annotations": {"stowage.dev/runtime-socket": socket}}}))
    };
    let _undo = undo(move || drop([1, 2].map(|number| annotate(node(number), Value::Null))));
    // A socket that nobody listens on, in what the node sees as /var/lib.
    drop(std::os::unix::net::UnixListener::bind(format!("{}/{}/lib/dead.sock", env("CLUSTER_DIR"), node(1))).unwrap());
    annotate(node(1), json!("/var/lib/dead.sock"));
    annotate(node(2), json!("unix:///run/absent.sock"));
    let spec = || json!({"pull": [image], "retries": 1});
    std::thread::scope(|scope| {
        scope.spawn(|| fails("full", "node5", spec(), "NodeFull", "OutOfpods"));
        scope.spawn(|| fails("dead", node(1), spec(), "RuntimeUnreachable", "/var/lib/dead.sock"));
        scope.spawn(|| {
            fails(
                "absent",
                node(2),
                json!({"pull": [image], "retries": 0}),
                "RuntimeUnreachable",
                "no socket at /run/absent.sock",
            )
        });
    });
    cluster(&["on_node", node(2), "test", "!", "-e", "/run/absent.sock"]);
    complete("socketless", json!({"pull": [image], "nodeNames": [node(1)], "pullMethod": "Kubelet"}));
    assert_eq!(holders(&image), [1]);
}

#[test]
fn a_worker_that_is_refused_or_cannot_start_fails_its_node() {
    let spec = || json!({"remove": ["any"], "retries": 0});
    let namespace = Object::named("v1", "Namespace", "", NAMESPACE);
    let enforce = move |level: Value| {
        namespace.patch(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}}))
    };
    enforce(json!("baseline"));
    let relaxed = undo(move || drop(enforce(Value::Null)));
    fails("refused", node(1), spec(), "PodRefused", "hostPath");
    drop(relaxed);

    let deployment = Object::named("apps/v1", "Deployment", NAMESPACE, "stowage");
    let arguments = deployment.get()["spec"]["template"]["spec"]["containers"][0]["args"].take();
    let missing = format!("--image={}", reference("stowage:missing"));
    let broken: Value = arguments
        .items()
        .iter()
        .map(|it| if it.text().starts_with("--image=") { &missing } else { it.text() })
        .collect();
    let set = move |arguments: Value| {
        let patch = json!([{"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": arguments}]);
        request("PATCH", &format!("{}?fieldManager=helm", deployment.path), "application/json-patch+json", &patch)
            .unwrap();
        until_manager_settles();
    };
    set(broken);
    let _undo = undo(move || set(arguments));
    fails("unstartable", node(1), spec(), "PodCannotStart", "stowage:missing");
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn odd_nodes_are_served_or_skipped() {
    local_only!();
    let long = ["n".repeat(63), "o".repeat(63), "d".repeat(63), "e".repeat(61)].join(".");
    let _long = add_node(6, &[&format!("CLUSTER_NODE_NAME={long}")]);
    let _forget = undo({
        let node = node_object(&long);
        move || node.delete("Background")
    });
    node_object(&long)
        .patch(json!({"spec": {"unschedulable": true, "taints": [{"key": "odd", "effect": "NoExecute"}]}}));
    let fake = |name: &str, labels: Value| {
        create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}))
    };
    let fakes = [
        fake("odd-down", json!({})),
        fake("odd-gone", json!({})),
        fake("odd-virtual", json!({"type": "virtual-kubelet"})),
        fake("odd-windows", json!({"kubernetes.io/os": "windows"})),
    ];
    let image = sample("odd/app:1");
    let names: Vec<_> = fakes.iter().map(|node| &node.name).chain([&long]).collect();
    let job = start_job("odd", json!({"pull": [image], "nodeNames": names, "parallelism": 0}));
    job.until("the nodes to be chosen", |job| job["status"]["desired"] == 5);
    fakes[1].delete("Background");
    barrier();
    job.patch(json!({"spec": {"parallelism": 5}}));
    let status = ends(&job, "Completed");
    let skips: Vec<_> = status["skips"].items().iter().map(|skip| skip["reason"].text()).collect();
    assert_eq!((skips, has("node6", &image)), (vec!["NodeNotReady", "VirtualNode", "NotLinux", "NodeGone"], true));

    let _filter = label(&long, "eraser.sh/cleanup.filter", "");
    let status = complete("odd-filtered", json!({"remove": [image], "nodeNames": [long]}));
    assert_eq!((status["skips"][0]["reason"].text(), has("node6", &image)), ("Filtered", true));
}

#[test]
fn the_debug_log_says_what_triggered_a_reconcile_and_what_it_decided_on_which_node() {
    let _values = helm_values(json!({"logLevel": "debug", "logFormat": "json"}));
    complete("logged", json!({"pull": [sample("logged/app:1")], "nodeNames": [node(2)]}));
    let lines: Vec<Value> = manager_log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let of_job: Vec<_> = lines.iter().filter(|line| line["spans"][0]["object"] == "logged").collect();
    let find = |message: &str| *of_job.iter().find(|line| line["message"] == message).expect(message);
    assert_eq!(find("reconciling")["cause"], "ImageJob logged was added");
    assert_eq!(find("reconciling")["spans"][0]["kind"], "ImageJob");
    assert_eq!(find("creating the pod")["spans"][1]["node"], node(2));
    assert!(find("decided to write the status")["conditions"].text().contains("0 of 1 nodes done"));

    let metrics = manager_page("metrics");
    assert!(metrics.contains(r#"stowage_watch_up{cache="nodes"} 1"#), "{metrics}");
    assert!(!metrics.contains(r#"stowage_reconcile_duration_seconds_count{controller="imagejob"} 0"#), "{metrics}");
}
