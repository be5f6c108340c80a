//! Measures the filesystem that holds the node's images.

use super::messages::{Filesystem, Filesystems};
use crate::protocol::{CONTENT_DIR, Disk};

/// With most snapshotters, this container's root is on the image filesystem, so no host folder has to be mounted.
pub const ROOT: &str = "/";
/// These give each container a filesystem of its own.
const SEPARATE_SNAPSHOTTERS: [&str; 3] = [".devmapper", ".zfs", ".blockfile"];

/// As for the kubelet, blocks that are reserved for root count as used.
pub fn measure(folder: &str) -> Option<Disk> {
    let stats = rustix::fs::statvfs(folder).ok().filter(|stats| stats.f_blocks > 0)?;
    let used = stats.f_blocks.saturating_sub(stats.f_bavail);
    Some(Disk::new(used.saturating_mul(stats.f_frsize), stats.f_blocks.saturating_mul(stats.f_frsize)))
}

/// The folder of this container that is on the filesystem which CRI names. It need not exist.
pub fn folder_to_measure(filesystems: &Filesystems) -> Option<&'static str> {
    fn first(list: &[Filesystem]) -> Option<&str> {
        Some(&list.first()?.id.as_ref()?.mountpoint)
    }
    match (first(&filesystems.images), first(&filesystems.containers)) {
        // CRI names the snapshotter's own folder, which is beside the content store.
        (Some(images), _) if SEPARATE_SNAPSHOTTERS.iter().any(|name| images.ends_with(name)) => Some(CONTENT_DIR),
        (Some(images), Some(containers)) if images != containers => None,
        _ => Some(ROOT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::messages::FilesystemId;

    #[test]
    fn the_root_is_measured_only_where_it_is_on_the_image_filesystem() {
        let list = |path: Option<&str>| {
            Vec::from_iter(path.map(|path| Filesystem { id: Some(FilesystemId { mountpoint: path.to_owned() }) }))
        };
        for (images, containers, expected) in [
            (None, None, Some(ROOT)),
            (Some("/c/io.containerd.snapshotter.v1.overlayfs"), None, Some(ROOT)),
            (Some("/c/io.containerd.snapshotter.v1.devmapper"), None, Some(CONTENT_DIR)),
            (Some("/storage/overlay-images"), Some("/storage/overlay-images"), Some(ROOT)),
            (Some("/images/overlay-images"), Some("/storage/overlay-containers"), None),
        ] {
            assert_eq!(
                folder_to_measure(&Filesystems { images: list(images), containers: list(containers) }),
                expected
            );
        }
    }
}
