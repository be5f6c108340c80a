//! Warming ahead.

use super::*;

#[test]
fn warms_the_front_of_an_open_queue_on_the_flavors_that_use_the_check() {
    let strategy = json!({"admissionChecks": [{"name": "images", "onFlavors": ["cpu"]}]});
    for (change, expected) in [
        (json!({}), vec!["high cpu-1", "high gpu-1", "high gpu-2"]),
        (json!({"admissionChecks": [], "admissionChecksStrategy": strategy}), vec!["high cpu-1"]),
        (json!({"admissionChecks": ["foreign"]}), vec![]),
        (json!({"admissionChecks": ["images", "multi"]}), vec![]),
        (json!({"stopPolicy": "Hold"}), vec![]),
        (json!({"namespaceSelector": {"matchLabels": {"a": "b"}}}), vec![]),
    ] {
        let mut lost = queued("lost", 9);
        lost["spec"]["queueName"] = json!("missing");
        let mut bench = Bench { workloads: vec![queued("app", 0), queued("high", 5), lost], ..Bench::new() };
        bench.queue.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        assert_eq!(bench.warm(), expected, "{change}");
    }
}

#[test]
fn warming_takes_idle_nodes_one_pull_at_a_time_and_only_once() {
    let mut bench = Bench { config: json!({"warmAhead": 2}), ..Bench::new() };
    bench.workloads.extend([queued("first", 2), queued("second", 1)]);
    bench.pass();
    assert_eq!(bench.warm(), ["first cpu-1"]);
    bench.workloads[2]["spec"]["priority"] = json!(3);
    assert!(bench.warm().is_empty());
    bench.report("", &exited(0, ""));
    assert_eq!(bench.warm(), ["second cpu-1", "second gpu-1", "second gpu-2"]);
    bench.report("", &waiting("ErrImagePull", MISSING));
    bench.warm();
    assert!(bench.world().workloads["team/second"].images_ready().unwrap().reason == "WarmingFailed");
    assert!(bench.workloads[2]["status"]["admissionChecks"].as_array().unwrap().is_empty());
    assert!(bench.warm().iter().all(|pod| pod.starts_with("first")));

    let rule = bench.world().protection();
    let covers = |name| rule.covers(&crate::testing::stored(1, &[name]));
    assert_eq!(["app:1", "first:1", "other:1"].map(covers), [true, true, false]);
}
