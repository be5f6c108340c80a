//! Whose kubelet pulls an image first. A kubelet's pull cannot be stopped, so the other nodes wait before they start.

use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::{KubeletState, OfferedLayer, Pace, Peer, Report, Turn};

/// One node's failure may be its own. After a second, the image is likely to fail everywhere.
const FAILURES: usize = 2;

/// The images of one job that kubelets pull, by position in its list.
#[derive(Debug, Default)]
pub struct KubeletTurns(BTreeMap<usize, Image>);

#[derive(Debug, Default)]
struct Image {
    /// The workers whose kubelets are pulling it.
    pulling: BTreeMap<Peer, Pace>,
    /// The workers whose kubelets have pulled it.
    pulled: BTreeMap<Peer, Vec<OfferedLayer>>,
    /// Its layers, with none held. They outlast the workers, since a node that lacks little needs to know no more.
    layers: Option<Vec<OfferedLayer>>,
    failed: BTreeSet<Peer>,
}

impl KubeletTurns {
    /// Takes in a report, and returns a turn for each image that the worker waits for.
    pub fn assign(&mut self, report: &Report, is_sound: impl Fn(Peer) -> bool) -> BTreeMap<usize, Turn> {
        let (peer, mut turns) = (report.address, BTreeMap::new());
        self.remove(peer);
        for (index, state) in &report.kubelet_images {
            let image = self.0.entry(*index).or_default();
            match state {
                KubeletState::Waiting { lacks } => {
                    let turn = image.turn(lacks.as_deref(), |other| is_sound(other) && !report.avoids(other));
                    image.pulling.extend((turn == Turn::First).then_some((peer, Pace::Starting)));
                    turns.insert(*index, turn);
                }
                KubeletState::Pulling(pace) => drop(image.pulling.insert(peer, *pace)),
                KubeletState::Pulled(layers) => {
                    image.layers =
                        Some(layers.iter().map(|it| OfferedLayer { is_held: false, ..it.clone() }).collect());
                    image.pulled.insert(peer, layers.clone());
                }
                KubeletState::Failed => drop(image.failed.insert(peer)),
            }
        }
        turns
    }

    pub fn remove(&mut self, peer: Peer) {
        for image in self.0.values_mut() {
            image.pulling.remove(&peer);
            image.pulled.remove(&peer);
        }
    }
}

impl Image {
    fn turn(&self, lacks: Option<&str>, is_usable: impl Fn(Peer) -> bool) -> Turn {
        let helps = |layers: &&Vec<OfferedLayer>| {
            layers.iter().any(|it| it.is_held && lacks.is_none_or(|digest| it.layer.digest == digest))
        };
        let offer = self.pulled.iter().filter(|(peer, _)| is_usable(**peer)).map(|(_, layers)| layers).find(helps);
        if let Some(layers) = offer.or(self.layers.as_ref().filter(|_| lacks.is_none())) {
            Turn::Receive(layers.clone())
        } else if self.failed.len() >= FAILURES {
            Turn::Alone
        } else if self.pulling.iter().any(|(peer, pace)| is_usable(*peer) && *pace != Pace::Stalled) {
            Turn::Wait
        } else {
            Turn::First
        }
    }
}
