//! A policy's ImageJobs: how one is written, and what can be read from those that exist. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::*;
use crate::image::Reference;
use crate::limits::STARTUP_TAINT_ANNOTATION;
use crate::nodes::Node;
use crate::pods::label;

const ORIGIN_ANNOTATION: &str = "stowage.dev/ticket";
const POLICY_LABEL: &str = "stowage.dev/policy";
const PURPOSE_LABEL: &str = "stowage.dev/purpose";
/// A disk can be at the clean's target and still lack room for an image. Each clean for room then frees this much more
/// of the disk, in percent, so that the most recently used images are the last to go.
const ROOM_STEP: u32 = 15;

/// What a policy's job is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    /// The first job for a `pull`. It goes to every node, since an inventory may be old.
    Rollout,
    /// For nodes that have joined, or have lost an image.
    Pull,
    Retry,
    /// Asks the registry from one node of each platform. Where no tag is followed, it does what a `Look` does.
    Refresh,
    /// For the nodes that a refresh has shown to be behind.
    Update,
    /// For the other nodes that a refresh has to visit: to measure their disks, or since they may have lost an image.
    Look,
    Clean,
    /// A clean of disks that are above `whenDiskAbovePercent`.
    Disk,
    /// A clean of nodes on which a pull failed with `DiskFull`.
    Room,
    /// Gives the layers to other nodes, when too few have them.
    Replicate,
    /// Has the registry confirm the names that nodes have copied while it was down.
    Confirm,
}

impl Purpose {
    /// Whether it goes only to nodes that are ready, and so says nothing about readiness.
    pub fn is_upkeep(self) -> bool {
        matches!(self, Self::Replicate | Self::Confirm)
    }

    pub fn cleans(self) -> bool {
        matches!(self, Self::Clean | Self::Disk | Self::Room)
    }

    /// It is the value of a label, and a part of the job's name.
    pub fn word(self) -> &'static str {
        match self {
            Self::Rollout => "rollout",
            Self::Pull => "pull",
            Self::Retry => "retry",
            Self::Refresh => "refresh",
            Self::Update => "update",
            Self::Look => "look",
            Self::Clean => "clean",
            Self::Disk => "disk",
            Self::Room => "room",
            Self::Replicate => "replicate",
            Self::Confirm => "confirm",
        }
    }

    /// A hash of the part of a policy that such a job carries out. When it changes, the job is superseded.
    pub fn work(self, spec: &PolicySpec) -> String {
        let work = match &spec.clean {
            clean if self.cleans() => json!(clean.as_ref().map(|clean| (&clean.remove, &clean.removal))),
            // Another spelling of the same image is no change.
            _ => json!(Pulling {
                pull: spec.pulling.pull.iter().map(Reference::completed).collect(),
                ..spec.pulling.clone()
            }),
        };
        let (nodes, work) = (json!(spec.nodes).to_string(), work.to_string());
        // A policy that does not pin has the hash that it had before there were pins.
        let pins = (spec.pins() && !self.cleans()).then_some("pin");
        text::digest(&[nodes.as_str(), &work].into_iter().chain(pins).collect::<Vec<_>>(), 16)
    }
}

/// Why a job was made. The status is brought up to date from this, so a crash between the two writes loses nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobOrigin {
    pub number: u64,
    pub purpose: Purpose,
    pub time: Timestamp,
    pub work: String,
    /// Whether it goes to every node that the policy serves.
    pub everywhere: bool,
}

/// One of a policy's jobs.
pub struct OwnedJob<'a> {
    pub job: &'a ImageJob,
    pub spec: &'a ImageJobSpec,
    pub origin: JobOrigin,
    /// Whether it does what the policy asks for now.
    pub is_current: bool,
    active_nodes: BTreeSet<&'a str>,
}

