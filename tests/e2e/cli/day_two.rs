//! `why` and `savings`, as an administrator and as a user who has only `edit`.

use crate::local_only;
use crate::support::tenant::*;
use crate::support::*;

fn pod_in(team: &Tenant, name: &str, node: &str, image: &str) -> Object {
    let spec =
        json!({"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": image}]});
    create(manifest_of("v1", "Pod", &team.name, name, spec))
}

#[track_caller]
fn until_says(ask: impl Fn() -> Result<String, String>, words: &[&str]) -> String {
    until(&format!("{words:?}"), || {
        ask().and_then(|text| if words.iter().all(|it| text.contains(it)) { Ok(text) } else { Err(text) })
    })
}

#[test]
fn why_names_the_cause_and_a_next_step_and_tells_a_team_nothing_of_others() {
    local_only!();
    let (team, registry) = (Tenant::new("asking"), SlowRegistry::open(None));
    let [held, slow] =
        ["held", "slow"].map(|name| runnable(&registry.name(&format!("asking/{name}:1")), &[Layer::of(5)]));
    complete("asking", json!({"pull": [held], "nodeNames": [node(2)]}));
    let why = |pod: &str| team.stowage(&["why", &format!("pod/{pod}")]);

    let _warm = pod_in(&team, "warm", node(2), &held);
    until_says(|| why("warm"), &["did not wait", "Next:"]);
    let _typo = pod_in(&team, "typo", node(2), &reference("asking/web:tow"));
    until_says(|| why("typo"), &["the registry has no such image", "Next: correct its name"]);

    registry.trickle_after(0);
    let _slow = pod_in(&team, "slow", node(3), &slow);
    until_says(|| why("slow"), &["has been pulling for", "Next: `stowage pull", "stowage.dev/pre-pull=true"]);
    registry.go_on();
    until_says(|| why("slow"), &["It waited for", "including waiting"]);

    registry.fail(Some(Failure::Status("503 Service Unavailable")));
    let _stranded = pod_in(&team, "outage", node(3), &held);
    let for_team = until_says(|| why("outage"), &["the registry is down", "CopyFromNodes"]);
    assert!(!for_team.contains(node(2)), "{for_team}");
    let in_full = stowage(&["why", "pod/outage", "-n", &team.name, "-o", "json"]).unwrap();
    assert_says(
        serde_json::from_str::<Value>(&in_full).unwrap()["answers"][0]["cause"].text(),
        &[&format!("It is on {}", node(2))],
    );

    let of_node = format!("node/{}", node(2));
    assert_says(&team.stowage(&["why", &of_node]).unwrap_err(), &["stowage-viewer"]);
    assert_says(&stowage(&["why", &of_node]).unwrap(), &["Slots:", "Disk:"]);
    assert_says(&team.stowage(&["why", "pod/any", "-n", NAMESPACE]).unwrap_err(), &["forbidden"]);
    assert_says(&team.stowage(&["savings", "-A"]).unwrap_err(), &["forbidden"]);
    assert_says(&team.stowage(&["savings"]).unwrap(), &["FROM PEERS", "total"]);
}

mod alone {
    use super::*;
    use crate::support::labelled::one_at_a_time;
    use crate::support::team::{Setup, Team, is_parked};

    const TAINT: &str = "stowage.dev/warming";

