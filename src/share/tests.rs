//! The answers to workers' reports. The simulation adds time, bandwidth and the job's planner.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;

use super::*;
use crate::protocol::*;
use crate::testing::{at, seeded};

const LAYER: &str = "sha256:a";

/// Workers that do as they are told. Each is known by its number, which is its port.
#[derive(Default)]
struct Job {
    manager: JobWorkers,
    reports: BTreeMap<u16, Report>,
    zones: BTreeMap<u16, String>,
    now: i64,
    is_last_wave: bool,
}

fn peer(number: u16) -> Peer {
    Peer::from(([10, 0, 0, 1], number))
}

impl Job {
    /// Workers 0 to `count - 1` ask for one layer in turn.
    fn of(count: u16) -> Self {
        let mut job = Self::default();
        (0..count).for_each(|number| job.join(number, "", &[LAYER]));
        job
    }

    fn join(&mut self, number: u16, zone: &str, layers: &[&str]) {
        let layers = layers.iter().map(|digest| ((*digest).to_owned(), LayerState::Lacking(Lack::default()))).collect();
        self.reports.insert(number, Report { layers, ..Report::new(number.to_string(), peer(number)) });
        self.zones.insert(number, zone.to_owned());
        self.report(number);
    }

    fn report(&mut self, number: u16) -> Answer {
        let (report, zone) = (self.reports.get_mut(&number).unwrap(), &self.zones[&number]);
        let (pod_uid, are_others_to_come) = (&number.to_string(), !self.is_last_wave);
        let reporter = Reporter { pod_uid, node: pod_uid, zone, task: None, are_others_to_come };
        let answer = self.manager.answer(report, &reporter, at(self.now));
        for (digest, state) in &mut report.layers {
            if let LayerState::Lacking(lack) = state {
                lack.feed = Some(answer.feeds[digest]);
            }
        }
        report.has_had_answer = true;
        answer
    }

    fn all_report(&mut self) {
        self.reports.keys().copied().collect::<Vec<_>>().into_iter().for_each(|number| drop(self.report(number)));
    }

    fn change(&mut self, number: u16, change: impl FnOnce(&mut Report)) -> Answer {
        change(self.reports.get_mut(&number).unwrap());
        self.report(number)
    }

    fn change_lack(&mut self, number: u16, change: impl FnOnce(&mut Lack)) -> Feed {
        let change = |report: &mut Report| match report.layers.get_mut(LAYER) {
            Some(LayerState::Lacking(lack)) => change(lack),
            other => panic!("{other:?}"),
        };
        self.change(number, change).feeds[LAYER]
    }

    fn hold(&mut self, number: u16, digest: &str) {
        self.change(number, |report| _ = report.layers.insert(digest.to_owned(), LayerState::Held));
    }

    fn kill(&mut self, number: u16) {
        self.reports.remove(&number);
        self.manager.retain_pods(|uid| uid != number.to_string());
    }

    fn feeds(&self, digest: &str) -> BTreeMap<u16, Feed> {
        let feed = |(number, report): (&u16, &Report)| match report.layers.get(digest)? {
            LayerState::Lacking(lack) => Some((*number, lack.feed?)),
            LayerState::Held => None,
        };
        self.reports.iter().filter_map(feed).collect()
    }

    fn parents(&self, digest: &str) -> BTreeMap<u16, u16> {
        self.feeds(digest).into_iter().filter_map(|(number, feed)| Some((number, feed.peer()?.port()))).collect()
    }

    fn sources(&self, digest: &str) -> Vec<u16> {
        self.feeds(digest).into_iter().filter(|(_, feed)| *feed == Feed::Registry).map(|(number, _)| number).collect()
    }

    /// `None` if the way up leads in a circle.
    fn depth(&self, digest: &str, number: u16) -> Option<usize> {
        let parents = self.parents(digest);
        let depth =
            std::iter::successors(Some(&number), |number| parents.get(number)).take(parents.len() + 2).count() - 1;
        (depth <= parents.len()).then_some(depth)
    }
}

