//! Pulling to every node, by Stowage and by what people use without it.

use std::cell::RefCell;

use crate::chart::bars;
use crate::figures::Goal::{AtLeast, AtMost};
use crate::figures::{FOLDER, Page, Series, alternate, rounds};
use crate::meters::{MEBIBYTE, Writes, worker_peak};
use crate::runtime::Runtimes;
use crate::stages::Stages;
use crate::support::*;
use crate::timing::{Until, brief_pod, has_exited, in_default, pod_start, runs, seconds, time_job, time_pods};

/// One set of images, and each way to pull it. Every run starts from cold nodes.
struct Race<'a> {
    runtimes: &'a Runtimes,
    images: Vec<String>,
    writes: RefCell<Series>,
    stages: Stages,
}

impl<'a> Race<'a> {
    fn new(runtimes: &'a Runtimes, name: &str, count: usize, mebibytes: u32) -> Self {
        let images = (0..count).map(|n| sample_at(&reference(&format!("{name}/app{n}:1")), mebibytes)).collect();
        Self { runtimes, images, writes: RefCell::default(), stages: Stages::default() }
    }

    fn cold(&self, pull: impl FnOnce() -> f64) -> f64 {
        self.runtimes.wipe(&self.images);
        let time = pull();
        assert_eq!(self.runtimes.count(&self.images), self.images.len() * nodes().len());
        time
    }

    fn pod_start(&self, end: Until) -> f64 {
        self.runtimes.wipe(&self.images);
        pod_start(&self.runtimes.resident, end)
    }

    fn stowage(&self) -> f64 {
        self.cold(|| {
            let (writes, (time, job)) = (Writes::from_now(), self.stages.time(json!({"pull": self.images})));
            job.until_event(&["Completed"]);
            self.writes.borrow_mut().0.push(writes.count());
            time
        })
    }

    fn without_sharing(&self) -> f64 {
        self.cold(|| {
            let (time, _job) = time_job(json!({"pull": self.images, "share": false}), nodes().len());
            time
        })
    }

    fn cri(&self, at_once: usize) -> f64 {
        self.cold(|| seconds(|| self.runtimes.pull(&self.images, at_once)))
    }

    fn ctr(&self) -> f64 {
        let images = self.images.join("\n");
        let on_node = |node: &str, socket: &str| {
            let hosts = format!("{}/{node}/hosts", env("CLUSTER_DIR"));
            let command = ["-P4", "-n1", "ctr", "-a", socket, "-n", "k8s.io", "images", "pull", "--hosts-dir", &hosts];
            attempt("xargs", &command, &images).unwrap();
        };
        let pairs = nodes().iter().zip(&self.runtimes.sockets);
        let everywhere =
            || std::thread::scope(|scope| pairs.for_each(|(node, socket)| drop(scope.spawn(|| on_node(node, socket)))));
        self.cold(|| seconds(everywhere))
    }

    fn daemon_set(&self) -> f64 {
        let puller = |(n, image)| json!({"name": format!("pull{n}"), "image": image, "command": ["true"]});
        let pod = json!({
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "initContainers": self.images.iter().enumerate().map(puller).collect::<Value>(),
            "containers": [{"name": "main", "image": self.runtimes.resident}],
        });
        let daemon_set = |labels: Value| {
            let template = json!({"metadata": {"labels": labels}, "spec": pod});
            let spec = json!({"selector": {"matchLabels": labels}, "template": template});
            vec![in_default("apps/v1", "DaemonSet", &labels, spec)]
        };
        self.cold(|| time_pods(nodes().len(), runs, daemon_set))
    }

    fn jobs(&self) -> f64 {
        let jobs = |labels: Value| {
            let pods = self.images.iter().flat_map(|image| nodes().iter().map(move |node| brief_pod(node, image)));
            let spec = |pod| json!({"template": {"metadata": {"labels": labels}, "spec": pod}});
            pods.map(|pod| in_default("batch/v1", "Job", &labels, spec(pod))).collect()
        };
        self.cold(|| time_pods(self.images.len() * nodes().len(), has_exited, jobs))
    }
}

impl Drop for Race<'_> {
    fn drop(&mut self) {
        self.runtimes.remove(&self.images, self.images.len());
    }
}

