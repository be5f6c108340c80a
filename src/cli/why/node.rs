//! What a node waits for: its startup taints, each pull, its disk and its slots. Pure.

use jiff::Timestamp;

use crate::api::{ImageInventory, ImageJob, NodeImagePolicy, Reason, Step, text};
use crate::cli::answer::Answer;
use crate::cli::output::age;
use crate::nodes::Node;

/// All that the answer rests on.
pub struct Facts {
    pub node: Node,
    pub policies: Vec<NodeImagePolicy>,
    pub jobs: Vec<ImageJob>,
    pub inventory: Option<ImageInventory>,
}

pub fn explain(Facts { node, policies, jobs, inventory }: &Facts, now: Timestamp) -> Vec<Answer> {
    let mut answers = startup_taints(node, policies, now);
    if let Some((_, cause)) = node.skip_reason() {
        answers.push(Answer::fact(format!("No pod of Stowage's can work on {}: {cause}", node.name)));
    }
    for policy in policies {
        let stuck = policy.status.stuck_nodes.iter().filter(|problem| problem.node == node.name);
        let answer = |problem: &crate::api::Problem| {
            Answer::with_next(
                format!("The policy {} is stuck: {problem}", policy.metadata.name),
                remedy(problem.reason),
            )
        };
        answers.extend(stuck.map(answer));
    }
    let tasks: Vec<_> = jobs.iter().filter_map(|job| task_of(job, node, now)).collect();
    if answers.is_empty() && tasks.is_empty() {
        answers.push(Answer::fact(format!("{} waits for nothing of Stowage's", node.name)));
    }
    answers.push(Answer::fact(format!("Slots: {} of Stowage's jobs work there, or wait to", tasks.len())));
    answers.extend(tasks);
    answers.push(disk(node, inventory.as_ref(), now));
    answers
}

/// One for each of Stowage's startup taints that the node holds. It has a next step if waiting is not enough.
pub fn startup_taints(node: &Node, policies: &[NodeImagePolicy], now: Timestamp) -> Vec<Answer> {
    let explain = |key: &str| {
        let by_hand = format!("`kubectl taint node {} {key}-`", node.name);
        let lifts_it =
            |it: &&NodeImagePolicy| it.spec.startup_taint.as_deref() == Some(key) && it.spec.nodes.matches(node);
        let own: Vec<_> = policies.iter().filter(lifts_it).collect();
        let names = text::some_of(own.iter().map(|policy| &policy.metadata.name));
        let missing_permission = |it: &&NodeImagePolicy| {
            it.status.conditions.get("StartupTaint").filter(|it| it.because(Reason::PermissionMissing)).cloned()
        };
        let failure = own.iter().flat_map(|it| &it.status.stuck_nodes).find(|problem| problem.node == node.name);
        let Some(deadline) = own.iter().map(|policy| node.startup_deadline(policy)).max() else {
            let next = format!("lift it with {by_hand}, or give the node a policy with `startupTaint: {key}`");
            return Answer::with_next(format!("It is stranded: no policy lifts its startup taint {key}"), next);
        };
        let held = format!("It holds the startup taint {key} of the policy {names}");
        if let Some(condition) = own.iter().find_map(missing_permission) {
            Answer::with_next(format!("{held}, and is stranded"), condition.message)
        } else if !node.ready {
            Answer::with_next(
                format!("{held}, and is not Ready"),
                "see that the network plugin's pods tolerate the taint",
            )
        } else if let Some(problem) = failure {
            let next = format!(
                "{}. The taint goes at {deadline:.0} in any case, or now with {by_hand}",
                remedy(problem.reason)
            );
            Answer::with_next(
                format!("{held}, behind a pull that fails: {}: {}", problem.reason, problem.message),
                next,
            )
        } else if now > crate::api::Duration::seconds(30).after(deadline) {
            let next = format!("see that Stowage's manager runs, or lift it with {by_hand}");
            Answer::with_next(format!("{held}, which should have been lifted at {deadline:.0}"), next)
        } else {
            Answer::fact(format!("{held} until it has its images, and until {deadline:.0} at the latest"))
        }
    };
    node.startup_taints(policies.iter()).into_iter().map(explain).collect()
}

fn remedy(reason: Reason) -> &'static str {
    match reason {
        Reason::ImageNotFound | Reason::NoPlatformMatch => "correct the image's name in the policy, or push the image",
        Reason::PullDenied | Reason::SecretNotFound | Reason::SecretInvalid => "correct the policy's imagePullSecrets",
        Reason::PullFailed => "repair the registry, or set `ifRegistryFails: CopyFromNodes` in the policy",
        Reason::DiskFull | Reason::DiskPressure | Reason::ImagesEvicted => {
            "free space with `stowage clean`, or enlarge the disk"
        }
        Reason::Timeout => "raise the policy's nodeTimeout",
        _ => "run `stowage doctor`, which names the fix",
    }
}

