//! What the API server accepts, and what the chart renders.

use super::*;

#[test]
fn the_samples_are_valid_and_a_new_policy_does_not_pass_for_healthy() {
    for sample in ["warm", "clean"] {
        let path = format!("config/samples/policy-{sample}.yaml");
        let output = "-o=jsonpath={.status.observedGeneration}";
        assert_eq!(kubectl(&["create", "--dry-run=server", output, "-f", &path]), "-1");
    }
}

#[test]
fn a_bad_spec_is_refused_with_its_cause() {
    let tainting = |key: &str| json!({"keep": ["none"], "nodeNames": ["none"], "startupTaint": key});
    for (spec, cause) in [
        (json!({}), "needs pull, keep or clean"),
        (json!({"clean": {}}), "needs a schedule or whenDiskAbovePercent"),
        (json!({"clean": {"whenDiskAbovePercent": 50, "targetDiskPercent": 60}}), "must not be above"),
        (json!({"keep": ["none"], "refresh": "0s"}), "1s or longer"),
        (tainting("node.kubernetes.io/not-ready"), "belongs to Kubernetes"),
    ] {
        let error = try_create(&manifest("refused", spec)).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
    policy("autoscaled", tainting("startup-taint.cluster-autoscaler.kubernetes.io/images"));
}

#[test]
fn for_openshift_the_chart_names_no_user_and_gives_only_the_worker_an_scc() {
    let render = |values: &str| {
        let arguments = ["template", CHART, "--set=image.repository=r", "-f", "-"];
        attempt("helm", &arguments, values).unwrap()
    };
    let (usual, openshift) = (render("{}"), render("openshift: {enabled: true}"));
    assert!(usual.contains("runAsUser: ") && !openshift.contains("runAsUser: "));
    for words in ["--cluster-assigns-users=true", "--worker-selinux-type=spc_t", "resourceNames: [privileged]"] {
        assert!(openshift.contains(words) && !usual.contains(words), "{words}");
    }
    // The API server compiles the admission policy's expressions.
    attempt("kubectl", &["apply", "--dry-run=server", "-f", "-"], &openshift).unwrap();
}

#[test]
fn the_chart_renders_monitoring_only_on_request() {
    let render = |values: Value| {
        let arguments = ["template", CHART, "--set=image.repository=r", "-s", "templates/monitoring.yaml", "-f", "-"];
        let yaml = attempt("helm", &arguments, &values.to_string()).unwrap();
        yaml.split("---\n").skip(1).map(|part| serde_saphyr::from_str(part).unwrap()).collect::<Vec<Value>>()
    };
    assert_eq!(render(json!({})).len(), 1);
    let on = json!({"enabled": true, "labels": {"release": "prometheus"}});
    let all = render(json!({"monitoring": {"serviceMonitor": on, "rules": on, "dashboard": on}}));
    let [service, monitor, rules, dashboard] = ["Service", "ServiceMonitor", "PrometheusRule", "ConfigMap"]
        .map(|kind| all.iter().find(|object| object["kind"] == kind).unwrap());
    assert!([monitor, rules, dashboard].iter().all(|it| it["metadata"]["labels"]["release"] == "prometheus"));
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    assert_eq!(rules["spec"]["groups"][0]["rules"][0]["alert"], "StowageDown");
    assert_eq!(serde_json::from_str::<Value>(dashboard["data"]["stowage.json"].text()).unwrap()["title"], "Stowage");

    let page = format!("{}/stowage-metrics:http/proxy/metrics", collection("v1", "Service", NAMESPACE));
    let metrics = until("the Service to answer", || request("GET", &page, "", &Value::Null).map_err(|error| error.1));
    assert!(metrics.text().contains("stowage_leader 1"));
    // Whether or not anything has been counted in them.
    for series in [
        r#"stowage_reconcile_errors_total{controller="schedule"}"#,
        r#"stowage_failures_total{reason="OrderExpired"}"#,
        r#"stowage_verdicts_total{state="Ready",reason="TooManyImages"}"#,
    ] {
        assert!(metrics.text().contains(series), "{series}");
    }
}
