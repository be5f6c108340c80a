//! Asks for the ImageJobs that bring a workload's images to its nodes, and reads how far they are. Pure.
//!
//! A job is found by its images and credentials, not by who asked for it, so the replicas of a Deployment share one.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::json;

use super::children::{Children, NodeReport, PullProgress};
use super::presence::{Grant, PulledImage};
use super::targets::{NodePull, PodSetScope};
use crate::api::{
    Duration, IfRegistryFails, Kind, MAX_ENTRIES, Problem, PullPolicy, PullRow, Reason, Request, RequesterKind, text,
};
use crate::cluster::Effect;
use crate::image::Reference;
use crate::limits::{URGENT_ANNOTATION, nodes_under_removal};
use crate::nodes::Node;
use crate::protocol::Fault;
use crate::tenants::{JobRequest, NodeProgress, RequestedJob, jobs_per_namespace};
/// After a job that met a failing registry, the next waits for this long.
const PAUSE_AFTER_OUTAGE: Duration = Duration::seconds(10);

/// On what terms a workload's images are pulled.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Whether quota waits for them.
    pub is_urgent: bool,
    /// Whether images that are on the nodes count only once a kubelet has let the namespace use them.
    pub checks_access: bool,
    /// The failures of a job that ended before this are out of date.
    pub since: Timestamp,
    pub node_timeout: Duration,
}

