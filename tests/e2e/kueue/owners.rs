//! Pods, pod groups, Deployments and StatefulSets. Each test follows the advice that it is given.

use crate::support::team::*;
use crate::support::tenant::jobs_of;
use crate::support::*;

fn team(name: &str, grace: &str) -> Team {
    Team::new(name, Setup { config: json!({"badImageGrace": grace}), quota: 3, ..Setup::default() })
}

/// The team's own pods, as opposed to helpers.
fn pods(team: &Team) -> Vec<Value> {
    list("v1", "Pod", &team.name, "labelSelector=!stowage.dev/role")
}

#[track_caller]
fn until_running(team: &Team, count: usize) -> Vec<Value> {
    until("the pods to run", || {
        let pods = pods(team);
        let running = pods.iter().filter(|pod| pod["status"]["phase"] == "Running").count();
        if running == count && pods.len() == count { Ok(pods) } else { Err(json!(team.workloads())) }
    })
}

/// Waits until this many workloads are parked and have given their quota back. Returns the message of one.
#[track_caller]
fn until_parked(team: &Team, count: usize) -> String {
    until("the workloads to be parked", || {
        let workloads = team.workloads();
        let parked: Vec<_> = workloads.iter().filter(|it| is_parked(it) && !holds(it, "QuotaReserved")).collect();
        if parked.len() != count {
            return Err(json!(workloads));
        }
        Ok(parked[0].condition(IMAGES_READY)["message"].text().to_owned())
    })
}

fn set_image(team: &Team, object: &str, image: &str) {
    kubectl(&["-n", &team.name, "set", "image", object, &format!("main={image}")]);
}

#[test]
fn a_group_with_a_typo_in_its_second_pod_is_not_admitted_until_that_is_corrected() {
    let (team, good, typo) = (team("group", "10m"), sample("group/app:1"), reference("group/app:typo"));
    let _pods = [("first", &good), ("second", &typo)].map(|(name, image)| {
        team.submit_pod(name, image, |metadata| {
            metadata["labels"]["kueue.x-k8s.io/pod-group-name"] = json!("group");
            metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"] = json!("2");
        })
    });
    let advice = until_parked(&team, 1);
    assert!(advice.contains(&typo) && advice.contains("kubectl set image"), "{advice}");
    assert_eq!(nodes_of(&pods(&team)), ["", ""]);
    set_image(&team, "pod/second", &good);
    until_running(&team, 2);
}

#[test]
fn a_rejected_pod_survives_the_advice_and_runs() {
    let (team, image) = (team("lone", "0s"), reference("lone/app:1"));
    let task = team.task_of(team.submit_pod("lone", &image, |_| {}));
    let advice = task.until_reason("Rejected");
    task.workload.until("it to stay inactive", |it| it["spec"]["active"] == false && !is_parked(it));
    sample("lone/app:1");
    run("sh", &["-c", advice.split_once("run: ").unwrap().1]);
    assert_eq!(until_running(&team, 1)[0]["metadata"]["uid"], task.job.uid);
}

#[test]
fn a_pod_that_opts_out_is_admitted_unchecked() {
    let team = team("opting", "10m");
    let opt_out = |metadata: &mut Value| metadata["annotations"]["stowage.dev/warm"] = json!("false");
    let task = team.task_of(team.submit_pod("out", &reference("opting/typo:1"), opt_out));
    assert_eq!(task.until_admitted(), "NothingToPull");
}

#[test]
fn a_deployment_whose_image_is_pushed_after_the_grace_starts_by_itself() {
    let (team, image) = (team("serving", "0s"), reference("serving/app:1"));
    let _deployment = team.serve("Deployment", "web", &image, json!({"replicas": 3}));
    let advice = until_parked(&team, 3);
    assert!(advice.contains("resumes by itself") && !advice.contains("rejected"), "{advice}");
    let running = jobs_of("serving").iter().filter(|job| job["status"]["phase"] == "Running").count();
    assert!(running <= 1, "the replicas have {running} pulls");
    sample("serving/app:1");
    until_running(&team, 3);
}

#[test]
fn a_stateful_set_whose_tag_is_corrected_starts_by_itself() {
    let (team, good) = (team("stateful", "0s"), sample("stateful/app:1"));
    let _set = team.serve("StatefulSet", "db", &reference("stateful/app:typo"), json!({"replicas": 1}));
    let advice = until_parked(&team, 1);
    assert!(advice.contains("correct it in the StatefulSet"), "{advice}");
    set_image(&team, "statefulset/db", &good);
    until_running(&team, 1);
}
