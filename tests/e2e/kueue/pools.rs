//! Gangs, tainted nodes, and pools that are wider than what is warmed.

use crate::support::stand_in::{BETA1, is_real, version};
use crate::support::team::*;
use crate::support::*;
use crate::{local_only, skip_unless};

fn take_slot(team: &Team, spec: &mut Value) {
    spec["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {team.slot(): "1"}});
}

#[test]
fn a_gang_takes_one_copy_shows_its_bytes_and_lands_in_the_inventory() {
    local_only!();
    let team = Team::new("one-copy", Setup { nodes: &[1, 2, 3], quota: 3, ..Setup::default() });
    let registry = SlowRegistry::open(Some(2 * MIB));
    let image = sample_at(&registry.name("one-copy/app:1"), 16);
    let task = team.submit_with("gang", &image, |spec| spec["parallelism"] = json!(3));
    task.workload.until("its bytes", |it| it.condition(IMAGES_READY)["message"].text().contains("Mi/"));
    task.until_running().iter().for_each(tenant::assert_started_without_a_pull);
    let copies = registry.take_copies(image_manifest(&image)["layers"][0]["size"].as_u64().unwrap());
    assert!(holders(&image) == [1, 2, 3] && copies < 1.1, "the registry served {copies:.2} copies");
    eventually("the inventories", || tenant::stowage(&["where", &image]).unwrap().contains("3 of 3 nodes hold"));
}

mod alone {
    use super::*;

    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn a_job_that_asks_for_an_extended_resource_is_warmed_on_nodes_tainted_with_its_name() {
        local_only!();
        let (team, image) = (Team::new("gpu", Setup { nodes: &[2, 3], ..Setup::default() }), sample("gpu/app:1"));
        let _slots = [2, 3].map(|number| team.give_slot(number));
        let taint = |change: &str| drop(kubectl(&["taint", "nodes", node(2), node(3), change]));
        taint("example.com/gpu=present:NoSchedule");
        let _untaint = undo(move || taint("example.com/gpu-"));

        let task = team.submit_with("trainer", &image, |spec| take_slot(&team, spec));
        assert_eq!((task.until_admitted(), holders(&image)), ("ImagesPulled".to_owned(), vec![2, 3]));
        tenant::assert_started_without_a_pull(&task.until_running()[0]);
    }

    /// The real Kueue gets six nodes and five runs. The stand-in gets three nodes and one run, which takes less time.
    #[test]
    #[ignore = "slow: run by `make test-slow`"]
    fn in_a_full_pool_the_nodes_that_come_free_first_are_warmed() {
        local_only!();
        skip_unless!(version() != BETA1, "this Kueue does not label a Job's pods, so their nodes are not known");
        let (size, runs) = if is_real() { (6, 5) } else { (3, 1) };
        let _added: Vec<_> = (4..=size).map(|number| add_node(number, &[])).collect();
        let pool: Vec<_> = (1..=size).map(|number| format!("node{number}")).collect();
        let team = Team::new(
            "full",
            Setup { config: json!({"maxNodes": 2}), nodes: &[], quota: size as u32, ..Setup::default() },
        );
        let _labels: Vec<_> = pool.iter().map(|node| (label(node, "full", "yes"), team.give_slot_to(node))).collect();
        let (resident, images) = (sample("full/resident:1"), (0..runs).map(|run| sample(&format!("full/next:{run}"))));
        let images: Vec<_> = images.collect();
        complete("full-resident", json!({"pull": [resident]}));
        let landed_warm = || {
            let page = manager_page("metrics");
            page.lines().find_map(|line| {
                line.strip_prefix("stowage_admitted_pods_total{node=\"warm\"} ")?.parse::<usize>().ok()
            })
        };

        let mut limits: Vec<_> = (0..size).map(|place| 30 + 20 * place).collect();
        fastrand::shuffle(&mut limits);
        let submit = |limit: &usize| {
            team.submit_job(&format!("ends-{limit}"), &resident, |job| {
                job["metadata"]["labels"]["kueue.x-k8s.io/max-exec-time-seconds"] = json!(limit.to_string());
                take_slot(&team, &mut job["spec"]);
            })
        };
        let mut tasks: Vec<_> = limits.iter().map(submit).collect();
        tasks.iter().for_each(|task| drop(task.until_running()));
        let before = landed_warm().unwrap();

        for (run, image) in images.iter().enumerate() {
            let holders = || pool.iter().filter(|node| has(node, image)).cloned().collect::<Vec<_>>();
            let task = team.submit_with(&format!("next-{run}"), image, |spec| take_slot(&team, spec));
            assert!(task.until_reason("PartlyWarmed").contains(&format!("on 2 of {size} candidates")));
            let warm = holders();
            assert!(!holds(&task.workload.get(), "QuotaReserved"), "run {run} had its quota before it was warm");
            let home = task.until_running()[0]["spec"]["nodeName"].text().to_owned();
            assert!(warm.contains(&home) && holders().len() == 2, "run {run}: {home}, {warm:?}, {:?}", holders());
            tasks.push(task);
        }
        assert_eq!(landed_warm().unwrap() - before, runs);
    }
}
