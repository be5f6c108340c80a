//! Wires caches, settings and controllers together, and runs them while this replica leads.

mod eraser;
mod flags;
mod kueue;
mod policy;
mod server;
mod wiring;

pub use flags::Flags;

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::wiring::{Wiring, run_all};
use crate::api::Kind;
use crate::cluster::leader::Election;
use crate::cluster::{Api, Cache, Context, Query};
use crate::controllers::job::Jobs;
use crate::pods::{MANAGED, Pod};
use crate::protect::Protection;
use crate::worker::launcher::stopped;

/// Any tenant can put Stowage's label on its own pods.
const POD_BYTES_PER_NAMESPACE: usize = 16 << 20;

pub async fn run(flags: Flags) -> Result<(), String> {
    // Libraries log requests and replies at their lower levels, and errors that are reported here with more context.
    let filter = Targets::new().with_target("stowage", flags.log_level);
    tracing_subscriber::registry().with(tracing_subscriber::fmt::layer().with_target(false)).with(filter).init();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), namespace = flags.namespace, "starting");

    let api = Api::connect().await.map_err(|error| format!("cannot reach a cluster: {error}"))?;
    let mut wiring = wire(api, &flags);
    let tasks = run_all(std::mem::take(&mut wiring.tasks));
    let identity =
        flags.identity.clone().unwrap_or_else(|| format!("{}-{}", std::process::id(), jiff::Timestamp::now()));
    let election = flags.leader_elect.then(|| Election::new(&wiring.context.api, &flags.namespace, &identity));
    let outcome = tokio::select! {
        never = tasks => match never {},
        never = lead(&wiring, election.as_ref()) => match never {},
        outcome = server::serve(flags.listen, &wiring) => outcome,
        () = stopped() => Ok(()),
    };
    if let Some(election) = &election {
        election.resign().await;
    }
    outcome
}

fn wire(api: Api, flags: &Flags) -> Wiring {
    let context = Rc::new(Context {
        nodes: Cache::written_through(&api, Kind::NODE.plural),
        inventories: Cache::written_through(&api, Kind::INVENTORY.plural),
        pods: Cache::written_through(&api, Kind::POD.plural)
            .merging(|old, new: Pod| new.with_pull_errors_of(old))
            .with_budget(POD_BYTES_PER_NAMESPACE, Pod::footprint)
            .exempting(&flags.namespace),
        settings: RefCell::new(Rc::new(flags.settings())),
        metrics: Default::default(),
        api,
    });
    let mut wiring = Wiring::new(context.clone());
    let jobs = wiring.jobs.clone();
    wiring.require(&context.nodes, Kind::NODE, Query::default());
    wiring.require(&context.inventories, Kind::INVENTORY, Query::default());
    wiring.require(
        &context.pods,
        Kind::POD,
        Query { labels: format!("{}={}", MANAGED.0, MANAGED.1), ..Query::default() },
    );
    wiring.require(&jobs, Kind::IMAGE_JOB, Query::default());
    eraser::wire(&mut wiring, flags);
    policy::wire(&mut wiring);
    if flags.kueue {
        kueue::wire(&mut wiring);
    }

    let (sources, observers) = (std::mem::take(&mut wiring.protection), std::mem::take(&mut wiring.observers));
    wiring.controller(Jobs::new(
        context.clone(),
        jobs,
        move |node| sources.iter().fold(Protection::Known(Vec::new()), |all, source| all.and(source(node))),
        move |news| {
            context.metrics.job_advanced(news);
            observers.iter().for_each(|observer| observer(news));
        },
    ));
    wiring
}

async fn lead(wiring: &Wiring, election: Option<&Election<'_>>) -> Infallible {
    let leader = &wiring.context.metrics.leader;
    loop {
        // An empty cache would read as "no children" and "nothing to protect".
        while wiring.why_unready().is_some() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        if let Some(election) = election {
            election.win().await;
        }
        leader.set(1);
        tokio::select! {
            never = wiring.run_controllers() => match never {},
            Some(()) = futures::future::OptionFuture::from(election.map(Election::keep)) => leader.set(0),
        };
    }
}
