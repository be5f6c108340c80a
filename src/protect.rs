//! What may not be removed from a node. One source that cannot be read makes the whole answer unknown.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::api::{Duration, ImageJob, ImagePull, Meta, NodeImagePolicy, Outcome, Store, text, whole_seconds};
use crate::image::{Pattern, Reference};
use crate::nodes::Node;
use crate::protocol::{ImageHash, Rule};

/// The most images that one namespace protects through its workloads, and again through its pods on one node.
pub const MAX_IMAGES_PER_NAMESPACE: usize = 1000;
/// The same for all namespaces together. That many take 190 kB of an Order, which must fit a ConfigMap's 1 MiB.
pub const MAX_TENANT_IMAGES: usize = 10_000;

const BOUND_POD: &str = "a pod on this node needs it";

/// The rules that keep images from removal on a node, or why they are not known. Then nothing is removed.
#[derive(Clone, Debug, PartialEq)]
pub enum Protection {
    Known(Vec<Rule>),
    Unknown(String),
}

impl Protection {
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Known(mut rules), Self::Known(more)) => {
                rules.extend(more.into_iter().filter(|rule| !rule.matchers.is_empty()));
                Self::Known(rules)
            }
            (Self::Unknown(cause), _) | (_, Self::Unknown(cause)) => Self::Unknown(cause),
        }
    }
}

impl From<Result<Vec<Rule>, String>> for Protection {
    fn from(source: Result<Vec<Rule>, String>) -> Self {
        source.map_or_else(Self::Unknown, Self::Known)
    }
}

/// Collects the images that tenants need, within limits, so that a namespace which names too many loses only its own
/// protection.
#[derive(Debug)]
pub struct TenantImages {
    by_namespace: BTreeMap<String, Claim>,
    namespace_limit: usize,
}

impl Default for TenantImages {
    fn default() -> Self {
        Self::with_namespace_limit(MAX_IMAGES_PER_NAMESPACE)
    }
}

/// What one namespace asks to have protected.
#[derive(Debug, Default)]
struct Claim {
    /// Each image, with its position in the order of arrival.
    positions: BTreeMap<ImageHash, usize>,
    is_over_limit: bool,
}

impl TenantImages {
    pub fn with_namespace_limit(namespace_limit: usize) -> Self {
        Self { by_namespace: BTreeMap::new(), namespace_limit }
    }

    /// Past a limit, a namespace keeps the images that were added first.
    pub fn add<'a>(&mut self, namespace: &str, images: impl IntoIterator<Item = &'a str>) {
        self.add_hashes(namespace, images.into_iter().map(ImageHash::of_reference));
    }

    pub fn add_hashes(&mut self, namespace: &str, hashes: impl Iterator<Item = ImageHash>) {
        let claim = self.by_namespace.entry(namespace.to_owned()).or_default();
        for hash in hashes {
            if claim.is_over_limit {
                return;
            }
            let position = claim.positions.len();
            if position < self.namespace_limit {
                claim.positions.entry(hash).or_insert(position);
            } else {
                claim.is_over_limit = !claim.positions.contains_key(&hash);
            }
        }
    }

    /// The rule for pods that are bound to a node and have not finished. The runtime cannot know of pending ones.
    pub fn into_bound_pods_rule(self) -> Rule {
        self.into_rule(BOUND_POD, Outcome::InUse)
    }

    /// Logs the namespaces that have lost some of their protection.
    pub fn into_rule(self, reason: &str, outcome: Outcome) -> Rule {
        let (rule, curtailed) = self.into_rule_and_losers(reason, outcome);
        if !curtailed.is_empty() {
            tracing::warn!(
                namespaces = text::some_of(curtailed),
                rule = reason,
                "some images are not protected from removal: the limits are {MAX_IMAGES_PER_NAMESPACE} for a namespace \
                 and {MAX_TENANT_IMAGES} in all"
            );
        }
        rule
    }

    /// Also returns the namespaces that have lost some of their protection.
    pub fn into_rule_and_losers(self, reason: &str, outcome: Outcome) -> (Rule, Vec<String>) {
        let mut all = Vec::new();
        let mut curtailed = BTreeSet::new();
        for (namespace, claim) in &self.by_namespace {
            all.extend(claim.positions.iter().map(|(hash, position)| (*position, namespace, *hash)));
            if claim.is_over_limit {
                curtailed.insert(namespace);
            }
        }
        // Every namespace gets its first image before any gets its second, so only the largest claims are cut.
        all.sort_unstable();
        let mut hashes = BTreeSet::new();
        for (_, namespace, hash) in all {
            if hashes.len() < MAX_TENANT_IMAGES {
                hashes.insert(hash);
            } else if !hashes.contains(&hash) {
                curtailed.insert(namespace);
            }
        }
        (Rule::hashed(reason, outcome, hashes), curtailed.into_iter().cloned().collect())
    }
}

