//! Turns a flight into its pod. Pure.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::Value;

use super::plan::spec_of;
use super::rate_limit::Allowance;
use super::scans;
use crate::api::{
    Duration, Flight, ImageInventory, ImageJob, ImageJobSpec, ImageJobStatus, InventoryImage, Kind, PullMethod,
    Scanner, Step, Store, short_id, text,
};
use crate::image::{Pattern, Stored};
use crate::limits::{NodeTask, Requester, Work, is_startup_pull};
use crate::nodes::{Glance, Node};
use crate::pods::{self, Built, DiskGuard, Identity, JOB_LABEL, JOB_UID_LABEL, JobPod, KubeletPod, Launcher, Puller};
use crate::protect::Protection;
use crate::protocol::{
    Fetch, LeaseTerms, Order, PullTask, RemoveTask, Rule, Selection, Task, TrivyTask, VERSION, Wanted,
};
use crate::settings::{Settings, TYPE_LABEL};

const SHORTEST_LEASE: Duration = Duration::seconds(3600);
const LONGEST_LEASE: Duration = Duration::seconds(24 * 3600);

pub fn pod_name(job: &ImageJob, flight: &Flight) -> String {
    let step = format!("{:?}", flight.step);
    text::child_name(
        &[&job.metadata.name, &flight.node, &step],
        &[&job.metadata.uid, &flight.node, &flight.serial.to_string()],
    )
}

/// A flight's next pod, as the limits see it.
pub fn node_task(job: &ImageJob, flight: &Flight, node: &Node, settings: &Settings) -> NodeTask {
    let work = match flight.step {
        _ if spec_of(job).narrowing.dry_run => Work::Other,
        Step::Pull | Step::KubeletPull if flight.lacked_room => Work::PullAfterDiskFull,
        Step::Pull | Step::KubeletPull => Work::Pull,
        Step::Remove => Work::Remove,
        Step::Measure | Step::Survey | Step::AwaitScans | Step::Scan | Step::Template => Work::Other,
    };
    NodeTask {
        pod: format!("{}/{}", settings.namespace, pod_name(job, flight)),
        node: flight.node.clone(),
        requester: Requester::Job(job.metadata.uid.clone()),
        work,
        is_urgent: is_startup_pull(&job.metadata, node),
        since: flight.due,
        deleted: None,
    }
}

/// The sizes that other nodes report for the images that a kubelet may have to pull, by position in `spec.pull`.
pub fn known_sizes(job: &ImageJob, glances: &Store<Glance>) -> BTreeMap<usize, u64> {
    let pulling = &spec_of(job).pulling;
    let images = pulling.pull.iter().enumerate().filter(|_| pulling.pull_method != PullMethod::Runtime);
    images.filter_map(|(index, image)| Some((index, Glance::size_anywhere(glances, image.fingerprint())?))).collect()
}

pub struct Launch<'a> {
    pub job: &'a ImageJob,
    pub status: &'a ImageJobStatus,
    pub flight: &'a Flight,
    pub node: &'a Node,
    pub settings: &'a Settings,
}

/// What is read at the last moment.
pub struct Inputs<'a> {
    pub protection: Protection,
    pub inventory: Option<ImageInventory>,
    pub template: Option<&'a Value>,
    /// See [`known_sizes`].
    pub sizes: &'a BTreeMap<usize, u64>,
}

