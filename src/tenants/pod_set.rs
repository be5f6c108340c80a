//! A pod template, cut down to its images and to where its pods can go.

use k8s_openapi::api::core::v1::ResourceRequirements;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::lenient::at_most;
use crate::api::{Labels, Requirement, Term, Toleration};
use crate::nodes::Resources;
use crate::pods::ROLE_LABEL;

pub const MAX_CONTAINERS: usize = 2000;
pub const MAX_TOLERATIONS: usize = 500;
pub const MAX_SECRETS: usize = 500;
pub const MAX_NODE_CONSTRAINTS: usize = 200;
const MAX_VOLUMES: usize = 2000;

/// A group of a workload's pods that share a template.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Encoded")]
pub struct PodSet {
    pub name: Box<str>,
    pub count: u32,
    /// The fewest pods that partial admission may leave it with.
    pub min_count: u32,
    pub opted_out: bool,
    pub members: Box<[Member]>,
    pub access: Access,
    pub node_name: Box<str>,
    pub selector: Labels,
    pub terms: Box<[Term]>,
    pub tolerations: Box<[Toleration]>,
    pub priority_class: Option<Box<str>>,
    pub runtime_class: Option<Box<str>>,
    pub pod_resources: Option<Requirements>,
    /// Whether its pods get devices through resource claims.
    pub has_claims: bool,
    /// What about its placement a placeholder cannot copy.
    #[serde(skip)]
    pub uncopyable: Option<&'static str>,
}

/// What decides which images a pod may pull.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Access {
    pub account: Box<str>,
    pub secrets: Box<[String]>,
}

/// A container or an image volume.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// As the tenant wrote it, so perhaps malformed.
    pub image: Box<str>,
    /// `imagePullPolicy: Never`: the image gets to the node some other way.
    pub preloaded: bool,
    pub stage: Stage,
    pub resources: Requirements,
}

/// When a container of a pod runs, which decides how its requests add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Init,
    /// With the pod's main containers: one of those, a sidecar or a volume.
    Main,
}

/// The resource requests and limits of a container or a pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requirements {
    pub requests: Resources,
    pub limits: Resources,
}

impl From<&Requirements> for ResourceRequirements {
    fn from(Requirements { requests, limits }: &Requirements) -> Self {
        Self { requests: Some(requests.to_map()), limits: Some(limits.to_map()), claims: None }
    }
}

impl Requirements {
    /// A limit with no request is a request.
    pub fn asked(&self) -> Resources {
        self.requests.merge(&self.limits, |request, _| request)
    }
}

impl PodSet {
    /// What the scheduler must find room for.
    pub fn requests(&self) -> Resources {
        let of = |stage| {
            self.members.iter().filter(move |member| member.stage == stage).map(|member| member.resources.asked())
        };
        let running = of(Stage::Main).fold(Resources::default(), |sum, each| sum.merge(&each, u64::saturating_add));
        let most = of(Stage::Init).fold(running, |most, each| most.merge(&each, u64::max));
        self.pod_resources.iter().fold(most, |most, pod| most.merge(&pod.requests, |_, pod| pod))
    }

    /// Roughly how many bytes it takes in memory.
    pub fn footprint(&self) -> usize {
        pod_set_bytes(self)
    }

    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.members.iter().filter(|member| !member.preloaded).map(|member| &*member.image)
    }
}

pub fn requirements(pod_set: &PodSet) -> impl Iterator<Item = &Requirement> {
    pod_set.terms.iter().flat_map(|term| term.match_expressions.iter().chain(&term.match_fields))
}

pub fn resources(pod_set: &PodSet) -> impl Iterator<Item = &Requirements> {
    pod_set.members.iter().map(|member| &member.resources).chain(&pod_set.pod_resources)
}

pub fn strings_bytes(strings: &[String]) -> usize {
    size_of_val(strings) + strings.iter().map(String::len).sum::<usize>()
}

