//! ImagePulls that follow a workload and its pods, and those that a label has made.

use super::*;
use crate::api::{HOLD_ANNOTATION, PRE_PULL_LABEL};
use crate::image::Fingerprint;
use crate::testing::holder_inventory;

const NOT_FOUND: &str = "failed to resolve reference: not found";

/// Its nodes have Stowage's image.
fn labelled(nodes: usize, replicas: usize) -> Bench {
    let mut bench =
        Bench::new(json!({"for": {"kind": "Deployment", "name": "web"}, "imagePullPolicy": "IfNotPresent"}), nodes);
    Arc::make_mut(bench.pulls.get_mut("team/app").unwrap()).metadata.labels =
        from_json(json!({PRE_PULL_LABEL: "true"}));
    (0..nodes).for_each(|number| bench.node(&format!("n{number}")).images = [Fingerprint::of(OWN_IMAGE)].into());
    bench.set_image("web:1", replicas);
    bench.reads.pods = (0..replicas).map(|number| pod(&format!("n{number}"), "web:1", "Running")).collect();
    bench
}

impl Bench {
    fn set_image(&mut self, image: &str, replicas: usize) {
        let spec = json!({"replicas": replicas, "template": {"spec": {"containers": [{"image": image}]}}});
        self.reads.app = Some(Ok(from_json(json!({"metadata": {"name": "web", "uid": "web"}, "spec": spec}))));
    }

    fn holds_helpers(&self) -> bool {
        self.jobs.iter().any(|job| job.manifest["metadata"]["annotations"][HOLD_ANNOTATION].is_string())
    }
}

#[test]
fn labelling_pulls_nothing_but_stowages_own_image_and_tries_that_once() {
    let mut bench = labelled(3, 2);
    assert_eq!((bench.pass().len(), bench.verdict().as_str(), bench.status().ready), (0, "Ready NodesReady", 2));

    bench.node("n2").images = [].into();
    assert_eq!((bench.pass(), &bench.jobs[0].manifest["spec"]["pull"]), (vec!["n2".to_owned()], &json!([OWN_IMAGE])));
    bench.report("", Some(Reason::Timeout));
    assert_eq!((bench.pass().len(), bench.jobs.len(), bench.verdict().as_str()), (0, 1, "Ready NodesReady"));

    let mut idle = labelled(3, 0);
    assert_eq!((idle.pass().len(), idle.verdict().as_str()), (0, "Ready NothingToPull"));
    idle.set_image("web:2", 0);
    assert_eq!((idle.pass().len(), idle.holds_helpers()), (3, false));
}

#[test]
fn a_rollout_goes_to_its_own_nodes_and_to_others_up_to_eight_or_twice_its_replicas() {
    for (replicas, expected) in [(1, 8), (6, 12)] {
        let mut bench = labelled(30, replicas);
        bench.pass();
        bench.set_image("web:2", replicas);
        assert!(bench.pass().is_empty(), "the first pod may land on any node");
        bench.reads.pods.push(pod("n29", "web:2", "ContainerCreating"));
        let nodes = bench.pass();
        assert!((expected..=expected + 1).contains(&nodes.len()), "{nodes:?}");
        assert!(["n0", "n29"].iter().all(|name| nodes.contains(&name.to_string())) && bench.holds_helpers());
        bench.nodes.extend(super::nodes([node("late", &[])]));
        assert!(bench.pass().is_empty(), "a later node gets it only for a pod");
    }
}

#[test]
fn helpers_wait_for_the_first_pod_and_under_a_quota_for_the_last() {
    for (has_quota, states, seconds, expected) in [
        (false, &[][..], 44, true),
        (false, &[], 45, false),
        (false, &["ContainerCreating"], 599, true),
        (false, &["ContainerCreating"], 600, false),
        (false, &["Unschedulable"], 1, false),
        (false, &["Running", "ContainerCreating"], 1, false),
        (true, &["Running", "Running"], 1, true),
        (true, &["Running", "Running", "ContainerCreating"], 1, false),
        (true, &["ErrImagePull"], 1, false),
    ] {
        let mut bench = labelled(3, 3);
        bench.pass();
        bench.set_image("web:2", 3);
        assert_eq!((bench.pass().len(), bench.holds_helpers()), (3, true));
        bench.reads.pods.extend(states.iter().map(|state| pod("n0", "web:2", state)));
        (bench.reads.has_quota, bench.now) = (has_quota, seconds);
        bench.pass();
        assert_eq!(bench.holds_helpers(), expected, "{has_quota} {states:?} {seconds}");
    }
}

