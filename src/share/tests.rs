//! The answers to workers' reports. The simulation adds time, bandwidth, the job's planner and the workers' scheduler.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::api::ImageJob;
use crate::protocol::*;
use crate::testing::{at, from_json, node, seeded};

const LAYER: &str = "sha256:a";
const MIB: u64 = 1 << 20;

/// Workers that do as they are told. Each is known by its number, which is its port. Those from 100 belong to a second
/// job, and run on the node of the same number less 100.
#[derive(Default)]
struct Cluster {
    manager: Workers,
    reports: BTreeMap<u16, Report>,
    zones: BTreeMap<u16, String>,
    /// The workers that run on another node than that of their number.
    nodes: BTreeMap<u16, u16>,
    now: i64,
    /// How many nodes are fetching, if they can split a download.
    splitting: usize,
    is_last_wave: bool,
    attribution: Attribution,
}

fn peer(number: u16) -> Peer {
    Peer::from(([10, 0, 0, 1], number))
}

impl Cluster {
    /// Workers 0 to `count - 1` ask for one layer in turn.
    fn of(count: u16) -> Self {
        let mut cluster = Self::default();
        (0..count).for_each(|number| cluster.join(number, "", &[LAYER]));
        cluster
    }

    fn job(&self, worker: u16) -> ImageJob {
        let name = if worker < 100 { "first" } else { "second" };
        let tasks = (0..self.splitting).map(|n| json!({"node": format!("n{n}"), "step": "Pull", "due": at(0)}));
        let desired = self.splitting + usize::from(!self.is_last_wave);
        let status = json!({"phase": "Running", "desired": desired, "progress": {"tasks": Vec::from_iter(tasks)}});
        from_json(json!({"metadata": {"name": name, "uid": name}, "spec": {"pull": ["a.io/app:1"]}, "status": status}))
    }

    fn join(&mut self, number: u16, zone: &str, layers: &[&str]) {
        let wanted = |digest: &&str| LayerReport { digest: digest.to_string(), size: 20 * MIB, ..Default::default() };
        let mut report = Report::new(number.to_string(), peer(number));
        (report.layers, report.can_split) = (layers.iter().map(wanted).collect(), self.splitting > 0);
        self.reports.insert(number, report);
        self.zones.insert(number, zone.to_owned());
        self.report(number);
    }

    fn report(&mut self, number: u16) -> Answer {
        let (job, pod_uid) = (&self.job(number), &number.to_string());
        let name = format!("n{}", self.nodes.get(&number).unwrap_or(&(number % 100)));
        let node = &node(&name, &[("topology.kubernetes.io/zone", &self.zones[&number])]);
        let report = self.reports.get_mut(&number).unwrap();
        let attributions = self.manager.unattributed(report, pod_uid).into_iter().map(|it| (it, self.attribution));
        let reporter =
            Reporter { job, pod_uid, node, is_companion: false, min_bytes: MIB, attributions: attributions.collect() };
        let answer = self.manager.answer(report, &reporter, at(self.now));
        for layer in report.layers.iter_mut().filter(|layer| layer.state != LayerState::Held) {
            layer.state = match (answer.feeds[&layer.digest], layer.state) {
                (Feed::Origin, LayerState::Downloading(download)) => LayerState::Downloading(download),
                (Feed::Origin, _) => LayerState::Downloading(Download::default()),
                (Feed::Peer(parent), _) => LayerState::Receiving(parent.peer),
                (Feed::Neighbor { .. } | Feed::Wait, _) => LayerState::Wanted,
            };
        }
        report.has_had_answer = true;
        answer
    }

    fn all_report(&mut self) {
        self.reports.keys().copied().collect::<Vec<_>>().into_iter().for_each(|number| drop(self.report(number)));
    }

    fn wait(&mut self, seconds: i64) {
        for _ in 0..seconds {
            self.now += 1;
            self.all_report();
        }
    }

    fn change(&mut self, number: u16, change: impl FnOnce(&mut Report)) -> Answer {
        change(self.reports.get_mut(&number).unwrap());
        self.report(number)
    }