#[test]
fn the_first_to_ask_downloads_and_the_others_form_a_tree_below_it() {
    let job = Job::of(7);
    assert_eq!(job.sources(LAYER), [0]);
    assert_eq!(Vec::from_iter(job.parents(LAYER).into_values()), [0, 0, 1, 2, 1, 2]);
}

#[test]
fn when_the_source_dies_or_falls_silent_one_node_goes_to_the_registry() {
    let (mut killed, mut silent) = (Job::of(7), Job::of(7));
    killed.kill(0);
    silent.reports.remove(&0);
    for mut job in [killed, silent] {
        for second in 1..=6 {
            job.now = second;
            job.all_report();
        }
        assert_eq!(job.sources(LAYER), [1]);
        assert!(job.parents(LAYER).len() == 5 && job.parents(LAYER).values().all(|parent| *parent != 0));
    }
}

#[test]
fn a_stalled_source_is_joined_by_one_other_and_the_one_that_is_ahead_goes_on() {
    for (first, second, winner) in [(60, 10, 0), (10, 60, 1)] {
        let mut job = Job::of(7);
        job.change_lack(0, |lack| (lack.pace, lack.percent) = (Pace::Stalled, first));
        job.all_report();
        assert_eq!(job.sources(LAYER), [0, 1]);
        assert!(job.feeds(LAYER).values().all(|feed| !matches!(feed, Feed::Relay { is_advancing: true, .. })));

        job.change_lack(1, |lack| (lack.pace, lack.percent) = (Pace::Advancing, second));
        job.change_lack(0, |lack| lack.pace = Pace::Advancing);
        job.all_report();
        assert_eq!(job.sources(LAYER), [winner]);
    }
}

#[test]
fn a_holder_that_has_sent_a_bad_layer_feeds_nobody_again() {
    let mut job = Job::of(7);
    job.hold(0, LAYER);
    job.change(1, |report| _ = report.corrupt.insert(peer(0)));
    job.all_report();
    let [source] = job.sources(LAYER)[..] else { panic!("{:?}", job.feeds(LAYER)) };
    assert!(job.parents(LAYER).values().all(|parent| *parent != 0));

    assert_eq!(job.change_lack(3, |lack| lack.needs_holder = true), Feed::Wait);
    for holder in [source, 1] {
        job.hold(holder, LAYER);
    }
    assert!(matches!(job.report(3).feeds[LAYER], Feed::Holder(holder) if holder != peer(0)));
}

#[test]
fn a_new_manager_keeps_the_tree_whoever_reports_first() {
    let mut job = Job::of(15);
    let before = job.parents(LAYER);
    job.manager = JobWorkers::default();
    (0..15).rev().for_each(|number| drop(job.report(number)));
    job.now = 3;
    job.all_report();
    assert_eq!((job.sources(LAYER), job.parents(LAYER)), (vec![0], before));
}

#[test]
fn two_workers_stay_for_later_nodes_and_any_for_its_children() {
    let land = |job: &mut Job, number| {
        job.hold(number, LAYER);
        !job.change(number, |report| report.stage = Stage::Serving).may_leave
    };
    let mut job = Job::of(4);
    assert_eq!([3, 2, 0].map(|number| land(&mut job, number)), [true; 3]);
    assert!(!land(&mut job, 1) && job.report(0).may_leave);
    assert_eq!(job.manager.landed(), ["2".to_owned(), "3".to_owned()].into());
    job.is_last_wave = true;
    assert!(job.report(2).may_leave);
}

