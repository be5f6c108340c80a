//! `/healthz`, `/readyz` and `/metrics`. They share the controllers' one thread, so a wedged one fails its probes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::{StatusCode, header};
use tokio::net::TcpListener;

use super::watches::why_unready;
use crate::context::Context;

const PORT: u16 = 8080;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Every request in a reconcile has a deadline, so a reconcile this long is stuck.
const STUCK: Duration = Duration::from_secs(600);

pub async fn serve(address: Option<SocketAddr>, context: Arc<Context>) -> Result<(), String> {
    let everywhere =
        vec![SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT))];
    let addresses = address.map_or(everywhere, |address| vec![address]);
    let listener =
        TcpListener::bind(&addresses[..]).await.map_err(|error| format!("cannot listen on {addresses:?}: {error}"))?;
    let router = axum::Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .with_state(context);
    axum::serve(listener, router).await.map_err(|error| error.to_string())
}

async fn healthz(State(context): State<Arc<Context>>) -> impl IntoResponse {
    probe(context.stuck_controller(STUCK).map(|name| format!("the {name} controller is stuck")))
}

async fn readyz(State(context): State<Arc<Context>>) -> impl IntoResponse {
    probe(why_unready(&context).map(|reason| reason.to_string()))
}

fn probe(problem: Option<String>) -> (StatusCode, String) {
    problem.map_or((StatusCode::OK, "ok".to_owned()), |problem| (StatusCode::SERVICE_UNAVAILABLE, problem))
}

async fn metrics(State(context): State<Arc<Context>>) -> impl IntoResponse {
    for cache in context.kueue.iter().flat_map(|kueue| kueue.health()) {
        context.metrics.cache_stale(cache.resource).set(cache.stale_reason.is_some().into());
    }
    ([(header::CONTENT_TYPE, OPEN_METRICS)], context.metrics.render(&context.policies.all()))
}
