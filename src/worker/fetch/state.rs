//! What the parts of a worker that talk to the manager and to peers have in common.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::scheduler::{Scheduler, Time};
use crate::protocol::{Answer, Report};

/// Some conditions depend on the time, which wakes nobody.
const TICK: Duration = Duration::from_millis(500);

/// A handle to the [`State`].
#[derive(Clone)]
pub struct Shared(watch::Sender<State>);

/// A worker's part in sharing.
pub struct State {
    pub scheduler: Scheduler,
    /// What it tells the manager, but for what the scheduler adds.
    pub report: Report,
    pub answer: Answer,
    /// Counts the changes that the manager must hear of at once.
    pub revision: u64,
    /// Whether the last report has had no answer.
    pub is_unanswered: bool,
    /// The repositories of the images that it fetches or serves.
    pub sources: BTreeSet<String>,
    pub last_served: Option<Time>,
    began: Instant,
}

impl State {
    pub fn now(&self) -> Time {
        self.began.elapsed()
    }
}

impl Shared {
    pub fn new(scheduler: Scheduler, report: Report) -> Self {
        Self(watch::Sender::new(State {
            scheduler,
            report,
            answer: Answer::default(),
            revision: 0,
            is_unanswered: false,
            sources: BTreeSet::new(),
            last_served: None,
            began: Instant::now(),
        }))
    }

    pub fn read<T>(&self, look: impl FnOnce(&State, Time) -> T) -> T {
        let state = self.0.borrow();
        look(&state, state.now())
    }

    /// For a change that nobody waits for.
    pub fn change_quietly(&self, change: impl FnOnce(&mut State, Time)) {
        self.0.send_if_modified(|state| {
            change(state, state.now());
            false
        });
    }

    /// Wakes the other parts of this worker.
    pub fn change(&self, change: impl FnOnce(&mut State, Time)) {
        self.0.send_modify(|state| change(state, state.now()));
    }

    /// Wakes them, and has a report sent at once.
    pub fn change_and_report(&self, change: impl FnOnce(&mut State, Time)) {
        self.change(|state, now| {
            change(state, now);
            state.revision += 1;
        });
    }

    /// Waits until `look` finds something.
    pub async fn until<T>(&self, mut look: impl FnMut(&State, Time) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            changes.mark_unchanged();
            match self.read(&mut look) {
                Some(found) => return found,
                None => drop(tokio::time::timeout(TICK, changes.changed()).await),
            }
        }
    }

    pub async fn until_true(&self, mut holds: impl FnMut(&State, Time) -> bool) {
        self.until(|state, now| holds(state, now).then_some(())).await;
    }
}
