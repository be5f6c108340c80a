//! The limits that keep Stowage's work from harming a node, whichever controller asks for the work. Pure.
//!
//! - [`disk`]: how full a pull may make the image filesystem. The worker applies it.
//! - [`schedule`]: how many tasks a node and the cluster run at once, whose turn it is, and that no pull starts
//!   during a removal.
//! - [`Slots`]: the manager's memory of tasks that wait or are being started. A controller asks it before it creates
//!   a pod on a node.

pub mod disk;
pub mod schedule;
mod slots;
mod task;

pub use schedule::Wait;
pub use slots::{Decision, Slots};
pub use task::{
    Requester, STARTUP_TAINT_ANNOTATION, TEAM_LABEL, TaskPod, URGENT_ANNOTATION, Work, is_startup_pull, is_urgent,
    nodes_under_removal, running_task_pods,
};
