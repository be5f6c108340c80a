//! Where a job's time goes, by the clock of the worker that ends last. The nodes share this machine's clock.

use std::cell::RefCell;

use jiff::Timestamp;
use stowage::protocol::Record;

use crate::figures::{Page, Series};
use crate::support::*;
use crate::timing::time_job;

const STAGES: [&str; 3] = ["until the worker runs", "the worker", "from its end to `Completed`"];

#[derive(Default)]
pub struct Stages(RefCell<[Series; 3]>);

impl Stages {
    /// As [`time_job`], on every node.
    pub fn time(&self, spec: Value) -> (f64, Object) {
        let (total, job) = time_job(spec, nodes().len());
        let completed = Timestamp::now();
        let span = |pod: &Value| {
            let snapshot = Record::from_log(&log_of(pod, "worker")).unwrap().node.unwrap();
            (snapshot.taken.unwrap(), snapshot.began.unwrap())
        };
        let (ended, began) = pods_of(&job.uid).iter().map(span).max().unwrap();
        let [work, after] = [ended.duration_since(began), completed.duration_since(ended)].map(|it| it.as_secs_f64());
        for (series, time) in self.0.borrow_mut().iter_mut().zip([total - work - after, work, after]) {
            series.0.push(time);
        }
        (total, job)
    }

    pub fn rows(&self, page: &mut Page) {
        STAGES.iter().zip(&*self.0.borrow()).for_each(|(what, series)| page.row(&format!("Stowage: {what}"), series));
    }
}
