//! When a scheduled run is due, and what must be remembered for a restart. Pure.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as corev1;
use kube::api::ObjectMeta;
use serde_json::json;

use super::view::View;
use crate::api::{Duration, ImageJob, Kind, Reason, text, whole_seconds};
use crate::cluster::{Effect, Plan};
use crate::eraser::config::FILE;
use crate::eraser::{ConfigMap, STATE_ROLE, runs, state_name};
use crate::pods::ROLE_LABEL;

const SLOT_KEY: &str = "lastSlot";
const SLOT_ANNOTATION: &str = "stowage.dev/slot";
/// Failed runs are kept for a day by default, and may come every minute.
const KEPT_RUNS: usize = 10;

fn slot_of(job: &ImageJob) -> Option<Timestamp> {
    job.metadata.annotations.get(SLOT_ANNOTATION)?.parse().ok()
}

pub fn plan(view: &View<'_>, now: Timestamp) -> Plan<()> {
    let (config, mut plan) = (&view.active_config.config, Plan::default());
    let scheduled: Vec<_> = view.jobs.values().map(|job| &**job).filter(|job| runs::is_scheduled(job)).collect();
    let recorded = view.state.and_then(|state| state.data.get(SLOT_KEY)?.parse::<Timestamp>().ok());

    let mut ours: Vec<_> = scheduled.iter().filter_map(|job| Some((slot_of(job)?, *job))).collect();
    ours.sort_by_key(|(slot, _)| Reverse(*slot));
    let on_record = ours.iter().filter(|(slot, _)| config.schedule.is_none() || Some(*slot) <= recorded);
    for (at, (_, job)) in on_record.filter(|(_, job)| job.is_finished() && !job.metadata.is_deleting()).enumerate() {
        plan.effects.extend(report_missed_nodes(view, job));
        let delete = || Some(Effect::Delete(Kind::IMAGE_JOB.target(&job.metadata)));
        plan.effects.extend(if at < KEPT_RUNS { runs::release(job, config) } else { delete() });
    }

    let source = view.active_config.source.as_ref().filter(|source| !source.metadata.is_deleting());
    let (Some(source), Some(text)) = (source, &view.active_config.text) else { return plan };
    let slot = config.schedule.and_then(|schedule| {
        // A job is made before its slot is recorded, and the manager may die in between.
        let last = ours.iter().filter(|(_, job)| runs::is_held(job)).map(|(slot, _)| *slot).max().max(recorded);
        let due = match last {
            None if schedule.begin_immediately => whole_seconds(now),
            None => return Some(whole_seconds(now)),
            Some(last) if !plan.requeue.reached_or_requeue(schedule.interval.after(last), now) => return Some(last),
            Some(last) => latest_slot(last, schedule.interval, now),
        };
        if view.state.is_some() && scheduled.iter().all(|job| job.is_finished()) {
            start_run(view, source, (last, due), &mut plan, now);
        }
        last
    });
    store_state(view, source, (text, slot), &mut plan, now);
    plan
}

/// The Event is on the ConfigMap, which outlasts the job. It is made once, in the reconcile that gives the job a lifetime.
fn report_missed_nodes(view: &View<'_>, job: &ImageJob) -> Option<Effect> {
    let source = view.active_config.source.as_ref().filter(|_| runs::is_held(job))?;
    let message = format!("ImageJob {} did not clean {}", job.metadata.name, runs::missed_nodes(job)?);
    Some(Effect::warning(&Kind::CONFIG_MAP.target(&source.metadata), Reason::NodesPending, message))
}

/// Slots that were missed make one run, and the rhythm stays.
fn latest_slot(last: Timestamp, interval: Duration, now: Timestamp) -> Timestamp {
    let step = interval.as_std().as_nanos().max(1).cast_signed();
    Timestamp::from_nanosecond(now.as_nanosecond() - (now.as_nanosecond() - last.as_nanosecond()) % step).unwrap_or(now)
}

fn start_run(
    view: &View<'_>,
    source: &ConfigMap,
    (last, slot): (Option<Timestamp>, Timestamp),
    plan: &mut Plan<()>,
    now: Timestamp,
) {
    // Named after what precedes it, so that a second try is the same job whatever the clock says by then.
    let after = last.map(|last| last.to_string()).or(view.state.map(|state| state.metadata.resource_version.clone()));
    let name = text::child_name(&["imagejob"], &[&source.metadata.uid, &after.unwrap_or_default()]);
    let about = Kind::CONFIG_MAP.target(&source.metadata);
    if let Some(fault) = view.refusals.backing_off(&name, &mut plan.requeue, now) {
        return plan.effects.push(Effect::warning(&about, fault.reason, &fault.message));
    }
    let annotations = Some([(SLOT_ANNOTATION.to_owned(), slot.to_string())].into());
    let metadata = ObjectMeta { name: Some(name.clone()), annotations, ..ObjectMeta::default() };
    plan.before.push(runs::scheduled_job(metadata, &view.active_config.config));
    plan.effects.push(Effect::notice(&about, Reason::JobCreated, format!("Created ImageJob {name} for {slot}")));
}

/// The state belongs to the user's ConfigMap, and so goes with it.
fn store_state(
    view: &View<'_>,
    source: &ConfigMap,
    (text, slot): (&str, Option<Timestamp>),
    plan: &mut Plan<()>,
    now: Timestamp,
) {
    let slot = slot.map(|slot| slot.to_string()).unwrap_or_default();
    let data = BTreeMap::from([(FILE.to_owned(), text.to_owned()), (SLOT_KEY.to_owned(), slot)]);
    let name = state_name(source);
    match view.state {
        Some(state) if data.iter().all(|(key, value)| state.data.get(key) == Some(value)) => {}
        Some(state) => {
            let patch = json!({"metadata": {"resourceVersion": state.metadata.resource_version}, "data": data});
            plan.effects.push(Effect::Patch(Kind::CONFIG_MAP.target(&state.metadata), patch));
        }
        None if view.refusals.backing_off(&name, &mut plan.requeue, now).is_some() => {}
        None => {
            let metadata = ObjectMeta {
                name: Some(name),
                namespace: Some(source.metadata.namespace.clone()),
                labels: Some([(ROLE_LABEL.to_owned(), STATE_ROLE.to_owned())].into()),
                owner_references: Some(vec![Kind::CONFIG_MAP.foreign_controller(&source.metadata).into()]),
                ..ObjectMeta::default()
            };
            let state = corev1::ConfigMap { metadata, data: Some(data), ..Default::default() };
            plan.effects.push(Effect::create_config_map(state));
        }
    }
}
