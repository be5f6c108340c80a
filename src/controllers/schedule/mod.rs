//! The controller of Eraser's schedule. It starts the scheduled runs, and stores the last good configuration.
//!
//! There is one schedule, so it has one key, which names no object.

pub mod plan;
pub mod report;
#[cfg(test)]
mod tests;
pub mod view;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Controller};
use tracing::instrument;

use self::view::View;
use crate::api::Kind;
use crate::cluster::{Applied, Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;

pub const NAME: &str = "schedule";

struct ScheduleContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::CONFIG_MAP, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, Kind::CONFIG_MAP)
        .run(reconcile, error_policy, Arc::new(ScheduleContext { shared, triggers }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "Schedule", object = schedule.name()))]
async fn reconcile(schedule: Arc<ObjectKey>, context: Arc<ScheduleContext>) -> Result<Action, Error> {
    context.triggers.paced(&schedule, observe_plan_apply(&context.shared)).await
}

fn error_policy(schedule: Arc<ObjectKey>, error: &Error, context: Arc<ScheduleContext>) -> Action {
    Action::requeue(context.triggers.back_off(&schedule, error))
}

async fn observe_plan_apply(context: &Context) -> Result<Requeue, Error> {
    let api = &context.api;
    let plan = {
        let (state, refusals) = (context.state(), api.refusals.read());
        let Some(view) = View::new(&state, &refusals) else { return Ok(Requeue::default()) };
        plan::plan(&view, Timestamp::now())
    };
    plan.log();
    for effects in [plan.before, plan.effects] {
        if api.apply(effects).await? == Applied::Refused {
            return Ok(Requeue::soon());
        }
    }
    Ok(plan.requeue)
}
