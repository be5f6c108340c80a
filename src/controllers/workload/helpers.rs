//! Helper pods: one for each cold node, in the tenant's namespace and with exactly the tenant's access. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodSpec;

use super::names;
use super::presence::PulledImage;
use super::targets::NodePull;
use super::view::View;
use crate::api::{Duration, Kind, Owner, Reason, text};
use crate::cluster::{Effect, Requeue, in_namespace};
use crate::image::{Fingerprint, Reference};
use crate::kueue::{Access, Requirements, Workload};
use crate::limits::nodes_under_removal;
use crate::nodes::{InventorySummary, Quantity};
use crate::pods::{self, DiskGuard, Identity, KubeletPod, Launcher, Pod, PullContainer, PullState, pull_states};
use crate::protocol::Fault;

pub const HELPER: &str = "helper";
pub const WARMER: &str = "warmer";
const WORKLOAD_LABEL: &str = "stowage.dev/workload";
/// Kueue's webhook refuses a pod whose owner it has not seen yet, so a refusal must last this long to count.
const REFUSAL_PATIENCE: Duration = Duration::seconds(3);
/// The JSON of the pods that one reconcile asks for: about 300 ordinary ones. Their creation triggers the next reconcile.
const MAX_BYTES_PER_PASS: usize = 512 << 10;

/// Where one pod's pulls stand.
#[derive(Clone, Debug, PartialEq)]
pub enum PullProgress {
    Warm,
    /// Its pod is yet to be made.
    Unstarted,
    /// The node has the images, but a removal that runs there may not know to spare them.
    UnderRemoval,
    /// With the last error, if the kubelet is retrying.
    Pulling(Option<Fault>),
    /// The registry says that an image is missing or denied.
    Bad(Reference, Fault),
    /// This node will not get its images from us.
    Cold(Fault),
}

/// Gathers, for one workload, the pods that it should have.
pub struct DesiredPods<'a> {
    pub view: &'a View<'a>,
    pub workload: &'a Workload,
    /// Sets these pods' names apart from those for an earlier reservation or spec.
    pub attempt_key: &'a str,
    pub now: Timestamp,
    /// The names of the pods that it should have. Any other is deleted.
    pub wanted: BTreeSet<String>,
    pub creations: Vec<Effect>,
    pub pulled: Vec<PulledImage>,
    pub requeue: Requeue,
    /// The nodes that get no new pod now.
    pub busy_nodes: BTreeSet<String>,
    /// The size of the pods that this reconcile has asked for.
    created_bytes: usize,
    under_removal: BTreeSet<String>,
    /// The sizes that have been looked up in the inventories.
    sizes: BTreeMap<Fingerprint, u64>,
}

/// A pod to make in the workload's namespace.
pub struct NewPod {
    pub role: &'static str,
    pub name: String,
    pub pullers: Vec<PullContainer>,
    pub launcher: Launcher,
    /// More of its spec: where it goes.
    pub placement: PodSpec,
    pub guard: Option<DiskGuard>,
}

/// What is known of a pod that should exist.
pub enum PodLookup<'a> {
    Pod(&'a Pod),
    Absent,
    /// It has just been refused, or is being replaced, and is to be made shortly.
    Delayed,
    Refused(Fault),
}

impl<'a> DesiredPods<'a> {
    pub fn new(view: &'a View<'a>, workload: &'a Workload, attempt_key: &'a str, now: Timestamp) -> Self {
        Self {
            view,
            workload,
            attempt_key,
            now,
            wanted: BTreeSet::new(),
            creations: Vec::new(),
            pulled: Vec::new(),
            requeue: Requeue::default(),
            busy_nodes: BTreeSet::new(),
            created_bytes: 0,
            under_removal: nodes_under_removal(view.pods, view.settings),
            sizes: BTreeMap::new(),
        }
    }

    pub fn name(&self, role: &str, parts: &[&str]) -> String {
        text::child_name(
            &[&self.workload.metadata.name, role],
            &[&[&self.workload.metadata.uid, self.attempt_key, role], parts].concat(),
        )
    }

    /// Whether this reconcile may ask for another pod.
    pub fn may_create(&self) -> bool {
        self.created_bytes < MAX_BYTES_PER_PASS
    }

