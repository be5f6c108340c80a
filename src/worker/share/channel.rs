//! A worker's channel with the manager, over which it reports its progress and its layers.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_rustls::TlsConnector;

use super::reporting::Reporter;
use super::state::{Link, Shared};
use crate::https::{self, Identity};
use crate::protocol::{
    CERTIFICATE_FILE, ChannelTerms, KEY_FILE, MANAGER_FILE, PROGRESS_AFTER, Peer, PullProgress, Report,
};
use crate::worker::containerd::PullSize;

const MEASURE: Duration = Duration::from_secs(1);

/// The job's key, and what the worker reports. It connects only once it has something to say.
pub struct Channel {
    pub(super) identity: Identity,
    pub(super) connector: TlsConnector,
    pub(super) shared: Shared,
}

impl Channel {
    /// `folder` holds the job's key and the manager's endpoint. `address` is where this worker would serve layers.
    pub fn open(terms: &ChannelTerms, folder: &Path, address: Peer) -> Result<Self, https::Error> {
        let read = |file| {
            std::fs::read_to_string(folder.join(file)).map_err(|error| format!("Secret {}: {error}", terms.secret))
        };
        let identity = Identity { certificate: read(CERTIFICATE_FILE)?, key: read(KEY_FILE)? };
        let (connector, shared) = (identity.mutual_connector()?, Shared::new(Report::new(terms.pod.clone(), address)));
        let (job, token, endpoint_file) = (terms.job.clone(), identity.token(), folder.join(MANAGER_FILE));
        tokio::spawn(Reporter { shared: shared.clone(), job, token, endpoint_file }.run());
        Ok(Self { identity, connector, shared })
    }

    /// Reports the progress of one image's pull, until the future is dropped.
    pub async fn show_progress(&self, index: usize, size: impl AsyncFn() -> Option<PullSize>) -> Infallible {
        let began = Instant::now();
        sleep(PROGRESS_AFTER.as_std()).await;
        let row = Row { shared: &self.shared, index };
        loop {
            let PullSize { total, remaining } = size().await.unwrap_or_default();
            let seconds = began.elapsed().as_secs() as u32;
            row.set(Some(PullProgress { index, seconds, bytes_done: total - remaining, bytes_total: total }));
            sleep(MEASURE).await;
        }
    }

    pub fn bytes_from_peers(&self) -> u64 {
        self.shared.read(|state| state.bytes_from_peers)
    }

    /// What has kept the worker from its peers, unless it has had a layer from one since.
    pub fn problem(&self) -> Option<String> {
        self.shared.read(|state| match &state.link {
            Link::Down { since: None, cause } => Some(format!("cannot reach the manager at {cause}")),
            _ => state.problem.clone(),
        })
    }
}

/// Takes a pull out of the report when it is dropped.
struct Row<'a> {
    shared: &'a Shared,
    index: usize,
}

impl Row<'_> {
    fn set(&self, progress: Option<PullProgress>) {
        self.shared.update(|state| {
            state.report.pulls.retain(|pull| pull.index != self.index);
            state.report.pulls.extend(progress);
        });
    }
}

impl Drop for Row<'_> {
    fn drop(&mut self) {
        self.set(None);
    }
}
