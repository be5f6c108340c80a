//! A Workload, cut down to what planners read.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::limits::{self, MAX_POD_SETS};
use super::topology::Topology;
use crate::api::{Condition, ConditionStatus, Duration, Labels, Meta, Object, Reason, Toleration, migrations, text};
use crate::tenants::PodSet;
use crate::tenants::lenient::{Lenient, at_most, truncated};
use crate::tenants::pod_set::tolerations_bytes;

pub const IMAGES_READY: &str = "stowage.dev/ImagesReady";
/// The condition in whose message the check keeps what it must remember across evictions.
pub const CHECK_PROGRESS: &str = "stowage.dev/CheckProgress";
/// On a workload that Stowage has deactivated for a bad image, and will reactivate: since when.
pub const PARKED_ANNOTATION: &str = "stowage.dev/parked";

/// Kueue allows 8.
const MAX_CHECKS: usize = 32;
/// Longer than any object's name, or any condition's reason of ours.
const MAX_NAME_BYTES: usize = 320;
/// No message of ours is longer, so those are read back as they were written.
const MAX_MESSAGE_BYTES: usize = 2048;
/// A workload of this size is still checked when its namespace has used up its share of the cache.
const SMALL_BYTES: usize = 8 << 10;

/// A Workload as the cache holds it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, Status>")]
pub struct Workload {
    /// With no labels or annotations, and only the owner that it stands for.
    pub metadata: Meta,
    pub phase: WorkloadPhase,
    pub queue: Box<str>,
    pub priority: i32,
    /// Its place among workloads of its priority.
    pub queued_since: Timestamp,
    /// It replaces a running workload, which an eviction would stop.
    pub is_slice: bool,
    /// None are kept of a workload that has finished.
    pub pod_sets: Box<[PodSet]>,
    pub reservation: Option<Box<Reservation>>,
    pub checks: Box<[CheckEntry]>,
    pub ours: Option<Box<OurConditions>>,
    pub requeue_at: Option<Timestamp>,
    /// Set while it bears [`PARKED_ANNOTATION`], and is neither finished nor being deleted.
    pub parking: Option<Parking>,
    pub outlook: Outlook,
    /// Why it has no pod sets here: a field cannot be decoded, or it is too large. The check lets it through.
    pub unreadable: Option<Box<str>>,
}

/// Where a workload that Stowage has parked stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parking {
    Since(Timestamp),
    /// Someone else has reactivated it, and left the annotation.
    Overruled,
}

/// What Kueue has said of a waiting workload's chances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outlook {
    /// Its scheduler has not come to it.
    #[default]
    Unknown,
    /// It waits for quota that others hold.
    Waiting,
    /// It is held or gated, or it asks for what its queue can never give.
    Blocked,
}

impl Outlook {
    fn of(metadata: &Meta, conditions: &[Condition]) -> Self {
        let find = |kind: &str| conditions.iter().find(|condition| condition.kind == kind);
        let is_gated = metadata.annotations.get("kueue.x-k8s.io/admission-gated-by").is_some_and(|it| !it.is_empty())
            || find("WaitingForReplacementPods").is_some_and(|it| it.status == ConditionStatus::True);
        // Kueue gives these causes only in words, one for each flavor that it has tried.
        let lasting = ["maximum capacity", "unavailable in ClusterQueue", "validation failed", "satisfy LimitRange"];
        let is_hopeless =
            |message: &str| lasting.iter().any(|words| message.contains(words)) && !message.contains("unused quota");
        match find("QuotaReserved") {
            _ if is_gated => Self::Blocked,
            Some(quota) if quota.reason == "OnHold" || is_hopeless(&quota.message) => Self::Blocked,
            Some(_) => Self::Waiting,
            None => Self::Unknown,
        }
    }
}

/// The conditions that Stowage sets on a Workload.
#[derive(Clone, Debug, PartialEq)]
pub struct OurConditions {
    pub images_ready: Condition,
    pub check_progress: Condition,
}

impl OurConditions {
    fn among(conditions: &[Condition]) -> Option<Self> {
        let find = |kind: &str| conditions.iter().find(|condition| condition.kind == kind).cloned();
        let images_ready = find(IMAGES_READY)?;
        if let Some(check_progress) = find(CHECK_PROGRESS) {
            return Some(Self { images_ready, check_progress });
        }
        let (images_ready, progress) = migrations::split_check_progress(images_ready);
        let check_progress = Condition {
            kind: CHECK_PROGRESS.to_owned(),
            status: ConditionStatus::True,
            reason: Reason::Recorded.to_string(),
            message: progress,
            ..images_ready.clone()
        };
        Some(Self { images_ready, check_progress })
    }
}