    pub fn find(&mut self, name: &str) -> PodLookup<'a> {
        let meta = &self.workload.metadata;
        let pod =
            self.view.pods.get(&format!("{}/{name}", meta.namespace)).filter(|pod| pod.metadata.is_owned_by(meta));
        // What it pulled has gone with a node that has been replaced. As it is not wanted, it is deleted.
        if pod.is_some_and(|pod| self.view.nodes.get(&pod.node).is_some_and(|node| !node.has_run(&pod.metadata))) {
            return PodLookup::Delayed;
        }
        self.wanted.insert(name.to_owned());
        match (pod, self.view.refusals.definite(name)) {
            (Some(pod), _) => PodLookup::Pod(pod),
            (None, Some(refusal)) if refusal.last >= REFUSAL_PATIENCE.after(refusal.first) => {
                PodLookup::Refused(refusal.fault.clone())
            }
            (None, Some(refusal))
                if !self.requeue.reached_or_requeue(Duration::seconds(1).after(refusal.last), self.now) =>
            {
                PodLookup::Delayed
            }
            (None, _) => PodLookup::Absent,
        }
    }

    /// Returns how far the pod for a pull has come, and the pod. One that is absent is created, unless the node is busy.
    pub fn want_pull(&mut self, role: &'static str, pull: &NodePull<'_>) -> (PullProgress, Option<&'a Pod>) {
        let (node, namespace) = (pull.node, &self.workload.metadata.namespace);
        if pull.images.iter().all(|image| self.view.has(node, image.fingerprint(), namespace, self.now)) {
            // The removal may have begun before this workload was known.
            if role == HELPER && self.under_removal.contains(&node.name) {
                self.requeue.by(Duration::seconds(1).after(self.now));
                return (PullProgress::UnderRemoval, None);
            }
            return (PullProgress::Warm, None);
        }
        let work = names::pull_identity(&node.name, pull.access, &pull.images);
        let (mut launcher, mut name) = (Launcher::Exit, self.name(role, &[&work]));
        let mut found = self.find(&name);
        let bare = self.name(role, &[&work, "bare"]);
        let has_bare = self.view.pods.contains_key(&format!("{namespace}/{bare}"));
        let lacks_launcher = match &found {
            PodLookup::Pod(pod) => pod.lacks_launcher(),
            // A webhook has rewritten our image's name, and our own policy no longer knows it.
            PodLookup::Refused(fault) => fault.message.contains("stowage-helper-pods"),
            PodLookup::Absent | PodLookup::Delayed => false,
        };
        if has_bare || lacks_launcher {
            self.wanted.remove(&name);
            found = self.find(&bare);
            (launcher, name) = (Launcher::Missing, bare);
        }
        match found {
            PodLookup::Pod(pod) => return (self.progress_of(pod, pull.images.iter()), Some(pod)),
            PodLookup::Refused(fault) => return (PullProgress::Cold(fault), None),
            PodLookup::Absent if !self.busy_nodes.contains(&node.name) && self.may_create() => {
                let resources = Some((&least_resources(self.view, namespace)).into());
                let puller = |image: &Reference| PullContainer {
                    image: image.as_written().to_owned(),
                    resources: resources.clone(),
                    ..PullContainer::default()
                };
                let pod = NewPod {
                    role,
                    name,
                    pullers: pull.images.iter().map(puller).collect(),
                    launcher,
                    placement: pods::pinned(&node.name),
                    guard: self.disk_guard(pull),
                };
                self.create(pod, pull.access);
            }
            PodLookup::Absent | PodLookup::Delayed => {}
        }
        (PullProgress::Unstarted, None)
    }

    fn disk_guard(&mut self, pull: &NodePull<'_>) -> Option<DiskGuard> {
        let (view, mut bytes) = (self.view, 0u64);
        let limit = view.settings.disk_limit(None)?;
        for image in pull.images.iter().map(Reference::fingerprint) {
            if !view.has(pull.node, image, &self.workload.metadata.namespace, self.now) {
                let size = self
                    .sizes
                    .entry(image)
                    .or_insert_with(|| InventorySummary::size_anywhere(view.inventories, image).unwrap_or(0));
                bytes = bytes.saturating_add(*size);
            }
        }
        Some(DiskGuard { limit, bytes })
    }

    /// `images` are those of the pod's containers, in order: a webhook may have rewritten the names in the pod.
    pub fn progress_of<'i>(&mut self, pod: &Pod, images: impl Iterator<Item = &'i Reference>) -> PullProgress {
        let states = match pull_states(pod) {
            Ok(states) => states,
            Err(fault) => return PullProgress::Cold(fault),
        };
        let mut states = states.into_iter().map(|(_, state)| state);
        let mut progress = PullProgress::Warm;
        for image in images {
            let this = match states.next().unwrap_or(PullState::Pulling) {
                PullState::Pulled => {
                    let node = self.view.nodes.get(&pod.node).map(|node| node.uid.clone());
                    self.pulled.push(PulledImage { node_uid: node.unwrap_or_default(), image: image.fingerprint() });
                    continue;
                }
                PullState::Pulling => PullProgress::Pulling(None),
                PullState::Failed(fault) => match fault.reason {
                    Reason::ImageNotFound | Reason::PullDenied => PullProgress::Bad(image.clone(), fault),
                    Reason::NoPlatformMatch | Reason::DiskFull => PullProgress::Cold(fault),
                    _ => PullProgress::Pulling(Some(fault)),
                },
            };
            progress = std::cmp::max_by_key(this, progress, |progress| match progress {
                PullProgress::Warm | PullProgress::Unstarted | PullProgress::UnderRemoval => 0,
                PullProgress::Pulling(error) => 1 + u8::from(error.is_some()),
                PullProgress::Cold(_) => 3,
                PullProgress::Bad(..) => 4,
            });
        }
        progress
    }

    pub fn create(&mut self, pod: NewPod, access: &Access) {
        let NewPod { role, name, pullers, launcher, mut placement, guard } = pod;
        let meta = &self.workload.metadata;
        // A pod that the job controls is left alone by Kueue's webhook. The plain reference is how we know it.
        let controller = owner_of(self.view, self.workload).map(|owner| Owner {
            controller: true,
            block_owner_deletion: false,
            ..owner.clone()
        });
        let owners = [self.view.kueue.version.workload().reference(meta)].into_iter().chain(controller).collect();
        let label = pods::label(WORKLOAD_LABEL, &meta.name).or(pods::label(WORKLOAD_LABEL, &meta.uid));
        let identity =
            Identity { name, namespace: meta.namespace.clone(), role, owners, labels: label.into_iter().collect() };
        placement.service_account_name = Some(access.account.to_string());
        let pod = KubeletPod { identity, pullers, launcher, secrets: &access.secrets, placement, guard }
            .build(self.view.settings);
        self.created_bytes += serde_json::to_vec(&pod).map_or(0, |json| json.len());
        self.creations.push(Effect::create_pod(pod));
    }

    /// Deletions of the workload's pods of these roles that are not wanted.
    pub fn delete_unwanted(&self, roles: &[&str]) -> Vec<Effect> {
        let spare = self
            .view
            .pods_of(self.workload)
            .filter(|pod| roles.contains(&pod.role()) && !self.wanted.contains(&pod.metadata.name));
        spare.filter_map(force_delete).collect()
    }
}

