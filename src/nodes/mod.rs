//! Nodes, and which of them a selector or a pod's constraints choose. Pure.

pub mod holders;
mod inventory;
mod node;
mod quantity;
mod selector;
pub mod upkeep;
pub mod visits;

pub use inventory::{HeldImage, InventorySummary, Listing, LostImage, Pin};
pub use node::{Node, Taint};
pub use quantity::{Quantity, Resources};
pub use selector::{LabelSelector, has_labels, meets_a_term};
