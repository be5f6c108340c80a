//! What teams can hold, under the chart's default limits.

mod alone {
    use crate::local_only;
    use crate::teams::*;

    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn teams_never_keep_an_administrator_off_a_node_and_one_that_waits_is_told_why() {
        local_only!();
        let (teams, gate) = (["stalled-a", "stalled-b"].map(Tenant::new), Gate::shut());
        let pull = |team: &Tenant| {
            let (image, here) =
                (gate.sample(&format!("{}/app:1", team.name)), json!({"kubernetes.io/hostname": node(2)}));
            team.pull("app", json!({"images": [image], "nodeSelector": here, "nodeTimeout": "1000h"}))
        };
        let first = pull(&teams[0]);
        gate.until_pulls_wait(1);
        let second = pull(&teams[1]);
        let message = |it: &Value| it.condition("Ready")["message"].text().to_owned();
        let waiting = message(&second.until("the cause", |it| message(it).contains("another helper pod")));
        assert!(!waiting.contains("stalled-a"), "{waiting}");

        complete("stalled-administrator", json!({"pull": [sample("stalled/other:1")], "nodeNames": [node(2)]}));
        gate.open();
        for pull in [first, second] {
            until_true(&pull, "Ready");
        }
    }

    #[test]
    fn a_burst_of_image_pulls_gives_a_namespace_four_jobs() {
        local_only!();
        let (_team, gate) = (Tenant::new("burst"), Gate::shut());
        let spec = json!({"images": [gate.sample("burst/app:1")], "nodeSelector": {"kubernetes.io/hostname": node(2)}});
        // A manager that starts finds them all at once.
        let stopped = stop_manager();
        let manifest = |number| manifest_of(IMAGE_PULLS, "ImagePull", "burst", &format!("pull-{number}"), spec.clone());
        let _pulls: Vec<_> = (0..30).map(|number| create(manifest(number))).collect();
        drop(stopped);
        let has_status = |pull: &Value| pull.condition("Ready").is_object();
        eventually("each to be answered", || list(IMAGE_PULLS, "ImagePull", "burst", "").iter().all(has_status));
        barrier();
        assert_eq!(jobs_of("burst").len(), 4);
    }
}
