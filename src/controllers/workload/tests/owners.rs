//! Where each kind of owner keeps its images and its opt-out, and what a bad image leads to.

use super::*;

fn pod(name: &str, image: &str, parent: Option<&str>) -> Value {
    let mut annotations = json!({"kueue.x-k8s.io/pod-suspending-parent": parent});
    crate::api::strip_nulls(&mut annotations);
    let labels = json!({"kueue.x-k8s.io/managed": "true", "kueue.x-k8s.io/pod-group-name": "app"});
    let metadata =
        json!({"name": name, "namespace": "team", "uid": name, "labels": labels, "annotations": annotations});
    json!({"metadata": metadata, "spec": {"containers": [{"image": image}]}})
}

/// The Workload's own copy says `app:1`, and its owner says `image`.
fn owned_by(kind: &str, image: &str) -> Bench {
    let mut bench = Bench { config: json!({"badImageGrace": "60s"}), ..Bench::new() };
    let (owner, parent) = match kind {
        "Deployment" => ("Pod", Some("deployment")),
        "LeaderWorkerSet" => (kind, Some("leaderworkerset.x-k8s.io/leaderworkerset")),
        _ => (kind, None),
    };
    bench.set("metadata/ownerReferences/0/kind", json!(owner));
    if kind == "StatefulSet" {
        let metadata = json!({"name": "app", "namespace": "team", "uid": "app"});
        bench
            .stateful_sets
            .push(json!({"metadata": metadata, "spec": {"template": pod("", image, Some("statefulset"))}}));
    } else if kind != "Job" {
        bench.queued_pods = vec![pod("first", image, parent), pod("second", image, parent)];
    }
    bench
}

#[test]
fn images_and_the_opt_out_come_from_where_they_are_current() {
    for kind in ["Pod", "Deployment", "StatefulSet", "LeaderWorkerSet"] {
        assert_eq!(owned_by(kind, "app:2").pass()[0]["spec"]["pull"], json!(["app:2"]), "{kind}");
        let mut bench = owned_by(kind, "app:2");
        let templates = bench.stateful_sets.iter_mut().map(|set| &mut set["spec"]["template"]);
        for pod in templates.chain(&mut bench.queued_pods) {
            pod["metadata"]["annotations"]["stowage.dev/warm"] = json!("false");
        }
        assert_eq!((bench.pass().len(), bench.answer()), (0, is(CheckState::Ready, "NothingToPull")), "{kind}");
    }
}

#[test]
fn a_group_is_not_answered_before_its_pods_are_known_and_has_all_their_images() {
    let mut bench = owned_by("Pod", "app:1");
    bench.queued_pods.pop();
    assert_eq!((bench.pass().len(), bench.answer()), (0, is(CheckState::Pending, "Waiting")));
    bench.queued_pods.push(pod("second", "app:typo", None));
    assert_eq!(bench.pass()[0]["spec"]["pull"], json!(["app:1", "app:typo"]));
}

#[test]
fn serving_workloads_are_never_rejected_and_only_a_job_is_told_to_delete_anything() {
    for (kind, standing, advice) in [
        ("Job", Standing::Rejected, "kubectl -n team delete workload app"),
        ("Pod", Standing::Rejected, "kubectl -n team patch workload app"),
        ("Deployment", Standing::Parked, "correct it in the Deployment"),
        ("StatefulSet", Standing::Parked, "in the StatefulSet"),
        ("LeaderWorkerSet", Standing::Parked, "correct it in the LeaderWorkerSet"),
    ] {
        let mut bench = owned_by(kind, "app:1");
        bench.park();
        bench.try_again(3600, MISSING);
        let message = bench.message();
        assert!(message.contains(advice) && message.contains("delete") == (kind == "Job"), "{kind}: {message}");
        assert_eq!(bench.standing(), standing, "{kind}");
    }
}

#[test]
fn a_corrected_image_is_tried_at_once() {
    let mut bench = owned_by("StatefulSet", "app:typo");
    bench.park();
    bench.stateful_sets = owned_by("StatefulSet", "app:2").stateful_sets;
    bench.try_again(1, PULLED);
    assert_eq!(bench.standing(), Standing::Active);
}

#[test]
fn replicas_share_one_job_even_if_they_ask_at_the_same_moment() {
    let mut bench = Bench::new();
    for name in ["second", "third"] {
        let mut replica = bench.workloads[0].clone();
        (replica["metadata"]["name"], replica["metadata"]["uid"]) = (json!(name), json!(name));
        bench.workloads.push(replica);
    }
    let all = |view: &View<'_>| view.kueue.workloads.keys().map(|key| plan(view, key, at(0))).collect();
    assert_eq!((bench.run(all).len(), bench.run(all).len()), (1, 0));
    bench.report("", PULLED);
    bench.run(all);
    assert!(bench.world().workloads.values().all(|replica| replica.checks[0].state == CheckState::Ready));
}
