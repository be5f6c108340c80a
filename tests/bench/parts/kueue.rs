//! How long quota is held before pods run, in a real Kueue's queues with and without the check.

use std::cell::RefCell;
use std::time::Instant;

use crate::figures::Goal::{AtLeast, AtMost};
use crate::figures::{Page, Series, alternate, rounds};
use crate::runtime::Runtimes;
use crate::support::stand_in::version;
use crate::support::team::{IMAGES_READY, Setup, Team, holds};
use crate::support::tenant::jobs_of;
use crate::support::*;
use crate::timing::{Watch, new_name, runs, seconds};

/// One with the check, and one without.
fn teams(name: &str) -> [Team; 2] {
    let setup = Setup { nodes: &[1, 2, 3], quota: 3, ..Setup::default() };
    let teams = ["checked", "alone"].map(|kind| Team::new(&format!("{name}-{kind}"), setup.clone()));
    teams[1].queue.patch(json!({"spec": {"admissionChecks": null, "admissionChecksStrategy": null}}));
    teams
}

/// When a Job's workload got its quota, and how it stood then.
fn reserved(workloads: &Watch, job: &Object) -> (Instant, Value) {
    workloads.until(|it| it["metadata"]["ownerReferences"][0]["uid"] == job.uid.as_str() && holds(it, "QuotaReserved"))
}

/// A new name, so that neither Stowage nor a Node's status remembers the image from the last run.
fn retag(image: &str) -> String {
    let name = format!("{}:{}", image.rsplit_once(':').unwrap().0, new_name("run"));
    let [from, to] =
        [image, &name].map(|it| format!("docker://{}", it.replace(&env("CLUSTER_REGISTRY"), OPEN_REGISTRY)));
    run("skopeo", &["--insecure-policy", "copy", "--src-tls-verify=false", "--dest-tls-verify=false", &from, &to]);
    name
}

