//! Which nodes get a pod, since any pod keeps an idle node alive.

use super::*;

#[test]
fn a_refresh_that_changes_nothing_makes_one_pod_and_a_moved_tag_reaches_every_node() {
    let image = sample("resting/app:1");
    let policy = policy("resting", json!({"pull": [image], "imagePullPolicy": "Always", "refresh": "8s"}));
    assert_eq!(reaches(&policy, "Ready", "NodesReady")["status"]["ready"], 3);

    let first = jobs_of(&policy, "")[0]["metadata"]["name"].take();
    let is_later = |job: &Value| job["metadata"]["name"] != first && job["status"]["phase"] == "Completed";
    let refresh = until("a refresh", || jobs_of(&policy, "refresh").into_iter().find(is_later).ok_or("there is none"));
    let pods = pods_of(refresh["metadata"]["uid"].text());
    assert_eq!((pods.len(), &refresh["status"]["desired"]), (1, &json!(1)), "{refresh:#}");
    assert_eq!((jobs_of(&policy, "update"), jobs_of(&policy, "look")), (vec![], vec![]));
    assert_eq!(pods[0]["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "true");

    let before = digest_on(node(1), &image);
    sample("resting/app:1");
    eventually("every node to follow the tag", || nodes().iter().all(|node| digest_on(node, &image) != before));
}
