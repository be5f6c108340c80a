//! The layers of an image that kubelets pull. One node's kubelet finds them out, and the other nodes wait for that.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::api::Duration;
use crate::protocol::{KubeletState, Layer, Peer, Report, Resolution};

/// One node's failure may be its own. After a second, the image is likely to fail everywhere.
const TRIES: usize = 2;
/// How long the first node waits for the others to report, since one of them may be downloading the image already.
const PATIENCE: Duration = Duration::seconds(2);
/// A node whose kubelet is busy waits longer, so that one which is not goes first.
const PATIENCE_IF_BUSY: Duration = Duration::seconds(4);

const OFFER_TIMEOUT: Duration = Duration::seconds(5);

/// One of a job's images, on one platform.
#[derive(Debug, Default)]
pub struct Resolver {
    /// They outlast the workers, since a node that lacks little needs to know no more.
    layers: Option<Vec<Layer>>,
    /// The worker whose node is downloading them, until it offers them or this time has come. A node that learned of
    /// them sooner would find no supply, and download them too.
    offer_due: Option<(Peer, Timestamp)>,
    suggestion: Option<Vec<Layer>>,
    first_asked: Option<Timestamp>,
    /// The workers whose kubelets are expected to show the layers.
    resolving: BTreeSet<Peer>,
    tries: usize,
}

/// The job's nodes that are fetching now.
#[derive(Clone, Copy)]
pub struct Company {
    pub nodes: usize,
    pub have_all_reported: bool,
    /// A holder's worker or one of the team's own pods is about to show the layers, so no helper has to.
    pub awaits_layers: bool,
}

impl Resolver {
    /// The registry has given these layers to the job's requester. `downloader` is the worker that is to offer them.
    pub fn confirm(&mut self, layers: &[Layer], downloader: Option<Peer>, now: Timestamp) {
        if self.layers.as_deref() != Some(layers) {
            self.layers = Some(layers.to_vec());
            self.offer_due = downloader.map(|peer| (peer, OFFER_TIMEOUT.after(now)));
        }
    }

    /// A holder has these layers for the name, and the requester may have them. If the name is a tag, that may have
    /// moved since, so one kubelet still goes first.
    pub fn suggest(&mut self, layers: &[Layer], can_move: bool) {
        if can_move { &mut self.suggestion } else { &mut self.layers }.get_or_insert_with(|| layers.to_vec());
    }

    /// The registry has failed a node, which now copies the image. No other has to wait for a second opinion.
    pub fn stop_taking_turns(&mut self) {
        self.tries = TRIES + 1;
    }

    pub fn suggestion(&self) -> Option<Vec<Layer>> {
        self.suggestion.clone().filter(|_| self.layers.is_none())
    }

    pub fn answer(&mut self, report: &Report, state: &KubeletState, company: Company, now: Timestamp) -> Resolution {
        let peer = report.address;
        match state {
            KubeletState::Waiting if self.layers.is_none() => self.consider(report, company, now),
            KubeletState::Pulling => drop(self.resolving.insert(peer)),
            _ => self.remove(peer),
        }
        let is_offered = |layer: &Layer| report.layers.iter().any(|offered| offered.digest == layer.digest);
        let has_offered = self.layers.iter().flatten().any(is_offered);
        self.offer_due.take_if(|(downloader, due)| now >= *due || *downloader == peer && has_offered);
        match &self.layers {
            Some(_) if self.offer_due.is_some_and(|(downloader, _)| downloader != peer) => Resolution::Wait,
            Some(layers) => Resolution::Layers(layers.clone()),
            None if self.resolving.contains(&peer) || self.tries > TRIES => Resolution::ByKubelet,
            None => Resolution::Wait,
        }
    }

    fn consider(&mut self, report: &Report, company: Company, now: Timestamp) {
        let first_asked = *self.first_asked.get_or_insert(now);
        let is_due = match report.is_kubelet_busy {
            _ if company.awaits_layers => false,
            _ if company.nodes <= 1 => true,
            true => now >= PATIENCE_IF_BUSY.after(first_asked),
            false => company.have_all_reported || now >= PATIENCE.after(first_asked),
        };
        if is_due && self.resolving.is_empty() {
            self.resolving.insert(report.address);
            self.tries += 1;
        }
    }

    pub fn remove(&mut self, peer: Peer) {
        self.resolving.remove(&peer);
    }
}
