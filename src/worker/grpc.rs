//! What all calls to the runtime have in common.

use std::time::Duration;

use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Response, Status};

const CALL_TIMEOUT: Duration = Duration::from_secs(120);

/// Waits for a reply, but not for ever.
pub async fn call<T>(request: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    within(CALL_TIMEOUT, request).await
}

pub async fn within<T>(
    limit: Duration,
    request: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    let late = |_| Status::deadline_exceeded(format!("the runtime took over {} s to answer", limit.as_secs()));
    tokio::time::timeout(limit, request).await.map_err(late)?.map(Response::into_inner)
}

/// Turns the error `NotFound` into `None`.
pub fn found<T>(reply: Result<T, Status>) -> Result<Option<T>, Status> {
    unless(Code::NotFound, reply)
}

/// Turns the error `code` into `None`.
pub fn unless<T>(code: Code, reply: Result<T, Status>) -> Result<Option<T>, Status> {
    match reply {
        Err(status) if status.code() == code => Ok(None),
        reply => reply.map(Some),
    }
}

/// A request to one of containerd's own services. Kubernetes' images are in one of its namespaces.
pub fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    request
}

/// Such a request, whose work the lease of this ID will hold.
pub fn leased<T>(lease: &str, message: T) -> Request<T> {
    let mut request = request(message);
    if let Ok(id) = lease.parse() {
        request.metadata_mut().insert("containerd-lease", id);
    }
    request
}
