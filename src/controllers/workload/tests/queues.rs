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
fn warming_happens_once_reports_a_failure_and_protects_what_it_pulled() {
    let mut bench = Bench { config: json!({"warmAhead": 2}), ..Bench::new() };
    bench.workloads.extend([queued("first", 2), queued("second", 1)]);
    assert_eq!((bench.warm().len(), bench.warm().len()), (6, 0));
    bench.jobs[0].report("", PULLED, 0);
    bench.jobs[1].report("", MISSING, 0);
    bench.warm();
    bench.now = 10;
    assert!(bench.warm().is_empty() && bench.warm().is_empty());
    let reason = |key: &str| bench.world().workloads[key].images_ready().unwrap().reason.clone();
    assert_eq!(["team/first", "team/second"].map(reason), ["Warmed", "WarmingFailed"]);
    assert!(bench.workloads[2]["status"]["admissionChecks"].as_array().unwrap().is_empty());

    let rule = bench.world().protection();
    let covers = |name| rule.covers(&crate::testing::stored(1, &[name]));
    assert_eq!(["app:1", "first:1", "other:1"].map(covers), [true, true, false]);
}

#[test]
fn a_pull_that_began_in_the_queue_goes_on_and_becomes_urgent_with_the_quota() {
    let mut bench = Bench::new();
    bench.set("status", json!({}));
    bench.warm();
    bench.reserve("gpu");
    assert!(bench.pass().is_empty());
    assert_eq!(bench.jobs[0].manifest["metadata"]["annotations"]["stowage.dev/urgent"], "true");
}

#[test]
fn a_workload_that_cannot_be_admitted_takes_no_turn() {
    for (path, value) in [
        ("spec/podSets/0/count", json!(500)),
        ("spec/active", json!(false)),
        ("status/conditions", json!([{"type": "QuotaReserved", "status": "False", "reason": "OnHold"}])),
        ("metadata/annotations", json!({"kueue.x-k8s.io/admission-gated-by": "a.io/gate"})),
    ] {
        let mut bench = Bench { workloads: vec![queued("app", 9), queued("next", 0)], ..Bench::new() };
        bench.queue["resourceGroups"][0]["flavors"] =
            json!([{"name": "cpu", "resources": [{"name": "pods", "nominalQuota": "10"}]}]);
        bench.set(path, value.clone());
        assert_eq!(bench.warm(), ["next cpu-1"], "{value}");
    }
}
