//! Shares scans among a job's nodes: the first node to offer an image scans it, and the others wait. Pure.

use std::collections::BTreeMap;

use super::results::{Next, NodeResult, Results};
use crate::api::{
    Finding, ImageJobSpec, ImageJobStatus, NodeTask, OnUnscannable, Reason, Scan, ScanEntry, ScanState, Scanner, Step,
    short_id, text,
};
use crate::protocol::{Fault, Record, Scanned, Verdict};
use crate::settings::Settings;

/// Keeps the status well below the size of an object. Images beyond it stay, as `Unscanned`.
const MAX_SCANS: usize = 5000;
const MAX_FINDINGS: usize = 100;

/// The state of an image that this task's node is to scan.
pub fn claim_of(task: &NodeTask) -> ScanState {
    ScanState::Claimed(text::digest(&[&task.node], 12))
}

/// What the scanner said of this node's candidates.
pub fn verdicts(status: &ImageJobStatus, task: &NodeTask, scan: &Scan) -> BTreeMap<String, Verdict> {
    let verdict = |entry: &ScanEntry| {
        let finding = status.findings.iter().find(|finding| short_id(&finding.id) == entry.id);
        let why = |otherwise: &str| finding.map_or(otherwise, |finding| &finding.message).to_owned();
        match (&entry.state, scan.on_unscannable) {
            (ScanState::Clean, _) => Some(Verdict::Clean),
            (ScanState::Condemned, _) => Some(Verdict::Condemned(why("the scanner condemned it"))),
            (ScanState::Unscannable, OnUnscannable::Remove) => Some(Verdict::Condemned(why("it cannot be scanned"))),
            (ScanState::Unscannable, OnUnscannable::Keep) => Some(Verdict::Unscannable(why("it cannot be scanned"))),
            (ScanState::Open | ScanState::Claimed(_), _) => None,
        }
    };
    let entries = status.progress.iter().flat_map(|progress| task.candidates.pick(&progress.scans));
    entries.filter_map(|(_, entry)| Some((entry.id.clone(), verdict(entry)?))).collect()
}

/// Decides what follows the `Survey`, `AwaitScans` and `Scan` steps of one task.
pub struct ScanSteps<'a> {
    pub spec: &'a ImageJobSpec,
    pub settings: &'a Settings,
    pub results: &'a mut Results,
    pub task: &'a mut NodeTask,
}

