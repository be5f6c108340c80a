//! Earlier releases' objects, samples and values, against today's CRDs and chart. Nothing here needs those releases.

use std::fs;

use clap::Args;

use super::RELEASES;
use crate::support::*;

/// The objects of one kind, from each release that has it.
fn fixture(name: &str) -> Vec<Value> {
    let texts = RELEASES.iter().filter_map(|release| fs::read_to_string(format!("{release}/{name}.yaml")).ok());
    let objects: Vec<Value> = texts.flat_map(|text| serde_saphyr::from_str::<Vec<Value>>(&text).unwrap()).collect();
    assert!(!objects.is_empty(), "{name}");
    objects
}

/// Where a copy of an object goes. The namespace of an ImagePull's team does not exist here.
fn namespace_for(object: &Value) -> &str {
    if object["kind"] == "ImagePull" { "default" } else { object["metadata"]["namespace"].text() }
}

/// Returns the object as the API server would store it. Its name is changed, since another test may be using it.
#[track_caller]
fn create_dry_run(object: &Value) -> Value {
    let (api_version, kind) = (object["apiVersion"].text(), object["kind"].text());
    let path = collection(api_version, kind, namespace_for(object));
    let mut copy = object.clone();
    copy["metadata"] = json!({"name": "previous-release", "labels": object["metadata"]["labels"]});
    request("POST", &format!("{path}?dryRun=All&fieldValidation=Strict"), "application/json", &copy)
        .unwrap_or_else(|error| panic!("{kind} {}: {}", object["metadata"]["name"], error.1))
}

#[test]
fn stored_specs_are_accepted_unchanged() {
    let kinds = ["imagejobs", "imagelists", "imagepulls", "nodeimagepolicies", "imagecheckconfigs"];
    for object in kinds.into_iter().flat_map(fixture) {
        let stored = create_dry_run(&object);
        for (field, value) in object["spec"].as_object().unwrap() {
            assert_eq!(&stored["spec"][field], value, "spec.{field} of {}", object["metadata"]["name"]);
        }
    }
}

#[test]
fn stored_statuses_are_accepted_unchanged() {
    // A status can only be written to an object that exists. These specs touch no node.
    let idle_specs = [
        ("imagejobs", json!({"remove": ["none"], "nodeNames": ["none"], "successPercent": 0})),
        ("imagelists", json!({"images": []})),
        ("imagepulls", json!({"for": {"kind": "Deployment", "name": "none"}})),
        ("nodeimagepolicies", json!({"keep": ["none"], "nodeNames": ["none"]})),
        ("imageinventories", Value::Null),
    ];
    for (name, spec) in idle_specs {
        let objects = fixture(name);
        let (api_version, kind) = (objects[0]["apiVersion"].text(), objects[0]["kind"].text());
        let mut manifest = manifest_of(api_version, kind, namespace_for(&objects[0]), "previous-status", spec);
        // An inventory has no spec.
        manifest.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let holder = create(manifest);
        let path = format!("{}/status?dryRun=All&fieldValidation=Strict", holder.path);
        for object in objects {
            let patch = json!([{"op": "add", "path": "/status", "value": object["status"]}]);
            let stored = request("PATCH", &path, "application/json-patch+json", &patch).unwrap();
            for (field, value) in object["status"].as_object().unwrap() {
                assert_eq!(&stored["status"][field], value, "status.{field} of {}", object["metadata"]["name"]);
            }
        }
    }
}

#[test]
fn the_previous_samples_apply() {
    assert_the_previous_samples_apply();
}

pub fn assert_the_previous_samples_apply() {
    let files = RELEASES.iter().flat_map(|release| fs::read_dir(format!("{release}/samples")).unwrap());
    let texts = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    let samples: Vec<Value> = texts.flat_map(|text| serde_saphyr::from_multiple(&text).unwrap()).collect();
    // An AdmissionCheck's schema is Kueue's, and a Deployment's is Kubernetes'.
    let is_ours = |sample: &&Value| !matches!(sample["kind"].text(), "AdmissionCheck" | "Deployment");
    let ours: Vec<_> = samples.iter().filter(is_ours).collect();
    assert!(!ours.is_empty());
    for sample in ours {
        create_dry_run(sample);
    }
}

/// `helm upgrade --reuse-values` takes the previous chart's defaults too, so every value that was added since is absent.
#[test]
fn the_chart_works_with_only_the_previous_values() {
    RELEASES.into_iter().for_each(assert_the_chart_works_with_the_values_of);
}

fn assert_the_chart_works_with_the_values_of(release: &str) {
    let folder = tempfile::tempdir().unwrap();
    let chart = format!("{}/stowage", folder.path().display());
    run("cp", &["-r", CHART, &chart]);
    fs::copy(format!("{release}/values.yaml"), format!("{chart}/values.yaml")).unwrap();
    let values = ["--set", "image.repository=example.com/stowage", "--set", "crds.install=false"];
    let rendered = run("helm", &[&["template", "stowage", &chart, "-n", NAMESPACE], &values[..]].concat());
    for blank in ["<nil>", "<no value>", "%!"] {
        assert!(!rendered.contains(blank), "{rendered}");
    }
    let apply = ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "-f", "-"];
    attempt("kubectl", &apply, &rendered).unwrap();

    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    let arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"].items().iter().map(Json::text);
    let manager = stowage::manager::Flags::augment_args(clap::Command::new("manager").no_binary_name(true));
    manager.try_get_matches_from(arguments).unwrap();
}
