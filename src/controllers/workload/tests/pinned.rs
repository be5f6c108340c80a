//! A workload's jobs and pods, and their names. A manager of the next release must recognise those that it finds.

use super::*;
use crate::testing::assert_pinned;

fn bench() -> Bench {
    let mut bench = Bench::new();
    let term = json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": ["gpu"]}, {"key": "pool", "operator": "Exists"}]});
    let spec = json!({
        "containers": [{"image": "app:1", "resources": {"limits": {"cpu": "1500m", "memory": "1Gi"}}}],
        "initContainers": [{"image": "a.io/init"}],
        "serviceAccountName": "runner",
        "imagePullSecrets": [{"name": "second"}, {"name": "first"}],
        "nodeSelector": {"kubernetes.io/hostname": "host-gpu-1"},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "tolerations": [{"key": "spot", "operator": "Equal", "value": "yes", "effect": "NoSchedule"}],
        "priorityClassName": "high",
        "runtimeClassName": "gvisor",
        "resources": {"requests": {"cpu": "2"}},
    });
    bench.set("spec/podSets/0/template/spec", spec);
    bench.set("spec/podSets/0/count", json!(1));
    (bench.settings.image, bench.settings.image_pull_policy) = ("a.io/stowage:1".to_owned(), "Always".to_owned());
    bench
}

#[test]
fn a_job() {
    assert_pinned("workload-job", &bench().pass());
}

#[test]
fn a_placeholder() {
    let mut bench = bench();
    bench.config = json!({"placement": "Placeholders"});
    let mut images = ["docker.io/library/app:1", "a.io/init:latest"].map(Fingerprint::of);
    images.sort();
    Arc::make_mut(bench.nodes.get_mut("cpu-1").unwrap()).images = images.into();
    assert_pinned("workload-placeholder", &bench.pass());
}
