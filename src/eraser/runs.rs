//! The ImageJobs that stand for Eraser's two kinds of run: a list's, and a scheduled one. Pure.

use std::collections::BTreeSet;

use kube::api::ObjectMeta;
use serde_json::json;

use super::config::Config;
use super::trim;
use crate::api::{Duration, ImageJob, ImageJobResource, ImageJobSpec, Kind, Phase, Problem, Reason, RemovalOptions};
use crate::cluster::Effect;
use crate::image::{MAX_LENGTH, Malformed, Pattern};
use crate::settings::TYPE_LABEL;

/// The only ImageList that acts.
pub const LIST_NAME: &str = "imagelist";

const OWNER_LABEL: &str = "eraser.sh/job-owner";
const COLLECTOR: &str = "imagecollector";

/// A list's entries as distinct patterns, and what is wrong with the others.
pub fn patterns(entries: &[String]) -> (Vec<Pattern>, Vec<String>) {
    let (mut patterns, mut mistakes) = (BTreeSet::new(), Vec::new());
    for (at, entry) in entries.iter().map(|entry| trim(entry)).enumerate().filter(|(_, entry)| !entry.is_empty()) {
        // A job holds the completed form, and one entry that is too long would have the whole job refused.
        let fits = |it: Pattern| if it.to_string().len() <= MAX_LENGTH { Ok(it) } else { Err(Malformed::TooLong) };
        match entry.parse().and_then(fits) {
            Ok(pattern) => drop(patterns.insert(pattern)),
            Err(error) => mistakes.push(format!("images[{at}]: {error}")),
        }
    }
    if patterns.contains(&Pattern::EVERYTHING) {
        patterns = [Pattern::EVERYTHING].into();
    }
    (patterns.into_iter().collect(), mistakes)
}

pub fn list_job(metadata: ObjectMeta, remove: &[Pattern], config: &Config) -> Effect {
    let spec = removal_of(remove.to_vec());
    create_job(labelled(metadata, "imagelist-controller", "manual"), spec, config)
}

pub fn scheduled_job(metadata: ObjectMeta, config: &Config) -> Effect {
    let mut spec = removal_of(vec![Pattern::EVERYTHING]);
    if config.scanner.enabled {
        spec.removal.scan = Some(config.scanner.scan.clone());
        spec.pace.node_timeout = Duration::seconds(config.scanner.timeout.as_secs());
    }
    create_job(labelled(metadata, COLLECTOR, "collector"), spec, config)
}

fn removal_of(remove: Vec<Pattern>) -> ImageJobSpec {
    ImageJobSpec { remove, removal: RemovalOptions::as_in_eraser(), ..ImageJobSpec::default() }
}

/// Adds the labels by which Eraser tells its kinds of run apart.
fn labelled(metadata: ObjectMeta, owner: &str, run_type: &str) -> ObjectMeta {
    let labels = [(OWNER_LABEL.to_owned(), owner.to_owned()), (TYPE_LABEL.to_owned(), run_type.to_owned())];
    ObjectMeta { labels: Some(labels.into()), ..metadata }
}

fn create_job(metadata: ObjectMeta, spec: ImageJobSpec, config: &Config) -> Effect {
    let spec = ImageJobSpec { success_percent: config.success_percent, ..spec };
    Effect::create_job(ImageJobResource { metadata, spec, status: None })
}

/// Ours, or one that Eraser left behind.
pub fn is_scheduled(job: &ImageJob) -> bool {
    job.metadata.labels.get(OWNER_LABEL) == Some(COLLECTOR)
}

pub fn has_completed(job: &ImageJob) -> bool {
    job.status.as_ref().is_some_and(|status| status.phase == Phase::Completed)
}

/// A job gets its lifetime only once its run is on record, so that it cannot vanish unseen and be made again.
pub fn is_held(job: &ImageJob) -> bool {
    job.spec.as_ref().is_some_and(|spec| spec.ttl_seconds_after_finished.is_none())
}

/// The nodes that a finished run should have cleaned and did not, in words. Nodes that no run cleans, such as
/// filtered ones, do not count.
pub fn missed_nodes(job: &ImageJob) -> Option<String> {
    let status = job.status.as_ref()?;
    let is_passing = |skip: &&Problem| {
        !matches!(skip.reason, Reason::Filtered | Reason::NotLinux | Reason::VirtualNode | Reason::NodeGone)
    };
    let unscanned = status.warnings.iter().filter(|warning| warning.reason == Reason::CannotScan);
    let problems = status.skips.iter().filter(is_passing).chain(&status.failures).chain(unscanned);
    let nodes: BTreeSet<_> = problems.map(|problem| format!("{} ({})", problem.node, problem.reason)).collect();
    (!nodes.is_empty()).then(|| Vec::from_iter(nodes).join(", "))
}

/// A job that missed nodes is kept at least as long as one that failed, since its status says which and why.
pub fn release(job: &ImageJob, config: &Config) -> Option<Effect> {
    let delay = match missed_nodes(job) {
        _ if !has_completed(job) => config.delay_on_failure,
        Some(_) => config.delay_on_failure.max(config.delay_on_success),
        None => config.delay_on_success,
    };
    let patch = json!({"spec": {"ttlSecondsAfterFinished": delay.as_secs().min(i32::MAX as u64)}});
    (job.is_finished() && is_held(job)).then(|| Effect::Patch(Kind::IMAGE_JOB.target(&job.metadata), patch))
}
