//! Every wait ends, and names its node and its cause.

use crate::local_only;
use crate::support::*;

/// Runs a job on one node, where it must fail for this reason, with these words.
#[track_caller]
pub fn fails(name: &str, node: &str, mut spec: Value, reason: &str, words: &str) -> Value {
    spec["nodeNames"] = json!([node]);
    let job = start_job(name, spec);
    let status = ends(&job, "Failed");
    let failure = &status["failures"][0];
    assert_eq!((failure["node"].text(), failure["reason"].text()), (node, reason), "{status:#}");
    assert!(failure["message"].text().contains(words), "{failure}");
    assert!(job.get().condition("Failed")["message"].text().contains(node));
    job.until_event(&["Warning", reason, node]);
    eventually("unfinished pods to go", || {
        pods_of(&job.uid).iter().all(|pod| matches!(pod["status"]["phase"].text(), "Succeeded" | "Failed"))
    });
    status
}

#[test]
fn a_missing_image_fails_its_node_and_not_the_other_images() {
    for (method, number) in [("Runtime", 2), ("Kubelet", 3)] {
        let (good, missing) = (sample(&format!("missing/good:{number}")), reference("missing/typo:1"));
        let spec = json!({"pull": [missing, good], "pullMethod": method});
        let status = fails(&format!("missing-{number}"), node(number), spec, "ImageNotFound", "not found");
        assert_eq!(
            (status["failures"][0]["image"].text(), images_with(&status, "Failed")),
            (missing.as_str(), vec![missing.clone()])
        );
        assert!(has(node(number), &good));
    }
}

#[test]
fn a_registry_that_is_down_is_tried_again() {
    local_only!();
    let image = format!("{}/app:1", Gate::DOWN);
    let job =
        start_job("outage", json!({"pull": [image], "nodeNames": [node(2)], "retries": 1, "pullMethod": "Runtime"}));
    assert_eq!(ends(&job, "Failed")["failures"][0]["reason"], "PullFailed");
    assert_eq!(pods_of(&job.uid).len(), 2);
}

#[test]
fn a_registry_that_hangs_ends_at_the_node_timeout() {
    local_only!();
    let gate = Gate::shut();
    fails(
        "hang",
        node(2),
        json!({"pull": [gate.sample("hang/app:1")], "nodeTimeout": "25s", "retries": 0}),
        "Timeout",
        "within 25s",
    );
}

#[test]
fn a_job_that_matches_no_node_fails_unless_nothing_is_required() {
    let job = start_job("nowhere", json!({"remove": ["any"], "nodeSelector": {"no": "such"}}));
    ends(&job, "Failed");
    assert_eq!(job.get().condition("Failed")["reason"], "NoNodes");
    complete("nowhere-fine", json!({"remove": ["any"], "nodeSelector": {"no": "such"}, "successPercent": 0}));
}
