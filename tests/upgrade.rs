//! What earlier releases stored must open in this one. `make test-upgrade UPDATE=1` took the fixtures from clusters.
#![cfg(test)]

use std::sync::Arc;

use jiff::SignedDuration;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stowage::api::*;
use stowage::controllers::policy;
use stowage::eraser::config::{Config, FILE};
use stowage::kueue::{CHECK_PROGRESS, PARKED_ANNOTATION, Parking, Workload};

/// What 0.1.0 stored.
const V1: &str = "stored-v1";
/// What 0.2.0 stored, which adds ImagePulls with their jobs, pins, and parked Workloads.
const V2: &str = "stored-v2";
const FORMATS: [&str; 2] = [V1, V2];

fn fixture(format: &str, name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("tests/fixtures/{format}/{name}.yaml")).unwrap();
    let items: Vec<Value> = serde_saphyr::from_str(&text).unwrap();
    assert!(!items.is_empty(), "{format}/{name}");
    items
}

/// The objects of one kind, in every format.
fn fixtures(name: &str) -> Vec<Value> {
    FORMATS.iter().flat_map(|format| fixture(format, name)).collect()
}

/// From text, as the caches do.
#[track_caller]
fn decode<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap_or_else(|error| panic!("{error}: {value:#}"))
}

fn store<T: DeserializeOwned>(format: &str, name: &str) -> Store<T> {
    let entry = |object: &Value| (decode(&object["metadata"]["name"]), Arc::new(decode(object)));
    fixture(format, name).iter().map(entry).collect()
}

