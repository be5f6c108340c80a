//! Stowage keeps the right container images on the right Kubernetes nodes. See `docs/architecture.md`.

pub mod api;
pub mod cluster;
pub mod controllers;
pub mod eraser;
pub mod image;
pub mod kueue;
pub mod limits;
pub mod manager;
pub mod nodes;
pub mod pods;
pub mod protect;
pub mod protocol;
pub mod settings;
pub mod worker;

#[cfg(test)]
mod testing;
