//! One manager, in its pod, as the cluster around it grows to 5,000 simulated nodes.

use std::time::Duration;

use crate::figures::Goal::AtMost;
use crate::figures::{Page, Series, rounds};
use crate::meters::{Process, Writes};
use crate::simulated::{kubelets, objects};
use crate::support::*;
use crate::timing::time_job;

/// Nothing marks the end of nothing happening, so rest is watched for a set time: longer than a watch lasts.
const REST: Duration = Duration::from_secs(70);

struct Cost {
    cpu_seconds: f64,
    writes_a_node: f64,
}

fn job(page: &mut Page, what: &str, mut spec: Value, nodes: usize) -> Cost {
    spec["nodeSelector"] = json!({"pool": objects::POOL});
    let (manager, writes) = (Process::manager(), Writes::from_now());
    let before = manager.cpu_seconds();
    let (seconds, job) = time_job(spec, nodes);
    job.until_event(&["Completed"]);
    eventually("the spare pods to go", || pods_of(&job.uid).len() <= 50);
    let cost = Cost { cpu_seconds: manager.cpu_seconds() - before, writes_a_node: writes.count() / nodes as f64 };
    let figures = format!("{seconds:.0} | {:.2} | {:.2} | {:.1}", cost.cpu_seconds, cost.writes_a_node, manager.peak());
    page.row(&format!("{what} on {nodes} nodes"), figures);
    // There is no garbage collector.
    kubectl(&["delete", "--raw", &format!("{}?labelSelector=stowage.dev/job", collection("v1", "Pod", NAMESPACE))]);
    cost
}

fn delete_inventories() {
    kubectl(&["delete", "--raw", &collection("stowage.dev/v1alpha1", "ImageInventory", "")]);
}

#[test]
fn thousands() {
    let mut page = Page::new("scale");
    objects::create_namespaces();
    barrier();
    let idle = Process::manager().peak();
    // They would only mourn the simulated nodes' heartbeats, with the CPU that the API server needs.
    cluster(&["crash", "controller-manager"]);
    cluster(&["crash", "scheduler"]);
    let _kubelets = kubelets::start();
    objects::create_pods(20_000, 5000);
    let (pull, remove) = (|| json!({"pull": [objects::image_name(0)]}), || json!({"remove": ["*"]}));

    page.table(&["job", "seconds", "manager's CPU seconds", "API writes a node", "peak RSS so far, MiB"]);
    objects::create_nodes(0..500);
    let (mut first_500, mut later_500) = (Series::default(), Series::default());
    for _ in 0..rounds() {
        delete_inventories();
        first_500.0.push(job(&mut page, "first pull", pull(), 500).cpu_seconds);
        later_500.0.push(job(&mut page, "removal", remove(), 500).cpu_seconds);
    }
    objects::create_nodes(500..1000);
    job(&mut page, "removal", remove(), 1000);
    let on_1000 = Process::manager().peak();

    delete_inventories();
    objects::create_nodes(1000..5000);
    let first = job(&mut page, "first pull", pull(), 5000);
    let later = job(&mut page, "removal", remove(), 5000);

    let _queues = objects::create_queues();
    objects::create_workloads(10_000);
    barrier();
    let (manager, writes) = (Process::manager(), Writes::from_now());
    let before = manager.cpu_seconds();
    objects::send_heartbeats(5000, REST);
    let (at_rest, cpu_at_rest, grown) = (writes.count(), manager.cpu_seconds() - before, manager.peak());
    kill_manager();
    // A removal waits for every cache, Kueue's too.
    let survey = json!({"remove": ["*"], "nodeNames": [objects::node_name(0)], "retries": 10});
    drop(time_job(survey, 1));
    let restarted = Process::manager();

    page.table(&["5,000 nodes and 10,000 queued Workloads", "measured"]);
    page.row("CPU at rest, millicores", format!("{:.1}", cpu_at_rest * 1000.0 / REST.as_secs_f64()));
    page.row("CPU seconds for a new manager to list it all", format!("{:.1}", restarted.cpu_seconds()));
    page.goals(&[
        ("peak RSS when idle, MiB", idle, AtMost(20.0)),
        ("peak RSS with jobs on 1,000 nodes, MiB", on_1000, AtMost(30.0)),
        ("peak RSS with 5,000 nodes and 10,000 Workloads, MiB", grown, AtMost(64.0)),
        ("the same after a restart, MiB", restarted.peak(), AtMost(64.0)),
        ("CPU for 5,000 nodes over 500: first pull", first.cpu_seconds / first_500.median(), AtMost(11.0)),
        ("CPU for 5,000 nodes over 500: removal", later.cpu_seconds / later_500.median(), AtMost(11.0)),
        ("API writes a node, creating its inventory", first.writes_a_node, AtMost(4.2)),
        ("API writes a node after that", later.writes_a_node, AtMost(3.2)),
        ("API writes at rest", at_rest, AtMost(0.0)),
    ]);
}
