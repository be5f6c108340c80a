//! The ImageJob controller. It pulls and removes images, through one pod at a time on each of a job's nodes.
//!
//! This file does the I/O around [`plan`], which decides.

mod advice;
pub mod cleanup;
mod conclusion;
mod copying;
mod holders;
pub mod inventory;
mod key;
mod logs;
pub mod names;
mod node_task;
pub mod order;
pub mod plan;
pub mod protection;
mod pulling;
mod pulls;
mod rate_limit;
mod results;
mod scans;
#[cfg(test)]
mod tests;
mod trials;
mod turns;
mod verification;
pub mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, PodTemplate};
use kube::api::ListParams;
use kube::runtime::controller::{Action, Config, Controller};
use parking_lot::Mutex;
use tracing::instrument;

use self::logs::LogReader;
use self::order::{Inputs, PodBuilder};
use self::view::{PodReports, View, WorkerState, asker};
use crate::api::{Duration, ImageJob, ImageJobStatus, Kind, Meta, NodeTask, Reason, RequesterKind};
use crate::cluster::{Applied, Effect, Error, ObjectKey, Requeue, Triggers, with_timeout};
use crate::context::Context;
use crate::nodes::{InventorySummary, Node};
use crate::pods::{Pod, WorkerPod};
use crate::protect::{Protection, TenantImages};
use crate::protocol::Fault;
use crate::share::ConfirmedDigests;

pub const NAME: &str = "imagejob";
const CONCURRENCY: u16 = 16;
const PODS_AT_ONCE: usize = 8;

struct JobContext {
    shared: Arc<Context>,
    triggers: Arc<Triggers>,
    logs: LogReader,
    /// By the job's UID. Anything here can be read or made again.
    reports: Mutex<BTreeMap<String, PodReports>>,
    confirmed: Mutex<ConfirmedDigests>,
}

/// Runs the controller until the future is dropped.
pub async fn run(shared: Arc<Context>) {
    let (triggers, keys, store) = Triggers::new(Kind::IMAGE_JOB, shared.metrics.reconciles(NAME));
    shared.subscribe(&triggers, view::triggers);
    let logs = LogReader::new(shared.clone(), triggers.clone());
    let context =
        Arc::new(JobContext { shared, triggers, logs, reports: Mutex::default(), confirmed: Mutex::default() });
    Controller::for_stream_with(keys, store, Kind::IMAGE_JOB)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(reconcile, error_policy, context)
        .for_each(async |_| ())
        .await;
}

#[instrument(skip_all, fields(kind = "ImageJob", object = job.name()))]
async fn reconcile(job: Arc<ObjectKey>, context: Arc<JobContext>) -> Result<Action, Error> {
    let outcome = context.triggers.paced(&job, observe_plan_apply(job.name(), &context)).await;
    if context.shared.jobs.get(job.name()).is_none_or(|job| job.is_finished()) {
        let jobs = context.shared.jobs.all();
        context.reports.lock().retain(|uid, _| jobs.values().any(|job| job.metadata.uid == *uid && !job.is_finished()));
        context.logs.forget(job.name());
        context.shared.workers.lock().forget(job.name());
        context.shared.api.slots.write().withdraw(&asker(job.name()));
    }
    outcome
}

fn error_policy(job: Arc<ObjectKey>, error: &Error, context: Arc<JobContext>) -> Action {
    // Other jobs must not wait for slots that this one cannot use now.
    context.shared.api.slots.write().withdraw(&asker(job.name()));
    Action::requeue(context.triggers.back_off(&job, error))
}

