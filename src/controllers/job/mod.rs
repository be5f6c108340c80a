//! The ImageJob controller: this file observes and applies, and [`plan`] decides.

mod flight;
pub mod inventory;
pub mod order;
pub mod plan;
mod pulls;
mod scans;
mod tally;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::StreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use self::order::{Inputs, Launch};
use self::plan::{Claims, Notes, View};
use crate::api::{Duration, Flight, ImageInventory, ImageJob, ImageJobStatus, Kind, Mode, Owner, Reason};
use crate::cluster::metrics::JobNews;
use crate::cluster::{Action, Cache, Common, Controller, Error, Next, Query, Queue, in_namespace};
use crate::nodes::Node;
use crate::pods::{Pod, State, WORKER};
use crate::protect::{self, Protection};
use crate::protocol::{Fault, Record};

const READS_AT_ONCE: usize = 8;

pub struct Jobs {
    common: Rc<Common>,
    jobs: Rc<Cache<ImageJob>>,
    queue: Rc<Queue>,
    /// What resources other than jobs protect on a node.
    protection: Box<dyn Fn(&Node) -> Protection>,
    on_news: Box<dyn Fn(&JobNews)>,
    /// By the job's name. Anything here can be read again.
    notes: RefCell<BTreeMap<String, Notes>>,
    /// Held from counting the nodes in flight to recording more, so that two jobs cannot take the same room.
    turn: tokio::sync::Mutex<Claims>,
}

impl Jobs {
    pub fn new(
        common: Rc<Common>,
        jobs: Rc<Cache<ImageJob>>,
        protection: impl Fn(&Node) -> Protection + 'static,
        on_news: impl Fn(&JobNews) + 'static,
    ) -> Self {
        let queue = Rc::new(Queue::default());
        let all = jobs.clone();
        let unfinished =
            move || all.all().iter().filter(|(_, job)| !job.is_finished()).map(|(name, _)| name.clone()).collect();
        queue.wake_for(&jobs, |job| [job.metadata.name.clone()]);
        queue
            .wake_for(&common.pods, |pod| pod.metadata.owner_of_kind(Kind::IMAGE_JOB.name).map(|job| job.name.clone()));
        queue.wake_on(&jobs, unfinished.clone());
        queue.wake_on(&common.nodes, unfinished);
        let (protection, on_news) = (Box::new(protection), Box::new(on_news));
        Self {
            common,
            jobs,
            queue,
            protection,
            on_news,
            notes: RefCell::default(),
            turn: tokio::sync::Mutex::default(),
        }
    }

    fn pods_of(&self, job: &ImageJob) -> BTreeMap<String, Pod> {
        let all = self.common.pods.all();
        let pods =
            in_namespace(&all, &self.common.settings().namespace).filter(|pod| pod.metadata.is_owned_by(&job.metadata));
        pods.map(|pod| (pod.metadata.name.clone(), pod.clone())).collect()
    }

