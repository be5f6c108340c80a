use proptest::prelude::*;

use super::*;
use crate::protocol::Fault;

#[test]
fn rolls_out_once_and_is_silent_until_the_refresh() {
    let mut world = World::new(&["a", "b"], json!({"pull": [APP]}));
    world.inventory("a").images = [Fingerprint::of(APP)].into();
    world.idle_nodes.insert("b".to_owned());
    world.settle();
    assert_eq!((world.last(), world.status().ready), ((Purpose::Rollout, "a b".into()), 0), "an inventory may be old");
    assert_eq!(world.made[0].spec.nodes, NodeChoice::default());
    world.run(1);
    assert_eq!((world.condition("Ready"), world.status().ready), ("True/NodesReady".into(), 2));
    let writes = world.writes;
    world.run(3598);
    world.settle();
    assert_eq!(world.writes, writes);
    world.run(5 * 3600);
    assert_eq!((&world.times(Purpose::Refresh)[..2], world.jobs.len()), (&[4600, 8200][..], 3));
}

#[test]
fn a_refresh_asks_the_registry_unless_told_not_to_or_nothing_can_move() {
    for (spec, asks) in [
        (json!({"pull": [APP]}), Some(PullPolicy::Always)),
        (json!({"pull": [APP], "imagePullPolicy": "IfNotPresent"}), Some(PullPolicy::IfNotPresent)),
        (json!({"pull": [format!("app@{}", crate::testing::hash(1))]}), None),
    ] {
        let mut world = World::new(&["a"], spec);
        world.run(3600);
        assert_eq!((world.last().0, world.made[1].spec.pulling.image_pull_policy), (Purpose::Refresh, asks));
    }
}

#[test]
fn with_no_node_or_nothing_to_pull_it_is_ready_without_a_job() {
    for spec in [json!({"pull": [APP], "nodeSelector": {"pool": "none"}}), json!({"keep": ["app:*"]})] {
        let mut world = World::new(&["a"], spec);
        world.run(4000);
        assert_eq!((world.condition("Ready"), world.made.len()), ("True/NodesReady".into(), 0));
    }
}

#[test]
fn nodes_that_join_together_share_a_job_and_wait_for_no_other_node() {
    let mut world = World::new(&["broken", "fine", "slow"], json!({"pull": [APP]}));
    world.faults.insert("broken".into(), Reason::PullFailed);
    world.slow.insert("slow".into());
    world.run(100);
    world.add_node("new1");
    world.run(1);
    world.add_node("new2");
    world.add_node("baked");
    world.node("baked").images = [Fingerprint::of(APP)].into();
    world.run(3);
    assert_eq!((world.last(), world.times(Purpose::Pull)), ((Purpose::Pull, "new1 new2".into()), vec![1103]));
    assert_eq!((world.status().ready, world.status().desired), (4, 6));
    world.run(3600);
    let refresh = world.made.iter().find(|made| made.purpose == Purpose::Refresh).unwrap();
    assert_eq!(refresh.nodes, ["baked"]);
}

#[test]
fn a_failing_pull_backs_off_whatever_the_refresh_and_heals() {
    let mut world = World::new(&["a"], json!({"pull": [APP], "refresh": "1s"}));
    world.faults.insert("a".into(), Reason::ImageNotFound);
    world.run(2000);
    let waits: Vec<_> = world.made.windows(2).map(|pair| pair[1].time - pair[0].time - 1).collect();
    assert_eq!((waits, world.jobs.len()), (vec![10, 20, 40, 80, 160, 320, 600, 600], 3));
    assert_eq!([world.condition("Ready"), world.condition("Stalled")], ["False/BackingOff", "True/ImageNotFound"]);
    assert_eq!(world.events.iter().filter(|event| **event == (true, Reason::BackingOff)).count(), 1);
    world.faults.clear();
    world.run(600);
    assert_eq!([world.condition("Ready"), world.condition("Stalled")], ["True/NodesReady", ""]);
    assert_eq!((world.status().progress.retries, world.status().progress.tried.is_empty()), (0, true));
}

