//! What the objects in the caches protect from a job's removal. Pure.

use crate::api::{ImageJob, ImageJobSpec};
use crate::context::ClusterState;
use crate::nodes::Node;
use crate::protect::{self, Protection};
use crate::protocol::Referenced;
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

/// A clean of a full disk does not spare the images of ImagePulls, but always those that a workload would never pull.
fn by_teams(state: &ClusterState, spec: &ImageJobSpec) -> Option<Protection> {
    let (pulls, is_disk_full) = (&state.tenants.pulls, spec.full_disk_percent.is_some());
    let by_pulls = match &pulls.stale_reason {
        _ if is_disk_full || !state.settings.serves_image_pulls => Protection::Known(Vec::new()),
        _ if pulls.is_listing => return None,
        Some(reason) => Protection::Unknown(reason.to_string()),
        None => Protection::Known(vec![protect::image_pulls(pulls)]),
    };
    if !spec.reads_workloads() {
        return Some(by_pulls);
    }
    let rules = |images: &ReferencedImages| is_disk_full.then(|| images.never_pulled.clone()).into_iter().collect();
    Some(by_pulls.and(state.referenced_images()?.map(rules).into()))
}

/// The images that `keepReferenced` spares. While those are not known, [`on_node`] keeps the removal from running.
pub fn referenced(state: &ClusterState, remover: &ImageJob) -> Option<Referenced> {
    let spec = remover.spec.as_ref().filter(|spec| spec.keeps_referenced())?;
    Some(Referenced {
        rule: state.referenced_images()?.ok()?.rule.clone(),
        even_if_named: spec.removal.keep_referenced == Some(true),
        full_disk_percent: spec.full_disk_percent,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kueue::Staleness;
    use crate::testing::{from_json, store, stored};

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

    #[test]
    fn what_workloads_name_is_spared_from_wildcards_unless_the_job_says_otherwise() {
        for (spec, even_if_named) in [
            (json!({"remove": ["*"]}), Some(false)),
            (json!({"remove": ["app:1", "app:pr-*"]}), Some(false)),
            (json!({"remove": ["app:1"], "keepReferenced": true}), Some(true)),
            (json!({"remove": ["*"], "scan": {}, "keepReferenced": true}), Some(true)),
            (json!({"remove": ["app:1"]}), None),
            (json!({"remove": ["*"], "keepReferenced": false}), None),
            (json!({"remove": ["*"], "scan": {}}), None),
            (json!(null), None),
        ] {
            let spared = referenced(&ClusterState::default(), &from_json(json!({"metadata": {}, "spec": spec})));
            assert_eq!(spared.map(|it| it.even_if_named), even_if_named, "{spec}");
        }
    }

    #[test]
    fn a_full_disks_clean_always_spares_what_a_workload_would_never_pull() {
        let containers = json!([{"image": "a.io/never:1", "imagePullPolicy": "Never"}, {"image": "a.io/app:1"}]);
        let app = json!({"metadata": {"name": "app", "namespace": "team"}, "spec": {"template": {"spec": {"containers": containers}}}});
        let mut state = ClusterState::default();
        state.tenants.apps[0].objects = store([app]).into();
        let job = from_json(
            json!({"metadata": {}, "spec": {"remove": ["*"], "keepReferenced": false, "fullDiskPercent": 60}}),
        );
        let Some(Protection::Known(rules)) = on_node(&state, &job, &Node::default()) else { panic!() };
        let is_protected = |name| rules.iter().any(|rule| rule.covers(&stored(1, &[name])));
        assert_eq!(["a.io/never:1", "a.io/app:1"].map(is_protected), [true, false]);
    }
}
