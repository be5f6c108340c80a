//! Where each node stands with an ImagePull, by its jobs, its stored progress and the inventories. Pure.

use jiff::Timestamp;

use super::demand::Demand;
use super::view::View;
use crate::api::{Duration, ImagePullStatus, Problem, Reason, Resolved};
use crate::cluster::Requeue;
use crate::image::{Fingerprint, Reference};
use crate::nodes::{InventorySummary, Listing, Node};
use crate::tenants::{AppPod, NodeProgress, RequestedJob};

/// How long an inventory is believed about an image that its Node has no room to list.
const TRUST: Duration = Duration::seconds(600);

/// What is known of one node's images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// It lacks an image, as far as is known, and no try has failed.
    New,
    /// It has all the names, and the registry has yet to say what they stand for.
    Unverified,
    Ready,
    /// It has lost an image, or a tag has moved since it pulled.
    Outdated,
    /// It had no room at its last try.
    Cold,
    Failed,
}

/// One of the nodes that are to have the images.
#[derive(Clone, Copy)]
pub struct NodeState<'a> {
    pub node: &'a Node,
    /// During a retry it stays as it was, so that the conditions do not flap.
    pub state: State,
    /// Whether any of the ImagePull's jobs is for this node, running or not.
    pub has_job: bool,
}

impl NodeState<'_> {
    /// Whether it is left to a retry.
    pub fn is_in_trouble(&self) -> bool {
        matches!(self.state, State::Outdated | State::Cold | State::Failed)
    }
}

/// Works out the state of nodes.
pub struct Assessor<'a> {
    pub view: &'a View<'a>,
    pub demand: &'a Demand<'a>,
    /// Those for the present work.
    pub jobs: &'a [&'a RequestedJob<'a>],
    /// The workload's pods that cannot pull one of the images.
    pub failed_pods: Vec<&'a AppPod>,
    pub status: &'a ImagePullStatus,
    pub now: Timestamp,
}

impl<'a> Assessor<'a> {
    /// The latest job that is for this node, and what it says.
    fn latest_job(&self, node: &Node) -> Option<(&'a RequestedJob<'a>, NodeProgress<'a>)> {
        let of_jobs = self.jobs.iter().filter_map(|job| Some((*job, job.progress_on(node)?)));
        of_jobs.max_by_key(|(it, _)| it.job.metadata.creation_timestamp)
    }

