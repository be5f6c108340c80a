//! Which jobs a list needs, and what their results mean for it. Pure.

use jiff::Timestamp;
use kube::api::ObjectMeta;

use super::view::View;
use crate::api::{ImageJob, ImageJobStatus, ImageListStatus, Kind, MAX_ENTRIES, Reason, text, whole_seconds};
use crate::cluster::{Effect, Plan};
use crate::eraser::runs::{self, LIST_NAME};

const COMPLETE: &str = "Complete";
const GENERATION: &str = "stowage.dev/list-generation";

/// Works out one list's status and effects.
struct ListPlanner<'a> {
    view: &'a View<'a>,
    now: Timestamp,
    status: ImageListStatus,
    plan: Plan<ImageListStatus>,
}

pub fn plan(view: &View<'_>, now: Timestamp) -> Plan<ImageListStatus> {
    let (list, never_run) = (view.list, ImageListStatus { timestamp: whole_seconds(now), ..Default::default() });
    let old = list
        .status
        .clone()
        .map_or(never_run, |it| ImageListStatus { conditions: it.conditions.only(&[COMPLETE]), ..it });
    let mut planner = ListPlanner { view, now, status: old.clone(), plan: Plan::default() };
    if list.metadata.name != LIST_NAME {
        planner.report_not_running(
            Reason::Ignored,
            &format!("Only the ImageList named {LIST_NAME} acts; an ImageJob can have any name"),
        );
    } else if !list.metadata.is_deleting() {
        planner.run();
    }
    Plan { status: Some(planner.status).filter(|status| *status != old), ..planner.plan }
}

/// Zero for a job that Eraser made.
fn generation_of(job: &ImageJob) -> i64 {
    job.metadata.annotations.get(GENERATION).and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl ListPlanner<'_> {
    fn run(&mut self) {
        let View { list, jobs, config, .. } = *self.view;
        let current = list.metadata.generation;
        // A list restored from a backup counts its generations anew.
        let recorded = Some(self.status.observed_generation).filter(|seen| *seen <= current).unwrap_or(0);
        let own: Vec<_> =
            jobs.values().map(|job| &**job).filter(|it| it.metadata.is_owned_by(&list.metadata)).collect();
        let on_record = own.iter().filter(|job| generation_of(job) <= recorded);
        self.plan.effects.extend(on_record.filter_map(|job| runs::release(job, config)));

        let of = |generation| own.iter().copied().filter(|job| generation_of(job) == generation).collect::<Vec<_>>();
        if recorded == current || own.iter().any(|job| generation_of(job) != current && !job.is_finished()) {
            return;
        }
        let overtaken = own.iter().map(|job| generation_of(job)).filter(|it| (recorded + 1..current).contains(it));
        if let Some(generation) = overtaken.max() {
            return self.record(generation, &of(generation), &[]);
        }
        let (patterns, mistakes) = runs::patterns(&list.spec.images);
        let (made, mut is_whole) = (of(current), true);
        for (part, patterns) in patterns.chunks(MAX_ENTRIES).enumerate() {
            let name = text::child_name(&["imagejob"], &[&list.metadata.uid, &current.to_string(), &part.to_string()]);
            if made.iter().any(|job| job.metadata.name == name) {
                continue;
            }
            is_whole = false;
            if let Some(fault) = self.view.refusals.backing_off(&name, &mut self.plan.requeue, self.now) {
                return self.report_not_running(fault.reason, &fault.message);
            }
            let metadata = ObjectMeta {
                name: Some(name.clone()),
                annotations: Some([(GENERATION.to_owned(), current.to_string())].into()),
                owner_references: Some(vec![Kind::IMAGE_LIST.controller(&list.metadata).into()]),
                ..ObjectMeta::default()
            };
            self.plan.before.push(runs::list_job(metadata, patterns, config));
            let message = format!("Created ImageJob {name} for generation {current}");
            self.plan.effects.push(Effect::notice(
                &Kind::IMAGE_LIST.target(&list.metadata),
                Reason::JobCreated,
                message,
            ));
        }
        if is_whole && made.iter().all(|job| job.is_finished()) {
            self.record(current, &made, &mistakes);
        }
    }

    /// The parts of a long list visit the same nodes, so their counts are not added up: the worst stands for all.
    fn record(&mut self, generation: i64, jobs: &[&ImageJob], mistakes: &[String]) {
        let results = || jobs.iter().filter_map(|job| Some((job, job.status.as_ref()?)));
        let worst = results().max_by_key(|(job, status)| (!runs::has_completed(job), status.failed));
        let counts = worst.map(|(_, status)| status.clone()).unwrap_or_default();
        let ImageJobStatus { succeeded, failed, skipped, ref conditions, .. } = counts;
        (self.status.success, self.status.failed, self.status.skipped) = (succeeded, failed, skipped);
        let end = results().filter_map(|(_, status)| status.completion_time).max();
        self.status.timestamp = end.unwrap_or(whole_seconds(self.now));
        self.status.observed_generation = generation;

        let has_completed = worst.is_none_or(|(job, _)| runs::has_completed(job));
        let mut message = worst.map_or("Nothing to remove".to_owned(), |(job, _)| {
            format!("ImageJob {}: {}", job.metadata.name, conditions.get(COMPLETE).map_or("", |it| &it.message))
        });
        if !mistakes.is_empty() {
            message = format!("{message}. Left out {}", text::some_of(mistakes));
        }
        let missed = jobs.iter().find_map(|job| runs::missed_nodes(job));
        if let Some(nodes) = &missed {
            message = format!("{message}. Not cleaned until the list runs again: {nodes}");
        }
        let reason = match conditions.get(COMPLETE) {
            _ if has_completed && mistakes.is_empty() => Reason::Completed,
            _ if has_completed => Reason::InvalidEntry,
            Some(verdict) if verdict.because(Reason::NoNodes) => Reason::NoNodes,
            _ => Reason::NodesFailed,
        };
        self.status.conditions.set(COMPLETE, (has_completed, reason, &message), generation, self.now);
        let about = (&Kind::IMAGE_LIST.target(&self.view.list.metadata)).into();
        let warning = reason != Reason::Completed || missed.is_some();
        self.plan.effects.push(Effect::Event { about, warning, reason, message });
    }

    /// Says why the list does not run.
    fn report_not_running(&mut self, reason: Reason, message: &str) {
        if self.status.conditions.set(COMPLETE, (false, reason, message), self.view.list.metadata.generation, self.now)
        {
            self.plan.effects.push(Effect::warning(
                &Kind::IMAGE_LIST.target(&self.view.list.metadata),
                reason,
                message,
            ));
        }
    }
}
