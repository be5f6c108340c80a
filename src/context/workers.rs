//! What running workers have reported, for all jobs. The manager's channel writes it, and the job controller reads it.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::api::ImageJob;
use crate::share::JobWorkers;

/// By the job's name.
#[derive(Default)]
pub struct Workers(Mutex<BTreeMap<String, Entry>>);

#[derive(Default)]
struct Entry {
    job_uid: String,
    workers: JobWorkers,
}

impl Workers {
    /// Gives `work` those of one job, and never those of an earlier job of the same name.
    pub fn of<T>(&self, job: &ImageJob, work: impl FnOnce(&mut JobWorkers) -> T) -> T {
        let mut all = self.0.lock();
        let entry = all.entry(job.metadata.name.clone()).or_default();
        if entry.job_uid != job.metadata.uid {
            *entry = Entry { job_uid: job.metadata.uid.clone(), workers: JobWorkers::default() };
        }
        work(&mut entry.workers)
    }

    pub fn forget(&self, job: &str) {
        self.0.lock().remove(job);
    }

    /// For a replica that has stopped leading.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
