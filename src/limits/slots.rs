//! What the pod cache cannot show: tasks that wait for a slot, and tasks whose pod is being created.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::schedule::{Load, Wait};
use super::task::{TaskPod, Work, running_task_pods};
use crate::api::{Duration, Store};
use crate::pods::Pod;
use crate::protocol::ORDER_LIFE;
use crate::settings::Settings;

/// A slot can come free with no change to any pod, as when another job stops waiting.
const RECHECK: Duration = Duration::seconds(2);

/// Nothing here needs to be stored: after a restart the pods show who holds a slot, and each controller asks again.
#[derive(Debug, Default)]
pub struct Slots {
    /// By the key of the object that asked, in the order of their turns.
    waiting: BTreeMap<String, Vec<TaskPod>>,
    /// By the pod's key.
    reserved: BTreeMap<String, Reservation>,
    /// By the key of their job: the keys of the workers that only wait for another node's kubelet.
    waiting_workers: BTreeMap<String, BTreeSet<String>>,
}

/// A slot whose pod is not in the cache yet.
#[derive(Debug)]
struct Reservation {
    task: TaskPod,
    /// The key of the object that asked.
    asker: String,
    request: CreateRequest,
}

/// Where the request to create a reserved slot's pod stands.
#[derive(Clone, Copy, Debug, PartialEq)]
enum CreateRequest {
    /// A reconcile is yet to send it. However slow that is, the slot stays its own.
    Unsent,
    /// Without an answer, the pod may appear at any moment.
    Sent(Timestamp),
    /// It was sent at this time, and a reconcile is about to send it again.
    Repeating(Timestamp),
}

impl CreateRequest {
    fn repeat(&mut self) {
        if let Self::Sent(time) = *self {
            *self = Self::Repeating(time);
        }
    }
}

/// The answer to [`Slots::request`].
#[derive(Debug, Default)]
pub struct Decision {
    /// By the pod's key: the tasks that must wait. All others have a slot.
    pub waits: BTreeMap<String, Wait>,
    /// The keys of other jobs' pods to delete. Those jobs make them again when their turn comes.
    pub preempted: Vec<String>,
    /// The keys of more pods to delete: workers that only serve layers, whose slots are wanted.
    pub servers: Vec<String>,
    /// When to ask again.
    pub recheck: Option<Timestamp>,
}

impl Slots {
    /// Asks for a slot for each of `tasks`, which are all that the object with the key `asker` wants to start now.
    pub fn request(
        &mut self,
        asker: &str,
        mut tasks: Vec<TaskPod>,
        pods: &Store<Pod>,
        settings: &Settings,
        now: Timestamp,
    ) -> Decision {
        self.leave_line(asker);
        // A removal that starts later than this refuses its order, so it can no longer take what a pull has found.
        let has_expired = |request| matches!(request, CreateRequest::Sent(time) if now > ORDER_LIFE.after(time));
        // While a pod is being made again, the one in the cache may be an earlier one of that name, which has gone.
        let has_appeared =
            |pod: &String, request| pods.contains_key(pod) && !matches!(request, CreateRequest::Repeating(_));
        self.reserved.retain(|pod, it| !has_appeared(pod, it.request) && !has_expired(it.request));
        for task in &tasks {
            self.reserved.get_mut(&task.pod).into_iter().for_each(|reservation| reservation.request.repeat());
        }
        tasks.retain(|task| !self.reserved.contains_key(&task.pod));
        if tasks.is_empty() {
            return Decision::default();
        }
        tasks.sort_by_key(|task| (!task.has_slot, !task.is_urgent, task.since));

        let taken = self.taken(pods, settings);
        let mut load = Load::new(&taken, settings, now);
        // Slots that fall to others are left free for them. They take them in their own next reconcile.
        let queues = self.waiting.values().chain([&tasks]).map(Vec::as_slice).collect();
        let started: BTreeSet<_> = load.fill(queues).into_iter().map(|task| &task.pod).collect();
        let passed_over: Vec<_> = tasks.iter().filter(|task| !started.contains(&task.pod)).collect();
        let wait = |task: &&TaskPod| (task.pod.clone(), load.wait_for_node(task).unwrap_or(Wait::MaxNodes));
        let decision = Decision {
            waits: passed_over.iter().map(wait).collect(),
            preempted: load.preemptions(&passed_over).into_iter().map(|task| task.pod.clone()).collect(),
            servers: load.servers_in_the_way(&passed_over).into_iter().map(|task| task.pod.clone()).collect(),
            recheck: (!passed_over.is_empty()).then(|| RECHECK.after(now)),
        };

        let (waiting, granted): (Vec<_>, Vec<_>) =
            tasks.into_iter().partition(|task| decision.waits.contains_key(&task.pod));
        if !waiting.is_empty() {
            self.waiting.insert(asker.to_owned(), waiting);
        }
        for task in granted {
            let reservation = Reservation { task, asker: asker.to_owned(), request: CreateRequest::Unsent };
            self.reserved.insert(reservation.task.pod.clone(), reservation);
        }
        decision
    }

