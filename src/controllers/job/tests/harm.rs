//! Slots, turns, full disks and rate limits.

use super::*;

const TOO_MANY: &str = "429 Too Many Requests";

#[test]
fn waiting_for_a_slot_is_no_attempt_and_says_what_it_waits_for() {
    let mut bench = Bench::new(json!({"pull": ["app"], "retries": 0, "nodeTimeout": "10s"}), 1);
    bench.settings.max_tasks_per_node = 1;
    let mut rival = bench.job.clone();
    rival.metadata.uid = "rival".into();
    let task =
        task_pod(&rival, &NodeTask { node: "n0".into(), ..NodeTask::default() }, &bench.nodes["n0"], &bench.settings);
    bench.slots.request("rival", vec![task], &Store::new(), &bench.settings, at(0));
    for now in [0, 9999] {
        bench.now = now;
        assert!(bench.pass().starts.is_empty());
    }
    let waiting = bench.status().conditions.get("Progressing").unwrap();
    assert!(waiting.because(Reason::Waiting) && waiting.message.contains("n0 waits because"), "{waiting:?}");
    bench.slots.withdraw("rival");
    assert_eq!((bench.start().attempt, bench.status().active), (0, 1));
}

#[test]
fn nodes_that_hold_the_startup_taint_are_taken_first_and_only_once() {
    let mut bench = Bench::new(json!({"pull": ["app"], "parallelism": 1}), 4);
    bench.job.metadata.annotations = [(STARTUP_TAINT_ANNOTATION, "warming")].into_iter().collect();
    let taints = vec![Taint { key: "warming".into(), ..Taint::default() }];
    bench.nodes.extend(nodes([Node { taints, ..node("n2", &[]) }]));
    let mut served = vec![bench.start().node];
    while bench.status().phase == Phase::Running {
        served.extend(bench.end_all(&Summary::default(), None).starts.into_iter().map(|task| task.node));
    }
    assert_eq!((served.join(" "), bench.counts()), ("n2 n0 n1 n3".into(), (Phase::Completed, 4, 0, 0)));
}

#[test]
fn a_pause_also_holds_nodes_that_were_taken_and_have_no_pod_yet() {
    let mut bench = Bench::new(json!({"pull": ["app"]}), 2);
    let first = bench.pass().starts.remove(0);
    bench.set_pod(&first, State::Running);
    bench.job.spec.as_mut().unwrap().pace.parallelism = 0;
    assert_eq!((bench.pass().starts.len(), bench.status().active), (0, 1));
}

#[test]
fn a_pull_that_lacks_room_gets_one_more_try() {
    let mut bench = Bench::new(json!({"pull": ["a.io/app:0"], "retries": 9, "maxDiskPercent": 70}), 1);
    for now in [0, 4] {
        bench.now = now;
        let task = bench.start();
        assert!(matches!(bench.order(&task, None), Task::Pull(task) if task.max_disk_percent == DiskLimit::new(70)));
        bench.end(&task, failed_pulls(&[(0, Reason::DiskFull, "no room")]));
        bench.pass();
    }
    assert_eq!((bench.counts(), bench.failures()), ((Phase::Failed, 0, 1, 0), vec![("a.io/app:0", Reason::DiskFull)]));
}

#[test]
fn a_removal_that_cannot_start_does_not_keep_pulls_off_its_node_for_long() {
    let mut bench = Bench::new(json!({"remove": ["*"], "retries": 0}), 1);
    let task = bench.start();
    bench.set_pod(&task, waiting("ContainerCreating", ""));
    bench.now = 60;
    bench.pass();
    assert_eq!((bench.failures(), bench.pods.len()), (vec![("", Reason::OrderExpired)], 0));
}

#[test]
fn after_a_429_all_nodes_wait_and_one_asks_for_all() {
    let mut bench = Bench::new(json!({"pull": ["a.io/app:0"], "pullMethod": "Runtime", "parallelism": 20}), 50);
    let mut asked = Vec::new();
    for now in 0..50 {
        bench.now = now;
        loop {
            let starts = bench.pass().starts;
            if starts.is_empty() {
                break;
            }
            for task in starts {
                let Task::Pull(order) = bench.order(&task, None) else { panic!("{task:?}") };
                asked.extend((!order.images[0].is_rate_limited).then_some(now));
                let mut record = failed_pulls(&[(0, Reason::PullFailed, TOO_MANY)]);
                record.summary.rate_limited.retain(|_| !order.images[0].is_rate_limited);
                bench.end(&task, record);
            }
        }
    }
    assert_eq!((&asked[..20], &asked[20..]), (&[0; 20][..], &[15, 45][..]));
    assert_eq!(bench.counts(), (Phase::Failed, 0, 50, 0));
}

#[test]
fn one_success_ends_the_pause() {
    let mut bench = Bench::new(json!({"pull": ["a.io/app:0"], "pullMethod": "Runtime"}), 5);
    bench.pass();
    bench.end_all(&failed_pulls(&[(0, Reason::PullFailed, TOO_MANY)]).summary, None);
    bench.now = 14;
    assert!(bench.pass().starts.is_empty());
    assert!(bench.status().conditions.get("Progressing").unwrap().message.contains("a.io answered 429"));
    bench.now = 15;
    let trial = bench.start();
    bench.end(&trial, Record::default());
    assert_eq!(bench.pass().starts.len(), 4);
}

#[test]
fn a_429_that_only_the_runtime_gets_pauses_the_job_once() {
    let mut bench = Bench::new(json!({"pull": ["a.io/app:0"], "retries": 0, "parallelism": 1}), 2);
    let left = Summary {
        for_kubelet: ImageIndexes::from_iter([0]),
        rate_limited: ImageIndexes::from_iter([0]),
        ..Summary::default()
    };
    bench.pass();
    assert!(bench.end_all(&left, None).starts.is_empty());
    bench.now = 15;
    let helper = bench.start();
    let name = bench.set_pod(&helper, exited(0, ""));
    bench.pods.get_mut(&name).unwrap().containers[0].name = "stowage-pull-0".into();
    assert_eq!(bench.start().step, Step::Measure);
    assert_eq!(bench.end_all(&Summary::default(), None).starts[0].node, "n1");
    assert_eq!(bench.end_all(&left, None).starts[0].step, Step::KubeletPull);
}
