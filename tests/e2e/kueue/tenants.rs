//! A helper has exactly its tenant's access, and fits the strictest namespace.

use crate::local_only;
use crate::support::team::*;
use crate::support::*;

#[test]
fn each_tenant_pulls_with_its_own_secrets() {
    local_only!();
    let [shared, other] =
        ["private.test/tenants/shared:1", "private.test/tenants/other:1"].map(|name| sample_at(name, 0));
    let (with, without) = (
        Team::new("with", Setup { quota: 2, ..Setup::default() }),
        Team::new("without", Setup { nodes: &[3], ..Setup::default() }),
    );
    let _secret = pull_secret("with", "registry", PASSWORD);
    let _account = create(
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "puller", "namespace": "with"}, "imagePullSecrets": [{"name": "registry"}]}),
    );
    let name_secret = |spec: &mut Value| spec["template"]["spec"]["imagePullSecrets"] = json!([{"name": "registry"}]);

    let outsider = without.submit_with("outsider", &shared, name_secret);
    assert!(outsider.until_reason("BadImage").contains("access is denied"));
    let by_pod = with.submit_with("by-pod", &shared, name_secret);
    let by_account =
        with.submit_with("by-account", &other, |spec| spec["template"]["spec"]["serviceAccountName"] = json!("puller"));
    for task in [&by_pod, &by_account] {
        task.until_running();
        assert!(task.evictions() == 0 && holds(&task.workload.get(), IMAGES_READY));
    }
    assert_eq!(
        (holders(&shared), holders(&other), holds(&outsider.workload.get(), "Admitted")),
        (vec![2], vec![2], false)
    );
}

#[test]
fn a_hostile_image_is_warmed_in_a_restricted_namespace_and_never_runs() {
    local_only!();
    let listener = std::net::TcpListener::bind("10.88.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = format!("http://{}/", listener.local_addr().unwrap());
    let image = image_of(
        &reference("hostile/app:1"),
        &[("wget", &busybox()), (".stowage/stowage", b"#!/wget\n")],
        &["/wget", "-O", "-", &address],
    );
    let team = Team::new("strict", Setup { held: true, quota: 2, ..Setup::default() });
    let object = |kind: &str, spec: Value| create(manifest_of("v1", kind, "strict", "strict", spec));
    Object::named("v1", "Namespace", "", "strict")
        .patch(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}));
    let quota = object(
        "ResourceQuota",
        json!({"hard": {"requests.cpu": "1", "limits.cpu": "1", "requests.memory": "1Gi", "limits.memory": "1Gi", "pods": "1"}}),
    );
    let _range = object(
        "LimitRange",
        json!({"limits": [{"type": "Container", "min": {"memory": "64Mi"}, "max": {"memory": "512Mi"}}]}),
    );
    quota.until("the quota to count", |quota| quota["status"]["hard"].is_object());

    let task = team.submit("hostile", &image);
    task.until_state("Ready");
    assert!(holds(&task.workload.get(), IMAGES_READY), "{}", task.workload.get().condition(IMAGES_READY));
    assert_eq!((holders(&image), listener.accept().unwrap_err().kind()), (vec![2], std::io::ErrorKind::WouldBlock));

    quota.patch(json!({"spec": {"hard": {"pods": "0"}}}));
    quota.until("the quota to shrink", |quota| quota["status"]["hard"]["pods"] == "0");
    let crowded = team.submit("crowded", &sample("hostile/other:1"));
    crowded.until_state("Ready");
    crowded.job.until_event(&["Warning NodeLeftCold", node(2), "exceeded quota"]);

    // The entrypoint would have been noticed.
    let spec = json!({"nodeName": node(2), "restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": image}]});
    let _control = create(manifest_of("v1", "Pod", NAMESPACE, "hostile", spec));
    until("the entrypoint to call", || listener.accept());
}
