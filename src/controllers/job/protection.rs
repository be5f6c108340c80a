//! What the objects in the caches protect from a job's removal. Pure.

use crate::api::ImageJob;
use crate::context::ClusterState;
use crate::nodes::Node;
use crate::protect::{self, Protection};

/// What other jobs, exclusion lists, policies and Kueue workloads need on a node.
///
/// Returns `None` while a cache is waiting for its first list, as after a restart. That ends by itself, so the removal
/// waits for it without using up an attempt.
pub fn on_node(state: &ClusterState, remover: &ImageJob, node: &Node) -> Option<Protection> {
    let kueue_is_listing = state.kueue.stale.as_ref().is_some_and(|stale| stale.is_listing);
    if kueue_is_listing || state.eraser.exclusions.iter().any(|lists| lists.is_listing) {
        return None;
    }
    let by_jobs = state.jobs.synced().map(|jobs| protect::concurrent_jobs(jobs, &remover.metadata, node));
    let by_policies = state.policies.synced().map(|policies| protect::policies(policies, node));
    let by_workloads = match &state.kueue.stale {
        Some(stale) => Protection::Unknown(stale.cause.clone()),
        None => Protection::Known(vec![state.kueue.protection()]),
    };
    Some(Protection::from(by_jobs).and(state.eraser.protection()).and(by_policies.into()).and(by_workloads))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kueue::Staleness;

    #[test]
    fn a_cache_that_is_listing_delays_a_removal_and_one_that_has_failed_stops_it() {
        let protection = |stale: Option<Staleness>| {
            let mut state = ClusterState::default();
            state.kueue.stale = stale;
            on_node(&state, &ImageJob::default(), &Node::default())
        };
        let failed = Staleness { cause: "forbidden".to_owned(), ..Staleness::default() };
        assert_eq!(protection(Some(Staleness { is_listing: true, ..failed.clone() })), None);
        assert_eq!(protection(Some(failed)), Some(Protection::Unknown("forbidden".to_owned())));
        assert_eq!(protection(None), Some(Protection::Known(Vec::new())));
    }
}
