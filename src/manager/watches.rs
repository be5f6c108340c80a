//! Every watch that the manager keeps open. A replica that stands by has them too, so that it can take over at once.

use std::convert::Infallible;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::flags::Flags;
use crate::api::Kind;
use crate::cluster::{Cache, Cacheable, Query, Watch};
use crate::context::Context;
use crate::eraser::{STATE_ROLE, exclusions};
use crate::pods::{MANAGED_BY, MANAGED_BY_LABEL, ROLE_LABEL};

pub async fn run(context: &Context, flags: &Flags) -> Infallible {
    let in_namespace = |namespace: &str| Query { namespace: namespace.to_owned(), ..Query::default() };
    let own_pods = Query { labels: format!("{MANAGED_BY_LABEL}={MANAGED_BY}"), ..Query::default() };
    let config = Query { fields: format!("metadata.name={}", flags.eraser_config), ..in_namespace(&flags.namespace) };
    let state = Query { labels: format!("{ROLE_LABEL}={STATE_ROLE}"), ..in_namespace(&flags.namespace) };
    // This polls only the watch that has something to read, where `join_all` would poll each of them.
    let mut watches = FuturesUnordered::from_iter([
        watch(context, "nodes", &context.nodes, Kind::NODE, Query::default()),
        watch(context, "imageinventories", &context.inventories, Kind::INVENTORY, Query::default()),
        watch(context, "pods", &context.pods, Kind::POD, own_pods),
        watch(context, "imagejobs", &context.jobs, Kind::IMAGE_JOB, Query::default()),
        watch(context, "nodeimagepolicies", &context.policies, Kind::POLICY, Query::default()),
        watch(context, "imagelists", &context.lists, Kind::IMAGE_LIST, Query::default()),
        watch(context, "eraser-config", &context.eraser.configs, Kind::CONFIG_MAP, config),
        watch(context, "eraser-state", &context.eraser.states, Kind::CONFIG_MAP, state),
    ]);
    for (namespace, lists) in &context.eraser.exclusions {
        let query = Query { labels: exclusions::LABEL.into(), ..in_namespace(namespace) };
        watches.push(watch(context, &format!("exclusions/{namespace}"), lists, Kind::CONFIG_MAP, query));
    }
    watches.push(context.tenants.run_watches(context.eraser.settings(), &context.api, &context.metrics).boxed_local());
    if let Some(kueue) = &context.kueue {
        watches.push(kueue.run_watches(&context.api, &context.metrics).boxed_local());
    }
    loop {
        if let Some(never) = watches.next().await {
            return never;
        }
    }
}

fn watch<'a, T: Cacheable>(
    context: &Context,
    name: &str,
    cache: &'a Cache<T>,
    kind: Kind,
    query: Query,
) -> LocalBoxFuture<'a, Infallible> {
    Watch::new(cache, &context.api, kind, query, context.metrics.watch(name)).run().boxed_local()
}

/// Why a cache that every controller needs is not current. Without Kueue's caches or the exclusion lists, removal stops
/// and says why, and all else goes on.
pub fn why_unready(context: &Context) -> Option<Arc<str>> {
    let reasons = [
        context.nodes.stale_reason(),
        context.inventories.stale_reason(),
        context.pods.stale_reason(),
        context.jobs.stale_reason(),
        context.eraser.configs.stale_reason(),
        context.eraser.states.stale_reason(),
        context.lists.stale_reason(),
        context.policies.stale_reason(),
    ];
    reasons.into_iter().flatten().next()
}
