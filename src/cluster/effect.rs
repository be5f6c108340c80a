//! What a planner asks for. It is plain data, so that planners need no client.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::ObjectMeta;
use serde::Serialize;
use serde_json::Value;

use crate::api::{Duration, ImageJobResource, Kind, Owner, Reason, Target};

/// One write to the cluster, other than that of the reconciled object's status.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// It succeeds too if the object exists already.
    Create(Child),
    /// It succeeds too if the object is gone, or if another object has taken its name.
    Delete(Target),
    /// A delete with no grace period.
    ForceDelete(Target),
    /// A merge patch, which no other object of the same name gets.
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

/// An object that a controller creates.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Child {
    Pod(Box<Pod>),
    ConfigMap(Box<ConfigMap>),
    Job(Box<ImageJobResource>),
}

impl Child {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Pod(_) => Kind::POD,
            Self::ConfigMap(_) => Kind::CONFIG_MAP,
            Self::Job(_) => Kind::IMAGE_JOB,
        }
    }

    pub fn metadata(&self) -> &ObjectMeta {
        match self {
            Self::Pod(pod) => &pod.metadata,
            Self::ConfigMap(map) => &map.metadata,
            Self::Job(job) => &job.metadata,
        }
    }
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
    pub fn create_pod(pod: Pod) -> Self {
        Self::Create(Child::Pod(Box::new(pod)))
    }

    pub fn create_config_map(map: ConfigMap) -> Self {
        Self::Create(Child::ConfigMap(Box::new(map)))
    }

    pub fn create_job(job: ImageJobResource) -> Self {
        Self::Create(Child::Job(Box::new(job)))
    }

    /// An Event of the type `Normal`.
    pub fn notice(about: impl Into<Subject>, reason: Reason, message: impl Into<String>) -> Self {
        Self::Event { about: about.into(), warning: false, reason, message: message.into() }
    }

    /// An Event of the type `Warning`.
    pub fn warning(about: impl Into<Subject>, reason: Reason, message: impl Into<String>) -> Self {
        Self::Event { about: about.into(), warning: true, reason, message: message.into() }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create(child) => {
                write!(f, "create {} {}", child.kind().name, child.metadata().name.as_deref().unwrap_or_default())
            }
            Self::Delete(target) => write!(f, "delete {} {}", target.kind.name, target.name),
            Self::ForceDelete(target) => write!(f, "force delete {} {}", target.kind.name, target.name),
            Self::Patch(target, _) => write!(f, "patch {} {}", target.kind.name, target.name),
            Self::Untaint { node, key } => write!(f, "lift {key} from {node}"),
            Self::Event { reason, message, .. } => write!(f, "record the Event {reason}: {message}"),
        }
    }
}

/// What one reconcile has decided. Its parts are applied in order, and the first that fails is the last.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan<S> {
    /// The effects that the status will say have happened.
    pub before: Vec<Effect>,
    /// All that Stowage owns of the status, if any of it changes. It is refused if the object has changed meanwhile.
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

impl<S: Serialize> Plan<S> {
    /// Logs each decision at `debug`. The status has the reasons, in its conditions.
    pub fn log(&self) {
        if self.writes_nothing() {
            tracing::debug!("decided to write nothing");
        }
        for effect in self.before.iter().chain(&self.effects) {
            let pod_spec = if let Effect::Create(Child::Pod(pod)) = effect { pod.spec.as_ref() } else { None };
            tracing::debug!(node = pod_spec.and_then(|spec| spec.node_name.as_deref()), "decided to {effect}");
        }
        if let Some(status) = &self.status {
            tracing::debug!(conditions = %serde_json::json!(status)["conditions"], "decided to write the status");
        }
    }
}

/// When to reconcile again even if nothing changes. By default, never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requeue {
    pub at: Option<Timestamp>,
    /// No change starts a reconcile for this long, so that changes which come together are handled together.
    pub pause: Duration,
}

impl Requeue {
    /// For a reconcile that has learned something which no watch will report.
    pub fn soon() -> Self {
        Self { at: Some(Timestamp::MIN), pause: Duration::milliseconds(200) }
    }

    /// Asks for a reconcile at `time`, unless an earlier one has been asked for.
    pub fn by(&mut self, time: Timestamp) {
        self.at = Some(self.at.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn merge(&mut self, other: Self) {
        self.at = self.at.into_iter().chain(other.at).min();
        self.pause = self.pause.max(other.pause);
    }

    pub fn with_pause(self, pause: Duration) -> Self {
        Self { pause: self.pause.max(pause), ..self }
    }

    /// Returns whether `deadline` has come. If it has not, asks for a reconcile at that time.
    pub fn reached_or_requeue(&mut self, deadline: Timestamp, now: Timestamp) -> bool {
        if now < deadline {
            self.by(deadline);
        }
        now >= deadline
    }
}
