//! The objects of a large cluster, at the sizes that real ones have.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures::StreamExt;
use stowage::api::text::digest;
use stowage::image::StoredImage;

use super::kubelets;
use crate::support::stand_in::version;
use crate::support::team::check;
use crate::support::*;

pub const POOL: &str = "simulated";
const TEAMS: usize = 10;
const IMAGES_ON_A_NODE: usize = 50;

fn team(number: usize) -> String {
    format!("team-{}", number % TEAMS)
}

pub fn node_name(number: usize) -> String {
    format!("ip-10-{}-{}-17.eu-west-1.compute.internal", number / 250, number % 250)
}

pub fn image_name(number: usize) -> String {
    format!("registry.example.com/platform/service-{number}:v1.{number}.0-20260101")
}

/// The images of every node.
pub fn images() -> Vec<StoredImage> {
    let image = |number| {
        let (tag, hash) = (image_name(number), |salt| format!("sha256:{}", digest(&[salt, &number.to_string()], 64)));
        let digests = vec![format!("{}@{}", tag.rsplit_once(':').unwrap().0, hash("manifest"))];
        StoredImage { id: hash("id"), tags: vec![tag], digests, bytes: (number as u64 + 1) << 24 }
    };
    (0..IMAGES_ON_A_NODE).map(image).collect()
}

fn send_all(requests: impl Iterator<Item = http::Request<Vec<u8>>>) {
    let (runtime, client) = connection();
    let send = async |request| drop(client.request_text(request).await.unwrap());
    runtime.block_on(futures::stream::iter(requests).for_each_concurrent(8, send));
}

fn create_all(manifests: impl Iterator<Item = Value>) {
    send_all(manifests.map(|it| {
        let path = collection(it["apiVersion"].text(), it["kind"].text(), it["metadata"]["namespace"].text());
        http::Request::post(path).header("content-type", "application/json").body(it.to_string().into()).unwrap()
    }));
}

/// Deletes the object of this kind that is named after each node. One request for them all could time out.
fn delete_all(api_version: &str, kind: &str, nodes: Range<usize>) {
    let path = |number| format!("{}/{}", collection(api_version, kind, ""), node_name(number));
    send_all(nodes.map(|number| http::Request::delete(path(number)).body(Vec::new()).unwrap()));
}

/// The simulated nodes.
#[derive(Default)]
pub struct Pool(usize);

impl Pool {
    /// To this many nodes with no inventory. Those that it has must each have one.
    pub fn reset(&mut self, size: usize) {
        delete_all("stowage.dev/v1alpha1", "ImageInventory", 0..self.0);
        delete_all("v1", "Node", size..self.0);
        create_nodes(self.0..size);
        self.0 = size;
    }
}

pub fn create_namespaces() {
    create_all((0..TEAMS).map(|n| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": team(n)}})));
    for number in 0..TEAMS {
        Object::named("v1", "ServiceAccount", &team(number), "default").until("its account", Value::is_object);
    }
}

/// As a real node of this cluster reports itself, with a cloud's labels and 50 images.
fn create_nodes(numbers: Range<usize>) {
    let mut status = node_object(node(1)).get()["status"].take();
    let listed = |image: &StoredImage| json!({"names": image.names().collect::<Value>(), "sizeBytes": image.bytes});
    status["images"] = images().iter().map(listed).collect();
    status["addresses"] = json!([{"type": "InternalIP", "address": kubelets::ADDRESS.0}]);
    status["daemonEndpoints"]["kubeletEndpoint"]["Port"] = json!(kubelets::ADDRESS.1);
    create_all(numbers.map(|number| {
        let (name, zone) = (node_name(number), format!("eu-west-1{}", ["a", "b", "c"][number % 3]));
        let mut labels = json!({"pool": POOL, "kubernetes.io/hostname": name, "topology.kubernetes.io/zone": zone});
        labels["kubernetes.io/os"] = json!("linux");
        (0..16).for_each(|n| labels[format!("node.example.com/property-{n}")] = json!("a-typical-value"));
        let spec = json!({"providerID": format!("cloud:///{zone}/i-{number:017}")});
        let metadata = json!({"name": name, "labels": labels});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status})
    }));
}

/// For this long, nodes report an unchanged status as often as a kubelet does.
pub fn send_heartbeats(nodes: u32, length: Duration) {
    let (started, gap) = (Instant::now(), Duration::from_secs(300) / nodes);
    for number in (0..nodes).take_while(|number| gap * *number < length) {
        std::thread::sleep((started + gap * number).saturating_duration_since(Instant::now()));
        let ready = json!({"type": "Ready", "lastHeartbeatTime": format!("{:.0}", jiff::Timestamp::now())});
        let path = format!("{}/status", node_object(&node_name(number as usize)).path);
        let patch = json!({"status": {"conditions": [ready]}});
        request("PATCH", &path, "application/strategic-merge-patch+json", &patch).unwrap();
    }
}

fn containers(number: usize) -> Value {
    let variables = (0..5).map(|n| json!({"name": format!("SETTING_{n}"), "value": format!("value-{number}")}));
    json!([{
        "name": "main",
        "image": image_name(number % IMAGES_ON_A_NODE),
        "args": ["--config=/etc/app/config.yaml", format!("--shard={number}")],
        "env": variables.collect::<Value>(),
        "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"memory": "1Gi"}},
    }])
}

/// Pods that have nothing to do with Stowage.
pub fn create_pods(count: usize, nodes: usize) {
    create_all((0..count).map(|number| {
        let metadata = json!({"name": format!("app-{number}"), "namespace": team(number), "labels": {"app": "app"}});
        let spec = json!({"nodeName": node_name(number % nodes), "containers": containers(number)});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }));
}

