//! Who feeds whom. Each layer has one tree over all jobs, whose roots hold the layer or download it from the registry.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use jiff::Timestamp;

use super::connections::{Connections, PER_NODE};
use super::tree::{Group, Member, Role, Supply, Tree};
use crate::api::Duration;
use crate::protocol::{Download, Feed, LayerReport, LayerState, Pace, Parent, Peer, Report};

/// How many workers that are done stay in each zone, for nodes that have yet to ask.
const KEPT_HOLDERS: usize = 2;
/// From this size, a layer's download counts against its job's [`Connections`].
const LARGE_LAYER: u64 = 32 << 20;
/// How long a layer waits for a better origin than the worker that asks.
const GRACE: Duration = Duration::seconds(2);
/// containerd writes a download in steps of 1 MiB, so two downloads that differ by less than this are level.
const LEVEL: u64 = 2 << 20;

/// Where a worker runs, and for which job.
pub struct Placement<'a> {
    pub job_uid: &'a str,
    pub node: &'a str,
    pub zone: &'a str,
    /// How many of the job's nodes are fetching now, this one included.
    pub fetching_nodes: usize,
    /// A holder's worker is about to offer layers, which then need not come from the registry.
    pub awaits_holder: bool,
}

/// The trees of all layers.
#[derive(Debug, Default)]
pub struct Tracker {
    /// By digest.
    trees: BTreeMap<Arc<str>, Tree>,
    workers: BTreeMap<Peer, Worker>,
    by_node: BTreeMap<String, BTreeSet<Peer>>,
    /// Workers that have sent anyone a layer which failed its digest. They feed nobody.
    corrupt: BTreeSet<Peer>,
    /// Their nodes, by [`Group::job`]. The job's next worker there would send the same bytes.
    corrupt_nodes: BTreeMap<u64, BTreeSet<String>>,
    /// By [`Group::job`].
    connections: BTreeMap<u64, Connections>,
    /// Set while workers that an earlier manager connected may have yet to report.
    pub is_recovering: bool,
}

#[derive(Debug)]
struct Worker {
    group: Group,
    node: String,
    layers: BTreeSet<Arc<str>>,
    serves_partial: bool,
    is_kept: bool,
}

/// How many more layers a worker may take from the registry.
struct Quota {
    large: usize,
    small: usize,
}

impl Tracker {
    /// Takes in a report, and returns the feed of each layer that the worker lacks.
    pub fn assign(&mut self, report: &Report, placement: &Placement<'_>, now: Timestamp) -> BTreeMap<String, Feed> {
        let peer = report.address;
        let group = self.enter(report, placement);
        let mut quota = self.quota(report, group, placement);
        let mut feeds = BTreeMap::new();
        let mut rates = Vec::new();
        for layer in &report.layers {
            let Some(tree) = self.trees.get(layer.digest.as_str()) else { continue };
            let neighbors = self.by_node.get(placement.node);
            let awaits_holder = placement.awaits_holder;
            let request = Request { tracker: self, tree, neighbors, report, layer, group, awaits_holder, now };
            let role = request.next_role(&mut quota);
            feeds.extend(request.feed(role).map(|feed| (layer.digest.clone(), feed)));
            let member =
                Member { role, group, bytes: layer.bytes, is_private: layer.is_private, depth: request.depth(role) };

            let Some(tree) = self.trees.get_mut(layer.digest.as_str()) else { continue };
            tree.set(peer, Some(member));
            if let Role::Origin { download, .. } = role {
                tree.origin_rate = download.rate.unwrap_or(tree.origin_rate);
                rates.extend((layer.size >= LARGE_LAYER && download.pace != Pace::Stalled).then_some(download.rate));
            }
        }
        self.connections.entry(group.job).or_default().set(peer, rates);
        feeds
    }

