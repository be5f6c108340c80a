//! Passes the pods that plans create through the [limits](crate::limits). Pure.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Effect, Plan};
use crate::api::{Kind, Store};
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
        let task_of = |effect: &Effect, since| match effect {
            Effect::Create(Kind::POD, manifest) => {
                let mut manifest = manifest.clone();
                crate::api::strip_nulls(&mut manifest);
                let task = TaskPod::of_pod(&Pod::deserialize(manifest).ok()?, &self.settings.namespace)?;
                Some(TaskPod { since, ..task })
            }
            _ => None,
        };
        let tasks_by_action: Vec<Vec<_>> =
            plans.iter().map(|(plan, since)| plan.effects.iter().map(|it| task_of(it, *since)).collect()).collect();
        let tasks = tasks_by_action.iter().flatten().flatten().cloned().collect();
        let decision = slots.request(self.asker, tasks, self.pods, self.settings, self.now);
        for ((plan, _), tasks) in plans.into_iter().zip(tasks_by_action) {
            let mut must_wait =
                tasks.iter().map(|task| task.as_ref().is_some_and(|it| decision.waits.contains_key(&it.pod)));
            plan.effects.retain(|_| must_wait.next() != Some(true));
            if let Some(time) = decision.recheck {
                plan.requeue.by(time);
            }
        }
    }
}
