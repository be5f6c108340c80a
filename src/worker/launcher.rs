//! The commands of the kubelet-pull pod.

use std::path::PathBuf;

use tokio::signal::unix::{SignalKind, signal};

use super::disk;
use super::log::TERMINATION_LOG;
use crate::limits::disk::DiskLimit;
use crate::protocol::{MAX_DISK_PERCENT_VARIABLE, Record};

/// The init container's work: it keeps the kubelet from pulling to a full disk, and copies this binary into a folder
/// that the other containers mount.
#[derive(Debug, clap::Args)]
pub struct Install {
    folder: PathBuf,
    /// Fail if the image disk is this full
    #[arg(long, env = MAX_DISK_PERCENT_VARIABLE, default_value_t = 100)]
    max_disk_percent: u32,
}

impl Install {
    pub fn run(&self) -> Result<(), String> {
        if let Some((limit, disk)) = DiskLimit::new(self.max_disk_percent).zip(disk::measure(disk::ROOT))
            && let Err(fault) = limit.check(&disk, 0)
        {
            let message = Record::stopped_by(fault.clone()).summary.to_message();
            std::fs::write(TERMINATION_LOG, message).map_err(|error| format!("{fault}; and {error}"))?;
            return Err(fault.to_string());
        }
        let copied = std::fs::copy("/proc/self/exe", self.folder.join("stowage"));
        copied.map(drop).map_err(|error| format!("cannot install: {error}"))
    }
}

/// Waits for SIGTERM or SIGINT. A container's first process has no default action for them.
pub async fn stopped() {
    match (signal(SignalKind::terminate()), signal(SignalKind::interrupt())) {
        (Ok(mut terminate), Ok(mut interrupt)) => tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        },
        _ => std::future::pending().await,
    }
}
