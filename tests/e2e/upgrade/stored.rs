//! The previous release's objects, samples and values, against today's CRDs and chart. Nothing here needs that release.

use std::fs;

use clap::Args;

use super::FIXTURES;
use crate::support::*;

fn fixture(name: &str) -> Vec<Value> {
    let objects: Vec<Value> =
        serde_saphyr::from_str(&fs::read_to_string(format!("{FIXTURES}/{name}.yaml")).unwrap()).unwrap();
    assert!(!objects.is_empty(), "{name}");
    objects
}

/// Returns the object as the API server would store it. Its name is changed, since another test may be using it.
#[track_caller]
fn create_dry_run(object: &Value) -> Value {
    let (api_version, kind) = (object["apiVersion"].text(), object["kind"].text());
    let path = collection(api_version, kind, object["metadata"]["namespace"].text());
    let mut copy = object.clone();
    copy["metadata"] = json!({"name": "previous-release", "labels": object["metadata"]["labels"]});
    request("POST", &format!("{path}?dryRun=All&fieldValidation=Strict"), "application/json", &copy)
        .unwrap_or_else(|error| panic!("{kind} {}: {}", object["metadata"]["name"], error.1))
}

#[test]
fn stored_specs_are_accepted_unchanged() {
    for object in ["imagejobs", "imagelists", "nodeimagepolicies", "imagecheckconfigs"].into_iter().flat_map(fixture) {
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
        ("nodeimagepolicies", json!({"keep": ["none"], "nodeNames": ["none"]})),
        ("imageinventories", Value::Null),
    ];
    for (name, spec) in idle_specs {
        let objects = fixture(name);
        let mut manifest =
            manifest_of(objects[0]["apiVersion"].text(), objects[0]["kind"].text(), "", "previous-status", spec);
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
    let files = fs::read_dir(format!("{FIXTURES}/samples")).unwrap();
    let texts = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    let samples: Vec<Value> = texts.flat_map(|text| serde_saphyr::from_multiple(&text).unwrap()).collect();
    // An AdmissionCheck's schema is Kueue's.
    let ours: Vec<_> = samples.iter().filter(|sample| sample["kind"] != "AdmissionCheck").collect();
    assert!(!ours.is_empty());
    for sample in ours {
        create_dry_run(sample);
    }
}

/// `helm upgrade --reuse-values` takes the previous chart's defaults too, so every value that was added since is absent.
#[test]
fn the_chart_works_with_only_the_previous_values() {
    let folder = tempfile::tempdir().unwrap();
    let chart = format!("{}/stowage", folder.path().display());
    run("cp", &["-r", CHART, &chart]);
    fs::copy(format!("{FIXTURES}/values.yaml"), format!("{chart}/values.yaml")).unwrap();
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
