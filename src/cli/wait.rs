//! `stowage wait`, and the wait of the other commands.

use std::str::FromStr;

use kube::api::DynamicObject;
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::names::KindAndName;
use super::output::{Format, print, print_json};
use super::progress::Display;
use super::session::{Failure, Session, decode};
use crate::api::{Conditions, Duration, Kind, Object, Phase, PullRow, Reason, text};

/// Polling needs no more than the permission to get, and outlasts a restart of the API server.
const POLL: Duration = Duration::milliseconds(250);
/// A manager that runs answers within this.
const SILENCE: Duration = Duration::seconds(15);

/// The arguments of `stowage wait`.
#[derive(Debug, clap::Args)]
pub struct Wait {
    /// Such as imagepull/web, imagejob/roll or nodeimagepolicy/gpu
    #[arg(value_name = "KIND/NAME")]
    object: Awaited,
    #[command(flatten)]
    limit: TimeLimit,
}

/// The flag of every command that waits.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct TimeLimit {
    /// How long to wait. 0 is for ever
    #[arg(long, default_value = "1h")]
    pub timeout: Duration,
}

/// An object to wait for.
#[derive(Clone, Debug, PartialEq)]
pub struct Awaited {
    pub kind: Kind,
    pub name: String,
}

impl FromStr for Awaited {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let KindAndName { kind, name } = KindAndName::parse(text, "write KIND/NAME, such as imagepull/web")?;
        let kind = match kind.as_str() {
            "imagepull" | "imagepulls" => Kind::IMAGE_PULL,
            "imagejob" | "imagejobs" => Kind::IMAGE_JOB,
            "nodeimagepolicy" | "nodeimagepolicies" | "policy" => Kind::POLICY,
            _ => return Err("the kind must be imagepull, imagejob or nodeimagepolicy"),
        };
        Ok(Self { kind, name })
    }
}

impl std::fmt::Display for Awaited {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind.name.to_lowercase(), self.name)
    }
}

impl Wait {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        if self.object.kind != Kind::IMAGE_PULL {
            session.warn_of_namespace_flag();
        }
        until_ended(session, &self.object, self.limit).await?.report(session, &self.object)
    }
}

/// Where an object stands.
#[derive(Debug, PartialEq)]
enum State {
    /// Its status is not about its present generation.
    Unanswered,
    Working,
    Succeeded,
    /// It has succeeded, with no node to work on.
    Idle,
    Failed,
}

/// The fields that the three kinds' statuses have in common.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    conditions: Conditions,
    pulling: Vec<PullRow>,
    phase: Phase,
    desired: i64,
}

type Observed = Object<serde::de::IgnoredAny, Status>;

fn state_of(kind: Kind, Object { metadata, status, .. }: &Observed) -> (State, String) {
    let message = |kind| status.conditions.get(kind).map_or(String::new(), |condition| condition.message.clone());
    let success = if status.desired == 0 { State::Idle } else { State::Succeeded };
    match status.phase {
        Phase::Completed => (success, message("Progressing")),
        Phase::Failed => (State::Failed, message("Progressing")),
        _ if status.observed_generation != metadata.generation => (State::Unanswered, String::new()),
        _ if kind == Kind::IMAGE_JOB => (State::Working, message("Progressing")),
        _ if status.conditions.is_true("Stalled") => (State::Failed, message("Stalled")),
        _ if status.conditions.is_true("Ready") => (success, message("Ready")),
        _ if status.conditions.get("Ready").is_some_and(|it| it.because(Reason::Suspended)) => {
            (State::Failed, message("Ready"))
        }
        _ => (State::Working, message("Ready")),
    }
}

/// An object that has succeeded or failed.
pub struct Ended {
    pub object: DynamicObject,
    state: State,
    message: String,
}

