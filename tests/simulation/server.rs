//! The API server, with its preconditions, and the garbage collector.

use std::fmt;

use serde_json::Value;
use stowage::api::{
    AdmissionCheckStatus, ImageJob, ImageJobStatus, ImageListStatus, ImagePullStatus, Kind, Meta, PolicyStatus, Target,
};
use stowage::cluster::{Child, Effect};
use stowage::controllers::workload::report;
use stowage::eraser::ConfigMap;
use stowage::pods::Pod;

use crate::nodes::Duty;
use crate::sim::{Sim, Step, decode};
use crate::table::{Resource, Table, key_of};

pub enum Write {
    Status(Target, Status),
    Act(Effect),
}

pub enum Status {
    Job(Box<ImageJobStatus>),
    Workload(report::WorkloadStatus),
    Check(AdmissionCheckStatus),
    Policy(Box<PolicyStatus>),
    Pull(Box<ImagePullStatus>),
    List(ImageListStatus),
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(target, status) => {
                let mut status = match status {
                    Status::Job(status) => serde_json::json!(status),
                    Status::Workload(status) => serde_json::json!(status),
                    Status::Check(status) => serde_json::json!(status),
                    Status::Policy(status) => serde_json::json!(status),
                    Status::Pull(status) => serde_json::json!(status),
                    Status::List(status) => serde_json::json!(status),
                };
                stowage::api::strip_nulls(&mut status);
                write!(f, "status of {} over version {}: {status}", target.name, target.resource_version)
            }
            Self::Act(effect) => effect.fmt(f),
        }
    }
}

/// Edits the object, unless it has changed since it was seen.
fn update<T: Resource>(table: &mut Table<T>, target: &Target, is_heard: bool, change: impl FnOnce(&mut T)) -> bool {
    let is_current = table.unchanged(target).is_some();
    if is_current {
        table.edit(&key_of(target), change);
        table.reply(is_heard);
    }
    is_current
}

/// Deletes the object at once, and returns its UID.
pub fn remove<T: Resource>(table: &mut Table<T>, key: &str) -> Option<String> {
    let uid = table.truth.get(key)?.meta().uid.clone();
    table.put(key, None);
    Some(uid)
}

impl Sim {
    /// Returns false on a conflict.
    pub fn serve(&mut self, write: Write, is_heard: bool) -> bool {
        let is_accepted = match write {
            Write::Status(target, status) => self.apply_status(&target, status, is_heard),
            Write::Act(effect) => self.act(effect, is_heard),
        };
        if !is_accepted {
            self.trace(format_args!("  conflict"));
            self.count("stale writes refused");
        }
        is_accepted
    }

    pub fn serve_late(&mut self) {
        let write = self.late.remove(0);
        self.trace(format_args!("  late: {write}"));
        // It may come after its own retry has been run and tidied away.
        self.ledger.may_run_twice |= matches!(write, Write::Act(Effect::Create(Child::Job(_))));
        self.serve(write, false);
    }

    fn apply_status(&mut self, target: &Target, status: Status, is_heard: bool) -> bool {
        match status {
            Status::Job(status) => {
                let Some(job) = self.jobs.unchanged(target) else { return false };
                self.check_job_status(&job, &status);
                update(&mut self.jobs, target, is_heard, |job| job.status = Some(*status))
            }
            Status::Workload(status) => {
                let is_current = self.workloads.unchanged(target).is_some();
                if is_current {
                    self.apply_answer(&key_of(target), status);
                    self.workloads.reply(is_heard);
                }
                is_current
            }
            Status::Check(status) => update(&mut self.checks, target, is_heard, |it| it.status = status),
            Status::Policy(status) => update(&mut self.policies, target, is_heard, |it| it.status = *status),
            Status::Pull(status) => {
                let Some(pull) = self.pulls.unchanged(target) else { return false };
                self.check_pull_status(&pull, &status);
                update(&mut self.pulls, target, is_heard, |pull| pull.status = *status)
            }
            Status::List(status) => update(&mut self.lists, target, is_heard, |it| it.status = Some(status)),
        }
    }

    fn act(&mut self, effect: Effect, is_heard: bool) -> bool {
        match effect {
            Effect::Create(child) => self.create_child(child.kind(), &serde_json::json!(child), is_heard),
            Effect::Delete(target) if target.kind == Kind::IMAGE_JOB => {
                if self.jobs.find(&target).is_some() {
                    self.deleted.extend(remove(&mut self.jobs, &target.name));
                }
            }
            Effect::Delete(target) => self.delete_pod(&target, true, is_heard),
            Effect::ForceDelete(target) => self.delete_pod(&target, false, is_heard),
            Effect::Patch(target, patch) if target.kind == Kind::CONFIG_MAP => {
                // This cache takes in no replies.
                return update(&mut self.states, &target, false, |state| state.data = decode(&patch["data"]));
            }
            Effect::Patch(target, patch) if target.kind != Kind::IMAGE_JOB => {
                if self.workloads.unchanged(&target).is_none() {
                    return !self.workloads.truth.contains_key(&key_of(&target));
                }
                self.park_or_release(&key_of(&target), &patch);
                self.workloads.reply(is_heard);
            }
            Effect::Patch(target, mut patch) => {
                let Some(job) = self.jobs.find(&target) else { return !self.jobs.truth.contains_key(&target.name) };
                if let Some(annotations) = patch["metadata"].get("annotations") {
                    self.jobs.edit(&target.name, |job| job.metadata.annotations = decode(annotations));
                    self.jobs.reply(is_heard);
                    return true;
                }
                let mut spec = serde_json::json!(job.spec);
                spec.as_object_mut().unwrap().append(patch["spec"].as_object_mut().unwrap());
                self.jobs.edit(&target.name, |job| {
                    job.spec = decode(&spec);
                    job.metadata.generation += 1;
                });
                self.jobs.reply(is_heard);
            }
            Effect::Untaint { node, key } => {
                if self.edit_node(&node, |node| node.taints.retain(|taint| taint.key != key)) {
                    self.nodes.reply(is_heard);
                    self.count("taints lifted");
                }
            }
            Effect::Event { .. } => {}
        }
        true
    }

