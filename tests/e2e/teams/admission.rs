//! A pull works wherever the team's own pod does, whatever admission makes of that pod.

use super::*;
use crate::local_only;
use crate::support::team::{Setup, Team};
use crate::support::webhook::Webhook;

fn on_node(number: usize) -> Value {
    json!({"kubernetes.io/hostname": node(number)})
}

/// Replaces `image: auto`, as a mesh does for its gateways.
fn fill_in(namespace: &str, image: &str) -> Webhook {
    let image = image.to_owned();
    Webhook::start(namespace, move |pod| {
        for container in pod["spec"]["containers"].as_array_mut().unwrap().iter_mut().filter(|it| it["image"] == "auto")
        {
            (container["image"], container["imagePullPolicy"]) = (json!(image), json!("IfNotPresent"));
        }
    })
}

#[test]
fn a_deployment_is_warmed_with_the_image_that_a_webhook_fills_in() {
    local_only!();
    let (team, image) = (Tenant::new("meshed"), sample("meshed/gateway:1"));
    let _webhook = fill_in("meshed", &image);
    team.deploy("gateway", "auto", 0, json!({"nodeSelector": on_node(2)}));
    let pull = team.pull("gateway", json!({"for": {"kind": "Deployment", "name": "gateway"}}));
    until_true(&pull, "Ready");
    assert_eq!((pull.get()["status"]["images"].take(), holders(&image)), (json!([image]), vec![2]));
    let removal = complete("meshed", json!({"remove": [reference("meshed/*")], "nodeNames": [node(2)]}));
    assert_eq!(images_with(&removal, "Kept"), [image.as_str()]);

    team.kubectl(&["scale", "deployment/gateway", "--replicas=1"]).unwrap();
    assert_started_without_a_pull(&team.until_running("gateway", &image, 1)[0]);
}

#[test]
fn a_queued_job_is_warmed_with_the_image_that_a_webhook_fills_in() {
    local_only!();
    let (team, image) = (Team::new("meshed-queue", Setup::default()), sample("meshed-queue/app:1"));
    let _webhook = fill_in("meshed-queue", &image);
    let task = team.submit("task", "auto");
    assert_eq!((task.until_admitted().as_str(), holders(&image)), ("ImagesPulled", vec![2]));
    let pod = task.until_running().remove(0);
    assert_eq!(pod["spec"]["containers"][0]["image"], image);
    assert_started_without_a_pull(&pod);
}

#[test]
fn the_manager_may_try_a_teams_pod_and_may_not_create_it() {
    let _team = Tenant::new("tried");
    let spec = json!({"containers": [{"name": "main", "image": "app", "command": ["sh"]}]});
    let pod = manifest_of("v1", "Pod", "tried", "app", spec).to_string();
    let create =
        |mode: &str| attempt("kubectl", &["create", "--as", ACCOUNT, "--validate=false", mode, "-f", "-"], &pod);
    create("--dry-run=server").unwrap();
    assert_says(&create("--dry-run=none").unwrap_err(), &["stowage-helper-pods"]);
}

#[test]
fn a_helper_opts_out_of_agents_and_a_webhook_that_changes_it_anyway_is_named_as_the_cause() {
    local_only!();
    let (team, [first, second]) = (Tenant::new("injected"), ["injected/app:1", "injected/app:2"].map(sample));
    let inject = |pod: &mut Value| {
        pod["spec"]["volumes"] =
            [pod["spec"]["volumes"].items(), &[json!({"name": "agent", "emptyDir": {}})]].concat().into();
        let container = &mut pod["spec"]["containers"][0];
        let mount = json!({"name": "agent", "mountPath": "/opt/agent"});
        container["volumeMounts"] = [container["volumeMounts"].items(), &[mount]].concat().into();
    };
    let polite = Webhook::start("injected", move |pod| {
        if pod["metadata"]["labels"]["admission.datadoghq.com/enabled"] != "false" {
            inject(pod);
        }
    });
    let pull = team.pull("app", json!({"images": [first], "nodeSelector": on_node(3)}));
    until_true(&pull, "Ready");
    drop(polite);

    let _heedless = Webhook::start("injected", inject);
    pull.patch(json!({"spec": {"images": [second]}}));
    assert_says(until_true(&pull, "Stalled")["message"].text(), &["a mutating webhook has changed the helper"]);
}

