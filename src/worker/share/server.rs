//! Serves the layers of this job's images to its other workers. TLS has already checked the job's key.

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::Response;
use axum::routing::get;
use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tonic::Status;

use super::relay::Reader;
use super::state::Shared;
use crate::protocol::BLOBS_PATH;
use crate::worker::containerd::Content;

const READ_BYTES: u64 = 1 << 20;

#[derive(Clone)]
struct Server {
    shared: Shared,
    content: Content,
}

pub fn router(shared: Shared, content: Content) -> Router {
    Router::new().route(&format!("{BLOBS_PATH}{{digest}}"), get(blob)).with_state(Server { shared, content })
}

/// Answers at once, and sends the bytes when it has them. Of ranges, it knows the form `bytes=N-`.
async fn blob(
    State(server): State<Server>,
    Path(digest): Path<String>,
    headers: HeaderMap,
) -> Result<Response, StatusCode> {
    let size = server.shared.read(|state| Some(state.blobs.get(&digest)?.size)).ok_or(StatusCode::NOT_FOUND)?;
    let range = headers.get(header::RANGE).and_then(|range| range.to_str().ok());
    let start = range.and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse::<u64>().ok());
    let response = match start {
        None => Response::builder(),
        Some(start) if start >= size => return Err(StatusCode::RANGE_NOT_SATISFIABLE),
        Some(start) => Response::builder()
            .status(StatusCode::PARTIAL_CONTENT)
            .header(header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", size - 1)),
    };
    let offset = start.unwrap_or(0);
    let (reader, relayed) = Reader::new(offset);
    server.shared.note(|state| {
        if let Some(blob) = state.blobs.get_mut(&digest).filter(|blob| !blob.is_held) {
            blob.readers.retain(|reader| !reader.has_gone());
            blob.readers.push(reader);
        }
    });
    let chunks = futures::stream::try_unfold(Transfer { server, digest, size, offset, relayed }, Transfer::next);
    let response = response.header(header::CONTENT_LENGTH, size - offset).body(Body::from_stream(chunks));
    response.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

/// One response's body.
struct Transfer {
    server: Server,
    digest: String,
    size: u64,
    offset: u64,
    relayed: mpsc::Receiver<Bytes>,
}

impl Transfer {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, Status> {
        if self.offset >= self.size {
            return Ok(None);
        }
        let chunk = match self.relayed.recv().await {
            Some(chunk) => chunk,
            None => self.read_when_held().await?,
        };
        self.offset += chunk.len() as u64;
        self.server.shared.note(|state| state.last_served = Some(Instant::now()));
        Ok(Some((chunk, self)))
    }

    async fn read_when_held(&self) -> Result<Bytes, Status> {
        let outcome = self.server.shared.until(|state| match state.blobs.get(&self.digest) {
            Some(blob) => blob.is_held.then_some(Ok(())),
            None => Some(Err(Status::not_found("this worker has given the layer up"))),
        });
        outcome.await?;
        let chunk =
            self.server.content.read(&self.digest, self.offset, READ_BYTES.min(self.size - self.offset)).await?;
        if chunk.is_empty() { Err(Status::data_loss("the blob is too short")) } else { Ok(chunk) }
    }
}
