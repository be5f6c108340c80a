//! An ImagePull's status stays true while tags move, registries fail and nodes are cordoned.

use std::collections::BTreeSet;

use super::*;
use crate::local_only;

#[test]
fn an_image_pull_that_can_never_succeed_is_tried_again_on_one_node() {
    local_only!();
    let team = Tenant::new("hopeless");
    let pull = team.pull("app", json!({"images": [reference("hopeless/typo:1")]}));
    assert_eq!(until_true(&pull, "Stalled")["reason"], "ImageNotFound");
    let between_tries = |retries: u32| {
        pull.until("a try to end", |it| {
            let progress = &it["status"]["progress"];
            progress["retries"].as_u64().unwrap_or(0) == u64::from(retries)
                && progress["retryTime"].is_string()
                && jobs_of("hopeless").is_empty()
        });
        pods_made("hopeless-").into_iter().collect::<BTreeSet<_>>()
    };
    // The first job may outlast the first pause, so the first retry may follow it at once.
    let (before, after) = (between_tries(1), between_tries(2));
    let retry: Vec<_> = after.difference(&before).collect();
    let visited: BTreeSet<_> = nodes().iter().filter(|node| retry.iter().any(|pod| pod.contains(*node))).collect();
    assert_eq!(visited.len(), 1, "{retry:?}");
}

#[test]
fn a_tag_that_moves_during_an_image_pull_ends_with_one_digest() {
    local_only!();
    let (team, image) = (Tenant::new("moving"), sample("moving/app:1"));
    let _first = label(node(2), "moving", "yes");
    let pull = team.pull("app", json!({"images": [image], "nodeSelector": {"moving": "yes"}}));
    until_true(&pull, "Ready");
    let old = digest_on(node(2), &image);
    sample("moving/app:1");
    let _second = label(node(3), "moving", "yes");
    let has_new = |node| digest_on(node, &image).is_some_and(|digest| Some(&digest) != old.as_ref());
    let status = pull.until("both nodes", |it| it["status"]["ready"] == 2)["status"].take();
    assert!(has_new(node(2)) && has_new(node(3)), "{status:#}");
    assert_eq!(status["resolved"], json!([{"image": image, "digest": digest_on(node(2), &image)}]));
}

#[test]
fn an_image_that_its_workload_never_pulls_is_named() {
    let team = Tenant::new("preloading");
    let never = json!({"containers": [{"name": "main", "image": "local:1", "imagePullPolicy": "Never"}]});
    team.deploy("web", "local:1", 0, json!({})).patch(json!({"spec": {"template": {"spec": never}}}));
    let output = team.stowage(&["pull", "--for", "deployment/web", "--wait"]).unwrap();
    assert_says(&output, &["local:1", "imagePullPolicy: Never"]);
}

mod alone {
    use super::*;

    fn cordon(node: &str) -> Undo {
        let node = node.to_owned();
        kubectl(&["cordon", &node]);
        undo(move || drop(kubectl(&["uncordon", &node])))
    }

    #[test]
    fn a_cordon_neither_passes_a_typo_nor_hides_a_node_from_a_daemon_set() {
        let (team, image) = (Tenant::new("cordoned"), sample("cordoned/agent:1"));
        let _label = label(node(3), "cordoned", "yes");
        let spec =
            json!({"images": [reference("cordoned/typo:1")], "nodeLimit": 1, "nodeSelector": {"cordoned": "yes"}});
        let typo = team.pull("typo", spec);
        until_true(&typo, "Stalled");
        let _cordon = cordon(node(3));
        typo.until("it to have no node", |it| it["status"]["desired"].as_u64().unwrap_or(0) == 0);
        assert_says(&team.stowage(&["wait", "imagepull/typo"]).unwrap_err(), &["ImageNotFound"]);

        // The gate keeps the DaemonSet's own pods from pulling.
        let pod = json!({"containers": [{"name": "main", "image": image}], "schedulingGates": [{"name": "example.com/never"}]});
        let template = json!({"metadata": {"labels": {"app": "agent"}}, "spec": pod});
        team.apply(
            "apps/v1",
            "DaemonSet",
            "agent",
            json!({"selector": {"matchLabels": {"app": "agent"}}, "template": template}),
        );
        team.stowage(&["pull", "--for", "ds/agent", "--wait"]).unwrap();
        assert_eq!(holders(&image), [1, 2, 3]);
    }

    #[test]
    fn a_full_node_is_left_cold_and_an_outage_takes_nothing_from_the_nodes_that_have_the_image() {
        local_only!();
        let (team, image) = (Tenant::new("cold"), sample_at(&reference("cold/app:1"), 8));
        let _node = add_node(8, &["CLUSTER_NODE_DISK=600M"]);
        complete("cold-worker-image", json!({"remove": ["none"], "nodeNames": ["node8"]}));
        fill_disk("node8", 84);
        let output = team.stowage(&["pull", &image, "--wait"]).unwrap();
        assert_says(&output, &["3 of 4 nodes", "for lack of room: node8"]);
        assert_eq!((holders(&image), has("node8", &image)), (vec![1, 2, 3], false));
        let strict = team.pull("strict", json!({"images": [image], "successPercent": 100}));
        assert_eq!(until_true(&strict, "Stalled")["reason"], "DiskFull");
        strict.until_event(&["Warning NodeLeftCold", "node8"]);
        team.kubectl(&["delete", "imagepulls", "--all"]).unwrap();

        cluster(&["on_node", "node8", "rm", "/var/lib/ballast"]);
        let (_registry, unreachable) =
            (FailingRegistry::answering("503 Service Unavailable"), format!("{}/cold/app:1", FailingRegistry::HOST));
        nodes().iter().for_each(|node| drop(ctr(node, &["images", "tag", &image, &unreachable])));
        let pull = team.pull("outage", json!({"images": [unreachable]}));
        let has_failed = |it: &Value| !it["status"]["failures"].items().is_empty();
        let status =
            pull.until("the lacking node to fail", |it| has_failed(it) && it["status"]["ready"] == 3)["status"].take();
        let blamed: Vec<_> = status["failures"].items().iter().map(|it| it["node"].text()).collect();
        assert_eq!((blamed, &status["desired"]), (vec!["node8"], &json!(4)));
    }
}
