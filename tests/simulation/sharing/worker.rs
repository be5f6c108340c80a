//! A worker's real scheduler, on a model of its node's runtime.

use std::time::Duration;

use stowage::protocol::{Answer, Layer, Peer, PullProgress, Report, Stage};
use stowage::worker::scheduler::{Observation, Puller, Scheduler, Step};

use super::Scenario;
use super::manager::Manager;

const PAUSE_AFTER_FAILURE: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Sound,
    Dead,
    /// It takes connections, and sends its peers nothing.
    Stalled,
    /// It sends its peers wrong bytes.
    Lying,
    /// It cannot reach the manager.
    Mute,
}

/// One layer on one node.
#[derive(Clone, Copy, Debug)]
pub struct Blob {
    pub step: Step,
    pub bytes: f64,
    pub is_corrupt: bool,
    /// Whether the worker has the download open, and whether it has written all that is in it.
    is_claimed: bool,
    is_own: bool,
    /// The peer that a request is open to, and when the next may be sent.
    request: Option<Peer>,
    next_request: f64,
}

#[derive(Debug)]
pub struct Worker {
    pub node: usize,
    pub health: Health,
    pub blobs: Vec<Blob>,
    pub has_exited: bool,
    starts: f64,
    scenario: Scenario,
    layers: Vec<Layer>,
    scheduler: Scheduler,
    report: Report,
    next_report: f64,
    unpacked: f64,
    is_running: bool,
}

impl Worker {
    pub fn new(scenario: Scenario, pod: String, node: usize, address: Peer, starts: f64) -> Self {
        let layer = |n| Layer { digest: format!("sha256:{n}"), size: scenario.layer_bytes as u64, ..Layer::default() };
        let layers: Vec<_> = (0..scenario.layers).map(layer).collect();
        let mut scheduler = Scheduler::new(Puller::Runtime { can_split: true });
        scheduler.set_layers(0, layers.iter(), Duration::ZERO);
        let blob = Blob {
            step: Step::Wait,
            bytes: 0.0,
            is_corrupt: false,
            is_claimed: false,
            is_own: false,
            request: None,
            next_request: 0.0,
        };
        Self {
            node,
            health: Health::Sound,
            blobs: vec![blob; scenario.layers],
            has_exited: false,
            starts,
            scenario,
            layers,
            scheduler,
            report: Report { serves_partial: true, ..Report::new(pod, address) },
            next_report: starts,
            unpacked: 0.0,
            is_running: false,
        }
    }

    pub fn into_holder(mut self) -> Self {
        for (blob, layer) in self.blobs.iter_mut().zip(&self.layers) {
            blob.bytes = self.scenario.layer_bytes;
            self.scheduler.found(&layer.digest, Duration::ZERO);
        }
        self.report.stage = Stage::Holding;
        self
    }

    pub fn has_landed(&self) -> bool {
        self.report.stage != Stage::Pulling
    }

    fn time(&self, clock: f64) -> Duration {
        Duration::from_secs_f64(clock - self.starts)
    }

    /// The open requests, each with its layer.
    pub fn requests(&self) -> impl Iterator<Item = (usize, Peer)> {
        self.blobs.iter().enumerate().filter_map(|(layer, blob)| Some((layer, blob.request?)))
    }

    pub fn download(&mut self, layer: usize, bytes: f64, clock: f64) {
        let (now, digest, blob) = (self.time(clock), &self.layers[layer].digest, &mut self.blobs[layer]);
        (blob.bytes, blob.is_own) = (bytes, false);
        self.scheduler.observed(digest, Observation { bytes: bytes as u64, ..Observation::default() }, now);
        if bytes >= self.scenario.layer_bytes {
            // The runtime has resumed what a peer began, and starts again if that was wrong.
            if std::mem::take(&mut blob.is_corrupt) {
                blob.bytes = 0.0;
            } else {
                self.scheduler.found(digest, now);
                self.next_report = 0.0;
            }
        }
    }

