//! What must hold, judged from what really happened in the model and not from what planners report.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use stowage::api::{ImageJob, ImageJobStatus, Kind, NodeImagePolicy, Phase, Reason, Store};
use stowage::eraser::runs;
use stowage::image::StoredImage;
use stowage::kueue::{CheckState, Workload, WorkloadPhase};
use stowage::nodes::Node;
use stowage::pods::Pod;
use stowage::protocol::Order;

use crate::kueue::{Stage, TEAM, TIMEOUT_SECONDS, Tenant};
use crate::nodes::{IMPORTED, MISSING, OWN_IMAGE, PAUSE, TAINT};
use crate::sim::Sim;
use crate::table::Table;

/// Stands beside the images that a node has been given, for a removal that ran there.
pub const REMOVAL: &str = "removal";

#[derive(Default)]
pub struct Ledger {
    /// By the job's UID.
    jobs: BTreeMap<String, Account>,
    /// What was protected when the order of that time was made.
    protected: BTreeMap<Timestamp, BTreeSet<String>>,
    /// The names of the jobs that Stowage has made.
    made: BTreeSet<String>,
    /// The trace of a run may have been lost, through no fault of the manager.
    pub may_run_twice: bool,
    pub is_at_rest: bool,
}

#[derive(Default)]
struct Account {
    /// Nodes that the status has had in flight.
    taken: BTreeSet<String>,
    /// By node.
    work: BTreeMap<String, BTreeSet<String>>,
    bytes_freed: u64,
}

impl Ledger {
    pub fn note_work(&mut self, pod: &Pod, node: &str, what: &str) {
        if let Some(account) = self.account_of(pod) {
            account.work.entry(node.to_owned()).or_default().insert(what.to_owned());
        }
    }

    fn account_of(&mut self, pod: &Pod) -> Option<&mut Account> {
        Some(self.jobs.entry(pod.job()?.uid.to_owned()).or_default())
    }
}

/// What a kind's objects protect, as far as the watch has told the manager. A failed watch is no excuse.
fn told<T>(table: &Table<T>, images: impl Fn(&T) -> Vec<String>) -> BTreeSet<String> {
    let of = |store: &Store<T>| store.values().flat_map(|it| images(it)).collect::<BTreeSet<_>>();
    if table.broken { of(&table.truth) } else { &of(&table.truth) & &of(&table.cache) }
}

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

fn tasks(status: &ImageJobStatus) -> Vec<&String> {
    status.progress.iter().flat_map(|progress| &progress.tasks).map(|node_task| &node_task.node).collect()
}

impl Sim {
    pub fn note_protected(&mut self, job: &ImageJob, node: &Node) {
        let by_job = |job: &ImageJob| {
            let spec = job.spec.as_ref().filter(|spec| !job.is_finished() && spec.nodes.matches(node));
            spec.map_or(Vec::new(), |spec| texts(&spec.pulling.pull))
        };
        let by_policy = |NodeImagePolicy { spec, .. }: &NodeImagePolicy| match spec.nodes.matches(node) {
            true => [texts(&spec.pulling.pull), texts(&spec.keep)].concat(),
            false => Vec::new(),
        };
        let has_check = !told(&self.checks, |_| vec![String::new()]).is_empty();
        let by_workload = |workload: &Workload| {
            let is_needed = match workload.phase {
                WorkloadPhase::Reserved | WorkloadPhase::Admitted => has_check,
                WorkloadPhase::Queued => workload.images_ready().is_some_and(|ours| ours.because(Reason::Warming)),
                WorkloadPhase::Leaving | WorkloadPhase::Idle => false,
            };
            workload.pod_sets.iter().filter(|_| is_needed).flat_map(|it| it.images()).map(str::to_owned).collect()
        };
        let (spec, mut images) = (job.spec.as_ref().unwrap(), told(&self.jobs, by_job));
        images.extend(told(&self.policies, by_policy).into_iter().chain(told(&self.workloads, by_workload)));
        images.extend(texts(&spec.keep).into_iter().chain(texts(&spec.pulling.pull)));
        images.extend(
            self.machines[&*node.name].pending.into_iter().chain([OWN_IMAGE, PAUSE, IMPORTED]).map(str::to_owned),
        );
        images.extend(told(&self.pulls, |pull| texts(&pull.spec.images)));
        self.ledger.protected.insert(self.now(), images);
    }