    fn download(&mut self, number: u16, pace: Pace, mebibytes: u64) {
        let state = LayerState::Downloading(Download { pace, ..Download::default() });
        self.change(number, |report| (report.layers[0].state, report.layers[0].bytes) = (state, mebibytes * MIB));
    }

    fn hold(&mut self, number: u16, digest: &str) {
        let hold = |layer: &mut LayerReport| (layer.state, layer.bytes) = (LayerState::Held, layer.size);
        self.change(number, |report| report.layers.iter_mut().filter(|it| it.digest == digest).for_each(hold));
    }

    fn kill(&mut self, number: u16) {
        self.reports.remove(&number);
        self.manager.reports_of(&self.job(number), |uid| uid != number.to_string());
    }

    fn lacking(&self, digest: &str) -> BTreeMap<u16, LayerState> {
        let state = |report: &Report| Some(report.layers.iter().find(|layer| layer.digest == digest)?.state);
        let states = self.reports.iter().filter_map(|(number, report)| Some((*number, state(report)?)));
        states.filter(|(_, state)| *state != LayerState::Held).collect()
    }

    fn parents(&self, digest: &str) -> BTreeMap<u16, u16> {
        let parent =
            |(number, state)| if let LayerState::Receiving(it) = state { Some((number, it.port())) } else { None };
        self.lacking(digest).into_iter().filter_map(parent).collect()
    }

    fn origins(&self, digest: &str) -> Vec<u16> {
        let origins = self.lacking(digest).into_iter().filter(|(_, state)| matches!(state, LayerState::Downloading(_)));
        origins.map(|(number, _)| number).collect()
    }

    /// `None` if the way up leads in a circle.
    fn depth(&self, digest: &str, number: u16) -> Option<usize> {
        let parents = self.parents(digest);
        let depth =
            std::iter::successors(Some(&number), |number| parents.get(number)).take(parents.len() + 2).count() - 1;
        (depth <= parents.len()).then_some(depth)
    }

    fn resolution(&mut self, number: u16, state: KubeletState, layers: Option<Vec<Layer>>) -> Resolution {
        let image = ImageReport { state, layers, is_earlier: false };
        self.change(number, |report| report.images = [(0, image)].into()).images[&0].resolution.clone()
    }
}

#[test]
fn the_first_to_ask_downloads_and_the_others_form_a_tree_below_it() {
    let cluster = Cluster::of(7);
    assert_eq!(cluster.origins(LAYER), [0]);
    assert_eq!(Vec::from_iter(cluster.parents(LAYER).into_values()), [0, 0, 1, 1, 2, 2]);
}

#[test]
fn nodes_that_can_split_a_download_take_three_layers_each() {
    let digests: Vec<_> = (0..12).map(|number| format!("sha256:{number}")).collect();
    let mut cluster = Cluster { splitting: 6, ..Cluster::default() };
    (0..6).for_each(|number| cluster.join(number, "", &Vec::from_iter(digests.iter().map(String::as_str))));
    let origins: Vec<_> = digests.iter().flat_map(|digest| cluster.origins(digest)).collect();
    assert_eq!(origins, [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]);
}

#[test]
fn when_the_origin_dies_or_falls_silent_one_node_goes_to_the_registry() {
    let (mut killed, mut silent) = (Cluster::of(7), Cluster::of(7));
    killed.kill(0);
    silent.reports.remove(&0);
    for mut cluster in [killed, silent] {
        cluster.wait(6);
        assert_eq!(cluster.origins(LAYER), [1]);
        assert!(cluster.parents(LAYER).len() == 5 && cluster.parents(LAYER).values().all(|parent| *parent != 0));
    }
}

#[test]
fn a_stalled_origin_is_joined_by_one_other_and_the_one_that_is_ahead_goes_on() {
    for (first, second, winner) in [(12, 2, 0), (2, 12, 1)] {
        let mut cluster = Cluster::of(7);
        cluster.download(0, Pace::Stalled, first);
        (1..7).for_each(|number| drop(cluster.report(number)));
        assert_eq!(cluster.origins(LAYER), [0, 1]);

        cluster.download(1, Pace::Advancing, second);
        cluster.download(0, Pace::Advancing, first);
        cluster.all_report();
        assert_eq!(cluster.origins(LAYER), [winner]);
    }
}

