//! Which nodes a workload's pods may land on, and what each of them must be given. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::presence::Grant;
use super::view::View;
use super::wide::Forecast;
use crate::api::{CheckSettings, RequesterKind, text};
use crate::image::{Malformed, Reference};
use crate::kueue::{Assignment, Flavor, QueueHead, Workload};
use crate::nodes::{Node, has_labels};
use crate::tenants::{Access, NodeProgress, PodPlacement, PodSet, RequestedJob};

/// A helper has a container for each image, and must remain a pod that the API server stores and a kubelet can run.
const MAX_IMAGES: usize = 100;
/// The pods of a group may each name other credentials, and each set of those needs a job of its own.
const MAX_SCOPES: usize = 64;
/// Bounds a reconcile's memory and time, which grow with nodes times images. It allows about 8 images on 5,000 nodes.
const MAX_PLAN_BYTES: usize = 8 << 20;
/// What a reconcile spends on one image for one node, besides its name.
const ENTRY_BYTES: usize = 100;

/// Why none of a workload's images can be pulled.
#[derive(Debug, thiserror::Error)]
pub enum CannotPull {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it names {0} different images, and the limit is {MAX_IMAGES}")]
    TooManyImages(usize),
    #[error("its pods have over {MAX_SCOPES} different sets of credentials")]
    TooManyCredentials,
}

/// The pods of one pod set that have the same credentials, with all that bears on where they go.
#[derive(Clone)]
pub struct PodSetScope<'a> {
    pub pod_set: &'a PodSet,
    pub count: u32,
    pub access: &'a Access,
    pub images: BTreeSet<Reference>,
    pub placement: PodPlacement<'a>,
    /// A node must have the labels of one flavor in each of these groups.
    choices: Vec<Vec<&'a Flavor>>,
    pub assignment: Option<&'a Assignment>,
}

impl<'a> PodSetScope<'a> {
    /// With no images yet.
    fn new(view: &View<'a>, workload: &Workload, pod_set: &'a PodSet) -> Self {
        let mut placement = PodPlacement::of(pod_set, view.runtime_classes);
        if let Some(admission) = view.kueue.dry_runs_of(workload).and_then(|it| it.admission_of(&pod_set.name, pod_set))
        {
            placement.add_admission(admission);
        }
        Self {
            pod_set,
            count: pod_set.count,
            access: &pod_set.access,
            images: BTreeSet::new(),
            placement,
            choices: Vec::new(),
            assignment: None,
        }
    }

    /// For a workload that holds quota.
    pub fn reserved(view: &View<'a>, workload: &'a Workload) -> Result<Vec<Self>, CannotPull> {
        let mut scopes = Vec::new();
        for pod_set in &workload.pod_sets {
            let assignment =
                workload.reservation.iter().flat_map(|it| &it.assignments).find(|it| *it.name == *pod_set.name);
            let count = assignment.and_then(|it| it.count).unwrap_or(pod_set.count);
            let mut scope = Self { count, assignment, ..Self::new(view, workload, pod_set) };
            for flavor in assignment.iter().flat_map(|it| it.flavors()).filter_map(|name| view.kueue.flavors.get(name))
            {
                scope.placement.selector.extend(flavor.spec.node_labels.iter());
                scope.placement.tolerations.extend(flavor.spec.tolerations.iter().cloned());
            }
            for update in
                workload.checks.iter().flat_map(|it| &it.pod_set_updates).filter(|it| *it.name == *pod_set.name)
            {
                scope.placement.selector.extend(update.node_selector.iter());
                scope.placement.tolerations.extend(update.tolerations.iter().cloned());
            }
            scopes.push(scope);
        }
        Self::with_images(scopes, view, workload)
    }

