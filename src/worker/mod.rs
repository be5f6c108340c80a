//! The node side: carries out one order against the container runtime.

mod artifacts;
pub mod choose;
mod containerd;
mod credentials;
mod cri;
mod disk;
mod download;
pub mod launcher;
mod messages;
mod pull;
mod relay;
mod remove;
#[cfg(test)]
mod tests;
mod trivy;
mod usage;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use jiff::Timestamp;

use self::cri::Runtime;
use self::usage::Usage;
use crate::protocol::{
    Fault, Item, ORDER_DIR, ORDER_FILE, ORDER_LIFE, Order, Reason, Record, SECRETS_DIR, SOCKET_PATH, Task, clip, size,
};

const TERMINATION_LOG: &str = "/dev/termination-log";

pub async fn run() -> ExitCode {
    let mut stopped = std::pin::pin!(launcher::stopped());
    // A worker that is stopped leaves no result, so that the manager does not take its task for a failed one.
    let prepared = tokio::select! {
        prepared = prepare() => prepared,
        () = &mut stopped => return ExitCode::FAILURE,
    };
    let record = match prepared {
        Ok((order, runtime)) => match carry_out_until(stopped, &runtime, &order.task, Path::new(SECRETS_DIR)).await {
            Some(record) => record,
            None => return ExitCode::FAILURE,
        },
        Err(fault) => Record::stopped_by(fault),
    };
    if let Some(fault) = &record.summary.fault {
        say(&fault.to_string());
    }
    print_line(&record.to_line());
    if let Err(error) = std::fs::write(TERMINATION_LOG, record.summary.to_message()) {
        say(&format!("cannot write {TERMINATION_LOG}: {error}"));
        return ExitCode::FAILURE;
    }
    if record.summary.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn prepare() -> Result<(Order, Runtime), Fault> {
    let text = std::fs::read_to_string(Path::new(ORDER_DIR).join(ORDER_FILE));
    let order = text.map_err(|error| format!("the order cannot be read: {error}")).and_then(|text| Order::parse(&text));
    let order = order.map_err(|message| Fault::new(Reason::WorkerFailed, message))?;
    check_age(&order, Timestamp::now())?;
    let runtime = Runtime::connect(SOCKET_PATH, &order.host_socket, Box::new(disk::measure)).await?;
    Ok((order, runtime))
}

/// Returns `None` if `stopped` comes first. What the unfinished pulls have written is then freed.
async fn carry_out_until(
    stopped: impl Future<Output = ()>,
    runtime: &Runtime,
    task: &Task,
    secrets: &Path,
) -> Option<Record> {
    tokio::select! {
        record = carry_out(runtime, task, secrets) => return Some(record),
        () = stopped => {}
    }
    runtime.containerd.as_ref()?.release_all().await;
    None
}

async fn carry_out(runtime: &Runtime, task: &Task, secrets: &Path) -> Record {
    let (began, mut usage, mut record) = (Timestamp::now(), Usage::default(), Record::default());
    let outcome = match task {
        Task::Pull(task) => pull::pull(runtime, task, secrets, &mut record).await,
        Task::Measure { images, known } => pull::measure(runtime, images, known, &mut record).await,
        Task::Survey(selection) => remove::survey(runtime, &mut usage, selection, &mut record).await,
        Task::Trivy(task) => trivy::scan(runtime, task, &mut record).await,
        Task::Relay(selection) => relay::relay(runtime, &mut usage, selection, &mut record).await,
        Task::Remove(task) => remove::remove(runtime, &mut usage, task, &mut record).await,
    };
    record.summary.fault = outcome.err();
    let snapshot = usage.snapshot(runtime, began).await;
    record.node = snapshot.inspect_err(|fault| say(&format!("no image list: {fault}"))).ok();
    if let (Task::Measure { .. }, Some(snapshot)) = (task, &mut record.node) {
        // The kubelet's pulls began before this worker did, at a time that it does not know.
        snapshot.began = None;
    }
    record
}

fn check_age(order: &Order, now: Timestamp) -> Result<(), Fault> {
    let removes = matches!(&order.task, Task::Remove(task) if !task.dry_run);
    // An order from the future would be good for longer than its life.
    if removes && !(ORDER_LIFE.before(order.issued)..=ORDER_LIFE.after(order.issued)).contains(&now) {
        let message = format!(
            "nothing was removed: the order of {:.0} is good for {ORDER_LIFE}, and the node's clock says {now:.0}",
            order.issued
        );
        return Err(Fault::new(Reason::OrderExpired, message));
    }
    Ok(())
}

/// One line of the log, for people. The prefix keeps any text from passing for a record.
fn say(line: &str) {
    print_line(&format!("{:.3} {}", Timestamp::now(), clip(line, 2000)));
}

fn print_line(line: &str) {
    // The test runner hides only what `println!` writes, which would panic on a closed pipe.
    if cfg!(test) {
        println!("{line}");
    } else {
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

fn report(record: &mut Record, item: Item) {
    say(&format!("{:?} {} {} {}", item.outcome, item.image, size(item.bytes), item.why));
    record.items.push(item);
}
