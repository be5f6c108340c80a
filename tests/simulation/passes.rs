//! What each controller's `mod.rs` does around its planner, over the model's caches.

use std::collections::BTreeMap;
use std::rc::Rc;

use stowage::api::{ImageInventory, ImageJob, ImageJobStatus, Kind, Meta, NodeTask, Owner, Reason};
use stowage::cluster::{Effect, Plan, SlotRequest, in_namespace};
use stowage::controllers::job::inventory;
use stowage::controllers::job::order::{Inputs, PodBuilder, pod_name};
use stowage::controllers::{check, job, list, policy, schedule, workload};
use stowage::eraser::state_name;
use stowage::kueue::{KueueState, Staleness};
use stowage::nodes::Node;
use stowage::pods::{Pod, State, WORKER};
use stowage::protect::{self, Protection, TenantImages};
use stowage::protocol::{Fault, Record, Rule};

use crate::manager::{Chain, Key, Pass, Work, sends};
use crate::server::{Status, Write};
use crate::sim::{NAMESPACE, Sim};

impl Sim {
    pub fn observe_and_plan(&mut self, key: &Key) -> Pass {
        let mut pass = Pass::default();
        match key {
            Key::Job(name) => self.gather(name, &mut pass),
            Key::Workload(key) => self.plan_workloads(key, &mut pass),
            Key::Warming => self.plan_workloads(workload::WARMING, &mut pass),
            Key::Check => self.plan_check(&mut pass),
            Key::Policy => self.plan_policy(&mut pass),
            Key::List => self.plan_list(&mut pass),
            Key::Schedule => self.plan_schedule(&mut pass),
        }
        pass
    }

