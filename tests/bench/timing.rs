//! Times by watches: polling would blur them, and take CPU from the nodes.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use futures::{AsyncBufReadExt, Stream, StreamExt};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(600);

/// The lines of a watch. `query` is such as `labelSelector=a=b`, or empty.
pub async fn events(client: kube::Client, collection: String, query: String) -> impl Stream<Item = String> + Unpin {
    let path = format!("{collection}?watch=true&resourceVersion=0&timeoutSeconds=86400&{query}");
    let lines = client.request_stream(http::Request::get(path).body(Vec::new()).unwrap()).await.unwrap().lines();
    lines.scan((), |(), line| std::future::ready(line.ok())).boxed()
}

pub struct Watch {
    arrivals: Receiver<(Instant, String)>,
    reader: tokio::task::JoinHandle<()>,
}

impl Watch {
    pub fn open(api_version: &str, kind: &str, namespace: &str, query: &str) -> Self {
        let ((runtime, client), (sender, arrivals)) = (connection(), channel());
        let mut lines = runtime.block_on(events(client, collection(api_version, kind, namespace), query.to_owned()));
        let reader = runtime.spawn(async move {
            while let Some(line) = lines.next().await {
                let _ = sender.send((Instant::now(), line));
            }
        });
        Self { arrivals, reader }
    }

    /// When the next object arrived of which this holds, and that object.
    pub fn until(&self, mut holds: impl FnMut(&Value) -> bool) -> (Instant, Value) {
        loop {
            let (time, line) = self.arrivals.recv_timeout(PATIENCE).expect("the watch ended, or fell silent");
            let object = serde_json::from_str::<Value>(&line).unwrap()["object"].take();
            if holds(&object) {
                return (time, object);
            }
        }
    }

    /// When this had held of that many pods.
    pub fn until_pods(&self, count: usize, holds: fn(&Value) -> bool) -> Instant {
        let mut arrived = BTreeSet::new();
        let all_arrived = |pod: &Value| {
            arrived.extend(holds(pod).then(|| pod["metadata"]["uid"].text().to_owned()));
            arrived.len() == count
        };
        self.until(all_arrived).0
    }
}

pub fn runs(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running"
}

/// The kubelet reports this before the phase `Succeeded`, and it is what Stowage waits for too.
pub fn has_exited(pod: &Value) -> bool {
    pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
}

fn has_succeeded(pod: &Value) -> bool {
    pod["status"]["phase"] == "Succeeded"
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

pub fn new_name(prefix: &str) -> String {
    format!("{prefix}-{}", fastrand::u32(..))
}

/// From creation to `Completed` on this many nodes. The job stays until the result is dropped.
pub fn time_job(spec: Value, nodes: usize) -> (f64, Object) {
    let name = new_name("bench");
    let watch = Watch::open("eraser.sh/v1", "ImageJob", "", &format!("fieldSelector=metadata.name={name}"));
    let (started, job) = (Instant::now(), start_job(&name, spec));
    let (ended, seen) = watch.until(|job| matches!(job["status"]["phase"].text(), "Completed" | "Failed"));
    assert_eq!(seen["status"]["succeeded"], nodes, "{:#}", seen["status"]);
    ((ended - started).as_secs_f64(), job)
}

/// Creates objects, and times them until this has held of that many pods. Each object is made from the pods' labels.
pub fn time_pods(count: usize, holds: fn(&Value) -> bool, manifests: impl FnOnce(Value) -> Vec<Value>) -> f64 {
    let run = new_name("run");
    let watch = Watch::open("v1", "Pod", "default", &format!("labelSelector=run={run}"));
    let (manifests, started) = (manifests(json!({"run": run})), Instant::now());
    let _objects: Vec<_> = manifests.into_iter().map(create).collect();
    (watch.until_pods(count, holds) - started).as_secs_f64()
}

pub fn in_default(api_version: &str, kind: &str, labels: &Value, spec: Value) -> Value {
    let metadata = json!({"generateName": "bench-", "namespace": "default", "labels": labels});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

/// A pod's spec that exits at once.
pub fn brief_pod(node: &str, image: &str) -> Value {
    let containers = json!([{"name": "main", "image": image, "command": ["true"]}]);
    json!({"nodeName": node, "restartPolicy": "Never", "automountServiceAccountToken": false, "containers": containers})
}

/// Where the timing of a pod start ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    /// The least that any pod takes.
    Exit,
    /// As a worker, which has to mount the runtime's socket. Any volume costs a wait in the kubelet.
    ExitWithVolume,
    Succeeded,
}

/// A pod on every node at once, of an image that the nodes have.
pub fn pod_start(image: &str, end: Until) -> f64 {
    pod_start_on(nodes(), image, end)
}

pub fn pod_start_on(nodes: &[String], image: &str, end: Until) -> f64 {
    let pod = |labels: &Value, node| {
        let mut spec = brief_pod(node, image);
        spec["automountServiceAccountToken"] = json!(end == Until::ExitWithVolume);
        in_default("v1", "Pod", labels, spec)
    };
    let is_over = if end == Until::Succeeded { has_succeeded } else { has_exited };
    time_pods(nodes.len(), is_over, |labels| nodes.iter().map(|node| pod(&labels, node)).collect())
}
