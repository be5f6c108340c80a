//! The resource types, and the CRDs that are generated from them. Pure.

mod bits;
mod check;
mod condition;
pub mod crd;
mod duration;
mod inventory;
mod job;
mod job_status;
mod kind;
mod list;
mod meta;
mod node_sets;
mod policy;
mod progress;
mod reason;
mod schema;
mod selection;
pub mod text;

pub use bits::Bits;
pub use check::*;
pub use condition::{Condition, Conditions, Truth};
pub use duration::{Duration, whole_seconds};
pub use inventory::*;
pub use job::*;
pub use job_status::*;
pub use kind::{Kind, Target};
pub use list::*;
pub use meta::{Labels, Meta, Object, Owner, Store};
pub use node_sets::{Members, NodeSet};
pub use policy::*;
pub use progress::*;
pub use reason::Reason;
pub use selection::{NodeChoice, Operator, Requirement, Term};

/// The most entries in any list that a user writes.
pub const MAX_ENTRIES: usize = 500;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Drops every `null` member, so that manifests can be written with `Option`s.
pub fn tidy(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(tidy);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(tidy),
        _ => {}
    }
}
