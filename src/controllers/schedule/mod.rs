//! Acts on Eraser's configuration: keeps the last good one, starts its scheduled runs, and reports on it.

pub mod plan;
mod report;
#[cfg(test)]
mod tests;

pub use report::Reports;

use std::rc::Rc;

use jiff::Timestamp;

use crate::api::ImageJob;
use crate::cluster::{Cache, Context, Controller, Error, Next, Queue};
use crate::eraser::{Eraser, runs};

const KEY: &str = "schedule";

pub struct Scheduler {
    context: Rc<Context>,
    eraser: Rc<Eraser>,
    jobs: Rc<Cache<ImageJob>>,
    queue: Rc<Queue>,
}

impl Scheduler {
    pub fn new(context: Rc<Context>, eraser: Rc<Eraser>, jobs: Rc<Cache<ImageJob>>) -> Self {
        let queue = Rc::new(Queue::default());
        queue.wake_on(&eraser.configs, || vec![KEY.to_owned()]);
        queue.wake_on(&eraser.states, || vec![KEY.to_owned()]);
        queue.wake_for(&jobs, |job| runs::is_scheduled(job).then(|| KEY.to_owned()));
        Self { context, eraser, jobs, queue }
    }
}

impl Controller for Scheduler {
    const NAME: &'static str = "schedule";

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn reconcile(&self, _: &str) -> Result<Next, Error> {
        // The schedule may have been turned off meanwhile. A cache that recovers wakes this again.
        if self.eraser.configs.stale_reason().or(self.eraser.states.stale_reason()).is_some() {
            return Ok(Next::default());
        }
        let (api, active_config) = (&self.context.api, self.eraser.active_config());
        let state = active_config.source.as_ref().and_then(|source| self.eraser.state_of(source));
        let plan = {
            let (jobs, refusals) = (&self.jobs.all(), &api.refusals.borrow());
            plan::plan(
                &plan::View { active_config: &active_config, state: state.as_deref(), jobs, refusals },
                Timestamp::now(),
            )
        };
        let refused = api.perform(plan.before).await? || api.perform(plan.effects).await?;
        Ok(if refused { Next::at_once() } else { plan.requeue.into() })
    }
}
