//! ImageJob's spec.

use std::borrow::Cow;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::schema::{at_least_a_second, bounded_list, with_rule};
use super::{Disk, Duration, ImageJobStatus, NodeChoice, Object, Request, Resolved, is_default};
use crate::image::{Pattern, Reference};

/// The most that the chart's `share.copies` can be.
pub const MAX_COPIES: usize = 100;

/// An ImageJob as the caches hold it. [`ImageJobResource`] is the full type.
pub type ImageJob = Object<Option<ImageJobSpec>, Option<ImageJobStatus>>;

impl ImageJob {
    /// Whether all that it does is to take a policy's pins away.
    pub fn only_unpins(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.pinned_by.is_some() && spec.pulling.pull.is_empty())
    }

    /// From when a layer that reaches one of its nodes counts as its own. A dry run brings none.
    pub fn counts_since(&self) -> Option<Timestamp> {
        let since = self.request().and_then(|request| request.since).unwrap_or(self.metadata.creation_timestamp);
        (!self.effective_spec().removal.dry_run).then_some(since)
    }

    /// Its spec. A job that has none is a dry run of removing everything, unless it runs a PodTemplate.
    pub fn effective_spec(&self) -> Cow<'_, ImageJobSpec> {
        self.spec.as_ref().map(Cow::Borrowed).unwrap_or_else(|| {
            let removal = RemovalOptions { dry_run: true, ..RemovalOptions::as_in_eraser() };
            Cow::Owned(ImageJobSpec { remove: vec![Pattern::EVERYTHING], removal, ..ImageJobSpec::default() })
        })
    }

    /// Who asked for it, if it pulls for a team.
    pub fn request(&self) -> Option<&Request> {
        self.spec.as_ref()?.requested_by.as_deref()
    }

    pub fn is_finished(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.phase != super::Phase::Running)
    }
}

/// The work. Only `parallelism`, `nodeTimeout`, `retries`, `successPercent` and `ttlSecondsAfterFinished` can be
/// changed later. With no spec, the job runs the PodTemplate of its own name in Stowage's namespace, or else reports
/// what `remove: ["*"]` would remove.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "eraser.sh", version = "v1", kind = "ImageJob", root = "ImageJobResource")]
#[kube(status = "ImageJobStatus", category = "stowage", schema = "disabled", derive = "PartialEq")]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Nodes", type_ = "string", json_path = ".status.summary.nodes"))]
#[kube(printcolumn(name = "Failed", type_ = "integer", json_path = ".status.failed"))]
#[kube(printcolumn(name = "Skipped", type_ = "integer", json_path = ".status.skipped"))]
#[kube(printcolumn(name = "Pulled", type_ = "string", json_path = ".status.summary.pulled"))]
#[kube(printcolumn(name = "Freed", type_ = "string", json_path = ".status.summary.freed"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Pulling", type_ = "string", json_path = ".status.summary.pulling", priority = 1))]
#[kube(printcolumn(name = "From peers", type_ = "string", json_path = ".status.summary.fromPeers", priority = 1))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Progressing")].message"#,
    priority = 1
))]
#[serde(rename_all = "camelCase")]
#[schemars(transform = job_rules)]
pub struct ImageJobSpec {
    #[serde(flatten)]
    pub nodes: NodeChoice,
    #[serde(flatten)]
    pub pulling: Pulling,
    /// Set by Stowage: the NodeImagePolicy that pins the images in `pull` on these nodes, and no others. With no
    /// `pull`, the job takes that policy's pins away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253), regex(pattern = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub pinned_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested_by: Option<Box<Request>>,
    /// Set by Stowage: the digests that the registry has last given to the policy that made this job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = Resolved::MAX))]
    pub resolved: Vec<Resolved>,
    /// Set by Stowage: the nodes that keep the compressed layers of the images in `pull`, for nodes that come later.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_COPIES), inner(length(max = 253)))]
    pub keep_layers_on: Vec<String>,
    /// Set by Stowage for a policy's clean of full disks. The images of ImagePulls may then go. So may those that
    /// `keepReferenced` spares: after all others, and only if that brings the disk down to this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100))]
    pub full_disk_percent: Option<u32>,
    /// Patterns of images to remove; `*` alone is every unused image. Images that are in use or protected stay. One
    /// that came from no registry goes only if a pattern spells out its repository.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = bounded_list)]
    pub remove: Vec<Pattern>,
    /// Patterns of images that this job must not remove.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = bounded_list)]
    pub keep: Vec<Pattern>,
    #[serde(flatten)]
    pub removal: RemovalOptions,
    #[serde(flatten)]
    pub pace: Pace,
    /// How often to try a node again after a fault that may pass.
    #[serde(default = "default_retries")]
    #[schemars(range(max = 20))]
    pub retries: u32,
    /// The share of the nodes, skipped ones aside, that must succeed for the job to complete.
    #[serde(default = "hundred")]
    #[schemars(range(max = 100))]
    pub success_percent: u32,
    /// Delete the job this long after it has finished. Without it, the job stays.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 2147483647))]
    pub ttl_seconds_after_finished: Option<u32>,
}

