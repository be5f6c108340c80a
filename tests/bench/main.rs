//! The benchmark. `make bench` runs each test here alone, on a cluster made for it; docs/benchmarks.md has the method.
//!
//! A missed goal is reported, and fails nothing: only a run that did not do its work fails.
#![cfg(test)]

mod chart;
mod figures;
mod meters;
mod parts {
    mod kueue;
    mod label;
    mod late;
    mod pull;
    mod remove;
    mod scale;
    mod share;
    mod teams;
    mod unpack;
}
mod runtime;
mod simulated {
    pub mod kubelets;
    pub mod objects;
}
mod stages;
#[path = "../support/mod.rs"]
pub mod support;
mod timing;