    pub fn check_removal(&mut self, pod: &Pod, order: &Order, image: &StoredImage) {
        let (name, node) = (image.title(), &*pod.node);
        let is_protected =
            self.ledger.protected[&order.issued].contains(name) || self.machines[node].running == Some(name);
        assert!(!is_protected, "no protected image is removed: {} took {name} from {node}", pod.metadata.name);
        for job in self.jobs.truth.values().filter(|job| !job.is_finished()) {
            let work = self.ledger.jobs.get(&job.metadata.uid).and_then(|account| account.work.get(node));
            let is_undone = work.is_some_and(|images| images.contains(name));
            assert!(!is_undone, "no pull is undone: {name} left {node} while {} ran", job.metadata.name);
        }
        self.ledger.account_of(pod).unwrap().bytes_freed += image.bytes;
        self.count("images removed");
    }

    pub fn check_job_status(&mut self, job: &ImageJob, new: &ImageJobStatus) {
        let (name, spec) = (&job.metadata.name, job.spec.as_ref().unwrap());
        let old = job.status.clone().unwrap_or(ImageJobStatus { desired: new.desired, ..ImageJobStatus::default() });
        let (before, after) = (tasks(&old), tasks(new));
        let counts = |it: &ImageJobStatus| [it.succeeded, it.failed, it.skipped];
        let done = |it: &ImageJobStatus| counts(it).iter().sum::<i64>();
        let once = |holds: bool, what: &str| assert!(holds, "each node is counted once: {name} {what}");

        let account = self.ledger.jobs.entry(job.metadata.uid.clone()).or_default();
        for node in after.iter().filter(|node| !before.contains(node)) {
            once(account.taken.insert((*node).clone()), "takes a node again");
        }
        let mut needed = texts(&spec.pulling.pull);
        needed.extend(spec.remove.first().map(|_| REMOVAL.to_owned()));
        let served = account.work.values().filter(|work| needed.iter().all(|it| work.contains(it))).count();
        once(new.succeeded <= served as i64, "has more successes than nodes on which the work was done");
        once(new.bytes_freed <= account.bytes_freed, "claims more bytes than it freed");
        once(new.desired == old.desired, "changes desired");
        once(counts(new).into_iter().zip(counts(&old)).all(|(new, old)| new >= old), "takes a count back");
        once(done(new) + after.len() as i64 <= new.desired, "has more nodes than it desires");
        once(done(new) + after.len() as i64 >= account.taken.len() as i64, "drops a node");
        if job.is_finished() {
            once((new.phase, counts(new)) == (old.phase, counts(&old)), "changes after it finished");
        } else if new.phase != Phase::Running {
            once(done(new) == new.desired, "finishes early");
            let matching = self.nodes.truth.values().filter(|node| spec.nodes.matches(node)).count();
            let outcome = (new.phase, new.succeeded, new.bytes_freed);
            let undisturbed = (Phase::Completed, matching as i64, account.bytes_freed);
            let has_typo = needed.iter().any(|image| image == MISSING);
            assert!(
                !self.is_gentle || has_typo || outcome == undisturbed,
                "the outcome is undisturbed: {name} has {outcome:?}"
            );
            self.count("jobs finished");
        }

        if after.iter().any(|node| !before.contains(node)) {
            assert!(after.len() <= spec.pace.parallelism as usize, "limits hold: {name} is over its parallelism");
        }
    }

    pub fn check_new_pod(&mut self, pod: &Pod) {
        let name = &pod.metadata.name;
        assert!(pod.metadata.controller().is_some(), "no orphan: {name} has no controller");
        self.check_node_limits(pod);
        let Some(account) = self.ledger.account_of(pod) else { return };
        assert!(account.taken.contains(&pod.node), "limits hold: {name} is on a node that its job has not recorded");
        let is_working = |pod: &Pod| pod.role() == "worker" && !pod.has_ended() && !self.is_ownerless(&pod.metadata);
        let working = self.pods.truth.values().map(|it| &**it).chain([pod]).filter(|it| is_working(it)).count();
        assert!(!self.is_gentle || working <= self.settings.max_nodes, "limits hold: {working} workers run at once");
    }

