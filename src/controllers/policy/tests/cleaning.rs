use super::*;

#[test]
fn a_schedule_runs_on_time_and_once_after_downtime() {
    let mut world = World::new(&["a"], json!({"clean": {"schedule": "*/10 * * * *", "unusedFor": "1h"}}));
    world.run(900);
    assert_eq!(world.times(Purpose::Clean), [1200, 1800]);
    world.now = 9100;
    world.run(60);
    assert_eq!(world.times(Purpose::Clean), [1200, 1800, 9100]);
    assert_eq!((world.status().last_clean_time, world.status().next_clean_time), (Some(at(9100)), Some(at(9600))));
    assert_eq!([world.condition("CleanScheduled"), world.condition("Cleaned")], ["True/Scheduled", "True/Completed"]);
    for made in &world.made {
        assert_eq!(made.spec.removal.dry_run, made.purpose != Purpose::Clean, "a refresh only looks");
        assert_eq!(made.spec.removal.unused_for, Some(Duration::seconds(3600)));
    }
}

#[test]
fn a_first_schedule_counts_from_creation_and_an_edited_one_from_now() {
    let mut world = World::new(&["a"], json!({"clean": {"schedule": "*/10 * * * *"}}));
    world.now = 1300;
    world.run(1);
    world.now = 9100;
    world.apply("p", json!({"clean": {"schedule": "@hourly"}}));
    world.run(2000);
    assert_eq!(world.times(Purpose::Clean), [1300, 10800]);
}

#[test]
fn a_bad_schedule_is_reported_once_and_cleans_nothing_until_it_is_fixed() {
    for (line, zone) in [("often", "UTC"), ("* * * * *", "Nowhere")] {
        let mut world =
            World::new(&["a"], json!({"clean": {"schedule": line, "timeZone": zone, "whenDiskAbovePercent": 1}}));
        world.inventory("a").disk_percent = Some(99);
        world.run(9000);
        assert_eq!((world.made.len(), world.status().next_clean_time), (0, None));
        assert_eq!(world.condition("Stalled"), "True/InvalidSchedule");
        assert_eq!(world.events.iter().filter(|event| event.0).collect::<Vec<_>>(), [&(true, Reason::InvalidSchedule)]);
        world.apply("p", json!({"clean": {"schedule": "* * * * *"}}));
        world.run(30);
        assert_eq!((world.times(Purpose::Clean), world.condition("Stalled")), (vec![10020], String::new()));
    }
}

#[test]
fn a_disk_that_stays_full_is_cleaned_once_for_each_refresh_without_unused_for() {
    let clean = json!({"whenDiskAbovePercent": 75, "targetDiskPercent": 60, "unusedFor": "72h", "keepNewest": 2});
    let mut world = World::new(&["full", "level", "pressed"], json!({"refresh": "100s", "clean": clean}));
    for (node, percent) in [("full", 76), ("level", 75), ("pressed", 95)] {
        world.inventory(node).disk_percent = Some(percent);
    }
    world.node("pressed").disk_pressure = true;
    world.run(250);
    assert_eq!((world.times(Purpose::Disk), world.last().1), (vec![1001, 1101, 1201], "full".into()));
    let expected = RemovalOptions { target_disk_percent: Some(60), keep_newest: 2, ..RemovalOptions::default() };
    assert_eq!(world.made.last().unwrap().spec.removal, expected);
}

#[test]
fn a_slow_node_holds_up_no_other_and_a_changed_clean_stops_its_job() {
    let mut world = World::new(&["a", "slow"], json!({"clean": {"schedule": "* * * * *"}}));
    world.run(1);
    world.slow.insert("slow".into());
    world.run(100);
    assert_eq!((world.times(Purpose::Clean), world.last().1), (vec![1020, 1080], "a".into()));
    assert!(world.jobs.values().any(|job| !job.is_finished()));
    world.apply("p", json!({"clean": {"schedule": "* * * * *", "dryRun": true}}));
    world.settle();
    assert!(world.jobs.values().all(|job| job.is_finished()));
}

#[test]
fn a_clean_that_fell_due_with_no_node_is_not_owed_to_the_next_one() {
    let mut world = World::new(&[], json!({"clean": {"schedule": "*/10 * * * *"}}));
    world.run(300);
    world.add_node("a");
    world.run(600);
    assert_eq!(world.times(Purpose::Clean), [1800]);
}

/// A policy whose pull fails with `DiskFull` on `full`, where so many cleans can free something.
fn lacking_room(clutter: u32) -> World {
    let clean = json!({"schedule": "@yearly", "targetDiskPercent": 60, "unusedFor": "72h"});
    let mut world = World::new(&["fine", "full"], json!({"pull": [APP], "clean": clean}));
    world.faults.insert("full".into(), Reason::DiskFull);
    world.clutter.insert("full".into(), clutter);
    world.inventory("full").disk_percent = Some(55);
    world
}

#[test]
fn a_node_that_lacks_room_is_cleaned_and_tried_again_at_once_while_that_frees_something() {
    let mut world = lacking_room(2);
    world.run(6);
    let made: Vec<_> = world.made.iter().map(|made| (made.purpose, made.nodes.len())).collect();
    let round = [(Purpose::Room, 1), (Purpose::Retry, 1)];
    assert_eq!((&made[1..], world.condition("Ready")), (&[round, round].concat()[..], "True/NodesReady".into()));
    assert_eq!(
        world.made[1].spec.removal,
        RemovalOptions { target_disk_percent: Some(40), ..RemovalOptions::default() }
    );
}

#[test]
fn when_a_clean_frees_nothing_the_policy_says_why_and_backs_off() {
    let mut world = lacking_room(0);
    world.run(100);
    assert_eq!((world.times(Purpose::Retry), world.times(Purpose::Room).len()), (vec![1011, 1032, 1073], 4));
    assert_eq!(world.condition("Ready"), "False/BackingOff");
    assert!(
        world.status().conditions.get("Ready").unwrap().message.contains("full: docker.io/library/app:1: DiskFull")
    );
}
