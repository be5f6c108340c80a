//! The AdmissionCheck's own conditions.

use crate::support::team::{check, config};
use crate::support::*;

#[test]
fn a_check_is_active_while_its_config_exists_and_owns_its_probe() {
    let foreign = create(check("foreign", "example.com/other", None));
    let settings = config("active", json!({}));
    assert_eq!(settings.get()["spec"]["timeout"], "15m");
    let ours = create(check("active", "stowage.dev/images", Some("active")));
    let is = |kind: &'static str, status: &'static str| move |check: &Value| check.condition(kind)["status"] == status;
    assert!(is("Active", "True")(&ours.until("the probe", is("HelperReady", "True"))));
    let first = pods_of(&ours.uid).remove(0);
    assert_eq!(
        (&first["metadata"]["ownerReferences"][0]["controller"], first["status"]["phase"].text()),
        (&json!(true), "Succeeded")
    );

    drop(settings);
    assert_eq!(ours.until("it to stop", is("Active", "False")).condition("Active")["reason"], "ConfigNotFound");
    ours.until_event(&["Warning ConfigNotFound", "ImageCheckConfig active does not exist"]);
    let _settings = config("active", json!({"maxNodes": 2}));
    ours.until("it to resume", is("Active", "True"));
    eventually(
        "a new probe",
        || matches!(&pods_of(&ours.uid)[..], [pod] if pod["metadata"]["uid"] != first["metadata"]["uid"]),
    );
    assert!(ours.try_patch("", &json!({"spec": {"controllerName": "other"}})).unwrap_err().1.contains("immutable"));

    let foreign = foreign.get();
    assert!(
        foreign["status"]["conditions"].is_null()
            && !foreign["metadata"]["managedFields"].to_string().contains("stowage")
    );
    ours.delete("Background");
    eventually("the probe to go", || pods_of(&ours.uid).is_empty());
}

#[test]
fn the_manager_can_make_no_other_pod_in_a_tenants_namespace() {
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "intruder", "namespace": "default", "labels": {"app.kubernetes.io/managed-by": "stowage"}},
        "spec": {"automountServiceAccountToken": false, "securityContext": {"runAsNonRoot": true}, "volumes": [{"name": "stowage", "emptyDir": {}}], "containers": [{
            "name": "main",
            "image": "any",
            "command": ["/.stowage/stowage", "exit"],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "stowage", "mountPath": "/.stowage"}],
        }]},
    });
    // No node runs it.
    pod["spec"]["schedulingGates"] = json!([{"name": "example.com/never"}]);
    let arguments = ["create", "--as", ACCOUNT, "-f", "-"];
    for (pointer, value, words) in [
        ("/spec/containers/0/command", json!(["sh"]), "nothing but Stowage's own binary"),
        ("/spec/volumes/0", json!({"name": "stowage", "hostPath": {"path": "/tmp"}}), "nothing of the host"),
        ("/spec/automountServiceAccountToken", json!(true), "no token"),
        ("/metadata/labels", json!({}), "only pods that carry its label"),
    ] {
        let mut pod = pod.clone();
        *pod.pointer_mut(pointer).unwrap() = value;
        let error = attempt("kubectl", &arguments, &pod.to_string()).unwrap_err();
        assert!(error.contains(words), "{pointer}: {error}");
    }
    attempt("kubectl", &arguments, &pod.to_string()).unwrap();
    Object::named("v1", "Pod", "default", "intruder").delete("Background");
}
