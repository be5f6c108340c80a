//! What teams keep in their namespaces: pod templates, the objects that hold them, and the rules that apply to pods.

mod app;
mod caches;
pub mod lenient;
mod limit_range;
mod placement;
pub mod pod_set;
mod references;
mod requested_job;

pub use app::App;
pub use caches::{TenantState, Tenants};
pub use limit_range::{LimitRange, least_resources};
pub use placement::{PodPlacement, RuntimeClass, extended_resource_tolerations};
pub use pod_set::{Access, Member, PodSet, Requirements, Stage, Template};
pub use references::{AppImages, ReferencedImages, Referrer, Revision};
pub use requested_job::{JobRequest, NodeProgress, RequestedJob};
