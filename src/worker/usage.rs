//! Which images the node is using. The runtime would remove any of them if asked.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::cri::Runtime;
use super::messages::{Container, ContainerState};
use super::{kept_layers, pins};
use crate::image::{Name, Reference, StoredImage};
use crate::protocol::{Fault, PULL_CONTAINER, Snapshot};

const MAX_PINNED_TAGS: usize = 500;

/// Texts that runtimes give for images: IDs, with or without their prefix, and names in any form.
#[derive(Clone, Debug, Default)]
pub struct Mentions(HashSet<String>);

impl Mentions {
    fn key(text: &str) -> String {
        let hash = text.rsplit_once("sha256:").map_or(text, |(_, hash)| hash);
        if hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return hash.to_owned();
        }
        let name = Name::split(text);
        format!("{}:{}", name.repository(), name.digest.or(name.tag).unwrap_or("latest"))
    }

    pub fn include(&self, image: &StoredImage) -> bool {
        image.names().chain([image.id.as_str()]).any(|text| self.0.contains(&Self::key(text)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T: AsRef<str>> FromIterator<T> for Mentions {
    fn from_iter<I: IntoIterator<Item = T>>(texts: I) -> Self {
        Self(texts.into_iter().filter(|text| !text.as_ref().is_empty()).map(|text| Self::key(text.as_ref())).collect())
    }
}

/// The images that the node's containers and sandboxes use.
#[derive(Clone, Debug, Default)]
pub struct InUse {
    pub containers: Mentions,
    pub sandboxes: Mentions,
}

impl InUse {
    pub fn why(&self, image: &StoredImage) -> Option<&'static str> {
        let sandbox = self.sandboxes.include(image).then_some("it is the sandbox (pause) image");
        sandbox.or(self.containers.include(image).then_some("a container uses it"))
    }
}

/// Remembers what cannot change about a container or sandbox, so that looking again is cheap.
#[derive(Default)]
pub struct Usage {
    volumes: HashMap<String, Vec<String>>,
    sandboxes: HashMap<String, Option<String>>,
    /// The names with both a tag and a digest that containers were started from. A runtime lists only the digest.
    pinned_tags: BTreeSet<Reference>,
}

impl Usage {
    pub async fn look(&mut self, runtime: &Runtime) -> Result<InUse, Fault> {
        if self.sandboxes.is_empty() {
            self.sandboxes.insert(String::new(), runtime.configured_sandbox_image().await?);
        }
        for sandbox in runtime.sandboxes().await? {
            if let Entry::Vacant(entry) = self.sandboxes.entry(sandbox.id) {
                let image = runtime.image_of_sandbox(entry.key()).await?;
                entry.insert(image);
            }
        }
        let mut used = Vec::new();
        for container in runtime.containers().await?.into_iter().filter(|container| !is_spent_puller(container)) {
            if !self.volumes.contains_key(&container.id) {
                self.volumes.insert(container.id.clone(), runtime.mounted_images(&container.id).await?);
            }
            used.extend(self.volumes.get(&container.id).into_iter().flatten().cloned());
            let image = container.image.unwrap_or_default();
            let has_both = |name: &Reference| name.name().tag.is_some() && name.name().digest.is_some();
            if image.user_specified_image.contains('@') {
                self.pinned_tags.extend(image.user_specified_image.parse().ok().filter(has_both));
            }
            used.extend([image.image, container.image_ref, container.image_id]);
        }
        Ok(InUse { containers: used.into_iter().collect(), sandboxes: self.sandboxes.values().flatten().collect() })
    }

    pub async fn snapshot(&mut self, runtime: &Runtime, began: jiff::Timestamp) -> Result<Snapshot, Fault> {
        let used = self.look(runtime).await?;
        let taken = Some(jiff::Timestamp::now());
        let images = runtime.images().await?;
        let (pins, cannot_pin) = (pins::list(runtime, &images).await, pins::pinning_service(runtime).is_none());
        let images: Vec<_> = images.into_iter().map(StoredImage::from).collect();
        let (layers, discards_layers) = kept_layers::list(runtime, &images).await;
        let (in_use, unused) = images.into_iter().partition(|image| used.why(image).is_some());
        let pinned_tags = self.pinned_tags.iter().take(MAX_PINNED_TAGS).cloned().collect();
        Ok(Snapshot {
            began: Some(began),
            taken,
            in_use,
            unused,
            disk: runtime.disk(),
            pinned_tags,
            pins,
            pins_set_for: None,
            cannot_pin,
            layers,
            discards_layers,
            containerd_root: runtime.containerd_root().await,
        })
    }
}

/// CRI-O does not remove an image while any container has it, not even an exited one of Stowage's helper pods.
/// Returns whether there was any such container.
pub async fn remove_spent_pullers(runtime: &Runtime, image: &StoredImage) -> bool {
    let mut has_removed = false;
    for container in runtime.containers().await.unwrap_or_default().into_iter().filter(is_spent_puller) {
        let names = [container.image.unwrap_or_default().image, container.image_ref, container.image_id];
        if names.iter().collect::<Mentions>().include(image) {
            has_removed |= runtime.remove_container(&container.id).await.is_ok();
        }
    }
    has_removed
}

fn is_spent_puller(container: &Container) -> bool {
    container.state() == ContainerState::ContainerExited
        && container.metadata.as_ref().is_some_and(|it| it.name.starts_with(PULL_CONTAINER))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{hash, stored};

    #[test]
    fn recognises_an_image_however_a_runtime_names_it() {
        let image = stored(1, &["docker.io/library/app:1", &format!("docker.io/library/app@{}", hash(2))]);
        let mentioned = |text: &str| [text].into_iter().collect::<Mentions>().include(&image);
        for text in [
            &hash(1),
            &hash(1)[7..],
            "app:1",
            &format!("docker-pullable://app@{}", hash(2)),
            &format!("app:9@{}", hash(2)),
        ] {
            assert!(mentioned(text), "{text}");
        }
        for text in ["", "app", "app:2", &hash(3)] {
            assert!(!mentioned(text), "{text}");
        }
    }
}
