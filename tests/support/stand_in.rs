//! Plays Kueue's side of the contract for batch Jobs, with small CRDs of our own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, RwLock};
use std::time::Duration;

use jiff::Timestamp;

use super::*;

pub const BETA1: &str = "kueue.x-k8s.io/v1beta1";
pub const BETA2: &str = "kueue.x-k8s.io/v1beta2";
const KINDS: [(&str, &str); 4] = [
    ("Workload", "Namespaced"),
    ("LocalQueue", "Namespaced"),
    ("ClusterQueue", "Cluster"),
    ("ResourceFlavor", "Cluster"),
];

/// How many teams exist. With none, the stand-in leaves the API server alone.
pub static TEAMS: AtomicUsize = AtomicUsize::new(0);

static VERSION: LazyLock<RwLock<&str>> = LazyLock::new(|| {
    if is_real() {
        let groups = request("GET", "/apis/kueue.x-k8s.io", "", &Value::Null).expect("this cluster has no Kueue");
        return RwLock::new(if groups.to_string().contains(BETA2) { BETA2 } else { BETA1 });
    }
    create_crds(BETA2);
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_millis(200));
            if TEAMS.load(Ordering::SeqCst) > 0 {
                step(*VERSION.read().unwrap());
            }
        }
    });
    RwLock::new(BETA2)
});

pub fn is_real() -> bool {
    std::env::var_os("REAL_KUEUE").is_some()
}

/// The newest API version that the cluster serves. The first call installs the stand-in.
pub fn version() -> &'static str {
    *VERSION.read().unwrap()
}

/// Removes Kueue's CRDs, calls `meanwhile`, and puts them back as another release would have them.
pub fn reinstall(version: &'static str, meanwhile: impl FnOnce()) {
    let mut current = VERSION.write().unwrap();
    let names = ["admissionchecks", "workloads", "localqueues", "clusterqueues", "resourceflavors"]
        .map(|plural| format!("{plural}.kueue.x-k8s.io"));
    kubectl(&[&["delete", "crd"], &names.each_ref().map(String::as_str)[..]].concat());
    meanwhile();
    create_crds(version);
    *current = version;
}

