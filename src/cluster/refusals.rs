//! Objects that could not be created. They leave no trace in the cluster, so planners learn of them here.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::effect::Requeue;
use crate::api::Duration;
use crate::protocol::Fault;

/// Longer than the longest wait between two reconciles that fail.
const MEMORY: Duration = Duration::seconds(90);
/// Between a no and the next try.
const PAUSE: Duration = Duration::seconds(30);
/// Twice the nodes of the largest cluster. Tenants decide how many of their helpers are refused.
const MAX_REFUSALS: usize = 10_000;

/// The failed attempts to create one object.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub fault: Fault,
    /// Whether someone said no, as opposed to giving no answer.
    pub definite: bool,
    pub first: Timestamp,
    pub last: Timestamp,
}

/// By name, which holds a hash of the owner's UID. Forgetting one only means trying again.
#[derive(Clone, Debug, Default)]
pub struct Refusals(BTreeMap<String, Refusal>);

impl Refusals {
    pub fn get(&self, name: &str) -> Option<&Refusal> {
        self.0.get(name)
    }

    pub fn definite(&self, name: &str) -> Option<&Refusal> {
        self.get(name).filter(|refusal| refusal.definite)
    }

    /// Why the API server would not take this object, while it is too soon to ask again.
    pub fn backing_off(&self, name: &str, requeue: &mut Requeue, now: Timestamp) -> Option<&Fault> {
        self.definite(name)
            .filter(|it| !requeue.reached_or_requeue(PAUSE.after(it.last), now))
            .map(|refusal| &refusal.fault)
    }

    /// Notes that the object will not be created, because someone has said no.
    pub fn note_refusal(&mut self, name: &str, fault: Fault, now: Timestamp) {
        self.note(name, fault, true, now);
    }

    /// Notes a request that failed with no clear answer, and is worth repeating.
    pub fn note_failure(&mut self, name: &str, fault: Fault, now: Timestamp) {
        self.note(name, fault, false, now);
    }

    fn note(&mut self, name: &str, fault: Fault, definite: bool, now: Timestamp) {
        self.0.retain(|_, refusal| MEMORY.after(refusal.last) > now);
        let first = self.get(name).map_or(now, |refusal| refusal.first);
        if self.0.len() >= MAX_REFUSALS
            && let Some((oldest, _)) = self.0.iter().min_by_key(|(_, refusal)| refusal.last)
        {
            self.0.remove(&oldest.clone());
        }
        self.0.insert(name.to_owned(), Refusal { fault, definite, first, last: now });
    }

    pub fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Reason;
    use crate::testing::at;

    #[test]
    fn the_oldest_refusal_makes_room_for_a_new_one() {
        let fault = Fault::new(Reason::PodRefused, "no");
        let refusal = |time| Refusal { fault: fault.clone(), definite: true, first: at(time), last: at(time) };
        let mut refusals = Refusals((1..MAX_REFUSALS).map(|n| (n.to_string(), refusal(1))).collect());
        refusals.0.insert("oldest".to_owned(), refusal(0));
        refusals.note("new", fault.clone(), true, at(2));
        assert!(refusals.0.len() == MAX_REFUSALS && refusals.get("oldest").is_none() && refusals.get("new").is_some());
    }
}
