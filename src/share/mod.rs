//! The manager's side of sharing layers: who feeds whom, and what running workers have reported. Pure.
//!
//! Nothing here is stored. Workers report their whole state again and again, so a new manager learns it all anew.

mod confirmation;
mod confirmed;
mod connections;
mod resolution;
#[cfg(test)]
mod tests;
mod tracker;
mod tree;
mod workers;

pub use confirmation::Attribution;
pub use confirmed::ConfirmedDigests;
pub use tree::FAN_OUT;
pub use workers::{JobReports, Reporter, RunningPull, Workers};