async fn observe_plan_apply(name: &str, context: &JobContext) -> Result<Requeue, Error> {
    let (shared, api) = (&context.shared, &context.shared.api);
    let strays = cleanup::stray_helpers(&shared.state(), name);
    api.apply(strays).await?;
    let may_run = |job: &Arc<ImageJob>| job.only_unpins() || !shared.eraser.settings().is_uninstalling;
    let Some(job) = shared.jobs.get(name).filter(may_run) else { return Ok(Requeue::default()) };
    let reports = read_reports(&job, context).await?;

    // The job may have changed while those were read.
    let Some(job) = shared.jobs.get(name).filter(|current| current.metadata.uid == job.metadata.uid) else {
        return Ok(Requeue::soon());
    };
    let (planned, sizes) = {
        let (state, refusals) = (shared.state(), api.refusals.read());
        let planned =
            plan::plan(&View::new(&state, &job, &reports, &refusals), &mut api.slots.write(), Timestamp::now());
        let sizes = order::known_sizes(&job, &planned.starts, &state.inventories);
        (planned, sizes)
    };
    planned.plan.log();

    // The status records each task before its pod is created, so that a restart loses no pod.
    if let Some(status) = &planned.plan.status {
        api.apply_status(&Kind::IMAGE_JOB.target(&job.metadata), status).await?;
        shared.count_job_progress(&planned.metrics);
        if let Some(request) = job.request() {
            context.confirmed.lock().note(&request.namespace, &status.resolved, Timestamp::now());
        }
    }
    let Some(status) = planned.plan.status.as_ref().or(job.status.as_ref()) else { return Ok(planned.plan.requeue) };
    let starter = PodStarter { context: shared, job: &job, status, reports: &reports, sizes: &sizes };
    let starts: Vec<_> = planned.starts.iter().map(|task| starter.start(task)).collect();
    let starts = futures::stream::iter(starts).buffer_unordered(PODS_AT_ONCE).collect::<Vec<_>>();
    let (started, applied) = futures::join!(starts, api.apply(planned.plan.effects));
    let outcomes: Vec<_> = started.into_iter().chain([applied]).collect::<Result<_, _>>()?;
    if outcomes.contains(&Applied::Refused) {
        return Ok(Requeue::soon());
    }
    // With a pause, a large job counts many nodes in each write.
    Ok(planned.plan.requeue.with_pause(Duration::milliseconds(status.desired.clamp(0, 200).cast_unsigned() * 5)))
}

/// Reads what the caches do not hold: workers' reports and logs, the Warnings about pods that do not start, and a
/// PodTemplate. A job that is about to begin also gets its key here.
async fn read_reports(job: &ImageJob, context: &JobContext) -> Result<PodReports, Error> {
    let (name, api, now) = (&job.metadata.name, &context.shared.api, Timestamp::now());
    let settings = context.shared.eraser.settings();
    let namespace = &settings.namespace;
    let pods = view::task_pods(&context.shared.state(), job);
    let mut reports = context.reports.lock().get(&job.metadata.uid).cloned().unwrap_or_default();

    if reports.key.is_none() && view::needs_key(job, &settings) {
        reports.key = Some(key::create(api, job, namespace).await.map_err(|error| error.to_string()));
        context.reports.lock().insert(job.metadata.uid.clone(), reports.clone());
    }

    if let Some(request) = job.request().filter(|it| it.kind == RequesterKind::Workload && job.status.is_none()) {
        reports.confirmed = context.confirmed.lock().of(&request.namespace, &job.effective_spec().pulling.pull, now);
    }

    let has_stalled_pod = pods.iter().any(|(_, pod)| view::is_stalled(pod, now));
    if has_stalled_pod && now >= Duration::seconds(2).after(reports.warnings_read) {
        let params = ListParams::default().fields("type=Warning,involvedObject.kind=Pod");
        let events = with_timeout(api.namespaced::<Event>(namespace).list(&params)).await;
        let events = events.map(|list| list.items).unwrap_or_default();
        (reports.warnings, reports.warnings_read) =
            (view::warnings_about(pods.iter().map(|(_, pod)| &**pod), events), now);
        context.reports.lock().insert(job.metadata.uid.clone(), reports.clone());
    }
    let live = view::live_pods(&context.shared.state(), job);
    reports.workers = context.shared.workers.lock().reports_of(job, |uid| live.contains(uid));
    for (log, record) in context.logs.read(name, view::logs_to_read(job, pods, &reports.workers.landed, now)).await {
        if matches!(log.state, WorkerState::Landed | WorkerState::Measured) && record.is_none() {
            context.shared.workers.lock().dismiss(job, &log.pod.metadata.uid);
        }
        reports.add_record(&log, record);
    }
    if view::needs_template(job) {
        let template = with_timeout(api.namespaced::<PodTemplate>(namespace).get_opt(name)).await?;
        reports.template = template.map(|object| object.template.unwrap_or_default());
    }
    Ok(reports)
}

