//! What a Workload stands for, and where its images are current. Pure.

use jiff::Timestamp;

use super::pods::{KueuePod, WaitingPod};
use super::state::KueueState;
use super::workload::Workload;
use crate::api::{Owner, in_namespace};
use crate::tenants::PodSet;

/// The kinds of thing that Kueue queues. They differ in what a bad image leads to, and in how it is put right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerKind {
    /// A Job, or anything else that is suspended as a whole.
    Job,
    /// A plain pod, or a group of them.
    Pods,
    Deployment,
    StatefulSet,
    LeaderWorkerSet,
    /// A pod group that another controller keeps running.
    ServingPods,
}

impl OwnerKind {
    /// Nothing would bring such a workload back once it was rejected.
    pub fn is_serving(self) -> bool {
        !matches!(self, Self::Job | Self::Pods)
    }
}

/// A workload's owner, with the specs that its pods will really have.
pub struct Source<'a> {
    pub kind: OwnerKind,
    /// A StatefulSet's template.
    template: Option<&'a PodSet>,
    pods: Vec<&'a WaitingPod>,
    /// Its pods or its template belong in the caches, and have not arrived there.
    pub is_missing: bool,
}

impl<'a> Source<'a> {
    /// The specs of the pods of one pod set, less those that have opted out. The pods of a group may each have their
    /// own images and pull secrets.
    pub fn specs_of(&self, pod_set: &'a PodSet) -> Vec<&'a PodSet> {
        // Kueue makes a role's hash the name of a group's pod set. A lone pod's is called `main`.
        let is_member = |pod: &&&WaitingPod| *pod_set.name == *"main" || pod.role.as_ref() == Some(&pod_set.name);
        let mut specs: Vec<_> = match self.template {
            Some(template) => vec![template],
            None => self.pods.iter().filter(is_member).map(|pod| &pod.spec).collect(),
        };
        if specs.is_empty() {
            specs.push(pod_set);
        }
        specs.retain(|spec| !spec.opted_out && !pod_set.opted_out);
        specs
    }
}

impl KueuePod {
    pub fn belongs_to(&self, workload: &Workload) -> bool {
        let meta = &workload.metadata;
        let by_owner = || meta.owner_references.first().is_some_and(|owner| *owner.uid == *self.owner_uid);
        *self.namespace == meta.namespace && self.workload.as_ref().map_or_else(by_owner, |name| **name == meta.name)
    }
}

impl KueueState {
    /// Whether its pods have yet to pass admission, and no dry run has shown what that makes of them.
    pub fn needs_dry_run(&self, workload: &Workload, now: Timestamp) -> bool {
        let is_template = |kind| matches!(kind, OwnerKind::Job | OwnerKind::StatefulSet | OwnerKind::LeaderWorkerSet);
        !self.dry_runs_of(workload).is_some_and(|runs| runs.is_current(workload, now))
            && is_template(self.source_of(workload).kind)
    }

    /// The user's object that the workload stands for.
    pub fn owner_of<'a>(&'a self, workload: &'a Workload) -> Option<&'a Owner> {
        match workload.metadata.owner_references.first()? {
            // A variant in concurrent admission.
            parent if parent.kind == "Workload" => {
                let key = format!("{}/{}", workload.metadata.namespace, parent.name);
                self.workloads.get(&key)?.metadata.owner_references.first()
            }
            owner => Some(owner),
        }
    }

    pub fn source_of<'a>(&'a self, workload: &'a Workload) -> Source<'a> {
        let (owner, namespace) = (self.owner_of(workload), &workload.metadata.namespace);
        let pods = || -> Vec<_> {
            let own =
                in_namespace(&self.queued_pods, namespace).filter(|pod| pod.belongs_to(workload) && !pod.is_deleting);
            own.filter_map(|pod| pod.waiting.as_deref()).collect()
        };
        match owner {
            Some(owner) if owner.kind == "StatefulSet" => {
                let set =
                    self.stateful_sets.get(&format!("{namespace}/{}", owner.name)).and_then(|it| it.queued.as_ref());
                let template = set.filter(|set| set.uid == owner.uid).map(|set| &set.template);
                Source { kind: OwnerKind::StatefulSet, template, pods: Vec::new(), is_missing: template.is_none() }
            }
            // Its pods are replaced when its template changes. Until its leader exists, the Workload's copy is current.
            Some(owner) if owner.kind == "LeaderWorkerSet" => {
                Source { kind: OwnerKind::LeaderWorkerSet, template: None, pods: pods(), is_missing: false }
            }
            Some(owner) if owner.kind == "Pod" => {
                let pods = pods();
                let kind = match pods.iter().find_map(|pod| pod.serves.as_deref()) {
                    None => OwnerKind::Pods,
                    Some("deployment") => OwnerKind::Deployment,
                    Some("statefulset") => OwnerKind::StatefulSet,
                    Some(other) if other.ends_with("leaderworkerset") => OwnerKind::LeaderWorkerSet,
                    Some(_) => OwnerKind::ServingPods,
                };
                let expected: usize = workload.pod_sets.iter().map(|pod_set| pod_set.count as usize).sum();
                let is_missing = pods.len() < if kind == OwnerKind::Pods { expected } else { 1 };
                Source { kind, template: None, pods, is_missing }
            }
            _ => Source { kind: OwnerKind::Job, template: None, pods: Vec::new(), is_missing: false },
        }
    }
}
