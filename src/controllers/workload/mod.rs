//! The Workload controller: answers Kueue for workloads that hold quota, and warms those that are next.

mod check_progress;
mod helpers;
mod placeholders;
pub mod plan;
pub mod presence;
pub mod report;
mod reservation;
mod targets;
#[cfg(test)]
mod tests;
mod verdict;
pub mod warming;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;

use self::plan::WorkloadPlan;
use self::presence::RecentImages;
use crate::api::{Store, Target};
use crate::cluster::{Context, Controller, Error, Next, Queue, Refusals, Requeue, SlotRequest, in_namespace};
use crate::kueue::{Kueue, KueueState, Workload};
use crate::limits::Slots;
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;
use crate::settings::Settings;

/// The key of the one pass that plans all warming. No workload's key is like it.
pub const WARMING: &str = "warming";
pub const ASKER_PREFIX: &str = "workload:";
const WARMING_RETRY: crate::api::Duration = crate::api::Duration::seconds(5);

/// Everything but the workload in hand.
pub struct View<'a> {
    pub kueue: &'a KueueState,
    pub nodes: &'a Store<Node>,
    pub inventories: &'a Store<InventorySummary>,
    pub pods: &'a Store<Pod>,
    pub recent: &'a RecentImages,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
}

impl<'a> View<'a> {
    fn pods_of(&self, workload: &'a Workload) -> impl Iterator<Item = &'a Pod> + use<'a> {
        in_namespace(self.pods, &workload.metadata.namespace).filter(|pod| pod.metadata.is_owned_by(&workload.metadata))
    }

    fn workload_of(&self, pod: &Pod) -> Option<&'a Workload> {
        let workload = self.kueue.workloads.get(&key_of_owner(pod)?)?;
        pod.metadata.is_owned_by(&workload.metadata).then_some(workload)
    }
}

fn key_of_owner(pod: &Pod) -> Option<String> {
    pod.metadata.owner_of_kind("Workload").map(|owner| format!("{}/{}", pod.metadata.namespace, owner.name))
}

pub struct Workloads {
    context: Rc<Context>,
    kueue: Rc<Kueue>,
    queue: Rc<Queue>,
    recent: Rc<RefCell<RecentImages>>,
}

impl Workloads {
    pub fn new(context: Rc<Context>, kueue: Rc<Kueue>) -> Self {
        let (queue, recent) = (Rc::new(Queue::default()), Rc::new(RefCell::new(RecentImages::default())));
        for (state, reason) in reservation::final_answers() {
            context.metrics.verdicts(state, reason);
        }
        // Thousands may be queued, and only these have anything to plan.
        let open = Rc::new(RefCell::new(BTreeSet::from([WARMING.to_owned()])));
        let (tracked, woken) = (open.clone(), queue.clone());
        kueue.workloads.on_change(move |old, new| {
            keys_for(old, new).for_each(|key| woken.wake(key));
            old.map(|old| tracked.borrow_mut().remove(&old.metadata.key()));
            tracked.borrow_mut().extend(new.filter(|new| needs_a_pass(new)).map(|new| new.metadata.key()));
        });
        let all_open = move || open.borrow().iter().cloned().collect::<Vec<_>>();
        let rivals = all_open.clone();
        queue.wake_for(&context.pods, move |pod| {
            let others = if pod.role() == placeholders::ROLE { rivals() } else { vec![WARMING.to_owned()] };
            key_of_owner(pod).map_or(Vec::new(), |key| [key].into_iter().chain(others).collect())
        });
        let rivals = all_open.clone();
        queue.wake_for(&kueue.workloads, move |workload| {
            placeholders::handover_end(workload).filter(|end| Timestamp::now() < *end).map_or(Vec::new(), |_| rivals())
        });
        queue.wake_on(&context.nodes, all_open.clone());
        context.wake_waiting(&queue, ASKER_PREFIX);
        let (woken, pods) = (queue.clone(), context.pods.clone());
        kueue.on_change(move || {
            all_open()
                .into_iter()
                .chain(pods.all().values().filter_map(|pod| key_of_owner(pod)))
                .for_each(|key| woken.wake(key))
        });
        let (memory, nodes) = (recent.clone(), context.nodes.clone());
        context.inventories.on_change(move |_, new| {
            let fresh = new.filter(|inventory| presence::is_fresh(inventory, Timestamp::now()));
            let node =
                fresh.and_then(|inventory| nodes.get(&inventory.node).filter(|node| *node.uid == *inventory.node_uid));
            node.zip(fresh)
                .inspect(|(node, inventory)| memory.borrow_mut().note_inventory(node, inventory, Timestamp::now()));
        });
        Self { context, kueue, queue, recent }
    }

