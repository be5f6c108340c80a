//! The jobs that a reservation asks for, and the answers that follow from them.

use super::*;
use crate::cluster::Versions;
use crate::context::Change;
use crate::controllers::workload::triggers::Memory;

#[test]
fn helps_exactly_the_nodes_that_the_pods_may_land_on() {
    let hosts = json!({"levels": ["kubernetes.io/hostname"], "domains": [{"values": ["host-gpu-2"], "count": 2}]});
    for (path, value, expected) in [
        ("spec/priority", json!(0), vec!["gpu-1", "gpu-2"]),
        ("status/admission/podSetAssignments/0/flavors", json!({}), vec!["cpu-1"]),
        ("status/admission/podSetAssignments/0/count", json!(0), vec![]),
        ("status/admission/podSetAssignments/0/topologyAssignment", hosts, vec!["gpu-2"]),
        ("status/admission/podSetAssignments/0/delayedTopologyRequest", json!("Pending"), vec!["gpu-1", "gpu-2"]),
        ("spec/podSets/0/template/spec/nodeName", json!("gpu-1"), vec!["gpu-1"]),
        ("spec/podSets/0/template/spec/containers/0/resources", json!({"requests": {"cpu": "5"}}), vec![]),
        ("spec/podSets/0/template/spec/containers/0/imagePullPolicy", json!("Never"), vec![]),
    ] {
        let mut bench = Bench::new();
        bench.set(path, value);
        assert_eq!(bench.helped_nodes(), expected, "{path}");
        assert_eq!(bench.answer().0 == CheckState::Ready, expected.is_empty(), "{path}");
    }
    let mut bench = Bench::new();
    let update = json!({"name": "main", "nodeSelector": {"kubernetes.io/hostname": "host-gpu-1"}});
    bench.add_check(json!({"name": "foreign", "state": "Ready", "podSetUpdates": [update]}));
    assert_eq!(bench.helped_nodes(), ["gpu-1"]);
}

#[test]
fn candidates_are_the_nodes_that_the_pods_could_use_after_admission() {
    let taint = |key: &str| from_json(json!([{"key": key, "effect": "NoSchedule"}]));
    let container = |resources: Value| json!([{"image": "app:1", "resources": resources}]);
    for (field, value, expected) in [
        ("containers", container(json!({})), vec!["cpu-1"]),
        ("containers", container(json!({"limits": {"a.io/gpu": "1"}})), vec!["gpu-1"]),
        ("runtimeClassName", json!("sandbox"), vec!["gpu-2"]),
        ("resourceClaims", json!([{"name": "gpu"}]), vec!["cpu-1"]),
        ("nodeName", json!("gpu-1"), vec![]),
    ] {
        let mut bench = Bench::new();
        let [gpu, sandbox] = ["gpu-1", "gpu-2"].map(|name| (*bench.nodes[name]).clone());
        let allocatable = from_json(json!({"a.io/gpu": "1"}));
        bench.nodes.extend(nodes([
            Node { taints: taint("a.io/gpu"), allocatable, ..gpu },
            Node { taints: taint("sandbox"), ..sandbox },
        ]));
        let scheduling =
            json!({"nodeSelector": {"pool": "gpu"}, "tolerations": [{"key": "sandbox", "operator": "Exists"}]});
        bench.runtime_classes.push(json!({"metadata": {"name": "sandbox"}, "scheduling": scheduling}));
        bench.set("status/admission/podSetAssignments/0/flavors", json!({}));
        bench.set(&format!("spec/podSets/0/template/spec/{field}"), value);
        assert_eq!(bench.helped_nodes(), expected, "{field}");
    }
}

#[test]
fn a_helper_is_controlled_by_whatever_owns_the_workload() {
    let owner = |kind: &str, controller| json!([{"apiVersion": "v1", "kind": kind, "name": "parent", "uid": "p", "controller": controller}]);
    for (owners, expected) in [
        (owner("JobSet", true), json!("JobSet")),
        (owner("Pod", false), json!("Pod")),
        (owner("Workload", true), json!("Job")),
        (json!([]), Value::Null),
    ] {
        let mut bench = Bench { now: 5, ..Bench::new() };
        bench.workloads.push(queued("parent", 0));
        bench.set("metadata/ownerReferences", owners);
        let request = bench.pass()[0]["spec"]["requestedBy"].take();
        assert_eq!((&request["kind"], &request["controller"]["kind"]), (&json!("Workload"), &expected));
    }
}

