//! The real Trivy, with a made-up database in a private registry.

use sha2::{Digest, Sha256};

use crate::eraser::collector::Collector;
use crate::eraser::*;
use crate::{local_only, skip_unless};

/// Pods reach the registries by address.
const MIRROR: &str = "10.88.0.1:5001";

fn alpine(name: &str, release: &str, package: &str, version: &str) -> String {
    let installed = format!("P:{package}\nV:{version}\nA:x86_64\no:{package}\n\n");
    let files: [(_, &[u8]); _] = [
        ("etc/alpine-release", release.as_bytes()),
        ("lib/apk/db/installed", installed.as_bytes()),
        ("sleep", &busybox()),
        ("name", name.as_bytes()),
    ];
    image_of(&reference(&format!("trivy/{name}:1")), &files, &["/sleep", "1000"])
}

/// The binary needs no library, but it does need the loader.
fn trivy_image() -> String {
    let binary = std::fs::read(run("which", &["trivy"]).trim()).unwrap();
    let loader = if cfg!(target_arch = "aarch64") { "lib/ld-linux-aarch64.so.1" } else { "lib64/ld-linux-x86-64.so.2" };
    let files: [(_, &[u8]); _] =
        [("usr/local/bin/trivy", &binary), (loader, &std::fs::read(format!("/{loader}")).unwrap())];
    image_of(&reference("trivy-tool:1"), &files, &[])
}

fn push_database(name: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (path, text) = (|name: &str| folder.path().join(name), folder.path().to_str().unwrap());
    run("tar", &["-czf", &format!("{text}/db"), "-C", "tests/fixtures/trivy", "trivy.db", "metadata.json"]);
    let blob = |content: &[u8], media_type: &str| {
        let hash = format!("{:x}", Sha256::digest(content));
        std::fs::write(path(&hash), content).unwrap();
        json!({"mediaType": media_type, "digest": format!("sha256:{hash}"), "size": content.len()})
    };
    let mut layer = blob(&std::fs::read(path("db")).unwrap(), "application/vnd.aquasec.trivy.db.layer.v1.tar+gzip");
    layer["annotations"] = json!({"org.opencontainers.image.title": "db.tar.gz"});
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob(b"{}", "application/vnd.aquasec.trivy.config.v1+json"),
        "layers": [layer],
    });
    std::fs::write(path("manifest.json"), manifest.to_string()).unwrap();
    let (login, target) = (format!("--dest-creds=tester:{PASSWORD}"), format!("docker://{MIRROR}/{name}:2"));
    let options = ["--insecure-policy", "copy", "--preserve-digests", "--dest-tls-verify=false"];
    run("skopeo", &[&options[..], &[&login, &format!("dir:{text}"), &target]].concat());
}

fn mirror_secret() -> Object {
    let login = json!({"auths": {MIRROR: {"username": "tester", "password": PASSWORD}}});
    create(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "mirror", "namespace": NAMESPACE},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": login.to_string()},
    }))
}

fn cluster_keeps_layers() -> bool {
    env("CLUSTER_DISCARD_LAYERS") != "true"
}

/// Takes an image's layer out of the first node's store.
fn lose_layer(image: &str) {
    let source = image.replace(&env("CLUSTER_REGISTRY"), "docker://10.88.0.1:5000");
    let manifest: Value =
        serde_json::from_str(&run("skopeo", &["inspect", "--raw", "--tls-verify=false", &source])).unwrap();
    ctr(node(1), &["content", "rm", manifest["layers"][0]["digest"].text()]);
}

