//! Placeholders: an idle pod for each real one, which the scheduler places. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::View;
use super::helpers::{Crew, Found, NewPod, Progress, evict, least_resources};
use super::memo::{Gang, Memo};
use super::targets::{Scope, Targets};
use super::verdict::{Finding, Report, by_helpers, has_passed_trial, weigh};
use crate::api::{CheckSettings, Duration, Reason};
use crate::cluster::Wake;
use crate::image::Reference;
use crate::kueue::{PROVISIONING, Requirements, Stage, Standing, Workload};
use crate::pods::{Launcher, Pod, Puller};

pub const ROLE: &str = "placeholder";
const MAX_PODS: u64 = 1000;
/// Of all the pods together, counting only what a placeholder copies.
const MAX_BYTES: u64 = 4 << 20;
/// How long a gang may stay half placed beside an older one.
const PLACING_GRACE: Duration = Duration::seconds(10);
/// Longer than the scheduler's longest backoff for a pod.
const HANDOVER: Duration = Duration::seconds(15);

/// Why this workload cannot have placeholders, if it cannot.
pub fn obstacle(crew: &Crew<'_>, scopes: &[Scope<'_>]) -> Option<&'static str> {
    let mut assignments = scopes.iter().filter_map(|scope| scope.assignment);
    let bytes: u64 = scopes.iter().map(|scope| u64::from(scope.count) * scope.pod_set.footprint() as u64).sum();
    let obstacles = [
        (
            assignments.any(|it| it.topology_assignment.is_some() || it.delayed_topology_request.is_some()),
            "Kueue places its pods by topology",
        ),
        (crew.view.kueue.entries(crew.workload, PROVISIONING).next().is_some(), "a ProvisioningRequest holds its room"),
        (crew.workload.is_slice, "it resizes a running job"),
        (scopes.iter().map(|scope| u64::from(scope.count)).sum::<u64>() > MAX_PODS, "it has over 1,000 pods"),
        (bytes > MAX_BYTES, "its pods are too large for their number"),
        (scopes.iter().any(|scope| scope.images.is_empty()), "a pod set has no image to pull"),
        (scopes.is_empty(), "no pod set is to be warmed"),
    ];
    obstacles.into_iter().find(|it| it.0).map(|it| it.1).or(scopes.iter().find_map(|scope| scope.pod_set.uncopyable))
}

/// Fails, with the cause, if placeholders turn out not to work.
pub fn place(
    crew: &mut Crew<'_>,
    scopes: &[Scope<'_>],
    settings: &CheckSettings,
    memo: &mut Memo,
) -> Result<(Finding, Vec<String>), String> {
    if memo.gang == Gang::Unplaced
        && let Some(finding) = trial(crew, scopes, settings)?
    {
        return Ok((finding, Vec::new()));
    }
    let (rival, is_handover) = (older_rival(crew, scopes), is_handover_near(crew, scopes));
    // The other workload is not named: it may be another tenant's.
    let waiting =
        || Finding::Waiting(Reason::WaitingForRoom, "Waiting for an earlier workload to take its room".to_owned());
    if memo.gang == Gang::Yielded && (rival.is_some() || is_handover) {
        return Ok((waiting(), Vec::new()));
    }
    crew.wanted.clear();
    let (mut reports, mut pods) = (Vec::new(), Vec::new());
    for scope in scopes {
        let containers = containers(crew, scope);
        for index in 0..scope.count {
            let (report, pod) = placeholder(crew, scope, &containers, index, settings)?;
            reports.push(report);
            pods.extend(pod);
        }
    }
    let (placed, unplaced): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| !pod.node.is_empty());
    if is_handover && (memo.gang == Gang::Aside || unplaced.iter().any(|pod| is_unschedulable(pod))) {
        memo.gang = Gang::Aside;
        crew.creations.clear();
        crew.wanted = placed.iter().map(|pod| pod.metadata.name.clone()).collect();
        return Ok((waiting(), Vec::new()));
    }
    memo.gang = Gang::Placing;
    if let (Some(_), Some(stuck)) = (rival, unplaced.first())
        && !placed.is_empty()
        && crew.wake.reached(PLACING_GRACE.after(stuck.metadata.creation_timestamp), crew.now)
    {
        memo.gang = Gang::Yielded;
        (crew.wanted, crew.creations) = Default::default();
        return Ok((waiting(), Vec::new()));
    }
    let (open, cold) = weigh(crew, &mut reports, "placeholders");
    let finding = match open {
        Some(Finding::Waiting(_, progress)) if !unplaced.is_empty() => {
            Finding::Waiting(Reason::Placing, format!("{progress}; {} wait for a node", unplaced.len()))
        }
        Some(finding) => finding,
        None if cold.is_empty() => {
            Finding::Done(Reason::ImagesPulled, format!("{0} of {0} placeholders ready", reports.len()))
        }
        None => Finding::Done(Reason::NodeLeftCold, format!("The placeholders are placed; {}", cold[0])),
    };
    Ok((finding, cold))
}

