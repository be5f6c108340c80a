//! Holders that serve a job, and what its nodes do when the registry fails.

use super::*;
use crate::protocol::{CopyTerms, ImageIdentity, PullTask};
use crate::testing::{holder_inventory, store};

const IMAGE: &str = "a.io/app:0";
const OUTAGE: (Reason, &str) = (Reason::PullFailed, "unexpected status: 503 Service Unavailable");
const MISSING: (Reason, &str) = (Reason::ImageNotFound, "a.io/app:0: not found");
const REFUSAL: (Reason, &str) = (Reason::PullDenied, "unexpected status: 403 Forbidden");

/// A job for `n0`. The other nodes hold the image with these IDs, and with the digest that follows from each.
fn with_holders(mut spec: Value, ids: &[u8]) -> Bench {
    (spec["pull"], spec["nodeNames"]) = (json!([IMAGE]), json!(["n0"]));
    let mut bench = Bench::new(spec, 1 + ids.len());
    let inventory = |(number, id): (usize, &u8)| {
        let names = [IMAGE.to_owned(), format!("a.io/app@{}", hash(id + 100))];
        holder_inventory(
            &format!("n{}", number + 1),
            json!([{"id": hash(*id), "names": names, "bytes": 1 << 30, "layers": "All"}]),
        )
    };
    bench.inventories = store(ids.iter().enumerate().map(inventory));
    (bench.settings.endpoint, bench.reports.key) = (Some(String::new()), Some(Ok("key".to_owned())));
    bench
}

fn for_team(resolved: Value) -> Value {
    let request = json!({"apiVersion": "", "kind": "ImagePull", "namespace": "team", "name": "it", "uid": "it", "resolved": resolved});
    json!({"requestedBy": request, "pullMethod": "Kubelet", "ifRegistryFails": "CopyFromNodes", "retries": 0})
}

impl Bench {
    fn serving_nodes(&self) -> Vec<&str> {
        self.status().progress.iter().flat_map(|it| &it.holders.tasks).map(|task| task.node.as_str()).collect()
    }

    fn pull_order(&self, task: &NodeTask) -> PullTask {
        let Task::Pull(order) = self.order(task, None) else { panic!("it does not pull") };
        order
    }

    /// Fails the node's first pull, and returns the terms on which it then copies the image, if it does.
    fn fail_with(&mut self, (reason, message): (Reason, &str)) -> Option<CopyTerms> {
        self.pass();
        self.end(&self.tasks()[0], failed_pulls(&[(0, reason, message)]));
        let starts = self.pass().starts;
        self.pull_order(starts.iter().find(|task| task.step == Step::Pull)?).images.remove(0).copy
    }
}

#[test]
fn a_holder_starts_beside_the_first_pull_is_not_counted_and_is_replaced_when_it_ends() {
    let mut bench = with_holders(json!({}), &[1, 1]);
    let [holder, pull] = &bench.pass().starts[..] else { panic!("{:?}", bench.status()) };
    assert_eq!((holder.step, &*holder.node, bench.status().active), (Step::Serve, "n1", 1));
    assert!(bench.pull_order(pull).channel.unwrap().shares);
    bench.set_pod(pull, State::Running);
    bench.set_pod(holder, State::Running);
    assert!(bench.pass().starts.is_empty());

    bench.set_pod(holder, exited(137, ""));
    bench.pass();
    assert_eq!(bench.serving_nodes(), ["n2"]);
    bench.now = 20;
    bench.pass();
    assert_eq!(bench.serving_nodes(), [""; 0], "its pod never started");
    bench.end_all(&Summary::default(), None);
    assert_eq!(bench.counts(), (Phase::Completed, 1, 0, 0));
}