    fn check_node_limits(&mut self, pod: &Pod) {
        let is_task = |it: &Pod| self.duties[&it.metadata.uid].is_pinned && !it.is_finished();
        let others = self.pods.truth.values().filter(|it| it.node == pod.node && is_task(it) && is_task(pod));
        let others: Vec<_> = others.filter(|it| it.role() == "worker" || !it.metadata.is_deleting()).collect();
        // A helper shares the slot of its job's worker.
        let job = |it: &Pod| it.metadata.labels.get("stowage.dev/job-uid").map(str::to_owned);
        let shares_slot = |it: &Pod| it.role() == "worker" && pod.role() == "helper" && job(it) == job(pod);
        let others: Vec<_> = others.into_iter().filter(|it| !shares_slot(it)).collect();
        let (name, limit) = (&pod.metadata.name, self.settings.max_tasks_per_node);
        let is_urgent = |it: &Pod| it.metadata.labels.get("stowage.dev/urgent").is_some();
        let is_teams = |it: &&Pod| it.metadata.labels.get("stowage.dev/team").is_some();
        let mut all: Vec<_> = others.iter().map(|it| &***it).chain([pod]).collect();
        // Teams alone never keep an administrator off a node.
        if let Some(position) = all.iter().position(|it| !is_teams(it)).filter(|_| all.iter().any(is_teams)) {
            all.remove(position);
        }
        let ordinary = all.iter().filter(|it| !is_urgent(it)).count();
        assert!(
            all.len() <= limit + 1 && ordinary <= limit,
            "limits hold: {name} is one task too many on {}",
            pod.node
        );

        // A pod that is created late may be for a workload or a job that no longer wants it.
        for image in self.duties[&pod.metadata.uid].pulls(pod).into_iter().filter(|_| self.is_gentle) {
            let is_at_risk = others.iter().any(|it| self.duties[&it.metadata.uid].may_remove(image));
            assert!(!is_at_risk, "no pull is undone: {name} starts during a removal that does not know of {image}");
        }
        if !others.is_empty() {
            self.count("tasks that shared a node");
        }
    }

    pub fn check_new_job(&mut self, job: &ImageJob) {
        let (name, is_scheduled) = (&job.metadata.name, runs::is_scheduled(job));
        if job.request().is_some() {
            self.check_pull_job(job);
            // Nothing can own it, so `check_end` sees to it that it goes.
            return self.count("jobs for workloads");
        }
        assert!(is_scheduled || job.metadata.controller().is_some(), "no orphan: {name} has no controller");
        let overlaps = is_scheduled && self.jobs.truth.values().any(|it| runs::is_scheduled(it) && !it.is_finished());
        let is_repeat = !self.ledger.made.insert(name.clone()) && !self.is_ownerless(&job.metadata);
        assert!(self.ledger.may_run_twice || !is_repeat && !overlaps, "each run happens once: {name}");
        if job.metadata.labels.get("stowage.dev/purpose") == Some("refresh") {
            let nodes = &job.spec.as_ref().unwrap().nodes.node_names;
            assert!(nodes.len() <= 1, "no idle node is kept alive: {name} asks the registry from {nodes:?}");
            self.count("refreshes that asked from one node");
        } else if is_scheduled {
            self.count("scheduled runs");
        } else if job.metadata.owner_of_kind(Kind::IMAGE_LIST.name).is_some() {
            self.count("list runs");
        }
    }

    /// Called with the entry that has just been written.
    pub fn check_answer(&mut self, tenant: &Tenant, before: CheckState) {
        let (state, image) = (tenant.entry.state, tenant.image);
        let Some(reservation) = tenant.reservation.filter(|_| tenant.stage == Stage::Reserved) else {
            return assert!(state == CheckState::Pending || state == before, "no wrong Ready: {state:?} with no quota");
        };
        let ours = &tenant.ours.as_ref().unwrap().images_ready;
        let pool = || self.machines.values().filter(|machine| machine.pool == reservation.pool);
        let is_right = match &*ours.reason {
            _ if state == CheckState::Pending => return,
            "ImagesPresent" | "ImagesPulled" => {
                pool().any(|it| it.has_had.contains(image))
                    && (self.uses_placeholders || pool().all(|it| it.was_disturbed || it.has_had.contains(image)))
            }
            "NoCandidates" => pool().all(|it| it.was_disturbed),
            "BadImage" | "Rejected" => image == MISSING,
            "Timeout" | "CacheStale" => {
                self.now().as_second() >= reservation.since.as_second() + TIMEOUT_SECONDS && !self.is_gentle
            }
            "NodeLeftCold" => !self.is_gentle,
            _ => false,
        };
        assert!(is_right, "no wrong Ready: {state:?} for {image} in pool {}: {}", reservation.pool, ours.message);
        self.count(if state == CheckState::Ready { "Ready answers" } else { "Retry answers" });
    }

