//! The I/O that each controller's `mod.rs` does around its view and its planner, against the model.

use std::collections::BTreeMap;
use std::sync::Arc;

use stowage::api::{ImageInventory, ImageJob, ImageJobStatus, Kind, Meta, NodeTask, Owner, Reason};
use stowage::cluster::Effect;
use stowage::context::ClusterState;
use stowage::controllers::job::inventory;
use stowage::controllers::job::names::pod_name;
use stowage::controllers::job::order::{Inputs, PodBuilder};
use stowage::controllers::job::view::{PodReports, WorkerState};
use stowage::controllers::{check, job, list, policy, pull, schedule, workload};
use stowage::nodes::visits::IdleNodes;
use stowage::pods::{Pod, State, WORKER};
use stowage::protect::{Protection, TenantImages};
use stowage::protocol::{Fault, Record};

use crate::manager::{Chain, Key, Pass, Work, sends};
use crate::server::{Status, Write};
use crate::sim::Sim;

impl Sim {
    pub fn observe_and_plan(&mut self, key: &Key) -> Pass {
        let state = &self.state();
        let pass = match key {
            Key::Job(name) => self.read_reports(state, name),
            Key::Workload(key) => Some(self.plan_workloads(state, key)),
            Key::Check(name) => self.plan_check(state, name),
            Key::Policy(name) => self.plan_policy(state, name),
            Key::Pull(key) => self.plan_pull(state, key),
            Key::List(name) => self.plan_list(state, name),
            Key::Schedule => self.plan_schedule(state),
        };
        if pass.is_none() {
            self.manager.slots.withdraw(&key.asker());
        }
        pass.unwrap_or_default()
    }

    fn read_reports(&mut self, state: &ClusterState, name: &str) -> Option<Pass> {
        let (mut reports, mut pass) = (PodReports::default(), Pass::default());
        let strays = sends(job::cleanup::stray_helpers(state, name));
        let Some(job) = state.jobs.get(name) else {
            self.manager.slots.withdraw(&job::view::asker(name));
            pass.chains.push(Chain::new([strays]));
            return Some(pass);
        };
        for log in job::view::logs_to_read(job, job::view::task_pods(state, job), &reports.workers.landed, self.now()) {
            let uid = &log.pod.metadata.uid;
            let record = self.manager.logs.get(uid).cloned().unwrap_or_else(|| self.read_log(name, &log.pod));
            if matches!(log.state, WorkerState::Exited(_)) {
                self.manager.logs.insert(uid.clone(), record.clone());
            }
            reports.add_record(&log, record);
        }
        pass.chains.push(Chain::new([strays, vec![Work::PlanJob(job.metadata.uid.clone(), Box::new(reports))]]));
        Some(pass)
    }

    fn read_log(&mut self, job: &str, pod: &Pod) -> Option<Record> {
        if self.mishap(12) {
            return None;
        }
        let uid = &self.pods.truth.get(&pod.metadata.key())?.metadata.uid;
        let mut record = self.duties[uid].log.clone()?;
        let State::Exited { at: exited, .. } = pod.container(WORKER)?.state else { return None };
        let node = self.nodes.cache.get(&pod.node).filter(|node| node.has_run(&pod.metadata)).cloned();
        if let (Some(snapshot), Some(node)) = (record.node.take(), node) {
            let visit = inventory::Visit::new(job, &pod.metadata, exited, &snapshot, &record.items, self.now());
            let old =
                self.full_inventories.remove(&node.name).filter(|it| it.metadata.controller().unwrap().uid == node.uid);
            let owner = Owner { uid: node.uid.clone(), controller: true, ..Owner::default() };
            let new = ImageInventory {
                metadata: Meta { owner_references: vec![owner], ..Meta::default() },
                spec: None,
                status: inventory::updated(&old.unwrap_or_default().status, &visit),
            };
            self.full_inventories.insert(node.name.clone(), new.clone());
            self.inventories.put(&node.name, Some(new.into()));
            let is_heard = self.is_calm || !self.one_in(10);
            self.inventories.reply(is_heard);
        }
        Some(record)
    }

    pub fn plan_job(&mut self, key: &Key, uid: &str, reports: &PodReports) -> Pass {
        let (mut pass, state, now, Key::Job(name)) = (Pass::default(), self.state(), self.now(), key) else {
            unreachable!()
        };
        let Some(job) = state.jobs.get(name).filter(|job| job.metadata.uid == uid) else {
            pass.wake.by(now);
            return pass;
        };
        let view = job::view::View::new(&state, job, reports, &self.manager.refusals);
        let job::plan::JobPlan { plan, starts, .. } = job::plan::plan(&view, &mut self.manager.slots, now);
        let mut rest = sends(plan.effects);
        for task in starts {
            let status = plan.status.as_ref().or(job.status.as_ref()).unwrap();
            rest.push(Work::StartPod(job.clone(), Arc::new(status.clone()), task));
        }
        let write =
            |status| Work::Send(Write::Status(Kind::IMAGE_JOB.target(&job.metadata), Status::Job(Box::new(status))));
        pass.chains.push(Chain::new([plan.status.map(write).into_iter().collect(), rest]));
        pass.wake = plan.requeue;
        pass
    }

