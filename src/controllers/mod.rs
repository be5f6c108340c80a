//! The controllers. Each folder has the same shape:
//!
//! - `mod.rs` runs a `kube::runtime::Controller`, with its `reconcile` and `error_policy`. It does all the I/O.
//! - `view.rs` says which changes trigger a reconcile, and what a reconcile reads from the caches. Pure.
//! - `plan.rs` decides what to write. Pure.

pub mod check;
pub mod job;
pub mod label;
pub mod list;
pub mod policy;
pub mod pull;
pub mod schedule;
pub mod unpin;
pub mod workload;

use std::sync::Arc;

use futures::FutureExt;

use crate::context::Context;

/// Runs every controller, until the future is dropped.
pub async fn run(context: &Arc<Context>) {
    let mut controllers = vec![
        job::run(context.clone()).boxed_local(),
        policy::run(context.clone()).boxed_local(),
        pull::run(context.clone()).boxed_local(),
        unpin::run(context.clone()).boxed_local(),
        list::run(context.clone()).boxed_local(),
        schedule::run(context.clone()).boxed_local(),
        schedule::report::run(context.clone()).boxed_local(),
    ];
    if context.eraser.settings().serves_image_pulls {
        controllers.push(label::run(context.clone()).boxed_local());
    }
    if context.kueue.is_some() {
        controllers.extend([check::run(context.clone()).boxed_local(), workload::run(context.clone()).boxed_local()]);
    }
    futures::future::join_all(controllers).await;
}

/// Makes the controllers' series, at zero, before any of them runs.
pub fn register_metrics(context: &Context) {
    for name in [job::NAME, policy::NAME, pull::NAME, unpin::NAME, list::NAME, schedule::NAME, schedule::report::NAME] {
        context.metrics.reconciles(name);
    }
    if context.eraser.settings().serves_image_pulls {
        context.metrics.reconciles(label::NAME);
    }
    if context.kueue.is_some() {
        for name in [check::NAME, workload::NAME] {
            context.metrics.reconciles(name);
        }
        for is_warm in [true, false] {
            context.metrics.admitted_pods(is_warm);
        }
        for (state, reason) in workload::final_answers() {
            context.metrics.verdicts(state, reason);
        }
    }
}
