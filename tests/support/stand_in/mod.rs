//! Plays Kueue's side of the contract, with small CRDs of our own.

mod owners;
mod queue;

pub use owners::gate_as_the_webhook_would;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, RwLock};
use std::time::Duration;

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
                queue::step(*VERSION.read().unwrap());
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
