//! A node, cut down to what planners read.

use jiff::Timestamp;
use serde::Deserialize;

use super::Resources;
use crate::api::{Labels, Meta, NodeImagePolicy, Object, Reason, Toleration};
use crate::image::Fingerprint;

const SOCKET_ANNOTATION: &str = "stowage.dev/runtime-socket";
const ROOT_ANNOTATION: &str = "stowage.dev/containerd-root";
/// Where containerd keeps its data by default.
pub const CONTAINERD_ROOT: &str = "/var/lib/containerd";

/// The default of the kubelet's `nodeStatusMaxImages`.
const MOST_LISTED_IMAGES: usize = 50;

/// A Node as the cache holds it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, Status>")]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub created: Timestamp,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    pub ready: bool,
    /// When `ready` last changed.
    pub ready_changed: Timestamp,
    pub disk_pressure: bool,
    /// When `disk_pressure` last changed.
    pub pressure_changed: Timestamp,
    pub linux: bool,
    /// Whether its kubelet is of 1.33 or later. Such a kubelet may check each pod's credentials for the images that it
    /// has pulled itself, and no API says whether it does.
    pub may_check_credentials: bool,
    pub allocatable: Resources,
    /// The size of the smallest image in `images`, if the kubelet has cut that list short.
    pub smallest_listed_bytes: u64,
    /// A hint: the kubelet lists only the largest images, and lags by half a minute.
    pub images: Box<[Fingerprint]>,
    /// The size of each of `images`, in MiB.
    pub image_mebibytes: Box<[u16]>,
    pub annotated_socket: Option<String>,
    /// Where this node's distribution usually puts the runtime's socket.
    #[serde(skip)]
    pub usual_socket: &'static str,
    pub annotated_root: Option<Box<str>>,
    /// Where its distribution usually has containerd keep its data. `None` for another runtime.
    #[serde(skip)]
    pub usual_root: Option<&'static str>,
}

impl Node {
    /// Whether a pod that is bound to this name was made for this node, and not for an earlier one that it replaced.
    pub fn has_run(&self, pod: &Meta) -> bool {
        pod.creation_timestamp >= self.created
    }

    /// Whether it has changed in anything that decides which pods can go to it.
    pub fn is_scheduled_unlike(&self, other: &Self) -> bool {
        (&self.uid, &self.labels, &self.taints, &self.allocatable, self.cordoned, self.ready)
            != (&other.uid, &other.labels, &other.taints, &other.allocatable, other.cordoned, other.ready)
    }

    /// The keys of its taints that are Stowage's to lift: those that any policy names, and those that bear its name.
    pub fn startup_taints<'p>(&self, policies: impl Iterator<Item = &'p NodeImagePolicy>) -> Vec<&str> {
        let named: Vec<_> = policies.filter_map(|policy| policy.spec.startup_taint.as_deref()).collect();
        let is_ours = |key: &&str| named.contains(key) || key.starts_with("stowage.dev/") || key.ends_with("/stowage");
        self.taints.iter().map(|taint| taint.key.as_str()).filter(is_ours).collect()
    }

    /// When the policy gives up waiting for its images, and lets its startup taint go.
    pub fn startup_deadline(&self, policy: &NodeImagePolicy) -> Timestamp {
        policy.spec.startup_timeout.after(self.ready_changed.max(policy.metadata.creation_timestamp))
    }

    /// Nodes of one platform get the same image for a name.
    pub fn platform(&self) -> &str {
        self.labels.get("kubernetes.io/arch").unwrap_or_default()
    }

    /// Without those that are wholly reserved for the system.
    pub fn cores(&self) -> usize {
        self.allocatable.get("cpu").map_or(0, |thousandths| thousandths.0.div_ceil(1000) as usize)
    }

    pub fn zone(&self) -> &str {
        self.labels.get("topology.kubernetes.io/zone").unwrap_or_default()
    }

    /// The size of an image that its status lists, rounded down.
    pub fn listed_bytes(&self, image: Fingerprint) -> Option<u64> {
        let position = self.images.iter().position(|listed| *listed == image)?;
        Some(self.image_mebibytes.get(position).map_or(0, |mebibytes| u64::from(*mebibytes) << 20))
    }

    /// Why no pod of ours can work here, if none can.
    pub fn skip_reason(&self) -> Option<(Reason, &'static str)> {
        let is_virtual = self.labels.get("type") == Some("virtual-kubelet")
            || self.labels.get("eks.amazonaws.com/compute-type") == Some("fargate")
            || self.taints.iter().any(|taint| taint.key == "virtual-kubelet.io/provider");
        match self {
            Self { linux: false, .. } => Some((Reason::NotLinux, "the node does not run Linux")),
            _ if is_virtual => Some((Reason::VirtualNode, "the node is virtual, and has no image store of its own")),
            Self { ready: false, .. } => Some((Reason::NodeNotReady, "the node is not Ready")),
            _ => None,
        }
    }
}

