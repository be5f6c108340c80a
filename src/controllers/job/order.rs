//! Turns a task into its pod. Pure.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodTemplateSpec};

use super::names::{pod_key, pod_name, pod_namespace, secret_name};
use super::rate_limit::Allowance;
use super::{scans, verification};
use crate::api::{
    ImageInventory, ImageJob, ImageJobSpec, ImageJobStatus, ImageState, InventoryImage, Kind, NodeTask, PullMethod,
    Request, Scanner, Step, Store, short_id,
};
use crate::image::{Pattern, Reference, StoredImage};
use crate::limits::{Requester, TaskPod, Work, is_urgent};
use crate::nodes::{InventorySummary, Node};
use crate::pods::{
    self, HELPER, Identity, JOB_LABEL, JOB_UID_LABEL, JobPod, KubeletPod, Launcher, PullContainer, WorkerPod,
};
use crate::protect::Protection;
use crate::protocol::{
    ChannelTerms, CopyTerms, Fetch, ImageIdentity, ImageToPull, LEASE_PREFIX, Matcher, Order, Pins, PullTask,
    Referenced, RemoveTask, Rule, Selection, Task, TrivyTask, VERSION,
};
use crate::settings::{Settings, TYPE_LABEL};
use crate::tenants::{HelperSize, LimitRange, least_resources};

/// A task's next pod, as the limits see it.
pub fn task_pod(job: &ImageJob, task: &NodeTask, node: &Node, settings: &Settings) -> TaskPod {
    let work = match task.step {
        _ if job.effective_spec().removal.dry_run => Work::Other,
        Step::KubeletPull if job.request().is_some() => Work::Helper,
        Step::Pull | Step::KubeletPull if task.lacked_room => Work::PullAfterDiskFull,
        Step::Pull | Step::KubeletPull => Work::Pull,
        Step::Remove => Work::Remove,
        Step::Serve => Work::Serve,
        Step::Measure | Step::AwaitRegistry | Step::Survey | Step::AwaitScans | Step::Scan | Step::Template => {
            Work::Other
        }
    };
    TaskPod {
        pod: pod_key(job, task, settings),
        node: task.node.clone(),
        requester: match job.request() {
            Some(request) => Requester::Namespace(request.namespace.clone()),
            None => Requester::Job(job.metadata.uid.clone()),
        },
        job: job.metadata.uid.clone(),
        has_slot: false,
        work,
        is_urgent: is_urgent(&job.metadata, node),
        since: task.due,
        deleted: None,
    }
}

/// The sizes that other nodes report for the images that a kubelet may have to pull, by position in `spec.pull`.
pub fn known_sizes(job: &ImageJob, starts: &[NodeTask], inventories: &Store<InventorySummary>) -> BTreeMap<usize, u64> {
    if starts.iter().all(|task| task.step != Step::Pull) {
        return BTreeMap::new();
    }
    let pulling = &job.effective_spec().pulling;
    let images = pulling.pull.iter().enumerate().filter(|_| pulling.pull_method != PullMethod::Runtime);
    images
        .filter_map(|(index, image)| Some((index, InventorySummary::size_anywhere(inventories, image.fingerprint())?)))
        .collect()
}

/// Builds the pod for a task's present step.
pub struct PodBuilder<'a> {
    pub job: &'a ImageJob,
    pub status: &'a ImageJobStatus,
    pub task: &'a NodeTask,
    pub node: &'a Node,
    pub settings: &'a Settings,
}

/// What goes into a pod besides the job, read just before the pod is created.
pub struct Inputs<'a> {
    pub protection: Protection,
    pub inventory: Option<ImageInventory>,
    pub template: Option<&'a PodTemplateSpec>,
    /// See [`known_sizes`].
    pub sizes: &'a BTreeMap<usize, u64>,
    pub referenced: Option<Referenced>,
    pub limit_ranges: &'a Store<LimitRange>,
    /// See [`Settings::containerd_root_of`].
    pub containerd_root: Option<String>,
}

