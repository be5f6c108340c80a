//! What `kubectl apply` accepts and refuses.

use crate::support::*;

fn manifest(version: &str, name: &str, spec: Value) -> Value {
    manifest_of(&format!("eraser.sh/{version}"), "ImageJob", "", name, spec)
}

#[test]
fn mistakes_are_refused_with_a_way_to_fix_them() {
    let too_many: Vec<_> = (0..501).map(|n| format!("app:{n}")).collect();
    for (spec, words) in [
        (json!({}), "needs at least one entry in pull or remove"),
        (json!({"pull": []}), "needs at least one entry in pull or remove"),
        (json!({"pull": ["Acme/App"]}), "not an image reference"),
        (json!({"pull": ["app:*"]}), "not an image reference"),
        (json!({"pull": ["app\n"]}), "not an image reference"),
        (json!({"pull": [format!("sha256:{}", "a".repeat(64))]}), "an image ID cannot be pulled"),
        (json!({"pull": ["g".repeat(513)]}), "512"),
        (json!({"pull": ["app", format!("a.io/{}:1", "g".repeat(256))]}), "over 255 characters"),
        (json!({"pull": ["g".repeat(248)]}), "over 255 characters"),
        (json!({"pull": too_many}), "at most 500"),
        (json!({"remove": ["app:* "]}), "not an image pattern"),
        (json!({"remove": ["sha256:abc"]}), "write an image ID in full"),
        (json!({"remove": ["*"], "keep": ["a b"]}), "not an image pattern"),
        (json!({"pull": ["app"], "nodeTimeout": "1d"}), "write it like 90s"),
        (json!({"pull": ["app"], "nodeTimeout": "0s"}), "1s or longer"),
        (json!({"pull": ["app"], "nodeNames": []}), "an empty list is refused"),
        (json!({"pull": ["app"], "nodeSelectorTerms": []}), "an empty list is refused"),
        (
            json!({"pull": ["app"], "nodeSelectorTerms": [{"matchExpressions": [{"key": "a", "operator": "NotIn"}]}]}),
            "need values",
        ),
        (json!({"pull": ["app"], "successPercent": 101}), "less than or equal to 100"),
        (json!({"pull": ["app"], "parallelism": -1}), "greater than or equal to 0"),
        (json!({"pull": ["app"], "pullMethod": "Magic"}), "supported values"),
    ] {
        let error =
            try_create(&manifest("v1", "refused", spec.clone())).err().unwrap_or_else(|| panic!("{spec} was accepted"));
        assert!(error.contains(words), "{spec}: {error}");
    }
}

#[test]
fn the_longest_list_of_the_longest_names_is_accepted() {
    let (path, digest) = ("g".repeat(255), "a".repeat(64));
    let pull: Vec<_> = (0..500).map(|n| format!("registry.example.com/{path}:{n:0128}@sha256:{digest}")).collect();
    let job = manifest("v1", "longest", json!({"pull": pull}));
    attempt("kubectl", &["create", "--dry-run=server", "-f", "-"], &job.to_string()).unwrap();
}

/// Runs on a copy of ImageJob's CRD, whose rules can change without disturbing other tests.
#[test]
fn an_object_from_before_the_length_rule_still_takes_a_status() {
    let installed: Value =
        serde_json::from_str(&kubectl(&["get", "crd", "imagejobs.eraser.sh", "-o", "json"])).unwrap();
    let versions = installed["spec"]["versions"].items();
    let current = versions.iter().find(|version| version["name"] == "v1").unwrap();
    let mut earlier = current.clone();
    earlier["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["pull"]["x-kubernetes-validations"].take();
    let names = json!({"kind": "Specimen", "plural": "specimens"});
    let crd = create(json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "specimens.example.com"},
        "spec": {"group": "example.com", "scope": "Cluster", "names": names, "versions": [earlier]},
    }));
    let specimen = |name| manifest_of("example.com/v1", "Specimen", "", name, json!({"pull": ["g".repeat(300)]}));
    let stored = until("the CRD to be served", || try_create(&specimen("stored")));

    crd.patch(json!({"spec": {"versions": [current]}}));
    eventually("the rule to hold", || try_create(&specimen("new")).is_err_and(|error| error.contains("over 255")));
    let status = json!({"phase": "Failed", "desired": 1, "succeeded": 0, "failed": 1, "skipped": 0});
    stored.try_patch("/status", &json!({"status": status})).unwrap();
    stored.patch(json!({"spec": {"ttlSecondsAfterFinished": 60}}));
}

#[test]
fn only_the_pace_can_change() {
    let job = start_job("fixed", json!({"pull": ["app"], "keep": ["base"], "parallelism": 0}));
    for change in [
        json!({"pull": ["other"]}),
        json!({"remove": ["*"]}),
        json!({"keep": null}),
        json!({"dryRun": true}),
        json!({"nodeSelector": {"a": "b"}}),
        json!({"pullMethod": "Kubelet"}),
        json!({"scan": {}}),
        Value::Null,
    ] {
        let (_, error) = job.try_patch("", &json!({"spec": change})).unwrap_err();
        assert!(error.contains("create a new ImageJob"), "{change}: {error}");
    }
    job.patch(
        json!({"spec": {"nodeTimeout": "1h30m", "retries": 0, "successPercent": 50, "ttlSecondsAfterFinished": 60}}),
    );
    job.until("the change to be seen", |job| {
        job["status"]["observedGeneration"] == 2 && job.condition("Progressing")["observedGeneration"] == 2
    });
}

#[test]
fn v1alpha1_works_and_warns() {
    let image = sample("alpha/app:1");
    let text =
        manifest("v1alpha1", "alpha", json!({"pull": [image], "nodeNames": [node(1)], "ttlSecondsAfterFinished": 600}))
            .to_string();
    let output = attempt("kubectl", &["apply", "-f", "-"], &text).unwrap();
    assert!(
        output.contains("Warning: v1alpha1 of the eraser API has been deprecated. Please migrate to v1."),
        "{output}"
    );
    let job = Object::named("eraser.sh/v1alpha1", "ImageJob", "", "alpha");
    ends(&job, "Completed");
    assert_eq!(holders(&image), [1]);
    job.delete("Background");
}

#[test]
fn a_status_that_eraser_wrote_is_valid_and_its_delete_after_is_honoured() {
    let job = create(manifest("v1", "erasers", Value::Null));
    let status = json!({"phase": "", "desired": 3, "succeeded": -1, "failed": 1u64 << 40, "skipped": 0});
    job.try_patch("/status", &json!({"status": status})).unwrap();
    assert!(job.try_patch("", &json!({"spec": {"pull": ["app"]}})).unwrap_err().1.contains("cannot be added"));
    job.try_patch("/status", &json!({"status": {"phase": "Completed", "deleteAfter": "2020-01-01T00:00:00Z"}}))
        .unwrap();
    job.until_gone();
}

#[test]
fn the_manager_cannot_read_secrets() {
    for verb in ["get", "list", "watch"] {
        let arguments =
            ["auth", "can-i", verb, "secrets", "-n", NAMESPACE, "--as=system:serviceaccount:stowage-system:stowage"];
        assert_eq!(attempt("kubectl", &arguments, ""), Err("no\n".to_owned()));
    }
}