#[test]
fn one_kubelet_pulls_first_and_after_two_failures_nobody_waits() {
    let offered =
        |is_held| vec![OfferedLayer { layer: Layer { digest: LAYER.to_owned(), ..Layer::default() }, is_held }];
    let waiting = |lacks: Option<&str>| KubeletState::Waiting { lacks: lacks.map(str::to_owned) };
    let mut job = Job::default();
    (0..4).for_each(|number| job.join(number, "", &[]));
    for (number, state, turn) in [
        (0, waiting(None), Some(Turn::First)),
        (1, waiting(None), Some(Turn::Wait)),
        (0, KubeletState::Pulling(Pace::Stalled), None),
        (1, waiting(None), Some(Turn::First)),
        (2, waiting(None), Some(Turn::Wait)),
        (1, KubeletState::Pulled(offered(true)), None),
        (2, waiting(None), Some(Turn::Receive(offered(true)))),
        (2, waiting(Some("sha256:base")), Some(Turn::First)),
        (1, KubeletState::Failed, None),
        (3, waiting(None), Some(Turn::Receive(offered(false)))),
        (3, waiting(Some(LAYER)), Some(Turn::Wait)),
        (2, KubeletState::Failed, None),
        (3, waiting(Some(LAYER)), Some(Turn::Alone)),
    ] {
        let answer = job.change(number, |report| report.kubelet_images = [(0, state.clone())].into());
        assert_eq!(answer.turns.get(&0), turn.as_ref(), "{number} in {state:?}");
    }
}

const LAYERS: [&str; 3] = ["sha256:a", "sha256:b", "sha256:c"];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_layer_has_one_source_crosses_into_each_zone_once_and_goes_down_a_shallow_tree(
        zones in prop::collection::vec(0..3usize, 1..120),
    ) {
        let mut job = Job::default();
        zones.iter().zip(0..).for_each(|(zone, number)| job.join(number, &zone.to_string(), &LAYERS));
        for layer in LAYERS {
            let parents = job.parents(layer);
            let crossings = parents.iter().filter(|(child, parent)| job.zones[child] != job.zones[parent]).count();
            prop_assert_eq!((job.sources(layer), parents.len()), (vec![0], zones.len() - 1));
            prop_assert_eq!(crossings, BTreeSet::from_iter(&zones).len() - 1);
            let deepest = parents.keys().map(|number| job.depth(layer, *number).unwrap()).max().unwrap_or(0);
            prop_assert!(deepest <= 2 * zones.len().ilog2() as usize + 1);
        }
    }

    #[test]
    fn whoever_comes_and_goes_nobody_serves_too_many_and_everyone_gets_its_layers(
        steps in prop::collection::vec((0..6u8, 0..24u16, 0..3usize), 0..150),
    ) {
        let mut job = Job::default();
        for (action, number, choice) in steps {
            match (action, job.reports.contains_key(&number)) {
                (_, false) => job.join(number, &(number % 2).to_string(), &LAYERS[choice..]),
                (0, true) => job.kill(number),
                (1, true) if job.sources(LAYERS[choice]).contains(&number) => job.hold(number, LAYERS[choice]),
                (2, true) => drop(job.change(number, |report| _ = report.unreachable.insert(peer(choice as u16)))),
                _ => drop(job.report(number)),
            }
        }
        let is_done = |job: &Job| LAYERS.iter().all(|layer| job.feeds(layer).is_empty());
        for _ in 0..job.reports.len() * LAYERS.len() {
            job.all_report();
            let mut children = BTreeMap::<u16, BTreeSet<u16>>::new();
            for layer in LAYERS {
                let parents = job.parents(layer);
                for (child, parent) in &parents {
                    prop_assert!(parents.values().filter(|other| *other == parent).count() <= FAN_OUT);
                    prop_assert!(job.depth(layer, *child).is_some() && !job.reports[child].avoids(peer(*parent)));
                    children.entry(*parent).or_default().insert(*child);
                }
            }
            prop_assert!(children.values().all(|children| children.len() <= MAX_CHILDREN));
            for layer in LAYERS {
                let fed = job.feeds(layer).into_iter().filter(|(_, feed)| matches!(feed, Feed::Registry | Feed::Holder(_)));
                fed.for_each(|(number, _)| job.hold(number, layer));
            }
            if is_done(&job) {
                break;
            }
        }
        prop_assert!(is_done(&job));
    }
}
