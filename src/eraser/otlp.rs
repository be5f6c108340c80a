//! Eraser's metrics, under its names, pushed over OTLP/HTTP.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use jiff::Timestamp;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, Histogram, HistogramDataPoint, Metric, MetricsData, NumberDataPoint, ResourceMetrics,
    ScopeMetrics, Sum, metric, number_data_point,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::mpsc::{Receiver, Sender};

use crate::cluster::metrics::JobMetrics;

const BOUNDS: [f64; 7] = [0.0, 10.0, 20.0, 30.0, 40.0, 50.0, 60.0];
const CUMULATIVE: i32 = AggregationTemporality::Cumulative as i32;
const TIMEOUT: Duration = Duration::from_secs(5);

/// The manager's series, which add up from its start. As in Eraser, a node's series start anew with each run.
#[derive(Debug, Default)]
struct Totals {
    since: Option<u64>,
    jobs: u64,
    succeeded: u64,
    failed: u64,
    seconds: f64,
    buckets: [u64; BOUNDS.len() + 1],
}

/// Hands metrics to a task that pushes them, so that a slow collector holds up no job.
pub struct Exporter {
    totals: Mutex<Totals>,
    batches: Sender<(String, MetricsData)>,
}

impl Exporter {
    pub fn start() -> Self {
        /// How many batches may wait for a slow collector.
        const BACKLOG: usize = 256;
        let (batches, receiver) = tokio::sync::mpsc::channel(BACKLOG);
        tokio::spawn(push(receiver));
        Self { totals: Mutex::default(), batches }
    }

    pub fn export(&self, endpoint: &str, added: &JobMetrics) {
        if let Some(batch) = self.totals.lock().add(added, Timestamp::now())
            && self.batches.try_send((endpoint.to_owned(), batch)).is_err()
        {
            tracing::warn!("dropping metrics: the collector does not keep up");
        }
    }
}

impl Totals {
    /// Counts what a job has done, and returns what there is to push.
    fn add(&mut self, added: &JobMetrics, now: Timestamp) -> Option<MetricsData> {
        let now = u64::try_from(now.as_nanosecond()).unwrap_or_default();
        let point = |start_time_unix_nano, attributes, value: u64| NumberDataPoint {
            attributes,
            start_time_unix_nano,
            time_unix_nano: now,
            value: Some(number_data_point::Value::AsInt(value.cast_signed())),
            ..NumberDataPoint::default()
        };
        let by_node = [
            ("remover", "images_removed_run_total", &added.removed),
            ("trivy-scanner", "vulnerable_images_run_total", &added.condemned),
        ];
        let mut services = Vec::new();
        for (name, series, counts) in by_node.into_iter().filter(|(_, _, counts)| !counts.is_empty()) {
            let points = counts.iter().map(|(node, count)| point(now, vec![attribute("node name", node)], *count));
            services.push(service(name, vec![counter(series, points.collect())]));
        }
        if let Some(end) = &added.end {
            let since = *self.since.get_or_insert(now);
            self.jobs += 1;
            self.succeeded += end.succeeded.unsigned_abs();
            self.failed += end.failed.unsigned_abs();
            self.seconds += end.seconds;
            self.buckets[BOUNDS.partition_point(|bound| *bound < end.seconds)] += 1;
            let counters = [
                ("imagejob_run_total", self.jobs),
                ("pods_completed_run_total", self.succeeded),
                ("pods_failed_run_total", self.failed),
            ];
            let counters = counters.map(|(series, value)| counter(series, vec![point(since, Vec::new(), value)]));
            services
                .push(service("eraser-manager", counters.into_iter().chain([self.durations(since, now)]).collect()));
        }
        (!services.is_empty()).then_some(MetricsData { resource_metrics: services })
    }

