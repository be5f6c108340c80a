//! The workers that want or hold one layer, and whom each gets it from.

use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::{Pace, Peer};

/// One layer's workers.
#[derive(Debug, Default)]
pub struct Tree {
    pub members: BTreeMap<Peer, Member>,
    /// The members that are holders or sources, so that finding one does not take a look at all.
    pub roots: BTreeSet<Peer>,
}

/// One worker's place in a tree.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub role: Role,
    /// How much of the layer it has.
    pub percent: u8,
}

/// How a worker comes by a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Holder,
    /// It downloads the layer from the registry.
    Source(Pace),
    Child(Peer),
    Waiting,
}

/// Where the bytes that a worker could pass on come from in the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Supply {
    Holder,
    Source(Pace),
    /// A worker on the way has lost its parent, and gets another at its next report.
    Interrupted,
    /// The way leads back to the worker that asks.
    Circular,
}

impl Supply {
    /// Whether the layer can be expected to arrive.
    pub fn is_promising(self) -> bool {
        matches!(self, Self::Holder | Self::Source(Pace::Starting | Pace::Advancing))
    }
}

/// The way from a worker up to its root.
#[derive(Clone, Copy, Debug)]
pub struct Chain {
    pub supply: Supply,
    pub depth: usize,
}

impl Tree {
    pub fn role(&self, peer: Peer) -> Option<Role> {
        self.members.get(&peer).map(|member| member.role)
    }

    /// Returns the role that it had. `None` takes it out of the tree.
    pub fn set(&mut self, peer: Peer, member: Option<Member>) -> Option<Role> {
        if member.is_some_and(|member| matches!(member.role, Role::Holder | Role::Source(_))) {
            self.roots.insert(peer);
        } else {
            self.roots.remove(&peer);
        }
        let old = match member {
            Some(member) => self.members.insert(peer, member),
            None => self.members.remove(&peer),
        };
        old.map(|member| member.role)
    }

    /// What `asker` would get as a child of `parent`.
    pub fn chain(&self, parent: Peer, asker: Peer) -> Chain {
        let mut at = parent;
        // Reports from before a restart can describe a circle, which ends when one of its members reports again.
        for depth in 0..=self.members.len() {
            let supply = match self.role(at) {
                _ if at == asker => Supply::Circular,
                Some(Role::Holder) => Supply::Holder,
                Some(Role::Source(pace)) => Supply::Source(pace),
                Some(Role::Waiting) | None => Supply::Interrupted,
                Some(Role::Child(next)) => {
                    at = next;
                    continue;
                }
            };
            return Chain { supply, depth };
        }
        Chain { supply: Supply::Interrupted, depth: self.members.len() }
    }
}
