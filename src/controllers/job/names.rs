//! The names of a job's children. Pure.

use crate::api::{ImageJob, NodeTask, Step, text};
use crate::settings::Settings;

/// It follows from what the status records, so creating the pod twice is harmless, and a new manager finds it.
pub fn pod_name(job: &ImageJob, task: &NodeTask) -> String {
    let companion = companion_name(job, task).filter(|_| task.step == Step::Measure);
    companion.unwrap_or_else(|| name_of(job, &task.node, task.step, task.serial))
}

fn name_of(job: &ImageJob, node: &str, step: Step, serial: u32) -> String {
    text::child_name(&[&job.metadata.name, node, step.name()], &[&job.metadata.uid, node, &serial.to_string()])
}

/// A team's helper runs in the team's namespace, and every other pod in Stowage's.
pub fn pod_namespace<'a>(job: &'a ImageJob, task: &NodeTask, settings: &'a Settings) -> &'a str {
    match job.request() {
        Some(request) if task.step == Step::KubeletPull => &request.namespace,
        _ => &settings.namespace,
    }
}

/// The pod's key in the cache.
pub fn pod_key(job: &ImageJob, task: &NodeTask, settings: &Settings) -> String {
    format!("{}/{}", pod_namespace(job, task, settings), pod_name(job, task))
}

/// The pod of the task's [`NodeTask::companion`].
pub fn companion_name(job: &ImageJob, task: &NodeTask) -> Option<String> {
    Some(name_of(job, &task.node, Step::Pull, task.companion?))
}

/// The Secret that holds the job's key. The manager cannot read it, so the name says which key it is.
pub fn secret_name(job: &ImageJob, token_hash: &str) -> String {
    text::child_name(&[&job.metadata.name, "key"], &[&job.metadata.uid, token_hash])
}
