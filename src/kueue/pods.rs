//! The pods and StatefulSets that Kueue manages. A Workload has only a copy of their specs, which Kueue does not update.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::api::{Meta, Object};
use crate::image::Fingerprint;
use crate::nodes::Resources;
use crate::tenants::{PodSet, Template};

/// Plain pods, and those of pod groups, Deployments, StatefulSets and LeaderWorkerSets.
pub(super) const QUEUED_PODS: &str = "kueue.x-k8s.io/managed=true";
/// The pods of Jobs and their like, which exist only once their workload is admitted.
pub(super) const JOB_PODS: &str = "kueue.x-k8s.io/podset,!kueue.x-k8s.io/managed";
pub(super) const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";
/// The labels and annotations that name a pod's Workload, the most telling first.
const WORKLOAD_KEYS: [&str; 3] =
    ["kueue.x-k8s.io/workload", "kueue.x-k8s.io/prebuilt-workload-name", "kueue.x-k8s.io/pod-group-name"];

/// A pod of a Kueue workload, as the caches hold it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub struct KueuePod {
    pub namespace: Box<str>,
    /// The name of its Workload, if it says.
    pub workload: Option<Box<str>>,
    /// The UID of its Workload's owner: its own if Kueue queues the pod itself, and else its controller's.
    pub owner_uid: Box<str>,
    /// It is empty until the pod is scheduled.
    pub node: Box<str>,
    pub is_deleting: bool,
    pub requests: Resources,
    pub images: Box<[Fingerprint]>,
    /// Kept only while the pod has no node.
    pub waiting: Option<Box<WaitingPod>>,
}

/// What the check reads of a pod that waits for admission.
#[derive(Clone, Debug, PartialEq)]
pub struct WaitingPod {
    pub spec: PodSet,
    /// The name of its pod set, in a group.
    pub role: Option<Box<str>>,
    /// The kind of serving workload that it belongs to, in Kueue's words, such as `deployment`.
    pub serves: Option<Box<str>>,
}

impl KueuePod {
    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        let names = self.namespace.len() + self.workload.as_ref().map_or(0, |it| it.len()) + self.owner_uid.len();
        let waiting = self.waiting.as_ref().map_or(0, |it| it.spec.footprint() + 1500);
        size_of::<Self>() + names + self.node.len() + self.requests.heap_bytes() + size_of_val(&*self.images) + waiting
    }
}

impl TryFrom<Box<RawValue>> for KueuePod {
    type Error = serde_json::Error;

    fn try_from(json: Box<RawValue>) -> serde_json::Result<Self> {
        // A pod has a `metadata` and a `spec`, and so reads as a template too.
        let spec = PodSet::from(serde_json::from_str::<Template>(json.get())?);
        let Object { metadata, .. } = serde_json::from_str::<Object<IgnoredAny, IgnoredAny>>(json.get())?;
        let Meta { labels, annotations, .. } = &metadata;
        let is_queued_itself = labels.get("kueue.x-k8s.io/managed").is_some();
        let owner = metadata.controller().filter(|_| !is_queued_itself).map_or(&metadata.uid, |owner| &owner.uid);
        let is_serving_group = annotations.get("kueue.x-k8s.io/pod-group-serving") == Some("true");
        let serves = annotations.get("kueue.x-k8s.io/pod-suspending-parent").or(is_serving_group.then_some("group"));
        let (role, serves) = (annotations.get("kueue.x-k8s.io/role-hash").map(Into::into), serves.map(Into::into));
        Ok(Self {
            namespace: metadata.namespace.as_str().into(),
            workload: WORKLOAD_KEYS.iter().find_map(|key| annotations.get(key).or(labels.get(key))).map(Into::into),
            owner_uid: owner.as_str().into(),
            node: spec.node_name.clone(),
            is_deleting: metadata.is_deleting(),
            requests: spec.requests(),
            images: spec.images().map(Fingerprint::of).collect(),
            waiting: spec.node_name.is_empty().then(|| Box::new(WaitingPod { spec, role, serves })),
        })
    }
}

/// A StatefulSet as the cache holds it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<StatefulSetSpec, IgnoredAny>")]
pub struct StatefulSet {
    /// Nothing is kept of one that Kueue does not manage.
    pub queued: Option<Box<QueuedSet>>,
}

/// A StatefulSet that Kueue manages.
#[derive(Clone, Debug, PartialEq)]
pub struct QueuedSet {
    pub namespace: String,
    pub uid: String,
    pub template: PodSet,
}

impl StatefulSet {
    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>() + self.queued.as_ref().map_or(0, |set| 200 + set.template.footprint())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatefulSetSpec {
    template: Template,
}

impl From<Object<StatefulSetSpec, IgnoredAny>> for StatefulSet {
    fn from(Object { metadata: Meta { namespace, uid, .. }, spec, .. }: Object<StatefulSetSpec, IgnoredAny>) -> Self {
        let is_queued = spec.template.is_suspended_by_kueue();
        Self { queued: is_queued.then(|| Box::new(QueuedSet { namespace, uid, template: spec.template.into() })) }
    }
}
