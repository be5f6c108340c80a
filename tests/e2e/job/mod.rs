//! ImageJob.

mod alone;
mod failures;
mod lifecycle;
mod pulling;
mod registries;
mod schema;
mod sparing;
mod status;
