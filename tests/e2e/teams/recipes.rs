//! The recipes in `config/samples`.

use super::*;
use crate::{local_only, skip_unless};

#[test]
fn the_helm_hook_passes_a_first_install_stops_a_typo_and_spares_new_pods_their_pull() {
    // The chart brings a Role, and only `admin` may create one.
    let team = Tenant::with_role("helm", "admin");
    team.namespace.patch(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}));
    let [old, new] = ["helm/web:1", "helm/web:2"].map(sample);
    team.helm_upgrade(&old, &[]).unwrap();
    let running = team.until_running("web", &old, 1).remove(0);

    let typo = reference("helm/web:typo");
    assert_says(&team.helm_upgrade(&typo, &[]).unwrap_err(), &["pre-upgrade hooks failed"]);
    assert_says(&team.kubectl(&["logs", "job/web-pre-pull"]).unwrap(), &["ImageNotFound", &typo]);
    assert_eq!(team.until_running("web", &old, 1)[0]["metadata"]["uid"], running["metadata"]["uid"]);

    team.helm_upgrade(&new, &[]).unwrap();
    assert_started_without_a_pull(&team.until_running("web", &new, 1)[0]);
}

#[test]
fn the_ci_step_changes_a_deployment_only_once_its_image_is_there() {
    let (team, [old, new]) = (Tenant::new("pipeline"), ["pipeline/web:1", "pipeline/web:2"].map(sample));
    let deployment = team.deploy("web", &old, 1, json!({}));
    let mut config: Value = serde_json::from_str(&kubectl(&["config", "view", "--raw", "-o", "json"])).unwrap();
    (config["users"][0]["user"]["as"], config["contexts"][0]["context"]["namespace"]) =
        (json!("pipeline"), json!("pipeline"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let path = format!("PATH={}:{}", STOWAGE.strip_suffix("/stowage").unwrap(), env("PATH"));
    let kubeconfig = format!("KUBECONFIG={}", file.path().display());
    let deploy =
        |image: &str| attempt("env", &[&path, &kubeconfig, "config/samples/deploy.sh", "web", "main", image], "");

    assert_says(&deploy(&reference("pipeline/web:typo")).unwrap_err(), &["ImageNotFound"]);
    assert_eq!(deployment.get()["spec"]["template"]["spec"]["containers"][0]["image"], old);
    deploy(&new).unwrap();
    assert_started_without_a_pull(&team.until_running("web", &new, 1)[0]);
}

#[test]
fn weights_are_pulled_ahead_and_mounted_as_an_image_volume() {
    local_only!();
    let is_recent = env("CLUSTER_KUBERNETES") == "1.34" && !env("CLUSTER_CONTAINERD").starts_with("1.");
    skip_unless!(is_recent, "image volumes need Kubernetes 1.34 and containerd 2.1");
    let (team, _label) = (Tenant::new("weights"), label(node(3), "weights", "gpu"));
    let weights = image_of("ghcr.io/acme/weights:1", &[("model.bin", b"0.25 0.75")], &[]);
    let server = sample_at("ghcr.io/acme/server:1", 0);
    // Other tests that run now have pools of their own.
    let manifests = std::fs::read_to_string("config/samples/imagepull-weights.yaml").unwrap();
    team.apply_text(&manifests.replace("{pool: gpu}", "{weights: gpu}")).unwrap();
    team.stowage(&["wait", "imagepull/weights"]).unwrap();
    assert_eq!(holders(&weights), [3]);

    team.kubectl(&["scale", "deployment/server", "--replicas=1"]).unwrap();
    assert_started_without_a_pull(&team.until_running("server", &server, 1)[0]);
    assert_eq!(team.kubectl(&["exec", "deployment/server", "--", "cat", "/models/model.bin"]).unwrap(), "0.25 0.75");
}
