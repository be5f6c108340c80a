//! How large a Workload may be. The limits bound the memory that it takes, and the work of matching it against nodes.

use crate::tenants::PodSet;
use crate::tenants::pod_set::{
    MAX_CONTAINERS, MAX_NODE_CONSTRAINTS, MAX_SECRETS, MAX_TOLERATIONS, requirements, resources,
};

pub const MAX_POD_SETS: usize = 32;
// These, and the limits on one pod set, hold for all pod sets together.
const MAX_AFFINITY_VALUES: usize = 2000;
const MAX_RESOURCES: usize = 2000;
const MAX_POD_SET_BYTES: usize = 256 << 10;
/// With its status, where a topology assignment may list thousands of nodes.
const MAX_WORKLOAD_BYTES: usize = 3 << 20;

/// The first limit that a workload is over, in words. `bytes` are those that it takes with its status.
pub fn exceeded(pod_sets: &[PodSet], bytes: usize) -> Option<String> {
    let total = |count: fn(&PodSet) -> usize| pod_sets.iter().map(count).sum::<usize>();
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
        ("bytes with its status", bytes, MAX_WORKLOAD_BYTES),
    ];
    let (what, found, limit) = measures.into_iter().find(|(_, found, limit)| found > limit)?;
    Some(format!("it has {found} {what}, and the limit is {limit}"))
}
