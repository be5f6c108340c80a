//! Placeholders: an idle pod for each real one, which the scheduler places. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Affinity, NodeAffinity, NodeSelector, PodSpec};

use super::check_progress::{CheckProgress, PlaceholderPhase};
use super::helpers::{DesiredPods, NewPod, PodLookup, PullProgress, force_delete, least_resources};
use super::names;
use super::targets::{PodSetScope, Reach, Targets};
use super::verdict::{CheckFinding, PodReport, by_helpers, combine, has_passed_trial};
use super::view::View;
use crate::api::{CheckSettings, Duration, Reason};
use crate::cluster::Requeue;
use crate::image::Reference;
use crate::kueue::{PROVISIONING, Requirements, Stage, Workload, WorkloadPhase};
use crate::pods::{Launcher, Pod, PullContainer};

pub const ROLE: &str = "placeholder";
const MAX_PODS: u64 = 1000;
/// Of all the pods together, counting only what a placeholder copies.
const MAX_BYTES: u64 = 4 << 20;
/// How long a gang may stay half placed beside an older one.
const PLACING_GRACE: Duration = Duration::seconds(10);
/// Longer than the scheduler's longest backoff for a pod.
const HANDOVER: Duration = Duration::seconds(15);

/// Why this workload cannot have placeholders, if it cannot.
pub fn obstacle(desired: &DesiredPods<'_>, scopes: &[PodSetScope<'_>]) -> Option<&'static str> {
    let mut assignments = scopes.iter().filter_map(|scope| scope.assignment);
    let bytes: u64 = scopes.iter().map(|scope| u64::from(scope.count) * scope.pod_set.footprint() as u64).sum();
    let obstacles = [
        (
            assignments.any(|it| it.topology_assignment.is_some() || it.delayed_topology_request.is_some()),
            "Kueue places its pods by topology",
        ),
        (
            desired.view.kueue.entries(desired.workload, PROVISIONING).next().is_some(),
            "a ProvisioningRequest holds its room",
        ),
        (desired.workload.is_slice, "it resizes a running job"),
        (scopes.iter().map(|scope| u64::from(scope.count)).sum::<u64>() > MAX_PODS, "it has over 1,000 pods"),
        (bytes > MAX_BYTES, "its pods are too large for their number"),
        (scopes.iter().any(|scope| scope.images.is_empty()), "a pod set has no image to pull"),
        (scopes.is_empty(), "no pod set is to be warmed"),
    ];
    obstacles
        .into_iter()
        .find_map(|(applies, obstacle)| applies.then_some(obstacle))
        .or(scopes.iter().find_map(|scope| scope.pod_set.uncopyable))
}

/// Fails, with the cause, if placeholders turn out not to work.
pub fn place(
    desired: &mut DesiredPods<'_>,
    scopes: &[PodSetScope<'_>],
    settings: &CheckSettings,
    check_progress: &mut CheckProgress,
) -> Result<(CheckFinding, Vec<String>), String> {
    if check_progress.placeholders == PlaceholderPhase::Unplaced
        && let Some(finding) = trial(desired, scopes, settings)?
    {
        return Ok((finding, Vec::new()));
    }
    let (rival, is_handover) = (older_rival(desired, scopes), is_handover_near(desired, scopes));
    // The other workload is not named: it may be another tenant's.
    let waiting =
        || CheckFinding::Waiting(Reason::WaitingForRoom, "Waiting for an earlier workload to take its room".to_owned());
    if check_progress.placeholders == PlaceholderPhase::Yielded && (rival.is_some() || is_handover) {
        return Ok((waiting(), Vec::new()));
    }
    desired.wanted.clear();
    let (mut reports, mut pods) = (Vec::new(), Vec::new());
    for scope in scopes {
        let containers = containers(desired, scope);
        for index in 0..scope.count {
            let (report, pod) = placeholder(desired, scope, &containers, index, settings)?;
            reports.push(report);
            pods.extend(pod);
        }
    }
    let (placed, unplaced): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| !pod.node.is_empty());
    if is_handover
        && (check_progress.placeholders == PlaceholderPhase::Aside || unplaced.iter().any(|pod| is_unschedulable(pod)))
    {
        check_progress.placeholders = PlaceholderPhase::Aside;
        desired.creations.clear();
        desired.wanted = placed.iter().map(|pod| pod.metadata.name.clone()).collect();
        return Ok((waiting(), Vec::new()));
    }
    check_progress.placeholders = PlaceholderPhase::Placing;
    if let (Some(_), Some(stuck)) = (rival, unplaced.first())
        && !placed.is_empty()
        && desired.requeue.reached_or_requeue(PLACING_GRACE.after(stuck.metadata.creation_timestamp), desired.now)
    {
        check_progress.placeholders = PlaceholderPhase::Yielded;
        (desired.wanted, desired.creations) = Default::default();
        return Ok((waiting(), Vec::new()));
    }
    let (open, cold) = combine(desired, &mut reports, "placeholders");
    let finding = match open {
        Some(CheckFinding::Waiting(_, progress)) if !unplaced.is_empty() => {
            CheckFinding::Waiting(Reason::Placing, format!("{progress}; {} wait for a node", unplaced.len()))
        }
        Some(finding) => finding,
        None if cold.is_empty() => {
            CheckFinding::Done(Reason::ImagesPulled, format!("{0} of {0} placeholders ready", reports.len()))
        }
        None => CheckFinding::Done(Reason::NodeLeftCold, format!("The placeholders are placed; {}", cold[0])),
    };
    Ok((finding, cold))
}

