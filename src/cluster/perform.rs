//! Turns a plan's actions into requests.

use futures::StreamExt;
use http::Method;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::api::{FIELD_MANAGER, path_of};
use super::{Api, Effect, Error, Next, Plan, Subject};
use crate::api::{Kind, Reason, Target, text, whole_seconds};
use crate::protocol::Fault;

const WRITES_AT_ONCE: usize = 16;

impl Api {
    /// Carries out a plan for one object, and says when to plan again.
    pub async fn carry_out<S: Serialize>(&self, target: &Target, plan: Plan<S>) -> Result<Next, Error> {
        let refused = self.perform(plan.before).await?;
        if let Some(status) = plan.status.filter(|_| !refused) {
            self.apply_status(target, &status).await?;
        }
        let refused = refused || self.perform(plan.effects).await?;
        Ok(if refused { Next::at_once() } else { plan.requeue.into() })
    }

    /// Tries every action, whatever becomes of the others. Returns whether an object was refused for good.
    pub async fn perform(&self, effects: Vec<Effect>) -> Result<bool, Error> {
        let outcomes = futures::stream::iter(effects).map(|effect| self.act(effect)).buffer_unordered(WRITES_AT_ONCE);
        outcomes.collect::<Vec<_>>().await.into_iter().try_fold(false, |refused, outcome| Ok(outcome? || refused))
    }

    async fn act(&self, effect: Effect) -> Result<bool, Error> {
        let outcome = match effect {
            Effect::Create(kind, manifest) => return self.create_child(kind, manifest).await,
            Effect::Delete(target) => self.delete(&target, None).await,
            Effect::ForceDelete(target) => self.delete(&target, Some(0)).await,
            Effect::Patch(target, mut patch) => {
                patch["metadata"]["uid"] = json!(target.uid);
                self.patch(target.kind, &path_of(&target), patch).await
            }
            Effect::Untaint { node, key } => self.untaint(&node, &key).await,
            Effect::Event { about, warning, reason, message } => {
                self.event(&about, warning, reason, &message).await;
                Ok(())
            }
        };
        match outcome {
            Err(error) if !error.is(404) => Err(error),
            _ => Ok(false),
        }
    }

    async fn create_child(&self, kind: Kind, manifest: Value) -> Result<bool, Error> {
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let key = format!("{}/{name}", manifest["metadata"]["namespace"].as_str().unwrap_or_default());
        if kind == Kind::POD {
            self.slots.borrow_mut().note_creation(&key, Timestamp::now());
        }
        let error = match self.create(kind, manifest).await {
            // A conflict over anything else, such as a quota's own status, has created nothing.
            Err(error) if !(error.is(409) && error.to_string().ends_with("already exists")) => error,
            // A large order's ConfigMap has its pod's name, and the wait for that pod must not start anew each time.
            _ if kind == Kind::CONFIG_MAP => return Ok(false),
            _ => {
                self.refusals.borrow_mut().forget(&name);
                return Ok(false);
            }
        };
        let definite = [400, 403, 404, 413, 422].into_iter().any(|code| error.is(code));
        let fault = Fault::new(Reason::PodRefused, format!("cannot create {} {name}: {error}", kind.name));
        tracing::warn!("{}", fault.message);
        self.refusals.borrow_mut().note(&name, fault, definite, Timestamp::now());
        if !definite {
            return Err(error);
        }
        self.slots.borrow_mut().note_refusal(&key);
        Ok(true)
    }

    async fn delete(&self, target: &Target, grace: Option<u32>) -> Result<(), Error> {
        let preconditions = (!target.uid.is_empty()).then(|| json!({"uid": target.uid}));
        let options =
            json!({"preconditions": preconditions, "gracePeriodSeconds": grace, "propagationPolicy": "Background"});
        match self.write(target.kind, Method::DELETE, &path_of(target), "application/json", options).await {
            Err(error) if !error.is(409) => Err(error),
            _ => Ok(()),
        }
    }

    async fn patch(&self, kind: Kind, path: &str, patch: Value) -> Result<(), Error> {
        let path = format!("{path}?fieldManager={FIELD_MANAGER}");
        self.write(kind, Method::PATCH, &path, "application/merge-patch+json", patch).await.map(drop)
    }

    /// The list of taints can only be replaced whole, so it is read afresh: the cache holds too little of it.
    async fn untaint(&self, name: &str, key: &str) -> Result<(), Error> {
        let Some(node) = self.get::<Value>(Kind::NODE, "", name).await? else { return Ok(()) };
        let others: Value = node["spec"]["taints"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|taint| taint["key"] != key)
            .cloned()
            .collect();
        let patch =
            json!({"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": others}});
        self.patch(Kind::NODE, &format!("{}/{name}", Kind::NODE.path("")), patch).await
    }

    /// An Event that is lost changes no outcome, so a failure is only logged.
    async fn event(
        &self,
        Subject { namespace, object: about }: &Subject,
        warning: bool,
        reason: Reason,
        message: &str,
    ) {
        let (now, message) = (Timestamp::now(), text::clip(message, 1000));
        tracing::info!(kind = about.kind, namespace, name = about.name, %reason, "{message}");
        let event = json!({
            "metadata": {
                "name": text::child_name(&[&about.name], &[&about.uid, &message, &now.to_string()]),
                "namespace": if namespace.is_empty() { "default" } else { namespace },
            },
            "involvedObject": {
                "apiVersion": about.api_version,
                "kind": about.kind,
                "namespace": namespace,
                "name": about.name,
                "uid": about.uid,
            },
            "type": if warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": {"component": FIELD_MANAGER},
            "firstTimestamp": whole_seconds(now),
            "lastTimestamp": whole_seconds(now),
            "count": 1,
        });
        if let Err(error) = self.create(Kind::EVENT, event).await {
            tracing::warn!(%error, "cannot record an Event");
        }
    }
}