/// What the jobs pull that have run on the node since `remover` was created, or have yet to. A pull that was asked for
/// together with a removal thus keeps its images, whichever of the two gets the node first.
pub fn concurrent_jobs(jobs: &Store<ImageJob>, remover: &Meta, node: &Node) -> Vec<Rule> {
    let (mut rules, mut of_teams) = (Vec::new(), TenantImages::default());
    for job in jobs.values() {
        let Some(spec) = job.spec.as_ref().filter(|spec| !spec.removal.dry_run) else { continue };
        let status = job.status.as_ref();
        let has_overlapped =
            status.and_then(|it| it.completion_time).is_some_and(|end| end > remover.creation_timestamp);
        // A node's labels may change after the job has served it.
        let is_member = || status.and_then(|it| it.progress.as_ref()).is_some_and(|it| it.members.contains(&node.uid));
        let applies = (!job.is_finished() || has_overlapped) && (spec.nodes.matches(node) || is_member());
        let images = spec.pulling.pull.iter();
        match job.request() {
            _ if !applies => {}
            Some(request) => of_teams.add(&request.namespace, images.map(Reference::as_str)),
            None => {
                rules.push(Rule::keep(format!("ImageJob {} pulls it", job.metadata.name), images.map(Pattern::literal)))
            }
        }
    }
    rules.extend(
        Some(of_teams.into_rule("it is being pulled for a team", Outcome::Kept)).filter(|it| !it.matchers.is_empty()),
    );
    rules
}

/// The `completionTime` of a job that ends now. Stored times are whole seconds, so a pull's end is put after the creation
/// of every removal that is running. [`concurrent_jobs`] could not otherwise tell that the two have overlapped.
pub fn completion_time(job: &ImageJob, jobs: &Store<ImageJob>, now: Timestamp) -> Timestamp {
    let pulls = job.spec.as_ref().is_some_and(|spec| !spec.pulling.pull.is_empty());
    let is_removing = |other: &ImageJob| {
        let removes = other.spec.as_ref().is_some_and(|it| !it.remove.is_empty() && !it.removal.dry_run);
        removes && !other.is_finished() && other.metadata.uid != job.metadata.uid
    };
    let removals = jobs.values().filter(|other| pulls && is_removing(other));
    let earliest_ends = removals.map(|removal| Duration::seconds(1).after(removal.metadata.creation_timestamp));
    earliest_ends.fold(whole_seconds(now), Timestamp::max)
}

/// The images of ImagePulls, on every node: pods may land where a pull has not gone.
pub fn image_pulls(pulls: &Store<ImagePull>) -> Rule {
    let mut images = TenantImages::default();
    for pull in pulls.values() {
        let of_spec = pull.spec.images.iter().map(Reference::as_str);
        let of_status = pull.status.images.iter().chain(&pull.status.progress.written_images);
        images.add(&pull.metadata.namespace, of_spec.chain(of_status.map(String::as_str)));
    }
    images.into_rule("an ImagePull asks for it", Outcome::Kept)
}

