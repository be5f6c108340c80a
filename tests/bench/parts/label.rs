//! Rollouts in a labelled namespace, beside the same in one without the label. Every kubelet pulls serially.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Instant;

use crate::figures::Goal::AtMost;
use crate::figures::{Page, Series, alternate, rounds};
use crate::support::labelled::one_at_a_time;
use crate::support::tenant::Tenant;
use crate::support::*;
use crate::timing::{Watch, new_name, runs};

/// One kind of rollout.
struct Shape {
    words: &'static str,
    kind: &'static str,
    replicas: usize,
    change: fn(&mut Value),
}

const SHAPES: [Shape; 4] = [
    Shape { words: "a StatefulSet of three", kind: "StatefulSet", replicas: 3, change: |_| () },
    Shape { words: "a DaemonSet", kind: "DaemonSet", replicas: 3, change: |_| () },
    Shape { words: "a Deployment of six, one pod at a time", kind: "Deployment", replicas: 6, change: one_at_a_time },
    Shape {
        words: "a `Recreate` Deployment of one",
        kind: "Deployment",
        replicas: 1,
        change: |spec| spec["strategy"] = json!({"type": "Recreate"}),
    },
];

struct Race {
    registry: SlowRegistry,
    mebibytes: u64,
    old: String,
}

/// With the label, and without.
struct Outcome {
    seconds: [Series; 2],
    copies: [Series; 2],
}

impl Race {
    fn new(rate: Option<u64>, mebibytes: u64) -> Self {
        Self { registry: SlowRegistry::open(rate), mebibytes, old: sample(&format!("{}:1", new_name("old"))) }
    }

    /// From the change of the image until every new pod has run.
    fn time(&self, shape: &Shape, is_labelled: bool, copies: &RefCell<Series>) -> f64 {
        let team = Tenant::new(&new_name("rollout"));
        let image = runnable(&self.registry.name(&format!("{}/web:2", team.name)), &[Layer::of(self.mebibytes)]);
        let bytes = image_manifest(&image)["layers"][0]["size"].as_u64().unwrap();
        let web = team.workload(shape.kind, &self.old, shape.replicas, shape.change);
        if is_labelled {
            team.label(Some("true"));
            web.until_at_rest(&self.old);
        }
        let (pods, mut running) = (Watch::open("v1", "Pod", &team.name, "labelSelector=app=web"), BTreeSet::new());
        self.registry.take_copies(bytes);
        let began = Instant::now();
        web.set_image(&image);
        let (ended, _) = pods.until(|pod| {
            let is_new = runs(pod) && pod["spec"]["containers"][0]["image"] == image;
            running.extend(is_new.then(|| pod["metadata"]["uid"].text().to_owned()));
            running.len() == shape.replicas
        });
        if is_labelled {
            web.until_at_rest(&image);
        }
        copies.borrow_mut().0.push(self.registry.take_copies(bytes));
        web.object.delete("Foreground");
        web.object.until_gone();
        (ended - began).as_secs_f64()
    }

    fn compare(&self, page: &mut Page, heading: &str) -> [Outcome; 4] {
        page.table(&[heading, "seconds with the label", "without", "copies with the label", "without"]);
        SHAPES.each_ref().map(|shape| {
            let copies = [(); 2].map(|()| RefCell::default());
            let seconds =
                alternate(rounds(), [&|| self.time(shape, true, &copies[0]), &|| self.time(shape, false, &copies[1])]);
            let copies = copies.map(RefCell::into_inner);
            page.row(shape.words, format!("{:.1} | {:.1} | {} | {}", seconds[0], seconds[1], copies[0], copies[1]));
            Outcome { seconds, copies }
        })
    }
}

impl Outcome {
    fn ratio(&self) -> f64 {
        self.seconds[0].median() / self.seconds[1].median()
    }

    fn delay(&self) -> f64 {
        self.seconds[0].median() - self.seconds[1].median()
    }
}

#[test]
fn large() {
    let mut page = Page::new("label-large");
    let outcomes = Race::new(Some(8 * MIB), 150).compare(&mut page, "to 150 MiB, at 8 MiB/s");
    let [stateful_set, daemon_set, deployment, recreate] = &outcomes;
    page.goals(&[
        ("the StatefulSet, with the label over without", stateful_set.ratio(), AtMost(0.55)),
        ("the DaemonSet", daemon_set.ratio(), AtMost(0.55)),
        ("the Deployment of six", deployment.ratio(), AtMost(0.6)),
        ("seconds added to the `Recreate` Deployment", recreate.delay(), AtMost(2.0)),
        (
            "copies, the most in any run",
            outcomes.iter().map(|it| it.copies[0].range().1).fold(0.0, f64::max),
            AtMost(1.1),
        ),
    ]);
}

fn where_nothing_is_to_gain(name: &'static str, heading: &str, race: &Race) {
    let mut page = Page::new(name);
    let longest_delay = race.compare(&mut page, heading).iter().map(Outcome::delay).fold(f64::MIN, f64::max);
    page.goals(&[("seconds added, the most for any of them", longest_delay, AtMost(2.0))]);
}

#[test]
fn small() {
    where_nothing_is_to_gain("label-small", "to 2 MiB, at 8 MiB/s", &Race::new(Some(8 * MIB), 1));
}

#[test]
fn unlimited() {
    where_nothing_is_to_gain("label-unlimited", "to 150 MiB, with no limit", &Race::new(None, 150));
}
