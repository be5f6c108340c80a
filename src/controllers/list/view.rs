//! Which changes trigger a list's reconcile, and what that reads. Pure.

use crate::api::{ImageJob, ImageList, Kind, Store};
use crate::cluster::Refusals;
use crate::context::{Change, ClusterState};
use crate::eraser::config::Config;

/// The names of the lists to reconcile after a change.
pub fn triggers(change: &Change<'_>, state: &ClusterState) -> Vec<String> {
    match change {
        Change::Startup => state.lists.keys().cloned().collect(),
        Change::List(list) => list.iter().map(|list| list.metadata.name.clone()).collect(),
        Change::Job(job) => {
            let owners = job.iter().filter_map(|job| job.metadata.owner_of_kind(Kind::IMAGE_LIST.name));
            owners.map(|list| list.name.clone()).collect()
        }
        _ => Vec::new(),
    }
}

/// All that a list's planner reads.
pub struct View<'a> {
    pub list: &'a ImageList,
    /// The jobs of every owner.
    pub jobs: &'a Store<ImageJob>,
    pub config: &'a Config,
    pub refusals: &'a Refusals,
}

impl<'a> View<'a> {
    /// Returns `None` if the list is gone.
    pub fn new(state: &'a ClusterState, name: &str, refusals: &'a Refusals) -> Option<Self> {
        let config = &state.eraser.active_config.config;
        Some(Self { list: state.lists.get(name)?, jobs: &state.jobs, config, refusals })
    }
}
