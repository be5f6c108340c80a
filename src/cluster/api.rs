//! Reads and writes, each under a deadline.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use http::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::Refusals;
use super::cache::Sink;
use crate::api::{Kind, Target, strip_nulls};
use crate::limits::Slots;

pub(super) const FIELD_MANAGER: &str = "stowage";
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long past the end of the mandate a write may still be in flight.
pub(super) const WRITE_GRACE: Duration = Duration::from_secs(4);
const LOG_LIMIT: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Refused { code: u16, message: String },
    #[error("no answer from the API server: {0}")]
    Unanswered(String),
    #[error("unreadable answer: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("this manager's lease has run out")]
    NotLeader,
}

impl Error {
    pub fn is(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }

    /// Whether the API server may still carry out the request that failed in this way.
    fn may_still_land(&self) -> bool {
        matches!(self, Self::Unanswered(_) | Self::Refused { code: 500.., .. })
    }
}

/// Which objects of a kind to list or watch. Empty means all.
#[derive(Clone, Debug, Default)]
pub struct Query {
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

pub struct Api {
    pub(super) client: kube::Client,
    pub(super) sinks: RefCell<Vec<(&'static str, Rc<dyn Sink>)>>,
    /// Until when this process may begin a write. Without leader election there is no limit.
    pub(super) write_deadline: Cell<Option<Instant>>,
    /// Has a receiver for each write that the API server may still be working on.
    writes_in_flight: watch::Sender<()>,
    pub refusals: RefCell<Refusals>,
    pub slots: RefCell<Slots>,
}

impl Api {
    pub async fn connect() -> Result<Self, String> {
        let mut config = kube::Config::infer().await.map_err(|error| error.to_string())?;
        // The queue retries, with a fresh view; the client would repeat a stale request for minutes.
        config.default_retry = false;
        let client = kube::Client::try_from(config).map_err(|error| error.to_string())?;
        Ok(Self::new(client))
    }

    pub(super) fn new(client: kube::Client) -> Self {
        Self {
            client,
            sinks: RefCell::default(),
            write_deadline: Cell::default(),
            writes_in_flight: watch::Sender::new(()),
            refusals: RefCell::default(),
            slots: RefCell::default(),
        }
    }

    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Error> {
        match self.send(Method::GET, path, "", Vec::new()).await {
            Err(error) if error.is(404) => Ok(None),
            reply => Ok(Some(serde_json::from_str(&reply?)?)),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, kind: Kind, namespace: &str, name: &str) -> Result<Option<T>, Error> {
        self.read(&format!("{}/{name}", kind.path(namespace))).await
    }

    pub async fn list<T: DeserializeOwned>(&self, kind: Kind, query: &Query) -> Result<Vec<T>, Error> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Vec<T>,
        }
        let params = kube::api::ListParams::default().labels(&query.labels).fields(&query.fields);
        let request = kube::core::Request::new(kind.path(&query.namespace)).list(&params);
        let path = request.map_err(|error| Error::Unanswered(error.to_string()))?.uri().to_string();
        Ok(serde_json::from_str::<List<T>>(&self.send(Method::GET, &path, "", Vec::new()).await?)?.items)
    }

    pub async fn log(&self, namespace: &str, pod: &str, container: &str) -> Result<String, Error> {
        let path = format!("{}/{pod}/log?container={container}&limitBytes={LOG_LIMIT}", Kind::POD.path(namespace));
        self.send(Method::GET, &path, "", Vec::new()).await
    }

    pub async fn apply_status(&self, target: &Target, status: &impl Serialize) -> Result<(), Error> {
        let body = json!({
            "apiVersion": target.kind.api_version,
            "kind": target.kind.name,
            "metadata": {"name": target.name, "uid": target.uid, "resourceVersion": target.resource_version},
            "status": status,
        });
        let path = format!("{}/status?fieldManager={FIELD_MANAGER}&force=true", path_of(target));
        self.write(target.kind, Method::PATCH, &path, "application/apply-patch+yaml", body).await.map(drop)
    }

