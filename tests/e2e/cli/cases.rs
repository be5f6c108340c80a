//! The flags' effects. The cases run side by side, each with names of its own.

use super::*;

pub const ALL: [fn(&Shell); 9] = [
    pull_by_name,
    pull_into_another_tools_object,
    pull_to_chosen_nodes,
    pull_with_credentials,
    clean_where_and_images,
    wait_and_doctor,
    why_and_savings,
    choice_of_cluster,
    commands_without_a_cluster,
];

fn why_and_savings(shell: &Shell) {
    let team = Tenant::new("flags-why");
    let spec = json!({"nodeSelector": {"no": "such"}, "containers": [{"name": "main", "image": "app:1"}]});
    let _pod = create(manifest_of("v1", "Pod", &team.name, "homeless", spec));
    assert_says(shell.json("why pod/homeless -n flags-why")["answers"][0]["cause"].text(), &["for a node"]);

    let _pull = team.pull("web", json!({"images": ["app:1"], "nodeSelector": {"no": "such"}}));
    assert_eq!(shell.json("savings -n flags-why")["rows"][0]["name"], "imagepull/web");
    assert_says(&shell.succeeds("savings -A").stdout, &["namespace/flags-why"]);
}

fn pull_by_name(shell: &Shell) {
    let _team = Tenant::new("flags-name");
    let image = sample("flags/name:1");
    let line = format!("pull {image} --name web -n flags-name --as flags-name -l {} --wait", on_node(1));
    let id_on_node = || ctr(node(1), &["images", "ls", &format!("name=={image}")]);

    let created = shell.json(&line);
    assert_eq!(created["metadata"]["name"], "web");
    assert_eq!(created["spec"]["ttlSecondsAfterFinished"], 3600);
    assert_eq!(holders(&image), [1]);

    // The same command fetches a tag that has moved.
    let before = id_on_node();
    sample("flags/name:1");
    assert_eq!(shell.json(&line)["metadata"]["uid"], created["metadata"]["uid"]);
    assert_ne!(id_on_node(), before);

    // A flag that is left out is undone.
    let updated = shell.json(&format!("pull {image} --name web -n flags-name -l no=such --ttl 90s"));
    assert_eq!(updated["metadata"]["uid"], created["metadata"]["uid"]);
    assert_eq!(updated["spec"]["nodeSelector"], json!({"no": "such"}));
    assert_eq!(updated["spec"]["ttlSecondsAfterFinished"], 90);

    shell.succeeds(&format!("pull {image} --name web -n flags-name -l no=such --ttl 1ms --wait=false"));
    Object::named(IMAGE_PULLS, "ImagePull", "flags-name", "web").until_gone();
}

fn pull_into_another_tools_object(shell: &Shell) {
    let team = Tenant::new("flags-update");
    let spec = json!({"images": ["app:1"], "nodeSelector": {"no": "such"}, "successPercent": 50, "nodeTimeout": "5m"});
    let pull = team.pull("web", spec);
    let uid = pull.get()["metadata"]["uid"].take();
    for _ in 0..3 {
        let updated = shell.json("pull app:2 --name web -n flags-update --wait");
        assert_eq!(updated["metadata"]["uid"], uid);
        assert_eq!(updated["spec"]["images"], json!(["app:2"]));
        assert_eq!(updated["spec"]["successPercent"], 50);
        assert_says(updated["spec"]["nodeTimeout"].text(), &["5m"]);
        assert!(updated["spec"]["ttlSecondsAfterFinished"].is_null(), "{updated}");
    }

    pull.patch(json!({"spec": {"images": ["app:3"], "ttlSecondsAfterFinished": 600}}));
    let spec = shell.json("pull --for deploy/web --name web -n flags-update --ttl 0")["spec"].take();
    assert!(spec["images"].is_null() && spec["ttlSecondsAfterFinished"].is_null(), "{spec}");
}

