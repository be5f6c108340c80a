//! The NodeImagePolicy controller. It keeps images on nodes and cleans the nodes, through ImageJobs that it owns.
//!
//! This file does the I/O around [`plan`], which decides.

mod cron;
mod jobs;
mod next_job;
mod node_state;
pub mod plan;
mod progress;
mod refresh;
mod report;
mod taint;
#[cfg(test)]
mod tests;
pub mod view;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use parking_lot::Mutex;
use tracing::instrument;

use self::plan::PolicyPlan;
use self::taint::TaintLift;
use self::view::View;
use crate::api::{Duration, Kind, NodeImagePolicy};
use crate::cluster::{Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;

pub const NAME: &str = "nodeimagepolicy";
const CONCURRENCY: u16 = 16;
/// No watch reports a change in RBAC, so a missing permission is asked about again this often.
const ASK_AGAIN: Duration = Duration::seconds(10);
const LIFTS_AT_ONCE: usize = 8;

/// What the API server last said when it was asked whether nodes may be patched.
#[derive(Clone, Copy)]
enum Permission {
    Granted,
    Denied { at: Timestamp },
}

struct PolicyContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
    permission: Mutex<Option<Permission>>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::POLICY, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, Kind::POLICY)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(PolicyContext { shared, triggers, permission: Mutex::default() }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "NodeImagePolicy", object = policy.name()))]
async fn reconcile(policy: Arc<ObjectKey>, context: Arc<PolicyContext>) -> Result<Action, Error> {
    context.triggers.paced(&policy, observe_plan_apply(&policy.key(), &context)).await
}

fn error_policy(policy: Arc<ObjectKey>, error: &Error, context: Arc<PolicyContext>) -> Action {
    Action::requeue(context.triggers.back_off(&policy, error))
}

async fn observe_plan_apply(name: &str, context: &PolicyContext) -> Result<Requeue, Error> {
    let (shared, api) = (&context.shared, &context.shared.api);
    let Some(policy) = shared.policies.get(name) else { return Ok(Requeue::default()) };
    let may_untaint = policy.spec.startup_taint.is_none() || may_untaint(&policy, context).await?;
    let to_check = view::nodes_to_check(&policy, &shared.nodes.all(), Timestamp::now());
    let idle_nodes = shared.activity.idle_among(to_check, api).await;
    let (target, PolicyPlan { mut plan, lifts }) = {
        let (state, refusals) = (shared.state(), api.refusals.read());
        let Some(view) = View::new(&state, name, &refusals, may_untaint, &idle_nodes) else {
            return Ok(Requeue::default());
        };
        (Kind::POLICY.target(&view.policy.metadata), plan::plan(&view, Timestamp::now()))
    };
    if !may_untaint {
        plan.requeue.by(ASK_AGAIN.after(Timestamp::now()));
    }
    // Taints are lifted beside the plan, so that a node which cannot be patched holds up nothing else.
    let lifts = futures::stream::iter(lifts).map(|lift| lift_taint(lift, context)).buffer_unordered(LIFTS_AT_ONCE);
    let (lifted, requeue) = futures::join!(lifts.collect::<Vec<_>>(), api.apply_plan(&target, plan));
    lifted.into_iter().collect::<Result<(), _>>()?;
    // A reconcile reads every node, and in a large cluster some node is always changing.
    Ok(requeue?.with_pause(Duration::milliseconds(200 + shared.nodes.all().len() as u64 / 4)))
}

/// A yes stands until a patch is refused or a policy is edited, so that nothing is sent at rest.
async fn may_untaint(policy: &NodeImagePolicy, context: &PolicyContext) -> Result<bool, Error> {
    let is_edited = policy.metadata.generation != policy.status.observed_generation;
    let known = context.permission.lock().filter(|_| !is_edited);
    match known {
        Some(Permission::Granted) => Ok(true),
        Some(Permission::Denied { at }) if Timestamp::now() < ASK_AGAIN.after(at) => Ok(false),
        _ => {
            let is_allowed = context.shared.api.may("patch", Kind::NODE).await?;
            let permission = if is_allowed { Permission::Granted } else { Permission::Denied { at: Timestamp::now() } };
            *context.permission.lock() = Some(permission);
            Ok(is_allowed)
        }
    }
}

async fn lift_taint(TaintLift { untaint, events }: TaintLift, context: &PolicyContext) -> Result<(), Error> {
    tracing::debug!("decided to {untaint}");
    let outcome = context.shared.api.apply(vec![untaint]).await;
    if outcome.as_ref().is_err_and(Error::is_forbidden) {
        *context.permission.lock() = None;
    }
    outcome?;
    context.shared.api.apply(events).await?;
    Ok(())
}