/// Oldest first.
pub fn children<'a>(policy: &NodeImagePolicy, jobs: &'a Store<ImageJob>) -> Vec<OwnedJob<'a>> {
    let (pull_work, clean_work) = (Purpose::Pull.work(&policy.spec), Purpose::Clean.work(&policy.spec));
    let child = |job: &'a ImageJob| {
        let origin: JobOrigin = serde_json::from_str(job.metadata.annotations.get(ORIGIN_ANNOTATION)?).ok()?;
        let tasks = progress_of(job).into_iter().flat_map(|progress| &progress.tasks);
        Some(OwnedJob {
            job,
            spec: job.spec.as_ref()?,
            is_current: origin.work == *if origin.purpose.cleans() { &clean_work } else { &pull_work },
            active_nodes: tasks.map(|task| task.node.as_str()).collect(),
            origin,
        })
    };
    let owned = jobs.values().filter(|job| job.metadata.is_owned_by(&policy.metadata));
    let mut children: Vec<_> = owned.filter_map(|job| child(job)).collect();
    children.sort_by_key(|child| child.origin.number);
    children
}

fn progress_of(job: &ImageJob) -> Option<&Progress> {
    job.status.as_ref()?.progress.as_ref()
}

impl<'a> OwnedJob<'a> {
    pub fn is_running(&self) -> bool {
        self.is_current && !self.job.is_finished() && !self.job.metadata.is_deleting()
    }

    /// Whether it is at work on the node, or will be.
    pub fn covers(&self, node: &Node) -> bool {
        let is_active = |progress: &Progress| {
            self.active_nodes.contains(node.name.as_str()) && progress.members.contains(&node.uid)
        };
        let is_ahead = |progress: &Progress| progress.is_untaken(&node.name, &node.uid);
        self.is_running()
            && (progress_of(self.job).is_some_and(is_active)
                || self.spec.nodes.matches(node) && progress_of(self.job).is_none_or(is_ahead))
    }

    /// Whether it was made for this node, as opposed to one that has come since.
    pub fn was_for(&self, node: &Node) -> bool {
        self.is_current && node.ready_changed <= self.origin.time && self.spec.nodes.matches(node)
    }

    /// Whether any node waits for its turn. A job that is left with a few slow nodes holds up no other.
    pub fn has_queue(&self) -> bool {
        let is_waiting = |it: &ImageJobStatus| it.untaken(self.active_nodes.len()) > 0;
        self.is_running() && self.job.status.as_ref().is_none_or(is_waiting)
    }

    /// Why it failed on a node. A job lists only its first failures, which then have to stand for the rest.
    pub fn failure_on(&self, node: &Node) -> Option<&'a Problem> {
        let status = self.job.status.as_ref()?;
        let listed = || status.failures.iter().map(|problem| &problem.node).collect::<BTreeSet<_>>().len();
        let own = status.failures.iter().find(|problem| problem.node == node.name);
        own.or_else(|| status.failures.first().filter(|_| status.failed > listed() as i64))
    }

    /// Whether any of its pulls on the node failed with `DiskFull`.
    pub fn lacked_room_on(&self, node: &Node) -> bool {
        let own =
            self.job.status.iter().flat_map(|status| &status.failures).filter(|problem| problem.node == node.name);
        own.chain(self.failure_on(node)).any(|problem| problem.reason == Reason::DiskFull)
    }

    pub fn has_freed_any(&self) -> bool {
        self.job.status.as_ref().is_some_and(|status| status.bytes_freed > 0)
    }
}

pub fn name(policy: &Meta, purpose: Purpose, number: u64) -> String {
    text::child_name(&[&policy.name, purpose.word()], &[&policy.uid, &number.to_string()])
}

/// What a job takes from the policy's present state.
pub struct Details {
    pub nodes: NodeChoice,
    /// That of the least full of its nodes.
    pub disk_percent: Option<u32>,
    pub resolved: Vec<Resolved>,
    pub keep_layers_on: Vec<String>,
}

