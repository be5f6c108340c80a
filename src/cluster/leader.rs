//! Leader election on a Lease, by compare-and-swap. It compares no clocks: each process times what it sees itself.
//!
//! Two leaders' writes are never in flight together. Counted from the moment at which a leader began its last renewal
//! that succeeded, it begins no write after 10 s, its writes time out by 14 s, and no other replica leads before 15 s.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::{Api, PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::client::{ApiClient, WRITE_GRACE, with_timeout};
use super::error::Error;

const NAME: &str = "stowage";
const LEASE: Duration = Duration::from_secs(15);
/// The leader stops this long after its last renewal began.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const _: () = assert!(RENEW_DEADLINE.as_millis() + WRITE_GRACE.as_millis() < LEASE.as_millis());
/// How long a leader that is being stopped waits for its writes. With the release, it fits the pod's grace period.
const DRAIN: Duration = Duration::from_secs(5);
const RENEWAL: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_secs(1);

/// One replica's part in the election.
pub struct Election<'a> {
    api: &'a ApiClient,
    leases: Api<Lease>,
    identity: &'a str,
}

impl<'a> Election<'a> {
    pub fn new(api: &'a ApiClient, namespace: &str, identity: &'a str) -> Self {
        api.write_deadline.set(Instant::now());
        Self { api, leases: api.namespaced(namespace), identity }
    }

    /// Returns once this process leads.
    pub async fn win(&self) {
        let (mut last_version, mut last_change) = (None, Instant::now());
        let mut is_held = false;
        loop {
            let attempt = async {
                let lease = self.read().await?;
                let version = lease.metadata.resource_version.clone();
                if version != last_version {
                    (last_version, last_change) = (version, Instant::now());
                }
                // Deleting the Lease does not stop its holder, so it stays held until it would have run out.
                if lease.metadata.resource_version.is_some() {
                    is_held = holder(&lease).is_some_and(|holder| holder != self.identity);
                }
                if !is_held || last_change.elapsed() >= LEASE {
                    self.claim(lease).await.map(|()| true)
                } else {
                    Ok(false)
                }
            };
            match attempt.await {
                Ok(true) => return tracing::info!(identity = self.identity, "leading"),
                Err(error) if !error.is_conflict() => tracing::warn!(%error, "cannot take part in the election"),
                _ => {}
            }
            sleep(POLL).await;
        }
    }

    /// Returns once this process no longer leads.
    pub async fn keep(&self) {
        let mut pause = RENEWAL;
        let renew = async || {
            let lease = self.read().await?;
            if holder(&lease).is_some_and(|holder| holder != self.identity) {
                return Ok(false);
            }
            self.claim(lease).await.map(|()| true)
        };
        while let Some(until) = self.api.write_deadline.get() {
            let attempt = async {
                sleep(pause).await;
                timeout(RENEWAL, renew()).await
            };
            pause = match timeout_at(until, attempt).await {
                Ok(Ok(Ok(true))) => RENEWAL,
                Ok(Ok(Ok(false))) | Err(_) => break,
                Ok(Ok(Err::<_, Error>(_)) | Err(_)) => POLL,
            };
        }
        self.api.write_deadline.set(Instant::now());
        tracing::warn!("lost the lease; standing by");
    }

    /// Lets another replica take over without waiting, once this one's writes have ended.
    pub async fn resign(&self) {
        self.api.write_deadline.set(Instant::now());
        if timeout(DRAIN, self.api.writes_ended()).await.is_err() {
            return tracing::warn!("a write is still in flight, so the lease is left to run out");
        }
        let release = async {
            let mut lease = self.read().await?;
            if holder(&lease) != Some(self.identity) {
                return Ok(());
            }
            lease.spec.get_or_insert_default().holder_identity = None;
            self.store(&lease).await
        };
        if !matches!(timeout(RENEWAL, release).await, Ok(Ok(()))) {
            tracing::warn!("cannot release the lease; it will run out");
        }
    }

    async fn read(&self) -> Result<Lease, Error> {
        let metadata = ObjectMeta { name: Some(NAME.to_owned()), ..ObjectMeta::default() };
        Ok(with_timeout(self.leases.get_opt(NAME)).await?.unwrap_or(Lease { metadata, spec: None }))
    }

    async fn claim(&self, mut lease: Lease) -> Result<(), Error> {
        let (started, now) = (Instant::now(), MicroTime(Timestamp::now()));
        let is_renewal = holder(&lease) == Some(self.identity);
        let old = lease.spec.take().unwrap_or_default();
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.to_owned()),
            lease_duration_seconds: i32::try_from(LEASE.as_secs()).ok(),
            lease_transitions: Some(old.lease_transitions.unwrap_or(0).saturating_add(i32::from(!is_renewal))),
            acquire_time: old.acquire_time.filter(|_| is_renewal).or(Some(now.clone())),
            renew_time: Some(now),
            ..LeaseSpec::default()
        });
        self.store(&lease).await?;
        self.api.write_deadline.set(started + RENEW_DEADLINE);
        Ok(())
    }

    async fn store(&self, lease: &Lease) -> Result<(), Error> {
        let params = PostParams::default();
        match lease.metadata.resource_version {
            Some(_) => with_timeout(self.leases.replace(NAME, &params, lease)).await?,
            None => with_timeout(self.leases.create(&params, lease)).await?,
        };
        Ok(())
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

#[cfg(test)]
mod tests;