impl Workload {
    /// The condition that tells users about the workload's images.
    pub fn images_ready(&self) -> Option<&Condition> {
        self.ours.as_ref().map(|ours| &ours.images_ready)
    }

    /// Whether it waits for a check's answer, holds one that is left over from an earlier reservation, or is parked.
    pub fn concerns_checks(&self) -> bool {
        let has_leftover =
            self.phase == WorkloadPhase::Queued && self.checks.iter().any(|entry| entry.state != CheckState::Pending);
        self.phase == WorkloadPhase::Reserved && !self.checks.is_empty() || has_leftover || self.parking.is_some()
    }

    /// What is kept of a workload whose namespace has used up its share of the cache: enough to answer Kueue.
    pub(super) fn reduced(self) -> Option<Self> {
        if !self.concerns_checks() {
            return None;
        }
        if self.footprint() <= SMALL_BYTES {
            return Some(self);
        }
        Some(self.into_unreadable("its namespace has more workloads than Stowage keeps in memory".to_owned()))
    }

    fn into_unreadable(mut self, cause: String) -> Self {
        for entry in &mut self.checks {
            entry.pod_set_updates = Vec::new();
        }
        if let Some(reservation) = &mut self.reservation {
            reservation.assignments = Vec::new();
        }
        Self { pod_sets: Box::default(), unreadable: Some(cause.into()), ..self }
    }
}

/// Where a workload is on its way through Kueue, as its conditions show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WorkloadPhase {
    Queued,
    /// Holds quota, and waits for its checks.
    Reserved,
    Admitted,
    /// Still holds quota, but is being evicted, deactivated or deleted.
    Leaving,
    /// Finished, or inactive.
    #[default]
    Idle,
}

/// The quota that a workload holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    /// Tells this reservation from every other, even one made in the same second.
    pub key: String,
    pub since: Timestamp,
    pub admitted: Option<Timestamp>,
    /// When its `maximumExecutionTimeSeconds` runs out, once it is admitted.
    pub deadline: Option<Timestamp>,
    pub assignments: Vec<Assignment>,
}

/// The flavors and the topology that a reservation gives one pod set.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Assignment {
    pub name: String,
    pub count: Option<u32>,
    /// By resource.
    flavors: BTreeMap<String, String>,
    pub topology_assignment: Option<Topology>,
    pub delayed_topology_request: Option<String>,
}

impl Assignment {
    pub fn flavors(&self) -> BTreeSet<&str> {
        self.flavors.values().map(String::as_str).collect()
    }

    /// Roughly how many bytes it takes in memory.
    pub(super) fn footprint(&self) -> usize {
        let flavors =
            self.flavors.iter().map(|(resource, flavor)| 2 * size_of::<String>() + resource.len() + flavor.len());
        size_of::<Self>()
            + self.name.len()
            + flavors.sum::<usize>()
            + self.topology_assignment.as_ref().map_or(0, Topology::heap_bytes)
            + self.delayed_topology_request.as_ref().map_or(0, String::len)
    }
}

/// Serializes as exactly the fields that we apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CheckEntry {
    pub name: String,
    pub state: CheckState,
    pub message: String,
    pub last_transition_time: Timestamp,
    #[serde(skip_serializing)]
    pub pod_set_updates: Vec<PodSetUpdate>,
}

/// A check's answer for a workload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckState {
    #[default]
    Pending,
    Ready,
    Retry,
    Rejected,
}

/// What another check adds to a pod set's node selector and tolerations.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSetUpdate {
    pub name: String,
    pub node_selector: Labels,
    pub tolerations: Vec<Toleration>,
}

// A workload holds quota until it has an answer. So each field is decoded on its own, and one that fails leaves the
// metadata, the reservation and the checks' entries known.

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    active: Lenient<Option<bool>>,
    queue_name: Lenient<String>,
    priority: Lenient<i32>,
    pod_sets: Lenient<PodSets>,
    maximum_execution_time_seconds: Lenient<Option<u32>>,
}