/// Call this before there are simulated nodes. They run no probe pod, so the manager would try again and again.
pub fn create_check() -> Object {
    let check = create(check("images", "stowage.dev/images", None));
    check.until("the probe to succeed", |it| it.condition("HelperReady")["status"] == "True");
    check
}

/// A queue for each team, all of which use the check. No Kueue runs, so nothing is ever admitted.
pub fn create_queues() {
    // With no controller manager, new nodes keep their not-ready taint.
    let flavor = json!({"nodeLabels": {"pool": POOL}, "tolerations": [{"operator": "Exists"}]});
    let queue = json!({
        "namespaceSelector": {},
        "resourceGroups": [{"coveredResources": ["cpu", "memory"], "flavors": [{"name": POOL}]}],
        "admissionChecksStrategy": {"admissionChecks": [{"name": "images"}]},
    });
    let queues = (0..TEAMS).map(team).flat_map(|team| {
        let local = manifest_of(version(), "LocalQueue", &team, "default", json!({"clusterQueue": team}));
        [manifest_of(version(), "ClusterQueue", "", &team, queue.clone()), local]
    });
    create_all(queues.chain([manifest_of(version(), "ResourceFlavor", "", POOL, flavor)]));
}

/// Their images are on every node, so there is nothing to warm.
pub fn create_workloads(count: usize) {
    create_all((0..count).map(|number| {
        let (job, uid) = (format!("training-run-{number}"), format!("00000000-0000-0000-0000-{number:012}"));
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": uid, "controller": true});
        let metadata = json!({
            "name": format!("job-{job}-5f2c1"),
            "namespace": team(number),
            "labels": {"kueue.x-k8s.io/job-uid": uid},
            "ownerReferences": [owner],
        });
        let mut containers = containers(number);
        // The simulated removals have taken the first image.
        containers[0]["image"] = json!(image_name(1 + number % (IMAGES_ON_A_NODE - 1)));
        let pod = json!({
            "containers": containers,
            "restartPolicy": "Never",
            "nodeSelector": {"pool": POOL},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
            "imagePullSecrets": [{"name": "registry"}],
        });
        let spec =
            json!({"queueName": "default", "podSets": [{"name": "main", "count": 4, "template": {"spec": pod}}]});
        json!({"apiVersion": version(), "kind": "Workload", "metadata": metadata, "spec": spec})
    }));
}

/// Deployments that have rolled out, each with a running pod, on the first `nodes` of the pool.
pub fn create_running_deployments(count: usize, nodes: usize) {
    let name = |number| format!("web-{number}");
    let deployment = |number: usize| {
        let labels = json!({"app": name(number)});
        let pod = json!({"containers": containers(number), "nodeSelector": {"pool": POOL}, "tolerations": [{"operator": "Exists"}]});
        let spec =
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        manifest_of("apps/v1", "Deployment", &team(number), &name(number), spec)
    };
    create_all((0..count).map(deployment));
    create_all((0..count).map(|number| {
        let mut pod = deployment(number)["spec"]["template"].take();
        (pod["apiVersion"], pod["kind"]) = (json!("v1"), json!("Pod"));
        (pod["metadata"]["name"], pod["metadata"]["namespace"]) = (json!(name(number)), json!(team(number)));
        let (set, uid) = (format!("{}-5f2c1", name(number)), format!("00000000-0000-0000-0002-{number:012}"));
        pod["metadata"]["labels"]["pod-template-hash"] = json!("5f2c1");
        pod["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": set, "uid": uid, "controller": true}]);
        pod["spec"]["nodeName"] = json!(node_name(number % nodes));
        pod
    }));
    let set_status = |api_version, kind, number, status: Value| {
        let path = format!("{}/{}/status", collection(api_version, kind, &team(number)), name(number));
        let request = http::Request::patch(path).header("content-type", "application/merge-patch+json");
        request.body(json!({"status": status}).to_string().into()).unwrap()
    };
    let images = images();
    send_all((0..count).flat_map(|number| {
        let image = &images[number % IMAGES_ON_A_NODE];
        let container = json!({
            "name": "main", "image": image.tags[0], "imageID": image.digests[0], "ready": true, "restartCount": 0,
            "state": {"running": {}},
        });
        let rolled_out = json!({"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1});
        [
            set_status("v1", "Pod", number, json!({"phase": "Running", "containerStatuses": [container]})),
            set_status("apps/v1", "Deployment", number, rolled_out),
        ]
    }));
}

pub fn label_namespaces() {
    (0..TEAMS).for_each(|number| drop(kubectl(&["label", "namespace", &team(number), "stowage.dev/pre-pull=true"])));
}

/// Each has an image of its own, and the two ReplicaSets that `keepReferenced` spares.
pub fn create_deployments(count: usize) {
    let manifests = |number: usize| {
        let (name, uid) = (format!("service-{number}"), format!("00000000-0000-0000-0001-{number:012}"));
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name, "uid": uid, "controller": true});
        let object = |kind: &str, suffix: &str, revision: usize| {
            let (labels, mut containers) = (json!({"app": name}), containers(number));
            containers[0]["image"] = json!(format!("registry.example.com/{}/{name}:v{revision}", team(number)));
            let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
            let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": template});
            let mut object = manifest_of("apps/v1", kind, &team(number), &format!("{name}{suffix}"), spec);
            object["metadata"]["annotations"] = json!({"deployment.kubernetes.io/revision": revision.to_string()});
            object["metadata"]["ownerReferences"] = json!((kind == "ReplicaSet").then_some([&owner]));
            object
        };
        [object("Deployment", "", 2), object("ReplicaSet", "-5f2c1", 1), object("ReplicaSet", "-7d9b4", 2)]
    };
    create_all((0..count).flat_map(manifests));
}
