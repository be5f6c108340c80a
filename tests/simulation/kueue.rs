//! Kueue: reserving quota, acting on answers, and the two ways in which it takes quota back.

use std::sync::Arc;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stowage::api::{AdmissionCheck, ImageCheckConfig, Store};
use stowage::controllers::workload::report::WorkloadStatus;
use stowage::kueue::{
    CHECK_PROGRESS, CONTROLLER_NAME, CheckEntry, CheckState, IMAGES_READY, KueueState, OurConditions,
    PARKED_ANNOTATION, Version, Workload,
};

use crate::nodes::{APPS, MISSING};
use crate::server::remove;
use crate::sim::{Sim, Step, decode};
use crate::users::Role;

pub const TEAM: &str = "team";
pub const CHECK: &str = "images";
pub const TIMEOUT_SECONDS: i64 = 120;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    #[default]
    Queued,
    Reserved,
    Admitted,
    /// Evicted, and still holding its quota.
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reservation {
    pub since: Timestamp,
    evictions: u32,
    pub pool: &'static str,
}

/// A Workload as Kueue knows it.
#[derive(Clone, Default)]
pub struct Tenant {
    metadata: Value,
    pub image: &'static str,
    pub stage: Stage,
    /// Whether `spec.active` is false. Such a workload is rejected, unless it is parked.
    pub is_inactive: bool,
    pub reservation: Option<Reservation>,
    evictions: u32,
    pub entry: CheckEntry,
    pub ours: Option<OurConditions>,
    requeue_at: Option<Timestamp>,
    /// The last reservation under which the entry was written.
    pub answered: Option<Reservation>,
    /// Kueue took the quota and left the answer, and Stowage has not written since.
    pub has_leftover: bool,
}

impl Tenant {
    pub fn is_parked(&self) -> bool {
        self.metadata["annotations"][PARKED_ANNOTATION].is_string()
    }

    fn workload(&self) -> Workload {
        let since = self.reservation.map(|it| it.since);
        let holds = [
            ("QuotaReserved", since.is_some()),
            ("Admitted", self.stage == Stage::Admitted),
            ("Evicted", self.stage == Stage::Leaving),
        ];
        let condition =
            |kind| json!({"type": kind, "status": "True", "reason": "", "message": "", "lastTransitionTime": since});
        let conditions: Value = holds.into_iter().filter(|it| it.1).map(|it| condition(it.0)).collect();
        let assignment = self.reservation.map(|it| json!([{"name": "main", "flavors": {"pods": it.pool}}]));
        let pod_set =
            json!({"name": "main", "count": 2, "template": {"spec": {"containers": [{"image": self.image}]}}});
        let workload = decode(&json!({
            "metadata": self.metadata,
            "spec": {"active": !self.is_inactive, "queueName": "local", "podSets": [pod_set]},
            "status": {
                "conditions": conditions,
                "admission": {"podSetAssignments": assignment},
                "schedulingStats": {"evictions": [{"count": self.evictions}]},
            },
        }));
        self.with_answer(workload)
    }

    fn with_answer(&self, workload: Workload) -> Workload {
        let (checks, ours) = ([self.entry.clone()].into(), self.ours.clone().map(Box::new));
        Workload { checks, ours, requeue_at: self.requeue_at, ..workload }
    }

    /// Erases an answer, but not a `Pending` message.
    fn evict(&mut self) {
        (self.stage, self.evictions) = (Stage::Leaving, self.evictions + 1);
        if self.entry.state != CheckState::Pending {
            self.entry = CheckEntry { name: CHECK.to_owned(), ..CheckEntry::default() };
        }
    }
}

fn store<T: DeserializeOwned, const N: usize>(objects: [(&str, Value); N]) -> Arc<Store<T>> {
    let entry = |(key, spec): (&str, Value)| (key.to_owned(), Arc::new(decode(&json!({"metadata": {}, "spec": spec}))));
    Arc::new(objects.map(entry).into())
}

