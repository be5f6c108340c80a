//! Where running workers report to the leading manager, and learn whom to take layers from.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::routing::post;
use http::{HeaderMap, StatusCode, header};
use jiff::Timestamp;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::api::ImageJob;
use crate::context::{Change, Context};
use crate::controllers::job::names::companion_name;
use crate::https::{self, Identity};
use crate::nodes::Node;
use crate::pods::Pod;
use crate::protocol::{MANAGER_PORT, ManagerEndpoint, REPORTS_PATH, Report};
use crate::share::{Attribution, Reporter};

const CONNECTIONS: usize = 256;
const LARGEST_REPORT: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// A worker waits 5 s for its answer.
const LIST_TIMEOUT: Duration = Duration::from_secs(3);

/// This replica's address, and a key that lasts as long as its process.
pub struct Channel {
    endpoint: ManagerEndpoint,
    acceptor: TlsAcceptor,
}

impl Channel {
    pub fn new(pod_ip: IpAddr) -> Result<Self, https::Error> {
        let (identity, address) = (Identity::generate()?, SocketAddr::new(pod_ip, MANAGER_PORT));
        Ok(Self {
            acceptor: identity.acceptor()?,
            endpoint: ManagerEndpoint { address, certificate: identity.certificate },
        })
    }

    /// What workers are told, as JSON.
    pub fn endpoint(&self) -> String {
        serde_json::json!(self.endpoint).to_string()
    }

    /// If it cannot listen, jobs go on without sharing and progress.
    pub async fn serve(&self, context: Arc<Context>) -> Infallible {
        let router =
            axum::Router::new().route(&format!("{REPORTS_PATH}{{job}}"), post(take_report)).with_state(context);
        match TcpListener::bind(self.endpoint.address).await {
            Ok(listener) => https::serve(listener, self.acceptor.clone(), router, CONNECTIONS).await,
            Err(error) => {
                tracing::error!(%error, address = %self.endpoint.address, "cannot listen for workers' reports");
                std::future::pending().await
            }
        }
    }
}

/// `Gone` tells a worker that its job has ended. The body is read only for one that has shown its job's token.
async fn take_report(
    State(context): State<Arc<Context>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<Vec<u8>, StatusCode> {
    let token = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let token_hash = https::token_hash(token.ok_or(StatusCode::UNAUTHORIZED)?);
    let is_its_job = |job: &Arc<ImageJob>| {
        let progress = job.status.as_ref().and_then(|status| status.progress.as_ref());
        progress.is_some_and(|progress| progress.token_hash.as_ref() == Some(&token_hash))
    };
    let job = || context.jobs.get(&name).filter(is_its_job).ok_or(StatusCode::GONE);
    job()?;
    let body = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, LARGEST_REPORT)).await;
    let body = body.map_err(|_| StatusCode::REQUEST_TIMEOUT)?.map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?;
    let report: Report = serde_json::from_slice(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
    // The job may change during each wait.
    let (pod, node) = sender_of(&report, &*job()?, &context).ok_or(StatusCode::NOT_FOUND)?;
    let pod_uid = &pod.metadata.uid;
    let unattributed = context.workers.lock().unattributed(&report, pod_uid);
    let attributions = attribute(unattributed, &*job()?, &node, &context).await;

    let job = job()?;
    let mut tasks = job.status.iter().flat_map(|status| &status.progress).flat_map(|progress| &progress.tasks);
    let task = tasks.find(|task| task.node == node.name);
    let is_companion = task.and_then(|task| companion_name(&job, task)).is_some_and(|name| name == report.pod);
    let min_bytes = context.eraser.settings().min_shared_bytes;
    let reporter = Reporter { job: &job, pod_uid, node: &node, is_companion, min_bytes, attributions };
    let answer = context.workers.lock().answer(&report, &reporter, Timestamp::now());
    let has_news = context.workers.lock().take_news(&name);
    if has_news {
        context.announce(&Change::WorkerReport(&name));
    }
    serde_json::to_vec(&answer).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

/// `None` unless the report is from a pod of the job that is still running.
fn sender_of(report: &Report, job: &ImageJob, context: &Context) -> Option<(Arc<Pod>, Arc<Node>)> {
    let pod = context.pods.get(&format!("{}/{}", context.eraser.settings().namespace, report.pod));
    let pod = pod.filter(|pod| pod.metadata.is_owned_by(&job.metadata) && pod.is_live())?;
    let node = context.nodes.get(&pod.node)?;
    Some((pod, node))
}

/// The pods are listed after the download has begun, so the one that asked for it is among them.
async fn attribute(images: Vec<usize>, job: &ImageJob, node: &Node, context: &Context) -> BTreeMap<usize, Attribution> {
    let spec = job.effective_spec();
    let images = || images.iter().filter_map(|index| Some((*index, spec.pulling.pull.get(*index)?)));
    let by_jobs = |(index, image)| (index, Attribution::by_jobs(job, image, node, &context.jobs.all()));
    let mut attributions: BTreeMap<_, _> = images().map(by_jobs).collect();
    if attributions.is_empty() {
        return attributions;
    }
    let add_pod = |pod: Pod| {
        images().for_each(|(index, image)| attributions.entry(index).or_default().add_pod(job, image, &pod));
    };
    let listed = tokio::time::timeout(LIST_TIMEOUT, context.api.for_each_pod_on(&node.name, add_pod)).await;
    if !matches!(listed, Ok(Ok(()))) {
        tracing::warn!(node = node.name, "cannot list the node's pods, so other nodes wait until its kubelet is done");
        attributions.values_mut().for_each(|attribution| attribution.is_in_doubt = true);
    }
    attributions
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Meta;
    use crate::pods::MANAGER_ANNOTATION;
    use crate::testing::from_json;

    #[test]
    fn the_pod_cache_keeps_the_longest_endpoint() {
        let endpoint = Channel::new([0xffff; 8].into()).unwrap().endpoint();
        let meta: Meta = from_json(serde_json::json!({"annotations": {MANAGER_ANNOTATION: endpoint}}));
        assert_eq!(meta.annotations.get(MANAGER_ANNOTATION), Some(endpoint.as_str()));
    }
}
