//! The connection to the API server. Every request goes through `kube::Api`, under a deadline.
//!
//! Reads use the typed `kube::Api<K>`. Writes send typed objects too, but take the reply as a [`RawObject`], which a
//! cache then decodes straight into its own small type.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions};
use kube::client::Body;
use kube::core::TypeMeta;
use kube::{Api, Resource};
use parking_lot::{Mutex, RwLock};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::error::Error;
use super::raw::RawObject;
use super::refusals::Refusals;
use crate::api::{Kind, Target, strip_nulls};
use crate::limits::Slots;

pub(super) const FIELD_MANAGER: &str = "stowage";
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long past the [`WriteDeadline`] a write may still be in flight.
pub(super) const WRITE_GRACE: Duration = Duration::from_secs(4);

/// Waits for a request of kube's, which would otherwise wait for an answer without limit.
pub async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    within(TIMEOUT, request).await
}

pub(super) async fn within<T>(limit: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let no_answer = |_| Error::Unanswered(format!("waited {} s", limit.as_secs()));
    Ok(timeout(limit, request).await.map_err(no_answer)??)
}

/// A cache that takes in the replies to this process's writes, so that no reconcile plans from before its own write.
pub(super) trait WriteThrough: Send + Sync {
    /// A number that changes whenever the cache lists anew.
    fn list_generation(&self) -> u64;
    fn absorb(&self, list_generation: u64, reply: &RawObject);
}

/// Until when this process may begin a write. Without leader election there is no such time.
#[derive(Default)]
pub(super) struct WriteDeadline(Mutex<Option<Instant>>);

impl WriteDeadline {
    pub fn get(&self) -> Option<Instant> {
        *self.0.lock()
    }

    pub fn set(&self, deadline: Instant) {
        *self.0.lock() = Some(deadline);
    }

    /// How long a write that begins now may take, or `None` if none may begin.
    fn time_for_a_write(&self) -> Option<Duration> {
        let Some(deadline) = self.get() else { return Some(TIMEOUT) };
        let left = deadline.checked_duration_since(Instant::now())?;
        Some(TIMEOUT.min(left + WRITE_GRACE))
    }
}

/// The manager's client, with what it remembers of the objects that it has tried to create.
pub struct ApiClient {
    client: kube::Client,
    /// The same client, which also tells the API server when to give up each request.
    writer: kube::Client,
    /// By the resource's plural name.
    pub(super) caches: RwLock<HashMap<&'static str, Arc<dyn WriteThrough>>>,
    pub(super) write_deadline: Arc<WriteDeadline>,
    /// Has a receiver for each write that the API server may still be working on.
    writes_in_flight: watch::Sender<()>,
    pub refusals: RwLock<Refusals>,
    pub slots: RwLock<Slots>,
}

impl ApiClient {
    pub async fn connect() -> Result<Self, String> {
        let mut config = kube::Config::infer().await.map_err(|error| error.to_string())?;
        // A failed reconcile runs again with a fresh view. The client would repeat a stale request for minutes.
        config.default_retry = false;
        Ok(Self::new(kube::Client::try_from(config).map_err(|error| error.to_string())?))
    }

    pub fn new(client: kube::Client) -> Self {
        let write_deadline = Arc::<WriteDeadline>::default();
        let (inner, deadline) = (client.clone(), write_deadline.clone());
        // A process that is frozen or cut off cannot cancel its requests, and kube's parameters for writes have no timeout.
        let send_with_timeout = move |mut request: http::Request<Body>| {
            let (inner, limit) = (inner.clone(), deadline.time_for_a_write());
            async move {
                let limit = limit.ok_or(Error::NotLeader)?;
                *request.uri_mut() = format!("{}&timeout={}ms", request.uri(), limit.as_millis()).parse()?;
                Ok::<_, tower::BoxError>(inner.send(request).await?)
            }
        };
        Self {
            writer: kube::Client::new(tower::service_fn(send_with_timeout), client.default_namespace()),
            client,
            caches: RwLock::default(),
            write_deadline,
            writes_in_flight: watch::Sender::new(()),
            refusals: RwLock::default(),
            slots: RwLock::default(),
        }
    }

    pub fn client(&self) -> &kube::Client {
        &self.client
    }

    /// For reads of a cluster-scoped kind. Pass each call to [`with_timeout`].
    pub fn cluster_scoped<K: Resource<DynamicType = (), Scope = ClusterResourceScope>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// For reads in one namespace. Pass each call to [`with_timeout`].
    pub fn namespaced<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Reads one object without decoding it.
    pub async fn get_raw(&self, kind: Kind, namespace: &str, name: &str) -> Result<Option<RawObject>, Error> {
        with_timeout(RawObject::api(self.client.clone(), kind, namespace).get_opt(name)).await
    }

