//! How large a Workload may be. The limits bound the memory that it takes, and the work of matching it against nodes.

use super::workload::OurConditions;
use super::{CheckEntry, Workload};
use crate::tenants::PodSet;
use crate::tenants::pod_set::{
    MAX_CONTAINERS, MAX_NODE_CONSTRAINTS, MAX_SECRETS, MAX_TOLERATIONS, requirements, resources, tolerations_bytes,
};

pub const MAX_POD_SETS: usize = 32;
// These, and the limits on one pod set, hold for all pod sets together.
const MAX_AFFINITY_VALUES: usize = 2000;
const MAX_RESOURCES: usize = 2000;
const MAX_POD_SET_BYTES: usize = 256 << 10;
/// With its status, where a topology assignment may list thousands of nodes.
const MAX_WORKLOAD_BYTES: usize = 3 << 20;

/// The first limit that a workload is over, in words.
pub fn exceeded(workload: &Workload) -> Option<String> {
    let total = |count: fn(&PodSet) -> usize| workload.pod_sets.iter().map(count).sum::<usize>();
    let constraints = total(|set| set.selector.iter().count() + set.terms.len() + requirements(set).count());
    let values = total(|set| requirements(set).map(|requirement| requirement.values.len()).sum());
    let quantities = total(|set| resources(set).map(|it| it.requests.iter().chain(it.limits.iter()).count()).sum());
    let measures = [
        ("containers and image volumes", total(|set| set.members.len()), MAX_CONTAINERS),
        ("tolerations", total(|set| set.tolerations.len()), MAX_TOLERATIONS),
        ("pull secrets", total(|set| set.access.secrets.len()), MAX_SECRETS),
        ("node selectors, affinity terms and expressions", constraints, MAX_NODE_CONSTRAINTS),
        ("values in node affinity", values, MAX_AFFINITY_VALUES),
        ("resource requests and limits", quantities, MAX_RESOURCES),
        ("bytes of images, resources and node constraints", total(PodSet::footprint), MAX_POD_SET_BYTES),
        ("bytes with its status", workload_bytes(workload), MAX_WORKLOAD_BYTES),
    ];
    let (what, found, limit) = measures.into_iter().find(|(_, found, limit)| found > limit)?;
    Some(format!("it has {found} {what}, and the limit is {limit}"))
}

fn conditions_bytes(ours: &OurConditions) -> usize {
    let texts = [&ours.images_ready, &ours.check_progress].map(|it| it.reason.len() + it.message.len());
    size_of::<OurConditions>() + texts.iter().sum::<usize>()
}

fn check_bytes(entry: &CheckEntry) -> usize {
    let updates = entry.pod_set_updates.iter().map(|update| {
        size_of_val(update)
            + update.name.len()
            + update.node_selector.heap_bytes()
            + tolerations_bytes(&update.tolerations)
    });
    size_of::<CheckEntry>() + entry.name.len() + entry.message.len() + updates.sum::<usize>()
}

/// Roughly how many bytes a workload takes in a cache.
pub fn workload_bytes(workload: &Workload) -> usize {
    let assignments = workload.reservation.iter().flat_map(|reservation| &reservation.assignments);
    size_of::<Workload>()
        + workload.metadata.heap_bytes()
        + workload.queue.len()
        + workload.unreadable.as_ref().map_or(0, |cause| cause.len())
        + workload.ours.as_deref().map_or(0, conditions_bytes)
        + workload.pod_sets.iter().map(PodSet::footprint).sum::<usize>()
        + workload.checks.iter().map(check_bytes).sum::<usize>()
        + assignments.map(|assignment| assignment.footprint()).sum::<usize>()
}