#[test]
fn a_changed_pull_stops_the_old_job_and_a_changed_pace_reaches_it() {
    let mut world = World::new(&["a", "b"], json!({"pull": [APP]}));
    world.slow.insert("a".into());
    world.faults.insert("b".into(), Reason::PullDenied);
    world.run(5);
    world.apply("p", json!({"pull": [APP], "parallelism": 7}));
    world.settle();
    assert_eq!(world.jobs.values().map(|job| job.spec.as_ref().unwrap().pace.parallelism).collect::<Vec<_>>(), [7]);
    world.apply("p", json!({"pull": ["app:2"]}));
    world.settle();
    assert_eq!((world.jobs.len(), world.made.len(), world.last()), (1, 2, (Purpose::Rollout, "a b".into())));
    assert_eq!([world.condition("Ready"), world.condition("Stalled")], ["False/NodesPending", ""]);
}

#[test]
fn an_image_that_keeps_being_evicted_comes_back_ever_later_and_is_counted() {
    let mut world = World::new(&["a", "b"], json!({"pull": [APP]}));
    for _ in 0..4 {
        world.run(100);
        world.evict("a");
    }
    world.settle();
    assert_eq!((world.condition("Ready"), world.status().evictions), ("False/ImagesEvicted".into(), 4));
    world.run(100);
    assert_eq!(world.times(Purpose::Pull), [1100, 1220, 1340, 1480]);
    assert_eq!(world.events.iter().filter(|event| **event == (true, Reason::ImagesEvicted)).count(), 4);
}

#[test]
fn nothing_is_pulled_under_disk_pressure_or_while_suspended() {
    let mut world = World::new(&["a", "b"], json!({"pull": [APP], "suspend": true}));
    world.node("a").disk_pressure = true;
    world.run(4000);
    assert_eq!((world.condition("Ready"), world.made.len()), ("False/Suspended".into(), 0));
    world.apply("p", json!({"pull": [APP]}));
    world.run(100);
    assert_eq!((world.condition("Ready"), world.last()), ("False/DiskPressure".into(), (Purpose::Rollout, "b".into())));
    world.node("a").disk_pressure = false;
    world.run(1);
    assert_eq!((world.condition("Ready"), world.last()), ("True/NodesReady".into(), (Purpose::Pull, "a".into())));
}

#[test]
fn a_refused_job_is_reported_and_asked_for_again_later() {
    let mut world = World::new(&["a"], json!({"pull": [APP]}));
    let name = super::super::jobs::name(&world.policies["p"].metadata, Purpose::Rollout, 1);
    world.refusals.note_refusal(&name, Fault::new(Reason::PodRefused, "a webhook said no"), at(1000));
    world.run(29);
    assert!(world.status().conditions.get("Stalled").unwrap().message.contains("a webhook said no"));
    world.run(2);
    assert_eq!((world.times(Purpose::Rollout), world.condition("Stalled")), (vec![1030], String::new()));
}

