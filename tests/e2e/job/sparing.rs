//! What a removal leaves under default settings.

use crate::local_only;
use crate::support::tenant::*;
use crate::support::*;

fn row_of<'a>(status: &'a Value, image: &str) -> &'a Value {
    status["images"].items().iter().find(|row| row["image"] == image).unwrap_or_else(|| panic!("{status:#}"))
}

#[test]
fn a_plain_prune_spares_the_image_of_a_deployment_at_zero_replicas() {
    let (team, here) = (Tenant::new("scaled-down"), node(2));
    let [idle, named, unused] = ["idle", "named", "unused"].map(|it| sample(&format!("scaled-down/{it}:1")));
    team.deploy("idle", &idle, 0, json!({}));
    team.deploy("named", &named, 0, json!({}));
    complete("scaled-down-pull", json!({"pull": [idle, named, unused], "nodeNames": [here]}));

    let prune = json!({"remove": [reference("scaled-down/*"), named], "nodeNames": [here]});
    let status = complete("scaled-down", prune.clone());
    assert_eq!([&idle, &named, &unused].map(|image| has(here, image)), [true, false, false]);
    let row = row_of(&status, &idle);
    assert!(row["outcome"] == "Kept" && row["reason"].text().contains("workload"), "{row}");

    let mut unsparing = prune;
    unsparing["keepReferenced"] = json!(false);
    assert_eq!(images_with(&complete("scaled-down-all", unsparing), "Removed"), [idle]);
}

mod alone {
    use super::*;

    #[test]
    fn an_imported_image_survives_every_wildcard_and_goes_when_it_is_named() {
        local_only!();
        let (_node, here) = (add_node(8, &["CLUSTER_NODE_DISK=600M"]), "node8");
        let (imported, pulled) = (side_load(here, "imported/app:1"), sample("imported/pulled:1"));
        // The pulled image shows that the removal has run.
        let survives = |what: &str, remove: &dyn Fn()| {
            complete(&format!("imported-{what}-pull"), json!({"pull": [pulled], "nodeNames": [here]}));
            remove();
            assert_eq!((has(here, &imported), has(here, &pulled)), (true, false), "{what}");
        };
        survives("job", &|| {
            let status = complete("imported-star", json!({"remove": ["*"], "nodeNames": [here]}));
            let row = row_of(&status, &imported);
            assert!(row["outcome"] == "Kept" && row["reason"].text().contains("no registry"), "{row}");
        });
        survives("list", &|| {
            let list = create(manifest_of("eraser.sh/v1", "ImageList", "", "imagelist", json!({"images": ["*"]})));
            list.until("the list to run", |it| it["status"]["observedGeneration"] == 1);
        });
        survives("command", &|| {
            let output = stowage(&["clean", "--yes", "-l", "kubernetes.io/hostname=node8"]).unwrap();
            assert_says(&output, &["IMAGE THAT STAYS", &imported, "no registry"]);
        });
        survives("disk", &|| {
            fill_disk(here, 78);
            let clean = json!({"whenDiskAbovePercent": 75, "targetDiskPercent": 60});
            let tidy = policy("imported", json!({"nodeNames": [here], "clean": clean}));
            tidy.until("the clean", |it| it.condition("Cleaned")["reason"] == "DiskTargetNotMet");
        });

        let pod = run_pod("imported", here, &imported, "Never");
        pod.delete("Background");
        pod.until_gone();
        let named = json!({"remove": [reference("imported/app:*")], "nodeNames": [here]});
        // The kubelet removes the pod's container in its own time.
        eventually("the named image to go", || {
            complete(&format!("imported-{}", fastrand::u32(..)), named.clone());
            !has(here, &imported)
        });
    }
}
