//! The nodes' runtimes, through a CRI client that is not Stowage's: the floor, and a clean slate between runs.

use futures::StreamExt;
use futures::future::join_all;
use prost::Message;
use tonic::transport::{Channel, Endpoint};

use crate::support::*;

/// An `ImageSpec`, or a `RemovePodSandboxRequest`.
#[derive(Clone, Message)]
struct Named {
    #[prost(string, tag = 1)]
    name: String,
}

/// With one item, a `PullImageRequest` or a `RemoveImageRequest`.
#[derive(Clone, Message)]
struct Items {
    #[prost(message, repeated, tag = 1)]
    items: Vec<Named>,
}

#[derive(Clone, Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = 1)]
    items: Vec<Sandbox>,
}

#[derive(Clone, Message)]
struct Sandbox {
    #[prost(string, tag = 1)]
    id: String,
    #[prost(bool, tag = 3)]
    has_stopped: bool,
}

async fn call<Q, A>(channel: &Channel, method: &str, request: Q) -> Result<A, tonic::Status>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let mut grpc = tonic::client::Grpc::new(channel.clone());
    grpc.ready().await.unwrap();
    let path = format!("/runtime.v1.{method}").try_into().unwrap();
    Ok(grpc.unary(tonic::Request::new(request), path, tonic_prost::ProstCodec::default()).await?.into_inner())
}

async fn remove_stopped_sandboxes(channel: &Channel) -> Result<(), tonic::Status> {
    let all: Sandboxes = call(channel, "RuntimeService/ListPodSandbox", ()).await?;
    for Sandbox { id, .. } in all.items.into_iter().filter(|sandbox| sandbox.has_stopped) {
        call::<_, ()>(channel, "RuntimeService/RemovePodSandbox", Named { name: id }).await?;
    }
    Ok(())
}

/// All pods but the manager's, and the probes that checks keep.
const OF_RUNS: &str = "labelSelector=app.kubernetes.io/name!=stowage,stowage.dev/role!=probe";

pub struct Runtimes {
    /// The nodes' own sockets, by way of their first processes.
    pub sockets: Vec<String>,
    channels: Vec<Channel>,
    /// A small image that stays on every node.
    pub resident: String,
}

impl Runtimes {
    pub fn connect() -> Self {
        let socket = |node: &String| {
            let role = std::fs::read_to_string(format!("{}/pid/{node}", env("CLUSTER_DIR"))).unwrap();
            format!("/proc/{}/root/run/containerd/containerd.sock", run("pgrep", &["-P", role.trim()]).trim())
        };
        let connect = |socket: &String| {
            connection().0.block_on(Endpoint::from_shared(format!("unix://{socket}")).unwrap().connect()).unwrap()
        };
        let sockets: Vec<_> = nodes().iter().map(socket).collect();
        let resident = sample(&format!("{}:1", crate::timing::new_name("resident")));
        // This also brings Stowage's image and an inventory to every node, as any earlier job would have.
        complete("resident", json!({"pull": [resident]}));
        Self { channels: sockets.iter().map(connect).collect(), sockets, resident }
    }

    pub fn pull(&self, images: &[String], at_once: usize) {
        self.pull_on(nodes().len(), images, at_once);
    }

    /// On the first `count` nodes.
    pub fn pull_on(&self, count: usize, images: &[String], at_once: usize) {
        self.for_each(count, "ImageService/PullImage", images, at_once);
    }

    pub fn remove(&self, images: &[String], at_once: usize) {
        self.for_each(nodes().len(), "ImageService/RemoveImage", images, at_once);
    }

    /// On the first `count` nodes together.
    fn for_each(&self, count: usize, method: &str, images: &[String], at_once: usize) {
        let on_node = async |channel| {
            let request = |image: &String| Items { items: vec![Named { name: image.clone() }] };
            let calls = futures::stream::iter(images).map(|image| call::<_, ()>(channel, method, request(image)));
            calls.buffer_unordered(at_once).map(Result::unwrap).count().await
        };
        connection().0.block_on(join_all(self.channels[..count].iter().map(on_node)));
    }

    /// How many of these images the nodes have in all.
    pub fn count(&self, images: &[String]) -> usize {
        nodes().iter().flat_map(|node| images_on(node)).filter(|name| images.contains(name)).count()
    }

    /// Waits for the last run's pods to go, and removes images with their layers, which old containers would hold.
    pub fn wipe(&self, images: &[String]) {
        eventually("the last run's pods to go", || list("v1", "Pod", "", OF_RUNS).is_empty());
        for channel in &self.channels {
            // The kubelet may be removing the same one.
            until("stopped sandboxes to go", || connection().0.block_on(remove_stopped_sandboxes(channel)));
        }
        self.remove(images, images.len().max(1));
        for node in nodes() {
            // Every image that stays has one layer.
            eventually("the layers to go", || {
                let ids = images_on(node).into_iter().filter(|name| name.starts_with("sha256:"));
                ctr(node, &["snapshots", "ls"]).matches("Committed").count() <= ids.count()
            });
        }
        // The last run's writes must not slow the next.
        run("sync", &["--file-system", &env("CLUSTER_DIR")]);
    }
}