pub fn tolerations_bytes(tolerations: &[Toleration]) -> usize {
    let text = |it: &Toleration| it.key.len() + it.operator.len() + it.value.len() + it.effect.len();
    size_of_val(tolerations) + tolerations.iter().map(text).sum::<usize>()
}

fn pod_set_bytes(set: &PodSet) -> usize {
    let names = [&set.name, &set.node_name, &set.access.account].into_iter();
    let names =
        names.chain(&set.priority_class).chain(&set.runtime_class).chain(set.members.iter().map(|it| &it.image));
    let requirement_bytes = |it: &Requirement| size_of::<Requirement>() + it.key.len() + strings_bytes(&it.values);
    size_of::<PodSet>()
        + size_of_val(&*set.members)
        + size_of::<Term>() * set.terms.len()
        + names.map(|name| name.len()).sum::<usize>()
        + resources(set).map(|it| it.requests.heap_bytes() + it.limits.heap_bytes()).sum::<usize>()
        + requirements(set).map(requirement_bytes).sum::<usize>()
        + strings_bytes(&set.access.secrets)
        + tolerations_bytes(&set.tolerations)
        + set.selector.heap_bytes()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Encoded {
    #[serde(default)]
    name: Box<str>,
    #[serde(default = "one")]
    count: u32,
    min_count: Option<u32>,
    #[serde(default)]
    template: Template,
}

fn one() -> u32 {
    1
}

/// A `PodTemplateSpec`, as far as it is read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Template {
    metadata: TemplateMeta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMeta {
    labels: Labels,
    annotations: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(deserialize_with = "at_most::<MAX_CONTAINERS, _, _>")]
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "at_most::<MAX_CONTAINERS, _, _>")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "at_most::<MAX_VOLUMES, _, _>")]
    volumes: Vec<Volume>,
    service_account_name: Option<Box<str>>,
    service_account: Box<str>,
    #[serde(deserialize_with = "at_most::<MAX_SECRETS, _, _>")]
    image_pull_secrets: Vec<SecretName>,
    node_name: Box<str>,
    node_selector: Labels,
    affinity: Affinity,
    #[serde(deserialize_with = "at_most::<MAX_TOLERATIONS, _, _>")]
    tolerations: Vec<Toleration>,
    priority_class_name: Option<Box<str>>,
    runtime_class_name: Option<Box<str>>,
    resources: Option<Requirements>,
    scheduler_name: String,
    topology_spread_constraints: Vec<IgnoredAny>,
    resource_claims: Vec<IgnoredAny>,
    host_network: bool,
}

#[derive(Deserialize)]
struct SecretName {
    name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    #[serde(alias = "reference")]
    image: Box<str>,
    #[serde(alias = "pullPolicy")]
    image_pull_policy: String,
    restart_policy: String,
    resources: Requirements,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    host_port: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    image: Option<Container>,
    persistent_volume_claim: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
    pod_affinity: Option<IgnoredAny>,
    pod_anti_affinity: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeAffinity {
    required_during_scheduling_ignored_during_execution: Required,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Required {
    #[serde(deserialize_with = "at_most::<MAX_NODE_CONSTRAINTS, _, _>")]
    node_selector_terms: Vec<Term>,
}

impl Spec {
    fn uncopyable(&self) -> Option<&'static str> {
        let mut ports = self.containers.iter().flat_map(|container| &container.ports);
        let obstacles = [
            (
                !matches!(self.scheduler_name.as_str(), "" | "default-scheduler"),
                "its pods have a scheduler of their own",
            ),
            (!self.node_name.is_empty(), "its pods name their node"),
            (
                self.affinity.pod_affinity.is_some() || self.affinity.pod_anti_affinity.is_some(),
                "its pods have pod affinity",
            ),
            (!self.topology_spread_constraints.is_empty(), "its pods have spread constraints"),
            (
                self.volumes.iter().any(|it| it.persistent_volume_claim.is_some() || it.ephemeral.is_some()),
                "its pods claim volumes",
            ),
            (!self.resource_claims.is_empty(), "its pods have resource claims"),
            (ports.any(|port| self.host_network || port.host_port > 0), "its pods use host ports"),
        ];
        obstacles.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle))
    }
}

