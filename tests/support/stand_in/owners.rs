//! Kueue's integrations: Jobs, and gated pods, alone or in a group. A Workload is made once, and never updated.

use std::collections::BTreeMap;

use crate::support::*;

const GROUP: &str = "kueue.x-k8s.io/pod-group-name";
const GROUP_SIZE: &str = "kueue.x-k8s.io/pod-group-total-count";
const PARENT: &str = "kueue.x-k8s.io/pod-suspending-parent";

/// The stand-in has no webhook, so tests do its work. `pod` is a pod, or the template of a `parent` of this kind.
pub fn gate_as_the_webhook_would(pod: &mut Value, parent: Option<&str>) {
    let metadata = &mut pod["metadata"];
    metadata["labels"]["kueue.x-k8s.io/managed"] = json!("true");
    metadata["annotations"]["kueue.x-k8s.io/role-hash"] = json!("role");
    if let Some(kind) = parent {
        metadata["annotations"][PARENT] = json!(kind.to_lowercase());
    }
    if parent == Some("StatefulSet") {
        (metadata["labels"][GROUP], metadata["annotations"][GROUP_SIZE]) = (json!("statefulset"), json!("1"));
    }
    pod["spec"]["schedulingGates"] = json!([{"name": "kueue.x-k8s.io/admission"}]);
}

pub fn object_of(object: &Value, api_version: &str, kind: &str) -> Object {
    Object::named(api_version, kind, object["metadata"]["namespace"].text(), object["metadata"]["name"].text())
}

/// Deletes a StatefulSet's gated pod that is of an earlier revision, so that its controller makes a new one.
pub fn replace_outdated_pods() {
    let is_waiting = |pod: &Value| {
        pod["metadata"]["annotations"][PARENT] == "statefulset" && pod["spec"]["schedulingGates"].is_array()
    };
    for pod in list("v1", "Pod", "", &format!("labelSelector={GROUP}=statefulset")).into_iter().filter(is_waiting) {
        let (meta, sets) = (&pod["metadata"], list("apps/v1", "StatefulSet", pod["metadata"]["namespace"].text(), ""));
        if sets.iter().any(|set| {
            set["status"]["updateRevision"].as_str().is_some_and(|it| meta["labels"]["controller-revision-hash"] != it)
        }) {
            object_of(&pod, "v1", "Pod").delete("Background");
        }
    }
}

/// What one Workload stands for.
pub enum Queued {
    Job(Value),
    Pods(Vec<Value>),
}

impl Queued {
    pub fn all() -> Vec<Self> {
        let is_live = |object: &Value| object["metadata"]["deletionTimestamp"].is_null();
        let jobs = list("batch/v1", "Job", "", "labelSelector=kueue.x-k8s.io/queue-name");
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for pod in list("v1", "Pod", "", "labelSelector=kueue.x-k8s.io/managed=true").into_iter().filter(is_live) {
            let meta = &pod["metadata"];
            let group = meta["labels"][GROUP].as_str().unwrap_or(meta["name"].text());
            groups.entry(format!("{}/{group}", meta["namespace"])).or_default().push(pod);
        }
        let size = |pod: &Value| pod["metadata"]["annotations"][GROUP_SIZE].text().parse().unwrap_or(1);
        let whole = groups.into_values().filter(|pods| pods.len() >= size(&pods[0]));
        jobs.into_iter().filter(is_live).map(Self::Job).chain(whole.map(Self::Pods)).collect()
    }

    fn first(&self) -> &Value {
        match self {
            Self::Job(job) => job,
            Self::Pods(pods) => &pods[0],
        }
    }

    /// A group's Workload has no controller.
    fn references(&self) -> Vec<Value> {
        let (first, is_group) = (&self.first()["metadata"], self.first()["metadata"]["labels"][GROUP].is_string());
        let to = |api_version: &str, kind: &str, meta: &Value| json!({"apiVersion": api_version, "kind": kind, "name": meta["name"], "uid": meta["uid"], "controller": !is_group});
        match self {
            Self::Job(_) => vec![to("batch/v1", "Job", first)],
            _ if first["annotations"][PARENT] == "statefulset" => {
                vec![to("apps/v1", "StatefulSet", &first["ownerReferences"][0])]
            }
            Self::Pods(pods) => pods.iter().map(|pod| to("v1", "Pod", &pod["metadata"])).collect(),
        }
    }

    pub fn has(&self, workload: &Value) -> bool {
        workload["metadata"]["ownerReferences"][0]["uid"] == self.references()[0]["uid"]
    }

    /// A role's hash leaves the images out, so a group's pod set has only those of its first pod.
    pub fn workload(&self, version: &str) -> Value {
        let (first, meta) = (self.first(), &self.first()["metadata"]);
        let group = meta["labels"][GROUP].as_str();
        let (prefix, count, template) = match self {
            Self::Job(job) => ("job", job["spec"]["parallelism"].clone(), job["spec"]["template"].clone()),
            Self::Pods(pods) => ("pod", json!(pods.len()), json!({"spec": first["spec"]})),
        };
        let class = template["spec"]["priorityClassName"].as_str();
        let class = class.map(|name| Object::named("scheduling.k8s.io/v1", "PriorityClass", "", name).get());
        let mut spec = json!({
            "queueName": "default",
            "priority": class.map_or(json!(0), |class| class["value"].clone()),
            "podSets": [{"name": if group.is_some() { "role" } else { "main" }, "count": count, "template": template}],
        });
        if let Ok(seconds) = meta["labels"]["kueue.x-k8s.io/max-exec-time-seconds"].text().parse::<u32>() {
            spec["maximumExecutionTimeSeconds"] = json!(seconds);
        }
        let name = group.map_or(format!("{prefix}-{}", meta["name"].text()), str::to_owned);
        let metadata = json!({"name": name, "namespace": meta["namespace"], "ownerReferences": self.references()});
        json!({"apiVersion": version, "kind": "Workload", "metadata": metadata, "spec": spec})
    }

    pub fn is_complete(&self) -> bool {
        self.first().condition("Complete")["status"] == "True"
    }

    /// Each team's flavor selects the nodes that bear the team's name.
    pub fn start(&self) {
        let selector = json!({self.first()["metadata"]["namespace"].text(): "yes"});
        match self {
            Self::Job(job) if job["spec"]["suspend"] == true => {
                let template = json!({"metadata": {"labels": {"kueue.x-k8s.io/podset": "main"}}, "spec": {"nodeSelector": selector}});
                let start = json!({"spec": {"suspend": false, "template": template}});
                let _ = object_of(job, "batch/v1", "Job").try_patch("", &start);
            }
            Self::Job(_) => {}
            Self::Pods(pods) => {
                for pod in pods.iter().filter(|pod| pod["spec"]["schedulingGates"].is_array()) {
                    let start = json!({"spec": {"schedulingGates": null, "nodeSelector": selector}});
                    let _ = object_of(pod, "v1", "Pod").try_patch("", &start);
                }
            }
        }
    }

    /// Pods that are still gated stay as they are.
    pub fn stop(&self) {
        match self {
            Self::Job(job) => {
                drop(object_of(job, "batch/v1", "Job").try_patch("", &json!({"spec": {"suspend": true}})))
            }
            Self::Pods(pods) => {
                let started = pods.iter().filter(|pod| pod["spec"]["schedulingGates"].is_null());
                started.for_each(|pod| object_of(pod, "v1", "Pod").delete("Background"));
            }
        }
    }
}
