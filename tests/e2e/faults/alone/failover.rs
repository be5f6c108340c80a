//! Two replicas, and an upgrade.

use jiff::{SignedDuration, Timestamp};

use crate::local_only;
use crate::support::*;

/// Signals the leader, and returns it with the time for which no replica wrote the Lease.
fn depose(how: &str) -> (Value, SignedDuration) {
    let old = leader();
    let pod = manager_pods().into_iter().find(|pod| pod["metadata"]["name"] == old.as_str()).unwrap();
    if how == "TERM" {
        // A deleted pod is not restarted under the name that holds the lease.
        Object::named("v1", "Pod", NAMESPACE, &old).delete("Background");
    } else {
        signal(&pod, how);
    }
    let gap = until("another replica to write the Lease", || {
        let writes = lease_writes();
        let last = writes.iter().rposition(|write| pod_of(write) == old).unwrap();
        let claim = writes.get(last + 1).ok_or("none has")?;
        Ok::<_, &str>(received(claim).duration_since(received(&writes[last])))
    });
    (pod, gap)
}

/// The audit log's entries for writes of the Lease that succeeded, oldest first. All their times are from one clock.
fn lease_writes() -> Vec<Value> {
    let mut writes = manager_requests();
    writes.retain(|request| {
        request["objectRef"]["resource"] == "leases"
            && matches!(request["verb"].text(), "create" | "update")
            && request["responseStatus"]["code"].as_u64().is_some_and(|code| code < 300)
    });
    writes.sort_by_key(received);
    writes
}

fn pod_of(request: &Value) -> &str {
    request["user"]["extra"]["authentication.kubernetes.io/pod-name"][0].text()
}

fn received(request: &Value) -> Timestamp {
    request["requestReceivedTimestamp"].text().parse().unwrap()
}

/// Asserts that each write since `start` came from the Lease's holder, and ended before the next one took over.
fn assert_only_leaders_wrote(start: Timestamp) {
    let writes: Vec<_> = manager_requests().into_iter().filter(|it| is_write(it) && received(it) >= start).collect();
    let leases = lease_writes();
    assert!(!writes.is_empty());
    for write in writes {
        let ended: Timestamp = write["stageTimestamp"].text().parse().unwrap();
        for moment in [received(&write), ended] {
            let holder = leases.iter().rfind(|lease| received(lease) <= moment).map(pod_of);
            assert_eq!(Some(pod_of(&write)), holder, "{write:#}");
        }
    }
}

#[test]
#[ignore = "slow: run by `make test-faults`"]
fn a_job_outlives_an_upgrade_and_two_changes_of_leader() {
    local_only!();
    let start = Timestamp::now();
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
    let gaps = [after_stop, after_freeze].map(SignedDuration::unsigned_abs);
    report(&format!("failover: {:.1?} after a stop, {:.1?} after a freeze", gaps[0], gaps[1]));
    // A stopped leader releases the Lease. A frozen one's runs out 15 s after its last renewal.
    assert!(after_stop < SignedDuration::from_secs(3));
    assert!((SignedDuration::from_secs(15)..SignedDuration::from_secs(20)).contains(&after_freeze));

    assert_eq!(statuses(), before.1);
    gate.open();
    assert_eq!(
        (ends(&job, "Completed")["succeeded"].take(), holders(&image), identities()),
        (json!(3), vec![1, 2, 3], before.0)
    );
    assert_eq!(manager_writes().iter().filter(|write| write.starts_with("create pods failover-")).count(), 3);
    assert!(manager_page("metrics").contains("stowage_leader 1"));
    assert_only_leaders_wrote(start);
}
