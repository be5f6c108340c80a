//! What a workload's pods would get, as opposed to what its template says and its nodes hold.

use super::*;
use crate::kueue::DryRuns;
use crate::tenants::Admission;

/// Both nodes have the image, and their kubelets may check credentials.
fn warm() -> Bench {
    let mut bench = Bench::new();
    for node in bench.nodes.values_mut().map(Arc::make_mut) {
        node.images = [Fingerprint::of("app:1")].into();
        node.may_check_credentials = true;
    }
    bench
}

#[test]
fn access_to_images_that_are_there_is_tried_once_on_one_node() {
    let mut bench = warm();
    assert_eq!((bench.helped_nodes(), bench.answer()), (vec!["gpu-1".to_owned()], is(CheckState::Pending, "Waiting")));
    bench.report("", PULLED);
    bench.pass();
    assert_eq!(bench.answer(), is(CheckState::Ready, "ImagesPresent"));

    bench.jobs.clear();
    bench.reserve("gpu");
    assert_eq!((bench.helped_nodes().len(), bench.answer()), (0, is(CheckState::Ready, "ImagesPresent")));

    bench.set("spec/podSets/0/template/spec/serviceAccountName", json!("other"));
    bench.reserve("gpu");
    assert_eq!(bench.helped_nodes().len(), 1);
}

#[test]
fn a_workload_that_is_refused_an_image_on_the_nodes_is_parked_until_it_is_granted() {
    let mut bench = warm();
    bench.pull(Some(Reason::PullDenied));
    bench.pass();
    assert_eq!((bench.standing(), bench.answer().1.as_str()), (Standing::Parked, "BadImage"));
    for (failure, standing) in [(Some(Reason::PullDenied), Standing::Parked), (PULLED, Standing::Active)] {
        bench.now += 30;
        bench.pull(failure);
        bench.pass();
        assert_eq!(bench.standing(), standing);
    }
}

#[test]
fn a_helper_that_cannot_run_does_not_hold_up_a_workload_whose_images_are_there() {
    let mut bench = warm();
    bench.pull(Some(Reason::PodRefused));
    assert_eq!(bench.answer(), is(CheckState::Ready, "ImagesPresent"));
}

#[test]
fn the_images_and_nodes_are_those_after_admission_and_both_names_are_protected() {
    let mut bench = Bench::new();
    let workload = bench.world().workloads["team/app"].clone();
    assert!(bench.world().needs_dry_run(&workload, at(0)));
    let admission = Admission {
        images: Some(vec!["cache.io/app:1".to_owned()]),
        selector: [("kubernetes.io/hostname", "host-gpu-2")].into_iter().collect(),
        ..Admission::default()
    };
    bench.dry_runs.insert("team/app".to_owned(), Arc::new(DryRuns::new(&workload, vec![Some(admission)], None, at(0))));
    assert!(!bench.world().needs_dry_run(&workload, at(999)));
    let job = bench.pass().remove(0);
    assert_eq!((&job["spec"]["pull"], nodes_of(&job)), (&json!(["cache.io/app:1"]), vec!["gpu-2".to_owned()]));
    let rule = bench.world().protection();
    assert!(
        ["cache.io/app:1", "docker.io/library/app:1"]
            .iter()
            .all(|name| rule.covers(&crate::testing::stored(1, &[name])))
    );
}
