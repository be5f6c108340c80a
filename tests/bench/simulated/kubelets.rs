//! The kubelets of all simulated nodes: they report each worker as running and then as done, and serve its log.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::extract::Path;
use futures::StreamExt;
use jiff::Timestamp;
use stowage::image::StoredImage;
use stowage::protocol::{Order, Outcome, Record, Snapshot, Task};
use stowage::worker::choose::item;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::objects;
use crate::support::*;
use crate::timing::events;

/// Beside the API server.
pub const ADDRESS: (&str, u16) = ("10.88.0.1", 10350);

/// By the pod's name.
type Logs = Arc<Mutex<HashMap<String, String>>>;

pub fn start() -> Undo {
    let ((runtime, client), logs) = (connection(), Logs::default());
    let listener = Tls(runtime.block_on(TcpListener::bind(ADDRESS)).unwrap(), acceptor());
    let served = logs.clone();
    let log = async move |Path((_, pod, _)): Path<(String, String, String)>| served.lock().unwrap()[&pod].clone();
    let router = axum::Router::new().route("/containerLogs/{namespace}/{pod}/{container}", axum::routing::get(log));
    let server = runtime.spawn(async move { axum::serve(listener, router).await.unwrap() });

    let images = Arc::new(objects::images());
    let watcher = runtime.spawn(async move {
        // The API server ends a watch that falls behind. A new one reports again the pods that still wait.
        loop {
            let query = "labelSelector=stowage.dev/role=worker&fieldSelector=status.phase=Pending".to_owned();
            let mut lines = events(client.clone(), collection("v1", "Pod", NAMESPACE), query).await;
            while let Some(line) = lines.next().await {
                if line.starts_with(r#"{"type":"ADDED""#) {
                    let pod = serde_json::from_str::<Value>(&line).unwrap()["object"].take();
                    tokio::spawn(run_worker(client.clone(), pod, images.clone(), logs.clone()));
                }
            }
        }
    });
    undo(move || [server, watcher].iter().for_each(|task| task.abort()))
}

/// A pull brings the first image, and a removal takes it.
fn work(order: &Order, images: &[StoredImage]) -> Record {
    let (mut record, now) = (Record::default(), Some(Timestamp::now()));
    let (in_use, mut unused) = (images[40..].to_vec(), images[..40].to_vec());
    if matches!(order.task, Task::Pull(_)) {
        record.summary.bytes_pulled = images[0].bytes;
        record.items.push(item(&images[0], Outcome::Pulled, ""));
    } else {
        (record.summary.removed, record.summary.bytes_freed) = (1, images[0].bytes);
        record.items.push(item(&unused.remove(0), Outcome::Removed, "matches *"));
        record.items.extend(in_use.iter().map(|image| item(image, Outcome::InUse, "a container uses it")));
    }
    // Each node is a holder of all its images, which costs the manager the most memory.
    let layers = images.iter().map(|image| (image.id.clone(), stowage::api::HeldLayers::All)).collect();
    Record { node: Some(Snapshot { began: now, taken: now, in_use, unused, layers, ..Snapshot::default() }), ..record }
}

async fn run_worker(client: kube::Client, pod: Value, images: Arc<Vec<StoredImage>>, logs: Logs) {
    let (name, now) = (pod["metadata"]["name"].text(), format!("{:.0}", Timestamp::now()));
    let record = work(&Order::parse(pod["metadata"]["annotations"]["stowage.dev/order"].text()).unwrap(), &images);
    if logs.lock().unwrap().insert(name.to_owned(), record.to_line()).is_some() {
        return;
    }
    let ended =
        json!({"exitCode": 0, "reason": "Completed", "message": record.summary.to_message(), "finishedAt": now});
    for (phase, state) in [("Running", json!({"running": {}})), ("Succeeded", json!({"terminated": ended}))] {
        let image = &pod["spec"]["containers"][0]["image"];
        let container = json!({"name": "worker", "image": image, "imageID": image, "state": state});
        let body = json!({"status": {"phase": phase, "containerStatuses": [container]}}).to_string();
        let request = http::Request::patch(format!("{}/{name}/status", collection("v1", "Pod", NAMESPACE)));
        let request = request.header("content-type", "application/merge-patch+json").body(body.into());
        client.request_text(request.unwrap()).await.unwrap();
    }
}

/// The API server does not verify a kubelet's certificate, so its own will do.
#[allow(deprecated, reason = "it takes the provider that kube is built with")]
fn acceptor() -> TlsAcceptor {
    let file = |name| format!("{}/api.{name}", env("CLUSTER_DIR"));
    let (chain, key) = (CertificateDer::from_pem_file(file("crt")), PrivateKeyDer::from_pem_file(file("key")));
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(vec![chain.unwrap()], key.unwrap());
    Arc::new(config.unwrap()).into()
}

struct Tls(TcpListener, TlsAcceptor);

impl axum::serve::Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, address) = self.0.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
