//! What Stowage's processes use: memory and CPU from `/proc`, and API writes from the audit log.

use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::support::*;

pub const MEBIBYTE: f64 = (1 << 20) as f64;

pub struct Process(PathBuf);

impl Process {
    /// Those in this cluster's nodes that run `stowage COMMAND`.
    fn all(command: &str) -> impl Iterator<Item = Self> {
        let (start, cgroup) = (format!("/stowage\0{command}\0"), format!("/{}-node", env("CLUSTER_NAME")));
        let processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| Self(entry.path()));
        processes.filter(move |it| it.read("cmdline").starts_with(&start) && it.read("cgroup").contains(&cgroup))
    }

    pub fn manager() -> Self {
        until("the manager's process", || Self::all("manager").next().ok_or("there is none"))
    }

    /// Empty once the process has ended.
    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.0.join(file)).unwrap_or_default()
    }

    fn mebibytes(&self, field: &str) -> Option<f64> {
        let status = self.read("status");
        let line = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
    }

    /// The highest RSS since the process began, in MiB.
    pub fn peak(&self) -> f64 {
        self.mebibytes("VmHWM:").expect("the process has ended")
    }

    pub fn cpu_seconds(&self) -> f64 {
        let stat = self.read("stat");
        let fields = stat.rsplit_once(')').expect("the process has ended").1.split_whitespace();
        fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
    }
}

/// The highest RSS of any worker meanwhile, in MiB. Looking takes CPU, so `work` must not be timed.
pub fn worker_peak(work: impl FnOnce()) -> f64 {
    let is_over = AtomicBool::new(false);
    let look = || {
        let mut peak = 0.0f64;
        while !is_over.load(Ordering::Relaxed) {
            let workers: Vec<_> = Process::all("worker").collect();
            for _ in 0..10 {
                peak = workers.iter().filter_map(|worker| worker.mebibytes("VmHWM:")).fold(peak, f64::max);
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        peak
    };
    let peak = std::thread::scope(|scope| {
        let looker = scope.spawn(look);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
        looker.join().unwrap()
    });
    assert!(peak > 0.0, "no worker was seen");
    peak
}

/// Counts the manager's writes from now on, failed ones too.
pub struct Writes(u64);

impl Writes {
    pub fn from_now() -> Self {
        Self(std::fs::metadata(audit_log()).unwrap().len())
    }

    /// Renewals of the lease go on whatever else does, and are left out.
    pub fn all(&self) -> impl Iterator<Item = Value> {
        let mut log = std::fs::File::open(audit_log()).unwrap();
        log.seek(SeekFrom::Start(self.0)).unwrap();
        let lines = BufReader::new(log).lines().map_while(Result::ok);
        lines.filter_map(|line| manager_request(&line)).filter(is_write)
    }

    pub fn count(&self) -> f64 {
        self.all().count() as f64
    }
}