pub fn manifest(policy: &NodeImagePolicy, origin: &JobOrigin, details: Details) -> ImageJobResource {
    let (meta, Details { nodes, disk_percent, resolved, keep_layers_on }) = (&policy.metadata, details);
    let mut spec = ImageJobSpec { nodes, ..work_of(&policy.spec, origin.purpose) };
    if !spec.pulling.pull.is_empty() {
        (spec.resolved, spec.keep_layers_on) = (resolved, keep_layers_on);
    }
    spec.pinned_by = (policy.spec.pins() && !origin.purpose.cleans()).then(|| meta.name.clone());
    if let (Purpose::Room, Some(target), Some(now)) =
        (origin.purpose, &mut spec.removal.target_disk_percent, disk_percent)
    {
        *target = now.saturating_sub(ROOM_STEP).min(*target);
    }
    if matches!(origin.purpose, Purpose::Disk | Purpose::Room) {
        let level = match origin.purpose {
            Purpose::Room => disk_percent.map(|now| now.saturating_sub(ROOM_STEP)),
            _ => policy.spec.clean.as_ref().and_then(|clean| clean.when_disk_above_percent),
        };
        spec.full_disk_percent = spec.removal.target_disk_percent.or(level).or(Some(100));
    }
    let taint =
        policy.spec.startup_taint.as_ref().filter(|_| !spec.pulling.pull.is_empty() || origin.purpose == Purpose::Room);
    let labels = [label(POLICY_LABEL, &meta.name), label(PURPOSE_LABEL, origin.purpose.word())];
    let taint = taint.map(|key| (STARTUP_TAINT_ANNOTATION.to_owned(), key.clone()));
    let metadata = ObjectMeta {
        name: Some(name(meta, origin.purpose, origin.number)),
        labels: Some(labels.into_iter().flatten().collect()),
        annotations: Some(
            [(ORIGIN_ANNOTATION.to_owned(), json!(origin).to_string())].into_iter().chain(taint).collect(),
        ),
        owner_references: Some(vec![Kind::POLICY.controller(meta).into()]),
        ..ObjectMeta::default()
    };
    ImageJobResource { metadata, spec, status: None }
}

fn work_of(policy: &PolicySpec, purpose: Purpose) -> ImageJobSpec {
    let mut spec = ImageJobSpec { pace: policy.pace.clone(), ..ImageJobSpec::default() };
    match &policy.clean {
        Some(clean) if purpose.cleans() || policy.pulling.pull.is_empty() => {
            (spec.remove, spec.removal) = (clean.remove.clone(), clean.removal.clone());
            let removal = &mut spec.removal;
            if matches!(purpose, Purpose::Disk | Purpose::Room) {
                removal.unused_for = None;
            } else if !purpose.cleans() {
                // Only a look at the node, which is not worth a scan or a warning about the disk.
                (removal.dry_run, removal.scan, removal.target_disk_percent) = (true, None, None);
            }
        }
        _ => {
            spec.pulling = policy.pulling.clone();
            match purpose {
                Purpose::Refresh | Purpose::Update | Purpose::Retry if policy.follows_tags() => {
                    spec.pulling.image_pull_policy = Some(PullPolicy::Always);
                }
                Purpose::Look | Purpose::Replicate => spec.pulling.image_pull_policy = Some(PullPolicy::IfNotPresent),
                Purpose::Confirm => (spec.pulling.image_pull_policy, spec.retries) = (Some(PullPolicy::Always), 0),
                _ => {}
            }
        }
    }
    spec
}

/// Names the first of `wanted`, as many as a job takes. The policy's selector stays, in case labels change.
pub fn by_name(policy: &NodeChoice, wanted: &[&Node]) -> NodeChoice {
    NodeChoice { node_names: wanted.iter().take(MAX_ENTRIES).map(|node| node.name.clone()).collect(), ..policy.clone() }
}

/// The policy's nodes but for `others`. Beyond the length of a list, some of those get a visit that they do not need.
pub fn all_but(policy: &NodeChoice, others: &[&Node]) -> NodeChoice {
    let mut choice = policy.clone();
    if others.is_empty() {
        return choice;
    }
    if choice.node_selector_terms.is_empty() {
        choice.node_selector_terms.push(Term::default());
    } else {
        // An empty term matches no node, and must not come to match most.
        choice.node_selector_terms.retain(|term| *term != Term::default());
    }
    let values = by_name(policy, others).node_names;
    let exclusion = Requirement { key: "metadata.name".to_owned(), operator: Operator::NotIn, values };
    choice.node_selector_terms.iter_mut().for_each(|term| term.match_fields.push(exclusion.clone()));
    choice
}
