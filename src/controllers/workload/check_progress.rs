//! What must outlive an eviction. Kueue erases a check's entry then, so it ends the message of our own condition.

use std::fmt;

use jiff::Timestamp;

use crate::kueue::Workload;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CheckProgress {
    /// The reservation that our entries answer. Empty until we have written one.
    pub reservation: String,
    pub placeholders_phase: PlaceholderPhase,
    /// Retries for a bad image, and since when it has been bad.
    pub tries: u32,
    pub bad_since: Option<Timestamp>,
    pub timeouts: u32,
}

/// How far placeholders have come in that reservation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PlaceholderPhase {
    #[default]
    Unplaced,
    Placing,
    /// It keeps the room that it has, and asks for no more while another gang's real pods take theirs.
    Aside,
    /// It gave its room to an older gang.
    Yielded,
    /// Placeholders did not work, and helpers do the pulling.
    Abandoned,
}

const PLACEHOLDER_PHASES: [(PlaceholderPhase, &str); 4] = [
    (PlaceholderPhase::Aside, "aside"),
    (PlaceholderPhase::Placing, "placing"),
    (PlaceholderPhase::Yielded, "yielded"),
    (PlaceholderPhase::Abandoned, "abandoned"),
];

impl CheckProgress {
    pub fn of(workload: &Workload) -> Self {
        let mut check_progress = Self::default();
        let Some(condition) = &workload.ours else { return check_progress };
        let notes =
            condition.message.rsplit_once(" [").and_then(|(_, notes)| notes.strip_suffix(']')).unwrap_or_default();
        for (key, value) in notes.split(' ').filter_map(|note| note.split_once('=')) {
            match key {
                "reservation" => value.clone_into(&mut check_progress.reservation),
                "gang" => {
                    check_progress.placeholders_phase = PLACEHOLDER_PHASES
                        .iter()
                        .find(|placeholders_phase| placeholders_phase.1 == value)
                        .map(|placeholders_phase| placeholders_phase.0)
                        .unwrap_or_default()
                }
                "tries" => check_progress.tries = value.parse().unwrap_or_default(),
                "since" => check_progress.bad_since = value.parse().ok(),
                "timeouts" => check_progress.timeouts = value.parse().unwrap_or_default(),
                _ => {}
            }
        }
        check_progress
    }

    /// After a final answer, a later reservation starts with a clean record.
    pub fn settle(&mut self) {
        (self.tries, self.bad_since, self.timeouts) = (0, None, 0);
    }
}

/// Always there, even if empty, so that text which a message quotes cannot pass for it.
impl fmt::Display for CheckProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: u32| (count > 0).then(|| count.to_string());
        let notes = [
            ("reservation", Some(self.reservation.clone()).filter(|key| !key.is_empty())),
            (
                "gang",
                PLACEHOLDER_PHASES
                    .iter()
                    .find(|placeholders_phase| placeholders_phase.0 == self.placeholders_phase)
                    .map(|placeholders_phase| placeholders_phase.1.to_owned()),
            ),
            ("tries", count(self.tries)),
            ("since", self.bad_since.map(|time| time.to_string())),
            ("timeouts", count(self.timeouts)),
        ];
        let notes: Vec<_> = notes.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?))).collect();
        write!(f, " [{}]", if notes.is_empty() { "queued".to_owned() } else { notes.join(" ") })
    }
}