    /// For a workload without quota: every flavor that it could get, or if that is too many nodes, the first.
    pub fn queued(view: &View<'a>, head: &QueueHead<'a>) -> Result<Vec<Self>, CannotPull> {
        let mut scopes = Vec::new();
        for pod_set in &head.workload.pod_sets {
            let Some(choices) = head.flavors(view.kueue, pod_set) else { continue };
            let mut scope = Self { choices, ..Self::new(view, head.workload, pod_set) };
            let flavors = scope.choices.iter().flatten().copied().chain(head.flavors_for_claims(view.kueue, pod_set));
            scope.placement.tolerations.extend(flavors.flat_map(|flavor| flavor.spec.tolerations.iter().cloned()));
            if scope.candidates(view).len() > head.settings.nodes_to_warm(scope.count) {
                let first_flavors = scope.choices.iter().map(|flavors| flavors[..1].to_vec()).collect();
                let narrowed = Self { choices: first_flavors, ..scope.clone() };
                // The first flavor may be a pool that has scaled to zero.
                scope = if narrowed.candidates(view).is_empty() { scope } else { narrowed };
            }
            scopes.push(scope);
        }
        Self::with_images(scopes, view, head.workload)
    }

    /// Gives each scope the images that its pods have now, and splits it where those differ in their credentials.
    fn with_images(bare: Vec<Self>, view: &View<'a>, workload: &'a Workload) -> Result<Vec<Self>, CannotPull> {
        let source = view.kueue.source_of(workload);
        let (mut scopes, mut all) = (Vec::new(), BTreeSet::new());
        for scope in bare.into_iter().filter(|scope| scope.count > 0) {
            let mut by_access = BTreeMap::<_, BTreeSet<_>>::new();
            for spec in source.specs_of(scope.pod_set) {
                let admission =
                    view.kueue.dry_runs_of(workload).and_then(|it| it.admission_of(&scope.pod_set.name, spec));
                let images = admission.map_or_else(|| spec.images().collect(), |admission| admission.images_of(spec));
                by_access.entry(&spec.access).or_default().extend(images);
            }
            if scopes.len() + by_access.len() > MAX_SCOPES {
                return Err(CannotPull::TooManyCredentials);
            }
            for (access, names) in by_access {
                let images: BTreeSet<Reference> = names.into_iter().map(str::parse).collect::<Result<_, _>>()?;
                all.extend(images.iter().cloned());
                scopes.push(Self { access, images, ..scope.clone() });
            }
        }
        if all.len() > MAX_IMAGES { Err(CannotPull::TooManyImages(all.len())) } else { Ok(scopes) }
    }

    fn has_hosts(&self) -> bool {
        self.assignment.and_then(|it| it.topology_assignment.as_ref()).is_some_and(|topology| topology.names_hosts())
    }

    /// Roughly what it takes to plan its pulls to one node.
    fn bytes_per_node(&self) -> usize {
        self.images.iter().map(|image| ENTRY_BYTES + image.as_str().len()).sum::<usize>().max(1)
    }

    pub fn candidates(&self, view: &View<'a>) -> Vec<&'a Node> {
        let topology = self.assignment.and_then(|it| it.topology_assignment.as_ref());
        let has_a_flavor = |node: &Node| {
            self.choices.iter().all(|group| group.iter().any(|it| has_labels(&node.labels, it.spec.node_labels.iter())))
        };
        // Where Kueue has named the hosts, it has done the scheduler's work.
        let suits = |node: &&Node| {
            topology.is_none_or(|it| it.contains(&node.labels))
                && (self.has_hosts() && node.skip_reason().is_none()
                    || self.placement.allows(node) && has_a_flavor(node))
        };
        view.nodes.values().map(|node| &**node).filter(suits).collect()
    }
}

/// The images to bring to one node, with one set of credentials.
pub struct NodePull<'a> {
    pub node: &'a Node,
    /// The position of the first scope that asks for it.
    pub scope: usize,
    pub images: BTreeSet<Reference>,
}

/// How many of a pod set's candidate nodes are to get its images.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// All, or in a wide pool as many as the check's settings say.
    Candidates,
    /// One, and only for the images that the workload is not known to be able to use on any candidate.
    Trial,
    /// The same for the images that no node at all has.
    TrialOfUnknown,
}

/// A pod set with more candidates than are warmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WidePool {
    pub candidates: usize,
    /// How many of them have the images already, besides those that were chosen.
    pub others_warm: usize,
    pub chosen: usize,
}

