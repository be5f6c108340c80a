//! Kueue's scheduler and its Workload controller: quota, preemption, and what a check's answer leads to.

use jiff::{SignedDuration, Timestamp};

use super::BETA2;
use super::owners::{Queued, object_of, replace_outdated_pods};
use crate::support::*;

fn is(workload: &Value, condition: &str) -> bool {
    workload.condition(condition)["status"] == "True"
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

fn set(workload: &mut Value, kind: &str, holds: bool, reason: &str) {
    let others = workload["status"]["conditions"].items().iter().filter(|condition| condition["type"] != kind).cloned();
    let condition = json!({"type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": "", "lastTransitionTime": now()});
    workload["status"]["conditions"] = others.chain([condition]).collect();
}

fn pending(name: &Value, message: &str) -> Value {
    json!({"name": name, "state": "Pending", "message": message, "lastTransitionTime": now()})
}

fn evict(workload: &mut Value, reason: &str) {
    set(workload, "Evicted", true, reason);
    let reset = |entry: &Value| {
        if entry["state"] == "Pending" {
            entry.clone()
        } else {
            pending(&entry["name"], "Reset to Pending after eviction")
        }
    };
    workload["status"]["admissionChecks"] = workload["status"]["admissionChecks"].items().iter().map(reset).collect();
    let count = workload["status"]["schedulingStats"]["evictions"][0]["count"].as_u64().unwrap_or(0) + 1;
    workload["status"]["schedulingStats"] = json!({"evictions": [{"reason": reason, "count": count}]});
}

fn release(workload: &mut Value) {
    set(workload, "QuotaReserved", false, "Pending");
    set(workload, "Admitted", false, "NoReservation");
    workload["status"].as_object_mut().unwrap().remove("admission");
}

/// One pass. A write that loses a race is made again in the next.
pub fn step(version: &str) {
    replace_outdated_pods();
    let (owners, mut workloads) = (Queued::all(), list(version, "Workload", "", ""));
    for owner in owners.iter().filter(|owner| !workloads.iter().any(|workload| owner.has(workload))) {
        let workload = owner.workload(version);
        let path = collection(version, "Workload", workload["metadata"]["namespace"].text());
        let _ = request("POST", &path, "application/json", &workload);
    }
    workloads.sort_by_key(|it| {
        let since = if it.condition("Evicted")["reason"] == "AdmissionCheck" {
            &it.condition("Evicted")["lastTransitionTime"]
        } else {
            &it["metadata"]["creationTimestamp"]
        };
        (-it["spec"]["priority"].as_i64().unwrap_or(0), since.text().to_owned(), it.condition("Evicted").is_object())
    });
    for queue in list(version, "ClusterQueue", "", "") {
        // Each team has one namespace and one queue, of one name.
        let line: Vec<_> = workloads
            .iter()
            .filter(|it| it["metadata"]["namespace"] == queue["metadata"]["name"] && !is(it, "Finished"))
            .collect();
        let pods = |workload: &Value| -> i64 {
            workload["spec"]["podSets"].items().iter().map(|pod_set| pod_set["count"].as_i64().unwrap()).sum()
        };
        let quota: i64 =
            queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]["nominalQuota"].text().parse().unwrap();
        let mut free = quota - line.iter().filter(|it| is(it, "QuotaReserved")).map(|it| pods(it)).sum::<i64>();
        let (is_held, is_strict) =
            (queue["spec"]["stopPolicy"] == "Hold", queue["spec"]["queueingStrategy"] == "StrictFIFO");
        let mut waiting_priority = None;
        for old in line {
            let Some(owner) = owners.iter().find(|owner| owner.has(old)) else { continue };
            let (mut workload, priority) = (old.clone(), old["spec"]["priority"].as_i64());
            if is(old, "QuotaReserved") {
                let is_preempted = waiting_priority > priority && queue["spec"]["preemption"].is_object();
                tend(&mut workload, owner, version, is_held, is_preempted);
            } else if is_held || !may_queue(old) || is_strict && waiting_priority.is_some() {
                continue;
            } else if pods(old) <= free {
                free -= pods(old);
                reserve(&mut workload, &queue);
            } else if pods(old) <= quota || is_strict {
                waiting_priority = waiting_priority.max(priority);
            }
            if workload != *old {
                let path = format!("{}/status?fieldManager=kueue", object_of(old, version, "Workload").path);
                let _ = request("PUT", &path, "application/json", &workload);
            }
        }
    }
}