    /// Asks the API server whether this process may do something.
    pub async fn may(&self, verb: &str, kind: Kind) -> Result<bool, Error> {
        let attributes = ResourceAttributes {
            verb: Some(verb.to_owned()),
            group: Some(kind.group().to_owned()),
            resource: Some(kind.plural.to_owned()),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let (reviews, review) = (self.cluster_scoped(), SelfSubjectAccessReview { spec, ..Default::default() });
        let answer = with_timeout(reviews.create(&PostParams::default(), &review)).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }

    /// Returns the object as it was stored.
    pub async fn create(&self, kind: Kind, object: &impl Serialize) -> Result<RawObject, Error> {
        let object = RawObject::encode(object)?;
        let namespace = object.meta().namespace.clone().unwrap_or_default();
        let params = PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PostParams::default() };
        self.write(kind, &namespace, |api| async move { api.create(&params, &object).await }).await
    }

    /// Returns the object as admission would have it stored. Nothing is written, so no cache hears of it.
    pub async fn dry_run(&self, kind: Kind, object: &impl Serialize) -> Result<RawObject, Error> {
        let object = RawObject::encode(object)?;
        let api = RawObject::api(self.client.clone(), kind, object.meta().namespace.as_deref().unwrap_or_default());
        with_timeout(api.create(&PostParams { dry_run: true, ..PostParams::default() }, &object)).await
    }

    /// Applies all that Stowage owns of a status. The API server refuses it if the object is not as it was seen.
    pub async fn apply_status(&self, target: &Target, status: &impl Serialize) -> Result<(), Error> {
        #[derive(Serialize)]
        struct StatusPatch<S> {
            #[serde(flatten)]
            types: TypeMeta,
            metadata: ObjectMeta,
            status: S,
        }
        let Target { kind, namespace, name, uid, resource_version } = target.clone();
        let types = TypeMeta { api_version: kind.api_version.to_owned(), kind: kind.name.to_owned() };
        let metadata = ObjectMeta {
            name: Some(name.clone()),
            uid: Some(uid),
            resource_version: Some(resource_version),
            ..ObjectMeta::default()
        };
        let mut body = serde_json::to_value(StatusPatch { types, metadata, status })?;
        strip_nulls(&mut body);
        let (params, patch) = (PatchParams::apply(FIELD_MANAGER).force(), Patch::Apply(body));
        self.write(kind, &namespace, |api| async move { api.patch_status(&name, &params, &patch).await }).await?;
        Ok(())
    }

    pub(super) async fn merge_patch(&self, target: &Target, patch: Value) -> Result<(), Error> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        let (name, patch) = (target.name.clone(), Patch::Merge(patch));
        self.write(target.kind, &target.namespace, |api| async move { api.patch(&name, &params, &patch).await })
            .await?;
        Ok(())
    }

    /// The API server answers with a conflict if the name now belongs to an object of another UID.
    pub(super) async fn delete(&self, target: &Target, grace_period_seconds: Option<u32>) -> Result<(), Error> {
        let uid = Some(target.uid.clone()).filter(|uid| !uid.is_empty());
        let preconditions = uid.map(|uid| Preconditions { uid: Some(uid), resource_version: None });
        let params = DeleteParams { preconditions, grace_period_seconds, ..DeleteParams::background() };
        let name = target.name.clone();
        // An object that is gone at once is answered with a Status, which tells a cache nothing.
        let delete = |api: Api<RawObject>| async move { Ok(api.delete(&name, &params).await?.left_or_default()) };
        self.write(target.kind, &target.namespace, delete).await?;
        Ok(())
    }

    /// Sends a write that is over before another replica can lead, and puts the reply into the kind's cache.
    async fn write<F>(
        &self,
        kind: Kind,
        namespace: &str,
        request: impl FnOnce(Api<RawObject>) -> F,
    ) -> Result<RawObject, Error>
    where
        F: Future<Output = kube::Result<RawObject>> + Send + 'static,
    {
        let limit = self.write_deadline.time_for_a_write().ok_or(Error::NotLeader)?;
        let cache = self.caches.read().get(kind.plural).map(|cache| (cache.clone(), cache.list_generation()));
        let request = request(RawObject::api(self.writer.clone(), kind, namespace));

        // A task of its own sees the write through, even if its controller is stopped meanwhile.
        let (in_flight, end) = (self.writes_in_flight.subscribe(), Instant::now() + limit);
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(async move {
            let reply = within(limit, request).await;
            let may_still_land = reply.as_ref().is_err_and(Error::may_still_land);
            let _ = sender.send(reply);
            if may_still_land {
                sleep_until(end).await;
            }
            drop(in_flight);
        });
        let reply = receiver.await.map_err(|error| Error::Unanswered(error.to_string()))??;
        if let Some((cache, list_generation)) = cache {
            cache.absorb(list_generation, &reply);
        }
        Ok(reply)
    }

    /// Returns once every write has been answered, or has passed its deadline.
    pub(super) async fn writes_ended(&self) {
        self.writes_in_flight.closed().await;
    }
}
