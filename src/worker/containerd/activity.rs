//! What is being pulled on a node. Each pull has a lease, which lists its manifest and the downloads that it has begun.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;
use tonic::Status;

use super::content::Content;
use super::lease::{self, CLAIMS_LABEL, EXPIRY_LABEL, Leases};
use crate::protocol::LEASE_PREFIX;
use crate::worker::store::{Activity, Owner, Pull};

/// Several parts of a worker ask, and share one look for this long.
const FRESH: Duration = Duration::from_millis(25);

/// Looks at a node's pulls.
#[derive(Clone)]
pub struct Observer {
    leases: Leases,
    content: Content,
    last: Arc<Mutex<Option<Look>>>,
}

/// What was seen, and when.
type Look = (Instant, Arc<Activity>);

impl Observer {
    pub fn new(leases: Leases, content: Content) -> Self {
        Self { leases, content, last: Arc::default() }
    }

    pub async fn activity(&self) -> Result<Arc<Activity>, Status> {
        let mut last = self.last.lock().await;
        let earlier = match &*last {
            Some((time, activity)) if time.elapsed() < FRESH => return Ok(activity.clone()),
            Some((_, activity)) => activity.pulls.as_slice(),
            None => &[],
        };
        let resolved: BTreeMap<_, _> =
            earlier.iter().filter_map(|pull| Some((&pull.lease, pull.image.as_ref()?))).collect();
        let mut pulls = Vec::new();
        // A sandbox has a lease too, which never expires.
        for found in self.leases.list().await?.into_iter().filter(|it| it.labels.contains_key(EXPIRY_LABEL)) {
            let owner = match found.id.starts_with(LEASE_PREFIX) {
                false => Owner::Kubelet,
                true if found.labels.contains_key(CLAIMS_LABEL) => Owner::SharingWorker,
                true => Owner::Worker,
            };
            let resources = self.leases.resources(&found.id).await?;
            let image = match resolved.get(&found.id) {
                Some(image) => Some(Arc::clone(image)),
                // Another job's layers are none of this worker's business, and may be many.
                None if owner == Owner::SharingWorker => None,
                None => self.content.resolve(lease::blobs(&resources)).await?.map(Arc::new),
            };
            let began = found.created_at.unwrap_or_default().into();
            let (writing, unpacking) = (lease::downloads(&resources), lease::runtimes_snapshots(&found.id, &resources));
            pulls.push(Pull { lease: found.id, began, owner, image, writing, unpacking });
        }
        let activity = Arc::new(Activity { downloads: self.content.downloads().await?, pulls });
        *last = Some((Instant::now(), activity.clone()));
        Ok(activity)
    }
}
