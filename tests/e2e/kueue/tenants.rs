//! A helper has exactly its tenant's access, and fits the strictest namespace. No tenant's text stops anything.

use crate::support::stand_in::is_real;
use crate::support::team::*;
use crate::support::*;
use crate::{local_only, skip_unless};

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

#[test]
fn a_pod_with_an_odd_image_name_does_not_stop_removal_on_its_node() {
    let [needed, unused] = ["odd/needed:1", "odd/unused:1"].map(sample);
    complete("odd-pull", json!({"pull": [needed, unused], "nodeNames": [node(1)]}));
    // The init container never starts, so only the list of bound pods can protect the other image.
    let spec = json!({
        "nodeName": node(1),
        "terminationGracePeriodSeconds": 0,
        "initContainers": [{"name": "odd", "image": "[a]/x", "imagePullPolicy": "Never"}],
        "containers": [{"name": "main", "image": needed}],
    });
    let _pod = create(manifest_of("v1", "Pod", "default", "odd", spec));
    complete("odd-remove", json!({"remove": [needed, unused], "nodeNames": [node(1)]}));
    assert_eq!([&needed, &unused].map(|image| has(node(1), image)), [true, false]);
}

#[test]
fn an_oversized_workload_is_admitted_with_a_warning() {
    let team = Team::new("oversized", Setup::default());
    let tolerations: Value = (0..501).map(|n| json!({"key": format!("taint{n}"), "operator": "Exists"})).collect();
    let task = team.submit_with("task", &sample("oversized/app:1"), |spec| {
        spec["template"]["spec"]["tolerations"] = tolerations;
    });
    assert_eq!(task.until_admitted(), "Unreadable");
    task.job.until_event(&["Warning Unreadable", "tolerations", "the limit is 500"]);
}

#[test]
fn an_unreadable_workload_is_admitted_with_a_warning() {
    skip_unless!(!is_real(), "a real Kueue refuses the change that makes it unreadable");
    let team = Team::new("unreadable", Setup::default());
    team.queue.patch(json!({"spec": {"stopPolicy": "Hold"}}));
    let task = team.submit("task", &sample("unreadable/app:1"));
    let mut pod_sets = task.workload.get()["spec"]["podSets"].take();
    pod_sets[0]["template"]["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "plenty"}});
    task.workload.patch(json!({"spec": {"podSets": pod_sets}}));
    team.queue.patch(json!({"spec": {"stopPolicy": "None"}}));
    assert_eq!(task.until_admitted(), "Unreadable");
    task.job.until_event(&["Warning Unreadable", "requests.cpu", "plenty"]);
}
