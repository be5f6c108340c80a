//! Kueue's resources, in either of its API versions, turned into our types.

mod admissions;
mod caches;
mod discovery;
mod heads;
mod limits;
mod owners;
mod pods;
mod protection;
mod queues;
mod staleness;
mod state;
mod topology;
mod workload;

pub use admissions::DryRuns;
pub use caches::{CacheHealth, Kueue};
pub use discovery::Version;
pub use heads::QueueHead;
pub use owners::{OwnerKind, Source};
pub use pods::{KueuePod, StatefulSet};
pub use queues::{ClusterQueue, Flavor, LocalQueue, Namespace};
pub use staleness::Staleness;
pub use state::{CONTROLLER_NAME, KueueState, MULTI_KUEUE, PROVISIONING, config_of};
pub use topology::Topology;
pub use workload::{
    Assignment, CHECK_PROGRESS, CheckEntry, CheckState, IMAGES_READY, OurConditions, Outlook, PARKED_ANNOTATION,
    Parking, Reservation, Workload, WorkloadPhase,
};