impl Ended {
    /// Prints the result, and fails if the object has.
    pub fn report(self, session: &Session, awaited: &Awaited) -> Result<(), String> {
        let message = text::clip(&self.message, 2000);
        if session.format == Format::Json {
            print_json(&self.object)?;
        }
        match self.state {
            State::Failed => return Err(format!("{awaited} failed: {message}")),
            State::Idle => eprintln!("Warning: {awaited} matches no node, so nothing was done"),
            _ => {}
        }
        if session.format == Format::Text { print(&format!("{awaited}: {message}\n")) } else { Ok(()) }
    }
}

/// Shows the object's progress until it succeeds or fails.
pub async fn until_ended(session: &Session, awaited: &Awaited, limit: TimeLimit) -> Result<Ended, String> {
    let api = session.api(awaited.kind, if awaited.kind == Kind::IMAGE_PULL { session.namespace() } else { "" });
    let (started, mut display, mut is_found) = (Instant::now(), Display::default(), false);
    loop {
        let (message, rows) = match session.ask(awaited.kind, api.get(&awaited.name)).await {
            Ok(object) => {
                let observed: Observed = decode(&object)?;
                is_found = true;
                match state_of(awaited.kind, &observed) {
                    (State::Unanswered, _) if started.elapsed() > SILENCE.as_std() => {
                        ("Stowage's manager has not answered: is it running?".to_owned(), Vec::new())
                    }
                    (State::Unanswered | State::Working, message) => (message, observed.status.pulling),
                    (state, message) => return Ok(Ended { object, state, message }),
                }
            }
            Err(Failure::Passing(cause)) if is_found => (cause, Vec::new()),
            Err(Failure::NotFound(_)) if is_found => return Err(format!("{awaited} was deleted during the wait")),
            Err(failure) => return Err(failure.into()),
        };
        display.show(&message, &rows);
        if limit.timeout != Duration::default() && started.elapsed() >= limit.timeout.as_std() {
            let last = if message.is_empty() { "Stowage's manager has not answered" } else { &message };
            return Err(format!("{awaited} is not done after {}, and goes on: {last}", limit.timeout));
        }
        sleep(POLL.as_std()).await;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, from_json};

    #[test]
    fn names_are_read_as_kubectl_writes_them() {
        for text in ["imagepull/web", "ImagePull/web", "imagepulls/web", "imagepull.stowage.dev/web", "imagepull/web\r"]
        {
            assert_eq!(text.parse(), Ok(Awaited { kind: Kind::IMAGE_PULL, name: "web".into() }), "{text}");
        }
        for text in ["web", "imagepull/", "pod/web", "imagepull/../secrets", "imagepull/a?watch=1"] {
            assert!(text.parse::<Awaited>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_status_of_the_present_generation_ends_a_wait() {
        let holds =
            |kind| json!([{"type": kind, "status": "True", "reason": "", "message": "", "lastTransitionTime": at(0)}]);
        for (kind, status, expected) in [
            (
                Kind::IMAGE_PULL,
                json!({"observedGeneration": 1, "desired": 1, "conditions": holds("Ready")}),
                State::Unanswered,
            ),
            (Kind::IMAGE_PULL, json!({"observedGeneration": 1, "conditions": holds("Stalled")}), State::Unanswered),
            (
                Kind::IMAGE_PULL,
                json!({"observedGeneration": 2, "desired": 1, "conditions": holds("Ready")}),
                State::Succeeded,
            ),
            (Kind::IMAGE_PULL, json!({"observedGeneration": 2, "conditions": holds("Ready")}), State::Idle),
            (Kind::POLICY, json!({"observedGeneration": 2, "conditions": holds("Stalled")}), State::Failed),
            (Kind::POLICY, json!({"observedGeneration": 2}), State::Working),
            (Kind::IMAGE_JOB, json!({"observedGeneration": 2, "phase": "Running"}), State::Working),
            (Kind::IMAGE_JOB, json!({"phase": "Failed"}), State::Failed),
            (Kind::IMAGE_JOB, json!({"phase": "Completed", "desired": 3}), State::Succeeded),
        ] {
            let object = from_json(json!({"metadata": {"generation": 2}, "status": status}));
            assert_eq!(state_of(kind, &object).0, expected, "{status}");
        }
    }
}
