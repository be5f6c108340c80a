//! The status says what happened.

use super::*;

fn two_images(method: &str) -> Bench {
    Bench::new(
        json!({"pull": ["a.io/app:0", "a.io/app:1"], "pullMethod": method, "retries": 0, "nodeTimeout": "9s"}),
        1,
    )
}

fn rows(bench: &Bench) -> Vec<(&str, Outcome)> {
    bench.status().images.iter().map(|row| (row.image.as_str(), row.outcome)).collect()
}

#[test]
fn a_timeout_names_the_image_that_stalled_and_none_if_the_log_is_lost() {
    let mut first = Record { items: vec![item("a.io/app:0", Outcome::Pulled, 7)], ..Record::default() };
    (first.summary.finished, first.summary.bytes_pulled) = (ImageIndexes::from_iter([0]), 7);
    let log = format!("noise\n{}\n", first.to_partial_line());
    for (log, failure, expected) in [
        (Some(log), "a.io/app:1", vec![("a.io/app:0", Outcome::Pulled), ("a.io/app:1", Outcome::Failed)]),
        (None, "", vec![]),
    ] {
        let mut bench = two_images("Runtime");
        let task = bench.start();
        let pod = bench.set_pod(&task, State::Running);
        bench.now = 9;
        assert!(bench.pass().plan.effects.is_empty(), "the pod stays until its log has been read");
        bench.reports.overdue_records.insert(pod, log.as_deref().map(Record::from_partial_lines));
        bench.pass();
        assert_eq!((bench.failures(), rows(&bench)), (vec![(failure, Reason::Timeout)], expected));
    }
}

#[test]
fn after_the_kubelet_times_out_a_worker_looks_which_images_landed() {
    let mut bench = two_images("Kubelet");
    bench.pass();
    let helper = bench
        .end_all(&Summary { for_kubelet: ImageIndexes::from_iter([0, 1]), ..Summary::default() }, None)
        .starts
        .remove(0);
    bench.set_pod(&helper, State::Unreported);
    bench.now = 9;
    let look = bench.start();
    let items = vec![item("a.io/app:0", Outcome::Pulled, 7)];
    bench.end(&look, Record { items, ..failed_pulls(&[(1, Reason::PullFailed, "the node lacks it")]) });
    bench.pass();
    assert_eq!(bench.failures(), [("a.io/app:1", Reason::Timeout)]);
    assert_eq!(rows(&bench), [("a.io/app:0", Outcome::Pulled), ("a.io/app:1", Outcome::Failed)]);
    assert_eq!(bench.status().summary.as_ref().unwrap().nodes, "0/1");
}

#[test]
fn a_replaced_node_inherits_no_result_and_gets_no_pod() {
    for has_ended in [true, false] {
        let mut bench = Bench::new(json!({"pull": ["app"]}), 1);
        let task = bench.start();
        if has_ended {
            bench.end(&task, Record::default());
        }
        bench.nodes = nodes([Node { uid: "another".into(), ..node("n0", &[]) }]);
        assert!(bench.pass().starts.is_empty());
        assert_eq!((bench.counts(), bench.status().skips[0].reason), ((Phase::Failed, 0, 0, 1), Reason::NodeGone));
    }
}

#[test]
fn a_job_whose_progress_cannot_be_read_starts_again_and_says_why() {
    for progress in [json!({"flights": 7}), json!({"members": "x", "flights": [{"todo": "zz"}]}), json!({})] {
        let mut bench = Bench::new(json!({"pull": ["app"]}), 2);
        let status =
            json!({"phase": "Running", "desired": 2, "startTime": "9999-12-31T23:59:59Z", "progress": progress});
        bench.job.status = Some(from_json(status));
        let out = bench.pass();
        let is_warning =
            |effect: &Effect| matches!(effect, Effect::Event { warning: true, reason: Reason::Restarted, .. });
        assert!(out.starts.len() == 2 && out.plan.effects.iter().any(is_warning), "{progress}");
        bench.end_all(&Summary::default(), None);
        assert_eq!(bench.counts(), (Phase::Completed, 2, 0, 0));
    }
}

#[test]
fn two_spellings_of_one_name_are_pulled_and_counted_once() {
    let mut bench = Bench::new(json!({"pull": ["tool:v1", "docker.io/library/tool:v1", "tool:v2"]}), 1);
    assert_eq!(bench.start().step_images(), ImageIndexes::from_iter([0, 2]));
}

#[test]
fn a_spared_image_has_the_reasons_of_all_its_nodes() {
    let mut bench = Bench::new(json!({"remove": ["*"]}), 3);
    for (task, why) in bench.pass().starts.into_iter().zip(["one", "other", "one"]) {
        let items = vec![Item { why: why.to_owned(), ..item("a.io/app:1", Outcome::Kept, 1) }];
        bench.end(&task, Record { items, ..Record::default() });
    }
    bench.pass();
    assert_eq!((bench.status().images[0].reason.as_str(), bench.status().images[0].nodes), ("one; other", 3));
}

