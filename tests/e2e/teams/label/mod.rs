//! The label for pre-pulling, and ImagePulls that follow a workload's pods.

mod alone;

use super::*;
use crate::local_only;
use crate::support::labelled::*;

fn pulls_of(team: &Tenant) -> Vec<Value> {
    list(IMAGE_PULLS, "ImagePull", &team.name, "")
}

/// Starts a rollout, and returns once its first pod's download is reaching all three nodes.
fn begin_shared_rollout(workload: &Workload<'_>, registry: &SlowRegistry, image: &str) {
    registry.take_copies(1);
    registry.trickle_after(2 * MIB);
    workload.set_image(image);
    until_all_pull(&workload.pull(), 3);
}

#[test]
fn a_rollout_costs_one_download_a_typo_is_told_a_rollback_is_warm_and_unlabelling_leaves_nothing() {
    local_only!();
    let (team, registry) = (Tenant::new("labelled"), SlowRegistry::open(Some(8 * MIB)));
    let (old, new) = (sample("labelled/web:1"), runnable(&registry.name("labelled/web:2"), &[Layer::of(16)]));
    let web = team.workload("Deployment", &old, 3, one_at_a_time);
    team.label(Some("true"));
    assert_eq!(web.until_at_rest(&old)["metadata"]["ownerReferences"][0]["uid"], web.object.get()["metadata"]["uid"]);

    begin_shared_rollout(&web, &registry, &new);
    registry.go_on();
    web.until_rolled_out(&new);
    assert_eq!(web.until_at_rest(&new)["status"]["ready"], 3);
    assert_copies(&registry, 17, 0.9..1.1);

    web.set_image(&reference("labelled/web:typo"));
    web.object.until_event(&["Warning ImageNotFound", "web:typo"]);
    web.set_image(&new);
    web.until_rolled_out(&new);
    web.until_at_rest(&new);
    assert_copies(&registry, 17, 0.0..0.01);

    team.label(None);
    eventually("nothing to be left", || {
        let helpers = list("v1", "Pod", &team.name, "labelSelector=app.kubernetes.io/managed-by=stowage");
        pulls_of(&team).is_empty() && jobs_of(&team.name).is_empty() && helpers.is_empty()
    });
}

#[test]
fn a_private_image_rolls_out_under_every_restriction_and_no_helper_comes_before_the_last_pod() {
    local_only!();
    let team = Tenant::new("confined");
    team.namespace.patch(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}));
    let _secret = pull_secret(&team.name, "own", PASSWORD);
    let limits = json!([{"type": "Container", "min": {"cpu": "10m"}, "default": {"cpu": "50m"}}]);
    let _range = create(manifest_of("v1", "LimitRange", &team.name, "range", json!({"limits": limits})));
    let hard = json!({"pods": "3", "requests.cpu": "150m"});
    let quota = create(manifest_of("v1", "ResourceQuota", &team.name, "quota", json!({"hard": hard})));
    quota.until("the quota to count", |it| it["status"]["used"].is_object());
    let [old, new] = ["1", "2"].map(|tag| sample_at(&format!("private.test/confined/web:{tag}"), 0));
    let web = team.workload("Deployment", &old, 2, |spec| {
        one_at_a_time(spec);
        spec["template"]["spec"]["imagePullSecrets"] = json!([{"name": "own"}]);
    });
    web.object.patch(json!({"metadata": {"labels": {PRE_PULL: "true"}}}));
    web.until_at_rest(&old);

    web.set_image(&new);
    let pods = web.until_rolled_out(&new);
    // One helper at a time fits beside the pods, and the others are tried again.
    eventually("every node to have it", || holders(&new).len() == 3);
    let time = |text: &Value| text.text().parse::<jiff::Timestamp>().unwrap();
    let last_pod = pods.iter().map(|pod| time(&pod["metadata"]["creationTimestamp"])).max().unwrap();
    let is_helper = |it: &Value| {
        is_write(it)
            && it["verb"] == "create"
            && it["objectRef"]["resource"] == "pods"
            && it["objectRef"]["namespace"] == "confined"
    };
    let helpers: Vec<_> = manager_requests().into_iter().filter(is_helper).collect();
    assert!(!helpers.is_empty() && helpers.iter().all(|it| time(&it["requestReceivedTimestamp"]) >= last_pod));
}

#[test]
fn a_workloads_own_label_opts_in_at_zero_replicas_and_for_a_cron_job_and_opts_out() {
    let (team, [old, new]) = (Tenant::new("opting"), ["opting/app:1", "opting/app:2"].map(sample));
    let label = |object: &Object, value: &str| object.patch(json!({"metadata": {"labels": {PRE_PULL: value}}}));
    let template = |image: &str| {
        let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": image}]});
        json!({"schedule": "@yearly", "jobTemplate": {"spec": {"template": {"spec": pod}}}})
    };
    let nightly = team.apply("batch/v1", "CronJob", "nightly", template(&old));
    let idle = team.deploy("idle", &old, 0, json!({}));
    label(&team.deploy("out", &old, 1, json!({"nodeSelector": {"no": "node"}})), "false");
    team.label(Some("true"));
    label(&nightly, "true");
    label(&idle, "true");
    let pull = Object::named(IMAGE_PULLS, "ImagePull", &team.name, "cronjob-nightly");
    assert_eq!(until_true(&pull, "Ready")["reason"], "NothingToPull");
    until("two ImagePulls", || {
        let names: Value = pulls_of(&team).iter().map(|it| it["metadata"]["name"].clone()).collect();
        if names == json!(["cronjob-nightly", "deployment-idle"]) { Ok(()) } else { Err(names) }
    });

    nightly.patch(json!({"spec": template(&new)}));
    pull.until("the new image", |it| it["status"]["ready"] == 3);
    assert_eq!((holders(&old).len(), holders(&new).len()), (0, 3));
}
