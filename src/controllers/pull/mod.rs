//! The ImagePull controller. It has a team's images on the nodes that the team's pods could use, through ImageJobs.
//!
//! This file does the I/O around [`plan`], which decides.

mod demand;
pub mod plan;
mod report;
#[cfg(test)]
mod tests;
pub mod view;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use tracing::instrument;

use self::view::{AppReads, View};
use crate::api::{Duration, ImagePull, Kind};
use crate::cluster::{ApiClient, Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;
use crate::pods::Pod;
use crate::tenants::App;

pub const NAME: &str = "imagepull";
const CONCURRENCY: u16 = 16;

struct PullContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::IMAGE_PULL, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, Kind::IMAGE_PULL)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(PullContext { shared, triggers }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "ImagePull", namespace = pull.namespace(), object = pull.name()))]
async fn reconcile(pull: Arc<ObjectKey>, context: Arc<PullContext>) -> Result<Action, Error> {
    context.triggers.paced(&pull, observe_plan_apply(&pull.key(), &context.shared)).await
}

fn error_policy(pull: Arc<ObjectKey>, error: &Error, context: Arc<PullContext>) -> Action {
    Action::requeue(context.triggers.back_off(&pull, error))
}

async fn observe_plan_apply(key: &str, shared: &Context) -> Result<Requeue, Error> {
    let (api, pull) = (&shared.api, shared.tenants.pulls.get(key));
    let reads = match &pull {
        Some(pull) if shared.eraser.settings().serves_image_pulls => read_app(api, pull).await?,
        _ => AppReads::default(),
    };
    // The ImagePull may have changed meanwhile. That change triggers another reconcile.
    if shared.tenants.pulls.get(key) != pull {
        return Ok(Requeue::default());
    }
    let planned = {
        let (state, refusals) = (shared.state(), api.refusals.read());
        let Some(view) = View::new(&state, key, &reads, &refusals) else { return Ok(Requeue::default()) };
        plan::plan(&view, Timestamp::now())
    };
    let target = Kind::IMAGE_PULL.target(&pull.map(|pull| pull.metadata.clone()).unwrap_or_default());
    let requeue = api.apply_plan(&target, planned.plan).await?;
    if let Some(outcome) = planned.outcome {
        shared.metrics.image_pull_settled(outcome);
    }
    // A reconcile reads every node.
    Ok(requeue.with_pause(Duration::milliseconds(50 + shared.nodes.all().len() as u64 / 4)))
}

/// The caches keep only hashes of workloads' images, so the one that an ImagePull is for is read whole.
async fn read_app(api: &ApiClient, pull: &ImagePull) -> Result<AppReads, Error> {
    let (Some(wanted), namespace) = (&pull.spec.workload, &pull.metadata.namespace) else {
        return Ok(AppReads::default());
    };
    let stored = api.get_raw(wanted.kind.kind(), namespace, &wanted.name).await?;
    let app = stored.map(|stored| stored.decode::<App>().map_err(|error| error.to_string()));
    let mut running_on = BTreeSet::new();
    if let Some(Ok(app)) = app.as_ref().filter(|_| pull.spec.node_limit.is_some()) {
        let note = |pod: Pod| running_on.extend((!pod.is_finished()).then_some(pod.node));
        api.for_each_pod_in(namespace, &app.pod_labels, note).await?;
    }
    Ok(AppReads { app, running_on })
}