/// Deletes a pod with no grace period: nothing in it needs to finish, and its node may be gone.
pub fn force_delete(pod: &Pod) -> Option<Effect> {
    (!pod.metadata.is_deleting()).then(|| Effect::ForceDelete(Kind::POD.target(&pod.metadata)))
}

/// The user's object that the workload stands for.
pub fn owner_of<'a>(view: &View<'a>, workload: &'a Workload) -> Option<&'a Owner> {
    let direct = |workload: &'a Workload| workload.metadata.controller().or(workload.metadata.owner_references.first());
    match direct(workload)? {
        // A variant in concurrent admission.
        parent if parent.kind == "Workload" => {
            direct(view.kueue.workloads.get(&format!("{}/{}", workload.metadata.namespace, parent.name))?)
        }
        owner => Some(owner),
    }
}

/// Zero, which a ResourceQuota accepts as stated, unless a LimitRange asks for more.
pub fn least_resources(view: &View<'_>, namespace: &str) -> Requirements {
    let limits: Vec<_> = in_namespace(&view.kueue.limits, namespace).collect();
    let (mut requests, mut ceilings) = (Vec::new(), Vec::new());
    // With what a container needs to get going, where a limit must be set.
    for (resource, enough) in [("cpu", 100), ("memory", 32_000 << 20), ("ephemeral-storage", 64_000 << 20)] {
        let least = limits.iter().filter_map(|limit| limit.min.get(resource)).max();
        let most = limits.iter().filter_map(|limit| limit.max.get(resource)).min();
        let has_ratio = limits.iter().any(|limit| limit.max_limit_request_ratio.get(resource).is_some());
        let is_bound = least.is_some() || most.is_some() || has_ratio;
        let ceiling = if is_bound {
            Quantity(enough).min(most.unwrap_or(Quantity(u64::MAX))).max(least.unwrap_or_default())
        } else {
            Quantity(0)
        };
        // A limit of zero on storage is a real one.
        if is_bound || resource != "ephemeral-storage" {
            requests.push((resource, if has_ratio { ceiling } else { least.unwrap_or_default() }));
            ceilings.push((resource, ceiling));
        }
    }
    Requirements { requests: requests.into_iter().collect(), limits: ceilings.into_iter().collect() }
}
