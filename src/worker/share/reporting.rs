//! Posts the worker's reports to the manager, for as long as it has anything to report.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use tokio::time::{Instant, timeout};

use super::state::{Link, Shared};
use crate::https;
use crate::protocol::{Answer, ManagerEndpoint, REPORTS_PATH, Report};
use crate::worker::say;

const TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
const LARGEST_ANSWER: usize = 8 << 20;

/// The worker's end of the channel.
pub struct Reporter {
    pub shared: Shared,
    pub job: String,
    pub token: String,
    /// It is read for each report, since a new leader rewrites it.
    pub endpoint_file: PathBuf,
}

impl Reporter {
    pub async fn run(self) -> Infallible {
        // One more report tells the manager that nothing is left.
        let mut has_told_anything = false;
        loop {
            let news = self.shared.until(|state| {
                let has_anything = state.has_anything_to_report();
                let is_due =
                    (has_anything || has_told_anything) && state.link != Link::Closed && !state.answer.may_leave;
                is_due.then(|| (state.whole_report(), state.revision, has_anything))
            });
            let (report, revision, has_anything) = news.await;
            has_told_anything = has_anything;
            let pause = self.take_in(self.post(&report).await, revision);
            let _ = timeout(pause, self.shared.until(|state| (state.revision != revision).then_some(()))).await;
        }
    }

    /// Returns how long to wait before the next report. `revision` is that of the state which was reported.
    fn take_in(&self, outcome: Result<Option<Answer>, https::Error>, revision: u64) -> Duration {
        let mut pause = PAUSE_AFTER_FAILURE;
        self.shared.update(|state| match (outcome, &state.link) {
            (Ok(Some(answer)), _) => {
                (pause, state.link, state.report.has_had_answer) = (answer.next_report_in.as_std(), Link::Up, true);
                if state.revision == revision {
                    state.take_in(answer);
                }
            }
            (Ok(None), _) => state.link = Link::Closed,
            (Err(_), Link::Down { .. }) => {}
            (Err(error), _) => {
                say(&format!("cannot report to the manager: {error}"));
                state.link =
                    Link::Down { since: state.report.has_had_answer.then(Instant::now), cause: error.to_string() };
            }
        });
        pause
    }

    /// `None` if the job has ended.
    async fn post(&self, report: &Report) -> Result<Option<Answer>, https::Error> {
        let manager: ManagerEndpoint = serde_json::from_slice(&std::fs::read(&self.endpoint_file)?)?;
        let request = Request::post(format!("{REPORTS_PATH}{}", self.job))
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token));
        let (connector, body) = (https::connector(&manager.certificate)?, serde_json::to_vec(report)?.into());
        let response = https::send(&connector, manager.address, request, body, TIMEOUT).await;
        let response = response.map_err(|error| format!("{}: {error}", manager.address))?;
        match response.status() {
            StatusCode::OK => {
                let body = timeout(TIMEOUT, Limited::new(response.into_body(), LARGEST_ANSWER).collect()).await??;
                Ok(Some(serde_json::from_slice(&body.to_bytes())?))
            }
            StatusCode::GONE => Ok(None),
            status => Err(format!("{} answered {status}", manager.address).into()),
        }
    }
}