#[test]
fn queued_behind_another() {
    let (mut page, runtimes) = (Page::new("kueue-queued"), Runtimes::connect());
    let ([checked, alone], large) = (teams("queued"), sample_at(&reference("trainer:1"), 1024));
    let _slots = [&checked, &alone].map(|team| [1, 2, 3].map(|number| team.give_slot(number)));
    let warming = RefCell::new(Series::default());
    let run = |team: &Team| {
        let (image, name) = (retag(&large), new_name("next"));
        let ahead = team.submit(&new_name("ahead"), &runtimes.resident);
        ahead.until_running();
        let workloads = Watch::open(version(), "Workload", &team.name, "");
        let pods = Watch::open("v1", "Pod", &team.name, &format!("labelSelector=batch.kubernetes.io/job-name={name}"));
        let next = team.submit_with(&name, &image, |spec| {
            spec["parallelism"] = json!(3);
            spec["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {team.slot(): "1"}});
        });
        if team.name == checked.name {
            let warmed = || drop(workloads.until(|it| it.condition(IMAGES_READY)["reason"] == "Warmed"));
            warming.borrow_mut().0.push(seconds(warmed));
            next.until_no_pods();
        }
        drop(ahead);
        let since = reserved(&workloads, &next.job).0;
        let time = (pods.until_pods(3, runs) - since).as_secs_f64();
        drop(next);
        runtimes.wipe(&[image]);
        time
    };
    let [with, without] = alternate(rounds(), [&|| run(&checked), &|| run(&alone)]);
    page.table(&["a 1 GiB image for 3 pods", "seconds"]);
    page.row("quota reserved to pods running, with Stowage", &with);
    page.row("the same, Kueue alone", &without);
    page.row("warming, while the Job ahead runs", warming.borrow());
    page.goals(&[("Kueue alone over Stowage", without.median() / with.median(), AtLeast(10.0))]);
}

#[test]
fn already_there() {
    let (mut page, runtimes) = (Page::new("kueue-present"), Runtimes::connect());
    let ([checked, alone], image) = (teams("present"), sample("present:1"));
    runtimes.pull(std::slice::from_ref(&image), 1);
    for node in nodes() {
        node_object(node)
            .until("its status to list the image", |it| it["status"]["images"].to_string().contains(&image));
    }
    let run = |team: &Team| {
        runtimes.wipe(&[]);
        let workloads = Watch::open(version(), "Workload", &team.name, "");
        let task = team.submit(&new_name("job"), &image);
        let (since, workload) = reserved(&workloads, &task.job);
        let admitted = if holds(&workload, "Admitted") { since } else { workloads.until(|it| holds(it, "Admitted")).0 };
        assert_eq!(task.until_admitted(), if team.name == checked.name { "ImagesPresent" } else { "" });
        task.until_running();
        (admitted - since).as_secs_f64() * 1000.0
    };
    let [with, without] = alternate(3 * rounds(), [&|| run(&checked), &|| run(&alone)]);
    page.table(&["an image that the Nodes list", "milliseconds"]);
    page.row("quota reserved to admitted, with Stowage", format!("{with:.0}"));
    page.row("the same, Kueue alone", format!("{without:.0}"));
    page.goals(&[("milliseconds more", with.median() - without.median(), AtMost(100.0))]);
}

#[test]
fn gang() {
    let (mut page, runtimes, registry) = (Page::new("kueue-gang"), Runtimes::connect(), SlowRegistry::open(None));
    let ([checked, alone], copies) = (teams("gang"), RefCell::new(Series::default()));
    let _slots = [&checked, &alone].map(|team| [1, 2, 3].map(|number| team.give_slot(number)));
    let run = |team: &Team| {
        let (name, is_checked) = (new_name("gang"), team.name == checked.name);
        let image = sample_at(&registry.name(&format!("gang:{name}")), 128);
        if !is_checked {
            runtimes.pull(std::slice::from_ref(&image), 1);
        }
        registry.take_copies(1);
        let ahead = team.submit(&new_name("ahead"), &runtimes.resident);
        ahead.until_running();
        let workloads = Watch::open(version(), "Workload", &team.name, "");
        let pods = Watch::open("v1", "Pod", &team.name, &format!("labelSelector=batch.kubernetes.io/job-name={name}"));
        let gang = team.submit_with(&name, &image, |spec| {
            spec["parallelism"] = json!(3);
            spec["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {team.slot(): "1"}});
        });
        if is_checked {
            gang.until_reason("Warmed");
            copies.borrow_mut().0.push(registry.take_copies(128 * MIB));
        }
        eventually("the warming to be tidied away", || jobs_of(&team.name).is_empty());
        gang.until_no_pods();
        drop(ahead);
        let since = reserved(&workloads, &gang.job).0;
        let time = (pods.until_pods(3, runs) - since).as_secs_f64();
        drop(gang);
        runtimes.wipe(&[image]);
        time
    };
    let [with, without] = alternate(3 * rounds(), [&|| run(&checked), &|| run(&alone)]);
    page.table(&["a gang of 3 pods, with an image of 128 MiB", "seconds from quota to running"]);
    page.row("warmed by Stowage", &with);
    page.row("Kueue alone, on nodes that have the image", &without);
    page.goals(&[
        ("seconds more", with.median() - without.median(), AtMost(0.5)),
        ("copies served, the most in any run", copies.borrow().range().1, AtMost(1.1)),
    ]);
}

#[test]
fn typo() {
    let (mut page, image) = (Page::new("kueue-typo"), sample("typo/good:1"));
    let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 100});
    let _class = create(class);
    let run = |strategy: &str| {
        let team = Team::new(&new_name("typo"), Setup { nodes: &[1, 2, 3], ..Setup::default() });
        team.queue.patch(json!({"spec": {"queueingStrategy": strategy}}));
        let pods = Watch::open("v1", "Pod", &team.name, "labelSelector=batch.kubernetes.io/job-name=good");
        let started = Instant::now();
        let high = |spec: &mut Value| spec["template"]["spec"]["priorityClassName"] = json!("high");
        let typo = team.submit_with("typo", &reference("typo/typo:1"), high);
        typo.workload.until("its quota", |it| holds(it, "QuotaReserved"));
        let _good = team.submit("good", &image);
        (pods.until_pods(1, runs) - started).as_secs_f64()
    };
    let [strict, best_effort] = alternate(rounds(), [&|| run("StrictFIFO"), &|| run("BestEffortFIFO")]);
    page.table(&["a typo of high priority takes the quota", "seconds until the next Job runs"]);
    page.row("`StrictFIFO`", &strict);
    page.row("`BestEffortFIFO`", &best_effort);
    page.goals(&[("seconds, the most in any run", strict.range().1.max(best_effort.range().1), AtMost(30.0))]);
}
