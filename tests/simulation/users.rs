//! What users create, and how they edit, delete and recreate it at the worst moment.

use serde_json::{Value, json};
use stowage::api::{ImageJob, ImageList, NodeImagePolicy};
use stowage::eraser::ConfigMap;
use stowage::eraser::config::FILE;
use stowage::eraser::runs::LIST_NAME;

use crate::kueue::CHECK;
use crate::nodes::{APPS, MISSING, TAINT};
use crate::server::remove;
use crate::sim::{NAMESPACE, Sim, decode};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    PullContainer,
    Remover,
    Workload(&'static str),
    Policy,
    ImagePull,
    List,
    Schedule,
}

const POLICY: &str = "policy";

impl Sim {
    /// Two or three at a time: that is enough for a race, and keeps a schedule short.
    pub fn choose_cast(&mut self) {
        use Role::*;
        let (first, second) = (Workload("w1"), Workload("w2"));
        let casts: [&[Role]; 13] = [
            &[ImagePull],
            &[ImagePull],
            &[ImagePull, Remover],
            &[PullContainer, Remover],
            &[PullContainer, Remover],
            &[first],
            &[first, second],
            &[first, Remover],
            &[first, List],
            &[Policy],
            &[Policy, Remover],
            &[List, PullContainer],
            &[Schedule, PullContainer],
        ];
        self.cast = self.pick(&casts).to_vec();
        if self.one_in(8) {
            let extra = self.pick(&[PullContainer, Remover, second, Policy, ImagePull, List, Schedule]);
            self.cast.extend(Some(extra).filter(|extra| !self.cast.contains(extra)));
        }
        self.rng.shuffle(&mut self.cast);
    }

    /// Does nothing if it exists.
    pub fn create(&mut self, role: Role) {
        self.trace(format_args!("a user creates {role:?}"));
        match role {
            Role::PullContainer | Role::Remover if !self.jobs.truth.contains_key(&job_name(role)) => {
                self.create_job(role)
            }
            Role::Workload(name) if !self.tenants.keys().any(|key| key.ends_with(name)) => self.submit(name),
            Role::Policy if self.policies.truth.is_empty() => self.create_policy(),
            Role::ImagePull if self.pulls.truth.is_empty() => self.create_image_pull(),
            Role::List if self.lists.truth.is_empty() => {
                let spec = json!({"images": [self.pick(&["*", APPS[0]])]});
                let list: ImageList = self.admit(decode(&json!({"metadata": {"name": LIST_NAME}, "spec": spec})));
                self.lists.save(list);
            }
            Role::Schedule if self.sources.truth.is_empty() => {
                let file = json!({
                    "apiVersion": "eraser.sh/v1alpha3",
                    "manager": {"scheduling": {"repeatInterval": "1h", "beginImmediately": true}},
                    "components": {"collector": {"enabled": true}, "scanner": {"enabled": false}},
                });
                let metadata = json!({"name": "config", "namespace": NAMESPACE});
                let map: ConfigMap =
                    self.admit(decode(&json!({"metadata": metadata, "data": {FILE: file.to_string()}})));
                self.sources.save(map);
            }
            _ => {}
        }
    }

    fn common_spec(&mut self) -> Value {
        json!({
            "nodeSelector": self.one_in(3).then(|| json!({"pool": "x"})),
            "parallelism": self.rng.u8(1..=2),
            "nodeTimeout": if self.is_gentle { "30m" } else { "20s" },
        })
    }

    fn create_job(&mut self, role: Role) {
        let mut spec = self.common_spec();
        spec["retries"] = json!(self.rng.u8(..2));
        spec["ttlSecondsAfterFinished"] = json!(self.one_in(4).then(|| self.pick(&[0, 30])));
        if role == Role::PullContainer {
            spec["pull"] = json!([if self.mishap(6) { MISSING } else { self.pick(&APPS) }]);
            spec["pullMethod"] = json!(self.one_in(5).then_some("Kubelet"));
        }
        if role == Role::Remover || self.one_in(5) {
            spec["remove"] = json!(["*"]);
            spec["keep"] = json!(self.one_in(3).then(|| [self.pick(&APPS)]));
        }
        let job: ImageJob = self.submitted(&job_name(role), spec);
        self.jobs.save(job);
    }

