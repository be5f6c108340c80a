//! Refreshes and retries, which must keep no idle node alive.

use super::*;

fn made_since(world: &World, time: i64) -> Vec<(Purpose, String)> {
    world.made.iter().filter(|made| made.time >= time).map(|made| (made.purpose, made.nodes.join(" "))).collect()
}

/// A policy that has rolled out to `a`, `b` and `c`, whose Nodes list the image. `a` is idle.
fn rolled_out(spec: Value) -> World {
    let mut world = World::new(&["a", "b", "c"], spec);
    world.idle_nodes.insert("a".to_owned());
    world.run(10);
    ["a", "b", "c"].into_iter().for_each(|name| world.node(name).images = [Fingerprint::of(APP)].into());
    world
}

#[test]
fn one_busy_node_of_each_platform_asks_and_the_others_follow_only_a_moved_tag() {
    let mut world = rolled_out(json!({"pull": [APP]}));
    world.run(2 * 3600);
    assert_eq!(made_since(&world, 1010), [(Purpose::Refresh, "b".to_owned()), (Purpose::Refresh, "b".to_owned())]);

    world.version = Mark::of("00000002").unwrap();
    let moved = world.now;
    world.run(2 * 3600);
    let expected = [(Purpose::Refresh, "b"), (Purpose::Update, "a c"), (Purpose::Refresh, "b")];
    assert_eq!(made_since(&world, moved), expected.map(|(purpose, nodes)| (purpose, nodes.to_owned())));
    assert!(["a", "b", "c"].into_iter().all(|name| world.inventories[name].ids[..] == [world.version]));

    world.node("a").labels = [("kubernetes.io/arch", "arm64")].into_iter().collect();
    world.run(3600);
    assert_eq!(world.last(), (Purpose::Refresh, "a b".to_owned()));
}

#[test]
fn a_node_that_cannot_reach_the_registry_leaves_the_next_refresh_to_another() {
    let mut world = rolled_out(json!({"pull": [APP]}));
    world.faults.insert("b".to_owned(), Reason::PullFailed);
    world.run(2 * 3600);
    assert_eq!(made_since(&world, 1010), [(Purpose::Refresh, "b".to_owned()), (Purpose::Refresh, "c".to_owned())]);
}

#[test]
fn another_node_is_visited_if_its_status_shows_a_loss_or_if_it_is_busy_and_cannot_show_one() {
    for (listed, smallest_listed_bytes, looks) in [(APP, 0, ""), ("other:1", 0, "a c"), ("other:1", 1 << 30, "c")] {
        let mut world = rolled_out(json!({"pull": [APP]}));
        for name in ["a", "c"] {
            world.node(name).images = [Fingerprint::of(listed)].into();
            world.node(name).smallest_listed_bytes = smallest_listed_bytes;
        }
        world.run(3600);
        let look = world.made.iter().find(|made| made.purpose == Purpose::Look);
        assert_eq!(look.map_or(String::new(), |made| made.nodes.join(" ")), looks, "{listed} {smallest_listed_bytes}");
        assert!(look.is_none_or(|made| made.spec.pulling.image_pull_policy == Some(PullPolicy::IfNotPresent)));
    }
}

#[test]
fn a_policy_that_follows_no_tag_makes_no_job_for_a_refresh() {
    let mut world = rolled_out(json!({"pull": [APP], "imagePullPolicy": "IfNotPresent"}));
    world.run(3600);
    assert_eq!((made_since(&world, 1010), world.status().last_refresh_time), (Vec::new(), Some(at(4600))));
}

#[test]
fn an_idle_nodes_disk_is_not_measured_and_so_cleaned_only_once() {
    let mut world = rolled_out(json!({"clean": {"whenDiskAbovePercent": 75}}));
    world.inventory("a").disk_percent = Some(80);
    world.run(2 * 3600);
    let expected = [(Purpose::Disk, "a"), (Purpose::Refresh, "b c"), (Purpose::Refresh, "b c")];
    assert_eq!(made_since(&world, 1010), expected.map(|(purpose, nodes)| (purpose, nodes.to_owned())));
}

#[test]
fn turning_the_dry_run_off_cleans_a_full_disk_at_once() {
    let mut world = rolled_out(json!({"clean": {"whenDiskAbovePercent": 75, "dryRun": true}}));
    world.inventory("b").disk_percent = Some(80);
    world.run(100);
    world.apply("p", json!({"clean": {"whenDiskAbovePercent": 75}}));
    world.run(1);
    let cleans = world.made.iter().filter(|made| made.purpose == Purpose::Disk);
    assert_eq!(cleans.map(|made| made.spec.removal.dry_run).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn a_typo_is_retried_on_one_node_and_the_others_follow_as_soon_as_that_succeeds() {
    let mut world = World::new(&["a", "b", "c"], json!({"pull": [APP]}));
    world.idle_nodes.insert("a".to_owned());
    world.faults.extend(["a", "b", "c"].map(|name| (name.to_owned(), Reason::ImageNotFound)));
    world.run(2000);
    assert!(world.made.len() > 6 && world.made[1..].iter().all(|made| made.nodes == ["b"]), "{:?}", world.made);
    assert_eq!(world.condition("Stalled"), "True/ImageNotFound");
    assert!(world.status().conditions.get("Ready").unwrap().message.contains("ImageNotFound"));

    world.faults.clear();
    world.run(600);
    assert_eq!(
        (world.last(), world.condition("Ready")),
        ((Purpose::Pull, "a c".to_owned()), "True/NodesReady".to_owned())
    );
}
