//! Which holders serve a job's nodes, and which take the place of those that end. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::order::task_pod;
use super::results::Results;
use super::view::{View, asker};
use crate::api::{Duration, HeldLayers, ImageJobSpec, ImageJobStatus, ImageState, Kind, NodeTask, Step, whole_seconds};
use crate::cluster::{Effect, Requeue};
use crate::image::Reference;
use crate::limits::Slots;
use crate::nodes::holders::{self, Holder, Holding, Search};
use crate::nodes::{InventorySummary, Node};
use crate::pods::{PodOutcome, worker_outcome};

/// How long a holder's pod has to start, and how long the job's nodes wait for the first ones.
const PATIENCE: Duration = Duration::seconds(20);
const MOST_AT_ONCE: usize = 8;
const MOST_IN_ALL: usize = 16;
/// Where containerd discards layers, no Node that lists an image has any. This many are tried.
const GUESSES: usize = 2;
/// This many are asked for a slot in one reconcile.
const BUSY_HOLDERS: usize = 3;

/// Why a node needs a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// It lacks the image, and the registry is to serve only the manifest.
    Pull,
    /// It has the image, and is to keep its layers too.
    Keep,
    /// The registry has failed.
    Copy,
}

/// The nodes of this platform that may have layers of the image, as far as the job may have those.
pub fn find<'a>(
    view: &View<'a>,
    status: &ImageJobStatus,
    image: &Reference,
    need: Need,
    platform: &str,
    now: Timestamp,
) -> Vec<Holder<'a>> {
    let spec = view.job.effective_spec();
    let (digest, is_for_team) = (spec.trusted_digest(status, image), spec.requested_by.is_some());
    let search = match need {
        _ if is_for_team && digest.is_none() => return Vec::new(),
        Need::Pull if is_for_team => Search::new(image, digest, view.settings.min_shared_bytes),
        Need::Pull => Search::new(image, digest, view.settings.min_shared_bytes).or_other_versions_of(image),
        Need::Keep | Need::Copy => Search::new(image, digest, 0),
    };
    let nodes = view.nodes.values().map(|node| &**node).filter(|node| node.platform() == platform);
    search.among(nodes, view.inventories, now)
}

/// Plans the holders' part of one reconcile.
pub struct HolderPlanner<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a ImageJobSpec,
    pub results: &'a mut Results,
    pub slots: &'a mut Slots,
    pub requeue: &'a mut Requeue,
    pub now: Timestamp,
}

impl<'a> HolderPlanner<'a> {
    /// `starts` are the job's tasks whose pods are about to be created. Returns the holders' tasks of which that holds.
    pub fn advance(mut self, starts: &[NodeTask]) -> Vec<NodeTask> {
        if self.results.progress.token_hash.is_none() || self.view.settings.endpoint.is_none() {
            return Vec::new();
        }
        let mut to_start = Vec::new();
        for mut task in std::mem::take(&mut self.results.progress.holders.tasks) {
            if self.has_ended(&mut task) {
                self.end(task);
                continue;
            }
            if self.view.pod_of(&task).is_none() && self.has_slot(&task) {
                to_start.push(task.clone());
            }
            self.results.progress.holders.tasks.push(task);
        }
        for (index, need, platform, zone) in self.needs(starts) {
            to_start.extend(self.add(index, need, platform, zone));
        }
        to_start
    }

    fn has_ended(&mut self, task: &mut NodeTask) -> bool {
        let (view, pod) = (self.view, self.view.pod_of(task));
        if !view.nodes.get(&task.node).is_some_and(|node| holders::can_serve(node)) {
            return true;
        }
        if let Some(pod) = pod {
            let has_failed = matches!(worker_outcome(pod, self.now), PodOutcome::Failed(_));
            if has_failed || !pod.is_live() || view.reports.workers.lost_holders.contains(&pod.metadata.uid) {
                return true;
            }
            if view.lacks_content_store(pod) && !std::mem::replace(&mut task.lacks_content_store, true) {
                self.results.effects.push(Effect::Delete(Kind::POD.target(&pod.metadata)));
                task.serial = task.serial.wrapping_add(1);
            }
        }
        !pod.is_some_and(|pod| pod.has_started()) && self.requeue.reached_or_requeue(PATIENCE.after(task.due), self.now)
    }

    fn end(&mut self, task: NodeTask) {
        let live = self.view.pod_of(&task).filter(|pod| pod.is_live());
        self.results.effects.extend(live.map(|pod| Effect::Delete(Kind::POD.target(&pod.metadata))));
        self.results.progress.holders.former.push(task.node);
    }

    fn has_slot(&mut self, task: &NodeTask) -> bool {
        let View { job, nodes, all_pods, settings, .. } = self.view;
        nodes.get(&task.node).is_some_and(|node| {
            let pod = task_pod(job, task, node, settings);
            self.slots.request_spare(&asker(&job.metadata.name), pod, all_pods, settings, self.now)
        })
    }

