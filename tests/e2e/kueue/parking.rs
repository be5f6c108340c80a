//! A workload that cannot run keeps no other from its quota, or from warming.

use crate::support::team::*;
use crate::support::*;

fn a_typo_of_high_priority_lets_a_good_job_run(name: &str, strategy: &str) {
    let team = Team::new(name, Setup { config: json!({"warmAhead": 0}), ..Setup::default() });
    team.queue.patch(json!({"spec": {"queueingStrategy": strategy}}));
    let _class = create(
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": 100}),
    );
    let good = team.submit("good", &sample(&format!("{name}/good:1")));
    good.until_running();

    let typo = team.submit_with("typo", &reference(&format!("{name}/typo:1")), |spec| {
        spec["template"]["spec"]["priorityClassName"] = json!(name);
    });
    typo.workload.until("it to be parked", is_parked);
    good.workload.until("its quota again", |it| holds(it, "Admitted"));
    good.until_running();

    // Each try of the image is a job of its own.
    let mut tries = std::collections::BTreeSet::new();
    eventually("two more tries", || {
        tries.extend(tenant::jobs_of(name).iter().map(|job| job["metadata"]["uid"].to_string()));
        tries.len() > 2
    });
    assert!(good.evictions() == 1 && holds(&good.workload.get(), "Admitted") && is_parked(&typo.workload.get()));
}

#[test]
fn under_strict_fifo_a_typo_preempts_once() {
    a_typo_of_high_priority_lets_a_good_job_run("strict-fifo", "StrictFIFO");
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn under_best_effort_fifo_a_typo_preempts_once() {
    a_typo_of_high_priority_lets_a_good_job_run("best-effort", "BestEffortFIFO");
}

#[test]
fn a_job_that_its_queue_could_never_admit_takes_no_turn_at_warming() {
    let team = Team::new("hopeless", Setup::default());
    let [running, huge, next] = ["running", "huge", "next"].map(|name| sample(&format!("hopeless/{name}:1")));
    let first = team.submit("running", &running);
    first.until_admitted();
    let _huge = team.submit_with("huge", &huge, |spec| spec["parallelism"] = json!(500));
    team.submit("next", &next).until_reason("Warmed");
    assert!(holders(&huge).is_empty());
}

#[test]
fn the_manager_can_change_nothing_else_of_a_workload() {
    let team = Team::new("confined", Setup { config: json!({"warmAhead": 0}), quota: 0, ..Setup::default() });
    let task = team.submit("task", "any:1");
    let patch = |patch: Value| {
        let (runtime, client) = connection();
        let request = http::Request::patch(format!("{}?dryRun=All", task.workload.path))
            .header("content-type", "application/merge-patch+json")
            .header("impersonate-user", ACCOUNT);
        let reply = runtime.block_on(client.request_text(request.body(patch.to_string().into()).unwrap()));
        reply.err().map_or(String::new(), |error| error.to_string())
    };
    assert_eq!(patch(json!({"metadata": {"annotations": {PARKED: "now"}}, "spec": {"active": false}})), "");
    for change in [
        json!({"spec": {"active": false, "queueName": "other"}}),
        json!({"spec": {"active": false}, "metadata": {"labels": {"a": "b"}}}),
        json!({"spec": {"active": false}, "metadata": {"annotations": {"a": "b"}}}),
    ] {
        assert!(patch(change.clone()).contains("only spec.active and its own annotation"), "{change}");
    }
    task.workload.patch(json!({"spec": {"active": false}}));
    assert!(patch(json!({"spec": {"active": true}})).contains("only a workload that it has parked"));
}
