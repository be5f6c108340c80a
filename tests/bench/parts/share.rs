//! Six nodes that share layers, beside one node alone and beside six that do not.

use std::cell::RefCell;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::figures::Goal::AtMost;
use crate::figures::{Page, Series, alternate, rounds};
use crate::meters::{Writes, worker_peak};
use crate::runtime::Runtimes;
use crate::support::*;
use crate::timing::{Until, Watch, new_name, pod_start_on, seconds, time_job};

const IMAGE_MIB: u64 = 128;
const SLOW: Option<u64> = Some(8 * MIB);

/// One way to pull a set of images. Every run starts from cold nodes.
struct Method<'a> {
    race: &'a Race,
    nodes: usize,
    /// That of an ImageJob. With none, it is an ImagePull.
    spec: Option<Value>,
    copies: RefCell<Series>,
    writes: RefCell<Series>,
}

struct Race {
    runtimes: Runtimes,
    registry: SlowRegistry,
    images: Vec<String>,
    bytes: u64,
}

impl Race {
    fn new(registry: SlowRegistry, images: usize, layers: u64, mebibytes: u64) -> Self {
        let image = |_| {
            let layers: Vec<_> = (0..layers).map(|_| Layer::of(mebibytes / layers)).collect();
            layered(&registry.name(&format!("{}:1", new_name("share"))), &layers)
        };
        let (images, bytes) = ((0..images).map(image).collect(), images as u64 * mebibytes * MIB);
        Self { runtimes: Runtimes::connect(), registry, images, bytes }
    }

    fn on(&self, count: usize, mut spec: Option<Value>) -> Method<'_> {
        if let Some(spec) = &mut spec {
            (spec["pull"], spec["nodeNames"]) = (json!(self.images), json!(nodes()[..count]));
        }
        Method { race: self, nodes: count, spec, copies: RefCell::default(), writes: RefCell::default() }
    }
}

impl Drop for Race {
    fn drop(&mut self) {
        self.runtimes.wipe(&self.images);
    }
}

impl Method<'_> {
    fn time(&self) -> f64 {
        let Race { runtimes, registry, images, bytes } = self.race;
        runtimes.wipe(images);
        if self.spec.is_none() {
            // An ImagePull would believe the inventories, which have not seen the images go.
            complete(&new_name("look"), json!({"remove": ["none"]}));
            runtimes.wipe(images);
        }
        registry.take_copies(*bytes);
        let writes = Writes::from_now();
        let (time, _object) = match &self.spec {
            Some(spec) => {
                let (time, job) = time_job(spec.clone(), self.nodes);
                job.until_event(&["Completed"]);
                (time, job)
            }
            None => self.time_image_pull(),
        };
        self.writes.borrow_mut().0.push(writes.count());
        self.copies.borrow_mut().0.push(registry.take_copies(*bytes));
        assert_eq!(runtimes.count(images), images.len() * self.nodes);
        time
    }

    /// From creation to `Ready`.
    fn time_image_pull(&self) -> (f64, Object) {
        let selector = if self.nodes == 1 { json!({"kubernetes.io/hostname": node(1)}) } else { json!({}) };
        let spec = json!({"images": self.race.images, "nodeSelector": selector, "successPercent": 100});
        let (name, api_version) = (new_name("bench"), tenant::IMAGE_PULLS);
        let watch = Watch::open(api_version, "ImagePull", "default", &format!("fieldSelector=metadata.name={name}"));
        let (started, pull) = (Instant::now(), create(manifest_of(api_version, "ImagePull", "default", &name, spec)));
        let (ended, _) = watch.until(|pull| pull.condition("Ready")["status"] == "True");
        ((ended - started).as_secs_f64(), pull)
    }

    fn most_copies(&self) -> f64 {
        self.copies.borrow().range().1
    }
}