fn create_crds(version: &str) {
    let keyed = |key: &str, required: &[&str]| {
        let properties: Value = required.iter().map(|field| (*field, json!({"type": "string"}))).collect();
        let items = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "required": required, "properties": properties});
        json!({"type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key], "items": items})
    };
    let status = json!({"conditions": keyed("type", &["type", "status"]), "admissionChecks": keyed("name", &["name", "state", "message", "lastTransitionTime"])});
    let open = |properties: Value| json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties});
    let mut crds = vec![
        serde_saphyr::from_str::<Value>(
            &std::fs::read_to_string("crds/kueue/admissionchecks.kueue.x-k8s.io.yaml").unwrap(),
        )
        .unwrap(),
    ];
    crds.extend(KINDS.map(|(kind, scope)| {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": open(json!({"status": open(status.clone())}))});
        let versions = json!([{"name": "v1beta1", "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema}]);
        let spec = json!({"group": "kueue.x-k8s.io", "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions});
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.kueue.x-k8s.io")}, "spec": spec})
    }));
    for mut crd in crds {
        crd["spec"]["versions"][0]["name"] = json!(version.split_once('/').unwrap().1);
        let path = collection("apiextensions.k8s.io/v1", "CustomResourceDefinition", "");
        let created = request("POST", &path, "application/json", &crd);
        assert!(matches!(created, Ok(_) | Err((409, _))), "{created:?}");
        list(version, crd["spec"]["names"]["kind"].text(), "", "");
    }
}

fn is(workload: &Value, condition: &str) -> bool {
    workload.condition(condition)["status"] == "True"
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

fn set(workload: &mut Value, kind: &str, holds: bool, reason: &str) {
    let others = workload["status"]["conditions"].items().iter().filter(|condition| condition["type"] != kind).cloned();
    let condition = json!({"type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": "", "lastTransitionTime": now()});
    workload["status"]["conditions"] = others.chain([condition]).collect();
}

fn pending(name: &Value, message: &str) -> Value {
    json!({"name": name, "state": "Pending", "message": message, "lastTransitionTime": now()})
}

fn evict(workload: &mut Value, reason: &str) {
    set(workload, "Evicted", true, reason);
    let reset = |entry: &Value| {
        if entry["state"] == "Pending" {
            entry.clone()
        } else {
            pending(&entry["name"], "Reset to Pending after eviction")
        }
    };
    workload["status"]["admissionChecks"] = workload["status"]["admissionChecks"].items().iter().map(reset).collect();
    let count = workload["status"]["schedulingStats"]["evictions"][0]["count"].as_u64().unwrap_or(0) + 1;
    workload["status"]["schedulingStats"] = json!({"evictions": [{"reason": reason, "count": count}]});
}

fn release(workload: &mut Value) {
    set(workload, "QuotaReserved", false, "Pending");
    set(workload, "Admitted", false, "NoReservation");
    workload["status"].as_object_mut().unwrap().remove("admission");
}

fn object_of(object: &Value, api_version: &str, kind: &str) -> Object {
    Object::named(api_version, kind, object["metadata"]["namespace"].text(), object["metadata"]["name"].text())
}

/// One pass. A write that loses a race is made again in the next.
fn step(version: &str) {
    let jobs = list("batch/v1", "Job", "", "labelSelector=kueue.x-k8s.io/queue-name");
    let mut workloads = list(version, "Workload", "", "");
    let job_of = |workload: &Value| {
        jobs.iter().find(|job| job["metadata"]["uid"] == workload["metadata"]["ownerReferences"][0]["uid"])
    };
    for job in jobs.iter().filter(|job| job["metadata"]["deletionTimestamp"].is_null()) {
        if !workloads.iter().any(|workload| job_of(workload) == Some(job)) {
            let _ = request(
                "POST",
                &collection(version, "Workload", job["metadata"]["namespace"].text()),
                "application/json",
                &workload_for(job, version),
            );
        }
    }
    workloads.sort_by_key(|it| {
        let since = if it.condition("Evicted")["reason"] == "AdmissionCheck" {
            &it.condition("Evicted")["lastTransitionTime"]
        } else {
            &it["metadata"]["creationTimestamp"]
        };
        (-it["spec"]["priority"].as_i64().unwrap_or(0), since.text().to_owned(), it.condition("Evicted").is_object())
    });
    for queue in list(version, "ClusterQueue", "", "") {
        // Each team has one namespace and one queue, of one name.
        let line: Vec<_> = workloads
            .iter()
            .filter(|it| it["metadata"]["namespace"] == queue["metadata"]["name"] && !is(it, "Finished"))
            .collect();
        let pods = |workload: &Value| workload["spec"]["podSets"][0]["count"].as_i64().unwrap();
        let quota: i64 =
            queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]["nominalQuota"].text().parse().unwrap();
        let mut free = quota - line.iter().filter(|it| is(it, "QuotaReserved")).map(|it| pods(it)).sum::<i64>();
        let mut waiting_priority = None;
        for old in line {
            let Some(job) = job_of(old) else { continue };
            let (mut workload, is_held) = (old.clone(), queue["spec"]["stopPolicy"] == "Hold");
            let priority = old["spec"]["priority"].as_i64();
            if is(old, "QuotaReserved") {
                tend(&mut workload, job, version, is_held, waiting_priority > priority);
            } else if is_held || !may_queue(old) {
                continue;
            } else if pods(old) <= free {
                free -= pods(old);
                reserve(&mut workload, &queue);
            } else {
                waiting_priority = waiting_priority.max(priority);
            }
            if workload != *old {
                let path = format!("{}/status?fieldManager=kueue", object_of(old, version, "Workload").path);
                let _ = request("PUT", &path, "application/json", &workload);
            }
        }
    }
}

fn workload_for(job: &Value, version: &str) -> Value {
    let (meta, template) = (&job["metadata"], &job["spec"]["template"]);
    let class = template["spec"]["priorityClassName"]
        .as_str()
        .map(|name| Object::named("scheduling.k8s.io/v1", "PriorityClass", "", name).get());
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": meta["name"], "uid": meta["uid"], "controller": true, "blockOwnerDeletion": true});
    let pod_set = json!({"name": "main", "count": job["spec"]["parallelism"], "template": template});
    let spec = json!({"queueName": "default", "priority": class.map_or(json!(0), |class| class["value"].clone()), "podSets": [pod_set]});
    json!({"apiVersion": version, "kind": "Workload", "metadata": {"name": format!("job-{}", meta["name"].text()), "ownerReferences": [owner]}, "spec": spec})
}

fn may_queue(workload: &Value) -> bool {
    let is_backing_off = workload["status"]["requeueState"]["requeueAt"].text() > now().as_str();
    let is_blocked = workload["status"]["admissionChecks"]
        .items()
        .iter()
        .any(|entry| matches!(entry["state"].text(), "Retry" | "Rejected"));
    // Kueue never queues a workload again that a check has rejected.
    let was_rejected = workload.condition("Evicted")["reason"] == "DeactivatedDueToAdmissionCheck";
    workload["spec"]["active"] != false && !was_rejected && !is_backing_off && !is_blocked
}

fn reserve(workload: &mut Value, queue: &Value) {
    let name = &queue["metadata"]["name"];
    let assignment =
        json!({"name": "main", "count": workload["spec"]["podSets"][0]["count"], "flavors": {"pods": name}});
    workload["status"]["admission"] = json!({"clusterQueue": name, "podSetAssignments": [assignment]});
    if workload["status"]["admissionChecks"].is_null() {
        let rules =
            queue["spec"]["admissionChecksStrategy"]["admissionChecks"].items().iter().map(|rule| &rule["name"]);
        workload["status"]["admissionChecks"] =
            queue["spec"]["admissionChecks"].items().iter().chain(rules).map(|name| pending(name, "")).collect();
    }
    set(workload, "QuotaReserved", true, "QuotaReserved");
    if is(workload, "Evicted") {
        set(workload, "Evicted", false, "QuotaReserved");
    }
}

/// For a workload that holds quota.
fn tend(workload: &mut Value, job: &Value, version: &str, is_held: bool, is_preempted: bool) {
    let states: Vec<_> =
        workload["status"]["admissionChecks"].items().iter().map(|entry| entry["state"].text().to_owned()).collect();
    let any = |state: &str| states.iter().any(|own| own == state);
    // From 0.15, a requeueAt in the future keeps the quota.
    let is_delayed = version == BETA2 && workload["status"]["requeueState"]["requeueAt"].text() > now().as_str();
    if is(job, "Complete") {
        set(workload, "Finished", true, "Succeeded");
    } else if is(workload, "Evicted") {
        release(workload);
    } else if workload["spec"]["active"] == false {
        evict(workload, if any("Rejected") { "DeactivatedDueToAdmissionCheck" } else { "Deactivated" });
    } else if is(workload, "Admitted") {
        let selector = json!({workload["metadata"]["namespace"].text(): "yes"});
        let start = json!({"spec": {"suspend": false, "template": {"spec": {"nodeSelector": selector}}}});
        let _ = (job["spec"]["suspend"] == true).then(|| object_of(job, "batch/v1", "Job").try_patch("", &start));
    } else if is_held {
        // With no reset of the checks.
        release(workload);
    } else if any("Rejected") {
        let _ = object_of(workload, version, "Workload").try_patch("", &json!({"spec": {"active": false}}));
    } else if any("Retry") && !is_delayed {
        evict(workload, "AdmissionCheck");
    } else if is_preempted {
        evict(workload, "Preempted");
    } else if states.iter().all(|state| state == "Ready") {
        set(workload, "Admitted", true, "Admitted");
    }
}
