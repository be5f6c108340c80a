//! Which nodes to warm, where more could run a workload than are worth a pull. Pure.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::view::View;
use crate::kueue::{KueuePod, Workload, WorkloadPhase};
use crate::nodes::{Node, Resources};

/// When a running pod is likely to give its room up. The least comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Release {
    /// The room is free, or is being freed.
    Now,
    /// Its workload has this priority, which is lower, and the queue preempts.
    Preemption(i32),
    /// Its workload's `maximumExecutionTimeSeconds` runs out then.
    Deadline(Timestamp),
    Unknown,
}

/// A pod of a Kueue workload that holds room on a node.
struct Occupant<'a> {
    release: Release,
    admitted: Timestamp,
    requests: &'a Resources,
}

/// Says for each node when it will have room for one pod of a workload. Only the pods of Kueue's workloads are known.
pub struct Forecast<'a> {
    /// The first to go comes first.
    by_node: HashMap<&'a str, Vec<Occupant<'a>>>,
}

impl<'a> Forecast<'a> {
    pub fn new(view: &View<'a>, waiting: &Workload) -> Self {
        let (kueue, may_preempt) = (view.kueue, view.kueue.may_preempt(waiting));
        let holders = kueue.workloads.values().filter(|workload| workload.reservation.is_some());
        let by_owner: BTreeMap<_, _> =
            holders.filter_map(|it| Some((it.metadata.owner_references.first()?.uid.as_str(), it))).collect();
        let workload_of = |pod: &KueuePod| match &pod.workload {
            Some(name) => kueue.workloads.get(&format!("{}/{name}", pod.namespace)),
            None => by_owner.get(&*pod.owner_uid).copied(),
        };
        let mut by_node = HashMap::<_, Vec<_>>::new();
        for pod in kueue.queued_pods.values().chain(kueue.job_pods.values()).filter(|pod| !pod.node.is_empty()) {
            let workload = workload_of(pod);
            let reservation = workload.and_then(|workload| workload.reservation.as_ref());
            let release = match workload {
                _ if pod.is_deleting => Release::Now,
                Some(workload) if workload.phase != WorkloadPhase::Admitted => Release::Now,
                Some(workload) if may_preempt && workload.priority < waiting.priority => {
                    Release::Preemption(workload.priority)
                }
                _ => reservation.and_then(|it| it.deadline).map_or(Release::Unknown, Release::Deadline),
            };
            let admitted = reservation.and_then(|it| it.admitted).unwrap_or(Timestamp::MAX);
            by_node.entry(&*pod.node).or_default().push(Occupant { release, admitted, requests: &pod.requests });
        }
        by_node.values_mut().for_each(|occupants| occupants.sort_by_key(|it| (it.release, it.admitted)));
        Self { by_node }
    }

    /// The `count` nodes that will have room first. Among equals, one that `is_warm` goes first, since a change of
    /// mind costs a pull, and then one whose workload has run longest. `lot` decides the rest.
    pub fn choose(
        &self,
        mut nodes: Vec<&'a Node>,
        requests: &Resources,
        count: usize,
        is_warm: impl Fn(&Node) -> bool,
        lot: impl Fn(&Node) -> String,
    ) -> Vec<&'a Node> {
        nodes.sort_by_cached_key(|node| {
            let (release, admitted) = self.first_room(node, requests);
            (release, !is_warm(node), admitted, lot(node))
        });
        nodes.truncate(count);
        nodes
    }

    /// The release of the last pod that has to go before `requests` fit, and when its workload was admitted.
    fn first_room(&self, node: &Node, requests: &Resources) -> (Release, Timestamp) {
        let occupants = self.by_node.get(node.name.as_str()).map_or(&[][..], Vec::as_slice);
        let mut needed = requests.clone();
        for occupant in occupants.iter().rev().filter(|it| it.release != Release::Now) {
            needed = needed.merge(occupant.requests, u64::saturating_add);
            let is_short =
                |(name, _): (&str, _)| needed.get(name) > node.allocatable.get(name).or(Some(Default::default()));
            if requests.iter().any(is_short) {
                return (occupant.release, occupant.admitted);
            }
        }
        (Release::Now, Timestamp::MIN)
    }
}
