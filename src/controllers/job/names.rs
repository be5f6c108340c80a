//! The names of a job's children. Pure.

use crate::api::{ImageJob, NodeTask, Step, text};

/// It follows from what the status records, so creating the pod twice is harmless, and a new manager finds it.
pub fn pod_name(job: &ImageJob, task: &NodeTask) -> String {
    let (meta, serial) = (&job.metadata, task.serial.to_string());
    text::child_name(&[&meta.name, &task.node, task.step.name()], &[&meta.uid, &task.node, &serial])
}

/// The pod of the task's [`NodeTask::companion`].
pub fn companion_name(job: &ImageJob, task: &NodeTask) -> Option<String> {
    let serial = task.companion?;
    Some(pod_name(job, &NodeTask { node: task.node.clone(), step: Step::Pull, serial, ..NodeTask::default() }))
}

/// The Secret that holds the job's key. The manager cannot read it, so the name says which key it is.
pub fn secret_name(job: &ImageJob, token_hash: &str) -> String {
    text::child_name(&[&job.metadata.name, "key"], &[&job.metadata.uid, token_hash])
}
