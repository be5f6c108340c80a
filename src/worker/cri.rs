//! A client for the runtime's CRI socket.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::Value;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};

use super::containerd::{Containerd, Lease};
use super::grpc::{call, found, leased, within};
use super::messages::image_service_client::ImageServiceClient;
use super::messages::runtime_service_client::RuntimeServiceClient;
use super::messages::*;
use crate::image::StoredImage;
use crate::protocol::{Disk, Fault, Reason};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_REPLY: usize = 64 << 20;

/// Measures the filesystem that holds the runtime's images.
pub type MeasureDisk = Box<dyn Fn() -> Option<Disk>>;

/// The node's container runtime.
pub struct Runtime {
    channel: Channel,
    host_socket: String,
    pub measure_disk: MeasureDisk,
    pub name: String,
    pub version: String,
    /// containerd's own services, which the same socket serves. Other runtimes have only CRI.
    pub containerd: Option<Containerd>,
}

/// An image, with what the runtime says of its configuration.
#[derive(Clone, Debug)]
pub struct Inspected {
    pub image: StoredImage,
    pub built: Option<jiff::Timestamp>,
    /// In Go's words, such as `amd64`.
    pub architecture: Option<String>,
    /// Whether its configuration is known to list no layer, as that of an OCI artifact does.
    pub is_artifact: bool,
    /// The digest that the name it was looked up by stands for. [`Runtime::image`] leaves it out.
    pub digest: Option<String>,
}

impl From<Image> for StoredImage {
    fn from(image: Image) -> Self {
        let named = |names: Vec<String>| names.into_iter().filter(|name| !name.starts_with("<none>")).collect();
        Self { id: image.id, tags: named(image.repo_tags), digests: named(image.repo_digests), bytes: image.size }
    }
}

impl Runtime {
    /// `host_socket` is the same socket's path on the node, which is the one that a user can act on.
    pub async fn connect(socket: &str, host_socket: &str) -> Result<Self, Fault> {
        let channel = Endpoint::from_shared(format!("unix://{socket}")).map(|endpoint| endpoint.connect_lazy());
        let channel =
            channel.map_err(|error| Fault::new(Reason::RuntimeUnreachable, format!("{host_socket}: {error}")))?;
        let host_socket = host_socket.to_owned();
        let measure_disk = Box::new(|| None);
        let mut runtime =
            Self { channel, host_socket, measure_disk, name: String::new(), version: String::new(), containerd: None };
        let version = within(CONNECT_TIMEOUT, runtime.runtime_service().version(Empty {})).await;
        let version = version.map_err(|status| runtime.unreachable(&status))?;
        (runtime.name, runtime.version) = (version.runtime_name, version.runtime_version);
        runtime.containerd = (runtime.name == "containerd").then(|| Containerd::new(runtime.channel.clone()));
        Ok(runtime)
    }

    pub fn disk(&self) -> Option<Disk> {
        (self.measure_disk)()
    }

    pub async fn images(&self) -> Result<Vec<Image>, Fault> {
        Ok(self.list(self.image_service().list_images(Empty {})).await?.images)
    }

    /// The image with this name or ID, if the node has it.
    pub async fn image(&self, name: &str) -> Result<Option<Inspected>, Fault> {
        let reply = self.status(self.image_service().image_status(image_request(name, true))).await?;
        let config = document(&reply.info, "info")["imageSpec"].take();
        Ok(reply.image.map(|image| Inspected {
            image: image.into(),
            built: text(&config["created"]).and_then(|text| text.parse().ok()),
            architecture: text(&config["architecture"]),
            is_artifact: config.is_object() && config["rootfs"]["diff_ids"][0].is_null(),
            digest: None,
        }))
    }

    /// Takes as long as it takes: the job's `nodeTimeout` ends the pod. Dropping the future cancels the pull.
    pub async fn pull(&self, name: &str, auth: Option<AuthConfig>, lease: Option<&Lease>) -> Result<(), Status> {
        let pull = PullImageRequest { image: image_request(name, false).image, auth };
        let request = match lease {
            Some(lease) => leased(&lease.id, pull),
            None => Request::new(pull),
        };
        self.image_service().pull_image(request).await.map(drop)
    }

