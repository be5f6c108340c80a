//! A job's pods, their names and Orders, and its stored progress. All of these outlive an upgrade.

use super::*;
use crate::pods::WorkerPod;
use crate::protocol::Rule;
use crate::settings::{CustomScanner, Scanning};
use crate::testing::assert_pinned;

/// Every field is set.
fn stored_progress() -> Value {
    let task = json!({
        "node": "n0", "step": "Pull", "attempt": 1, "serial": 2, "due": at(5), "images": "w w f", "candidates": "3",
        "lackedRoom": true, "hasNoWorker": true,
    });
    let scans =
        json!([{"id": "01", "state": "Condemned"}, {"id": "02", "state": {"Claimed": text::digest(&["n0"], 12)}}]);
    json!({
        "members": Members::of(["uid-n0"].into_iter()), "cursor": "n0", "takenEarly": ["n5"], "tasks": [task],
        "waitingCause": "why", "confirmed": "1", "unanswered": "2",
        "scans": scans, "scannerFault": "why", "rateLimit": {"images": "1", "refusals": 3, "until": at(60)},
        "kubeletHasQuota": true, "secretProblem": {"node": "n0", "reason": "SecretNotFound", "message": "why"},
    })
}

fn settings() -> Settings {
    let custom = CustomScanner {
        image: "a.io/scanner:1".to_owned(),
        args: vec!["--flag".to_owned()],
        env: vec![("NAME".to_owned(), "value".to_owned())],
        config_maps: vec![("config".to_owned(), "/config".to_owned())],
    };
    let scanning = Scanning {
        trivy_image: "a.io/trivy:1".to_owned(),
        trivy_secret: Some("mirror".to_owned()),
        custom: Some(custom),
        resources: Some(from_json(json!({"limits": {"memory": "2Gi"}, "requests": {"cpu": "1"}}))),
        host_paths: vec!["/etc/ssl".to_owned()],
        ..Scanning::default()
    };
    Settings {
        namespace: "stowage".to_owned(),
        image: "a.io/stowage:1".to_owned(),
        image_pull_policy: "IfNotPresent".to_owned(),
        pull_secrets: vec!["own".to_owned()],
        worker_account: Some("worker".to_owned()),
        priority_class: Some("high".to_owned()),
        pod_labels: [("team".to_owned(), "platform".to_owned())].into(),
        selinux_type: Some("spc_t".to_owned()),
        scanning,
        ..Settings::default()
    }
}

fn build(step: Step, scanner: &str, protect: Vec<Rule>) -> WorkerPod {
    let spec = json!({
        "pull": ["app:1", "a.io/db", "a.io/lost:1"], "imagePullSecrets": [{"name": "team"}], "remove": ["*"],
        "keep": ["a.io/base:*"], "unusedFor": "1h", "keepNewest": 2, "targetDiskPercent": 60, "scan": {"scanner": scanner},
    });
    let bench = Bench::new(spec, 1);
    let status: ImageJobStatus = from_json(json!({"progress": stored_progress()}));
    let images = match step {
        Step::KubeletPull => "k k f",
        Step::Measure => "m m01010101 f",
        _ => "w w f",
    };
    let task = &NodeTask {
        step,
        images: images.to_owned().try_into().unwrap(),
        ..status.progress.as_ref().unwrap().tasks[0].clone()
    };
    let container = json!({"name": "mine", "image": "a.io/mine:1", "env": [{"name": "A", "value": "b"}]});
    let template = from_json(json!({
        "metadata": {"labels": {"mine": "yes", "stowage.dev/role": "forged"}, "annotations": {"note": "kept"}},
        "spec": {"containers": [container], "restartPolicy": "Always", "imagePullSecrets": [{"name": "theirs"}]},
    }));
    let launch = PodBuilder { job: &bench.job, status: &status, task, node: &bench.nodes["n0"], settings: &settings() };
    let (protection, sizes) = (Protection::Known(protect), &[(0, 1 << 20)].into());
    launch.build(Inputs { protection, template: Some(&template), sizes, ..no_inputs() }, at(10)).unwrap()
}

#[test]
fn stored_progress_is_read_and_written_whole() {
    let progress: Progress = from_json(stored_progress());
    assert_pinned("job-progress", &progress);
}

#[test]
fn the_pod_and_order_of_each_step() {
    for (name, step, scanner) in [
        ("pull", Step::Pull, "Trivy"),
        ("kubelet-pull", Step::KubeletPull, "Trivy"),
        ("measure", Step::Measure, "Trivy"),
        ("survey", Step::Survey, "Trivy"),
        ("trivy", Step::Scan, "Trivy"),
        ("custom-scan", Step::Scan, "Custom"),
        ("remove", Step::Remove, "Trivy"),
        ("template", Step::Template, "Trivy"),
    ] {
        assert_pinned(&format!("job-pod-{name}"), &build(step, scanner, Vec::new()).pod);
    }
}

#[test]
fn the_progress_and_the_worker_of_a_job_that_shares_and_pins() {
    let mut progress = stored_progress();
    (progress["tokenHash"], progress["pullingUpdated"]) = (json!("0123456789abcdef".repeat(4)), json!(at(7)));
    (progress["retryEvents"], progress["tasks"][0]["companion"]) = (json!(2), json!(1));
    let status: ImageJobStatus = from_json(json!({"desired": 2, "progress": progress}));
    let bench = Bench::new(json!({"pull": ["app:1", "a.io/db"], "pinnedBy": "warm"}), 1);
    let (task, node) = (&status.progress.as_ref().unwrap().tasks[0], &bench.nodes["n0"]);
    let settings = &Settings { endpoint: Some("the manager's".to_owned()), ..settings() };
    let pod =
        PodBuilder { job: &bench.job, status: &status, task, node, settings }.build(no_inputs(), at(10)).unwrap().pod;
    assert_pinned("job-sharing", &json!([status.progress, pod]));
}

#[test]
fn a_large_order_goes_in_a_config_map() {
    let patterns = (0..500).map(|n| format!("a.io/{n:0>490}:1").parse().unwrap());
    let WorkerPod { pod, config_map } = build(Step::Remove, "Trivy", vec![Rule::keep("why", patterns)]);
    let mut map = json!(config_map);
    map["data"]["order.json"] = json!(text::digest(&[map["data"]["order.json"].as_str().unwrap()], 16));
    assert_pinned("job-large-order", &json!([pod, map]));
}