impl ScanSteps<'_> {
    fn scanner(&self) -> Option<Scanner> {
        self.spec.removal.scan.as_ref().map(|scan| scan.scanner)
    }

    /// What a task with no pod does in place of starting one, if anything.
    pub fn before_pod(&mut self) -> Option<Next> {
        match (self.task.step, self.results.progress.scanner_fault.clone()) {
            (Step::Survey | Step::AwaitScans | Step::Scan, Some(fault)) => Some(self.fail_scanner(&fault)),
            (Step::Scan, _) if self.scanner() == Some(Scanner::Custom) && self.settings.scanning.custom.is_none() => {
                Some(self.fail_scanner(
                    "no custom scanner is set: name its image in components.scanner.image of the Eraser configuration",
                ))
            }
            (Step::AwaitScans, _) => Some(self.await_scans()),
            _ => None,
        }
    }

    fn await_scans(&mut self) -> Next {
        let scans = &mut self.results.progress.scans;
        let open: Vec<_> = self
            .task
            .candidates
            .pick(scans)
            .filter(|(_, entry)| entry.state == ScanState::Open)
            .map(|(at, _)| at)
            .collect();
        if !open.is_empty() {
            open.into_iter().for_each(|at| scans[at].state = claim_of(self.task));
            return Next::Step(Step::Scan);
        }
        let is_claimed = |entry: &ScanEntry| matches!(entry.state, ScanState::Claimed(_));
        // One real verdict shows that the scanner works, and so that a failure lies with the image.
        let is_proven = self.task.candidates.is_empty()
            || scans.iter().any(|entry| matches!(entry.state, ScanState::Clean | ScanState::Condemned));
        if self.task.candidates.pick(scans).any(|(_, entry)| is_claimed(entry))
            || !is_proven && scans.iter().any(is_claimed)
        {
            Next::Wait
        } else if is_proven {
            self.begin_removal()
        } else {
            let example = self
                .results
                .status
                .findings
                .first()
                .map_or(String::new(), |first| format!("; {}: {}", first.image, first.message));
            self.fail_scanner(&format!("every scan failed{example}"))
        }
    }

    pub fn after_worker(&mut self, record: &Record) -> Next {
        for id in &record.candidates {
            let index = self.entry(id, None);
            self.task.candidates.extend(index);
        }
        for scanned in &record.scanned {
            let state = self.note_finding(scanned);
            let id = short_id(&scanned.id);
            if self.scanner() == Some(Scanner::Custom) {
                let index = self.entry(id, Some(state));
                self.task.candidates.extend(index);
            } else if let Some(entry) = self
                .results
                .progress
                .scans
                .iter_mut()
                .find(|entry| entry.id == id && entry.state == claim_of(self.task))
            {
                entry.state = state;
            }
        }
        // A custom scanner pushes its own count of what it condemned.
        if self.scanner() == Some(Scanner::Custom) {
            return Next::Step(Step::Remove);
        }
        // What the node claimed and did not scan has left it, or cannot be read there. Another node may scan it.
        let claim = claim_of(self.task);
        self.task
            .candidates
            .retain(|at| self.results.progress.scans.get(*at).is_some_and(|entry| entry.state != claim));
        self.release_claims();
        if let Some(fault) = record.summary.warning.as_ref().filter(|fault| fault.reason == Reason::CannotScan) {
            // One damaged image must not keep a node from being cleaned, so the node fails only if nothing is left.
            if self.task.candidates.is_empty() {
                self.results.note_failure(&self.task.node, "", fault);
                return Next::Finish(NodeResult::Failed);
            }
            self.results.note_warning(&self.task.node, "", fault);
        }
        Next::Step(Step::AwaitScans)
    }

    fn begin_removal(&mut self) -> Next {
        let condemned = self
            .task
            .candidates
            .pick(&self.results.progress.scans)
            .filter(|(_, entry)| entry.state == ScanState::Condemned);
        self.results.metrics.condemned.push((self.task.node.clone(), condemned.count() as u64));
        Next::Step(Step::Remove)
    }

    /// Finds or adds an image. A custom scanner's verdict holds for one node, so each verdict has an entry of its own.
    fn entry(&mut self, id: &str, state: Option<ScanState>) -> Option<usize> {
        let scans = &mut self.results.progress.scans;
        scans
            .iter()
            .position(|entry| entry.id == id && state.as_ref().is_none_or(|state| *state == entry.state))
            .or_else(|| {
                (scans.len() < MAX_SCANS).then(|| {
                    scans.push(ScanEntry { id: text::clip(id, 32), state: state.unwrap_or(ScanState::Open) });
                    scans.len() - 1
                })
            })
    }

    fn note_finding(&mut self, Scanned { id, image, verdict }: &Scanned) -> ScanState {
        let (state, message) = match verdict {
            Verdict::Clean => return ScanState::Clean,
            Verdict::Condemned(found) => (ScanState::Condemned, found.clone()),
            Verdict::Unscannable(error) => (ScanState::Unscannable, format!("it cannot be scanned: {error}")),
        };
        let findings = &mut self.results.status.findings;
        if findings.len() < MAX_FINDINGS && findings.iter().all(|finding| finding.id != *id) {
            findings.push(Finding {
                image: text::clip(image, 600),
                id: text::clip(id, 80),
                message: text::clip(&message, 400),
            });
        }
        state
    }

    pub fn release_claims(&mut self) {
        if self.task.step == Step::Scan {
            let claim = claim_of(self.task);
            self.results
                .progress
                .scans
                .iter_mut()
                .filter(|entry| entry.state == claim)
                .for_each(|entry| entry.state = ScanState::Open);
        }
    }

    /// No other node tries after this, and the job fails whatever its `successPercent`.
    pub fn fail_scanner(&mut self, message: &str) -> Next {
        let fault = Fault::new(Reason::ScannerFailed, message);
        self.results.note_failure(&self.task.node, "", &fault);
        self.results.progress.scanner_fault.get_or_insert(fault.message);
        Next::Finish(NodeResult::Failed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::super::names::pod_name;
    use super::super::plan::plan;
    use super::super::view::{PodReports, View};
    use super::*;
    use crate::api::{ImageJob, Phase};
    use crate::pods::WORKER;
    use crate::testing::{at, exited, from_json, hash, node, nodes, pod_of, seeded};

    #[derive(Default)]
    struct Run {
        status: ImageJobStatus,
        scanned: Vec<u8>,
        /// By node and image.
        to_remove: Vec<(usize, u8)>,
    }

    /// Images below 3 are vulnerable, and those from 6 on cannot be read.
    fn scan(image: u8) -> Scanned {
        let verdict = match image {
            0..3 => Verdict::Condemned("CVE".into()),
            3..6 => Verdict::Clean,
            _ => Verdict::Unscannable("bad archive".into()),
        };
        Scanned { id: hash(image), image: image.to_string(), verdict }
    }

    /// What goes wrong when a node scans.
    #[derive(Clone, Copy, PartialEq)]
    enum Mishap {
        NodeGoes(usize),
        LayersDiscarded(usize),
    }

    /// Runs a job on nodes that hold these images. `turns` picks the pod that ends next.
    fn run(held: &[Vec<u8>], turns: &[usize], mishap: Option<Mishap>) -> Run {
        let scan_spec = Scan { on_unscannable: OnUnscannable::Remove, ..Scan::default() };
        let mut job: ImageJob = from_json(json!({"metadata": {}, "spec": {"remove": ["*"], "scan": scan_spec}}));
        let mut all = nodes((0..held.len()).map(|number| node(&number.to_string(), &[])));
        let (mut pods, mut reports, mut run) = (BTreeMap::new(), PodReports::default(), Run::default());
        for turn in turns.iter().cycle().take(200) {
            let (refusals, settings) = (&Default::default(), &Default::default());
            let out = plan(
                &View {
                    job: &job,
                    jobs: &Default::default(),
                    nodes: &all,
                    pods: pods.iter().map(|(name, pod): (&String, _)| (name.as_str(), pod)).collect(),
                    reports: &reports,
                    limit_ranges: &Default::default(),
                    refusals,
                    all_pods: &Default::default(),
                    inventories: &Default::default(),
                    references_warning: None,
                    settings,
                },
                &mut Default::default(),
                at(0),
            );
            run.status = out.plan.status.unwrap_or(run.status);
            job.status = Some(run.status.clone());
            let Some(task) = out.starts.get(turn % out.starts.len().max(1)) else { continue };
            let (number, mut record) = (task.node.parse::<usize>().unwrap(), Record::default());
            let (images, id) = (held[number].iter().copied(), |image: &u8| short_id(&hash(*image)).to_owned());
            let entries = &run.status.progress.as_ref().unwrap().scans;
            match task.step {
                Step::Survey => record.candidates = held[number].iter().map(id).collect(),
                Step::Scan if mishap == Some(Mishap::LayersDiscarded(number)) => {
                    record.summary.warning = Some(Fault::new(Reason::CannotScan, "no layers"));
                }
                Step::Scan if mishap == Some(Mishap::NodeGoes(number)) => {
                    all.remove(&task.node);
                    continue;
                }
                Step::Scan => {
                    let claimed =
                        images.filter(|it| entries.contains(&ScanEntry { id: id(it), state: claim_of(task) }));
                    record.scanned = claimed.inspect(|image| run.scanned.push(*image)).map(scan).collect();
                }
                _ => {
                    let verdicts = verdicts(&run.status, task, &scan_spec);
                    let to_remove =
                        images.filter(|image| matches!(verdicts.get(&id(image)), Some(Verdict::Condemned(_))));
                    run.to_remove.extend(to_remove.map(|image| (number, image)));
                }
            }
            let mut pod = pod_of([(WORKER, exited(0, &record.summary.to_message()))]);
            pod.metadata.name = pod_name(&job, task);
            reports.records.insert(pod.metadata.name.clone(), Some(record));
            pods.insert(pod.metadata.name.clone(), pod);
        }
        run.scanned.sort_unstable();
        run.to_remove.sort_unstable();
        run
    }

    #[test]
    fn when_every_scan_fails_nothing_is_condemned() {
        let Run { status, to_remove, .. } = run(&[vec![6, 7], vec![7]], &[0], None);
        assert_eq!((status.phase, status.failed, to_remove), (Phase::Failed, 2, vec![]));
        assert_eq!(status.failures[0].message, "every scan failed; 6: it cannot be scanned: bad archive");
    }

    #[test]
    fn another_node_scans_what_a_lost_node_had_claimed() {
        let Run { status, scanned, to_remove } = run(&[vec![0, 1], vec![1, 3]], &[0], Some(Mishap::NodeGoes(0)));
        assert_eq!((status.phase, status.skipped), (Phase::Completed, 1));
        assert_eq!((scanned, to_remove), (vec![1, 3], vec![(1, 1)]));
    }

    #[test]
    fn a_node_without_layers_fails_alone_and_another_scans_its_images() {
        let Run { status, scanned, to_remove } =
            run(&[vec![0, 3, 4], vec![0, 3]], &[0], Some(Mishap::LayersDiscarded(0)));
        assert_eq!((status.succeeded, status.failed, status.failures[0].reason), (1, 1, Reason::CannotScan));
        assert_eq!((scanned, to_remove), (vec![0, 3], vec![(1, 0)]));
    }

    #[test]
    fn a_node_that_cannot_read_one_image_still_removes_what_others_condemned() {
        let Run { status, to_remove, .. } = run(&[vec![0], vec![0, 1]], &[0], Some(Mishap::LayersDiscarded(1)));
        assert_eq!((status.phase, status.warnings[0].reason), (Phase::Completed, Reason::CannotScan));
        assert_eq!(to_remove, [(0, 0), (1, 0)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

        #[test]
        fn in_any_order_a_node_without_layers_gets_no_clean_image_removed(
            held in prop::collection::vec(prop::collection::btree_set(0..6u8, 1..5), 1..5),
            turns in prop::collection::vec(0..5usize, 1..12),
        ) {
            let held: Vec<_> = held.into_iter().map(Vec::from_iter).collect();
            let Run { status, to_remove, .. } = run(&held, &turns, Some(Mishap::LayersDiscarded(0)));
            let elsewhere = held.iter().enumerate().skip(1).flat_map(|(node, all)| all.iter().map(move |it| (node, *it)));
            prop_assert!(status.phase != Phase::Running && status.failed <= 1);
            prop_assert!(to_remove.iter().all(|(_, image)| *image < 3));
            prop_assert!(elsewhere.filter(|(_, image)| *image < 3).all(|it| to_remove.contains(&it)));
        }

        #[test]
        fn in_any_order_each_image_is_scanned_once_and_its_verdict_reaches_every_node(
            held in prop::collection::vec(prop::collection::btree_set(0..8u8, 0..5), 1..5),
            turns in prop::collection::vec(0..5usize, 1..12),
        ) {
            // One image that can be read, on every node, shows that the scanner works.
            let held: Vec<Vec<_>> = held.into_iter().map(|images| (&images | &[3].into()).into_iter().collect()).collect();
            let Run { status, scanned, to_remove } = run(&held, &turns, None);
            let distinct: std::collections::BTreeSet<_> = held.concat().into_iter().collect();
            let each = held.iter().enumerate().flat_map(|(node, images)| images.iter().map(move |image| (node, *image)));
            prop_assert_eq!((status.phase, scanned), (Phase::Completed, Vec::from_iter(distinct)));
            prop_assert_eq!(to_remove, each.filter(|(_, image)| !(3..6).contains(image)).collect::<Vec<_>>());
        }
    }
}
