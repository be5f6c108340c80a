//! The flags of the commands that Stowage's own pods run, and which test shows the effect of each.

use std::collections::BTreeSet;

use clap::Args;

use super::*;

const BY_HAND: &str = "cli::alone::a_manager_that_is_started_by_hand_obeys_its_flags";
const TRIVY: &str = "eraser::alone::trivy::trivy_condemns_once_for_all_nodes_and_never_without_its_database";
const LOG: &str = "job::alone::the_debug_log_says_what_triggered_a_reconcile_and_what_it_decided_on_which_node";

/// The flags that other tests set, most of them through the chart. [`BY_HAND`] passes all the rest.
const SET_ELSEWHERE: [(&str, &str); 11] = [
    ("max-nodes", "limits::alone::slots::a_small_job_gets_a_turn_while_a_large_one_has_all_of_max_nodes"),
    (
        "share-copies",
        "holders::alone::a_pod_runs_on_a_new_node_while_the_registry_is_down_and_a_drained_holder_is_replaced",
    ),
    ("image-pull-if-registry-fails", "holders::alone::a_team_copies_only_what_the_registry_has_confirmed_to_it"),
    ("max-tasks-per-node", "share::alone::a_worker_that_only_serves_gives_its_slot_to_another_job"),
    (
        "image-pull-max-disk-percent",
        "teams::alone::a_node_that_joins_gets_the_image_and_one_that_is_too_full_for_teams_fails_no_release",
    ),
    (
        "unpack-parallelism",
        "share::alone::unpacking::the_guard_stops_layers_that_are_written_together_and_a_parallelism_of_one_keeps_the_order",
    ),
    ("trivy-db-repository", TRIVY),
    ("trivy-db-secret", TRIVY),
    ("leader-elect", "faults::alone::crashes::a_crash_after_every_write_or_a_flaky_api_server_changes_no_outcome"),
    ("log-level", LOG),
    ("log-format", LOG),
];

fn arguments_of<T: Args>() -> BTreeSet<String> {
    let command = T::augment_args(clap::Command::new("any"));
    command.get_arguments().map(|flag| flag.get_long().unwrap_or(flag.get_id().as_str()).to_owned()).collect()
}

#[test]
fn every_flag_of_the_manager_is_set_by_a_test_and_the_worker_has_none() {
    let by_hand = alone::manager_flags("image", "address").into_iter().map(|(flag, _)| (flag, BY_HAND));
    let runs: Vec<_> = by_hand.chain(SET_ELSEWHERE).collect();
    let flags: BTreeSet<_> = runs.iter().map(|(flag, _)| (*flag).to_owned()).collect();
    assert_eq!(flags, arguments_of::<stowage::manager::Flags>());

    let tests = run(std::env::current_exe().unwrap().to_str().unwrap(), &["--list"]);
    for (flag, test) in runs {
        assert!(tests.contains(&format!("{test}: test")), "--{flag} is set by {test}, which does not exist");
    }
    for command in ["worker", "exit", "hold"] {
        assert_says(&stowage(&[command, "--help"]).unwrap(), &[&format!("Usage: stowage {command}\n")]);
    }
}

#[test]
fn install_copies_the_binary_into_its_folder_unless_the_disk_is_over_the_level() {
    let arguments = arguments_of::<stowage::worker::launcher::Install>();
    assert_eq!(Vec::from_iter(arguments), ["folder", "max-disk-percent"]);

    let image = manager_pods()[0]["spec"]["containers"][0]["image"].take();
    let container = |name: &str, command: &[&str]| json!({"name": name, "image": image, "command": command, "volumeMounts": [{"name": "copy", "mountPath": "/copy"}]});
    let spec = json!({
        "restartPolicy": "Never",
        "volumes": [{"name": "copy", "emptyDir": {}}],
        "initContainers": [container("roomy", &["/stowage", "install", "/copy", "--max-disk-percent=100"])],
        "containers": [container("full", &["/copy/stowage", "install", "/copy", "--max-disk-percent=0"])],
    });
    let pod = create(manifest_of("v1", "Pod", "default", "flags-install", spec));
    let status = pod.until("it to fail", |pod| pod["status"]["phase"] == "Failed")["status"].take();
    assert_says(status["containerStatuses"][0]["state"]["terminated"]["message"].text(), &["maxDiskPercent is 0"]);
}
