//! Which nodes a refresh visits. Pure.
//!
//! A visit keeps an idle node alive, so one node of each platform asks the registry, and the others get a pod only for
//! a cause of their own.

use std::collections::{BTreeMap, BTreeSet};

use super::jobs::Purpose;
use super::node_state::Evaluation;
use crate::nodes::upkeep::ImageCopies;
use crate::nodes::{InventorySummary, Listing, Node};

/// One of `available` for each platform, in name order. It is the same one each time, so that the others can go.
/// A holder keeps the layers of a tag that has moved, so the others can take them from there.
pub fn nodes_that_ask<'a>(
    evaluation: &Evaluation<'_>,
    image_copies: &ImageCopies<'_>,
    available: Vec<&'a Node>,
) -> Vec<&'a Node> {
    let view = evaluation.view;
    let limit = view.settings.disk_limit(evaluation.spec.pulling.max_disk_percent);
    let rank = |node: &Node| {
        let has_failed = evaluation.evaluator.failure_on(node).is_some_and(|problem| problem.reason.is_transient());
        let disk_percent = InventorySummary::of(view.inventories, node).and_then(|inventory| inventory.disk_percent);
        // A full node could not fetch a moved tag, and so would not show that it has moved.
        let is_full = limit.zip(disk_percent).is_some_and(|(limit, percent)| percent >= limit.percent());
        (has_failed || is_full, view.idle_nodes.contains(&node.name), !image_copies.is_holder(node))
    };
    let mut by_platform = BTreeMap::<_, Vec<_>>::new();
    for node in available {
        by_platform.entry(node.platform()).or_default().push(node);
    }
    let best = by_platform.into_values().filter_map(|nodes| nodes.into_iter().min_by_key(|node| rank(node)));
    let mut nodes: Vec<_> = best.collect();
    nodes.sort_by_key(|node| &node.name);
    nodes
}

/// Those of `available` that may have lost an image, or whose disks and images a clean needs to know.
pub fn nodes_to_look_at<'a>(evaluation: &Evaluation<'_>, mut available: Vec<&'a Node>) -> Vec<&'a Node> {
    let view = evaluation.view;
    available.retain(|node| {
        let inventory = InventorySummary::of(view.inventories, node);
        let shows = |wanted: Listing| {
            let mut images = evaluation.evaluator.wanted.iter();
            inventory.is_some_and(|it| images.any(|image| it.listing(node, *image, evaluation.now) == wanted))
        };
        let is_busy = !view.idle_nodes.contains(&node.name);
        shows(Listing::Missing) || is_busy && (evaluation.spec.clean.is_some() || shows(Listing::Unknown))
    });
    available
}

/// The names of the nodes whose tags stand for other images than on the node that last asked the registry for them,
/// and that no job has asked for since.
pub fn nodes_behind<'a>(evaluation: &Evaluation<'a>) -> BTreeSet<&'a str> {
    let children = &evaluation.evaluator.children;
    let latest = children.iter().rev().find(|child| child.origin.purpose == Purpose::Refresh && child.is_current);
    let Some(refresh) = latest.filter(|_| evaluation.spec.follows_tags()) else { return BTreeSet::new() };
    let complete = || evaluation.nodes.iter().filter(|state| state.missing_image.is_none()).map(|state| state.node);
    let has_answer =
        |node: &&Node| refresh.was_for(node) && !refresh.covers(node) && refresh.failure_on(node).is_none();
    let inventory_of = |node| InventorySummary::of(evaluation.view.inventories, node);
    let answers: BTreeMap<_, _> =
        complete().filter(has_answer).filter_map(|node| Some((node.platform(), inventory_of(node)?))).collect();

    let differs = |node: &&'a Node| {
        let Some(answer) = answers.get(node.platform()) else { return false };
        let own = inventory_of(node);
        evaluation.evaluator.wanted.iter().any(|image| own.and_then(|it| it.id_of(*image)) != answer.id_of(*image))
    };
    let has_asked_since = |node: &Node| {
        let later = children.iter().filter(|child| child.origin.number >= refresh.origin.number);
        later
            .filter(|child| {
                !child.origin.purpose.cleans() && !matches!(child.origin.purpose, Purpose::Look | Purpose::Replicate)
            })
            .any(|child| child.was_for(node))
    };
    complete().filter(differs).filter(|node| !has_asked_since(node)).map(|node| node.name.as_str()).collect()
}
