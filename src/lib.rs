//! Stowage keeps the right container images on the right Kubernetes nodes. See `docs/architecture.md`.
//!
//! These modules are internal to the `stowage` binary. They are public only so that the tests in `tests` can reach
//! them, and may change in any release.

pub mod api;
pub mod cli;
pub mod cluster;
pub mod context;
pub mod controllers;
pub mod eraser;
pub mod https;
pub mod image;
pub mod kueue;
pub mod limits;
#[cfg(target_os = "linux")]
pub mod manager;
pub mod nodes;
pub mod pods;
pub mod protect;
pub mod protocol;
pub mod settings;
pub mod share;
pub mod tenants;
#[cfg(target_os = "linux")]
pub mod worker;

#[cfg(test)]
mod testing;