impl Default for ImageJobSpec {
    fn default() -> Self {
        Self {
            nodes: NodeChoice::default(),
            pulling: Pulling::default(),
            pinned_by: None,
            requested_by: None,
            resolved: Vec::new(),
            keep_layers_on: Vec::new(),
            full_disk_percent: None,
            remove: Vec::new(),
            keep: Vec::new(),
            removal: RemovalOptions::default(),
            pace: Pace::default(),
            retries: default_retries(),
            success_percent: hundred(),
            ttl_seconds_after_finished: None,
        }
    }
}

impl ImageJobSpec {
    /// The digest whose layers the job's nodes may be given for a name. A team's job knows only what the registry has
    /// confirmed to its namespace, whatever digest the name holds.
    pub fn trusted_digest<'a>(&'a self, status: &'a ImageJobStatus, image: &'a Reference) -> Option<&'a str> {
        let own = || Resolved::digest_of(&self.resolved, image).or(image.name().digest);
        Resolved::digest_of(&status.resolved, image).or_else(|| own().filter(|_| self.requested_by.is_none()))
    }

    /// Whether it spares any image because a workload names it.
    pub fn keeps_referenced(&self) -> bool {
        let by_default = || self.removal.scan.is_none() && self.remove.iter().any(Pattern::has_wildcard);
        !self.remove.is_empty() && self.removal.keep_referenced.unwrap_or_else(by_default)
    }

    /// Whether its removal depends on the images that workloads name.
    pub fn reads_workloads(&self) -> bool {
        self.keeps_referenced() || self.full_disk_percent.is_some()
    }
}

const MUTABLE: [&str; 5] = ["parallelism", "nodeTimeout", "retries", "successPercent", "ttlSecondsAfterFinished"];

/// Fixes every field that is not listed as mutable, so a new field is fixed unless someone decides otherwise.
fn job_rules(schema: &mut Schema) {
    with_rule(
        schema,
        "has(self.pull) && size(self.pull) > 0 || has(self.remove) && size(self.remove) > 0 || has(self.pinnedBy)",
        "a spec needs at least one entry in pull or remove",
    );
    with_rule(
        schema,
        "!has(self.requestedBy) || self.pullMethod == 'Kubelet' && !has(self.imagePullSecrets) && !has(self.remove)",
        "a job with requestedBy only pulls, with pullMethod Kubelet and no imagePullSecrets of Stowage's",
    );
    let properties = schema.get("properties").and_then(|properties| properties.as_object());
    let fields: Vec<_> = properties.into_iter().flat_map(|properties| properties.keys().cloned()).collect();
    for field in fields.iter().filter(|field| !MUTABLE.contains(&field.as_str())) {
        let rule = format!(
            "has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"
        );
        with_rule(schema, &rule, &format!("{field} cannot be changed: create a new ImageJob"));
    }
}

/// The fields that say what to pull and how, which a job and a policy share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Pulling {
    /// Images to have on each node.
    #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "Reference::serialize_all_as_written")]
    #[schemars(transform = bounded_list)]
    pub pull: Vec<Reference>,
    /// Whether to ask the registry about an image that a node has. As for a pod, the default is `Always` for the tag
    /// `latest` and `IfNotPresent` for any other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<PullPolicy>,
    /// Registry credentials: Secrets in Stowage's namespace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = bounded_list)]
    pub image_pull_secrets: Vec<SecretName>,
    /// Who pulls. `Runtime` asks the container runtime, several images at once. `Kubelet` uses a pod, and so has the
    /// node's cloud credentials. `Auto` tries the runtime, then the kubelet for what the registry did not give. From
    /// Kubernetes 1.33, `Auto` gives Secrets to the kubelet alone, and `Runtime` opens a private image to every pod.
    #[serde(default)]
    pub pull_method: PullMethod,
    /// How full a pull may make a node's image disk. A pull that would pass it fails with `DiskFull`. 100 turns this
    /// off. The default is the chart's value of the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100))]
    pub max_disk_percent: Option<u32>,
    /// Whether the nodes take large layers from each other, so that the registry serves each about once. The default
    /// is the chart's `share.enabled`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<bool>,
    /// What a node does if the registry cannot be reached, or answers 5xx, 429 or 404. The default is `Fail`. With
    /// `CopyFromNodes` it takes the whole image from a node that has its layers. That skips the registry's word, the
    /// runtime's image verifiers and the kubelet's check of credentials.
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_registry_fails: IfRegistryFails,
}

