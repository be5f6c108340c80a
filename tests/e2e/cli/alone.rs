//! The flags whose effect shows only with a changed node, or with another manager.

use std::net::TcpListener;
use std::process::Command;

use super::*;

/// The namespace of the manager that is started by hand.
const HOME: &str = "flags-manager";
const TEAM: &str = "flags-team";
/// Another spelling of the nodes' socket.
const SOCKET: &str = "/run/containerd/./containerd.sock";

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn doctor_notes_a_disk_with_little_room_and_a_tolerated_node_there_still_pulls() {
    local_only!();
    let shell = Shell::default();
    let _ballast = fill_image_disk(node(3), 821);
    let report = shell.succeeds("doctor");
    assert_says(&report.stdout, &["works on all 3 nodes"]);
    assert_says(&report.stderr, &["Note: no pull takes an image disk past 83%", &format!("Mi on {}", node(3))]);

    let _team = Tenant::new("flags-taint");
    let image = sample("flags/taint:1");
    kubectl(&["taint", "node", node(3), "gpu=true:NoSchedule"]);
    let _taint = undo(|| drop(kubectl(&["taint", "node", node(3), "gpu-"])));
    let pull = |taint: &str| format!("pull {image} -n flags-taint -l {} --wait --tolerate {taint}", on_node(3));
    assert_says(&shell.succeeds(&pull("gpu=false:NoSchedule")).stderr, &["matches no node"]);
    shell.succeeds(&pull("gpu=true:NoSchedule"));
    assert_eq!(holders(&image), [3]);
}

/// The disk is a sparse file, so this writes next to nothing.
fn fill_image_disk(node: &'static str, thousandths: u64) -> Undo {
    const BALLAST: &str = "/var/lib/containerd/ballast";
    let stat = |format: &str| {
        let number = cluster(&["on_node", node, "stat", "--file-system", "--format", format, "/var/lib/containerd"]);
        number.trim().parse::<u64>().unwrap()
    };
    let blocks = stat("%a") - stat("%b") * (1000 - thousandths) / 1000;
    cluster(&["on_node", node, "fallocate", "--length", &(blocks * stat("%S")).to_string(), BALLAST]);
    undo(move || drop(cluster(&["on_node", node, "rm", BALLAST])))
}

/// Each differs from its default.
pub fn manager_flags<'a>(image: &'a str, address: &'a str) -> Vec<(&'static str, &'a str)> {
    vec![
        ("namespace", HOME),
        ("image", image),
        ("image-pull-policy", "Always"),
        ("image-pull-secret", "mirror"),
        ("worker-service-account", "worker"),
        ("worker-priority-class", "system-node-critical"),
        ("worker-selinux-type", "spc_t"),
        ("runtime-socket", SOCKET),
        ("containerd-root", "/var/lib/./containerd"),
        ("max-disk-percent", "77"),
        ("share", "false"),
        ("share-min-size", "1Ki"),
        ("pod-ip", "10.88.0.1"),
        ("cluster-assigns-users", "true"),
        ("trivy-image", "public.test/flags/trivy:1"),
        ("trivy-java-db-repository", "public.test/flags/java-db"),
        ("kueue", "false"),
        ("image-pulls", "true"),
        ("eraser-config", "settings"),
        ("exclusion-namespace", TEAM),
        ("identity", "by-hand"),
        ("listen", address),
    ]
}