    pub async fn remove(&self, id: &str) -> Result<(), Status> {
        call(self.image_service().remove_image(image_request(id, false))).await.map(drop)
    }

    pub async fn containers(&self) -> Result<Vec<Container>, Fault> {
        Ok(self.list(self.runtime_service().list_containers(Empty {})).await?.containers)
    }

    pub async fn remove_container(&self, id: &str) -> Result<(), Status> {
        call(self.runtime_service().remove_container(IdRequest { id: id.to_owned(), verbose: false })).await.map(drop)
    }

    /// The images that a container mounts as volumes.
    pub async fn mounted_images(&self, container: &str) -> Result<Vec<String>, Fault> {
        let request = IdRequest { id: container.to_owned(), verbose: false };
        let reply = self.status(self.runtime_service().container_status(request)).await?;
        let mounts = reply.status.into_iter().flat_map(|status| status.mounts);
        Ok(mounts.filter_map(|mount| Some(mount.image?.image)).collect())
    }

    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>, Fault> {
        Ok(self.list(self.runtime_service().list_pod_sandbox(Empty {})).await?.items)
    }

    pub async fn image_of_sandbox(&self, sandbox: &str) -> Result<Option<String>, Fault> {
        let request = IdRequest { id: sandbox.to_owned(), verbose: true };
        let reply = self.status(self.runtime_service().pod_sandbox_status(request)).await?;
        Ok(text(&document(&reply.info, "info")["image"]))
    }

    /// The image for new sandboxes. containerd 2 does not say.
    pub async fn configured_sandbox_image(&self) -> Result<Option<String>, Fault> {
        let reply = self.status(self.runtime_service().status(StatusRequest { verbose: true })).await?;
        Ok(text(&document(&reply.info, "config")["sandboxImage"]))
    }

    pub async fn containerd_root(&self) -> Option<String> {
        self.containerd.as_ref()?;
        let reply = self.status(self.runtime_service().status(StatusRequest { verbose: true })).await.ok()?;
        text(&document(&reply.info, "config")["containerdRootDir"])
    }

    pub async fn filesystems(&self) -> Result<Filesystems, Fault> {
        self.list(self.image_service().image_fs_info(Empty {})).await
    }

    /// Whether it is containerd 2.1 or later. There all pulls queue for the same few downloads, and a layer that another
    /// client is writing takes none of those.
    pub fn has_download_queue(&self) -> bool {
        self.containerd.is_some() && version_numbers(&self.version) >= vec![2, 1]
    }

    pub fn unreachable(&self, status: &Status) -> Fault {
        let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
        let cause = causes.last().map_or(status.message().to_owned(), ToString::to_string);
        Fault::new(Reason::RuntimeUnreachable, format!("no CRI answer from {}: {cause}", self.host_socket))
    }

    async fn list<T>(&self, request: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Fault> {
        call(request).await.map_err(|status| self.unreachable(&status))
    }

    /// Whatever has just gone away gives an empty answer.
    async fn status<T: Default>(&self, request: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Fault> {
        found(call(request).await).map(Option::unwrap_or_default).map_err(|status| self.unreachable(&status))
    }

    fn runtime_service(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_REPLY)
    }

    fn image_service(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_REPLY)
    }
}

/// The first three numbers of a version such as `v1.7.24~ds1`.
pub fn version_numbers(version: &str) -> Vec<u32> {
    let numbers = version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
    numbers.take(3).map_while(|number| number.parse().ok()).collect()
}

fn image_request(name: &str, verbose: bool) -> ImageRequest {
    ImageRequest { image: Some(ImageSpec { image: name.to_owned(), ..ImageSpec::default() }), verbose }
}

/// One of the JSON documents in a verbose answer, or null.
fn document(info: &HashMap<String, String>, key: &str) -> Value {
    info.get(key).and_then(|json| serde_json::from_str(json).ok()).filter(Value::is_object).unwrap_or_default()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_socket_that_nobody_listens_on_is_named_with_its_cause() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("dead.sock");
        drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
        let fault = Runtime::connect(socket.to_str().unwrap(), "/run/dead.sock").await.err().unwrap();
        assert_eq!(fault.reason, Reason::RuntimeUnreachable);
        assert!(fault.message.contains("/run/dead.sock") && fault.message.contains("refused"), "{fault}");
    }
}
