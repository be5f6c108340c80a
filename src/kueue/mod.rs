//! Kueue's resources, in either of its API versions, turned into our types.

mod admissions;
mod caches;
mod discovery;
mod limits;
mod owners;
mod pods;
mod queues;
mod staleness;
mod topology;
mod workload;

pub use admissions::DryRuns;
pub use caches::{CacheHealth, Kueue, KueueState};
pub use discovery::Version;
pub use owners::{OwnerKind, Source};
pub use pods::{KueuePod, StatefulSet};
pub use queues::{ClusterQueue, Flavor, LocalQueue, Namespace, QueueHead};
pub use staleness::Staleness;
pub use topology::Topology;
pub use workload::{
    Assignment, CHECK_PROGRESS, CheckEntry, CheckState, IMAGES_READY, OurConditions, Outlook, PARKED_ANNOTATION,
    Parking, Reservation, Workload, WorkloadPhase,
};

use crate::api::{AdmissionCheck, CheckSettings, ImageCheckConfig, Kind, Outcome, Reason, Store};
use crate::protect::TenantImages;
use crate::protocol::{Fault, Rule};

pub const CONTROLLER_NAME: &str = "stowage.dev/images";
pub const PROVISIONING: &str = "kueue.x-k8s.io/provisioning-request";
pub const MULTI_KUEUE: &str = "kueue.x-k8s.io/multikueue";

/// The configuration that a check names, if it names one.
pub fn config_of<'a>(
    check: &AdmissionCheck,
    configs: &'a Store<ImageCheckConfig>,
) -> Result<Option<&'a ImageCheckConfig>, Fault> {
    let Some(parameters) = &check.spec.parameters else { return Ok(None) };
    let (group, kind) = (Kind::CHECK_CONFIG.group(), Kind::CHECK_CONFIG.name);
    if parameters.api_group != group || !parameters.kind.eq_ignore_ascii_case(kind) {
        let message = format!(
            "spec.parameters must name a {kind} of {group}, not a {} of {}",
            parameters.kind, parameters.api_group
        );
        return Err(Fault::new(Reason::InvalidParameters, message));
    }
    let missing = || Fault::new(Reason::ConfigNotFound, format!("{kind} {} does not exist", parameters.name));
    configs.get(&parameters.name).map(|config| Some(&**config)).ok_or_else(missing)
}

impl KueueState {
    /// The named check, if this controller answers it.
    pub fn check(&self, name: &str, controller: &str) -> Option<&AdmissionCheck> {
        self.checks.get(name).map(|check| &**check).filter(|check| check.spec.controller_name == controller)
    }

    pub fn entries<'a>(&'a self, workload: &'a Workload, controller: &'a str) -> impl Iterator<Item = &'a CheckEntry> {
        workload.checks.iter().filter(move |entry| self.check(&entry.name, controller).is_some())
    }

    /// A workload that holds quota still gets an answer when its check's configuration has gone.
    pub fn settings(&self, check: &AdmissionCheck) -> CheckSettings {
        config_of(check, &self.configs).ok().flatten().map(|config| config.spec.clone()).unwrap_or_default()
    }

    /// The images of workloads that hold quota under a check of ours, or are being warmed.
    ///
    /// A workload that cannot be read protects nothing, so that no tenant can stop removal for everyone.
    pub fn protection(&self) -> Rule {
        self.known_protection.get_or_init(|| self.find_protected_images()).clone()
    }

    fn find_protected_images(&self) -> Rule {
        let is_needed = |workload: &&Workload| match workload.phase {
            WorkloadPhase::Reserved | WorkloadPhase::Admitted => {
                self.entries(workload, CONTROLLER_NAME).next().is_some()
            }
            WorkloadPhase::Queued => {
                let warm = [Reason::Warming, Reason::Warmed, Reason::PartlyWarmed];
                workload.images_ready().is_some_and(|ours| warm.into_iter().any(|reason| ours.because(reason)))
            }
            WorkloadPhase::Leaving | WorkloadPhase::Idle => false,
        };
        let heads = self.heads();
        let mut workloads: Vec<_> = self.workloads.values().map(|workload| &**workload).filter(is_needed).collect();
        workloads.extend(heads.iter().map(|head| head.workload));
        // A namespace that is over its limit keeps what comes first. An admitted workload's pods protect their own.
        workloads.sort_by_key(|workload| match workload.phase {
            WorkloadPhase::Reserved => 0,
            WorkloadPhase::Queued => 1,
            _ => 2,
        });
        let mut images = TenantImages::default();
        for workload in workloads {
            // An admitted workload's pods are no longer waiting, and there may be thousands of workloads to match.
            let source = (workload.phase != WorkloadPhase::Admitted).then(|| self.source_of(workload));
            let current = source.iter().flat_map(|source| workload.pod_sets.iter().flat_map(|it| source.specs_of(it)));
            let members = current.chain(&workload.pod_sets).flat_map(|pod_set| &pod_set.members);
            let admitted = self.dry_runs_of(workload).into_iter().flat_map(DryRuns::images);
            images.add(&workload.metadata.namespace, members.map(|member| &*member.image).chain(admitted));
        }
        images.into_rule("a Kueue workload needs it", Outcome::Kept)
    }
}
