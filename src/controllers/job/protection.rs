//! What the objects in the caches protect from a job's removal. Pure.

use crate::api::{ImageJob, ImageJobSpec};
use crate::context::ClusterState;
use crate::nodes::Node;
use crate::protect::{self, Protection};
use crate::protocol::Rule;
use crate::tenants::ReferencedImages;

/// What other jobs, exclusion lists, policies, ImagePulls and workloads need on a node.
///
/// Returns `None` while a cache is waiting for its first list, as after a restart. That ends by itself, so the removal
/// waits for it without using up an attempt.
pub fn on_node(state: &ClusterState, remover: &ImageJob, node: &Node) -> Option<Protection> {
    let kueue_is_listing = state.kueue.stale.as_ref().is_some_and(|stale| stale.is_listing);
    if kueue_is_listing || state.eraser.exclusions.iter().any(|lists| lists.is_listing) {
        return None;
    }
    let by_teams = by_teams(state, &remover.effective_spec())?;
    let by_jobs = state.jobs.synced().map(|jobs| protect::concurrent_jobs(jobs, &remover.metadata, node));
    let by_policies = state.policies.synced().map(|policies| protect::policies(policies, node));
    let by_workloads = match &state.kueue.stale {
        Some(stale) => Protection::Unknown(stale.cause.clone()),
        None => Protection::Known(vec![state.kueue.protection()]),
    };
    Some(
        Protection::from(by_jobs)
            .and(state.eraser.protection())
            .and(by_policies.into())
            .and(by_workloads)
            .and(by_teams),
    )
}

/// A clean of a full disk spares neither the images of ImagePulls nor, in the end, those that workloads refer to.
fn by_teams(state: &ClusterState, spec: &ImageJobSpec) -> Option<Protection> {
    let (pulls, is_disk_full) = (&state.tenants.pulls, spec.full_disk_percent.is_some());
    let by_pulls = match &pulls.stale_reason {
        _ if is_disk_full || !state.settings.serves_image_pulls => Protection::Known(Vec::new()),
        _ if pulls.is_listing => return None,
        Some(reason) => Protection::Unknown(reason.to_string()),
        None => Protection::Known(vec![protect::image_pulls(pulls)]),
    };
    if !spec.removal.keep_referenced {
        return Some(by_pulls);
    }
    let rules = |referenced: &ReferencedImages| (!is_disk_full).then(|| referenced.rule.clone()).into_iter().collect();
    Some(by_pulls.and(state.referenced_images()?.map(rules).into()))
}

/// The images that a clean of a full disk takes after all others.
pub fn last_resort(state: &ClusterState, remover: &ImageJob) -> Option<Rule> {
    remover.spec.as_ref().filter(|spec| spec.removal.keep_referenced && spec.full_disk_percent.is_some())?;
    Some(state.referenced_images()?.ok()?.rule.clone())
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
