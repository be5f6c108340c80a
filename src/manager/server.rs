//! `/healthz`, `/readyz` and `/metrics`. The controllers' own task answers, so a wedged one fails its probes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use axum::routing::get;
use http::{StatusCode, header};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use super::wiring::Wiring;

const PORT: u16 = 8080;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Page = fn(&Wiring) -> Result<String, String>;

pub async fn serve(address: Option<SocketAddr>, wiring: &Wiring) -> Result<(), String> {
    let everywhere =
        vec![SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT))];
    let addresses = address.map_or(everywhere, |address| vec![address]);
    let listener =
        TcpListener::bind(&addresses[..]).await.map_err(|error| format!("cannot listen on {addresses:?}: {error}"))?;
    let (ask, mut asked) = mpsc::channel::<(Page, oneshot::Sender<_>)>(16);
    let route = |content_type: &'static str, page: Page| {
        let ask = ask.clone();
        get(async move || {
            let (answer, answered) = oneshot::channel();
            let _ = ask.send((page, answer)).await;
            match answered.await.unwrap_or(Err("stopping".to_owned())) {
                Ok(text) => (StatusCode::OK, [(header::CONTENT_TYPE, content_type)], text),
                Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, [(header::CONTENT_TYPE, "text/plain")], cause),
            }
        })
    };
    let router = axum::Router::new()
        .route("/healthz", route("text/plain", |wiring| wiring.why_unhealthy().map_or(Ok("ok".to_owned()), Err)))
        .route("/readyz", route("text/plain", |wiring| wiring.why_unready().map_or(Ok("ok".to_owned()), Err)))
        .route("/metrics", route(OPEN_METRICS, |wiring| Ok(wiring.context.metrics.render(&wiring.policies.all()))));
    let answer = async {
        while let Some((page, answer)) = asked.recv().await {
            let _ = answer.send(page(wiring));
        }
    };
    tokio::select! {
        outcome = axum::serve(listener, router) => outcome.map_err(|error| error.to_string()),
        () = answer => Ok(()),
    }
}