    /// Fills in what the server does for a new object.
    pub fn admit<T: Resource>(&mut self, mut object: T) -> T {
        let meta = object.meta_mut();
        (meta.uid, meta.generation, meta.creation_timestamp) = (self.new_uid(), 1, self.second());
        object
    }

    pub fn new_uid(&mut self) -> String {
        self.uids += 1;
        format!("u{}", self.uids)
    }

    fn create_child(&mut self, kind: Kind, manifest: &Value, is_heard: bool) {
        if kind == Kind::POD {
            let pod: Pod = self.admit(decode(manifest));
            if !self.pods.truth.contains_key(&pod.metadata.key()) {
                self.duties.insert(pod.metadata.uid.clone(), Duty::of(manifest));
                self.check_new_pod(&pod);
                self.pods.save(pod);
                self.pods.reply(is_heard);
            }
        } else if kind == Kind::IMAGE_JOB {
            let job: ImageJob = self.admit(decode(manifest));
            if !self.jobs.truth.contains_key(&job.metadata.name) {
                self.check_new_job(&job);
                self.jobs.save(job);
                self.jobs.reply(is_heard);
            }
        } else {
            let state: ConfigMap = self.admit(decode(manifest));
            if !self.states.truth.contains_key(&state.metadata.key()) {
                self.states.save(state);
            }
        }
    }

    /// With grace, a pod that may be running stays until its kubelet lets it go.
    pub fn delete_pod(&mut self, target: &Target, has_grace: bool, is_heard: bool) {
        let (Some(pod), now) = (self.pods.find(target), self.second()) else { return };
        self.pods.edit(&key_of(target), |pod| _ = pod.metadata.deletion_timestamp.get_or_insert(now));
        self.pods.reply(is_heard);
        if !has_grace || pod.node.is_empty() || pod.is_finished() {
            self.pods.put(&key_of(target), None);
        }
    }

    pub fn is_ownerless(&self, meta: &Meta) -> bool {
        !meta.owner_references.is_empty() && meta.owner_references.iter().all(|it| self.deleted.contains(&it.uid))
    }

    fn garbage(&self) -> Vec<(Kind, String)> {
        let mut found = Vec::new();
        if self.deleted.is_empty() {
            return found;
        }
        for (key, pod) in &self.pods.truth {
            if self.is_stranded(pod) || self.is_ownerless(&pod.metadata) && !pod.metadata.is_deleting() {
                found.push((Kind::POD, key.clone()));
            }
        }
        let jobs = self.jobs.truth.iter().map(|(key, it)| (Kind::IMAGE_JOB, key, &it.metadata));
        let states = self.states.truth.iter().map(|(key, it)| (Kind::CONFIG_MAP, key, &it.metadata));
        let full_inventories = self.full_inventories.iter().map(|(key, it)| (Kind::INVENTORY, key, &it.metadata));
        let others = jobs.chain(states).chain(full_inventories).filter(|it| self.is_ownerless(it.2));
        found.extend(others.map(|(kind, key, _)| (kind, key.clone())));
        found
    }

    fn is_stranded(&self, pod: &Pod) -> bool {
        !pod.node.is_empty() && !self.nodes.truth.contains_key(&pod.node)
    }

    pub fn offer_server(&self, steps: &mut Vec<Step>) {
        if !self.late.is_empty() {
            steps.push(Step::ServeLate);
        }
        if !self.garbage().is_empty() {
            steps.push(Step::Collect);
        }
    }

    pub fn collect_garbage(&mut self) {
        let garbage = self.garbage();
        let (kind, key) = self.rng.choice(garbage).unwrap();
        self.trace(format_args!("  {} {key}", kind.name));
        if kind == Kind::POD {
            let pod = self.pods.truth[&key].clone();
            self.delete_pod(&kind.target(&pod.metadata), !self.is_stranded(&pod), false);
        } else if kind == Kind::IMAGE_JOB {
            self.deleted.extend(remove(&mut self.jobs, &key));
        } else if kind == Kind::CONFIG_MAP {
            self.states.put(&key, None);
        } else {
            self.full_inventories.remove(&key);
            self.inventories.put(&key, None);
        }
    }
}
