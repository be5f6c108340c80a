//! Where one node stands with one policy. Pure.

use jiff::Timestamp;

use super::jobs::{OwnedJob, Purpose, children};
use super::view::View;
use crate::api::{Duration, Kind, NodeImagePolicy, PolicyProgress, PolicySpec, Problem, Resolved, Store, Target};
use crate::image::{Fingerprint, Reference};
use crate::nodes::upkeep::{ImageCopies, Terms};
use crate::nodes::{InventorySummary, Node};

/// Evictions this close to the latest one count as a run.
const EVICTION_SPAN: Duration = Duration::seconds(6 * 3600);
const CLOCK_SKEW: Duration = Duration::seconds(30);
const FIRST_HOLD: Duration = Duration::seconds(20);
const LONGEST_HOLD: Duration = Duration::seconds(3600);

/// A policy, with what is needed to evaluate many nodes quickly.
pub struct PolicyEvaluator<'a> {
    pub policy: &'a NodeImagePolicy,
    pub children: Vec<OwnedJob<'a>>,
    inventories: &'a Store<InventorySummary>,
    /// In the order of `pull`.
    pub wanted: Vec<Fingerprint>,
    now: Timestamp,
}

/// What has been done about a node whose last pull failed with `DiskFull`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    Lacking,
    Cleaning,
    Freed,
    NothingFreed,
}

/// Where one node stands with one policy.
pub struct NodeState<'a> {
    pub node: &'a Node,
    /// The first image in `pull` that it lacks.
    pub missing_image: Option<&'a Reference>,
    pub pins: PinState,
    /// A job that pulls or looks has it in hand.
    pub is_covered: bool,
    /// Its inventory has yet to be confirmed by the first job.
    pub is_unconfirmed: bool,
    pub disk_percent: Option<u32>,
    pub evictions: u64,
    /// It keeps losing its images, and gets no pull before this.
    pub held_until: Timestamp,
}

/// Whether a node's pins are those that a policy asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PinState {
    /// They are, or the policy does not pin.
    Right,
    Wrong,
    /// The node's runtime cannot pin.
    Unsupported,
}

impl NodeState<'_> {
    pub fn needs_job(&self) -> bool {
        self.missing_image.is_some() || self.pins == PinState::Wrong
    }

    /// Whether a job has been and gone, and left the node without its images or their pins.
    pub fn is_stuck(&self, progress: &PolicyProgress) -> bool {
        self.needs_job() && !self.is_covered && progress.tried.contains(&self.node.uid)
    }

    pub fn is_ready(&self) -> bool {
        self.missing_image.is_none() && !self.is_unconfirmed
    }
}

/// A policy with the state of each node that it serves. Every part of a reconcile reads it.
pub struct Evaluation<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a PolicySpec,
    pub evaluator: &'a PolicyEvaluator<'a>,
    /// In name order.
    pub nodes: Vec<NodeState<'a>>,
    pub awaits_rollout: bool,
    pub now: Timestamp,
}

impl<'a> Evaluation<'a> {
    pub fn new(view: &'a View<'a>, evaluator: &'a PolicyEvaluator<'a>, now: Timestamp) -> Self {
        let (spec, awaits_rollout) = (&view.policy.spec, evaluator.awaits_rollout());
        let served = view.nodes.values().filter(|node| spec.nodes.matches(node) && node.skip_reason().is_none());
        let nodes = served.map(|node| evaluator.node_state(node, awaits_rollout)).collect();
        Self { view, spec, evaluator, nodes, awaits_rollout, now }
    }

    pub fn image_copies(&self, resolved: &[Resolved]) -> ImageCopies<'a> {
        let (pulling, settings) = (&self.spec.pulling, self.view.settings);
        let terms = Terms {
            images: &pulling.pull,
            resolved,
            needs_digests: false,
            min_bytes: settings.min_kept_bytes(pulling),
            copies: settings.copies,
        };
        let ready = self.nodes.iter().filter(|state| state.missing_image.is_none()).map(|state| state.node);
        ImageCopies::new(&terms, ready.collect(), self.view.inventories)
    }

    pub fn target(&self) -> Target {
        Kind::POLICY.target(&self.view.policy.metadata)
    }
}

impl<'a> PolicyEvaluator<'a> {
    pub fn new(policy: &'a NodeImagePolicy, view: &View<'a>, now: Timestamp) -> Self {
        let wanted = policy.spec.pulling.pull.iter().map(Reference::fingerprint).collect();
        Self { policy, children: children(policy, view.jobs), inventories: view.inventories, wanted, now }
    }

