//! What a planner asks for. Plain data, so that planners need no client.

use jiff::Timestamp;
use serde_json::Value;

use crate::api::{Kind, Owner, Reason, Target};

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Done if the object exists already.
    Create(Kind, Value),
    /// Done if the object is gone, or is another of the same name.
    Delete(Target),
    /// A delete with no grace period.
    ForceDelete(Target),
    /// A merge patch, on this object alone.
    Patch(Target, Value),
    /// Takes a taint off a node.
    Untaint {
        node: String,
        key: String,
    },
    Event {
        about: Subject,
        warning: bool,
        reason: Reason,
        message: String,
    },
}

/// What an Event is about. It may be of a kind that Stowage does not know.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub namespace: String,
    pub object: Owner,
}

impl From<&Target> for Subject {
    fn from(Target { kind, namespace, name, uid, .. }: &Target) -> Self {
        let (api_version, kind) = (kind.api_version.to_owned(), kind.name.to_owned());
        let object = Owner { api_version, kind, name: name.clone(), uid: uid.clone(), ..Owner::default() };
        Self { namespace: namespace.clone(), object }
    }
}

impl Effect {
    pub fn notice(about: impl Into<Subject>, reason: Reason, message: impl Into<String>) -> Self {
        Self::Event { about: about.into(), warning: false, reason, message: message.into() }
    }

    pub fn warning(about: impl Into<Subject>, reason: Reason, message: impl Into<String>) -> Self {
        Self::Event { about: about.into(), warning: true, reason, message: message.into() }
    }
}

/// Carried out in order, and abandoned at the first part that fails.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan<S> {
    /// What the status will claim has been done.
    pub before: Vec<Effect>,
    /// All that we own of the status, if any of it changes. It is refused if the object has changed meanwhile.
    pub status: Option<S>,
    pub effects: Vec<Effect>,
    pub requeue: Requeue,
}

impl<S> Default for Plan<S> {
    fn default() -> Self {
        Self { before: Vec::new(), status: None, effects: Vec::new(), requeue: Requeue::default() }
    }
}

impl<S> Plan<S> {
    pub fn writes_nothing(&self) -> bool {
        self.before.is_empty() && self.status.is_none() && self.effects.is_empty()
    }
}

/// When to plan again even if nothing changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requeue(pub Option<Timestamp>);

impl Requeue {
    pub fn by(&mut self, time: Timestamp) {
        self.0 = Some(self.0.map_or(time, |earlier| earlier.min(time)));
    }

    /// Whether `deadline` has come. If not, there will be a pass when it does.
    pub fn reached_or_requeue(&mut self, deadline: Timestamp, now: Timestamp) -> bool {
        if now < deadline {
            self.by(deadline);
        }
        now >= deadline
    }
}
