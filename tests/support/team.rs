//! A tenant: a namespace, a queue, a flavor over some nodes, and a check of ours, all of one name.

use std::sync::atomic::Ordering;

use super::stand_in::{BETA1, TEAMS, gate_as_the_webhook_would, is_real, version};
use super::*;

pub const IMAGES_READY: &str = "stowage.dev/ImagesReady";
pub const PARKED: &str = "stowage.dev/parked";

#[derive(Clone)]
pub struct Setup {
    pub config: Value,
    pub nodes: &'static [usize],
    /// In pods.
    pub quota: u32,
    /// Adds another controller's check, which holds each workload until [`Task::let_through`].
    pub held: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self { config: json!({}), nodes: &[2], quota: 1, held: false }
    }
}

pub struct Team {
    pub name: String,
    pub queue: Object,
    _objects: Vec<Object>,
    _labels: Vec<Undo>,
}

pub fn check(name: &str, controller: &str, config: Option<&str>) -> Value {
    let parameters = config.map(|name| json!({"apiGroup": "stowage.dev", "kind": "ImageCheckConfig", "name": name}));
    manifest_of(version(), "AdmissionCheck", "", name, json!({"controllerName": controller, "parameters": parameters}))
}

pub fn config(name: &str, spec: Value) -> Object {
    create(manifest_of("stowage.dev/v1alpha1", "ImageCheckConfig", "", name, spec))
}

impl Team {
    pub fn new(name: &str, setup: Setup) -> Self {
        let kueue = |kind: &str, namespace: &str, name: &str, spec: Value| {
            until(kind, || try_create(&manifest_of(version(), kind, namespace, name, spec.clone())))
        };
        let labels = setup.nodes.iter().map(|number| label(node(*number), name, "yes")).collect();
        let mut objects = vec![
            create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})),
            config(name, setup.config),
            create(check(name, "stowage.dev/images", Some(name))),
        ];
        objects[2].until("our check to be active", |check| check.condition("Active")["status"] == "True");
        let mut checks = vec![name.to_owned()];
        if setup.held {
            let other = create(check(&format!("{name}-other"), "example.com/other", None));
            let active = json!({"type": "Active", "status": "True", "reason": "Active", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
            other.try_patch("/status", &json!({"status": {"conditions": [active]}})).unwrap();
            checks.push(other.name.clone());
            objects.push(other);
        }
        objects.push(kueue("ResourceFlavor", "", name, json!({"nodeLabels": {name: "yes"}})));
        let resources = ["pods", "cpu", "memory", &format!("example.com/{name}")];
        let quotas = resources.map(|it| json!({"name": it, "nominalQuota": if it == "pods" { setup.quota.to_string() } else { "100G".to_owned() }}));
        let mut spec = json!({
            "namespaceSelector": {},
            "preemption": {"withinClusterQueue": "LowerPriority"},
            "resourceGroups": [{"coveredResources": resources, "flavors": [{"name": name, "resources": quotas}]}],
        });
        if version() == BETA1 {
            spec["admissionChecks"] = json!(checks);
        } else {
            spec["admissionChecksStrategy"] =
                json!({"admissionChecks": checks.iter().map(|name| json!({"name": name})).collect::<Value>()});
        }
        let queue = kueue("ClusterQueue", "", name, spec);
        // With this name, Kueue queues every pod of the namespace that it does not know to leave alone.
        objects.push(kueue("LocalQueue", name, "default", json!({"clusterQueue": name})));
        Object::named("v1", "ServiceAccount", name, "default").until("the service account", Value::is_object);
        TEAMS.fetch_add(1, Ordering::SeqCst);
        Self { name: name.to_owned(), queue, _objects: objects, _labels: labels }
    }

    /// A Job of one pod that runs until it is stopped.
    pub fn submit(&self, name: &str, image: &str) -> Task {
        self.submit_with(name, image, |_| {})
    }

    /// `change` gets the Job's spec.
    pub fn submit_with(&self, name: &str, image: &str, change: impl FnOnce(&mut Value)) -> Task {
        self.submit_job(name, image, |job| change(&mut job["spec"]))
    }

    /// `change` gets the whole Job.
    pub fn submit_job(&self, name: &str, image: &str, change: impl FnOnce(&mut Value)) -> Task {
        let pod = json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [{"name": "main", "image": image}]});
        let spec = json!({"suspend": true, "parallelism": 1, "template": {"spec": pod}});
        let mut job = self.queued("batch/v1", "Job", name, spec);
        change(&mut job);
        self.task_of(create(job))
    }

    fn queued(&self, api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
        let mut manifest = manifest_of(api_version, kind, &self.name, name, spec);
        manifest["metadata"]["labels"] = json!({"kueue.x-k8s.io/queue-name": "default"});
        manifest
    }

    /// A pod that Kueue queues itself. `change` gets its metadata.
    pub fn submit_pod(&self, name: &str, image: &str, change: impl FnOnce(&mut Value)) -> Object {
        let spec = json!({"terminationGracePeriodSeconds": 1, "containers": [{"name": "main", "image": image}]});
        let mut pod = self.queued("v1", "Pod", name, spec);
        change(&mut pod["metadata"]);
        if !is_real() {
            gate_as_the_webhook_would(&mut pod, None);
        }
        create(pod)
    }

    /// A Deployment or a StatefulSet. `spec` has its fields but for the selector and the template.
    pub fn serve(&self, kind: &str, name: &str, image: &str, mut spec: Value) -> Object {
        let pod = json!({"terminationGracePeriodSeconds": 1, "containers": [{"name": "main", "image": image}]});
        let mut template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
        if !is_real() {
            gate_as_the_webhook_would(&mut template, Some(kind));
        }
        (spec["selector"], spec["template"]) = (json!({"matchLabels": {"app": name}}), template);
        if kind == "StatefulSet" {
            spec["serviceName"] = json!(name);
        }
        create(self.queued("apps/v1", kind, name, spec))
    }

    pub fn workloads(&self) -> Vec<Value> {
        list(version(), "Workload", &self.name, "")
    }

    /// Waits for the Workload of a Job or a pod.
    pub fn task_of(&self, job: Object) -> Task {
        let is_its =
            |it: &Value| it["metadata"]["ownerReferences"].items().iter().any(|it| it["uid"] == job.uid.as_str());
        let found = until("the workload", || self.workloads().into_iter().find(is_its).ok_or("there is none"));
        let workload = Object::named(version(), "Workload", &self.name, found["metadata"]["name"].text());
        Task { team: self.name.clone(), uid: found["metadata"]["uid"].text().to_owned(), job, workload }
    }

    /// A resource that is this team's alone.
    pub fn slot(&self) -> String {
        format!("example.com/{}", self.name)
    }

    /// Gives a node one unit of it.
    pub fn give_slot(&self, number: usize) -> Undo {
        self.give_slot_to(node(number))
    }

    pub fn give_slot_to(&self, node: &str) -> Undo {
        let (node, resource) = (node_object(node), self.slot());
        node.try_patch("/status", &json!({"status": {"capacity": {&resource: "1"}, "allocatable": {&resource: "1"}}}))
            .unwrap();
        undo(move || {
            drop(node.try_patch(
                "/status",
                &json!({"status": {"capacity": {&resource: null}, "allocatable": {&resource: null}}}),
            ))
        })
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        TEAMS.fetch_sub(1, Ordering::SeqCst);
    }
}

