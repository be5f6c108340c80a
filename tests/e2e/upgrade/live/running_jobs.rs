//! ImageJobs in mid-run. An upgrade may restart their pods, so only what they have done and counted is checked.

use super::{creations, nodes_at_step};
use crate::support::*;

/// A job that has counted its first node, has a worker on its second, and has yet to take its third.
pub struct WorkerJob {
    job: Object,
    gate: Gate,
    image: String,
}

impl WorkerJob {
    pub fn stall() -> Self {
        let gate = Gate::shut();
        let image = gate.sample("upgrade/stalled:1");
        // The first node gets the image without passing the gate.
        let ungated = reference("upgrade/stalled:1");
        complete("head-start", json!({"pull": [ungated], "nodeNames": [node(1)]}));
        ctr(node(1), &["images", "tag", &ungated, &image]);

        let job = start_job("running", json!({"pull": [image], "parallelism": 1}));
        job.until("the second node's turn", |job| {
            job["status"]["succeeded"] == 1 && nodes_at_step(job, "Pull") == [node(2)]
        });
        gate.until_pulls_wait(1);
        Self { job, gate, image }
    }

    pub fn completes(&self) {
        assert_eq!(self.job.get()["status"]["succeeded"], 1);
        self.gate.open();
        assert_each_node_counts_once(&self.job, &self.image, &[1, 2, 3]);
        assert_eq!(creations("pods", &format!("running-{}-", node(1))), 1, "a counted node was taken again");
    }
}

/// A job that waits for the third node's kubelet.
pub struct KubeletJob {
    job: Object,
    gate: Gate,
    image: String,
}

impl KubeletJob {
    pub fn stall() -> Self {
        let gate = Gate::shut();
        let image = gate.sample("upgrade/by-kubelet:1");
        let job = start_job("by-kubelet", json!({"pull": [image], "pullMethod": "Kubelet", "nodeNames": [node(3)]}));
        job.until("the kubelet's turn", |job| nodes_at_step(job, "KubeletPull") == [node(3)]);
        gate.until_pulls_wait(1);
        Self { job, gate, image }
    }

    pub fn completes(&self) {
        assert_eq!(self.job.get()["status"]["phase"], "Running");
        self.gate.open();
        assert_each_node_counts_once(&self.job, &self.image, &[3]);
    }
}

#[track_caller]
fn assert_each_node_counts_once(job: &Object, image: &str, nodes: &[usize]) {
    let (status, all) = (ends(job, "Completed"), nodes.len());
    let counts = ["desired", "succeeded", "failed", "skipped"].map(|count| status[count].clone());
    assert_eq!(counts, [all, all, 0, 0], "{status:#}");
    // A pod that is restarted may find the image that its predecessor pulled.
    let has_landed = |row: &&Value| matches!(row["outcome"].text(), "Pulled" | "Present");
    let rows = status["images"].items().iter().filter(has_landed);
    assert_eq!(rows.map(|row| row["nodes"].as_u64().unwrap()).sum::<u64>(), all as u64, "{status:#}");
    assert_eq!(holders(image), nodes);
}