    /// For a pod that its job can do without: it gets a slot only if one is free and no task waits for that, and it
    /// takes no place in line. This comes after the asker's [`Self::request`].
    pub fn request_spare(
        &mut self,
        asker: &str,
        task: TaskPod,
        pods: &Store<Pod>,
        settings: &Settings,
        now: Timestamp,
    ) -> bool {
        if let Some(reservation) = self.reserved.get_mut(&task.pod) {
            reservation.request.repeat();
            return true;
        }
        let taken = self.taken(pods, settings);
        let mut load = Load::new(&taken, settings, now);
        load.fill(self.waiting.values().map(Vec::as_slice).collect());
        let is_free = load.wait_for_node(&task).is_none();
        if is_free {
            let reservation = Reservation { task, asker: asker.to_owned(), request: CreateRequest::Unsent };
            self.reserved.insert(reservation.task.pod.clone(), reservation);
        }
        is_free
    }

    /// The tasks that hold a slot, with a pod or with a reservation.
    fn taken(&self, pods: &Store<Pod>, settings: &Settings) -> Vec<TaskPod> {
        let mut running = running_task_pods(pods, settings);
        self.mark_waiting_workers(&mut running);
        // A reservation whose pod is among those running must not take a second slot.
        let is_counted = |pod: &String| pods.contains_key(pod) && running.iter().any(|task| task.pod == *pod);
        let unseen = self.reserved.iter().filter(|(pod, _)| !is_counted(pod));
        let unseen: Vec<_> = unseen.map(|(_, it)| it.task.clone()).collect();
        running.extend(unseen);
        running
    }

    /// `pods` are the keys of all of this job's workers that only wait for another node's kubelet.
    pub fn note_waiting_workers(&mut self, asker: &str, pods: BTreeSet<String>) {
        self.waiting_workers.insert(asker.to_owned(), pods);
    }

    fn mark_waiting_workers(&self, running: &mut [TaskPod]) {
        let held_back = self.waiting.values().flatten().filter(|task| task.has_slot);
        let held_back: BTreeSet<_> = held_back.map(|task| (&task.job, &task.node)).collect();
        let reported: BTreeSet<_> = self.waiting_workers.values().flatten().collect();
        for task in running {
            if reported.contains(&task.pod) || held_back.contains(&(&task.job, &task.node)) {
                task.work = Work::Wait;
            }
        }
    }

    /// Takes an object out of line, and frees the slots that it has not used. It is for an object that has gone, or
    /// whose reconcile has failed.
    pub fn withdraw(&mut self, asker: &str) {
        self.waiting_workers.remove(asker);
        self.leave_line(asker);
    }

    fn leave_line(&mut self, asker: &str) {
        self.waiting.remove(asker);
        self.reserved.retain(|_, it| it.asker != asker || it.request != CreateRequest::Unsent);
        for reservation in self.reserved.values_mut().filter(|it| it.asker == asker) {
            if let CreateRequest::Repeating(time) = reservation.request {
                reservation.request = CreateRequest::Sent(time);
            }
        }
    }

    /// The node on which a slot is held for a pod that may yet appear.
    pub fn reserved_node(&self, pod: &str) -> Option<&str> {
        self.reserved.get(pod).map(|reservation| reservation.task.node.as_str())
    }

    /// To be called before the request to create a pod is sent.
    pub fn note_creation(&mut self, pod: &str, now: Timestamp) {
        if let Some(reservation) = self.reserved.get_mut(pod) {
            reservation.request = CreateRequest::Sent(now);
        }
    }

