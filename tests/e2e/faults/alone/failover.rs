//! Two replicas, and an upgrade.

use std::time::{Duration, Instant};

use crate::local_only;
use crate::support::*;

/// Signals the leader, and returns it with the time that the other replica took to lead.
fn depose(how: &str) -> (Value, Duration) {
    let old = leader();
    let pod = manager_pods().into_iter().find(|pod| pod["metadata"]["name"] == old.as_str()).unwrap();
    if how == "TERM" {
        // A deleted pod is not restarted under the name that holds the lease.
        Object::named("v1", "Pod", NAMESPACE, &old).delete("Background");
    } else {
        signal(&pod, how);
    }
    let started = Instant::now();
    eventually("a new leader", || ![old.as_str(), ""].contains(&leader().as_str()));
    (pod, started.elapsed())
}

#[test]
fn a_job_outlives_an_upgrade_and_two_changes_of_leader() {
    local_only!();
    complete("inventories", json!({"remove": ["none"]}));
    let gate = Gate::shut();
    let image = gate.sample("failover/app:1");
    let job = start_job("failover", json!({"pull": [image], "parallelism": 1}));
    let object = |version: &str, kind: &str, spec: Value| create(manifest_of(version, kind, "", "failover", spec));
    let stored = [
        object("eraser.sh/v1alpha1", "ImageList", json!({"images": ["app"]})),
        object("stowage.dev/v1alpha1", "ImageCheckConfig", json!({"maxNodes": 3})),
        object("stowage.dev/v1alpha1", "NodeImagePolicy", json!({"keep": ["app:*"]})),
        create(team::check("upgraded", "stowage.dev/images", Some("failover"))),
        Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node(1)),
    ];
    let identities = || {
        stored
            .iter()
            .chain([&job])
            .map(|object| (object.get()["metadata"]["uid"].take(), object.get()["spec"].take()))
            .collect::<Vec<_>>()
    };
    stored[3].until("the probe", |check| check.condition("HelperReady")["status"] == "True");
    let statuses = || stored.iter().map(|object| object.get()["status"].take()).collect::<Vec<_>>();
    stored[2].until("its status", |policy| policy.condition("Ready").is_object());
    stored[0].until("its status", |list| list["status"].is_object());
    let before = (identities(), statuses());
    gate.until_pulls_wait(1);

    let _values = helm_values(json!({"replicas": 2, "logLevel": "debug"}));
    let (_, after_stop) = depose("TERM");
    until_manager_settles();
    // To the others, a frozen leader is a dead one; but it comes back, and must find that it no longer leads.
    let (frozen, after_freeze) = depose("STOP");
    signal(&frozen, "CONT");
    eventually("the old leader to stand by", || log_of(&frozen, "manager").contains("lost the lease"));
    report(&format!("failover: {after_stop:.1?} after a stop, {after_freeze:.1?} after a freeze"));
    // The first is quicker than any expiry, and the second no quicker than the old leader's mandate.
    assert!(after_stop < Duration::from_secs(10) && after_freeze > Duration::from_secs(10));

    assert_eq!(statuses(), before.1);
    gate.open();
    assert_eq!(
        (ends(&job, "Completed")["succeeded"].take(), holders(&image), identities()),
        (json!(3), vec![1, 2, 3], before.0)
    );
    assert_eq!(manager_writes().iter().filter(|write| write.starts_with("create pods failover-")).count(), 3);
    assert!(manager_page("metrics").contains("stowage_leader 1"));
}
