//! The manager's pods, its Helm release, and what it has asked of the API server.

use super::{
    Json, NAMESPACE, Object, Undo, Value, collection, ends, env, eventually, json, list, log_of, request, run,
    start_job, undo, until,
};

pub const CHART: &str = "config/helm/stowage";
pub const ACCOUNT: &str = "system:serviceaccount:stowage-system:stowage";

pub fn manager_pods() -> Vec<Value> {
    list("v1", "Pod", NAMESPACE, "labelSelector=app.kubernetes.io/name=stowage")
}

/// The name of the pod that holds the lease, or nothing.
pub fn leader() -> String {
    Object::named("coordination.k8s.io/v1", "Lease", NAMESPACE, "stowage").get()["spec"]["holderIdentity"]
        .text()
        .to_owned()
}

pub fn manager_log() -> String {
    manager_pods().iter().map(|pod| log_of(pod, "manager")).collect()
}

/// A page of the leader, such as `metrics`.
pub fn manager_page(page: &str) -> String {
    let path = || format!("{}/{}:8080/proxy/{page}", collection("v1", "Pod", NAMESPACE), leader());
    until(page, || request("GET", &path(), "", &Value::Null).map_err(|error| error.1)).text().to_owned()
}

/// Sends a signal, such as `KILL`, to a pod's first container.
pub fn signal(pod: &Value, signal: &str) {
    let id = pod["status"]["containerStatuses"][0]["containerID"].text().trim_start_matches("containerd://");
    super::ctr(pod["spec"]["nodeName"].text(), &["tasks", "kill", "--signal", &format!("SIG{signal}"), id]);
}

fn deployment() -> Object {
    Object::named("apps/v1", "Deployment", NAMESPACE, "stowage")
}

/// Waits until exactly the Deployment's current pods are there and Ready, and one of them leads.
pub fn until_manager_settles() {
    until("the manager to settle", || {
        let (deployment, pods, leader) = (deployment().get(), manager_pods(), leader());
        let (wanted, status) = (deployment["spec"]["replicas"].as_u64().unwrap_or(0), &deployment["status"]);
        let settled = status["observedGeneration"] == deployment["metadata"]["generation"]
            && status["updatedReplicas"].as_u64().unwrap_or(0) == wanted
            && pods.len() as u64 == wanted
            && pods.iter().all(|pod| {
                pod.condition("Ready")["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null()
            })
            && (wanted == 0 || pods.iter().any(|pod| pod["metadata"]["name"] == leader.as_str()));
        if settled { Ok(()) } else { Err(status.clone()) }
    });
}

fn scale(replicas: u32) {
    // As Helm, so that a later upgrade does not find the field in other hands.
    let path = format!("{}?fieldManager=helm", deployment().path);
    request("PATCH", &path, "application/merge-patch+json", &json!({"spec": {"replicas": replicas}})).unwrap();
    until_manager_settles();
}

/// Stops the manager until the result is dropped.
pub fn stop_manager() -> Undo {
    scale(0);
    undo(|| scale(1))
}

pub fn restart_manager() {
    drop(stop_manager());
}

/// Upgrades the release to these values and those that the cluster needs, and to the latter when the result is dropped.
pub fn helm_values(values: Value) -> Undo {
    fn upgrade(mut values: Value) {
        let installed: Value =
            serde_json::from_str(&run("helm", &["get", "values", "stowage", "-n", NAMESPACE, "-o", "json"])).unwrap();
        for key in ["image", "maxDiskPercent"] {
            if let Some(value) = installed.get(key) {
                values[key] = value.clone();
            }
        }
        if values["imagePull"]["enabled"].is_null() {
            values["imagePull"]["enabled"] = json!(true);
        }
        let arguments = ["upgrade", "stowage", CHART, "-n", NAMESPACE, "--force-conflicts", "-f", "-"];
        super::attempt("helm", &arguments, &values.to_string()).unwrap();
        until_manager_settles();
    }
    upgrade(values);
    undo(|| upgrade(json!({})))
}

pub fn audit_log() -> String {
    format!("{}/log/audit.log", env("CLUSTER_DIR"))
}

/// A line of the audit log, if it is the manager's.
pub fn manager_request(line: &str) -> Option<Value> {
    line.contains(&format!(r#""username":"{ACCOUNT}""#)).then(|| serde_json::from_str(line).ok())?
}

/// The manager's requests so far. Local driver only.
pub fn manager_requests() -> Vec<Value> {
    std::fs::read_to_string(audit_log()).unwrap().lines().filter_map(manager_request).collect()
}

/// The lease, dry runs and questions about permissions do not count.
pub fn is_write(request: &Value) -> bool {
    matches!(request["verb"].text(), "create" | "update" | "patch" | "delete")
        && !matches!(request["objectRef"]["resource"].text(), "leases" | "selfsubjectaccessreviews")
        && !request["requestURI"].text().contains("dryRun=All")
}

/// The manager's writes so far, as `verb resource name`.
pub fn manager_writes() -> Vec<String> {
    let describe = |it: Value| {
        format!("{} {} {}", it["verb"].text(), it["objectRef"]["resource"].text(), it["objectRef"]["name"].text())
    };
    manager_requests().into_iter().filter(is_write).map(describe).collect()
}

/// The pods that the manager has made so far, as `namespace/name`, whose names start with `prefix`.
pub fn pods_made(prefix: &str) -> Vec<String> {
    let is_creation = |it: &Value| is_write(it) && it["responseStatus"]["code"] == 201;
    let pods = manager_requests().into_iter().filter(is_creation).map(|mut it| it["objectRef"].take());
    let pods = pods.filter(|it| it["resource"] == "pods" && it["name"].text().starts_with(prefix));
    pods.map(|it| format!("{}/{}", it["namespace"].text(), it["name"].text())).collect()
}

/// Returns once the manager has dealt with a new job, named `barrier-…`, and so has had its turn at all else.
pub fn run_empty_job() -> Object {
    let name = format!("barrier-{}", fastrand::u32(..));
    let job = start_job(&name, json!({"remove": ["none"], "nodeNames": ["none"], "successPercent": 0}));
    ends(&job, "Completed");
    job
}

/// Like [`run_empty_job`], and the manager has made its last write for that job.
pub fn barrier() {
    let job = run_empty_job();
    // Its Events come after its status, and would count as writes of whatever is measured next.
    job.until_event(&["Started"]);
    job.until_event(&["Completed"]);
}

/// Kills the manager's process, and waits for the kubelet to have a new one ready.
pub fn kill_manager() {
    let container = || manager_pods()[0]["status"]["containerStatuses"][0].take();
    let killed = container()["containerID"].take();
    signal(&manager_pods()[0], "KILL");
    eventually("the manager to come back", || container()["containerID"] != killed && container()["ready"] == true);
}
