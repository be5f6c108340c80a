//! From the state of a workload's pods to a finding. Pure.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::check_progress::CheckProgress;
use super::helpers::{DesiredPods, HELPER, PullProgress};
use super::targets::Targets;
use crate::api::{Duration, Reason};
use crate::image::Reference;
use crate::pods::{Pod, State};
use crate::protocol::Fault;

/// A missing image shows within seconds, so a trial that is still pulling after this has passed.
const TRIAL: Duration = Duration::seconds(10);
/// How long one node's word that an image is bad waits for the other nodes.
const SECOND_OPINION: Duration = Duration::seconds(10);

/// What the pods show, before the check's settings turn that into an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum CheckFinding {
    Waiting(Reason, String),
    Done(Reason, String),
    Bad { image: Reference, fault: Fault },
    Malformed(String),
}

/// A pod's progress, with its node and since when it has been pulling.
pub struct PodReport {
    pub node: String,
    pub progress: PullProgress,
    pub since: Option<Timestamp>,
}

/// Sends a helper to each cold node. Returns the finding, and the nodes that stay cold.
pub fn by_helpers(desired: &mut DesiredPods<'_>, targets: &Targets<'_>) -> (CheckFinding, Vec<String>) {
    let mut reports = Vec::new();
    for pull in &targets.pulls {
        let (mut progress, pod) = desired.want_pull(HELPER, pull);
        if pull.is_trial
            && progress == PullProgress::Pulling(None)
            && pod.is_some_and(|pod| has_passed_trial(desired, pod))
        {
            progress = PullProgress::Warm;
        }
        reports.push(PodReport {
            node: pull.node.name.clone(),
            progress,
            since: pod.map(|pod| pod.metadata.creation_timestamp),
        });
    }
    let (open, cold) = combine(desired, &mut reports, "nodes");
    let total = reports.len();
    // Helpers are deleted before the answer is written, and that write may have to be made again.
    let has_waited = desired.workload.images_ready().is_some_and(|ours| ours.because(Reason::Pulling));
    let has_pulled = has_waited && CheckProgress::of(desired.workload).reservation == desired.attempt_key
        || desired.view.pods_of(desired.workload).any(|pod| pod.role() == HELPER);
    let under_removal = reports.iter().find(|report| report.progress == PullProgress::UnderRemoval).map(|report| {
        let reason = if has_pulled { Reason::Pulling } else { Reason::Waiting };
        CheckFinding::Waiting(reason, format!("Waiting for a removal on {} to end", report.node))
    });
    let finding = open.or(under_removal).unwrap_or_else(|| {
        let (reason, message) = match (cold.first(), targets.too_many) {
            (Some(first), _) => {
                (Reason::NodeLeftCold, format!("{} of {total} nodes ready; {first}", total - cold.len()))
            }
            (_, Some(count)) => {
                let why = if targets.is_too_large {
                    format!("it has too many images for the {count} nodes that could run it")
                } else {
                    format!("{count} nodes could run this, which is more than maxNodes and than twice its pods")
                };
                (Reason::TooManyCandidates, format!("Not pulled everywhere: {why}"))
            }
            _ if targets.lacks_candidates => {
                (Reason::NoCandidates, "Not pulled: no Ready node could run some of its pods yet".to_owned())
            }
            _ if total == 0 => (Reason::NothingToPull, "There is no image to pull".to_owned()),
            _ if has_pulled => (Reason::ImagesPulled, format!("{total} of {total} nodes ready")),
            _ => (Reason::ImagesPresent, format!("The images are already on {total} of {total} nodes")),
        };
        CheckFinding::Done(reason, message)
    });
    (finding, cold)
}

pub fn has_passed_trial(desired: &mut DesiredPods<'_>, pod: &Pod) -> bool {
    // The clock starts once our own init container is out of the way, or would have been.
    let ended = pod
        .containers
        .first()
        .and_then(|first| if let State::Exited { at, .. } = first.state { Some(at) } else { None });
    let latest = TRIAL.after(pod.metadata.creation_timestamp);
    desired.requeue.reached_or_requeue(TRIAL.after(ended.map_or(latest, |at| at.min(latest))), desired.now)
}

/// Returns a finding if any pod has yet to settle, and a message for each node that will not get its images.
pub fn combine(
    desired: &mut DesiredPods<'_>,
    reports: &mut [PodReport],
    unit: &str,
) -> (Option<CheckFinding>, Vec<String>) {
    // An image that one of these nodes has is no typo, and the pods may well land there.
    let nodes: Vec<_> = reports.iter().filter_map(|report| desired.view.nodes.get(&report.node)).collect();
    let search = |image| {
        desired.pulled.iter().any(|pull| pull.image == image)
            || nodes.iter().any(|node| desired.view.has(node, image, &desired.workload.metadata.namespace, desired.now))
    };
    // Thousands of nodes may report the same image, and each search visits them all.
    let mut searched = BTreeMap::new();
    let mut is_somewhere = |image| *searched.entry(image).or_insert_with(|| search(image));
    for report in reports.iter_mut() {
        if let PullProgress::Bad(image, fault) = &report.progress
            && is_somewhere(image.fingerprint())
        {
            report.progress = PullProgress::Cold(fault.clone());
        }
    }
    let is_open = |report: &&PodReport| matches!(report.progress, PullProgress::Unstarted | PullProgress::Pulling(_));
    let ready = reports.iter().filter(|report| report.progress == PullProgress::Warm).count();
    let mut progress = format!("{ready} of {} {unit} ready", reports.len());
    let cold = reports.iter().filter_map(|report| match &report.progress {
        PullProgress::Cold(fault) => Some(format!("{} stays cold: {fault}", report.node)),
        _ => None,
    });
    let cold = cold.collect();
    for report in reports.iter() {
        if let PullProgress::Bad(image, fault) = &report.progress {
            let others_may_succeed =
                reports.iter().any(|it| matches!(it.progress, PullProgress::Unstarted | PullProgress::Pulling(None)));
            let is_sure = !others_may_succeed
                || report
                    .since
                    .is_none_or(|since| desired.requeue.reached_or_requeue(SECOND_OPINION.after(since), desired.now));
            let bad = CheckFinding::Bad { image: image.clone(), fault: fault.clone() };
            return (Some(if is_sure { bad } else { CheckFinding::Waiting(Reason::Pulling, progress) }), cold);
        }
    }
    // The kubelet's words change with each try, and each new message is an Event on the job.
    if let Some(report) = reports.iter().find(|report| matches!(report.progress, PullProgress::Pulling(Some(_)))) {
        progress = format!("{progress}; a pull on {} failed and is being tried again", report.node);
    }
    (reports.iter().find(is_open).map(|_| CheckFinding::Waiting(Reason::Pulling, progress)), cold)
}