    fn taint(node: &'static str) -> Undo {
        kubectl(&["taint", "node", node, &format!("{TAINT}=true:NoSchedule")]);
        undo(move || drop(attempt("kubectl", &["taint", "node", node, &format!("{TAINT}-")], "")))
    }

    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn why_and_doctor_find_a_node_that_is_stranded_or_behind_a_failing_pull() {
        local_only!();
        let (_values, _taint) = (helm_values(json!({"startupTaint": {"enabled": true}})), taint(node(3)));
        let why = || stowage(&["why", &format!("node/{}", node(3))]);
        assert_says(
            &why().unwrap(),
            &["stranded: no policy lifts", &format!("kubectl taint node {} {TAINT}-", node(3))],
        );
        assert_says(&stowage(&["doctor"]).unwrap_err(), &[&format!("{}: It is stranded", node(3)), "Fix: lift it"]);

        let registry = SlowRegistry::open(None);
        registry.fail(Some(Failure::Status("503 Service Unavailable")));
        let stuck = policy("stuck", json!({"pull": [registry.name("stuck/app:1")], "startupTaint": TAINT}));
        stuck.until("every node to be named", |it| it["status"]["stuckNodes"].items().len() == 3);
        until_says(why, &["behind a pull that fails: PullFailed", "503", "repair the registry"]);
        assert_says(&stowage(&["doctor"]).unwrap_err(), &["behind a pull that fails"]);
    }

    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn savings_agree_with_the_registry_across_a_restart_and_where_pods_download_for_themselves() {
        local_only!();
        let _values = helm_values(json!({"share": {"minSize": "4Mi"}}));
        let (team, registry, old) = (Tenant::new("saving"), SlowRegistry::open(Some(8 * MIB)), sample("saving/web:1"));
        let image = |name: &str| runnable(&registry.name(&format!("saving/{name}")), &[Layer::of(12), Layer::of(12)]);
        let (shared, together, listed) = (image("web:2"), image("web:3"), image("base:1"));
        let web = team.workload("Deployment", &old, 3, one_at_a_time);
        team.label(Some("true"));
        web.until_at_rest(&old);
        registry.take_copies(1);

        registry.trickle_after(4 * MIB);
        web.set_image(&shared);
        until_all_pull(&web.pull(), 3);
        kill_manager();
        registry.go_on();
        web.until_rolled_out(&shared);
        web.until_at_rest(&shared);
        web.object.patch(json!({"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}}));
        web.set_image(&together);
        web.until_rolled_out(&together);
        web.until_at_rest(&together);
        let policy = policy("saving", json!({"pull": [listed]}));
        until_true(&policy, "Ready");
        restart_manager();

        let served = registry.take_copies(1);
        let rows =
            serde_json::from_str::<Value>(&stowage(&["savings", "-A", "-o", "json"]).unwrap()).unwrap()["rows"].take();
        let own = || rows.items().iter().filter(|row| row["name"].text().ends_with("/saving"));
        let [peers, downloaded] = ["bytesFromPeers", "bytesFromRegistry"]
            .map(|field| own().map(|it| it[field].as_f64().unwrap()).sum::<f64>());
        report(&format!("the registry served {served} bytes, and savings shows {downloaded}, with {peers} from peers"));
        assert!(own().count() == 2 && (downloaded / served - 1.0).abs() < 0.05, "{rows:#} and {served}");
        // Three images of 25 MiB on three nodes, of which one pod on each has downloaded one.
        assert!(
            ((peers + downloaded) / (9.0 * 25.0 * MIB as f64) - 1.0).abs() < 0.05 && downloaded > 1.2 * peers,
            "{rows:#}"
        );
    }

    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn uninstalling_is_refused_while_it_would_strand_anything_and_then_leaves_nothing() {
        local_only!();
        let values = run("helm", &["get", "values", "stowage", "-n", NAMESPACE, "-o", "json"]);
        let _restore = undo(move || {
            let _ = attempt("helm", &["uninstall", "stowage", "-n", NAMESPACE, "--no-hooks", "--wait"], "");
            attempt("helm", &["install", "stowage", CHART, "-n", NAMESPACE, "-f", "-"], &values).unwrap();
            until_manager_settles();
        });
        let (pinned, registry) = (sample("leaving/pinned:1"), SlowRegistry::open(None));
        let policy = policy("leaving", json!({"pull": [pinned], "pin": true}));
        until_true(&policy, "Pinned");
        let team = Team::new("leaving", Setup::default());
        let task = team.submit("typo", &reference("leaving/app:typo"));
        task.workload.until("it to be parked", is_parked);
        let large = layered(&registry.name("leaving/large:1"), &[Layer::of(40), Layer::of(40)]);
        registry.trickle_after(50 * MIB);
        let job = start_job("leaving", json!({"pull": [large]}));
        until_all_pull(&job, 3);
        let unfinished_snapshots = |node| ctr(node, &["snapshots", "list"]).matches("extract-").count();

        let uninstall = || attempt("helm", &["uninstall", "stowage", "-n", NAMESPACE, "--wait"], "");
        let tainted = taint(node(3));
        let refusal = uninstall().unwrap_err();
        assert_says(
            &refusal,
            &["ClusterQueue leaving", "take the AdmissionCheck leaving out", "kubectl taint node", "--no-hooks"],
        );
        assert!(refusal.contains(node(3)) && manager_pods().len() == 1 && is_parked(&task.workload.get()), "{refusal}");
        // Helm marks the release before it runs the hook, and upgrades none that is so marked.
        assert_says(&run("helm", &["status", "stowage", "-n", NAMESPACE]), &["STATUS: uninstalling"]);
        let revision = run("helm", &["get", "metadata", "stowage", "-n", NAMESPACE, "-o", "json"]);
        let revision = serde_json::from_str::<Value>(&revision).unwrap()["revision"].to_string();
        run("helm", &["rollback", "stowage", &revision, "-n", NAMESPACE]);
        run("helm", &["upgrade", "stowage", CHART, "-n", NAMESPACE, "--reuse-values"]);

        drop(tainted);
        team.queue.patch(json!({"spec": {"admissionChecks": null, "admissionChecksStrategy": null}}));
        uninstall().unwrap();
        assert!(!is_parked(&task.workload.get()) && task.workload.get()["spec"]["active"] == true);
        assert!(policy.get()["spec"]["pin"] == true && job.get().is_object(), "users' objects stay as they are");
        until("nothing to be left", || {
            let objects = kubectl(&["get", "pods,secrets,leases,jobs,roles", "-n", NAMESPACE, "-o", "name"]);
            let helpers = kubectl(&["get", "pods", "-A", "-l", "app.kubernetes.io/managed-by=stowage", "-o", "name"]);
            Some(objects + &helpers).filter(|left| !left.is_empty()).map_or(Ok(()), Err)
        });
        for node in nodes() {
            let (images, leases) = (ctr(node, &["images", "list"]), ctr(node, &["leases", "list", "--quiet"]));
            assert!(images.lines().all(|line| !line.contains("leaving/") || !line.contains("=pinned")), "{images}");
            assert!(has(node, &pinned) && !leases.contains("stowage-"), "{leases}");
            eventually("its snapshots to go", || unfinished_snapshots(node) == 0);
        }
    }
}
