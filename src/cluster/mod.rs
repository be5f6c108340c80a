//! Everything that talks to the API server: the client, caches, work queues and leader election.

mod action;
mod api;
mod cache;
pub mod leader;
pub mod metrics;
mod perform;
mod queue;
mod raw;
mod refusals;

pub use action::{Action, Plan, Subject, Wake};
pub use api::{Api, Error, Query};
pub use cache::Cache;
pub use queue::{Controller, Next, Queue};
pub use refusals::{Refusal, Refusals};

use std::rc::Rc;

use crate::api::Store;
use crate::nodes::{Glance, Node};
use crate::pods::Pod;
use crate::settings::Settings;

/// What every controller reads.
pub struct Common {
    pub api: Api,
    pub nodes: Rc<Cache<Node>>,
    pub glances: Rc<Cache<Glance>>,
    /// Stowage's own pods, and any that claim to be.
    pub pods: Rc<Cache<Pod>>,
    pub settings: std::cell::RefCell<Rc<Settings>>,
    pub metrics: metrics::Metrics,
}

impl Common {
    pub fn settings(&self) -> Rc<Settings> {
        self.settings.borrow().clone()
    }
}

/// The objects of one namespace.
pub fn in_namespace<'a, T>(store: &'a Store<T>, namespace: &str) -> impl Iterator<Item = &'a T> + use<'a, T> {
    // `0` is the character after `/`.
    store.range(format!("{namespace}/")..format!("{namespace}0")).map(|(_, object)| &**object)
}
