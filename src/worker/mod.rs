//! The node side: carries out one order against the container runtime.

mod artifacts;
pub mod choose;
mod containerd;
mod copy;
mod credentials;
mod cri;
mod custom_scanner;
mod disk;
mod download_queue;
mod fetch;
mod growth;
mod grpc;
mod guard;
mod holder;
mod kept_layers;
mod kubelet_feed;
mod kubelet_pull;
pub mod launcher;
mod log;
mod messages;
mod pins;
mod provenance;
mod pull;
mod remove;
mod replica;
mod runtime_pull;
mod session;
mod store;
#[cfg(test)]
mod tests;
mod trivy;
mod unpack;
mod usage;

pub use fetch::scheduler;

use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;

use futures::future::OptionFuture;
use jiff::Timestamp;

use self::containerd::{Files, NodeStore};
use self::cri::Runtime;
use self::fetch::scheduler::Puller;
use self::fetch::{Channel, Peers};
use self::kubelet_pull::KubeletPulls;
use self::log::{TERMINATION_LOG, print_line, say, warn};
use self::session::Session;
use self::usage::Usage;
use crate::https;
use crate::protocol::{
    CHANNEL_DIR, CONTENT_DIR, ChannelTerms, Fault, Fetch, ORDER_DIR, ORDER_FILE, ORDER_LIFE, Order, PEER_PORT,
    POD_IP_VARIABLE, Pins, PullTask, Reason, Record, SECRETS_DIR, SOCKET_PATH, Snapshot, Stage, Task,
};

