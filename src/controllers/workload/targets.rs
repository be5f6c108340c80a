//! Which nodes a workload's pods may land on, and what each of them must be given. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::view::View;
use crate::api::{CheckSettings, text};
use crate::image::{Malformed, Reference};
use crate::kueue::{Access, Assignment, Flavor, PodSet, QueueHead, Workload};
use crate::nodes::{Node, Toleration, has_labels, meets_a_term};

/// A helper has a container for each image, and must remain a pod that the API server stores and a kubelet can run.
const MAX_IMAGES: usize = 100;
/// Bounds a reconcile's memory and time, which grow with nodes times images. It allows about 8 images on 5,000 nodes.
const MAX_PLAN_BYTES: usize = 8 << 20;
/// What a reconcile spends on one image or pull secret for one node, besides its name.
const ENTRY_BYTES: usize = 100;

/// Why none of a workload's images can be pulled.
#[derive(Debug, thiserror::Error)]
pub enum CannotPull {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it names {0} different images, and the limit is {MAX_IMAGES}")]
    TooManyImages(usize),
}

/// One pod set, with all that bears on where it goes.
pub struct PodSetScope<'a> {
    pub pod_set: &'a PodSet,
    pub count: u32,
    pub images: BTreeSet<Reference>,
    pub selector: Vec<(&'a str, &'a str)>,
    pub tolerations: Vec<Toleration>,
    /// A node must have the labels of one flavor in each of these groups.
    choices: Vec<Vec<&'a Flavor>>,
    pub assignment: Option<&'a Assignment>,
}

impl<'a> PodSetScope<'a> {
    fn new(pod_set: &'a PodSet) -> Result<Self, Malformed> {
        Ok(Self {
            pod_set,
            count: pod_set.count,
            images: pod_set.images().map(str::parse).collect::<Result<_, _>>()?,
            selector: pod_set.selector.iter().collect(),
            tolerations: pod_set.tolerations.to_vec(),
            choices: Vec::new(),
            assignment: None,
        })
    }

    /// For a workload that holds quota.
    pub fn reserved(view: &View<'a>, workload: &'a Workload) -> Result<Vec<Self>, CannotPull> {
        let mut scopes = Vec::new();
        for pod_set in workload.pod_sets.iter().filter(|pod_set| !pod_set.opted_out) {
            let assignment =
                workload.reservation.iter().flat_map(|it| &it.assignments).find(|it| *it.name == *pod_set.name);
            let count = assignment.and_then(|it| it.count).unwrap_or(pod_set.count);
            if count == 0 {
                continue;
            }
            let mut scope = Self { count, assignment, ..Self::new(pod_set)? };
            for flavor in assignment.iter().flat_map(|it| it.flavors()).filter_map(|name| view.kueue.flavors.get(name))
            {
                scope.selector.extend(flavor.spec.node_labels.iter());
                scope.tolerations.extend(flavor.spec.tolerations.iter().cloned());
            }
            for update in
                workload.checks.iter().flat_map(|it| &it.pod_set_updates).filter(|it| *it.name == *pod_set.name)
            {
                scope.selector.extend(update.node_selector.iter());
                scope.tolerations.extend(update.tolerations.iter().cloned());
            }
            scopes.push(scope);
        }
        Self::within_limit(scopes)
    }

    /// For a waiting workload: every flavor that it could get, or if that is too many nodes, the first.
    pub fn queued(view: &View<'a>, head: &QueueHead<'a>) -> Result<Vec<Self>, CannotPull> {
        let mut scopes = Vec::new();
        for pod_set in head.workload.pod_sets.iter().filter(|pod_set| !pod_set.opted_out && pod_set.count > 0) {
            let Some(choices) = head.flavors(view.kueue, pod_set) else { continue };
            let mut scope = Self { choices, ..Self::new(pod_set)? };
            scope
                .tolerations
                .extend(scope.choices.iter().flatten().flat_map(|flavor| flavor.spec.tolerations.iter().cloned()));
            if scope.is_too_wide(scope.candidates(view).len(), &head.settings) {
                scope.choices.iter_mut().for_each(|flavors| flavors.truncate(1));
            }
            scopes.push(scope);
        }
        Self::within_limit(scopes)
    }

    fn within_limit(scopes: Vec<Self>) -> Result<Vec<Self>, CannotPull> {
        let count = scopes.iter().flat_map(|scope| &scope.images).collect::<BTreeSet<_>>().len();
        if count > MAX_IMAGES { Err(CannotPull::TooManyImages(count)) } else { Ok(scopes) }
    }

