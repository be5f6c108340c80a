//! What planners are told while one of Kueue's caches is out of date.

use jiff::Timestamp;

use crate::api::Duration;

/// A cache is out of date for a moment at every start and every relist, and that is not worth reporting.
const GRACE: Duration = Duration::seconds(15);

/// Why and since when one of the caches has been out of date.
#[derive(Clone, Debug, PartialEq)]
pub struct Staleness {
    pub cause: String,
    pub since: Timestamp,
    /// The cache of Workloads is among those that are out of date.
    pub includes_workloads: bool,
}

impl Staleness {
    /// From when it counts as a fault.
    pub fn grace_end(&self) -> Timestamp {
        GRACE.after(self.since)
    }
}
