use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::plan::plan;
use super::view::View;
use crate::api::{Condition, ConditionStatus, ImageList, ImageListStatus, Reason};
use crate::cluster::{Effect, Plan, Refusals};
use crate::eraser::config::Config;
use crate::protocol::Fault;
use crate::testing::{at, from_json, seeded, store};

#[derive(Default)]
struct World {
    list: ImageList,
    jobs: BTreeMap<String, Value>,
    created: Vec<Value>,
    refusals: Refusals,
}

impl World {
    fn new(images: &[&str]) -> Self {
        let mut world =
            Self { list: from_json(json!({"metadata": {"name": "imagelist", "uid": "u"}})), ..Self::default() };
        world.edit(images);
        world
    }

    fn edit(&mut self, images: &[&str]) {
        self.list.spec.images = images.iter().map(|image| image.to_string()).collect();
        self.list.metadata.generation += 1;
    }

    fn plan(&self) -> Plan<ImageListStatus> {
        let jobs = &store(self.jobs.values().cloned());
        plan(&View { list: &self.list, jobs, config: &Config::default(), refusals: &self.refusals }, at(100))
    }

    /// One pass, by a manager that dies after this many writes.
    fn pass(&mut self, writes: usize) {
        let Plan { before, mut status, effects, .. } = self.plan();
        let steps = before.into_iter().map(Some).chain([None]).chain(effects.into_iter().map(Some));
        for step in steps.take(writes) {
            match step {
                Some(Effect::Create(job)) => {
                    let job = json!(job);
                    self.jobs.insert(job["metadata"]["name"].as_str().unwrap().into(), job.clone());
                    self.created.push(job);
                }
                Some(Effect::Patch(target, patch)) => {
                    let ttl = "ttlSecondsAfterFinished";
                    self.jobs.get_mut(&target.name).unwrap()["spec"][ttl] = patch["spec"][ttl].clone();
                }
                Some(_) => {}
                None => self.list.status = status.take().or(self.list.status.take()),
            }
        }
        self.jobs.retain(|_, job| job["spec"]["ttlSecondsAfterFinished"] != 0);
    }

    fn settle(&mut self) {
        (0..4).for_each(|_| self.pass(usize::MAX));
        assert!(self.plan().writes_nothing());
    }

    fn finish_one(&mut self, failed: i64) {
        let phase = if failed == 0 { "Completed" } else { "Failed" };
        if let Some(job) = self.jobs.values_mut().find(|job| job["status"].is_null()) {
            job["status"] = json!({"phase": phase, "succeeded": 3 - failed, "failed": failed, "skipped": 1});
        }
    }

    fn result(&self) -> (i64, i64, i64, i64) {
        let status = self.list.status.as_ref().unwrap();
        (status.observed_generation, status.success, status.failed, status.skipped)
    }

    fn condition(&self) -> &Condition {
        self.list.status.as_ref().unwrap().conditions.get("Complete").unwrap()
    }
}

#[test]
fn a_list_runs_once_and_its_job_goes_when_the_result_is_on_record() {
    let mut world = World::new(&["nginx", " nginx:latest\r", ""]);
    world.settle();
    assert_eq!(world.created[0]["spec"]["remove"], json!(["docker.io/library/nginx:latest"]));
    assert_eq!(world.created[0]["metadata"]["labels"]["eraser.sh/job-owner"], "imagelist-controller");
    assert_eq!(world.list.status, None);
    world.finish_one(0);
    world.settle();
    assert_eq!((world.result(), world.jobs.len(), world.created.len()), ((1, 3, 0, 1), 0, 1));
    assert!(world.condition().because(Reason::Completed));
}

#[test]
fn a_node_that_was_not_ready_is_named_in_the_list_and_keeps_the_job() {
    let mut world = World::new(&["a"]);
    world.settle();
    world.finish_one(0);
    let job = world.jobs.values_mut().next().unwrap();
    job["status"]["skips"] = json!([{"node": "asleep", "reason": "NodeNotReady", "message": ""}]);
    assert!(matches!(&world.plan().effects[..], [Effect::Event { warning: true, .. }]));
    world.settle();
    assert!(world.condition().message.ends_with("runs again: asleep (NodeNotReady)"), "{:?}", world.condition());
    assert_eq!(world.jobs.values().next().unwrap()["spec"]["ttlSecondsAfterFinished"], 86400);
}

