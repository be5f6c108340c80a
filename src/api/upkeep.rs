//! What a policy or an ImagePull remembers of the jobs that follow its pulls.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Duration, whole_seconds};

const FIRST_PAUSE: Duration = Duration::seconds(10);
const LONGEST_PAUSE: Duration = Duration::seconds(3600);

/// It is a part of their `status.progress`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Upkeep {
    /// For the jobs that give another node the layers.
    pub replicating: Backoff,
    /// For the jobs that have the registry confirm names that were copied.
    pub confirming: Backoff,
}

/// Paces the jobs for some work that is left.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Backoff {
    /// On how many nodes it is left.
    pub left: usize,
    /// The jobs since that number last fell.
    pub tries: u32,
    /// Whether that is how it last changed, which shows that the work can be done now.
    pub has_succeeded: bool,
    pub due: Option<Timestamp>,
}

impl Backoff {
    /// Takes in on how many nodes the work is left. Returns when the next job is due, if any is.
    pub fn update(&mut self, left: usize, now: Timestamp) -> Option<Timestamp> {
        if left < self.left {
            *self = Self { has_succeeded: left > 0, ..Self::default() };
        }
        self.left = left;
        let after_pause = || whole_seconds(FIRST_PAUSE.doubled(self.tries, LONGEST_PAUSE).after(now));
        self.due = (left > 0).then(|| self.due.unwrap_or_else(after_pause));
        self.due
    }

    pub fn note_try(&mut self) {
        *self = Self { left: self.left, tries: self.tries.saturating_add(1), ..Self::default() };
    }
}
