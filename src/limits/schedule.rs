//! Which waiting tasks may start.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use jiff::Timestamp;

use super::task::{Requester, TaskPod, Work};
use crate::api::Duration;
use crate::settings::Settings;

/// How long a task waits for one of `maxNodes` to come free before it takes one from another job.
const URGENT_PATIENCE: Duration = Duration::seconds(2);
const PATIENCE: Duration = Duration::seconds(10);

/// Why a task may not start yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    MaxNodes,
    MaxTasksPerNode,
    /// A removal knows only of the pulls that were asked for before it began.
    Removal,
    DiskFullRetry,
    /// A kubelet may pull one image at a time, so teams' helpers must not queue up in front of real pods.
    Helper,
    /// One team's pulls must not take all of a node's slots.
    SameTeam,
}

impl std::fmt::Display for Wait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::MaxNodes => "other jobs have as many nodes in flight as the chart's maxNodes allows",
            Self::MaxTasksPerNode => "it runs as many tasks as the chart's maxTasksPerNode allows",
            Self::Removal => "a removal is running there",
            Self::DiskFullRetry => "another pull that lacked disk space is being tried again there",
            Self::Helper => "its kubelet is pulling for another helper pod",
            Self::SameTeam => "another pull of this namespace is running there",
        })
    }
}

/// The tasks that hold a slot.
pub struct Load<'a> {
    settings: &'a Settings,
    now: Timestamp,
    by_node: HashMap<&'a str, Vec<&'a TaskPod>>,
    /// Those that count against `maxNodes`.
    by_job: BTreeMap<&'a Requester, Vec<&'a TaskPod>>,
    in_flight: usize,
}

/// A waiting task's place in line. The least goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Turn<'a> {
    can_wait: bool,
    /// How many tasks its job has already.
    share: usize,
    since: Timestamp,
    pod: &'a str,
    queue: usize,
}

/// Whether the `others` on a node leave no slot for `task`.
fn is_full(task: &TaskPod, mut others: Vec<&TaskPod>, limit: usize) -> bool {
    others.retain(|other| other.work != Work::Wait);
    let is_of_a_team = |task: &TaskPod| matches!(task.requester, Requester::Namespace(_));
    // A team chooses its own registry and timeout, so teams alone never keep an administrator off a node.
    if matches!(task.requester, Requester::Job(_)) && others.iter().all(|other| is_of_a_team(other)) {
        return false;
    }
    // Urgent tasks have one slot beyond the limit, and no namespace may take them all.
    others.len() > limit
        || !task.is_urgent && others.iter().filter(|other| !other.is_urgent).count() >= limit
        || others.iter().filter(|other| other.requester == task.requester).count() >= limit
}

impl<'a> Load<'a> {
    pub fn new(running: impl IntoIterator<Item = &'a TaskPod>, settings: &'a Settings, now: Timestamp) -> Self {
        let mut load = Self { settings, now, by_node: HashMap::new(), by_job: BTreeMap::new(), in_flight: 0 };
        running.into_iter().for_each(|task| load.add(task));
        load
    }

    fn add(&mut self, task: &'a TaskPod) {
        self.by_node.entry(&task.node).or_default().push(task);
        if task.counts_against_max_nodes(self.now) {
            self.by_job.entry(&task.requester).or_default().push(task);
            self.in_flight += 1;
        }
    }

    fn share_of(&self, requester: &Requester) -> usize {
        self.by_job.get(requester).map_or(0, Vec::len)
    }

    /// Why the task's node cannot take it now, if it cannot.
    pub fn wait_for_node(&self, task: &TaskPod) -> Option<Wait> {
        // A job's next pod on a node shares the slot of its worker that serves there.
        self.wait_among(task, |other| other.job != task.job || other.work != Work::Serve && !task.has_slot)
    }

    fn wait_among(&self, task: &TaskPod, counts: impl Fn(&TaskPod) -> bool) -> Option<Wait> {
        let others: Vec<_> = self.by_node.get(task.node.as_str())?.iter().filter(|other| counts(other)).collect();
        let limit = self.settings.max_tasks_per_node;
        let runs = |work| others.iter().any(|other| other.work == work);
        let is_full = is_full(task, others.iter().map(|other| **other).collect(), limit);
        let can_wait_for_teams =
            matches!(task.requester, Requester::Namespace(_)) && !task.is_urgent && task.work != Work::Serve;
        let is_same_team = |other: &&&TaskPod| {
            other.requester == task.requester
                && other.job != task.job
                && !matches!(other.work, Work::Serve | Work::Wait)
        };
        if can_wait_for_teams && task.work != Work::Other && runs(Work::Helper) {
            Some(Wait::Helper)
        } else if task.has_slot {
            // Its worker gives the slot up for as long as it only waits.
            is_full.then_some(Wait::MaxTasksPerNode)
        } else if can_wait_for_teams && others.iter().any(is_same_team) {
            Some(Wait::SameTeam)
        } else if !matches!(task.work, Work::Other | Work::Serve) && runs(Work::Remove) {
            // A worker that only serves changes no image, and its lease keeps the layers from a removal.
            Some(Wait::Removal)
        } else if task.work == Work::PullAfterDiskFull && runs(Work::PullAfterDiskFull) {
            Some(Wait::DiskFullRetry)
        } else {
            is_full.then_some(Wait::MaxTasksPerNode)
        }
    }

