//! Policies, and their pins, across an upgrade.

use super::inventory;
use crate::support::*;

/// A policy that has rolled its image out.
pub struct Policy {
    object: Object,
    image: String,
    jobs: Vec<Value>,
    next_clean: Value,
}

impl Policy {
    pub fn warm() -> Self {
        let clean = json!({"schedule": "0 3 29 2 *", "remove": [reference("upgrade/old:*")], "unusedFor": "72h"});
        Self::roll_out("warm", json!({"keep": [reference("upgrade/kept:*")], "clean": clean}))
    }

    fn roll_out(name: &str, mut spec: Value) -> Self {
        let image = sample(&format!("upgrade/{name}:1"));
        spec["pull"] = json!([image]);
        let object = create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", name, spec));
        let mut policy = object.until("the rollout", |policy| {
            policy.condition("Ready")["status"] == "True" && policy.condition("Refreshed")["reason"] == "Completed"
        });
        Self { object, image, jobs: jobs_of(name), next_clean: policy["status"]["nextCleanTime"].take() }
    }

    pub fn carries_on(&self) {
        // A change that needs no job shows when the new release has planned this policy.
        self.object.patch(json!({"spec": {"refresh": "2h"}}));
        let policy =
            self.object.until("a pass", |it| it["status"]["observedGeneration"] == it["metadata"]["generation"]);
        barrier();
        assert_eq!(jobs_of(&self.object.name), self.jobs);
        assert_eq!(policy.condition("Ready")["status"], "True");
        assert_eq!(policy["status"]["nextCleanTime"], self.next_clean);
        assert_eq!(holders(&self.image), [1, 2, 3]);
    }
}

/// The UIDs of a policy's jobs.
fn jobs_of(policy: &str) -> Vec<Value> {
    let jobs = list("eraser.sh/v1", "ImageJob", "", &format!("labelSelector=stowage.dev/policy={policy}"));
    jobs.iter().map(|job| job["metadata"]["uid"].clone()).collect()
}

/// A policy that has pinned its image on every node.
pub struct Pins {
    policy: Policy,
    image_id: String,
}

impl Pins {
    pub fn set() -> Self {
        let policy = Policy::roll_out("pinned", json!({"pin": true}));
        policy.object.until("the pins", |policy| policy.condition("Pinned")["status"] == "True");
        let image_id = image_manifest(&policy.image)["config"]["digest"].text().to_owned();
        let pins = Self { policy, image_id };
        for node in nodes() {
            eventually("the inventory to show the pin", || pins.pinned_by(node) == json!(["pinned"]));
        }
        pins
    }

    pub fn stay_until_their_policy_goes(&self) {
        self.policy.carries_on();
        assert_eq!(self.policy.object.get().condition("Pinned")["status"], "True");
        for node in nodes() {
            assert!(self.is_pinned(node), "{node} has lost its pin");
            assert_eq!(self.pinned_by(node), json!(["pinned"]));
        }

        // The new release must know the previous one's pins for its own, or they would stay for ever.
        self.policy.object.delete("Background");
        for node in nodes() {
            eventually("the pin to go", || self.pinned_by(node).is_null() && !self.is_pinned(node));
        }
        assert_eq!(holders(&self.policy.image), [1, 2, 3]);
    }

    fn is_pinned(&self, node: &str) -> bool {
        ctr(node, &["images", "list", &format!("name=={}", self.image_id)]).contains("io.cri-containerd.pinned=pinned")
    }

    fn pinned_by(&self, node: &str) -> Value {
        let inventory = inventory(node).get();
        let image = inventory["status"]["images"].items().iter().find(|image| image["id"] == self.image_id);
        image.map(|image| image["pinnedBy"].clone()).unwrap_or_default()
    }
}
