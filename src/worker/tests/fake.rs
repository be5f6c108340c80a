//! A container runtime on a Unix socket, with a disk and a registry, that answers as CRI-O or containerd does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::stream::BoxStream;
use serde_json::json;
use tokio::net::UnixListener;
use tonic::{Request, Response, Status};

use crate::protocol::Disk;
use crate::worker::cri::Runtime;
use crate::worker::messages::content::content_server::{Content, ContentServer};
use crate::worker::messages::image_service_server::{ImageService, ImageServiceServer};
use crate::worker::messages::leases::leases_server::{Leases, LeasesServer};
use crate::worker::messages::runtime_service_server::{RuntimeService, RuntimeServiceServer};
use crate::worker::messages::*;

pub const MIB: u64 = 1 << 20;
pub const DISK_MIB: u64 = 1000;

const NO_SHARING: &str = "sharing is tested against a store in memory, and a real containerd";

type Reply<T> = Result<Response<T>, Status>;

/// What the registry does when it is asked for a name.
#[derive(Clone)]
pub enum Remote {
    /// Sizes are in MiB. The runtime writes both, one MiB each millisecond.
    Serves {
        image: Image,
        compressed: u64,
        unpacked: u64,
    },
    Fails(&'static str),
    Hangs,
}

/// What the runtime does when it is asked to remove an image.
#[derive(Clone, Copy)]
pub enum Removal {
    /// It reports success, and keeps the last tag.
    KeepsATag,
    FailsHalfWay,
    FailsAfterRemoving,
    Hangs,
}

#[derive(Default)]
pub struct Node {
    pub is_containerd: bool,
    pub images: Vec<Image>,
    /// By ID: an image's config, where that is not an ordinary one for this machine.
    pub configs: BTreeMap<String, serde_json::Value>,
    pub containers: Vec<Container>,
    pub registry: BTreeMap<String, Remote>,
    /// By ID.
    pub removals: BTreeMap<String, Removal>,
    pub used_mib: u64,
    pub peak_mib: u64,
    /// The names that were asked of the registry, in order.
    pub pulls: Vec<String>,
    pub leases: BTreeMap<String, Lease>,
    /// The blobs that have lost their last lease.
    pub collected: Vec<String>,
    /// The IDs of the leases that were made, in order.
    pub leases_made: Vec<String>,
    /// How many calls are waiting for ever.
    pub hanging: usize,
    /// The names whose pull is always cancelled too late, so that the image lands.
    pub unstoppable: BTreeSet<String>,
}

impl Node {
    fn add_image(&mut self, image: Image) {
        self.images.iter_mut().for_each(|old| old.repo_tags.retain(|tag| !image.repo_tags.contains(tag)));
        self.images.push(image);
    }
}

#[derive(Default)]
pub struct Lease {
    compressed_mib: Option<u64>,
    written_mib: u64,
    /// What the garbage collector frees once the lease has gone.
    garbage_mib: u64,
    pub held: Vec<leases::Resource>,
}

#[derive(Clone)]
pub struct Fake(Arc<Mutex<Node>>, Arc<tempfile::TempDir>);

impl Fake {
    pub async fn start(node: Node) -> (Self, Runtime) {
        let fake = Self(Arc::new(Mutex::new(node)), Arc::new(tempfile::tempdir().unwrap()));
        let socket = fake.folder().join("cri.sock");
        let accept = async |listener: UnixListener| Some((listener.accept().await.map(|(stream, _)| stream), listener));
        let is_containerd = fake.node().is_containerd;
        let server = tonic::transport::Server::builder()
            .add_service(RuntimeServiceServer::new(fake.clone()))
            .add_service(ImageServiceServer::new(fake.clone()))
            .add_optional_service(is_containerd.then(|| LeasesServer::new(fake.clone())))
            .add_optional_service(is_containerd.then(|| ContentServer::new(fake.clone())));
        tokio::spawn(server.serve_with_incoming(futures::stream::unfold(UnixListener::bind(&socket).unwrap(), accept)));
        let measured = fake.clone();
        let disk = move || Some(Disk::new(measured.node().used_mib * MIB, DISK_MIB * MIB));
        let mut runtime = Runtime::connect(socket.to_str().unwrap(), "/run/fake.sock").await.unwrap();
        runtime.measure_disk = Box::new(disk);
        (fake, runtime)
    }

