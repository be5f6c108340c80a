//! An ImagePull's ImageJobs: what each is for, and how it is written. Pure.

use super::demand::Demand;
use super::view::View;
use crate::api::{
    ImageJobSpec, ImagePull, ImagePullStatus, Kind, MAX_ENTRIES, PullPolicy, Pulling, Request, Resolved, text,
};
use crate::nodes::Node;
use crate::nodes::upkeep::{ImageCopies, Terms};
use crate::tenants::{JobRequest, RequestedJob};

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
}

impl Purpose {
    /// A retry counts as any other pull once it has been made.
    pub fn of(job: &RequestedJob<'_>) -> Self {
        let word = job.job.metadata.annotations.get(PURPOSE_ANNOTATION);
        [Self::Ask, Self::Replicate, Self::Confirm].into_iter().find(|it| it.word() == word).unwrap_or(Self::Pull)
    }

    fn word(self) -> Option<&'static str> {
        match self {
            Self::Pull | Self::Retry => None,
            Self::Ask => Some("ask"),
            Self::Replicate => Some("replicate"),
            Self::Confirm => Some("confirm"),
        }
    }

    /// Whether it goes only to nodes that are ready, and so says nothing about readiness.
    pub fn is_upkeep(self) -> bool {
        matches!(self, Self::Replicate | Self::Confirm)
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
    purpose: Purpose,
    nodes: &'a [&'a Node],
    image_copies: &ImageCopies<'a>,
) -> JobRequest<'a> {
    let (meta, progress, nodes) = (&pull.metadata, &status.progress, &nodes[..nodes.len().min(MAX_ENTRIES)]);
    let round = match purpose {
        Purpose::Pull => String::new(),
        Purpose::Retry => progress.retries.to_string(),
        Purpose::Ask => "ask".to_owned(),
        Purpose::Replicate => format!("replicate {}", progress.upkeep.replicating.tries),
        Purpose::Confirm => format!("confirm {}", progress.upkeep.confirming.tries),
    };
    let uids = nodes.iter().map(|node| node.uid.as_str());
    let identity: Vec<_> = [meta.uid.as_str(), &demand.work, &round].into_iter().chain(uids).collect();
    let request = Request::new(Kind::IMAGE_PULL, meta, demand.helper.clone());
    let annotations =
        [(WORK_ANNOTATION, demand.work.as_str())].into_iter().chain(Some(PURPOSE_ANNOTATION).zip(purpose.word()));
    JobRequest {
        name: text::child_name(&[&meta.namespace, &meta.name], &identity),
        request: Request { resolved: status.resolved.clone(), confirms: purpose == Purpose::Confirm, ..request },
        images: demand.images.clone(),
        nodes,
        pull_policy: match purpose {
            Purpose::Replicate => PullPolicy::IfNotPresent,
            Purpose::Confirm => PullPolicy::Always,
            Purpose::Pull | Purpose::Retry | Purpose::Ask => pull.spec.image_pull_policy,
        },
        node_timeout: pull.spec.node_timeout,
        retries: if purpose == Purpose::Confirm { 0 } else { ImageJobSpec::default().retries },
        max_disk_percent: view.settings.image_pull_max_disk_percent,
        if_registry_fails: view.settings.image_pull_if_registry_fails,
        // If the tag has moved, the holder downloads the new layers for the nodes that wait.
        keep_layers_on: if purpose == Purpose::Ask {
            nodes.iter().map(|it| it.name.clone()).collect()
        } else {
            image_copies.keepers_among(nodes)
        },
        annotations: annotations.map(|(key, value)| (key, value.to_owned())).collect(),
    }
}
