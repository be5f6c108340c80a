//! A team's ImagePulls across an upgrade.

use super::{creations, nodes_at_step};
use crate::support::tenant::{Tenant, jobs_of};
use crate::support::*;

/// Waits until an ImagePull is Ready, checks that all of its `nodes` are counted, and returns it.
#[track_caller]
fn until_ready(pull: &Object, nodes: u64) -> Value {
    let pull = pull.until("it to be Ready", |pull| pull.condition("Ready")["status"] == "True");
    let status = &pull["status"];
    assert_eq!(["desired", "ready"].map(|count| status[count].clone()), [nodes, nodes], "{status:#}");
    assert!(status["failures"].items().is_empty(), "{status:#}");
    pull
}

/// An ImagePull that has brought a Deployment's private image to every node.
pub struct FinishedPull {
    pull: Object,
    image: String,
    ready: Value,
    _secret: Object,
}

impl FinishedPull {
    pub fn make(team: &Tenant) -> Self {
        let image = sample_at("private.test/upgrade/web:1", 0);
        let secret = pull_secret(&team.name, "registry", PASSWORD);
        team.deploy("web", &image, 0, json!({"imagePullSecrets": [{"name": "registry"}]}));
        let pull = team.pull("finished", json!({"for": {"kind": "Deployment", "name": "web"}}));
        let ready = until_ready(&pull, 3).condition("Ready").clone();
        Self { pull, image, ready, _secret: secret }
    }

    pub fn stands(&self) {
        let pull = until_ready(&self.pull, 3);
        assert_eq!(pull.condition("Ready")["lastTransitionTime"], self.ready["lastTransitionTime"]);
        assert_eq!(pull["status"]["images"], json!([self.image]));
        assert_eq!(creations("imagejobs", "shop-finished"), 1);
        assert_eq!(holders(&self.image), [1, 2, 3]);
    }
}

/// An ImagePull whose image is pushed after the upgrade.
pub struct StalledPull {
    pull: Object,
    image: String,
    stalled: Value,
}

impl StalledPull {
    pub fn make(team: &Tenant) -> Self {
        let image = reference("upgrade/unpushed:1");
        let pull =
            team.pull("stalled", json!({"images": [image], "nodeSelector": {"kubernetes.io/hostname": node(1)}}));
        let seen = pull.until("it to stall", |pull| pull.condition("Stalled")["status"] == "True");
        Self { stalled: seen.condition("Stalled").clone(), pull, image }
    }

    pub fn recovers(&self) {
        let pull = self.pull.get();
        for field in ["status", "reason", "lastTransitionTime"] {
            assert_eq!(pull.condition("Stalled")[field], self.stalled[field], "{field}");
        }
        sample_at(&self.image, 0);
        until_ready(&self.pull, 1);
        assert_eq!(holders(&self.image), [1]);
    }
}

/// An ImagePull of two images, to two nodes. One node's helper downloads the large image slowly, and the other
/// node has the small one, and waits to share that download.
pub struct RunningPull {
    pull: Object,
    job: Object,
    registry: SlowRegistry,
    images: [String; 2],
    _labels: [Undo; 2],
}

impl RunningPull {
    pub fn slow_down(team: &Tenant) -> Self {
        let registry = SlowRegistry::open(None);
        let images = [layered(&registry.name("upgrade/large:1"), &[16, 16].map(Layer::of)), sample("upgrade/small:1")];
        let labels = [2, 3].map(|number| label(node(number), "shop", "yes"));
        registry.trickle_after(MIB);
        let pull = team.pull("running", json!({"images": images, "nodeSelector": {"shop": "yes"}}));
        let job = until("only the large image to be under way", || {
            let is_its = |job: &Value| job["spec"]["requestedBy"]["name"] == "running";
            let job = jobs_of(&team.name).into_iter().find(is_its).unwrap_or_default();
            let is_under_way = job["status"]["pulling"].items().iter().any(|row| row["image"] == images[0])
                && !nodes_at_step(&job, "KubeletPull").is_empty()
                && images_with(&job["status"], "Pulled") == images[1..];
            if is_under_way { Ok(job) } else { Err(job) }
        });
        let job = Object::named("eraser.sh/v1", "ImageJob", "", job["metadata"]["name"].text());
        Self { pull, job, registry, images, _labels: labels }
    }

    pub fn completes(&self) {
        assert_eq!(self.job.get()["status"]["phase"], "Running");
        self.registry.go_on();
        let pull = until_ready(&self.pull, 2);
        for image in &self.images {
            assert_eq!(holders(image), [2, 3]);
        }
        assert_eq!(creations("imagejobs", "shop-running"), 1);
        self.job.until_gone();
        eventually("the helpers to go", || pods_of(pull["metadata"]["uid"].text()).is_empty());
    }
}
