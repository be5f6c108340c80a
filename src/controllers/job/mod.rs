//! The ImageJob controller: this file observes and applies, and [`plan`] decides.

pub mod inventory;
mod logs;
mod node_task;
pub mod order;
pub mod plan;
mod pulls;
mod rate_limit;
mod scans;
mod tally;
#[cfg(test)]
mod tests;
pub mod turns;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::StreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use self::logs::{Logs, Wanted};
use self::order::{Inputs, PodBuilder};
use self::plan::{PodReports, View};
use self::turns::{ASKER_PREFIX, asker};
use crate::api::{Duration, ImageJob, ImageJobStatus, Kind, Mode, NodeTask, Owner, Reason, Step, Target};
use crate::cluster::metrics::JobMetrics;
use crate::cluster::{Cache, Context, Controller, Effect, Error, Next, Query, Queue, in_namespace};
use crate::nodes::Node;
use crate::pods::{Pod, State, WORKER};
use crate::protect::{self, Protection, TenantImages};
use crate::protocol::Fault;

const STARTS_AT_ONCE: usize = 8;

pub struct Jobs {
    context: Rc<Context>,
    jobs: Rc<Cache<ImageJob>>,
    queue: Rc<Queue>,
    /// What resources other than jobs protect on a node.
    protection: Box<dyn Fn(&Node) -> Protection>,
    on_news: Box<dyn Fn(&JobMetrics)>,
    /// By the job's name. Anything here can be read again.
    notes: RefCell<BTreeMap<String, PodReports>>,
    logs: Logs,
}

impl Jobs {
    pub fn new(
        context: Rc<Context>,
        jobs: Rc<Cache<ImageJob>>,
        protection: impl Fn(&Node) -> Protection + 'static,
        on_news: impl Fn(&JobMetrics) + 'static,
    ) -> Self {
        let queue = Rc::new(Queue::default());
        let all = jobs.clone();
        let unfinished =
            move || all.all().iter().filter(|(_, job)| !job.is_finished()).map(|(name, _)| name.clone()).collect();
        queue.wake_for(&jobs, |job| [job.metadata.name.clone()]);
        queue.wake_for(&context.pods, |pod| {
            pod.metadata.owner_of_kind(Kind::IMAGE_JOB.name).map(|job| job.name.clone())
        });
        queue.wake_on(&jobs, unfinished.clone());
        queue.wake_on(&context.nodes, unfinished);
        context.wake_waiting(&queue, ASKER_PREFIX);
        let logs = Logs::new(context.clone(), queue.clone());
        let (protection, on_news) = (Box::new(protection), Box::new(on_news));
        Self { context, jobs, queue, protection, on_news, notes: RefCell::default(), logs }
    }

    fn pods_of(&self, job: &ImageJob) -> BTreeMap<String, Pod> {
        let all = self.context.pods.all();
        let pods = in_namespace(&all, &self.context.settings().namespace)
            .filter(|pod| pod.metadata.is_owned_by(&job.metadata));
        pods.map(|pod| (pod.metadata.name.clone(), pod.clone())).collect()
    }

