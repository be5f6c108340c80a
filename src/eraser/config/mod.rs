//! `EraserConfig`, in `v1alpha1` to `v1alpha3`. Pure.

mod fields;
mod origin;
mod scanner;
#[cfg(test)]
mod tests;

pub use scanner::ScannerConfig;

use std::cell::RefCell;
use std::collections::BTreeMap;

use self::fields::{Fields, Remarks, expected, one_of, scalar};
use self::origin::{Origin, Version};
use crate::api::Duration;
use crate::nodes::LabelSelector;
use crate::settings::{NodeFilter, Settings};

/// The file's key in its ConfigMap.
pub const FILE: &str = "controller_manager_config.yaml";

const DAY: Duration = Duration::seconds(24 * 3600);
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

/// Eraser's configuration, in any of its versions, with the defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub runtime: &'static str,
    /// `None` leaves it to each node's distribution.
    pub socket: Option<String>,
    /// `host:port`.
    pub otlp_endpoint: Option<String>,
    /// `None` unless the collector is enabled.
    pub schedule: Option<Schedule>,
    pub success_percent: u32,
    pub delay_on_success: Duration,
    pub delay_on_failure: Duration,
    pub pull_secrets: Vec<String>,
    pub priority_class: Option<String>,
    pub pod_labels: BTreeMap<String, String>,
    pub node_filter: NodeFilter,
    pub scanner: ScannerConfig,
    /// The paths of fields that have no effect.
    pub unused: Vec<String>,
    /// Fields that are left open where Eraser may have done otherwise, each with what to write.
    pub incomplete: Vec<String>,
}

/// When scheduled runs happen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    pub interval: Duration,
    pub begin_immediately: bool,
}

impl Default for Config {
    fn default() -> Self {
        read(Fields::parse("", "", &RefCell::default()))
    }
}

impl Config {
    /// Fails with every mistake, each by its field.
    pub fn parse(yaml: &str) -> Result<Self, String> {
        let notes = RefCell::new(Remarks::default());
        let config = read(Fields::parse("", yaml, &notes));
        let Remarks { errors, mut unused, incomplete } = notes.into_inner();
        unused.sort();
        if errors.is_empty() { Ok(Self { unused, incomplete, ..config }) } else { Err(errors.join("; ")) }
    }

    /// Lays this over the settings from flags. A custom scanner is shown `config_map` and the exclusion `lists`.
    pub fn apply(&self, base: &Settings, config_map: &str, lists: &[String]) -> Settings {
        let mut settings = base.clone();
        settings.runtime_socket = settings.runtime_socket.or(self.socket.clone());
        settings.pull_secrets.extend(self.pull_secrets.iter().cloned());
        settings.priority_class = self.priority_class.clone().or(settings.priority_class);
        settings.pod_labels.extend(self.pod_labels.clone());
        settings.node_filter = self.node_filter.clone();
        self.scanner.apply(&mut settings.scanning);
        settings.scanning.custom = self.custom_scanner(config_map, lists);
        settings
    }
}

fn read(mut root: Fields<'_>) -> Config {
    let (mut manager, mut components) = (root.section("manager"), root.section("components"));
    let origin = Origin::read(&mut root, &manager, &components);
    let is_v1alpha3 = origin.version == Version::V1Alpha3;
    root.text("kind", |text| one_of(text, &["EraserConfig"]));
    let (runtime, socket) = runtime(&mut manager, is_v1alpha3);
    let (mut scheduling, mut job) = (manager.section("scheduling"), manager.section("imageJob"));
    let mut cleanup = job.section("cleanup");
    let schedule = Schedule {
        interval: scheduling.text("repeatInterval", at_least_a_second).unwrap_or(DAY),
        begin_immediately: scheduling.flag("beginImmediately").unwrap_or(true),
    };
    let percent = job.value("successRatio", |value| {
        let ratio = value.as_f64().filter(|ratio| (0.0..=1.0).contains(ratio));
        // The nudge keeps 0.29 from becoming 28.
        ratio.map(|ratio| (ratio * 100.0 + 1e-9) as u32).ok_or_else(|| expected("a number from 0 to 1", &value))
    });
    let is_scheduled = is_collector_enabled(components.section("collector"), origin);
    Config {
        runtime,
        socket,
        otlp_endpoint: manager.text("otlpEndpoint", endpoint),
        schedule: is_scheduled.then_some(schedule),
        success_percent: percent.unwrap_or(100),
        delay_on_success: cleanup.text("delayOnSuccess", str::parse).unwrap_or_default(),
        delay_on_failure: cleanup.text("delayOnFailure", str::parse).unwrap_or(DAY),
        pull_secrets: manager.list("pullSecrets", |item| object_name(&scalar(item)?)).unwrap_or_default(),
        priority_class: manager.text("priorityClassName", object_name),
        pod_labels: if is_v1alpha3 { labels(manager.section("additionalPodLabels")) } else { BTreeMap::new() },
        node_filter: node_filter(manager.section("nodeFilter")),
        scanner: ScannerConfig::read(components.section("scanner"), origin, is_scheduled),
        unused: Vec::new(),
        incomplete: Vec::new(),
    }
}

