//! The images that removal must spare for Kueue's workloads.

use super::admissions::DryRuns;
use super::state::{CONTROLLER_NAME, KueueState};
use super::workload::{Workload, WorkloadPhase};
use crate::api::{Outcome, Reason};
use crate::protect::TenantImages;
use crate::protocol::Rule;

impl KueueState {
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
