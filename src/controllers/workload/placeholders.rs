//! Placeholders: an idle pod for each real one, which the scheduler places. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::check_progress::{CheckProgress, PlaceholderPhase};
use super::children::{Children, PullProgress};
use super::placeholder_pods::PlaceholderPods;
use super::pulls::{Terms, pull};
use super::targets::{PodSetScope, Reach, Targets};
use super::verdict::{CheckFinding, Findings, combine};
use super::view::View;
use crate::api::{CheckSettings, Duration, Reason};
use crate::cluster::Requeue;
use crate::kueue::{PROVISIONING, Workload, WorkloadPhase};
use crate::pods::{PLACEHOLDER, Pod, waiting_cause};

/// A missing image shows within this of a job's or a pod's creation, so a trial that is still pulling has passed.
const TRIAL: Duration = Duration::seconds(15);
const MAX_PODS: u64 = 1000;
/// Of all the pods together, counting only what a placeholder copies.
const MAX_BYTES: u64 = 4 << 20;
/// How long a gang may stay half placed beside an older one.
const PLACING_GRACE: Duration = Duration::seconds(10);
/// Longer than the scheduler's longest backoff for a pod.
const HANDOVER: Duration = Duration::seconds(15);

/// Why this workload cannot have placeholders, if it cannot.
pub fn obstacle(children: &Children<'_>, scopes: &[PodSetScope<'_>]) -> Option<&'static str> {
    let mut assignments = scopes.iter().filter_map(|scope| scope.assignment);
    let bytes: u64 = scopes.iter().map(|scope| u64::from(scope.count) * scope.pod_set.footprint() as u64).sum();
    let obstacles = [
        (
            assignments.any(|it| it.topology_assignment.is_some() || it.delayed_topology_request.is_some()),
            "Kueue places its pods by topology",
        ),
        (
            children.view.kueue.entries(children.workload, PROVISIONING).next().is_some(),
            "a ProvisioningRequest holds its room",
        ),
        (children.workload.is_slice, "it resizes a running job"),
        (scopes.iter().map(|scope| u64::from(scope.count)).sum::<u64>() > MAX_PODS, "it has over 1,000 pods"),
        (bytes > MAX_BYTES, "its pods are too large for their number"),
        (scopes.iter().any(|scope| scope.images.is_empty()), "a pod set has no image to pull"),
        (
            scopes.windows(2).any(|pair| pair[0].pod_set.name == pair[1].pod_set.name),
            "its pods differ in their credentials",
        ),
        (scopes.is_empty(), "no pod set is to be warmed"),
    ];
    obstacles
        .into_iter()
        .find_map(|(applies, obstacle)| applies.then_some(obstacle))
        .or(scopes.iter().find_map(|scope| scope.pod_set.uncopyable))
}

/// Fails, with the cause, if placeholders turn out not to work.
pub fn place(
    children: &mut Children<'_>,
    scopes: &[PodSetScope<'_>],
    settings: &CheckSettings,
    terms: Terms,
    check_progress: &mut CheckProgress,
) -> Result<Findings, String> {
    let mut placeholders = PlaceholderPods::new(&check_progress.reservation, settings);
    if check_progress.placeholders == PlaceholderPhase::Unplaced
        && let Some(finding) = trial(children, &mut placeholders, scopes, settings, terms)?
    {
        return Ok(finding.into());
    }
    let (rival, is_handover) = (older_rival(children, scopes), is_handover_near(children, scopes));
    // The other workload is not named: it may be another tenant's.
    let waiting =
        || CheckFinding::Waiting(Reason::WaitingForRoom, "Waiting for an earlier workload to take its room".to_owned());
    if check_progress.placeholders == PlaceholderPhase::Yielded && (rival.is_some() || is_handover) {
        return Ok(waiting().into());
    }
    children.wanted_pods.clear();
    children.wanted_jobs.clear();
    let (mut reports, mut pods) = (Vec::new(), Vec::new());
    for scope in scopes {
        for (report, pod) in placeholders.want(children, scope, 0..scope.count)? {
            reports.push(report);
            pods.extend(pod);
        }
    }
    let delay = pods.iter().find_map(|pod| waiting_cause(pod));
    let (placed, unplaced): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| !pod.node.is_empty());
    if is_handover
        && (check_progress.placeholders == PlaceholderPhase::Aside || unplaced.iter().any(|pod| is_unschedulable(pod)))
    {
        check_progress.placeholders = PlaceholderPhase::Aside;
        children.creations.clear();
        children.wanted_pods = placed.iter().map(|pod| pod.metadata.name.clone()).collect();
        return Ok(waiting().into());
    }
    check_progress.placeholders = PlaceholderPhase::Placing;
    if let (Some(_), Some(stuck)) = (rival, unplaced.first())
        && !placed.is_empty()
        && children.requeue.reached_or_requeue(PLACING_GRACE.after(stuck.metadata.creation_timestamp), children.now)
    {
        check_progress.placeholders = PlaceholderPhase::Yielded;
        (children.wanted_pods, children.creations) = Default::default();
        return Ok(waiting().into());
    }
    let (open, cold) = combine(children, &mut reports, "placeholders");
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
    Ok(Findings { finding, cold, delay })
}