fn may_queue(workload: &Value) -> bool {
    let is_backing_off = workload["status"]["requeueState"]["requeueAt"].text() > now().as_str();
    let is_blocked = workload["status"]["admissionChecks"]
        .items()
        .iter()
        .any(|entry| matches!(entry["state"].text(), "Retry" | "Rejected"));
    // Kueue never queues a workload again that a check has rejected.
    let was_rejected = workload.condition("Evicted")["reason"] == "DeactivatedDueToAdmissionCheck";
    workload["spec"]["active"] != false && !was_rejected && !is_backing_off && !is_blocked
}

fn reserve(workload: &mut Value, queue: &Value) {
    let name = &queue["metadata"]["name"];
    let assign =
        |pod_set: &Value| json!({"name": pod_set["name"], "count": pod_set["count"], "flavors": {"pods": name}});
    let assignments: Value = workload["spec"]["podSets"].items().iter().map(assign).collect();
    workload["status"]["admission"] = json!({"clusterQueue": name, "podSetAssignments": assignments});
    if workload["status"]["admissionChecks"].is_null() {
        let rules =
            queue["spec"]["admissionChecksStrategy"]["admissionChecks"].items().iter().map(|rule| &rule["name"]);
        workload["status"]["admissionChecks"] =
            queue["spec"]["admissionChecks"].items().iter().chain(rules).map(|name| pending(name, "")).collect();
    }
    set(workload, "QuotaReserved", true, "QuotaReserved");
    if is(workload, "Evicted") {
        set(workload, "Evicted", false, "QuotaReserved");
    }
}

fn is_out_of_time(workload: &Value) -> bool {
    let admitted = workload.condition("Admitted")["lastTransitionTime"].text().parse::<Timestamp>().ok();
    let limit = workload["spec"]["maximumExecutionTimeSeconds"].as_i64().filter(|_| is(workload, "Admitted"));
    admitted.zip(limit).is_some_and(|(since, limit)| Timestamp::now() >= since + SignedDuration::from_secs(limit))
}

/// For a workload that holds quota.
fn tend(workload: &mut Value, owner: &Queued, version: &str, is_held: bool, is_preempted: bool) {
    let states: Vec<_> =
        workload["status"]["admissionChecks"].items().iter().map(|entry| entry["state"].text().to_owned()).collect();
    let any = |state: &str| states.iter().any(|own| own == state);
    // From 0.15, a requeueAt in the future keeps the quota.
    let is_delayed = version == BETA2 && workload["status"]["requeueState"]["requeueAt"].text() > now().as_str();
    if owner.is_complete() {
        set(workload, "Finished", true, "Succeeded");
    } else if is(workload, "Evicted") {
        owner.stop();
        release(workload);
    } else if workload["spec"]["active"] == false {
        evict(workload, if any("Rejected") { "DeactivatedDueToAdmissionCheck" } else { "Deactivated" });
    } else if any("Rejected") || is_out_of_time(workload) {
        let _ = object_of(workload, version, "Workload").try_patch("", &json!({"spec": {"active": false}}));
    } else if is_preempted {
        evict(workload, "Preempted");
    } else if is(workload, "Admitted") {
        owner.start();
    } else if is_held {
        // With no reset of the checks.
        release(workload);
    } else if any("Retry") && !is_delayed {
        evict(workload, "AdmissionCheck");
    } else if states.iter().all(|state| state == "Ready") {
        set(workload, "Admitted", true, "Admitted");
    }
}
