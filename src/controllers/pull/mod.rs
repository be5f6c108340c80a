//! The ImagePull controller. It has a team's images on the nodes that the team's pods could use, through ImageJobs.
//!
//! This file does the I/O around [`plan`], which decides.

mod choice;
mod demand;
mod groundwork;
mod jobs;
mod next_job;
mod node_state;
pub mod plan;
mod reads;
mod report;
mod rollout;
#[cfg(test)]
mod tests;
pub mod view;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use tracing::instrument;

use self::reads::Reader;
use self::view::{Reads, View};
use crate::api::{Duration, Kind};
use crate::cluster::{Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;

pub const NAME: &str = "imagepull";
const CONCURRENCY: u16 = 16;

struct PullContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
    reader: Reader,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::IMAGE_PULL, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| view::triggers(change, state));
    Controller::for_stream_with(keys, store, Kind::IMAGE_PULL)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(PullContext { shared, triggers, reader: Reader::default() }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "ImagePull", namespace = pull.namespace(), object = pull.name()))]
async fn reconcile(pull: Arc<ObjectKey>, context: Arc<PullContext>) -> Result<Action, Error> {
    context.triggers.paced(&pull, observe_plan_apply(&pull.key(), &context)).await
}

fn error_policy(pull: Arc<ObjectKey>, error: &Error, context: Arc<PullContext>) -> Action {
    Action::requeue(context.triggers.back_off(&pull, error))
}

async fn observe_plan_apply(key: &str, context: &PullContext) -> Result<Requeue, Error> {
    let shared = &context.shared;
    let api = &shared.api;
    let pull = shared.tenants.pulls.get(key);
    let reads = match &pull {
        Some(pull) if shared.eraser.settings().serves_image_pulls => context.reader.read(shared, pull).await?,
        _ => {
            context.reader.forget(key);
            Reads::default()
        }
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
    let mut requeue = shared.team_jobs.apply_plan(api, &shared.jobs, &target, planned.plan).await?;
    requeue.merge(Requeue { at: reads.pods_expire, ..Requeue::default() });
    if let Some(outcome) = planned.outcome {
        shared.metrics.image_pull_settled(outcome);
    }
    // A reconcile reads every node.
    Ok(requeue.with_pause(Duration::milliseconds(50 + shared.nodes.all().len() as u64 / 4)))
}
