//! Reads workers' logs beside a job's reconciles, so that a kubelet which does not answer holds up only its own node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::Instrument;

use super::inventory::{self, Visit};
use super::view::{WorkerLog, WorkerState};
use crate::cluster::{Error, Triggers, with_timeout};
use crate::context::Context;
use crate::pods::WORKER;
use crate::protocol::Record;

const LOG_LIMIT: i64 = 8 << 20;
/// Logs can be large, so only this many are read at once, besides those whose kubelets are slow.
const READS_AT_ONCE: usize = 8;
/// After this, a read no longer holds up a reconcile or another read.
const SLOW: Duration = Duration::from_secs(1);

/// A read that may still be under way. It gives `None` if the log cannot be read.
type Read = Shared<BoxFuture<'static, Option<Record>>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ReadKey {
    pod_uid: String,
    state: WorkerState,
}

impl ReadKey {
    fn of(log: &WorkerLog) -> Self {
        Self { pod_uid: log.pod.metadata.uid.clone(), state: log.state }
    }
}

/// Starts each read once, and keeps its result for as long as the job asks for it.
pub struct LogReader {
    context: Arc<Context>,
    triggers: Arc<Triggers>,
    permits: Arc<Semaphore>,
    /// By the job's name.
    reads: Mutex<BTreeMap<String, BTreeMap<ReadKey, Read>>>,
}

impl LogReader {
    pub fn new(context: Arc<Context>, triggers: Arc<Triggers>) -> Self {
        Self { context, triggers, permits: Arc::new(Semaphore::new(READS_AT_ONCE)), reads: Mutex::default() }
    }

    /// Returns the records that are in after a moment. Each of the others triggers a reconcile when it is.
    pub async fn read(&self, job: &str, logs: Vec<WorkerLog>) -> Vec<(WorkerLog, Option<Record>)> {
        let mut earlier = self.reads.lock().remove(job).unwrap_or_default();
        let (mut reads, mut started) = (BTreeMap::new(), Vec::new());
        for log in &logs {
            let read = earlier.remove(&ReadKey::of(log)).unwrap_or_else(|| {
                let read = self.start(job, log.clone());
                started.push(read.clone());
                read
            });
            reads.insert(ReadKey::of(log), read);
        }
        let _ = tokio::time::timeout(SLOW, futures::future::join_all(started)).await;
        let with_record = |log: WorkerLog| {
            let record = reads.get(&ReadKey::of(&log))?.peek()?.clone();
            Some((log, record))
        };
        let records = logs.into_iter().filter_map(with_record).collect();
        if !reads.is_empty() {
            self.reads.lock().insert(job.to_owned(), reads);
        }
        records
    }

    pub fn forget(&self, job: &str) {
        self.reads.lock().remove(job);
    }

    fn start(&self, job: &str, log: WorkerLog) -> Read {
        let span = tracing::info_span!("read_log", node = log.pod.node, pod = log.pod.metadata.name);
        let (context, permits, name) = (self.context.clone(), self.permits.clone(), job.to_owned());
        let read = async move {
            let permit = permits.acquire().await;
            let mut record = std::pin::pin!(collect(&context, &name, &log));
            if let Ok(record) = tokio::time::timeout(SLOW, &mut record).await {
                return record;
            }
            drop(permit);
            record.await
        };
        let (read, triggers, job) = (read.instrument(span).boxed().shared(), self.triggers.clone(), job.to_owned());
        tokio::spawn(read.clone().map(move |_| triggers.trigger(job, "a worker's log was read")));
        read
    }
}

/// Reads a worker's record, and puts its image list into the node's inventory before the job counts the node.
async fn collect(context: &Context, job: &str, WorkerLog { pod, state }: &WorkerLog) -> Option<Record> {
    let (api, meta) = (&context.api, &pod.metadata);
    let pods = api.namespaced::<Pod>(&meta.namespace);
    let params = LogParams { container: Some(WORKER.to_owned()), limit_bytes: Some(LOG_LIMIT), ..LogParams::default() };
    let read = async || {
        let log = with_timeout(pods.logs(&meta.name, &params)).await?;
        // A worker's report can overtake its log line.
        let is_early = match state {
            WorkerState::Landed => Record::from_log(&log).is_none(),
            WorkerState::Measured => !Record::from_log(&log).is_some_and(|it| it.summary.for_kubelet.is_empty()),
            WorkerState::Exited(_) | WorkerState::Overdue => false,
        };
        if is_early { Err(Error::Unanswered("the log has no record yet".to_owned())) } else { Ok(log) }
    };
    let log = match with_retries(read).await {
        Ok(log) => log,
        Err(error) => {
            tracing::warn!(%error, "cannot read a log");
            return None;
        }
    };
    let (ended, mut record) = match (state, Record::from_log(&log)) {
        (WorkerState::Exited(time), Some(record)) => (*time, record),
        (WorkerState::Landed | WorkerState::Measured, Some(record)) => (Timestamp::now(), record),
        _ => return Some(Record::from_partial_lines(&log)),
    };
    drop(log);
    let node = context.nodes.get(&pod.node).filter(|node| node.has_run(meta));
    if let (Some(snapshot), Some(node)) = (record.node.take(), node) {
        let visit = Visit::new(job, meta, ended, &snapshot, &record.items, Timestamp::now());
        if let Err(error) = with_retries(|| inventory::refresh(api, &node, &visit)).await {
            tracing::warn!(%error, "cannot refresh the inventory");
        }
    }
    Some(record)
}

/// For reads and writes that a job can do without, and so must not wait long for.
pub(super) async fn with_retries<T, F: Future<Output = Result<T, Error>>>(
    attempt: impl FnMut() -> F,
) -> Result<T, Error> {
    let backoff =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_factor(5.0).with_max_times(2);
    let mut failures = 0;
    let is_worth_retrying = |error: &Error| {
        failures += 1;
        match error {
            Error::Refused(_) => !error.is_forbidden() && !error.is_not_found(),
            // Each of these may have taken the whole timeout.
            Error::Unanswered(_) => failures == 1,
            Error::Unreadable(_) | Error::NotLeader => false,
        }
    };
    attempt.retry(backoff).when(is_worth_retrying).await
}
