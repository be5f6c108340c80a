//! A real upgrade, in the middle of every kind of work. `make test-upgrade` installs the previous release, and runs this.

use jiff::{SignedDuration, Timestamp};

use super::capture;
use crate::eraser::{runs, scheduled_run};
use crate::local_only;
use crate::support::team::{IMAGES_READY, Setup, Task, Team, is_parked};
use crate::support::*;

/// Long enough to outlast the rest of the setup, and the upgrade.
const GRACE: SignedDuration = SignedDuration::from_secs(75);

#[test]
#[ignore = "it needs the previous release: run by `make test-upgrade`"]
fn all_work_carries_on() {
    local_only!();
    let schedule = Schedule::start();
    let bad_image = BadImage::submit();
    let history = History::make();
    let policy = Policy::roll_out();
    let running = RunningJob::stall();
    let inventories = nodes().iter().map(|node| inventory(node).get()["status"].take()).collect::<Vec<_>>();
    if std::env::var_os("UPDATE").is_some() {
        capture::write_fixtures(&env("CLUSTER_CHART"));
    }

    let upgraded = upgrade();

    running.completes();
    policy.carries_on();
    history.is_kept(&inventories);
    bad_image.keeps_its_deadline(upgraded);
    schedule.keeps_its_slot();
    super::stored::assert_the_previous_samples_apply();
}

/// Upgrades to the working tree's chart and image, and returns the time at which that began.
fn upgrade() -> Timestamp {
    let image = || manager_pods()[0]["spec"]["containers"][0]["image"].take();
    let (started, old_image) = (Timestamp::now(), image());
    run("env", &["-u", "CLUSTER_CHART", CLUSTER, "install", "dist/stowage-image.tar", "--reuse-values"]);
    until_manager_settles();
    assert_ne!(image(), old_image);
    let arguments = manager_pods()[0]["spec"]["containers"][0]["args"].take();
    assert!(arguments.items().contains(&json!("--max-nodes=100")), "a value was lost: {arguments}");
    barrier();
    started
}

fn inventory(node: &str) -> Object {
    Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node)
}

/// Eraser's configuration, after its first scheduled run.
struct Schedule {
    state: Value,
}

impl Schedule {
    fn start() -> Self {
        let config = json!({
            "manager": {"scheduling": {"repeatInterval": "24h"}, "imageJob": {"cleanup": {"delayOnSuccess": "1h"}}},
            "components": {"collector": {"enabled": true}, "scanner": {"enabled": false}},
        });
        let values = json!({"maxNodes": 100, "runtimeConfig": config});
        let arguments = ["upgrade", "stowage", &env("CLUSTER_CHART"), "-n", NAMESPACE, "--reuse-values", "-f", "-"];
        attempt("helm", &arguments, &values.to_string()).unwrap();
        until_manager_settles();
        ends(&scheduled_run(1), "Completed");
        eventually("the slot to be recorded", || !Self::state()["lastSlot"].text().is_empty());
        Self { state: Self::state() }
    }

    fn state() -> Value {
        let states = list("v1", "ConfigMap", NAMESPACE, "labelSelector=stowage.dev/role");
        states.first().map(|state| state["data"].clone()).unwrap_or_default()
    }

    fn keeps_its_slot(self) {
        assert_eq!(Self::state()["lastSlot"], self.state["lastSlot"]);
        assert_eq!(runs("imagecollector").len(), 1);
    }
}

/// A Workload whose image is missing, in its grace period.
struct BadImage {
    task: Task,
    deadline: Timestamp,
    _team: Team,
}

impl BadImage {
    fn submit() -> Self {
        let config = json!({"badImageGrace": format!("{}s", GRACE.as_secs()), "warmAhead": 0});
        let team = Team::new("grace", Setup { config, ..Setup::default() });
        let task = team.submit("typo", &reference("upgrade/typo:1"));
        let message = task.until_reason("BadImage");
        let deadline = message.split([' ', ';']).find_map(|word| word.parse().ok()).expect("a deadline in the message");
        Self { task, deadline, _team: team }
    }

