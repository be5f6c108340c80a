//! Where running workers report to the leading manager, and learn whom to take layers from.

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
use crate::https::{self, Identity};
use crate::protocol::{Answer, MANAGER_PORT, ManagerEndpoint, REPORTS_PATH, Report};
use crate::share::Reporter;

const CONNECTIONS: usize = 256;
const LARGEST_REPORT: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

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
    let report = serde_json::from_slice(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
    // The job may have changed while the body was read.
    let answer = answer(&context, &*job()?, &report).ok_or(StatusCode::NOT_FOUND)?;
    serde_json::to_vec(&answer).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

/// `None` unless the report is from a pod of the job that is still running.
fn answer(context: &Context, job: &ImageJob, report: &Report) -> Option<Answer> {
    let pod = context.pods.get(&format!("{}/{}", context.eraser.settings().namespace, report.pod));
    let pod = pod.filter(|pod| pod.metadata.is_owned_by(&job.metadata) && pod.is_live())?;
    let node = context.nodes.get(&pod.node)?;
    let reporter = Reporter::new(&pod.metadata.uid, &node, job.status.as_ref()?)?;
    let (answer, has_news) =
        context.workers.of(job, |workers| (workers.answer(report, &reporter, Timestamp::now()), workers.take_news()));
    if has_news {
        context.announce(&Change::WorkerReport(&job.metadata.name));
    }
    Some(answer)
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
