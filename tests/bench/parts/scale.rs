//! One manager, in its pod, as the cluster around it grows to 5,000 simulated nodes and shrinks again.

use std::time::Duration;

use crate::figures::Goal::AtMost;
use crate::figures::{Page, Series, rounds};
use crate::meters::{Process, Writes};
use crate::simulated::{kubelets, objects};
use crate::support::*;
use crate::timing::{seconds, time_job};

/// Nothing marks the end of nothing happening, so rest is watched for a set time: longer than a watch lasts.
const REST: Duration = Duration::from_secs(70);

/// Of one job on one size of cluster, round by round.
#[derive(Default)]
struct Costs {
    seconds: Series,
    cpu_seconds: Series,
    writes_a_node: Series,
}

impl Costs {
    fn measure(&mut self, mut spec: Value, nodes: usize) {
        spec["nodeSelector"] = json!({"pool": objects::POOL});
        barrier();
        let (manager, writes) = (Process::manager(), Writes::from_now());
        let before = manager.cpu_seconds();
        let (seconds, job) = time_job(spec, nodes);
        job.until_event(&["Completed"]);
        eventually("the spare pods to go", || pods_of(&job.uid).len() <= 50);
        let cpu_seconds = manager.cpu_seconds() - before;
        report(&format!("a job on {nodes} nodes: {seconds:.0} s, and {cpu_seconds:.2} s of the manager's CPU"));
        self.seconds.0.push(seconds);
        self.cpu_seconds.0.push(cpu_seconds);
        self.writes_a_node.0.push(writes.count() / nodes as f64);
        // There is no garbage collector.
        kubectl(&["delete", "--raw", &format!("{}?labelSelector=stowage.dev/job", collection("v1", "Pod", NAMESPACE))]);
    }
}

#[derive(Default)]
struct Size {
    nodes: usize,
    first_pull: Costs,
    removal: Costs,
}

impl Size {
    fn round(&mut self, pool: &mut objects::Pool) {
        pool.reset(self.nodes);
        self.first_pull.measure(json!({"pull": [objects::image_name(0)]}), self.nodes);
        self.removal.measure(json!({"remove": ["*"]}), self.nodes);
    }

    fn rows(&self, page: &mut Page) {
        for (what, costs) in [("first pull", &self.first_pull), ("removal", &self.removal)] {
            let figures = format!("{:.0} | {} | {}", costs.seconds, costs.cpu_seconds, costs.writes_a_node);
            page.row(&format!("{what} on {} nodes", self.nodes), figures);
        }
    }
}

/// Leaves the cluster changed, so it has one of its own.
#[test]
fn labels() {
    const WORKLOADS: usize = 2000;
    const NODES: usize = 500;
    let mut page = Page::new("scale-labels");
    objects::create_namespaces();
    cluster(&["crash", "controller-manager"]);
    cluster(&["crash", "scheduler"]);
    let _kubelets = kubelets::start();
    objects::Pool::default().reset(NODES);
    // Every node gets an inventory, and has had Stowage's image.
    Costs::default().measure(json!({"pull": [objects::image_name(0)]}), NODES);
    objects::create_running_deployments(WORKLOADS, NODES);
    barrier();
    let (manager, writes) = (Process::manager(), Writes::from_now());
    let before = manager.peak();

    objects::label_namespaces();
    let seconds_to_label = seconds(|| {
        eventually("an ImagePull for each, all of them ready", || {
            let ready = r#"jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#;
            std::thread::sleep(Duration::from_secs(2));
            kubectl(&["get", "imagepulls", "--all-namespaces", "--output", ready]).matches("True").count() == WORKLOADS
        });
    });
    // Each status that was written triggers one more reconcile.
    eventually("the manager's queue to empty", || {
        let before = manager.cpu_seconds();
        barrier();
        std::thread::sleep(Duration::from_secs(1));
        manager.cpu_seconds() - before < 0.1
    });
    let (writes_to_label, writes, cpu_before) = (writes.count(), Writes::from_now(), manager.cpu_seconds());
    objects::send_heartbeats(NODES as u32, REST);

    page.table(&["2,000 running Deployments in 10 namespaces, on 500 nodes", "measured"]);
    page.row("seconds from the labels until every ImagePull is ready", format!("{seconds_to_label:.0}"));
    page.row("API writes for each workload", format!("{:.1}", writes_to_label / WORKLOADS as f64));
    let millicores = (manager.cpu_seconds() - cpu_before) * 1000.0 / REST.as_secs_f64();
    page.row("CPU at rest, millicores", format!("{millicores:.1}"));
    page.row("peak RSS before the labels, MiB", format!("{before:.1}"));
    page.goals(&[
        ("more peak RSS with them, MiB", manager.peak() - before, AtMost(15.0)),
        ("API writes at rest", writes.count(), AtMost(0.0)),
    ]);
}