    pub fn receive(&mut self, layer: usize, bytes: f64, is_corrupt: bool, clock: f64) {
        let (now, digest, blob) = (self.time(clock), &self.layers[layer].digest, &mut self.blobs[layer]);
        (blob.bytes, blob.is_corrupt) = (bytes, blob.is_corrupt || is_corrupt);
        self.scheduler.written(digest, bytes as u64, now);
        if bytes >= self.scenario.layer_bytes {
            (blob.request, blob.is_claimed) = (None, false);
            self.scheduler.set_claimed(digest, false);
            if std::mem::take(&mut blob.is_corrupt) {
                self.scheduler.rejected(digest);
                (blob.bytes, self.next_report) = (0.0, 0.0);
            } else {
                self.scheduler.accepted(digest, now);
            }
        }
    }

    pub fn fail_request(&mut self, layer: usize, peer: Peer, clock: f64) {
        self.scheduler.request_failed(&self.layers[layer].digest, peer, "connection refused");
        (self.blobs[layer].request, self.blobs[layer].next_request) = (None, clock + PAUSE_AFTER_FAILURE);
        self.next_report = 0.0;
    }

    /// Does all but move bytes, for one tick.
    pub fn go_on(&mut self, manager: &mut Manager, clock: f64) {
        if clock < self.starts {
            return;
        }
        if !std::mem::replace(&mut self.is_running, true) {
            manager.note_start(&self.report.pod);
        }
        let now = self.time(clock);
        if self.scheduler.drop_slow_peers(now) {
            self.next_report = 0.0;
        }
        let answer = if clock >= self.next_report { self.post(manager, clock) } else { None };
        self.take_steps(clock);
        self.unpack(manager);
        let may_leave =
            answer.is_some_and(|answer| answer.may_leave) || self.has_landed() && self.scheduler.has_lost_manager(now);
        if may_leave || self.health == Health::Dead {
            self.has_exited = true;
            manager.note_exit(&self.report.pod, self.health == Health::Dead, clock);
        }
    }

    /// As `receiver.rs` does.
    fn take_steps(&mut self, clock: f64) {
        let now = self.time(clock);
        let steps: Vec<_> = self.scheduler.steps(0, now).map(|(_, step)| step).collect();
        for ((step, blob), Layer { digest, .. }) in steps.into_iter().zip(&mut self.blobs).zip(&self.layers) {
            if std::mem::replace(&mut blob.step, step) != step {
                (blob.request, blob.next_request) = (None, 0.0);
            }
            let claims = matches!(step, Step::Claim | Step::Receive(_));
            if std::mem::replace(&mut blob.is_claimed, claims) != claims {
                blob.is_own = false;
                self.scheduler.set_claimed(digest, claims);
            }
            if let (Step::Receive(peer), None, true) = (step, blob.request, clock >= blob.next_request) {
                if !std::mem::replace(&mut blob.is_own, true) {
                    (blob.bytes, blob.is_corrupt) = (0.0, false);
                }
                blob.request = Some(peer);
                self.scheduler.requesting(digest, peer, blob.bytes as u64, now);
            }
        }
    }

    /// Layers are unpacked in order, while later ones still arrive.
    fn unpack(&mut self, manager: &mut Manager) {
        let Scenario { layers, layer_bytes, speeds, tick, .. } = self.scenario;
        let ready = self.blobs.iter().take_while(|blob| blob.step == Step::Done).count() as f64 * layer_bytes;
        self.unpacked = ready.min(self.unpacked + speeds.unpacking * tick);
        if self.unpacked >= layers as f64 * layer_bytes && !self.has_landed() {
            manager.note_record(&self.report.pod);
            (self.report.stage, self.next_report) = (Stage::Serving, 0.0);
        }
    }

    fn post(&mut self, manager: &mut Manager, clock: f64) -> Option<Answer> {
        let now = self.time(clock);
        self.scheduler.describe(&mut self.report, now);
        let progress = PullProgress {
            index: 0,
            seconds: now.as_secs() as u32,
            bytes_done: self.blobs.iter().map(|blob| blob.bytes).sum::<f64>() as u64,
            bytes_total: (self.scenario.layer_bytes * self.blobs.len() as f64) as u64,
        };
        self.report.pulls = Vec::from_iter((progress.seconds >= 5 && !self.has_landed()).then_some(progress));
        let answer = (self.health != Health::Mute).then(|| manager.answer(&self.report, clock)).flatten();
        match &answer {
            Some(answer) => self.scheduler.answered(&answer.feeds, now),
            None => self.scheduler.unanswered("no route".to_owned(), now),
        }
        self.next_report = clock + answer.as_ref().map_or(0.25, |it| it.next_report_in.as_std().as_secs_f64());
        answer
    }
}
