//! containerd's own services, for what CRI cannot do: look inside an image, hold, move and unpack its layers, and pin it.

mod activity;
mod client;
mod content;
mod files;
mod lease;
mod pins;
mod snapshots;
mod store;

pub use client::Containerd;
pub use files::Files;
pub use lease::Lease;
pub use store::NodeStore;