    /// Records the worker and its layers, and takes it out of the trees of those that it no longer reports.
    fn enter(&mut self, report: &Report, placement: &Placement<'_>) -> Group {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let group = Group { job: hasher.hash_one(placement.job_uid), zone: hasher.hash_one(placement.zone) };
        for peer in &report.corrupt {
            let Some(sender) = self.workers.get(peer).filter(|it| it.group.job == group.job) else { continue };
            self.corrupt.insert(*peer);
            self.corrupt_nodes.entry(group.job).or_default().insert(sender.node.clone());
        }
        if self.corrupt_nodes.get(&group.job).is_some_and(|nodes| nodes.contains(placement.node)) {
            self.corrupt.insert(report.address);
        }

        let mut layers = BTreeSet::new();
        for layer in &report.layers {
            let known = self.trees.get_key_value(layer.digest.as_str()).map(|(digest, _)| digest.clone());
            let digest = known.unwrap_or_else(|| layer.digest.as_str().into());
            self.trees.entry(digest.clone()).or_default();
            layers.insert(digest);
        }
        let earlier = self.workers.remove(&report.address);
        for digest in earlier.iter().flat_map(|earlier| earlier.layers.difference(&layers)) {
            self.leave_tree(digest, report.address);
        }
        let node = placement.node.to_owned();
        self.by_node.entry(node.clone()).or_default().insert(report.address);
        let is_kept = earlier.is_some_and(|earlier| earlier.is_kept);
        let worker = Worker { group, node, layers, serves_partial: report.serves_partial, is_kept };
        self.workers.insert(report.address, worker);
        group
    }

    /// Nodes that can split the download take a few layers each.
    fn quota(&self, report: &Report, group: Group, placement: &Placement<'_>) -> Quota {
        if !report.can_split || placement.fetching_nodes <= 1 {
            return Quota { large: usize::MAX, small: usize::MAX };
        }
        let is_origin = |layer: &&LayerReport| {
            let role = self.trees.get(layer.digest.as_str()).and_then(|tree| tree.role(report.address));
            matches!(role, Some(Role::Origin { .. }))
        };
        let lacking = report.layers.iter().filter(|layer| layer.state != LayerState::Held);
        let (large, small): (Vec<_>, Vec<_>) = lacking.partition(|layer| layer.size >= LARGE_LAYER);
        let connections = self.connections.get(&group.job).map_or(PER_NODE, |it| it.left_for(report.address));
        let share_of_small = small.len().div_ceil(placement.fetching_nodes).max(PER_NODE);
        Quota {
            large: connections.min(PER_NODE).saturating_sub(large.into_iter().filter(is_origin).count()),
            small: share_of_small.saturating_sub(small.into_iter().filter(is_origin).count()),
        }
    }

    pub fn remove(&mut self, peer: Peer) {
        let Some(worker) = self.workers.remove(&peer) else { return };
        worker.layers.iter().for_each(|digest| self.leave_tree(digest, peer));
        self.corrupt.remove(&peer);
        self.by_node.entry(worker.node).or_default().remove(&peer);
        self.by_node.retain(|_, workers| !workers.is_empty());
        self.connections.entry(worker.group.job).or_default().set(peer, Vec::new());
        if self.workers.values().all(|other| other.group.job != worker.group.job) {
            self.connections.remove(&worker.group.job);
            self.corrupt_nodes.remove(&worker.group.job);
        }
    }

    fn leave_tree(&mut self, digest: &str, peer: Peer) {
        let Some(tree) = self.trees.get_mut(digest) else { return };
        tree.set(peer, None);
        if tree.is_empty() {
            self.trees.remove(digest);
        }
    }

    pub fn is_corrupt(&self, peer: Peer) -> bool {
        self.corrupt.contains(&peer)
    }

    /// Whether a worker that is done has to go on serving. It is then counted on to do so.
    pub fn keep(&mut self, peer: Peer, are_others_to_come: bool) -> bool {
        let Some(own) = self.workers.get(&peer) else { return false };
        let is_substitute = |(other, worker): &(&Peer, &Worker)| {
            **other != peer
                && worker.is_kept
                && worker.group == own.group
                && !self.corrupt.contains(other)
                && worker.layers.is_superset(&own.layers)
        };
        let could_serve = are_others_to_come && !own.layers.is_empty() && !self.corrupt.contains(&peer);
        let is_kept = could_serve && self.workers.iter().filter(is_substitute).nth(KEPT_HOLDERS - 1).is_none();
        let has_children = own.layers.iter().filter_map(|it| self.trees.get(it)).any(|tree| tree.has_children(peer));
        self.workers.entry(peer).and_modify(|own| own.is_kept = is_kept);
        is_kept || has_children || self.is_recovering && could_serve
    }
}

