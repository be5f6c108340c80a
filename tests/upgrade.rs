//! What the previous release stored must open in this one. `make test-upgrade UPDATE=1` took the fixtures from a cluster.
#![cfg(test)]

use std::sync::Arc;

use jiff::SignedDuration;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stowage::api::*;
use stowage::controllers::job::names::pod_name;
use stowage::controllers::policy;
use stowage::eraser::config::{Config, FILE};
use stowage::kueue::Workload;
use stowage::protocol::{Order, Record, Summary};

fn fixture(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("tests/fixtures/stored-v1/{name}.yaml")).unwrap();
    let items: Vec<Value> = serde_saphyr::from_str(&text).unwrap();
    assert!(!items.is_empty(), "{name}");
    items
}

/// From text, as the caches do.
#[track_caller]
fn decode<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap_or_else(|error| panic!("{error}: {value:#}"))
}

fn store<T: DeserializeOwned>(name: &str) -> Store<T> {
    let entry = |object: &Value| (decode(&object["metadata"]["name"]), Arc::new(decode(object)));
    fixture(name).iter().map(entry).collect()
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

fn assert_statuses_survive<Spec, Status>(name: &str)
where
    Object<Spec, Status>: DeserializeOwned,
    Status: Serialize,
{
    for stored in fixture(name) {
        let object: Object<Spec, Status> = decode(&stored);
        let path = format!("{name}/{}: status", object.metadata.name);
        assert_nothing_lost(&path, &stored["status"], &json!(object.status));
    }
}

#[test]
fn every_status_survives_a_round_trip() {
    assert_statuses_survive::<Option<ImageJobSpec>, Option<ImageJobStatus>>("imagejobs");
    assert_statuses_survive::<ImageListSpec, Option<ImageListStatus>>("imagelists");
    assert_statuses_survive::<PolicySpec, PolicyStatus>("nodeimagepolicies");
    assert_statuses_survive::<Option<()>, InventoryStatus>("imageinventories");
    assert_statuses_survive::<AdmissionCheckSpec, AdmissionCheckStatus>("admissionchecks");
}

#[test]
fn job_specs_and_check_settings_survive_a_round_trip() {
    for stored in fixture("imagejobs") {
        assert_nothing_lost("spec", &stored["spec"], &json!(decode::<ImageJob>(&stored).spec));
    }
    for stored in fixture("imagecheckconfigs") {
        let (settings, mut written) = (decode::<ImageCheckConfig>(&stored).spec, stored["spec"].clone());
        // A duration has many spellings.
        for field in ["timeout", "badImageGrace"] {
            written[field] = json!(decode::<Duration>(&written[field]));
        }
        assert_nothing_lost("spec", &written, &json!(settings));
    }
}

#[test]
fn a_running_job_still_finds_its_pod() {
    let job = &store::<ImageJob>("imagejobs")["running"];
    let [task] = &job.status.as_ref().unwrap().progress.as_ref().unwrap().tasks[..] else { panic!("{job:?}") };
    let running = fixture("workers").into_iter().find(|worker| worker["terminationMessage"].is_null()).unwrap();
    assert_eq!(running["name"], pod_name(job, task));
}

#[test]
fn a_policy_that_has_rolled_out_makes_no_job_and_deletes_none() {
    let policies = store::<NodeImagePolicy>("nodeimagepolicies");
    let view = policy::view::View {
        policy: &policies["warm"],
        policies: &policies,
        jobs: &store("imagejobs"),
        nodes: &store("nodes"),
        inventories: &store("imageinventories"),
        refusals: &Default::default(),
        settings: &Default::default(),
        may_untaint: true,
    };
    let stored = &view.policy.status;
    let plan = policy::plan::plan(&view, stored.last_refresh_time.unwrap() + SignedDuration::from_mins(1)).plan;
    assert_eq!((plan.before, plan.effects), (vec![], vec![]));
    // The progress holds the hashes by which the policy recognises its own work.
    let planned = plan.status.as_ref().unwrap_or(stored);
    assert_nothing_lost("progress", &fixture("nodeimagepolicies")[0]["status"]["progress"], &json!(planned.progress));
    assert_eq!(planned.next_clean_time, stored.next_clean_time);
}

#[test]
fn a_workload_in_its_grace_period_is_read_with_our_condition() {
    let workload: Workload = decode(&fixture("workloads")[0]);
    assert!(workload.ours.unwrap().check_progress.message.contains(" since="));
}

#[test]
fn erasers_configuration_and_its_last_good_copy_keep_their_schedule() {
    let config_maps = fixture("configmaps");
    assert_eq!(config_maps.len(), 2);
    for config_map in config_maps {
        let config = Config::parse(config_map["data"][FILE].as_str().unwrap()).unwrap();
        assert_eq!(config.schedule.unwrap().interval, Duration::seconds(24 * 3600));
    }
}

#[test]
fn orders_and_workers_answers_are_read_whole() {
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    for worker in fixture("workers") {
        let (name, order) = (worker["name"].as_str().unwrap(), worker["order"].as_str().unwrap());
        assert_nothing_lost(name, &parse(order), &json!(Order::parse(order).unwrap()));
        let Some(message) = worker["terminationMessage"].as_str() else { continue };
        assert_nothing_lost(name, &parse(message)["result"], &json!(Summary::from_message(message).unwrap()));
        let line = worker["record"].as_str().unwrap();
        let written = parse(line.strip_prefix("record: ").unwrap());
        assert_nothing_lost(name, &written["result"], &json!(Record::from_log(line).unwrap()));
    }
}