fn pull_to_chosen_nodes(shell: &Shell) {
    let team = Tenant::new("flags-nodes");
    let [limited, of_workload] = ["flags/limited:1", "flags/workload:1"].map(sample);
    let pull = |flags: &str| format!("pull -n flags-nodes {flags}");

    shell.succeeds(&pull(&format!("{limited} --node-limit 1 --wait")));
    assert_eq!(holders(&limited).len(), 1);

    let skipped = shell.succeeds(&pull("--for deploy/web --if-exists"));
    assert_says(&skipped.stderr, &["Deployment web does not exist"]);
    assert_eq!(list(IMAGE_PULLS, "ImagePull", "flags-nodes", "").len(), 1);
    assert_says(&shell.fails(&pull("--for deploy/web --if-exists=false --wait")), &["failed", "web"]);
    let mistyped = shell.fails("pull --for deploy/web --if-exists -n flags-absent");
    assert_says(&mistyped, &[r#"namespaces "flags-absent" not found"#]);

    team.deploy("api", &of_workload, 0, json!({"nodeSelector": {"kubernetes.io/hostname": node(3)}}));
    shell.succeeds(&pull("--for deploy/api --if-exists --wait"));
    assert_eq!(holders(&of_workload), [3]);

    // A taint would disturb other tests, so `alone` has the effect of a toleration on a node.
    let spec = shell.json(&pull("app -l no=such --tolerate gpu=true:NoSchedule --tolerate spot --success-percent 40"));
    let gpu = json!({"key": "gpu", "operator": "Equal", "value": "true", "effect": "NoSchedule"});
    assert_eq!(spec["spec"]["tolerations"], json!([gpu, {"key": "spot", "operator": "Exists"}]));
    assert_eq!(spec["spec"]["successPercent"], 40);

    let hurried = shell.fails(&pull(&format!("{limited} -l {} --wait --timeout 1ms", on_node(2))));
    assert_says(&hurried, &["is not done after 1ms"]);
}

fn pull_with_credentials(shell: &Shell) {
    let _team = Tenant::new("flags-private");
    let image = sample_at("private.test/flags/app:1", 0);
    let _secret = pull_secret("flags-private", "registry", PASSWORD);
    let _account = create(json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "puller", "namespace": "flags-private"},
        "imagePullSecrets": [{"name": "registry"}],
    }));
    let pull = |number, flags: &str| format!("pull {image} -n flags-private -l {} --wait {flags}", on_node(number));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_says(&shell.fails(&pull(1, "")), &["PullDenied"]));
        scope.spawn(|| shell.succeeds(&pull(2, "--image-pull-secret registry")));
        scope.spawn(|| shell.succeeds(&pull(3, "--service-account puller")));
    });
    assert_eq!(holders(&image), [2, 3]);
}

fn clean_where_and_images(shell: &Shell) {
    let team = Tenant::new("flags-clean");
    let [kept, named, unused] = ["kept", "named", "unused"].map(|tag| sample(&format!("flags/clean:{tag}")));
    team.deploy("idle", &named, 0, json!({}));
    complete("flags-clean", json!({"pull": [kept, named, unused], "nodeNames": [node(2), node(3)]}));

    assert_eq!(shell.json(&format!("where {unused}"))["holders"].items().len(), 2);
    let lists_it = |number| {
        let images = shell.json(&format!("images node/{}", node(number)))["images"].take();
        images.items().iter().any(|it| it["image"] == unused.as_str())
    };
    assert_eq!([1, 2].map(lists_it), [false, true]);
    for line in [format!("where {unused} -n flags-clean"), "images -n flags-clean".to_owned()] {
        assert_says(&shell.succeeds(&line).stderr, &["-n flags-clean has no effect"]);
    }

    let others = format!("kubernetes.io/hostname!={},kubernetes.io/hostname!={}", node(1), node(3));
    let clean = |flags: &str| format!("clean {} --node-selector {others} {flags}", reference("flags/clean:*"));
    let preview = |flags: &str| images_with(&shell.json(&clean(flags)), "WouldRemove");
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(preview("--dry-run --yes"), [kept.as_str(), &unused]));
        scope.spawn(|| {
            assert_eq!(preview("--dry-run=server --keep-referenced=false"), [kept.as_str(), &named, &unused])
        });
        scope.spawn(|| assert_eq!(preview("--dry-run --unused-for 1h"), [""; 0]));
        scope.spawn(|| assert_says(&shell.fails(&clean("--yes=false")), &["nothing was removed"]));
    });
    assert_says(&shell.fails(&clean("--yes --keep-referenced false")), &["--keep-referenced=false"]);
    assert_says(&shell.fails(&clean("--yes -n flags-clean")), &["-n flags-clean cannot narrow a clean"]);
    assert_says(&shell.fails(&clean("--yes --timeout 1ms")), &["is not done after 1ms"]);
    assert_eq!(holders(&unused), [2, 3]);

    shell.succeeds(&clean(&format!("-y --keep {kept}")));
    assert_eq!([&kept, &named, &unused].map(|image| has(node(2), image)), [true, true, false]);
    assert!(has(node(3), &unused));
}

