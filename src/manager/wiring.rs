//! Collects the manager's parts: caches, controllers, and sources of protection.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;

use crate::api::{ImageJob, Kind, NodeImagePolicy};
use crate::cluster::metrics::JobMetrics;
use crate::cluster::{Cache, Context, Controller, Query, Queue};
use crate::nodes::Node;
use crate::protect::Protection;

/// Every call in a pass has a deadline, so a pass this long is stuck.
const STUCK: Duration = Duration::from_secs(600);

type Task = LocalBoxFuture<'static, Infallible>;
type Complaint = Box<dyn Fn() -> Option<String>>;
pub type Source = Box<dyn Fn(&Node) -> Protection>;
pub type Observer = Box<dyn Fn(&JobMetrics)>;

/// Polls only the task that was woken, where `select_all` would poll every watch for each byte that arrives.
pub(super) async fn run_all(mut tasks: FuturesUnordered<Task>) -> Infallible {
    match tasks.next().await {
        Some(never) => never,
        None => std::future::pending().await,
    }
}

pub struct Wiring {
    pub context: Rc<Context>,
    pub jobs: Rc<Cache<ImageJob>>,
    pub policies: Rc<Cache<NodeImagePolicy>>,
    /// Asked whenever a removing pod is made.
    pub protection: Vec<Source>,
    /// Told whenever a job's status advances.
    pub observers: Vec<Observer>,
    pub(super) tasks: FuturesUnordered<Task>,
    controllers: Vec<Box<dyn Fn() -> Task>>,
    unready: Vec<Complaint>,
    unhealthy: Vec<Complaint>,
}

impl Wiring {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            jobs: Cache::written_through(&context.api, Kind::IMAGE_JOB.plural),
            policies: Cache::written_through(&context.api, Kind::POLICY.plural),
            context,
            protection: Vec::new(),
            observers: Vec::new(),
            tasks: FuturesUnordered::new(),
            controllers: Vec::new(),
            unready: Vec::new(),
            unhealthy: Vec::new(),
        }
    }

    /// Runs on every replica, for as long as the process does.
    pub fn task(&mut self, task: impl Future<Output = Infallible> + 'static) {
        self.tasks.push(task.boxed_local());
    }

    /// Keeps a cache current. No controller starts until it is, and `/readyz` fails while it is not.
    pub fn require<T: DeserializeOwned + PartialEq + 'static>(
        &mut self,
        cache: &Rc<Cache<T>>,
        kind: Kind,
        query: Query,
    ) {
        self.watch(cache, kind, query);
        let cache = cache.clone();
        self.unready.push(Box::new(move || cache.stale_reason()));
    }

    /// Keeps a cache current whose readers can do without it.
    pub fn watch<T: DeserializeOwned + PartialEq + 'static>(&mut self, cache: &Rc<Cache<T>>, kind: Kind, query: Query) {
        let (cache, context) = (cache.clone(), self.context.clone());
        self.task(async move { cache.run(&context.api, kind, &query).await });
    }

    /// Runs while this replica leads.
    pub fn controller<C: Controller + 'static>(&mut self, controller: C) {
        let (controller, context) = (Rc::new(controller), self.context.clone());
        context.metrics.pass_errors(C::NAME);
        let watched = controller.clone();
        self.unhealthy.push(Box::new(move || {
            (watched.queue().longest_pass() > STUCK).then(|| format!("the {} controller is stuck", C::NAME))
        }));
        self.controllers.push(Box::new(move || {
            let (controller, context) = (controller.clone(), context.clone());
            async move { Queue::run(&*controller, &context.metrics).await }.boxed_local()
        }));
    }

    pub(super) async fn run_controllers(&self) -> Infallible {
        run_all(self.controllers.iter().map(|start| start()).collect()).await
    }

    pub(super) fn why_unready(&self) -> Option<String> {
        self.unready.iter().find_map(|complaint| complaint())
    }

    pub(super) fn why_unhealthy(&self) -> Option<String> {
        self.unhealthy.iter().find_map(|complaint| complaint())
    }
}