    pub fn assess<'n>(&self, node: &'n Node, requeue: &mut Requeue) -> NodeState<'n> {
        let latest = self.latest_job(node);
        let state = match latest {
            Some((job, NodeProgress::Ready)) if self.agrees_on_digests(job) => State::Ready,
            Some((_, NodeProgress::Ready | NodeProgress::Outdated)) => State::Outdated,
            Some((job, NodeProgress::Failed(_))) if job.lacked_room_on(node) => State::Cold,
            Some((_, NodeProgress::Failed(_))) => State::Failed,
            Some((_, NodeProgress::Pulling | NodeProgress::Pulled)) => {
                self.recorded_trouble(node).unwrap_or(State::New)
            }
            None => self.without_job(node, requeue),
        };
        NodeState { node, state, has_job: latest.is_some() }
    }

    fn agrees_on_digests(&self, job: &RequestedJob<'_>) -> bool {
        !self.demand.asks_registry || job.resolved().iter().all(|answer| self.status.resolved.contains(answer))
    }

    fn recorded_trouble(&self, node: &Node) -> Option<State> {
        let progress = &self.status.progress;
        let sets =
            [(&progress.failed, State::Failed), (&progress.cold, State::Cold), (&progress.outdated, State::Outdated)];
        sets.into_iter().find_map(|(set, state)| set.contains(&node.uid).then_some(state))
    }

    fn without_job(&self, node: &Node, requeue: &mut Requeue) -> State {
        if self.demand.choice.observed.contains(node.name.as_str()) {
            return State::Ready;
        }
        // A pod that cannot start does not wait for a retry, whatever was known of its node.
        let is_news = |pod: &AppPod| pod.node() == Some(&node.name) && pod.created >= self.status.progress.last_job_end;
        if self.failed_pods.iter().any(|pod| is_news(pod)) {
            return State::New;
        }
        if self.status.progress.ready.contains(&node.uid) {
            return if self.has_lost_an_image(node, requeue) { State::Outdated } else { State::Ready };
        }
        let holding = if !self.is_known_to_hold(node) {
            State::New
        } else if self.awaits_registry() && self.status.progress.outage.is_none() {
            State::Unverified
        } else if has_digests(self.view, self.demand, &self.status.resolved, node) {
            return State::Ready;
        } else {
            State::New
        };
        self.recorded_trouble(node).unwrap_or(holding)
    }

    /// Whether the registry has yet to be asked about any tag.
    pub fn awaits_registry(&self) -> bool {
        let is_open = |image: &Reference| Resolved::digest_of(&self.status.resolved, image).is_none();
        self.demand.asks_registry && self.demand.images.iter().any(|image| image.can_move() && is_open(image))
    }

    fn is_known_to_hold(&self, node: &Node) -> bool {
        let Some(inventory) = InventorySummary::of(self.view.inventories, node) else { return false };
        // Under disk pressure the kubelet removes every unused image.
        let is_current = inventory.observed >= node.pressure_changed;
        let holds = |image: Fingerprint| match inventory.listing(node, image, self.now) {
            Listing::Listed => true,
            Listing::NotYet(_) | Listing::Unknown => is_current && self.now < TRUST.after(inventory.observed),
            Listing::Missing => false,
        };
        self.demand.images.iter().map(Reference::fingerprint).all(|image| inventory.has(image) && holds(image))
    }

    pub fn has_lost_an_image(&self, node: &Node, requeue: &mut Requeue) -> bool {
        let Some(inventory) = InventorySummary::of(self.view.inventories, node) else { return false };
        // The stored time has whole seconds, and a job that is still running has not set it.
        let is_from_after_jobs = inventory.observed > Duration::seconds(1).after(self.status.progress.last_job_end);
        self.demand.images.iter().map(Reference::fingerprint).any(|image| {
            if !inventory.has(image) {
                return is_from_after_jobs;
            }
            let listing = inventory.listing(node, image, self.now);
            if let Listing::NotYet(caught_up) = listing {
                requeue.by(caught_up);
            }
            listing == Listing::Missing
        })
    }

    /// Why a node lacks an image: from its latest job, or else as that was recorded.
    pub fn failures_on(&self, NodeState { node, state, .. }: &NodeState<'_>) -> Vec<Problem> {
        let is_own = |problem: &&Problem| problem.node == node.name;
        let recorded: Vec<_> = self.status.failures.iter().filter(is_own).cloned().collect();
        let problem = |reason, message: &str| {
            vec![Problem { node: node.name.clone(), image: String::new(), reason, message: message.to_owned() }]
        };
        match (self.latest_job(node), state) {
            (Some((job, NodeProgress::Failed(cause))), _) => {
                let own: Vec<_> = job.failures().iter().filter(is_own).cloned().collect();
                let shared = || cause.map(|cause| Problem { node: node.name.clone(), ..cause.clone() });
                if own.is_empty() { shared().into_iter().collect() } else { own }
            }
            (None, State::Outdated) if self.status.progress.ready.contains(&node.uid) => problem(
                Reason::ImagesEvicted,
                "the node has lost an image, to the kubelet or to a clean of its full disk",
            ),
            (Some((_, NodeProgress::Ready | NodeProgress::Outdated)), State::Outdated) => tag_moved(&node.name),
            (_, State::Outdated) if recorded.is_empty() => tag_moved(&node.name),
            _ => recorded,
        }
    }
}

fn tag_moved(node: &str) -> Vec<Problem> {
    let message = "a tag has moved since this node pulled it".to_owned();
    vec![Problem { node: node.to_owned(), image: String::new(), reason: Reason::TagMoved, message }]
}

/// Whether the node's inventory shows each of the `resolved` tags at its digest.
pub fn has_digests(view: &View<'_>, demand: &Demand<'_>, resolved: &[Resolved], node: &Node) -> bool {
    let inventory = InventorySummary::of(view.inventories, node);
    demand.images.iter().filter(|image| demand.asks_registry && image.can_move()).all(|image| {
        let Some(digest) = Resolved::digest_of(resolved, image) else { return true };
        let Some(inventory) = inventory else { return false };
        let id = inventory.id_of(image.fingerprint());
        id.is_some() && id == inventory.id_of(Fingerprint::of(&image.at_digest(digest)))
    })
}
