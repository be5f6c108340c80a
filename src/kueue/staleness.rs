//! What planners are told while one of Kueue's caches is out of date.

use jiff::Timestamp;

use crate::api::Duration;

/// A cache is out of date for a moment at every start and every relist, and that is not worth reporting.
const GRACE: Duration = Duration::seconds(15);

/// Why and since when one of the caches has been out of date.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Staleness {
    pub cause: String,
    pub since: Timestamp,
    /// The cache of Workloads is among those that are out of date.
    pub includes_workloads: bool,
    /// The same for the cache of ImageCheckConfigs.
    pub includes_configs: bool,
    /// No watch has failed. The caches are only waiting for their first list.
    pub is_listing: bool,
}

impl Staleness {
    /// From when it counts as a fault.
    pub fn grace_end(&self) -> Timestamp {
        GRACE.after(self.since)
    }
}
