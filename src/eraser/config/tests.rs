use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::api::{OnUnscannable, Scan, Scanner, Severity};
use crate::protocol::TrivyOptions;
use crate::testing::{node, seeded};

const FULL: &str = include_str!("../../../tests/fixtures/eraser/config.yaml");

fn parse(version: u8, body: &str) -> Result<Config, String> {
    Config::parse(&format!("apiVersion: eraser.sh/v1alpha{version}\nkind: EraserConfig\n{body}"))
}

fn settings(body: &str, base: &Settings) -> Settings {
    parse(3, body).unwrap().apply(base, "config", &["base".to_owned()])
}

#[test]
fn every_field_takes_effect() {
    let config = Config::parse(FULL).unwrap();
    let minutes = |count: u64| Duration::seconds(count * 60);
    assert_eq!(config.unused, [""; 0]);
    assert_eq!(config.schedule, Some(Schedule { interval: minutes(90), begin_immediately: false }));
    assert_eq!((config.delay_on_success, config.delay_on_failure), (minutes(10), minutes(120)));
    assert_eq!((config.success_percent, config.otlp_endpoint.as_deref()), (29, Some("collector.monitoring:4318")));
    let scan = Scan { severities: vec![Severity::Critical], ignore_unfixed: true, ..Scan::default() };
    assert_eq!((config.scanner.enabled, &config.scanner.scan, config.scanner.timeout), (true, &scan, minutes(120)));

    let settings = config.apply(&Settings { pull_secrets: vec!["own".into()], ..Settings::default() }, "", &[]);
    assert_eq!(settings.runtime_socket.as_deref(), Some("/var/run/other.sock"));
    assert_eq!(settings.pull_secrets, ["own", "mirror"]);
    assert_eq!((settings.priority_class.as_deref(), &*settings.pod_labels["acme.io/team"]), (Some("low"), "platform"));
    assert_eq!(["ci", "web"].map(|pool| settings.node_filter.allows(&node("a", &[("pool", pool)]))), [true, false]);
    let trivy = TrivyOptions {
        db_repository: "mirror.acme.io/trivy-db".into(),
        java_db_repository: String::new(),
        package_types: vec!["os".into()],
        ignored_statuses: vec!["will_not_fix".into()],
        image_timeout: minutes(5),
    };
    assert_eq!((settings.scanning.trivy, settings.scanning.custom), (trivy, None));
    assert_eq!(settings.scanning.host_paths, ["/etc/pki"]);
    let resources = json!({"requests": {"memory": "100Mi", "cpu": "500m"}, "limits": {"memory": "1024Mi"}});
    assert_eq!(json!(settings.scanning.resources), resources);
}

#[test]
fn erasers_shipped_file_loads_as_it_is() {
    let text = match std::env::var("STOWAGE_UPSTREAM") {
        Ok(folder) => std::fs::read_to_string(format!("{folder}/eraser/{FILE}")).unwrap(),
        Err(_) => include_str!("../../../tests/fixtures/eraser/shipped.yaml").to_owned(),
    };
    let config = Config::parse(&text).unwrap();
    assert_eq!(config.schedule, Some(Schedule { interval: DAY, begin_immediately: true }));
    let scan = &config.scanner.scan;
    assert!(config.scanner.enabled && scan.end_of_life && scan.severities.len() == 4);
    assert_eq!((scan.scanner, scan.on_unscannable), (Scanner::Trivy, OnUnscannable::Remove));
    for field in ["components.collector.image", "components.scanner.image", "components.remover", "manager.logLevel"] {
        assert!(config.unused.contains(&field.to_owned()), "{field} in {:?}", config.unused);
    }
    // Its spelled-out defaults hide neither the socket of k3s nor the chart's mirror.
    let mut base = Settings::default();
    base.scanning.trivy.db_repository = "mirror.io/db".into();
    let settings = config.apply(&base, "", &[]);
    assert_eq!((settings.runtime_socket, &*settings.scanning.trivy.db_repository), (None, "mirror.io/db"));
}

#[test]
fn a_sparse_file_is_the_defaults_and_schedules_nothing() {
    let empty_sections = "health: {}\nmanager: {scheduling: {}, otlpEndpoint: ''}\ncomponents: {scanner: {config: ''}}";
    for (version, body) in [(1, ""), (2, "manager:\ncomponents:"), (3, empty_sections)] {
        let config = parse(version, body).unwrap();
        assert!(!config.scanner.enabled);
        assert_eq!(Config { scanner: Config::default().scanner, ..config }, Config::default());
    }
    assert_eq!((Config::default().schedule, Config::default().success_percent), (None, 100));
}

