//! The ImageList controller. It runs each generation of the list once, through ImageJobs that the list owns.

pub mod plan;
#[cfg(test)]
mod tests;
pub mod view;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use tracing::instrument;

use self::view::View;
use crate::api::Kind;
use crate::cluster::{Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;

pub const NAME: &str = "imagelist";
const CONCURRENCY: u16 = 16;

struct ListContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::IMAGE_LIST, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, Kind::IMAGE_LIST)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(ListContext { shared, triggers }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "ImageList", object = list.name()))]
async fn reconcile(list: Arc<ObjectKey>, context: Arc<ListContext>) -> Result<Action, Error> {
    context.triggers.paced(&list, observe_plan_apply(&list.key(), &context)).await
}

fn error_policy(list: Arc<ObjectKey>, error: &Error, context: Arc<ListContext>) -> Action {
    Action::requeue(context.triggers.back_off(&list, error))
}

async fn observe_plan_apply(name: &str, context: &ListContext) -> Result<Requeue, Error> {
    let api = &context.shared.api;
    let (target, plan) = {
        let (state, refusals) = (context.shared.state(), api.refusals.read());
        let Some(view) = View::new(&state, name, &refusals) else { return Ok(Requeue::default()) };
        (Kind::IMAGE_LIST.target(&view.list.metadata), plan::plan(&view, Timestamp::now()))
    };
    api.apply_plan(&target, plan).await
}
