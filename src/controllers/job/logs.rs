//! Reads workers' logs beside a job's passes, so that a kubelet which does not answer holds up only its own node.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, Shared};
use jiff::Timestamp;
use tokio::sync::Semaphore;

use super::inventory::{self, Visit};
use crate::cluster::{Context, Error, Queue};
use crate::pods::{Pod, WORKER};
use crate::protocol::Record;

/// Logs can be large, so only this many are read at once, besides those whose kubelets are slow.
const READS_AT_ONCE: usize = 8;
/// After this, a read no longer holds up a pass or another read.
const SLOW: Duration = Duration::from_secs(1);

/// A log to read.
pub struct Wanted<'a> {
    pub pod: &'a Pod,
    /// When its worker exited. Without that, the log has only the pulls that have ended so far.
    pub exited: Option<Timestamp>,
}

/// Gives `None` if the log cannot be read.
type Read = Shared<LocalBoxFuture<'static, Option<Record>>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ReadKey {
    pod_uid: String,
    has_exited: bool,
}

impl Wanted<'_> {
    fn key(&self) -> ReadKey {
        ReadKey { pod_uid: self.pod.metadata.uid.clone(), has_exited: self.exited.is_some() }
    }
}

pub struct Logs {
    context: Rc<Context>,
    queue: Rc<Queue>,
    permits: Rc<Semaphore>,
    /// By the job's name.
    reads: RefCell<BTreeMap<String, BTreeMap<ReadKey, Read>>>,
}

impl Logs {
    pub fn new(context: Rc<Context>, queue: Rc<Queue>) -> Self {
        Self { context, queue, permits: Rc::new(Semaphore::new(READS_AT_ONCE)), reads: RefCell::default() }
    }

    /// Returns the records that are in after a moment. Each of the others wakes the job when it is.
    pub async fn read<'a>(&self, job: &str, wanted: Vec<Wanted<'a>>) -> Vec<(Wanted<'a>, Option<Record>)> {
        let mut earlier = self.reads.borrow_mut().remove(job).unwrap_or_default();
        let (mut reads, mut started) = (BTreeMap::new(), Vec::new());
        for log in &wanted {
            let read = earlier.remove(&log.key()).unwrap_or_else(|| {
                let read = self.start(job, log);
                started.push(read.clone());
                read
            });
            reads.insert(log.key(), read);
        }
        let _ = tokio::time::timeout(SLOW, futures::future::join_all(started)).await;
        let with_record = |log: Wanted<'a>| Some((reads.get(&log.key())?.peek()?.clone(), log));
        let records = wanted.into_iter().filter_map(with_record).map(|(record, log)| (log, record)).collect();
        if !reads.is_empty() {
            self.reads.borrow_mut().insert(job.to_owned(), reads);
        }
        records
    }

    pub fn forget(&self, job: &str) {
        self.reads.borrow_mut().remove(job);
    }

    fn start(&self, job: &str, log: &Wanted<'_>) -> Read {
        let (context, permits, name) = (self.context.clone(), self.permits.clone(), job.to_owned());
        let (pod, exited) = (log.pod.clone(), log.exited);
        let read = async move {
            let permit = permits.acquire().await;
            let mut record = std::pin::pin!(collect(&context, &name, &pod, exited));
            if let Ok(record) = tokio::time::timeout(SLOW, &mut record).await {
                return record;
            }
            drop(permit);
            record.await
        };
        let (read, queue, job) = (read.boxed_local().shared(), self.queue.clone(), job.to_owned());
        tokio::task::spawn_local(read.clone().map(move |_| queue.wake(job)));
        read
    }
}

/// Reads a worker's record, and puts its image list into the node's inventory before the job counts the node.
async fn collect(context: &Context, job: &str, pod: &Pod, exited: Option<Timestamp>) -> Option<Record> {
    let (api, meta) = (&context.api, &pod.metadata);
    let log = with_retries(async || api.log(&meta.namespace, &meta.name, WORKER).await).await;
    let log = log.inspect_err(|error| tracing::warn!(pod = meta.name, %error, "cannot read a log")).ok()?;
    let (Some(exited), Some(mut record)) = (exited, Record::from_log(&log)) else {
        return Some(Record::from_partial_lines(&log));
    };
    drop(log);
    let node = context.nodes.get(&pod.node).filter(|node| node.has_run(meta));
    if let (Some(snapshot), Some(node)) = (record.node.take(), node) {
        let visit = Visit::new(job, meta, exited, &snapshot, &record.items, Timestamp::now());
        if let Err(error) = with_retries(async || inventory::refresh(api, &node, &visit).await).await {
            tracing::warn!(node = node.name, %error, "cannot refresh the inventory");
        }
    }
    Some(record)
}

/// For reads and writes that a job can do without, and so must not wait long for.
async fn with_retries<T>(attempt: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    for pause in [100, 500] {
        match attempt().await {
            Err(error @ Error::Refused { .. }) if !error.is(403) && !error.is(404) => {}
            Err(Error::Unanswered(_)) if pause == 100 => {}
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_millis(pause)).await;
    }
    attempt().await
}
