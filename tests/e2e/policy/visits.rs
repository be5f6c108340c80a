//! Which nodes get a pod, since any pod keeps an idle node alive.

use super::*;
use crate::local_only;

#[test]
fn a_refresh_that_changes_nothing_makes_one_pod_and_a_moved_tag_reaches_every_node() {
    local_only!();
    let image = sample("resting/app:1");
    let policy = policy("resting", json!({"pull": [image], "imagePullPolicy": "Always", "refresh": "8s"}));
    assert_eq!(reaches(&policy, "Ready", "NodesReady")["status"]["ready"], 3);

    let first = jobs_of(&policy, "")[0]["metadata"]["name"].take();
    let is_later = |job: &Value| job["metadata"]["name"] != first && job["status"]["phase"] == "Completed";
    let refresh = until("a refresh", || jobs_of(&policy, "refresh").into_iter().find(is_later).ok_or("there is none"));
    assert_eq!(pods_made(&format!("{}-", refresh["metadata"]["name"].text())).len(), 1, "{refresh:#}");
    assert_eq!((jobs_of(&policy, "update"), jobs_of(&policy, "look")), (vec![], vec![]));
    let pod = pods_of(refresh["metadata"]["uid"].text()).pop().unwrap();
    assert_eq!(pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "true");

    let before = digest_on(node(1), &image);
    sample("resting/app:1");
    eventually("every node to follow the tag", || nodes().iter().all(|node| digest_on(node, &image) != before));
}
