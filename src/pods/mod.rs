//! The pods that Stowage makes, and how to read what became of them. Pure.

mod identity;
mod kubelet;
mod observed;
mod outcome;
mod scanner;
mod spec;
mod worker;

pub use identity::{
    HELPER, Identity, JOB_LABEL, JOB_UID_LABEL, MANAGED_BY, MANAGED_BY_LABEL, PLACEHOLDER, ROLE_LABEL, label,
};
pub use kubelet::{KubeletPod, Launcher, PullContainer};
pub use observed::{Container, JobOfPod, Pod, PodPhase, State};
pub use outcome::{PodOutcome, PullState, pull_states, rejection, template_outcome, waiting_cause, worker_outcome};
pub use spec::{WORKER, pinned};
pub use worker::{JobPod, MANAGER_ANNOTATION, ORDER_MAP_ANNOTATION, WorkerPod};