#[test]
fn a_holder_that_has_sent_a_bad_layer_feeds_nobody_again() {
    let mut cluster = Cluster::of(7);
    cluster.hold(0, LAYER);
    cluster.change(1, |report| _ = report.corrupt.insert(peer(0)));
    cluster.all_report();
    let [origin] = cluster.origins(LAYER)[..] else { panic!("{:?}", cluster.lacking(LAYER)) };
    assert!(cluster.parents(LAYER).values().all(|parent| *parent != 0));

    // Nor does the job's next worker on that node.
    cluster.nodes.insert(7, 0);
    cluster.join(7, "", &[LAYER]);
    cluster.hold(7, LAYER);
    cluster.all_report();
    assert_eq!(cluster.origins(LAYER), [origin]);

    assert_eq!(cluster.change(3, |report| report.layers[0].needs_holder = true).feeds[LAYER], Feed::Wait);
    cluster.hold(origin, LAYER);
    assert!(matches!(cluster.report(3).feeds[LAYER], Feed::Peer(it) if it.is_holder && it.peer == peer(origin)));
}

#[test]
fn a_layer_that_a_node_has_from_another_repository_feeds_nobody() {
    let mut cluster = Cluster::of(1);
    cluster.change(0, |report| (report.layers[0].state, report.layers[0].is_private) = (LayerState::Held, true));
    cluster.join(1, "", &[LAYER]);
    cluster.wait(3);
    assert_eq!(cluster.origins(LAYER), [1]);
}

#[test]
fn a_second_job_waits_for_what_the_first_brings_to_the_same_node_and_is_never_fed_by_it() {
    let mut cluster = Cluster::of(2);
    [100, 101].into_iter().for_each(|number| cluster.join(number, "", &[LAYER]));
    cluster.join(102, "", &[LAYER]);
    cluster.wait(3);
    assert!([100, 101].iter().all(|it| matches!(cluster.report(*it).feeds[LAYER], Feed::Neighbor { .. })));
    assert_eq!((cluster.origins(LAYER), cluster.parents(LAYER)), (vec![0], [(1, 0), (102, 100)].into()));
}

#[test]
fn a_new_manager_keeps_the_tree_whoever_reports_first() {
    let mut cluster = Cluster::of(15);
    let before = cluster.parents(LAYER);
    cluster.manager = Workers::default();
    (0..15).rev().for_each(|number| drop(cluster.report(number)));
    cluster.wait(3);
    assert_eq!((cluster.origins(LAYER), cluster.parents(LAYER)), (vec![0], before));
}

#[test]
fn two_workers_stay_for_later_nodes_and_any_for_its_children() {
    let land = |cluster: &mut Cluster, number| {
        cluster.hold(number, LAYER);
        !cluster.change(number, |report| report.stage = Stage::Serving).may_leave
    };
    let mut cluster = Cluster::of(4);
    assert_eq!([3, 2, 0].map(|number| land(&mut cluster, number)), [true; 3]);
    assert!(!land(&mut cluster, 1) && cluster.report(0).may_leave);
    cluster.is_last_wave = true;
    assert!(cluster.report(2).may_leave);
}

#[test]
fn one_kubelet_pulls_first_and_after_two_failures_nobody_waits() {
    use KubeletState::{Failed, Stalled, Waiting};
    let mut cluster = Cluster::default();
    (0..5).for_each(|number| cluster.join(number, "", &[]));
    for (number, state, expected) in [
        (0, Waiting, Resolution::ByKubelet),
        (1, Waiting, Resolution::Wait),
        (0, Stalled, Resolution::Wait),
        (1, Waiting, Resolution::ByKubelet),
        (2, Waiting, Resolution::Wait),
        (1, Failed, Resolution::Wait),
        (2, Waiting, Resolution::ByKubelet),
        (3, Waiting, Resolution::ByKubelet),
    ] {
        assert_eq!(cluster.resolution(number, state.clone(), None), expected, "{number} in {state:?}");
    }
}