#[test]
fn two_checks_of_ours_get_one_answer_and_a_second_reservation_in_the_same_second_gets_its_own() {
    let mut bench = Bench::new();
    bench.add_check(json!({"name": "more-images", "state": "Pending"}));
    bench.pull(PULLED);
    assert!(bench.world().workloads["team/app"].checks.iter().all(|entry| entry.state == CheckState::Ready));
    bench.reserve("cpu");
    bench.set("status/admissionChecks/0/state", json!("Ready"));
    assert_eq!((bench.helped_nodes(), bench.answer()), (vec!["cpu-1".to_owned()], is(CheckState::Pending, "Pulling")));
}

#[test]
fn a_timeout_is_retried_at_once_on_v1beta2_and_after_a_pause_on_v1beta1() {
    for version in [Version::Beta1, Version::Beta2] {
        let mut bench = Bench { version, config: json!({"timeout": "60s", "onTimeout": "Retry"}), ..Bench::new() };
        for pause in [10, 20, 40] {
            bench.pass();
            bench.now += 60;
            bench.pass();
            let requeue = json!((version == Version::Beta1).then(|| at(bench.now + pause)));
            let found = (bench.answer(), &bench.workloads[0]["status"]["requeueState"]["requeueAt"]);
            assert_eq!(found, (is(CheckState::Retry, "Timeout"), &requeue));
            bench.reserve("gpu");
        }
        bench.now += 60;
        bench.pass();
        assert_eq!(bench.answer(), is(CheckState::Ready, "Timeout"));
    }
}

#[test]
fn one_nodes_trouble_rejects_nothing() {
    for failure in [MISSING, Some(Reason::NoPlatformMatch), Some(Reason::DiskFull)] {
        let mut bench = Bench { config: json!({"badImageGrace": "0s"}), ..Bench::new() };
        bench.pass();
        bench.report("gpu-1", failure);
        bench.pass();
        assert_eq!(bench.answer(), is(CheckState::Pending, "Pulling"));
        bench.report("gpu-2", PULLED);
        bench.pass();
        assert_eq!(bench.answer(), is(CheckState::Ready, "NodeLeftCold"));
    }
}

#[test]
fn a_registry_that_fails_is_asked_again_after_a_pause() {
    let mut bench = Bench::new();
    bench.pull(Some(Reason::PullFailed));
    bench.now = 9;
    assert!(bench.pass().is_empty() && bench.message().contains("is being tried again"));
    bench.now = 10;
    bench.pull(PULLED);
    assert_eq!(bench.answer(), is(CheckState::Ready, "ImagesPulled"));
}

#[test]
fn the_condition_has_the_bytes_and_the_entry_that_makes_events_does_not() {
    let mut bench = Bench::new();
    bench.pass();
    bench.report("gpu-1", PULLED);
    bench.jobs[0].manifest["status"]["pulling"] =
        json!([{"node": "gpu-2", "image": "app:1", "bytesDone": 1 << 20, "bytesTotal": 4 << 20}]);
    bench.pass();
    assert_eq!(bench.message(), "1 of 2 nodes ready; pulling 1.0Mi/4.0Mi");
    assert_eq!(bench.workloads[0]["status"]["admissionChecks"][0]["message"], "1 of 2 nodes ready");
}

