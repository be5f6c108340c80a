//! Ready, Retry and Rejected.

use std::time::{Duration, Instant};

use crate::local_only;
use crate::support::team::*;
use crate::support::*;

#[test]
fn a_job_waits_for_its_image_and_the_next_is_warmed_behind_it() {
    waits_and_warms("wait");
}

pub fn waits_and_warms(name: &str) {
    local_only!();
    let (gate, team) = (Gate::shut(), Team::new(name, Setup { nodes: &[2, 3], ..Setup::default() }));
    let image = gate.sample(&format!("{name}/first:1"));
    let first = team.submit("first", &image);
    eventually("two helpers", || nodes_of(&first.pods("helper")) == [node(2), node(3)]);
    gate.until_pulls_wait(2);
    assert!(first.until_reason("Pulling").contains("0 of 2 nodes ready"));
    assert_eq!(first.job.get()["spec"]["suspend"], true);
    gate.open();
    assert_eq!(first.until_admitted(), "ImagesPulled");
    assert_eq!(holders(&image), [2, 3]);
    first.until_no_pods();
    let pod = first.until_running().remove(0);
    Object::named("v1", "Pod", name, pod["metadata"]["name"].text()).until_event(&["already present on machine"]);
    first.job.until_event(&["ImagesPulled", "2 of 2 nodes ready"]);

    let next_image = sample(&format!("{name}/next:1"));
    let next = team.submit("next", &next_image);
    next.until_reason("Warmed");
    assert_eq!((holders(&next_image), holds(&next.workload.get(), "QuotaReserved")), (vec![2, 3], false));
    let removal = complete(name, json!({"remove": [image, next_image], "nodeNames": [node(2), node(3)]}));
    assert_eq!(
        (images_with(&removal, "Removed"), holders(&image), holders(&next_image)),
        (vec![], vec![2, 3], vec![2, 3])
    );

    let creations = || {
        let (of_pods, of_jobs) = (format!("create pods {name}-next"), format!("create imagejobs {name}-next"));
        manager_writes().iter().filter(|it| it.starts_with(&of_pods) || it.starts_with(&of_jobs)).count()
    };
    eventually("the jobs to go", || tenant::jobs_of(name).is_empty());
    let before = creations();
    drop(first);
    assert_eq!(next.until_admitted(), "ImagesPresent");
    assert!(before > 0 && creations() == before);
    let is_counted = |line: &str| line.contains(r#"{state="Ready",reason="ImagesPresent"}"#) && !line.ends_with(" 0");
    eventually("the answer to be counted", || manager_page("metrics").lines().any(is_counted));
}

#[test]
fn a_typo_gives_its_quota_back_and_is_rejected_after_the_grace() {
    typo_is_rejected("typo");
}

pub fn typo_is_rejected(name: &str) {
    let team = Team::new(name, Setup { config: json!({"badImageGrace": "35s", "warmAhead": 0}), ..Setup::default() });
    let (good, missing) = (sample(&format!("{name}/good:1")), reference(&format!("{name}/typo:1")));
    let typo = team.submit("typo", &missing);
    typo.workload
        .until("quota", |workload| holds(workload, "QuotaReserved") || workload.condition("Evicted").is_object());
    let next =
        team.submit_with("next", &good, |spec| spec["template"]["spec"]["containers"][0]["command"] = json!(["true"]));
    assert!(typo.until_reason("BadImage").contains(&missing));
    let reported = Instant::now();
    eventually("the eviction", || typo.evictions() > 0);
    assert!(reported.elapsed() < Duration::from_secs(15));
    next.until_running();

    assert!(typo.until_reason("Rejected").contains(&missing));
    assert!(reported.elapsed() > Duration::from_secs(25));
    typo.workload.until("it to stay inactive", |it| it["spec"]["active"] == false && !is_parked(it));
    typo.job.until_event(&["Warning Rejected", &missing, "delete workload"]);
    assert_eq!(typo.evictions(), 1);
    typo.until_no_pods();

    sample_at(&missing, 0);
    typo.workload.delete("Background");
    typo.until_running();
}

#[test]
fn an_image_that_is_pushed_during_the_grace_runs() {
    let team = Team::new("pushed", Setup::default());
    let late = team.submit("late", &reference("pushed/app:1"));
    eventually("the eviction", || late.evictions() > 0);
    sample("pushed/app:1");
    late.until_running();
}

#[test]
fn an_outage_rejects_nothing_and_a_malformed_name_is_rejected_at_once() {
    local_only!();
    let config = json!({"timeout": "8s", "onTimeout": "Retry", "maxRetries": 1, "badImageGrace": "0s", "warmAhead": 0});
    let team = Team::new("outage", Setup { config, ..Setup::default() });
    let malformed = team.submit("malformed", "Acme/App:*");
    malformed.job.until_event(&["Warning MalformedImage", "Acme/App:*"]);
    malformed.workload.until("deactivation", |workload| workload["spec"]["active"] == false);
    let task = team.submit("outage", &format!("{}/app:1", Gate::DOWN));
    assert_eq!((task.until_admitted(), task.evictions()), ("Timeout".to_owned(), 1));
    task.job.until_event(&["Warning Timeout", node(2), Gate::DOWN]);
}

#[test]
fn with_no_nodes_or_too_many_a_job_is_admitted_and_told_why() {
    let nowhere = Team::new("nowhere", Setup { nodes: &[], ..Setup::default() });
    assert_eq!(nowhere.submit("nowhere", "any:1").until_admitted(), "NoCandidates");

    let wide = Team::new(
        "wide",
        Setup { config: json!({"warmNodes": 2, "warmAhead": 0}), nodes: &[1, 2, 3], quota: 2, held: true },
    );
    let image = sample("wide/app:1");
    let task = wide.submit("wide", &image);
    assert!(task.until_reason("TooManyCandidates").contains("Warm on 2 of 3 candidates"));
    task.until_state("Ready");
    assert_eq!(holders(&image).len(), 2);
    task.let_through();
    task.until_running();
    let opted_out = wide.submit_with("out", "Not An Image", |spec| {
        spec["template"]["metadata"] = json!({"annotations": {"stowage.dev/warm": "false"}})
    });
    opted_out.until_reason("NothingToPull");
}

#[test]
fn losing_quota_never_leaves_a_stale_ready() {
    no_stale_ready("stale");
}

pub fn no_stale_ready(name: &str) {
    local_only!();
    let (gate, team) =
        (Gate::shut(), Team::new(name, Setup { config: json!({"warmAhead": 0}), held: true, ..Setup::default() }));
    let _class = create(
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": 100}),
    );
    let low = team.submit("low", &gate.sample(&format!("{name}/low:1")));
    low.answer_other("Pending", "not Stowage's to change");
    gate.until_pulls_wait(1);

    let high = team.submit_with("high", &sample(&format!("{name}/high:1")), |spec| {
        spec["template"]["spec"]["priorityClassName"] = json!(name)
    });
    low.workload.until("preemption", |workload| workload.condition("Evicted")["reason"] == "Preempted");
    low.until_no_pods();
    gate.open();
    high.until_state("Ready");
    assert_eq!(low.entry(&low.workload.get(), "")["state"], "Pending");

    team.queue.patch(json!({"spec": {"stopPolicy": "Hold"}}));
    assert!(!holds(&high.until_state("Pending"), "QuotaReserved"));
    // The Workload must be gone before the queue reopens, or Kueue 0.12 may reserve quota for it and never free it.
    high.job.delete("Background");
    high.workload.delete("Background");
    high.workload.until_gone();
    team.queue.patch(json!({"spec": {"stopPolicy": "None"}}));
    let workload = low.until_state("Ready");
    assert_eq!(
        (low.entry(&workload, "-other")["state"].text(), low.entry(&workload, "-other")["message"].text()),
        ("Pending", "not Stowage's to change")
    );
    let ours =
        workload["metadata"]["managedFields"].items().iter().find(|entry| entry["manager"] == "stowage").unwrap();
    assert!(ours["subresource"] == "status" && !ours.to_string().contains("-other"), "{ours}");
    low.let_through();
    low.until_running();
}
