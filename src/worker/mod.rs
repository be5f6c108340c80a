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
mod origin;
mod pins;
mod pull;
mod relay;
mod remove;
mod share;
#[cfg(test)]
mod tests;
mod trivy;
mod usage;

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;

use jiff::Timestamp;

use self::cri::Runtime;
use self::pull::Peers;
use self::share::{Channel, Sharing};
use self::usage::Usage;
use crate::https;
use crate::protocol::{
    CHANNEL_DIR, ChannelTerms, Fault, Item, ORDER_DIR, ORDER_FILE, ORDER_LIFE, Order, PEER_PORT, POD_IP_VARIABLE,
    PullTask, Reason, Record, SECRETS_DIR, SOCKET_PATH, Snapshot, Task, clip, size,
};

const TERMINATION_LOG: &str = "/dev/termination-log";

pub async fn run() -> ExitCode {
    let mut stopped = std::pin::pin!(launcher::stopped());
    // A worker that is stopped leaves no result, so that the manager does not take its task for a failed one.
    let prepared = tokio::select! {
        prepared = prepare() => prepared,
        () = &mut stopped => return ExitCode::FAILURE,
    };
    let (order, runtime) = match prepared {
        Ok(prepared) => prepared,
        Err(fault) => return conclude(&Record::stopped_by(fault)),
    };
    let pull_task = if let Task::Pull(task) = &order.task { Some(task) } else { None };
    let channel =
        pull_task.and_then(|task| task.channel.as_ref()).map(|terms| open_channel(terms).map_err(|it| it.to_string()));
    let sharing =
        pull_task.zip(channel.as_ref()).and_then(|(task, it)| Sharing::new(&runtime, task, it.as_ref().ok()?));
    let (peers, mut exit_code) = (Peers { channel: channel.as_ref(), sharing }, ExitCode::FAILURE);
    let work = async {
        exit_code = conclude(&carry_out(&runtime, &order.task, Path::new(SECRETS_DIR), &peers).await);
        if let Some(sharing) = &peers.sharing {
            sharing.serve().await;
        }
    };
    run_until(stopped, work, &runtime).await;
    exit_code
}

/// Reports the result, in the log and in the termination message.
fn conclude(record: &Record) -> ExitCode {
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

fn open_channel(terms: &ChannelTerms) -> Result<Channel, https::Error> {
    let address = SocketAddr::new(std::env::var(POD_IP_VARIABLE)?.parse()?, PEER_PORT);
    Channel::open(terms, Path::new(CHANNEL_DIR), address)
}

async fn prepare() -> Result<(Order, Runtime), Fault> {
    let text = std::fs::read_to_string(Path::new(ORDER_DIR).join(ORDER_FILE));
    let order = text.map_err(|error| format!("the order cannot be read: {error}")).and_then(|text| Order::parse(&text));
    let order = order.map_err(|message| Fault::new(Reason::WorkerFailed, message))?;
    check_age(&order, Timestamp::now())?;
    let runtime = Runtime::connect(SOCKET_PATH, &order.host_socket, Box::new(disk::measure)).await?;
    Ok((order, runtime))
}

/// Does `work`, unless `stopped` comes first. Then it frees what unfinished pulls have written, and what was served.
async fn run_until(stopped: impl Future<Output = ()>, work: impl Future<Output = ()>, runtime: &Runtime) {
    tokio::select! {
        () = work => {}
        () = stopped => {}
    }
    if let Some(containerd) = &runtime.containerd {
        containerd.release_all().await;
    }
}

async fn carry_out<'a>(runtime: &'a Runtime, task: &Task, secrets: &Path, peers: &Peers<'a>) -> Record {
    let (began, mut usage, mut record) = (Timestamp::now(), Usage::default(), Record::default());
    let outcome = match task {
        Task::Pull(task) => pull::pull(runtime, task, secrets, peers, &mut record).await,
        Task::Measure { images, .. } => pull::measure(runtime, images, &mut record).await,
        Task::Survey(selection) => remove::survey(runtime, &mut usage, selection, &mut record).await,
        Task::Trivy(task) => trivy::scan(runtime, task, &mut record).await,
        Task::Relay(selection) => relay::relay(runtime, &mut usage, selection, &mut record).await,
        Task::Remove(task) => remove::remove(runtime, &mut usage, task, &mut record).await,
    };
    record.summary.fault = outcome.err();
    let mut pins_set_for = None;
    if let Task::Pull(PullTask { pins: Some(pins), .. }) | Task::Measure { pins: Some(pins), .. } = task {
        match pins::set(runtime, pins).await {
            Ok(()) => pins_set_for = Some(pins.policy.clone()),
            Err(fault) => pull::warn(&mut record, "", fault),
        }
    }
    let snapshot = usage.snapshot(runtime, began).await.map(|snapshot| Snapshot { pins_set_for, ..snapshot });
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
