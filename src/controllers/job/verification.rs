//! What a team's job does about an image that a node has already. Pure.
//!
//! A helper that pulls such an image is not harmless: a kubelet that checks pods' credentials then refuses it to the
//! pods that lack the helper's Secret. So one node asks the registry, and the others compare their digests.

use jiff::Timestamp;

use super::results::Results;
use super::view::View;
use crate::api::{
    Duration, ImageJobSpec, ImageJobStatus, ImageState, Mark, NodeTask, Outcome, Reason, RequesterKind, Resolved, Step,
};
use crate::cluster::Requeue;
use crate::image::Reference;
use crate::nodes::{InventorySummary, Node};
use crate::protocol::{Confirmation, Fault, Item, Summary};

/// How long a node that has an image waits to learn whether another lacks it, and so has to ask anyway.
const PATIENCE: Duration = Duration::seconds(10);

/// What has to be found out before an image that a node has counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    /// Whether its tag has moved.
    Digest,
    /// Whether the kubelet lets the team's pods use it.
    Access,
}

impl Check {
    pub fn of(spec: &ImageJobSpec, node: Option<&Node>, image: &Reference) -> Option<Self> {
        match spec.requested_by.as_ref().filter(|request| !request.confirms)?.kind {
            RequesterKind::ImagePull => (spec.pulling.always_asks(image) && image.can_move()).then_some(Self::Digest),
            RequesterKind::Workload => node?.may_check_credentials.then_some(Self::Access),
        }
    }
}

/// Whether the pod of the task's step asks the registry about an image even if the node has it.
pub fn asks_registry(spec: &ImageJobSpec, status: &ImageJobStatus, image: &Reference, state: ImageState) -> bool {
    if spec.requested_by.as_ref().is_none_or(|request| request.confirms) {
        return spec.pulling.always_asks(image);
    }
    let has_no_one_to_wait_for = status.desired == 1 || Resolved::digest_of(&status.resolved, image).is_some();
    Check::of(spec, None, image) == Some(Check::Digest) && (state != ImageState::Wanted || has_no_one_to_wait_for)
}

/// Whether a task has landed a tag at another digest than the registry last gave.
pub fn is_outdated(spec: &ImageJobSpec, status: &ImageJobStatus, task: &NodeTask) -> bool {
    spec.pulling.pull.iter().enumerate().any(|(index, image)| {
        let Some(ImageState::Landed { digest: Some(landed) }) = task.images.get(index) else { return false };
        followed_digest(spec, status, image).is_some_and(|digest| Mark::of(digest) != Some(landed))
    })
}

/// The digest that all of a team's nodes are to have for a tag, if the registry has given one.
pub fn followed_digest<'a>(spec: &ImageJobSpec, status: &'a ImageJobStatus, image: &Reference) -> Option<&'a str> {
    Resolved::digest_of(&status.resolved, image).filter(|_| Check::of(spec, None, image) == Some(Check::Digest))
}

/// Takes in the digests that the registry has given to a node. A [`Verifier`] does that for the tags that it follows.
pub fn note_digests<'a>(spec: &ImageJobSpec, status: &mut ImageJobStatus, items: impl Iterator<Item = &'a Item>) {
    for item in items {
        let Some(Confirmation::Digest(digest)) = &item.confirmation else { continue };
        let image = spec.pulling.pull.iter().take(Resolved::MAX).find(|image| image.as_str() == item.image);
        if image.is_some_and(|image| Check::of(spec, None, image) != Some(Check::Digest)) {
            Resolved { image: item.image.clone(), digest: digest.clone() }.replace_in(&mut status.resolved);
        }
    }
}

/// Verifies the images of one task.
pub struct Verifier<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a ImageJobSpec,
    pub results: &'a mut Results,
    pub task: &'a mut NodeTask,
    /// The job's tasks that this reconcile has yet to advance. The others are in `results`.
    pub pending: &'a [NodeTask],
}

