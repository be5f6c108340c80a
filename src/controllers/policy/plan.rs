//! Plans one reconcile of a policy. Pure.

use jiff::Timestamp;
use serde_json::json;

use super::next_job::NextJob;
use super::node_state::{Evaluation, PolicyEvaluator};
use super::progress::ProgressUpdate;
use super::report::{CONDITIONS, Reporter};
use super::taint::{TaintLift, lifts};
use super::view::View;
use crate::api::{Kind, PolicyStatus};
use crate::cluster::{Effect, Plan};

/// Finished jobs that stay: this many that pull, that clean, and that keep up copies.
const HISTORY: usize = 3;

/// What one reconcile of a policy has decided.
#[derive(Debug, Default)]
pub struct PolicyPlan {
    pub plan: Plan<PolicyStatus>,
    pub lifts: Vec<TaintLift>,
}

pub fn plan(view: &View<'_>, now: Timestamp) -> PolicyPlan {
    let policy = view.policy;
    if policy.metadata.is_deleting() {
        return PolicyPlan::default();
    }
    let evaluator = PolicyEvaluator::new(policy, view, now);
    let evaluation = &Evaluation::new(view, &evaluator, now);
    let old = PolicyStatus { conditions: policy.status.conditions.only(&CONDITIONS), ..policy.status.clone() };
    let (mut status, mut plan) = (old.clone(), Plan::default());

    let bad_schedule = ProgressUpdate::run(evaluation, &mut status, &mut plan);
    let image_copies = &evaluation.image_copies(&status.resolved);
    status.copies = image_copies.copies();
    let next_job = NextJob {
        evaluation,
        image_copies,
        status: &mut status,
        has_bad_schedule: bad_schedule.is_some(),
        plan: &mut plan,
    };
    let refusal = next_job.create();
    plan.effects.extend(tidy_jobs(&evaluator));
    Reporter { evaluation, status: &mut status, bad_schedule, refusal, plan: &mut plan }.report();

    let lifts = lifts(view, &mut plan.requeue, now);
    plan.status = Some(status).filter(|status| *status != old);
    PolicyPlan { plan, lifts }
}

/// Stops superseded jobs, passes a changed pace on to running ones, and deletes the oldest finished ones.
fn tidy_jobs(evaluator: &PolicyEvaluator<'_>) -> Vec<Effect> {
    let (pace, mut effects) = (&evaluator.policy.spec.pace, Vec::new());
    let (mut finished_cleans, mut finished_pulls, mut finished_upkeep) = (0, 0, 0);
    for child in evaluator.children.iter().rev().filter(|child| !child.job.metadata.is_deleting()) {
        let target = Kind::IMAGE_JOB.target(&child.job.metadata);
        let is_unwanted = if child.job.is_finished() {
            let count = match child.origin.purpose {
                purpose if purpose.cleans() => &mut finished_cleans,
                purpose if purpose.is_upkeep() => &mut finished_upkeep,
                _ => &mut finished_pulls,
            };
            *count += 1;
            *count > HISTORY
        } else {
            !child.is_current
        };
        if is_unwanted {
            effects.push(Effect::Delete(target));
        } else if child.is_running() && child.spec.pace != *pace {
            effects.push(Effect::Patch(target, json!({"spec": pace})));
        }
    }
    effects
}
