//! The pod that stands for one of a workload's real pods, and how far its pulls are. Pure.

use std::ops::Range;

use k8s_openapi::api::core::v1::{Affinity, NodeAffinity, NodeSelector, PodSpec};

use super::children::{Children, NodeReport, PullProgress, force_delete};
use super::presence::PulledImage;
use super::targets::PodSetScope;
use crate::api::{CheckSettings, Duration, Owner, Reason, text};
use crate::cluster::Effect;
use crate::image::Reference;
use crate::pods::{self, Identity, KubeletPod, Launcher, PLACEHOLDER, Pod, PullContainer, PullState, pull_states};
use crate::tenants::{Access, Requirements, Stage, least_resources};

const WORKLOAD_LABEL: &str = "stowage.dev/workload";
/// Kueue's webhook refuses a pod whose owner it has not seen yet, so a refusal must last this long to count.
const REFUSAL_PATIENCE: Duration = Duration::seconds(3);
/// The JSON of the pods that one reconcile asks for: about 300 ordinary ones. Their creation triggers the next reconcile.
const MAX_BYTES_PER_PASS: usize = 512 << 10;

/// Finds and makes the placeholders of one reservation.
pub struct PlaceholderPods<'s> {
    reservation_key: String,
    settings: &'s CheckSettings,
    /// The size of the pods that this reconcile has asked for.
    created_bytes: usize,
}

impl<'s> PlaceholderPods<'s> {
    pub fn new(reservation_key: &str, settings: &'s CheckSettings) -> Self {
        Self { reservation_key: reservation_key.to_owned(), settings, created_bytes: 0 }
    }

    /// Returns the progress and the pod of each of these placeholders, and creates those that are absent. Fails, with
    /// the cause, if placeholders do not work here.
    pub fn want<'a>(
        &mut self,
        children: &mut Children<'a>,
        scope: &PodSetScope<'_>,
        indexes: Range<u32>,
    ) -> Result<Vec<(NodeReport, Option<&'a Pod>)>, String> {
        let (containers, mut found) = (containers(children, scope), Vec::new());
        for index in indexes {
            let pod = self.find_or_create(children, scope, &containers, self.name(children, scope, index))?;
            let report = match pod {
                Some(pod) => NodeReport {
                    node: pod.node.clone(),
                    progress: progress_of(children, pod, scope.access, containers.iter().map(|(image, _)| image)),
                    since: Some(pod.metadata.creation_timestamp),
                },
                None => NodeReport { node: String::new(), progress: PullProgress::Unstarted, since: None },
            };
            found.push((report, pod));
        }
        Ok(found)
    }

    /// A manager finds its predecessor's pods by name, so this must never change. `src/snapshots` pins it.
    fn name(&self, children: &Children<'_>, scope: &PodSetScope<'_>, index: u32) -> String {
        // Another check may yet narrow the nodes, and then these pods are in the wrong place.
        let labels: Vec<_> =
            scope.placement.selector.iter().map(|(key, value)| format!("(\"{key}\", \"{value}\")")).collect();
        let (meta, selector) = (&children.workload.metadata, format!("[{}]", labels.join(", ")));
        let identity =
            [&meta.uid, &self.reservation_key, PLACEHOLDER, &scope.pod_set.name, &index.to_string(), &selector];
        text::child_name(&[&meta.name, PLACEHOLDER], &identity)
    }

    /// Returns the pod if it holds room, or will.
    fn find_or_create<'a>(
        &mut self,
        children: &mut Children<'a>,
        scope: &PodSetScope<'_>,
        containers: &[(Reference, Requirements)],
        name: String,
    ) -> Result<Option<&'a Pod>, String> {
        let (view, meta, now) = (children.view, &children.workload.metadata, children.now);
        let pod = view.pods.get(&format!("{}/{name}", meta.namespace)).filter(|pod| pod.metadata.is_owned_by(meta));
        // What it pulled has gone with a node that has been replaced. As it is not wanted, it is deleted.
        if pod.is_some_and(|pod| view.nodes.get(&pod.node).is_some_and(|node| !node.has_run(&pod.metadata))) {
            return Ok(None);
        }
        children.wanted_pods.insert(name.clone());
        match (pod, view.refusals.definite(&name)) {
            (Some(pod), _) if pod.gated => {
                return Err("Kueue would queue them, since it does not know the workload's owner".to_owned());
            }
            (Some(pod), _) if pod.lacks_launcher() => {
                return Err("Stowage's image cannot be pulled in this namespace".to_owned());
            }
            // Preempted, or turned away by its kubelet: it holds no room, and is made again.
            (Some(pod), _) if pod.is_finished() || pod.metadata.is_deleting() => {
                if children.requeue.reached_or_requeue(Duration::seconds(5).after(pod.metadata.creation_timestamp), now)
                {
                    children.creations.extend(force_delete(pod));
                }
            }
            (Some(pod), _) => return Ok(Some(pod)),
            (None, Some(refusal)) if refusal.last >= REFUSAL_PATIENCE.after(refusal.first) => {
                return Err(refusal.fault.message.clone());
            }
            (None, Some(refusal))
                if !children.requeue.reached_or_requeue(Duration::seconds(1).after(refusal.last), now) => {}
            (None, _) if self.created_bytes >= MAX_BYTES_PER_PASS => {}
            (None, _) => self.create(children, scope, containers, name),
        }
        Ok(None)
    }

    fn create(
        &mut self,
        children: &mut Children<'_>,
        scope: &PodSetScope<'_>,
        containers: &[(Reference, Requirements)],
        name: String,
    ) {
        let (view, meta) = (children.view, &children.workload.metadata);
        // A pod that the job controls is left alone by Kueue's webhook. The plain reference is how we know it.
        let controller = view.kueue.owner_of(children.workload).map(|owner| Owner {
            controller: true,
            block_owner_deletion: false,
            ..owner.clone()
        });
        let owners = [view.kueue.version.workload().reference(meta)].into_iter().chain(controller).collect();
        let labels =
            pods::label(WORKLOAD_LABEL, &meta.name).or(pods::label(WORKLOAD_LABEL, &meta.uid)).into_iter().collect();
        let puller = |(image, resources): &(Reference, Requirements)| PullContainer {
            image: image.as_written().to_owned(),
            resources: Some(resources.into()),
            ..PullContainer::default()
        };
        let pod = KubeletPod {
            identity: Identity { name, namespace: meta.namespace.clone(), role: PLACEHOLDER, owners, labels },
            pullers: containers.iter().map(puller).collect(),
            launcher: Launcher::Hold,
            secrets: &scope.access.secrets,
            placement: PodSpec {
                service_account_name: Some(scope.access.account.to_string()),
                ..placement(scope, self.settings)
            },
            // The real pod will pull the same images to the same node.
            guard: None,
        };
        let pod = pod.build(view.settings);
        self.created_bytes += serde_json::to_vec(&pod).map_or(0, |json| json.len());
        children.creations.push(Effect::create_pod(pod));
    }
}

