//! What teams keep in their namespaces: pod templates, the objects that hold them, and the rules that apply to pods.

mod admission;
mod app;
mod app_pod;
mod caches;
pub mod lenient;
mod limit_range;
mod placement;
pub mod pod_set;
mod references;
mod requested_job;

pub use admission::{Admission, pod_from};
pub use app::App;
pub use app_pod::{AppPod, ImageOfPod, Scheduling};
pub use caches::{LabelledNamespace, TenantState, Tenants};
pub use limit_range::{HelperSize, LimitRange, least_resources};
pub use placement::{PodPlacement, RuntimeClass, extended_resource_tolerations};
pub use pod_set::{Access, Member, PodSet, Requirements, Stage, Template};
pub use references::{AppImages, NamedImage, ReferencedImages, Referrer, Revision};
pub use requested_job::{JobRequest, NodeProgress, RequestedJob, Waiting, jobs_per_namespace};