/// Placeholders can preempt pods and buy nodes, so an image that no node has is tried on one node first.
fn trial(crew: &mut Crew<'_>, scopes: &[Scope<'_>], settings: &CheckSettings) -> Result<Option<Finding>, String> {
    let targets = Targets::of(crew.view, crew.workload, scopes, settings, true, crew.now);
    if let (finding @ (Finding::Waiting(..) | Finding::Bad { .. }), _) = by_helpers(crew, &targets) {
        return Ok(Some(finding));
    }
    // With no node to try it on, one placeholder goes ahead and brings one.
    let mut reports = Vec::new();
    for scope in scopes {
        if scope.candidates(crew.view).is_empty()
            && scope.images.iter().any(|image| !crew.view.is_known(crew.workload, image, crew.now))
        {
            let containers = containers(crew, scope);
            let (mut report, pod) = placeholder(crew, scope, &containers, 0, settings)?;
            if report.progress == Progress::Pulling(None)
                && pod.is_some_and(|pod| pod.has_started() && has_passed_trial(crew, pod))
            {
                report.progress = Progress::Warm;
            }
            reports.push(report);
        }
    }
    Ok(weigh(crew, &mut reports, "trial placeholders").0)
}

/// The oldest workload with an earlier claim on some of the same nodes, and placeholders that have none yet.
fn older_rival<'a>(crew: &Crew<'a>, scopes: &[Scope<'_>]) -> Option<&'a Workload> {
    let view = crew.view;
    let age = |workload: &Workload| (workload.reservation.as_ref().map(|it| it.since), workload.metadata.uid.clone());
    let unplaced =
        view.pods.values().filter(|pod| pod.role() == ROLE && pod.node.is_empty() && !pod.metadata.is_deleting());
    let mut rivals: Vec<_> =
        unplaced.filter_map(|pod| view.workload_of(pod)).filter(|it| it.standing == Standing::Reserved).collect();
    rivals.retain(|rival| age(rival) < age(crew.workload));
    rivals.sort_by_cached_key(|rival| age(rival));
    rivals.dedup_by_key(|rival| &rival.metadata.uid);
    rivals.into_iter().find(|rival| shares_nodes(view, scopes, rival))
}

fn shares_nodes(view: &View<'_>, scopes: &[Scope<'_>], other: &Workload) -> bool {
    let nodes_of = |scopes: &[Scope<'_>]| {
        scopes.iter().flat_map(|scope| scope.candidates(view)).map(|node| node.name.clone()).collect::<BTreeSet<_>>()
    };
    !nodes_of(&Scope::reserved(view, other).unwrap_or_default()).is_disjoint(&nodes_of(scopes))
}

fn is_unschedulable(pod: &Pod) -> bool {
    pod.role() == ROLE && pod.node.is_empty() && !pod.message.is_empty()
}

/// Until when an admitted workload's pods are taking the room that its placeholders held.
pub fn handover_end(workload: &Workload) -> Option<Timestamp> {
    let admitted = workload.reservation.as_ref()?.admitted?;
    (Memo::of(workload).gang == Gang::Placing).then(|| HANDOVER.after(admitted))
}

fn is_handover_near(crew: &mut Crew<'_>, scopes: &[Scope<'_>]) -> bool {
    let mut others = crew.view.kueue.workloads.values();
    others.any(|other| {
        handover_end(other).is_some_and(|end| !crew.wake.reached(end, crew.now))
            && shares_nodes(crew.view, scopes, other)
    })
}