    /// Fails if what is protected is not known.
    pub fn build_pod(
        &mut self,
        job: &ImageJob,
        status: &ImageJobStatus,
        task: &NodeTask,
    ) -> Result<Option<Effect>, ()> {
        let (state, now) = (self.state(), self.now());
        let Some(node) = job::view::node_of(&state.nodes, status, task) else { return Ok(None) };
        let builder = PodBuilder { job, status, task, node: &node, settings: &state.settings };
        let mut protection = Protection::Known(Vec::new());
        if builder.needs_protection() {
            let (machine, mut bound) = (&self.machines[&*node.name], TenantImages::default());
            bound.add("users", machine.pending.into_iter().chain(machine.running));
            let from_caches = job::protection::on_node(&state, job, &node).unwrap();
            protection = Protection::Known(vec![bound.into_bound_pods_rule()]).and(from_caches);
        }
        let referenced = job::protection::referenced(&state, job);
        let (sizes, limit_ranges) = (&BTreeMap::new(), &state.tenants.limits);
        let inputs = Inputs {
            protection,
            inventory: None,
            template: None,
            sizes,
            referenced,
            limit_ranges,
            containerd_root: None,
        };
        match builder.build(inputs, now) {
            Ok(built) => {
                if builder.needs_protection() {
                    self.note_protected(job, &node);
                }
                Ok(Some(Effect::create_pod(built.pod)))
            }
            Err(cause) => {
                self.manager.refusals.note_refusal(
                    &pod_name(job, task),
                    Fault::new(Reason::ProtectionUnknown, cause),
                    now,
                );
                self.count("removals held back");
                Err(())
            }
        }
    }

    fn plan_workloads(&mut self, state: &ClusterState, key: &str) -> Pass {
        let (mut pass, now, manager) = (Pass::default(), self.now(), &mut self.manager);
        let view = workload::view::View::new(state, &manager.workloads.recent, &manager.refusals);
        for planned in workload::plan::plan_key(&view, key, now) {
            manager.workloads.recent.note_pulls(&planned.target.namespace, planned.pulled, now);
            pass.add(planned.plan, |status| Write::Status(planned.target, Status::Workload(status)));
        }
        pass
    }

    fn plan_check(&mut self, state: &ClusterState, name: &str) -> Option<Pass> {
        let (mut pass, now) = (Pass::default(), self.now());
        let view = check::view::View::new(state, name, &self.manager.refusals)?;
        let write = |status| Write::Status(view.kind.target(&view.check.metadata), Status::Check(status));
        pass.add(check::plan::plan(&view, &mut self.manager.slots, now), write);
        Some(pass)
    }

    fn plan_policy(&self, state: &ClusterState, name: &str) -> Option<Pass> {
        let idle_nodes = self.idle_nodes();
        let view = policy::view::View::new(state, name, &self.manager.refusals, true, &idle_nodes)?;
        let mut pass = Pass::default();
        let policy::plan::PolicyPlan { plan, lifts } = policy::plan::plan(&view, self.now());
        let target = Kind::POLICY.target(&view.policy.metadata);
        pass.add(plan, |status| Write::Status(target, Status::Policy(Box::new(status))));
        pass.chains.extend(lifts.into_iter().map(|lift| Chain::new([sends(vec![lift.untaint]), sends(lift.events)])));
        Some(pass)
    }

    fn idle_nodes(&self) -> IdleNodes {
        let idle = self.machines.iter().filter(|(_, machine)| machine.running.or(machine.pending).is_none());
        idle.map(|(name, _)| (*name).to_owned()).collect()
    }

    fn plan_pull(&self, state: &ClusterState, key: &str) -> Option<Pass> {
        let reads = pull::view::Reads { idle_nodes: self.idle_nodes(), ..Default::default() };
        let view = pull::view::View::new(state, key, &reads, &self.manager.refusals)?;
        let write = |status| {
            Write::Status(Kind::IMAGE_PULL.target(&view.pull.unwrap().metadata), Status::Pull(Box::new(status)))
        };
        let mut pass = Pass::default();
        pass.add(pull::plan::plan(&view, self.now()).plan, write);
        Some(pass)
    }

    fn plan_list(&self, state: &ClusterState, name: &str) -> Option<Pass> {
        let (mut pass, view) = (Pass::default(), list::view::View::new(state, name, &self.manager.refusals)?);
        let write = |status| Write::Status(Kind::IMAGE_LIST.target(&view.list.metadata), Status::List(status));
        pass.add(list::plan::plan(&view, self.now()), write);
        Some(pass)
    }

    fn plan_schedule(&self, state: &ClusterState) -> Option<Pass> {
        let (mut pass, view) = (Pass::default(), schedule::view::View::new(state, &self.manager.refusals)?);
        pass.add(schedule::plan::plan(&view, self.now()), |()| unreachable!("the schedule has no status"));
        Some(pass)
    }
}
