//! The nodes: their images, the scheduler, the kubelet, and a worker that uses the real chooser.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use stowage::api::{FROM_NO_REGISTRY, HeldLayers, Kind, Mark, Outcome, Reason};
use stowage::image::{Fingerprint, StoredImage};
use stowage::nodes::{Node, Taint};
use stowage::pods::{Pod, PodPhase, State};
use stowage::protocol::{Fault, Fetch, ImageFault, ORDER_LIFE, Order, PullTask, Record, RemoveTask, Snapshot, Task};
use stowage::worker::choose::{InUse, NodeImages, choose, item};

use crate::sim::{Sim, Step, decode};
use crate::users::Role;

/// What users pull, keep and run.
pub const APPS: [&str; 4] = ["r.io/a:1", "r.io/b:1", "r.io/c:1", "r.io/d:1"];
pub const MISSING: &str = "r.io/typo:1";
/// It is on every node, and came from no registry.
pub const IMPORTED: &str = "r.io/imported:1";
pub const OWN_IMAGE: &str = "r.io/stowage:1";
pub const PAUSE: &str = "r.io/pause:1";
pub const TAINT: &str = "stowage.dev/warming";
/// One that nothing lifts.
const OTHER_TAINT: &str = "example.com/reserved";
const POOLS: [(&str, &str); 3] = [("n0", "x"), ("n1", "y"), ("n2", "x")];
const SIZE: u64 = 100;

/// What is on a node, as opposed to what its Node says.
#[derive(Default)]
pub struct Machine {
    pub pool: &'static str,
    /// With the version of the registry that each came from.
    pub images: BTreeMap<String, u8>,
    /// The images whose layers it keeps, while it has them. Its runtime discards all others.
    pub layers: BTreeSet<String>,
    /// Every image that it has had.
    pub has_had: BTreeSet<String>,
    /// The images of two pods that are not Stowage's.
    pub running: Option<&'static str>,
    pub pending: Option<&'static str>,
    pub was_disturbed: bool,
    pub has_lost_an_image: bool,
    /// Until then, its disk has no room for an ImagePull's image.
    pub full_until: i64,
}

impl Machine {
    /// Returns whether the image is new here.
    fn pull(&mut self, image: &str, version: u8) -> bool {
        self.has_had.insert(image.to_owned());
        self.images.insert(image.to_owned(), version) != Some(version)
    }

    fn pull_if_absent(&mut self, image: &str, version: u8) -> bool {
        !self.images.contains_key(image) && self.pull(image, version)
    }

    fn listed(&self) -> Box<[Fingerprint]> {
        self.images.keys().map(|image| Fingerprint::of(image)).collect()
    }

    fn stored(&self) -> impl Iterator<Item = StoredImage> {
        let at_digest = |image: &str, version| format!("{}@{}", image.trim_end_matches(":1"), digest(image, version));
        self.images
            .iter()
            .map(move |(image, version)| StoredImage { digests: vec![at_digest(image, *version)], ..stored(image) })
    }
}

/// What the node reads in a pod's manifest and the manager's cache leaves out; and the pod's log.
pub struct Duty {
    order: Option<Order>,
    pool: Option<String>,
    /// Otherwise the scheduler chooses its node, which the manager cannot limit.
    pub is_pinned: bool,
    /// Whether the kubelet asks the registry about an image that it has.
    always_pulls: bool,
    pub log: Option<Record>,
}

impl Duty {
    /// Whether its order would let it remove this image.
    pub fn may_remove(&self, image: &str) -> bool {
        let Some(Order { task: Task::Remove(task), .. }) = &self.order else { return false };
        image != MISSING && !task.selection.protect.iter().any(|rule| rule.covers(&stored(image)))
    }

    /// A pod with no order is there for the kubelet's pulls.
    pub fn pulls<'a>(&'a self, pod: &'a Pod) -> Vec<&'a str> {
        match self.order.as_ref().map(|order| &order.task) {
            Some(Task::Pull(task)) => task.images.iter().map(|wanted| wanted.image.as_str()).collect(),
            Some(_) => Vec::new(),
            None => pod.images().collect(),
        }
    }

    pub fn of(manifest: &Value) -> Self {
        let order = manifest["metadata"]["annotations"]["stowage.dev/order"].as_str();
        let pool = manifest["spec"]["nodeSelector"]["pool"].as_str().map(str::to_owned);
        let always_pulls = manifest["spec"]["containers"][0]["imagePullPolicy"] == "Always";
        let is_pinned = manifest["spec"]["nodeName"].is_string();
        Self { order: order.map(|text| serde_json::from_str(text).unwrap()), pool, is_pinned, always_pulls, log: None }
    }
}

