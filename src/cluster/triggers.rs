//! Feeds a `kube::runtime::Controller` with the keys of the objects to reconcile.
//!
//! The Controller queues the keys, runs the reconciles and requeues them. This adds what it lacks: a pause or a backoff
//! that the next trigger does not override, the cause of each reconcile, and reconciles of objects that are gone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc;
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use kube::runtime::controller::Action;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::effect::Requeue;
use super::error::Error;
use super::metrics::ReconcileMetrics;
use super::raw::ObjectKey;
use crate::api::Kind;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// Timers do not run while a machine is suspended, and clocks get set.
const LONGEST_REQUEUE: Duration = Duration::from_secs(600);
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// The input of one Controller, for as long as that runs.
pub struct Triggers {
    keys: mpsc::UnboundedSender<ObjectKey>,
    metrics: ReconcileMetrics,
    state: Mutex<State>,
}

struct State {
    /// The Controller reconciles only what is in its store, so that has a key for each entry of `objects`.
    store: Writer<ObjectKey>,
    /// The objects that have a reconcile under way or to come. Thousands of others may be in the caches.
    objects: HashMap<String, Schedule>,
    next_sweep: Instant,
}

/// Where one object's reconciles stand.
struct Schedule {
    /// The first change since its last reconcile began.
    cause: Option<String>,
    is_requeued: bool,
    running_since: Option<Instant>,
    not_before: Instant,
    failures: u32,
}

impl Triggers {
    /// Also returns the stream and the store for `Controller::for_stream_with`.
    pub fn new(
        kind: Kind,
        metrics: ReconcileMetrics,
    ) -> (Arc<Self>, impl Stream<Item = watcher::Result<ObjectKey>>, Store<ObjectKey>) {
        let (mut store, (keys, stream)) = (Writer::new(kind), mpsc::unbounded());
        // The Controller waits for this.
        store.apply_watcher_event(&Event::InitDone);
        let reader = store.as_reader();
        let state = Mutex::new(State { store, objects: HashMap::new(), next_sweep: Instant::now() });
        (Arc::new(Self { keys, metrics, state }), stream.map(Ok), reader)
    }

    /// Asks for a reconcile of the object with this key, because of `cause`.
    pub fn trigger(&self, key: String, cause: impl std::fmt::Display) {
        let State { store, objects, .. } = &mut *self.state.lock();
        if objects.get(&key).is_some_and(|schedule| schedule.cause.is_some()) {
            return;
        }
        let object = ObjectKey::new(&key);
        let schedule = objects.entry(key).or_insert_with(|| {
            store.apply_watcher_event(&Event::Apply(object.clone()));
            Schedule { cause: None, is_requeued: false, running_since: None, not_before: Instant::now(), failures: 0 }
        });
        schedule.cause = Some(cause.to_string());
        // This fails only if the Controller has stopped.
        let _ = self.keys.unbounded_send(object);
    }

    /// Runs one reconcile, unless the object's pause or backoff has yet to end. Then it is requeued for that time.
    pub async fn paced(
        &self,
        object: &ObjectKey,
        reconcile: impl Future<Output = Result<Requeue, Error>>,
    ) -> Result<Action, Error> {
        let started = Instant::now();
        let pause_left = self.update(object, |schedule| {
            schedule.is_requeued = true;
            let pause_left = schedule.not_before.saturating_duration_since(started);
            if pause_left.is_zero() {
                let cause = schedule.cause.take();
                tracing::debug!(cause = cause.as_deref().unwrap_or("a requeue"), "reconciling");
                schedule.running_since = Some(started);
            }
            pause_left
        });
        if let Some(pause_left) = pause_left.filter(|left| !left.is_zero()) {
            return Ok(Action::requeue(pause_left));
        }
        let outcome = reconcile.await;
        self.metrics.seconds.observe(started.elapsed().as_secs_f64());
        self.update(object, |schedule| schedule.running_since = None);
        let Requeue { at, pause } = outcome?;
        self.update(object, |schedule| {
            (schedule.failures, schedule.is_requeued) = (0, at.is_some());
            schedule.not_before = Instant::now() + pause.as_std();
        });
        self.forget_idle_objects();
        let Some(at) = at else { return Ok(Action::await_change()) };
        let wait = Duration::try_from(Timestamp::now().duration_until(at)).unwrap_or_default();
        let wait = wait.max(pause.as_std()).min(LONGEST_REQUEUE);
        tracing::debug!(?wait, "requeued");
        Ok(Action::requeue(wait))
    }

    /// Reports a reconcile that failed, and returns how long to wait before the next. That doubles with each failure.
    pub fn back_off(&self, object: &ObjectKey, error: &Error) -> Duration {
        let backoff = self.update(object, |schedule| {
            let backoff = (FIRST_BACKOFF * (1 << schedule.failures.min(16))).min(LONGEST_BACKOFF);
            (schedule.failures, schedule.not_before) = (schedule.failures.saturating_add(1), Instant::now() + backoff);
            backoff
        });
        self.report(&object.key(), error);
        backoff.unwrap_or(FIRST_BACKOFF)
    }