    /// Each by the image's position, and with a platform and a zone.
    fn needs(&self, starts: &[NodeTask]) -> BTreeSet<(usize, Need, &'a str, &'a str)> {
        let (progress, workers) = (&self.results.progress, &self.view.reports.workers);
        let is_awaited = progress.holders.awaited_until.is_some_and(|end| self.now < end);
        let starting: BTreeSet<_> = starts.iter().map(|task| &task.node).collect();
        let mut needs = BTreeSet::new();
        for task in progress.tasks.iter().filter(|task| task.step == Step::Pull && !self.spec.removal.dry_run) {
            let Some(node) = self.view.nodes.get(&task.node) else { continue };
            let is_at_work = starting.contains(&task.node)
                || workers.fetching.contains(&task.node)
                || is_awaited && self.view.pod_of(task).is_some();
            for (index, image) in task.step_images().pick(&self.spec.pulling.pull) {
                let need = if task.images.get(index).is_some_and(ImageState::is_to_copy) {
                    Some(Need::Copy)
                } else {
                    // The job's own workers stay for the nodes that come after them.
                    (is_at_work && !workers.has_supply).then(|| self.need_of(node, image)).flatten()
                };
                needs.extend(need.map(|need| (index, need, node.platform(), node.zone())));
            }
        }
        needs
    }

    fn need_of(&self, node: &Node, image: &Reference) -> Option<Need> {
        let (View { inventories, settings, .. }, pulling) = (self.view, &self.spec.pulling);
        let digest = self.spec.trusted_digest(&self.results.status, image).filter(|_| pulling.always_asks(image));
        let is_lacking = |digest| Search::new(image, digest, 0).is_lacking_on(node, inventories, self.now);
        if is_lacking(None) || is_lacking(digest) {
            return settings.shares(pulling).then_some(Need::Pull);
        }
        let inventory =
            InventorySummary::of(inventories, node).filter(|_| self.spec.keep_layers_on.contains(&node.name))?;
        let is_to_keep = inventory.size_of(image.fingerprint())? >= settings.min_kept_bytes(pulling)?;
        (is_to_keep && inventory.layers_of(image.fingerprint()) != Some(HeldLayers::All)).then_some(Need::Keep)
    }

    /// Adds the task of the best holder that has a slot free, unless one as good has a task.
    fn add(&mut self, index: usize, need: Need, platform: &str, zone: &str) -> Option<NodeTask> {
        let known = &self.results.progress.holders;
        let number = known.tasks.len() + known.former.len();
        if known.tasks.len() >= MOST_AT_ONCE || number >= MOST_IN_ALL {
            return None;
        }
        let mut candidates = self.candidates(self.spec.pulling.pull.get(index)?, need, platform);
        for _ in 0..BUSY_HOLDERS {
            let best = holders::best(candidates.iter().copied(), zone)?;
            let is_as_good = |other: &Holder<'_>| {
                other.holding <= best.holding && (other.node.zone() == zone || best.node.zone() != zone)
            };
            let serves =
                |other: &Holder<'_>| self.results.progress.holders.tasks.iter().any(|it| it.node == other.node.name);
            if candidates.iter().any(|other| serves(other) && is_as_good(other)) {
                return None;
            }
            // The serials count down, so that no pod of the same node's own task has one of them.
            let serial = u32::MAX - 2 * (number as u32 + 1);
            let task = NodeTask {
                node: best.node.name.clone(),
                step: Step::Serve,
                serial,
                due: whole_seconds(self.now),
                ..NodeTask::default()
            };
            if self.has_slot(&task) {
                let known = &mut self.results.progress.holders;
                known.awaited_until.get_or_insert(PATIENCE.after(task.due));
                known.tasks.push(task.clone());
                return Some(task);
            }
            candidates.retain(|other| other.node.name != task.node);
        }
        None
    }

    fn candidates(&self, image: &Reference, need: Need, platform: &str) -> Vec<Holder<'a>> {
        let progress = &self.results.progress;
        let mut found = find(self.view, &self.results.status, image, need, platform, self.now);
        found.retain(|Holder { node, holding, .. }| {
            let is_in_hand = || progress.tasks.iter().any(|task| task.node == node.name);
            match holding {
                // A team's pull takes at most two pods on a node.
                _ if self.spec.requested_by.is_some() && is_in_hand() => false,
                Holding::All => true,
                Holding::Some => need != Need::Keep,
                Holding::Listed => need == Need::Copy || need == Need::Pull && progress.holders.former.len() < GUESSES,
                // The node's own worker offers what it has of the new version.
                Holding::OtherVersion => !progress.members.contains(&node.uid),
            }
        });
        let is_untried = |holder: &Holder<'_>| !progress.holders.former.contains(&holder.node.name);
        // With no registry to turn to, one that has ended is worth another try.
        let may_repeat = need == Need::Copy && !found.iter().any(is_untried);
        found.retain(|holder| is_untried(holder) || may_repeat && holder.holding != Holding::Listed);
        found
    }
}
