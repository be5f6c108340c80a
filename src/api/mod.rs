//! The resource types, and the CRDs that are generated from them. Pure.

#![expect(clippy::duplicated_attributes, reason = "Clippy takes two printer columns of one type for a repetition.")]

mod check;
mod condition;
pub mod crd;
mod duration;
mod image_states;
mod indexes;
mod inventory;
mod job;
mod job_status;
mod kind;
mod lenient;
mod list;
mod meta;
pub mod migrations;
mod node_sets;
mod policy;
mod progress;
mod pull;
mod reason;
mod request;
mod schema;
mod selection;
pub mod text;
mod traffic;
mod upkeep;

pub use check::*;
pub use condition::{Condition, ConditionStatus, Conditions};
pub use duration::{Duration, whole_seconds};
pub use image_states::{ImageState, ImageStates, Mark};
pub use indexes::ImageIndexes;
pub use inventory::*;
pub use job::*;
pub use job_status::*;
pub use kind::{Kind, Target};
pub use list::*;
pub use meta::{Labels, Meta, Object, Owner, Store};
pub use node_sets::{Members, NodeSet};
pub use policy::*;
pub use progress::*;
pub use pull::*;
pub use reason::Reason;
pub use request::*;
pub use selection::{NodeChoice, Operator, Requirement, Term, Toleration};
pub use traffic::{CountedJobs, Traffic};
pub use upkeep::{Backoff, Upkeep};

/// The most entries in any list that a user writes.
pub const MAX_ENTRIES: usize = 500;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The objects of one namespace.
pub fn in_namespace<'a, T>(store: &'a Store<T>, namespace: &str) -> impl Iterator<Item = &'a T> + use<'a, T> {
    // `0` is the character after `/`.
    store.range(format!("{namespace}/")..format!("{namespace}0")).map(|(_, object)| &**object)
}

/// Drops every `null` member, since server-side apply and CRD schemas take `null` for a value.
pub fn strip_nulls(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(strip_nulls);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(strip_nulls),
        _ => {}
    }
}