#[test]
fn a_typo_warns_the_workload_once_and_undoing_it_pulls_nothing() {
    let mut bench = labelled(3, 1);
    bench.pass();
    bench.set_image("web:typo", 1);
    bench.reads.pods.push(pod("n1", "web:typo", "ErrImagePull"));
    bench.pass();
    bench.report("", Some(Reason::ImageNotFound));
    assert_eq!(bench.events.iter().filter(|it| *it == "Deployment ImageNotFound").count(), 1, "{:?}", bench.events);
    bench.set_image("web:1", 1);
    assert_eq!((bench.pass().len(), bench.jobs.len(), bench.verdict().as_str()), (0, 0, "Ready NodesReady"));
}

#[test]
fn a_node_on_which_a_pod_has_failed_to_pull_joins_past_the_limit_and_stays() {
    let mut bench = Bench::new(json!({"for": {"kind": "Deployment", "name": "web"}, "nodeLimit": 1}), 3);
    bench.set_image("web:1", 1);
    bench.reads.pods = vec![pod("n0", "web:1", "Running")];
    assert_eq!(bench.pass(), ["n0"]);
    bench.report("", PULLED);
    bench.reads.pods = vec![pod("n2", "web:1", "ErrImagePull")];
    assert_eq!(bench.pass(), ["n2"]);
    bench.now = 5;
    bench.report("", PULLED);
    assert!(bench.pass().is_empty());
    bench.reads.pods = vec![pod("n2", "web:1", "Running")];
    assert_eq!((bench.pass().len(), bench.status().ready), (0, 2));
}

#[test]
fn a_starting_node_is_fed_after_a_holder_has_asked_by_digest_and_is_released_however_that_ends() {
    for failure in [PULLED, Some(Reason::ImageNotFound), Some(Reason::DiskFull)] {
        let mut bench = labelled(2, 1);
        let names = ["docker.io/library/web:1".to_owned(), format!("docker.io/library/web@{}", hash(7))];
        let image = json!({"id": hash(1), "names": names, "bytes": 1 << 30, "layers": "All"});
        bench.inventories = store([holder_inventory("n0", json!([image]))]);
        let spec = json!({"startupTaint": "warming", "waitForImagePulls": true});
        bench.policies = store([json!({"metadata": {"name": "pool"}, "spec": spec})]);
        bench.node("n1").taints = vec![from_json(json!({"key": "warming", "effect": "NoExecute"}))];
        assert!(bench.pass().is_empty(), "no pod waits for a node");

        bench.reads.pods.push(pod("", "web:1", "Unschedulable"));
        assert_eq!(bench.pass(), ["n0"]);
        assert_eq!(bench.jobs[0].manifest["spec"]["pull"], json!([format!("docker.io/library/web:1@{}", hash(7))]));
        assert!(bench.status().resolved.is_empty() && bench.pass().is_empty());
        bench.report("", PULLED);
        let spec = &bench.jobs[0].manifest["spec"];
        assert_eq!(
            (&spec["nodeNames"], &spec["requestedBy"]["resolved"][0]["digest"]),
            (&json!(["n1"]), &json!(hash(7)))
        );
        assert_eq!(spec["requestedBy"]["tolerations"], json!([{"key": "warming", "operator": "Exists"}]));
        assert!(!bench.status().progress.released.contains("uid-n1"));
        bench.report("", failure);
        assert!(bench.status().progress.released.contains("uid-n1"), "{failure:?}");
    }
}

/// A pod of the Deployment `web`. `state` is that of its container, or `Unschedulable`.
pub fn pod(node: &str, image: &str, state: &str) -> Arc<crate::tenants::AppPod> {
    let container = match state {
        "Running" => json!({"state": {"running": {}}, "imageID": format!("web@{}", hash(7))}),
        reason => json!({"state": {"waiting": {"reason": reason, "message": NOT_FOUND}}}),
    };
    let node = if state == "Unschedulable" { "" } else { node };
    let owners = json!([{"kind": "ReplicaSet", "name": "web-1", "controller": true}]);
    Arc::new(from_json(json!({
        "metadata": {"labels": {"pod-template-hash": "1"}, "ownerReferences": owners, "creationTimestamp": at(1)},
        "spec": {"nodeName": node, "containers": [{"image": image}]},
        "status": {"containerStatuses": [container], "conditions": [{"type": "PodScheduled", "message": "no room"}]},
    })))
}