    fn keeps_its_deadline(self, upgraded: Timestamp) {
        let workload = self.task.workload.until("the rejection", |workload| {
            workload.condition(IMAGES_READY)["reason"] == "Rejected"
                && workload["spec"]["active"] == false
                && !is_parked(workload)
        });
        let query = format!("fieldSelector=involvedObject.uid={},reason=Rejected", workload["metadata"]["uid"].text());
        let event = until("its Event", || list("v1", "Event", "grace", &query).pop().ok_or("there is none"));
        let rejected: Timestamp = event["metadata"]["creationTimestamp"].text().parse().unwrap();
        assert!(upgraded < self.deadline, "the grace period was over before the upgrade");
        assert!(rejected >= self.deadline, "rejected at {rejected}, before {}", self.deadline);
        // A grace period that began again could not end before this.
        let restarted = upgraded + GRACE - SignedDuration::from_secs(1);
        assert!(rejected < restarted, "rejected at {rejected}, long after {}", self.deadline);
    }
}

/// Finished jobs and an ImageList that has run, which leave a removal and a loss in the inventories.
struct History {
    finished: Vec<(Object, Value)>,
    kept: String,
}

impl History {
    fn make() -> Self {
        let [kept, removed, lost] = ["kept", "removed", "lost"].map(|name| sample(&format!("upgrade/{name}:1")));
        // Only the kubelet has the password for this one, so the job goes through all of a pull's steps.
        let private = sample_at("cloud.test/upgrade/private:1", 0);
        let pulled = start_job("finished", json!({"pull": [kept, removed, lost, private]}));
        let missing = json!({"pull": [reference("upgrade/missing:1")], "nodeNames": [node(2)], "retries": 0});
        let failed = start_job("failed", missing);
        ends(&pulled, "Completed");
        ends(&failed, "Failed");

        // As the kubelet's image collection would.
        let images = inventory(node(2)).until("the pull", |it| it["status"]["images"].to_string().contains(&lost));
        let image = images["status"]["images"].items().iter().find(|it| it["names"].items().contains(&json!(lost)));
        let names = image.unwrap()["names"].items().iter().chain([&image.unwrap()["id"]]).map(Json::text);
        ctr(node(2), &["images", "rm"].into_iter().chain(names).collect::<Vec<_>>());
        let list = create(manifest_of("eraser.sh/v1", "ImageList", "", "imagelist", json!({"images": [removed]})));
        list.until("the list to run", |list| list["status"]["success"] == 3);

        let finished = [pulled, failed, list].map(|object| {
            let mut status = object.get()["status"].take();
            // The previous release counted a failed node in this column, and the new one corrects that.
            if status["phase"] == "Failed" {
                status["summary"]["nodes"] = json!("0/1");
            }
            (object, status)
        });
        Self { finished: finished.into(), kept }
    }

    fn is_kept(&self, inventories: &[Value]) {
        for (object, status) in &self.finished {
            assert_contains(&object.get()["status"], status);
        }
        assert_eq!(runs("imagelist-controller").len(), 1);
        let first_seen = |status: &Value| {
            let is_kept = |image: &&Value| image["names"].items().contains(&json!(self.kept));
            status["images"].items().iter().find(is_kept).unwrap()["firstSeen"].clone()
        };
        complete("look", json!({"remove": ["none"]}));
        for (node, before) in nodes().iter().zip(inventories) {
            let after = inventory(node).until("a look by the new release", |it| it["status"]["job"] == "look");
            assert_eq!(first_seen(&after["status"]), first_seen(before));
            assert!(!before["removals"].items().is_empty());
            assert_eq!(after["status"]["removals"], before["removals"]);
            assert_eq!(after["status"]["losses"], before["losses"]);
        }
    }
}

/// Asserts that every field of the old status has its old value. A release may add fields.
#[track_caller]
fn assert_contains(new: &Value, old: &Value) {
    for (field, value) in old.as_object().unwrap() {
        assert_eq!(&new[field], value, "status.{field}");
    }
}