    /// Logs and counts an error, unless it is a conflict, which only means that the view was out of date.
    pub fn report(&self, key: &str, error: &Error) {
        if error.is_conflict() {
            return tracing::debug!(controller = self.metrics.controller, key, %error, "planning again");
        }
        tracing::warn!(controller = self.metrics.controller, key, %error, "reconcile failed");
        self.metrics.errors.inc();
    }

    /// The controller's name, if one of its reconciles has been running for longer than `limit`.
    pub fn stuck_for(&self, limit: Duration) -> Option<&'static str> {
        let is_stuck = |schedule: &Schedule| schedule.running_since.is_some_and(|since| since.elapsed() > limit);
        self.state.lock().objects.values().any(is_stuck).then_some(self.metrics.controller)
    }

    fn update<T>(&self, object: &ObjectKey, change: impl FnOnce(&mut Schedule) -> T) -> Option<T> {
        self.state.lock().objects.get_mut(&object.key()).map(change)
    }

    fn forget_idle_objects(&self) {
        let (now, State { store, objects, next_sweep }) = (Instant::now(), &mut *self.state.lock());
        if now < *next_sweep {
            return;
        }
        *next_sweep = now + SWEEP_PERIOD;
        objects.retain(|key, schedule| {
            let is_needed = schedule.cause.is_some() || schedule.is_requeued || schedule.not_before > now;
            if !is_needed {
                store.apply_watcher_event(&Event::Delete(ObjectKey::new(key)));
            }
            is_needed
        });
    }
}

#[cfg(test)]
mod tests {
    use kube::runtime::Controller;

    use super::*;
    use crate::cluster::metrics::Metrics;

    /// Its reconcile of `hangs` never ends, that of `fails` always fails, and any other asks for a pause of 5 s.
    struct TestContext {
        triggers: Arc<Triggers>,
        store: Store<ObjectKey>,
        started: Instant,
        /// Each key, with the milliseconds after which it was reconciled.
        reconciles: Mutex<Vec<(String, u128)>>,
    }

    async fn reconcile(object: Arc<ObjectKey>, context: Arc<TestContext>) -> Result<Action, Error> {
        let work = async {
            context.reconciles.lock().push((object.key(), context.started.elapsed().as_millis()));
            match object.name() {
                "hangs" => std::future::pending().await,
                "fails" => Err(Error::Unanswered(String::new())),
                _ => Ok(Requeue::default().with_pause(crate::api::Duration::seconds(5))),
            }
        };
        context.triggers.paced(&object, work).await
    }

    fn start() -> Arc<TestContext> {
        let (triggers, keys, store) = Triggers::new(Kind::POD, Metrics::default().reconciles("test"));
        let controller = Controller::for_stream_with(keys, store.clone(), Kind::POD);
        let context = Arc::new(TestContext { triggers, store, started: Instant::now(), reconciles: Mutex::default() });
        let error_policy = |object: Arc<ObjectKey>, error: &Error, context: Arc<TestContext>| {
            Action::requeue(context.triggers.back_off(&object, error))
        };
        tokio::spawn(controller.run(reconcile, error_policy, context.clone()).for_each(async |_| ()));
        context
    }

    /// Triggers the keys every 10 ms, and returns when the last of them was reconciled.
    async fn keep_triggering(context: &TestContext, keys: &[&str], millis: u64) -> Vec<u128> {
        for _ in 0..millis / 10 {
            keys.iter().for_each(|key| context.triggers.trigger((*key).to_owned(), "a test"));
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let reconciles = context.reconciles.lock();
        reconciles.iter().filter(|(key, _)| keys.last() == Some(&key.as_str())).map(|(_, millis)| *millis).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn no_trigger_cuts_a_backoff_or_a_pause_short() {
        assert_eq!(keep_triggering(&start(), &["fails"], 1000).await, [0, 50, 150, 350, 750]);
        assert_eq!(keep_triggering(&start(), &["team/busy"], 12_000).await, [0, 5000, 10_000]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reconcile_that_hangs_shows_as_stuck_and_holds_up_no_other() {
        let context = start();
        assert_eq!(keep_triggering(&context, &["hangs", "other"], 6000).await, [0, 5000]);
        let stuck_for = |seconds| context.triggers.stuck_for(Duration::from_secs(seconds));
        assert_eq!((stuck_for(5), stuck_for(7)), (Some("test"), None));
    }

    #[tokio::test(start_paused = true)]
    async fn an_object_with_nothing_to_come_leaves_the_store_and_can_be_triggered_again() {
        let context = start();
        keep_triggering(&context, &["once"], 10).await;
        keep_triggering(&context, &["other"], 11_000).await;
        assert_eq!(context.store.state().iter().map(|object| object.key()).collect::<Vec<_>>(), ["other"]);
        assert_eq!(keep_triggering(&context, &["once"], 10).await.len(), 2);
    }
}