pub async fn run() -> ExitCode {
    let mut stopped = std::pin::pin!(launcher::stopped());
    // A worker that is stopped leaves no result, so that the manager does not take its task for a failed one.
    let prepared = tokio::select! {
        prepared = prepare() => prepared,
        () = &mut stopped => return ExitCode::FAILURE,
    };
    let mut is_clean = false;
    match prepared {
        Err(fault) => is_clean = conclude(&Record::stopped_by(fault)),
        Ok((Order { task: Task::Pull(task), .. }, runtime)) => {
            run_until(stopped, pull_and_stay(&runtime, &task, &mut is_clean), &runtime).await;
        }
        Ok((order, runtime)) => {
            let work = async { is_clean = conclude(&carry_out(&runtime, &order.task).await) };
            run_until(stopped, work, &runtime).await;
        }
    }
    if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn prepare() -> Result<(Order, Runtime), Fault> {
    let text = std::fs::read_to_string(Path::new(ORDER_DIR).join(ORDER_FILE));
    let order = text.map_err(|error| format!("the order cannot be read: {error}")).and_then(|text| Order::parse(&text));
    let order = order.map_err(|message| Fault::new(Reason::WorkerFailed, message))?;
    check_age(&order, Timestamp::now())?;
    let mut runtime = Runtime::connect(SOCKET_PATH, &order.host_socket).await?;
    let folder = disk::folder_to_measure(&runtime.filesystems().await.unwrap_or_default());
    runtime.measure_disk = Box::new(move || disk::measure(folder?));
    Ok((order, runtime))
}

/// Does `work`, unless `stopped` comes first. Then it frees what unfinished pulls have written, and what was served.
async fn run_until(stopped: impl Future<Output = ()>, work: impl Future<Output = ()>, runtime: &Runtime) {
    let leases = runtime.containerd.as_ref().map(|containerd| &containerd.leases);
    tokio::select! {
        () = work => {}
        () = stopped => {}
        Some(never) = OptionFuture::from(leases.map(|leases| leases.keep_alive())) => match never {},
    }
    OptionFuture::from(leases.map(|leases| leases.release_all())).await;
}

/// Pulls, and then stays for as long as the node's kubelet or any peer needs it.
async fn pull_and_stay(runtime: &Runtime, task: &PullTask, is_clean: &mut bool) {
    let files = open_content_store(runtime).await;
    let lacks_files = runtime.containerd.is_some() && files.is_none();
    let channel = task.channel.as_ref().map(|terms| open_channel(terms, runtime));
    let peers = match (&channel, &runtime.containerd) {
        (None, _) => Err("the job has no key".to_owned()),
        (Some(Err(cause)), _) => Err(format!("the worker has no key: {cause}")),
        (_, None) => Err(format!("the runtime is {}, and only containerd can share", runtime.name)),
        (Some(Ok(channel)), Some(containerd)) => match NodeStore::open(containerd, &channel.terms.pod, files).await {
            Ok(store) => Ok(Peers::new(store, channel, task.unpack_parallelism).await),
            Err(obstacle) => Err(obstacle),
        },
    };
    let channel = channel.as_ref().and_then(|opened| opened.as_ref().ok());
    let session =
        Session { channel, peers: peers.as_ref().ok(), obstacle: peers.as_ref().err().cloned(), ..Session::default() };
    let work = async {
        if task.fetch == Fetch::Serve {
            return hold(runtime, task, &session, is_clean).await;
        }
        let mut record = pull(runtime, task, Path::new(SECRETS_DIR), &session).await;
        let has_large_image = task
            .channel
            .as_ref()
            .is_some_and(|terms| record.summary.bytes_pulled >= terms.min_bytes || !session.kept.borrow().is_empty());
        if lacks_files && (has_large_image || task.fetch == Fetch::Report || !record.summary.for_kubelet.is_empty()) {
            warn(&mut record, "", content_store_not_found(runtime, task).await);
        }
        *is_clean = conclude(&record);
        let has_kubelet = !record.summary.for_kubelet.is_empty();
        if has_kubelet && let Some(record) = measure_after_helper(runtime, task, &session).await {
            *is_clean &= conclude(&record);
        }
        // A container's exit flushes its filesystem, which takes seconds after a large pull. A report is sooner.
        let has_news = channel.is_some_and(|it| it.shared.read(|state, _| !state.report.images.is_empty()));
        if has_large_image || has_kubelet || has_news {
            session.serve(runtime, task, Stage::Serving).await;
        }
    };
    tokio::select! {
        () = work => {}
        Some(never) = OptionFuture::from(channel.map(Channel::run)) => match never {},
        never = kept_layers::drop_whenever_too_full(runtime) => match never {},
    }
}

/// Serves as a holder. Its record corrects the node's inventory, whether or not there is anything to serve.
async fn hold(runtime: &Runtime, task: &PullTask, session: &Session<'_>, is_clean: &mut bool) {
    let mut has_any = false;
    let offer =
        async |_: &mut Usage, _: &mut Record| holder::offer(runtime, task, session).await.map(|any| has_any = any);
    *is_clean = conclude(&with_snapshot(runtime, None, offer).await);
    if has_any {
        session.serve(runtime, task, Stage::Holding).await;
    }
}

fn open_channel(terms: &ChannelTerms, runtime: &Runtime) -> Result<Channel, https::Error> {
    let address = SocketAddr::new(std::env::var(POD_IP_VARIABLE)?.parse()?, PEER_PORT);
    Channel::open(terms, Path::new(CHANNEL_DIR), address, Puller::Runtime { can_split: runtime.has_download_queue() })
}

/// An image's ID is the digest of its config, which is a blob.
async fn open_content_store(runtime: &Runtime) -> Option<Files> {
    runtime.containerd.as_ref()?;
    runtime.images().await.ok()?.iter().find_map(|image| Files::open(Path::new(CONTENT_DIR), &image.id))
}

async fn content_store_not_found(runtime: &Runtime, task: &PullTask) -> Fault {
    let mounted = task.containerd_root.as_ref().map_or(String::new(), |path| format!(", under {path}"));
    let root = runtime.containerd_root().await.map_or(String::new(), |root| format!(". containerd's root is {root}"));
    let message = format!(
        "containerd's content store is not where it was expected{mounted}, so the node passes on only whole layers{root}"
    );
    Fault::new(Reason::ContentStoreNotFound, message)
}

/// Stays beside the kubelet's pull, and returns the record of what that has brought, if the manager asks for one.
async fn measure_after_helper(runtime: &Runtime, task: &PullTask, session: &Session<'_>) -> Option<Record> {
    let channel = session.channel?;
    channel.shared.change_and_report(|state, _| state.report.stage = Stage::BesideHelper);
    let end = async {
        tokio::select! {
            end = channel.shared.until(|state, _| state.answer.kubelet_end.clone()) => end,
            () = channel.until_dismissed() => Default::default(),
        }
    };
    let end = match KubeletPulls::new(runtime, task, session) {
        Some(pulls) => pulls.beside_helper(end).await,
        None => end.await,
    };
    let measure = (!end.to_measure.is_empty()).then(|| Task::Measure {
        images: end.to_measure,
        pins: task.pins.clone(),
        lease_prefix: None,
    })?;
    Some(carry_out(runtime, &measure).await)
}

/// Reports a result, in the log and in the termination message. Returns whether all went well.
fn conclude(record: &Record) -> bool {
    if let Some(fault) = &record.summary.fault {
        say(&fault.to_string());
    }
    print_line(&record.to_line());
    let written = std::fs::write(TERMINATION_LOG, record.summary.to_message());
    written.inspect_err(|error| say(&format!("cannot write {TERMINATION_LOG}: {error}"))).is_ok()
        && record.summary.is_clean()
}

async fn pull(runtime: &Runtime, task: &PullTask, secrets: &Path, session: &Session<'_>) -> Record {
    let work = async |_: &mut Usage, record: &mut Record| pull::pull(runtime, task, secrets, session, record).await;
    with_snapshot(runtime, task.pins.as_ref(), work).await
}

async fn carry_out(runtime: &Runtime, task: &Task) -> Record {
    let work = async |usage: &mut Usage, record: &mut Record| match task {
        Task::Pull(task) => pull::pull(runtime, task, Path::new(SECRETS_DIR), &Session::default(), record).await,
        Task::Measure { images, lease_prefix, .. } => {
            if let Some(prefix) = lease_prefix {
                session::clear_leases(runtime, prefix, images).await;
            }
            pull::measure(runtime, images, record).await
        }
        Task::Survey(selection) => remove::survey(runtime, usage, selection, record).await,
        Task::Trivy(task) => trivy::scan(runtime, task, record).await,
        Task::Relay(selection) => custom_scanner::relay(runtime, usage, selection, record).await,
        Task::Remove(task) => remove::remove(runtime, usage, task, record).await,
    };
    let pins = if let Task::Measure { pins, .. } = task { pins.as_ref() } else { None };
    let mut record = with_snapshot(runtime, pins, work).await;
    if let (Task::Measure { .. }, Some(snapshot)) = (task, &mut record.node) {
        // The kubelet's pulls began earlier, at a time that this does not know.
        snapshot.began = None;
    }
    record
}

/// Does `work`, sets the pins, and adds the node's images to the record.
async fn with_snapshot(
    runtime: &Runtime,
    pins: Option<&Pins>,
    work: impl AsyncFnOnce(&mut Usage, &mut Record) -> Result<(), Fault>,
) -> Record {
    let (began, mut usage, mut record) = (Timestamp::now(), Usage::default(), Record::default());
    kept_layers::drop_if_too_full(runtime).await;
    record.summary.fault = work(&mut usage, &mut record).await.err();
    let mut pins_set_for = None;
    if let Some(pins) = pins {
        match pins::set(runtime, pins).await {
            Ok(()) => pins_set_for = Some(pins.policy.clone()),
            Err(fault) => warn(&mut record, "", fault),
        }
    }
    let snapshot = usage.snapshot(runtime, began).await.map(|snapshot| Snapshot { pins_set_for, ..snapshot });
    record.node = snapshot.inspect_err(|fault| say(&format!("no image list: {fault}"))).ok();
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