    /// Called before `spec.active` is set.
    pub fn check_parking(&mut self, tenant: &Tenant, is_active: bool) {
        assert!(tenant.image == MISSING, "no wrong parking: {} can be pulled", tenant.image);
        assert!(tenant.stage != Stage::Admitted, "no wrong parking: the workload runs");
        assert!(!is_active || tenant.is_parked(), "no wrong parking: it was not Stowage that deactivated the workload");
        self.count(if tenant.is_parked() { "parked workloads released" } else { "workloads parked" });
    }

    pub fn check_admission(&mut self, tenant: &Tenant) {
        if tenant.has_leftover {
            // Kueue was quicker than the reset. Once the manager has caught up, `check_answers` allows none.
            return self.count("admissions on a leftover answer");
        }
        assert_eq!(tenant.answered, tenant.reservation, "no wrong Ready: admitted on another reservation's answer");
    }

    /// Once the manager has caught up with a Kueue that stands still.
    pub fn check_answers(&self) {
        for (key, tenant) in &self.tenants {
            let (state, is_reserved) = (tenant.entry.state, tenant.stage == Stage::Reserved);
            assert!(
                !is_reserved || tenant.is_inactive || state != CheckState::Pending,
                "everything ends: {key} has no answer"
            );
            let is_stale = match tenant.stage {
                Stage::Reserved => tenant.answered != tenant.reservation,
                Stage::Queued => state != CheckState::Pending && !tenant.is_inactive,
                Stage::Admitted | Stage::Leaving => false,
            };
            assert!(!is_stale, "no wrong Ready: {key} keeps {state:?} from an earlier reservation");
        }
    }

    pub fn check_end(&self) {
        let ends = |holds: bool, what: &str| assert!(holds, "everything ends: {what}");
        for (name, job) in &self.jobs.truth {
            ends(job.is_finished(), &format!("{name} is not finished"));
            assert!(job.request().is_none(), "no orphan: {name} is left");
            ends(!runs::is_held(job) || job.metadata.labels.get("eraser.sh/type").is_none(), "a run is never released");
        }
        for (key, tenant) in &self.tenants {
            let is_rejected = tenant.is_inactive && !tenant.is_parked();
            ends(tenant.stage == Stage::Admitted || is_rejected, &format!("{key} is {:?}", tenant.stage));
        }
        for check in self.checks.truth.values() {
            let conditions = &check.status.conditions;
            ends(conditions.is_true("Active") && conditions.is_true("HelperReady"), "the check is not ready");
        }
        for list in self.lists.truth.values() {
            let observed = list.status.as_ref().map(|status| status.observed_generation);
            ends(observed == Some(list.metadata.generation), "the list has not run");
        }
        let has_run = self.tally.contains_key("scheduled runs");
        ends(self.sources.truth.is_empty() || has_run, "the schedule has not run");
        for NodeImagePolicy { spec, status, .. } in self.policies.truth.values().map(|policy| &**policy) {
            let nodes: Vec<_> = self.nodes.truth.values().filter(|it| it.ready && spec.nodes.matches(it)).collect();
            ends([status.desired, status.ready] == [nodes.len() as u64; 2], "the policy is not ready");
            let open = nodes.iter().filter(|node| !node.cordoned).count() as u64;
            let has_given_up = status.progress.upkeep.replicating.tries >= 6;
            ends(status.copies == 0 || status.copies >= open.min(2) || has_given_up, "a holder is not replaced");
            for node in nodes {
                ends(node.taints.iter().all(|taint| taint.key != TAINT), "a startup taint stays");
                let has_image = self.machines[&*node.name].images.contains_key(spec.pulling.pull[0].as_str());
                assert!(!self.is_gentle || has_image, "the outcome is undisturbed: {} lacks its image", node.name);
            }
        }
        for (key, pod) in &self.pods.truth {
            let is_a_record = pod.metadata.namespace != TEAM && pod.has_ended();
            let awaits_its_node = pod.metadata.is_deleting() && !self.is_up(&pod.node);
            assert!(is_a_record || awaits_its_node, "no orphan: {key} is left");
        }
        let probes = self.pods.truth.values().filter(|pod| pod.role() == "probe" && !pod.metadata.is_deleting());
        assert!(probes.count() <= 1, "no orphan: an earlier probe is left");
    }
}