    pub fn node(&self) -> MutexGuard<'_, Node> {
        self.0.lock().unwrap()
    }

    pub fn folder(&self) -> &std::path::Path {
        self.1.path()
    }

    /// The tags of its images.
    pub fn tags(&self) -> BTreeSet<String> {
        self.node().images.iter().flat_map(|image| image.repo_tags.clone()).collect()
    }

    pub async fn until_calls_hang(&self, count: usize) {
        while self.node().hanging < count {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    async fn hang<T>(&self) -> T {
        self.node().hanging += 1;
        std::future::pending().await
    }
}

/// The bytes of a pull that has not ended. If it is cancelled they are freed, unless a lease holds them.
struct Unfinished {
    fake: Fake,
    lease: Option<String>,
    mib: u64,
    /// The image that lands when the pull ends, however it ends.
    landing: Option<Image>,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let mut node = self.fake.node();
        if let Some(image) = self.landing.take() {
            return node.add_image(image);
        }
        match self.lease.as_ref().and_then(|id| node.leases.get_mut(id)) {
            Some(lease) => lease.garbage_mib += self.mib,
            None => node.used_mib -= self.mib,
        }
    }
}

/// As in a real digest, there is no dash in it.
fn layer_of(lease: &str) -> String {
    format!("of:{}", lease.replace('-', "."))
}

fn name_in(spec: Option<ImageSpec>) -> String {
    spec.unwrap_or_default().image
}

#[tonic::async_trait]
impl ImageService for Fake {
    async fn list_images(&self, _: Request<Empty>) -> Reply<Images> {
        Ok(Response::new(Images { images: self.node().images.clone() }))
    }

    async fn image_fs_info(&self, _: Request<Empty>) -> Reply<Filesystems> {
        Ok(Response::new(Default::default()))
    }

    async fn image_status(&self, request: Request<ImageRequest>) -> Reply<ImageStatusResponse> {
        let (name, node) = (name_in(request.into_inner().image), self.node());
        // CRI-O looks for a short name in each registry of its search list.
        let is_named = |tag: &String| *tag == name || !node.is_containerd && tag.ends_with(&format!("/{name}"));
        let image = node.images.iter().find(|image| image.id == name || image.repo_tags.iter().any(is_named)).cloned();
        let config = image.as_ref().and_then(|image| node.configs.get(&image.id)).cloned();
        let config = config.unwrap_or(json!({"rootfs": {"diff_ids": ["sha256:1"]}}));
        let info = [("info".to_owned(), json!({"imageSpec": config}).to_string())].into();
        Ok(Response::new(ImageStatusResponse { image, info }))
    }

    async fn pull_image(&self, request: Request<PullImageRequest>) -> Reply<Empty> {
        let lease = request.metadata().get("containerd-lease").map(|id| id.to_str().unwrap().to_owned());
        let name = name_in(request.into_inner().image);
        self.node().pulls.push(name.clone());
        let remote = self.node().registry[&name].clone();
        let (image, compressed, unpacked) = match remote {
            Remote::Serves { image, .. } if self.node().images.contains(&image) => return Ok(Response::new(Empty {})),
            Remote::Serves { image, compressed, unpacked } => (image, compressed, unpacked),
            Remote::Fails(message) => return Err(Status::unknown(message)),
            Remote::Hangs => self.hang().await,
        };
        let landing = self.node().unstoppable.contains(&name).then(|| image.clone());
        let mut unfinished = Unfinished { fake: self.clone(), lease, mib: 0, landing };
        while unfinished.mib < compressed + unpacked {
            tokio::time::sleep(Duration::from_millis(1)).await;
            let mut node = self.node();
            (unfinished.mib, node.used_mib) = (unfinished.mib + 1, node.used_mib + 1);
            node.peak_mib = node.peak_mib.max(node.used_mib);
            if let Some(lease) = unfinished.lease.as_ref().and_then(|id| node.leases.get_mut(id)) {
                (lease.compressed_mib, lease.written_mib) = (Some(compressed), unfinished.mib);
            }
        }
        unfinished.landing = Some(image);
        Ok(Response::new(Empty {}))
    }

