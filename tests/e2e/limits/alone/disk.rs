//! A 600 MB node with the kubelet's default thresholds, which runs a user's pod.

use std::collections::BTreeSet;
use std::process::{Child, Command, Stdio};

use crate::local_only;
use crate::support::team::*;
use crate::support::*;

const NODE: &str = "node8";
/// Above this, the kubelet deletes images and evicts pods.
const KUBELET_THRESHOLD: u64 = 85;

struct SmallNode {
    pod: Object,
    /// Writes the disk's level to a file many times a second, until its input is closed.
    meter: Child,
    _node: Undo,
}

impl SmallNode {
    fn start() -> Self {
        let _node = add_node(8, &["CLUSTER_NODE_DISK=600M"]);
        let pod = run_pod(&format!("tenant-{}", fastrand::u32(..)), NODE, &sample("small/tenant:1"), "IfNotPresent");
        let script = "while stat --file-system --format='%b %a' /var/lib; do sleep 0.02; done & cat; kill $!";
        let mut meter = Command::new(CLUSTER);
        meter.args(["on_node", NODE, "sh", "-c", script]).stdin(Stdio::piped());
        Self { pod, meter: meter.stdout(std::fs::File::create(Self::levels()).unwrap()).spawn().unwrap(), _node }
    }

    fn levels() -> String {
        format!("{}/log/{NODE}-disk.log", env("CLUSTER_DIR"))
    }

    #[track_caller]
    fn assert_unharmed(&self) {
        let levels = std::fs::read_to_string(Self::levels()).unwrap();
        let peak = levels.rsplit_once('\n').unwrap().0.lines().map(percent_used).max().unwrap();
        report(&format!("The disk was at most {peak}% full, and is {}% full", disk_percent(NODE)));
        assert!(peak < KUBELET_THRESHOLD, "the disk was {peak}% full");
        assert_eq!(node_object(NODE).get().condition("DiskPressure")["status"], "False");
        assert_eq!(self.pod.get()["status"]["phase"], "Running");
        assert!(!ctr(NODE, &["leases", "list", "--quiet"]).contains("stowage"));
    }
}

impl Drop for SmallNode {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.meter.wait();
    }
}

/// Runs a job that removes nothing, so that the worker's own image is on the disk before a test measures it.
fn pull_worker_image(job_name: &str) {
    complete(job_name, json!({"remove": ["none"], "nodeNames": [NODE]}));
}

