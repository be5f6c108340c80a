//! A team's ImagePull, and what it promises.

use serde_json::json;
use stowage::api::{ImageJob, ImagePull, ImagePullStatus, Reason, RequesterKind};
use stowage::nodes::Node;

use crate::kueue::TEAM;
use crate::nodes::{APPS, MISSING};
use crate::sim::{Sim, decode};

const NAME: &str = "pull";

pub fn key() -> String {
    format!("{TEAM}/{NAME}")
}

impl Sim {
    pub fn create_image_pull(&mut self) {
        let mut spec = json!({
            "images": [if self.one_in(4) { MISSING } else { self.pick(&APPS) }],
            "nodeSelector": self.one_in(3).then(|| json!({"pool": "x"})),
            "nodeLimit": self.one_in(3).then_some(1),
            "successPercent": self.pick(&[0, 90, 100]),
            "nodeTimeout": if self.is_gentle { "30m" } else { "20s" },
        });
        stowage::api::strip_nulls(&mut spec);
        self.trace(format_args!("  {spec}"));
        let pull: ImagePull = self.admit(decode(&json!({"metadata": {"name": NAME, "namespace": TEAM}, "spec": spec})));
        self.pulls.save(pull);
    }

    pub fn set_pulled_image(&mut self, image: &str) {
        self.pulls.edit(&key(), |pull| {
            pull.spec.images = vec![image.parse().unwrap()];
            pull.metadata.generation += 1;
        });
    }

    /// A typo would be tried for ever.
    pub fn correct_typo(&mut self) {
        if self.pulls.truth.values().any(|pull| pull.spec.images[0].as_str() == MISSING) {
            self.set_pulled_image(APPS[0]);
        }
    }

    pub fn check_pull_status(&mut self, pull: &ImagePull, new: &ImagePullStatus) {
        let image = pull.spec.images[0].as_str();
        let ready = new.conditions.get("Ready").unwrap();
        let was_bad = pull.status.progress.work == new.progress.work
            && pull.status.conditions.get("Stalled").is_some_and(|it| it.because(Reason::ImageNotFound));
        assert!(
            !was_bad || new.conditions.is_true("Stalled"),
            "no wrong Ready: a typo is forgotten: {}",
            ready.message
        );
        if ready.because(Reason::NodesReady) {
            let has_had = self.machines.values().any(|machine| machine.has_had.contains(image));
            assert!(has_had, "no wrong Ready: no node has had {image}: {}", ready.message);
            self.count("ImagePulls that were Ready");
            if !new.progress.cold.is_empty() {
                self.count("nodes left cold");
            }
        }
        if was_bad && new.desired == 0 {
            self.count("typos that outlived their nodes");
        }
        if new.failures.iter().any(|problem| problem.reason == Reason::TagMoved) {
            self.count("moved tags noticed");
        }
    }

    pub fn check_pull_job(&mut self, job: &ImageJob) {
        let Some(pull) =
            self.pulls.truth.get(&key()).filter(|_| job.request().unwrap().kind == RequesterKind::ImagePull)
        else {
            return;
        };
        let spec = job.spec.as_ref().unwrap();
        let has_typo = |node: &String| {
            pull.status.failures.iter().any(|it| it.node == *node && it.reason == Reason::ImageNotFound)
        };
        // The job may be for an earlier generation, or be served late.
        let is_retry = spec.pulling.pull[0].as_str() == MISSING && spec.nodes.node_names.iter().all(has_typo);
        if is_retry && self.is_gentle && !self.ledger.may_run_twice {
            assert_eq!(spec.nodes.node_names.len(), 1, "no idle node is kept alive: {}", job.metadata.name);
            self.count("typos tried on one node");
        }
    }

    pub fn check_pull_at_end(&self) {
        let Some(ImagePull { spec, status, .. }) = self.pulls.truth.get(&key()).map(|pull| &**pull) else { return };
        let image = spec.images[0].as_str();
        let in_pool = |node: &&Node| spec.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value));
        let nodes = self.nodes.truth.values().map(|node| &**node);
        let matching: Vec<_> = nodes.filter(in_pool).filter(|node| node.taints.is_empty()).collect();
        let usable = matching.iter().filter(|node| node.ready && !node.cordoned).count();
        let desired = usable.min(spec.node_limit.unwrap_or(u32::MAX) as usize) as u64;
        assert_eq!((status.desired, status.ready), (desired, desired), "everything ends: the ImagePull has {status:?}");

        let ready = status.conditions.get("Ready").unwrap();
        let holders = self.nodes.truth.values().filter(|node| status.progress.ready.contains(&node.uid));
        let holders: Vec<_> = holders.map(|node| &self.machines[&*node.name]).collect();
        let is_true = match ready.reason.as_str() {
            "NodesReady" => !holders.is_empty() && holders.iter().all(|machine| machine.has_had.contains(image)),
            "NoNodes" => matching.is_empty(),
            "WaitingForNodes" => usable == 0 && !matching.is_empty(),
            _ => false,
        };
        assert!(is_true, "no wrong Ready: in the end the ImagePull says {}: {}", ready.reason, ready.message);
        // A node that something else has pulled the tag to may have any digest.
        let undisturbed = holders.iter().filter(|machine| !machine.has_lost_an_image && self.cast.len() == 1);
        let mut versions: Vec<_> = undisturbed.filter_map(|machine| machine.images.get(image)).collect();
        versions.dedup();
        assert!(versions.len() <= 1 || status.progress.outage.is_some(), "one digest: the nodes have {versions:?}");
    }
}
