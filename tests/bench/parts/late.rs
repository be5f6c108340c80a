//! A node that joins two holders, beside one that joins a cluster without Stowage. All nodes discard layers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Instant;

use crate::figures::Goal::AtMost;
use crate::figures::{Page, Series, alternate, rounds};
use crate::support::*;
use crate::timing::{Watch, in_default, new_name, runs};

pub const TAINT: &str = "stowage.dev/warming";
const BYTES: u64 = 200 * MIB;

pub struct Pool {
    registry: SlowRegistry,
    image: String,
    _labels: Vec<Undo>,
}

/// How a node joins.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// It is outside the pool that Stowage serves.
    WithoutStowage,
    /// Its pod waits behind a startup taint.
    Tainted,
    /// Its pod is created once this ImagePull counts it.
    ByImagePull,
}

impl Pool {
    fn new(registry: SlowRegistry) -> Self {
        let image = runnable(&registry.name(&format!("{}:1", new_name("late"))), &[(); 4].map(|()| Layer::of(50)));
        Self::of(registry, image)
    }

    pub fn of(registry: SlowRegistry, image: String) -> Self {
        Self { registry, image, _labels: nodes().iter().map(|node| label(node, "pool", "late")).collect() }
    }

    fn pod_on(&self, node: &str, run: &str) -> Object {
        let containers = json!([{"name": "main", "image": self.image}]);
        let selector = json!({"kubernetes.io/hostname": node});
        let spec = json!({"nodeSelector": selector, "terminationGracePeriodSeconds": 0, "containers": containers});
        create(in_default("v1", "Pod", &json!({"run": run}), spec))
    }

    /// From the first node's Ready until a pod runs on each. `shares` gets the part of the bytes that the registry served.
    pub fn join(&self, count: usize, way: Way, owner: &Object, shares: &RefCell<Series>) -> f64 {
        owner.until("two copies and no more nodes", |it| it["status"]["copies"] == 2 && it["status"]["desired"] == 2);
        let (run, numbers) = (new_name("run"), 3..3 + count);
        let create_pods = || Vec::from_iter(numbers.clone().map(|number| self.pod_on(&format!("node{number}"), &run)));
        let pods_watch = Watch::open("v1", "Pod", "default", &format!("labelSelector=run={run}"));
        let (nodes_watch, mut pods) = (Watch::open("v1", "Node", "", ""), Vec::new());
        pods.extend((way != Way::ByImagePull).then(create_pods));
        self.registry.take_copies(BYTES);

        let pool = if way == Way::WithoutStowage { "other" } else { "late" };
        let taints: &[&str] = if way == Way::Tainted { &[TAINT] } else { &[] };
        let _gone: Vec<_> =
            numbers.clone().map(|number| undo(move || drop(cluster(&["remove_node", &number.to_string()])))).collect();
        std::thread::scope(|scope| {
            numbers
                .clone()
                .for_each(|number| drop(scope.spawn(move || std::mem::forget(join_pool(number, pool, taints, &[])))));
        });
        let mut ready = BTreeMap::<String, Instant>::new();
        while ready.len() < count {
            let is_new = |node: &Value| !nodes().contains(&node["metadata"]["name"].text().to_owned());
            let (time, node) = nodes_watch.until(|node| is_new(node) && node.condition("Ready")["status"] == "True");
            ready.entry(node["metadata"]["name"].text().to_owned()).or_insert(time);
        }
        if way == Way::ByImagePull {
            owner.until("the node to be ready", |it| it["status"]["ready"] == 2 + count);
            pods.push(create_pods());
        }
        let running = pods_watch.until_pods(count, runs);
        shares.borrow_mut().0.push(100.0 * self.registry.take_copies(count as u64 * BYTES));
        drop(pods);
        (running - *ready.values().min().unwrap()).as_secs_f64()
    }
}

#[test]
fn policy() {
    let (mut page, pool) = (Page::new("late-policy"), Pool::new(SlowRegistry::open(Some(8 * MIB))));
    let spec = json!({"pull": [pool.image], "nodeSelector": {"pool": "late"}, "startupTaint": TAINT});
    let (policy, shares) = (crate::support::policy("late", spec), [(); 3].map(|()| RefCell::<Series>::default()));
    let [without, one, three] = alternate(
        rounds(),
        [
            &|| pool.join(1, Way::WithoutStowage, &policy, &shares[0]),
            &|| pool.join(1, Way::Tainted, &policy, &shares[1]),
            &|| pool.join(3, Way::Tainted, &policy, &shares[2]),
        ],
    );
    page.table(&[
        "200 MiB in 4 layers, at 8 MiB/s",
        "seconds from Ready until the pods run",
        "% of the bytes from the registry",
    ]);
    let rows = [
        ("a node joins, without Stowage", &without),
        ("a node joins with a startup taint", &one),
        ("three join at once", &three),
    ];
    for ((what, time), share) in rows.into_iter().zip(&shares) {
        page.row(what, format!("{time} | {}", share.borrow()));
    }
    page.goals(&[
        ("with a startup taint over without Stowage", one.median() / without.median(), AtMost(0.45)),
        ("% from the registry, the most in any run", shares[1].borrow().range().1, AtMost(1.0)),
        ("three nodes over one", three.median() / one.median(), AtMost(2.0)),
    ]);
}

#[test]
fn image_pull() {
    let (mut page, pool) = (Page::new("late-image-pull"), Pool::new(SlowRegistry::cloud(Some(8 * MIB))));
    let spec = json!({"images": [pool.image], "nodeSelector": {"pool": "late"}});
    let (pull, shares) =
        (create(manifest_of(tenant::IMAGE_PULLS, "ImagePull", "default", "late", spec)), RefCell::default());
    let [time] = alternate(rounds(), [&|| pool.join(1, Way::ByImagePull, &pull, &shares)]);
    page.table(&[
        "the same image, which only kubelets may pull",
        "seconds from Ready until a pod runs",
        "% of the bytes from the registry",
    ]);
    page.row("a node joins an ImagePull", format!("{time} | {}", shares.borrow()));
    page.goals(&[("% from the registry, the most in any run", shares.borrow().range().1, AtMost(1.0))]);
}

#[test]
fn outage() {
    let (mut page, pool) = (Page::new("late-outage"), Pool::new(SlowRegistry::open(None)));
    let spec = json!({"pull": [pool.image], "nodeSelector": {"pool": "late"}, "startupTaint": TAINT, "ifRegistryFails": "CopyFromNodes"});
    let policy = crate::support::policy("late-outage", spec);
    policy.until("two copies", |it| it["status"]["copies"] == 2);
    let time = |failure| {
        pool.registry.fail(Some(failure));
        pool.join(1, Way::Tainted, &policy, &RefCell::default())
    };
    let times = alternate(
        rounds(),
        [&|| time(Failure::Status("503 Service Unavailable")), &|| time(Failure::RefusesConnections), &|| {
            time(Failure::Status("404 Not Found"))
        }],
    );
    page.table(&["a node joins with `CopyFromNodes`, while the registry", "seconds from Ready until a pod runs"]);
    ["answers 503", "refuses connections", "lacks the tag"]
        .iter()
        .zip(&times)
        .for_each(|(what, time)| page.row(what, time));
    page.goals(&[(
        "seconds, the most in any run",
        times.iter().map(|time| time.range().1).fold(0.0, f64::max),
        AtMost(30.0),
    )]);
}
