//! From the progress on a workload's nodes to a finding. Pure.

use std::collections::{BTreeMap, BTreeSet};

use super::children::{Children, NodeReport, PullProgress};
use super::pulls::{Terms, pull};
use super::targets::{PodSetScope, Targets};
use crate::api::{Duration, Reason, text};
use crate::image::Reference;
use crate::nodes::Node;
use crate::protocol::Fault;

/// How long one node's word that an image is bad waits for the other nodes.
const SECOND_OPINION: Duration = Duration::seconds(10);

/// What the pulls show, before the check's settings turn that into an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum CheckFinding {
    Waiting(Reason, String),
    Done(Reason, String),
    Bad { image: Reference, fault: Fault },
    Malformed(String),
}

/// A finding, with what goes into Events and into a timeout's message.
pub struct Findings {
    pub finding: CheckFinding,
    /// A message for each node that will not get its images.
    pub cold: Vec<String>,
    /// What one of the nodes that are not done is doing.
    pub delay: Option<String>,
}

impl From<CheckFinding> for Findings {
    fn from(finding: CheckFinding) -> Self {
        Self { finding, cold: Vec::new(), delay: None }
    }
}

/// Has the images pulled to each cold node. `has_waited` says whether this reservation has waited for a pull.
pub fn by_jobs(
    children: &mut Children<'_>,
    scopes: &[PodSetScope<'_>],
    targets: &Targets<'_>,
    terms: Terms,
    has_waited: bool,
) -> Findings {
    let mut reports = pull(children, scopes, &targets.pulls, terms);
    let (open, cold) = combine(children, &mut reports, "nodes");
    let (total, has_pulled) = (reports.len(), has_waited || children.has_pull);
    let last_wait = reports.iter().find_map(|report| {
        let message = match report.progress {
            PullProgress::UnderRemoval => format!("Waiting for a removal on {} to end", report.node),
            PullProgress::CheckingAccess => format!("Checking on {} that its pods may use the images", report.node),
            _ => return None,
        };
        Some(CheckFinding::Waiting(if has_pulled { Reason::Pulling } else { Reason::Waiting }, message))
    });
    let finding = open.or(last_wait).unwrap_or_else(|| {
        let ready = match targets.wide {
            Some(wide) => format!("Warm {}", wide.in_words(cold.len())),
            None => format!("{} of {total} nodes ready", total - cold.len()),
        };
        let (reason, message) = match cold.first() {
            Some(first) => (Reason::NodeLeftCold, format!("{ready}; {first}")),
            _ if targets.wide.is_some() => {
                (Reason::TooManyCandidates, format!("{ready}, so its pods may land on a cold one"))
            }
            _ if targets.lacks_candidates => {
                (Reason::NoCandidates, "Not pulled: no Ready node could run some of its pods yet".to_owned())
            }
            _ if total == 0 => (Reason::NothingToPull, nothing_to_pull(scopes)),
            _ if has_pulled => (Reason::ImagesPulled, ready),
            _ => (Reason::ImagesPresent, format!("The images are already on {total} of {total} nodes")),
        };
        CheckFinding::Done(reason, message)
    });
    let delay = reports.iter().zip(&targets.pulls).find_map(|(report, pull)| {
        let images = || text::some_of(pull.images.iter().map(Reference::as_str));
        match &report.progress {
            PullProgress::Pulling(Some(fault)) => {
                Some(format!("{} cannot pull {}: {}", report.node, images(), fault.message))
            }
            PullProgress::Pulling(None) | PullProgress::Unstarted => {
                Some(format!("{} is still pulling {}", report.node, images()))
            }
            _ => None,
        }
    });
    Findings { finding, cold, delay }
}

fn nothing_to_pull(scopes: &[PodSetScope<'_>]) -> String {
    let members = scopes.iter().flat_map(|scope| &scope.pod_set.members);
    let left_out = text::some_of(members.filter(|member| member.preloaded).map(|member| &member.image));
    if left_out.is_empty() {
        return "There is no image to pull".to_owned();
    }
    format!("There is no image to pull. Left out, for its imagePullPolicy: Never: {left_out}")
}

/// Returns a finding if any node has yet to settle, and a message for each node that will not get its images.
pub fn combine(
    children: &mut Children<'_>,
    reports: &mut [NodeReport],
    unit: &str,
) -> (Option<CheckFinding>, Vec<String>) {
    // An image that one of these nodes has is no typo, and the pods may well land there.
    let nodes: Vec<_> = reports.iter().filter_map(|report| children.view.nodes.get(&report.node)).collect();
    let has = |node: &Node, image| children.view.has(node, image, &children.workload.metadata.namespace, children.now);
    // That does not hold if a kubelet has the image, and refuses it to this namespace.
    let refused_by_holder = |report: &NodeReport| {
        let PullProgress::Bad { image, .. } = &report.progress else { return None };
        let node = children.view.nodes.get(&report.node)?;
        (node.may_check_credentials && has(node, image.fingerprint())).then(|| image.fingerprint())
    };
    let refused: BTreeSet<_> = reports.iter().filter_map(refused_by_holder).collect();
    let search = |image| {
        children.pulled.iter().any(|pull| pull.grant.image == image)
            || !refused.contains(&image) && nodes.iter().any(|node| has(node, image))
    };
    // Thousands of nodes may report the same image, and each search visits them all.
    let mut searched = BTreeMap::new();
    let mut is_somewhere = |image| *searched.entry(image).or_insert_with(|| search(image));
    for report in reports.iter_mut() {
        if let PullProgress::Bad { image, fault, .. } = &report.progress
            && is_somewhere(image.fingerprint())
        {
            report.progress = PullProgress::Cold(fault.clone());
        }
    }
    let is_open = |report: &&NodeReport| matches!(report.progress, PullProgress::Unstarted | PullProgress::Pulling(_));
    let ready = reports.iter().filter(|report| report.progress == PullProgress::Warm).count();
    let mut progress = format!("{ready} of {} {unit} ready", reports.len());
    let cold = reports.iter().filter_map(|report| match &report.progress {
        PullProgress::Cold(fault) => Some(format!("{} stays cold: {fault}", report.node)),
        _ => None,
    });
    let cold = cold.collect();
    // A job that knows of a download under way does not give up, so only placeholders have to go by the clock.
    let has_no_job = children.wanted_jobs.is_empty();
    for report in reports.iter() {
        if let PullProgress::Bad { image, fault, is_certain } = &report.progress {
            let others_may_succeed =
                reports.iter().any(|it| matches!(it.progress, PullProgress::Unstarted | PullProgress::Pulling(None)));
            let has_waited = |since| children.requeue.reached_or_requeue(SECOND_OPINION.after(since), children.now);
            let is_sure = *is_certain || !others_may_succeed || has_no_job && report.since.is_none_or(has_waited);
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