pub struct Task {
    team: String,
    /// The workload's.
    pub uid: String,
    pub job: Object,
    pub workload: Object,
}

pub fn holds(workload: &Value, condition: &str) -> bool {
    workload.condition(condition)["status"] == "True"
}

impl Task {
    pub fn entry<'a>(&self, workload: &'a Value, suffix: &str) -> &'a Value {
        let entries = workload["status"]["admissionChecks"].items();
        entries.iter().find(|entry| entry["name"] == format!("{}{suffix}", self.team)).unwrap_or(&Value::Null)
    }

    #[track_caller]
    pub fn until_state(&self, state: &str) -> Value {
        self.workload.until(state, |workload| self.entry(workload, "")["state"] == state)
    }

    /// Waits for our condition to have this reason, and returns its message.
    #[track_caller]
    pub fn until_reason(&self, reason: &str) -> String {
        self.workload
            .until(reason, |workload| workload.condition(IMAGES_READY)["reason"] == reason)
            .condition(IMAGES_READY)["message"]
            .text()
            .to_owned()
    }

    /// Waits for admission, and returns our condition's reason.
    #[track_caller]
    pub fn until_admitted(&self) -> String {
        self.workload.until("admission", |workload| holds(workload, "Admitted")).condition(IMAGES_READY)["reason"]
            .text()
            .to_owned()
    }

    /// Waits for the Job's own pods to start, and returns them.
    #[track_caller]
    pub fn until_running(&self) -> Vec<Value> {
        let wanted = self.job.get()["spec"]["parallelism"].as_u64().unwrap() as usize;
        until("the job to run", || {
            let pods =
                list("v1", "Pod", &self.team, &format!("labelSelector=batch.kubernetes.io/job-name={}", self.job.name));
            let started =
                pods.iter().filter(|pod| matches!(pod["status"]["phase"].text(), "Running" | "Succeeded")).count();
            if started == wanted { Ok(pods) } else { Err(format!("{:#}", self.workload.get()["status"])) }
        })
    }

    /// Stowage's pods for this workload, of one role.
    pub fn pods(&self, role: &str) -> Vec<Value> {
        pods_of(&self.uid).into_iter().filter(|pod| pod["metadata"]["labels"]["stowage.dev/role"] == role).collect()
    }

    #[track_caller]
    pub fn until_no_pods(&self) {
        eventually("Stowage's pods to go", || pods_of(&self.uid).is_empty());
    }

    /// How often Kueue has evicted it.
    pub fn evictions(&self) -> u64 {
        self.workload.get()["status"]["schedulingStats"]["evictions"]
            .items()
            .iter()
            .map(|each| each["count"].as_u64().unwrap())
            .sum()
    }

    /// Answers as the other check's controller.
    pub fn answer_other(&self, state: &str, message: &str) {
        self.workload.until("the other check's entry", |workload| {
            holds(workload, "QuotaReserved") && self.entry(workload, "-other").is_object()
        });
        let entry = json!({"name": format!("{}-other", self.team), "state": state, "message": message, "lastTransitionTime": "2020-01-01T00:00:00Z"});
        let body = json!({"apiVersion": version(), "kind": "Workload", "status": {"admissionChecks": [entry]}});
        request(
            "PATCH",
            &format!("{}/status?fieldManager=other&force=true", self.workload.path),
            "application/apply-patch+yaml",
            &body,
        )
        .unwrap();
    }

    pub fn let_through(&self) {
        self.answer_other("Ready", "");
    }
}

pub fn nodes_of(pods: &[Value]) -> Vec<&str> {
    let mut nodes: Vec<_> = pods.iter().map(|pod| pod["spec"]["nodeName"].text()).collect();
    nodes.sort_unstable();
    nodes
}

pub fn is_parked(workload: &Value) -> bool {
    workload["spec"]["active"] == false && workload["metadata"]["annotations"][PARKED].is_string()
}
