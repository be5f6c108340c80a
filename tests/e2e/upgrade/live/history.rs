//! Finished work, and the inventories, across an upgrade.

use super::inventory;
use crate::eraser::runs;
use crate::support::*;

/// Finished jobs and an ImageList that has run, which leave a removal and a loss in the inventories.
pub struct History {
    finished: Vec<(Object, Value)>,
    kept: String,
}

impl History {
    pub fn make() -> Self {
        let [kept, removed, lost] = ["kept", "removed", "lost"].map(|name| sample(&format!("upgrade/{name}:1")));
        // Only the kubelet has the password for this one, so the job goes through all of a pull's steps.
        let private = sample_at("cloud.test/upgrade/private:1", 0);
        let pulled = start_job("finished", json!({"pull": [kept, removed, lost, private]}));
        let missing = json!({"pull": [reference("upgrade/missing:1")], "nodeNames": [node(2)], "retries": 0});
        let failed = start_job("failed", missing);
        ends(&pulled, "Completed");
        ends(&failed, "Failed");

        // As the kubelet's image collection would.
        let images = inventory(node(2)).until("the pull", |it| it["status"]["images"].to_string().contains(&lost));
        let image = images["status"]["images"].items().iter().find(|it| it["names"].items().contains(&json!(lost)));
        let names = image.unwrap()["names"].items().iter().chain([&image.unwrap()["id"]]).map(Json::text);
        ctr(node(2), &["images", "rm"].into_iter().chain(names).collect::<Vec<_>>());
        let list = create(manifest_of("eraser.sh/v1", "ImageList", "", "imagelist", json!({"images": [removed]})));
        list.until("the list to run", |list| list["status"]["success"] == 3);

        let finished = [pulled, failed, list].map(|object| {
            let status = object.get()["status"].take();
            (object, status)
        });
        Self { finished: finished.into(), kept }
    }

    pub fn is_kept(&self, inventories: &[Value]) {
        for (object, status) in &self.finished {
            assert_contains(&object.get()["status"], status);
        }
        assert_eq!(runs("imagelist-controller").len(), 1);
        let first_seen = |status: &Value| {
            let is_kept = |image: &&Value| image["names"].items().contains(&json!(self.kept));
            status["images"].items().iter().find(is_kept).unwrap()["firstSeen"].clone()
        };
        complete("look", json!({"remove": ["none"]}));
        for (node, before) in nodes().iter().zip(inventories) {
            let after = inventory(node).until("a look by the new release", |it| it["status"]["job"] == "look");
            assert_eq!(first_seen(&after["status"]), first_seen(before));
            assert!(!before["removals"].items().is_empty());
            assert_eq!(after["status"]["removals"], before["removals"]);
            assert_eq!(after["status"]["losses"], before["losses"]);
        }
    }
}

/// Asserts that every field of the old status has its old value. A release may add fields.
#[track_caller]
fn assert_contains(new: &Value, old: &Value) {
    for (field, value) in old.as_object().unwrap() {
        assert_eq!(&new[field], value, "status.{field}");
    }
}