    fn retry_warming(&self, error: &Error) -> Next {
        // A conflict only means that the view was stale.
        if !error.is(409) {
            tracing::warn!(%error, "cannot warm a workload");
            self.context.metrics.pass_errors(Self::NAME).inc();
        }
        Requeue(Some(WARMING_RETRY.after(Timestamp::now()))).into()
    }

    fn plans(&self, key: &str) -> Vec<WorkloadPlan> {
        let (context, kueue) = (&self.context, &self.kueue.last_known());
        let view = View {
            kueue,
            nodes: &context.nodes.all(),
            inventories: &context.inventories.all(),
            pods: &context.pods.all(),
            recent: &self.recent.borrow(),
            refusals: &context.api.refusals.borrow(),
            settings: &context.settings(),
        };
        plan_pass(&view, key, &mut context.api.slots.borrow_mut(), Timestamp::now())
    }
}

/// The plans for one key, less the pods that have to wait for a slot.
pub fn plan_pass(view: &View<'_>, key: &str, slots: &mut Slots, now: Timestamp) -> Vec<WorkloadPlan> {
    let mut plans = match key {
        WARMING => warming::plan(view, now),
        _ => vec![plan::plan(view, key, now)],
    };
    let waiting_since = |target: &Target| {
        let workload = view.kueue.workloads.get(&format!("{}/{}", target.namespace, target.name))?;
        Some(workload.reservation.as_ref().map_or(workload.queued_since, |reservation| reservation.since))
    };
    let timed = plans.iter_mut().map(|it| (&mut it.plan, waiting_since(&it.target).unwrap_or(now))).collect();
    SlotRequest { asker: &asker(key), pods: view.pods, settings: view.settings, now }.hold_back(slots, timed);
    plans
}

/// The key under which a pass asks for slots.
pub fn asker(key: &str) -> String {
    format!("{ASKER_PREFIX}{key}")
}

/// The passes that a change to a workload calls for. One that has gone may leave pods which will never change again.
pub fn keys_for(old: Option<&Workload>, new: Option<&Workload>) -> impl Iterator<Item = String> {
    let has_gone = old.is_some_and(|old| new.is_none_or(|new| new.metadata.uid != old.metadata.uid));
    let own = old.into_iter().chain(new).find(|workload| has_gone || needs_a_pass(workload));
    own.map(|workload| workload.metadata.key()).into_iter().chain([WARMING.to_owned()])
}

/// Its pods wake a workload too.
pub fn needs_a_pass(workload: &Workload) -> bool {
    workload.concerns_checks()
}

impl Controller for Workloads {
    const NAME: &'static str = "workload";

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn reconcile(&self, key: &str) -> Result<Next, Error> {
        let carry_out = async |WorkloadPlan { target, plan, pulled, answer }| {
            self.recent.borrow_mut().note_pulls(&target.namespace, pulled, Timestamp::now());
            let next = self.context.api.carry_out(&target, plan).await?;
            answer.inspect(|(state, reason, seconds)| self.context.metrics.verdict(state, *reason, *seconds));
            Ok::<_, Error>(next)
        };
        let mut all = Next { rest: Duration::from_millis(if key == WARMING { 250 } else { 20 }), ..Next::default() };
        for next in futures::future::join_all(self.plans(key).into_iter().map(carry_out)).await {
            let next = match next {
                // The warming pass serves every tenant, so one workload's failure must not put it into backoff.
                Err(error) if key == WARMING => self.retry_warming(&error),
                next => next.inspect_err(|_| self.context.api.slots.borrow_mut().withdraw(&asker(key)))?,
            };
            next.wake.0.inspect(|time| all.wake.by(*time));
            all.rest = all.rest.max(next.rest);
        }
        Ok(all)
    }
}
