//! Keeps a cache current: lists the objects, watches them, and resumes the watch where it broke off.
//!
//! kube's `watcher` is not used because it does not say when a watch has reconnected, or that a kind is gone. Removal
//! must stop while a cache is stale, and may go on when a kind that could protect images is not installed.

use std::convert::Infallible;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::TryStreamExt;
use kube::Resource;
use kube::api::{Api, ListParams, WatchEvent, WatchParams};
use tokio::time::Instant;

use super::cache::{Cache, Cacheable};
use super::client::{ApiClient, with_timeout, within};
use super::error::Error;
use super::metrics::WatchMetrics;
use super::raw::RawObject;
use crate::api::Kind;

/// A page is held whole while it is decoded, and Nodes and inventories are large.
const PAGE_SIZE: u32 = 50;
/// For a cache with a budget, since a tenant can make each object as large as the API server allows: 1.5 MiB.
const TENANTS_PAGE_SIZE: u32 = 16;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// The API server ends each watch after this long.
const WATCH_SECONDS: u32 = 60;
/// A longer silence than this means a dead connection.
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
/// A watch that ends sooner counts as failed for the backoff, so that no server can make this loop spin.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Which objects of a kind to list or watch. An empty field does not narrow them.
#[derive(Clone, Debug, Default)]
pub struct Query {
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

/// The watch that fills one cache.
pub struct Watch<'a, T> {
    cache: &'a Cache<T>,
    api: Api<RawObject>,
    query: Query,
    metrics: WatchMetrics,
    /// Where to resume. Without it, the objects must be listed.
    resource_version: Option<String>,
}

impl<'a, T: Cacheable> Watch<'a, T> {
    pub fn new(cache: &'a Cache<T>, api: &ApiClient, kind: Kind, query: Query, metrics: WatchMetrics) -> Self {
        let api = RawObject::api(api.client().clone(), kind, &query.namespace);
        Self { cache, api, query, metrics, resource_version: None }
    }

    /// Runs for ever. While the kind is not installed, the cache is empty and current.
    pub async fn run(mut self) -> Infallible {
        loop {
            self.run_while_installed().await;
            tokio::time::sleep(Duration::from_secs(4)).await;
        }
    }

    /// Returns when the API server says that the kind is not installed, with the cache emptied.
    pub async fn run_while_installed(&mut self) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(200))
            .with_max_delay(Duration::from_secs(3))
            .with_jitter()
            .without_max_times();
        let mut pauses = backoff.build();
        loop {
            let started = Instant::now();
            let outcome = self.list_and_watch().await;
            let has_lasted = started.elapsed() >= SHORTEST_WATCH;
            let asked_pause = match outcome {
                Ok(()) if has_lasted => {
                    pauses = backoff.build();
                    continue;
                }
                Ok(()) => Duration::ZERO,
                Err(error) if error.is_not_found() => {
                    self.resource_version = None;
                    self.metrics.up.set(1);
                    return self.cache.set_empty();
                }
                Err(error) => {
                    self.note_failure(&error);
                    error.retry_after().min(LONGEST_RETRY_AFTER)
                }
            };
            tokio::time::sleep(asked_pause + pauses.next().unwrap_or_default()).await;
        }
    }

    fn note_failure(&mut self, error: &Error) {
        self.metrics.errors.inc();
        self.metrics.up.set(0);
        self.cache.set_stale(&error.to_string());
        // The version is too old for the API server, or, after etcd has been restored, too new.
        if error.code() == Some(410) || error.to_string().contains("Too large resource version") {
            self.resource_version = None;
        }
    }

    /// Returns when the API server ends the watch.
    async fn list_and_watch(&mut self) -> Result<(), Error> {
        let version = match self.resource_version.clone() {
            Some(version) => version,
            None => self.list().await?,
        };
        self.resource_version = Some(version.clone());
        let params = WatchParams::default().labels(&self.query.labels).fields(&self.query.fields);
        let (api, params) = (self.api.clone(), params.timeout(WATCH_SECONDS));
        let mut events = Box::pin(with_timeout(api.watch(&params, &version)).await?);
        self.metrics.up.set(1);
        self.cache.set_current();
        while let Some(event) = within(LONGEST_SILENCE, events.try_next()).await? {
            self.resource_version = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    self.cache.watched_apply(&object);
                    object.meta().resource_version.clone()
                }
                WatchEvent::Deleted(object) => {
                    self.cache.watched_delete(&object);
                    object.meta().resource_version.clone()
                }
                WatchEvent::Bookmark(bookmark) => Some(bookmark.metadata.resource_version),
                WatchEvent::Error(status) => return Err(Error::Refused(status)),
            };
        }
        Ok(())
    }

    /// Replaces the cache's contents, and returns their resource version.
    async fn list(&self) -> Result<String, Error> {
        self.metrics.lists.inc();
        let page_size = if self.cache.has_budget() { TENANTS_PAGE_SIZE } else { PAGE_SIZE };
        let mut params = ListParams::default().labels(&self.query.labels).fields(&self.query.fields).limit(page_size);
        let mut listed = self.cache.begin_list();
        loop {
            let page = within(PAGE_TIMEOUT, self.api.list(&params)).await?;
            for object in &page.items {
                self.cache.add_listed(&mut listed, object);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.cache.finish_list(listed);
                return Ok(page.metadata.resource_version.unwrap_or_default());
            }
        }
    }
}

#[cfg(test)]
mod tests;
