//! What a team gains from pre-pulling, and what it can cost the others.

use std::time::Instant;

use crate::chart::bars;
use crate::figures::Goal::{AtLeast, AtMost};
use crate::figures::{FOLDER, Page, Series, alternate, rounds};
use crate::support::tenant::*;
use crate::support::*;
use crate::timing::{Watch, new_name, runs, seconds};

#[test]
fn rollout() {
    let (mut page, team, registry) =
        (Page::new("teams-rollout"), Tenant::with_role("helm", "admin"), SlowRegistry::open(Some(8 * MIB)));
    team.helm_upgrade(&sample("helm/web:1"), &["--wait"]).unwrap();
    let typo = || {
        seconds(|| assert!(team.helm_upgrade(&reference("helm/web:typo"), &[]).unwrap_err().contains("hooks failed")))
    };
    let [typo] = alternate(3 * rounds(), [&typo]);

    // From when the old pod is told to stop until the new one runs.
    let downtime = |hook: &str| {
        let (image, pods) = (
            sample_at(&registry.name(&format!("helm/web:{}", new_name("v"))), 300),
            Watch::open("v1", "Pod", "helm", "labelSelector=app=web"),
        );
        team.helm_upgrade(&image, &["--set", hook]).unwrap();
        let stopped = pods.until(|pod| pod["metadata"]["deletionTimestamp"].is_string()).0;
        let (started, pod) = pods.until(|pod| runs(pod) && pod["spec"]["containers"][0]["image"] == image);
        if hook.ends_with("true") {
            assert_started_without_a_pull(&pod);
        }
        (started - stopped).as_secs_f64()
    };
    let [with, without] =
        alternate(rounds(), [&|| downtime("prePull.enabled=true"), &|| downtime("prePull.enabled=false")]);
    let chart = bars(
        "Downtime of a Recreate rollout to a 300 MiB image, at 8 MiB/s",
        &[("Stowage", &with), ("no pre-pull", &without)],
    );
    std::fs::write(format!("{FOLDER}/rollout.svg"), chart).unwrap();
    page.table(&["`helm upgrade` of the sample chart", "seconds"]);
    page.row("downtime, with the hook", &with);
    page.row("downtime, without it", &without);
    page.row("until a mistyped tag has failed it", &typo);
    page.goals(&[
        ("downtime without the hook over with it", without.median() / with.median(), AtLeast(5.0)),
        ("seconds for a mistyped tag, the most in any run", typo.range().1, AtMost(30.0)),
    ]);
}

#[test]
fn flood() {
    let (mut page, flood, other) = (Page::new("teams-flood"), Tenant::new("flood"), Tenant::new("other"));
    let pull = || {
        let image = sample(&format!("other/app:{}", new_name("v")));
        seconds(|| drop(other.stowage(&["pull", &image, "--wait"]).unwrap()))
    };
    let spec = json!({"pull": [sample("policy/app:1")], "nodeSelector": {"kubernetes.io/hostname": "node4"}});
    let _policy = create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", "new-node", spec));
    let new_node = || {
        let policies = Watch::open("stowage.dev/v1alpha1", "NodeImagePolicy", "", "");
        policies.until(|it| it["status"]["desired"] == 0);
        let (_node, ready) = (add_node(4, &[]), Instant::now());
        (policies.until(|it| it["status"]["ready"] == 1).0 - ready).as_secs_f64()
    };
    let measure = || -> [Series; 2] { alternate(3 * rounds(), [&pull, &new_node]) };
    let calm = measure();

    let images: Vec<_> = (0..10).map(|number| sample(&format!("flood/app:{number}"))).collect();
    let manifest = |n: usize| {
        manifest_of(IMAGE_PULLS, "ImagePull", "flood", &format!("pull-{n}"), json!({"images": [images[n % 10]]}))
    };
    let pulls: Vec<_> = (0..200).map(|number| create(manifest(number))).collect();
    let flooded = measure();
    assert_ne!(pulls[199].get().condition("Ready")["status"], "True", "the flood ended too soon");
    // The next test must not meet what is left of it.
    flood.namespace.delete("Background");
    flood.namespace.until_gone();
    eventually("its jobs to go", || jobs_of("flood").is_empty());

    page.table(&["seconds", "alone", "beside 200 ImagePulls of one namespace"]);
    page.row("another team's pull of a small image", format!("{} | {}", calm[0], flooded[0]));
    page.row("a policy's new node, from Ready to having its image", format!("{} | {}", calm[1], flooded[1]));
    page.goals(&[
        ("the team's delay, seconds", flooded[0].median() - calm[0].median(), AtMost(5.0)),
        ("the new node's delay, seconds", flooded[1].median() - calm[1].median(), AtMost(5.0)),
    ]);
}