fn digest(image: &str, version: u8) -> String {
    format!("sha256:{version:02x}{}", &stored(image).id[9..])
}

fn stored(image: &str) -> StoredImage {
    let number = APPS.iter().chain(&[OWN_IMAGE, PAUSE, IMPORTED]).position(|known| *known == image).unwrap();
    let id = format!("sha256:{}", number.to_string().repeat(64));
    StoredImage { id, tags: vec![image.to_owned()], digests: Vec::new(), bytes: SIZE }
}

impl Sim {
    pub fn build_machines(&mut self) {
        for (name, pool) in POOLS.into_iter().take(self.rng.usize(2..=3)) {
            let mut machine = Machine { pool, ..Machine::default() };
            machine.running = self.one_in(4).then(|| self.pick(&APPS));
            machine.pending = self.one_in(4).then(|| self.pick(&APPS));
            for image in
                APPS.into_iter().filter(|_| self.one_in(3)).chain(machine.running).chain([OWN_IMAGE, PAUSE, IMPORTED])
            {
                machine.pull(image, 0);
            }
            self.machines.insert(name, machine);
            self.join(name, false);
        }
    }

    fn join(&mut self, name: &str, is_tainted: bool) {
        let machine = &self.machines[name];
        let node = Node {
            name: name.to_owned(),
            created: self.second(),
            labels: [("pool", machine.pool)].into_iter().collect(),
            taints: Vec::from_iter(is_tainted.then(|| decode::<Taint>(&json!({"key": TAINT, "effect": "NoSchedule"})))),
            ready: true,
            ready_changed: self.second(),
            linux: true,
            usual_root: Some("/var/lib/containerd"),
            images: machine.listed(),
            may_check_credentials: self.rng.bool(),
            uid: self.new_uid(),
            ..Node::default()
        };
        self.nodes.put(name, Some(node));
    }

    /// Returns whether the node exists.
    pub fn edit_node(&mut self, name: &str, change: impl FnOnce(&mut Node)) -> bool {
        let Some(mut node) = self.nodes.truth.get(name).map(|node| (**node).clone()) else { return false };
        change(&mut node);
        self.nodes.put(name, Some(node));
        true
    }

    pub fn disturb_node(&mut self) {
        let (name, image, now) = (self.pick(&POOLS[..self.machines.len()]).0, self.pick(&APPS), self.second());
        let what = self.pick(&[
            "readiness flips",
            "cordon flips",
            "taint flips",
            "deleted",
            "replaced",
            "collects",
            "fills",
            "starts a pod",
            "loses a pod",
            "tags move",
        ]);
        self.trace(format_args!("{name}: {what} ({image})"));
        let machine = self.machines.get_mut(name).unwrap();
        match what {
            "readiness flips" => {
                machine.was_disturbed = true;
                self.edit_node(name, |node| (node.ready, node.ready_changed) = (!node.ready, now));
            }
            "cordon flips" => {
                machine.was_disturbed = true;
                self.edit_node(name, |node| node.cordoned = !node.cordoned);
            }
            "taint flips" => {
                machine.was_disturbed = true;
                self.edit_node(name, |node| match node.taints.iter().position(|taint| taint.key == OTHER_TAINT) {
                    Some(position) => drop(node.taints.remove(position)),
                    None => node.taints.push(decode(&json!({"key": OTHER_TAINT, "effect": "NoSchedule"}))),
                });
            }
            "deleted" | "replaced" => {
                (machine.was_disturbed, machine.running) = (true, None);
                machine.has_lost_an_image = true;
                machine.images.retain(|image, _| !APPS.contains(&&**image));
                machine.layers.clear();
                self.deleted.extend(self.nodes.truth.get(name).map(|node| node.uid.clone()));
                self.nodes.put(name, None);
                if what == "replaced" {
                    self.join(name, self.cast.contains(&Role::Policy));
                }
            }
            "collects" => {
                machine.has_lost_an_image = true;
                machine.images.retain(|held, _| held != image || machine.running == Some(image));
                self.list_images(name);
            }
            "fills" => machine.full_until = self.clock + 120 * crate::sim::SECOND,
            "tags move" => self.version += 1,
            "starts a pod" => {
                machine.pull_if_absent(image, self.version);
                machine.running = Some(image);
            }
            _ => {
                let pods: Vec<_> = self.pods.truth.values().filter(|pod| pod.node == name).cloned().collect();
                if let Some(pod) = self.rng.choice(pods) {
                    self.delete_pod(&Kind::POD.target(&pod.metadata), true, false);
                }
            }
        }
    }

    pub fn list_images(&mut self, name: &str) {
        let images = self.machines[name].listed();
        self.edit_node(name, |node| node.images = images);
    }