impl Template {
    pub(super) fn labels(&self) -> &Labels {
        &self.metadata.labels
    }

    /// Kueue's webhooks mark the templates of the Deployments and StatefulSets that it manages.
    pub fn is_suspended_by_kueue(&self) -> bool {
        self.metadata.annotations.get("kueue.x-k8s.io/pod-suspending-parent").is_some()
    }
}

impl From<Template> for PodSet {
    fn from(template: Template) -> Self {
        Encoded { name: Box::default(), count: 1, min_count: None, template }.into()
    }
}

impl From<Encoded> for PodSet {
    fn from(Encoded { name, count, min_count, template: Template { metadata, spec } }: Encoded) -> Self {
        let in_gang = metadata
            .labels
            .iter()
            .chain(metadata.annotations.iter())
            .any(|(key, _)| matches!(key, "scheduling.x-k8s.io/pod-group" | "scheduling.k8s.io/group-name"));
        let uncopyable = spec.uncopyable().or(in_gang.then_some("its pods have a gang scheduler"));
        let member = |stage, container: Container| Member {
            image: container.image,
            preloaded: container.image_pull_policy == "Never",
            stage: if container.restart_policy == "Always" { Stage::Main } else { stage },
            resources: container.resources,
        };
        let main = spec.containers.into_iter().chain(spec.volumes.into_iter().filter_map(|volume| volume.image));
        let members = main
            .map(|it| member(Stage::Main, it))
            .chain(spec.init_containers.into_iter().map(|it| member(Stage::Init, it)));
        let secrets: std::collections::BTreeSet<_> =
            spec.image_pull_secrets.into_iter().filter_map(|secret| secret.name).collect();
        Self {
            name,
            count,
            min_count: min_count.unwrap_or(count),
            // A pod of our own that Kueue has queued must not get helpers in turn.
            opted_out: metadata.annotations.get("stowage.dev/warm") == Some("false")
                || metadata.labels.get(ROLE_LABEL).is_some(),
            // A template may leave an image for a webhook to fill in.
            members: members.filter(|member| !member.image.is_empty()).collect(),
            access: Access {
                account: spec.service_account_name.unwrap_or(spec.service_account),
                secrets: secrets.into_iter().filter(|name| !name.is_empty()).collect(),
            },
            node_name: spec.node_name,
            selector: spec.node_selector,
            terms: spec
                .affinity
                .node_affinity
                .required_during_scheduling_ignored_during_execution
                .node_selector_terms
                .into(),
            tolerations: spec.tolerations.into(),
            priority_class: spec.priority_class_name,
            runtime_class: spec.runtime_class_name,
            pod_resources: spec.resources,
            has_claims: !spec.resource_claims.is_empty(),
            uncopyable,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn finds_every_image_and_adds_up_requests() {
        let asks = |image, cpu| json!({"image": image, "resources": {"requests": {"cpu": cpu}}});
        let pod_set: PodSet = from_json(json!({"template": {"spec": {
            "initContainers": [asks("init", "3"), {"image": "sidecar", "restartPolicy": "Always", "resources": {"limits": {"gpu": 1}}}],
            "containers": [asks("a", "1"), asks("b", "500m"), {"image": "local", "imagePullPolicy": "Never"}],
            "volumes": [{"name": "weights", "image": {"reference": "model"}}, {"name": "scratch", "emptyDir": {}}],
        }}}));
        assert_eq!(pod_set.images().collect::<Vec<_>>(), ["a", "b", "model", "init", "sidecar"]);
        assert_eq!(json!(pod_set.requests()), json!({"cpu": "3", "gpu": "1"}));
        assert_eq!(pod_set.uncopyable, None);
    }
}