    fn gather(&mut self, name: &str, pass: &mut Pass) {
        let Some(job) = self.jobs.cache.get(name).cloned() else {
            self.manager.slots.withdraw(&job::turns::asker(name));
            return drop(self.manager.notes.remove(name));
        };
        let mut notes = self.manager.notes.remove(name).unwrap_or_default();
        let pods = self.pods.cache.clone();
        let has_exited = |pod: &&Pod| matches!(pod.container(WORKER).map(|it| &it.state), Some(State::Exited { .. }));
        let ended: Vec<_> = in_namespace(&pods, NAMESPACE)
            .filter(|pod| pod.metadata.is_owned_by(&job.metadata))
            .filter(has_exited)
            .collect();
        let node_tasks =
            job.status.iter().flat_map(|status| &status.progress).flat_map(|progress| &progress.node_tasks);
        // Hashing a name is slow without optimisation, so the node is compared first.
        let node_tasks = node_tasks.filter(|node_task| ended.iter().any(|pod| pod.node == node_task.node));
        let flying: Vec<_> = node_tasks.map(|node_task| pod_name(&job, node_task)).collect();
        notes.records.retain(|name, _| flying.contains(name));
        for pod in ended.into_iter().filter(|pod| flying.contains(&pod.metadata.name)) {
            notes.records.entry(pod.metadata.name.clone()).or_insert_with(|| self.read_log(name, pod));
        }
        self.manager.notes.insert(name.to_owned(), notes);
        pass.chains.push(Chain::new([vec![Work::PlanJob(job.metadata.uid.clone())]]));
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

    pub fn plan_job(&mut self, key: &Key, uid: &str) -> Pass {
        let (mut pass, now, Key::Job(name)) = (Pass::default(), self.now(), key) else { unreachable!() };
        let Some(job) = self.jobs.cache.get(name).filter(|job| job.metadata.uid == uid).cloned() else {
            pass.wake.by(now);
            return pass;
        };
        let pods = in_namespace(&self.pods.cache, NAMESPACE).filter(|pod| pod.metadata.is_owned_by(&job.metadata));
        let pods: BTreeMap<_, _> = pods.map(|pod| (pod.metadata.name.clone(), pod.clone())).collect();
        let view = job::plan::View {
            job: &job,
            nodes: &self.nodes.cache,
            pods: &pods,
            notes: &self.manager.notes[name],
            refusals: &self.manager.refusals,
            all_pods: &self.pods.cache,
            settings: &self.settings,
        };
        let job::plan::JobPlan { plan, starts, .. } = job::plan::plan(&view, &mut self.manager.slots, now);
        let mut rest = sends(plan.effects);
        for node_task in starts {
            let status = plan.status.as_ref().or(job.status.as_ref()).unwrap();
            rest.push(Work::StartPod(job.clone(), Rc::new(status.clone()), node_task));
        }
        let write = plan.status.map(|status| {
            Work::Send(Write::Status(Kind::IMAGE_JOB.target(&job.metadata), Status::Job(Box::new(status))))
        });
        pass.chains.push(Chain::new([write.into_iter().collect(), rest]));
        pass.wake = plan.requeue;
        pass
    }

    /// Fails if what is protected is not known.
    pub fn build_pod(
        &mut self,
        job: &ImageJob,
        status: &ImageJobStatus,
        node_task: &NodeTask,
    ) -> Result<Option<Effect>, ()> {
        let is_member = |node: &&Rc<Node>| status.progress.as_ref().is_some_and(|it| it.members.contains(&node.uid));
        let Some(node) = self.nodes.cache.get(&node_task.node).filter(is_member).cloned() else { return Ok(None) };
        let (launch, now) = (PodBuilder { job, status, node_task, node: &node, settings: &self.settings }, self.now());
        let removes = launch.needs_protection();
        let protection = if removes { self.protection(job, &node) } else { Protection::Known(Vec::new()) };
        match launch.build(Inputs { protection, inventory: None, template: None, sizes: &BTreeMap::new() }, now) {
            Ok(built) => {
                if removes {
                    self.note_protected(job, &node);
                }
                Ok(Some(Effect::Create(Kind::POD, built.pod)))
            }
            Err(cause) => {
                let fault = Fault::new(Reason::ProtectionUnknown, cause);
                self.manager.refusals.note(&pod_name(job, node_task), fault, true, now);
                self.count("removals held back");
                Err(())
            }
        }
    }

    fn protection(&self, job: &ImageJob, node: &Node) -> Protection {
        let source = |is_broken: bool, rules: Vec<Rule>| {
            if is_broken { Protection::Unknown("a watch has failed".to_owned()) } else { Protection::Known(rules) }
        };
        let machine = &self.machines[&*node.name];
        let mut bound = TenantImages::default();
        bound.add("users", machine.pending.into_iter().chain(machine.running));
        let world = self.world();
        source(false, vec![bound.into_bound_pods_rule()])
            .and(source(self.jobs.broken, protect::concurrent_jobs(&self.jobs.cache, &job.metadata, node)))
            .and(source(self.policies.broken, protect::policies(&self.policies.cache, node)))
            .and(source(world.stale.is_some(), vec![world.protection()]))
    }

    fn world(&self) -> KueueState {
        let is_stale = self.checks.broken || self.configs.broken || self.workloads.broken;
        let (cause, includes_workloads) = ("a watch has failed".to_owned(), self.workloads.broken);
        KueueState {
            checks: self.checks.cache.clone(),
            configs: self.configs.cache.clone(),
            workloads: self.workloads.cache.clone(),
            stale: is_stale.then_some(Staleness { cause, since: self.last_severed, includes_workloads }),
            ..self.queues.clone()
        }
    }

    fn plan_workloads(&mut self, key: &str, pass: &mut Pass) {
        let (kueue, now) = (self.world(), self.now());
        let view = workload::View {
            kueue: &kueue,
            nodes: &self.nodes.cache,
            inventories: &self.inventories.cache,
            pods: &self.pods.cache,
            recent: &self.manager.recent,
            refusals: &self.manager.refusals,
            settings: &self.settings,
        };
        let plans = workload::plan_pass(&view, key, &mut self.manager.slots, now);
        for workload::plan::WorkloadPlan { target, plan, pulled, .. } in plans {
            self.manager.recent.note_pulls(&target.namespace, pulled, now);
            pass.add(plan, |status| Write::Status(target, Status::Workload(status)));
        }
    }

    fn plan_check(&mut self, pass: &mut Pass) {
        let (asker, now) = (Key::Check.asker(), self.now());
        let Some(check) = self.checks.cache.values().next() else { return self.manager.slots.withdraw(&asker) };
        let pods = in_namespace(&self.pods.cache, NAMESPACE).filter(|pod| pod.metadata.is_owned_by(&check.metadata));
        let kind = self.queues.version.check();
        let view = check::plan::View {
            check,
            kind,
            configs: &self.configs.cache,
            pods: &pods.collect::<Vec<_>>(),
            refusals: &self.manager.refusals,
            settings: &self.settings,
        };
        let mut plan = if self.configs.broken { Plan::default() } else { check::plan::plan(&view, now) };
        check::plan::report_caches(&view, self.world().stale.as_ref(), &mut plan, now);
        let request = SlotRequest { asker: &asker, pods: &self.pods.cache, settings: &self.settings, now };
        check::plan::place_probe(&mut plan, &self.nodes.cache, &request, &mut self.manager.slots);
        pass.add(plan, |status| Write::Status(kind.target(&check.metadata), Status::Check(status)));
    }

    fn plan_policy(&self, pass: &mut Pass) {
        let is_broken = self.jobs.broken || self.nodes.broken || self.inventories.broken || self.policies.broken;
        let Some(policy) = self.policies.cache.values().next().filter(|_| !is_broken) else { return };
        let view = policy::plan::View {
            policy,
            policies: &self.policies.cache,
            jobs: &self.jobs.cache,
            nodes: &self.nodes.cache,
            inventories: &self.inventories.cache,
            refusals: &self.manager.refusals,
            settings: &self.settings,
            may_untaint: true,
        };
        let (plan, lifts) = policy::plan::plan(&view, self.now());
        pass.add(plan, |status| Write::Status(Kind::POLICY.target(&policy.metadata), Status::Policy(Box::new(status))));
        pass.chains.extend(lifts.into_iter().map(|lift| Chain::new([sends(vec![lift.untaint]), sends(lift.events)])));
    }

    fn plan_list(&self, pass: &mut Pass) {
        let Some(list) = self.lists.cache.values().next() else { return };
        let (config, refusals) = (&self.manager.active_config.config, &self.manager.refusals);
        let plan = list::plan::plan(&list::plan::View { list, jobs: &self.jobs.cache, config, refusals }, self.now());
        pass.add(plan, |status| Write::Status(Kind::IMAGE_LIST.target(&list.metadata), Status::List(status)));
    }

    fn plan_schedule(&self, pass: &mut Pass) {
        if self.sources.broken || self.states.broken {
            return;
        }
        let (active_config, refusals) = (&self.manager.active_config, &self.manager.refusals);
        let key = active_config.source.as_ref().map(|source| format!("{NAMESPACE}/{}", state_name(source)));
        let state = key.and_then(|key| self.states.cache.get(&key)).map(|state| &**state);
        let view = schedule::plan::View { active_config, state, jobs: &self.jobs.cache, refusals };
        pass.add(schedule::plan::plan(&view, self.now()), |()| unreachable!("the schedule has no status"));
    }
}
