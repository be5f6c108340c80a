use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::plan::plan;
use super::report::on_config;
use super::view::View;
use crate::api::{Kind, Reason};
use crate::cluster::{Child, Effect, Plan, Refusals};
use crate::eraser::config::FILE;
use crate::eraser::{ActiveConfig, ConfigMap};
use crate::testing::{at, from_json, seeded, store};

/// Each pass is by a new manager, which knows only what the cluster holds.
#[derive(Default)]
struct World {
    file: String,
    state: Option<ConfigMap>,
    jobs: BTreeMap<String, Value>,
    slots: Vec<i64>,
    now: i64,
}

fn file(enabled: bool, at_once: bool) -> String {
    let manager = json!({"scheduling": {"repeatInterval": "100s", "beginImmediately": at_once}});
    let components = json!({"collector": {"enabled": enabled}, "scanner": {"enabled": true}});
    json!({"apiVersion": "eraser.sh/v1alpha3", "manager": manager, "components": components}).to_string()
}

impl World {
    fn new(at_once: bool) -> Self {
        Self { file: file(true, at_once), now: 7, ..Self::default() }
    }

    fn active_config(&self) -> ActiveConfig {
        let source = from_json(json!({"metadata": {"name": "config", "uid": "u"}, "data": {FILE: self.file}}));
        ActiveConfig::default().next(Some(source), self.state.as_ref())
    }

    fn plan(&self) -> Plan<()> {
        let (jobs, refusals) = (&store(self.jobs.values().cloned()), &Refusals::default());
        plan(&View { active_config: &self.active_config(), state: self.state.as_ref(), jobs, refusals }, at(self.now))
    }

    fn pass(&mut self, writes: usize) {
        let Plan { before, effects, .. } = self.plan();
        for effect in before.into_iter().chain(effects).take(writes) {
            match effect {
                Effect::Create(Child::Job(job)) => {
                    let job = json!(job);
                    let slot: jiff::Timestamp = from_json(job["metadata"]["annotations"]["stowage.dev/slot"].clone());
                    self.slots.push(slot.as_second());
                    assert_eq!(self.jobs.insert(job["metadata"]["name"].as_str().unwrap().into(), job), None);
                }
                Effect::Patch(job, patch) if job.kind == Kind::IMAGE_JOB => {
                    let ttl = "ttlSecondsAfterFinished";
                    self.jobs.get_mut(&job.name).unwrap()["spec"][ttl] = patch["spec"][ttl].clone();
                }
                Effect::Create(state) => self.store_state(json!(state)),
                Effect::Patch(_, state) => self.store_state(state),
                Effect::Delete(job) => drop(self.jobs.remove(&job.name)),
                _ => {}
            }
        }
        self.jobs.retain(|_, job| job["spec"]["ttlSecondsAfterFinished"] != 0);
    }

    fn store_state(&mut self, mut state: Value) {
        state["metadata"]["resourceVersion"] = json!(self.now.to_string());
        self.state = Some(from_json(state));
    }

    fn settle_at(&mut self, now: i64) {
        self.now = now;
        (0..4).for_each(|_| self.pass(usize::MAX));
        assert!(self.plan().writes_nothing());
    }

    fn finish(&mut self, phase: &str) {
        let running = self.jobs.values_mut().filter(|job| job["status"].is_null());
        running.for_each(|job| job["status"] = json!({"phase": phase}));
    }
}

#[test]
fn runs_keep_their_rhythm_and_missed_slots_make_one_run() {
    let mut world = World::new(true);
    world.settle_at(7);
    let job = world.jobs.values().next().unwrap();
    assert_eq!((&job["spec"]["remove"], &job["spec"]["scan"]["onUnscannable"]), (&json!(["*"]), &json!("Remove")));
    for now in [50, 106, 130, 206, 555] {
        world.finish("Completed");
        world.settle_at(now);
    }
    assert_eq!((world.plan().requeue.at, world.slots), (Some(at(607)), vec![7, 107, 507]));
}

#[test]
fn the_first_run_may_wait_an_interval() {
    let mut world = World::new(false);
    [7, 60, 106, 107].into_iter().for_each(|now| world.settle_at(now));
    assert_eq!(world.slots, [107]);
}

