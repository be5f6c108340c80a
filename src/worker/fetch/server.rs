//! Serves the layers of this job's images to its other workers, as they arrive. TLS has already checked the job's key.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::Response;
use axum::routing::get;
use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use tonic::Status;

use super::scheduler::Access;
use super::state::Shared;
use crate::protocol::BLOBS_PATH;
use crate::worker::store::{Reader, Store};

/// Nothing announces that a download has grown. The pause between looks doubles while it does not.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(80);

pub fn router<S: Store>(shared: Shared, store: S) -> Router {
    Router::new().route(&format!("{BLOBS_PATH}{{digest}}"), get(blob::<S>)).with_state((shared, store))
}

/// Answers at once, and sends the bytes when it has them. Of ranges, it knows the form `bytes=N-`.
async fn blob<S: Store>(
    State((shared, store)): State<(Shared, S)>,
    Path(digest): Path<String>,
    headers: HeaderMap,
) -> Result<Response, StatusCode> {
    let status = shared.read(|state, _| state.scheduler.status(&digest));
    let size = status.filter(|status| status.access != Access::Denied).ok_or(StatusCode::NOT_FOUND)?.size;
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
    let transfer = Transfer { shared, reader: store.reader(&digest), digest, size, offset };
    let body = Body::from_stream(futures::stream::try_unfold(transfer, Transfer::next));
    response.header(header::CONTENT_LENGTH, size - offset).body(body).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

/// One response's body.
struct Transfer<R> {
    shared: Shared,
    reader: R,
    digest: String,
    size: u64,
    offset: u64,
}

impl<R: Reader> Transfer<R> {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, Status> {
        let mut pause = SHORTEST_PAUSE;
        while self.offset < self.size {
            let status = self.shared.read(|state, _| state.scheduler.status(&self.digest));
            let status = status.filter(|status| status.access != Access::Denied);
            let status = status.ok_or_else(|| Status::not_found("this worker has given the layer up"))?;
            if status.access == Access::Granted {
                let mut chunk = self.reader.read(self.offset, status.is_held).await?;
                chunk.truncate(usize::try_from(self.size - self.offset).unwrap_or(usize::MAX));
                if !chunk.is_empty() {
                    self.offset += chunk.len() as u64;
                    self.shared.change_quietly(|state, now| state.last_served = Some(now));
                    return Ok(Some((chunk, self)));
                }
                if status.is_held {
                    return Err(Status::data_loss("the blob is too short"));
                }
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        Ok(None)
    }
}
