//! A worker's ways to its peers: the port at which it serves, and the client with which it asks.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use tokio::net::TcpListener;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::channel::Channel;
use super::receiver::CONNECT_TIMEOUT;
use super::scheduler::{Access, STALL};
use super::server;
use crate::https;
use crate::protocol::{BLOBS_PATH, Layer, Peer};
use crate::worker::store::{self, Claim, Store, Writer};
use crate::worker::unpack::Unpacker;

const CONNECTIONS: usize = 256;
const BUSY_PAUSE: Duration = Duration::from_millis(100);

/// A worker has one, unless its node cannot share.
pub struct Peers<'a, S> {
    pub store: S,
    pub unpacker: Unpacker<S>,
    pub channel: &'a Channel,
    /// Set once the worker listens.
    connector: OnceCell<Result<TlsConnector, String>>,
    /// A team's worker serves no layer that the node had before this.
    pub(super) since: Cell<Timestamp>,
}

impl<'a, S: Store> Peers<'a, S> {
    pub async fn new(store: S, channel: &'a Channel, unpack_parallelism: usize) -> Self {
        channel.shared.change_quietly(|state, _| state.report.serves_partial = store.serves_partial());
        let unpacker = Unpacker::new(store.clone(), unpack_parallelism).await;
        Self { store, unpacker, channel, connector: OnceCell::new(), since: Cell::new(Timestamp::now()) }
    }

    /// Whether any node could gain from sharing these layers.
    pub fn can_share(&self, layers: &[Layer]) -> bool {
        let terms = &self.channel.terms;
        terms.shares && store::compressed_bytes(layers) >= terms.min_bytes.max(1) && layers.iter().all(Layer::is_plain)
    }

    /// Whether this node would.
    pub async fn is_worth_fetching(&self, layers: &[Layer]) -> bool {
        self.can_share(layers) && store::missing(&self.store, layers).await.is_ok_and(|missing| self.can_share(missing))
    }

    /// A worker is root on its node, so it opens its port only once it has something to share.
    pub(super) async fn listen(&self) -> Result<&TlsConnector, String> {
        let Channel { identity, shared, .. } = self.channel;
        let start = async {
            let listener = TcpListener::bind(shared.read(|state, _| state.report.address)).await?;
            let router = server::router(shared.clone(), self.store.clone());
            tokio::spawn(https::serve(listener, identity.mutual_acceptor()?, router, CONNECTIONS));
            identity.mutual_connector()
        };
        let started =
            self.connector.get_or_init(async || start.await.map_err(|it| format!("cannot serve layers: {it}")));
        started.await.as_ref().map_err(Clone::clone)
    }

    /// Serves blobs that the node has, for the image at this position in the job's list. A lease must hold them.
    pub async fn offer(&self, image: usize, blobs: &[Layer]) -> Result<(), String> {
        self.listen().await?;
        self.channel.shared.change_quietly(|state, now| {
            state.scheduler.set_layers(image, blobs.iter(), now);
            for Layer { digest, .. } in blobs {
                state.scheduler.set_access(digest, Access::Granted);
                state.scheduler.found(digest, now);
            }
        });
        Ok(())
    }

    /// Takes a small blob from one peer, unless the node has it. The store checks its digest.
    pub async fn fetch_whole(&self, peer: Peer, lease: &str, blob: &Layer, source: &str) -> Result<(), https::Error> {
        let mut writer = loop {
            match self.store.claim(lease, blob).await? {
                Claim::Open(writer) => break writer,
                Claim::Held => return Ok(()),
                Claim::Busy => sleep(BUSY_PAUSE).await,
            }
        };
        let request = Request::get(format!("{BLOBS_PATH}{}", blob.digest));
        let response = https::send(self.listen().await?, peer, request, Bytes::new(), CONNECT_TIMEOUT).await?;
        let body = Limited::new(response.into_body(), usize::try_from(blob.size)?).collect();
        let body = timeout(STALL, body).await??.to_bytes();
        writer.truncate().await?;
        writer.write(body).await?;
        let committed = writer.commit(source).await;
        if committed.is_err() {
            self.store.discard(blob).await;
        }
        Ok(committed?)
    }

    /// What has kept the worker from its peers, unless it has had a layer from one since.
    pub fn problem(&self) -> Option<String> {
        let cannot_listen = self.connector.get().and_then(|started| started.as_ref().err().cloned());
        cannot_listen.or_else(|| self.channel.shared.read(|state, _| state.scheduler.problem()))
    }
}