/// Removal on a schedule never starts unasked, even where Eraser's chart would have started it.
fn is_collector_enabled(mut collector: Fields<'_>, origin: Origin) -> bool {
    let enabled = collector.flag("enabled");
    if enabled.is_none() && origin.is_helm_values {
        let advice =
            "is not set, so nothing is cleaned on a schedule: set it to true, as in Eraser's chart, or to false";
        collector.note_incomplete("enabled", advice);
    }
    enabled.unwrap_or(false)
}

fn node_filter(mut filter: Fields<'_>) -> NodeFilter {
    let include = filter.text("type", |text| one_of(text, &["exclude", "include"])) == Some("include");
    let written = filter.peek("selectors").and_then(|selectors| selectors.as_array());
    let has_blank = written.is_some_and(|items| items.iter().any(|item| scalar(item) == Ok(String::new())));
    let mut selectors = filter.list("selectors", |item| scalar(item)?.parse()).unwrap_or_default();
    // In Eraser an empty selector matches every node. Of the two readings, the one that removes less is taken.
    if has_blank && include {
        filter
            .note_incomplete("selectors", "has an empty entry, which includes no node: write kubernetes.io/os for all");
    } else if has_blank {
        filter.note_incomplete("selectors", "has an empty entry, which excludes every node: fill it in or delete it");
        selectors.push(LabelSelector::default());
    }
    NodeFilter { include, selectors }
}

fn runtime(manager: &mut Fields<'_>, is_v1alpha3: bool) -> (&'static str, Option<String>) {
    let name = |text: &str| one_of(text, &["containerd", "crio", "dockershim"]);
    let path = |text: &str| match text.strip_prefix("unix://") {
        Some(path) if path.starts_with('/') => Ok(path.to_owned()),
        _ => Err(format!("{text:?} is not a socket on the node: write it like unix://{CONTAINERD_SOCKET}")),
    };
    let (name, path) = if is_v1alpha3 {
        let mut runtime = manager.section("runtime");
        (runtime.text("name", name), runtime.text("address", path))
    } else {
        (manager.text("runtime", name), None)
    };
    let usual = match name {
        Some("crio") => "/run/crio/crio.sock",
        Some("dockershim") => "/run/dockershim.sock",
        _ => CONTAINERD_SOCKET,
    };
    // Every shipped file spells out containerd's usual address, so it is no sign that anyone chose it.
    (name.unwrap_or("containerd"), Some(path.unwrap_or(usual.to_owned())).filter(|path| path != CONTAINERD_SOCKET))
}

fn at_least_a_second(text: &str) -> Result<Duration, String> {
    let bounds = Duration::seconds(1)..=Duration::seconds(100_000 * 3600);
    Some(text.parse()?).filter(|it| bounds.contains(it)).ok_or_else(|| format!("{text} is not from 1s to 100000h"))
}

fn endpoint(text: &str) -> Result<String, String> {
    let address = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
    match address.parse::<http::uri::Authority>() {
        Ok(parsed) if parsed.port().is_some() || parsed.host() == address => Ok(address.to_owned()),
        _ => Err(format!("{text:?} is not host:port of a collector that takes OTLP over plain HTTP")),
    }
}

/// Letters and digits, with any of `inner` between them.
fn is_word(text: &str, inner: &str, limit: usize) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= limit
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || inner.contains(c))
}

fn object_name(text: &str) -> Result<String, String> {
    let is_name = is_word(text, "-.", 253) && !text.contains(|c: char| c.is_ascii_uppercase());
    is_name.then(|| text.to_owned()).ok_or_else(|| format!("{text:?} is not the name of an object"))
}

/// One bad label would have every worker pod refused.
fn labels(mut fields: Fields<'_>) -> BTreeMap<String, String> {
    let keys = fields.keys();
    let label = |key: String| {
        let is_key = match key.split_once('/') {
            Some((prefix, name)) => object_name(prefix).is_ok() && is_word(name, "-_.", 63),
            None => is_word(&key, "-_.", 63),
        };
        let value = scalar(&fields.take(&key)).and_then(|value| match value {
            _ if !is_key => Err("this is not a label's key".to_owned()),
            _ if value.is_empty() || is_word(&value, "-_.", 63) => Ok(value),
            _ => Err(format!("{value:?} is not a label's value")),
        });
        value.inspect_err(|problem| fields.refuse(&key, problem)).ok().map(|value| (key, value))
    };
    keys.into_iter().filter_map(label).collect()
}
