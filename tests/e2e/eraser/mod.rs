//! Eraser's other resources. A list, a configuration and an exclusion each bear on the whole cluster.

mod alone;
mod collector;

use crate::support::*;

const FILE: &str = "controller_manager_config.yaml";

fn config_map() -> Object {
    Object::named("v1", "ConfigMap", NAMESPACE, "eraser-manager-config")
}

/// Writes Eraser's configuration, and waits until the manager has loaded it.
#[track_caller]
fn configure(mut config: Value) {
    if config["apiVersion"].is_null() {
        config["apiVersion"] = json!("eraser.sh/v1alpha3");
    }
    let version = write_config(&format!("{config:#}"));
    config_map().until_event(&["ConfigLoaded", &format!("version {version}:")]);
}

/// Returns the ConfigMap's new version.
pub fn write_config(text: &str) -> String {
    let map = config_map();
    let body = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": map.name}, "data": {FILE: text}});
    let path = format!("{}?fieldManager=test&force=true", map.path);
    let written = request("PATCH", &path, "application/apply-patch+yaml", &body).unwrap();
    written["metadata"]["resourceVersion"].text().to_owned()
}

/// Takes away the configuration, and the runs that it made, when the result is dropped.
pub fn tidy_up() -> Undo {
    undo(|| {
        config_map().delete("Background");
        // The fault tests may crash the manager here, which loses the Events that a barrier waits for.
        run_empty_job();
        kubectl(&["delete", "imagejobs", "-l", "eraser.sh/job-owner"]);
    })
}

/// Gives each node's socket a second name, and returns the `manager.runtime` that uses it.
fn custom_runtime() -> Value {
    for node in nodes() {
        cluster(&["on_node", node, "ln", "-f", "/run/containerd/containerd.sock", "/run/custom.sock"]);
    }
    json!({"name": "containerd", "address": "unix:///run/custom.sock"})
}

fn exclusion_list(namespace: &str, name: &str, file: &str) -> Object {
    let metadata = json!({"name": name, "namespace": namespace, "labels": {"eraser.sh/exclude.list": "true"}});
    create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"list.json": file}}))
}

fn exclude(namespace: &str, name: &str, entry: &str) -> Object {
    exclusion_list(namespace, name, &json!({"excluded": [entry]}).to_string())
}

fn image_list(name: &str, images: Value) -> Object {
    let spec = json!({"images": images});
    create(manifest_of("eraser.sh/v1alpha1", "ImageList", "", name, spec))
}

/// Waits for the run of a list's current generation, and returns its `success`, `failed` and `skipped`.
#[track_caller]
fn result_of(list: &Object) -> [i64; 3] {
    let list = list.until("the list to run", |it| it["status"]["observedGeneration"] == it["metadata"]["generation"]);
    ["success", "failed", "skipped"].map(|count| list["status"][count].as_i64().unwrap())
}

/// The jobs with this `eraser.sh/job-owner`, oldest first.
pub fn runs(owner: &str) -> Vec<Value> {
    let mut jobs = list("eraser.sh/v1", "ImageJob", "", &format!("labelSelector=eraser.sh/job-owner={owner}"));
    jobs.sort_by_key(|job| job["metadata"]["creationTimestamp"].text().to_owned());
    jobs
}

/// Waits for the scheduled run of this number, counted from 1.
#[track_caller]
pub fn scheduled_run(number: usize) -> Object {
    let job = until("a scheduled run", || runs("imagecollector").into_iter().nth(number - 1).ok_or("too few"));
    Object::named("eraser.sh/v1", "ImageJob", "", job["metadata"]["name"].text())
}

fn workers_of(job: &Object) -> Vec<Value> {
    pods_of(job.get()["metadata"]["uid"].text())
}

/// Which nodes have each image, by number: `"13"` is the first and the third.
fn whereabouts<const N: usize>(images: [&String; N]) -> [String; N] {
    let held: Vec<_> = (1..=3).map(|number| (number, images_on(node(number)))).collect();
    images.map(|image| held.iter().filter(|node| node.1.contains(image)).map(|node| node.0.to_string()).collect())
}