/// A policy that has rolled its image out.
struct Policy {
    object: Object,
    image: String,
    jobs: Vec<Value>,
    next_clean: Value,
}

impl Policy {
    fn roll_out() -> Self {
        let image = sample("upgrade/warm:1");
        let clean = json!({"schedule": "0 3 29 2 *", "remove": [reference("upgrade/old:*")], "unusedFor": "72h"});
        let spec = json!({"pull": [image], "keep": [reference("upgrade/kept:*")], "clean": clean});
        let object = create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", "warm", spec));
        let mut policy = object.until("the rollout", |policy| {
            policy.condition("Ready")["status"] == "True" && policy.condition("Refreshed")["reason"] == "Completed"
        });
        Self { object, image, jobs: Self::jobs(), next_clean: policy["status"]["nextCleanTime"].take() }
    }

    fn jobs() -> Vec<Value> {
        let jobs = list("eraser.sh/v1", "ImageJob", "", "labelSelector=stowage.dev/policy=warm");
        jobs.iter().map(|job| job["metadata"]["uid"].clone()).collect()
    }

    fn carries_on(&self) {
        // A change that needs no job shows when the new release has planned this policy.
        self.object.patch(json!({"spec": {"refresh": "2h"}}));
        let policy =
            self.object.until("a pass", |it| it["status"]["observedGeneration"] == it["metadata"]["generation"]);
        barrier();
        assert_eq!(Self::jobs(), self.jobs);
        assert_eq!(policy.condition("Ready")["status"], "True");
        assert_eq!(policy["status"]["nextCleanTime"], self.next_clean);
        assert_eq!(holders(&self.image), [1, 2, 3]);
    }
}

/// A job that has counted its first node, has a worker of the previous release on its second, and has yet to take its third.
struct RunningJob {
    job: Object,
    gate: Gate,
    image: String,
    worker: Value,
}

impl RunningJob {
    fn stall() -> Self {
        let gate = Gate::shut();
        let image = gate.sample("upgrade/stalled:1");
        // The first node gets the image without passing the gate.
        let ungated = reference("upgrade/stalled:1");
        complete("head-start", json!({"pull": [ungated], "nodeNames": [node(1)]}));
        ctr(node(1), &["images", "tag", &ungated, &image]);

        let job = start_job("running", json!({"pull": [image], "parallelism": 1}));
        job.until("the first node to be counted", |job| job["status"]["succeeded"] == 1);
        gate.until_pulls_wait(1);
        let worker = until("the second node's worker", || {
            let runs_there = |pod: &Value| pod["spec"]["nodeName"] == node(2) && pod["status"]["phase"] == "Running";
            pods_of(&job.uid).into_iter().find(runs_there).ok_or("it does not run")
        });
        Self { job, gate, image, worker }
    }

    fn completes(&self) {
        let pod = Object::named("v1", "Pod", NAMESPACE, self.worker["metadata"]["name"].text()).get();
        assert_eq!(pod["metadata"]["uid"], self.worker["metadata"]["uid"]);
        assert_eq!(pod["status"]["phase"], "Running");
        self.gate.open();

        let status = ends(&self.job, "Completed");
        assert_eq!(["desired", "succeeded", "failed", "skipped"].map(|count| status[count].clone()), [3, 3, 0, 0]);
        let nodes_with = |outcome: &str| {
            status["images"].items().iter().find(|row| row["outcome"] == outcome).map(|row| row["nodes"].clone())
        };
        assert_eq!((nodes_with("Present"), nodes_with("Pulled")), (Some(json!(1)), Some(json!(2))), "{status:#}");
        assert_eq!(holders(&self.image), [1, 2, 3]);
        let created: Vec<_> =
            manager_writes().into_iter().filter(|write| write.starts_with("create pods running-")).collect();
        assert_eq!(created.len(), 3, "{created:?}");
    }
}
