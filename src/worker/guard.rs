//! The disk guard, for one pull by anyone.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::cri::Runtime;
use super::growth;
use super::store::Store;
use super::unpack::Room;
use crate::limits::disk::{DiskLimit, DiskWatch, Next};
use crate::protocol::{Disk, Fault, Layer, PullTask};

/// Less room than this can be filled while a worker on a busy node waits for the CPU.
const LITTLE_ROOM: u64 = 4 << 30;

/// A runtime that has freed nothing for this long after a pull was stopped has finished cleaning up.
const CLEAN_UP_PAUSE: Duration = Duration::from_millis(300);

/// The limit, and the disk as it was when the pull began.
#[derive(Clone, Copy)]
pub struct Guard<'a> {
    runtime: &'a Runtime,
    pub limit: DiskLimit,
    pub before: Disk,
}

impl<'a> Guard<'a> {
    /// `None` if the guard is off, or the disk cannot be measured.
    pub fn start(runtime: &'a Runtime, task: &PullTask) -> Option<Self> {
        Some(Self { runtime, limit: task.max_disk_percent?, before: runtime.disk()? })
    }

    pub fn room(&self) -> u64 {
        self.limit.room(&self.before)
    }

    /// Whether a pull may start that has `bytes` to write. Pass 0 if its size is unknown.
    pub fn check(&self, bytes: u64) -> Result<(), Fault> {
        self.limit.check(&self.before, bytes)
    }

    /// Returns only if the pull must stop. The pulls that have `is_stopping` in common stop together.
    pub async fn watch(self, is_stopping: &Cell<bool>) -> Fault {
        let (started, mut watch) = (Instant::now(), DiskWatch::new(self.limit, &self.before));
        let disk = || self.runtime.disk().unwrap_or(self.before);
        while !is_stopping.get() {
            match watch.measured(started.elapsed(), &disk()) {
                Next::MeasureIn(pause) => sleep(pause).await,
                Next::Stop => is_stopping.set(true),
            }
        }
        self.limit.stopped(&self.before, &disk())
    }

    /// A runtime cleans up after a cancelled pull in its own time, and the next pull needs that room.
    pub async fn until_freed(self) {
        let used = || self.runtime.disk().map(|disk| disk.used_bytes);
        for _ in 0..100 {
            let before = used();
            sleep(CLEAN_UP_PAUSE).await;
            if used() >= before {
                break;
            }
        }
    }
}

/// The guard's part in the layers that the worker unpacks itself.
pub struct LayerGuard<'a> {
    guard: Option<Guard<'a>>,
    pub has_refused: Cell<bool>,
}

impl<'a> LayerGuard<'a> {
    pub fn new(guard: Option<Guard<'a>>) -> Self {
        Self { guard, has_refused: Cell::new(false) }
    }

    /// The limit and the disk as it is now, if that leaves little room.
    fn tight_disk(&self) -> Option<(DiskLimit, Disk)> {
        let (limit, disk) = (self.guard?.limit, self.guard?.runtime.disk()?);
        (limit.room(&disk) < LITTLE_ROOM).then_some((limit, disk))
    }
}

impl Room for LayerGuard<'_> {
    fn is_ample(&self) -> bool {
        self.tight_disk().is_none()
    }

    /// Where there is little room, the layer is inflated once to see.
    async fn check(&self, store: &impl Store, layer: &Layer) -> Result<(), Fault> {
        let Some((limit, disk)) = self.tight_disk() else { return Ok(()) };
        let room = limit.room(&disk);
        if growth::could_exceed(std::slice::from_ref(layer), room)
            && let Some(bytes) = growth::size_above(store, layer, room).await
        {
            self.has_refused.set(true);
            return Err(limit.too_large(&disk, bytes));
        }
        Ok(())
    }
}
