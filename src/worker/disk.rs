//! Measures the filesystem that holds the node's images.

use crate::protocol::Disk;

/// This container's root is a snapshot on the image filesystem, so no host folder has to be mounted to measure it.
/// As for the kubelet, blocks that are reserved for root count as used.
pub fn measure() -> Option<Disk> {
    let stats = rustix::fs::statvfs("/").ok().filter(|stats| stats.f_blocks > 0)?;
    let used = stats.f_blocks.saturating_sub(stats.f_bavail);
    Some(Disk::new(used.saturating_mul(stats.f_frsize), stats.f_blocks.saturating_mul(stats.f_frsize)))
}
