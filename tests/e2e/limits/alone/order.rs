//! A pull and a removal that meet on one node.

use crate::support::*;

fn race(rounds: usize) {
    let image = sample("order/app:1");
    let race = |node: &str, prune_is_first: bool| {
        let (pull, prune) =
            (json!({"pull": [image], "nodeNames": [node]}), json!({"remove": ["*"], "nodeNames": [node]}));
        complete(&format!("order-{node}"), pull.clone());
        for round in 0..rounds {
            let mut specs = [("pull", &pull), ("prune", &prune)];
            specs.rotate_left(prune_is_first.into());
            let jobs = specs.map(|(name, spec)| start_job(&format!("order-{node}-{round}-{name}"), spec.clone()));
            let statuses = jobs.each_ref().map(|job| ends(job, "Completed"));
            assert!(has(node, &image), "round {round}: {statuses:#?}");
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| race(node(2), true));
        scope.spawn(|| race(node(3), false));
    });
}

#[test]
fn a_prune_and_a_pull_that_are_created_together_leave_the_image() {
    race(3);
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn they_do_so_twenty_times_in_each_order() {
    race(20);
}
