//! Real pods, beside jobs that share.

use super::*;
use crate::local_only;

#[test]
fn a_pod_starts_while_a_job_pulls_six_layers_from_a_slow_registry() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/in-the-way:1"), &layers::<6>(4));
    registry.trickle_after(0);
    let job = start_job("share-in-the-way", json!({"pull": [image], "nodeNames": [node(2)]}));
    until_all_pull(&job, 1);
    let _pod = run_pod("share-first", node(2), &sample_at(&reference("share/first:1"), 1), "IfNotPresent");
    // No layer has landed, so none has made room for the pod's in containerd's queue.
    assert_eq!(blobs_on(node(2), &digests(&image_manifest(&image))), [""; 0]);
    registry.go_on();
    ends(&job, "Completed");
    assert_copies(&registry, 24, 1.0..1.3);
    until_nothing_is_left(&job, &image, nodes());
}

#[test]
fn two_jobs_with_a_base_in_common_and_a_pod_that_needs_it_on_a_serial_kubelet_all_finish() {
    local_only!();
    for methods in [["Runtime", "Kubelet"], ["Kubelet", "Runtime"]] {
        let (registry, common) = (SlowRegistry::open(RATE), Layer::of(8));
        let prefix = format!("both-{}", methods[0].to_lowercase());
        let images = [0, 1, 2].map(|n| layered(&registry.name(&format!("{prefix}/app{n}:1")), &[common, Layer::of(1)]));
        registry.trickle_after(3 * MIB);
        let jobs =
            [0, 1].map(|n| start_job(&format!("{prefix}-{n}"), json!({"pull": [images[n]], "pullMethod": methods[n]})));
        registry.until_trickling();
        let pod = pulling_pod("default", node(1), &images[2]);
        pod.until_event(&["Pulling"]);
        assert!(jobs.iter().all(|job| job.get()["status"]["phase"] == "Running"));

        registry.go_on();
        pod.until_event(&["Pulled"]);
        for (job, image) in jobs.iter().zip(&images) {
            ends(job, "Completed");
            assert_landed(image, nodes());
        }
        jobs.iter().zip(&images).for_each(|(job, image)| until_nothing_is_left(job, image, nodes()));
    }
}

#[test]
fn two_jobs_and_a_pod_that_want_one_image_take_one_copy() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let image = layered(&registry.name("share/wanted:1"), &layers::<1>(12));
    registry.trickle_after(4 * MIB);
    let pod = pulling_pod("default", node(3), &image);
    registry.until_trickling();
    let jobs = [0, 1].map(|n| start_job(&format!("share-wanted-{n}"), json!({"pull": [image]})));
    jobs.iter().for_each(|job| drop(until_all_pull(job, 3)));
    registry.go_on();
    pod.until_event(&["Pulled"]);
    jobs.iter().for_each(|job| drop(ends(job, "Completed")));
    assert_landed(&image, nodes());
    assert_copies(&registry, 12, 1.0..1.3);
    jobs.iter().for_each(|job| until_nothing_is_left(job, &image, nodes()));
}
