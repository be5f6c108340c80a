//! Runs the commands of the migration page, as they are written there.

use crate::eraser::*;

const PAGE: &str = include_str!("../../../../docs/migrating-from-eraser.md");

/// `ERASER_CHART` names Eraser's real chart; `STOWAGE_UPSTREAM` puts its real CRDs into our stand-in.
fn erasers_chart(scratch: &str) -> String {
    let chart = format!("{scratch}/eraser");
    run("cp", &["-r", &std::env::var("ERASER_CHART").unwrap_or("tests/fixtures/eraser/chart".into()), &chart]);
    if let (Ok(upstream), Err(_)) = (std::env::var("STOWAGE_UPSTREAM"), std::env::var("ERASER_CHART")) {
        let read = |plural| std::fs::read_to_string(format!("{upstream}/eraser/eraser.sh_{plural}.yaml")).unwrap();
        let crds = ["imagejobs", "imagelists"].map(read).join("\n---\n");
        std::fs::write(format!("{chart}/templates/crds.yaml"), crds).unwrap();
    }
    chart
}

fn erasers_job(name: &str, status: Value) -> Object {
    let metadata = json!({"name": name, "labels": {"eraser.sh/job-owner": "imagecollector"}});
    let job = create(json!({"apiVersion": "eraser.sh/v1", "kind": "ImageJob", "metadata": metadata}));
    job.try_patch("/status", &json!({"status": status})).unwrap();
    job
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn the_migration_page_loses_nothing() {
    let [listed, excluded, unlisted] = ["migrate/listed:1", "migrate/excluded:1", "migrate/unlisted:1"].map(sample);
    complete("migrate-pull", json!({"pull": [listed, excluded, unlisted]}));
    let values = run("helm", &["get", "values", "stowage", "-n", NAMESPACE, "-o", "json"]);
    let image = serde_json::from_str::<Value>(&values).unwrap()["image"].take();
    let _restore = undo(move || {
        attempt("helm", &["upgrade", "--install", "stowage", CHART, "-n", NAMESPACE, "-f", "-"], &values).unwrap();
        until_manager_settles();
    });
    run("helm", &["uninstall", "stowage", "-n", NAMESPACE, "--wait=hookOnly"]);
    eventually("the manager to go", || manager_pods().is_empty());
    kubectl(&["delete", "crd", "imagejobs.eraser.sh", "imagelists.eraser.sh"]);

    let scratch = tempfile::tempdir().unwrap();
    let scratch = scratch.path().to_str().unwrap();
    let manager = json!({"scheduling": {"repeatInterval": "7h", "beginImmediately": false}});
    let values = json!({"runtimeConfig": {"manager": manager, "components": {"scanner": {"enabled": false}}}});
    // Not by server-side apply, as Helm 3 installed it.
    let install = ["install", "eraser", &erasers_chart(scratch), "-n", NAMESPACE, "--server-side=false", "-f", "-"];
    attempt("helm", &install, &values.to_string()).unwrap();
    kubectl(&["wait", "--for=condition=Established", "crd/imagejobs.eraser.sh", "crd/imagelists.eraser.sh"]);
    let (list, exclusion) = (image_list("imagelist", json!([listed, excluded])), exclude(NAMESPACE, "old", &excluded));
    let result = json!({"timestamp": "2025-01-01T00:00:00Z", "success": 1, "failed": 2, "skipped": 0});
    list.try_patch("/status", &json!({"status": result})).unwrap();
    let status = |phase| json!({"phase": phase, "desired": 3, "succeeded": 0, "failed": 0, "skipped": 0});
    let (finished, cut_short) =
        (erasers_job("finished", status("Failed")), erasers_job("cut-short", status("Running")));
    let config = config_map().get();

    let commands = PAGE.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let (repository, tag) = (image["repository"].text(), image["tag"].text());
    let chart = std::fs::canonicalize(CHART).unwrap();
    let setting = format!("cd {scratch}; NS={NAMESPACE} CHART={} REPOSITORY={repository} TAG={tag}", chart.display());
    run("bash", &["-euo", "pipefail", "-c", &format!("{setting}\n{commands}")]);
    until_manager_settles();

    assert_eq!(result_of(&list), [3, 0, 0]);
    assert_eq!(ends(&cut_short, "Completed")["mode"], "DryRun");
    assert_eq!(whereabouts([&listed, &excluded, &unlisted]), ["", "123", "123"]);
    assert_eq!(finished.get()["status"], status("Failed"));
    for object in [&list, &exclusion, &finished] {
        assert_eq!(object.get()["metadata"]["uid"], object.uid);
    }
    let read = |map: &Value| serde_saphyr::from_str::<Value>(map["data"][FILE].text()).unwrap();
    let mut expected = read(&config);
    expected["fromHelmValues"] = json!(true);
    assert_eq!(read(&config_map().get()), expected);
    config_map().until_event(&["ConfigLoaded", "every 7h"]);
    assert!(!run("helm", &["list", "-q", "-n", NAMESPACE]).contains("eraser"));
    assert!(!kubectl(&["get", "deployments,clusterroles", "-n", NAMESPACE, "-o", "name"]).contains("/eraser-"));
}
