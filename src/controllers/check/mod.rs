//! The AdmissionCheck controller: says whether each check of ours can be used.

pub mod plan;

use std::rc::Rc;

use jiff::Timestamp;

use crate::cluster::{Context, Controller, Error, Next, Plan, Queue, SlotRequest, in_namespace};
use crate::kueue::Kueue;

pub struct Checks {
    context: Rc<Context>,
    kueue: Rc<Kueue>,
    queue: Rc<Queue>,
}

impl Checks {
    pub fn new(context: Rc<Context>, kueue: Rc<Kueue>) -> Self {
        let (queue, checks) = (Rc::new(Queue::default()), kueue.checks.clone());
        queue.wake_for(&kueue.checks, |check| [check.metadata.name.clone()]);
        queue.wake_for(&context.pods, |pod| {
            pod.metadata.owner_of_kind("AdmissionCheck").map(|check| check.name.clone())
        });
        let woken = queue.clone();
        kueue.on_change(move || checks.all().keys().for_each(|name| woken.wake(name)));
        Self { context, kueue, queue }
    }
}

impl Controller for Checks {
    const NAME: &'static str = "admissioncheck";

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        let asker = format!("{}:{name}", Self::NAME);
        let withdraw = || self.context.api.slots.borrow_mut().withdraw(&asker);
        let Some(check) = self.kueue.checks.get(name) else {
            withdraw();
            return Ok(Next::default());
        };
        let (api, settings, kind) = (&self.context.api, self.context.settings(), self.kueue.version().check());
        let plan = {
            let all = self.context.pods.all();
            let pods: Vec<_> = in_namespace(&all, &settings.namespace)
                .filter(|pod| pod.metadata.is_owned_by(&check.metadata))
                .collect();
            let (configs, refusals) = (&self.kueue.configs.all(), &api.refusals.borrow());
            let view = plan::View { check: &check, kind, configs, pods: &pods, refusals, settings: &settings };
            let now = Timestamp::now();
            // An inactive check stops whole queues, so "no such config" needs a cache that is current.
            let has_configs = self.kueue.configs.stale_reason().is_none();
            let mut plan = if has_configs { plan::plan(&view, now) } else { Plan::default() };
            plan::report_caches(&view, self.kueue.staleness().as_ref(), &mut plan, now);
            let request = SlotRequest { asker: &asker, pods: &all, settings: &settings, now };
            plan::place_probe(&mut plan, &self.context.nodes.all(), &request, &mut api.slots.borrow_mut());
            plan
        };
        api.carry_out(&kind.target(&check.metadata), plan).await.inspect_err(|_| withdraw())
    }
}
