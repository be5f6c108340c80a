//! Who feeds whom. Each layer has a tree, whose root holds the layer or downloads it from the registry.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::tree::{Member, Role, Supply, Tree};
use crate::protocol::{Feed, Lack, LayerState, Pace, Peer, Report};

/// How many peers a worker sends one layer to at once.
pub const FAN_OUT: usize = 2;
/// How many peers it sends anything to at once.
pub const MAX_CHILDREN: usize = 4;
/// How many workers that are done stay in each zone, for nodes that have yet to ask.
const KEPT_HOLDERS: usize = 2;

/// A position in [`Tracker::trees`]. A digest for each worker and layer would take too much memory.
type LayerId = usize;

/// The trees of one job.
#[derive(Debug, Default)]
pub struct Tracker {
    layer_ids: BTreeMap<String, LayerId>,
    trees: Vec<Tree>,
    workers: BTreeMap<Peer, Worker>,
    /// For each parent and each of its children, the layers that go from one to the other.
    links: BTreeMap<Peer, BTreeMap<Peer, BTreeSet<LayerId>>>,
    /// Workers that have sent anyone a layer which failed its digest. They feed nobody.
    corrupt: BTreeSet<Peer>,
    /// Set while workers that an earlier manager connected may have yet to report.
    pub is_recovering: bool,
}

#[derive(Debug, Default)]
struct Worker {
    zone: String,
    layers: BTreeSet<LayerId>,
    is_kept: bool,
}

/// One worker's request for one layer.
struct Request<'a> {
    report: &'a Report,
    zone: &'a str,
    layer: LayerId,
    lack: Lack,
}

impl Tracker {
    /// Takes in a report, and returns the feed of each layer that the worker lacks.
    pub fn assign(&mut self, report: &Report, zone: &str) -> BTreeMap<String, Feed> {
        let peer = report.address;
        self.corrupt.extend(report.corrupt.iter().filter(|other| self.workers.contains_key(other)));
        let layers: Vec<_> = report.layers.keys().map(|digest| self.layer_id(digest)).collect();
        let worker = self.workers.entry(peer).or_insert_with(|| Worker { zone: zone.to_owned(), ..Worker::default() });
        let earlier = std::mem::replace(&mut worker.layers, layers.iter().copied().collect());
        for layer in &earlier - &worker.layers {
            self.place(layer, peer, None);
        }

        let (mut feeds, mut parent) = (BTreeMap::new(), None);
        for ((digest, state), layer) in report.layers.iter().zip(layers) {
            let LayerState::Lacking(lack) = *state else {
                self.place(layer, peer, Some(Member { role: Role::Holder, percent: 100 }));
                continue;
            };
            let role = self.next_role(&Request { report, zone, layer, lack }, parent);
            self.place(layer, peer, Some(Member { role, percent: lack.percent }));
            let feed = self.feed(layer, peer, role);
            parent = feed.peer().or(parent);
            feeds.insert(digest.clone(), feed);
        }
        feeds
    }

    /// Takes a worker out of every tree. Its children get another parent when they next report.
    pub fn remove(&mut self, peer: Peer) {
        for layer in self.workers.remove(&peer).unwrap_or_default().layers {
            self.place(layer, peer, None);
        }
        self.corrupt.remove(&peer);
    }

    /// Whether a worker that is done has to go on serving. It is then counted on to do so.
    pub fn keep(&mut self, peer: Peer, are_others_to_come: bool) -> bool {
        let Some(own) = self.workers.get(&peer) else { return false };
        let is_substitute = |(other, worker): &(&Peer, &Worker)| {
            **other != peer
                && worker.is_kept
                && worker.zone == own.zone
                && self.is_sound(**other)
                && worker.layers.is_superset(&own.layers)
        };
        let is_kept = are_others_to_come
            && !own.layers.is_empty()
            && self.is_sound(peer)
            && self.workers.iter().filter(is_substitute).nth(KEPT_HOLDERS - 1).is_none();
        self.workers.entry(peer).and_modify(|own| own.is_kept = is_kept);
        is_kept || self.links.contains_key(&peer) || self.is_recovering && are_others_to_come
    }