#[test]
fn older_versions_name_the_runtime_alone() {
    let body = "manager: {runtime: crio, additionalPodLabels: {a: b}}\ncomponents: {eraser: {image: {repo: x}}}";
    for version in [1, 2] {
        let config = parse(version, body).unwrap();
        assert_eq!(config.socket.as_deref(), Some("/run/crio/crio.sock"));
        assert_eq!(config.unused, ["components.eraser", "manager.additionalPodLabels"]);
    }
    assert_eq!(parse(3, body).unwrap_err(), "manager.runtime: expected a mapping, found \"crio\"");
}

/// As the chart writes `runtimeConfig`.
fn values(body: &str) -> Config {
    Config::parse(&format!("fromHelmValues: true\nkind: EraserConfig\n{body}")).unwrap()
}

fn incomplete_keys(config: &Config) -> Vec<&str> {
    config.incomplete.iter().map(|advice| advice.split(' ').next().unwrap()).collect()
}

#[test]
fn values_never_remove_more_than_in_erasers_chart_and_what_is_left_open_is_named() {
    let (collector, scanner) = ("components.collector.enabled", "components.scanner.enabled");
    for (components, is_scheduled, scans, keys) in [
        ("{collector: {enabled: true}, scanner: {config: 'deleteEOLImages: false'}}", true, true, vec![scanner]),
        ("{Collector: {Enabled: true}}", true, true, vec![scanner]),
        ("{scanner: {enabled: false}}", false, false, vec![collector]),
        ("{}", false, true, vec![collector]),
        ("{collector: {enabled: false}}", false, true, vec![]),
        ("{collector: {enabled: true}, scanner: {enabled: false}}", true, false, vec![]),
    ] {
        let config = values(&format!("components: {components}"));
        let found = (config.schedule.is_some(), config.scanner.enabled, incomplete_keys(&config));
        assert_eq!(found, (is_scheduled, scans, keys), "{components}");
        assert_eq!(config.unused, [""; 0]);
    }
    // Eraser's manager reads a file over other defaults than its chart.
    let file = parse(3, "components: {collector: {enabled: true}}").unwrap();
    assert!(!file.scanner.enabled && file.incomplete.is_empty());
}

#[test]
fn a_file_of_eraser_1_0_needs_no_api_version() {
    for body in ["manager: {runtime: containerd}", "components: {eraser: {}}"] {
        assert_eq!(Config::parse(body).unwrap(), parse(1, body).unwrap());
    }
    assert_eq!(values("manager: {runtime: crio}").runtime, "crio");
    assert_eq!(values("manager: {runtime: {name: crio}}").runtime, "crio");
}

#[test]
fn the_scanner_keeps_the_defaults_of_the_release_that_the_file_is_for() {
    for (version, image, severities, ignore_unfixed, end_of_life, warnings) in [
        (1, "{}", 1, true, false, 3),
        (2, "{}", 4, true, true, 1),
        (3, "{tag: v1.3.1}", 4, true, true, 1),
        (3, "{}", 4, false, true, 0),
        (1, "{tag: v1.4.1}", 4, false, true, 0),
    ] {
        let body = format!("components: {{collector: {{enabled: true}}, scanner: {{enabled: true, image: {image}}}}}");
        let Config { scanner: ScannerConfig { scan, .. }, incomplete, .. } = parse(version, &body).unwrap();
        let found = (scan.severities.len(), scan.ignore_unfixed, scan.end_of_life, incomplete.len());
        assert_eq!(found, (severities, ignore_unfixed, end_of_life, warnings), "v1alpha{version} {image}");
    }
    let settled = Config::parse(&FULL.replace("enabled: true", "enabled: true\n    image: {tag: v1.0.0}")).unwrap();
    assert_eq!(incomplete_keys(&settled), [""; 0]);
}

#[test]
fn an_empty_selector_never_lets_removal_onto_a_node() {
    for kind in ["exclude", "include"] {
        let config = values(&format!("manager: {{nodeFilter: {{type: {kind}, selectors: ['']}}}}"));
        assert!(!config.node_filter.allows(&node("a", &[])));
        assert!(incomplete_keys(&config).contains(&"manager.nodeFilter.selectors"));
    }
}

#[test]
fn the_charts_socket_wins() {
    let base = Settings { runtime_socket: Some("/chart.sock".into()), ..Settings::default() };
    assert_eq!(settings("manager: {runtime: {name: crio}}", &base).runtime_socket, base.runtime_socket);
}

