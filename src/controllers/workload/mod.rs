//! The Workload controller. It answers Kueue for workloads that hold quota, warms those that are next, and parks those
//! with a bad image. It pulls through ImageJobs.
//!
//! Warming looks at all queues together, so it has one key of its own, which names no object.

mod advice;
mod check_progress;
mod children;
pub mod parking;
mod placeholder_pods;
mod placeholders;
pub mod plan;
pub mod presence;
mod pulls;
pub mod report;
mod reservation;
mod targets;
#[cfg(test)]
mod tests;
pub mod triggers;
mod verdict;
pub mod view;
pub mod warming;
mod wide;

pub use reservation::final_answers;

use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::controller::{Action, Config, Controller};
use parking_lot::Mutex;
use tracing::instrument;

use self::report::WorkloadPlan;
use self::triggers::{Memory, WARMING};
use self::view::View;
use crate::api::{Duration, Kind};
use crate::cluster::{Error, ObjectKey, Requeue, Triggers};
use crate::context::Context;
use crate::kueue::{Version, Workload};

pub const NAME: &str = "workload";
const CONCURRENCY: u16 = 16;
/// The Controller uses it only to name its keys. Requests go to the version that is served.
const KIND: Kind = Version::Beta2.workload();
const DRY_RUNS_AT_ONCE: usize = 16;
const WARMING_RETRY: Duration = Duration::seconds(5);

struct WorkloadContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
    memory: Arc<Mutex<Memory>>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(KIND, shared.metrics.reconciles(NAME));
    let memory = Arc::new(Mutex::new(Memory::default()));
    let (listening, [cold, warm]) =
        (memory.clone(), [false, true].map(|is_warm| shared.metrics.admitted_pods(is_warm)));
    shared.subscribe(&triggers, move |change, state, _| {
        let (mut memory, now) = (listening.lock(), Timestamp::now());
        if let Some(is_warm) = memory.has_landed_warm(change, state, now) {
            if is_warm { &warm } else { &cold }.inc();
        }
        memory.triggers(change, state, now)
    });
    Controller::for_stream_with(keys, store, KIND)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(WorkloadContext { shared, triggers, memory }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "Workload", namespace = workload.namespace(), object = workload.name()))]
async fn reconcile(workload: Arc<ObjectKey>, context: Arc<WorkloadContext>) -> Result<Action, Error> {
    context.triggers.paced(&workload, observe_plan_apply(&workload.key(), &context)).await
}

fn error_policy(workload: Arc<ObjectKey>, error: &Error, context: Arc<WorkloadContext>) -> Action {
    Action::requeue(context.triggers.back_off(&workload, error))
}

async fn observe_plan_apply(key: &str, context: &WorkloadContext) -> Result<Requeue, Error> {
    let began = Timestamp::now();
    let plans = loop {
        let (plans, unknown) = {
            let state = context.shared.state();
            let memory = context.memory.lock();
            let refusals = context.shared.api.refusals.read();
            let view = View::new(&state, &memory.recent, &refusals);
            let plans = plan::plan_key(&view, key, Timestamp::now());
            // The time is that of the start, so that a slow refusal is not repeated within this reconcile.
            let unknown = plan::awaiting_dry_runs(&view, key, &plans, began);
            (plans, unknown)
        };
        let Some(kueue) = context.shared.kueue.as_ref().filter(|_| !unknown.is_empty()) else { break plans };
        let dry_runs = futures::stream::iter(unknown);
        let dry_run = |workload: Arc<Workload>| async move { kueue.dry_run(&context.shared.api, &workload).await };
        dry_runs.for_each_concurrent(DRY_RUNS_AT_ONCE, dry_run).await;
    };
    let mut requeue = Requeue::default().with_pause(Duration::milliseconds(if key == WARMING { 250 } else { 20 }));
    for outcome in futures::future::join_all(plans.into_iter().map(|plan| apply(plan, context))).await {
        match outcome {
            Ok(one) => requeue.merge(one),
            // Warming serves every tenant, so one workload's failure must not put it into backoff.
            Err(error) if key == WARMING => {
                context.triggers.report(key, &error);
                requeue.by(WARMING_RETRY.after(Timestamp::now()));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(requeue)
}

async fn apply(
    WorkloadPlan { target, plan, pulled, answer }: WorkloadPlan,
    context: &WorkloadContext,
) -> Result<Requeue, Error> {
    context.memory.lock().recent.note_pulls(&target.namespace, pulled, Timestamp::now());
    let shared = &context.shared;
    let requeue = shared.team_jobs.apply_plan(&shared.api, &shared.jobs, &target, plan).await?;
    if let Some(answer) = answer {
        context.shared.metrics.verdict(answer.state, answer.reason, answer.seconds);
    }
    Ok(requeue)
}
