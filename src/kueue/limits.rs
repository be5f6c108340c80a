//! How large a Workload may be. The limits bound the memory that it takes, and the work of matching it against nodes.

use super::workload::OurConditions;
use super::{CheckEntry, PodSet, Requirements, Workload};
use crate::api::{Requirement, Term};
use crate::nodes::Toleration;

pub const MAX_POD_SETS: usize = 32;
// Each of the rest is for all pod sets together.
pub const MAX_CONTAINERS: usize = 2000;
pub const MAX_TOLERATIONS: usize = 500;
pub const MAX_SECRETS: usize = 500;
pub const MAX_NODE_CONSTRAINTS: usize = 200;
const MAX_AFFINITY_VALUES: usize = 2000;
const MAX_RESOURCES: usize = 2000;
const MAX_POD_SET_BYTES: usize = 256 << 10;
/// With its status, where a topology assignment may list thousands of nodes.
const MAX_WORKLOAD_BYTES: usize = 3 << 20;

fn requirements(pod_set: &PodSet) -> impl Iterator<Item = &Requirement> {
    pod_set.terms.iter().flat_map(|term| term.match_expressions.iter().chain(&term.match_fields))
}

fn resources(pod_set: &PodSet) -> impl Iterator<Item = &Requirements> {
    pod_set.members.iter().map(|member| &member.resources).chain(&pod_set.pod_resources)
}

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
        ("bytes of images, resources and node constraints", total(pod_set_bytes), MAX_POD_SET_BYTES),
        ("bytes with its status", workload_bytes(workload), MAX_WORKLOAD_BYTES),
    ];
    let (what, found, limit) = measures.into_iter().find(|(_, found, limit)| found > limit)?;
    Some(format!("it has {found} {what}, and the limit is {limit}"))
}

pub fn strings_bytes(strings: &[String]) -> usize {
    size_of_val(strings) + strings.iter().map(String::len).sum::<usize>()
}

fn tolerations_bytes(tolerations: &[Toleration]) -> usize {
    let text = |it: &Toleration| it.key.len() + it.operator.len() + it.value.len() + it.effect.len();
    size_of_val(tolerations) + tolerations.iter().map(text).sum::<usize>()
}

pub fn pod_set_bytes(set: &PodSet) -> usize {
    let names = [&set.name, &set.node_name, &set.access.account].into_iter();
    let names =
        names.chain(&set.priority_class).chain(&set.runtime_class).chain(set.members.iter().map(|it| &it.image));
    let requirement_bytes = |it: &Requirement| size_of::<Requirement>() + it.key.len() + strings_bytes(&it.values);
    size_of::<PodSet>()
        + size_of_val(&*set.members)
        + size_of::<Term>() * set.terms.len()
        + names.map(|name| name.len()).sum::<usize>()
        + resources(set).map(|it| it.requests.heap_bytes() + it.limits.heap_bytes()).sum::<usize>()
        + requirements(set).map(requirement_bytes).sum::<usize>()
        + strings_bytes(&set.access.secrets)
        + tolerations_bytes(&set.tolerations)
        + set.selector.heap_bytes()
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
        + workload.pod_sets.iter().map(pod_set_bytes).sum::<usize>()
        + workload.checks.iter().map(check_bytes).sum::<usize>()
        + assignments.map(|assignment| assignment.footprint()).sum::<usize>()
}
