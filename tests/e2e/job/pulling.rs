//! Pulls, by each method, and the removals that go with them.

use crate::local_only;
use crate::support::*;

fn blob_requests(repository: &str) -> usize {
    let log = std::fs::read_to_string(format!("{}/log/registry-open.log", env("CLUSTER_DIR"))).unwrap();
    log.lines().filter(|line| line.contains(&format!("\"GET /v2/{repository}/blobs/"))).count()
}

#[test]
fn a_pull_reaches_exactly_the_selected_nodes_and_only_once() {
    let image = sample("select/app:1");
    let _labels = [1, 2].map(|number| label(node(number), "select-pool", "gpu"));
    let spec = json!({"pull": [image], "nodeSelector": {"select-pool": "gpu"}});

    let mut dry = spec.clone();
    dry["dryRun"] = json!(true);
    assert_eq!(images_with(&complete("select-dry", dry), "WouldPull"), [image.as_str()]);
    assert!(holders(&image).is_empty());

    let job = start_job("select", spec.clone());
    let status = ends(&job, "Completed");
    assert_eq!((&status["desired"], &status["succeeded"], holders(&image)), (&json!(2), &json!(2), vec![1, 2]));
    assert_eq!(
        status["images"],
        json!([{"image": image, "outcome": "Pulled", "nodes": 2, "bytes": status["bytesPulled"]}])
    );
    assert!(status["bytesPulled"].as_u64() > Some(1 << 20));
    job.until_event(&["Normal Completed", "2 of 2"]);
    let table = kubectl(&["get", "imagejobs", "select"]);
    let cells: Vec<_> = table.split_whitespace().collect();
    assert_eq!(
        cells[..13],
        [
            "NAME",
            "PHASE",
            "NODES",
            "FAILED",
            "SKIPPED",
            "PULLED",
            "FREED",
            "AGE",
            "select",
            "Completed",
            "2/2",
            "0",
            "0"
        ]
    );

    let pod = &pods_of(&job.uid)[0];
    assert!(log_of(pod, "worker").contains(&format!("Pulled {image}")));
    assert_eq!(pod["metadata"]["labels"]["stowage.dev/job"], "select");
    assert_eq!(pod["spec"]["containers"][0]["securityContext"]["capabilities"], json!({"drop": ["ALL"]}));
    assert_eq!(
        (&pod["spec"]["automountServiceAccountToken"], &pod["status"]["qosClass"]),
        (&json!(false), &json!("BestEffort"))
    );

    let downloads = || (env("CLUSTER_DRIVER") == "local").then(|| blob_requests("select/app"));
    let before = downloads();
    assert_ne!(before, Some(0));
    let mut again = spec;
    again["imagePullPolicy"] = json!("Always");
    let status = complete("select-again", again);
    assert_eq!(
        (images_with(&status, "Present"), &status["bytesPulled"], downloads()),
        (vec![image.clone()], &json!(0), before)
    );
    run_pod("select-never", node(1), &image, "Never");
}

#[test]
fn a_private_image_needs_its_secret_which_shows_nowhere() {
    local_only!();
    let image = sample_at("private.test/secret/app:1", 0);
    let _secrets = [pull_secret(NAMESPACE, "wrong", "guess-again"), pull_secret(NAMESPACE, "right", PASSWORD)];
    let without = start_job("private-without", json!({"pull": [image], "nodeNames": [node(2)]}));
    let failure = ends(&without, "Failed")["failures"][0].take();
    assert_eq!(
        (failure["node"].text(), failure["image"].text(), failure["reason"].text()),
        (node(2), image.as_str(), "PullDenied")
    );
    assert!(holders(&image).is_empty());

    let secrets = json!([{"name": "wrong"}, {"name": "right"}]);
    let with = start_job(
        "private-with",
        json!({"pull": [image], "nodeNames": [node(2)], "imagePullSecrets": secrets, "pullMethod": "Runtime"}),
    );
    ends(&with, "Completed");
    assert_eq!(holders(&image), [2]);
    let pods = pods_of(&with.uid);
    let everything =
        format!("{} {} {} {} {:?}", with.get(), pods[0], log_of(&pods[0], "worker"), manager_log(), with.events());
    assert!(everything.contains("Pulled private.test"));
    for secret in [PASSWORD, "guess-again", "dGVzdGVyOm9wZW4tc2VzYW1l"] {
        assert!(!everything.contains(secret), "{secret} shows");
    }
}

