//! Pods that only look like Stowage's, results that are not results, and a tenant that goes away.

use crate::local_only;
use crate::support::team::*;
use crate::support::*;

#[test]
fn a_forged_pod_changes_no_count() {
    let job =
        start_job("forged", json!({"pull": [reference("forged/typo:1")], "nodeNames": [node(1)], "parallelism": 0}));
    let command = json!(["sh", "-c", r#"echo '{"version":1,"result":{"bytesPulled":7}}' >/dev/termination-log"#]);
    let labels = json!({"app.kubernetes.io/managed-by": "stowage", "stowage.dev/job": "forged", "stowage.dev/job-uid": job.uid, "stowage.dev/role": "worker"});
    let spec = json!({"nodeName": node(1), "restartPolicy": "Never", "containers": [{"name": "worker", "image": sample("forged/app:1"), "command": command}]});
    let pod = create(
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "forged", "namespace": NAMESPACE, "labels": labels}, "spec": spec}),
    );
    pod.until("the forgery to end", |pod| pod["status"]["phase"] == "Succeeded");
    job.patch(json!({"spec": {"parallelism": 1}}));
    let status = ends(&job, "Failed");
    assert_eq!((&status["succeeded"], &status["bytesPulled"]), (&json!(0), &json!(0)));
}

#[test]
fn a_garbage_termination_message_counts_for_nothing() {
    local_only!();
    let gate = Gate::shut();
    let job =
        start_job("garbage", json!({"pull": [gate.sample("garbage/app:1")], "nodeNames": [node(3)], "retries": 0}));
    gate.until_pulls_wait(1);
    let is_running = |pod: &Value| pod["status"]["phase"] == "Running";
    let pod = until("the worker", || pods_of(&job.uid).into_iter().find(is_running).ok_or("it does not run"));
    let folder = format!("{}/{}/lib/kubelet/pods/{}", env("CLUSTER_DIR"), node(3), pod["metadata"]["uid"].text());
    let message = std::fs::read_dir(format!("{folder}/containers/worker")).unwrap().next().unwrap().unwrap().path();
    std::fs::write(message, b"{\"version\":1,\"result\":{\"bytesPulled\":7,\x00\xff\n\x1b[2J").unwrap();
    signal(&pod, "KILL");
    let status = ends(&job, "Failed");
    let failure = &status["failures"][0];
    assert_eq!(
        (&status["succeeded"], &status["bytesPulled"], failure["reason"].text()),
        (&json!(0), &json!(0), "WorkerFailed")
    );
    assert!(failure["message"].text().contains("bytesPulled") && !failure["message"].text().contains(char::is_control));
}

#[test]
fn a_forged_helper_grants_no_ready_and_a_terminating_namespace_holds_nothing_up() {
    local_only!();
    let (gate, team) = (Gate::shut(), Team::new("forger", Setup { nodes: &[3], ..Setup::default() }));
    let task = team.submit("task", &gate.sample("forger/app:1"));
    gate.until_pulls_wait(1);
    // Just like the real one, but for its name, and an image that is quick to pull.
    let real = task.pods("helper").remove(0);
    let mut spec = real["spec"].clone();
    spec["containers"][0]["image"] = json!(sample("forger/other:1"));
    // Kueue leaves a pod alone that a Job controls.
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "task", "uid": task.job.uid, "controller": true});
    let forge = |name: &str, labels: &Value| {
        let owners = json!([real["metadata"]["ownerReferences"][0], job]);
        let metadata = json!({"name": name, "namespace": "forger", "labels": labels, "ownerReferences": owners});
        create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
    };
    // The job deletes one that bears its labels, and any other is the tenant's own affair.
    forge("of-the-job", &real["metadata"]["labels"]).until_gone();
    let _other =
        forge("of-the-workload", &json!({"app.kubernetes.io/managed-by": "stowage", "stowage.dev/role": "helper"}));
    barrier();
    let workload = task.workload.get();
    assert_eq!(task.entry(&workload, "")["state"], "Pending");
    assert!(workload.condition(IMAGES_READY)["message"].text().starts_with("0 of 1 nodes ready"));

    // The helper cannot be made again now.
    let namespace = Object::named("v1", "Namespace", "", "forger");
    namespace.delete("Background");
    Object::named("v1", "Pod", "forger", real["metadata"]["name"].text()).delete("Background");
    let other = Team::new("bystander", Setup::default());
    assert_eq!(other.submit("task", &sample("bystander/app:1")).until_admitted(), "ImagesPulled");
    gate.open();
    namespace.until_gone();
}
