//! Placeholders.

use super::*;

#[test]
fn placeholders_ask_for_what_the_pods_will_and_one_that_is_preempted_returns() {
    let mut bench = Bench { config: json!({"placement": "Placeholders"}), ..Bench::new() };
    let spec = json!({
        "priorityClassName": "high",
        "containers": [{"image": "app:1", "resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "2"}}}],
        "initContainers": [{"image": "init:1", "resources": {"requests": {"cpu": "3"}}}],
    });
    bench.set("spec/podSets/0/template/spec", spec);
    assert_eq!(bench.helped_nodes().len(), 1, "a trial comes first");
    bench.report("", PULLED);
    let placeholders = bench.pass();
    let spec = &placeholders[1]["spec"];
    assert_eq!(spec["containers"][0]["resources"], json!({"requests": {"cpu": "3"}, "limits": {"cpu": "3"}}));
    assert_eq!(
        (&spec["priorityClassName"], &spec["nodeSelector"], bench.pods.len()),
        (&json!("high"), &json!({"pool": "gpu"}), 2)
    );
    bench.pods.pop_first();
    assert_eq!(bench.pass().len(), 1);

    bench.pods.values_mut().for_each(|pod| Arc::make_mut(pod).gated = true);
    assert_eq!((bench.pass().len(), bench.pods.len()), (0, 0));
    assert_eq!(bench.helped_nodes().len(), 1, "a job takes over for the node that the trial left cold");
}

#[test]
fn a_gang_withdraws_its_unplaced_placeholders_while_anothers_pods_take_over() {
    let mut bench = Bench { config: json!({"placement": "Placeholders"}), ..Bench::new() };
    bench.nodes.values_mut().for_each(|node| Arc::make_mut(node).images = [Fingerprint::of("app:1")].into());
    assert_eq!(bench.pass().len(), 2);
    let mut pods = bench.pods.values_mut().map(Arc::make_mut);
    (pods.next().unwrap().node, pods.next().unwrap().message) = ("gpu-1".into(), "Insufficient gpu".into());

    let mut other = queued("other", 0);
    let mut ours = condition(IMAGES_READY, 0);
    ours["message"] = json!("ready [gang=placing]");
    let conditions = json!([condition("QuotaReserved", 0), condition("Admitted", 0), ours]);
    other["status"] = json!({"conditions": conditions, "admission": bench.workloads[0]["status"]["admission"]});
    bench.workloads.push(other);
    for (now, created, pods) in [(1, 0, 1), (14, 0, 1), (15, 1, 2)] {
        bench.now = now;
        assert_eq!((bench.pass().len(), bench.pods.len()), (created, pods), "at {now}");
    }
}

#[test]
fn placeholders_are_ruled_out_with_a_reason() {
    for (path, value, words) in [
        ("status/admission/podSetAssignments/0/delayedTopologyRequest", json!("Pending"), "topology"),
        ("spec/podSets/0/template/spec/schedulerName", json!("volcano"), "scheduler of their own"),
        ("spec/podSets/0/template/spec/volumes", json!([{"persistentVolumeClaim": {}}]), "claim volumes"),
        ("spec/podSets/0/template/spec/affinity", json!({"podAntiAffinity": {}}), "pod affinity"),
        ("spec/podSets/0/count", json!(1001), "1,000 pods"),
    ] {
        let mut bench = Bench { config: json!({"placement": "Placeholders"}), ..Bench::new() };
        bench.set(path, value);
        assert_eq!(bench.helped_nodes(), ["gpu-1", "gpu-2"]);
        assert!(
            bench.workloads[0]["status"]["admissionChecks"][0]["message"].as_str().unwrap().contains(words),
            "{words}"
        );
    }
}
