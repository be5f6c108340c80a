//! An ImagePull's life.

use super::*;
use crate::local_only;

#[test]
fn a_team_pulls_a_private_image_to_its_deployments_nodes_and_another_is_denied() {
    local_only!();
    let (shop, rival) = (Tenant::new("shop"), Tenant::new("shop-rival"));
    let [old, new] = [1, 2].map(|tag| sample_at(&format!("private.test/shop/web:{tag}"), 0));
    let (_secret, _labels) = (pull_secret("shop", "registry", PASSWORD), [2, 3].map(|n| label(node(n), "shop", "yes")));
    shop.deploy("web", &old, 0, json!({"nodeSelector": {"shop": "yes"}, "imagePullSecrets": [{"name": "registry"}]}));

    shop.apply_text(&std::fs::read_to_string("config/samples/imagepull.yaml").unwrap()).unwrap();
    assert_says(&shop.stowage(&["wait", "imagepull/web"]).unwrap(), &["2 of 2 nodes"]);
    assert_eq!(holders(&old), [2, 3]);
    assert_says(&shop.kubectl(&["get", "imagepulls"]).unwrap(), &["DESIRED", "NodesReady"]);

    let pull = shop.pull("web", json!({"images": [new], "for": {"kind": "Deployment", "name": "web"}}));
    shop.stowage(&["wait", "imagepull/web"]).unwrap();
    assert_eq!(holders(&new), [2, 3]);
    pull.until_event(&["Normal NodesReady"]);
    eventually("the jobs and helpers to go", || jobs_of("shop").is_empty() && list("v1", "Pod", "shop", "").is_empty());
    assert!(!manager_page("metrics").contains("stowage_imagepulls_total{condition=\"Ready\"} 0"));

    // The nodes have the image, and the Secret of that name is the other team's.
    let arguments = ["pull", &new, "--node-selector", "shop=yes", "--image-pull-secret", "registry", "--wait"];
    assert_says(&rival.stowage(&arguments).unwrap_err(), &["failed", "PullDenied", &new]);

    // It protects what it has now, and nothing that it had before.
    let removal = complete("shop-clean", json!({"remove": [old, new], "nodeNames": [node(2)]}));
    assert!(images_with(&removal, "Removed").iter().all(|image| *image == old) && has(node(2), &new));
}

#[test]
fn an_image_pull_waits_for_its_workload_follows_its_images_and_goes_after_its_ttl() {
    let (team, [first, second]) = (Tenant::new("tracking"), ["tracking/app:1", "tracking/app:2"].map(sample));
    let spec = json!({"for": {"kind": "Deployment", "name": "app"}, "nodeLimit": 1});
    let pull = team.pull("app", spec);
    assert_eq!(until_true(&pull, "Stalled")["reason"], "WorkloadNotFound");

    team.deploy("app", &first, 1, json!({}));
    let home = team.until_running("app", &first, 1)[0]["spec"]["nodeName"].text().to_owned();
    until_true(&pull, "Ready");
    // A paused Deployment pulls nothing itself.
    team.kubectl(&["rollout", "pause", "deployment/app"]).unwrap();
    team.kubectl(&["set", "image", "deployment/app", &format!("main={second}")]).unwrap();
    pull.until("the new image", |it| it["status"]["images"] == json!([second]) && it["status"]["ready"] == 1);
    assert!(holders(&second).len() == 1 && has(&home, &second));

    pull.patch(json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    pull.until_gone();
    assert_says(
        &team.stowage(&["pull", &first, "--node-selector", "no=such", "--wait"]).unwrap(),
        &["matches no node"],
    );
}

#[test]
fn every_kind_of_workload_lends_its_images_and_its_nodes() {
    let team = Tenant::new("kinds");
    for (api_version, kind) in
        [("apps/v1", "StatefulSet"), ("apps/v1", "DaemonSet"), ("batch/v1", "CronJob"), ("batch/v1", "Job")]
    {
        let name = kind.to_lowercase();
        let image = sample(&format!("kinds/{name}:1"));
        // The gate keeps the workload's own pods from pulling.
        let mut pod = json!({
            "containers": [{"name": "main", "image": image}],
            "nodeSelector": {"kubernetes.io/hostname": node(3)},
            "schedulingGates": [{"name": "example.com/never"}],
        });
        pod["restartPolicy"] = json!(if api_version == "apps/v1" { "Always" } else { "Never" });
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
        let spec = match kind {
            "CronJob" => json!({"schedule": "0 0 29 2 *", "jobTemplate": {"spec": {"template": template}}}),
            "Job" => json!({"template": template}),
            "DaemonSet" => json!({"selector": {"matchLabels": {"app": name}}, "template": template}),
            _ => json!({"serviceName": name, "selector": {"matchLabels": {"app": name}}, "template": template}),
        };
        team.apply(api_version, kind, &name, spec);
        team.stowage(&["pull", "--for", &format!("{name}/{name}"), "--wait"]).unwrap();
        assert_eq!(holders(&image), [3], "{kind}");
    }
}

#[test]
fn a_typo_does_not_hide_behind_an_image_that_takes_long() {
    local_only!();
    let (team, gate) = (Tenant::new("hiding"), Gate::shut());
    let _labels = [2, 3].map(|number| label(node(number), "hiding", "yes"));
    let (slow, typo) = (gate.sample("hiding/large:1"), reference("hiding/typo:1"));
    let error = team.stowage(&["pull", &slow, &typo, "--node-selector", "hiding=yes", "--wait", "--timeout", "100s"]);
    assert_says(&error.unwrap_err(), &["failed", "ImageNotFound", &typo]);
}

#[test]
fn a_refused_helper_says_what_to_do_and_the_pull_goes_on_once_that_is_done() {
    let (team, image) = (Tenant::new("refusing"), sample("refusing/app:1"));
    team.namespace.patch(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}));
    let quota = create(manifest_of("v1", "ResourceQuota", "refusing", "none", json!({"hard": {"pods": "0"}})));
    quota.until("the quota to count", |quota| quota["status"]["hard"].is_object());
    let pull = team.pull("app", json!({"images": [image], "nodeSelector": {"kubernetes.io/hostname": node(2)}}));
    let stalled = until_true(&pull, "Stalled");
    assert_says(stalled["message"].text(), &["PodRefused", "exceeded quota", "make room"]);
    pull.until_event(&["Warning PodRefused"]);
    drop(quota);
    until_true(&pull, "Ready");
    assert_eq!(holders(&image), [2]);
}

#[test]
fn a_teams_nodes_share_layers_and_show_their_progress() {
    local_only!();
    let (team, registry) = (Tenant::new("team-share"), SlowRegistry::open(Some(2 * MIB)));
    let image = layered(&registry.name("team-share/app:1"), &[8, 8].map(Layer::of));
    let pull = team.pull("app", json!({"images": [image]}));
    pull.until("its bytes", |it| it["status"]["pullingSummary"].text().contains("Mi/"));
    until_true(&pull, "Ready");
    let copies = registry.take_copies(16 * MIB);
    assert!(holders(&image) == [1, 2, 3] && copies < 1.1, "the registry served {copies:.2} copies");
    assert_says(&stowage(&["where", &image]).unwrap(), &["3 of 3 nodes hold"]);
}
