//! What the tests share. Everything here panics on failure, with what it saw.

mod api;
pub mod crafted;
mod failing_registry;
mod gate;
pub mod labelled;
mod manager;
mod nodes;
mod sharing;
mod slow_registry;
pub mod stand_in;
pub mod team;
pub mod tenant;
pub mod webhook;

pub use api::*;
pub use failing_registry::FailingRegistry;
pub use gate::Gate;
pub use manager::*;
pub use nodes::*;
pub use serde_json::{Value, json};
pub use sharing::*;
pub use slow_registry::{Failure, MIB, SlowRegistry};

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub const NAMESPACE: &str = "stowage-system";
const PATIENCE: Duration = Duration::from_secs(120);

/// Leaves a test that cannot run on this cluster, and has it counted as skipped.
#[macro_export]
macro_rules! skip_unless {
    ($condition:expr, $why:expr) => {
        if !$condition {
            return $crate::support::record_skip($why);
        }
    };
}

/// Skips a test that needs what only the local driver has: gates, new nodes, the audit log.
#[macro_export]
macro_rules! local_only {
    () => {
        $crate::skip_unless!($crate::support::env("CLUSTER_DRIVER") == "local", "it needs the local driver")
    };
}

/// The test runner takes a test that returns early for a pass, so `tests/cluster/run-tests` reads skips from a file.
pub fn record_skip(why: &str) {
    // The test runner names each thread after its test.
    let line = format!("{}: {why}\n", std::thread::current().name().unwrap());
    let file = std::fs::File::options().create(true).append(true).open(format!("{}/skipped", env("CLUSTER_DIR")));
    file.unwrap().write_all(line.as_bytes()).unwrap();
}

pub fn env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run these tests with `make e2e`"))
}

/// Prints a measurement, past the test runner's capture.
pub fn report(line: &str) {
    writeln!(std::io::stderr(), "{line}").unwrap();
}

/// Polls until `look` succeeds. Its last error is shown if it never does.
#[track_caller]
pub fn until<T, E: std::fmt::Display>(what: &str, mut look: impl FnMut() -> Result<T, E>) -> T {
    let factor = std::env::var("CLUSTER_TIMEOUT_FACTOR").map_or(1, |factor| factor.parse().unwrap());
    let (started, patience) = (Instant::now(), PATIENCE * factor);
    loop {
        match look() {
            Ok(found) => return found,
            Err(seen) if started.elapsed() > patience => panic!("timed out waiting for {what}; last seen: {seen}"),
            Err(_) => std::thread::sleep(
                (started.elapsed() / 20).clamp(Duration::from_millis(100), Duration::from_millis(500)),
            ),
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || if holds() { Ok(()) } else { Err("it does not hold") });
}

/// Standard output and error together: `Ok` if the program succeeded.
pub fn attempt(program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}

#[track_caller]
pub fn run(program: &str, arguments: &[&str]) -> String {
    attempt(program, arguments, "").unwrap_or_else(|error| panic!("{program} {arguments:?}: {error}"))
}

#[track_caller]
pub fn kubectl(arguments: &[&str]) -> String {
    run("kubectl", arguments)
}

pub const CLUSTER: &str = "tests/cluster/cluster";

/// Runs `tests/cluster/cluster`.
#[track_caller]
pub fn cluster(arguments: &[&str]) -> String {
    run(CLUSTER, arguments)
}

/// Undoes something when the test ends, whether or not it passed.
pub struct Undo(Option<Box<dyn FnOnce()>>);

pub fn undo(action: impl FnOnce() + 'static) -> Undo {
    Undo(Some(Box::new(action)))
}

impl Drop for Undo {
    fn drop(&mut self) {
        let outcome = self.0.take().map(|action| std::panic::catch_unwind(std::panic::AssertUnwindSafe(action)));
        assert!(std::thread::panicking() || !matches!(outcome, Some(Err(_))), "cleaning up failed");
    }
}

/// Shorthands for reading JSON.
pub trait Json {
    /// The string, or nothing.
    fn text(&self) -> &str;
    /// The array's items, or none.
    fn items(&self) -> &[Value];
    /// An object's status condition, or null.
    fn condition(&self, kind: &str) -> &Value;
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn condition(&self, kind: &str) -> &Value {
        self["status"]["conditions"].items().iter().find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

/// Waits until a condition of the present generation is true, and returns it.
#[track_caller]
pub fn until_true(object: &Object, kind: &str) -> Value {
    let holds = |it: &Value| {
        it.condition(kind)["status"] == "True"
            && it.condition(kind)["observedGeneration"] == it["metadata"]["generation"]
    };
    object.until(kind, holds).condition(kind).clone()
}

/// Creates a NodeImagePolicy.
#[track_caller]
pub fn policy(name: &str, spec: Value) -> Object {
    create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", name, spec))
}

/// Creates an ImageJob.
#[track_caller]
pub fn start_job(name: &str, spec: Value) -> Object {
    create(manifest_of("eraser.sh/v1", "ImageJob", "", name, spec))
}

/// Waits for an ImageJob to complete or fail, and returns its status.
#[track_caller]
pub fn final_status(job: &Object) -> Value {
    let status = job.until("the job to finish", |job| matches!(job["status"]["phase"].text(), "Completed" | "Failed"))
        ["status"]
        .take();
    let count = |field: &str| status[field].as_i64().unwrap();
    assert_eq!(count("desired"), count("succeeded") + count("failed") + count("skipped"), "{status:#}");
    status
}

/// Waits for an ImageJob to finish in `phase`, and returns its status.
#[track_caller]
pub fn ends(job: &Object, phase: &str) -> Value {
    let status = final_status(job);
    assert_eq!(status["phase"], phase, "{status:#}");
    status
}

/// Runs an ImageJob that must complete, deletes it, and returns its status.
#[track_caller]
pub fn complete(name: &str, spec: Value) -> Value {
    ends(&start_job(name, spec), "Completed")
}

/// The images of a job's status that had this outcome, sorted.
pub fn images_with(status: &Value, outcome: &str) -> Vec<String> {
    let rows = status["images"].items().iter().filter(|row| row["outcome"] == outcome);
    let mut images: Vec<_> = rows.map(|row| row["image"].text().to_owned()).collect();
    images.sort();
    images
}

/// A pod in the default namespace that runs an image on a node, and has started.
#[track_caller]
pub fn run_pod(name: &str, node: &str, image: &str, pull_policy: &str) -> Object {
    let containers = json!([{"name": "main", "image": image, "imagePullPolicy": pull_policy}]);
    let spec = json!({"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": containers});
    let pod = create(manifest_of("v1", "Pod", "default", name, spec));
    pod.until("the pod to run", |pod| pod["status"]["phase"] == "Running");
    pod
}