    /// Reads what the caches do not hold: the logs of workers that have ended, and why others have not started.
    async fn gather(&self, job: &ImageJob, notes: &mut PodReports) -> Result<(), Error> {
        let (api, namespace, now) = (&self.context.api, &self.context.settings().namespace, Timestamp::now());
        let progress = job.status.as_ref().and_then(|status| status.progress.as_ref());
        let pods = self.pods_of(job);
        let node_tasks = progress.iter().flat_map(|progress| &progress.node_tasks);
        let node_tasks: Vec<_> = node_tasks.filter_map(|it| Some((it, pods.get(&order::pod_name(job, it))?))).collect();
        let timeout = plan::spec_of(job).pace.node_timeout;
        let logs = node_tasks.iter().filter_map(|&(node_task, pod)| match pod.container(WORKER)?.state {
            State::Exited { at, .. } => Some(Wanted { pod, exited: Some(at) }),
            State::Running if node_task.step == Step::Pull && now >= timeout.after(pod.metadata.creation_timestamp) => {
                Some(Wanted { pod, exited: None })
            }
            _ => None,
        });
        (notes.records, notes.overdue_records) = Default::default();
        for (log, record) in self.logs.read(&job.metadata.name, logs.collect()).await {
            let records = if log.exited.is_some() { &mut notes.records } else { &mut notes.overdue_records };
            records.insert(log.pod.metadata.name.clone(), record);
        }

        let flying: Vec<_> = node_tasks.into_iter().map(|(_, pod)| pod).collect();
        let is_stalled = |pod: &&Pod| !pod.has_started() && now >= plan::STALL.after(pod.metadata.creation_timestamp);
        if flying.iter().any(is_stalled) && now >= Duration::seconds(2).after(notes.warnings_read) {
            notes.warnings_read = now;
            let query = Query {
                namespace: namespace.clone(),
                fields: "type=Warning,involvedObject.kind=Pod".into(),
                ..Query::default()
            };
            let events = api.list::<PodEvent>(Kind::EVENT, &query).await.unwrap_or_default();
            // The kubelet warns of a missing pull secret, and starts the pod all the same.
            let ours = events
                .into_iter()
                .filter(|event| event.reason != "FailedToRetrieveImagePullSecret")
                .filter(|event| flying.iter().any(|pod| pod.metadata.uid == event.involved_object.uid));
            notes.warnings = ours.map(|event| (event.involved_object.name, event.message)).collect();
        }
        let mode = job.status.as_ref().and_then(|status| status.mode);
        if job.spec.is_none() && !job.is_finished() && mode != Some(Mode::DryRun) {
            let template = api.get::<Value>(Kind::POD_TEMPLATE, namespace, &job.metadata.name).await?;
            notes.template = template.map(|mut object| object["template"].take());
        }
        Ok(())
    }

    /// Makes a flight's pod. What is protected is worked out last, so that it is as fresh as it can be.
    async fn start(
        &self,
        job: &ImageJob,
        status: &ImageJobStatus,
        node_task: &NodeTask,
        notes: &PodReports,
        sizes: &BTreeMap<usize, u64>,
    ) -> Result<bool, Error> {
        let (api, settings) = (&self.context.api, self.context.settings());
        let is_member = |node: &Rc<Node>| status.progress.as_ref().is_some_and(|it| it.members.contains(&node.uid));
        let Some(node) = self.context.nodes.get(&node_task.node).filter(is_member) else { return Ok(false) };
        let launch = PodBuilder { job, status, node_task, node: &node, settings: &settings };
        let mut inputs = Inputs {
            protection: Protection::Known(Vec::new()),
            inventory: None,
            template: notes.template.as_ref(),
            sizes,
        };
        if launch.needs_protection() {
            let (query, mut needed) =
                (Query { fields: format!("spec.nodeName={}", node.name), ..Query::default() }, TenantImages::default());
            let note = |pod: Pod| {
                if !pod.is_finished() {
                    needed.add(&pod.metadata.namespace, pod.images());
                }
            };
            let mut protection = match api.for_each(Kind::POD, &query, note).await {
                Ok(()) => Protection::Known(vec![needed.into_bound_pods_rule()]),
                Err(error) => Protection::Unknown(format!("cannot list the node's pods: {error}")),
            };
            if launch.needs_inventory(&self.context.inventories.all()) {
                match inventory::read(api, &node).await {
                    Ok(inventory) => inputs.inventory = inventory,
                    Err(error) => {
                        protection = Protection::Unknown(format!("cannot read the node's inventory: {error}"))
                    }
                }
            }
            let pulled = self.jobs.synced().map(|jobs| protect::concurrent_jobs(&jobs, &job.metadata, &node));
            inputs.protection = protection.and(pulled.into()).and((self.protection)(&node));
        }
        let name = order::pod_name(job, node_task);
        let built = match launch.build(inputs, Timestamp::now()) {
            Ok(built) => built,
            Err(cause) => {
                let fault = Fault::new(Reason::ProtectionUnknown, format!("nothing was removed: {cause}"));
                api.refusals.borrow_mut().note(&name, fault, true, Timestamp::now());
                return Ok(true);
            }
        };
        let mut refused = false;
        if let Some(map) = built.config_map {
            // An earlier pod of this name may have left one, whose order knows nothing of the pulls since.
            let (namespace, unknown) = (settings.namespace.clone(), String::new);
            let earlier =
                Target { kind: Kind::CONFIG_MAP, namespace, name, uid: unknown(), resource_version: unknown() };
            api.perform(vec![Effect::Delete(earlier)]).await?;
            refused = api.perform(vec![Effect::Create(Kind::CONFIG_MAP, map)]).await?;
        }
        Ok(refused || api.perform(vec![Effect::Create(Kind::POD, built.pod)]).await?)
    }

