//! Two replicas against a small API server. These run on the real clock.

use std::sync::{Arc, Mutex};

use axum::extract::{RawQuery, State};
use axum::routing::{get, post};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::sleep_until;

use super::*;
use crate::api::Kind;
use crate::cluster::RawObject;

#[derive(Default)]
struct Server {
    lease: Option<Value>,
    version: u32,
    /// How long it takes to create a pod, as behind a slow admission webhook.
    pod_delay: Duration,
    /// When the server is done with each request for a pod. It does not notice a client that has gone.
    pod_writes_end: Vec<Instant>,
}

type Shared = Arc<Mutex<Server>>;
type Reply = (StatusCode, String);

fn failure(code: StatusCode) -> Reply {
    (code, json!({"kind": "Status", "status": "Failure", "code": code.as_u16()}).to_string())
}

async fn read_lease(State(server): State<Shared>) -> Reply {
    let server = server.lock().unwrap();
    server.lease.as_ref().map_or(failure(StatusCode::NOT_FOUND), |lease| (StatusCode::OK, lease.to_string()))
}

async fn store_lease(State(server): State<Shared>, body: String) -> Reply {
    let (mut server, mut lease) = (server.lock().unwrap(), serde_json::from_str::<Value>(&body).unwrap());
    let stored = server.lease.clone().unwrap_or_default();
    if lease["metadata"]["resourceVersion"] != stored["metadata"]["resourceVersion"] {
        return failure(StatusCode::CONFLICT);
    }
    server.version += 1;
    lease["metadata"]["resourceVersion"] = json!(server.version.to_string());
    (StatusCode::OK, server.lease.insert(lease).to_string())
}

async fn create_pod(State(server): State<Shared>, RawQuery(query): RawQuery) -> Reply {
    let millis = query.as_deref().and_then(|query| query.split_once("timeout=")?.1.strip_suffix("ms")?.parse().ok());
    let limit = millis.map_or(Duration::from_secs(60), Duration::from_millis);
    let delay = server.lock().unwrap().pod_delay;
    let end = Instant::now() + delay.min(limit);
    server.lock().unwrap().pod_writes_end.push(end);
    sleep_until(end).await;
    if delay < limit { (StatusCode::CREATED, "{}".to_owned()) } else { failure(StatusCode::GATEWAY_TIMEOUT) }
}

/// A server, and a client of it for each of two replicas.
fn cluster(pod_delay: Duration) -> (Shared, [ApiClient; 2]) {
    let server = Arc::new(Mutex::new(Server { pod_delay, ..Server::default() }));
    let leases = "/apis/coordination.k8s.io/v1/namespaces/ns/leases";
    let router = axum::Router::new()
        .route(leases, post(store_lease))
        .route(&format!("{leases}/{NAME}"), get(read_lease).put(store_lease))
        .route("/api/v1/namespaces/ns/pods", post(create_pod))
        .with_state(server.clone());
    (server, [(); 2].map(|()| ApiClient::new(kube::Client::new(router.clone(), "ns"))))
}

async fn write(api: &ApiClient) -> Result<RawObject, Error> {
    api.create(Kind::POD, &json!({"metadata": {"name": "worker", "namespace": "ns"}})).await
}

#[tokio::test]
async fn a_write_at_the_end_of_the_mandate_is_over_before_another_replica_leads() {
    let (server, [old, new]) = cluster(Duration::from_millis(9500));
    // It never renews the lease, as if it were cut off.
    Election::new(&old, "ns", "old").win().await;
    let late_writes = async {
        sleep_until(old.write_deadline.get().unwrap() - Duration::from_secs(2)).await;
        let _ = write(&old).await;
        assert!(matches!(write(&old).await, Err(Error::NotLeader)));
    };
    let takeover = async {
        Election::new(&new, "ns", "new").win().await;
        Instant::now()
    };
    let ((), took_over) = tokio::join!(late_writes, takeover);
    let [write_ended] = server.lock().unwrap().pod_writes_end[..] else { panic!("one write must have been sent") };
    assert!(write_ended < took_over, "two leaders for {:?}", write_ended - took_over);
}

/// Stops a leader in the middle of a write, as a SIGTERM does. Returns the server once the leader has resigned.
async fn resign_during_a_write(pod_delay: Duration) -> Server {
    let (server, [api, _]) = cluster(pod_delay);
    let election = Election::new(&api, "ns", "old");
    election.win().await;
    let arrival = async {
        while server.lock().unwrap().pod_writes_end.is_empty() {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        biased;
        () = arrival => {}
        reply = write(&api) => panic!("the write ended early: {reply:?}"),
    }
    election.resign().await;
    std::mem::take(&mut server.lock().unwrap())
}

#[tokio::test]
async fn a_leader_releases_the_lease_only_after_its_writes() {
    let server = resign_during_a_write(Duration::from_secs(1)).await;
    assert!(server.pod_writes_end[0] <= Instant::now());
    assert_eq!(server.lease.unwrap()["spec"]["holderIdentity"], Value::Null);
}

#[tokio::test]
async fn a_leader_whose_write_hangs_leaves_the_lease_to_run_out() {
    let server = resign_during_a_write(Duration::from_secs(60)).await;
    assert_eq!(server.lease.unwrap()["spec"]["holderIdentity"], "old");
}

#[tokio::test]
async fn deleting_the_lease_makes_no_second_leader() {
    let (server, [old, new]) = cluster(Duration::ZERO);
    Election::new(&old, "ns", "old").win().await;
    let standby = Election::new(&new, "ns", "new");
    let mut takeover = std::pin::pin!(standby.win());
    assert!(timeout(POLL, &mut takeover).await.is_err());
    server.lock().unwrap().lease = None;
    assert!(timeout(POLL * 3, &mut takeover).await.is_err(), "it leads while the old leader may still write");
}