fn wait_and_doctor(shell: &Shell) {
    let team = Tenant::new("flags-wait");
    team.pull("idle", json!({"images": ["app"], "nodeSelector": {"no": "such"}}));
    assert_eq!(shell.json("wait imagepull/idle -n flags-wait").condition("Ready")["status"], "True");
    assert_says(&shell.fails("wait imagepull/idle -n default"), &["not found"]);

    let gate = Gate::shut();
    let _job = start_job("flags-wait", json!({"pull": [gate.sample("flags/wait:1")], "nodeNames": [node(1)]}));
    let hurried = shell.fails("wait imagejob/flags-wait --timeout 300ms -n flags-wait");
    assert_says(&hurried, &["is not done after 300ms", "-n flags-wait has no effect"]);
    drop(gate);

    assert_says(&shell.fails("doctor --timeout 1ms -n flags-wait"), &["is not done after 1ms", "has no effect"]);
    assert_eq!(shell.json("doctor")["nodes"], nodes().len());
}

fn choice_of_cluster(shell: &Shell) {
    let _teams = ["flags-first", "flags-second"].map(Tenant::new);
    let mut config: Value = serde_json::from_str(&kubectl(&["config", "view", "--flatten", "-o", "json"])).unwrap();
    let context = |name: &str| {
        let mut context = config["contexts"][0]["context"].clone();
        context["namespace"] = json!(name);
        json!({"name": name, "context": context})
    };
    config["contexts"] = json!([context("flags-first"), context("flags-second")]);
    config["current-context"] = json!("flags-first");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let path = file.path().to_str().unwrap();

    let list = format!("{path}.missing::{path}");
    for (variable, flags, namespace) in [
        (env("KUBECONFIG"), format!("--kubeconfig {path}"), "flags-first"),
        (list.clone(), String::new(), "flags-first"),
        (list.clone(), "--context flags-second".to_owned(), "flags-second"),
        (list.clone(), "--namespace= --context= --kubeconfig= --as=".to_owned(), "flags-first"),
        (list.clone(), "-n default -n flags-second".to_owned(), "flags-second"),
    ] {
        let outcome = shell.run_with(&[("KUBECONFIG", &variable)], &format!("pull app -l no=such -o json {flags}"));
        assert!(outcome.is_success, "{flags}: {outcome:?}");
        assert_eq!(serde_json::from_str::<Value>(&outcome.stdout).unwrap()["metadata"]["namespace"], namespace);
    }
    assert_says(&shell.fails("pull app -n flags-second --as flags-first"), &[r#"User "flags-first" cannot create"#]);
}

fn commands_without_a_cluster(shell: &Shell) {
    let name = "imagepulls.stowage.dev";
    let installed = Object::named("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", name).get();
    assert_eq!(shell.json(&format!("crds {name}"))["spec"]["names"]["kind"], installed["spec"]["names"]["kind"]);
    assert!(shell.json("crds")["items"].items().len() > 1);
    assert_says(&shell.succeeds("completion zsh").stdout, &["#compdef stowage"]);
    // A wrapper may pass these to every command.
    for (plain, flags) in [("crds", "-n any"), ("completion bash", "-n any -o json")] {
        assert_eq!(shell.succeeds(&format!("{plain} {flags}")).stdout, shell.succeeds(plain).stdout);
    }
}
