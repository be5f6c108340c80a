//! The controller that says, in Events, what became of each version of Eraser's configuration and of an exclusion list.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use kube::runtime::controller::{Action, Config, Controller};
use parking_lot::Mutex;
use tracing::instrument;

use crate::api::{Kind, Reason};
use crate::cluster::{Effect, Error, ObjectKey, Requeue, Triggers};
use crate::context::{Change, ClusterState, Context};
use crate::eraser::ActiveConfig;
use crate::eraser::exclusions::ExclusionList;

pub const NAME: &str = "configmap";
const CONCURRENCY: u16 = 16;

struct ReportContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
    /// By the ConfigMap's key. A new leader says it all once more, which also replaces Events that have expired.
    recorded: Mutex<BTreeMap<String, Vec<Effect>>>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::CONFIG_MAP, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, |change, state, _| changed_config_maps(change, state));
    Controller::for_stream_with(keys, store, Kind::CONFIG_MAP)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, Arc::new(ReportContext { shared, triggers, recorded: Mutex::default() }))
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "ConfigMap", namespace = config_map.namespace(), object = config_map.name()))]
async fn reconcile(config_map: Arc<ObjectKey>, context: Arc<ReportContext>) -> Result<Action, Error> {
    context.triggers.paced(&config_map, observe_plan_apply(&config_map.key(), &context)).await
}

fn error_policy(config_map: Arc<ObjectKey>, error: &Error, context: Arc<ReportContext>) -> Action {
    Action::requeue(context.triggers.back_off(&config_map, error))
}

/// The keys of the ConfigMaps to report on after a change.
fn changed_config_maps(change: &Change<'_>, ClusterState { eraser, .. }: &ClusterState) -> Vec<String> {
    match change {
        Change::Startup => {
            eraser.configs.keys().chain(eraser.exclusions.iter().flat_map(|it| it.keys())).cloned().collect()
        }
        Change::EraserConfig(config) => config.iter().map(|config| config.metadata.key()).collect(),
        Change::ExclusionList(list) => list.iter().map(|list| list.metadata.key()).collect(),
        _ => Vec::new(),
    }
}

async fn observe_plan_apply(key: &str, context: &ReportContext) -> Result<Requeue, Error> {
    let eraser = &context.shared.eraser;
    let mut events = eraser.configs.get(key).map_or(Vec::new(), |_| on_config(&eraser.active_config()));
    events.extend(eraser.exclusions.values().filter_map(|lists| on_list(&*lists.get(key)?)));
    let recorded = context.recorded.lock().remove(key);
    if !events.is_empty() {
        context.recorded.lock().insert(key.to_owned(), events.clone());
    }
    if recorded.as_ref() != Some(&events) {
        context.shared.api.apply(events).await?;
    }
    Ok(Requeue::default())
}

pub(super) fn on_config(active_config: &ActiveConfig) -> Vec<Effect> {
    let Some(source) = &active_config.source else { return Vec::new() };
    let (about, config) = (Kind::CONFIG_MAP.target(&source.metadata), &active_config.config);
    if let Some(problem) = &active_config.problem {
        let effect =
            if active_config.text.is_some() { "The last good configuration stays" } else { "Nothing is removed" };
        return vec![Effect::warning(
            &about,
            Reason::InvalidConfig,
            format!("{effect} until this is fixed: {problem}"),
        )];
    }
    let what = if config.scanner.enabled { "the unused images that the scanner condemns" } else { "all unused images" };
    let runs = config.schedule.map_or("scheduled runs are off".to_owned(), |schedule| {
        format!("a run every {} removes {what}", schedule.interval)
    });
    let loaded = format!("Loaded version {}: {runs}", source.metadata.resource_version);
    let unused = (!config.unused.is_empty())
        .then(|| Effect::notice(&about, Reason::UnusedFields, format!("No effect: {}", config.unused.join(", "))));
    let incomplete = (!config.incomplete.is_empty())
        .then(|| Effect::warning(&about, Reason::ConfigIncomplete, config.incomplete.join(". ")));
    [Effect::notice(&about, Reason::ConfigLoaded, loaded)].into_iter().chain(unused).chain(incomplete).collect()
}

fn on_list(list: &ExclusionList) -> Option<Effect> {
    let about = Kind::CONFIG_MAP.target(&list.metadata);
    match &list.rule {
        Err(cause) => Some(Effect::warning(&about, Reason::ProtectionUnknown, format!("Nothing is removed: {cause}"))),
        Ok(_) if list.warnings.is_empty() => None,
        Ok(_) => Some(Effect::warning(&about, Reason::InvalidEntry, list.warnings.join(". "))),
    }
}
