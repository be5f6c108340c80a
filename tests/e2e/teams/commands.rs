//! The commands of an administrator.

use super::*;

#[test]
fn a_clean_spares_what_workloads_and_their_previous_revision_name() {
    let team = Tenant::new("refs");
    let images = ["cron", "first", "second", "third"].map(|tag| sample(&format!("refs/app:{tag}")));
    let [cron, first, second, third] = &images;
    complete("refs-pull", json!({"pull": images, "nodeNames": [node(1)]}));
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": cron}]});
    let spec = json!({"schedule": "0 0 29 2 *", "jobTemplate": {"spec": {"template": {"spec": pod}}}});
    team.apply("batch/v1", "CronJob", "cron", spec);
    for (revision, image) in (1..).zip([first, second, third]) {
        team.deploy("idle", image, 0, json!({}));
        eventually("the revision", || list("apps/v1", "ReplicaSet", "refs", "").len() == revision);
    }
    let held = || images.each_ref().map(|image| has(node(1), image));
    let (pattern, selector) = (reference("refs/*"), format!("kubernetes.io/hostname={}", node(1)));
    let clean = |more: &[&str]| stowage(&[&["clean", &pattern, "--node-selector", &selector], more].concat());

    let unanswered = clean(&[]).unwrap_err();
    let (staying, going) = unanswered.split_once("IMAGE TO REMOVE").unwrap();
    assert_says(staying, &[cron, second, third, "a workload refers to it"]);
    assert_says(going, &[first, "nothing was removed"]);
    assert!(!going.contains(second) && held() == [true; 4], "{unanswered}");
    assert_says(&clean(&["--yes"]).unwrap(), &["Removed 1 "]);
    assert_eq!(held(), [true, false, true, true]);
    assert_says(&clean(&["--dry-run", "--keep-referenced=false"]).unwrap(), &[cron, second, third]);
    assert_eq!(held(), [true, false, true, true]);
}

#[test]
fn where_shows_a_tag_that_differs_and_images_shows_what_is_in_use() {
    let image = sample("where/app:1");
    complete("where-old", json!({"pull": [image], "nodeNames": [node(1)]}));
    sample("where/app:1");
    let _pod = run_pod("where", node(2), &image, "IfNotPresent");
    complete("where-new", json!({"pull": [image], "nodeNames": [node(2)]}));
    assert_says(&stowage(&["where", &image]).unwrap(), &[node(1), node(2), "sha256:", "2 different images"]);
    let found: Value = serde_json::from_str(&stowage(&["where", &image, "-o", "json"]).unwrap()).unwrap();
    assert_eq!((&found["differs"], found["holders"].items().len()), (&json!(true), 2));

    let table = stowage(&["images", node(2)]).unwrap();
    assert!(table.lines().any(|line| line.starts_with(&image) && line.contains("in use")), "{table}");
    assert_says(&stowage(&["images", "nobody"]).unwrap_err(), &["no node named nobody"]);
}

#[test]
fn wait_ends_with_the_cause_when_a_job_fails() {
    let spec = json!({"pull": [reference("waited/typo:1")], "nodeNames": [node(2)], "retries": 0});
    let _job = start_job("waited", spec);
    assert_says(&stowage(&["wait", "imagejob/waited"]).unwrap_err(), &["imagejob/waited failed", "ImageNotFound"]);
    assert_says(&stowage(&["wait", "imagejob/absent"]).unwrap_err(), &["not found"]);
}