    /// One node works in the end. The others stay as they are.
    pub fn revive_a_node(&mut self) {
        let (name, now) = (POOLS[0].0, self.second());
        if !self.is_up(name) && !self.edit_node(name, |node| (node.ready, node.ready_changed) = (true, now)) {
            self.join(name, false);
        }
    }

    pub fn is_up(&self, node: &str) -> bool {
        self.nodes.truth.get(node).is_some_and(|node| node.ready)
    }

    fn candidates(&self, pod: &Pod) -> Vec<&'static str> {
        let pool = self.duties[&pod.metadata.uid].pool.as_deref();
        let suitable = self.machines.iter().filter(|(_, machine)| pool.is_none_or(|pool| pool == machine.pool));
        suitable.map(|(name, _)| *name).filter(|name| self.is_up(name)).collect()
    }

    pub fn offer_kubelets(&self, steps: &mut Vec<Step>) {
        for (name, machine) in &self.machines {
            if self.nodes.truth.get(*name).is_some_and(|node| node.ready && node.images != machine.listed()) {
                steps.push(Step::ListImages(name));
            }
        }
        for (key, pod) in &self.pods.truth {
            let has_work = match pod.containers[0].state {
                _ if pod.is_finished() => false,
                _ if pod.node.is_empty() => !self.candidates(pod).is_empty(),
                State::Unreported | State::Running => self.is_up(&pod.node),
                _ => pod.metadata.is_deleting() && self.is_up(&pod.node),
            };
            if has_work {
                steps.push(Step::Kubelet(key.clone()));
            }
        }
    }

    pub fn kubelet(&mut self, key: &str) {
        let mut pod = (*self.pods.truth[key]).clone();
        let order = self.duties[&pod.metadata.uid].order.clone();
        if pod.node.is_empty() {
            pod.node = self.pick(&self.candidates(&pod)).to_owned();
        } else if pod.metadata.is_deleting() && (!pod.has_started() || order.is_none() || self.rng.bool()) {
            // A worker may also finish within its grace period.
            return self.pods.put(key, None);
        } else if !pod.has_started() && self.mishap(15) {
            (pod.phase, pod.reason) = (PodPhase::Failed, "OutOfpods".to_owned());
        } else if let Some(order) = order {
            self.run_worker(&mut pod, &order);
        } else {
            self.run_pull_pod(&mut pod);
        }
        let is_gone = pod.metadata.is_deleting() && pod.is_finished();
        self.pods.save(pod);
        if is_gone {
            self.pods.put(key, None);
        }
    }

    fn exited(&self, code: i32, message: String) -> State {
        State::Exited { code, reason: String::new(), message, at: self.second() }
    }

    fn run_pull_pod(&mut self, pod: &mut Pod) {
        let (holds, exited, before) = (pod.role() == "placeholder", self.exited(0, String::new()), pod.clone());
        for (index, container) in pod.containers.iter_mut().enumerate() {
            if container.image == MISSING {
                container.state = State::Waiting { reason: "ErrImagePull".to_owned(), message: "not found".to_owned() };
                continue;
            }
            let pull =
                if self.duties[&before.metadata.uid].always_pulls { Machine::pull } else { Machine::pull_if_absent };
            pull(self.machines.get_mut(&*pod.node).unwrap(), &container.image, self.version);
            self.ledger.note_work(&before, &pod.node, &container.image);
            container.has_image = true;
            container.state = if holds && index > 0 { State::Running } else { exited.clone() };
        }
        if pod.has_ended() {
            pod.phase = PodPhase::Succeeded;
        }
    }

    fn run_worker(&mut self, pod: &mut Pod, order: &Order) {
        if !pod.has_started() {
            (pod.phase, pod.containers[0].state) = (PodPhase::Running, State::Running);
            return;
        }
        let mut record = Record::default();
        match &order.task {
            Task::Pull(task) => self.pull(pod, task, &mut record),
            Task::Remove(_) if self.now() > ORDER_LIFE.after(order.issued) => {
                record.summary.fault = Some(Fault::new(Reason::OrderExpired, "nothing was removed"));
            }
            Task::Remove(task) => self.remove(pod, order, task, &mut record),
            Task::Measure { images, .. } => {
                let held = &self.machines[&*pod.node].images;
                for wanted in images {
                    if let Some(version) = held.get(wanted.image.as_str()) {
                        record.summary.note_digest(wanted.index, digest(wanted.image.as_str(), *version));
                    }
                }
            }
            other => panic!("the model has no scanner: {other:?}"),
        }
        if self.mishap(15) {
            (pod.phase, pod.containers[0].state) = (PodPhase::Failed, self.exited(137, String::new()));
            return;
        }
        let (machine, now) = (&self.machines[&*pod.node], Some(self.now()));
        let (in_use, unused) = machine.stored().partition(|image| machine.running == Some(image.title()));
        let kept = machine.layers.iter().filter(|image| machine.images.contains_key(*image));
        let layers = kept.map(|image| (stored(image).id, HeldLayers::All)).collect();
        record.node = Some(Snapshot {
            began: now,
            taken: now,
            in_use,
            unused,
            layers,
            discards_layers: true,
            ..Snapshot::default()
        });
        let is_clean = record.summary.is_clean();
        pod.phase = if is_clean { PodPhase::Succeeded } else { PodPhase::Failed };
        pod.containers[0].state = self.exited(i32::from(!is_clean), record.summary.to_message());
        self.duties.get_mut(&pod.metadata.uid).unwrap().log = Some(record);
    }

    fn pull(&mut self, pod: &Pod, task: &PullTask, record: &mut Record) {
        for wanted in &task.images {
            let (image, index, summary) = (wanted.image.as_str(), wanted.index, &mut record.summary);
            if task.min_kept_bytes.is_some_and(|least| SIZE >= least) && image != MISSING {
                self.keep_layers(&pod.node, image);
            }
            let machine = &self.machines[&*pod.node];
            let held = machine.images.get(image).map(|version| digest(image, *version));
            let is_present = held.is_some() && (!wanted.always || held == wanted.digest);
            summary.earlier_ids.extend(held.as_ref().map(|_| (index, Mark::of(&stored(image).id).unwrap())));
            if task.fetch == Fetch::Leave
                && held.is_none()
                && self.clock < machine.full_until
                && self.cast == [Role::ImagePull]
            {
                summary.note_failed_pull(index, image, Fault::new(Reason::DiskFull, "no room"));
            } else if task.fetch == Fetch::Leave && !is_present {
                summary.for_kubelet.insert(index);
            } else if image == MISSING || task.fetch != Fetch::Leave && self.mishap(10) {
                let reason = if image == MISSING { Reason::ImageNotFound } else { Reason::PullFailed };
                if reason.is_transient() { &mut summary.retry } else { &mut summary.failed }.insert(index);
                let fault = Fault::new(reason, "no");
                summary.image_faults.push(ImageFault { index: Some(index), image: image.to_owned(), fault });
            } else {
                let is_new = !is_present && self.machines.get_mut(&*pod.node).unwrap().pull(image, self.version);
                summary.present.extend((!is_new).then_some(index));
                summary.note_digest(index, digest(image, self.machines[&*pod.node].images[image]));
                self.ledger.note_work(pod, &pod.node, image);
                summary.bytes_pulled += if is_new { SIZE } else { 0 };
                record.items.push(item(&stored(image), if is_new { Outcome::Pulled } else { Outcome::Present }, ""));
            }
        }
    }

    /// A node that has the image gets its layers only from a holder.
    fn keep_layers(&mut self, node: &str, image: &str) {
        let holds = |machine: &Machine| machine.layers.contains(image) && machine.images.contains_key(image);
        let has_source = self.machines.iter().any(|(name, machine)| holds(machine) && self.is_up(name));
        let machine = self.machines.get_mut(node).unwrap();
        let has_image = machine.images.contains_key(image);
        if has_image && !has_source {
            return;
        }
        if machine.layers.insert(image.to_owned()) && has_image {
            self.count("holders replaced");
        }
    }

    fn remove(&mut self, pod: &Pod, order: &Order, task: &RemoveTask, record: &mut Record) {
        let machine = &self.machines[&*pod.node];
        let node_images = NodeImages {
            images: machine.stored().collect(),
            local: [stored(IMPORTED).id].into(),
            in_use: InUse { containers: machine.running.iter().collect(), sandboxes: [PAUSE].iter().collect() },
            ..NodeImages::default()
        };
        let choice = choose(&node_images, &task.selection, None);
        if choice.spared.iter().any(|it| it.why == FROM_NO_REGISTRY) {
            self.count("imported images spared");
        }
        if choice.spared.iter().any(|it| it.outcome == Outcome::Kept && APPS.contains(&it.image.as_str())) {
            self.count("images spared by a rule");
        }
        record.items = choice.spared;
        for (image, why) in choice.to_remove {
            self.check_removal(pod, order, image);
            self.machines.get_mut(&*pod.node).unwrap().images.remove(image.title());
            record.summary.removed += 1;
            record.summary.bytes_freed += image.bytes;
            record.items.push(item(image, Outcome::Removed, why));
        }
        self.ledger.note_work(pod, &pod.node, crate::invariants::REMOVAL);
    }
}