fn task_of(job: &ImageJob, node: &Node, now: Timestamp) -> Option<Answer> {
    let status = job.status.as_ref().filter(|_| !job.is_finished())?;
    let progress = status.progress.as_ref()?;
    let subject = match job.request() {
        Some(request) => format!("ImageJob {}, for {}", job.metadata.name, request.key()),
        None => format!("ImageJob {}", job.metadata.name),
    };
    let Some(task) = progress.tasks.iter().chain(&progress.holders.tasks).find(|task| task.node == node.name) else {
        let is_to_come = progress.is_untaken(&node.name, &node.uid);
        return is_to_come.then(|| Answer::fact(format!("{subject}: the node's turn has yet to come")));
    };
    let rows = status.pulling.iter().filter(|row| row.node == node.name);
    let rows =
        rows.map(|row| format!("{}, {} of {}", row.image, text::size(row.bytes_done), text::size(row.bytes_total)));
    let is_about_node = |cause: &&String| cause.starts_with(&format!("{} ", node.name)) || status.active == 0;
    let doing = match (rows.collect::<Vec<_>>().join("; "), progress.waiting_cause.as_ref().filter(is_about_node)) {
        (rows, _) if !rows.is_empty() => format!("pulls {rows}"),
        (_, Some(cause)) => format!("is held up: {cause}"),
        _ if task.due > now => format!("tries again at {}, after {} failed attempts", task.due, task.attempt),
        _ if task.step == Step::KubeletPull && job.holds_helpers() => {
            "lets the workload's own pods go first".to_owned()
        }
        _ => format!("has been at the step {} for {}", task.step.name(), age(task.due, now)),
    };
    Some(Answer::fact(format!("{subject}: {doing}")))
}

fn disk(node: &Node, inventory: Option<&ImageInventory>, now: Timestamp) -> Answer {
    let status =
        inventory.filter(|it| it.metadata.controller().is_some_and(|it| it.uid == node.uid)).map(|it| &it.status);
    let level = match status.and_then(|status| Some((status.disk?, status.observed_time))) {
        Some((disk, time)) => {
            format!("{}% of {} was used {} ago", disk.used_percent, text::size(disk.capacity_bytes), age(time, now))
        }
        None => "no job has measured it yet".to_owned(),
    };
    match node.disk_pressure {
        true => Answer::with_next(
            format!("Disk: under pressure, so it gets no pull; {level}"),
            remedy(Reason::DiskPressure),
        ),
        false => Answer::fact(format!("Disk: {level}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, from_json, node};

    #[test]
    fn a_startup_taint_has_a_next_step_only_if_waiting_is_not_enough() {
        let stuck = json!({"stuckNodes": [{"node": "new", "reason": "PullFailed", "message": "503"}]});
        let condition = json!({
            "type": "StartupTaint", "status": "False", "reason": "PermissionMissing", "message": "set it",
            "lastTransitionTime": at(0),
        });
        for (key, pool, status, seconds, expected) in [
            ("warming", "gpu", json!({}), 10, Some(("until it has its images", None))),
            ("warming", "cpu", json!({}), 10, Some(("stranded: no policy", Some("kubectl taint node new warming-")))),
            ("stowage.dev/old", "gpu", json!({}), 10, Some(("stranded: no policy", Some("stowage.dev/old-")))),
            ("dedicated", "gpu", json!({}), 10, None),
            ("warming", "gpu", stuck, 10, Some(("a pull that fails: PullFailed: 503", Some("CopyFromNodes")))),
            ("warming", "gpu", json!({"conditions": [condition]}), 10, Some(("is stranded", Some("set it")))),
            ("warming", "gpu", json!({}), 700, Some(("should have been lifted", Some("manager runs")))),
        ] {
            let mut new = node("new", &[("pool", "gpu")]);
            (new.taints, new.ready_changed) = (vec![from_json(json!({"key": key}))], at(0));
            let spec = json!({"startupTaint": "warming", "nodeSelector": {"pool": pool}});
            let policy = from_json(json!({"metadata": {"name": "p"}, "spec": spec, "status": status}));
            let answer = startup_taints(&new, &[policy], at(seconds)).pop();
            assert_eq!(answer.is_some(), expected.is_some(), "{answer:?}");
            let Some((answer, (cause, next))) = answer.zip(expected) else { continue };
            assert!(answer.cause.contains(cause) && answer.next.is_some() == next.is_some(), "{answer:?}");
            assert!(answer.next.as_deref().unwrap_or_default().contains(next.unwrap_or_default()), "{answer:?}");
        }
    }
}