#[test]
fn under_auto_the_runtime_gets_no_secret_where_the_kubelet_may_check_credentials() {
    for (method, kubelet, expected) in [
        ("Auto", "v1.33.0-eks-1", true),
        ("Auto", "v1.35.2", true),
        ("Auto", "v1.32.3", false),
        ("Runtime", "v1.35.2", false),
    ] {
        let mut bench = Bench::new(json!({"pull": ["app"], "pullMethod": method}), 0);
        let status =
            json!({"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"kubeletVersion": kubelet}});
        bench.nodes = nodes([from_json(json!({"metadata": {"name": "n0", "uid": "n0"}, "status": status}))]);
        let task = bench.start();
        assert!(
            matches!(bench.order(&task, None), Task::Pull(task) if task.is_anonymous == expected),
            "{method} {kubelet}"
        );
    }
}

#[test]
fn no_count_overflows() {
    let extremes = [i64::MIN, -1, 0, i64::MAX - 1, i64::MAX];
    for [desired, succeeded, failed] in
        extremes.map(|a| extremes.map(|b| extremes.map(|c| [a, b, c]))).concat().concat()
    {
        let mut bench = Bench::new(json!({"pull": ["app"]}), 2);
        bench.pass();
        let status = bench.job.status.as_mut().unwrap();
        (status.desired, status.succeeded, status.failed, status.bytes_pulled) = (desired, succeeded, failed, u64::MAX);
        status.images =
            vec![from_json(json!({"image": "a", "outcome": "Pulled", "nodes": u64::MAX, "bytes": u64::MAX}))];
        status.progress.as_mut().unwrap().tasks[0].serial = u32::MAX;
        bench.end_all(&Summary { bytes_pulled: 1, ..Summary::default() }, Some(vec![item("a", Outcome::Pulled, 1)]));
        assert_eq!((bench.status().phase == Phase::Running, bench.status().active), (false, 0), "{:?}", bench.status());
    }
}

#[test]
fn pods_that_succeeded_go_within_the_hour_and_those_that_failed_stay() {
    let mut bench = Bench::new(json!({"remove": ["*"], "retries": 0}), 2);
    let starts = bench.pass().starts;
    bench.end(&starts[0], Record::default());
    bench.end(&starts[1], Record::stopped_by(Fault::new(Reason::WorkerFailed, "why")));
    assert_eq!((bench.pass().plan.requeue.at, bench.pods.len()), (Some(at(1800)), 2));
    bench.now = 1800;
    bench.pass();
    assert!(bench.pods.len() == 1 && bench.pods.values().all(Pod::has_failed));
}

#[test]
fn keep_protects_an_image_that_was_pulled_by_that_tag_and_a_digest() {
    let mut bench = Bench::new(json!({"remove": ["*"], "keep": ["a.io/app:1"]}), 1);
    let task = bench.start();
    let entry = |id, tag| json!({"id": hash(id), "pulledAs": [format!("a.io/app:{tag}@{}", hash(9))]});
    let metadata = json!({"ownerReferences": [{"uid": "uid-n0", "controller": true}]});
    let inventory = from_json(json!({"metadata": metadata, "status": {"images": [entry(1, 1), entry(2, 2)]}}));
    let Task::Remove(task) = bench.order(&task, Some(inventory)) else { panic!("{task:?}") };
    let is_protected = |id| task.selection.protect.iter().any(|rule| rule.covers(&stored(id, &[])));
    assert_eq!([1, 2].map(is_protected), [true, false]);
}

#[test]
fn a_denied_pull_names_the_missing_secret_only_if_there_is_no_other() {
    for (secrets, expected) in [(&["gone"][..], Reason::SecretNotFound), (&["gone", "wrong"], Reason::PullDenied)] {
        let secrets: Value = secrets.iter().map(|name| json!({"name": name})).collect();
        let mut bench = Bench::new(json!({"pull": ["a.io/app:0"], "imagePullSecrets": secrets}), 1);
        let (task, mut record) = (bench.start(), failed_pulls(&[(0, Reason::PullDenied, "401")]));
        let fault = Fault::new(Reason::SecretNotFound, "Secret gone is missing");
        record.summary.warnings.push(ImageFault { index: None, image: String::new(), fault });
        bench.end(&task, record);
        bench.pass();
        assert_eq!(bench.failures(), [("a.io/app:0", expected)]);
        assert_eq!(bench.status().warnings[0].reason, Reason::SecretNotFound);
    }
}

#[test]
fn a_cluster_that_forbids_host_paths_is_told_what_works_there() {
    let mut bench = Bench::new(json!({"pull": ["app"], "retries": 0}), 1);
    let name = pod_name(&bench.job.clone(), &bench.start());
    let denial = "GKE Warden rejected the request: hostPath volume stowage-runtime is accessed in write mode";
    bench.refusals.note_refusal(&name, Fault::new(Reason::PodRefused, denial), at(0));
    bench.pass();
    let Problem { reason, message, .. } = &bench.status().failures[0];
    assert!(*reason == Reason::PodRefused && message.contains("pullMethod: Kubelet") && message.ends_with(denial));
}

#[test]
fn a_node_that_was_missed_is_named_however_many_are_never_served() {
    let mut bench = Bench::new(json!({"remove": ["*"], "parallelism": 100}), 30);
    let last = bench.nodes.keys().last().unwrap().clone();
    for node in bench.nodes.values_mut().map(Arc::make_mut) {
        (node.linux, node.ready) = (node.name == last, node.name != last);
    }
    bench.pass();
    bench.now += 3600;
    bench.pass();
    let skips = &bench.status().skips;
    assert_eq!((skips.len(), &skips[19].node, skips[19].reason), (20, &last, Reason::NodeNotReady));
}