    fn has_hosts(&self) -> bool {
        self.assignment.and_then(|it| it.topology_assignment.as_ref()).is_some_and(|topology| topology.names_hosts())
    }

    fn is_too_wide(&self, candidates: usize, settings: &CheckSettings) -> bool {
        !self.has_hosts() && candidates > (settings.max_nodes as usize).max(2 * self.count as usize)
    }

    /// Roughly what it takes to plan its pulls to one node.
    fn bytes_per_node(&self) -> usize {
        let Access { account, secrets } = &self.pod_set.access;
        let names = self.images.iter().map(Reference::as_str).chain(secrets.iter().map(String::as_str));
        account.len() + names.map(|name| ENTRY_BYTES + name.len()).sum::<usize>()
    }

    pub fn candidates(&self, view: &View<'a>) -> Vec<&'a Node> {
        let (pod_set, requests) = (self.pod_set, self.pod_set.requests());
        let topology = self.assignment.and_then(|it| it.topology_assignment.as_ref());
        let would_be_scheduled = |node: &Node| {
            !node.cordoned
                && requests.fit_in(&node.allocatable)
                && has_labels(&node.labels, self.selector.iter().copied())
                && meets_a_term(node, &pod_set.terms)
                && self
                    .choices
                    .iter()
                    .all(|group| group.iter().any(|it| has_labels(&node.labels, it.spec.node_labels.iter())))
                && !node.taints.iter().any(|taint| taint.repels(&self.tolerations))
        };
        let suits = |node: &&Node| match &*pod_set.node_name {
            "" => topology.is_none_or(|it| it.contains(&node.labels)) && (self.has_hosts() || would_be_scheduled(node)),
            name => node.name == name,
        };
        view.nodes.values().map(|node| &**node).filter(suits).filter(|node| node.skip_reason().is_none()).collect()
    }
}

/// The images that one helper pod pulls to one node.
pub struct NodePull<'a> {
    pub node: &'a Node,
    pub access: &'a Access,
    pub images: BTreeSet<Reference>,
    /// It only tries the images, on behalf of many nodes.
    pub is_trial: bool,
}

/// How many of a pod set's candidate nodes are to get its images.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// All, unless they are too many.
    AllCandidates,
    /// One, and only for the images that no node has, to find out whether those exist.
    Trial,
}

/// The pulls that a workload needs.
#[derive(Default)]
pub struct Targets<'a> {
    pub pulls: Vec<NodePull<'a>>,
    /// The most candidates that any pod set had too many of.
    pub too_many: Option<usize>,
    pub lacks_candidates: bool,
    /// A pod set had too many images for its number of candidates.
    pub is_too_large: bool,
}

impl<'a> Targets<'a> {
    pub fn of(
        view: &View<'a>,
        workload: &Workload,
        scopes: &[PodSetScope<'a>],
        settings: &CheckSettings,
        reach: Reach,
        now: Timestamp,
    ) -> Self {
        let mut targets = Self::default();
        let mut pulls = BTreeMap::new();
        let mut add = |node: &'a Node, access, is_trial, images: &mut dyn Iterator<Item = &Reference>| {
            let pull = || NodePull { node, access, images: BTreeSet::new(), is_trial };
            pulls.entry((&node.name, access, is_trial)).or_insert_with(pull).images.extend(images.cloned());
        };
        let mut room = MAX_PLAN_BYTES;
        let mut known = BTreeMap::new();
        for scope in scopes.iter().filter(|scope| !scope.images.is_empty()) {
            let (candidates, access) = (scope.candidates(view), &scope.pod_set.access);
            targets.lacks_candidates |= candidates.is_empty();
            if reach == Reach::AllCandidates && !scope.is_too_wide(candidates.len(), settings) {
                if let Some(left) = room.checked_sub(candidates.len() * scope.bytes_per_node()) {
                    room = left;
                    candidates.into_iter().for_each(|node| add(node, access, false, &mut scope.images.iter()));
                    continue;
                }
                targets.is_too_large = true;
            }
            targets.too_many = targets.too_many.max(Some(candidates.len()));
            let chosen = candidates.iter().min_by_key(|node| text::digest(&[&workload.metadata.uid, &node.name], 8));
            let mut untried = Vec::new();
            for image in &scope.images {
                // Each answer visits every node, and pod sets share images.
                if !*known.entry(image).or_insert_with(|| view.is_known(workload, image, now)) {
                    untried.push(image);
                }
            }
            if let Some(node) = chosen.filter(|_| !untried.is_empty()) {
                add(node, access, true, &mut untried.into_iter());
            }
        }
        targets.pulls = pulls.into_values().collect();
        targets
    }
}
