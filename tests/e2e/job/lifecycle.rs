//! Owners, deletion, and who writes what.

use crate::local_only;
use crate::support::*;

fn pod_object(pod: &Value) -> Object {
    Object::named("v1", "Pod", NAMESPACE, pod["metadata"]["name"].text())
}

#[test]
fn stowage_applies_to_the_status_alone_and_leaves_other_conditions() {
    let job =
        start_job("managers", json!({"pull": [sample("managers/app:1")], "nodeNames": [node(1)], "parallelism": 0}));
    job.until("the job to start", |job| job["status"]["phase"] == "Running");
    let foreign = json!({"type": "Audited", "status": "True", "reason": "Seen", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let body = json!({"apiVersion": "eraser.sh/v1", "kind": "ImageJob", "status": {"conditions": [foreign]}});
    request("PATCH", &format!("{}/status?fieldManager=auditor", job.path), "application/apply-patch+yaml", &body)
        .unwrap();
    job.patch(json!({"spec": {"parallelism": 1}}));
    ends(&job, "Completed");

    let job = job.get();
    assert_eq!(job.condition("Audited"), &foreign);
    let ours: Vec<_> =
        job["metadata"]["managedFields"].items().iter().filter(|entry| entry["manager"] == "stowage").collect();
    assert_eq!((ours.len(), ours[0]["operation"].text(), ours[0]["subresource"].text()), (1, "Apply", "status"));
    assert_eq!(ours[0]["fieldsV1"].as_object().unwrap().keys().collect::<Vec<_>>(), ["f:status"]);
    assert!(!ours[0]["fieldsV1"].to_string().contains("Audited") && job["metadata"]["finalizers"].is_null());
}

#[test]
fn foreground_deletion_waits_for_pods_and_starts_no_more() {
    local_only!();
    let gate = Gate::shut();
    let image = gate.sample("foreground/app:1");
    let job = start_job("foreground", json!({"pull": [image], "parallelism": 1}));
    gate.until_pulls_wait(1);
    let pod = pod_object(&pods_of(&job.uid)[0]);
    pod.patch(json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    job.delete("Foreground");
    pod.until("the worker to end", |pod| pod["status"]["phase"] == "Failed");
    barrier();
    assert!(job.get()["metadata"]["deletionTimestamp"].is_string());
    assert_eq!(pods_of(&job.uid).len(), 1);
    pod.patch(json!({"metadata": {"finalizers": null}}));
    job.until_gone();
    assert_eq!(manager_writes().iter().filter(|write| write.starts_with("create pods foreground-")).count(), 1);
}

#[test]
fn a_job_is_deleted_at_its_time_and_a_namesake_starts_afresh() {
    let [first, second] = ["namesake/app:1", "namesake/app:2"].map(sample);
    let name = format!("{}.{}", "a".repeat(63), ["b".repeat(62), "c".repeat(62), "d".repeat(63)].join("."));
    assert_eq!(name.len(), 253);
    let job = start_job(&name, json!({"pull": [first], "nodeNames": [node(2), node(3)]}));
    let status = ends(&job, "Completed");
    let time = |value: &Value| value.text().parse::<jiff::Timestamp>().unwrap();
    job.patch(json!({"spec": {"ttlSecondsAfterFinished": 3600}}));
    let kept = job.until("deleteAfter", |job| job["status"]["deleteAfter"].is_string());
    assert_eq!(time(&kept["status"]["deleteAfter"]).as_second() - time(&status["completionTime"]).as_second(), 3600);
    job.patch(json!({"spec": {"ttlSecondsAfterFinished": 3}}));
    job.until_gone();
    assert!(jiff::Timestamp::now().as_second() >= time(&status["completionTime"]).as_second() + 3);

    let status = complete(&name, json!({"pull": [second], "nodeNames": [node(2)]}));
    assert_eq!(
        (&status["succeeded"], images_with(&status, "Pulled"), holders(&second)),
        (&json!(1), vec![second.clone()], vec![2])
    );
    eventually("the first job's pods to go", || pods_of(&job.uid).is_empty());
}

#[test]
fn a_job_with_no_spec_runs_its_template() {
    let command = json!(["sh", "-c", "test -S /run/cri/cri.sock && echo on $NODE_NAME"]);
    let template = json!({"metadata": {"labels": {"team": "a"}}, "spec": {"containers": [{"name": "main", "image": sample("template/app:1"), "command": command}]}});
    let _template = create(
        json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "templated", "namespace": NAMESPACE}, "template": template}),
    );
    let job = start_job("templated", Value::Null);
    let status = ends(&job, "Completed");
    assert_eq!((status["mode"].text(), status["succeeded"].as_u64()), ("PodTemplate", Some(nodes().len() as u64)));
    let pods = pods_of(&job.uid);
    assert_eq!(pods.len(), nodes().len());
    for pod in pods {
        assert_eq!(
            (log_of(&pod, "main"), pod["metadata"]["labels"]["team"].text()),
            (format!("on {}\n", pod["spec"]["nodeName"].text()), "a")
        );
    }
}