impl Sim {
    pub fn install_kueue(&mut self) {
        if !self.cast.iter().any(|role| matches!(role, Role::Workload(_))) {
            return;
        }
        let groups = json!([{"coveredResources": ["pods"], "flavors": [{"name": "x"}, {"name": "y"}]}]);
        let queue = json!({"namespaceSelector": {}, "resourceGroups": groups, "admissionChecks": [CHECK]});
        self.queues = KueueState {
            version: self.pick(&[Version::Beta1, Version::Beta2]),
            cluster_queues: store([("main", queue)]),
            local_queues: store([("team/local", json!({"clusterQueue": "main"}))]),
            flavors: store(["x", "y"].map(|pool| (pool, json!({"nodeLabels": {"pool": pool}})))),
            namespaces: store([(TEAM, json!({}))]),
            ..KueueState::default()
        };
        self.uses_placeholders = self.one_in(4);
        self.restore_check();
    }

    /// Makes the check and its configuration, where they are missing.
    pub fn restore_check(&mut self) {
        if self.queues.flavors.is_empty() {
            return;
        }
        if self.checks.truth.is_empty() {
            let parameters = json!({"apiGroup": "stowage.dev", "kind": "ImageCheckConfig", "name": CHECK});
            let spec = json!({"controllerName": CONTROLLER_NAME, "retryDelayMinutes": 1, "parameters": parameters});
            let check: AdmissionCheck = self.admit(decode(&json!({"metadata": {"name": CHECK}, "spec": spec})));
            self.checks.save(check);
        }
        if self.configs.truth.is_empty() {
            let spec = json!({
                "placement": if self.uses_placeholders { "Placeholders" } else { "Candidates" },
                "warmAhead": self.rng.u8(..3),
                "timeout": format!("{TIMEOUT_SECONDS}s"),
                "onTimeout": self.pick(&["Admit", "Retry"]),
                "maxRetries": 1,
                "badImageGrace": "15s",
                "onBadImage": self.pick(&["Reject", "Admit"]),
            });
            let config: ImageCheckConfig = self.admit(decode(&json!({"metadata": {"name": CHECK}, "spec": spec})));
            self.configs.save(config);
        }
    }

    pub fn submit(&mut self, name: &str) {
        // The job outlives its workloads, so the garbage collector never takes their pods.
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": true});
        let metadata = json!({
            "name": name,
            "namespace": TEAM,
            "uid": self.new_uid(),
            "generation": 1,
            "creationTimestamp": self.second(),
            "ownerReferences": [owner],
        });
        let image = if self.mishap(5) { MISSING } else { self.pick(&APPS) };
        let entry = CheckEntry { name: CHECK.to_owned(), ..CheckEntry::default() };
        self.trace(format_args!("  {image}"));
        self.publish(&format!("{TEAM}/{name}"), Tenant { metadata, image, entry, ..Tenant::default() });
    }

    pub fn withdraw(&mut self, name: &str) {
        let key = format!("{TEAM}/{name}");
        self.tenants.remove(&key);
        self.deleted.extend(remove(&mut self.workloads, &key));
    }

    fn publish(&mut self, key: &str, tenant: Tenant) {
        self.trace(format_args!("  {key} is {:?} with {:?}", tenant.stage, tenant.reservation));
        self.workloads.save(tenant.workload());
        self.tenants.insert(key.to_owned(), tenant);
    }

    /// By preemption, or by stopping the queue, which leaves our answer in place.
    pub fn take_quota(&mut self, name: &str) {
        let key = format!("{TEAM}/{name}");
        let Some(mut tenant) = self.tenants.get(&key).cloned() else { return };
        match tenant.stage {
            Stage::Reserved if !self.one_in(3) => self.stop_queue(&mut tenant),
            Stage::Reserved | Stage::Admitted => tenant.evict(),
            Stage::Queued | Stage::Leaving => return,
        }
        self.publish(&key, tenant);
    }

