//! Runs a controller's passes: one at a time for each key, as soon as it is woken, with backoff after errors.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::metrics::Metrics;
use super::{Cache, Error, Requeue};

const AT_ONCE: usize = 16;
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// Timers do not run while a machine is suspended, and clocks get set.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

pub trait Controller {
    const NAME: &'static str;

    fn queue(&self) -> &Queue;

    /// Observes, plans and applies, for one key.
    fn reconcile(&self, key: &str) -> impl Future<Output = Result<Next, Error>>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Next {
    pub wake: Requeue,
    /// No pass for this long, so that changes are handled together.
    pub rest: Duration,
}

impl Next {
    /// For a pass that learned something which no watch will report.
    pub fn at_once() -> Self {
        Self { wake: Requeue(Some(Timestamp::MIN)), rest: Duration::from_millis(200) }
    }
}

impl From<Requeue> for Next {
    fn from(wake: Requeue) -> Self {
        Self { wake, rest: Duration::ZERO }
    }
}

#[derive(Default)]
struct Slot {
    due: Option<Instant>,
    resting_until: Option<Instant>,
    running_since: Option<Instant>,
    failures: u32,
}

impl Slot {
    fn ready_at(&self) -> Option<Instant> {
        self.due
            .filter(|_| self.running_since.is_none())
            .map(|due| self.resting_until.map_or(due, |rest| rest.max(due)))
    }
}

#[derive(Default)]
pub struct Queue {
    slots: RefCell<BTreeMap<String, Slot>>,
    changed: Notify,
}

impl Queue {
    pub fn wake(&self, key: impl Into<String>) {
        let now = Instant::now();
        let mut slots = self.slots.borrow_mut();
        let slot = slots.entry(key.into()).or_default();
        slot.due = Some(slot.due.map_or(now, |due| due.min(now)));
        self.changed.notify_one();
    }

    /// On each change in `cache`, wakes the keys that `keys` gives for the object, as it was and as it is.
    pub fn wake_for<T, K>(self: &Rc<Self>, cache: &Cache<T>, keys: impl Fn(&T) -> K + 'static)
    where
        T: serde::de::DeserializeOwned + PartialEq + 'static,
        K: IntoIterator<Item = String>,
    {
        let queue = self.clone();
        cache.on_change(move |old, new| old.into_iter().chain(new).flat_map(&keys).for_each(|key| queue.wake(key)));
    }

    /// On any change in `cache`, wakes `keys`.
    pub fn wake_on<T>(self: &Rc<Self>, cache: &Cache<T>, keys: impl Fn() -> Vec<String> + 'static)
    where
        T: serde::de::DeserializeOwned + PartialEq + 'static,
    {
        let queue = self.clone();
        cache.on_change(move |_, _| keys().into_iter().for_each(|key| queue.wake(key)));
    }

    /// How long the oldest pass has been running.
    pub fn longest_pass(&self) -> Duration {
        self.slots
            .borrow()
            .values()
            .filter_map(|slot| slot.running_since)
            .min()
            .map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub async fn run<C: Controller>(controller: &C, metrics: &Metrics) -> Infallible {
        let queue = controller.queue();
        let _interrupted = Interrupted(queue);
        let mut passes = FuturesUnordered::new();
        loop {
            for key in queue.take_due(AT_ONCE - passes.len()) {
                passes.push(async move { (controller.reconcile(&key).await, key) });
            }
            let next =
                queue.slots.borrow().values().filter_map(Slot::ready_at).min().filter(|_| passes.len() < AT_ONCE);
            tokio::select! {
                Some((outcome, key)) = passes.next() => {
                    // A conflict only means that the view was stale.
                    if let Some(error) = outcome.as_ref().err().filter(|error| !error.is(409)) {
                        tracing::warn!(controller = C::NAME, key, %error, "pass failed");
                        metrics.pass_errors(C::NAME).inc();
                    }
                    queue.finish(key, outcome.ok());
                }
                () = queue.changed.notified() => {}
                () = tokio::time::sleep_until(next.unwrap_or_else(|| Instant::now() + LONGEST_SLEEP)) => {}
            }
            // Passes that never wait must not starve the watches and the lease.
            tokio::task::yield_now().await;
        }
    }

    /// The longest overdue first, so that no key starves.
    fn take_due(&self, room: usize) -> Vec<String> {
        let (now, mut slots) = (Instant::now(), self.slots.borrow_mut());
        slots.retain(|_, slot| slot.due.is_some() || slot.running_since.is_some() || slot.resting_until > Some(now));
        let mut due: Vec<_> =
            slots.iter_mut().filter(|(_, slot)| slot.ready_at().is_some_and(|time| time <= now)).collect();
        due.sort_by_key(|(_, slot)| slot.due);
        let start = |(key, slot): (&String, &mut Slot)| {
            (slot.due, slot.running_since) = (None, Some(now));
            key.clone()
        };
        due.into_iter().take(room).map(start).collect()
    }

    fn finish(&self, key: String, next: Option<Next>) {
        let (now, mut slots) = (Instant::now(), self.slots.borrow_mut());
        let slot = slots.entry(key).or_default();
        slot.running_since = None;
        slot.failures = if next.is_some() { 0 } else { slot.failures + 1 };
        let backoff = Duration::from_millis(25 << slot.failures.min(16)).min(LONGEST_BACKOFF);
        let Next { wake, rest } = next.unwrap_or(Next { rest: backoff, ..Next::at_once() });
        let wait = |time: Timestamp| Duration::try_from(Timestamp::now().duration_until(time)).unwrap_or_default();
        slot.due = slot.due.or(wake.0.map(|time| now + wait(time).min(LONGEST_SLEEP)));
        slot.resting_until = Some(now + rest);
    }
}

/// Passes that are cut short when the lease is lost are due again when it is back.
struct Interrupted<'a>(&'a Queue);

impl Drop for Interrupted<'_> {
    fn drop(&mut self) {
        for slot in self.0.slots.borrow_mut().values_mut() {
            slot.due = slot.running_since.take().or(slot.due);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its pass for `hangs` never ends, and that for `fails` fails twice.
    #[derive(Default)]
    struct Fickle {
        queue: Queue,
        passes: RefCell<Vec<String>>,
        done: Notify,
    }

    impl Controller for Fickle {
        const NAME: &'static str = "fickle";

        fn queue(&self) -> &Queue {
            &self.queue
        }

        async fn reconcile(&self, key: &str) -> Result<Next, Error> {
            self.passes.borrow_mut().push(key.to_owned());
            if key == "hangs" {
                std::future::pending().await
            } else if self.passes.borrow().len() < 4 {
                return Err(Error::Unanswered(String::new()));
            }
            self.done.notify_one();
            Ok(Next::default())
        }
    }

    #[tokio::test]
    async fn a_pass_that_hangs_shows_as_stuck_holds_up_no_other_and_is_due_again_under_the_next_lease() {
        let (controller, metrics) = (Fickle::default(), Metrics::default());
        ["fails", "hangs"].into_iter().for_each(|key| controller.queue.wake(key));
        let mut running = Box::pin(Queue::run(&controller, &metrics));
        tokio::select! {
            never = &mut running => match never {},
            () = controller.done.notified() => {}
        }
        assert_eq!(*controller.passes.borrow(), ["fails", "hangs", "fails", "fails"]);
        assert!(controller.queue.longest_pass() >= Duration::from_millis(50 + 100), "it has lasted both backoffs");
        drop(running);
        assert_eq!(controller.queue.longest_pass(), Duration::ZERO);
        assert_eq!(controller.queue.take_due(AT_ONCE), ["hangs"]);
    }
}
