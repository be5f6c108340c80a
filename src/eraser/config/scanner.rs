//! `components.scanner`: either Eraser's own Trivy scanner, which ours stands in for, or someone else's image. Pure.

use std::cell::RefCell;

use k8s_openapi::api::core::v1::ResourceRequirements;
use serde_json::Value;

use super::fields::{Fields, one_of, scalar};
use super::origin::Origin;
use super::{Config, FILE, at_least_a_second};
use crate::api::{Duration, OnUnscannable, Scan, Scanner, Severity};
use crate::image::Reference;
use crate::nodes::Quantity;
use crate::protocol::TrivyOptions;
use crate::settings::{CustomScanner, Scanning};

const HOUR: Duration = Duration::seconds(3600);
/// Every shipped file spells it out, so it must not hide a mirror that the chart names.
const PUBLIC_DATABASE: &str = "ghcr.io/aquasecurity/trivy-db";
/// Eraser gives an image with no tag that of its own release.
const RELEASE: &str = "v1.4.1";
const SEVERITIES: [Severity; 5] =
    [Severity::Critical, Severity::High, Severity::Medium, Severity::Low, Severity::Unknown];
const SEVERITY_NAMES: [&str; 5] = ["CRITICAL", "HIGH", "MEDIUM", "LOW", "UNKNOWN"];
const STATUSES: [&str; 8] = [
    "unknown",
    "not_affected",
    "affected",
    "fixed",
    "under_investigation",
    "will_not_fix",
    "fix_deferred",
    "end_of_life",
];

/// The scanner's part of Eraser's configuration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScannerConfig {
    /// Whether scheduled runs scan.
    pub enabled: bool,
    pub scan: Scan,
    /// For one node.
    pub timeout: Duration,
    custom_image: Option<String>,
    trivy: TrivyOptions,
    resources: ResourceRequirements,
    host_paths: Vec<String>,
}

impl ScannerConfig {
    pub(super) fn read(mut fields: Fields<'_>, origin: Origin, is_scheduled: bool) -> Self {
        let written = fields.flag("enabled");
        if written.is_none() && origin.is_helm_values && is_scheduled {
            let advice = "is not set, so runs scan, as in Eraser's chart: set it to true, or to false to remove all unused images";
            fields.note_incomplete("enabled", advice);
        }
        let enabled = written.unwrap_or(origin.is_helm_values);
        let eraser_minor = origin.eraser_minor(fields.peek("image").and_then(|image| image["tag"].as_str()));
        let defaults = Defaults { eraser_minor, are_in_use: enabled && is_scheduled };
        let custom_image = custom_image(&mut fields);
        let host_path = |volume: &Value| match volume["hostPath"]["path"].as_str() {
            Some(path) if path.starts_with('/') => Ok(path.to_owned()),
            _ => Err("a scanner's volume needs an absolute hostPath.path".to_owned()),
        };
        let chosen =
            if custom_image.is_some() { custom(&mut fields) } else { trivy(fields.document("config"), defaults) };
        Self {
            enabled,
            resources: resources(&mut fields),
            host_paths: fields.list("volumes", host_path).unwrap_or_default(),
            custom_image,
            ..chosen
        }
    }

    pub(super) fn apply(&self, scanning: &mut Scanning) {
        let TrivyOptions { db_repository, java_db_repository, .. } = std::mem::take(&mut scanning.trivy);
        scanning.trivy = TrivyOptions { java_db_repository, ..self.trivy.clone() };
        if scanning.trivy.db_repository.is_empty() {
            scanning.trivy.db_repository = db_repository;
        }
        scanning.resources = Some(self.resources.clone());
        scanning.host_paths.clone_from(&self.host_paths);
    }
}

impl Config {
    /// All that Eraser gives a scanner's container.
    pub(super) fn custom_scanner(&self, config_map: &str, lists: &[String]) -> Option<CustomScanner> {
        let env = [
            ("ERASER_RUNTIME_NAME", self.runtime),
            ("CONTAINERD_NAMESPACE", "k8s.io"),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", self.otlp_endpoint.as_deref().unwrap_or_default()),
            ("OTEL_SERVICE_NAME", "trivy-scanner"),
        ];
        let lists = lists.iter().map(|name| (name.clone(), format!("/exclude-{name}")));
        Some(CustomScanner {
            image: self.scanner.custom_image.clone()?,
            args: vec![format!("--config=/config/{FILE}"), "--enable-pprof=false".into(), "--pprof-port=6060".into()],
            env: env.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
            config_maps: [(config_map.to_owned(), "/config".to_owned())].into_iter().chain(lists).collect(),
        })
    }
}

fn custom_image(fields: &mut Fields<'_>) -> Option<String> {
    let mut image = fields.section("image");
    let [repository, tag] = ["repo", "tag"].map(|key| image.text(key, |text| Ok(text.to_owned())));
    if repository.is_none() && tag.is_none() {
        return None;
    }
    // `SCANNER_REPO` is the placeholder in the file of Eraser's source tree.
    let is_erasers = |name: &String| name.ends_with("eraser-trivy-scanner") || name == "SCANNER_REPO";
    let Some(repository) = repository.filter(|name| !is_erasers(name)) else {
        fields.note_unused("image");
        return None;
    };
    let text = format!("{repository}:{}", tag.as_deref().unwrap_or(RELEASE));
    let _ = text.parse::<Reference>().inspect_err(|error| fields.refuse("image", error));
    Some(text)
}