#[test]
fn some_workloads_always_end_in_ready() {
    let mut slice = Bench::new();
    slice.set("metadata/annotations", json!({"kueue.x-k8s.io/workload-slice-replacement-for": "team/old"}));
    let mut admitted = Bench { config: json!({"badImageGrace": "0s", "onBadImage": "Admit"}), ..Bench::new() };
    for bench in [&mut slice, &mut admitted] {
        bench.pull(MISSING);
        assert_eq!(bench.answer(), is(CheckState::Ready, "BadImage"));
    }
    let mut remote = Bench::new();
    remote.add_check(json!({"name": "multi", "state": "Pending"}));
    assert_eq!((remote.pass().len(), remote.answer()), (0, is(CheckState::Ready, "NoCandidates")));

    let mut provisioned = Bench { config: json!({"onTimeout": "Retry"}), now: 5000, ..Bench::new() };
    provisioned.add_check(json!({"name": "provision", "state": "Pending"}));
    assert_eq!((provisioned.pass().len(), provisioned.answer()), (0, is(CheckState::Pending, "WaitingForNodes")));
    provisioned.set(
        "status/admissionChecks/1",
        json!({"name": "provision", "state": "Ready", "lastTransitionTime": at(5000)}),
    );
    assert_eq!(provisioned.helped_nodes().len(), 2);
    provisioned.now += 60;
    provisioned.pass();
    assert_eq!(provisioned.answer(), is(CheckState::Ready, "Timeout"));
}

#[test]
fn a_removal_overrides_the_nodes_status() {
    let mut bench = Bench::new();
    bench.nodes.values_mut().for_each(|node| Arc::make_mut(node).images = [Fingerprint::of("app:1")].into());
    bench.recent.note_inventory(&bench.nodes["gpu-2"], &InventorySummary::default(), at(0));
    assert_eq!(bench.helped_nodes(), ["gpu-2"]);
}

#[test]
fn the_largest_workload_gets_one_job_and_with_one_image_more_gets_none() {
    let with_images = |count: usize| {
        let container = |n: usize| json!({"image": format!("{:0>500}:{}", "g", n % count)});
        let containers = |set: usize| (10 * set..10 * set + 10).map(container).collect::<Value>();
        let pod_set = |n| json!({"name": format!("set{n}"), "template": {"spec": {"containers": containers(n)}}});
        let mut bench = Bench::new();
        bench.set("spec/podSets", (0..18).map(pod_set).collect());
        bench
    };
    let mut bench = with_images(100);
    let sizes: Vec<_> = bench.pass().iter().map(|job| job["spec"]["pull"].as_array().unwrap().len()).collect();
    assert_eq!(sizes, [100]);
    bench.pull(MISSING);
    assert!(bench.workloads[0]["status"]["admissionChecks"][0]["message"].as_str().unwrap().len() <= 1000);

    let mut bench = with_images(101);
    assert_eq!((bench.pass().len(), bench.answer()), (0, is(CheckState::Ready, "TooManyImages")));
    bench.set("status", json!({}));
    assert!(bench.warm().is_empty() && bench.workloads[0].to_string().contains("it names 101 different images"));
}

#[test]
fn a_workload_that_goes_while_it_is_queued_gets_a_pass_to_delete_its_jobs() {
    let (old, mut namesake): (Workload, Workload) = (from_json(queued("app", 0)), from_json(queued("app", 0)));
    let is_woken = |new: Option<&Workload>| {
        let change = Change::Workload(&Versions { old: Some(&old), new });
        let keys = Memory::default().triggers(&change, &Default::default(), at(0));
        keys.contains(&"team/app".to_owned())
    };
    assert!(!is_woken(Some(&namesake)));
    namesake.metadata.uid = "another".to_owned();
    assert!(is_woken(Some(&namesake)) && is_woken(None));
}

#[test]
fn a_job_names_an_image_as_the_workload_does() {
    assert_eq!(Bench::new().pass()[0]["spec"]["pull"], json!(["app:1"]));
}

#[test]
fn progress_is_kept_apart_from_the_message_and_is_still_read_from_the_end_of_one() {
    let mut bench = Bench::new();
    bench.pull(MISSING);
    let stored = bench.world().workloads["team/app"].ours.clone().unwrap();
    assert!(stored.check_progress.message.contains(" since=") && !stored.images_ready.message.contains("since="));

    let conditions = bench.workloads[0]["status"]["conditions"].as_array_mut().unwrap();
    conditions.retain(|condition| condition["type"] != CHECK_PROGRESS);
    let old_form = conditions.iter_mut().find(|condition| condition["type"] == IMAGES_READY).unwrap();
    old_form["message"] = json!(format!("{} [{}]", stored.images_ready.message, stored.check_progress.message));
    assert_eq!(bench.world().workloads["team/app"].ours, Some(stored));
}
