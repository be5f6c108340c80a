//! Workers that run on after their pulls, and what running workers report.

use super::*;
use crate::protocol::{PullProgress, Stage};
use crate::share::RunningPull;

impl Bench {
    /// The task's worker logs its record, and runs on.
    fn land(&mut self, task: &NodeTask, summary: Summary) -> String {
        let name = self.set_pod(task, State::Running);
        self.reports.workers.landed.insert(name.clone(), Stage::Serving);
        self.reports.landed_records.insert(name.clone(), Some(Record { summary, ..Record::default() }));
        name
    }
}

fn patches(planned: &JobPlan) -> Vec<&Value> {
    planned
        .plan
        .effects
        .iter()
        .filter_map(|it| if let Effect::Patch(_, patch) = it { Some(patch) } else { None })
        .collect()
}

#[test]
fn a_node_is_counted_while_its_worker_serves_and_the_next_node_starts() {
    let mut bench = Bench::new(json!({"pull": ["app"], "parallelism": 1}), 2);
    let first = bench.start();
    let traffic = crate::api::Traffic { bytes_from_peers: 7, bytes_from_registry: 1 };
    let server = bench.land(&first, Summary { traffic, ..Summary::default() });
    let planned = bench.pass();
    assert_eq!(patches(&planned), [&json!({"metadata": {"labels": {"stowage.dev/work": "serve"}}})]);
    assert_eq!((bench.status().succeeded, bench.status().traffic, &*planned.starts[0].node), (1, traffic, "n1"));

    bench.end_all(&Summary::default(), None);
    assert!(bench.status().phase == Phase::Completed && bench.pods.contains_key(&server));
    bench.now = 15;
    bench.pass();
    assert!(!bench.pods.contains_key(&server));
}

#[test]
fn a_worker_stays_beside_the_kubelets_pod_in_one_slot() {
    let mut bench = Bench::new(json!({"pull": ["app"], "pullMethod": "Kubelet"}), 1);
    bench.settings.max_tasks_per_node = 1;
    let first = bench.start();
    let companion = bench.land(&first, Summary { for_kubelet: first.step_images(), ..Summary::default() });
    let planned = bench.pass();
    assert!(patches(&planned).is_empty() && bench.pods.contains_key(&companion));
    assert_eq!((planned.starts[0].step, planned.starts[0].companion), (Step::KubeletPull, Some(first.serial)));
}

#[test]
fn the_twenty_oldest_pulls_are_written_every_five_seconds_at_most() {
    let mut bench = Bench::new(json!({"pull": ["app"]}), 30);
    bench.pass();
    let mut writes = Vec::new();
    for second in 100..120 {
        let progress = PullProgress { bytes_done: second as u64, bytes_total: 1000, ..PullProgress::default() };
        bench.reports.workers.pulls =
            (0..30).map(|n| RunningPull { node: format!("n{n}"), began: at(-n), progress }).collect();
        bench.now = second;
        writes.extend(bench.pass().plan.status.map(|_| second));
    }
    assert_eq!(writes, [100, 106, 112, 118]);
    let rows = &bench.status().pulling;
    assert_eq!((rows.len(), &*rows[0].node, rows[0].bytes_done), (20, "n29", 118));
    bench.end_all(&Summary::default(), None);
    assert_eq!(bench.status().pulling, []);
}

#[test]
fn a_job_with_no_key_pulls_and_says_why_it_does_not_share() {
    let mut bench = Bench::new(json!({"pull": ["app"]}), 1);
    bench.reports.key = Some(Err("exceeded quota".to_owned()));
    let task = bench.start();
    assert!(matches!(bench.order(&task, None), Task::Pull(task) if task.channel.is_none()));
    let [warning] = &bench.status().warnings[..] else { panic!("{:?}", bench.status()) };
    assert!(warning.reason == Reason::SharingUnavailable && warning.message.ends_with("exceeded quota"));
}

#[test]
fn each_failed_attempt_has_an_event_up_to_a_hundred() {
    for (nodes, expected) in [(3, 3), (150, 100)] {
        let mut bench = Bench::new(json!({"pull": ["app"], "parallelism": 200}), nodes);
        bench.pass();
        let effects = bench.end_all(&faulty(Reason::WorkerFailed), None).plan.effects;
        let is_of_attempt =
            |it: &&Effect| matches!(it, Effect::Event { message, .. } if message.contains("attempt 1 failed"));
        assert_eq!(effects.iter().filter(is_of_attempt).count(), expected);
    }
}