    async fn remove_image(&self, request: Request<ImageRequest>) -> Reply<Empty> {
        let id = name_in(request.into_inner().image);
        let removal = self.node().removals.get(&id).copied();
        if matches!(removal, Some(Removal::Hangs)) {
            return self.hang().await;
        }
        let mut node = self.node();
        if !node.is_containerd && node.containers.iter().any(|container| container.image_id == id) {
            return Err(Status::unknown("image is in use by a container"));
        }
        let position = node.images.iter().position(|image| image.id == id).unwrap();
        if matches!(removal, Some(Removal::KeepsATag | Removal::FailsHalfWay)) {
            let tags = &mut node.images[position].repo_tags;
            tags.drain(..tags.len() - 1);
        } else {
            node.images.remove(position);
        }
        match removal {
            Some(Removal::FailsHalfWay | Removal::FailsAfterRemoving) => Err(Status::unknown("database is locked")),
            _ => Ok(Response::new(Empty {})),
        }
    }
}

#[tonic::async_trait]
impl RuntimeService for Fake {
    async fn version(&self, _: Request<Empty>) -> Reply<VersionResponse> {
        let name = if self.node().is_containerd { "containerd" } else { "cri-o" };
        Ok(Response::new(VersionResponse { runtime_name: name.to_owned(), runtime_version: "2.1.0".to_owned() }))
    }

    async fn status(&self, _: Request<StatusRequest>) -> Reply<Details> {
        let config = json!({"sandboxImage": "registry.k8s.io/pause:3.10"});
        Ok(Response::new(Details { info: [("config".to_owned(), config.to_string())].into() }))
    }

    async fn list_pod_sandbox(&self, _: Request<Empty>) -> Reply<Sandboxes> {
        Ok(Response::new(Default::default()))
    }

    async fn pod_sandbox_status(&self, _: Request<IdRequest>) -> Reply<Details> {
        Err(Status::not_found("no such sandbox"))
    }

    async fn list_containers(&self, _: Request<Empty>) -> Reply<Containers> {
        Ok(Response::new(Containers { containers: self.node().containers.clone() }))
    }

    /// As for a container that has gone since it was listed.
    async fn container_status(&self, _: Request<IdRequest>) -> Reply<ContainerStatusResponse> {
        Err(Status::not_found("no such container"))
    }

    async fn remove_container(&self, request: Request<IdRequest>) -> Reply<Empty> {
        self.node().containers.retain(|container| container.id != request.get_ref().id);
        Ok(Response::new(Default::default()))
    }
}

#[tonic::async_trait]
impl Leases for Fake {
    async fn list(&self, _: Request<leases::Empty>) -> Reply<leases::ListResponse> {
        let lease = |id: &String| leases::Lease { id: id.clone(), ..Default::default() };
        Ok(Response::new(leases::ListResponse { leases: self.node().leases.keys().map(lease).collect() }))
    }

    async fn create(&self, request: Request<leases::CreateRequest>) -> Reply<leases::Empty> {
        let leases::CreateRequest { id, labels } = request.into_inner();
        assert!(labels["containerd.io/gc.expire"].parse::<jiff::Timestamp>().unwrap() > jiff::Timestamp::now());
        if self.node().leases.contains_key(&id) {
            return Err(Status::already_exists(id));
        }
        self.node().leases_made.push(id.clone());
        self.node().leases.insert(id, Lease::default());
        Ok(Response::new(Default::default()))
    }

