use serde_json::json;

use super::fake::{Fake, MIB, Node, Remote};
use super::*;
use crate::api::DiskLimit;
use crate::protocol::{Fetch, ImageToPull, PullTask};
use crate::worker::run_until;

/// Where the kubelet begins to evict pods.
const EVICTION_MIB: u64 = 850;

fn task(images: &[&str], fetch: Fetch) -> PullTask {
    let wanted = |(index, image): (usize, &&str)| ImageToPull::new(index, image.parse().unwrap());
    PullTask {
        unpack_parallelism: 1,
        images: images.iter().enumerate().map(wanted).collect(),
        secrets: Vec::new(),
        fetch,
        is_anonymous: false,
        max_disk_percent: DiskLimit::new(83),
        lease_prefix: "job".to_owned(),
        containerd_root: None,
        is_last_attempt: false,
        channel: None,
        pins: None,
        min_kept_bytes: None,
    }
}

/// `images` are names with their compressed and unpacked sizes.
fn node(is_containerd: bool, used_mib: u64, images: &[(&str, u64, u64)]) -> Node {
    let remote = |(id, &(name, compressed, unpacked)): (usize, &(&str, u64, u64))| {
        (name.to_owned(), Remote::Serves { image: image(id as u8, &[name]), compressed, unpacked })
    };
    Node { is_containerd, used_mib, registry: images.iter().enumerate().map(remote).collect(), ..Node::default() }
}

async fn pull(node: Node, task: PullTask) -> (Fake, Record) {
    let (fake, runtime) = Fake::start(node).await;
    let record = run(&fake, &runtime, Task::Pull(task)).await;
    (fake, record)
}

#[tokio::test]
async fn an_image_that_unpacks_to_twenty_times_its_size_is_stopped_and_freed_on_either_runtime() {
    for is_containerd in [true, false] {
        let (fake, record) =
            pull(node(is_containerd, 500, &[("a.io/bomb:1", 40, 800)]), task(&["a.io/bomb:1"], Fetch::PullOrLeave))
                .await;
        assert_eq!((faults(&record), record.summary.for_kubelet.len()), (vec![("a.io/bomb:1", Reason::DiskFull)], 0));
        let node = fake.node();
        assert!((600..EVICTION_MIB).contains(&node.peak_mib), "{}", node.peak_mib);
        assert_eq!((node.used_mib, node.leases.len(), node.pulls.len()), (500, 0, 1));
    }
}

#[tokio::test]
async fn a_pull_whose_missing_layers_cannot_fit_is_refused_by_their_size() {
    let (fake, record) = pull(node(true, 0, &[("a.io/huge:1", 900, 900)]), task(&["a.io/huge:1"], Fetch::Pull)).await;
    let fault = &record.summary.image_faults[0].fault;
    assert!(fault.reason == Reason::DiskFull && fault.message.starts_with("900.0Mi of layers do not fit"), "{fault}");
    assert_eq!(fake.node().used_mib, 0);
}

#[tokio::test]
async fn pulls_that_were_stopped_together_are_tried_again_smallest_first() {
    let images = [("a.io/large:1", 200, 200), ("a.io/medium:1", 170, 170), ("a.io/small:1", 160, 160)];
    // CRI alone tells no sizes, so there the list's order decides.
    for (is_containerd, landed) in [(true, "a.io/small:1"), (false, "a.io/large:1")] {
        let (fake, record) = pull(node(is_containerd, 300, &images), task(&images.map(|it| it.0), Fetch::Pull)).await;
        assert_eq!((with(&record, Outcome::Pulled), fake.tags().len()), (vec![landed], 1));
        assert_eq!(faults(&record).iter().map(|it| it.1).collect::<Vec<_>>(), [Reason::DiskFull; 2]);
        assert!(fake.node().peak_mib < EVICTION_MIB && fake.node().leases.is_empty());
    }
}

