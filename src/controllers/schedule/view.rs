//! Which changes trigger the schedule's reconcile, and what that reads. Pure.

use crate::api::{ImageJob, Store};
use crate::cluster::Refusals;
use crate::context::{Change, ClusterState};
use crate::eraser::{ActiveConfig, ConfigMap, runs};

const KEY: &str = "schedule";

/// The schedule's one key, if the change concerns it.
pub fn triggers(change: &Change<'_>, _: &ClusterState) -> Vec<String> {
    let is_concerned = match change {
        Change::Startup | Change::EraserConfig(_) | Change::EraserState => true,
        Change::Job(job) => job.iter().any(runs::is_scheduled),
        _ => false,
    };
    if is_concerned { vec![KEY.to_owned()] } else { Vec::new() }
}

/// All that the schedule's planner reads.
pub struct View<'a> {
    pub active_config: &'a ActiveConfig,
    /// The ConfigMap that keeps the last good configuration and the last slot.
    pub state: Option<&'a ConfigMap>,
    /// The jobs of every owner.
    pub jobs: &'a Store<ImageJob>,
    pub refusals: &'a Refusals,
}

impl<'a> View<'a> {
    /// Returns `None` while a cache is stale, since the schedule may have been turned off. Its recovery is a trigger.
    pub fn new(cluster: &'a ClusterState, refusals: &'a Refusals) -> Option<Self> {
        let eraser = &cluster.eraser;
        if eraser.configs.is_stale() || eraser.states.is_stale() {
            return None;
        }
        let state = eraser.active_config.source.as_ref().and_then(|source| eraser.stored_state_of(source));
        Some(Self { active_config: &eraser.active_config, state, jobs: &cluster.jobs, refusals })
    }
}