/// Creates the pods that one reconcile has decided on.
struct PodStarter<'a> {
    context: &'a Context,
    job: &'a ImageJob,
    status: &'a ImageJobStatus,
    reports: &'a PodReports,
    sizes: &'a BTreeMap<usize, u64>,
}

impl PodStarter<'_> {
    #[instrument(skip_all, fields(node = task.node, step = task.step.name()))]
    async fn start(&self, task: &NodeTask) -> Result<Applied, Error> {
        let (api, settings) = (&self.context.api, self.context.eraser.settings());
        let Some(node) = view::node_of(&self.context.nodes.all(), self.status, task) else { return Ok(Applied::Done) };
        let builder = PodBuilder { job: self.job, status: self.status, task, node: &node, settings: &settings };
        let (protection, template) = (Protection::Known(Vec::new()), self.reports.template.as_ref());
        let limit_ranges = &self.context.tenants.limits.all();
        let containerd_root =
            settings.containerd_root_of(&node, InventorySummary::of(&self.context.inventories.all(), &node));
        let sizes = self.sizes;
        let mut inputs =
            Inputs { protection, inventory: None, template, sizes, referenced: None, limit_ranges, containerd_root };
        if let Some(policy) = builder.pinning_policy(&self.context.inventories.all()) {
            // The policy may be deleted, and this pod with it, after the worker has pinned and before its log is read.
            inventory::announce_pins(api, &node, policy).await?;
        }
        if builder.needs_protection() {
            // The protection is worked out last, so that it is as fresh as it can be.
            let mut from_reads = self.pods_bound_to(&node).await;
            if builder.needs_inventory(&self.context.inventories.all()) {
                match inventory::read(api, &node).await {
                    Ok(inventory) => inputs.inventory = inventory,
                    Err(error) => {
                        from_reads = Protection::Unknown(format!("cannot read the node's inventory: {error}"))
                    }
                }
            }
            let Some(from_caches) = protection::on_node(&self.context.state(), self.job, &node) else {
                tracing::debug!("waiting for the caches to be listed");
                return Ok(Applied::Refused);
            };
            inputs.protection = from_reads.and(from_caches);
            inputs.referenced = protection::referenced(&self.context.state(), self.job);
        }
        match builder.build(inputs, Timestamp::now()) {
            Ok(pod) => self.create(pod).await,
            Err(cause) => {
                tracing::debug!(cause, "not creating the pod");
                let fault = Fault::new(Reason::ProtectionUnknown, format!("nothing was removed: {cause}"));
                api.refusals.write().note_refusal(&names::pod_name(self.job, task), fault, Timestamp::now());
                Ok(Applied::Refused)
            }
        }
    }

    /// What the node's unfinished pods need, including those that have no container yet.
    async fn pods_bound_to(&self, node: &Node) -> Protection {
        let mut needed = TenantImages::default();
        let note = |pod: Pod| {
            if pod.needs_its_images() {
                needed.add(&pod.metadata.namespace, pod.images());
            }
        };
        match self.context.api.for_each_pod_on(&node.name, note).await {
            Ok(()) => Protection::Known(vec![needed.into_bound_pods_rule()]),
            Err(error) => Protection::Unknown(format!("cannot list the node's pods: {error}")),
        }
    }

    async fn create(&self, WorkerPod { pod, config_map }: WorkerPod) -> Result<Applied, Error> {
        let api = &self.context.api;
        tracing::debug!(pod = pod.metadata.name, "creating the pod");
        if let Some(map) = config_map {
            // An earlier pod of this name may have left one, whose order knows nothing of the pulls since.
            api.apply(vec![Effect::Delete(Kind::CONFIG_MAP.target(&Meta::from(&map.metadata)))]).await?;
            if api.apply(vec![Effect::create_config_map(map)]).await? == Applied::Refused {
                return Ok(Applied::Refused);
            }
        }
        api.apply(vec![Effect::create_pod(pod)]).await
    }
}
