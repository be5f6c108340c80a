//! Which of the nodes that a workload's pods could use are to have its images. Pure.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::rollout::Rollout;
use super::view::View;
use crate::api::{AppKind, ImagePull, text};
use crate::image::Reference;
use crate::nodes::Node;
use crate::tenants::{App, PodPlacement};

/// A labelled workload's images go to this many nodes, or to twice its replicas if that is more.
const LEAST_NODES: usize = 8;

/// An ImagePull's nodes.
#[derive(Default)]
pub struct Choice<'a> {
    /// In name order.
    pub nodes: Vec<&'a Node>,
    /// Those of them that count only because a pod runs the images there. They get no job.
    pub observed: BTreeSet<&'a str>,
    /// Those of them that hold a startup taint until they have the images.
    pub starting: BTreeSet<&'a str>,
    /// Whether the pods could use any other node.
    pub is_partial: bool,
    /// For a labelled workload: the nodes that its next rollout will pull to.
    pub for_next_rollout: Vec<&'a Node>,
}

/// Makes a [`Choice`].
pub struct Chooser<'a, 'r> {
    pub view: &'r View<'a>,
    pub pull: &'a ImagePull,
    pub app: Option<&'a App>,
    pub placement: &'r PodPlacement<'a>,
    pub images: &'r [Reference],
    pub rollout: &'r Rollout<'a>,
    pub is_new_work: bool,
}

impl<'a> Chooser<'a, '_> {
    pub fn choose(&self) -> Choice<'a> {
        let all = || self.view.nodes.values().map(|node| &**node);
        let allowed: Vec<_> = all().filter(|node| self.placement.allows(node)).collect();
        let mut choice = Choice::default();
        let mut chosen = match self.pull.spec.node_limit {
            Some(limit) => self.at_most(limit as usize, allowed.clone()),
            None if self.pull.is_from_label() => {
                choice.for_next_rollout = self.for_rollout(allowed.clone());
                self.for_label(&allowed, &choice.for_next_rollout)
            }
            None => allowed.clone(),
        };

        let mut joining: BTreeSet<_> = self.rollout.failures().filter_map(|(pod, _)| pod.node()).collect();
        let is_under_way = self.is_new_work || self.pull.status.progress.settled.is_none();
        if is_under_way && !chosen.is_empty() {
            joining.extend(self.rollout.pulling_nodes());
        }
        chosen.extend(allowed.iter().filter(|node| joining.contains(node.name.as_str())));
        if self.rollout.lacks_nodes() {
            let starting =
                all().filter(|node| self.placement.allows_once_started(node, &self.view.awaited_taints(node)));
            chosen.extend(starting.inspect(|node| _ = choice.starting.insert(&node.name)));
        }

        if self.pull.is_from_label() {
            choice.observed = self.rollout.pods_with_images().filter_map(|pod| pod.node()).collect();
            chosen.iter().for_each(|node| _ = choice.observed.remove(node.name.as_str()));
            chosen.extend(allowed.iter().filter(|node| choice.observed.contains(node.name.as_str())));
        }
        chosen.sort_by_key(|node| &node.name);
        chosen.dedup_by_key(|node| &node.name);
        choice.is_partial = allowed.iter().any(|node| chosen.binary_search_by_key(&&node.name, |it| &it.name).is_err());
        choice.nodes = chosen;
        choice
    }

    fn was_chosen(&self, node: &Node) -> bool {
        self.pull.status.progress.chosen.contains(&node.uid)
    }

    /// New work starts with the nodes that run the workload. After that a chosen node stays chosen, also one that has
    /// joined past the limit.
    fn at_most(&self, limit: usize, mut nodes: Vec<&'a Node>) -> Vec<&'a Node> {
        let kept = if self.is_new_work { 0 } else { nodes.iter().filter(|node| self.was_chosen(node)).count() };
        let (running, key) = (self.rollout.nodes(), self.pull.metadata.key());
        nodes.sort_by_cached_key(|node| {
            let (is_chosen, is_running) = (self.was_chosen(node), running.contains(node.name.as_str()));
            let preference = if self.is_new_work { [is_running, is_chosen] } else { [is_chosen, is_running] };
            (Reverse(preference), text::digest(&[&key, &node.name], 8))
        });
        nodes.truncate(limit.max(kept));
        nodes
    }

    fn for_rollout(&self, allowed: Vec<&'a Node>) -> Vec<&'a Node> {
        if self.pull.spec.workload.as_ref().is_some_and(|it| it.kind == AppKind::DaemonSet) {
            return allowed;
        }
        let replicas = self.app.map_or(0, |app| app.replicas);
        self.at_most(LEAST_NODES.max(2 * replicas).max(self.rollout.nodes().len()), allowed)
    }

    /// Nodes are chosen when the images change, and none is added later but for a pod that needs it.
    fn for_label(&self, allowed: &[&'a Node], for_rollout: &[&'a Node]) -> Vec<&'a Node> {
        let (earlier, replicas) = (&self.pull.status.images, self.app.map_or(0, |app| app.replicas));
        if self.images.iter().map(Reference::as_str).eq(earlier) {
            return allowed.iter().copied().filter(|node| self.was_chosen(node)).collect();
        }
        let served = self.rollout.pods_with_images().count();
        let is_needed = match earlier.is_empty() {
            // It has just been labelled, or created.
            true => replicas > 0 && served == 0,
            // A rollout that is undone may never have replaced a pod.
            false => replicas == 0 || served < replicas,
        };
        if is_needed { for_rollout.to_vec() } else { Vec::new() }
    }
}