/// Placeholders can preempt pods and buy nodes, so an image that no node has is tried on one node first.
fn trial(
    desired: &mut DesiredPods<'_>,
    scopes: &[PodSetScope<'_>],
    settings: &CheckSettings,
) -> Result<Option<CheckFinding>, String> {
    let targets = Targets::of(desired.view, desired.workload, scopes, settings, Reach::Trial, desired.now);
    if let (finding @ (CheckFinding::Waiting(..) | CheckFinding::Bad { .. }), _) = by_helpers(desired, &targets) {
        return Ok(Some(finding));
    }
    // With no node to try it on, one placeholder goes ahead and brings one.
    let mut reports = Vec::new();
    for scope in scopes {
        if scope.candidates(desired.view).is_empty()
            && scope.images.iter().any(|image| !desired.view.is_known(desired.workload, image, desired.now))
        {
            let containers = containers(desired, scope);
            let (mut report, pod) = placeholder(desired, scope, &containers, 0, settings)?;
            if report.progress == PullProgress::Pulling(None)
                && pod.is_some_and(|pod| pod.has_started() && has_passed_trial(desired, pod))
            {
                report.progress = PullProgress::Warm;
            }
            reports.push(report);
        }
    }
    let (open, _) = combine(desired, &mut reports, "trial placeholders");
    Ok(open)
}

/// The oldest workload with an earlier claim on some of the same nodes, and placeholders that have none yet.
fn older_rival<'a>(desired: &DesiredPods<'a>, scopes: &[PodSetScope<'_>]) -> Option<&'a Workload> {
    let view = desired.view;
    let age = |workload: &Workload| (workload.reservation.as_ref().map(|it| it.since), workload.metadata.uid.clone());
    let unplaced =
        view.pods.values().filter(|pod| pod.role() == ROLE && pod.node.is_empty() && !pod.metadata.is_deleting());
    let mut rivals: Vec<_> =
        unplaced.filter_map(|pod| view.workload_of(pod)).filter(|it| it.phase == WorkloadPhase::Reserved).collect();
    rivals.retain(|rival| age(rival) < age(desired.workload));
    rivals.sort_by_cached_key(|rival| age(rival));
    rivals.dedup_by_key(|rival| &rival.metadata.uid);
    rivals.into_iter().find(|rival| shares_nodes(view, scopes, rival))
}

fn shares_nodes(view: &View<'_>, scopes: &[PodSetScope<'_>], other: &Workload) -> bool {
    let nodes_of = |scopes: &[PodSetScope<'_>]| {
        scopes.iter().flat_map(|scope| scope.candidates(view)).map(|node| node.name.clone()).collect::<BTreeSet<_>>()
    };
    !nodes_of(&PodSetScope::reserved(view, other).unwrap_or_default()).is_disjoint(&nodes_of(scopes))
}

fn is_unschedulable(pod: &Pod) -> bool {
    pod.role() == ROLE && pod.node.is_empty() && !pod.message.is_empty()
}

/// Until when an admitted workload's pods are taking the room that its placeholders held.
pub fn handover_end(workload: &Workload) -> Option<Timestamp> {
    let admitted = workload.reservation.as_ref()?.admitted?;
    (CheckProgress::of(workload).placeholders == PlaceholderPhase::Placing).then(|| HANDOVER.after(admitted))
}

fn is_handover_near(desired: &mut DesiredPods<'_>, scopes: &[PodSetScope<'_>]) -> bool {
    let mut others = desired.view.kueue.workloads.values();
    others.any(|other| {
        handover_end(other).is_some_and(|end| !desired.requeue.reached_or_requeue(end, desired.now))
            && shares_nodes(desired.view, scopes, other)
    })
}