    fn pullers(&self) -> impl DoubleEndedIterator<Item = &OwnedJob<'a>> {
        self.children.iter().filter(|child| !child.origin.purpose.cleans() && !child.origin.purpose.is_upkeep())
    }

    /// Whether the first job for the present `pull` is yet to be made.
    pub fn awaits_rollout(&self) -> bool {
        let (spec, progress) = (&self.policy.spec, &self.policy.status.progress);
        let is_noted = progress.rolled_out && progress.pulling == Purpose::Rollout.work(spec);
        let is_made = |child: &OwnedJob<'_>| child.is_current && child.origin.number > progress.issued;
        !is_noted && !self.pullers().any(is_made)
    }

    pub fn node_state(&self, node: &'a Node, awaits_rollout: bool) -> NodeState<'a> {
        let (spec, inventory) = (&self.policy.spec, InventorySummary::of(self.inventories, node));
        // Under disk pressure the kubelet removes every unused image, so an inventory from before needs its word too.
        let is_outdated = |inventory: &InventorySummary| {
            inventory.observed < node.pressure_changed && node.pressure_changed <= self.now
        };
        let has = |image: Fingerprint| match inventory {
            Some(inventory) => inventory.has(image) && (!is_outdated(inventory) || node.images.contains(&image)),
            None => node.images.contains(&image),
        };
        let covering = self.pullers().find(|child| child.covers(node));
        let is_first = covering.is_some_and(|child| child.origin.purpose == Purpose::Rollout);
        let evictions = inventory.map_or(Vec::new(), |inventory| self.evictions(inventory));
        let mut images = spec.pulling.pull.iter().zip(&self.wanted);
        NodeState {
            node,
            missing_image: images.find_map(|(image, fingerprint)| (!has(*fingerprint)).then_some(image)),
            pins: self.pins(inventory),
            is_covered: covering.is_some(),
            is_unconfirmed: !self.wanted.is_empty() && (is_first || awaits_rollout && !spec.suspend),
            disk_percent: inventory.and_then(|inventory| inventory.disk_percent),
            evictions: evictions.len() as u64,
            held_until: held_until(&evictions),
        }
    }

    fn pins(&self, inventory: Option<&InventorySummary>) -> PinState {
        if !self.policy.spec.pins() {
            return PinState::Right;
        }
        let Some(inventory) = inventory else { return PinState::Wrong };
        let own = || inventory.pins.iter().filter(|pin| *pin.policy == self.policy.metadata.name);
        let is_complete = self.wanted.iter().all(|name| own().any(|pin| pin.names.contains(name)));
        let has_no_other = own().all(|pin| pin.names.iter().any(|name| self.wanted.contains(name)));
        match is_complete && has_no_other {
            true => PinState::Right,
            false if inventory.cannot_pin => PinState::Unsupported,
            false => PinState::Wrong,
        }
    }

    /// The latest job that pulls or looks and is for this node, whether or not it is done with it.
    pub fn latest_pull_for(&self, node: &Node) -> Option<&OwnedJob<'a>> {
        self.pullers().rev().find(|child| child.was_for(node))
    }

    fn last_pull_on(&self, node: &Node) -> Option<&OwnedJob<'a>> {
        self.pullers().rev().find(|child| child.was_for(node) && !child.covers(node))
    }

    /// Why the last job that was done with a node failed there.
    pub fn failure_on(&self, node: &Node) -> Option<&'a Problem> {
        self.last_pull_on(node)?.failure_on(node)
    }

    /// `None` unless the last pull on the node failed with `DiskFull`.
    pub fn room_on(&self, node: &Node) -> Option<Room> {
        let pull = self.last_pull_on(node).filter(|pull| pull.lacked_room_on(node))?;
        let since = self.children.iter().filter(|child| child.origin.number > pull.origin.number);
        Some(match since.rev().find(|child| child.origin.purpose == Purpose::Room && child.was_for(node)) {
            None => Room::Lacking,
            Some(clean) if clean.covers(node) => Room::Cleaning,
            Some(clean) if clean.has_freed_any() => Room::Freed,
            Some(_) => Room::NothingFreed,
        })
    }

    /// When the node was found to have lost any of the images, newest first.
    fn evictions(&self, inventory: &InventorySummary) -> Vec<Timestamp> {
        // An image that was last seen before the policy existed was not the policy's to lose.
        let created = self.policy.metadata.creation_timestamp.as_second();
        let ours = inventory.losses.iter().filter(|loss| loss.last_seen >= created && self.wanted.contains(&loss.name));
        let mut times: Vec<_> = ours.filter_map(|loss| Timestamp::from_second(loss.found_missing).ok()).collect();
        // A wrong clock must not hold a node's pulls back for as long as it was ahead.
        times.retain(|time| *time <= CLOCK_SKEW.after(self.now));
        times.dedup();
        times
    }
}

/// One eviction is an accident. More mean that the disk is too small, and pulling at once only feeds the cycle.
fn held_until(evictions: &[Timestamp]) -> Timestamp {
    let Some((latest, earlier)) = evictions.split_first() else { return Timestamp::MIN };
    match earlier.iter().filter(|time| EVICTION_SPAN.after(**time) > *latest).count() {
        0 => Timestamp::MIN,
        repeats => FIRST_HOLD.doubled(repeats as u32 - 1, LONGEST_HOLD).after(*latest),
    }
}