    fn durations(&self, since: u64, now: u64) -> Metric {
        let point = HistogramDataPoint {
            start_time_unix_nano: since,
            time_unix_nano: now,
            count: self.jobs,
            sum: Some(self.seconds),
            bucket_counts: self.buckets.into(),
            explicit_bounds: BOUNDS.into(),
            ..HistogramDataPoint::default()
        };
        let data = metric::Data::Histogram(Histogram { data_points: vec![point], aggregation_temporality: CUMULATIVE });
        Metric { name: "imagejob_duration_run_seconds".into(), unit: "s".into(), data: Some(data), ..Metric::default() }
    }
}

fn attribute(key: &str, value: &str) -> KeyValue {
    let value = AnyValue { value: Some(any_value::Value::StringValue(value.to_owned())) };
    KeyValue { key: key.to_owned(), value: Some(value), ..KeyValue::default() }
}

fn counter(name: &str, data_points: Vec<NumberDataPoint>) -> Metric {
    let data = metric::Data::Sum(Sum { data_points, aggregation_temporality: CUMULATIVE, is_monotonic: true });
    Metric { name: name.to_owned(), unit: "1".into(), data: Some(data), ..Metric::default() }
}

fn service(name: &str, metrics: Vec<Metric>) -> ResourceMetrics {
    let scope = Some(InstrumentationScope { name: "eraser".into(), ..InstrumentationScope::default() });
    ResourceMetrics {
        resource: Some(Resource { attributes: vec![attribute("service.name", name)], ..Resource::default() }),
        scope_metrics: vec![ScopeMetrics { scope, metrics, ..ScopeMetrics::default() }],
        ..ResourceMetrics::default()
    }
}

/// Sends each batch to its `host:port`. No job waits for this, and a collector that stays down loses the batch.
async fn push(mut batches: Receiver<(String, MetricsData)>) -> Infallible {
    let client = Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>();
    while let Some((endpoint, batch)) = batches.recv().await {
        // On the wire, `MetricsData` is the same as an export request.
        let body = Bytes::from(batch.encode_to_vec());
        let post = async || {
            let request = http::Request::post(format!("http://{endpoint}/v1/metrics"))
                .header(http::header::CONTENT_TYPE, "application/x-protobuf")
                .body(Full::new(body.clone()));
            let reply = tokio::time::timeout(TIMEOUT, client.request(request.map_err(|error| error.to_string())?));
            match reply.await.map_err(|_| "no answer".to_owned())?.map_err(|error| format!("{error:?}"))?.status() {
                status if status.is_success() => Ok(()),
                status => Err(status.to_string()),
            }
        };
        if post().await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _ = post().await.inspect_err(|error| tracing::warn!(endpoint, error, "cannot push metrics"));
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Phase;
    use crate::cluster::metrics::JobEnd;
    use crate::testing::at;

    #[test]
    fn the_managers_series_add_up_and_a_nodes_do_not() {
        let added = |seconds| JobMetrics {
            removed: vec![("a".into(), 2)],
            end: Some(JobEnd { phase: Phase::Completed, seconds, succeeded: 3, failed: 1 }),
            ..JobMetrics::default()
        };
        let mut totals = Totals::default();
        assert_eq!(totals.add(&JobMetrics::default(), at(1)), None);
        totals.add(&added(10.0), at(2));
        let batch = totals.add(&added(61.0), at(3)).unwrap();
        let metrics = batch.resource_metrics.iter().flat_map(|service| &service.scope_metrics[0].metrics);
        let shown = metrics.map(|each| match each.data.as_ref().unwrap() {
            metric::Data::Sum(sum) => format!("{} {:?}", each.name, sum.data_points[0].value.unwrap()),
            metric::Data::Histogram(all) => format!("{} {:?}", each.name, all.data_points[0].bucket_counts),
            other => panic!("{other:?}"),
        });
        let expected = [
            "images_removed_run_total AsInt(2)",
            "imagejob_run_total AsInt(2)",
            "pods_completed_run_total AsInt(6)",
            "pods_failed_run_total AsInt(2)",
            "imagejob_duration_run_seconds [0, 1, 0, 0, 0, 0, 0, 1]",
        ];
        assert_eq!(shown.collect::<Vec<_>>(), expected);
    }
}