/// An admitted workload keeps its placeholders for a moment, until no other gang's would take the room.
pub fn awaits_handover(view: &View<'_>, workload: &Workload, requeue: &mut Requeue, now: Timestamp) -> bool {
    let scopes = PodSetScope::reserved(view, workload).unwrap_or_default();
    let owners = view.pods.values().filter(|pod| is_unschedulable(pod)).filter_map(|pod| view.workload_of(pod));
    // A rival may have a thousand such pods, and comparing nodes is costly.
    let rivals: BTreeMap<_, _> = owners.map(|rival| (&rival.metadata.uid, rival)).collect();
    let waits = handover_end(workload).is_some_and(|end| now < PLACING_GRACE.before(end))
        && rivals.values().any(|rival| rival.phase == WorkloadPhase::Reserved && shares_nodes(view, &scopes, rival));
    if waits {
        requeue.by(Duration::seconds(1).after(now));
    }
    waits
}

fn placeholder<'a>(
    desired: &mut DesiredPods<'a>,
    scope: &PodSetScope<'_>,
    containers: &[(Reference, Requirements)],
    index: u32,
    settings: &CheckSettings,
) -> Result<(PodReport, Option<&'a Pod>), String> {
    // Another check may yet narrow the nodes, and then these pods are in the wrong place.
    let name =
        desired.name(ROLE, &[&scope.pod_set.name, &index.to_string(), &names::selector_identity(&scope.selector)]);
    let unstarted = PodReport { node: String::new(), progress: PullProgress::Unstarted, since: None };
    let pod = match desired.find(&name) {
        PodLookup::Pod(pod) if pod.gated => {
            return Err("Kueue would queue them, since it does not know the workload's owner".to_owned());
        }
        PodLookup::Pod(pod) if pod.lacks_launcher() => {
            return Err("Stowage's image cannot be pulled in this namespace".to_owned());
        }
        PodLookup::Pod(pod) => pod,
        PodLookup::Refused(fault) => return Err(fault.message),
        PodLookup::Delayed => return Ok((unstarted, None)),
        PodLookup::Absent if !desired.may_create() => return Ok((unstarted, None)),
        PodLookup::Absent => {
            let pullers = containers.iter().map(|(image, resources)| PullContainer {
                image: image.as_written().to_owned(),
                resources: Some(resources.into()),
                ..PullContainer::default()
            });
            let (pullers, placement) = (pullers.collect(), placement(scope, settings));
            // The real pod will pull the same images to the same node, so there is no disk guard.
            let pod = NewPod { role: ROLE, name, pullers, launcher: Launcher::Hold, placement, guard: None };
            desired.create(pod, &scope.pod_set.access);
            return Ok((unstarted, None));
        }
    };
    // Preempted, or turned away by its kubelet: it holds no room, and is made again.
    if pod.is_finished() || pod.metadata.is_deleting() {
        if desired.requeue.reached_or_requeue(Duration::seconds(5).after(pod.metadata.creation_timestamp), desired.now)
        {
            desired.creations.extend(force_delete(pod));
        }
        return Ok((unstarted, None));
    }
    let progress = desired.progress_of(pod, containers.iter().map(|(image, _)| image));
    Ok((PodReport { node: pod.node.clone(), progress, since: Some(pod.metadata.creation_timestamp) }, Some(pod)))
}

/// The real pod's running containers with their resources, and then its other images. What an init container needs
/// beyond those is added to the first, so that the pod asks for the same in all.
fn containers(desired: &DesiredPods<'_>, scope: &PodSetScope<'_>) -> Vec<(Reference, Requirements)> {
    let least = least_resources(desired.view, &desired.workload.metadata.namespace);
    let mut containers = Vec::new();
    for member in scope.pod_set.members.iter().filter(|member| member.stage == Stage::Main) {
        let image = member.image.parse().ok().filter(|_| !member.preloaded).or(scope.images.first().cloned());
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
        node_selector: Some(scope.selector.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()),
        affinity: (!pod_set.terms.is_empty())
            .then(|| Affinity { node_affinity: Some(node_affinity), ..Affinity::default() }),
        tolerations: Some(scope.tolerations.iter().cloned().map(Into::into).collect()),
        priority_class_name: pod_set.priority_class.as_deref().map(str::to_owned),
        runtime_class_name: pod_set.runtime_class.as_deref().map(str::to_owned),
        resources: pod_set.pod_resources.as_ref().map(Into::into),
        // This ends a placed one even if the manager is down.
        active_deadline_seconds: i64::try_from(settings.timeout.as_secs() + 60).ok(),
        ..PodSpec::default()
    }
}
