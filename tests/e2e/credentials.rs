//! A kubelet that checks each pod's credentials for a private image that is on its node already.

mod alone {
    use crate::support::team::{Setup, Team};
    use crate::support::tenant::Tenant;
    use crate::support::*;
    use crate::{local_only, skip_unless};

    const NODE: &str = "node8";

    /// Whether a pod with no Secret can run the image on the node.
    fn is_open(image: &str) -> bool {
        let containers = json!([{"name": "main", "image": image, "imagePullPolicy": "IfNotPresent"}]);
        let spec = json!({"nodeName": NODE, "terminationGracePeriodSeconds": 0, "containers": containers});
        let pod = create(manifest_of("v1", "Pod", "default", &format!("stranger-{}", fastrand::u32(..)), spec));
        let is_refused = |pod: &Value| {
            let reason = pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"].text();
            matches!(reason, "ErrImagePull" | "ImagePullBackOff")
        };
        !is_refused(&pod.until("the kubelet's answer", |pod| pod["status"]["phase"] == "Running" || is_refused(pod)))
    }

    #[test]
    fn a_pull_neither_opens_a_private_image_nor_closes_an_open_one() {
        local_only!();
        skip_unless!(env("CLUSTER_KUBERNETES") == "1.34", "older kubelets cannot check credentials");
        let _node = add_node(8, &["CLUSTER_NODE_CREDENTIAL_CHECK=true"]);
        let _secret = pull_secret(NAMESPACE, "checked", PASSWORD);
        let [by_job, by_policy, opened] =
            ["job", "policy", "opened"].map(|name| sample_at(&format!("private.test/checked/{name}:1"), 0));
        let spec =
            |image: &str| json!({"pull": [image], "imagePullSecrets": [{"name": "checked"}], "nodeNames": [NODE]});

        complete("checked-job", spec(&by_job));
        assert!(has(NODE, &by_job) && !is_open(&by_job));

        let mut following = spec(&by_policy);
        (following["imagePullPolicy"], following["refresh"]) = (json!("Always"), json!("5s"));
        let policy = policy("checked", following);
        until_true(&policy, "Ready");
        let before = digest_on(NODE, &by_policy);
        assert!(before.is_some() && !is_open(&by_policy));
        sample_at(&by_policy, 0);
        eventually("the tag to be followed", || digest_on(NODE, &by_policy) != before);
        assert!(!is_open(&by_policy));
        drop(policy);

        let mut opening = spec(&opened);
        opening["pullMethod"] = json!("Runtime");
        complete("checked-opened", opening);
        assert!(is_open(&opened));

        // Another node lacks the image, so that one asks the registry.
        let (team, _secret) = (Tenant::new("checked"), pull_secret("checked", "registry", PASSWORD));
        let _labels = [node(2), NODE].map(|node| label(node, "checked", "yes"));
        let arguments =
            ["pull", &opened, "--node-selector", "checked=yes", "--image-pull-secret", "registry", "--wait"];
        assert_says(&team.stowage(&arguments).unwrap(), &["2 of 2 nodes"]);
        assert!(has(node(2), &opened) && is_open(&opened));

        let queue = Team::new("unchecked", Setup { nodes: &[], quota: 2, ..Setup::default() });
        let _label = label(NODE, "unchecked", "yes");
        assert_says(&queue.submit("lacking", &by_job).until_reason("BadImage"), &["access is denied"]);
        let _secret = pull_secret("unchecked", "registry", PASSWORD);
        let name_secret =
            |spec: &mut Value| spec["template"]["spec"]["imagePullSecrets"] = json!([{"name": "registry"}]);
        queue.submit_with("having", &by_job, name_secret).until_running();
    }
}