    async fn pass(&self, name: &str, notes: &mut PodReports) -> Result<Next, Error> {
        let (api, settings) = (&self.context.api, self.context.settings());
        let Some(job) = self.jobs.get(name) else { return Ok(Next::default()) };
        self.gather(&job, notes).await?;

        let Some(job) = self.jobs.get(name).filter(|now| now.metadata.uid == job.metadata.uid) else {
            return Ok(Next::at_once());
        };
        let outcome = plan::plan(
            &View {
                job: &job,
                nodes: &self.context.nodes.all(),
                pods: &self.pods_of(&job),
                notes,
                refusals: &api.refusals.borrow(),
                all_pods: &self.context.pods.all(),
                settings: &settings,
            },
            &mut api.slots.borrow_mut(),
            Timestamp::now(),
        );
        if let Some(status) = &outcome.plan.status {
            api.apply_status(&Kind::IMAGE_JOB.target(&job.metadata), status).await?;
            (self.on_news)(&outcome.news);
        }

        let Some(status) = outcome.plan.status.as_ref().or(job.status.as_ref()) else {
            return Ok(outcome.plan.requeue.into());
        };
        let pulls = outcome.starts.iter().any(|node_task| node_task.step == Step::Pull);
        let sizes = if pulls { order::known_sizes(&job, &self.context.inventories.all()) } else { BTreeMap::new() };
        let starts = outcome.starts.iter().map(|node_task| self.start(&job, status, node_task, notes, &sizes));
        let starts = futures::stream::iter(starts).buffer_unordered(STARTS_AT_ONCE).collect::<Vec<_>>();
        let (started, performed) = futures::join!(starts, api.perform(outcome.plan.effects));
        if started.into_iter().try_fold(performed?, |refused, start| start.map(|this| refused || this))? {
            return Ok(Next::at_once());
        }
        // A large job counts many nodes in each write.
        let rest = std::time::Duration::from_millis(status.desired.clamp(0, 200).cast_unsigned() * 5);
        Ok(Next { wake: outcome.plan.requeue, rest })
    }
}

impl Controller for Jobs {
    const NAME: &'static str = "imagejob";

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        let mut notes = self.notes.borrow_mut().remove(name).unwrap_or_default();
        let outcome = self.pass(name, &mut notes).await;
        let is_running = self.jobs.get(name).is_some_and(|job| !job.is_finished());
        if is_running {
            self.notes.borrow_mut().insert(name.to_owned(), notes);
        } else {
            self.logs.forget(name);
        }
        if !is_running || outcome.is_err() {
            self.context.api.slots.borrow_mut().withdraw(&asker(name));
        }
        outcome
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodEvent {
    involved_object: Owner,
    reason: String,
    message: String,
}
