//! Tests that stop the manager, change nodes, or replace Kueue.

use super::{placeholders, verdicts};
use crate::support::stand_in::{BETA1, BETA2, is_real, reinstall, version};
use crate::support::team::*;
use crate::support::*;
use crate::{local_only, skip_unless};

#[test]
fn pods_go_with_their_job_while_the_manager_is_down_and_a_pull_resumes_after() {
    local_only!();
    let (gate, pulling, placing) = (
        Gate::shut(),
        Team::new("down", Setup { quota: 2, ..Setup::default() }),
        Team::new("down-placing", placeholders::setup(&[3], true)),
    );
    let [doomed, resumed] =
        ["doomed", "resumed"].map(|name| pulling.submit(name, &gate.sample(&format!("down/{name}:1"))));
    let placed = placing.submit("placed", &sample("down/placed:1"));
    placed.until_state("Ready");
    gate.until_pulls_wait(2);
    assert_eq!((doomed.pods("helper").len(), placed.pods("placeholder").len()), (1, 1));

    let stopped = stop_manager();
    for task in [&doomed, &placed] {
        task.job.delete("Background");
    }
    gate.open();
    doomed.until_no_pods();
    placed.until_no_pods();
    drop(stopped);
    resumed.until_running();
    resumed.until_no_pods();
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_node_that_is_not_ready_or_vanishes_holds_nothing_up() {
    let team = Team::new("vanish", Setup::default());
    let fake = |name: &str| {
        create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"vanish": "yes"}}}))
    };
    let (_unready, silent) = (fake("vanish-unready"), fake("vanish-silent"));
    let now = format!("{:.0}", jiff::Timestamp::now());
    silent
        .try_patch(
            "/status",
            &json!({"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now}]}}),
        )
        .unwrap();
    silent.until("its taint to go", |node| node["spec"]["taints"].is_null());
    let task = team.submit("vanish", &sample("vanish/app:1"));
    task.workload.until("one node", |workload| {
        workload.condition(IMAGES_READY)["message"].text().contains("1 of 2 nodes ready")
    });
    drop(silent);
    task.until_running();
    task.until_no_pods();
}

#[test]
fn kueue_can_go_and_come_back_as_v1beta1_with_no_restart() {
    skip_unless!(!is_real(), "the real Kueue is taken as given");
    let manager = manager_pods()[0]["status"]["containerStatuses"][0]["containerID"].take();
    reinstall(BETA1, || {
        // Absent CRDs protect nothing, and stop nothing.
        complete("no-kueue", json!({"remove": ["none"], "nodeNames": [node(1)]}));
    });
    let _undo = undo(|| reinstall(BETA2, || ()));
    kubectl(&["apply", "--dry-run=server", "-f", "config/samples/admissioncheck.yaml"]);
    let stand_in = create(check("defaults", "example.com/other", None));
    assert_eq!(stand_in.get()["spec"]["retryDelayMinutes"], 15);
    assert!(
        try_create(&check("pattern", "example.com/other", Some("Not_A_Name"))).err().unwrap().contains("should match")
    );
    std::thread::scope(|scope| {
        scope.spawn(|| verdicts::waits_and_warms("old-wait"));
        scope.spawn(|| verdicts::typo_is_rejected("old-typo"));
        scope.spawn(|| verdicts::no_stale_ready("old-stale"));
    });
    assert_eq!(manager_pods()[0]["status"]["containerStatuses"][0]["containerID"], manager);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_stale_cache_is_reported_and_holds_a_workload_only_until_the_timeout() {
    const STALE: &str = r#"stowage_cache_stale{resource="namespaces"} 1"#;
    let team = Team::new("stale", Setup { config: json!({"timeout": "5s", "onTimeout": "Retry"}), ..Setup::default() });
    let check = Object::named(version(), "AdmissionCheck", "", "stale");
    let role = || Object::named("rbac.authorization.k8s.io/v1", "ClusterRole", "", "stowage-kueue");
    // As Helm, so that a later upgrade does not find the field in other hands.
    let set_rules = move |rules: Value| {
        let path = format!("{}?fieldManager=helm", role().path);
        request("PATCH", &path, "application/merge-patch+json", &json!({"rules": rules})).unwrap();
    };
    let rules = role().get()["rules"].take();
    set_rules(serde_json::from_str(&rules.to_string().replace("namespaces", "endpoints")).unwrap());
    let restore = undo(move || set_rules(rules));
    // A watch that is open outlives its permission.
    restart_manager();

    let image = sample("stale/app:1");
    let removal = start_job("stale-remove", json!({"remove": [image], "nodeNames": [node(1)], "retries": 0}));
    let task = team.submit("task", &image);
    assert_eq!(task.until_admitted(), "CacheStale");
    task.job.until_event(&["Warning CacheStale", "namespaces"]);
    let stale = check.until("the condition", |check| check.condition("CachesSynced")["reason"] == "CacheStale");
    assert!(holds(&stale, "Active") && manager_page("metrics").contains(STALE));
    removal.until("removal to be refused", |job| job["status"].to_string().contains("cannot read namespaces"));

    drop(restore);
    check.until("the cache to recover", |check| check.condition("CachesSynced")["reason"] == "CachesCurrent");
    assert!(!manager_page("metrics").contains(STALE));
}