/// Returns a report for each of `pulls`, in order, and asks for the jobs that are missing.
pub fn pull(
    children: &mut Children<'_>,
    scopes: &[PodSetScope<'_>],
    pulls: &[NodePull<'_>],
    terms: Terms,
) -> Vec<NodeReport> {
    let (view, now, namespace) = (children.view, children.now, &children.workload.metadata.namespace);
    let under_removal = nodes_under_removal(view.pods, view.settings);
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let mut reports = Vec::new();
    for (index, pull) in pulls.iter().enumerate() {
        let is_warm = pull.images.iter().all(|image| view.has(pull.node, image.fingerprint(), namespace, now));
        let progress = if !is_warm {
            groups.entry((pull.scope, &pull.images)).or_default().push(index);
            PullProgress::Unstarted
        } else if terms.is_urgent && under_removal.contains(&pull.node.name) {
            // The removal may have begun before this workload was known.
            children.requeue.by(Duration::seconds(1).after(now));
            PullProgress::UnderRemoval
        } else {
            PullProgress::Warm
        };
        reports.push(NodeReport { node: pull.node.name.clone(), progress, since: None });
    }
    for ((scope, images), members) in groups {
        let group = Group { scope: &scopes[scope], images, terms, is_access_check: false };
        let (jobs, mut unserved) = (group.jobs(children), Vec::new());
        for index in members {
            match jobs.iter().find_map(|job| group.read(children, *job, pulls[index].node)) {
                Some(report) => reports[index] = report,
                None => unserved.push(pulls[index].node),
            }
        }
        for nodes in unserved.chunks(MAX_ENTRIES) {
            let refusal = group.ask_for_job(children, &jobs, nodes);
            for report in
                reports.iter_mut().filter(|it| refusal.is_some() && nodes.iter().any(|node| node.name == it.node))
            {
                report.progress = refusal.clone().map_or(PullProgress::Unstarted, PullProgress::Cold);
            }
        }
    }
    children.has_pull = !children.wanted_jobs.is_empty();
    // A pull that succeeds shows the access too, so nothing is checked while one is open.
    let is_open = |report: &NodeReport| matches!(report.progress, PullProgress::Unstarted | PullProgress::Pulling(_));
    let may_ask = terms.checks_access && !reports.iter().any(is_open);
    check_access(children, scopes, pulls, &mut reports, terms, may_ask);
    if terms.is_urgent {
        let hurried: Vec<_> =
            children.wanted().filter(|it| !it.job.is_finished() && !is_urgent(it)).map(hurry).collect();
        children.creations.extend(hurried);
    }
    reports
}

/// A kubelet may refuse an image that it has to a pod without the Secret. With `may_ask`, one warm node of each group
/// finds that out, unless a job has shown it.
fn check_access(
    children: &mut Children<'_>,
    scopes: &[PodSetScope<'_>],
    pulls: &[NodePull<'_>],
    reports: &mut [NodeReport],
    terms: Terms,
    may_ask: bool,
) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (index, pull) in pulls.iter().enumerate() {
        if reports[index].progress == PullProgress::Warm && pull.node.may_check_credentials {
            groups.entry((pull.scope, &pull.images)).or_default().push(index);
        }
    }
    for ((scope, images), members) in groups {
        let group = Group { scope: &scopes[scope], images, terms, is_access_check: true };
        if group.is_granted(children) {
            continue;
        }
        let jobs = group.jobs(children);
        if !may_ask {
            // An inventory can show the image before the job that pulled it says so.
            let has_pulled = |at: &usize, node| {
                let progress = children.jobs[*at].progress_on(node);
                matches!(progress, Some(NodeProgress::Pulled | NodeProgress::Ready))
            };
            let mut nodes = members.iter().map(|index| pulls[*index].node);
            let found = nodes.find_map(|node| Some((*jobs.iter().find(|at| has_pulled(at, node))?, node)));
            if let Some((job, node)) = found {
                group.read(children, job, node);
            }
            continue;
        }
        let known = members.iter().find_map(|index| {
            let report = jobs.iter().find_map(|job| group.read(children, *job, pulls[*index].node))?;
            Some((*index, report.progress))
        });
        let (index, progress) = known.unwrap_or_else(|| {
            let refusal = group.ask_for_job(children, &jobs, &[pulls[members[0]].node]);
            (members[0], refusal.map_or(PullProgress::Unstarted, PullProgress::Cold))
        });
        reports[index].progress = match progress {
            PullProgress::Unstarted | PullProgress::Pulling(None) => PullProgress::CheckingAccess,
            // What keeps a helper from running says nothing of the access.
            PullProgress::Cold(_) => PullProgress::Warm,
            other => other,
        };
    }
}

pub fn is_urgent(job: &RequestedJob<'_>) -> bool {
    job.job.metadata.annotations.get(URGENT_ANNOTATION).is_some()
}

/// For a job that began while its workload was queued.
fn hurry(job: &RequestedJob<'_>) -> Effect {
    let patch = json!({"metadata": {"annotations": {URGENT_ANNOTATION: "true"}}});
    Effect::Patch(Kind::IMAGE_JOB.target(&job.job.metadata), patch)
}

/// What the workload's jobs are doing, such as `; pulling 1.5Gi/6.0Gi`. It is empty if nothing is known.
pub fn progress_in_words(children: &Children<'_>) -> String {
    let rows: Vec<_> =
        children.wanted().filter_map(|it| it.job.status.as_ref()).flat_map(|it| it.pulling.clone()).collect();
    match children.wanted().find_map(RequestedJob::waiting) {
        _ if !rows.is_empty() => format!("; pulling {}", PullRow::column(&rows)),
        Some(waiting) => format!("; {}", waiting.cause),
        None => String::new(),
    }
}

/// The nodes that need the same images, with the same credentials.
struct Group<'a> {
    scope: &'a PodSetScope<'a>,
    images: &'a BTreeSet<Reference>,
    terms: Terms,
    /// Whether the nodes have the images already.
    is_access_check: bool,
}

impl Group<'_> {
    fn is_granted(&self, children: &Children<'_>) -> bool {
        let namespace = &children.workload.metadata.namespace;
        self.images.iter().map(|image| Grant::of(image, self.scope.access)).all(|grant| {
            children.view.recent.is_granted(namespace, grant, children.now)
                || children.pulled.iter().any(|pulled| pulled.grant == grant)
        })
    }
    /// The positions in `children.jobs` of those with this group's credentials and any of its images, newest first.
    fn jobs(&self, children: &Children<'_>) -> Vec<usize> {
        let is_related = |it: &RequestedJob<'_>| {
            let (helper, access) = (&it.request.helper, self.scope.access);
            helper.service_account_name == *access.account
                && helper.image_pull_secrets == *access.secrets
                && helper.runtime_class_name.as_deref() == self.scope.placement.runtime_class
                && it.spec.pulling.pull.iter().any(|image| self.images.contains(image))
        };
        let mut positions: Vec<_> = (0..children.jobs.len()).filter(|at| is_related(&children.jobs[*at])).collect();
        positions.sort_by_key(|at| std::cmp::Reverse(children.jobs[*at].job.metadata.creation_timestamp));
        positions
    }

    /// What one job says of a node, if it says anything that still holds.
    fn read(&self, children: &mut Children<'_>, position: usize, node: &Node) -> Option<NodeReport> {
        let (job, now) = (&children.jobs[position], children.now);
        let end = job.job.status.as_ref().and_then(|status| status.completion_time);
        let is_current = end.is_none_or(|end| end >= self.terms.since);
        let has_all = || self.images.iter().all(|image| job.spec.pulling.pull.contains(image));
        // A node that has the image may be able to use it, whatever the registry has told the others.
        let speaks_for_node = is_current && (!self.is_access_check || job.progress_on(node).is_some());
        let progress = match job.bad_image().filter(|_| speaks_for_node).and_then(|problem| self.as_bad(problem, true))
        {
            Some(bad) => bad,
            None => match job.progress_on(node).filter(|_| has_all())? {
                NodeProgress::Pulling => PullProgress::Pulling(None),
                NodeProgress::Pulled | NodeProgress::Ready | NodeProgress::Outdated => {
                    let pulled = |image: &Reference| PulledImage::new(node.uid.clone(), image, self.scope.access);
                    children.pulled.extend(self.images.iter().map(pulled));
                    PullProgress::Warm
                }
                // It was given up for an image that this workload does not have.
                NodeProgress::Failed(_) if !is_current || job.bad_image().is_some() => return None,
                NodeProgress::Failed(problem) => {
                    let progress = self.after_failure(problem?);
                    let is_over = |end| children.requeue.reached_or_requeue(PAUSE_AFTER_OUTAGE.after(end), now);
                    if matches!(progress, PullProgress::Pulling(_)) && end.is_some_and(is_over) {
                        return None;
                    }
                    progress
                }
            },
        };
        children.wanted_jobs.insert(job.job.metadata.name.clone());
        Some(NodeReport { node: node.name.clone(), progress, since: Some(job.job.metadata.creation_timestamp) })
    }

    fn as_bad(&self, problem: &Problem, is_certain: bool) -> Option<PullProgress> {
        let image =
            self.images.iter().find(|image| image.as_str() == problem.image && problem.reason.is_bad_image())?;
        Some(PullProgress::Bad {
            image: image.clone(),
            fault: Fault::new(problem.reason, &problem.message),
            is_certain,
        })
    }

    fn after_failure(&self, problem: &Problem) -> PullProgress {
        let fault = Fault::new(problem.reason, &problem.message);
        match problem.reason {
            // Another image of the job's is at fault, or the trouble may pass.
            Reason::PullFailed
            | Reason::Timeout
            | Reason::NodeNotReady
            | Reason::NodeGone
            | Reason::ImageNotFound
            | Reason::PullDenied => self.as_bad(problem, false).unwrap_or(PullProgress::Pulling(Some(fault))),
            _ => PullProgress::Cold(fault),
        }
    }

    /// Returns why the API server would not take the job, if it would not.
    fn ask_for_job(&self, children: &mut Children<'_>, related: &[usize], nodes: &[&Node]) -> Option<Fault> {
        let (view, workload) = (children.view, children.workload);
        // The name says nothing of the workload, so replicas that ask at the same moment make one job.
        let (access, images) = (self.scope.access, self.images.iter().cloned().collect::<Vec<_>>());
        let work = json!([workload.metadata.namespace, access.account, access.secrets, images]).to_string();
        let earlier = related.iter().map(|at| children.jobs[*at].job.metadata.uid.as_str());
        let identity: Vec<_> = [work.as_str()]
            .into_iter()
            .chain(self.scope.placement.runtime_class)
            .chain(nodes.iter().map(|it| it.uid.as_str()))
            .chain(earlier)
            .collect();
        let first = images.first().map(|image| image.name());
        let title = first.as_ref().and_then(|name| name.path.rsplit('/').next()).unwrap_or_default();
        let name = text::child_name(&[&workload.metadata.namespace, title], &identity);
        if let Some(refusal) = view.refusals.backing_off(&name, &mut children.requeue, children.now) {
            return Some(refusal.clone());
        }
        let running = children.jobs.iter().filter(|it| !it.job.is_finished()).count() + children.creations.len();
        if running < jobs_per_namespace(RequesterKind::Workload) {
            let helper = self.scope.placement.helper(access, view.kueue.owner_of(workload).cloned());
            let job = JobRequest {
                name,
                request: Request::new(view.kueue.version.workload(), &workload.metadata, helper),
                images,
                nodes,
                pull_policy: PullPolicy::IfNotPresent,
                node_timeout: self.terms.node_timeout,
                // Kueue's webhook refuses a helper whose owner it has not seen yet.
                retries: 1,
                max_disk_percent: None,
                if_registry_fails: IfRegistryFails::Fail,
                keep_layers_on: Vec::new(),
                annotations: self.terms.is_urgent.then(|| (URGENT_ANNOTATION, "true".to_owned())).into_iter().collect(),
            };
            children.creations.push(Effect::create_job(job.manifest()));
        }
        None
    }
}