#[test]
fn at_5000_nodes_jobs_reach_the_right_ones_and_the_status_stays_small() {
    let names: Vec<_> = (0..5000).map(|n| format!("n{n:04}")).collect();
    let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>(), json!({"pull": [APP]}));
    world.settle();
    assert!(json!(world.status()).to_string().len() < 45_000);
    world.run(1);
    names[..700].iter().for_each(|name| world.evict(name));
    world.run(1);
    assert_eq!(world.made.iter().map(|made| made.nodes.len()).collect::<Vec<_>>(), [5000, 500, 200]);
    world.node("n0007").disk_pressure = true;
    world.run(3600);
    // These Nodes list no image, so every busy one may have lost it.
    let look = world.made.last().unwrap();
    assert_eq!((look.nodes.len(), look.nodes.contains(&"n0007".into()), world.made.len()), (4998, false, 5));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, ..crate::testing::seeded() })]

    #[test]
    fn killing_the_manager_at_any_write_changes_no_job(seed: u64, story in prop::collection::vec((0..7u8, 0..90i64), 0..12)) {
        let spec = |tag: usize| json!({
            "pull": [APP, format!("db:{tag}")],
            "refresh": "70s",
            "clean": {"schedule": "*/2 * * * *", "whenDiskAbovePercent": 50},
        });
        let [calm, stormy] = [None, Some(fastrand::Rng::with_seed(seed))].map(|crashes| {
            let mut world = World { crashes, ..World::new(&["a", "b"], spec(0)) };
            for (step, (event, seconds)) in story.iter().enumerate() {
                match event {
                    0 => world.add_node(&format!("new{step}")),
                    1 => world.evict("a"),
                    2 => _ = world.faults.insert("b".into(), Reason::PullFailed),
                    3 => world.apply("p", spec(step)),
                    4 => world.inventory("a").disk_percent = Some(90),
                    5 => world.jobs.clear(),
                    _ => world.now += 500,
                }
                world.run(*seconds);
            }
            world.faults.clear();
            world.run(700);
            world
        });
        prop_assert_eq!(&calm.made, &stormy.made);
        prop_assert_eq!(calm.status(), stormy.status());
        prop_assert_eq!(calm.condition("Ready"), "True/NodesReady");
        prop_assert!(stormy.jobs.len() <= 8);
    }
}

#[test]
fn an_inventory_from_before_disk_pressure_does_not_make_a_node_ready() {
    let mut world = World::new(&["a"], json!({"pull": [APP]}));
    world.run(10);
    (world.node("a").disk_pressure, world.node("a").pressure_changed) = (true, at(1005));
    world.settle();
    assert_eq!(world.condition("Ready"), "False/DiskPressure");
    world.node("a").disk_pressure = false;
    world.settle();
    assert_eq!(world.last(), (Purpose::Pull, "a".into()));
}

#[test]
fn a_policy_whose_progress_cannot_be_read_carries_on() {
    let mut world = World::new(&["a"], json!({"pull": ["short:1"], "startupTaint": "warming"}));
    world.run(10);
    let mut status = json!(world.status());
    status["progress"]["issued"] = json!("one");
    Arc::make_mut(world.policies.get_mut("p").unwrap()).status = from_json(status);
    world.run(10);
    assert_eq!((world.condition("Ready"), world.status().progress.issued), ("True/NodesReady".into(), 1));
    let job = world.jobs.values().next().unwrap();
    assert_eq!(job.metadata.annotations.get(crate::limits::STARTUP_TAINT_ANNOTATION), Some("warming"));
    assert_eq!(world.made[0].spec.pulling.pull[0].as_written(), "short:1");
}

#[test]
fn an_image_that_went_before_the_policy_was_created_is_no_eviction() {
    let mut world = World::new(&["a"], json!({"pull": [APP]}));
    let loss = LostImage { name: Fingerprint::of(APP), last_seen: 900, found_missing: 1001 };
    world.inventory("a").losses = [loss].into();
    world.run(60);
    assert_eq!((world.status().ready, world.status().evictions), (1, 0));
}

#[test]
fn pins_follow_the_list_and_a_runtime_that_cannot_pin_gets_no_further_job() {
    let mut world = World::new(&["a", "b"], json!({"pull": [APP, "db:1"], "pin": true}));
    world.run(5);
    assert_eq!((&*world.condition("Pinned"), world.inventory("a").pins.len()), ("True/ImagesPinned", 2));

    (world.inventory("a").pins, world.inventory("b").pins, world.inventory("b").cannot_pin) =
        ([].into(), [].into(), true);
    world.run(600);
    assert_eq!((world.made.len(), world.last()), (2, (Purpose::Pull, "a".to_owned())));
    assert_eq!([world.condition("Pinned"), world.condition("Ready")], ["False/CannotPin", "True/NodesReady"]);

    world.apply("p", json!({"pull": [APP], "pin": true}));
    world.run(5);
    assert_eq!(world.inventory("a").pins.len(), 1);
}