impl Verifier<'_> {
    fn check(&self, image: &Reference) -> Option<Check> {
        Check::of(self.spec, self.view.nodes.get(&self.task.node).map(|node| &**node), image)
    }

    fn others(&self) -> impl Iterator<Item = &NodeTask> {
        self.results.progress.tasks.iter().chain(self.pending)
    }

    fn resolved(&self, image: &Reference) -> Option<Mark> {
        Mark::of(Resolved::digest_of(&self.results.status.resolved, image)?)
    }

    /// After a worker has found the image on the node, or has pulled it.
    pub fn after_worker(&mut self, index: usize, image: &Reference, summary: &Summary) {
        let digest = summary.digests.get(&index).and_then(|digest| Mark::of(digest));
        match self.check(image).filter(|_| summary.present.contains(&index)) {
            None => self.task.images.set(index, ImageState::Landed { digest }),
            Some(Check::Access) if self.results.progress.confirmed.contains(&index) => self.land(index, image, digest),
            Some(Check::Access) => self.task.images.set(index, ImageState::Rechecking),
            Some(Check::Digest) => self.after_finding_tag(index, image, digest, summary),
        }
    }

    fn after_finding_tag(&mut self, index: usize, image: &Reference, digest: Option<Mark>, summary: &Summary) {
        let resolved = self.resolved(image);
        // A worker that was to have the image pulled reports it as present only if the disk has no room.
        let refusal =
            summary.warnings.iter().find(|it| it.image == image.as_str() && it.fault.reason == Reason::DiskFull);
        let was_refused = refusal.is_some() || self.task.images.get(index) == Some(ImageState::Suspect);
        if resolved.is_some() && digest == resolved || was_refused && resolved.is_none() {
            self.land(index, image, digest);
        } else if was_refused {
            let unexplained = || Fault::new(Reason::DiskFull, "the tag has moved, and the disk has no room");
            let fault = refusal.map_or_else(unexplained, |it| it.fault.clone());
            self.results.note_failure(&self.task.node, image.as_str(), &fault);
            self.results.add_row(image.as_str(), Outcome::Failed, 0);
            self.task.images.set(index, ImageState::NoRoom);
        } else if self.should_ask_in_passing(index, image, summary) {
            let earlier_id = summary.earlier_ids.get(&index).copied();
            self.task.images.set(index, ImageState::WithKubelet { earlier_id });
        } else {
            self.task.images.set(index, ImageState::Unverified { digest });
        }
    }

    /// A node that gets a helper for another image saves the job a round of pods, unless some other node will ask.
    fn should_ask_in_passing(&self, index: usize, image: &Reference, summary: &Summary) -> bool {
        let is_known_to_hold = |task: &NodeTask| {
            let Some(node) = self.view.nodes.get(&task.node) else { return false };
            let inventory = InventorySummary::of(self.view.inventories, node);
            node.images.contains(&image.fingerprint()) || inventory.is_some_and(|it| it.has(image.fingerprint()))
        };
        let will_ask = |task: &NodeTask| match task.images.get(index) {
            Some(ImageState::Wanted) => !is_known_to_hold(task),
            state => state.is_some_and(is_asking),
        };
        !summary.for_kubelet.is_empty() && self.resolved(image).is_none() && !self.others().any(will_ask)
    }

    /// After the kubelet has pulled the image. `digest` is what its tag now stands for, if a worker could tell.
    pub fn after_kubelet(&mut self, index: usize, image: &Reference, digest: Option<&String>) {
        self.task.images.set(index, ImageState::Landed { digest: digest.and_then(|digest| Mark::of(digest)) });
        let check = self.check(image);
        self.results.progress.confirmed.extend(check.map(|_| index));
        let Some(digest) = digest.filter(|_| check == Some(Check::Digest)) else { return };
        let status = &mut self.results.status;
        if (Resolved { image: image.to_string(), digest: digest.clone() }).replace_in(&mut status.resolved) {
            status.outdated_nodes.append(&mut status.ready_nodes);
        }
    }

    /// After the kubelet's last try has failed. Returns whether the node's copy counts all the same: without Stowage,
    /// an outage of the registry would not keep pods from starting there either.
    pub fn survives_failure(&mut self, index: usize, image: &Reference, fault: &Fault) -> bool {
        let is_outage = fault.reason == Reason::PullFailed && self.resolved(image).is_none();
        if !is_outage || self.check(image) != Some(Check::Digest) {
            return false;
        }
        self.results.progress.unanswered.insert(index);
        let is_held = self.task.images.get(index).and_then(ImageState::earlier_id).is_some();
        if is_held {
            self.results.note_warning(&self.task.node, image.as_str(), fault);
            self.land(index, image, None);
        }
        is_held
    }

    /// Settles each image that waits for another node's answer, or has this node ask.
    pub fn compare_digests(&mut self, requeue: &mut Requeue, now: Timestamp) {
        let began = if self.task.step == Step::AwaitRegistry { self.task.due } else { now };
        for (index, image) in self.spec.pulling.pull.iter().enumerate() {
            let Some(ImageState::Unverified { digest }) = self.task.images.get(index) else { continue };
            let other_states = || self.others().filter_map(|task| task.images.get(index));
            let is_being_asked = other_states().any(is_asking);
            let may_be_lacking = other_states().any(|state| state == ImageState::Wanted);
            let progress = &self.results.progress;
            match self.resolved(image) {
                Some(resolved) if digest == Some(resolved) => self.land(index, image, digest),
                Some(_) => self.task.images.set(index, ImageState::Suspect),
                // The node that asked could not tell its digest, so each node asks for itself.
                None if progress.confirmed.contains(&index) => self.task.images.set(index, ImageState::Suspect),
                None if progress.unanswered.contains(&index) => self.land(index, image, digest),
                None if is_being_asked => {}
                None if may_be_lacking && !requeue.reached_or_requeue(PATIENCE.after(began), now) => {}
                None => self.task.images.set(index, ImageState::Suspect),
            }
        }
    }

    /// The node's own copy counts.
    pub fn land(&mut self, index: usize, image: &Reference, digest: Option<Mark>) {
        self.results.add_row(image.as_str(), Outcome::Present, 0);
        self.task.images.set(index, ImageState::Landed { digest });
    }
}

fn is_asking(state: ImageState) -> bool {
    state == ImageState::Suspect || matches!(state.step(), Some(Step::KubeletPull | Step::Measure))
}