#[test]
fn thousands() {
    let mut page = Page::new("scale");
    objects::create_namespaces();
    barrier();
    let idle = Process::manager().peak();
    let _check = objects::create_check();
    // They would only mourn the simulated nodes' heartbeats, with the CPU that the API server needs.
    cluster(&["crash", "controller-manager"]);
    cluster(&["crash", "scheduler"]);
    let _kubelets = kubelets::start();
    objects::create_pods(20_000, 5000);

    let mut pool = objects::Pool::default();
    let [mut small, mut middle, mut large] = [500, 1000, 5000].map(|nodes| Size { nodes, ..Size::default() });
    // A peak cannot be taken back, so this comes before the cluster has ever been larger.
    middle.round(&mut pool);
    let on_1000 = Process::manager().peak();
    for _ in 0..rounds() {
        small.round(&mut pool);
        large.round(&mut pool);
    }
    page.table(&["job", "seconds", "manager's CPU seconds", "API writes a node"]);
    [&small, &large].into_iter().for_each(|size| size.rows(&mut page));
    let growth = |small: &Costs, large: &Costs| large.cpu_seconds.median() / small.cpu_seconds.median();

    objects::create_queues();
    objects::create_workloads(10_000);
    barrier();
    let (manager, writes) = (Process::manager(), Writes::from_now());
    let before = manager.cpu_seconds();
    objects::send_heartbeats(5000, REST);
    let writes_at_rest: Vec<Value> = writes.all().collect();
    let (cpu_at_rest, grown) = (manager.cpu_seconds() - before, manager.peak());
    for write in &writes_at_rest {
        report(&format!("a write at rest: {} {}", write["verb"].text(), write["objectRef"]));
    }
    kill_manager();
    // A removal waits for every cache, Kueue's too. Those of `keepReferenced` are to stay empty until they are timed.
    let survey = json!({"remove": ["*"], "keepReferenced": false, "nodeNames": [objects::node_name(0)], "retries": 10});
    drop(time_job(survey, 1));
    let restarted = Process::manager();
    let (cpu_to_list, after_restart) = (restarted.cpu_seconds(), restarted.peak());

    objects::create_deployments(20_000);
    let keeping = json!({"remove": ["*"], "keepReferenced": true, "nodeNames": [objects::node_name(1)], "retries": 10});
    let (seconds_to_keep, job) = time_job(keeping, 1);
    assert!(job.get()["status"]["bytesFreed"].as_u64() > Some(0));

    page.table(&["5,000 nodes and 10,000 queued Workloads", "measured"]);
    page.row("CPU at rest, millicores", format!("{:.1}", cpu_at_rest * 1000.0 / REST.as_secs_f64()));
    page.row("CPU seconds for a new manager to list it all", format!("{cpu_to_list:.1}"));
    page.row("seconds for a removal with `keepReferenced`, and 20,000 Deployments", format!("{seconds_to_keep:.1}"));
    page.goals(&[
        ("peak RSS when idle, MiB", idle, AtMost(20.0)),
        ("peak RSS with jobs on 1,000 nodes, MiB", on_1000, AtMost(30.0)),
        ("peak RSS with 5,000 nodes and 10,000 Workloads, MiB", grown, AtMost(64.0)),
        ("the same after a restart, MiB", after_restart, AtMost(64.0)),
        ("the same with `keepReferenced` and 20,000 Deployments, MiB", restarted.peak(), AtMost(79.0)),
        ("CPU for 5,000 nodes over 500: first pull", growth(&small.first_pull, &large.first_pull), AtMost(11.0)),
        ("CPU for 5,000 nodes over 500: removal", growth(&small.removal, &large.removal), AtMost(11.0)),
        ("API writes a node, creating its inventory", large.first_pull.writes_a_node.range().1, AtMost(4.2)),
        ("API writes a node after that", large.removal.writes_a_node.range().1, AtMost(3.2)),
        ("API writes at rest", writes_at_rest.len() as f64, AtMost(0.0)),
    ]);
}