#[test]
fn the_kubelet_pulls_an_image_with_no_shell_and_runs_nothing_of_it() {
    let image = image_of(&reference("bare/app:1"), &[("echo", &busybox())], &["/echo", "the entrypoint ran"]);
    let spec =
        json!({"pull": [image], "nodeNames": [node(2), node(3)], "pullMethod": "Kubelet", "imagePullPolicy": "Always"});
    let job = start_job("bare", spec.clone());
    let status = ends(&job, "Completed");
    assert_eq!((images_with(&status, "Pulled"), holders(&image)), (vec![image.clone()], vec![2, 3]));
    assert!(status["bytesPulled"].as_u64() > Some(1 << 20));
    let pullers: Vec<_> =
        pods_of(&job.uid).into_iter().filter(|pod| pod["spec"]["containers"][0]["image"] == image).collect();
    assert_eq!(pullers.len(), 2);
    for pod in pullers {
        assert_eq!(pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"], 0);
        assert_eq!(log_of(&pod, "stowage-pull-0"), "");
    }
    assert_eq!(images_with(&complete("bare-again", spec), "Present"), [image.as_str()]);

    // The pull pods' containers are still there, and do not count as use.
    assert_eq!(images_with(&complete("bare-remove", json!({"remove": [image]})), "Removed"), [image.as_str()]);
    assert!(holders(&image).is_empty());
}

#[test]
fn auto_turns_to_the_kubelet_for_what_only_it_may_pull() {
    local_only!();
    let images = [sample_at("cloud.test/auto/app:1", 0), sample("auto/open:1")];
    let runtime =
        start_job("auto-runtime", json!({"pull": [images[0]], "nodeNames": [node(3)], "pullMethod": "Runtime"}));
    assert_eq!(ends(&runtime, "Failed")["failures"][0]["reason"], "PullDenied");
    let status = complete("auto", json!({"pull": images, "nodeNames": [node(3)]}));
    assert_eq!(images_with(&status, "Pulled"), images);
    assert_eq!(images.map(|image| holders(&image)), [[3], [3]]);
}

#[test]
fn a_failed_pull_spares_its_repository_and_other_removals_go_on() {
    let [old, other, new] = ["roll/app:1", "roll/db:1", "roll/app:2"].map(sample);
    let on_node = |mut spec: Value| {
        spec["nodeNames"] = json!([node(3)]);
        spec
    };
    complete("roll-before", on_node(json!({"pull": [old, other]})));
    let broken = start_job(
        "roll-broken",
        on_node(json!({"pull": [reference("roll/app:typo")], "remove": [reference("roll/*")]})),
    );
    let status = ends(&broken, "Failed");
    assert_eq!(
        (images_with(&status, "Kept"), images_with(&status, "Removed")),
        (vec![old.clone()], vec![other.clone()])
    );
    assert_eq!([&old, &other].map(|image| has(node(3), image)), [true, false]);

    complete("roll", on_node(json!({"pull": [new], "remove": [reference("roll/app:*")]})));
    assert_eq!([&old, &new].map(|image| has(node(3), image)), [false, true]);
}

#[test]
fn spares_what_a_running_job_pulls_and_a_pending_pod_needs() {
    let [pulled, pending, idle] = ["spare/pulled:1", "spare/pending:1", "spare/idle:1"].map(sample);
    complete("spare-before", json!({"pull": [pulled, pending, idle], "nodeNames": [node(2)]}));
    let paused = start_job("spare-paused", json!({"pull": [pulled], "parallelism": 0}));
    paused.until("the pause", |job| job.condition("Progressing")["reason"] == "Paused");
    let volumes = json!([{"name": "absent", "configMap": {"name": "absent"}}]);
    let containers =
        json!([{"name": "main", "image": pending, "volumeMounts": [{"name": "absent", "mountPath": "/absent"}]}]);
    let spec = json!({"nodeName": node(2), "volumes": volumes, "containers": containers});
    let _pod = create(manifest_of("v1", "Pod", "default", "spare", spec));

    let status = complete("spare", json!({"remove": [reference("spare/*")], "nodeNames": [node(2)]}));
    assert_eq!(
        ["Kept", "InUse", "Removed"].map(|outcome| images_with(&status, outcome)),
        [[pulled.as_str()], [&pending], [&idle]]
    );
    assert_eq!([&pulled, &pending, &idle].map(|image| has(node(2), image)), [true, true, false]);
}

#[test]
fn the_longest_lists_work() {
    let image = sample("longest/app:1");
    complete("longest-before", json!({"pull": [image], "nodeNames": [node(1)]}));
    let long = |n: usize| format!("example.com/{n:0>498}:1");
    let keep: Vec<_> = (0..500).map(long).collect();
    let remove: Vec<_> = (500..999).map(long).chain([image.clone()]).collect();
    let status = complete("longest", json!({"remove": remove, "keep": keep, "nodeNames": [node(1)]}));
    assert_eq!((images_with(&status, "Removed"), has(node(1), &image)), (vec![image], false));
}
