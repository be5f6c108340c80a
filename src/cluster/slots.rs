//! Passes the pods that plans create through the [limits](crate::limits). Pure.

use jiff::Timestamp;

use super::effect::{Child, Effect, Plan};
use crate::api::{Kind, Meta, Store};
use crate::limits::{Slots, TaskPod};
use crate::pods::Pod;
use crate::settings::Settings;

/// One object's request for slots.
pub struct SlotRequest<'a> {
    /// A key that no other object of any controller has.
    pub asker: &'a str,
    pub pods: &'a Store<Pod>,
    pub settings: &'a Settings,
    pub now: Timestamp,
}

impl SlotRequest<'_> {
    /// Takes out of `plans` the creation of each pod that has to wait for a slot. Each plan comes with the time since
    /// which its pods have been wanted.
    pub fn hold_back<S>(&self, slots: &mut Slots, plans: Vec<(&mut Plan<S>, Timestamp)>) {
        let mut wanted = Vec::new();
        for (plan, since) in &plans {
            let pods = plan.effects.iter().filter_map(|effect| self.pod_created_by(effect));
            wanted.extend(pods.map(|pod| TaskPod { since: *since, ..pod }));
        }
        let decision = slots.request(self.asker, wanted, self.pods, self.settings, self.now);
        let must_wait =
            |effect: &Effect| self.pod_created_by(effect).is_some_and(|it| decision.waits.contains_key(&it.pod));
        let servers = decision.servers.iter().filter_map(|key| self.pods.get(key));
        let mut deletions: Vec<_> = servers.map(|pod| Effect::Delete(Kind::POD.target(&pod.metadata))).collect();
        for (plan, _) in plans {
            plan.effects.append(&mut deletions);
            plan.effects.retain(|effect| !must_wait(effect));
            if let Some(time) = decision.recheck {
                plan.requeue.by(time);
            }
        }
    }

    /// `None` unless the effect creates a pod that needs a slot.
    fn pod_created_by(&self, effect: &Effect) -> Option<TaskPod> {
        let Effect::Create(Child::Pod(new)) = effect else { return None };
        let node = new.spec.as_ref()?.node_name.clone()?;
        TaskPod::of_pod(&Pod { metadata: Meta::from(&new.metadata), node, ..Pod::default() }, &self.settings.namespace)
    }
}
