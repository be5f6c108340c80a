//! Carries out the scheduler's steps for one layer: claims it, takes it from a peer, and commits it.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{Request, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;
use tonic::{Code, Status};

use super::scheduler::{Access, Step};
use super::state::Shared;
use crate::https;
use crate::protocol::{BLOBS_PATH, Layer, Peer, size};
use crate::worker::log::say;
use crate::worker::store::{Claim, Store, Writer};

/// Bytes are written once there are this many, or once the first have waited this long.
const CHUNK_BYTES: usize = 256 << 10;
const CHUNK_WAIT: Duration = Duration::from_millis(10);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The manager names another peer within this, if the first has gone.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A pull that has just been cancelled takes a moment to let go of its downloads.
const FIRST_BUSY_PAUSE: Duration = Duration::from_millis(10);

/// Receives one layer of one image.
pub struct Receiver<'a, S: Store> {
    pub store: &'a S,
    pub shared: &'a Shared,
    pub connector: &'a TlsConnector,
    pub lease: &'a str,
    pub image: usize,
    /// The image's repository.
    pub source: &'a str,
    pub layer: &'a Layer,
}

/// A claim that the scheduler knows of for as long as it lasts.
struct OpenClaim<'a, W> {
    writer: W,
    /// Whether all that the download holds has come from this job's workers.
    is_own: bool,
    _note: ClaimNote<'a>,
}

struct ClaimNote<'a> {
    shared: &'a Shared,
    digest: &'a str,
}

impl Drop for ClaimNote<'_> {
    fn drop(&mut self) {
        self.shared.change(|state, _| state.scheduler.set_claimed(self.digest, false));
    }
}

/// Why a transfer ended early.
enum Failure {
    Peer(https::Error),
    /// The peer no longer wants the layer, as when it has made the snapshot from another form of it.
    Withdrawn,
    Store(Status),
}

impl<'a, S: Store> Receiver<'a, S> {
    /// Returns once the layer is held, wherever it came from, or is no longer wanted.
    pub async fn run(&self) {
        let digest = &self.layer.digest;
        let mut claim = None;
        loop {
            let step = self.shared.read(|state, now| state.scheduler.step(self.image, digest, now));
            if step == Step::Done {
                if claim.take().is_some() {
                    self.store.discard(self.layer).await;
                }
                return;
            }
            let has_changed =
                self.shared.until_true(|state, now| state.scheduler.step(self.image, digest, now) != step);
            let outcome = tokio::select! {
                outcome = self.take(step, &mut claim) => outcome,
                () = has_changed => continue,
            };
            // Neither of these may be cancelled half way.
            match (outcome, step) {
                (Ok(()), Step::Receive(peer)) if let Some(claim) = claim.take() => self.commit(claim, peer).await,
                (Ok(()), _) => {}
                (Err(status), _) => {
                    claim = None;
                    self.write_failed(&status).await;
                }
            }
        }
    }

