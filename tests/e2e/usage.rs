//! The chart grants what the manager needs, and no more. This module's name makes it run last.

mod alone {
    use std::collections::BTreeSet;

    use crate::local_only;
    use crate::support::*;

    /// The two permissions that no other test leads to.
    fn rare_paths() {
        let survey = || complete("usage", json!({"remove": ["none"], "nodeNames": [node(1)]}));
        survey();
        let inventory = Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node(1));
        let orphaned = inventory.patch(json!({"metadata": {"ownerReferences": null}}));
        survey();
        assert_ne!(inventory.get()["metadata"]["uid"], orphaned["metadata"]["uid"]);

        let gate = Gate::shut();
        let image = gate.sample("usage/app:1");
        let long: Vec<_> =
            (0..500).map(|n| image.replace("app:1", &format!("{n:0>230}:{n:0>128}@sha256:{n:0>64}"))).collect();
        let job =
            start_job("usage-long", json!({"pull": long, "nodeNames": [node(2)], "nodeTimeout": "5s", "retries": 0}));
        ends(&job, "Failed");
        let query = format!("labelSelector=stowage.dev/job-uid={}", job.uid);
        eventually("the order's ConfigMap to go", || list("v1", "ConfigMap", NAMESPACE, &query).is_empty());
    }

    /// The rules of a role, one for each verb and resource.
    fn permissions(role: &Value) -> Vec<Value> {
        let mut all = Vec::new();
        for rule in role["rules"].items() {
            for (resource, verb) in
                rule["resources"].items().iter().flat_map(|it| rule["verbs"].items().iter().map(move |verb| (it, verb)))
            {
                all.push(json!({"apiGroups": rule["apiGroups"], "resourceNames": rule["resourceNames"], "resources": [resource], "verbs": [verb]}));
            }
        }
        all
    }

    /// Takes a permission out of a role until the result is dropped.
    fn revoke(role: &Value, permission: &Value) -> Undo {
        let (kind, name, namespace) =
            (role["kind"].text(), role["metadata"]["name"].text(), role["metadata"]["namespace"].text());
        let path = format!("{}/{name}?fieldManager=helm", collection("rbac.authorization.k8s.io/v1", kind, namespace));
        let set = move |rules: &Value| {
            drop(request("PATCH", &path, "application/merge-patch+json", &json!({"rules": rules})).unwrap())
        };
        set(&permissions(role).into_iter().filter(|other| other != permission).collect());
        let rules = role["rules"].clone();
        undo(move || set(&rules))
    }

    /// Those that are bound to the manager.
    fn roles() -> Vec<Value> {
        let roles = kubectl(&["get", "clusterroles,roles", "-A", "-l", "app.kubernetes.io/name=stowage", "-o", "json"]);
        let is_for_users = |role: &&Value| {
            let name = role["metadata"]["name"].text();
            name == "stowage-viewer" || name.starts_with("stowage-imagepulls-")
        };
        serde_json::from_str::<Value>(&roles).unwrap()["items"]
            .items()
            .iter()
            .filter(|it| !is_for_users(it))
            .cloned()
            .collect()
    }

    fn is_allowed(attributes: &Value) -> bool {
        let review = json!({"spec": {"user": ACCOUNT, "resourceAttributes": attributes}});
        let path = collection("authorization.k8s.io/v1", "SubjectAccessReview", "");
        request("POST", &path, "application/json", &review).unwrap()["status"]["allowed"] == true
    }

    /// What the manager has asked for, as `verb resource[/subresource]` with the attributes of an access review.
    fn requests_made() -> Vec<(String, Value)> {
        let (mut seen, mut made) = (BTreeSet::new(), Vec::new());
        for request in manager_requests() {
            let (object, verb) = (&request["objectRef"], request["verb"].text());
            let what = format!("{verb} {}/{}", object["resource"].text(), object["subresource"].text());
            let what = what.trim_end_matches('/').to_owned();
            if seen.insert((what.clone(), object["namespace"].text().to_owned())) {
                let mut attributes = object.clone();
                (attributes["verb"], attributes["group"]) = (json!(verb), object["apiGroup"].clone());
                made.push((what, attributes));
            }
        }
        made
    }

    /// The API server asks for `/finalizers` itself, when a child blocks its owner's deletion.
    fn may_block(resource: &str) -> bool {
        let (version, kind) = match resource {
            "imagejobs" => ("eraser.sh/v1", "ImageJob"),
            "imagelists" => ("eraser.sh/v1", "ImageList"),
            "nodeimagepolicies" => ("stowage.dev/v1alpha1", "NodeImagePolicy"),
            other => panic!("nothing blocks the deletion of {other}"),
        };
        let owner =
            json!({"apiVersion": version, "kind": kind, "name": "any", "uid": "any", "blockOwnerDeletion": true});
        let child = json!({"apiVersion": "eraser.sh/v1", "kind": "ImageJob", "metadata": {"name": "child", "ownerReferences": [owner]}});
        attempt(
            "kubectl",
            &["create", "--as", ACCOUNT, "--dry-run=server", "--validate=false", "-f", "-"],
            &child.to_string(),
        )
        .is_ok()
    }

    #[test]
    fn a_manager_that_cannot_fill_a_cache_is_alive_and_not_ready_and_says_why() {
        local_only!();
        let role = roles()
            .into_iter()
            .find(|role| role["kind"] == "ClusterRole" && role["metadata"]["name"] == "stowage")
            .unwrap();
        let on_nodes =
            permissions(&role).into_iter().find(|it| it["resources"][0] == "nodes" && it["verbs"][0] == "list");
        let (stopped, revoked) = (stop_manager(), revoke(&role, &on_nodes.unwrap()));
        kubectl(&[
            "-n",
            NAMESPACE,
            "patch",
            "deployment/stowage",
            "--field-manager=helm",
            "-p",
            r#"{"spec":{"replicas":1}}"#,
        ]);
        let page = |page: &str| {
            let address = manager_pods().first().map_or(Value::Null, |pod| pod["status"]["podIP"].clone());
            let url = format!("http://{}:8080/{page}", address.as_str().ok_or("the pod has no address")?);
            attempt("curl", &["--silent", "--max-time", "5", "--write-out", " %{http_code}", &url], "")
        };
        until("/readyz to name the cause", || {
            let reply = page("readyz")?;
            let is_right =
                reply.starts_with("cannot read nodes") && reply.contains("forbidden") && reply.ends_with("503");
            if is_right { Ok(()) } else { Err(reply) }
        });
        assert_eq!((page("healthz").unwrap().as_str(), leader().as_str()), ("ok 200", ""));
        drop((revoked, stopped));
        assert_eq!(page("readyz").unwrap(), "ok 200");
    }

    #[test]
    fn without_any_one_permission_a_request_that_the_manager_made_is_refused() {
        local_only!();
        rare_paths();
        let is_whole_suite = std::env::var_os("WHOLE_SUITE").is_some();
        let _values = helm_values(json!({"startupTaint": {"enabled": true}}));
        let (made, roles, mut shown) = (requests_made(), roles(), 0);
        let helpers = roles.iter().find(|role| role["metadata"]["name"] == "stowage-helpers").unwrap();
        for (role, permission) in roles.iter().flat_map(|role| permissions(role).into_iter().map(move |it| (role, it)))
        {
            let (resource, namespace) = (permission["resources"][0].text(), &role["metadata"]["namespace"]);
            let what = format!("{} {resource}", permission["verbs"][0].text());
            let is_under =
                |it: &&(String, Value)| it.0 == what && (namespace.is_null() || it.1["namespace"] == *namespace);
            let requests: Vec<_> = made.iter().filter(is_under).collect();
            let works = || match resource.strip_suffix("/finalizers") {
                Some(owner) => may_block(owner),
                None => requests.iter().all(|request| is_allowed(&request.1)),
            };
            if requests.is_empty() && !resource.ends_with("/finalizers") {
                // It takes all the other tests to use every permission.
                assert!(!is_whole_suite, "the manager has never used {what} in {namespace}");
                continue;
            }
            eventually(&format!("{what} to be allowed"), works);
            // The helpers' role is optional, so no other may lean on it.
            let leans = role != helpers && permissions(helpers).contains(&permission);
            let _revoked = (revoke(role, &permission), leans.then(|| revoke(helpers, &permission)));
            eventually(&format!("{what} to be refused"), || !works());
            shown += 1;
        }
        report(&format!("{shown} permissions are each needed"));
        assert!(shown > 30);
    }
}
