//! The NodeImagePolicy controller: this file observes and applies, and [`plan`] decides.

mod create_next_job;
mod cron;
mod jobs;
mod node_state;
pub mod plan;
mod report;
mod taint;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::rc::Rc;

use futures::StreamExt;
use jiff::Timestamp;

use self::plan::View;
use self::taint::TaintLift;
use crate::api::{Duration, ImageJob, Kind, NodeImagePolicy};
use crate::cluster::{Cache, Context, Controller, Error, Next, Queue};

/// No watch reports a change in RBAC, so a missing permission is asked about again this often.
const ASK_AGAIN: Duration = Duration::seconds(10);
const LIFTS_AT_ONCE: usize = 8;

pub struct Policies {
    context: Rc<Context>,
    policies: Rc<Cache<NodeImagePolicy>>,
    jobs: Rc<Cache<ImageJob>>,
    queue: Rc<Queue>,
    /// Whether nodes may be patched, and when the API server said so.
    permission: Cell<Option<(bool, Timestamp)>>,
}

impl Policies {
    pub fn new(context: Rc<Context>, policies: Rc<Cache<NodeImagePolicy>>, jobs: Rc<Cache<ImageJob>>) -> Self {
        let (queue, cache) = (Rc::new(Queue::default()), policies.clone());
        let all = move || cache.all().keys().cloned().collect();
        // Policies that share a taint wait for each other, so any change may matter to any of them.
        queue.wake_on(&policies, all.clone());
        queue.wake_on(&jobs, all.clone());
        queue.wake_on(&context.nodes, all.clone());
        queue.wake_on(&context.inventories, all);
        Self { context, policies, jobs, queue, permission: Cell::default() }
    }

    /// A yes stands until a patch is refused or a policy is edited, so that nothing is sent at rest.
    async fn may_untaint(&self, policy: &NodeImagePolicy) -> Result<bool, Error> {
        let is_edited = policy.metadata.generation != policy.status.observed_generation;
        match self.permission.get() {
            Some((allowed, asked)) if !is_edited && (allowed || Timestamp::now() < ASK_AGAIN.after(asked)) => {
                Ok(allowed)
            }
            _ => {
                let allowed = self.context.api.may("patch", Kind::NODE).await?;
                self.permission.set(Some((allowed, Timestamp::now())));
                Ok(allowed)
            }
        }
    }

    async fn lift(&self, TaintLift { untaint, events }: TaintLift) -> Result<(), Error> {
        let outcome = self.context.api.perform(vec![untaint]).await;
        if outcome.as_ref().is_err_and(|error| error.is(403)) {
            self.permission.set(None);
        }
        outcome?;
        self.context.api.perform(events).await.map(drop)
    }
}

impl Controller for Policies {
    const NAME: &'static str = "nodeimagepolicy";

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        let Context { api, nodes, inventories, .. } = &*self.context;
        // A stale cache would show work that is done as yet to do. Its recovery wakes every policy.
        let stale_reason = self
            .jobs
            .stale_reason()
            .or(nodes.stale_reason())
            .or(inventories.stale_reason())
            .or(self.policies.stale_reason());
        let (Some(policy), None) = (self.policies.get(name), stale_reason) else { return Ok(Next::default()) };
        let may_untaint = policy.spec.startup_taint.is_none() || self.may_untaint(&policy).await?;
        let (mut plan, lifts) = plan::plan(
            &View {
                policy: &policy,
                policies: &self.policies.all(),
                jobs: &self.jobs.all(),
                nodes: &nodes.all(),
                inventories: &inventories.all(),
                refusals: &api.refusals.borrow(),
                settings: &self.context.settings(),
                may_untaint,
            },
            Timestamp::now(),
        );
        if !may_untaint {
            plan.requeue.by(ASK_AGAIN.after(Timestamp::now()));
        }
        // Apart from the plan, so that a node that cannot be patched holds up nothing else.
        let lifts = futures::stream::iter(lifts).map(|lift| self.lift(lift)).buffer_unordered(LIFTS_AT_ONCE);
        let target = Kind::POLICY.target(&policy.metadata);
        let (lifted, next) = futures::join!(lifts.collect::<Vec<_>>(), api.carry_out(&target, plan));
        lifted.into_iter().collect::<Result<(), _>>()?;
        // A pass reads every node, and in a large cluster some node is always changing.
        let rest = std::time::Duration::from_millis(200 + nodes.all().len() as u64 / 4);
        Ok(Next { rest, ..next? })
    }
}
