//! The workers that want or hold one layer, in any job, and whom each gets it from.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::protocol::{Download, Pace, Peer};

/// How many peers a worker sends one layer to at once.
pub const FAN_OUT: usize = 2;

/// One layer's workers.
#[derive(Debug, Default)]
pub struct Tree {
    members: BTreeMap<Peer, Member>,
    /// The holders and origins.
    roots: BTreeSet<Peer>,
    /// The members that could feed one more peer, so that finding one does not take a look at all.
    vacancies: BTreeMap<Group, BTreeSet<(usize, Peer)>>,
    child_counts: BTreeMap<Peer, usize>,
    /// What the registry was last seen to give, in bytes a second.
    pub origin_rate: u64,
}

/// The workers of one job in one zone, by hashes. Only workers of one job have each other's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub job: u64,
    pub zone: u64,
}

/// One worker's place in a tree.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub role: Role,
    pub group: Group,
    /// How much of the layer it has.
    pub bytes: u64,
    pub is_private: bool,
    /// How far its bytes have travelled. It is 0 for a holder.
    pub depth: usize,
}

/// How a worker comes by a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Holder,
    Origin {
        download: Download,
        since: Timestamp,
    },
    Child(Peer),
    /// This worker of another job brings it to the same node.
    Neighbor(Peer),
    Waiting {
        since: Timestamp,
    },
}

/// Where the bytes that a worker could pass on come from in the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Supply {
    Holder,
    Origin {
        peer: Peer,
        pace: Pace,
    },
    /// A worker on the way has lost its parent, and gets another at its next report.
    Interrupted,
    /// The way leads back to the worker that asks.
    Circular,
}

impl Supply {
    /// Whether the layer can be expected to arrive.
    pub fn is_promising(self) -> bool {
        matches!(self, Self::Holder | Self::Origin { pace: Pace::Starting | Pace::Advancing, .. })
    }

    pub fn is_advancing(self) -> bool {
        matches!(self, Self::Holder | Self::Origin { pace: Pace::Advancing, .. })
    }
}

impl Tree {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn member(&self, peer: Peer) -> Option<&Member> {
        self.members.get(&peer)
    }

    pub fn role(&self, peer: Peer) -> Option<Role> {
        self.member(peer).map(|member| member.role)
    }

    pub fn roots(&self) -> impl Iterator<Item = Peer> {
        self.roots.iter().copied()
    }

    pub fn has_children(&self, peer: Peer) -> bool {
        self.child_counts.contains_key(&peer)
    }

    /// The members of a group that could feed one more peer: holders first, then those nearest to a root.
    pub fn vacancies_in(&self, group: Group) -> impl Iterator<Item = Peer> {
        self.vacancies.get(&group).into_iter().flatten().map(|(_, peer)| *peer)
    }

    /// The same for the other zones of the group's job. Members with no children come first, since one that feeds
    /// only other zones leaves its own without a supply.
    pub fn vacancies_beyond(&self, own: Group) -> impl Iterator<Item = Peer> {
        let groups = self.vacancies.keys().filter(move |group| group.job == own.job && **group != own);
        let all = || groups.clone().flat_map(|group| self.vacancies_in(*group));
        all().filter(|peer| !self.has_children(*peer)).chain(all())
    }

    /// `None` takes the worker out of the tree. Its children get another parent when they next report.
    pub fn set(&mut self, peer: Peer, member: Option<Member>) {
        if let (Some(old), Some(new)) = (self.members.get_mut(&peer), member)
            && (Member { bytes: new.bytes, ..*old }) == new
        {
            *old = new;
            return;
        }
        if let Some(old) = self.members.remove(&peer) {
            self.roots.remove(&peer);
            self.vacancies.entry(old.group).or_default().remove(&(old.depth, peer));
            self.count_child(old.role, -1);
        }
        if let Some(new) = member {
            self.members.insert(peer, new);
            self.roots.extend(matches!(new.role, Role::Holder | Role::Origin { .. }).then_some(peer));
            self.update_vacancy(peer);
            self.count_child(new.role, 1);
        }
    }

    fn count_child(&mut self, role: Role, change: isize) {
        let Role::Child(parent) = role else { return };
        let count = self.child_counts.remove(&parent).unwrap_or(0).saturating_add_signed(change);
        self.child_counts.extend((count > 0).then_some((parent, count)));
        self.update_vacancy(parent);
    }

    fn update_vacancy(&mut self, peer: Peer) {
        let Some(member) = self.members.get(&peer) else { return };
        let has_room = self.child_counts.get(&peer).is_none_or(|count| *count < FAN_OUT);
        let vacancies = self.vacancies.entry(member.group).or_default();
        if has_room && !member.is_private && !matches!(member.role, Role::Waiting { .. }) {
            vacancies.insert((member.depth, peer));
        } else {
            vacancies.remove(&(member.depth, peer));
        }
    }

    /// What `asker` would get through `parent`.
    pub fn supply(&self, parent: Peer, asker: Peer) -> Supply {
        let mut peer = parent;
        // Reports from before a restart can describe a circle, which ends when one of its members reports again.
        for _ in 0..=self.members.len() {
            match self.role(peer) {
                _ if peer == asker => return Supply::Circular,
                Some(Role::Holder) => return Supply::Holder,
                Some(Role::Origin { download, .. }) => return Supply::Origin { peer, pace: download.pace },
                Some(Role::Waiting { .. }) | None => break,
                Some(Role::Child(next) | Role::Neighbor(next)) => peer = next,
            }
        }
        Supply::Interrupted
    }
}
