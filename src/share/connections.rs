//! How many large layers one job downloads from the registry at once.
//!
//! Where the registry limits each connection, more are faster. Where it limits their sum, more only make the first
//! layers arrive as late as the last, so that nothing is unpacked meanwhile. So the number doubles while that pays.

use std::collections::BTreeMap;

use crate::protocol::Peer;

/// A runtime's `max_concurrent_downloads`, by default.
pub const PER_NODE: usize = 3;
const MOST: usize = 8 * PER_NODE;
/// Twice the connections must give this much more in all.
const WORTHWHILE_GAIN: f64 = 1.5;

/// One job's downloads of large layers.
#[derive(Debug)]
pub struct Connections {
    /// For each origin, the rate of each such download that has not stalled, once that has been measured.
    rates: BTreeMap<Peer, Vec<Option<u64>>>,
    limit: usize,
    /// What they gave together at half of `limit`. `None` once the limit is final.
    earlier_total: Option<f64>,
}

impl Default for Connections {
    fn default() -> Self {
        Self { rates: BTreeMap::new(), limit: PER_NODE, earlier_total: Some(0.0) }
    }
}

impl Connections {
    /// How many the worker may have, beside those of the others.
    pub fn left_for(&self, peer: Peer) -> usize {
        let others = self.rates.iter().filter(|(other, _)| **other != peer);
        self.limit.saturating_sub(others.map(|(_, rates)| rates.len()).sum())
    }

    pub fn set(&mut self, peer: Peer, rates: Vec<Option<u64>>) {
        if rates.is_empty() {
            self.rates.remove(&peer);
        } else {
            self.rates.insert(peer, rates);
            self.adjust_limit();
        }
    }

    fn adjust_limit(&mut self) {
        let Some(earlier_total) = self.earlier_total else { return };
        let measured: Option<Vec<u64>> = self.rates.values().flatten().copied().collect();
        let Some(mut rates) = measured.filter(|rates| rates.len() >= self.limit) else { return };
        // Up to half of the rates are from before the latest connections began, and may be too high.
        rates.sort_unstable();
        let total = rates[(rates.len() - 1) / 2] as f64 * rates.len() as f64;
        if total < WORTHWHILE_GAIN * earlier_total {
            self.limit /= 2;
            self.earlier_total = None;
        } else {
            self.limit *= 2;
            self.earlier_total = (self.limit < MOST).then_some(total);
        }
    }
}