/// A taint of a node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Taint {
    pub fn repels(&self, tolerations: &[Toleration]) -> bool {
        let tolerates = |toleration: &Toleration| {
            (toleration.effect.is_empty() || toleration.effect == self.effect)
                && (toleration.key.is_empty() || toleration.key == self.key)
                && (toleration.operator == "Exists" || toleration.value == self.value)
        };
        self.effect != "PreferNoSchedule" && !tolerations.iter().any(tolerates)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    allocatable: Resources,
    conditions: Vec<NodeCondition>,
    images: Vec<Image>,
    node_info: Info,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeCondition {
    r#type: String,
    status: String,
    last_transition_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Image {
    names: Option<Vec<String>>,
    size_bytes: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Info {
    container_runtime_version: String,
    kubelet_version: String,
    operating_system: String,
}

impl From<Object<Spec, Status>> for Node {
    fn from(Object { metadata, spec, status }: Object<Spec, Status>) -> Self {
        let condition = |kind| status.conditions.iter().find(|condition| condition.r#type == kind);
        let holds = |kind| condition(kind).is_some_and(|condition| condition.status == "True");
        let names =
            || status.images.iter().flat_map(|image| image.names.iter().flatten().map(move |name| (name, image)));
        let smallest = status.images.iter().map(|image| image.size_bytes).min();
        let system = metadata.labels.get("kubernetes.io/os").unwrap_or(&status.node_info.operating_system);
        let (usual_socket, usual_root) = usual_paths(&status.node_info, &metadata.labels);
        Self {
            ready: holds("Ready"),
            ready_changed: condition("Ready")
                .and_then(|ready| ready.last_transition_time)
                .unwrap_or(metadata.creation_timestamp),
            disk_pressure: holds("DiskPressure"),
            pressure_changed: condition("DiskPressure").and_then(|it| it.last_transition_time).unwrap_or_default(),
            linux: matches!(system, "linux" | "") && status.node_info.operating_system != "windows",
            may_check_credentials: minor_version(&status.node_info.kubelet_version).is_some_and(|minor| minor >= 33),
            smallest_listed_bytes: smallest.filter(|_| status.images.len() >= MOST_LISTED_IMAGES).unwrap_or(0),
            images: names().map(|(name, _)| Fingerprint::of(name)).collect(),
            image_mebibytes: names().map(|(_, it)| u16::try_from(it.size_bytes >> 20).unwrap_or(u16::MAX)).collect(),
            annotated_socket: metadata.annotations.get(SOCKET_ANNOTATION).map(str::to_owned),
            usual_socket,
            annotated_root: metadata.annotations.get(ROOT_ANNOTATION).map(Box::from),
            usual_root,
            name: metadata.name,
            uid: metadata.uid,
            created: metadata.creation_timestamp,
            labels: metadata.labels,
            taints: spec.taints,
            cordoned: spec.unschedulable,
            allocatable: status.allocatable,
        }
    }
}

/// Of a version such as `v1.33.4-eks-99d6cc0`.
fn minor_version(version: &str) -> Option<u32> {
    version.strip_prefix("v1.")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The runtime's socket, and containerd's root folder.
fn usual_paths(info: &Info, labels: &Labels) -> (&'static str, Option<&'static str>) {
    let (runtime, kubelet) = (&info.container_runtime_version, &info.kubelet_version);
    if runtime.starts_with("cri-o") {
        ("/run/crio/crio.sock", None)
    } else if runtime.starts_with("docker") {
        ("/run/cri-dockerd.sock", None)
    } else if runtime.contains("k3s") || kubelet.contains("+k3s") || kubelet.contains("+rke2") {
        let is_rke2 = kubelet.contains("+rke2");
        let root =
            if is_rke2 { "/var/lib/rancher/rke2/agent/containerd" } else { "/var/lib/rancher/k3s/agent/containerd" };
        ("/run/k3s/containerd/containerd.sock", Some(root))
    } else if kubelet.contains("+k0s") {
        ("/run/k0s/containerd.sock", Some("/var/lib/k0s/containerd"))
    } else if labels.get("microk8s.io/cluster").is_some() {
        ("/var/snap/microk8s/common/run/containerd.sock", Some("/var/snap/microk8s/common/var/lib/containerd"))
    } else {
        ("/run/containerd/containerd.sock", runtime.starts_with("containerd").then_some(CONTAINERD_ROOT))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{from_json, node};

    #[test]
    fn finds_each_distributions_socket() {
        for (runtime, kubelet, labels, socket) in [
            ("containerd://2.0.4", "v1.34.1", json!({}), "/run/containerd/containerd.sock"),
            ("containerd://2.0.4-k3s2", "v1.34.1+k3s1", json!({}), "/run/k3s/containerd/containerd.sock"),
            ("containerd://2.0.4", "v1.34.1+rke2r1", json!({}), "/run/k3s/containerd/containerd.sock"),
            ("containerd://1.7.2", "v1.34.1+k0s", json!({}), "/run/k0s/containerd.sock"),
            ("cri-o://1.34.0", "v1.34.1+k3s1", json!({}), "/run/crio/crio.sock"),
            (
                "containerd://1.7.2",
                "v1.34.1",
                json!({"microk8s.io/cluster": "true"}),
                "/var/snap/microk8s/common/run/containerd.sock",
            ),
        ] {
            let info = json!({"containerRuntimeVersion": runtime, "kubeletVersion": kubelet});
            let node: Node = from_json(json!({"metadata": {"labels": labels}, "status": {"nodeInfo": info}}));
            assert_eq!(node.usual_socket, socket);
        }
    }

    #[test]
    fn says_why_a_node_is_unfit() {
        let reason = |node: Node| node.skip_reason().map(|skip_reason| skip_reason.0);
        assert_eq!(reason(Node { cordoned: true, ..node("a", &[]) }), None);
        assert_eq!(reason(Node { ready: false, ..node("a", &[]) }), Some(Reason::NodeNotReady));
        assert_eq!(reason(node("a", &[("type", "virtual-kubelet")])), Some(Reason::VirtualNode));
        assert_eq!(reason(node("a", &[("kubernetes.io/os", "windows")])), Some(Reason::NotLinux));
    }

    #[test]
    fn taints_repel_as_for_the_scheduler() {
        let taint: Taint = from_json(json!({"key": "gpu", "value": "a", "effect": "NoSchedule"}));
        for (toleration, repels) in [
            (json!({"operator": "Exists"}), false),
            (json!({"key": "gpu", "value": "a"}), false),
            (json!({"key": "gpu", "value": "b"}), true),
            (json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}), true),
        ] {
            assert_eq!(taint.repels(&[from_json(toleration)]), repels);
        }
    }
}