#[test]
fn a_slot_waits_for_the_run_before_it_even_one_of_erasers() {
    let mut world = World::new(true);
    let erasers = json!({"metadata": {"name": "old", "labels": {"eraser.sh/job-owner": "imagecollector"}}});
    world.jobs.insert("old".into(), erasers);
    for (blocked, free) in [(7, 20), (150, 160)] {
        world.settle_at(blocked);
        world.finish("Completed");
        world.settle_at(free);
    }
    assert_eq!(world.slots, [20, 120]);
}

#[test]
fn a_broken_file_keeps_the_schedule_and_turning_it_off_ends_it() {
    let mut world = World::new(true);
    world.settle_at(7);
    world.finish("Completed");
    world.file = "{".into();
    world.settle_at(107);
    let events = on_config(&world.active_config());
    assert!(
        matches!(&events[..], [Effect::Event { reason: Reason::InvalidConfig, message, .. }] if message.contains("last good"))
    );
    world.file = file(false, true);
    world.finish("Completed");
    world.settle_at(300);
    assert_eq!((world.jobs.len(), world.plan().requeue.at), (0, None));
    world.file = file(true, true);
    world.settle_at(333);
    assert_eq!(world.slots, [7, 107, 333]);
}

#[test]
fn nodes_that_a_run_missed_are_named_and_keep_its_job() {
    for (list, reason, is_missed) in [
        ("skips", "NodeNotReady", true),
        ("skips", "DiskPressure", true),
        ("failures", "Timeout", true),
        ("warnings", "CannotScan", true),
        ("skips", "Filtered", false),
        ("skips", "NotLinux", false),
        ("skips", "NodeGone", false),
    ] {
        let mut world = World::new(true);
        world.settle_at(7);
        world.finish("Completed");
        world.jobs.values_mut().next().unwrap()["status"][list] =
            json!([{"node": "n", "reason": reason, "message": ""}]);
        let is_named = world.plan().effects.iter().any(|effect| {
            matches!(effect, Effect::Event { warning: true, message, .. } if message.ends_with(&format!("n ({reason})")))
        });
        world.settle_at(8);
        assert_eq!((is_named, world.jobs.len()), (is_missed, usize::from(is_missed)), "{reason}");
    }
}

#[test]
fn values_that_leave_the_collector_open_get_a_warning() {
    let world = World { file: "fromHelmValues: true".into(), ..World::default() };
    assert!(matches!(
        on_config(&world.active_config()).last(),
        Some(Effect::Event { warning: true, reason: Reason::ConfigIncomplete, message, .. })
            if message.starts_with("components.collector.enabled")
    ));
}

#[test]
fn failed_runs_neither_block_nor_pile_up() {
    let mut world = World::new(true);
    for run in 0..15 {
        world.finish("Failed");
        world.settle_at(7 + run * 100);
    }
    assert_eq!((world.slots.len(), world.jobs.len()), (15, 11));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whenever_the_manager_dies_no_slot_runs_twice_or_off_beat(
        steps in prop::collection::vec((0..80i64, 0..4usize, any::<bool>()), 0..40),
    ) {
        let mut world = World::new(true);
        for (wait, writes, finishes) in steps {
            world.now += wait;
            world.pass(writes);
            prop_assert!(world.jobs.values().filter(|job| job["status"].is_null()).count() <= 1);
            if finishes {
                world.finish("Completed");
            }
        }
        prop_assert!(world.slots.windows(2).all(|pair| pair[0] < pair[1] && (pair[1] - pair[0]) % 100 == 0));
    }
}

#[test]
fn its_state_and_its_job_are_pinned() {
    let (mut world, mut created) = (World::new(true), Vec::new());
    for _ in 0..2 {
        let Plan { before, effects, .. } = world.plan();
        for effect in before.into_iter().chain(effects) {
            if let Effect::Create(object) = effect {
                let object = json!(object);
                created.push(json!({"metadata": object["metadata"], "spec": object["spec"], "data": object["data"]}));
            }
        }
        world.pass(usize::MAX);
    }
    crate::testing::assert_pinned("schedule-state-and-job", &created);
}
