//! Everything that talks to the API server: the client, the caches, the feed of kube's Controllers, and leader election.

mod apply;
mod cache;
mod client;
mod effect;
mod error;
pub mod leader;
mod list_stream;
pub mod metrics;
mod raw;
mod refusals;
mod slots;
mod triggers;
mod watch;

pub use apply::Applied;
pub use cache::{Budget, Cache, Cacheable, Cached, Versions};
pub use client::{ApiClient, with_timeout};
pub use effect::{Child, Effect, Plan, Requeue, Subject};
pub use error::Error;
pub use raw::{ObjectKey, RawObject};
pub use refusals::{Refusal, Refusals};
pub use slots::SlotRequest;
pub use triggers::Triggers;
pub use watch::{Query, Watch};

pub use crate::api::in_namespace;
