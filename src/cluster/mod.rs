//! Everything that talks to the API server: the client, caches, work queues and leader election.

mod api;
mod cache;
mod effect;
pub mod leader;
pub mod metrics;
mod perform;
mod queue;
mod raw;
mod refusals;
mod slots;

pub use api::{Api, Error, Query};
pub use cache::Cache;
pub use effect::{Effect, Plan, Requeue, Subject};
pub use queue::{Controller, Next, Queue};
pub use refusals::{Refusal, Refusals};
pub use slots::SlotRequest;

use std::rc::Rc;

pub use crate::api::in_namespace;
use crate::nodes::{InventorySummary, Node};
use crate::pods::Pod;
use crate::settings::Settings;

/// What every controller reads.
pub struct Context {
    pub api: Api,
    pub nodes: Rc<Cache<Node>>,
    pub inventories: Rc<Cache<InventorySummary>>,
    /// Stowage's own pods, and any that claim to be.
    pub pods: Rc<Cache<Pod>>,
    pub settings: std::cell::RefCell<Rc<Settings>>,
    pub metrics: metrics::Metrics,
}

impl Context {
    pub fn settings(&self) -> Rc<Settings> {
        self.settings.borrow().clone()
    }

    /// On each change to a pod, wakes the keys that wait for a slot under this prefix.
    pub fn wake_waiting(self: &Rc<Self>, queue: &Rc<Queue>, prefix: &'static str) {
        let context = Rc::downgrade(self);
        queue.wake_on(&self.pods, move || {
            context.upgrade().map_or(Vec::new(), |it| it.api.slots.borrow().askers(prefix))
        });
    }
}