/// An admitted workload keeps its placeholders for a moment, until no other gang's would take the room.
pub fn awaits_handover(view: &View<'_>, workload: &Workload, wake: &mut Wake, now: Timestamp) -> bool {
    let scopes = Scope::reserved(view, workload).unwrap_or_default();
    let owners = view.pods.values().filter(|pod| is_unschedulable(pod)).filter_map(|pod| view.workload_of(pod));
    // A rival may have a thousand such pods, and comparing nodes is costly.
    let rivals: BTreeMap<_, _> = owners.map(|rival| (&rival.metadata.uid, rival)).collect();
    let waits = handover_end(workload).is_some_and(|end| now < PLACING_GRACE.before(end))
        && rivals.values().any(|rival| rival.standing == Standing::Reserved && shares_nodes(view, &scopes, rival));
    if waits {
        wake.by(Duration::seconds(1).after(now));
    }
    waits
}

fn placeholder<'a>(
    crew: &mut Crew<'a>,
    scope: &Scope<'_>,
    containers: &[(Reference, Requirements)],
    index: u32,
    settings: &CheckSettings,
) -> Result<(Report, Option<&'a Pod>), String> {
    // Another check may yet narrow the nodes, and then these pods are in the wrong place.
    let name = crew.name(ROLE, &[&scope.pod_set.name, &index.to_string(), &format!("{:?}", scope.selector)]);
    let unstarted = Report { node: String::new(), progress: Progress::Unstarted, since: None };
    let pod = match crew.find(&name) {
        Found::Pod(pod) if pod.gated => {
            return Err("Kueue would queue them, since it does not know the workload's owner".to_owned());
        }
        Found::Pod(pod) if pod.lacks_launcher() => {
            return Err("Stowage's image cannot be pulled in this namespace".to_owned());
        }
        Found::Pod(pod) => pod,
        Found::Refused(fault) => return Err(fault.message),
        Found::Resting => return Ok((unstarted, None)),
        Found::Absent if !crew.may_create() => return Ok((unstarted, None)),
        Found::Absent => {
            let pullers = containers.iter().map(|(image, resources)| Puller {
                image: image.as_written().to_owned(),
                resources: json!(resources),
                ..Puller::default()
            });
            let (pullers, placement) = (pullers.collect(), placement(scope, settings));
            // The real pod will pull the same images to the same node, so there is no disk guard.
            let pod = NewPod { role: ROLE, name, pullers, launcher: Launcher::Hold, placement, guard: None };
            crew.create(pod, &scope.pod_set.access);
            return Ok((unstarted, None));
        }
    };
    // Preempted, or turned away by its kubelet: it holds no room, and is made again.
    if pod.is_finished() || pod.metadata.is_deleting() {
        if crew.wake.reached(Duration::seconds(5).after(pod.metadata.creation_timestamp), crew.now) {
            crew.creations.extend(evict(pod));
        }
        return Ok((unstarted, None));
    }
    let progress = crew.judge(pod, containers.iter().map(|container| &container.0));
    Ok((Report { node: pod.node.clone(), progress, since: Some(pod.metadata.creation_timestamp) }, Some(pod)))
}

/// The real pod's running containers with their resources, and then its other images. What an init container needs
/// beyond those is added to the first, so that the pod asks for the same in all.
fn containers(crew: &Crew<'_>, scope: &Scope<'_>) -> Vec<(Reference, Requirements)> {
    let least = least_resources(crew.view, &crew.workload.metadata.namespace);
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
    let others: Vec<_> = scope
        .images
        .iter()
        .filter(|image| containers.iter().all(|container| container.0 != **image))
        .cloned()
        .collect();
    containers.extend(others.into_iter().map(|image| (image, least.clone())));
    containers
}

fn placement(scope: &Scope<'_>, settings: &CheckSettings) -> Value {
    let pod_set = scope.pod_set;
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": pod_set.terms}});
    json!({
        "nodeSelector": scope.selector.iter().copied().collect::<Value>(),
        "affinity": (!pod_set.terms.is_empty()).then(|| json!({"nodeAffinity": required})),
        "tolerations": scope.tolerations,
        "priorityClassName": pod_set.priority_class,
        "runtimeClassName": pod_set.runtime_class,
        "resources": pod_set.pod_resources,
        // Ends a placed one even if the manager is down.
        "activeDeadlineSeconds": settings.timeout.as_secs() + 60,
    })
}