fn pull(name: &str, images: &[String]) -> Value {
    ends(&start_job(name, json!({"pull": images, "nodeNames": [NODE]})), "Failed")
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn what_fits_lands_and_the_rest_fails_with_disk_full() {
    local_only!();
    let node = SmallNode::start();
    pull_worker_image("small-before");
    // The guard stops sooner on a faster disk, so no image may end near the level. With its layers unpacked, a large
    // one alone would fill the disk to 85%, and the small one to 55%.
    fill_disk(NODE, 35);
    let images = [(1, 150), (2, 150), (3, 60)].map(|(n, size)| sample_at(&reference(&format!("small/app:{n}")), size));
    let (large, small) = images.split_at(2);
    let status = pull("small", &images);
    assert_eq!(images_with(&status, "Pulled"), small, "{status:#}");
    assert_eq!(images_with(&status, "Failed"), large, "{status:#}");
    assert_eq!(images.each_ref().map(|image| has(NODE, image)), [false, false, true]);
    let reasons: Vec<_> = status["failures"].items().iter().map(|it| it["reason"].text()).collect();
    assert_eq!(reasons, ["DiskFull"; 2], "{status:#}");
    // With the disk to itself, none of the rest fits either.
    for (number, image) in large.chunks(1).enumerate() {
        assert_eq!(pull(&format!("small-{number}"), image)["failures"][0]["reason"], "DiskFull");
    }
    node.assert_unharmed();
}

/// Each of these fits alone, and which of them land together depends on the disk's speed.
#[test]
#[ignore = "slow: run by `make test-slow`"]
fn of_images_that_do_not_fit_together_some_land_and_the_job_says_which() {
    local_only!();
    let node = SmallNode::start();
    let images = [(1, 90), (2, 90), (3, 62)].map(|(n, size)| sample_at(&reference(&format!("small/mix:{n}")), size));
    let status = pull("mix", &images);
    let (landed, lacking): (Vec<_>, Vec<_>) = images.iter().cloned().partition(|image| has(NODE, image));
    assert_eq!((&images_with(&status, "Pulled"), &images_with(&status, "Failed")), (&landed, &lacking));
    assert!(!landed.is_empty() && status["failures"].items().iter().all(|it| it["reason"] == "DiskFull"), "{status:#}");
    node.assert_unharmed();
}

/// The level rises after each failure and falls after each success, so the guard keeps stopping pulls near their end.
#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_pull_that_is_stopped_as_it_ends_leaves_the_whole_image_or_nothing_and_the_job_says_which() {
    local_only!();
    let node = SmallNode::start();
    let image = sample_at(&reference("small/close:1"), 40);
    pull_worker_image("close-before");
    let (mut level, mut outcomes) = (disk_percent(NODE) + 18, BTreeSet::new());
    for round in 0..40 {
        let spec = json!({"pull": [image], "nodeNames": [NODE], "maxDiskPercent": level, "retries": 0});
        let status = final_status(&start_job(&format!("close-{round}"), spec));
        let outcome = status["images"][0]["outcome"].text();
        let names = images_on(NODE).iter().filter(|name| name.contains("small/close")).count();
        if outcome == "Pulled" {
            assert_eq!(names, 2, "the image has its tag and its digest");
            let check = ctr(NODE, &["images", "check", &format!("name=={image}")]);
            assert_eq!(check.split_whitespace().last(), Some("true"), "the image is unpacked: {check}");
            complete(&format!("close-{round}-after"), json!({"remove": [image], "nodeNames": [NODE]}));
            level -= 1;
        } else {
            assert_eq!((status["failures"][0]["reason"].text(), names), ("DiskFull", 0), "{status:#}");
            level += 1;
        }
        outcomes.insert(outcome.to_owned());
    }
    assert_eq!(Vec::from_iter(outcomes), ["Failed", "Pulled"]);
    node.assert_unharmed();
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn an_image_that_unpacks_to_twenty_times_its_size_is_stopped_and_its_bytes_are_freed() {
    local_only!();
    let node = SmallNode::start();
    let mut data = vec![0; 520 << 20];
    data.chunks_mut(20 << 10).for_each(|block| fastrand::fill(&mut block[..1 << 10]));
    let image = image_of(&reference("small/swollen:1"), &[("data", &data)], &[]);
    pull_worker_image("swollen-before");
    let before = disk_percent(NODE);
    let status = pull("swollen", &[image]);
    assert_eq!(status["failures"][0]["reason"], "DiskFull", "{status:#}");
    eventually("its bytes to be freed", || disk_percent(NODE) <= before + 1);
    node.assert_unharmed();
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_policy_that_may_clean_makes_room_for_its_image() {
    local_only!();
    let node = SmallNode::start();
    // The guard stops sooner on a faster disk, so the old image, which fills the disk to 73%, is pulled unguarded.
    // The new image cannot fit beside it, and ends far below the level once it is gone, at any disk speed.
    let [old, new] = [("small/old:1", 130), ("small/new:1", 64)].map(|(name, size)| sample_at(&reference(name), size));
    complete("room-before", json!({"pull": [old], "nodeNames": [NODE], "maxDiskPercent": 100}));
    let spec = json!({"pull": [new], "nodeNames": [NODE]});
    let policy = create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", "room", spec));
    let short = policy.until("the pull to fail", |it| it["status"].to_string().contains("DiskFull"));
    assert_eq!((short.condition("Ready")["status"].text(), has(NODE, &old)), ("False", true));

    policy.patch(json!({"spec": {"clean": {"schedule": "0 0 29 2 *", "unusedFor": "72h"}}}));
    policy.until("it to be ready", |it| it.condition("Ready")["status"] == "True");
    assert_eq!((has(NODE, &old), has(NODE, &new)), (false, true));
    node.assert_unharmed();
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_workload_whose_image_has_no_room_is_let_through_and_told_why() {
    local_only!();
    let node = SmallNode::start();
    let team = Team::new("cramped", Setup { nodes: &[], held: true, ..Setup::default() });
    let _label = label(NODE, "cramped", "yes");
    let image = sample_at(&reference("small/huge:1"), 420);
    // Another node's inventory tells the image's size.
    complete("cramped-before", json!({"pull": [image], "nodeNames": [crate::support::node(3)]}));
    let task = team.submit("task", &image);
    let answered = task.until_state("Ready");
    let condition = answered.condition(IMAGES_READY);
    assert!(condition["status"] == "False" && condition["message"].text().contains("DiskFull"), "{condition}");
    assert!(!has(NODE, &image));
    node.assert_unharmed();
}

/// Waits until an ImagePull has given the small node up, and its worker there has gone.
fn until_refused(pull: &Object) {
    pull.until("the node to be refused", |pull| pull["status"]["failures"].to_string().contains("DiskFull"));
    let on_node = format!("fieldSelector=spec.nodeName={NODE},status.phase=Running");
    eventually("its worker to go", || list("v1", "Pod", NAMESPACE, &on_node).is_empty());
}

/// 45 MiB that unpack to 450, in this many files.
fn bomb(name: &str, files: u64) -> String {
    let kibibytes = 45 * 1024 / files;
    let fill = format!("head -c {kibibytes}K /dev/urandom >$n; truncate -s {}K $n", 10 * kibibytes);
    let tar = crafted::tar(&format!("for n in $(seq {files}); do {fill}; done"), &[]);
    crafted::push(name, &[crafted::layer(&tar, crafted::Compression::Zstd)])
}

fn on_small_node(image: &str) -> Value {
    json!({"images": [image], "nodeSelector": {"kubernetes.io/hostname": NODE}})
}

#[test]
fn a_teams_image_that_unpacks_to_ten_times_its_size_evicts_nobody() {
    local_only!();
    let (node, team) = (SmallNode::start(), tenant::Tenant::new("small-bomb"));
    let image = bomb(&reference("small/bomb:1"), 1);
    until_refused(&team.pull("app", on_small_node(&image)));
    assert!(!has(NODE, &image));
    node.assert_unharmed();
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn nor_does_one_of_many_files_or_one_that_peers_feed() {
    local_only!();
    let _values = helm_values(json!({"share": {"minSize": "4Mi"}}));
    let (small, team) = (SmallNode::start(), tenant::Tenant::new("small-bombs"));
    until_refused(&team.pull("first", on_small_node(&bomb(&reference("small/bombs:1"), 4500))));
    small.assert_unharmed();
    for files in [1, 4500] {
        let registry = SlowRegistry::open(None);
        let image = bomb(&registry.name(&format!("small/fed-bomb-{files}:1")), files);
        let on_both = [label(NODE, "bomb", "true"), label(node(2), "bomb", "true")];
        // The team's own pod makes the other node the origin.
        registry.trickle_after(8 * MIB);
        let pod = team.deploy("app", &image, 1, json!({"nodeName": node(2)}));
        registry.until_trickling();
        let pull = team.pull("fed", json!({"images": [image], "nodeSelector": {"bomb": "true"}}));
        eventually("the small node to be fed", || ctr(NODE, &["content", "active"]).contains("MB"));
        assert!(registry.take_copies(8 * MIB) < 1.5);
        registry.go_on();
        until_refused(&pull);
        assert!(!has(NODE, &image));
        small.assert_unharmed();
        drop((pull, pod, on_both));
    }
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_teams_image_that_has_been_refused_is_not_downloaded_again() {
    local_only!();
    let (_node, team, registry) =
        (SmallNode::start(), tenant::Tenant::new("small-large"), SlowRegistry::open(Some(40 * MIB)));
    let pull = team.pull("app", on_small_node(&layered(&registry.name("small/large:1"), &[Layer::of(280)])));
    until_refused(&pull);
    pull.until("a whole retry", |pull| pull["status"]["progress"]["retries"].as_u64() >= Some(2));
    until_refused(&pull);
    assert!(registry.take_copies(280 * MIB) < 1.1 && !has(NODE, &registry.name("small/large:1")));
}

#[test]
#[ignore = "slow: run by `make test-slow`"]
fn a_nearly_full_node_takes_a_version_of_which_it_lacks_little() {
    local_only!();
    // Between 81% and the limit, this disk has room for a helper's copy of a debug binary, and not for the base.
    let _node = add_node(8, &["CLUSTER_NODE_DISK=8G"]);
    let (team, base) = (tenant::Tenant::new("small-version"), Layer::of(250));
    let [old, new] = [1, 2].map(|tag| layered(&reference(&format!("small/version:{tag}")), &[base, Layer::of(2)]));
    complete("small-old", json!({"pull": [old], "nodeNames": [NODE]}));
    complete("small-new", json!({"pull": [new], "nodeNames": [node(2)]}));
    fill_disk(NODE, 81);
    until_true(&team.pull("app", on_small_node(&new)), "Ready");
    assert!(has(NODE, &new) && disk_percent(NODE) < KUBELET_THRESHOLD);
}