/// Returns the second's time over the first's.
fn compare(page: &mut Page, heading: &str, rounds: usize, methods: [(&str, &Method<'_>); 2]) -> f64 {
    let [(_, first), (_, second)] = methods;
    let times = alternate(rounds, [&|| first.time(), &|| second.time()]);
    page.table(&[heading, "seconds", "copies served", "API writes"]);
    for ((what, method), time) in methods.iter().zip(&times) {
        page.row(what, format!("{time} | {} | {:.0}", method.copies.borrow(), method.writes.borrow()));
    }
    times[1].median() / times[0].median()
}

fn beside_one_node(name: &'static str, heading: &str, race: &Race, spec: Option<Value>, time_goal: f64) {
    let (mut page, one, six) = (Page::new(name), race.on(1, spec.clone()), race.on(6, spec));
    let ratio = compare(&mut page, heading, rounds(), [("1 node", &one), ("6 nodes", &six)]);
    let copies = ("copies, the most in any run", six.most_copies(), AtMost(1.1));
    page.goals(&[("6 nodes over 1", ratio, AtMost(time_goal)), copies]);
}

#[test]
fn connections() {
    let race = Race::new(SlowRegistry::per_connection(3 * MIB / 2), 1, 12, 120);
    let heading = "120 MiB in 12 layers, at 1.5 MiB/s for each connection";
    beside_one_node("share-connections", heading, &race, Some(json!({})), 0.5);
}

#[test]
fn four_layers() {
    let race = Race::new(SlowRegistry::open(SLOW), 1, 4, IMAGE_MIB);
    beside_one_node("share-four-layers", "128 MiB in 4 layers, at 8 MiB/s", &race, Some(json!({})), 1.2);
}

#[test]
fn one_layer() {
    let race = Race::new(SlowRegistry::open(SLOW), 1, 1, IMAGE_MIB);
    beside_one_node("share-one-layer", "128 MiB in 1 layer, at 8 MiB/s", &race, Some(json!({})), 1.2);
}

#[test]
fn kubelet() {
    let race = Race::new(SlowRegistry::cloud(SLOW), 1, 1, IMAGE_MIB);
    beside_one_node("share-kubelet", "128 MiB in 1 layer, at 8 MiB/s, by an ImagePull", &race, None, 1.3);
}

#[test]
fn unlimited() {
    let (mut page, race) = (Page::new("share-unlimited"), Race::new(SlowRegistry::open(None), 1, 2, 400));
    let (off, on) = (race.on(3, Some(json!({"share": false}))), race.on(3, Some(json!({}))));
    let floor = || {
        race.runtimes.wipe(&race.images);
        pod_start_on(&nodes()[..3], &race.runtimes.resident, Until::Exit)
            + seconds(|| race.runtimes.pull_on(3, &race.images, 1))
    };
    let [floor, unshared, shared] = alternate(rounds(), [&floor, &|| off.time(), &|| on.time()]);
    page.table(&["400 MiB in 2 layers to 3 nodes, with no limit", "seconds", "copies served"]);
    page.row("CRI, plus a pod start", format!("{floor} | 3"));
    page.row("`share: false`", format!("{unshared} | {}", off.copies.borrow()));
    page.row("sharing", format!("{shared} | {}", on.copies.borrow()));
    page.goals(&[
        ("sharing over `share: false`", shared.median() / unshared.median(), AtMost(1.1)),
        ("`share: false` over CRI, plus a pod start", unshared.median() / floor.median(), AtMost(1.25)),
    ]);
}

#[test]
fn small() {
    let (mut page, race) = (Page::new("share-small"), Race::new(SlowRegistry::open(None), 20, 1, 5));
    let (off, on) = (race.on(3, Some(json!({"share": false}))), race.on(3, Some(json!({}))));
    let methods = [("`share: false`", &off), ("sharing", &on)];
    let ratio = compare(&mut page, "20 images of 5 MiB to 3 nodes", 3 * rounds(), methods);
    let more_writes = on.writes.borrow().median() - off.writes.borrow().median();
    page.goals(&[("sharing over `share: false`", ratio, AtMost(1.05)), ("more API writes", more_writes, AtMost(1.0))]);
}

#[test]
fn pod_first() {
    let (mut page, race) = (Page::new("share-pod-first"), Race::new(SlowRegistry::open(Some(MIB)), 1, 6, 60));
    let small = [sample_at(&reference(&format!("{}:1", new_name("first"))), 5)];
    let time = |is_beside_job: bool| {
        race.runtimes.wipe(&[&race.images[..], &small].concat());
        let job =
            is_beside_job.then(|| start_job(&new_name("slow"), json!({"pull": race.images, "nodeNames": [node(1)]})));
        job.iter().for_each(|job| drop(until_all_pull(job, 1)));
        pod_start_on(&nodes()[..1], &small[0], Until::Exit)
    };
    let [alone, beside] = alternate(rounds(), [&|| time(false), &|| time(true)]);
    race.runtimes.wipe(&small);
    page.table(&["a pod whose image of 5 MiB is in a fast registry", "seconds until it has run"]);
    page.row("alone", &alone);
    page.row("while a job pulls six layers at 1 MiB/s", &beside);
    page.goals(&[("seconds more", beside.median() - alone.median(), AtMost(5.0))]);
}

/// Reads a layer from a worker as a peer would, until `is_over` is set. Returns the seconds from its first byte to its
/// last, if it got them all.
fn read_layer(mut curl: std::process::Child, bytes: u64, pause: Duration, is_over: &AtomicBool) -> Option<f64> {
    let (mut body, mut buffer, mut began, mut total) = (curl.stdout.take().unwrap(), vec![0; 64 << 10], None, 0);
    while !is_over.load(Ordering::Relaxed)
        && let Ok(count @ 1..) = body.read(&mut buffer)
    {
        began.get_or_insert_with(Instant::now);
        total += count as u64;
        std::thread::sleep(pause);
    }
    curl.kill().unwrap();
    curl.wait().unwrap();
    began.filter(|_| total == bytes).map(|time| time.elapsed().as_secs_f64())
}

/// The manager never gives a worker three children for one layer, so the readers are `curl`, with the job's key.
/// Returns the time of the slower of the two readers that never pause.
fn relay_to_three(race: &Race, third_pauses: Duration) -> f64 {
    race.runtimes.wipe(&race.images);
    race.registry.trickle_after(4 * MIB);
    let job = start_job(&new_name("relay"), json!({"pull": race.images, "nodeNames": nodes()[..2]}));
    let pod = until("one worker to download, and the other not", || {
        let running = pods_of(&job.uid).into_iter().filter(|pod| pod["status"]["phase"] == "Running");
        let (origins, mut others): (Vec<_>, Vec<_>) =
            running.partition(|pod| log_of(pod, "worker").contains("Downloading"));
        others.pop().filter(|_| origins.len() == 1).ok_or("not yet")
    });
    let (key, layer) = (key_of(&job), image_manifest(&race.images[0])["layers"][0].take());
    let url = format!("https://{}:8444/v1/blobs/{}", pod["status"]["podIP"].text(), layer["digest"].text());
    let is_over = &AtomicBool::new(false);
    let times = std::thread::scope(|scope| {
        let [first, second, _] = [Duration::ZERO, Duration::ZERO, third_pauses].map(|pause| {
            // The worker may have yet to open its port.
            let curl = Command::new("curl")
                .args(["-skf", "--retry", "5", "--retry-connrefused", "--connect-timeout", "2", &url, "--cert"])
                .arg(key.path())
                .stdout(Stdio::piped())
                .spawn();
            let bytes = layer["size"].as_u64().unwrap();
            scope.spawn(move || read_layer(curl.unwrap(), bytes, pause, is_over))
        });
        race.registry.go_on();
        let times = [first, second].map(|reader| reader.join().unwrap());
        is_over.store(true, Ordering::Relaxed);
        times
    });
    ends(&job, "Completed");
    times.iter().map(|time| time.expect("a reader did not get the whole layer")).fold(0.0, f64::max)
}

#[test]
fn relay() {
    let (mut page, race) = (Page::new("share-relay"), Race::new(SlowRegistry::open(None), 1, 1, 2048));
    // That is 6 MiB/s at most.
    let pause = Duration::from_millis(10);
    let [fast, with_slow] =
        alternate(rounds(), [&|| relay_to_three(&race, Duration::ZERO), &|| relay_to_three(&race, pause)]);
    page.table(&["a worker relays 2 GiB to three readers", "seconds for the two fast ones"]);
    page.row("the third is fast too", &fast);
    page.row("the third takes 6 MiB/s", &with_slow);
    let peak = worker_peak(|| _ = relay_to_three(&race, pause));
    page.goals(&[
        ("with a slow reader over without", with_slow.median() / fast.median(), AtMost(1.1)),
        ("a worker's peak RSS, MiB", peak, AtMost(32.0)),
    ]);
}