#[derive(Default, Deserialize)]
#[serde(transparent)]
struct PodSets(#[serde(deserialize_with = "at_most::<MAX_POD_SETS, _, _>")] Vec<PodSet>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<EncodedCondition>,
    admission: Lenient<Value>,
    admission_checks: Vec<EncodedEntry>,
    requeue_state: Lenient<RequeueState>,
    scheduling_stats: Lenient<Statistics>,
    /// `v1beta1` has a letter too many.
    #[serde(alias = "accumulatedPastExexcutionTimeSeconds")]
    accumulated_past_execution_time_seconds: Lenient<Option<u32>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EncodedCondition {
    r#type: String,
    status: Lenient<ConditionStatus>,
    reason: Lenient<String>,
    message: Lenient<String>,
    last_transition_time: Lenient<Timestamp>,
    observed_generation: Lenient<Option<i64>>,
}

impl From<EncodedCondition> for Condition {
    fn from(encoded: EncodedCondition) -> Self {
        Self {
            kind: encoded.r#type,
            status: encoded.status.or_default(),
            reason: truncated(encoded.reason.or_default(), MAX_NAME_BYTES),
            message: truncated(encoded.message.or_default(), MAX_MESSAGE_BYTES),
            last_transition_time: encoded.last_transition_time.or_default(),
            observed_generation: encoded.observed_generation.or_default(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EncodedEntry {
    name: String,
    state: Lenient<CheckState>,
    message: Lenient<String>,
    last_transition_time: Lenient<Timestamp>,
    pod_set_updates: Lenient<Vec<PodSetUpdate>>,
}

impl EncodedEntry {
    fn decode(self, problem: &mut Option<String>) -> CheckEntry {
        CheckEntry {
            name: truncated(self.name, MAX_NAME_BYTES),
            state: self.state.or_default(),
            message: truncated(self.message.or_default(), MAX_MESSAGE_BYTES),
            last_transition_time: self.last_transition_time.or_default(),
            pod_set_updates: self.pod_set_updates.or_note("status.admissionChecks[].podSetUpdates", problem),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RequeueState {
    requeue_at: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Statistics {
    evictions: Vec<Evictions>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Evictions {
    count: i32,
}

#[derive(Default, Deserialize)]
#[serde(transparent)]
struct Assignments(#[serde(deserialize_with = "at_most::<MAX_POD_SETS, _, _>")] Vec<Assignment>);

fn assignments_of(admission: &Value, problem: &mut Option<String>) -> Vec<Assignment> {
    let decoded = Lenient::<Option<Assignments>>::decode(&admission["podSetAssignments"]);
    let Assignments(assignments) = decoded.or_note("status.admission.podSetAssignments", problem).unwrap_or_default();
    assignments
}

/// Drops what no planner reads, all of which a tenant can make large.
fn trimmed(metadata: Meta) -> Meta {
    let owner = metadata.controller().or(metadata.owner_references.first()).filter(|owner| owner.is_plausible());
    let owner_references = owner.into_iter().cloned().collect();
    Meta { labels: Labels::default(), annotations: Labels::default(), owner_references, ..metadata }
}

impl From<Object<Spec, Status>> for Workload {
    fn from(Object { metadata, spec, status }: Object<Spec, Status>) -> Self {
        let mut problem = None;
        let conditions: Vec<_> = status.conditions.into_iter().map(Condition::from).collect();
        let condition = |kind: &str| conditions.iter().find(|condition| condition.kind == kind);
        let held = |kind| condition(kind).filter(|condition| condition.status == ConditionStatus::True);
        let is_inactive = spec.active.or_note("spec.active", &mut problem) == Some(false);
        let is_stopping = is_inactive || held("DeactivationTarget").is_some() || metadata.is_deleting();
        let phase = match held("QuotaReserved") {
            _ if held("Finished").is_some() => WorkloadPhase::Idle,
            None if is_stopping => WorkloadPhase::Idle,
            None => WorkloadPhase::Queued,
            Some(_) if is_stopping || held("Evicted").is_some() => WorkloadPhase::Leaving,
            Some(_) if held("Admitted").is_some() => WorkloadPhase::Admitted,
            Some(_) => WorkloadPhase::Reserved,
        };
        let PodSets(pod_sets) = spec.pod_sets.or_note("spec.podSets", &mut problem);
        let admission = status.admission.or_note("status.admission", &mut problem);
        let statistics = status.scheduling_stats.or_note("status.schedulingStats", &mut problem);
        let reservation = held("QuotaReserved").map(|quota| {
            let evictions: i64 = statistics.evictions.iter().map(|each| i64::from(each.count)).sum();
            let since = quota.last_transition_time;
            let key =
                text::digest(&[&metadata.uid, &since.to_string(), &evictions.to_string(), &admission.to_string()], 10);
            let admitted = held("Admitted").map(|admitted| admitted.last_transition_time);
            let used = status.accumulated_past_execution_time_seconds.or_default().unwrap_or(0);
            let left = spec.maximum_execution_time_seconds.or_default().map(|most| most.saturating_sub(used));
            let deadline = admitted.zip(left).map(|(start, left)| Duration::seconds(left.into()).after(start));
            Box::new(Reservation {
                key,
                since,
                admitted,
                deadline,
                assignments: assignments_of(&admission, &mut problem),
            })
        });
        let sent_back =
            held("Evicted").filter(|evicted| matches!(evicted.reason.as_str(), "AdmissionCheck" | "PodsReadyTimeout"));
        let entries = status.admission_checks.into_iter().take(MAX_CHECKS);
        let is_over = held("Finished").is_some() || metadata.is_deleting();
        let parking = metadata.annotations.get(PARKED_ANNOTATION).filter(|_| !is_over).map(|since| match is_inactive {
            true => Parking::Since(since.parse().unwrap_or_default()),
            false => Parking::Overruled,
        });
        let workload = Self {
            phase,
            parking,
            outlook: Outlook::of(&metadata, &conditions),
            queue: truncated(spec.queue_name.or_note("spec.queueName", &mut problem), MAX_NAME_BYTES).into(),
            priority: spec.priority.or_note("spec.priority", &mut problem),
            queued_since: sent_back.map_or(metadata.creation_timestamp, |evicted| evicted.last_transition_time),
            is_slice: metadata.annotations.get("kueue.x-k8s.io/workload-slice-replacement-for").is_some(),
            pod_sets: if held("Finished").is_some() { Box::default() } else { pod_sets.into() },
            reservation,
            ours: OurConditions::among(&conditions).map(Box::new),
            requeue_at: status.requeue_state.or_note("status.requeueState", &mut problem).requeue_at,
            checks: entries.map(|entry| entry.decode(&mut problem)).collect(),
            metadata: trimmed(metadata),
            unreadable: None,
        };
        match problem.or_else(|| limits::exceeded(&workload.pod_sets, workload.footprint())) {
            Some(cause) => workload.into_unreadable(cause),
            None => workload,
        }
    }
}

fn conditions_bytes(ours: &OurConditions) -> usize {
    let texts = [&ours.images_ready, &ours.check_progress].map(|it| it.reason.len() + it.message.len());
    size_of::<OurConditions>() + texts.iter().sum::<usize>()
}

fn check_bytes(entry: &CheckEntry) -> usize {
    let updates = entry.pod_set_updates.iter().map(|update| {
        size_of_val(update)
            + update.name.len()
            + update.node_selector.heap_bytes()
            + tolerations_bytes(&update.tolerations)
    });
    size_of::<CheckEntry>() + entry.name.len() + entry.message.len() + updates.sum::<usize>()
}

impl Workload {
    /// Roughly how many bytes it takes in a cache.
    pub fn footprint(&self) -> usize {
        let assignments = self.reservation.iter().flat_map(|reservation| &reservation.assignments);
        size_of::<Workload>()
            + self.metadata.heap_bytes()
            + self.queue.len()
            + self.unreadable.as_ref().map_or(0, |cause| cause.len())
            + self.ours.as_deref().map_or(0, conditions_bytes)
            + self.pod_sets.iter().map(PodSet::footprint).sum::<usize>()
            + self.checks.iter().map(check_bytes).sum::<usize>()
            + assignments.map(|assignment| assignment.footprint()).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn past_its_namespaces_share_a_workload_is_kept_only_to_be_answered() {
        let reduced = |conditions: &[&str], image: &str| {
            let conditions: Value = conditions.iter().map(|kind| json!({"type": kind, "status": "True"})).collect();
            let workload: Workload = from_json(json!({
                "metadata": {},
                "spec": {"podSets": [{"template": {"spec": {"containers": [{"image": image}]}}}]},
                "status": {"conditions": conditions, "admissionChecks": [{"name": "images"}]},
            }));
            workload.reduced()
        };
        assert_eq!(reduced(&[], "a"), None);
        assert_eq!(reduced(&["QuotaReserved", "Admitted"], "a"), None);
        assert_eq!(reduced(&["QuotaReserved"], "a").unwrap().pod_sets.len(), 1);
        let large = reduced(&["QuotaReserved"], &"g".repeat(SMALL_BYTES)).unwrap();
        assert!(large.unreadable.is_some() && large.concerns_checks() && large.footprint() < 1024);
    }
}
