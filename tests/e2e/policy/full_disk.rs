//! The sample policy `tidy`, on a disk that is over its level.

mod alone {
    use crate::local_only;
    use crate::policy::*;
    use crate::support::tenant::Tenant;

    const NODE: &str = "node8";

    #[test]
    fn what_workloads_name_goes_only_if_that_reaches_the_target() {
        local_only!();
        let (_node, team) = (add_node(8, &["CLUSTER_NODE_DISK=600M"]), Tenant::new("tidy"));
        let [idle, preloaded, old] = [("idle:1", 40), ("preloaded:1", 0), ("app:1", 0)]
            .map(|(name, size)| sample_at(&reference(&format!("tidy/{name}")), size));
        let newest = ["idle:2", "preloaded:2", "app:2"].map(|name| sample(&format!("tidy/{name}")));
        let all: Vec<_> = [&idle, &preloaded, &old].into_iter().chain(&newest).collect();
        complete("tidy-pull", json!({"pull": all, "nodeNames": [NODE]}));
        team.deploy("idle", &idle, 0, json!({}));
        let never = json!({"containers": [{"name": "main", "image": preloaded, "imagePullPolicy": "Never"}]});
        team.deploy("preloaded", &preloaded, 0, json!({})).patch(json!({"spec": {"template": {"spec": never}}}));
        let held = || [&idle, &preloaded, &old].map(|image| has(NODE, image));
        fill_disk(NODE, 82);

        let sample = std::fs::read_to_string("config/samples/policy-clean.yaml").unwrap();
        let mut spec = serde_saphyr::from_str::<Value>(&sample).unwrap()["spec"].take();
        spec["nodeNames"] = json!([NODE]);
        let tidy = policy("tidy", spec);
        let has_cleaned =
            || jobs_of(&tidy, "").iter().any(|it| it["status"]["images"].to_string().contains("WouldRemove"));
        eventually("the dry run", has_cleaned);
        assert_eq!(held(), [true; 3]);

        // The next refresh is half an hour away.
        tidy.patch(json!({"spec": {"clean": {"dryRun": null}}}));
        eventually("the unused image to go", || !has(NODE, &old));
        reaches(&tidy, "Cleaned", "DiskTargetNotMet");
        assert_eq!(held(), [true, true, false]);
        assert_says(&kubectl(&["get", "nodeimagepolicy", "tidy"]), &["CLEANED", "DiskTargetNotMet"]);

        let target = disk_percent(NODE) - 4;
        tidy.patch(json!({"spec": {"clean": {"whenDiskAbovePercent": target, "targetDiskPercent": target}}}));
        eventually("the idle workload's image to go", || !has(NODE, &idle));
        reaches(&tidy, "Cleaned", "Completed");
        assert_eq!(held(), [false, true, false]);
        assert_says(entry(&inventory(NODE).get(), "removals", &idle)["reason"].text(), &["workload"]);
    }
}
