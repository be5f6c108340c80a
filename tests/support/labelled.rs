//! Workloads that roll out, in a namespace that may have the label for pre-pulling.

use super::tenant::{IMAGE_PULLS, Tenant, jobs_of};
use super::*;

pub const PRE_PULL: &str = "stowage.dev/pre-pull";

/// A workload named `web`.
pub struct Workload<'a> {
    pub team: &'a Tenant,
    pub kind: &'static str,
    pub object: Object,
    replicas: usize,
}

impl Tenant {
    /// `None` takes the label off.
    pub fn label(&self, value: Option<&str>) {
        self.namespace.patch(json!({"metadata": {"labels": {PRE_PULL: value}}}));
    }

    /// Its pods spread over the nodes, and pass Pod Security `restricted`. `change` gets its spec.
    #[track_caller]
    pub fn workload(
        &self,
        kind: &'static str,
        image: &str,
        replicas: usize,
        change: impl FnOnce(&mut Value),
    ) -> Workload<'_> {
        let selector = json!({"matchLabels": {"app": "web"}});
        let spread = json!({
            "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector,
        });
        let locked_down = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        let pod = json!({
            "terminationGracePeriodSeconds": 1,
            "topologySpreadConstraints": [spread],
            "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": "main", "image": image, "securityContext": locked_down}],
        });
        let mut spec = json!({"selector": selector, "template": {"metadata": {"labels": {"app": "web"}}, "spec": pod}});
        match kind {
            "DaemonSet" => {}
            "StatefulSet" => (spec["replicas"], spec["serviceName"]) = (json!(replicas), json!("web")),
            _ => spec["replicas"] = json!(replicas),
        }
        change(&mut spec);
        let workload = Workload { team: self, kind, object: self.apply("apps/v1", kind, "web", spec), replicas };
        workload.until_rolled_out(image);
        workload
    }
}

impl Workload<'_> {
    pub fn pull(&self) -> Object {
        Object::named(IMAGE_PULLS, "ImagePull", &self.team.name, &format!("{}-web", self.kind.to_lowercase()))
    }

    /// Waits until its ImagePull is Ready for this image, and has no job.
    #[track_caller]
    pub fn until_at_rest(&self, image: &str) -> Value {
        let is_ready =
            |it: &Value| it["status"]["images"] == json!([image]) && it.condition("Ready")["status"] == "True";
        self.pull().until("it to be ready", is_ready);
        eventually("its jobs to go", || jobs_of(&self.team.name).is_empty());
        self.pull().until("it to be ready", is_ready)
    }

    pub fn set_image(&self, image: &str) {
        let containers = json!([{"name": "main", "image": image}]);
        let patch = json!({"spec": {"template": {"spec": {"containers": containers}}}});
        request("PATCH", &self.object.path, "application/strategic-merge-patch+json", &patch).unwrap();
    }

    #[track_caller]
    pub fn until_rolled_out(&self, image: &str) -> Vec<Value> {
        self.team.until_running("web", image, self.replicas)
    }
}

pub fn one_at_a_time(spec: &mut Value) {
    spec["strategy"] = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
}
