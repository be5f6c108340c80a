//! Several real workers in one process, with the manager's real answers, over TLS on the loopback interface.

mod memory;
mod steps;
mod unpacking;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::routing::post;
use bytes::Bytes;
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, LocalSet, spawn_local};

use self::memory::{CHUNK, Conduct, Memory, POLL, Registry, SOURCE, Space};
use super::scheduler::Puller;
use super::{Channel, Fetcher, Goal, Peers};
use crate::https::{self, Identity};
use crate::protocol::*;
use crate::share::{Reporter, Workers};
use crate::testing::{at, from_json, node};

const LAYER_BYTES: usize = 16 * CHUNK;

/// One job with its manager.
struct Job {
    registry: Arc<Registry>,
    /// As a worker's pod mounts it.
    folder: tempfile::TempDir,
    manager: JoinHandle<std::convert::Infallible>,
}

/// A worker, which serves until it is killed.
struct Worker {
    store: Memory,
    channel: Arc<Channel>,
    outcome: Arc<Mutex<Option<Result<(), Fault>>>>,
    task: JoinHandle<()>,
}

async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        tokio::time::sleep(POLL).await;
    }
}

impl Job {
    async fn start(registry: Registry, nodes: usize) -> Self {
        let tasks = Vec::from_iter((0..nodes).map(|n| json!({"node": n.to_string(), "step": "Pull", "due": at(0)})));
        let status = json!({"phase": "Running", "desired": nodes, "progress": {"tasks": tasks}});
        let job = Arc::new(from_json(json!({"metadata": {"name": "job", "uid": "job"}, "spec": {}, "status": status})));
        let workers = Arc::new(Mutex::new(Workers::default()));
        let answer = async move |body: Bytes| {
            let report: Report = serde_json::from_slice(&body).unwrap();
            let (pod_uid, node, attributions) = (&report.pod, &node(&report.pod, &[]), Default::default());
            let reporter = Reporter { job: &job, pod_uid, node, is_companion: false, min_bytes: 1, attributions };
            serde_json::to_vec(&workers.lock().unwrap().answer(&report, &reporter, Timestamp::now())).unwrap()
        };
        let router = axum::Router::new().route(&format!("{REPORTS_PATH}job"), post(answer));
        let (own, key) = (Identity::generate().unwrap(), Identity::generate().unwrap());
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), tempfile::tempdir().unwrap());
        let endpoint =
            json!(ManagerEndpoint { address: listener.local_addr().unwrap(), certificate: own.certificate.clone() });
        for (file, text) in
            [(CERTIFICATE_FILE, key.certificate), (KEY_FILE, key.key), (MANAGER_FILE, endpoint.to_string())]
        {
            std::fs::write(folder.path().join(file), text).unwrap();
        }
        let manager = tokio::spawn(https::serve(listener, own.acceptor().unwrap(), router, 64));
        Self { registry: Arc::new(registry), folder, manager }
    }

    fn worker(&self, number: usize, store: Memory) -> Worker {
        // Each worker has an address of its own, as a pod has, so that tests do not compete for ports.
        let address = SocketAddr::from(([127, fastrand::u8(1..), fastrand::u8(..), number as u8 + 1], PEER_PORT));
        let (job, pod, secret) = ("job".to_owned(), number.to_string(), String::new());
        let terms = ChannelTerms { job, pod, secret, shares: true, is_for_team: false, min_bytes: 1 };
        let channel =
            Arc::new(Channel::open(&terms, self.folder.path(), address, Puller::Runtime { can_split: true }).unwrap());
        // Every other node unpacks side by side.
        store.disk().can_rebase = number % 2 == 1;
        let outcome = Arc::<Mutex<_>>::default();
        let own = (self.registry.clone(), store.clone(), channel.clone(), Arc::clone(&outcome));
        let task = spawn_local(async move {
            let (registry, store, channel, outcome) = own;
            let peers = Peers::new(store.clone(), &channel, 4).await;
            let fetcher =
                Fetcher::start(&peers, "", 0, SOURCE.to_owned(), registry.layers.clone(), Goal::Image).await.unwrap();
            let pull = async {
                let pulled = fetcher.pull_by_runtime(async || store.pull(&registry).await, &Space::Ample).await;
                *outcome.lock().unwrap() = Some(pulled);
            };
            futures::join!(pull, channel.run());
        });
        Worker { store, channel, outcome, task }
    }

    fn workers(&self, numbers: std::ops::Range<usize>) -> Vec<Worker> {
        numbers.map(|number| self.worker(number, Memory::default())).collect()
    }

    /// A worker that has the whole image.
    async fn holder(&self, conduct: Conduct) -> Worker {
        let holder = self.worker(0, Memory::default());
        all_land(std::slice::from_ref(&holder)).await;
        holder.store.disk().conduct = conduct;
        holder
    }

    /// Workers that have each got half of the first layer, from the first of them.
    async fn half_way(&self, count: usize) -> Vec<Worker> {
        self.registry.limit.send_replace(LAYER_BYTES / 2);
        let has_half = |worker: &Worker| worker.store.disk().downloads.values().any(|it| it.len() == LAYER_BYTES / 2);
        let mut workers = Vec::new();
        for number in 0..count {
            workers.push(self.worker(number, Memory::default()));
            until(|| has_half(&workers[number])).await;
        }
        workers
    }

    fn go_on(&self) {
        self.registry.limit.send_replace(usize::MAX);
    }
}

impl Worker {
    async fn outcome(&self) -> Result<(), Fault> {
        until(|| self.outcome.lock().unwrap().is_some()).await;
        self.outcome.lock().unwrap().clone().unwrap()
    }