/// The pulls that a workload needs.
#[derive(Default)]
pub struct Targets<'a> {
    pub pulls: Vec<NodePull<'a>>,
    /// The widest pool of which some candidates are left cold.
    pub wide: Option<WidePool>,
    pub lacks_candidates: bool,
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
        let namespace = &workload.metadata.namespace;
        let has = |node: &Node, image: &Reference| view.has(node, image.fingerprint(), namespace, now);
        let jobs = RequestedJob::all(view.jobs, RequesterKind::Workload, namespace);
        let (mut targets, mut pulls, mut forecast) = (Self::default(), BTreeMap::new(), None);
        let mut known = BTreeMap::new();
        for (position, scope) in scopes.iter().enumerate().filter(|(_, scope)| !scope.images.is_empty()) {
            let (mut nodes, mut images) = (scope.candidates(view), scope.images.clone());
            targets.lacks_candidates |= nodes.is_empty();
            let related: Vec<_> =
                jobs.iter().filter(|it| it.spec.pulling.pull.iter().any(|it| images.contains(it))).collect();
            let progress = |node: &Node| related.iter().filter_map(|job| job.progress_on(node)).collect::<Vec<_>>();
            let is_warm = |node: &Node| scope.images.iter().all(|image| has(node, image));
            // Replicas draw the same lots, and so choose the same nodes.
            let lot = |node: &Node, round: &str| text::digest(&[namespace, round, &node.name], 8);
            if reach == Reach::Candidates {
                let affordable = (MAX_PLAN_BYTES / scopes.len() / scope.bytes_per_node()).max(1);
                let count =
                    if scope.has_hosts() { usize::MAX } else { settings.nodes_to_warm(scope.count) }.min(affordable);
                let (candidates, warm) = (nodes.len(), nodes.iter().filter(|node| is_warm(node)).count());
                if candidates > count {
                    let is_in_hand = |node: &Node| is_warm(node) || !progress(node).is_empty();
                    let forecast = forecast.get_or_insert_with(|| Forecast::new(view, workload));
                    nodes = forecast.choose(nodes, &scope.placement.requests, count, is_in_hand, |node| lot(node, ""));
                    let others_warm = warm - nodes.iter().filter(|node| is_warm(node)).count();
                    let wide = WidePool { candidates, others_warm, chosen: count };
                    targets.wide = targets.wide.max(Some(wide).filter(|_| count + others_warm < candidates));
                }
            } else {
                let may_use = |node: &Node, image: &Reference| {
                    let is_granted = || view.recent.is_granted(namespace, Grant::of(image, scope.access), now);
                    has(node, image) && (!node.may_check_credentials || is_granted())
                };
                // Each answer visits every node, and pod sets share images.
                images.retain(|image| match reach {
                    Reach::Trial => !nodes.iter().any(|node| may_use(node, image)),
                    _ => !*known.entry(image.fingerprint()).or_insert_with(|| view.is_known(workload, image, now)),
                });
                // One node's trouble may be its own, so a trial that follows another may go elsewhere.
                let round = (now.as_second() / 10).to_string();
                let rank = |node: &&Node| {
                    let progress = progress(node);
                    let is_pulling = progress.iter().any(|it| !matches!(it, NodeProgress::Failed(_)));
                    (!is_pulling, !is_warm(node), progress.is_empty(), lot(node, &round))
                };
                nodes = nodes.into_iter().min_by_key(rank).filter(|_| !images.is_empty()).into_iter().collect();
            }
            for node in nodes {
                let pull = || NodePull { node, scope: position, images: BTreeSet::new() };
                pulls.entry((&node.name, scope.access)).or_insert_with(pull).images.extend(images.iter().cloned());
            }
        }
        targets.pulls = pulls.into_values().collect();
        targets
    }
}

impl WidePool {
    /// `cold` of the chosen nodes could not get the images.
    pub fn in_words(self, cold: usize) -> String {
        format!("on {} of {} candidates", self.chosen.saturating_sub(cold) + self.others_warm, self.candidates)
    }
}
