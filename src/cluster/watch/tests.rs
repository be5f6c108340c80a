//! A watch against an API server that gives scripted answers, on a paused clock.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use axum::extract::{RawQuery, State};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;
use crate::cluster::metrics::Metrics;

struct Server {
    answers: VecDeque<(u16, String)>,
    cache: Arc<Cache<Value>>,
    requests: Vec<Request>,
}

/// A request, and the state of the cache when it arrived.
#[derive(Debug)]
struct Request {
    /// `list`, or `watch from VERSION`.
    what: String,
    time: Instant,
    was_stale: bool,
    cached: usize,
}

async fn answer(State(server): State<Arc<Mutex<Server>>>, RawQuery(query): RawQuery) -> (StatusCode, String) {
    let (query, mut server) = (query.unwrap_or_default(), server.lock());
    let query: HashMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let what = query.get("watch").map_or("list".to_owned(), |_| format!("watch from {}", query["resourceVersion"]));
    let (was_stale, cached) = (server.cache.stale_reason().is_some(), server.cache.all().len());
    server.requests.push(Request { what, time: Instant::now(), was_stale, cached });
    let (code, body) = server.answers.pop_front().unwrap_or((404, status(404)));
    (StatusCode::from_u16(code).unwrap(), format!("{body}\n"))
}

fn status(code: u16) -> String {
    json!({"kind": "Status", "status": "Failure", "code": code, "details": {"retryAfterSeconds": if code == 429 { 20 } else { 0 }}}).to_string()
}

fn object(name: &str, version: u32) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version.to_string()}})
}

fn list(version: u32) -> (u16, String) {
    (200, json!({"metadata": {"resourceVersion": version.to_string()}, "items": [object("listed", 1)]}).to_string())
}

fn added(version: u32) -> (u16, String) {
    event("ADDED", object(&format!("added-{version}"), version))
}

/// The type comes first, as the API server writes it.
fn event(kind: &str, object: impl std::fmt::Display) -> (u16, String) {
    (200, format!(r#"{{"type": "{kind}", "object": {object}}}"#))
}

/// After these answers, the kind is not installed any more.
async fn watch<const N: usize>(answers: [(u16, String); N]) -> Vec<Request> {
    let cache = Arc::new(Cache::new("things"));
    let server = Arc::new(Mutex::new(Server { answers: answers.into(), cache: cache.clone(), requests: Vec::new() }));
    let api = ApiClient::new(kube::Client::new(axum::Router::new().fallback(answer).with_state(server.clone()), "ns"));
    let metrics = Metrics::default().watch("things");
    Watch::new(&cache, &api, Kind::NODE, Query::default(), metrics).run_while_installed().await;
    assert!(cache.snapshot().synced().unwrap().is_empty());
    std::mem::take(&mut server.lock().requests)
}

fn summary(requests: &[Request]) -> Vec<(&str, bool, usize)> {
    requests.iter().map(|request| (request.what.as_str(), request.was_stale, request.cached)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_broken_watch_resumes_from_its_last_version_and_is_stale_until_it_has() {
    let requests = watch([list(5), added(6), (500, status(500)), added(7)]).await;
    let expected = [
        ("list", true, 0),
        ("watch from 5", false, 1),
        ("watch from 6", false, 2),
        ("watch from 6", true, 2),
        ("watch from 7", false, 3),
    ];
    assert_eq!(summary(&requests), expected);
}

#[tokio::test(start_paused = true)]
async fn only_an_expired_version_leads_to_a_new_list() {
    let requests = watch([list(5), added(6), event("ERROR", status(410)), list(9)]).await;
    assert_eq!(summary(&requests)[3..], [("list", true, 2), ("watch from 9", false, 1)]);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_heeded() {
    let requests = watch([list(5), (429, status(429))]).await;
    assert!(requests[2].time - requests[1].time >= Duration::from_secs(20));
}
