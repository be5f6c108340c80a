//! A model of a worker that shares, and of its node's runtime. It keeps the rules of `src/worker/share`.

use stowage::protocol::{Answer, Feed, Lack, LayerState, Pace, Peer, PullProgress, Report, Stage};

use super::manager::Manager;
use super::{Scenario, TICK};

pub const STALL: f64 = 10.0;
const MANAGER_PATIENCE: f64 = 60.0;
const FAILURES: u32 = 3;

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
#[derive(Clone, Debug, Default)]
pub struct Blob {
    pub is_held: bool,
    pub feed: Option<Feed>,
    pub downloaded: f64,
    pub received: f64,
    pub is_corrupt: bool,
    /// Whether any byte has come from another peer than the present one, or from a relay.
    pub is_mixed: bool,
    /// Since when it has expected bytes from a holder, and got none.
    pub silent_since: Option<f64>,
    needs_holder: bool,
}

#[derive(Debug)]
pub struct Worker {
    pub node: usize,
    pub health: Health,
    pub blobs: Vec<Blob>,
    pub starts: f64,
    pub has_exited: bool,
    scenario: Scenario,
    report: Report,
    next_report: f64,
    unanswered_since: Option<f64>,
    failures: u32,
    unpacked: f64,
    is_running: bool,
}

fn digest(position: usize) -> String {
    format!("sha256:{position}")
}

impl Worker {
    pub fn new(scenario: Scenario, pod: String, node: usize, address: Peer, starts: f64) -> Self {
        Self {
            node,
            health: Health::Sound,
            blobs: vec![Blob::default(); scenario.layers],
            starts,
            has_exited: false,
            scenario,
            report: Report::new(pod, address),
            // Its own pull has begun by the time that it has read the manifest.
            next_report: starts + TICK,
            unanswered_since: None,
            failures: 0,
            unpacked: 0.0,
            is_running: false,
        }
    }

    pub fn has_landed(&self) -> bool {
        self.report.stage == Stage::Serving
    }

    /// Where a layer that is not held comes from now.
    pub fn feed(&self, blob: &Blob, clock: f64) -> Option<Feed> {
        let feed = match blob.feed {
            Some(_) if self.failures >= FAILURES || self.has_lost_manager(clock) => Feed::Registry,
            Some(feed) if feed.peer().is_some_and(|peer| self.report.avoids(peer)) => Feed::Wait,
            feed => feed.unwrap_or(Feed::Registry),
        };
        (!blob.is_held && clock >= self.starts).then_some(feed)
    }

    fn has_lost_manager(&self, clock: f64) -> bool {
        self.unanswered_since.is_some_and(|since| clock - since > MANAGER_PATIENCE)
    }

    pub fn avoid(&mut self, peer: Peer) {
        self.failures += u32::from(self.report.unreachable.insert(peer));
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
        self.commit_layers();
        self.unpack(manager);
        let answer = if clock >= self.next_report { self.post(manager, clock) } else { None };
        let may_leave =
            answer.is_some_and(|answer| answer.may_leave) || self.has_landed() && self.has_lost_manager(clock);
        if may_leave || self.health == Health::Dead {
            self.has_exited = true;
            manager.note_exit(&self.report.pod, self.health == Health::Dead, clock);
        }
    }

    fn commit_layers(&mut self) {
        let size = self.scenario.layer_bytes;
        for blob in self.blobs.iter_mut().filter(|blob| !blob.is_held) {
            if blob.downloaded >= size {
                blob.is_held = true;
            } else if blob.received >= size && !blob.is_corrupt {
                (blob.is_held, self.failures) = (true, 0);
            } else if blob.received >= size {
                let to_blame = blob.feed.and_then(Feed::peer).filter(|_| !blob.is_mixed);
                let counts = to_blame.map_or(blob.needs_holder, |peer| self.report.corrupt.insert(peer));
                *blob = Blob { needs_holder: true, feed: Some(Feed::Wait), ..Blob::default() };
                (self.failures, self.next_report) = (self.failures + u32::from(counts), 0.0);
            }
        }
    }

    /// A runtime unpacks layers in order, while later ones still arrive.
    fn unpack(&mut self, manager: &mut Manager) {
        let Scenario { layers, layer_bytes, speeds, .. } = self.scenario;
        let ready = self.blobs.iter().take_while(|blob| blob.is_held).count() as f64 * layer_bytes;
        self.unpacked = ready.min(self.unpacked + speeds.unpacking * TICK);
        if self.unpacked >= layers as f64 * layer_bytes && !self.has_landed() {
            manager.note_record(&self.report.pod);
            (self.report.stage, self.next_report) = (Stage::Serving, 0.0);
        }
    }

    fn post(&mut self, manager: &mut Manager, clock: f64) -> Option<Answer> {
        self.describe(clock);
        let answer = (self.health != Health::Mute).then(|| manager.answer(&self.report, clock)).flatten();
        let Some(answer) = answer else {
            self.unanswered_since.get_or_insert(clock);
            self.next_report = clock + 0.5;
            return None;
        };
        (self.unanswered_since, self.report.has_had_answer) = (None, true);
        self.next_report = clock + answer.next_report_in.as_std().as_secs_f64();
        for (position, blob) in self.blobs.iter_mut().enumerate() {
            let Some(feed) = answer.feeds.get(&digest(position)).copied() else { continue };
            if blob.feed.and_then(Feed::peer) != feed.peer() {
                (blob.is_mixed, blob.silent_since) = (blob.received > 0.0, None);
            }
            blob.feed = Some(feed);
        }
        Some(answer)
    }

    fn describe(&mut self, clock: f64) {
        let size = self.scenario.layer_bytes;
        let pace = if self.blobs.iter().any(|blob| blob.downloaded > 0.0) { Pace::Advancing } else { Pace::Starting };
        let state = |(position, blob): (usize, &Blob)| {
            let bytes = if blob.feed.and_then(Feed::peer).is_some() { blob.received } else { blob.downloaded };
            let percent = (100.0 * bytes / size).ceil() as u8;
            let lack = Lack { feed: blob.feed, percent, pace, needs_holder: blob.needs_holder };
            (digest(position), if blob.is_held { LayerState::Held } else { LayerState::Lacking(lack) })
        };
        self.report.layers = self.blobs.iter().enumerate().filter(|_| self.failures < FAILURES).map(state).collect();
        let progress = PullProgress {
            index: 0,
            seconds: (clock - self.starts) as u32,
            bytes_done: self.blobs.iter().map(|blob| blob.downloaded.max(blob.received)).sum::<f64>() as u64,
            bytes_total: (size * self.blobs.len() as f64) as u64,
        };
        self.report.pulls = Vec::from_iter((progress.seconds >= 5 && !self.has_landed()).then_some(progress));
    }
}
