use super::*;

#[test]
fn follows_a_deleted_image_a_moved_tag_and_a_changed_pull_and_leaves_only_images_behind() {
    let ([old, new], here) = (["follow/app:1", "follow/app:2"].map(sample), node(2));
    let policy = policy("follow", json!({"pull": [old], "nodeNames": [here], "refresh": "5s"}));
    let status = reaches(&policy, "Ready", "NodesReady")["status"].take();
    assert_eq!((&status["desired"], &status["ready"], holders(&old)), (&json!(1), &json!(1), vec![2]));
    assert!(manager_page("metrics").contains(r#"stowage_policy_nodes_ready{policy="follow"} 1"#));

    // A refresh that has just seen the image would bring it back without noticing the loss.
    let generation = policy.patch(json!({"spec": {"suspend": true}}))["metadata"]["generation"].take();
    policy.until("it to be suspended", |it| it["status"]["observedGeneration"] == generation);
    eventually("its jobs to end", || {
        let jobs = list("eraser.sh/v1", "ImageJob", "", "labelSelector=stowage.dev/policy=follow");
        jobs.iter().all(|job| job["status"]["completionTime"].is_string())
    });
    // By every name, as the kubelet would.
    let listed = entry(&inventory(here).get(), "images", &old);
    let names = listed["names"].items().iter().chain([&listed["id"]]).map(Json::text);
    ctr(here, &["images", "rm"].into_iter().chain(names).collect::<Vec<_>>());
    policy.patch(json!({"spec": {"suspend": false}}));
    eventually("the image to return", || has(here, &old));
    policy.until("the eviction to be counted", |it| it["status"]["evictions"] == 1);
    policy.until_event(&["Warning ImagesEvicted", here]);
    assert_eq!(entry(&inventory(here).get(), "losses", &old)["id"], listed["id"]);

    let before = digest_on(here, &old).unwrap();
    sample("follow/app:1");
    eventually("the tag to be followed", || digest_on(here, &old).is_some_and(|digest| digest != before));

    let removal = || json!({"remove": [reference("follow/app:*")], "nodeNames": [here]});
    assert_eq!(images_with(&complete("follow-spared", removal()), "Kept"), [old.as_str()]);
    policy.patch(json!({"spec": {"pull": [new]}}));
    assert_eq!(reaches(&policy, "Ready", "NodesReady")["status"]["evictions"], 0);
    complete("follow-by-hand", removal());
    assert_eq!((holders(&old), holders(&new)), (vec![], vec![2]));
    let record = entry(&inventory(here).get(), "removals", &old);
    assert_eq!(record["job"], "follow-by-hand");
    assert!(record["reason"].text().contains("follow/app:*") && time(&record["time"]) > hours_ago(1), "{record}");

    let pods = || {
        let all = list("v1", "Pod", NAMESPACE, "labelSelector=stowage.dev/job").into_iter();
        all.filter(|pod| pod["metadata"]["labels"]["stowage.dev/job"].text().starts_with("follow-r")).count()
    };
    assert!(!jobs_of(&policy, "").is_empty() && pods() > 0);
    policy.delete("Background");
    eventually("its jobs and pods to go", || jobs_of(&policy, "").is_empty() && pods() == 0);
    assert_eq!(holders(&new), [2]);
}

#[test]
fn an_image_that_cannot_be_pulled_is_tried_ever_less_often_until_it_can() {
    let image = reference("late/app:1");
    let policy = policy("late", json!({"pull": [image], "nodeNames": [node(3)], "refresh": "1s"}));
    let failing = reaches(&policy, "Ready", "BackingOff");
    let message = failing.condition("Ready")["message"].text();
    assert!([node(3), &image, "ImageNotFound"].iter().all(|word| message.contains(word)), "{message}");
    assert_eq!(failing.condition("Stalled")["reason"], "ImageNotFound");
    policy.until_event(&["Warning BackingOff"]);

    let failed = |jobs: &[Value]| jobs.iter().filter(|job| job["status"]["phase"] == "Failed").count();
    eventually("a second failure", || failed(&jobs_of(&policy, "")) >= 2);
    policy.patch(json!({"spec": {"refresh": "1h"}}));
    sample("late/app:1");
    assert!(reaches(&policy, "Ready", "NodesReady").condition("Stalled").is_null());
    let jobs = jobs_of(&policy, "");
    let wait = |pair: &[Value]| {
        time(&pair[1]["metadata"]["creationTimestamp"])
            .duration_since(time(&pair[0]["status"]["completionTime"]))
            .as_secs()
    };
    let waits: Vec<_> = jobs.windows(2).map(wait).collect();
    assert!(matches!(waits[..], [first, second, ..] if first >= 9 && second >= 19), "{waits:?}");
    assert_eq!(holders(&image), [3]);
}