    fn is_at_max_nodes(&self, task: &TaskPod) -> bool {
        task.counts_against_max_nodes(self.now) && self.in_flight >= self.settings.max_nodes
    }

    /// Gives the free slots to waiting tasks, and returns those. Urgent tasks go first, then those of the job that
    /// has the fewest, then those that have waited longest. Each queue is one job's, in that same order.
    pub fn fill(&mut self, mut queues: Vec<&'a [TaskPod]>) -> Vec<&'a TaskPod> {
        let mut line: BinaryHeap<_> =
            queues.iter_mut().enumerate().filter_map(|(index, queue)| self.next_turn(index, queue)).collect();
        let mut started = Vec::new();
        while let Some(Reverse(Turn { queue: index, .. })) = line.pop() {
            let queue = &mut queues[index];
            let Some(task) = queue.split_off_first() else { continue };
            // Only a task that holds a slot already can start now, and those are at the front of their queues.
            if self.is_at_max_nodes(task) {
                continue;
            }
            // Another task may have taken the node since this one got in line.
            if self.wait_for_node(task).is_none() {
                self.add(task);
                started.push(task);
            }
            line.extend(self.next_turn(index, queue));
        }
        started
    }

    /// Drops the tasks at the front of the queue whose nodes are busy, and returns the turn of the next one.
    fn next_turn(&self, index: usize, queue: &mut &'a [TaskPod]) -> Option<Reverse<Turn<'a>>> {
        *queue = &queue[queue.iter().position(|task| self.wait_for_node(task).is_none())?..];
        let task = queue.first()?;
        let share = self.share_of(&task.requester);
        Some(Reverse(Turn { can_wait: !task.is_urgent, share, since: task.since, pod: &task.pod, queue: index }))
    }

    /// The workers that only serve layers, and are all that keeps one of the `waiting` tasks off its node.
    pub fn servers_in_the_way(&self, waiting: &[&TaskPod]) -> Vec<&'a TaskPod> {
        let server_for = |task: &&TaskPod| {
            let would_start = self.wait_for_node(task).is_some()
                && self.wait_among(task, |other| other.work != Work::Serve && other.deleted.is_none()).is_none()
                && self.wait_among(task, |other| other.deleted.is_none()).is_some();
            let mut others = self.by_node.get(task.node.as_str()).filter(|_| would_start)?.iter().copied();
            others.find(|other| other.work == Work::Serve && other.deleted.is_none() && other.job != task.job)
        };
        waiting.iter().filter_map(server_for).collect()
    }

    /// The tasks of other jobs to stop, for one job whose `waiting` tasks [`Self::fill`] has passed over.
    ///
    /// Stopping a pull wastes what it has downloaded. So it is done only for urgent tasks, and for a job that has no
    /// node at all while another has several.
    pub fn preemptions(&self, waiting: &[&TaskPod]) -> Vec<&'a TaskPod> {
        let has_waited = |task: &TaskPod, patience: Duration| {
            self.is_at_max_nodes(task) && self.wait_for_node(task).is_none() && self.now >= patience.after(task.since)
        };
        let urgent = waiting.iter().filter(|task| task.is_urgent && has_waited(task, URGENT_PATIENCE)).count();
        let is_starved = waiting.iter().any(|task| self.share_of(&task.requester) == 0 && has_waited(task, PATIENCE));
        let (wanted, left_to_each) = if urgent > 0 { (urgent, 0) } else { (usize::from(is_starved), 1) };
        let stopping = self.by_job.values().flatten().filter(|task| task.deleted.is_some()).count();

        // A removal is short, and one that is cut off cannot report what it removed.
        let can_stop = |task: &&TaskPod| !task.is_urgent && task.work != Work::Remove && task.deleted.is_none();
        let mut candidates = Vec::new();
        for tasks in self.by_job.values().filter(|_| wanted > stopping) {
            let mut youngest_first: Vec<_> = tasks.iter().copied().filter(can_stop).collect();
            youngest_first.sort_by_key(|task| Reverse(task.since));
            let shares = (left_to_each + 1..=tasks.len()).rev();
            candidates.extend(shares.zip(youngest_first));
        }
        candidates.sort_by_key(|(share, task)| Reverse((*share, task.since)));
        candidates.into_iter().take(wanted.saturating_sub(stopping)).map(|(_, task)| task).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{at, seeded};

    fn settings(max_nodes: usize, max_tasks_per_node: usize) -> Settings {
        Settings { max_nodes, max_tasks_per_node, ..Settings::default() }
    }

    fn pull(job: &str, node: usize) -> TaskPod {
        TaskPod {
            pod: format!("{job}-{node}"),
            node: node.to_string(),
            requester: Requester::Job(job.to_owned()),
            job: job.to_owned(),
            has_slot: false,
            work: Work::Pull,
            is_urgent: false,
            since: at(0),
            deleted: None,
        }
    }

    fn urgent(task: TaskPod) -> TaskPod {
        TaskPod { is_urgent: true, ..task }
    }

    fn doing(work: Work, task: TaskPod) -> TaskPod {
        TaskPod { work, ..task }
    }

    fn helper(namespace: &str, node: usize) -> TaskPod {
        TaskPod { requester: Requester::Namespace(namespace.to_owned()), ..urgent(pull(namespace, node)) }
    }

    fn pods(tasks: Vec<&TaskPod>) -> Vec<&str> {
        tasks.into_iter().map(|task| task.pod.as_str()).collect()
    }

    #[test]
    fn says_why_a_node_cannot_take_a_task() {
        let (a, b, new) = (pull("a", 0), pull("b", 0), pull("new", 0));
        let (removal, retry) = (doing(Work::Remove, a.clone()), doing(Work::PullAfterDiskFull, a.clone()));
        let team = helper("team", 0);
        let [patient, other_patient] = ["one", "two"].map(|name| TaskPod { is_urgent: false, ..helper(name, 0) });
        for (running, task, expected) in [
            (vec![&a], new.clone(), None),
            (vec![&a, &b], new.clone(), Some(Wait::MaxTasksPerNode)),
            (vec![&a, &b], pull("new", 1), None),
            (vec![&a, &b], urgent(new.clone()), None),
            (vec![&a, &b, &team], urgent(new.clone()), Some(Wait::MaxTasksPerNode)),
            (vec![&team, &team], team.clone(), Some(Wait::MaxTasksPerNode)),
            (vec![&team, &team], helper("other", 0), None),
            (vec![&team, &team], new.clone(), None),
            (vec![&patient, &other_patient], new.clone(), None),
            (vec![&patient, &other_patient, &team], new.clone(), None),
            (vec![&patient, &a], new.clone(), Some(Wait::MaxTasksPerNode)),
            (vec![&doing(Work::Wait, patient.clone()), &a], new.clone(), None),
            (vec![&removal], new.clone(), Some(Wait::Removal)),
            (vec![&removal], team.clone(), Some(Wait::Removal)),
            (vec![&removal], doing(Work::Remove, new.clone()), Some(Wait::Removal)),
            (vec![&removal], doing(Work::Other, new.clone()), None),
            (vec![&removal], doing(Work::Serve, new.clone()), None),
            (vec![&a], doing(Work::Remove, new.clone()), None),
            (vec![&retry], doing(Work::PullAfterDiskFull, new.clone()), Some(Wait::DiskFullRetry)),
            (vec![&retry], new.clone(), None),
        ] {
            let wait = Load::new(running.clone(), &settings(9, 2), at(0)).wait_for_node(&task);
            assert_eq!(wait, expected, "{task:?} beside {running:?}");
        }
    }

    #[test]
    fn a_worker_that_only_serves_gives_way_and_counts_against_no_job() {
        let (server, busy, new) = (doing(Work::Serve, pull("a", 0)), pull("b", 0), pull("new", 0));
        let stopping = TaskPod { deleted: Some(at(0)), ..doing(Work::Serve, pull("c", 0)) };
        for (running, waiting, stopped) in [
            (vec![&server], &new, None),
            (vec![&server, &busy], &new, Some("a-0")),
            (vec![&server, &busy], &pull("a", 0), None),
            (vec![&server, &stopping], &new, None),
            (vec![&server, &busy, &busy], &new, None),
        ] {
            let settings = settings(9, 2);
            let servers = Load::new(running.clone(), &settings, at(0)).servers_in_the_way(&[waiting]);
            assert_eq!(pods(servers), Vec::from_iter(stopped), "{waiting:?} beside {running:?}");
        }
        assert_eq!(pods(Load::new([&server], &settings(1, 1), at(0)).fill(vec![&[pull("a", 0)]])), ["a-0"]);
    }

    #[test]
    fn urgent_tasks_go_first_and_jobs_share_the_rest_evenly() {
        let (running, settings) = ([pull("large", 0), pull("large", 1)], settings(7, 2));
        let large: Vec<_> = (2..100).map(|node| pull("large", node)).collect();
        let late: Vec<_> = (0..100).map(|node| TaskPod { since: at(9), ..pull("late", node) }).collect();
        let startup = [TaskPod { since: at(20), ..urgent(pull("startup", 200)) }];
        let started = Load::new(&running, &settings, at(20)).fill(vec![&large, &late, &startup]);
        assert_eq!(pods(started), ["startup-200", "late-0", "late-1", "large-2", "late-2"]);
    }

    #[test]
    fn a_helper_waits_for_max_nodes_too_and_a_pod_on_a_dead_node_stops_counting() {
        let running = [TaskPod { deleted: Some(at(0)), ..pull("old", 0) }];
        let (settings, job, team) = (settings(1, 2), [pull("new", 1)], [helper("team", 1)]);
        assert_eq!(pods(Load::new(&running, &settings, at(14)).fill(vec![&job, &team])), [""; 0]);
        assert_eq!(pods(Load::new(&running, &settings, at(15)).fill(vec![&job, &team])), ["team-1"]);
    }

    #[test]
    fn a_stalled_job_gives_its_youngest_task_to_one_that_has_none() {
        let young = TaskPod { since: at(1), ..pull("stalled", 1) };
        let stalled = [pull("stalled", 0), young.clone(), pull("single", 2)];
        let singles = [pull("a", 0), pull("b", 1), TaskPod { since: at(1), ..pull("c", 2) }];
        let stopping = [pull("stalled", 0), TaskPod { deleted: Some(at(9)), ..young }, pull("stalled", 2)];
        let removals = [0, 1, 2].map(|node| doing(Work::Remove, pull("prune", node)));
        let (new, startup) = (pull("new", 7), urgent(pull("new", 7)));
        for (running, waiting, now, expected) in [
            (&stalled, &new, 9, None),
            (&stalled, &new, 10, Some("stalled-1")),
            (&stalled, &pull("single", 7), 99, None),
            (&stalled, &startup, 2, Some("stalled-1")),
            (&singles, &new, 99, None),
            (&singles, &startup, 2, Some("c-2")),
            (&stopping, &new, 10, None),
            (&removals, &startup, 99, None),
        ] {
            let settings = settings(3, 2);
            let stopped = Load::new(running, &settings, at(now)).preemptions(&[waiting]);
            assert_eq!(pods(stopped), Vec::from_iter(expected), "{waiting:?} at {now} beside {running:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_limit_is_passed_and_no_free_slot_is_wasted(
            jobs in prop::collection::vec(prop::collection::btree_map(0..5usize, (0..3usize, any::<bool>()), 0..5), 0..8),
            max_nodes in 1..12usize,
            max_tasks in 1..4usize,
        ) {
            let queue = |(job, tasks): (usize, BTreeMap<usize, (usize, bool)>)| {
                let task = |(node, (work, is_urgent)): (usize, (usize, bool))| {
                    let work = [Work::Pull, Work::Remove, Work::Other][work];
                    TaskPod { work, is_urgent, ..pull(&job.to_string(), node) }
                };
                let mut tasks: Vec<_> = tasks.into_iter().map(task).collect();
                tasks.sort_by_key(|task| !task.is_urgent);
                tasks
            };
            let (queues, settings): (Vec<_>, _) =
                (jobs.into_iter().enumerate().map(queue).collect(), settings(max_nodes, max_tasks));
            let mut load = Load::new([], &settings, at(0));
            let started = load.fill(queues.iter().map(Vec::as_slice).collect());
            prop_assert!(started.len() <= max_nodes);
            for node in 0..5 {
                let here: Vec<_> = started.iter().filter(|task| task.node == node.to_string()).collect();
                prop_assert!(here.len() <= max_tasks + 1);
                prop_assert!(here.iter().filter(|task| !task.is_urgent).count() <= max_tasks);
                let mut after_a_removal = here.iter().skip_while(|task| task.work != Work::Remove).skip(1);
                prop_assert!(after_a_removal.all(|task| task.work == Work::Other));
            }
            for task in queues.iter().flatten().filter(|task| !started.contains(task)) {
                prop_assert!(started.len() == max_nodes || load.wait_for_node(task).is_some());
            }
        }
    }
}
