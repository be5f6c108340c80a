//! A job's status says what is so on the node afterwards.

use crate::local_only;
use crate::support::*;

fn on_node_3(mut spec: Value) -> Value {
    spec["nodeNames"] = json!([node(3)]);
    spec
}

fn inventory() -> Object {
    Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node(3))
}

#[test]
fn a_name_without_a_registry_is_really_removed_and_counted_once() {
    let image = sample("alias/app:1");
    complete("alias-pull", on_node_3(json!({"pull": [image]})));
    ctr(node(3), &["images", "tag", &image, "mine:dev"]);
    let dry = on_node_3(json!({"remove": ["mine:dev"], "dryRun": true}));
    let would_go = || complete(&format!("alias-{}", fastrand::u32(..)), dry.clone())["images"].items().len();
    eventually("CRI to learn the name", || would_go() == 1);

    let status = complete("alias", on_node_3(json!({"remove": ["mine:dev"]})));
    assert_eq!((images_with(&status, "Removed").len(), has(node(3), "mine:dev")), (1, false), "{status:#}");
    let again = complete("alias-again", on_node_3(json!({"remove": ["mine:dev"]})));
    assert_eq!((again["images"].items().len(), &again["bytesFreed"]), (0, &json!(0)), "{again:#}");
}

#[test]
fn a_timeout_names_the_image_that_stalled_and_the_job_reads_as_a_failure() {
    local_only!();
    let gate = Gate::shut();
    let (good, stalled) = (sample("stall/good:1"), gate.sample("stall/slow:1"));
    let job = start_job("stall", on_node_3(json!({"pull": [good, stalled], "nodeTimeout": "20s", "retries": 0})));
    let status = ends(&job, "Failed");
    let failure = &status["failures"][0];
    assert_eq!((failure["reason"].text(), failure["image"].text()), ("Timeout", stalled.as_str()));
    assert_eq!((images_with(&status, "Pulled"), images_with(&status, "Failed")), (vec![good], vec![stalled]));
    assert!(kubectl(&["get", "imagejobs", "stall"]).contains(" 0/1 "));
}

#[test]
fn an_image_for_another_architecture_comes_with_a_warning() {
    let image = reference("foreign/app:1");
    run("env", &["IMAGE_ARCH=riscv64", CLUSTER, "sample", &image]);
    let warning = complete("foreign", on_node_3(json!({"pull": [image]})))["warnings"][0].take();
    assert!(warning["reason"] == "NoPlatformMatch" && warning["message"].text().contains("riscv64"), "{warning}");
}

#[test]
fn an_image_that_has_lost_its_content_is_pulled_again() {
    let image = sample("hollow/app:1");
    complete("hollow-before", on_node_3(json!({"pull": [image]})));
    let listed = ctr(node(3), &["images", "list", &format!("name=={image}")]);
    let manifest = listed.split_whitespace().find(|word| word.starts_with("sha256:")).unwrap();
    ctr(node(3), &["content", "remove", manifest]);
    assert_eq!(images_with(&complete("hollow", on_node_3(json!({"pull": [image]}))), "Pulled"), [image.as_str()]);
    run_pod("hollow", node(3), &image, "Never");

    // A kubelet would take the image for present. The second image gives the ImagePull a reason to visit the node.
    ctr(node(3), &["content", "remove", manifest]);
    let team = tenant::Tenant::new("hollow");
    let (images, selector) = ([image, sample("hollow/other:1")], json!({"kubernetes.io/hostname": node(3)}));
    let spec = json!({"images": images, "nodeSelector": selector, "imagePullPolicy": "IfNotPresent"});
    until_true(&team.pull("app", spec), "Ready");
    assert!(ctr(node(3), &["content", "list", "--quiet"]).contains(manifest));
}

#[test]
fn keep_knows_an_image_that_was_pulled_by_its_tag_and_digest() {
    let image = sample("pinned/app:1");
    complete("pinned-learn", json!({"pull": [image], "nodeNames": [node(2)]}));
    let by_digest = images_on(node(2)).into_iter().find(|name| name.starts_with(&reference("pinned/app@"))).unwrap();
    let pinned = format!("{image}@{}", by_digest.split_once('@').unwrap().1);
    complete("pinned-pull", on_node_3(json!({"pull": [pinned]})));
    let status = complete("pinned", on_node_3(json!({"remove": [reference("pinned/*")], "keep": [image]})));
    assert_eq!((images_with(&status, "Kept").len(), has(node(3), &by_digest)), (1, true), "{status:#}");
}

