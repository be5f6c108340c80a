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
fn the_samples_of_image_jobs_are_valid() {
    for sample in ["pull", "dry-run", "roll"] {
        kubectl(&["apply", "--dry-run=server", "-f", &format!("config/samples/imagejob-{sample}.yaml")]);
    }
}

#[test]
fn the_manager_cannot_read_secrets() {
    for verb in ["get", "list", "watch"] {
        let arguments =
            ["auth", "can-i", verb, "secrets", "-n", NAMESPACE, "--as=system:serviceaccount:stowage-system:stowage"];
        assert_eq!(attempt("kubectl", &arguments, ""), Err("no\n".to_owned()));
    }
}