#[test]
fn other_nodes_learn_an_images_layers_only_from_a_download_that_is_the_jobs_own() {
    let layers = vec![Layer { digest: LAYER.to_owned(), size: 20 * MIB, ..Layer::default() }];
    for (is_in_doubt, expected) in [(false, Resolution::Layers(layers.clone())), (true, Resolution::Wait)] {
        let mut cluster = Cluster::of(1);
        cluster.attribution.is_in_doubt = is_in_doubt;
        cluster.join(1, "", &[]);
        cluster.resolution(0, KubeletState::Pulling, Some(layers.clone()));
        assert_eq!(cluster.resolution(1, KubeletState::Waiting, None), expected);

        cluster.resolution(0, KubeletState::Pulled, Some(layers.clone()));
        assert_eq!(cluster.resolution(1, KubeletState::Waiting, None), Resolution::Layers(layers.clone()));
    }
}

const LAYERS: [&str; 3] = ["sha256:a", "sha256:b", "sha256:c"];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_layer_has_one_origin_crosses_into_each_zone_once_and_goes_down_a_shallow_tree(
        zones in prop::collection::vec(0..3usize, 1..100),
    ) {
        let mut cluster = Cluster::default();
        zones.iter().zip(0..).for_each(|(zone, number)| cluster.join(number, &zone.to_string(), &LAYERS));
        for layer in LAYERS {
            let (parents, zones) = (cluster.parents(layer), &cluster.zones);
            let crossings = parents.iter().filter(|(child, parent)| zones[child] != zones[parent]).count();
            prop_assert_eq!((cluster.origins(layer), parents.len()), (vec![0], zones.len() - 1));
            prop_assert_eq!(crossings, BTreeSet::from_iter(zones.values()).len() - 1);
            let deepest = parents.keys().map(|number| cluster.depth(layer, *number).unwrap()).max().unwrap_or(0);
            prop_assert!(deepest <= 2 * zones.len().ilog2() as usize + 1);
        }
    }

    #[test]
    fn whoever_comes_and_goes_nobody_serves_too_many_and_everyone_gets_its_layers(
        steps in prop::collection::vec((0..6u8, 0..24u16, 0..3usize), 0..150),
    ) {
        let mut cluster = Cluster::default();
        for (action, number, choice) in steps {
            match (action, cluster.reports.contains_key(&number)) {
                (_, false) => cluster.join(number, &(number % 2).to_string(), &LAYERS[choice..]),
                (0, true) => cluster.kill(number),
                (1, true) if cluster.origins(LAYERS[choice]).contains(&number) => cluster.hold(number, LAYERS[choice]),
                (2, true) => drop(cluster.change(number, |report| _ = report.avoided.insert(peer(choice as u16)))),
                _ => drop(cluster.report(number)),
            }
        }
        let is_done = |cluster: &Cluster| LAYERS.iter().all(|layer| cluster.lacking(layer).is_empty());
        for _ in 0..cluster.reports.len() * LAYERS.len() {
            cluster.wait(1);
            for layer in LAYERS {
                let (parents, lacking) = (cluster.parents(layer), cluster.lacking(layer));
                for (child, parent) in &parents {
                    // A root takes more only from workers that have nobody else left.
                    let is_root = !matches!(lacking.get(parent), Some(LayerState::Receiving(_)));
                    prop_assert!(is_root || parents.values().filter(|other| *other == parent).count() <= FAN_OUT);
                    prop_assert!(cluster.depth(layer, *child).is_some() && !cluster.reports[child].avoids(peer(*parent)));
                }
                let fed = parents.iter().filter(|(_, parent)| !lacking.contains_key(parent)).map(|(child, _)| *child);
                fed.chain(cluster.origins(layer)).for_each(|number| cluster.hold(number, layer));
            }
            if is_done(&cluster) {
                break;
            }
        }
        prop_assert!(is_done(&cluster));
    }
}
