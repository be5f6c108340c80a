//! What the check must remember of a workload across evictions. Pure.
//!
//! Kueue erases a check's entry at an eviction, and keeps other controllers' conditions. So this is stored as the
//! message of the condition `stowage.dev/CheckProgress`, in the form `reservation=KEY timeouts=2`.

use std::fmt;

use jiff::Timestamp;

use crate::kueue::Workload;

/// The check's own state for one workload.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CheckProgress {
    /// The key of the reservation that the check's entries answer. It is empty until one has been written.
    pub reservation: String,
    pub placeholders: PlaceholderPhase,
    /// When an image was first found to be bad.
    pub bad_since: Option<Timestamp>,
    /// How often it has been sent back after `timeout`.
    pub timeouts: u32,
}

/// How far a workload's placeholders have come in its present reservation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PlaceholderPhase {
    #[default]
    Unplaced,
    Placing,
    /// Those that are placed stay, and no more are made while another workload's real pods take their room.
    Aside,
    /// They have been deleted, to make room for an older workload's.
    Yielded,
    /// They did not work, so ImageJobs do the pulling.
    Abandoned,
}

impl PlaceholderPhase {
    const STORED: [Self; 4] = [Self::Placing, Self::Aside, Self::Yielded, Self::Abandoned];

    fn stored_name(self) -> Option<&'static str> {
        match self {
            Self::Unplaced => None,
            Self::Placing => Some("placing"),
            Self::Aside => Some("aside"),
            Self::Yielded => Some("yielded"),
            Self::Abandoned => Some("abandoned"),
        }
    }
}

impl CheckProgress {
    pub fn of(workload: &Workload) -> Self {
        let mut progress = Self::default();
        let stored = workload.ours.as_ref().map_or("", |ours| &ours.check_progress.message);
        for (key, value) in stored.split(' ').filter_map(|entry| entry.split_once('=')) {
            match key {
                "reservation" => value.clone_into(&mut progress.reservation),
                "gang" => {
                    let phase = PlaceholderPhase::STORED.into_iter().find(|phase| phase.stored_name() == Some(value));
                    progress.placeholders = phase.unwrap_or_default();
                }
                "since" => progress.bad_since = value.parse().ok(),
                "timeouts" => progress.timeouts = value.parse().unwrap_or_default(),
                _ => {}
            }
        }
        progress
    }

    /// After a final answer, a later reservation starts with no tries behind it.
    pub fn forget_tries(&mut self) {
        (self.bad_since, self.timeouts) = (None, 0);
    }
}

impl fmt::Display for CheckProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: u32| (count > 0).then(|| count.to_string());
        let entries = [
            ("reservation", Some(self.reservation.clone()).filter(|key| !key.is_empty())),
            ("gang", self.placeholders.stored_name().map(str::to_owned)),
            ("since", self.bad_since.map(|time| time.to_string())),
            ("timeouts", count(self.timeouts)),
        ];
        let entries: Vec<_> =
            entries.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?))).collect();
        f.write_str(&if entries.is_empty() { "queued".to_owned() } else { entries.join(" ") })
    }
}