#[test]
fn no_holder_serves_a_job_that_does_not_share_or_a_team_that_the_registry_has_not_answered() {
    let confirmed = |id| json!([{"image": IMAGE, "digest": hash(id)}]);
    for (spec, expected) in [
        (json!({"share": false}), &[][..]),
        (json!({"dryRun": true}), &[]),
        (for_team(json!([])), &[]),
        (for_team(confirmed(103)), &[]),
        (for_team(confirmed(102)), &["n2"]),
    ] {
        let mut bench = with_holders(spec.clone(), &[1, 2]);
        bench.pass();
        assert_eq!(bench.serving_nodes(), expected, "{spec}");
    }
}

#[test]
fn what_is_copied_depends_on_the_registrys_answer_and_on_who_asks() {
    let job = json!({"ifRegistryFails": "CopyFromNodes", "retries": 0});
    let mut of_policy = job.clone();
    of_policy["resolved"] = json!([{"image": IMAGE, "digest": hash(102)}]);
    let team = for_team(of_policy["resolved"].clone());
    let (by_id, by_digest) = (ImageIdentity::Id(Mark::of(&hash(1)).unwrap()), ImageIdentity::Digest(hash(102)));
    for (case, spec, ids, answer, expected) in [
        ("an outage", &job, &[1, 1][..], OUTAGE, Some((&by_id, false))),
        ("a 404", &job, &[1], MISSING, Some((&by_id, false))),
        ("a refusal", &job, &[1], REFUSAL, Some((&by_id, true))),
        ("the node's own fault", &job, &[1], (Reason::PullFailed, "failed to extract layer"), None),
        ("holders that disagree", &job, &[1, 2], OUTAGE, None),
        ("no holder", &job, &[], OUTAGE, None),
        ("the default", &json!({"retries": 0}), &[1], OUTAGE, None),
        ("a policy's digest", &of_policy, &[1, 2], OUTAGE, Some((&by_digest, false))),
        ("a policy's digest that no node has", &of_policy, &[1], OUTAGE, None),
        ("a team's digest", &team, &[1, 2], OUTAGE, Some((&by_digest, false))),
        ("a team that is refused", &team, &[1, 2], REFUSAL, None),
        ("a team with no digest", &for_team(json!([])), &[1], OUTAGE, None),
    ] {
        let mut bench = with_holders(spec.clone(), ids);
        let terms = bench.fail_with(answer);
        assert_eq!(terms.as_ref().map(|it| (&it.identity, it.must_be_local)), expected, "{case}");
        assert_eq!(bench.status().phase == Phase::Failed, expected.is_none(), "{case}");
    }
}

#[test]
fn a_failure_says_what_the_registry_answered_and_what_would_have_helped() {
    let copies = json!({"ifRegistryFails": "CopyFromNodes", "retries": 0});
    for (spec, ids, words) in [
        (json!({"retries": 0}), [1, 1], "Its layers are on n1, n2: with ifRegistryFails: CopyFromNodes"),
        (copies, [1, 2], "It was not copied: n1, n2 do not agree"),
    ] {
        let mut bench = with_holders(spec, &ids);
        bench.fail_with(OUTAGE);
        let message = &bench.status().failures[0].message;
        assert!(message.starts_with(OUTAGE.1) && message.contains(words), "{message}");
    }
}

#[test]
fn a_copy_that_fails_uses_up_a_retry_which_begins_with_the_registry() {
    let mut bench = with_holders(json!({"ifRegistryFails": "CopyFromNodes", "retries": 1}), &[1]);
    bench.fail_with(OUTAGE).unwrap();
    assert_eq!(bench.fail_with((Reason::PullFailed, "no node has all of its layers")), None);
    bench.now = 4;
    assert_eq!((bench.tasks()[0].attempt, bench.tasks()[0].images.get(0)), (1, Some(ImageState::Wanted)));
    bench.fail_with(OUTAGE).unwrap();
    bench.end_all(&Summary::default(), None);
    let warning = &bench.status().warnings[0];
    assert!(
        bench.status().phase == Phase::Completed
            && warning.reason == Reason::Copied
            && warning.message.ends_with(OUTAGE.1)
    );
}
