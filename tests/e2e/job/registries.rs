//! Mirrors, rate limits and pull secrets: `Auto` pulls whatever a pod on the node can.

use super::failures::fails;
use crate::local_only;
use crate::support::*;

#[test]
fn a_missing_secret_is_a_warning_until_a_pull_needs_it() {
    local_only!();
    let _secret = pull_secret(NAMESPACE, "one-of-two", PASSWORD);
    for method in ["Auto", "Kubelet"] {
        let name = format!("lost-secret-{}", method.to_lowercase());
        let image = sample_at(&format!("private.test/{name}:1"), 0);
        let spec = |secrets: &[&str]| {
            let secrets: Value = secrets.iter().map(|name| json!({"name": name})).collect();
            json!({"pull": [image], "imagePullSecrets": secrets, "pullMethod": method, "nodeNames": [node(1)]})
        };
        fails(&name, node(1), spec(&["nowhere"]), "SecretNotFound", "nowhere");
        let status = complete(&format!("{name}-spare"), spec(&["nowhere", "one-of-two"]));
        let warning = &status["warnings"][0];
        assert!(warning["reason"] == "SecretNotFound" && warning["message"].text().contains("nowhere"), "{status:#}");
        assert!(has(node(1), &image));
    }
}

#[test]
fn a_dead_mirror_does_not_keep_auto_from_the_kubelets_credentials() {
    local_only!();
    let image = sample_at("dead-mirror.test/mirror/dead:1", 0);
    complete("mirror-dead", json!({"pull": [image], "nodeNames": [node(3)], "retries": 0}));
    assert_eq!(holders(&image), [3]);
}

mod alone {
    use super::*;

    #[test]
    fn nor_does_a_mirror_that_answers_with_an_error() {
        local_only!();
        for status in ["429 Too Many Requests", "500 Internal Server Error", "404 Not Found"] {
            let (mirror, code) = (FailingRegistry::answering(status), &status[..3]);
            let image = sample_at(&format!("mirrored.test/mirror/app:{code}"), 0);
            complete(&format!("mirror-{code}"), json!({"pull": [image], "nodeNames": [node(3)], "retries": 0}));
            assert!(has(node(3), &image) && mirror.requests() > 0);
        }
    }

    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn after_a_429_the_whole_job_backs_off_and_one_node_asks_again() {
        local_only!();
        let registry = FailingRegistry::answering("429 Too Many Requests");
        let images = [format!("{}/app:1", FailingRegistry::HOST)];
        let spec = |nodes: &[String], retries: u32| json!({"pull": images, "nodeNames": nodes, "retries": retries, "pullMethod": "Runtime"});
        ends(&start_job("limited-once", spec(&nodes()[..1], 0)), "Failed");
        let for_one_pull = registry.requests();

        let job = start_job("limited", spec(nodes(), 1));
        job.until("the pause", |job| job.condition("Progressing")["message"].text().contains("answered 429"));
        let status = ends(&job, "Failed");
        let is_named = |it: &Value| it["reason"] == "PullFailed" && it["message"].text().contains("429");
        assert!(status["failed"] == 3 && status["failures"].items().iter().all(is_named), "{status:#}");
        // Each node asked once before any knew, and one of them a second time.
        assert!(registry.requests() - for_one_pull <= 4 * for_one_pull, "{} requests", registry.requests());
    }
}