    fn create_policy(&mut self) {
        let mut spec = self.common_spec();
        spec["pull"] = json!([self.pick(&APPS)]);
        spec["keep"] = json!(self.rng.bool().then(|| [self.pick(&APPS)]));
        spec["clean"] = json!(self.one_in(3).then(|| json!({"schedule": "0 * * * *"})));
        spec["startupTaint"] = json!(TAINT);
        let policy: NodeImagePolicy = self.submitted(POLICY, spec);
        self.policies.save(policy);
    }

    fn submitted<T: crate::table::Resource + serde::de::DeserializeOwned>(&mut self, name: &str, mut spec: Value) -> T {
        stowage::api::strip_nulls(&mut spec);
        self.trace(format_args!("  {spec}"));
        self.admit(decode(&json!({"metadata": {"name": name}, "spec": spec})))
    }

    pub fn meddle(&mut self) {
        let role = *self.rng.choice(&self.cast).unwrap();
        match self.rng.u8(..8) {
            0 => self.delete(role),
            1 | 2 => {
                self.delete(role);
                self.create(role);
            }
            3 => self.delete_something_else(role),
            4 => {
                self.create(role);
                self.restore_check();
            }
            _ => self.edit(role),
        }
    }

    fn delete(&mut self, role: Role) {
        self.trace(format_args!("a user deletes {role:?}"));
        self.count("objects deleted by users");
        let uid = match role {
            Role::PullContainer | Role::Remover => remove(&mut self.jobs, &job_name(role)),
            Role::Workload(name) => return self.withdraw(name),
            Role::Policy => remove(&mut self.policies, POLICY),
            Role::ImagePull => remove(&mut self.pulls, &crate::pulls::key()),
            Role::List => remove(&mut self.lists, LIST_NAME),
            Role::Schedule => {
                // The record of its runs goes with it.
                self.ledger.may_run_twice = true;
                remove(&mut self.sources, &format!("{NAMESPACE}/config"))
            }
        };
        self.deleted.extend(uid);
    }

    /// What the role depends on, or a job that Stowage may have made for it.
    fn delete_something_else(&mut self, role: Role) {
        let uid = if !matches!(role, Role::Workload(_)) {
            let Some(name) = self.rng.choice(self.jobs.truth.keys()).cloned() else { return };
            self.ledger.may_run_twice = true;
            remove(&mut self.jobs, &name)
        } else if self.rng.bool() {
            remove(&mut self.checks, CHECK)
        } else {
            remove(&mut self.configs, CHECK)
        };
        self.trace(format_args!("a user deletes {uid:?}, which {role:?} may need"));
        self.deleted.extend(uid);
        if self.rng.bool() {
            self.restore_check();
        }
    }

    fn edit(&mut self, role: Role) {
        let (image, parallelism) = (self.pick(&APPS), self.rng.u32(1..=3));
        self.trace(format_args!("a user edits {role:?} ({image}, {parallelism})"));
        match role {
            Role::PullContainer | Role::Remover if self.jobs.truth.contains_key(&job_name(role)) => {
                self.jobs.edit(&job_name(role), |job| {
                    job.spec.as_mut().unwrap().pace.parallelism = parallelism;
                    job.metadata.generation += 1;
                });
            }
            Role::Workload(name) => self.take_quota(name),
            Role::Policy if !self.policies.truth.is_empty() => self.policies.edit(POLICY, |policy| {
                (policy.spec.pulling.pull, policy.spec.pace.parallelism) = (vec![image.parse().unwrap()], parallelism);
                policy.metadata.generation += 1;
            }),
            Role::ImagePull if !self.pulls.truth.is_empty() => self.set_pulled_image(image),
            Role::List if !self.lists.truth.is_empty() => self.lists.edit(LIST_NAME, |list| {
                list.spec.images.push(image.to_owned());
                list.metadata.generation += 1;
            }),
            _ => {}
        }
    }

    /// What nothing can end without.
    pub fn repair(&mut self) {
        self.restore_check();
        self.revive_a_node();
        self.correct_typo();
    }
}

fn job_name(role: Role) -> String {
    format!("{role:?}").to_lowercase()
}