/// `images` are those of the pod's containers, in order: a webhook may have rewritten the names in the pod.
fn progress_of<'i>(
    children: &mut Children<'_>,
    pod: &Pod,
    access: &Access,
    images: impl Iterator<Item = &'i Reference>,
) -> PullProgress {
    let states = match pull_states(pod) {
        Ok(states) => states,
        Err(fault) => return PullProgress::Cold(fault),
    };
    let mut states = states.into_iter().map(|(_, state)| state);
    let mut progress = PullProgress::Warm;
    for image in images {
        let this = match states.next().unwrap_or(PullState::Pulling) {
            PullState::Pulled => {
                let node = children.view.nodes.get(&pod.node).map(|node| node.uid.clone());
                children.pulled.push(PulledImage::new(node.unwrap_or_default(), image, access));
                continue;
            }
            PullState::Pulling => PullProgress::Pulling(None),
            PullState::Failed(fault) => match fault.reason {
                reason if reason.is_bad_image() => PullProgress::Bad { image: image.clone(), fault, is_certain: false },
                Reason::NoPlatformMatch | Reason::DiskFull => PullProgress::Cold(fault),
                _ => PullProgress::Pulling(Some(fault)),
            },
        };
        progress = std::cmp::max_by_key(this, progress, |progress| match progress {
            PullProgress::Warm
            | PullProgress::Unstarted
            | PullProgress::UnderRemoval
            | PullProgress::CheckingAccess => 0,
            PullProgress::Pulling(error) => 1 + u8::from(error.is_some()),
            PullProgress::Cold(_) => 3,
            PullProgress::Bad { .. } => 4,
        });
    }
    progress
}

/// The real pod's running containers with their resources, and then its other images. What an init container needs
/// beyond those is added to the first, so that the pod asks for the same in all.
fn containers(children: &Children<'_>, scope: &PodSetScope<'_>) -> Vec<(Reference, Requirements)> {
    let count = scope.pod_set.members.len().max(scope.images.len());
    let least = least_resources(children.view.limit_ranges, &children.workload.metadata.namespace, count);
    let mut containers = Vec::new();
    for member in scope.pod_set.members.iter().filter(|member| member.stage == Stage::Main) {
        let image =
            member.image.parse().ok().filter(|image| scope.images.contains(image)).or(scope.images.first().cloned());
        containers.extend(image.map(|image| (image, member.resources.clone())));
    }
    let running = containers
        .iter()
        .fold(Default::default(), |sum, (_, resources)| resources.asked().merge(&sum, u64::saturating_add));
    let lacking = scope.pod_set.requests().merge(&running, u64::saturating_sub);
    if let Some((_, first)) = containers.first_mut().filter(|_| scope.pod_set.pod_resources.is_none()) {
        first.requests = first.asked().merge(&lacking, u64::saturating_add);
        // An extended resource's limit must equal its request, and no limit may be below one.
        let raised = first.requests.iter().filter(|(name, _)| {
            first.limits.get(name).is_some() || name.contains('/') || name.starts_with("hugepages")
        });
        first.limits = first.limits.merge(&raised.collect(), u64::max);
    }
    let others: Vec<_> =
        scope.images.iter().filter(|image| containers.iter().all(|(own, _)| own != *image)).cloned().collect();
    containers.extend(others.into_iter().map(|image| (image, least.clone())));
    containers
}

/// The fields that make the scheduler treat a placeholder as it would the real pod.
fn placement(scope: &PodSetScope<'_>, settings: &CheckSettings) -> PodSpec {
    let pod_set = scope.pod_set;
    let node_affinity = NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(NodeSelector {
            node_selector_terms: pod_set.terms.iter().map(Into::into).collect(),
        }),
        ..NodeAffinity::default()
    };
    PodSpec {
        node_selector: Some(
            scope.placement.selector.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        ),
        affinity: (!pod_set.terms.is_empty())
            .then(|| Affinity { node_affinity: Some(node_affinity), ..Affinity::default() }),
        tolerations: Some(scope.placement.tolerations.iter().cloned().map(Into::into).collect()),
        priority_class_name: pod_set.priority_class.as_deref().map(str::to_owned),
        runtime_class_name: pod_set.runtime_class.as_deref().map(str::to_owned),
        resources: pod_set.pod_resources.as_ref().map(Into::into),
        // This ends a placed one even if the manager is down.
        active_deadline_seconds: i64::try_from(settings.timeout.as_secs() + 60).ok(),
        ..PodSpec::default()
    }
}
