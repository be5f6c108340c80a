//! The disk guard's arithmetic: how much a pull may write, and when to stop one.

use std::collections::VecDeque;
use std::time::Duration;

pub use crate::api::DiskLimit;
use crate::protocol::{Disk, Fault, Reason, size};

/// How long a runtime may go on writing after the measurement that should have stopped it.
const REACTION: Duration = Duration::from_millis(100);
/// Faster than any runtime unpacks, in bytes a second.
const FASTEST_WRITE: f64 = 4e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// What a manifest, a log line and the runtime's own database may add to a disk.
const NOISE: u64 = 1 << 20;

impl DiskLimit {
    /// Whether a pull may start or go on that has `bytes` to write. Pass 0 if its size is unknown.
    pub fn check(self, disk: &Disk, bytes: u64) -> Result<(), Fault> {
        match self.room(disk) {
            0 => Err(self.fault(disk, "the pull was not started")),
            room if bytes > room => Err(self.too_large(disk, bytes)),
            _ => Ok(()),
        }
    }

    pub fn too_large(self, disk: &Disk, bytes: u64) -> Fault {
        self.fault(disk, &format!("{} of layers do not fit", size(bytes)))
    }

    /// For a pull that [`DiskWatch`] has stopped, with the disk as it was before that pull and at its end.
    pub fn stopped(self, before: &Disk, after: &Disk) -> Fault {
        let written = size(after.used_bytes.saturating_sub(before.used_bytes));
        self.fault(
            before,
            &format!("the pull was stopped as it neared the limit, with {written} written. Without that"),
        )
    }

    fn fault(self, disk: &Disk, what: &str) -> Fault {
        let message = format!(
            "{what}: the image disk is {}% full ({} of {}), and maxDiskPercent is {}, which leaves {}. \
             Remove unused images, enlarge the disk, or raise maxDiskPercent",
            disk.used_percent,
            size(disk.used_bytes),
            size(disk.capacity_bytes),
            self.percent(),
            size(self.room(disk)),
        );
        Fault::new(Reason::DiskFull, message)
    }
}

/// Follows a disk during a pull, whose unpacked size nobody knows beforehand.
#[derive(Debug)]
pub struct DiskWatch {
    limit: DiskLimit,
    used_at_start: u64,
    /// The measurements of the last [`REACTION`], and one before those.
    recent: VecDeque<Measurement>,
}

#[derive(Debug)]
struct Measurement {
    time: Duration,
    used_bytes: u64,
}

/// What to do after a measurement.
#[derive(Debug, PartialEq)]
pub enum Next {
    MeasureIn(Duration),
    Stop,
}

impl DiskWatch {
    pub fn new(limit: DiskLimit, disk: &Disk) -> Self {
        let first = Measurement { time: Duration::ZERO, used_bytes: disk.used_bytes };
        Self { limit, used_at_start: disk.used_bytes, recent: [first].into() }
    }

    /// Takes in a measurement made `time` after the start. The pull must stop once the disk has less room than it
    /// has lately filled in the time that stopping takes.
    pub fn measured(&mut self, time: Duration, disk: &Disk) -> Next {
        while self.recent.get(1).is_some_and(|next| next.time + REACTION <= time) {
            self.recent.pop_front();
        }
        let earlier = self.recent.iter().map(|measurement| measurement.used_bytes).min().unwrap_or_default();
        self.recent.push_back(Measurement { time, used_bytes: disk.used_bytes });
        let (growth, room) = (disk.used_bytes.saturating_sub(earlier), self.limit.room(disk));
        // A disk that was over the level at the start is no reason to stop a pull that writes nothing.
        if room <= growth + NOISE && disk.used_bytes > self.used_at_start.saturating_add(NOISE) {
            return Next::Stop;
        }
        Next::MeasureIn(Duration::from_secs_f64(room as f64 / FASTEST_WRITE / 4.0).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const MIB: u64 = 1 << 20;
    const LIMIT: DiskLimit = DiskLimit::new(83).unwrap();

    #[test]
    fn a_pull_may_reach_the_level_and_not_start_at_it() {
        for (used, bytes, fits) in [(800, 30, true), (800, 31, false), (829, 0, true), (830, 0, false), (999, 0, false)]
        {
            assert_eq!(LIMIT.check(&Disk::new(used, 1000), bytes).is_ok(), fits, "{bytes} on {used}");
        }
        assert_eq!([99, 100].map(|percent| DiskLimit::new(percent).is_some()), [true, false]);
    }

    #[test]
    fn a_refusal_gives_the_usage_the_limit_and_the_remedy() {
        assert_eq!(
            LIMIT.check(&Disk::new(700 * MIB, 1000 * MIB), 200 * MIB).unwrap_err().to_string(),
            "DiskFull: 200.0Mi of layers do not fit: the image disk is 70% full (700.0Mi of 1000.0Mi), and \
             maxDiskPercent is 83, which leaves 130.0Mi. Remove unused images, enlarge the disk, or raise maxDiskPercent"
        );
    }

    #[test]
    fn a_pull_that_writes_nothing_goes_on_above_the_level() {
        let (before, after) = (Disk::new(900 * MIB, 1000 * MIB), Disk::new(902 * MIB, 1000 * MIB));
        let mut watch = DiskWatch::new(LIMIT, &before);
        assert_eq!(watch.measured(SHORTEST_PAUSE, &before), Next::MeasureIn(SHORTEST_PAUSE));
        assert_eq!(watch.measured(2 * SHORTEST_PAUSE, &after), Next::Stop);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_steady_writer_is_stopped_before_the_level_and_not_long_before(
            capacity in 500..5000u64,
            percent in 0..70u64,
            mebibytes_a_second in 20..1500u64,
        ) {
            let (capacity, rate) = (capacity * MIB, (mebibytes_a_second * MIB) as f64);
            let at = |time: Duration| Disk::new(capacity / 100 * percent + (time.as_secs_f64() * rate) as u64, capacity);
            let mut time = Duration::ZERO;
            let mut watch = DiskWatch::new(LIMIT, &at(time));
            while let Next::MeasureIn(pause) = watch.measured(time, &at(time)) {
                time += pause;
            }
            let level = capacity / 100 * 83;
            prop_assert!(at(time + 2 * SHORTEST_PAUSE).used_bytes < level);
            prop_assert!(at(time + 4 * REACTION).used_bytes > level);
        }
    }
}
