//! Which changes may give a workload an ImagePull or take it away, and what a reconcile reads. Pure.

use crate::api::{ImagePull, in_namespace};
use crate::context::{Change, ClusterState};
use crate::tenants::TenantState;

/// The keys of the workloads to reconcile after a change. Some may be gone, and have left an ImagePull.
pub fn triggers(change: &Change<'_>, state: &ClusterState) -> Vec<String> {
    let TenantState { pulls, apps, labelled_apps, labelled_namespaces, .. } = &state.tenants;
    let of_namespace = |namespace: &str| {
        let workloads = apps.iter().flat_map(|apps| in_namespace(apps, namespace)).map(|app| app.key.to_string());
        workloads.chain(in_namespace(pulls, namespace).filter_map(key_of_workload)).collect::<Vec<_>>()
    };
    let all = || {
        let labelled = labelled_apps.iter().flat_map(|apps| apps.keys().cloned());
        let served = pulls.values().filter_map(|pull| key_of_workload(pull));
        labelled_namespaces.keys().flat_map(|namespace| of_namespace(namespace)).chain(labelled).chain(served).collect()
    };
    match change {
        Change::Startup => all(),
        Change::Namespace(namespace) if namespace.is_health_change() => all(),
        Change::App(app) if app.is_health_change() => all(),
        Change::ImagePull(pull) if pull.is_health_change() => all(),
        Change::Namespace(namespace) => namespace.iter().flat_map(|it| of_namespace(&it.metadata.name)).collect(),
        Change::App(app) => {
            let is_of_labelled_namespace = |key: &str| {
                key.split_once('/').is_some_and(|(namespace, _)| labelled_namespaces.contains_key(namespace))
            };
            let concerned = app.iter().filter(|app| app.pre_pull.is_some() || is_of_labelled_namespace(&app.key));
            concerned.map(|app| app.key.to_string()).collect()
        }
        Change::ImagePull(pull) if pull.old.is_none() || pull.new.is_none() => {
            pull.iter().filter_map(key_of_workload).collect()
        }
        _ => Vec::new(),
    }
}

fn key_of_workload(pull: &ImagePull) -> Option<String> {
    let workload = pull.spec.workload.as_ref().filter(|_| pull.is_from_label())?;
    Some(format!("{}/{}", pull.metadata.namespace, workload.name))
}

/// All that the planner reads.
pub struct View<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub tenants: &'a TenantState,
}

impl<'a> View<'a> {
    /// Returns `None` while a cache is stale, which could show a label as gone. The cache's recovery is a trigger.
    pub fn new(state: &'a ClusterState, namespace: &'a str, name: &'a str) -> Option<Self> {
        let tenants = &state.tenants;
        let is_stale = tenants.pulls.is_stale() || tenants.labelled_namespaces.is_stale();
        (!is_stale).then_some(Self { namespace, name, tenants })
    }
}
