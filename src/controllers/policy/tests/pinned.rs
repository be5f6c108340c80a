//! A policy's jobs, their names, and its stored progress. All of these outlive an upgrade.

use super::super::jobs::{JobOrigin, manifest};
use super::*;
use crate::testing::assert_pinned;

fn spec() -> Value {
    let clean = json!({"schedule": "0 3 * * *", "unusedFor": "72h", "targetDiskPercent": 60});
    json!({"pull": ["app:1"], "clean": clean, "startupTaint": "stowage.dev/warming"})
}

#[test]
fn the_job_of_each_purpose() {
    use Purpose::*;

    use crate::controllers::policy::jobs::Details;
    let policy = &World::new(&["a"], spec()).policies["p"];
    let jobs = [Rollout, Pull, Retry, Refresh, Clean, Disk, Room, Replicate, Confirm].map(|purpose| {
        let origin = JobOrigin { number: 7, purpose, time: at(5), work: purpose.work(&policy.spec), everywhere: true };
        let (resolved, keep_layers_on) = (Vec::new(), vec!["a".to_owned()]);
        manifest(
            policy,
            &origin,
            Details { nodes: NodeChoice::default(), disk_percent: Some(70), resolved, keep_layers_on },
        )
    });
    assert_pinned("policy-jobs", &jobs);
}

#[test]
fn stored_progress() {
    let mut world = World::new(&["a"], spec());
    world.faults.insert("a".to_owned(), Reason::PullFailed);
    world.run(15);
    assert_pinned("policy-progress", &world.policies["p"].status.progress);
}
