//! The configuration, and scheduled runs without a scanner.

use jiff::Timestamp;

use crate::eraser::collector::Collector;
use crate::eraser::*;
use crate::local_only;

const INTERVAL: i64 = 12;

fn slot_of(job: &Object) -> i64 {
    job.get()["metadata"]["annotations"]["stowage.dev/slot"].text().parse::<Timestamp>().unwrap().as_second()
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn scheduled_runs_keep_their_rhythm_through_a_broken_file_and_a_restart() {
    local_only!();
    let (_tidy, collector) = (tidy_up(), Collector::start());
    complete("schedule-sweep", json!({"remove": ["*"]}));
    let names = ["docker.io/schedule/clean:1", "docker.io/schedule/any:1", "docker.io/schedule/exact:1"];
    let [clean, any, exact] = names.map(|name| sample_at(name, 0));
    complete("schedule-pull", json!({"pull": names}));
    let [_any_list, exact_list] =
        [exclude(NAMESPACE, "any", "docker.io/schedule/any:*"), exclude("kube-system", "exact", &exact)];
    exact_list.patch(json!({"metadata": {"labels": {"eraser.sh/exclude.list": "True"}}, "data": {"more": "a, b"}}));
    exact_list.until_event(&["Warning", "InvalidEntry", "more protects nothing"]);

    write_config("apiVersion: eraser.sh/v1alpha3\nmanager: {nodeFilter: {type: only}}");
    config_map().until_event(&["InvalidConfig", "Nothing is removed", "manager.nodeFilter.type"]);
    let stopped = ends(&start_job("schedule-stopped", json!({"remove": [clean], "retries": 0})), "Failed");
    assert!(stopped["failures"][0]["message"].text().contains("eraser-manager-config is invalid"), "{stopped:#}");

    let manager = json!({
        "runtime": custom_runtime(),
        "otlpEndpoint": collector.endpoint,
        "scheduling": {"repeatInterval": format!("{INTERVAL}s")},
        "imageJob": {"cleanup": {"delayOnSuccess": "1h"}},
    });
    configure(json!({"manager": manager, "components": {"collector": {"enabled": true}}}));
    let first = scheduled_run(1);
    let status = ends(&first, "Completed");
    assert_eq!(whereabouts([&clean, &any, &exact]), ["", "123", "123"]);
    assert!(images_with(&status, "Removed").contains(&clean));
    collector.until_it_holds("remover", "images_removed_run_total", |counts| counts.len() == 3 && !counts.contains(&0));
    let workers = workers_of(&first);
    assert_eq!(workers.len(), 3);
    for pod in workers {
        assert_eq!(pod["spec"]["volumes"][0]["hostPath"]["path"], "/run/custom.sock");
        assert_eq!(pod["metadata"]["labels"]["eraser.sh/type"], "collector");
    }

    write_config("apiVersion: eraser.sh/v1alpha3\nmanager: {scheduling: {repeatInterval: 1d}}");
    config_map().until_event(&["InvalidConfig", "last good", "manager.scheduling.repeatInterval"]);
    restart_manager();
    let later = scheduled_run(runs("imagecollector").len().max(2));
    let gap = slot_of(&later) - slot_of(&first);
    assert!(gap > 0 && gap % INTERVAL == 0, "{gap}");
    ends(&later, "Completed");

    let remover = json!({"remover": {"image": {"repo": "acme.io/remover", "tag": "v9"}}});
    configure(json!({"apiVersion": "eraser.sh/v1alpha2", "manager": {"pullSecrets": ["new"]}, "components": remover}));
    config_map().until_event(&["UnusedFields", "components.remover"]);
    let job = start_job("schedule-after", json!({"remove": [exact], "nodeNames": [node(1)]}));
    assert_eq!(images_with(&ends(&job, "Completed"), "Kept"), [exact]);
    assert_eq!(workers_of(&job)[0]["spec"]["imagePullSecrets"], json!([{"name": "new"}]));
}