/// Placeholders can preempt pods and buy nodes, so an image that no node has is tried on one node first.
fn trial(
    children: &mut Children<'_>,
    pods: &mut PlaceholderPods<'_>,
    scopes: &[PodSetScope<'_>],
    settings: &CheckSettings,
    terms: Terms,
) -> Result<Option<CheckFinding>, String> {
    let Children { view, workload, now, .. } = *children;
    let targets = Targets::of(view, workload, scopes, settings, Reach::TrialOfUnknown, now);
    let mut reports = pull(children, scopes, &targets.pulls, terms);
    // With no node to try it on, one placeholder goes ahead and brings one.
    for scope in scopes {
        if scope.candidates(view).is_empty() && scope.images.iter().any(|image| !view.is_known(workload, image, now)) {
            let (mut report, pod) = pods.want(children, scope, 0..1)?.remove(0);
            report.since = pod.filter(|pod| pod.has_started()).and(report.since);
            reports.push(report);
        }
    }
    for report in reports.iter_mut().filter(|report| report.progress == PullProgress::Pulling(None)) {
        if report.since.is_some_and(|since| children.requeue.reached_or_requeue(TRIAL.after(since), now)) {
            report.progress = PullProgress::Warm;
        }
    }
    let (open, _) = combine(children, &mut reports, "trial nodes");
    Ok(open)
}

/// The oldest workload with an earlier claim on some of the same nodes, and placeholders that have none yet.
fn older_rival<'a>(children: &Children<'a>, scopes: &[PodSetScope<'_>]) -> Option<&'a Workload> {
    let view = children.view;
    let age = |workload: &Workload| (workload.reservation.as_ref().map(|it| it.since), workload.metadata.uid.clone());
    let unplaced = view
        .pods
        .values()
        .filter(|pod| pod.role() == PLACEHOLDER && pod.node.is_empty() && !pod.metadata.is_deleting());
    let mut rivals: Vec<_> =
        unplaced.filter_map(|pod| view.workload_of(pod)).filter(|it| it.phase == WorkloadPhase::Reserved).collect();
    rivals.retain(|rival| age(rival) < age(children.workload));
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
    pod.role() == PLACEHOLDER && pod.node.is_empty() && !pod.message.is_empty()
}

/// Until when an admitted workload's pods are taking the room that its placeholders held.
pub fn handover_end(workload: &Workload) -> Option<Timestamp> {
    let admitted = workload.reservation.as_ref()?.admitted?;
    (CheckProgress::of(workload).placeholders == PlaceholderPhase::Placing).then(|| HANDOVER.after(admitted))
}

fn is_handover_near(children: &mut Children<'_>, scopes: &[PodSetScope<'_>]) -> bool {
    let mut others = children.view.kueue.workloads.values();
    others.any(|other| {
        handover_end(other).is_some_and(|end| !children.requeue.reached_or_requeue(end, children.now))
            && shares_nodes(children.view, scopes, other)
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
