//! The manager's side of sharing layers: who feeds whom, and what running workers have reported. Pure.
//!
//! Nothing here is stored. Workers report their whole state again and again, so a new manager learns it all anew.

mod kubelet;
#[cfg(test)]
mod tests;
mod tracker;
mod tree;
mod workers;

pub use tracker::{FAN_OUT, MAX_CHILDREN};
pub use workers::{JobWorkers, Reporter, RunningPull};
