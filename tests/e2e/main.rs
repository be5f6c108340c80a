//! Tests on a real cluster, against the built image under the chart's RBAC. `make e2e` runs them.
//!
//! They run side by side, each with names of its own, but for those in a module named `alone`.
#![cfg(test)]

mod cli;
mod credentials;
mod docs;
mod eraser;
mod faults;
mod holders;
mod job;
mod kueue;
mod limits;
mod policy;
mod share;
#[path = "../support/mod.rs"]
pub mod support;
mod teams;
mod upgrade;
mod usage;