/// Asserts that all of `old` is in `new`, which may have more fields.
#[track_caller]
fn assert_nothing_lost(path: &str, old: &Value, new: &Value) {
    match (old, new) {
        (Value::Object(fields), Value::Object(_)) => {
            for (name, field) in fields {
                assert_nothing_lost(&format!("{path}.{name}"), field, &new[name]);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                assert_nothing_lost(&format!("{path}[{index}]"), old, new);
            }
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}

fn assert_statuses_survive<Spec, Status>(objects: Vec<Value>)
where
    Object<Spec, Status>: DeserializeOwned,
    Status: Serialize,
{
    for mut stored in objects {
        let object: Object<Spec, Status> = decode(&stored);
        // A release may store a job's tasks in another form, so they have a test of their own.
        if let Some(Value::Object(progress)) = stored.pointer_mut("/status/progress") {
            progress.remove("flights");
        }
        let path = format!("{} {}: status", stored["kind"], object.metadata.name);
        assert_nothing_lost(&path, &stored["status"], &json!(object.status));
    }
}

#[test]
fn every_status_survives_a_round_trip() {
    assert_statuses_survive::<Option<ImageJobSpec>, Option<ImageJobStatus>>(fixtures("imagejobs"));
    assert_statuses_survive::<ImageListSpec, Option<ImageListStatus>>(fixtures("imagelists"));
    assert_statuses_survive::<ImagePullSpec, ImagePullStatus>(fixture(V2, "imagepulls"));
    assert_statuses_survive::<PolicySpec, PolicyStatus>(fixtures("nodeimagepolicies"));
    assert_statuses_survive::<Option<()>, InventoryStatus>(fixtures("imageinventories"));
    assert_statuses_survive::<AdmissionCheckSpec, AdmissionCheckStatus>(fixtures("admissionchecks"));
}

#[track_caller]
fn assert_spec_survives(stored: &Value, decoded: impl Serialize, durations: &[&str]) {
    let mut written = stored["spec"].clone();
    // A duration has many spellings.
    for field in durations {
        written[field] = json!(decode::<Duration>(&written[field]));
    }
    assert_nothing_lost(&format!("{}: spec", stored["metadata"]["name"]), &written, &json!(decoded));
}

#[test]
fn the_specs_of_jobs_pulls_and_checks_survive_a_round_trip() {
    for stored in fixtures("imagejobs") {
        assert_spec_survives(&stored, decode::<ImageJob>(&stored).spec, &[]);
    }
    for stored in fixture(V2, "imagepulls") {
        assert_spec_survives(&stored, decode::<ImagePull>(&stored).spec, &["nodeTimeout"]);
    }
    for stored in fixtures("imagecheckconfigs") {
        assert_spec_survives(&stored, decode::<ImageCheckConfig>(&stored).spec, &["timeout", "badImageGrace"]);
    }
}

#[test]
fn a_running_job_keeps_a_task_for_each_node_that_it_has_taken() {
    let mut running = fixtures("imagejobs");
    running.retain(|job| job["status"]["phase"] == "Running");
    assert!(running.iter().any(|job| job["spec"]["requestedBy"]["kind"] == "ImagePull"));
    for stored in running {
        let (name, status) = (&stored["metadata"]["name"], decode::<ImageJobStatus>(&stored["status"]));
        let stored_tasks = stored["status"]["progress"]["flights"].as_array().unwrap();
        let taken: Vec<_> = stored_tasks.iter().map(|task| &task["node"]).collect();
        let kept: Vec<_> = status.progress.as_ref().unwrap().tasks.iter().map(|task| &task.node).collect();
        assert_eq!(json!(kept), json!(taken), "{name}");
        assert_eq!(decode::<ImageJobStatus>(&json!(status)), status, "{name} changes when it is stored again");
    }
}

#[test]
fn a_policy_that_has_rolled_out_makes_no_job_and_deletes_none() {
    for (format, name) in [(V1, "warm"), (V2, "warm"), (V2, "pinned")] {
        let policies = store::<NodeImagePolicy>(format, "nodeimagepolicies");
        let view = policy::view::View {
            tenants: &Default::default(),
            policy: &policies[name],
            policies: &policies,
            jobs: &store(format, "imagejobs"),
            nodes: &store(format, "nodes"),
            inventories: &store(format, "imageinventories"),
            refusals: &Default::default(),
            settings: &Default::default(),
            may_untaint: true,
            idle_nodes: &Default::default(),
        };
        let status = &view.policy.status;
        let plan = policy::plan::plan(&view, status.last_refresh_time.unwrap() + SignedDuration::from_mins(5)).plan;
        assert_eq!((plan.before, plan.effects), (vec![], vec![]), "{format}: {name}");
        // The progress holds the hashes by which the policy recognises its own work.
        let planned = plan.status.as_ref().unwrap_or(status);
        let stored =
            fixture(format, "nodeimagepolicies").into_iter().find(|it| it["metadata"]["name"] == name).unwrap();
        assert_nothing_lost(name, &stored["status"]["progress"], &json!(planned.progress));
        assert_eq!(planned.next_clean_time, status.next_clean_time);
    }
}

#[test]
fn a_workload_in_its_grace_period_is_read_with_our_condition() {
    let workload: Workload = decode(&fixture(V1, "workloads")[0]);
    assert!(workload.ours.unwrap().check_progress.message.contains(" since="));
}

#[test]
fn a_parked_workload_is_read_as_parked_with_its_progress() {
    for stored in fixture(V2, "workloads") {
        let workload: Workload = decode(&stored);
        assert_eq!(workload.unreadable, None);
        let since = decode(&stored["metadata"]["annotations"][PARKED_ANNOTATION]);
        assert_eq!(workload.parking, Some(Parking::Since(since)));
        let conditions = stored["status"]["conditions"].as_array().unwrap();
        let progress = conditions.iter().find(|condition| condition["type"] == CHECK_PROGRESS).unwrap();
        assert_eq!(workload.ours.unwrap().check_progress.message, progress["message"]);
    }
}

#[test]
fn erasers_configuration_and_its_last_good_copy_keep_their_schedule() {
    for format in FORMATS {
        let config_maps = fixture(format, "configmaps");
        assert_eq!(config_maps.len(), 2);
        for config_map in config_maps {
            let config = Config::parse(config_map["data"][FILE].as_str().unwrap()).unwrap();
            assert_eq!(config.schedule.unwrap().interval, Duration::seconds(24 * 3600));
        }
    }
}