impl PodBuilder<'_> {
    fn lease_prefix(&self) -> String {
        format!("{LEASE_PREFIX}{}", self.job.metadata.uid)
    }

    pub fn needs_protection(&self) -> bool {
        let is_custom =
            || self.job.effective_spec().removal.scan.as_ref().is_some_and(|scan| scan.scanner == Scanner::Custom);
        matches!(self.task.step, Step::Survey | Step::Remove) || self.task.step == Step::Scan && is_custom()
    }

    pub fn needs_inventory(&self, inventories: &Store<InventorySummary>) -> bool {
        let removal = &self.job.effective_spec().removal;
        removal.unused_for.is_some()
            || removal.target_disk_percent.is_some()
            // The cache may not have seen the names that a job has only just pulled.
            || !self.job.effective_spec().keep.is_empty()
            || InventorySummary::of(inventories, self.node).is_some_and(|inventory| inventory.has_unlisted_names)
    }

    /// The policy for which the pod may set pins, unless the node's inventory already leads to that policy's pins.
    pub fn pinning_policy(&self, inventories: &Store<InventorySummary>) -> Option<&str> {
        let spec = self.job.spec.as_ref().filter(|spec| !spec.pulling.pull.is_empty() && !spec.removal.dry_run)?;
        let policy = spec.pinned_by.as_deref().filter(|_| matches!(self.task.step, Step::Pull | Step::Measure))?;
        let inventory = InventorySummary::even_if_empty(inventories, self.node);
        (!inventory.is_some_and(|inventory| inventory.cannot_pin || inventory.has_pins_of(policy))).then_some(policy)
    }

    /// Fails, with the cause, if what is protected is not known.
    pub fn build(&self, inputs: Inputs<'_>, now: Timestamp) -> Result<WorkerPod, String> {
        let (spec, task) = (self.job.effective_spec(), self.task);
        let pod = JobPod { identity: self.identity(), node: self.node, settings: self.settings };
        let limit = self.status.progress.as_ref().and_then(|progress| progress.rate_limit.as_ref());
        let given_up = limit.filter(|limit| limit.allowance(spec.retries, now) == Allowance::GiveUp);
        let to_pull = |(index, state): (usize, ImageState)| {
            let image = spec.pulling.pull.get(index).filter(|_| state.step() == Some(task.step))?;
            Some(ImageToPull {
                index,
                image: image.clone(),
                // A worker has found the image absent or incomplete. Had it come meanwhile, the kubelet's word would
                // not show that the registry gives it to this requester.
                always: match state {
                    ImageState::WithKubelet { .. } | ImageState::Unmeasured { .. } if !task.has_no_worker => true,
                    ImageState::ToCopy { .. } | ImageState::ToCopyIfLocal { .. } | ImageState::TimedOut { .. } => false,
                    _ => verification::asks_registry(&spec, self.status, image, state),
                },
                digest: verification::followed_digest(&spec, self.status, image).map(str::to_owned),
                copy: copy_terms(state, spec.trusted_digest(self.status, image)),
                earlier_id: state.earlier_id(),
                bytes: inputs.sizes.get(&index).copied(),
                counts_since: self.job.counts_since(),
                is_rate_limited: given_up.is_some_and(|limit| limit.images.contains(&index)),
            })
        };
        let images = task.images.iter().filter_map(to_pull).collect();
        let secrets = spec.pulling.image_pull_secrets.iter().map(|secret| secret.name.clone()).collect();
        let work = match (task.step, &spec.removal.scan) {
            (Step::Template, _) => {
                let template = inputs.template.ok_or("the PodTemplate is gone")?;
                return Ok(WorkerPod { pod: pod.templated(template), config_map: None });
            }
            (Step::KubeletPull, _) => {
                let pod = match self.job.request() {
                    Some(request) => self.helper_pod(images, request, inputs.limit_ranges),
                    None => self.kubelet_pod(images, secrets),
                };
                return Ok(WorkerPod { pod, config_map: None });
            }
            (Step::Pull, _) => Task::Pull(PullTask {
                images,
                secrets,
                fetch: fetch(&spec),
                is_anonymous: spec.pulling.pull_method == PullMethod::Auto && self.node.may_check_credentials,
                max_disk_percent: self.settings.disk_limit(spec.pulling.max_disk_percent),
                lease_prefix: self.lease_prefix(),
                containerd_root: inputs.containerd_root.filter(|_| !task.lacks_content_store),
                is_last_attempt: task.attempt >= spec.retries,
                channel: self.channel(&spec),
                pins: pins(&spec),
                min_kept_bytes: self.settings.min_kept_bytes(&spec.pulling).filter(|_| self.keeps_layers(&spec)),
                unpack_parallelism: self.settings.unpack_parallelism.min(self.node.cores()),
            }),
            (Step::Serve, _) => Task::Pull(self.serving(&spec, inputs.containerd_root)),
            (Step::Measure | Step::AwaitRegistry, _) => {
                Task::Measure { images, pins: pins(&spec), lease_prefix: Some(self.lease_prefix()) }
            }
            (Step::Scan, Some(scan)) if scan.scanner == Scanner::Trivy => {
                let (claim, entries) =
                    (scans::claim_of(task), self.status.progress.iter().flat_map(|progress| &progress.scans));
                let short_ids = entries.filter(|entry| entry.state == claim).map(|entry| entry.id.clone()).collect();
                Task::Trivy(TrivyTask { short_ids, scan: scan.clone(), options: self.settings.scanning.trivy.clone() })
            }
            (Step::Scan, _) => Task::Relay(self.selection(&spec, inputs, now)?),
            (Step::Survey | Step::AwaitScans, _) => Task::Survey(self.selection(&spec, inputs, now)?),
            (Step::Remove, scan) => Task::Remove(RemoveTask {
                selection: self.selection(&spec, inputs, now)?,
                verdicts: scan.as_ref().map(|scan| scans::verdicts(self.status, task, scan)),
                target_disk_percent: spec.removal.target_disk_percent,
                dry_run: spec.removal.dry_run,
            }),
        };
        Ok(pod.worker(&Order {
            version: VERSION,
            issued: now,
            host_socket: self.settings.socket_of(self.node).to_owned(),
            task: work,
        }))
    }

    fn keeps_layers(&self, spec: &ImageJobSpec) -> bool {
        spec.keep_layers_on.contains(&self.node.name) && !spec.removal.dry_run
    }

    /// A team's holder is not even told of an image that the registry has not confirmed to the team.
    fn serving(&self, spec: &ImageJobSpec, containerd_root: Option<String>) -> PullTask {
        let to_serve = |(index, image): (usize, &Reference)| {
            let digest = spec.trusted_digest(self.status, image).map(str::to_owned);
            let is_allowed = digest.is_some() || spec.requested_by.is_none();
            is_allowed.then(|| ImageToPull { digest, ..ImageToPull::new(index, image.clone()) })
        };
        PullTask {
            images: spec.pulling.pull.iter().enumerate().filter_map(to_serve).collect(),
            secrets: Vec::new(),
            fetch: Fetch::Serve,
            is_anonymous: false,
            max_disk_percent: None,
            lease_prefix: format!("{}-serve{}", self.lease_prefix(), self.task.serial),
            containerd_root: containerd_root.filter(|_| !self.task.lacks_content_store),
            is_last_attempt: false,
            channel: self.channel(spec),
            pins: None,
            min_kept_bytes: None,
            unpack_parallelism: 0,
        }
    }

    fn shares(&self, spec: &ImageJobSpec) -> bool {
        let has_holders = self.status.progress.as_ref().is_some_and(|progress| !progress.holders.tasks.is_empty());
        self.settings.shares(&spec.pulling) && (self.status.desired > 1 || has_holders)
            || has_holders && self.keeps_layers(spec)
            || self.task.step == Step::Serve
            || self.task.images.any(ImageState::is_to_copy)
    }

    fn channel(&self, spec: &ImageJobSpec) -> Option<ChannelTerms> {
        let token_hash =
            self.status.progress.as_ref()?.token_hash.as_ref().filter(|_| self.settings.endpoint.is_some())?;
        Some(ChannelTerms {
            job: self.job.metadata.name.clone(),
            pod: pod_name(self.job, self.task),
            secret: secret_name(self.job, token_hash),
            shares: self.shares(spec),
            is_for_team: spec.requested_by.is_some(),
            min_bytes: self.settings.min_shared_bytes,
        })
    }

    fn identity(&self) -> Identity {
        let job = &self.job.metadata;
        let kind = job.labels.get(TYPE_LABEL).and_then(|kind| pods::label(TYPE_LABEL, kind));
        let own = [pods::label(JOB_UID_LABEL, &job.uid), pods::label(JOB_LABEL, &job.name), kind];
        let own = own.into_iter().flatten().chain(task_pod(self.job, self.task, self.node, self.settings).labels());
        Identity {
            name: pod_name(self.job, self.task),
            namespace: self.settings.namespace.clone(),
            role: "worker",
            owners: vec![Kind::IMAGE_JOB.controller(job)],
            labels: self.settings.pod_labels.clone().into_iter().chain(own).collect(),
        }
    }

    fn kubelet_pod(&self, images: Vec<ImageToPull>, mut secrets: Vec<String>) -> Pod {
        secrets.extend(self.settings.pull_secrets.iter().cloned());
        let puller = |wanted: ImageToPull| PullContainer {
            image: wanted.image.as_written().to_owned(),
            always: wanted.always,
            ..PullContainer::default()
        };
        let placement = PodSpec {
            service_account_name: self.settings.worker_account.clone(),
            priority_class_name: self.settings.priority_class.clone(),
            ..pods::pinned(&self.node.name)
        };
        let pullers = images.into_iter().map(puller).collect();
        // The worker before this pod has weighed the sizes, and knew which images the node has. The disk may have
        // filled since, or no worker may be able to run there.
        let guard = self.settings.disk_limit(self.job.effective_spec().pulling.max_disk_percent);
        // A node that could copy the image must hear of a failed pull at once.
        let may_copy = self.job.effective_spec().pulling.copies_from_nodes();
        let launcher = if may_copy { Launcher::ExitAndReport } else { Launcher::Exit };
        KubeletPod { identity: self.identity(), pullers, launcher, secrets: &secrets, placement, guard }
            .build(self.settings)
    }

    /// It has the team's credentials and none of Stowage's, and admission judges it as one of the team's own pods.
    fn helper_pod(&self, images: Vec<ImageToPull>, request: &Request, limit_ranges: &Store<LimitRange>) -> Pod {
        let (job, helper) = (&self.job.metadata, &request.helper);
        let own = [pods::label(JOB_UID_LABEL, &job.uid), pods::label(JOB_LABEL, &job.name)].into_iter().flatten();
        let identity = Identity {
            name: pod_name(self.job, self.task),
            namespace: pod_namespace(self.job, self.task, self.settings).to_owned(),
            role: HELPER,
            owners: request.helper_owners(),
            labels: own.chain(task_pod(self.job, self.task, self.node, self.settings).labels()).collect(),
        };
        let launcher = if self.task.is_bare {
            Launcher::Missing
        } else if HelperSize::of(limit_ranges, &request.namespace).containers > images.len() {
            Launcher::ExitAndReport
        } else {
            Launcher::Exit
        };
        let containers = images.len() + usize::from(launcher == Launcher::ExitAndReport);
        let resources = Some((&least_resources(limit_ranges, &request.namespace, containers)).into());
        let may_download = self.task.images.any(|state| matches!(state, ImageState::WithKubelet { .. }));
        // In a sandbox of another runtime, the init container does not see the node's image disk.
        let can_measure = helper.runtime_class_name.is_none();
        let limit = self.settings.disk_limit(self.job.effective_spec().pulling.max_disk_percent);
        let puller = |wanted: ImageToPull| PullContainer {
            image: wanted.image.as_written().to_owned(),
            always: wanted.always,
            resources: resources.clone(),
        };
        let placement = PodSpec {
            node_name: Some(self.node.name.clone()),
            node_selector: Some(helper.node_selector.clone()),
            tolerations: Some(helper.tolerations.iter().cloned().map(Into::into).collect()),
            service_account_name: Some(helper.service_account_name.clone()),
            runtime_class_name: helper.runtime_class_name.clone(),
            ..PodSpec::default()
        };
        KubeletPod {
            identity,
            pullers: images.into_iter().map(puller).collect(),
            launcher,
            secrets: &helper.image_pull_secrets,
            placement,
            guard: limit.filter(|_| may_download && can_measure),
        }
        .build(self.settings)
    }

    fn selection(&self, spec: &ImageJobSpec, inputs: Inputs<'_>, now: Timestamp) -> Result<Selection, String> {
        let scanning = &self.settings.scanning;
        let tools =
            [&self.settings.image, &scanning.trivy_image].into_iter().chain(scanning.custom.iter().map(|it| &it.image));
        let failed = self.task.failed_images();
        let unpulled = failed.pick(&spec.pulling.pull).map(|(_, image)| Pattern::repository(image));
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
        let ids_by_unlisted_name = |rules: &[Rule]| -> Vec<Pattern> {
            let is_covered = |image: &&InventoryImage| {
                let tags =
                    image.pulled_as.iter().map(|name| name.split_once('@').map_or(name.as_str(), |(tag, _)| tag));
                let alias = StoredImage { tags: tags.map(str::to_owned).collect(), ..StoredImage::default() };
                !alias.tags.is_empty() && rules.iter().any(|rule| rule.covers(&alias))
            };
            seen.clone().filter(is_covered).filter_map(|image| Pattern::exactly(&image.id)).collect()
        };
        let ids = ids_by_unlisted_name(&protect);
        if !ids.is_empty() {
            protect.push(Rule::keep("it was pulled by a name that is protected", ids));
        }
        let mut referenced = inputs.referenced;
        if let Some(Referenced { rule, .. }) = &mut referenced {
            let ids = ids_by_unlisted_name(std::slice::from_ref(rule));
            rule.matchers.extend(ids.into_iter().map(Matcher::Pattern));
        }
        Ok(Selection {
            remove: spec.remove.clone(),
            protect,
            last_active: seen
                .map(|image| {
                    (short_id(&image.id).to_owned(), image.first_seen.max(image.last_used.unwrap_or_default()))
                })
                .collect(),
            active_after: spec.removal.unused_for.filter(|age| !age.as_std().is_zero()).map(|age| age.before(now)),
            keep_newest: spec.removal.keep_newest,
            referenced,
        })
    }
}

fn copy_terms(state: ImageState, digest: Option<&str>) -> Option<CopyTerms> {
    let (ImageState::ToCopy { id } | ImageState::ToCopyIfLocal { id }) = state else { return None };
    let identity = digest.map_or(ImageIdentity::Id(id.unwrap_or_default()), |it| ImageIdentity::Digest(it.to_owned()));
    Some(CopyTerms { identity, must_be_local: matches!(state, ImageState::ToCopyIfLocal { .. }) })
}

fn pins(spec: &ImageJobSpec) -> Option<Pins> {
    let policy = spec.pinned_by.clone().filter(|_| !spec.removal.dry_run)?;
    Some(Pins { policy, images: spec.pulling.pull.clone() })
}

fn fetch(spec: &ImageJobSpec) -> Fetch {
    match spec.pulling.pull_method {
        _ if spec.removal.dry_run => Fetch::Report,
        PullMethod::Auto => Fetch::PullOrLeave,
        PullMethod::Runtime => Fetch::Pull,
        PullMethod::Kubelet => Fetch::Leave,
    }
}