    /// To be called when the API server has refused to create a pod.
    pub fn note_refusal(&mut self, pod: &str) {
        self.reserved.remove(pod);
    }

    /// The keys with this prefix of the objects that wait, less the prefix. Any pod's end may be what they wait for.
    pub fn askers(&self, prefix: &str) -> Vec<String> {
        self.waiting.keys().filter_map(|asker| asker.strip_prefix(prefix)).map(str::to_owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::limits::{Requester, Work};
    use crate::testing::{at, store};

    #[derive(Default)]
    struct OneNode {
        slots: Slots,
        pods: Vec<Value>,
        now: i64,
    }

    impl OneNode {
        /// Asks for the one pod of a job, with a limit of `max_tasks_per_node`.
        fn ask(&mut self, job: &str, max_tasks_per_node: usize) -> Option<Wait> {
            let task = TaskPod {
                pod: format!("own/{job}"),
                node: "node".into(),
                requester: Requester::Job(job.into()),
                job: job.into(),
                has_slot: false,
                work: Work::Pull,
                is_urgent: false,
                since: at(if job == "patient" { 0 } else { 1 }),
                deleted: None,
            };
            let settings = Settings { namespace: "own".into(), max_tasks_per_node, ..Settings::default() };
            let decision = self.slots.request(job, vec![task], &store(self.pods.clone()), &settings, at(self.now));
            decision.waits.into_values().next()
        }
    }

    fn pod(namespace: &str, name: &str, role: &str) -> Value {
        let (labels, owners) = (json!({"stowage.dev/role": role}), json!([{"kind": "ImageJob", "uid": name}]));
        let metadata = json!({"namespace": namespace, "name": name, "labels": labels, "ownerReferences": owners});
        json!({"metadata": metadata, "spec": {"nodeName": "node"}})
    }

    #[test]
    fn a_slot_is_held_from_its_grant_until_its_pod_has_finished_and_then_goes_to_the_longest_wait() {
        let mut node = OneNode::default();
        assert_eq!([node.ask("first", 1), node.ask("patient", 1)], [None, Some(Wait::MaxTasksPerNode)]);
        node.pods.push(pod("own", "first", "worker"));
        assert_eq!(node.ask("patient", 1), Some(Wait::MaxTasksPerNode));
        node.pods[0]["status"] = json!({"phase": "Succeeded"});
        assert_eq!([node.ask("late", 1), node.ask("patient", 1)], [Some(Wait::MaxTasksPerNode), None]);
    }

    #[test]
    fn a_pod_that_may_have_been_created_keeps_its_slot_and_one_that_was_not_frees_it() {
        let mut node = OneNode::default();
        node.ask("unsent", 1);
        node.slots.withdraw("unsent");
        assert_eq!(node.ask("refused", 1), None);
        node.slots.note_creation("own/refused", at(0));
        node.slots.note_refusal("own/refused");
        assert_eq!(node.ask("unanswered", 1), None);
        node.slots.note_creation("own/unanswered", at(0));
        assert_eq!(node.ask("unanswered", 1), None, "it may send the request again");
        node.slots.withdraw("unanswered");
        node.now = 60;
        assert_eq!(node.ask("next", 1), Some(Wait::MaxTasksPerNode));
        node.now = 61;
        assert_eq!(node.ask("next", 1), None);
    }

    #[test]
    fn a_slot_does_not_expire_while_a_slow_reconcile_is_about_to_send_its_pod_again() {
        let mut node = OneNode::default();
        node.ask("slow", 1);
        node.slots.note_creation("own/slow", at(0));
        assert_eq!(node.ask("slow", 1), None);
        node.now = 600;
        assert_eq!(node.ask("next", 1), Some(Wait::MaxTasksPerNode));
        node.slots.withdraw("slow");
        assert_eq!(node.ask("next", 1), None);
    }

    #[test]
    fn a_tenants_forged_pods_cannot_fill_a_node() {
        let roles = ["worker", "probe", "helper", "warmer", "placeholder"];
        let pods = (0..50).map(|n| pod("tenant", &format!("pod{n}-remove-0"), roles[n % 5])).collect();
        assert_eq!(OneNode { pods, ..OneNode::default() }.ask("job", 2), None);
    }
}
