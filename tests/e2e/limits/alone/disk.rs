//! A 600 MB node with the kubelet's default thresholds, which runs a user's pod.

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

fn pull(name: &str, images: &[String]) -> Value {
    ends(&start_job(name, json!({"pull": images, "nodeNames": [NODE]})), "Failed")
}

#[test]
fn what_fits_lands_and_the_rest_fails_with_disk_full() {
    local_only!();
    let node = SmallNode::start();
    let images = [(1, 90), (2, 90), (3, 62)].map(|(n, size)| sample_at(&reference(&format!("small/app:{n}")), size));
    let status = pull("small", &images);
    let (landed, lacking): (Vec<_>, Vec<_>) = images.iter().cloned().partition(|image| has(NODE, image));
    assert_eq!((&images_with(&status, "Pulled"), &images_with(&status, "Failed")), (&landed, &lacking));
    assert!(!landed.is_empty() && status["failures"].items().iter().all(|it| it["reason"] == "DiskFull"), "{status:#}");
    // With the disk to itself, none of the rest fits either.
    for (number, image) in lacking.chunks(1).enumerate() {
        assert_eq!(pull(&format!("small-{number}"), image)["failures"][0]["reason"], "DiskFull");
    }
    node.assert_unharmed();
}

#[test]
fn an_image_that_unpacks_to_twenty_times_its_size_is_stopped_and_its_bytes_are_freed() {
    local_only!();
    let node = SmallNode::start();
    let mut data = vec![0; 520 << 20];
    data.chunks_mut(20 << 10).for_each(|block| fastrand::fill(&mut block[..1 << 10]));
    let image = image_of(&reference("small/swollen:1"), &[("data", &data)], &[]);
    complete("swollen-before", json!({"remove": ["none"], "nodeNames": [NODE]}));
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
    let [old, new] = ["small/old:1", "small/new:1"].map(|name| sample_at(&reference(name), 130));
    complete("room-before", json!({"pull": [old], "nodeNames": [NODE]}));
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