#[test]
fn small() {
    let (mut page, runtimes) = (Page::new("pull-small"), Runtimes::connect());
    let race = Race::new(&runtimes, "small", 20, 5);
    let [stowage, few, all, start, ctr, daemon_set, jobs] = alternate(
        2 * rounds(),
        [
            &|| race.stowage(),
            &|| race.cri(4),
            &|| race.cri(20),
            &|| race.pod_start(Until::Exit),
            &|| race.ctr(),
            &|| race.daemon_set(),
            &|| race.jobs(),
        ],
    );
    let floor = if few.median() < all.median() { &few } else { &all }.plus(&start);
    let rows = [
        ("Stowage", &stowage),
        ("the floor: CRI, plus a pod start", &floor),
        ("ctr, 4 at a time", &ctr),
        ("a DaemonSet with init containers", &daemon_set),
        ("a Job for each image and node", &jobs),
    ];
    std::fs::write(format!("{FOLDER}/pull.svg"), bars("20 images of 5 MiB to 3 nodes: median and range", &rows))
        .unwrap();
    page.table(&["20 images of 5 MiB", "seconds"]);
    let parts = [("CRI, 4 at a time", &few), ("CRI, all at once", &all), ("a pod start", &start)];
    rows.into_iter().chain(parts).for_each(|(what, series)| page.row(what, series));
    race.stages.rows(&mut page);

    let writes = race.writes.borrow().range().1;
    let peak = worker_peak(|| _ = race.stowage());
    let image = std::fs::metadata("dist/stowage-image.tar").unwrap().len() as f64 / MEBIBYTE;
    page.goals(&[
        ("Stowage over the floor", stowage.median() / floor.median(), AtMost(1.15)),
        ("Stowage over ctr", stowage.median() / ctr.median(), AtMost(1.3)),
        ("the DaemonSet over Stowage", daemon_set.median() / stowage.median(), AtLeast(2.0)),
        ("the Jobs over Stowage", jobs.median() / stowage.median(), AtLeast(2.0)),
        ("API writes, the most in any run", writes, AtMost(25.0)),
        ("a worker's peak RSS, MiB", peak, AtMost(10.0)),
        ("Stowage's compressed image, MiB", image, AtMost(10.0)),
    ]);
}

#[test]
fn large() {
    let (mut page, runtimes) = (Page::new("pull-large"), Runtimes::connect());
    let race = Race::new(&runtimes, "large", 2, 300);
    let [stowage, unshared, cri, start] = alternate(
        2 * rounds(),
        [&|| race.stowage(), &|| race.without_sharing(), &|| race.cri(2), &|| race.pod_start(Until::Exit)],
    );
    let floor = cri.plus(&start);
    page.table(&["2 images of 300 MiB", "seconds"]);
    page.row("Stowage", &stowage);
    page.row("Stowage with `share: false`", &unshared);
    page.row("the floor: CRI, plus a pod start", &floor);
    page.row("CRI alone", &cri);
    page.row("a pod start", &start);
    race.stages.rows(&mut page);
    page.goals(&[
        ("Stowage over the floor", stowage.median() / floor.median(), AtMost(1.15)),
        ("the same with `share: false`", unshared.median() / floor.median(), AtMost(1.15)),
    ]);
}

#[test]
fn one() {
    let (mut page, runtimes) = (Page::new("pull-one"), Runtimes::connect());
    let race = Race::new(&runtimes, "one", 1, 5);
    let [stowage, cri, to_succeeded, to_exit, with_volume] = alternate(
        3 * rounds(),
        [
            &|| race.stowage(),
            &|| race.cri(1),
            &|| race.pod_start(Until::Succeeded),
            &|| race.pod_start(Until::Exit),
            &|| race.pod_start(Until::ExitWithVolume),
        ],
    );
    page.table(&["1 image of 5 MiB", "seconds"]);
    page.row("Stowage", &stowage);
    page.row("CRI alone", &cri);
    page.row("a pod start, to `Succeeded`", &to_succeeded);
    page.row("a pod start, to its exit", &to_exit);
    page.row("the same, with a volume", &with_volume);
    race.stages.rows(&mut page);
    page.goals(&[
        ("Stowage less a pod start to `Succeeded`, seconds", stowage.median() - to_succeeded.median(), AtMost(0.5)),
        ("Stowage less a pod start to its exit, seconds", stowage.median() - to_exit.median(), AtMost(0.5)),
    ]);
}
