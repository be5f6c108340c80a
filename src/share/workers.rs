//! One job's running workers: answers their reports, and keeps what the job's reconcile needs of them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::kubelet::KubeletTurns;
use super::tracker::Tracker;
use crate::api::{Duration, ImageIndexes, ImageJobStatus, ImageState, NodeTask, Step, whole_seconds};
use crate::nodes::Node;
use crate::protocol::{Answer, PROGRESS_AFTER, Peer, PullProgress, Report, Stage, Turn};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// The pause between a worker's reports grows with the number of workers, which bounds the manager's work.
const PAUSE_PER_WORKER: u64 = 4;
const SHORTEST_PAUSE: Duration = Duration::milliseconds(200);
const LONGEST_PAUSE: Duration = Duration::seconds(4);
/// For a worker that reports only its progress.
const PROGRESS_PAUSE: Duration = Duration::seconds(2);
/// A worker is taken for dead after three pauses and this.
const SILENCE: Duration = Duration::seconds(4);

/// What the manager knows of the worker that sent a report.
pub struct Reporter<'a> {
    pub pod_uid: &'a str,
    pub node: &'a str,
    pub zone: &'a str,
    /// Its node's task, unless the node has been counted.
    pub task: Option<&'a NodeTask>,
    /// Whether any other node of the job has yet to finish its pulls.
    pub are_others_to_come: bool,
}

impl<'a> Reporter<'a> {
    /// `None` unless the job is running.
    pub fn new(pod_uid: &'a str, node: &'a Node, status: &'a ImageJobStatus) -> Option<Self> {
        let tasks = &status.progress.as_ref()?.tasks;
        let is_other_pull = |task: &NodeTask| task.node != node.name && task.step.is_pulling();
        Some(Self {
            pod_uid,
            node: &node.name,
            zone: node.labels.get(ZONE_LABEL).unwrap_or_default(),
            task: tasks.iter().find(|task| task.node == node.name),
            are_others_to_come: status.untaken(tasks.len()) > 0 || tasks.iter().any(is_other_pull),
        })
    }
}

/// A pull that a worker has reported.
#[derive(Clone, Debug, PartialEq)]
pub struct RunningPull {
    pub node: String,
    pub began: Timestamp,
    pub progress: PullProgress,
}

/// The workers of one job that have reported lately.
#[derive(Debug, Default)]
pub struct JobWorkers {
    workers: BTreeMap<Peer, Worker>,
    tracker: Tracker,
    kubelet: KubeletTurns,
    /// By node. A task that has gone on no longer shows what the kubelet pulled.
    kubelet_pulled: BTreeMap<String, ImageIndexes>,
    /// The UIDs of pods that are to exit, because their logs cannot be read.
    dismissed: BTreeSet<String>,
    has_answered: bool,
    /// Until then, workers that an earlier manager connected may have yet to report.
    recovers_until: Timestamp,
    next_sweep: Timestamp,
    next_progress: Timestamp,
    has_news: bool,
}

#[derive(Debug)]
struct Worker {
    pod_uid: String,
    node: String,
    expires: Timestamp,
    pulls: Vec<RunningPull>,
    stage: Stage,
    /// Whether all that it does is to wait for another node's kubelet.
    is_waiting: bool,
}

impl JobWorkers {
    pub fn answer(&mut self, report: &Report, reporter: &Reporter<'_>, now: Timestamp) -> Answer {
        let peer = report.address;
        if now >= self.next_sweep {
            self.next_sweep = SHORTEST_PAUSE.after(now);
            self.retain(|worker| now <= worker.expires);
        }
        // A new pod may have been given the address of one that has ended.
        if self.workers.get(&peer).is_some_and(|worker| worker.pod_uid != reporter.pod_uid) {
            self.remove(peer);
        }
        if report.has_had_answer && !self.has_answered {
            self.recovers_until = SILENCE.after(LONGEST_PAUSE.after(now));
        }
        self.has_answered = true;
        self.tracker.is_recovering = now < self.recovers_until;
        reporter.task.into_iter().for_each(|task| self.note_task(task));

        let feeds = self.tracker.assign(report, reporter.zone);
        let turns = self.kubelet.assign(report, |other| self.tracker.is_sound(other));
        let is_needed = match report.stage {
            Stage::Pulling => true,
            _ if self.dismissed.contains(reporter.pod_uid) => false,
            Stage::BesideHelper => true,
            Stage::Serving => self.tracker.keep(peer, reporter.are_others_to_come),
        };
        let next_report_in = self.pause_for(report);
        if is_needed {
            let is_waiting =
                report.layers.is_empty() && !turns.is_empty() && turns.values().all(|turn| *turn == Turn::Wait);
            self.note(report, reporter, is_waiting, next_report_in, now);
        } else {
            self.remove(peer);
        }
        Answer {
            feeds,
            turns,
            kubelet_pulled: self.kubelet_pulled.get(reporter.node).cloned().unwrap_or_default(),
            has_kubelet_ended: reporter.task.is_none_or(|task| !matches!(task.step, Step::Pull | Step::KubeletPull)),
            may_leave: !is_needed,
            next_report_in,
        }
    }

