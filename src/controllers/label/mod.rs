//! The controller that gives an ImagePull to each workload that is labelled, or whose namespace is.
//!
//! This file does the I/O around [`plan`], which decides.

pub mod plan;
pub mod view;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use tracing::instrument;

use self::view::View;
use crate::api::{AppKind, Duration, Kind, Reason};
use crate::cluster::{ApiClient, Effect, Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;
use crate::tenants::App;

pub const NAME: &str = "label";
const CONCURRENCY: u16 = 4;
/// No watch reports that a quota or an admission rule has changed.
const AFTER_REFUSAL: Duration = Duration::seconds(600);

struct LabelContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
}

/// Runs the controller until the future is dropped. A key stands for the workloads of that name, of whatever kind.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::DEPLOYMENT, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, Kind::DEPLOYMENT)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(LabelContext { shared, triggers }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "workload", namespace = app.namespace(), object = app.name()))]
async fn reconcile(app: Arc<ObjectKey>, context: Arc<LabelContext>) -> Result<Action, Error> {
    context.triggers.paced(&app, observe_plan_apply(&app, &context.shared)).await
}

fn error_policy(app: Arc<ObjectKey>, error: &Error, context: Arc<LabelContext>) -> Action {
    Action::requeue(context.triggers.back_off(&app, error))
}

async fn observe_plan_apply(app: &ObjectKey, shared: &Context) -> Result<Requeue, Error> {
    let namespace = app.namespace().unwrap_or_default();
    let plan = View::new(&shared.state(), namespace, app.name()).map(|view| plan::plan(&view)).unwrap_or_default();
    shared.api.apply(plan.deletions).await?;
    let mut requeue = Requeue::default();
    for kind in plan.to_create {
        requeue.merge(create(&shared.api, kind, namespace, app.name()).await?);
    }
    Ok(requeue)
}

/// The caches do not keep workloads' UIDs, so the owner is read here.
async fn create(api: &ApiClient, kind: AppKind, namespace: &str, name: &str) -> Result<Requeue, Error> {
    let mut requeue = Requeue::default();
    let Some(stored) = api.get_raw(kind.kind(), namespace, name).await? else { return Ok(requeue) };
    let owner = stored.decode::<App>()?.metadata;
    if owner.is_deleting() {
        return Ok(requeue);
    }
    match api.create(Kind::IMAGE_PULL, &plan::image_pull(kind, &owner)).await {
        Err(error) if error.is_forbidden() => {
            let message = format!("Its images are not pre-pulled, since its ImagePull was refused: {error}");
            api.apply(vec![Effect::warning(&kind.kind().target(&owner), Reason::ImagePullRefused, message)]).await?;
            requeue.by(AFTER_REFUSAL.after(Timestamp::now()));
        }
        Err(error) if !error.is_already_exists() => return Err(error),
        _ => {}
    }
    Ok(requeue)
}