    /// Reads what the caches do not hold: the logs of workers that have ended, and why others have not started.
    async fn gather(&self, job: &ImageJob, notes: &mut Notes) -> Result<(), Error> {
        let (api, namespace, now) = (&self.common.api, &self.common.settings().namespace, Timestamp::now());
        let progress = job.status.as_ref().and_then(|status| status.progress.as_ref());
        let pods = self.pods_of(job);
        let flying: Vec<_> =
            progress.iter().flat_map(|it| &it.flights).filter_map(|it| pods.get(&order::pod_name(job, it))).collect();
        notes.records.retain(|name, _| flying.iter().any(|pod| pod.metadata.name == *name));
        let unread = flying.iter().filter(|pod| !notes.records.contains_key(&pod.metadata.name));
        let ended = unread.filter_map(|pod| match pod.container(WORKER)?.state {
            State::Exited { at, .. } => {
                Some(async move { (pod.metadata.name.clone(), self.collect(job, pod, at).await) })
            }
            _ => None,
        });
        let records: Vec<_> = futures::stream::iter(ended).buffer_unordered(READS_AT_ONCE).collect().await;
        notes.records.extend(records);

        let is_stalled = |pod: &&Pod| !pod.has_started() && now >= plan::STALL.after(pod.metadata.creation_timestamp);
        if flying.iter().any(is_stalled) && now >= Duration::seconds(2).after(notes.warnings_read) {
            notes.warnings_read = now;
            let query = Query {
                namespace: namespace.clone(),
                fields: "type=Warning,involvedObject.kind=Pod".into(),
                ..Query::default()
            };
            let events = api.list::<PodEvent>(Kind::EVENT, &query).await.unwrap_or_default();
            let ours = events
                .into_iter()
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

    /// Reads a worker's record, and puts its image list into the node's inventory before the job counts the node.
    async fn collect(&self, job: &ImageJob, pod: &Pod, ended: Timestamp) -> Option<Record> {
        let (api, meta) = (&self.common.api, &pod.metadata);
        let log = thrice(async || api.log(&meta.namespace, &meta.name, WORKER).await).await;
        let mut record = Record::from_log(
            &log.inspect_err(|error| tracing::warn!(pod = meta.name, %error, "cannot read a log")).ok()?,
        )?;
        if let (Some(snapshot), Some(node)) = (record.node.take(), self.common.nodes.get(&pod.node)) {
            let time = snapshot.taken.unwrap_or(ended);
            let visit = inventory::Visit { job: &job.metadata.name, time, snapshot: &snapshot, items: &record.items };
            if let Err(error) = thrice(async || inventory::refresh(api, &node, &visit).await).await {
                tracing::warn!(node = node.name, %error, "cannot refresh the inventory");
            }
        }
        Some(record)
    }

    /// Makes a flight's pod. What is protected is worked out last, so that it is as fresh as it can be.
    async fn start(
        &self,
        job: &ImageJob,
        status: &ImageJobStatus,
        flight: &Flight,
        notes: &Notes,
    ) -> Result<bool, Error> {
        let (api, settings) = (&self.common.api, self.common.settings());
        let Some(node) = self.common.nodes.get(&flight.node) else { return Ok(false) };
        let launch = Launch { job, status, flight, node: &node, settings: &settings };
        let mut inputs =
            Inputs { protection: Protection::Known(Vec::new()), inventory: None, template: notes.template.as_ref() };
        if launch.needs_protection() {
            let bound = api
                .list::<Pod>(Kind::POD, &Query { fields: format!("spec.nodeName={}", node.name), ..Query::default() })
                .await;
            let rule = |pods: Vec<Pod>| {
                vec![protect::bound_pods(pods.iter().filter(|pod| !pod.is_finished()).flat_map(Pod::images))]
            };
            let mut protection =
                Protection::from(bound.map(rule).map_err(|error| format!("cannot list the node's pods: {error}")));
            if launch.needs_inventory() {
                match api.get::<ImageInventory>(Kind::INVENTORY, "", &node.name).await {
                    Ok(inventory) => inputs.inventory = inventory,
                    Err(error) => {
                        protection = Protection::Unknown(format!("cannot read the node's inventory: {error}"))
                    }
                }
            }
            let pulled = self.jobs.whole().map(|jobs| protect::running_jobs(&jobs, &node));
            inputs.protection = protection.and(pulled.into()).and((self.protection)(&node));
        }
        let name = order::pod_name(job, flight);
        let built = match launch.build(inputs, Timestamp::now()) {
            Ok(built) => built,
            Err(cause) => {
                let fault = Fault::new(Reason::ProtectionUnknown, format!("nothing was removed: {cause}"));
                api.refusals.borrow_mut().note(&name, fault, true, Timestamp::now());
                return Ok(true);
            }
        };
        let refused = api
            .perform(built.config_map.map(|map| Action::Create(Kind::CONFIG_MAP, map)).into_iter().collect())
            .await?;
        Ok(refused || api.perform(vec![Action::Create(Kind::POD, built.pod)]).await?)
    }

    async fn pass(&self, name: &str, notes: &mut Notes) -> Result<Next, Error> {
        let (api, settings) = (&self.common.api, self.common.settings());
        let Some(job) = self.jobs.get(name) else { return Ok(Next::default()) };
        self.gather(&job, notes).await?;

        let mut turn = self.turn.lock().await;
        let Some(job) = self.jobs.get(name).filter(|now| now.metadata.uid == job.metadata.uid) else {
            return Ok(Next::at_once());
        };
        let view = View {
            job: &job,
            nodes: &self.common.nodes.all(),
            pods: &self.pods_of(&job),
            notes,
            refusals: &api.refusals.borrow().clone(),
            room: turn.room(&self.jobs.all(), &job, settings.max_nodes),
            settings: &settings,
        };
        let outcome = plan::plan(&view, Timestamp::now());
        if let Some(status) = &outcome.plan.status {
            turn.note(&self.jobs.all(), &job, status);
            api.apply_status(&Kind::IMAGE_JOB.target(&job.metadata), status).await?;
            (self.on_news)(&outcome.news);
        }
        drop(turn);

        let Some(status) = outcome.plan.status.as_ref().or(job.status.as_ref()) else {
            return Ok(outcome.plan.wake.into());
        };
        let starts = outcome.starts.iter().map(|flight| self.start(&job, status, flight, notes));
        let starts = futures::stream::iter(starts).buffer_unordered(READS_AT_ONCE).collect::<Vec<_>>();
        let (started, performed) = futures::join!(starts, api.perform(outcome.plan.actions));
        if started.into_iter().try_fold(performed?, |refused, start| start.map(|this| refused || this))? {
            return Ok(Next::at_once());
        }
        // A large job counts many nodes in each write.
        let rest = std::time::Duration::from_millis(status.desired.clamp(0, 200).cast_unsigned() * 5);
        Ok(Next { wake: outcome.plan.wake, rest })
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
        if self.jobs.get(name).is_some_and(|job| !job.is_finished()) {
            self.notes.borrow_mut().insert(name.to_owned(), notes);
        }
        outcome
    }
}

/// For reads and writes that a job can do without, and so must not wait for.
async fn thrice<T>(attempt: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    for pause in [100, 500] {
        match attempt().await {
            Err(error @ Error::Refused { .. }) if !error.is(403) && !error.is(404) => {}
            Err(Error::Unanswered(_)) if pause == 100 => {}
            outcome => return outcome,
        }
        tokio::time::sleep(std::time::Duration::from_millis(pause)).await;
    }
    attempt().await
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodEvent {
    involved_object: Owner,
    message: String,
}