/// What a node does when the registry does not give it an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum IfRegistryFails {
    #[default]
    Fail,
    CopyFromNodes,
}

/// `maxDiskPercent`: a level of the image filesystem that a pull does not cross.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskLimit(u32);

impl DiskLimit {
    /// `None` at 100, which turns the guard off.
    pub const fn new(percent: u32) -> Option<Self> {
        if percent < 100 { Some(Self(percent)) } else { None }
    }

    pub fn percent(self) -> u32 {
        self.0
    }

    /// The bytes that can be written before the level is reached.
    pub fn room(self, disk: &Disk) -> u64 {
        let level = u128::from(disk.capacity_bytes) * u128::from(self.percent()) / 100;
        u64::try_from(level).unwrap_or(u64::MAX).saturating_sub(disk.used_bytes)
    }
}

impl Pulling {
    pub fn copies_from_nodes(&self) -> bool {
        self.if_registry_fails == IfRegistryFails::CopyFromNodes
    }

    pub fn always_asks(&self, image: &Reference) -> bool {
        self.image_pull_policy.map_or(image.is_latest(), |policy| policy == PullPolicy::Always)
    }
}

/// Whether the registry is asked about an image that a node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    IfNotPresent,
    Always,
}

/// Who pulls: the worker through the runtime, the kubelet, or each in turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PullMethod {
    #[default]
    Auto,
    Runtime,
    Kubelet,
}

/// A reference to a pull secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct SecretName {
    /// The name of a Secret of type `kubernetes.io/dockerconfigjson` or `kubernetes.io/dockercfg`.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub name: String,
}

/// The fields that spare images which `remove` matches. A job and a policy's `clean` share them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct RemovalOptions {
    /// Report what would be done, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Spare an image that Stowage first saw on the node, or saw in use there, more recently than this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unused_for: Option<Duration>,
    /// Spare the images that Deployments, StatefulSets, DaemonSets, CronJobs, unfinished Jobs and Kueue Workloads
    /// name, and those of each owner's two newest ReplicaSets or ControllerRevisions. If it is not set, they are spared
    /// from every pattern that has a wildcard, unless there is a `scan`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep_referenced: Option<bool>,
    /// Spare this many of the newest images of each repository.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(max = 10000))]
    pub keep_newest: u32,
    /// Remove the longest unused images first, and stop once the image disk is no fuller than this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100))]
    pub target_disk_percent: Option<u32>,
    /// Remove only what a vulnerability scanner condemns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scan: Option<Scan>,
}

impl RemovalOptions {
    /// Eraser's resources remove an unused image whatever workloads name.
    pub fn as_in_eraser() -> Self {
        Self { keep_referenced: Some(false), ..Self::default() }
    }
}

/// How many nodes a job works on at once, and for how long.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Pace {
    /// How many nodes to work on at once. 0 starts no further node.
    #[serde(default = "hundred")]
    #[schemars(range(max = 100000))]
    pub parallelism: u32,
    /// How long one attempt on one node may take, including the wait for its pod to start.
    #[serde(default = "default_node_timeout")]
    #[schemars(transform = at_least_a_second)]
    pub node_timeout: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { parallelism: hundred(), node_timeout: default_node_timeout() }
    }
}

/// Which scanner judges the images, and which findings condemn one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Scan {
    /// `Trivy` scans each distinct image once for the whole job. `Custom` runs the scanner image of the Eraser
    /// configuration on each node, and leaves the other fields here to that scanner's own configuration.
    pub scanner: Scanner,
    /// A vulnerability of one of these severities condemns an image.
    #[schemars(length(min = 1, max = 5))]
    pub severities: Vec<Severity>,
    /// Overlook vulnerabilities that have no fix yet.
    pub ignore_unfixed: bool,
    /// Also condemn an image whose operating system is past its end of life.
    pub end_of_life: bool,
    /// What to do with one image that a working scanner cannot read. A scanner that cannot run removes nothing.
    pub on_unscannable: OnUnscannable,
}

impl Default for Scan {
    fn default() -> Self {
        Self {
            scanner: Scanner::Trivy,
            severities: vec![Severity::Critical, Severity::High],
            ignore_unfixed: false,
            end_of_life: false,
            on_unscannable: OnUnscannable::Keep,
        }
    }
}

/// A kind of vulnerability scanner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Scanner {
    Trivy,
    Custom,
}

/// How grave a vulnerability is, in Trivy's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[schemars(description = "")]
pub enum Severity {
    Critical,
    High,
    Medium,
    Low,
    Unknown,
}

/// What becomes of an image that the scanner cannot read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnUnscannable {
    Keep,
    Remove,
}

fn hundred() -> u32 {
    100
}

fn default_retries() -> u32 {
    2
}

pub(super) fn default_node_timeout() -> Duration {
    Duration::seconds(30 * 60)
}