#[tokio::test]
async fn an_image_that_lands_although_its_pull_was_stopped_is_reported_as_pulled() {
    let (late, other) = ("a.io/late:1", "a.io/other:1");
    // The node may have an older image under the tag.
    for (names, older, failed) in [
        (vec![late], None, vec![]),
        (vec![late, other], None, vec![(other, Reason::DiskFull)]),
        (vec![late], Some(image(9, &[late])), vec![]),
    ] {
        for is_containerd in [true, false] {
            let mut node = node(is_containerd, 700, &[(late, 20, 400), (other, 20, 400)]);
            node.unstoppable.insert(late.to_owned());
            node.images.extend(older.clone());
            let mut task = task(&names, Fetch::Pull);
            task.images[0].always = true;
            let (fake, record) = pull(node, task).await;
            assert_eq!((with(&record, Outcome::Pulled), record.summary.bytes_pulled), (vec![late], 100));
            assert_eq!(faults(&record), failed);
            assert!(fake.node().peak_mib < EVICTION_MIB && fake.node().leases.is_empty());
        }
    }
}

#[tokio::test]
async fn past_the_level_what_the_node_has_is_present_and_nothing_else_is_asked_for() {
    for (is_containerd, fetch) in [(true, Fetch::Pull), (false, Fetch::Pull), (true, Fetch::Leave)] {
        let mut node = node(is_containerd, 900, &[("a.io/held:latest", 9, 9), ("a.io/new:1", 1, 1)]);
        node.images.push(image(0, &["a.io/held:latest"]));
        let mut task = task(&["a.io/held:latest", "a.io/new:1"], fetch);
        task.images[0].always = true;
        let (fake, record) = pull(node, task).await;
        assert_eq!(with(&record, Outcome::Present), ["a.io/held:latest"]);
        assert_eq!(faults(&record), [("a.io/new:1", Reason::DiskFull)]);
        assert!(!fake.node().pulls.contains(&"a.io/new:1".to_owned()) && record.summary.for_kubelet.is_empty());
    }
}

#[tokio::test]
async fn at_100_percent_the_guard_is_off() {
    let task = PullTask { max_disk_percent: DiskLimit::new(100), ..task(&["a.io/app:1"], Fetch::Pull) };
    let (_, record) = pull(node(true, 900, &[("a.io/app:1", 5, 5)]), task).await;
    assert_eq!(with(&record, Outcome::Pulled), ["a.io/app:1"]);
}

#[tokio::test]
async fn the_kubelet_gets_only_the_images_whose_known_sizes_fit_together() {
    let mut task = task(&["a.io/large:1", "a.io/small:1", "a.io/unknown:1"], Fetch::Leave);
    (task.images[0].bytes, task.images[1].bytes) = (Some(200 * MIB), Some(150 * MIB));
    let (_, record) = pull(node(true, 500, &[]), task).await;
    assert_eq!(Vec::from_iter(record.summary.for_kubelet.iter()), [&1, &2]);
    assert_eq!(faults(&record), [("a.io/large:1", Reason::DiskFull)]);
}

