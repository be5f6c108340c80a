//! The AdmissionCheck controller. It says whether each of Stowage's checks can be used.

pub mod plan;
pub mod view;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use tracing::instrument;

use self::view::{View, asker};
use crate::api::Kind;
use crate::cluster::{Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;
use crate::kueue::Version;

pub const NAME: &str = "admissioncheck";
const CONCURRENCY: u16 = 16;
/// The Controller uses it only to name its keys. Requests go to the version that is served.
const KIND: Kind = Version::Beta2.check();

struct CheckContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(KIND, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, KIND)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(CheckContext { shared, triggers }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "AdmissionCheck", object = check.name()))]
async fn reconcile(check: Arc<ObjectKey>, context: Arc<CheckContext>) -> Result<Action, Error> {
    context.triggers.paced(&check, observe_plan_apply(&check.key(), &context)).await
}

fn error_policy(check: Arc<ObjectKey>, error: &Error, context: Arc<CheckContext>) -> Action {
    context.shared.api.slots.write().withdraw(&asker(check.name()));
    Action::requeue(context.triggers.back_off(&check, error))
}

async fn observe_plan_apply(name: &str, context: &CheckContext) -> Result<Requeue, Error> {
    let api = &context.shared.api;
    let (target, plan) = {
        let (state, refusals, mut slots) = (context.shared.state(), api.refusals.read(), api.slots.write());
        let Some(view) = View::new(&state, name, &refusals) else {
            slots.withdraw(&asker(name));
            return Ok(Requeue::default());
        };
        (view.kind.target(&view.check.metadata), plan::plan(&view, &mut slots, Timestamp::now()))
    };
    api.apply_plan(&target, plan).await
}
