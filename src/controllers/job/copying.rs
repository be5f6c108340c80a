//! `ifRegistryFails`: whether a node copies an image that the registry has not given it, and which one. Pure.

use jiff::Timestamp;

use super::holders::{self, Need};
use super::results::Results;
use super::view::View;
use crate::api::{ImageJobSpec, ImageState, Mark, NodeTask, RequesterKind, Resolved, Step, text};
use crate::image::{Reference, RegistryFailure};
use crate::nodes::InventorySummary;
use crate::nodes::holders::{Holder, Holding, agreed_id};
use crate::protocol::Fault;

/// Whether other nodes have an image for a node to copy.
#[derive(Debug, PartialEq)]
pub enum Source {
    /// With the ID on which they agree, unless the job has a digest.
    Found(Option<Mark>),
    /// A worker is about to look at a node that may have it.
    Unknown,
    /// With the cause.
    Lacking(String),
}

/// Answers for one task.
pub struct Copier<'a> {
    pub view: &'a View<'a>,
    pub spec: &'a ImageJobSpec,
    pub results: &'a Results,
    pub task: &'a NodeTask,
    /// The job's tasks that this reconcile has yet to advance.
    pub pending: &'a [NodeTask],
    pub now: Timestamp,
}

impl<'a> Copier<'a> {
    /// The state of an image whose pull has just failed, if it is to be copied.
    pub fn state_after(&self, index: usize, image: &Reference, fault: &Fault, has_secret: bool) -> Option<ImageState> {
        if !self.spec.pulling.copies_from_nodes() || !self.could_copy(index, image) {
            return None;
        }
        let is_for_team = self.spec.requested_by.is_some();
        let state = match RegistryFailure::classify(&fault.message)? {
            RegistryFailure::Outage => ImageState::ToCopy { id: None },
            // Some registries hide a refusal behind 404.
            RegistryFailure::Missing if !(is_for_team && has_secret) => ImageState::ToCopy { id: None },
            RegistryFailure::Refusal if !is_for_team => ImageState::ToCopyIfLocal { id: None },
            RegistryFailure::Missing | RegistryFailure::Refusal => return None,
        };
        let has_holders = !self.holders(image).is_empty();
        (has_holders || self.source(index, image) == Source::Unknown).then_some(state)
    }

    /// A node that has the name keeps what it has.
    fn could_copy(&self, index: usize, image: &Reference) -> bool {
        let is_first_choice = matches!(
            self.task.images.get(index),
            Some(ImageState::Wanted | ImageState::WithKubelet { earlier_id: None })
        );
        is_first_choice
            && self.node_lacks_name(image)
            && !self.task.has_no_worker
            && self.results.progress.token_hash.is_some()
    }

    /// It is false for a node that has gone.
    fn node_lacks_name(&self, image: &Reference) -> bool {
        let Some(node) = self.view.nodes.get(&self.task.node) else { return false };
        !InventorySummary::of(self.view.inventories, node).is_some_and(|it| it.has(image.fingerprint()))
    }

    fn holders(&self, image: &Reference) -> Vec<Holder<'a>> {
        let platform = self.view.nodes.get(&self.task.node).map_or("", |node| node.platform());
        let mut found = holders::find(self.view, &self.results.status, image, Need::Copy, platform, self.now);
        found.retain(|holder| holder.node.name != self.task.node);
        found
    }

    pub fn source(&self, index: usize, image: &Reference) -> Source {
        let (found, progress) = (self.holders(image), &self.results.progress);
        let has_digest = self.spec.trusted_digest(&self.results.status, image).is_some();
        let is_unseen =
            |it: &Holder<'_>| it.holding == Holding::Listed && !progress.holders.former.contains(&it.node.name);
        let is_on_first_visit = |other: &NodeTask| {
            other.step == Step::Pull && other.attempt == 0 && other.images.get(index) == Some(ImageState::Wanted)
        };
        let may_be_seen =
            self.spec.requested_by.is_none() && progress.tasks.iter().chain(self.pending).any(is_on_first_visit);
        match agreed_id(&found) {
            _ if has_digest && found.iter().any(|holder| holder.id.is_some()) => Source::Found(None),
            _ if !has_digest && index >= Resolved::MAX => {
                Source::Lacking(format!("only the first {} images are copied by their tags", Resolved::MAX))
            }
            Ok(id) => Source::Found(Some(id)),
            Err(nodes) if !nodes.is_empty() => {
                Source::Lacking(format!("{} do not agree on what the tag stands for", text::some_of(nodes)))
            }
            Err(_) if may_be_seen || found.iter().any(is_unseen) => Source::Unknown,
            Err(_) => Source::Lacking("no node is known to have its layers".to_owned()),
        }
    }

    /// For a pull that has failed for good: what would have prevented that, if copying would have.
    pub fn advice(&self, image: &Reference, fault: &Fault) -> Option<String> {
        let setting = match self.spec.requested_by.as_ref().map(|request| request.kind) {
            _ if self.spec.pulling.copies_from_nodes() => return None,
            None => "ifRegistryFails",
            Some(RequesterKind::ImagePull) => "the chart's imagePull.ifRegistryFails",
            Some(RequesterKind::Workload) => return None,
        };
        RegistryFailure::classify(&fault.message).filter(|failure| *failure != RegistryFailure::Refusal)?;
        if !self.node_lacks_name(image) {
            return None;
        }
        let found = self.holders(image).into_iter().filter(|holder| holder.holding == Holding::All);
        let names = text::some_of(found.map(|holder| &holder.node.name));
        (!names.is_empty())
            .then(|| format!("Its layers are on {names}: with {setting}: CopyFromNodes, it would be copied"))
    }
}