#[test]
fn a_custom_scanner_gets_what_eraser_gave_it() {
    let body = "components: {scanner: {image: {repo: acme.io/scan, tag: 7}, config: 'not: [yaml'}}";
    let scanner = settings(body, &Settings::default()).scanning.custom.unwrap();
    assert_eq!(
        (&*scanner.image, &*scanner.args[0]),
        ("acme.io/scan:7", "--config=/config/controller_manager_config.yaml")
    );
    assert_eq!(scanner.config_maps, [("config".into(), "/config".into()), ("base".into(), "/exclude-base".into())]);
    let mirrored = "components: {scanner: {image: {repo: acme.io/eraser-trivy-scanner}}}";
    assert_eq!(settings(mirrored, &Settings::default()).scanning.custom, None);
}

#[test]
fn each_mistake_is_named_by_its_field() {
    for (good, bad, expected) in [
        ("v1alpha3", "v2", "apiVersion: \"eraser.sh/v2\" is not one of"),
        ("apiVersion: eraser.sh/v1alpha3", "", "apiVersion: it is missing"),
        ("1.5h", "1d", "manager.scheduling.repeatInterval: \"1d\" is not a duration"),
        ("1.5h", "0s", "manager.scheduling.repeatInterval: 0s is not from 1s"),
        ("10m", "600", "manager.imageJob.cleanup.delayOnSuccess: \"600\" is not a duration"),
        ("0.29", "29", "manager.imageJob.successRatio: expected a number from 0 to 1"),
        ("unix://", "tcp://", "manager.runtime.address: "),
        ("collector.monitoring", "https://collector", "manager.otlpEndpoint: "),
        (":4318", ":port", "manager.otlpEndpoint: "),
        ("type: include", "type: only", "manager.nodeFilter.type: \"only\" is not one of exclude, include"),
        ("(batch, ci)", "batch", "manager.nodeFilter.selectors[0]: "),
        ("- mirror", "mirror", "manager.pullSecrets: expected a list"),
        ("platform", "two words", "manager.additionalPodLabels.acme.io/team: "),
        ("platform", "1.10", "manager.additionalPodLabels.acme.io/team: 1.1 was read as a number"),
        ("beginImmediately: false", "beginImmediately: 'false'", "manager.scheduling.beginImmediately: "),
        ("100Mi", "100MB", "components.scanner.request.mem: \"100MB\" is not a quantity"),
        ("100Mi", "2Gi", "components.scanner.request.mem: it is more than limit.mem"),
        ("hostPath", "secret", "components.scanner.volumes[0]: "),
        ("config: |", "config:", "components.scanner.config: it must be one string"),
        ("CRITICAL", "SEVERE", "components.scanner.config.vulnerabilities.severities[0]: \"SEVERE\""),
        ("types:", "securityChecks:", "components.scanner.config.vulnerabilities.securityChecks: "),
        ("total: 2h", "total: [", "components.scanner.config: not YAML: "),
        ("  otlpEndpoint", "\totlpEndpoint", "not YAML: "),
    ] {
        let error = Config::parse(&FULL.replace(good, bad)).unwrap_err();
        assert!(error.starts_with(expected), "{bad}: {error}");
    }
    let both = Config::parse(&FULL.replace("1.5h", "1d").replace("0.29", "2")).unwrap_err();
    assert!(both.contains("repeatInterval") && both.contains("successRatio"), "{both}");
}

#[test]
fn a_misspelled_field_is_reported() {
    assert_eq!(Config::parse(&FULL.replace("nodeFilter", "nodeFilters")).unwrap().unused, ["manager.nodeFilters"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    for saved in [
        FULL.replace('\n', "\r\n"),
        format!("\u{feff}{FULL}"),
        format!("\u{feff}---\r\n{}\r\n\r\n", FULL.replace('\n', "  \r\n")),
        FULL.replace("1.5h", "' 1.5h '").replace("100Mi", "'100Mi '").replace("include", "\"include\u{a0}\""),
        FULL.replace("    - mirror", "    -\n    - ''\n    - mirror"),
        FULL.replace("nodeFilter", "nodefilter").replace("CRITICAL", "critical"),
    ] {
        assert_eq!(Config::parse(&saved), Config::parse(FULL), "{saved}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_damage_is_read_or_refused(at in 0..FULL.len(), cut in 0..20usize, noise in r#"[-:\[\]{}&*!|"'\n 0-9a-z]{0,6}"#) {
        let damaged = format!("{}{noise}{}", &FULL[..at], &FULL[(at + cut).min(FULL.len())..]);
        match Config::parse(&damaged) {
            Ok(config) => prop_assert!(config.success_percent <= 100 && !config.scanner.scan.severities.is_empty()),
            Err(error) => prop_assert!(error.contains(": ") || error.starts_with("expected a mapping")),
        }
    }
}
