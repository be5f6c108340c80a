//! `stowage manager`: keeps the caches current, and runs the controllers while this replica leads.

mod channel;
mod flags;
mod logging;
mod server;
pub mod uninstall;
mod watches;

pub use flags::Flags;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;

use self::channel::Channel;
use crate::cluster::ApiClient;
use crate::cluster::leader::Election;
use crate::context::Context;
use crate::controllers;
use crate::eraser::{Eraser, otlp};
use crate::kueue::Kueue;
use crate::settings::Settings;
use crate::tenants::Tenants;
use crate::worker::launcher::stopped;

/// Runs until the process is told to stop.
pub async fn run(flags: Flags) -> Result<(), String> {
    logging::init(flags.log_level, flags.log_format);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), namespace = flags.namespace, "starting");

    let api = ApiClient::connect().await.map_err(|error| format!("cannot reach a cluster: {error}"))?;
    let channel = flags.pod_ip.map(Channel::new).transpose().map_err(|error| format!("cannot make a key: {error}"))?;
    let endpoint = channel.as_ref().map(Channel::endpoint);
    let settings = Settings { endpoint, started: jiff::Timestamp::now(), ..flags.settings() };
    let eraser = Eraser::new(settings, &flags.exclusion_namespaces);
    let tenants = Tenants::new(&api);
    let kueue = flags.kueue.then(|| Kueue::new(&api, &tenants));
    let context = Context::new(api, eraser, tenants, kueue, otlp::Exporter::start());
    controllers::register_metrics(&context);

    let identity =
        flags.identity.clone().unwrap_or_else(|| format!("{}-{}", std::process::id(), jiff::Timestamp::now()));
    let election = flags.leader_elect.then(|| Election::new(&context.api, &flags.namespace, &identity));
    let outcome = tokio::select! {
        never = watches::run(&context, &flags) => match never {},
        never = lead(&context, election.as_ref(), channel.as_ref()) => match never {},
        outcome = server::serve(flags.listen, context.clone()) => outcome,
        () = stopped() => Ok(()),
    };
    if let Some(election) = &election {
        election.resign().await;
    }
    outcome
}

/// Builds the controllers anew each time that this replica wins the election, and drops them when it loses the lease.
async fn lead(context: &Arc<Context>, election: Option<&Election<'_>>, channel: Option<&Channel>) -> Infallible {
    loop {
        // An empty cache would read as "no children" and "nothing to protect".
        while watches::why_unready(context).is_some() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        if let Some(election) = election {
            election.win().await;
        }
        context.metrics.leader.set(1);
        tokio::select! {
            () = controllers::run(context) => {}
            Some(()) = OptionFuture::from(election.map(Election::keep)) => {}
            Some(never) = OptionFuture::from(channel.map(|channel| channel.serve(context.clone()))) => match never {},
        };
        *context.workers.lock() = Default::default();
        context.metrics.leader.set(0);
    }
}
