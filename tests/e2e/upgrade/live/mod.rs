//! A real upgrade, in the middle of every kind of work. `make test-upgrade` installs the previous release, and runs this.

mod history;
mod image_pulls;
mod parked;
mod policies;
mod running_jobs;
mod schedule;

use jiff::Timestamp;

use self::history::History;
use self::image_pulls::{FinishedPull, RunningPull, StalledPull};
use self::parked::{LateImage, Typo};
use self::policies::{Pins, Policy};
use self::running_jobs::{KubeletJob, WorkerJob};
use self::schedule::Schedule;
use super::capture;
use crate::local_only;
use crate::support::tenant::Tenant;
use crate::support::*;

const ARCHIVE: &str = "dist/stowage-image.tar";

#[test]
#[ignore = "it needs the previous release: run by `make test-upgrade`"]
fn all_work_carries_on() {
    local_only!();
    let schedule = Schedule::start();
    let history = History::make();
    let policy = Policy::warm();
    let pins = Pins::set();
    let team = Tenant::new("shop");
    let finished_pull = FinishedPull::make(&team);
    // A node runs one helper at a time. So what fails again and again has the first node, and what hangs has the others.
    let typo = Typo::park();
    let late_image = LateImage::park();
    let stalled_pull = StalledPull::make(&team);
    let running_pull = RunningPull::slow_down(&team);
    let worker_job = WorkerJob::stall();
    let kubelet_job = KubeletJob::stall();
    let inventories = nodes().iter().map(|node| inventory(node).get()["status"].take()).collect::<Vec<_>>();
    if std::env::var_os("UPDATE").is_some() {
        capture::write_fixtures(&env("CLUSTER_CHART"));
    }

    let upgraded = upgrade();

    worker_job.completes();
    kubelet_job.completes();
    running_pull.completes();
    stalled_pull.recovers();
    late_image.resumes();
    typo.keeps_its_deadline(upgraded);
    finished_pull.stands();
    policy.carries_on();
    history.is_kept(&inventories);
    pins.stay_until_their_policy_goes();
    schedule.keeps_its_slot();
    super::stored::assert_the_previous_samples_apply();
}

/// Upgrades to the working tree's chart and image, and returns the time at which that began.
fn upgrade() -> Timestamp {
    let (started, old) = (Timestamp::now(), manager_pods().remove(0));
    // The annotation replaces the manager even just after a release, when the working tree builds the same image.
    let values = ["--reuse-values", "--set-string", "podAnnotations.upgraded=yes"];
    run("env", &[&["-u", "CLUSTER_CHART", CLUSTER, "install", ARCHIVE], &values[..]].concat());
    until_manager_settles();

    let new = manager_pods().remove(0);
    assert_ne!(new["metadata"]["uid"], old["metadata"]["uid"]);
    let (old, new) = (&old["spec"]["containers"][0], &new["spec"]["containers"][0]);
    let is_same_build = std::fs::read(ARCHIVE).unwrap() == std::fs::read(env("TEST_IMAGE")).unwrap();
    assert_eq!(new["image"] == old["image"], is_same_build, "from {} to {}", old["image"], new["image"]);
    assert!(new["args"].items().contains(&json!("--max-nodes=100")), "a value was lost: {}", new["args"]);
    barrier();
    started
}

fn inventory(node: &str) -> Object {
    Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node)
}

/// The nodes whose tasks a job of the previous release has stored at this step.
fn nodes_at_step<'a>(job: &'a Value, step: &str) -> Vec<&'a str> {
    let tasks = job["status"]["progress"]["flights"].items().iter();
    tasks.filter(|task| task["step"] == step).map(|task| task["node"].text()).collect()
}

/// How many objects both releases have created, of a resource such as `pods`, with names that start in this way.
fn creations(resource: &str, prefix: &str) -> usize {
    manager_writes().iter().filter(|write| write.starts_with(&format!("create {resource} {prefix}"))).count()
}