    /// Whether nobody has had a bad layer from it.
    pub fn is_sound(&self, peer: Peer) -> bool {
        !self.corrupt.contains(&peer)
    }

    fn layer_id(&mut self, digest: &str) -> LayerId {
        self.layer_ids.get(digest).copied().unwrap_or_else(|| {
            self.layer_ids.insert(digest.to_owned(), self.trees.len());
            self.trees.push(Tree::default());
            self.trees.len() - 1
        })
    }

    /// The one place where trees change, so that `links` always agrees with them.
    fn place(&mut self, layer: LayerId, peer: Peer, member: Option<Member>) {
        if let Some(Role::Child(parent)) = self.trees[layer].set(peer, member)
            && let Some(children) = self.links.get_mut(&parent)
        {
            children.entry(peer).or_default().remove(&layer);
            children.retain(|_, layers| !layers.is_empty());
            if children.is_empty() {
                self.links.remove(&parent);
            }
        }
        if let Some(Member { role: Role::Child(parent), .. }) = member {
            self.links.entry(parent).or_default().entry(peer).or_default().insert(layer);
        }
    }

    fn feed(&self, layer: LayerId, peer: Peer, role: Role) -> Feed {
        let tree = &self.trees[layer];
        match role {
            Role::Child(parent) if tree.role(parent) == Some(Role::Holder) => Feed::Holder(parent),
            Role::Child(parent) => {
                let supply = tree.chain(parent, peer).supply;
                Feed::Relay {
                    peer: parent,
                    is_advancing: matches!(supply, Supply::Holder | Supply::Source(Pace::Advancing)),
                }
            }
            Role::Source(_) => Feed::Registry,
            Role::Holder | Role::Waiting => Feed::Wait,
        }
    }

    /// `usual_parent` feeds the worker another layer.
    fn next_role(&self, request: &Request<'_>, usual_parent: Option<Peer>) -> Role {
        let (tree, lack) = (&self.trees[request.layer], request.lack);
        let reported = match lack.feed {
            Some(Feed::Registry) => Role::Source(lack.pace),
            feed => feed.and_then(Feed::peer).filter(|_| self.is_recovering).map_or(Role::Waiting, Role::Child),
        };
        match (tree.role(request.report.address).unwrap_or(reported), reported) {
            (Role::Source(_), Role::Source(pace)) if !self.has_rival(request) => Role::Source(pace),
            // It has yet to hear that it is the source.
            (Role::Source(_), Role::Child(_) | Role::Waiting) => Role::Source(Pace::Starting),
            (Role::Child(parent), _) if self.may_stay_with(request, parent) => {
                // A holder can serve at any offset and at the child's own speed, where a relay may be slow or ahead.
                let is_holder = tree.role(parent) == Some(Role::Holder);
                Role::Child(if is_holder { parent } else { self.free_holder(request).unwrap_or(parent) })
            }
            _ => {
                let is_fit = |parent: &Peer| {
                    self.can_feed(request, *parent) && self.is_near(request, *parent) && self.has_room(request, *parent)
                };
                let parent = self.free_holder(request).or(usual_parent.filter(is_fit));
                parent.map_or_else(|| self.search(request), Role::Child)
            }
        }
    }

    /// Whether a source should give way, so that the registry serves the layer once.
    fn has_rival(&self, request: &Request<'_>) -> bool {
        let (tree, own, lack) = (&self.trees[request.layer], request.report.address, request.lack);
        let is_ahead = |other: &Peer| match tree.members.get(other) {
            // Starting again would take longer than finishing.
            Some(Member { role: Role::Holder, .. }) => lack.pace != Pace::Advancing || lack.percent < 50,
            Some(Member { role: Role::Source(Pace::Advancing), percent }) => {
                (*percent, true, Reverse(*other)) > (lack.percent, lack.pace == Pace::Advancing, Reverse(own))
            }
            _ => false,
        };
        tree.roots.iter().any(|other| self.is_acceptable(request, *other) && is_ahead(other))
    }