/// The schema of `config` is the scanner's own, so nothing in it is a mistake.
fn custom(fields: &mut Fields<'_>) -> ScannerConfig {
    let (yaml, ignored) = (fields.value("config", |value| Ok(value.as_str().map(str::to_owned))), RefCell::default());
    let mut timeout = Fields::parse("", &yaml.flatten().unwrap_or_default(), &ignored).section("timeout");
    ScannerConfig {
        scan: Scan { scanner: Scanner::Custom, ..Scan::default() },
        timeout: timeout.text("total", at_least_a_second).unwrap_or(HOUR),
        ..ScannerConfig::default()
    }
}

/// Each release of Eraser up to 1.4 condemned more by default, and a file keeps the defaults of its own.
#[derive(Clone, Copy)]
struct Defaults {
    eraser_minor: u32,
    /// Whether scheduled runs scan, so that the defaults matter.
    are_in_use: bool,
}

impl Defaults {
    /// Whether a field that is not set keeps the `old` default, which Eraser changed in 1.`changed_in`.
    fn keeps_old(self, changed_in: u32, fields: &Fields<'_>, key: &str, old: &str) -> bool {
        let is_old = self.eraser_minor < changed_in;
        if is_old && self.are_in_use {
            fields.note_incomplete(key, &format!("is not set, so it is {old}, as before Eraser 1.{changed_in}"));
        }
        is_old
    }
}

fn trivy(mut config: Fields<'_>, defaults: Defaults) -> ScannerConfig {
    let (mut wanted, mut timeout) = (config.section("vulnerabilities"), config.section("timeout"));
    let checks = wanted.list("securityChecks", scalar).unwrap_or_default().join(",");
    if !checks.is_empty() && checks.split(',').all(|check| check.trim() != "vuln") {
        wanted.refuse("securityChecks", "it must include vuln: only vulnerabilities condemn an image");
    }
    let severities = match words(&mut wanted, "severities", &SEVERITY_NAMES) {
        None if defaults.keeps_old(1, &wanted, "severities", "[CRITICAL]") => vec![Severity::Critical],
        None => SEVERITIES[..4].to_vec(),
        // An empty list sets no filter.
        Some(names) => {
            let all = SEVERITIES.into_iter().zip(SEVERITY_NAMES);
            all.filter(|(_, name)| names.is_empty() || names.iter().any(|it| it == name))
                .map(|(severity, _)| severity)
                .collect()
        }
    };
    let repository = |text: &str| text.parse::<Reference>().map(|_| text.to_owned()).map_err(|error| error.to_string());
    let removes_unscannable = config.flag("deleteFailedImages").unwrap_or(true);
    ScannerConfig {
        scan: Scan {
            scanner: Scanner::Trivy,
            severities,
            ignore_unfixed: wanted
                .flag("ignoreUnfixed")
                .unwrap_or_else(|| defaults.keeps_old(4, &wanted, "ignoreUnfixed", "true")),
            end_of_life: config
                .flag("deleteEOLImages")
                .unwrap_or_else(|| !defaults.keeps_old(1, &config, "deleteEOLImages", "false")),
            on_unscannable: if removes_unscannable { OnUnscannable::Remove } else { OnUnscannable::Keep },
        },
        timeout: timeout.text("total", at_least_a_second).unwrap_or(Duration::seconds(23 * 3600)),
        trivy: TrivyOptions {
            db_repository: config.text("dbRepo", repository).filter(|it| it != PUBLIC_DATABASE).unwrap_or_default(),
            java_db_repository: String::new(),
            package_types: words(&mut wanted, "types", &["os", "library"]).unwrap_or_default(),
            ignored_statuses: words(&mut wanted, "ignoredStatuses", &STATUSES).unwrap_or_default(),
            image_timeout: timeout.text("perImage", at_least_a_second).unwrap_or(HOUR),
        },
        ..ScannerConfig::default()
    }
}

/// Eraser joins such a list with commas, so one entry may hold several words.
fn words(fields: &mut Fields<'_>, key: &str, choices: &[&'static str]) -> Option<Vec<String>> {
    let entry = |item: &Value| -> Result<Vec<_>, _> {
        scalar(item)?.split(',').map(|word| one_of(word.trim(), choices).map(str::to_owned)).collect()
    };
    fields.list(key, entry).map(|entries| entries.concat())
}

/// Nothing is requested unless it is written: the pod is pinned, so a busy node would turn it away.
fn resources(fields: &mut Fields<'_>) -> ResourceRequirements {
    let quantity = |value: Value| {
        let text = scalar(&value).unwrap_or_else(|_| value.to_string());
        Quantity::parse(&text).ok_or_else(|| format!("{text:?} is not a quantity like 500Mi or 100m"))
    };
    let mut request = fields.section("request");
    let [memory, cpu] = ["mem", "cpu"].map(|key| request.value(key, quantity).unwrap_or_default());
    let limit = fields.section("limit").value("mem", quantity).unwrap_or(Quantity(2000 << 30).max(memory));
    let limit = Some(limit).filter(|limit| limit.0 > 0);
    if limit.is_some_and(|limit| limit < memory) {
        request.refuse("mem", "it is more than limit.mem");
    }
    ResourceRequirements {
        requests: Some([("memory".to_owned(), memory.into()), ("cpu".to_owned(), cpu.into())].into()),
        limits: Some(limit.into_iter().map(|limit| ("memory".to_owned(), limit.into())).collect()),
        claims: None,
    }
}
