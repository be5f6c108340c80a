//! An ImagePull's ImageJobs: what each is for, and how it is written. Pure.

use std::collections::BTreeSet;

use super::demand::Demand;
use super::view::View;
use crate::api::{
    HOLD_ANNOTATION, ImageJob, ImageJobSpec, ImagePull, ImagePullStatus, Kind, MAX_ENTRIES, PullPolicy, Pulling,
    Request, Resolved, Toleration, text,
};
use crate::image::Reference;
use crate::limits::STARTUP_TAINT_ANNOTATION;
use crate::nodes::Node;
use crate::nodes::upkeep::{ImageCopies, Terms};
use crate::tenants::JobRequest;

/// On a job: the [`Demand::work`] that it was made for.
pub const WORK_ANNOTATION: &str = "stowage.dev/work";
const PURPOSE_ANNOTATION: &str = "stowage.dev/purpose";

/// What an ImagePull's job is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Pull,
    Retry,
    /// A holder asks the registry, before the nodes that lack the images take them from it.
    Ask,
    /// Gives the layers to other nodes, when too few have them.
    Replicate,
    /// Has the registry confirm the names that nodes have copied while it was down.
    Confirm,
    /// Brings Stowage's own image to the nodes of a labelled workload.
    Prepare,
    /// Has the registry confirm the digests that the workload's pods run, so that other nodes may be fed with those.
    AskDigests,
}

/// A job to ask for.
pub struct Wanted<'a> {
    pub purpose: Purpose,
    pub nodes: Vec<&'a Node>,
    /// Set unless they are the ImagePull's own.
    pub images: Option<Vec<Reference>>,
    pub holds_helpers: bool,
}

impl<'a> Wanted<'a> {
    pub fn new(purpose: Purpose, nodes: Vec<&'a Node>) -> Self {
        Self { purpose, nodes, images: None, holds_helpers: false }
    }
}

impl Purpose {
    /// A retry counts as any other pull once it has been made.
    pub fn of(job: &ImageJob) -> Self {
        let word = job.metadata.annotations.get(PURPOSE_ANNOTATION);
        let named = [Self::Ask, Self::Replicate, Self::Confirm, Self::Prepare, Self::AskDigests];
        named.into_iter().find(|it| it.word() == word).unwrap_or(Self::Pull)
    }

    fn word(self) -> Option<&'static str> {
        match self {
            Self::Pull | Self::Retry => None,
            Self::Ask => Some("ask"),
            Self::Replicate => Some("replicate"),
            Self::Confirm => Some("confirm"),
            Self::Prepare => Some("prepare"),
            Self::AskDigests => Some("ask-digests"),
        }
    }

    /// Whether it brings the images to no node, and so says nothing about readiness.
    pub fn is_upkeep(self) -> bool {
        !matches!(self, Self::Pull | Self::Retry | Self::Ask)
    }
}

/// An ImagePull that is about to be deleted serves no later node, and so keeps no copies.
pub fn image_copies<'a>(
    view: &View<'a>,
    pull: &ImagePull,
    demand: &Demand<'_>,
    resolved: &[Resolved],
    nodes: Vec<&'a Node>,
) -> ImageCopies<'a> {
    let settings = view.settings;
    let pulling = Pulling { if_registry_fails: settings.image_pull_if_registry_fails, ..Pulling::default() };
    let copies = if pull.spec.ttl_seconds_after_finished.is_none() { settings.copies } else { 0 };
    let terms = Terms {
        images: &demand.images,
        resolved,
        needs_digests: true,
        min_bytes: settings.min_kept_bytes(&pulling),
        copies,
    };
    ImageCopies::new(&terms, nodes, view.inventories)
}

pub fn request<'a>(
    view: &View<'_>,
    pull: &ImagePull,
    demand: &Demand<'_>,
    status: &ImagePullStatus,
    wanted: &'a Wanted<'a>,
    image_copies: &ImageCopies<'a>,
) -> JobRequest<'a> {
    let (purpose, nodes) = (wanted.purpose, &wanted.nodes);
    let (meta, progress, nodes) = (&pull.metadata, &status.progress, &nodes[..nodes.len().min(MAX_ENTRIES)]);
    let round = match purpose {
        Purpose::Pull => String::new(),
        Purpose::Retry => progress.retries.to_string(),
        Purpose::Ask | Purpose::Prepare | Purpose::AskDigests => purpose.word().unwrap_or_default().to_owned(),
        Purpose::Replicate => format!("replicate {}", progress.upkeep.replicating.tries),
        Purpose::Confirm => format!("confirm {}", progress.upkeep.confirming.tries),
    };
    let uids = nodes.iter().map(|node| node.uid.as_str());
    let identity: Vec<_> = [meta.uid.as_str(), &demand.work, &round].into_iter().chain(uids).collect();
    let mut request = Request::new(Kind::IMAGE_PULL, meta, demand.helper.clone());
    request.resolved.clone_from(&status.resolved);
    request.since = (!purpose.is_upkeep()).then_some(progress.began);
    request.confirms = matches!(purpose, Purpose::Confirm | Purpose::AskDigests);
    let starting = nodes.iter().filter(|node| demand.choice.starting.contains(node.name.as_str()));
    let startup_taints: BTreeSet<_> = starting.clone().flat_map(|node| view.awaited_taints(node)).collect();
    // A kubelet turns a pod away only for a taint with the effect `NoExecute`.
    let evicts =
        |key: &&&str| starting.clone().flat_map(|it| &it.taints).any(|it| it.key == **key && it.effect == "NoExecute");
    let toleration = |key: &&str| Toleration { effect: String::new(), ..Toleration::of_no_schedule(key) };
    request.helper.tolerations.extend(startup_taints.iter().filter(evicts).map(toleration));
    let annotations = [
        (WORK_ANNOTATION, Some(demand.work.as_str())),
        (PURPOSE_ANNOTATION, purpose.word()),
        (HOLD_ANNOTATION, wanted.holds_helpers.then_some("true")),
        (STARTUP_TAINT_ANNOTATION, startup_taints.first().copied()),
    ];
    JobRequest {
        name: text::child_name(&[&meta.namespace, &meta.name], &identity),
        retries: if request.confirms { 0 } else { ImageJobSpec::default().retries },
        request,
        images: wanted.images.as_ref().unwrap_or(&demand.images).clone(),
        nodes,
        pull_policy: match purpose {
            Purpose::Replicate | Purpose::Prepare => PullPolicy::IfNotPresent,
            Purpose::Confirm | Purpose::AskDigests => PullPolicy::Always,
            Purpose::Pull | Purpose::Retry | Purpose::Ask => pull.spec.image_pull_policy,
        },
        node_timeout: pull.spec.node_timeout,
        max_disk_percent: view.settings.image_pull_max_disk_percent,
        if_registry_fails: view.settings.image_pull_if_registry_fails,
        keep_layers_on: match purpose {
            // If the tag has moved, the holder downloads the new layers for the nodes that wait.
            Purpose::Ask => nodes.iter().map(|it| it.name.clone()).collect(),
            Purpose::Prepare | Purpose::AskDigests => Vec::new(),
            _ => image_copies.keepers_among(nodes),
        },
        annotations: annotations.into_iter().filter_map(|(key, value)| Some((key, value?.to_owned()))).collect(),
    }
}