#[test]
fn a_manager_that_is_started_by_hand_obeys_its_flags() {
    local_only!();
    let own_image = manager_pods()[0]["spec"]["containers"][0]["image"].text().to_owned();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let _home = Tenant::new(HOME);
    let team = Tenant::new(TEAM);
    kubectl(&["-n", HOME, "create", "serviceaccount", "worker"]);
    let [excluded, other] = ["flags/manager:excluded", "flags/manager:other"].map(sample);
    let _list = create(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "list", "namespace": TEAM, "labels": {"eraser.sh/exclude.list": "true"}},
        "data": {"list.json": json!({"excluded": [excluded]}).to_string()},
    }));
    let watches_kueue = |metrics: &str| metrics.contains(r#""workloads""#);
    assert!(watches_kueue(&manager_page("metrics")));

    let _stopped = stop_manager();
    let _manager = start_manager(&manager_flags(&own_image, &address));
    let lease = Object::named("coordination.k8s.io/v1", "Lease", HOME, "stowage");
    lease.until("it to lead", |lease| lease["spec"]["holderIdentity"] == "by-hand");
    assert!(!watches_kueue(&run("curl", &["--silent", "--fail", &format!("http://{address}/metrics")])));

    let pods = PodHistory::from_now(HOME);
    complete("flags-manager", json!({"pull": [excluded, other], "nodeNames": [node(1), node(2)]}));
    assert_worker_obeys(&pods.first(|_| true), &own_image);

    let removal = json!({"remove": [excluded, other], "nodeNames": [node(1)], "dryRun": true});
    assert_eq!(images_with(&complete("flags-excluded", removal), "WouldRemove"), [other.as_str()]);

    let scan = start_job("flags-scan", json!({"remove": [other], "nodeNames": [node(1)], "scan": {}}));
    let scanner = pods.first(|pod| pod["spec"]["containers"][0]["image"] == "public.test/flags/trivy:1");
    assert_says(order_of(&scanner), &[r#""javaDbRepository":"public.test/flags/java-db""#]);
    drop(scan);

    let helpers = PodHistory::from_now(TEAM);
    let pull = team.pull("app", json!({"images": [other], "nodeSelector": {"kubernetes.io/hostname": node(3)}}));
    let helper = helpers.first(|_| true);
    assert!(!helper["spec"].to_string().contains("runAsUser"), "{helper:#}");
    pull.delete("Background");

    let settings = create(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "settings", "namespace": HOME},
        "data": {"controller_manager_config.yaml": "{apiVersion: eraser.sh/v1alpha3, components: {collector: {enabled: false}}}"},
    }));
    settings.until_event(&["ConfigLoaded"]);
}

fn assert_worker_obeys(pod: &Value, image: &str) {
    let spec = &pod["spec"];
    assert_eq!(spec["containers"][0]["image"], image);
    assert_eq!(spec["containers"][0]["imagePullPolicy"], "Always");
    assert_eq!(spec["imagePullSecrets"], json!([{"name": "mirror"}]));
    assert_eq!(spec["serviceAccountName"], "worker");
    assert_eq!(spec["priorityClassName"], "system-node-critical");
    assert_eq!(spec["securityContext"]["seLinuxOptions"]["type"], "spc_t");
    assert!(spec["volumes"].items().iter().any(|volume| volume["hostPath"]["path"] == SOCKET), "{spec:#}");
    assert_says(&spec["volumes"].to_string(), &["/var/lib/./containerd"]);
    assert_says(pod["metadata"]["annotations"]["stowage.dev/manager"].text(), &["10.88.0.1:"]);
    assert_says(order_of(pod), &[r#""maxDiskPercent":77"#, r#""shares":false"#, r#""minBytes":1024"#]);
}

fn order_of(pod: &Value) -> &str {
    pod["metadata"]["annotations"]["stowage.dev/order"].text()
}

/// Runs a manager beside the control plane until the result is dropped.
fn start_manager(flags: &[(&str, &str)]) -> Undo {
    let log = std::fs::File::create(format!("{}/log/manager-by-hand.log", env("CLUSTER_DIR"))).unwrap();
    let flags = flags.iter().map(|(flag, value)| format!("--{flag}={value}"));
    let mut manager = Command::new(STOWAGE).arg("manager").args(flags).stdout(log).spawn().unwrap();
    undo(move || {
        manager.kill().unwrap();
        manager.wait().unwrap();
    })
}

/// A namespace's pods from some moment on, with those that came and went between two polls.
struct PodHistory {
    watch: String,
}

impl PodHistory {
    fn from_now(namespace: &str) -> Self {
        let pods = collection("v1", "Pod", namespace);
        let version = request("GET", &pods, "", &Value::Null).unwrap()["metadata"]["resourceVersion"].take();
        Self { watch: format!("{pods}?watch=true&timeoutSeconds=1&resourceVersion={}", version.text()) }
    }

    #[track_caller]
    fn first(&self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        until("the pod", || {
            let events = kubectl(&["get", "--raw", &self.watch]);
            let mut pods = events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["object"].take());
            pods.find(&is_wanted).ok_or("there is none")
        })
    }
}