#[test]
fn a_dry_run_names_every_tag_that_would_go() {
    let (image, other) = (sample("twins/app:1"), reference("twins/app:2"));
    complete("twins-pull", on_node_3(json!({"pull": [image]})));
    ctr(node(3), &["images", "tag", &image, &other]);
    until("both tags to be named", || {
        let spec = on_node_3(json!({"remove": [image], "dryRun": true}));
        let row = complete(&format!("twins-{}", fastrand::u32(..)), spec)["images"][0].take();
        if row["image"] == image && row["otherTags"] == json!([other]) { Ok(()) } else { Err(row) }
    });
}

#[test]
fn of_two_artifacts_with_one_id_only_the_one_that_matches_goes() {
    local_only!();
    let [doomed, other] = ["artifact/chart:1", "artifact/model:1"].map(reference);
    import(node(3), [&doomed, &other].map(|name| (name.clone(), json!({}))));
    let all = on_node_3(json!({"remove": [doomed, other], "dryRun": true}));
    eventually("CRI to list both", || {
        let rows = complete(&format!("artifacts-{}", fastrand::u32(..)), all.clone())["images"].to_string();
        rows.contains(&doomed) && rows.contains(&other)
    });
    let status = complete("artifact", on_node_3(json!({"remove": [doomed]})));
    assert_eq!(images_with(&status, "Removed"), [doomed.as_str()]);
    assert_eq!((has(node(3), &doomed), has(node(3), &other)), (false, true));
}

#[test]
fn a_job_whose_progress_cannot_be_read_starts_again() {
    let job = start_job("damaged", on_node_3(json!({"pull": [sample("damaged/app:1")], "parallelism": 0})));
    job.until("the pause", |job| job.condition("Progressing")["reason"] == "Paused");
    job.try_patch("/status", &json!({"status": {"progress": {"tasks": "none"}}})).unwrap();
    job.until_event(&["Warning Restarted"]);
    job.patch(json!({"spec": {"parallelism": 1}}));
    assert_eq!(ends(&job, "Completed")["succeeded"], 1);
}

mod alone {
    use super::*;

    #[test]
    fn the_next_look_replaces_an_inventory_from_the_future() {
        complete("future-before", on_node_3(json!({"remove": ["none"]})));
        inventory().try_patch("/status", &json!({"status": {"observedTime": "2999-01-01T00:00:00Z"}})).unwrap();
        let image = sample("future/app:1");
        complete("future", on_node_3(json!({"pull": [image]})));
        let status = inventory().get()["status"].take();
        assert!(status["observedTime"].text() < "2999" && status["images"].to_string().contains(&image), "{status}");
    }

    #[test]
    fn the_next_look_replaces_an_inventory_that_cannot_be_read() {
        complete("unreadable-before", on_node_3(json!({"remove": ["none"]})));
        // The schema takes this time, which is past the last that the manager can hold.
        inventory().try_patch("/status", &json!({"status": {"observedTime": "9999-12-31T23:59:59Z"}})).unwrap();
        let image = sample("unreadable/app:1");
        complete("unreadable", on_node_3(json!({"pull": [image], "remove": ["none"], "unusedFor": "1h"})));
        assert!(inventory().get()["status"]["images"].to_string().contains(&image));
    }

    #[test]
    fn a_large_order_that_never_mounts_ends_at_the_node_timeout() {
        // A node that is Ready and has no kubelet mounts nothing.
        let silent = create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "mute"}}));
        let now = format!("{:.0}", jiff::Timestamp::now());
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now});
        silent.try_patch("/status", &json!({"status": {"conditions": [ready]}})).unwrap();
        let remove: Vec<_> = (0..500).map(|n| format!("example.com/{n:0>498}:1")).collect();
        let spec = json!({"remove": remove, "nodeNames": ["mute"], "nodeTimeout": "5s", "retries": 0});
        assert_eq!(ends(&start_job("unmounted", spec), "Failed")["failures"][0]["reason"], "Timeout");
        kubectl(&["-n", NAMESPACE, "delete", "pods", "--selector=stowage.dev/job=unmounted", "--force"]);
    }
}