    async fn delete(&self, request: Request<leases::DeleteRequest>) -> Reply<leases::Empty> {
        let mut node = self.node();
        let lease = node.leases.remove(&request.get_ref().id).ok_or(Status::not_found("no such lease"))?;
        node.used_mib -= lease.garbage_mib;
        let is_held = |resource| node.leases.values().any(|other| other.held.contains(resource));
        let collected: Vec<_> = lease.held.iter().filter(|it| !is_held(it)).map(|it| it.id.clone()).collect();
        node.collected.extend(collected);
        Ok(Response::new(Default::default()))
    }

    async fn add_resource(&self, request: Request<leases::AddResourceRequest>) -> Reply<leases::Empty> {
        let leases::AddResourceRequest { id, resource } = request.into_inner();
        self.node().leases.get_mut(&id).unwrap().held.extend(resource);
        Ok(Response::new(Default::default()))
    }

    /// Each pull has a manifest and one layer, which are named after its lease.
    async fn list_resources(&self, request: Request<leases::ListResourcesRequest>) -> Reply<leases::Resources> {
        let id = request.into_inner().id;
        let resource = |kind: &str, id: String| leases::Resource { id, r#type: kind.to_owned() };
        let resources = vec![
            resource("content", format!("manifest:{id}")),
            resource("ingests", format!("layer-{}", layer_of(&id))),
        ];
        let lease = &self.node().leases[&id];
        let resources = if lease.compressed_mib.is_some() { resources } else { lease.held.clone() };
        Ok(Response::new(leases::Resources { resources }))
    }
}

#[tonic::async_trait]
impl Content for Fake {
    type ReadStream = BoxStream<'static, Result<content::Chunk, Status>>;
    type WriteStream = BoxStream<'static, Result<content::WriteResponse, Status>>;

    async fn write(&self, _: Request<tonic::Streaming<content::WriteRequest>>) -> Reply<Self::WriteStream> {
        Err(Status::unimplemented(NO_SHARING))
    }

    type ListStream = futures::stream::Empty<Result<content::ListResponse, Status>>;

    async fn list(&self, _: Request<content::ListRequest>) -> Reply<Self::ListStream> {
        Ok(Response::new(futures::stream::empty()))
    }

    async fn update(&self, _: Request<content::UpdateRequest>) -> Reply<content::InfoResponse> {
        Err(Status::unimplemented("the fake keeps no labels"))
    }

    async fn abort(&self, _: Request<content::AbortRequest>) -> Reply<content::Empty> {
        Err(Status::unimplemented(NO_SHARING))
    }

    async fn info(&self, request: Request<content::BlobRequest>) -> Reply<content::InfoResponse> {
        request.get_ref().digest.strip_prefix("manifest:").ok_or(Status::not_found("it is still downloading"))?;
        Ok(Response::new(content::InfoResponse { info: Some(content::Blob::default()) }))
    }

    async fn read(&self, request: Request<content::BlobRequest>) -> Reply<Self::ReadStream> {
        let id = request.get_ref().digest.trim_start_matches("manifest:");
        let size = self.node().leases[id].compressed_mib.unwrap() * MIB;
        let json = json!({"layers": [{"digest": "unpacked-before", "size": u32::MAX}, {"digest": layer_of(id), "size": size}]});
        let chunks: Vec<_> = json
            .to_string()
            .as_bytes()
            .chunks(50)
            .map(|data| Ok(content::Chunk { data: data.to_vec().into() }))
            .collect();
        Ok(Response::new(Box::pin(futures::stream::iter(chunks))))
    }

    async fn list_statuses(&self, _: Request<content::Empty>) -> Reply<content::Downloads> {
        let download = |(id, lease): (&String, &Lease)| content::Download {
            r#ref: format!("layer-{}", layer_of(id)),
            offset: lease.written_mib * MIB,
        };
        Ok(Response::new(content::Downloads { statuses: self.node().leases.iter().map(download).collect() }))
    }
}
