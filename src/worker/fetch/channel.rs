//! A worker's channel with the manager, over which it reports its progress and its layers.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use tokio::time::{Instant, sleep, timeout};

use super::scheduler::{Puller, STALL, Scheduler, Time};
use super::state::{Shared, State};
use crate::https::{self, Identity};
use crate::protocol::{
    Answer, CERTIFICATE_FILE, ChannelTerms, KEY_FILE, MANAGER_FILE, ManagerEndpoint, PROGRESS_AFTER, Peer,
    PullProgress, REPORTS_PATH, Report, Stage,
};
use crate::worker::log::say;

const TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const LARGEST_ANSWER: usize = 8 << 20;
const MEASURE: Duration = Duration::from_secs(1);

/// The job's key, and what the worker reports. It connects only once it has something to say.
pub struct Channel {
    pub terms: ChannelTerms,
    pub identity: Identity,
    pub shared: Shared,
    /// It is read for each report, since a new leader rewrites it.
    endpoint_file: PathBuf,
}

impl Channel {
    /// `folder` holds the job's key and the manager's endpoint. `address` is where this worker would serve layers.
    pub fn open(terms: &ChannelTerms, folder: &Path, address: Peer, puller: Puller) -> Result<Self, https::Error> {
        let read = |file| {
            std::fs::read_to_string(folder.join(file)).map_err(|error| format!("Secret {}: {error}", terms.secret))
        };
        Ok(Self {
            terms: terms.clone(),
            identity: Identity { certificate: read(CERTIFICATE_FILE)?, key: read(KEY_FILE)? },
            shared: Shared::new(Scheduler::new(puller), Report::new(terms.pod.clone(), address)),
            endpoint_file: folder.join(MANAGER_FILE),
        })
    }

    /// Posts reports, for as long as there is anything to report.
    pub async fn run(&self) -> Infallible {
        // One more report tells the manager that nothing is left.
        let mut has_told_anything = false;
        loop {
            let next_report = |state: &State, now| {
                let mut report = state.report.clone();
                state.scheduler.describe(&mut report, now);
                let Report { layers, pulls, images, copying, stage, .. } = &report;
                let has_anything = !layers.is_empty()
                    || !pulls.is_empty()
                    || !images.is_empty()
                    || !copying.is_empty()
                    || *stage != Stage::Pulling;
                ((has_anything || has_told_anything) && !state.answer.may_leave).then_some((
                    report,
                    state.revision,
                    has_anything,
                ))
            };
            let (report, revision, has_anything) = self.shared.until(next_report).await;
            has_told_anything = has_anything;
            let outcome = timeout(TIMEOUT, self.post(&report)).await.unwrap_or_else(|late| Err(late.into()));
            let pause = self.take_in(outcome);
            let _ = timeout(pause, self.shared.until_true(|state, _| state.revision != revision)).await;
        }
    }

    /// Returns how long to wait before the next report.
    fn take_in(&self, outcome: Result<Option<Answer>, https::Error>) -> Duration {
        let mut pause = PAUSE_AFTER_FAILURE;
        self.shared.change(|state, now| {
            let was_unanswered = std::mem::replace(&mut state.is_unanswered, outcome.is_err());
            match outcome {
                Ok(Some(answer)) => {
                    pause = answer.next_report_in.as_std();
                    state.scheduler.answered(&answer.feeds, now);
                    state.answer = answer;
                }
                Ok(None) => {
                    state.scheduler.job_ended();
                    state.answer.may_leave = true;
                }
                Err(error) => {
                    if !was_unanswered {
                        say(&format!("cannot report to the manager: {error}"));
                    }
                    state.scheduler.unanswered(error.to_string(), now);
                }
            }
        });
        pause
    }

    /// `None` if the job has ended.
    async fn post(&self, report: &Report) -> Result<Option<Answer>, https::Error> {
        let manager: ManagerEndpoint = serde_json::from_slice(&std::fs::read(&self.endpoint_file)?)?;
        let request = Request::post(format!("{REPORTS_PATH}{}", self.terms.job))
            .header(header::AUTHORIZATION, format!("Bearer {}", self.identity.token()));
        let connector = https::connector(&manager.certificate)?;
        let response = https::send(&connector, manager.address, request, serde_json::to_vec(report)?.into(), TIMEOUT);
        let response = response.await.map_err(|error| format!("{}: {error}", manager.address))?;
        match response.status() {
            StatusCode::OK => {
                let body = Limited::new(response.into_body(), LARGEST_ANSWER).collect().await?;
                Ok(Some(serde_json::from_slice(&body.to_bytes())?))
            }
            StatusCode::GONE => Ok(None),
            status => Err(format!("{} answered {status}", manager.address).into()),
        }
    }

    /// Whether waiting for the manager is in vain. A worker that does not share has little to wait for.
    pub fn has_lost_manager(&self, state: &State, now: Time) -> bool {
        let has_never_answered = state.is_unanswered && state.scheduler.problem().is_some();
        state.scheduler.has_lost_manager(now) || !self.terms.shares && has_never_answered
    }

    /// Returns once nobody needs this worker. Without a manager, it stays for the peers that it is serving.
    pub async fn until_dismissed(&self) {
        let is_dismissed = |state: &State, now: Time| {
            let is_serving = state.last_served.is_some_and(|last| now - last <= STALL);
            state.answer.may_leave || self.has_lost_manager(state, now) && !is_serving
        };
        self.shared.until_true(is_dismissed).await;
    }

    /// Reports the progress of one image's pull, until the future is dropped. `bytes` gives those that have arrived
    /// and those that are to, if it knows.
    pub async fn show_progress(&self, index: usize, bytes: impl AsyncFn() -> Option<(u64, u64)>) -> Infallible {
        let began = Instant::now();
        sleep(PROGRESS_AFTER.as_std()).await;
        let row = Row { shared: &self.shared, index };
        loop {
            let (bytes_done, bytes_total) = bytes().await.unwrap_or_default();
            row.set(Some(PullProgress { index, seconds: began.elapsed().as_secs() as u32, bytes_done, bytes_total }));
            sleep(MEASURE).await;
        }
    }
}

/// Takes a pull out of the report when it is dropped.
struct Row<'a> {
    shared: &'a Shared,
    index: usize,
}

impl Row<'_> {
    fn set(&self, progress: Option<PullProgress>) {
        self.shared.change(|state, _| {
            state.report.pulls.retain(|pull| pull.index != self.index);
            state.report.pulls.extend(progress);
        });
    }
}

impl Drop for Row<'_> {
    fn drop(&mut self) {
        self.set(None);
    }
}