    /// Returns the object as it was stored.
    pub async fn create(&self, kind: Kind, manifest: Value) -> Result<String, Error> {
        let namespace = manifest["metadata"]["namespace"].as_str().unwrap_or_default();
        let path = format!("{}?fieldManager={FIELD_MANAGER}", kind.path(namespace));
        self.write(kind, Method::POST, &path, "application/json", manifest).await
    }

    /// Asks the API server whether this process may do something.
    pub async fn may(&self, verb: &str, kind: Kind) -> Result<bool, Error> {
        let review = Kind::new("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews");
        let attributes = json!({"verb": verb, "group": kind.group_and_version().0, "resource": kind.plural});
        let body = json!({"spec": {"resourceAttributes": attributes}}).to_string();
        let reply = self.send(Method::POST, &review.path(""), "application/json", body.into()).await?;
        Ok(serde_json::from_str::<Value>(&reply)?["status"]["allowed"] == true)
    }

    /// The reply goes into the cache at once, so that the next pass never plans from before this write.
    pub(super) async fn write(
        &self,
        kind: Kind,
        method: Method,
        path: &str,
        content_type: &str,
        mut body: Value,
    ) -> Result<String, Error> {
        strip_nulls(&mut body);
        let sink =
            self.sinks.borrow().iter().find(|sink| sink.0 == kind.plural).map(|sink| (sink.1.epoch(), sink.1.clone()));
        let reply = self.send_as_leader(method, path, content_type, body.to_string().into()).await?;
        if let Some((epoch, sink)) = sink {
            sink.absorb(epoch, &reply);
        }
        Ok(reply)
    }

    /// Sends a write that is over before another replica can lead.
    async fn send_as_leader(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Result<String, Error> {
        let now = Instant::now();
        let limit = match self.write_deadline.get() {
            Some(until) if now >= until => return Err(Error::NotLeader),
            Some(until) => TIMEOUT.min(until - now + WRITE_GRACE),
            None => TIMEOUT,
        };
        // The API server gets the deadline too, since a frozen or cut-off process cannot cancel its requests.
        let separator = if path.contains('?') { '&' } else { '?' };
        let request =
            request(method, &format!("{path}{separator}timeout={}ms", limit.as_millis()), content_type, body)?;

        // A task of its own sees the write through, even if its controller is stopped meanwhile.
        let (client, in_flight) = (self.client.clone(), self.writes_in_flight.subscribe());
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(async move {
            let reply = exchange(&client, request, limit).await;
            let may_still_land = reply.as_ref().is_err_and(Error::may_still_land);
            let _ = sender.send(reply);
            if may_still_land {
                sleep_until(now + limit).await;
            }
            drop(in_flight);
        });
        receiver.await.map_err(|error| Error::Unanswered(error.to_string()))?
    }

    /// Returns once every write has been answered, or has passed its deadline.
    pub(super) async fn writes_ended(&self) {
        self.writes_in_flight.closed().await;
    }

    pub(super) async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Result<String, Error> {
        exchange(&self.client, request(method, path, content_type, body)?, TIMEOUT).await
    }
}

fn request(method: Method, path: &str, content_type: &str, body: Vec<u8>) -> Result<http::Request<Vec<u8>>, Error> {
    let request = http::Request::builder().method(method).uri(path).header(http::header::CONTENT_TYPE, content_type);
    request.body(body).map_err(|error| Error::Unanswered(error.to_string()))
}

async fn exchange(client: &kube::Client, request: http::Request<Vec<u8>>, limit: Duration) -> Result<String, Error> {
    match timeout(limit, client.request_text(request)).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) => Err(Error::Refused { code: status.code, message: status.message }),
        Ok(Err(error)) => Err(Error::Unanswered(error.to_string())),
        Err(_) => Err(Error::Unanswered(format!("waited {} s", limit.as_secs()))),
    }
}

pub(super) fn path_of(target: &Target) -> String {
    format!("{}/{}", target.kind.path(&target.namespace), target.name)
}
