//! Turns a plan's effects into requests.

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, Node, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use serde::Serialize;
use serde_json::json;

use super::client::{ApiClient, FIELD_MANAGER, with_timeout};
use super::effect::{Child, Effect, Plan, Requeue, Subject};
use super::error::Error;
use crate::api::{Kind, Meta, Reason, Target, text};
use crate::protocol::Fault;

const WRITES_AT_ONCE: usize = 16;

/// How a list of effects ended, if no request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Applied {
    Done,
    /// The API server will not create one of the objects. No watch reports that, so the caller must plan again.
    Refused,
}

impl ApiClient {
    /// Applies a plan for one object, and returns when to plan again.
    pub async fn apply_plan<S: Serialize>(&self, target: &Target, plan: Plan<S>) -> Result<Requeue, Error> {
        plan.log();
        if self.apply(plan.before).await? == Applied::Refused {
            return Ok(Requeue::soon());
        }
        if let Some(status) = plan.status {
            self.apply_status(target, &status).await?;
        }
        Ok(match self.apply(plan.effects).await? {
            Applied::Done => plan.requeue,
            Applied::Refused => Requeue::soon(),
        })
    }

    /// Tries every effect, whatever becomes of the others.
    pub async fn apply(&self, effects: Vec<Effect>) -> Result<Applied, Error> {
        let requests = futures::stream::iter(effects).map(|effect| self.apply_one(effect));
        let outcomes: Vec<_> = requests.buffer_unordered(WRITES_AT_ONCE).collect().await;
        outcomes.into_iter().try_fold(Applied::Done, |all, outcome| Ok(all.max(outcome?)))
    }

    async fn apply_one(&self, effect: Effect) -> Result<Applied, Error> {
        let outcome = match effect {
            Effect::Create(child) => return self.create_child(child).await,
            Effect::Delete(target) => self.delete_if_same(&target, None).await,
            Effect::ForceDelete(target) => self.delete_if_same(&target, Some(0)).await,
            Effect::Patch(target, mut patch) => {
                patch["metadata"]["uid"] = json!(target.uid);
                self.merge_patch(&target, patch).await
            }
            Effect::Untaint { node, key } => self.untaint(&node, &key).await,
            Effect::Event { about, warning, reason, message } => {
                // An Event that is lost changes no outcome.
                let event = event(about, if warning { "Warning" } else { "Normal" }, reason, &message);
                if let Err(error) = self.create(Kind::EVENT, &event).await {
                    tracing::warn!(%error, "cannot record an Event");
                }
                Ok(())
            }
        };
        match outcome {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(Applied::Done),
        }
    }

    async fn create_child(&self, child: Child) -> Result<Applied, Error> {
        let (kind, meta) = (child.kind(), Meta::from(child.metadata()));
        if kind == Kind::POD {
            self.slots.write().note_creation(&meta.key(), Timestamp::now());
        }
        let error = match self.create(kind, &child).await {
            Err(error) if !error.is_already_exists() => error,
            _ => {
                // A large order's ConfigMap has its pod's name, and the wait for that pod must not start anew.
                if kind != Kind::CONFIG_MAP {
                    self.refusals.write().forget(&meta.name);
                }
                return Ok(Applied::Done);
            }
        };
        let is_definite = matches!(error.code(), Some(400 | 403 | 404 | 413 | 422));
        let fault = Fault::new(Reason::PodRefused, format!("cannot create {} {}: {error}", kind.name, meta.name));
        tracing::warn!("{}", fault.message);
        if !is_definite {
            self.refusals.write().note_failure(&meta.name, fault, Timestamp::now());
            return Err(error);
        }
        self.refusals.write().note_refusal(&meta.name, fault, Timestamp::now());
        self.slots.write().note_refusal(&meta.key());
        Ok(Applied::Refused)
    }

    /// Leaves another object of the same name alone.
    async fn delete_if_same(&self, target: &Target, grace_period_seconds: Option<u32>) -> Result<(), Error> {
        match self.delete(target, grace_period_seconds).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    /// The list of taints can only be replaced whole, so it is read afresh: the cache holds too little of it.
    async fn untaint(&self, name: &str, key: &str) -> Result<(), Error> {
        let node = with_timeout(self.cluster_scoped::<Node>().get(name)).await?;
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.key != key);
        let patch =
            json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
        self.merge_patch(&Kind::NODE.target(&Meta::from(&node.metadata)), patch).await
    }
}

/// Builds an Event, and logs it. kube's `Recorder` is not used: it would drop the text of a second Event of one reason.
fn event(Subject { namespace, object }: Subject, type_: &str, reason: Reason, message: &str) -> Event {
    let (now, message) = (Timestamp::now(), text::clip(message, 1000));
    tracing::info!(kind = object.kind, namespace, name = object.name, %reason, "{message}");
    Event {
        metadata: ObjectMeta {
            name: Some(text::child_name(&[&object.name], &[&object.uid, &message, &now.to_string()])),
            namespace: Some(if namespace.is_empty() { "default".to_owned() } else { namespace.clone() }),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some(object.api_version),
            kind: Some(object.kind),
            namespace: Some(namespace),
            name: Some(object.name),
            uid: Some(object.uid),
            ..ObjectReference::default()
        },
        type_: Some(type_.to_owned()),
        reason: Some(reason.to_string()),
        message: Some(message),
        source: Some(EventSource { component: Some(FIELD_MANAGER.to_owned()), host: None }),
        first_timestamp: Some(Time(now)),
        last_timestamp: Some(Time(now)),
        count: Some(1),
        ..Event::default()
    }
}