    fn stop_queue(&mut self, tenant: &mut Tenant) {
        (tenant.stage, tenant.reservation) = (Stage::Queued, None);
        tenant.has_leftover = tenant.entry.state != CheckState::Pending;
        if tenant.has_leftover {
            self.count("answers left by Kueue");
        }
    }

    pub fn apply_answer(&mut self, key: &str, status: WorkloadStatus) {
        let mut tenant = self.tenants[key].clone();
        let before = tenant.entry.state;
        let ours = [IMAGES_READY, CHECK_PROGRESS].map(|kind| status.conditions.get(kind).cloned());
        if let [Some(images_ready), Some(check_progress)] = ours {
            tenant.ours = Some(OurConditions { images_ready, check_progress });
        }
        tenant.requeue_at = status.requeue_state.map(|state| state.requeue_at);
        if let Some(entry) = status.admission_checks.into_iter().next() {
            tenant.has_leftover &= tenant.reservation.is_none() && entry.state != CheckState::Pending;
            (tenant.entry, tenant.answered) = (entry, tenant.reservation.or(tenant.answered));
            self.check_answer(&tenant, before);
        }
        self.workloads.save(tenant.with_answer((*self.workloads.truth[key]).clone()));
        self.tenants.insert(key.to_owned(), tenant);
    }

    pub fn park_or_release(&mut self, key: &str, patch: &Value) {
        let mut tenant = self.tenants[key].clone();
        self.check_parking(&tenant, patch["spec"]["active"] == true);
        tenant.is_inactive = patch["spec"]["active"] == false;
        tenant.metadata["annotations"] = patch["metadata"]["annotations"].clone();
        tenant.metadata["generation"] = json!(tenant.metadata["generation"].as_i64().unwrap() + 1);
        stowage::api::strip_nulls(&mut tenant.metadata);
        self.publish(key, tenant);
    }

    pub fn next_requeue(&self) -> Option<i64> {
        let times = self.tenants.values().filter_map(|tenant| tenant.requeue_at).map(|time| time.as_millisecond());
        times.filter(|time| *time > self.clock).min()
    }

    pub fn offer_kueue(&mut self, steps: &mut Vec<Step>) {
        // Quota is scarce, which gives warming its chance.
        let has_quota = !self.tenants.is_empty() && (self.is_calm || self.one_in(3));
        for (key, tenant) in self.tenants.iter().filter(|_| !self.is_kueue_paused) {
            let can_move = match tenant.stage {
                Stage::Queued => {
                    has_quota
                        && !tenant.is_inactive
                        && matches!(tenant.entry.state, CheckState::Pending | CheckState::Ready)
                        && tenant.requeue_at.is_none_or(|time| time <= self.now())
                }
                Stage::Reserved => tenant.is_inactive || tenant.entry.state != CheckState::Pending,
                Stage::Leaving => true,
                Stage::Admitted => false,
            };
            if can_move {
                steps.push(Step::Kueue(key.clone()));
            }
        }
    }

    pub fn kueue(&mut self, key: &str) {
        let mut tenant = self.tenants[key].clone();
        match (tenant.stage, tenant.entry.state) {
            (Stage::Queued, _) => {
                let (since, evictions, pool) = (self.second(), tenant.evictions, self.pick(&["x", "y"]));
                (tenant.stage, tenant.reservation) = (Stage::Reserved, Some(Reservation { since, evictions, pool }));
            }
            (Stage::Leaving, _) => (tenant.stage, tenant.reservation) = (Stage::Queued, None),
            _ if tenant.is_inactive => tenant.evict(),
            _ if self.mishap(3) => self.stop_queue(&mut tenant),
            // Another check is still open.
            (_, CheckState::Ready) if self.mishap(2) => return,
            (_, CheckState::Ready) => {
                self.check_admission(&tenant);
                tenant.stage = Stage::Admitted;
            }
            (_, state) => {
                tenant.is_inactive = state == CheckState::Rejected;
                tenant.evict();
            }
        }
        self.publish(key, tenant);
    }
}