#[test]
fn a_change_during_a_run_runs_after_it_though_the_failed_job_stays() {
    let mut world = World::new(&["a"]);
    world.settle();
    world.edit(&["b"]);
    world.edit(&["c", "*"]);
    world.settle();
    assert_eq!(world.created.len(), 1);
    world.finish_one(1);
    world.settle();
    assert_eq!((world.result(), world.condition().status), ((1, 2, 1, 1), ConditionStatus::False));
    assert_eq!(world.created[1]["spec"]["remove"], json!(["*"]));
    assert!(world.jobs.values().any(|job| job["spec"]["ttlSecondsAfterFinished"] == 86400));
}

#[test]
fn a_long_list_runs_in_parts() {
    let images: Vec<_> = (0..1001).map(|n| format!("app:{n}")).collect();
    let mut world = World::new(&images.iter().map(String::as_str).collect::<Vec<_>>());
    world.settle();
    let sizes: Vec<_> = world.created.iter().map(|job| job["spec"]["remove"].as_array().unwrap().len()).collect();
    assert_eq!(sizes, [500, 500, 1]);
    for failed in [0, 2, 0] {
        assert_eq!(world.list.status, None);
        world.finish_one(failed);
        world.settle();
    }
    assert_eq!(world.result(), (1, 1, 2, 1));
}

#[test]
fn malformed_entries_are_reported_and_the_rest_run() {
    let mut world = World::new(&["a", "Not An Image", &"a/".repeat(256)[..511]]);
    world.settle();
    world.finish_one(0);
    world.settle();
    assert_eq!(world.created[0]["spec"]["remove"], json!(["docker.io/library/a:latest"]));
    let condition = world.condition();
    assert!(condition.because(Reason::InvalidEntry) && condition.status == ConditionStatus::True);
    assert!(condition.message.contains("images[1]: \"Not An Image\"") && condition.message.contains("images[2]"));
    world.edit(&[]);
    world.settle();
    assert_eq!((world.result(), world.created.len()), ((2, 0, 0, 0), 1));
}

#[test]
fn another_name_is_ignored_and_a_deleted_list_starts_nothing() {
    let mut world = World::new(&["*"]);
    world.list.metadata.deletion_timestamp = Some(at(1));
    assert!(world.plan().writes_nothing());
    world.list.metadata.name = "other".into();
    world.settle();
    assert!(world.created.is_empty() && world.condition().because(Reason::Ignored));
}

#[test]
fn a_list_from_eraser_or_a_backup_runs_once() {
    for observed_generation in [0, 7] {
        let mut world = World::new(&["a"]);
        world.list.status = Some(ImageListStatus { observed_generation, ..ImageListStatus::default() });
        world.settle();
        world.finish_one(0);
        world.settle();
        assert_eq!((world.result().0, world.created.len()), (1, 1));
    }
}

#[test]
fn a_refused_job_is_reported_and_tried_again_later() {
    let mut world = World::new(&["a"]);
    let Effect::Create(job) = world.plan().before.remove(0) else { panic!() };
    let name = job.metadata().name.as_ref().unwrap();
    world.refusals.note_refusal(name, Fault::new(Reason::PodRefused, "a webhook said no"), at(99));
    world.settle();
    assert_eq!((&*world.condition().message, world.plan().requeue.at), ("a webhook said no", Some(at(129))));
    world.refusals.forget(name);
    world.settle();
    assert_eq!(world.created.len(), 1);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whenever_the_manager_dies_the_last_edit_runs_and_none_runs_twice(steps in prop::collection::vec(0..7usize, 0..30)) {
        let mut world = World::new(&["a"]);
        for step in steps {
            match step {
                0..4 => world.pass(step),
                4 => world.edit(&["b"]),
                _ => world.finish_one(step as i64 - 5),
            }
            prop_assert!(world.jobs.values().filter(|job| job["status"].is_null()).count() <= 1);
        }
        for _ in 0..3 {
            world.finish_one(0);
            world.settle();
        }
        let names: std::collections::BTreeSet<_> = world.created.iter().map(|job| job["metadata"]["name"].as_str()).collect();
        prop_assert_eq!((world.result().0, names.len()), (world.list.metadata.generation, world.created.len()));
    }
}

#[test]
fn its_job_is_pinned() {
    let mut world = World::new(&["app:1"]);
    world.pass(usize::MAX);
    crate::testing::assert_pinned("list-job", &world.created);
}