    /// Returns once all of the layer has been written, or the node turns out to have it.
    async fn take(&self, step: Step, claim: &mut Option<OpenClaim<'a, S::Writer>>) -> Result<(), Status> {
        if !matches!(step, Step::Claim | Step::Receive(_)) {
            *claim = None;
            return std::future::pending().await;
        }
        if claim.is_none() {
            *claim = self.claim().await?;
        }
        let (Some(claim), Step::Receive(peer)) = (claim, step) else { return std::future::pending().await };
        loop {
            match self.transfer(claim, peer).await {
                Ok(()) => return Ok(()),
                Err(Failure::Store(status)) => return Err(status),
                Err(Failure::Withdrawn) => {
                    self.shared
                        .change_and_report(|state, now| state.scheduler.withdrawn(&self.layer.digest, peer, now));
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
                Err(Failure::Peer(error)) => {
                    say(&format!("A request to the worker at {peer} has failed: {error}"));
                    let (digest, cause) = (&self.layer.digest, error.to_string());
                    self.shared.change_and_report(|state, _| state.scheduler.request_failed(digest, peer, &cause));
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    /// `None` if the node has the layer. The next look at the store then finds it.
    async fn claim(&self) -> Result<Option<OpenClaim<'a, S::Writer>>, Status> {
        let digest = self.layer.digest.as_str();
        let mut pause = FIRST_BUSY_PAUSE;
        loop {
            match self.store.claim(self.lease, self.layer).await? {
                Claim::Held => return Ok(None),
                Claim::Busy => sleep(pause).await,
                Claim::Open(writer) => {
                    self.shared.change(|state, _| state.scheduler.set_claimed(digest, true));
                    let _note = ClaimNote { shared: self.shared, digest };
                    return Ok(Some(OpenClaim { writer, is_own: false, _note }));
                }
            }
            pause = PAUSE_AFTER_FAILURE.min(2 * pause);
        }
    }

    /// What has arrived stays in the claim, for the next peer to continue.
    async fn transfer(&self, claim: &mut OpenClaim<'_, S::Writer>, peer: Peer) -> Result<(), Failure> {
        let Layer { digest, size, .. } = self.layer;
        if !claim.is_own {
            // Bytes of another writer would make it uncertain whom to blame, and whether they may be passed on.
            claim.writer.truncate().await.map_err(Failure::Store)?;
            claim.is_own = true;
            self.shared.change_quietly(|state, _| state.scheduler.set_access(digest, Access::Granted));
        }
        let writer = &mut claim.writer;
        if writer.offset() >= *size {
            return Ok(());
        }
        self.shared.change_quietly(|state, now| state.scheduler.requesting(digest, peer, writer.offset(), now));
        let request =
            Request::get(format!("{BLOBS_PATH}{digest}")).header(header::RANGE, format!("bytes={}-", writer.offset()));
        let response = https::send(self.connector, peer, request, Bytes::new(), CONNECT_TIMEOUT);
        let response = response.await.map_err(Failure::Peer)?;
        match response.status() {
            StatusCode::PARTIAL_CONTENT => {}
            StatusCode::NOT_FOUND => return Err(Failure::Withdrawn),
            status => return Err(Failure::Peer(format!("it answered {status}").into())),
        }
        let mut body = response.into_body();
        while writer.offset() < *size {
            let chunk = next_chunk(&mut body, size - writer.offset()).await.map_err(Failure::Peer)?;
            self.shared.change_quietly(|state, now| state.scheduler.writing(digest, now));
            writer.write(chunk).await.map_err(Failure::Store)?;
            self.shared.change_quietly(|state, now| state.scheduler.written(digest, writer.offset(), now));
        }
        Ok(())
    }

    async fn commit(&self, claim: OpenClaim<'_, S::Writer>, peer: Peer) {
        let digest = &self.layer.digest;
        match claim.writer.commit(self.source).await {
            Ok(()) => {
                say(&format!("Received {digest} {} from {peer}", size(self.layer.size)));
                self.shared.change(|state, now| state.scheduler.accepted(digest, now));
            }
            Err(status) => {
                // The next pull would resume a bad download.
                self.store.discard(self.layer).await;
                if status.code() != Code::FailedPrecondition {
                    return self.write_failed(&status).await;
                }
                say(&format!("The layer {digest} from the worker at {peer} does not match its digest"));
                self.shared.change_and_report(|state, _| state.scheduler.rejected(digest));
            }
        }
    }

    async fn write_failed(&self, status: &Status) {
        say(&format!("cannot store {}: {}", self.layer.digest, status.message()));
        self.shared.change(|state, _| state.scheduler.write_failed(&self.layer.digest, status.message()));
        sleep(PAUSE_AFTER_FAILURE).await;
    }
}

/// Gathers the small pieces in which a body arrives, up to `left` bytes.
async fn next_chunk(body: &mut Incoming, left: u64) -> Result<Bytes, https::Error> {
    let left = usize::try_from(left).unwrap_or(usize::MAX);
    let mut next_piece = async || {
        let frame = body.frame().await.ok_or("it ended the layer early")??;
        Ok::<_, https::Error>(frame.into_data().unwrap_or_default())
    };
    let mut first = next_piece().await?;
    if first.len() >= left.min(CHUNK_BYTES / 2) {
        first.truncate(left);
        return Ok(first);
    }
    let deadline = Instant::now() + CHUNK_WAIT;
    let mut chunk = BytesMut::with_capacity(CHUNK_BYTES);
    chunk.extend_from_slice(&first);
    while chunk.len() < left.min(CHUNK_BYTES - (16 << 10))
        && let Ok(piece) = timeout_at(deadline, next_piece()).await
    {
        chunk.extend_from_slice(&piece?);
    }
    chunk.truncate(left);
    Ok(chunk.freeze())
}
