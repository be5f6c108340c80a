//! containerd's own services, for what CRI cannot do: look inside an image, hold, move and unpack its layers, and pin it.

mod activity;
mod client;
mod content;
mod files;
mod implied_folders;
mod kept;
mod lease;
mod naming;
mod pins;
mod snapshots;
mod store;
mod traffic;

pub use client::{Containerd, StoredDocuments};
pub use files::Files;
pub use kept::LayerHolding;
pub use lease::Lease;
pub use store::NodeStore;