#[tokio::test]
async fn auto_leaves_to_the_kubelet_whatever_a_registry_did_not_give() {
    for (message, reason, is_left) in [
        ("reading manifest 1 in a.io/app: requested access to the resource is denied", Reason::PullDenied, true),
        ("reading manifest 1 in a.io/app: unknown: Tag 1 was deleted or has expired", Reason::ImageNotFound, true),
        ("pinging container registry mirror.io: dial tcp 10.0.0.1:443: connection refused", Reason::PullFailed, true),
        ("choosing image instance: no image found in manifest list for architecture", Reason::NoPlatformMatch, false),
        ("writing blob: storing blob to file: no space left on device", Reason::DiskFull, false),
    ] {
        let node = || Node { registry: [("a.io/app:1".to_owned(), Remote::Fails(message))].into(), ..Node::default() };
        let (_, by_runtime) = pull(node(), task(&["a.io/app:1"], Fetch::Pull)).await;
        let (_, by_auto) = pull(node(), task(&["a.io/app:1"], Fetch::PullOrLeave)).await;
        assert_eq!(faults(&by_runtime), [("a.io/app:1", reason)]);
        assert_eq!(
            (by_auto.summary.for_kubelet.len(), faults(&by_auto).len()),
            if is_left { (1, 0) } else { (0, 1) },
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_registry_that_answers_429_is_not_asked_for_the_other_images() {
    let names: Vec<_> = (0..40).map(|n| format!("a.io/app:{n}")).chain(["b.io/app:1".to_owned()]).collect();
    let mut node = node(false, 0, &[("b.io/app:1", 1, 1)]);
    node.registry.extend(names[..40].iter().map(|name| (name.clone(), Remote::Fails("429 Too Many Requests"))));
    let (fake, record) = pull(node, task(&names.iter().map(String::as_str).collect::<Vec<_>>(), Fetch::Pull)).await;
    assert_eq!((record.summary.rate_limited.len(), record.summary.retry.len()), (40, 40));
    assert_eq!(with(&record, Outcome::Pulled), ["b.io/app:1"]);
    assert!(fake.node().pulls.len() <= 7, "{:?}", fake.node().pulls);
}

#[tokio::test]
async fn a_missing_secret_and_a_foreign_architecture_are_warnings() {
    let mut node = node(false, 0, &[("a.io/app:1", 1, 1)]);
    node.configs.insert(hash(0), json!({"architecture": "s390x", "rootfs": {"diff_ids": ["sha256:1"]}}));
    let (_, record) =
        pull(node, PullTask { secrets: vec!["gone".to_owned()], ..task(&["a.io/app:1"], Fetch::Pull) }).await;
    let warnings: Vec<_> = record.summary.warnings.iter().map(|it| it.fault.reason).collect();
    assert_eq!(warnings, [Reason::SecretNotFound, Reason::NoPlatformMatch]);
    assert!(record.summary.is_clean() && with(&record, Outcome::Pulled) == ["a.io/app:1"]);
}

#[tokio::test]
async fn a_worker_that_is_stopped_during_a_slow_pull_leaves_no_lease_not_even_a_killed_workers() {
    let mut node = node(true, 0, &[]);
    node.registry.insert("a.io/slow:1".to_owned(), Remote::Hangs);
    node.leases.insert("job-0".to_owned(), Default::default());
    let (fake, runtime) = Fake::start(node).await;
    let task = Task::Pull(task(&["a.io/slow:1"], Fetch::Pull));
    let work = async { panic!("the pull ended: {:?}", run(&fake, &runtime, task).await) };
    run_until(fake.until_calls_hang(1), work, &runtime).await;
    assert!(fake.node().leases.is_empty());
}

#[tokio::test]
async fn a_look_after_the_kubelet_reports_what_is_there_under_the_name_that_crio_found() {
    let images = vec![image(1, &["search.io/short:1"]), image(2, &["a.io/old:1"])];
    let (fake, runtime) = Fake::start(Node { images, ..Node::default() }).await;
    let mut images = task(&["short:1", "a.io/old:1", "a.io/absent:1"], Fetch::Leave).images;
    images[1].earlier_id = crate::protocol::Mark::of(&hash(2));
    let record = run(&fake, &runtime, Task::Measure { images, pins: None, lease_prefix: None }).await;
    assert_eq!(with(&record, Outcome::Pulled), ["docker.io/library/short:1"]);
    assert_eq!(with(&record, Outcome::Present), ["a.io/old:1"]);
    assert_eq!(faults(&record), [("a.io/absent:1", Reason::PullFailed)]);
}

#[tokio::test]
async fn two_tags_of_one_image_that_the_kubelet_has_pulled_count_once() {
    let tags = ["a.io/app:1", "a.io/app:latest"];
    let (fake, runtime) = Fake::start(Node { images: vec![image(1, &tags)], ..Node::default() }).await;
    let record = run(
        &fake,
        &runtime,
        Task::Measure { images: task(&tags, Fetch::Leave).images, pins: None, lease_prefix: None },
    )
    .await;
    assert_eq!((with(&record, Outcome::Pulled), record.summary.bytes_pulled), (tags.to_vec(), 100));
}

#[tokio::test]
async fn a_lease_is_renewed_under_its_id_and_never_lets_go_of_a_layer() {
    let (fake, runtime) = Fake::start(node(true, 0, &[])).await;
    let leases = &runtime.containerd.as_ref().unwrap().leases;
    let lease = leases.open("job-0".to_owned(), true).await.unwrap();
    leases.hold(&lease.id, "sha256:1").await.unwrap();
    leases.renew_all().await;
    assert_eq!(fake.node().leases_made, ["job-0", "job-0-renewal", "job-0"]);
    assert!(fake.node().collected.is_empty() && lease.renewals() == 1);
    leases.release_all().await;
    assert!(fake.node().leases.is_empty() && fake.node().collected == ["sha256:1"]);
}
