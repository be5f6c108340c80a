//! The name of a task's pod. Pure.

use crate::api::{ImageJob, NodeTask, text};

/// It follows from what the status records, so creating the pod twice is harmless, and a new manager finds it.
pub fn pod_name(job: &ImageJob, task: &NodeTask) -> String {
    let (meta, serial) = (&job.metadata, task.serial.to_string());
    text::child_name(&[&meta.name, &task.node, task.step.name()], &[&meta.uid, &task.node, &serial])
}