impl Launch<'_> {
    pub fn needs_protection(&self) -> bool {
        let is_custom =
            || spec_of(self.job).narrowing.scan.as_ref().is_some_and(|scan| scan.scanner == Scanner::Custom);
        matches!(self.flight.step, Step::Survey | Step::Remove) || self.flight.step == Step::Scan && is_custom()
    }

    pub fn needs_inventory(&self, glances: &Store<Glance>) -> bool {
        let narrowing = &spec_of(self.job).narrowing;
        narrowing.unused_for.is_some()
            || narrowing.target_disk_percent.is_some()
            || Glance::of(glances, self.node).is_some_and(|glance| glance.has_unlisted_names)
    }

    /// Fails, with the cause, if what is protected is not known.
    pub fn build(&self, inputs: Inputs<'_>, now: Timestamp) -> Result<Built, String> {
        let (spec, flight) = (spec_of(self.job), self.flight);
        let pod = JobPod { identity: self.identity(), node: self.node, settings: self.settings };
        let limit = self.status.progress.as_ref().and_then(|progress| progress.rate_limit.as_ref());
        let given_up = limit.filter(|limit| limit.allowance(spec.retries, now) == Allowance::GiveUp);
        let images = flight.todo.pick(&spec.pulling.pull).map(|(index, image)| Wanted {
            index,
            image: image.clone(),
            always: spec.pulling.always_asks(image),
            bytes: inputs.sizes.get(&index).copied(),
            is_rate_limited: given_up.is_some_and(|limit| limit.images.contains(&index)),
        });
        let images = images.collect();
        let secrets = spec.pulling.image_pull_secrets.iter().map(|secret| secret.name.clone()).collect();
        let task = match (flight.step, &spec.narrowing.scan) {
            (Step::Template, _) => {
                let template = inputs.template.ok_or("the PodTemplate is gone")?;
                return Ok(Built { pod: pod.templated(template), config_map: None });
            }
            (Step::KubeletPull, _) => return Ok(Built { pod: self.kubelet_pod(images, secrets), config_map: None }),
            (Step::Pull, _) => Task::Pull(PullTask {
                images,
                secrets,
                fetch: fetch(&spec),
                max_disk_percent: self.settings.disk_limit(spec.pulling.max_disk_percent),
                lease: Some(LeaseTerms {
                    prefix: format!("stowage-{}", self.job.metadata.uid),
                    // It must outlast a pull whose `nodeTimeout` is raised while it runs.
                    lifetime: spec
                        .pace
                        .node_timeout
                        .doubled(2, LONGEST_LEASE)
                        .max(spec.pace.node_timeout)
                        .max(SHORTEST_LEASE),
                }),
                is_last_attempt: flight.attempt >= spec.retries,
            }),
            (Step::Measure, _) => Task::Measure { images, known: flight.known.clone() },
            (Step::Scan, Some(scan)) if scan.scanner == Scanner::Trivy => {
                let (claim, entries) =
                    (scans::claim_of(flight), self.status.progress.iter().flat_map(|progress| &progress.scans));
                let short_ids = entries.filter(|entry| entry.state == claim).map(|entry| entry.id.clone()).collect();
                Task::Trivy(TrivyTask { short_ids, scan: scan.clone(), options: self.settings.scanning.trivy.clone() })
            }
            (Step::Scan, _) => Task::Relay(self.selection(&spec, inputs, now)?),
            (Step::Survey | Step::AwaitScans, _) => Task::Survey(self.selection(&spec, inputs, now)?),
            (Step::Remove, scan) => Task::Remove(RemoveTask {
                selection: self.selection(&spec, inputs, now)?,
                verdicts: scan.as_ref().map(|scan| scans::verdicts(self.status, flight, scan)),
                target_disk_percent: spec.narrowing.target_disk_percent,
                dry_run: spec.narrowing.dry_run,
            }),
        };
        Ok(pod.worker(&Order {
            version: VERSION,
            issued: now,
            host_socket: self.settings.socket_of(self.node).to_owned(),
            task,
        }))
    }

    fn identity(&self) -> Identity {
        let job = &self.job.metadata;
        let kind = job.labels.get(TYPE_LABEL).and_then(|kind| pods::label(TYPE_LABEL, kind));
        let own = [pods::label(JOB_UID_LABEL, &job.uid), pods::label(JOB_LABEL, &job.name), kind];
        let own = own.into_iter().flatten().chain(node_task(self.job, self.flight, self.node, self.settings).labels());
        Identity {
            name: pod_name(self.job, self.flight),
            namespace: self.settings.namespace.clone(),
            role: "worker",
            owners: vec![Kind::IMAGE_JOB.controller(job)],
            labels: self.settings.pod_labels.clone().into_iter().chain(own).collect(),
        }
    }

    fn kubelet_pod(&self, images: Vec<Wanted>, mut secrets: Vec<String>) -> Value {
        secrets.extend(self.settings.pull_secrets.iter().cloned());
        let puller = |wanted: Wanted| Puller {
            image: wanted.image.as_written().to_owned(),
            always: wanted.always,
            ..Puller::default()
        };
        let mut placement = pods::pinned(&self.node.name);
        placement["serviceAccountName"] = self.settings.worker_account.clone().into();
        placement["priorityClassName"] = self.settings.priority_class.clone().into();
        let pullers = images.into_iter().map(puller).collect();
        // The worker before this pod has weighed the sizes, and knew which images the node has. The disk may have
        // filled since, or no worker may be able to run there.
        let limit = self.settings.disk_limit(spec_of(self.job).pulling.max_disk_percent);
        KubeletPod { identity: self.identity(), pullers, launcher: Launcher::Exit, secrets: &secrets, placement }
            .build_guarded(limit.map(|limit| DiskGuard { limit, bytes: 0 }), self.settings)
    }

    fn selection(&self, spec: &ImageJobSpec, inputs: Inputs<'_>, now: Timestamp) -> Result<Selection, String> {
        let scanning = &self.settings.scanning;
        let tools =
            [&self.settings.image, &scanning.trivy_image].into_iter().chain(scanning.custom.iter().map(|it| &it.image));
        let unpulled = self.flight.lost.pick(&spec.pulling.pull).map(|(_, image)| Pattern::repository(image));
        let own = vec![
            Rule::keep("the job keeps it", spec.keep.iter().cloned()),
            Rule::keep("the job pulls it", spec.pulling.pull.iter().map(Pattern::literal)),
            Rule::keep("a pull of its repository failed", unpulled),
            Rule::keep("Stowage runs it", tools.filter_map(|image| Pattern::exactly(image))),
        ];
        let mut protect = match Protection::Known(Vec::new()).and(inputs.protection).and(Protection::Known(own)) {
            Protection::Known(rules) => rules,
            Protection::Unknown(cause) => return Err(cause),
        };
        let inventory = inputs
            .inventory
            .filter(|inventory| inventory.metadata.controller().is_some_and(|node| node.uid == self.node.uid));
        let seen = inventory.iter().flat_map(|inventory| &inventory.status.images);
        let is_protected = |image: &&InventoryImage| {
            let tags = image.pulled_as.iter().map(|name| name.split_once('@').map_or(name.as_str(), |(tag, _)| tag));
            let alias = Stored { tags: tags.map(str::to_owned).collect(), ..Stored::default() };
            !alias.tags.is_empty() && protect.iter().any(|rule| rule.covers(&alias))
        };
        let ids: Vec<_> = seen.clone().filter(is_protected).filter_map(|image| Pattern::exactly(&image.id)).collect();
        if !ids.is_empty() {
            protect.push(Rule::keep("it was pulled by a name that is protected", ids));
        }
        Ok(Selection {
            remove: spec.remove.clone(),
            protect,
            last_active: seen
                .map(|image| {
                    (short_id(&image.id).to_owned(), image.first_seen.max(image.last_used.unwrap_or_default()))
                })
                .collect(),
            active_after: spec.narrowing.unused_for.filter(|age| !age.as_std().is_zero()).map(|age| age.before(now)),
            keep_newest: spec.narrowing.keep_newest,
        })
    }
}

fn fetch(spec: &ImageJobSpec) -> Fetch {
    match spec.pulling.pull_method {
        _ if spec.narrowing.dry_run => Fetch::Report,
        PullMethod::Auto => Fetch::PullOrLeave,
        PullMethod::Runtime => Fetch::Pull,
        PullMethod::Kubelet => Fetch::Leave,
    }
}