    fn pause_for(&self, report: &Report) -> Duration {
        let is_sharing = !report.layers.is_empty() || !report.kubelet_images.is_empty();
        let shortest = if is_sharing || report.stage != Stage::Pulling { SHORTEST_PAUSE } else { PROGRESS_PAUSE };
        Duration::milliseconds(PAUSE_PER_WORKER * self.workers.len() as u64).clamp(shortest, LONGEST_PAUSE)
    }

    fn note(&mut self, report: &Report, reporter: &Reporter<'_>, is_waiting: bool, pause: Duration, now: Timestamp) {
        let old = self.workers.remove(&report.address);
        let running = |progress: &PullProgress| {
            let known = old.iter().flat_map(|old| &old.pulls).find(|pull| pull.progress.index == progress.index);
            let began = whole_seconds(Duration::seconds(progress.seconds.into()).before(now));
            RunningPull {
                node: reporter.node.to_owned(),
                began: known.map_or(began, |it| it.began),
                progress: *progress,
            }
        };
        let worker = Worker {
            pod_uid: reporter.pod_uid.to_owned(),
            node: reporter.node.to_owned(),
            expires: SILENCE.after(pause.after(pause.after(pause.after(now)))),
            pulls: report.pulls.iter().map(running).collect(),
            stage: report.stage,
            is_waiting,
        };
        self.has_news |= is_waiting != old.as_ref().is_some_and(|old| old.is_waiting);
        self.has_news |= report.stage != old.map_or(Stage::Pulling, |old| old.stage);
        if !worker.pulls.is_empty() && now >= self.next_progress {
            (self.has_news, self.next_progress) = (true, PROGRESS_AFTER.after(now));
        }
        self.workers.insert(report.address, worker);
    }

    /// Whether the job should be reconciled for what has been reported since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Notes which images a task's helper pods have reported as pulled.
    pub fn note_task(&mut self, task: &NodeTask) {
        if task.companion.is_some() && matches!(task.step, Step::KubeletPull | Step::Measure) {
            self.kubelet_pulled.insert(task.node.clone(), task.images.positions(ImageState::is_on_node));
        }
    }

    /// Forgets the workers whose pods have ended, sooner than their silence would show it.
    pub fn retain_pods(&mut self, is_running: impl Fn(&str) -> bool) {
        self.retain(|worker| is_running(&worker.pod_uid));
        self.dismissed.retain(|uid| is_running(uid));
    }

    /// Has a worker exit when it next reports, so that its termination message tells its result.
    pub fn dismiss(&mut self, pod_uid: &str) {
        self.dismissed.insert(pod_uid.to_owned());
    }

    /// The UIDs of the pods that have done their pulls, and run on.
    pub fn landed(&self) -> BTreeSet<String> {
        self.workers.values().filter(|it| it.stage != Stage::Pulling).map(|it| it.pod_uid.clone()).collect()
    }

    /// The UIDs of the pods that only wait for another node's kubelet.
    pub fn waiting(&self) -> BTreeSet<String> {
        self.workers.values().filter(|it| it.is_waiting).map(|it| it.pod_uid.clone()).collect()
    }

    pub fn pulls(&self) -> Vec<RunningPull> {
        self.workers.values().flat_map(|worker| worker.pulls.iter().cloned()).collect()
    }

    fn retain(&mut self, is_alive: impl Fn(&Worker) -> bool) {
        let dead: Vec<_> = self.workers.iter().filter(|(_, worker)| !is_alive(worker)).map(|(peer, _)| *peer).collect();
        dead.into_iter().for_each(|peer| self.remove(peer));
    }

    fn remove(&mut self, peer: Peer) {
        if let Some(worker) = self.workers.remove(&peer).filter(|worker| worker.stage == Stage::Serving) {
            self.kubelet_pulled.remove(&worker.node);
        }
        self.tracker.remove(peer);
        self.kubelet.remove(peer);
    }
}
