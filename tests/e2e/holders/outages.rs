//! The registry fails, or never had the image.

use super::*;
use crate::local_only;

#[test]
fn a_policys_new_node_fails_by_default_copies_when_told_to_and_has_the_name_confirmed_later() {
    local_only!();
    let registry = SlowRegistry::open(None);
    let image = runnable(&registry.name("held/outage:1"), &[Layer::of(3), Layer::of(3)]);
    let _first = label(node(2), "held-outage", "true");
    let policy = policy(
        "held-outage",
        json!({"pull": [image], "nodeSelector": {"held-outage": "true"}, "pullMethod": "Runtime"}),
    );
    let resolved = policy
        .until("a copy and its digest", |it| it["status"]["copies"] == 1 && it["status"]["resolved"][0].is_object());
    let digest = digest_on(node(2), &image).unwrap();
    assert_eq!(resolved["status"]["resolved"], json!([{"image": image, "digest": digest}]));

    registry.fail(UNAVAILABLE);
    let _second = label(node(3), "held-outage", "true");
    let failed = policy.until("the pull to fail", |it| it.condition("Ready")["reason"] == "BackingOff");
    assert_says(failed.condition("Ready")["message"].text(), &["503", node(2), "ifRegistryFails: CopyFromNodes"]);
    until_no_trace(node(3), &image);

    policy.patch(json!({"spec": {"ifRegistryFails": "CopyFromNodes"}}));
    policy.until_event(&["Warning Copied", "503"]);
    until_ready(&policy, 2);
    assert_eq!(image_id_in_pod(node(3), &image), image.replace(":1", &format!("@{digest}")));
    assert_eq!(inventory_entry(node(3), &image)["unconfirmed"], true);

    registry.take_copies(1);
    registry.fail(None);
    eventually("the name to be confirmed", || inventory_entry(node(3), &image)["unconfirmed"].is_null());
    assert_copies(&registry, 6, 0.0..0.1);
}

/// An image that the first node to be chosen and one other hold, whether or not they discard layers.
fn held_by_two(registry: &SlowRegistry, name: &str) -> String {
    let image = layered(&registry.name(&format!("held/{name}:1")), &[Layer::of(5)]);
    let nodes = [node(1), node(2)];
    complete(&format!("held-{name}-first"), json!({"pull": [image], "nodeNames": nodes, "keepLayersOn": nodes}));
    image
}

fn copy_to_third(image: &str) -> Value {
    json!({"pull": [image], "nodeNames": [node(3)], "ifRegistryFails": "CopyFromNodes"})
}

#[test]
fn a_job_copies_after_a_404_or_a_refused_connection_and_never_after_a_refusal() {
    local_only!();
    let registry = SlowRegistry::open(None);
    let image = held_by_two(&registry, "answers");
    for (name, answer) in [("held-401", "401 Unauthorized"), ("held-403", "403 Forbidden")] {
        registry.fail(Some(Failure::Status(answer)));
        let status = ends(&start_job(name, copy_to_third(&image)), "Failed");
        assert_says(status["failures"][0]["message"].text(), &[answer, "not copied"]);
        until_no_trace(node(3), &image);
    }
    for (name, failure, words) in [
        ("held-404", Failure::Status("404 Not Found"), "not found"),
        ("held-refused", Failure::RefusesConnections, "refused"),
    ] {
        registry.fail(Some(failure));
        let job = start_job(name, copy_to_third(&image));
        assert_eq!(images_with(&ends(&job, "Completed"), "Copied"), [image.as_str()]);
        job.until_event(&["Warning Copied", words]);
        assert_eq!(digest_on(node(3), &image), digest_on(node(1), &image));
        // The pod that failed to pull the image may still be terminating, and must not keep it.
        let removal = complete(&format!("{name}-remove"), json!({"remove": [image], "nodeNames": [node(3)]}));
        assert_eq!(images_with(&removal, "Removed"), [image.as_str()], "{}", removal["images"]);
        until_no_trace(node(3), &image);
    }
}

#[test]
fn a_holder_that_sends_wrong_bytes_is_replaced_with_no_help_from_the_registry() {
    local_only!();
    let registry = SlowRegistry::open(None);
    let image = held_by_two(&registry, "lying");
    let created = |name: &&str| node_object(name).get()["metadata"]["creationTimestamp"].text().to_owned();
    let oldest = [node(1), node(2)].into_iter().min_by_key(created).unwrap();
    let blob = digests(&image_manifest(&image))[0]
        .replace("sha256:", "of=/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256/");
    cluster(&["on_node", oldest, "dd", "if=/dev/zero", &blob, "bs=1k", "seek=2500", "count=1", "conv=notrunc"]);

    registry.fail(UNAVAILABLE);
    let job = start_job("held-lying", copy_to_third(&image));
    assert_eq!(images_with(&ends(&job, "Completed"), "Copied"), [image.as_str()]);
    let mut workers = pods_of(&job.uid).into_iter().filter(|pod| pod["spec"]["containers"][0]["name"] == "worker");
    assert!(
        workers
            .any(|pod| pod["spec"]["nodeName"] == node(3)
                && log_of(&pod, "worker").contains("does not match its digest"))
    );
}

#[test]
fn an_image_that_was_imported_on_one_node_runs_on_three_after_one_job_and_no_clean_takes_it() {
    local_only!();
    let image = side_load(node(2), "held-imported/app:1");
    let status = complete("held-imported", json!({"pull": [image], "ifRegistryFails": "CopyFromNodes"}));
    let copied = status["images"].items().iter().find(|row| row["outcome"] == "Copied").unwrap();
    assert_eq!(copied["nodes"], 2, "{status:#}");
    let clean = complete("held-imported-clean", json!({"remove": [reference("held-imported/*")]}));
    assert_eq!(
        (&clean["images"][0]["outcome"], &clean["images"][0]["nodes"]),
        (&json!("Kept"), &json!(3)),
        "{}",
        clean["images"]
    );
    assert_says(clean["images"][0]["reason"].text(), &["came from no registry"]);
    for node in nodes() {
        assert!(!image_id_in_pod(node, &image).is_empty() && inventory_entry(node, &image)["unconfirmed"].is_null());
    }
}
