//! The alert rules, the dashboard and their page agree with what the manager exports.
#![cfg(test)]

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;
use stowage::api::{Phase, Reason};
use stowage::cluster::metrics::{JobEnd, JobMetrics, Metrics};

const RULES: &str = include_str!("../../config/helm/stowage/monitoring/rules.yaml");
const DASHBOARD: &str = include_str!("../../config/helm/stowage/monitoring/dashboard.json");
const PAGE: &str = include_str!("../../docs/monitoring.md");

fn series_in(text: &str) -> BTreeSet<String> {
    let name = regex_lite::Regex::new("stowage_[a-z_]+").unwrap();
    name.find_iter(text).map(|found| found.as_str().to_owned()).collect()
}

fn exported() -> BTreeSet<String> {
    let metrics = Metrics::default();
    metrics.leader.set(1);
    metrics.reconciles("imagejob").errors.inc();
    metrics.watch("nodes").up.set(1);
    metrics.cache_stale("workloads").set(0);
    metrics.verdict("Ready", Reason::ImagesPulled, 1.0);
    metrics.admitted_pods(true).inc();
    let page = metrics.render(&[("gpu".to_owned(), Arc::default())].into());
    page.lines().filter(|line| !line.starts_with('#')).flat_map(series_in).collect()
}

#[test]
fn the_rules_and_the_dashboard_use_only_series_that_exist() {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for used in [series_in(RULES), series_in(&dashboard["panels"].to_string())] {
        assert!(!used.is_empty() && used.is_subset(&exported()), "{:?}", used.difference(&exported()));
    }
}

#[test]
fn the_page_lists_every_metric_and_alert() {
    let family = |series: &String| {
        ["_bucket", "_sum", "_count"].iter().find_map(|part| series.strip_suffix(part)).unwrap_or(series).to_owned()
    };
    assert_eq!(series_in(PAGE), exported().iter().map(family).collect());
    let rules: Value = serde_saphyr::from_str(RULES).unwrap();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        assert!(PAGE.contains(rule["alert"].as_str().unwrap()), "{rule}");
    }
}

/// A job may fail on all its nodes between two scrapes, and the alert looks for an increase.
#[test]
fn the_first_failures_are_an_increase() {
    let metrics = Metrics::default();
    let values = || {
        let page = metrics.render(&Default::default());
        [r#"stowage_failures_total{reason="ImageNotFound"} "#, r#"stowage_jobs_total{phase="Failed"} "#]
            .map(|series| page.lines().find_map(|line| line.strip_prefix(series)?.parse::<u32>().ok()))
    };
    assert_eq!(values(), [Some(0), Some(0)]);
    let end = Some(JobEnd { phase: Phase::Failed, seconds: 1.0, succeeded: 0, failed: 3 });
    metrics.job_advanced(&JobMetrics { failures: vec![Reason::ImageNotFound; 3], end, ..JobMetrics::default() });
    assert_eq!(values(), [Some(3), Some(1)]);
}