    fn layers_from_peers(&self) -> usize {
        self.store.disk().layers_from_peers
    }
}

async fn all_land(workers: &[Worker]) {
    assert!(join_all(workers.iter().map(Worker::outcome)).await.iter().all(Result::is_ok));
    for worker in workers {
        let disk = worker.store.disk();
        assert!(disk.is_named && disk.downloads.is_empty() && disk.snapshots.len() == disk.blobs.len());
    }
}

fn run(layers: usize, nodes: usize, test: impl AsyncFnOnce(Job)) {
    run_with(Registry::new(layers, LAYER_BYTES), nodes, test);
}

fn run_with(registry: Registry, nodes: usize, test: impl AsyncFnOnce(Job)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let test = async { test(Job::start(registry, nodes).await).await };
    let limit = std::time::Duration::from_secs(300);
    LocalSet::new().block_on(&runtime, async { tokio::time::timeout(limit, test).await.expect("it never ends") });
}

#[test]
fn nodes_split_the_download_and_the_registry_serves_one_copy() {
    run(12, 4, async |job| {
        job.registry.limit.send_replace(0);
        let workers = job.workers(0..4);
        let downloads = |worker: &Worker| {
            worker.channel.shared.read(|state, _| state.answer.feeds.values().filter(|it| **it == Feed::Origin).count())
        };
        until(|| workers.iter().all(|worker| downloads(worker) == 3 && worker.store.disk().downloads.len() == 12))
            .await;
        job.go_on();
        all_land(&workers).await;
        assert_eq!(Vec::from_iter(workers.iter().map(Worker::layers_from_peers)), [9; 4]);
        assert_eq!(job.registry.copies(), 1.0);
    });
}

#[test]
fn a_layer_is_passed_on_while_it_arrives_and_a_dead_origin_costs_less_than_a_copy() {
    run(1, 4, async |job| {
        let mut workers = job.half_way(4).await;
        let origin = workers.remove(0);
        origin.task.abort();
        assert!(origin.task.await.is_err());
        job.go_on();
        all_land(&workers).await;
        assert!(job.registry.copies() <= 1.5, "{}", job.registry.copies());
    });
}

#[test]
fn a_holder_that_stalls_or_lies_costs_one_more_copy() {
    for conduct in [Conduct::Stalls, Conduct::Lies] {
        run(1, 3, async |job| {
            let _holder = job.holder(conduct).await;
            all_land(&job.workers(1..3)).await;
            assert_eq!(job.registry.copies(), 2.0, "{conduct:?}");
        });
    }
}

#[test]
fn wrong_bytes_that_were_passed_on_unchecked_reach_no_snapshot() {
    run(1, 5, async |job| {
        let workers = job.half_way(5).await;
        workers[1].store.disk().conduct = Conduct::Lies;
        job.go_on();
        all_land(&workers).await;
        assert!(job.registry.copies() <= 2.0, "{}", job.registry.copies());
    });
}

#[test]
fn a_peer_that_fails_once_and_a_store_that_fails_four_writes_at_once_are_tried_again() {
    for (conduct, writes_to_fail) in [(Conduct::Stumbles(1), 0), (Conduct::Honest, 4)] {
        run(4, 1, async |job| {
            let (_holder, store) = (job.holder(conduct).await, Memory::default());
            store.disk().writes_to_fail = writes_to_fail;
            let workers = [job.worker(1, store)];
            all_land(&workers).await;
            assert_eq!((workers[0].layers_from_peers(), job.registry.copies()), (4, 1.0));
        });
    }
}

#[test]
fn an_origin_that_cannot_read_its_download_passes_the_layer_on_once_it_is_whole() {
    run(1, 2, async |job| {
        job.registry.limit.send_replace(CHUNK);
        let store = Memory::default();
        store.disk().hides_partial = true;
        let mut workers = vec![job.worker(0, store)];
        until(|| job.registry.copies() > 0.0).await;
        workers.extend(job.workers(1..2));
        until(|| !workers[1].store.disk().downloads.is_empty()).await;
        job.go_on();
        all_land(&workers).await;
        assert_eq!((workers[1].layers_from_peers(), job.registry.copies()), (1, 1.0));
    });
}

#[test]
fn an_origin_goes_on_serving_a_layer_whose_snapshot_has_been_made_from_another_form() {
    run(1, 2, async |job| {
        let workers = job.half_way(2).await;
        let (origin, layer) = (&workers[0].store, &job.registry.layers[0]);
        origin.disk().snapshots.insert(layer.chain_id.clone());
        let looks = origin.disk().looks;
        until(|| origin.disk().looks > looks + 2).await;
        job.go_on();
        all_land(&workers).await;
        assert_eq!((workers[1].layers_from_peers(), job.registry.copies()), (1, 1.0));
    });
}

#[test]
fn transfers_go_on_without_the_manager() {
    run(1, 3, async |job| {
        let workers = job.half_way(3).await;
        job.manager.abort();
        job.go_on();
        all_land(&workers).await;
        assert_eq!(job.registry.copies(), 1.0);
    });
}

#[test]
fn a_layer_with_a_wrong_diff_id_fails_the_pull_on_a_node_that_was_fed() {
    let mut registry = Registry::new(1, LAYER_BYTES);
    registry.layers[0].diff_id = "sha256:other".to_owned();
    run_with(registry, 2, async |job| {
        let workers = job.half_way(2).await;
        job.go_on();
        for worker in &workers {
            assert!(worker.outcome().await.unwrap_err().message.contains("wrong diff id"));
            let disk = worker.store.disk();
            assert!(!disk.is_named && disk.snapshots.is_empty());
        }
        assert_eq!(workers[1].layers_from_peers(), 1);
    });
}
