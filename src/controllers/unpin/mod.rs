//! The controller that takes away the pins which no NodeImagePolicy asks for any more.
//!
//! It goes by the nodes' inventories, so it also finds the pins of a policy that was deleted while no manager ran.

pub mod plan;
pub mod view;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use tracing::instrument;

use self::view::View;
use crate::api::{Duration, Kind};
use crate::cluster::{Applied, Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;

pub const NAME: &str = "unpin";
const CONCURRENCY: u16 = 4;
/// A reconcile reads every inventory, and nodes that lose their pins together should share a job.
const PAUSE: Duration = Duration::seconds(2);

struct UnpinContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
}

/// Runs the controller until the future is dropped. Its keys are the names of policies, which may be gone.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::POLICY, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, Kind::POLICY)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(UnpinContext { shared, triggers }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "NodeImagePolicy", object = policy.name()))]
async fn reconcile(policy: Arc<ObjectKey>, context: Arc<UnpinContext>) -> Result<Action, Error> {
    context.triggers.paced(&policy, observe_plan_apply(policy.name(), &context)).await
}

fn error_policy(policy: Arc<ObjectKey>, error: &Error, context: Arc<UnpinContext>) -> Action {
    Action::requeue(context.triggers.back_off(&policy, error))
}

async fn observe_plan_apply(name: &str, context: &UnpinContext) -> Result<Requeue, Error> {
    let api = &context.shared.api;
    let plan = {
        let (state, refusals) = (context.shared.state(), api.refusals.read());
        let Some(view) = View::new(&state, name, &refusals) else { return Ok(Requeue::default()) };
        plan::plan(&view, Timestamp::now())
    };
    plan.log();
    let requeue = match api.apply(plan.effects).await? {
        Applied::Done => plan.requeue,
        Applied::Refused => Requeue::soon(),
    };
    Ok(requeue.with_pause(PAUSE))
}
