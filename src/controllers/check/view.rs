//! Which changes trigger a check's reconcile, and what that reads. Pure.

use crate::api::{AdmissionCheck, ImageCheckConfig, Kind, Store, in_namespace};
use crate::cluster::Refusals;
use crate::context::{Change, ClusterState};
use crate::kueue::Staleness;
use crate::nodes::Node;
use crate::pods::Pod;
use crate::settings::Settings;

/// The key under which a check asks for its probe's slot.
pub fn asker(check: &str) -> String {
    format!("admissioncheck:{check}")
}

/// The names of the checks to reconcile after a change.
pub fn triggers(change: &Change<'_>, state: &ClusterState) -> Vec<String> {
    let mut names: Vec<_> = match change {
        Change::AdmissionCheck(check) => check.iter().map(|check| check.metadata.name.clone()).collect(),
        Change::Pod(pod) => {
            let owners = pod.iter().filter_map(|pod| pod.metadata.owner_of_kind("AdmissionCheck"));
            owners.map(|check| check.name.clone()).collect()
        }
        _ => Vec::new(),
    };
    if change.affects_all_of_kueue() {
        names.extend(state.kueue.checks.keys().cloned());
    }
    names
}

/// All that a check's planner reads.
pub struct View<'a> {
    pub check: &'a AdmissionCheck,
    pub kind: Kind,
    pub configs: &'a Store<ImageCheckConfig>,
    /// Set while any of the caches that the check needs is out of date.
    pub stale: Option<&'a Staleness>,
    pub nodes: &'a Store<Node>,
    /// The pods that the check owns.
    pub pods: Vec<&'a Pod>,
    /// All of Stowage's pods, which show who holds a slot.
    pub all_pods: &'a Store<Pod>,
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
}

impl<'a> View<'a> {
    /// Returns `None` if the check is gone.
    pub fn new(state: &'a ClusterState, name: &str, refusals: &'a Refusals) -> Option<Self> {
        let (check, pods) = (state.kueue.checks.get(name)?, in_namespace(&state.pods, &state.settings.namespace));
        Some(Self {
            check,
            kind: state.kueue.version.check(),
            configs: &state.kueue.configs,
            stale: state.kueue.stale.as_ref(),
            nodes: &state.nodes,
            pods: pods.filter(|pod| pod.metadata.is_owned_by(&check.metadata)).collect(),
            all_pods: &state.pods,
            refusals,
            settings: &state.settings,
        })
    }
}