#[test]
fn a_helper_that_kueue_would_queue_is_refused_with_advice_that_fits() {
    local_only!();
    let (team, image) = (Tenant::new("default-queue"), sample("default-queue/app:1"));
    let _kueue = Webhook::start("default-queue", |pod| {
        pod["spec"]["schedulingGates"] = json!([{"name": "kueue.x-k8s.io/admission"}]);
    });
    let pull = team.pull("app", json!({"images": [image], "nodeSelector": on_node(3)}));
    assert_says(until_true(&pull, "Stalled")["message"].text(), &["LocalQueue is named default"]);
}

#[test]
fn a_helper_fits_a_limit_range_that_the_workloads_pod_fits() {
    let (team, images) = (Tenant::new("ranged"), ["ranged/app:1", "ranged/proxy:1"].map(sample));
    let limits = json!([{"type": "Pod", "max": {"cpu": "200m"}}, {"type": "Container", "default": {"cpu": "50m"}}]);
    let _range = create(manifest_of("v1", "LimitRange", "ranged", "ranged", json!({"limits": limits})));
    let containers = json!([{"name": "main", "image": images[0]}, {"name": "proxy", "image": images[1]}]);
    let deployment = team.deploy("web", &images[0], 0, json!({"nodeSelector": on_node(3)}));
    deployment.patch(json!({"spec": {"template": {"spec": {"containers": containers}}}}));
    team.stowage(&["pull", "--for", "deployment/web", "--wait"]).unwrap();
    assert_eq!(images.map(|image| holders(&image)), [[3], [3]]);
}

#[test]
fn an_image_pull_has_its_own_secrets_and_those_of_its_service_account() {
    local_only!();
    let (team, image) = (Tenant::new("two-secrets"), sample_at("private.test/two-secrets/app:1", 0));
    let _secrets =
        [("accounts", PASSWORD), ("own", "wrong")].map(|(name, word)| pull_secret("two-secrets", name, word));
    Object::named("v1", "ServiceAccount", "two-secrets", "default")
        .patch(json!({"imagePullSecrets": [{"name": "accounts"}]}));
    let spec = json!({"images": [image], "imagePullSecrets": [{"name": "own"}], "nodeSelector": on_node(2)});
    until_true(&team.pull("app", spec), "Ready");
    assert_eq!(holders(&image), [2]);
}

#[test]
fn only_the_nodes_of_a_namespaces_own_selector_are_candidates() {
    local_only!();
    let (team, image) = (Tenant::new("fenced"), sample("fenced/app:1"));
    let annotations =
        json!({"scheduler.alpha.kubernetes.io/node-selector": format!("kubernetes.io/hostname={}", node(3))});
    team.namespace.patch(json!({"metadata": {"annotations": annotations}}));
    let trial = ["run", "trial", "--image=app", "--dry-run=server", "-o=jsonpath={.spec.nodeSelector}"];
    eventually("the selector to take effect", || team.kubectl(&trial).unwrap().contains(node(3)));
    assert_says(&team.stowage(&["pull", &image, "--wait"]).unwrap(), &["1 of 1 nodes"]);
    assert_eq!(holders(&image), [3]);
}

#[test]
fn a_helper_has_the_workloads_runtime_class() {
    local_only!();
    let (team, gate) = (Tenant::new("sandboxed"), Gate::shut());
    let metadata = json!({"name": "sandboxed"});
    let _class = create(
        json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "runc"}),
    );
    let image = gate.sample("sandboxed/app:1");
    team.deploy("web", &image, 0, json!({"runtimeClassName": "sandboxed", "nodeSelector": on_node(2)}));
    let pull = team.pull("web", json!({"for": {"kind": "Deployment", "name": "web"}}));
    let helper = until("the helper", || list("v1", "Pod", "sandboxed", "").pop().ok_or("there is none"));
    assert_eq!(helper["spec"]["runtimeClassName"], "sandboxed");
    gate.open();
    until_true(&pull, "Ready");
}

#[test]
fn no_mesh_takes_the_manager_in_since_none_takes_its_workers_in() {
    let metadata = manager_pods()[0]["metadata"].take();
    assert_eq!(metadata["labels"]["sidecar.istio.io/inject"], "false");
    assert_eq!(metadata["labels"]["istio.io/dataplane-mode"], "none");
    assert_eq!(metadata["annotations"]["linkerd.io/inject"], "disabled");
}
