//! Lets other pulls go first. From containerd 2.1, all pulls on a node queue for the same few downloads, in order of
//! arrival, and a manifest waits there behind the largest layers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::containerd::Containerd;
use super::store::{Activity, Pull};

/// A pull whose downloads have not moved for this long is taken to be waiting in the queue.
const STANDSTILL: Duration = Duration::from_secs(1);
/// How long a pull that has been let through has, to get its layers into the queue.
const HEAD_START: Duration = Duration::from_secs(5);
const LOOK: Duration = Duration::from_millis(250);

/// One pull's view of the queue.
pub struct DownloadQueue<'a> {
    containerd: &'a Containerd,
    lease: &'a str,
    /// The worker's other pulls have IDs that start with this.
    own_prefix: &'a str,
    /// The pulls that have been let through. One is let through for each request up to its config, and once more for
    /// all its layers.
    let_through: BTreeSet<(String, BTreeSet<String>)>,
}

impl<'a> DownloadQueue<'a> {
    pub fn new(containerd: &'a Containerd, lease: &'a str, own_prefix: &'a str) -> Self {
        Self { containerd, lease, own_prefix, let_through: BTreeSet::new() }
    }

    /// Returns the lease of a pull that seems to wait behind this one.
    pub async fn until_another_waits(&mut self) -> String {
        // By lease: the bytes of its downloads, and since when they have been that.
        let mut standstills = BTreeMap::<String, (Vec<u64>, Instant)>::new();
        sleep(STANDSTILL / 2).await;
        loop {
            sleep(LOOK).await;
            let Ok(activity) = self.containerd.observer.activity().await else { continue };
            let has_downloads = activity.pulls.iter().any(|pull| pull.lease == self.lease && !pull.writing.is_empty());
            for pull in activity.pulls.iter().filter(|pull| !pull.lease.starts_with(self.own_prefix)) {
                let bytes = bytes_of(pull, &activity);
                let (earlier, since) = standstills.entry(pull.lease.clone()).or_insert((Vec::new(), Instant::now()));
                if bytes.is_empty() || bytes != *earlier {
                    *earlier = bytes;
                    *since = Instant::now();
                } else if has_downloads && since.elapsed() >= STANDSTILL && self.let_through.insert(phase(pull)) {
                    return pull.lease.clone();
                }
            }
        }
    }

    /// Returns once that pull's layers are in the queue, or it has ended.
    pub async fn until_it_is_ahead(&mut self, lease: &str) {
        let deadline = Instant::now() + HEAD_START;
        while Instant::now() < deadline {
            sleep(LOOK / 2).await;
            let Ok(activity) = self.containerd.observer.activity().await else { return };
            let Some(pull) = activity.pulls.iter().find(|pull| pull.lease == lease) else { return };
            if has_begun_layers(pull) {
                self.let_through.insert(phase(pull));
                return;
            }
        }
    }
}

fn bytes_of(pull: &Pull, activity: &Activity) -> Vec<u64> {
    pull.writing.iter().filter_map(|digest| activity.downloads.get(digest).copied()).collect()
}

fn has_begun_layers(pull: &Pull) -> bool {
    pull.writing.iter().any(|digest| pull.needs(digest))
}

fn phase(pull: &Pull) -> (String, BTreeSet<String>) {
    (pull.lease.clone(), if has_begun_layers(pull) { BTreeSet::new() } else { pull.writing.clone() })
}
