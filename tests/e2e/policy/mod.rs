//! NodeImagePolicy and ImageInventory.

mod alone;
mod cleaning;
mod full_disk;
mod pulling;
mod setup;
mod visits;

use jiff::{SignedDuration, Timestamp};

use crate::support::*;

fn manifest(name: &str, spec: Value) -> Value {
    manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", name, spec)
}

/// Waits for a condition that answers the present spec to have this reason, and returns the policy.
#[track_caller]
fn reaches(policy: &Object, kind: &str, reason: &str) -> Value {
    policy.until(&format!("{kind} to say {reason}"), |it| {
        it.condition(kind)["reason"] == reason && it["status"]["observedGeneration"] == it["metadata"]["generation"]
    })
}

/// Oldest first. An empty purpose is any.
fn jobs_of(policy: &Object, purpose: &str) -> Vec<Value> {
    let purpose = if purpose.is_empty() { String::new() } else { format!(",stowage.dev/purpose={purpose}") };
    let mut jobs =
        list("eraser.sh/v1", "ImageJob", "", &format!("labelSelector=stowage.dev/policy={}{purpose}", policy.name));
    jobs.sort_by_key(|job| time(&job["metadata"]["creationTimestamp"]));
    jobs
}

fn time(text: &Value) -> Timestamp {
    text.text().parse().unwrap()
}

fn hours_ago(hours: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_hours(hours)
}

fn inventory(node: &str) -> Object {
    Object::named("stowage.dev/v1alpha1", "ImageInventory", "", node)
}

/// The entry in one of an inventory's lists that has this name, or null.
fn entry(inventory: &Value, list: &str, image: &str) -> Value {
    let is_it = |entry: &&Value| entry["image"] == image || entry["names"].items().contains(&json!(image));
    inventory["status"][list].items().iter().find(is_it).cloned().unwrap_or_default()
}

/// Makes images look as if they had been on a node for so many hours.
fn age(node: &str, ages: &[(&str, i64)]) {
    until("the inventory to be rewritten", || {
        let mut object = inventory(node).get();
        for image in object["status"]["images"].as_array_mut().unwrap() {
            if let Some((_, hours)) = ages.iter().find(|(name, _)| image["names"].items().contains(&json!(name))) {
                image["firstSeen"] = json!(hours_ago(*hours));
            }
        }
        let metadata = json!({"resourceVersion": object["metadata"]["resourceVersion"]});
        inventory(node)
            .try_patch("/status", &json!({"metadata": metadata, "status": object["status"]}))
            .map_err(|it| it.1)
    });
}
