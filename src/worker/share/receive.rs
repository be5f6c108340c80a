//! Takes an image's layers from the peers that the manager names, and writes them into the runtime's content store.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{Request, header};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tonic::{Code, Status};

use super::state::{Interest, STALL, Shared, State};
use crate::https;
use crate::protocol::{BLOBS_PATH, Feed, Layer, Peer, size};
use crate::worker::containerd::{Lease, Writer};
use crate::worker::say;

/// Every worker takes an image's layers in order, so none waits for a peer that waits for it in turn.
const LAYERS_AT_ONCE: usize = 4;
const CHUNK_BYTES: usize = 512 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// Receives the layers of one image.
pub struct Receiver<'a> {
    pub shared: &'a Shared,
    pub connector: &'a TlsConnector,
    pub lease: &'a Lease<'a>,
    pub layers: &'a [Interest],
}

/// Why a transfer ended early.
enum Break {
    Peer(https::Error),
    Runtime(Status),
}

/// What is to be done about one layer.
enum Next {
    Stop,
    /// Free what has come from peers, since the runtime downloads the layer.
    Discard,
    Ask(Peer),
}

impl Receiver<'_> {
    /// Returns once every layer is held, wherever it came from.
    pub async fn run(&self) {
        futures::future::join_all(self.layers.iter().map(|interest| self.receive(interest))).await;
    }

    async fn receive(&self, interest: &Interest) {
        let layer = &interest.layer;
        let Some(turn) = self.shared.read(|state| Some(state.blobs.get(&layer.digest)?.receiver.clone())) else {
            return;
        };
        let (_turn, mut writer) = (turn.lock().await, None::<Writer>);
        loop {
            let next = self.shared.until(|state| self.next(state, layer, writer.is_some())).await;
            let Next::Ask(peer) = next else {
                if let Some(writer) = writer.take() {
                    writer.abort().await;
                }
                match next {
                    // The lease of another image may be all that holds it.
                    Next::Stop => return drop(self.lease.add(&layer.digest).await),
                    _ => continue,
                }
            };
            if let Err(status) = self.attempt(interest, peer, &mut writer).await {
                writer = None;
                self.shared
                    .announce(|state| state.fail(format!("cannot store {}: {}", layer.digest, status.message())));
            }
        }
    }

    fn next(&self, state: &State, layer: &Layer, has_begun: bool) -> Option<Next> {
        let comes_from_peer = |other: &&Interest| state.feed(&other.layer).and_then(Feed::peer).is_some();
        let mut first_few = self.layers.iter().filter(comes_from_peer).take(LAYERS_AT_ONCE);
        match state.feed(layer) {
            _ if state.is_held(layer) => Some(Next::Stop),
            Some(Feed::Registry) if has_begun => Some(Next::Discard),
            feed => feed?.peer().filter(|_| first_few.any(|other| other.layer.digest == layer.digest)).map(Next::Ask),
        }
    }

    /// Takes as much as it can from one peer. What has arrived stays in `open`, for the next peer to continue.
    async fn attempt(&self, interest: &Interest, peer: Peer, open: &mut Option<Writer>) -> Result<(), Status> {
        let layer = &interest.layer;
        let writer = match open.take() {
            Some(writer) => Some(writer),
            None => self.lease.writer(layer).await?,
        };
        let Some(mut writer) = writer else {
            interest.mark_held();
            return Ok(());
        };
        let is_all_checked = writer.offset() == 0 && self.is_from_holder(layer);
        let replaced = self.shared.until(|state| (state.feed(layer).and_then(Feed::peer) != Some(peer)).then_some(()));
        let outcome = tokio::select! {
            outcome = self.transfer(layer, peer, &mut writer) => outcome,
            () = replaced => Ok(()),
        };
        match outcome {
            Err(Break::Runtime(status)) => return Err(status),
            Err(Break::Peer(error)) => self.shared.announce(|state| state.avoid(peer, error.to_string())),
            Ok(()) => {}
        }
        if writer.offset() < layer.size {
            *open = Some(writer);
            return Ok(());
        }
        match writer.commit().await {
            Ok(()) => self.accept(interest, peer),
            Err(status) if status.code() == Code::FailedPrecondition => self.reject(layer, peer, is_all_checked),
            Err(status) => return Err(status),
        }
        Ok(())
    }

    fn accept(&self, interest: &Interest, peer: Peer) {
        say(&format!("Received {} {} from {peer}", interest.layer.digest, size(interest.layer.size)));
        self.shared.note(|state| {
            state.bytes_from_peers += interest.layer.size;
            (state.failures, state.problem) = (0, None);
        });
        interest.mark_held();
    }

    /// A relay passes on what it gets, so only a peer that claimed to hold the layer is to blame.
    fn reject(&self, layer: &Layer, peer: Peer, is_to_blame: bool) {
        self.shared.announce(|state| {
            let mut is_second_try = false;
            state.change_blob(layer, |blob| {
                is_second_try = blob.needs_holder;
                (blob.needs_holder, blob.feed, blob.received) = (true, Some(Feed::Wait), 0);
            });
            let problem = format!("the layer {} from the worker at {peer} does not match its digest", layer.digest);
            // One bad peer spoils many layers at once, and that is no reason to give up on the others.
            let counts = if is_to_blame { state.report.corrupt.insert(peer) } else { is_second_try };
            if counts { state.fail(problem) } else { say(&problem) }
        });
    }

    fn is_from_holder(&self, layer: &Layer) -> bool {
        matches!(self.shared.read(|state| state.feed(layer)), Some(Feed::Holder(_)))
    }

    async fn transfer(&self, layer: &Layer, peer: Peer, writer: &mut Writer) -> Result<(), Break> {
        if writer.offset() >= layer.size {
            return Ok(());
        }
        let range = format!("bytes={}-", writer.offset());
        let request = Request::get(format!("{BLOBS_PATH}{}", layer.digest)).header(header::RANGE, range);
        let response =
            https::send(self.connector, peer, request, Bytes::new(), CONNECT_TIMEOUT).await.map_err(Break::Peer)?;
        if response.status() != http::StatusCode::PARTIAL_CONTENT {
            return Err(Break::Peer(format!("it answered {}", response.status()).into()));
        }
        let (mut body, mut chunk) = (response.into_body(), BytesMut::new());
        while writer.offset() < layer.size {
            // A relay may be waiting for the registry. The manager names another peer if that has stalled.
            let was_holder = self.is_from_holder(layer);
            let frame = match timeout(STALL, body.frame()).await {
                Ok(Some(frame)) => frame.map_err(|error| Break::Peer(error.into()))?,
                Ok(None) => return Err(Break::Peer("it ended the layer early".into())),
                Err(_) if was_holder => return Err(Break::Peer(format!("it sent nothing for {STALL:?}").into())),
                Err(_) => continue,
            };
            let Ok(data) = frame.into_data() else { continue };
            chunk.reserve(CHUNK_BYTES.saturating_sub(chunk.len()));
            chunk.extend_from_slice(&data);
            self.shared.note(|state| state.last_received = Instant::now());
            let left = layer.size - writer.offset();
            if chunk.len() as u64 >= left.min(CHUNK_BYTES as u64) {
                chunk.truncate(usize::try_from(left).unwrap_or(usize::MAX));
                self.store(layer, writer, std::mem::take(&mut chunk).freeze()).await.map_err(Break::Runtime)?;
            }
        }
        Ok(())
    }

    /// Writes a chunk, and passes it on to the peers that wait for it.
    async fn store(&self, layer: &Layer, writer: &mut Writer, chunk: Bytes) -> Result<(), Status> {
        let (start, mut readers) = (writer.offset(), Vec::new());
        writer.write(chunk.clone()).await?;
        self.shared.note(|state| {
            state.change_blob(layer, |blob| {
                (blob.received, readers) = (writer.offset(), std::mem::take(&mut blob.readers))
            });
        });
        let readers = futures::future::join_all(readers.into_iter().map(|reader| reader.offer(start, &chunk))).await;
        self.shared.note(|state| {
            state.change_blob(layer, |blob| {
                // Nothing would wake a reader of a layer that is whole.
                blob.readers.extend(readers.into_iter().flatten().filter(|_| !blob.is_held));
            })
        });
        Ok(())
    }
}
