//! Pins a policy's images, and lists the node's pins.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tonic::Status;

use super::containerd::Containerd;
use super::cri::{Runtime, version_numbers};
use super::messages::Image;
use crate::protocol::{Fault, Pins, Reason};

const POLL: Duration = Duration::from_millis(50);
const POLLS: usize = 40;

/// containerd's services, if this runtime tells the kubelet of pins.
pub fn pinning_service(runtime: &Runtime) -> Option<&Containerd> {
    runtime.containerd.as_ref().filter(|_| reports_pins(&runtime.version))
}

fn reports_pins(containerd_version: &str) -> bool {
    match version_numbers(containerd_version)[..] {
        [1, 6, patch] => patch >= 22,
        [1, 7, patch] => patch >= 3,
        [major, ..] => major >= 2,
        [] => false,
    }
}

/// Pins those of the images that the node has, and takes the policy's pin off all others.
pub async fn set(runtime: &Runtime, pins: &Pins) -> Result<(), Fault> {
    let Some(containerd) = pinning_service(runtime) else { return Ok(()) };
    let mut records = BTreeSet::new();
    for name in &pins.images {
        // A tag's record is replaced when the tag moves, and the pin must not move with it.
        if let Some(found) = runtime.image(name.as_str()).await? {
            records.extend(found.image.digests.into_iter().chain([found.image.id]));
        }
    }
    let failed = |status: Status| Fault::new(Reason::PinFailed, format!("cannot label an image: {}", status.message()));
    let changed = containerd.set_pins(&pins.policy, &records).await.map_err(failed)?;
    // CRI learns of a label through an event. Some versions never show that a pin has gone.
    for _ in 0..POLLS {
        let is_behind = |image: &Image| changed.get(&image.id).is_some_and(|is_pinned| *is_pinned != image.pinned);
        if changed.is_empty() || !runtime.images().await?.iter().any(is_behind) {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

/// See [`Snapshot::pins`](crate::protocol::Snapshot::pins).
pub async fn list(runtime: &Runtime, images: &[Image]) -> Option<BTreeMap<String, Vec<String>>> {
    let mut by_record = match &runtime.containerd {
        Some(containerd) => containerd.pins().await.ok()?,
        None => BTreeMap::new(),
    };
    let pin = |image: &Image| {
        let names = image.repo_digests.iter().chain([&image.id]);
        let policies: BTreeSet<_> = names.filter_map(|name| by_record.remove(name)).flatten().collect();
        (image.pinned || !policies.is_empty()).then(|| (image.id.clone(), policies.into_iter().collect()))
    };
    Some(images.iter().filter_map(pin).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_which_versions_report_pins() {
        for version in ["1.6.22", "v1.7.3", "1.7.24~ds1", "v2.0.4-k3s2", "2.1.9+unknown"] {
            assert!(reports_pins(version), "{version}");
        }
        for version in ["1.6.20~ds1", "v1.7.2", "1.5.30", "", "unknown"] {
            assert!(!reports_pins(version), "{version}");
        }
    }
}
