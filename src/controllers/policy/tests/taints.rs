use super::*;
use crate::nodes::Taint;

fn spec(image: &str) -> Value {
    json!({"pull": [image], "startupTaint": "warming", "startupTimeout": "60s"})
}

/// A policy at rest, and a node that has just come with its taint and another.
fn joined() -> World {
    let mut world = World::new(&["a"], spec(APP));
    world.run(100);
    world.add_node("new");
    world.node("new").taints = ["other", "warming"].map(|key| Taint { key: key.into(), ..Taint::default() }).into();
    world.events.clear();
    world
}

/// After how many seconds, and whether with a Warning, and why.
fn lifted(world: &mut World) -> Option<(i64, bool, Reason)> {
    let start = world.now;
    world.settle();
    while world.nodes["new"].taints.len() == 2 && world.now < start + 200 {
        world.run(1);
    }
    let (warning, reason) = *world.events.last()?;
    matches!(&world.nodes["new"].taints[..], [only] if only.key == "other").then_some((
        world.now - start,
        warning,
        reason,
    ))
}

#[test]
fn is_lifted_with_the_images_or_when_they_cannot_come_or_at_the_timeout() {
    type Case = (fn(&mut World), Option<(i64, bool, Reason)>);
    let cases: [Case; 8] = [
        (|_| {}, Some((3, false, Reason::TaintLifted))),
        (|it| _ = it.slow.insert("new".into()), Some((60, true, Reason::StartupTimeout))),
        (|it| _ = it.faults.insert("new".into(), Reason::PullFailed), Some((60, true, Reason::StartupTimeout))),
        (|it| _ = it.faults.insert("new".into(), Reason::PullDenied), Some((3, true, Reason::PullDenied))),
        (|it| it.node("new").linux = false, Some((0, true, Reason::NotLinux))),
        (
            |it| Arc::make_mut(it.policies.get_mut("p").unwrap()).spec.suspend = true,
            Some((60, true, Reason::StartupTimeout)),
        ),
        (|it| it.node("new").ready = false, None),
        (|it| it.may_not_untaint = true, None),
    ];
    for (number, (prepare, expected)) in cases.into_iter().enumerate() {
        let mut world = joined();
        prepare(&mut world);
        assert_eq!(lifted(&mut world), expected, "case {number}");
        assert_eq!(world.condition("Stalled") == "True/PermissionMissing", world.may_not_untaint);
    }
}

#[test]
fn waits_for_each_image_pull_that_lacks_nodes_until_that_releases_the_node_or_the_timeout() {
    let released = json!({"progress": {"released": crate::api::NodeSet::from_iter(["uid-new"])}});
    for (is_unschedulable, status, expected) in [
        (false, json!({}), (0, false, Reason::TaintLifted)),
        (true, released, (0, false, Reason::TaintLifted)),
        (true, json!({}), (60, true, Reason::StartupTimeout)),
    ] {
        let mut world = joined();
        world.apply("p", json!({"startupTaint": "warming", "startupTimeout": "60s", "waitForImagePulls": true}));
        let (owners, spec) =
            (json!([{"kind": "Job", "name": "a", "controller": true}]), json!({"for": {"kind": "Job", "name": "a"}}));
        let metadata = json!({"name": "a", "namespace": "team", "ownerReferences": owners});
        let conditions = json!([{"type": "PodScheduled", "message": if is_unschedulable { "no room" } else { "" }}]);
        world.pulls = crate::testing::store([json!({"metadata": metadata, "spec": spec, "status": status})]);
        world.pending_pods =
            crate::testing::store([json!({"metadata": metadata, "status": {"conditions": conditions}})]);
        assert_eq!(lifted(&mut world), Some(expected));
        assert!(world.made.iter().all(|job| !job.nodes.contains(&"new".to_owned())));
    }
}

#[test]
fn is_lifted_again_if_it_comes_back() {
    let mut world = joined();
    let taints = world.nodes["new"].taints.clone();
    world.run(10);
    world.node("new").taints = taints;
    assert_eq!(lifted(&mut world), Some((0, false, Reason::TaintLifted)));
}

#[test]
fn waits_for_every_policy_that_names_it_and_for_no_other() {
    for (key, seconds) in [("warming", 60), ("unrelated", 3)] {
        let mut world = joined();
        world.apply("q", json!({"pull": ["db:1"], "startupTaint": key, "startupTimeout": "60s", "suspend": true}));
        assert_eq!(lifted(&mut world).unwrap().0, seconds);
    }
}