pub fn policies(policies: &Store<NodeImagePolicy>, node: &Node) -> Vec<Rule> {
    let rule = |policy: &NodeImagePolicy| {
        let patterns = policy.spec.pulling.pull.iter().map(Pattern::literal).chain(policy.spec.keep.iter().cloned());
        Rule::keep(format!("NodeImagePolicy {} protects it", policy.metadata.name), patterns)
    };
    policies.values().filter(|policy| policy.spec.nodes.matches(node)).map(|policy| rule(policy)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, node, store, stored};

    fn covered(rules: &[Rule], name: &str) -> bool {
        rules.iter().any(|rule| rule.covers(&stored(1, &[name])))
    }

    #[test]
    fn one_unknown_source_makes_all_unknown() {
        let (known, unknown) = (Protection::Known(vec![]), Protection::Unknown("why".into()));
        assert_eq!(known.clone().and(unknown.clone()), unknown);
        assert_eq!(unknown.clone().and(known), unknown);
    }

    #[test]
    fn a_pods_image_is_a_literal() {
        let mut images = TenantImages::default();
        images.add("team", ["*", "acme/*", "Not An Image", "acme/app"]);
        let rules = [images.into_bound_pods_rule()];
        assert!(covered(&rules, "docker.io/acme/app:latest"));
        assert!(!covered(&rules, "docker.io/acme/app:1"));
    }

    #[test]
    fn only_real_pulls_to_this_node_that_overlap_the_removal_protect() {
        let jobs = store([
            json!({"metadata": {"name": "new"}, "spec": {"pull": ["new"]}}),
            json!({"metadata": {"name": "done"}, "spec": {"pull": ["done"]}, "status": {"phase": "Completed", "completionTime": at(10)}}),
            json!({"metadata": {"name": "since"}, "spec": {"pull": ["since"]}, "status": {"phase": "Completed", "completionTime": at(11)}}),
            json!({"metadata": {"name": "dry"}, "spec": {"pull": ["dry"], "dryRun": true}}),
            json!({"metadata": {"name": "far"}, "spec": {"pull": ["far"], "nodeNames": ["b"]}}),
        ]);
        let remover = Meta { creation_timestamp: at(10), ..Meta::default() };
        let rules = concurrent_jobs(&jobs, &remover, &node("a", &[]));
        assert_eq!(
            ["new", "done", "since", "dry", "far"].map(|name| covered(&rules, &format!("{name}:latest"))),
            [true, false, true, false, false]
        );
    }

    #[test]
    fn a_pull_ends_after_the_creation_of_each_removal_that_it_has_overlapped() {
        let job = |name: &str, spec, phase: &str, created| {
            let metadata = json!({"name": name, "uid": name, "creationTimestamp": at(created)});
            json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}})
        };
        let (pull, prune) = (json!({"pull": ["app"], "remove": ["old"]}), json!({"remove": ["*"]}));
        for (own, other, phase, created, expected) in [
            (&pull, &prune, "Running", 10, 11),
            // The API server's clock is ahead of the manager's.
            (&pull, &prune, "Running", 14, 15),
            (&pull, &prune, "Running", 9, 10),
            (&pull, &prune, "Completed", 10, 10),
            (&pull, &json!({"remove": ["*"], "dryRun": true}), "Running", 10, 10),
            (&pull, &json!({"pull": ["app"]}), "Running", 10, 10),
            (&prune, &prune, "Running", 10, 10),
        ] {
            let jobs = store([job("own", own, "Running", 10), job("other", other, phase, created)]);
            assert_eq!(completion_time(&jobs["own"], &jobs, at(10)), at(expected), "{own} {other} {phase} {created}");
        }
    }

    #[test]
    fn a_suspended_policy_still_protects_its_own_nodes() {
        let spec = json!({"pull": ["app:1"], "keep": ["base:*"], "suspend": true, "nodeSelector": {"pool": "gpu"}});
        let all = store([json!({"metadata": {"name": "gpu"}, "spec": spec})]);
        let rules = policies(&all, &node("a", &[("pool", "gpu")]));
        assert_eq!(["app:1", "app:2", "base:9"].map(|name| covered(&rules, name)), [true, false, true]);
        assert_eq!(policies(&all, &node("b", &[])), []);
    }
}
