//! A namespace, and a user of its name who has one built-in role there and nothing else.

use super::*;

pub const STOWAGE: &str = env!("CARGO_BIN_EXE_stowage");
pub const IMAGE_PULLS: &str = "stowage.dev/v1alpha1";

/// Runs the command line as the cluster's administrator.
pub fn stowage(arguments: &[&str]) -> Result<String, String> {
    attempt(STOWAGE, arguments, "")
}

pub struct Tenant {
    pub name: String,
    pub namespace: Object,
}

impl Tenant {
    pub fn new(name: &str) -> Self {
        Self::with_role(name, "edit")
    }

    pub fn with_role(name: &str, role: &str) -> Self {
        let namespace = create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
        kubectl(&["-n", name, "create", "rolebinding", "team", "--clusterrole", role, "--user", name]);
        Object::named("v1", "ServiceAccount", name, "default").until("the service account", Value::is_object);
        let tenant = Self { name: name.to_owned(), namespace };
        until("the role to take effect", || tenant.kubectl(&["get", "imagepulls"]));
        tenant
    }

    fn run(&self, program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
        attempt(program, &[&["--as", &self.name, "-n", &self.name], arguments].concat(), input)
    }

    pub fn stowage(&self, arguments: &[&str]) -> Result<String, String> {
        self.run(STOWAGE, arguments, "")
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String, String> {
        self.run("kubectl", arguments, "")
    }

    pub fn apply_text(&self, manifests: &str) -> Result<String, String> {
        self.run("kubectl", &["apply", "-f", "-"], manifests)
    }

    #[track_caller]
    pub fn apply(&self, api_version: &str, kind: &str, name: &str, spec: Value) -> Object {
        self.apply_text(&manifest_of(api_version, kind, &self.name, name, spec).to_string()).unwrap();
        Object::named(api_version, kind, &self.name, name)
    }

    #[track_caller]
    pub fn pull(&self, name: &str, spec: Value) -> Object {
        self.apply(IMAGE_PULLS, "ImagePull", name, spec)
    }

    /// `pod` has the fields of the pods' spec besides their containers.
    #[track_caller]
    pub fn deploy(&self, name: &str, image: &str, replicas: u32, mut pod: Value) -> Object {
        pod["containers"] = json!([{"name": "main", "image": image}]);
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template});
        self.apply("apps/v1", "Deployment", name, spec)
    }

    /// Waits until a Deployment has this many pods, all running this image, and returns them.
    #[track_caller]
    pub fn until_running(&self, deployment: &str, image: &str, replicas: usize) -> Vec<Value> {
        until("the pods to run", || {
            let pods = list("v1", "Pod", &self.name, &format!("labelSelector=app={deployment}"));
            let runs =
                |pod: &Value| pod["status"]["phase"] == "Running" && pod["spec"]["containers"][0]["image"] == image;
            if pods.len() == replicas && pods.iter().all(runs) { Ok(pods) } else { Err(json!(pods)) }
        })
    }

    /// Installs or upgrades the sample chart as the release `web`.
    pub fn helm_upgrade(&self, image: &str, values: &[&str]) -> Result<String, String> {
        let hook = manager_pods()[0]["spec"]["containers"][0]["image"].text().to_owned();
        let images = format!("image={image},prePull.image={hook}");
        let command = ["upgrade", "--install", "web", "config/samples/helm-hook", "--set", &images];
        attempt("helm", &[&command, &["-n", &self.name, "--kube-as-user", &self.name][..], values].concat(), "")
    }
}

/// The jobs that a namespace's ImagePulls and workloads have asked for.
pub fn jobs_of(namespace: &str) -> Vec<Value> {
    list("eraser.sh/v1", "ImageJob", "", &format!("labelSelector=stowage.dev/team={namespace}"))
}

#[track_caller]
pub fn assert_started_without_a_pull(pod: &Value) {
    let pod = Object::named("v1", "Pod", pod["metadata"]["namespace"].text(), pod["metadata"]["name"].text());
    pod.until_event(&["Started"]);
    assert!(!pod.events().iter().any(|event| event.contains("Pulling")), "{:?}", pod.events());
}
