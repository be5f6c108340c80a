//! What the caches hold at one moment, and which admission checks are ours.

use std::sync::{Arc, OnceLock};

use super::admissions::DryRuns;
use super::discovery::Version;
use super::pods::{KueuePod, StatefulSet};
use super::queues::{ClusterQueue, Flavor, LocalQueue, Namespace};
use super::staleness::Staleness;
use super::workload::{CheckEntry, Workload};
use crate::api::{AdmissionCheck, CheckSettings, ImageCheckConfig, Kind, Reason, Store};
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

/// All of the Kueue check's caches at one moment.
#[derive(Clone, Debug, Default)]
pub struct KueueState {
    pub version: Version,
    pub checks: Arc<Store<AdmissionCheck>>,
    pub configs: Arc<Store<ImageCheckConfig>>,
    pub workloads: Arc<Store<Workload>>,
    pub cluster_queues: Arc<Store<ClusterQueue>>,
    pub local_queues: Arc<Store<LocalQueue>>,
    pub flavors: Arc<Store<Flavor>>,
    pub namespaces: Arc<Store<Namespace>>,
    /// The pods that Kueue queues themselves.
    pub queued_pods: Arc<Store<KueuePod>>,
    /// The pods of admitted Jobs and their like.
    pub job_pods: Arc<Store<KueuePod>>,
    pub stateful_sets: Arc<Store<StatefulSet>>,
    /// By the workload's key.
    pub dry_runs: Arc<Store<DryRuns>>,
    /// Set while any of them is out of date.
    pub stale: Option<Staleness>,
    /// Keeps the result of [`Self::protection`], which is the same for every node, and costly with long queues.
    pub known_protection: Arc<OnceLock<Rule>>,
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

    pub fn dry_runs_of(&self, workload: &Workload) -> Option<&DryRuns> {
        self.dry_runs.get(&workload.metadata.key()).map(|runs| &**runs).filter(|runs| runs.is_of(workload))
    }
}