    fn may_stay_with(&self, request: &Request<'_>, parent: Peer) -> bool {
        let tree = &self.trees[request.layer];
        let is_supplied = match tree.chain(parent, request.report.address).supply {
            // Moving would lose the bytes that are on their way.
            Supply::Interrupted => {
                tree.role(parent).is_some() || self.is_recovering && !self.workers.contains_key(&parent)
            }
            supply => supply.is_promising(),
        };
        is_supplied && self.is_acceptable(request, parent) && self.is_checked_enough(request, parent)
    }

    fn free_holder(&self, request: &Request<'_>) -> Option<Peer> {
        let tree = &self.trees[request.layer];
        tree.roots.iter().copied().find(|root| {
            tree.role(*root) == Some(Role::Holder)
                && self.is_near(request, *root)
                && self.is_acceptable(request, *root)
                && self.has_room(request, *root)
        })
    }

    /// Looks at every member. A layer crosses into a zone only while no worker there is getting it.
    fn search(&self, request: &Request<'_>) -> Role {
        let (tree, own) = (&self.trees[request.layer], request.report.address);
        let (mut is_supplied, mut is_supplied_nearby, mut best) = (false, false, None);
        for (peer, member) in tree.members.iter().filter(|(peer, _)| self.is_acceptable(request, **peer)) {
            let (chain, is_near) = (tree.chain(*peer, own), self.is_near(request, *peer));
            is_supplied |= chain.supply.is_promising();
            if !chain.supply.is_promising() || !self.is_checked_enough(request, *peer) {
                continue;
            }
            is_supplied_nearby |= is_near;
            if self.has_room(request, *peer) {
                // A relay cannot send what has gone by before it has the whole layer.
                let has_begun = matches!(member.role, Role::Child(_)) && member.percent > 0;
                let load = self.links.get(peer).map_or(0, BTreeMap::len);
                let rank = Rank { is_far: !is_near, has_begun, depth: chain.depth, load, peer: *peer };
                best = best.into_iter().chain([rank]).min();
            }
        }
        match best {
            Some(rank) if !rank.is_far || !is_supplied_nearby => Role::Child(rank.peer),
            _ if is_supplied => Role::Waiting,
            _ => Role::Source(Pace::Starting),
        }
    }

    fn can_feed(&self, request: &Request<'_>, parent: Peer) -> bool {
        self.is_acceptable(request, parent)
            && self.is_checked_enough(request, parent)
            && self.trees[request.layer].chain(parent, request.report.address).supply.is_promising()
    }

    fn is_acceptable(&self, request: &Request<'_>, parent: Peer) -> bool {
        parent != request.report.address && self.is_sound(parent) && !request.report.avoids(parent)
    }

    fn is_checked_enough(&self, request: &Request<'_>, parent: Peer) -> bool {
        !request.lack.needs_holder || self.trees[request.layer].role(parent) == Some(Role::Holder)
    }

    fn is_near(&self, request: &Request<'_>, parent: Peer) -> bool {
        self.workers.get(&parent).is_some_and(|worker| worker.zone == request.zone)
    }

    /// A worker sends a layer to one other zone at most, so that it always has room for its own.
    fn has_room(&self, request: &Request<'_>, parent: Peer) -> bool {
        let others =
            self.links.get(&parent).into_iter().flatten().filter(|(child, _)| **child != request.report.address);
        let mut siblings = others.clone().filter(|(_, layers)| layers.contains(&request.layer));
        let zone = |peer: &Peer| self.workers.get(peer).map(|worker| &worker.zone);
        others.count() < MAX_CHILDREN
            && siblings.clone().count() < FAN_OUT
            && (self.is_near(request, parent) || siblings.all(|(child, _)| zone(child) == zone(&parent)))
    }
}

/// How good a parent a worker would be. The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_far: bool,
    has_begun: bool,
    depth: usize,
    load: usize,
    peer: Peer,
}