/// One worker's report on one layer, with all that the answer depends on.
struct Request<'a> {
    tracker: &'a Tracker,
    tree: &'a Tree,
    /// The workers on the same node, of any job.
    neighbors: Option<&'a BTreeSet<Peer>>,
    report: &'a Report,
    layer: &'a LayerReport,
    group: Group,
    awaits_holder: bool,
    now: Timestamp,
}

impl Request<'_> {
    fn next_role(&self, quota: &mut Quota) -> Role {
        let current = self.tree.role(self.report.address);
        match (self.layer.state, current) {
            (LayerState::Held, _) => Role::Holder,
            (LayerState::Downloading(download), Some(Role::Origin { since, .. })) => self.as_origin(download, since),
            (LayerState::Downloading(download), _) => self.as_origin(download, self.now),
            // It has yet to hear that it is the origin.
            (_, Some(Role::Origin { since, .. })) => self.as_origin(Download::default(), since),
            (LayerState::Receiving(parent), None) | (_, Some(Role::Child(parent))) if self.may_stay_with(parent) => {
                self.neighbor().unwrap_or_else(|| Role::Child(self.holder_in_place_of(parent).unwrap_or(parent)))
            }
            (_, Some(Role::Waiting { since })) => self.find_supply().unwrap_or_else(|| self.unsupplied(since, quota)),
            _ => self.find_supply().unwrap_or_else(|| self.unsupplied(self.now, quota)),
        }
    }

    /// An origin gives way to one that is ahead, so that the registry serves the layer once.
    fn as_origin(&self, download: Download, since: Timestamp) -> Role {
        let own = self.layer.bytes;
        let is_ahead = |role: &Role| match self.supply_of(*role) {
            // Past the half, starting again would take longer than finishing.
            Supply::Holder => download.pace != Pace::Advancing || own < self.layer.size / 2,
            Supply::Origin { peer, .. } => self.tree.member(peer).is_some_and(|rival| {
                let Role::Origin { download: theirs, since: their_start } = rival.role else { return false };
                let is_senior = theirs.is_fixed || (their_start, peer) < (since, self.report.address);
                // The rival's last report may be up to a second old.
                let level = LEVEL + download.rate.unwrap_or(0);
                rival.bytes > own + level || is_senior && rival.bytes + level >= own
            }),
            Supply::Interrupted | Supply::Circular => false,
        };
        let may_give_way = !download.is_fixed && self.has_other_root();
        let better = may_give_way.then(|| self.find_supply().filter(is_ahead)).flatten();
        better.unwrap_or(Role::Origin { download, since })
    }

    /// For a layer that no worker can supply: this one takes it from the registry, unless another may do better.
    fn unsupplied(&self, since: Timestamp, quota: &mut Quota) -> Role {
        let has_waited = self.now >= GRACE.after(since);
        let is_large = self.layer.size >= LARGE_LAYER;
        let left = if is_large { &mut quota.large } else { &mut quota.small };
        let may_download = if self.awaits_holder {
            false
        } else if self.has_other_root() {
            // Another job's worker may be about to share a node with one of this job's, or a holder to appear.
            let awaits_holder = self.layer.needs_holder && self.candidates().any(|peer| self.is_usable(peer));
            has_waited && !awaits_holder
        } else {
            *left > 0 || has_waited && !is_large
        };
        if !may_download {
            return Role::Waiting { since };
        }
        *left = left.saturating_sub(1);
        Role::Origin { download: Download::default(), since: self.now }
    }

    fn has_other_root(&self) -> bool {
        self.tree.roots().any(|root| !self.tracker.corrupt.contains(&root) && self.supply(root).is_promising())
    }

    fn find_supply(&self) -> Option<Role> {
        self.neighbor().or_else(|| self.candidates().find(|peer| self.can_feed(*peer)).map(Role::Child))
    }

    /// A node needs each layer once, whichever job brings it.
    fn neighbor(&self) -> Option<Role> {
        self.neighbors?.iter().copied().find(|other| self.supply(*other).is_promising()).map(Role::Neighbor)
    }

    /// A layer crosses into a zone only while no worker there can supply it. A root that is busy is the last resort.
    fn candidates(&self) -> impl Iterator<Item = Peer> {
        self.tree.vacancies_in(self.group).chain(self.tree.vacancies_beyond(self.group)).chain(self.tree.roots())
    }

    /// A holder serves at the child's own speed, where a parent that has nothing more keeps it waiting.
    fn holder_in_place_of(&self, parent: Peer) -> Option<Peer> {
        let is_holder = |peer: &Peer| self.tree.role(*peer) == Some(Role::Holder);
        let has_nothing_more = !is_holder(&parent) && self.servable_bytes(parent) <= self.layer.bytes;
        let mut holders = self.tree.vacancies_in(self.group).take_while(is_holder);
        has_nothing_more.then(|| holders.find(|holder| self.can_feed(*holder))).flatten()
    }

    fn may_stay_with(&self, parent: Peer) -> bool {
        match (self.supply(parent), self.tree.member(parent)) {
            (_, None) => self.tracker.is_recovering && !self.tracker.workers.contains_key(&parent),
            // The parent gets another supply at its next report, and moving would only make the tree deeper.
            (Supply::Interrupted, Some(_)) => self.is_acceptable(parent) && !self.layer.needs_holder,
            _ => self.can_feed(parent),
        }
    }

    fn can_feed(&self, parent: Peer) -> bool {
        self.is_usable(parent) && (!self.layer.needs_holder || self.tree.role(parent) == Some(Role::Holder))
    }

    fn is_usable(&self, parent: Peer) -> bool {
        self.is_acceptable(parent) && self.supply(parent).is_promising()
    }

    fn is_acceptable(&self, parent: Peer) -> bool {
        self.tree.member(parent).is_some_and(|member| member.group.job == self.group.job && !member.is_private)
            && !self.tracker.corrupt.contains(&parent)
            && !self.report.avoids(parent)
    }

    fn supply(&self, parent: Peer) -> Supply {
        self.tree.supply(parent, self.report.address)
    }

    fn supply_of(&self, role: Role) -> Supply {
        match role {
            Role::Child(peer) | Role::Neighbor(peer) => self.supply(peer),
            Role::Holder | Role::Origin { .. } | Role::Waiting { .. } => Supply::Interrupted,
        }
    }

    fn servable_bytes(&self, peer: Peer) -> u64 {
        let serves_partial = self.tracker.workers.get(&peer).is_some_and(|worker| worker.serves_partial);
        self.tree.member(peer).filter(|it| serves_partial || it.role == Role::Holder).map_or(0, |it| it.bytes)
    }

    fn depth(&self, role: Role) -> usize {
        match role {
            Role::Holder => 0,
            Role::Origin { .. } | Role::Waiting { .. } => 1,
            Role::Child(parent) | Role::Neighbor(parent) => self.tree.member(parent).map_or(0, |it| it.depth) + 1,
        }
    }

    fn feed(&self, role: Role) -> Option<Feed> {
        let is_advancing = self.supply_of(role).is_advancing();
        Some(match role {
            Role::Holder => return None,
            Role::Origin { .. } => Feed::Origin,
            Role::Waiting { .. } => Feed::Wait,
            Role::Neighbor(_) => Feed::Neighbor { is_advancing },
            Role::Child(peer) => Feed::Peer(Parent {
                peer,
                bytes: self.servable_bytes(peer),
                is_holder: self.tree.role(peer) == Some(Role::Holder),
                is_advancing,
                origin_rate: self.tree.origin_rate,
            }),
        })
    }
}