#[test]
fn trivy_condemns_once_for_all_nodes_and_never_without_its_database() {
    local_only!();
    skip_unless!(cluster_keeps_layers(), "Trivy needs nodes that keep layers");
    let sweep = start_job("trivy-sweep", json!({"remove": ["*"]}));
    let trivy = trivy_image();
    let [vulnerable, excluded, running] =
        ["vulnerable", "excluded", "running"].map(|name| alpine(name, "3.22.0", "samplelib", "1.0.0-r0"));
    let [clean, broken] = ["clean", "broken"].map(|name| alpine(name, "3.22.0", "samplelib", "1.1.0-r0"));
    let (low, old) = (alpine("low", "3.22.0", "sampletool", "2.0.0-r0"), alpine("old", "3.10.0", "other", "1.0-r0"));
    ends(&sweep, "Completed");
    complete("trivy-pull", json!({"pull": [vulnerable, excluded, clean, low, old]}));
    complete("trivy-pull-one", json!({"pull": [broken], "nodeNames": [node(1)]}));
    lose_layer(&broken);
    let _pod = run_pod("trivy-running", node(2), &running, "IfNotPresent");
    let _list = exclude(NAMESPACE, "trivy", &excluded);
    let all = [&vulnerable, &excluded, &running, &clean, &low, &old, &broken];

    let _secret = mirror_secret();
    let (_tidy, collector, runtime) = (tidy_up(), Collector::start(), custom_runtime());
    let config = |enabled: bool| {
        let manager = json!({"runtime": runtime, "otlpEndpoint": collector.endpoint, "pullSecrets": ["mirror"]});
        json!({"manager": manager, "components": {"collector": {"enabled": enabled}, "scanner": {"enabled": true}}})
    };
    // The schedule stays off until the manager that knows of the mirror has replaced the old one.
    let tool = json!({"image": trivy, "dbRepository": format!("{MIRROR}/trivy-db"), "dbSecret": "mirror"});
    let _values = helm_values(json!({"runtimeConfig": config(false), "trivy": tool}));
    config_map().until_event(&["ConfigLoaded", "scheduled runs are off"]);
    assert_eq!(manager_pods()[0]["spec"]["imagePullSecrets"], json!([{"name": "mirror"}]));

    // Eraser's defaults remove what cannot be scanned.
    configure(config(true));
    let outage = scheduled_run(1);
    ends(&outage, "Failed");
    let verdict = outage.get().condition("Failed").clone();
    assert_eq!(verdict["reason"], "ScannerFailed");
    assert!(
        ["no vulnerability database", MIRROR].iter().all(|words| verdict["message"].text().contains(words)),
        "{verdict}"
    );
    assert_eq!(whereabouts(all), ["123", "123", "2", "123", "123", "123", "1"]);
    assert!(workers_of(&outage).iter().all(|pod| pod["spec"]["imagePullSecrets"][0]["name"] == "mirror"));
    configure(config(false));

    push_database("trivy-db");
    let job = start_job("trivy", json!({"remove": [reference("trivy/*")], "scan": {}}));
    let status = ends(&job, "Completed");
    assert_eq!(whereabouts(all), ["", "123", "2", "123", "123", "123", "1"]);
    assert_eq!(images_with(&status, "Unscanned"), [broken.as_str()]);
    assert_eq!((status["warnings"][0]["node"].text(), status["warnings"][0]["reason"].text()), (node(1), "CannotScan"));
    let finding = status["findings"].items().iter().find(|finding| finding["image"] == vulnerable).unwrap();
    assert_eq!(finding["message"], "CVE-2099-0001 (CRITICAL, samplelib)");
    let logs: String = workers_of(&job).iter().map(|pod| log_of(pod, "worker")).collect();
    assert_eq!(all.map(|image| logs.matches(&format!("Scanned {image} ")).count()), [1, 0, 0, 1, 1, 1, 0]);
    collector.until("trivy-scanner", "vulnerable_images_run_total", &[1, 1, 1]);
    collector.until("remover", "images_removed_run_total", &[1, 1, 1]);

    configure(config(true));
    let inventory = Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node(3));
    let reason = |inventory: &Value, image: &str| {
        let removals = inventory["status"]["removals"].items().iter();
        removals.filter(|it| it["image"] == image).map(|it| it["reason"].text()).collect::<String>()
    };
    inventory.until("the run to be on record", |inventory| reason(inventory, &old).contains("end of life"));
    // The run is kept, since it left a node with an image that could not be scanned.
    config_map().until_event(&["Warning", "did not clean", &format!("{} (CannotScan)", node(1))]);
    ends(&scheduled_run(2), "Completed");
    assert_eq!(whereabouts(all), ["", "123", "2", "123", "", "", "1"]);
    assert!(reason(&inventory.get(), &low).contains("CVE-2099-0002"));
    configure(config(false));
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_node_that_discards_layers_condemns_nothing_and_says_why() {
    local_only!();
    let _node = add_node(14, &["CLUSTER_DISCARD_LAYERS=true"]);
    let vulnerable = alpine("discarded-vulnerable", "3.22.0", "samplelib", "1.0.0-r0");
    let clean = alpine("discarded-clean", "3.22.0", "samplelib", "1.1.0-r0");
    let both = [node(2), "node14"];
    complete("discarded-pull", json!({"pull": [vulnerable, clean], "nodeNames": both}));
    let _secret = mirror_secret();
    push_database("discarded-db");
    let tool = json!({"image": trivy_image(), "dbRepository": format!("{MIRROR}/discarded-db"), "dbSecret": "mirror"});
    // Values as for Eraser 1.0's chart, which would have turned the collector on.
    let _values = helm_values(json!({"trivy": tool, "runtimeConfig": {"manager": {"runtime": "containerd"}}}));
    config_map().until_event(&["Warning", "ConfigIncomplete", "components.collector.enabled"]);
    let scan = |name, nodes: &[&str]| {
        let (remove, scan) = ([reference("trivy/discarded-*")], json!({"onUnscannable": "Remove"}));
        start_job(name, json!({"remove": remove, "scan": scan, "nodeNames": nodes, "successPercent": 50}))
    };

    let failure = ends(&scan("discarded-alone", &["node14"]), "Failed")["failures"][0].take();
    assert_eq!(failure["reason"], "CannotScan", "{failure}");
    assert!(failure["message"].text().contains("discard_unpacked_layers"), "{failure}");
    assert!(has("node14", &vulnerable) && has("node14", &clean));

    let keeps_layers = cluster_keeps_layers();
    ends(&scan("discarded-both", &both), if keeps_layers { "Completed" } else { "Failed" });
    assert_eq!(has(node(2), &vulnerable), !keeps_layers);
    assert!(both.iter().all(|node| has(node, &clean)));
}
