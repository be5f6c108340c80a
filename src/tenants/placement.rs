//! Which nodes a pod could be scheduled to, given what admission adds to it. Pure.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{Access, Admission, PodSet};
use crate::api::{ControllerReference, HelperSpec, Labels, Owner, Reason, Store, Term, Toleration};
use crate::nodes::{Node, Quantity, Resources, Taint, has_labels, meets_a_term};

/// Kubernetes itself sets and lifts the taints with this prefix, as a node's conditions change.
const CONDITION_TAINTS: &str = "node.kubernetes.io/";
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

/// A RuntimeClass, cut down to what it adds to the pods that name it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct RuntimeClass {
    scheduling: Scheduling,
    overhead: Overhead,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scheduling {
    node_selector: Labels,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Overhead {
    pod_fixed: Resources,
}

/// All that rules nodes out for a pod, as the scheduler would see it.
#[derive(Clone, Debug)]
pub struct PodPlacement<'a> {
    pub selector: Vec<(&'a str, &'a str)>,
    pub tolerations: Vec<Toleration>,
    /// See [`extended_resource_tolerations`].
    assumed_tolerations: Vec<Toleration>,
    terms: &'a [Term],
    node_name: &'a str,
    pub requests: Resources,
    pub runtime_class: Option<&'a str>,
}

impl<'a> PodPlacement<'a> {
    pub fn of(pod_set: &'a PodSet, runtime_classes: &'a Store<RuntimeClass>) -> Self {
        let mut placement = Self {
            selector: pod_set.selector.iter().collect(),
            tolerations: pod_set.tolerations.to_vec(),
            assumed_tolerations: extended_resource_tolerations(pod_set),
            terms: &pod_set.terms,
            node_name: &pod_set.node_name,
            requests: pod_set.requests(),
            runtime_class: pod_set.runtime_class.as_deref(),
        };
        if let Some(class) = pod_set.runtime_class.as_deref().and_then(|name| runtime_classes.get(name)) {
            placement.selector.extend(class.scheduling.node_selector.iter());
            placement.tolerations.extend(class.scheduling.tolerations.iter().cloned());
            placement.requests = placement.requests.merge(&class.overhead.pod_fixed, u64::saturating_add);
        }
        placement
    }

    pub fn add_admission(&mut self, admission: &'a Admission) {
        // A label that admission has changed no longer has the template's value.
        self.selector.retain(|(key, _)| admission.selector.get(key).is_none());
        self.selector.extend(admission.selector.iter());
        self.tolerations.extend(admission.tolerations.iter().cloned());
        self.terms = admission.terms.as_deref().unwrap_or(self.terms);
        self.runtime_class = admission.runtime_class.as_deref().or(self.runtime_class);
    }

    /// A pod that names its node is held to the same rules, so that no helper gets past a taint by it.
    pub fn allows(&self, node: &Node) -> bool {
        let cordon = || Taint { key: CORDON_TAINT.to_owned(), value: String::new(), effect: "NoSchedule".to_owned() };
        node.ready
            && self.could_allow(node)
            && !(node.cordoned && self.is_repelled_by(&cordon()))
            && !node.taints.iter().any(|taint| self.is_repelled_by(taint))
    }

    /// Whether the pod could go to the node once that is Ready, schedulable and under no pressure.
    pub fn could_allow(&self, node: &Node) -> bool {
        self.suits(node, &[]) && self.requests.fit_in(&node.allocatable)
    }

    /// Whether the pod could go to a new node once these startup taints are lifted. With none, the node is not new.
    pub fn allows_once_started(&self, node: &Node, startup_taints: &[&str]) -> bool {
        // A device plugin may start after the node is Ready. So a device that the node does not list yet is expected
        // if the pod picks its nodes itself, or the node bears the name of the device's maker.
        let is_expected = |resource: &str| {
            let Some((domain, _)) = resource.split_once('/') else { return false };
            let mut keys = node.labels.iter().map(|(key, _)| key).chain(node.taints.iter().map(|it| it.key.as_str()));
            !self.selector.is_empty() || !self.terms.is_empty() || keys.any(|key| key.starts_with(domain))
        };
        let fits = |(resource, needed)| match node.allocatable.get(resource).filter(|room| room.0 > 0) {
            Some(room) => needed <= room,
            None => needed == Quantity::default() || is_expected(resource),
        };
        !startup_taints.is_empty()
            && node.ready
            && !node.cordoned
            && self.suits(node, startup_taints)
            && self.requests.iter().all(fits)
    }

    fn suits(&self, node: &Node, passing_taints: &[&str]) -> bool {
        let is_lasting =
            |taint: &&Taint| !taint.key.starts_with(CONDITION_TAINTS) && !passing_taints.contains(&taint.key.as_str());
        let mut lasting = node.taints.iter().filter(is_lasting);
        (self.node_name.is_empty() || self.node_name == node.name)
            && node.skip_reason().is_none_or(|(reason, _)| reason == Reason::NodeNotReady)
            && has_labels(&node.labels, self.selector.iter().copied())
            && meets_a_term(node, self.terms)
            && !lasting.any(|taint| self.is_repelled_by(taint))
    }

    fn is_repelled_by(&self, taint: &Taint) -> bool {
        taint.repels(&self.tolerations) && taint.repels(&self.assumed_tolerations)
    }

    /// A helper carries the selector and the tolerations, so that admission rules judge it as they would the pod.
    pub fn helper(&self, access: &Access, controller: Option<Owner>) -> HelperSpec {
        let lasting = |toleration: &Toleration| Toleration { toleration_seconds: None, ..toleration.clone() };
        HelperSpec {
            service_account_name: access.account.to_string(),
            image_pull_secrets: access.secrets.to_vec(),
            node_selector: self.selector.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            tolerations: self
                .tolerations
                .iter()
                .chain(&self.assumed_tolerations)
                .map(lasting)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            runtime_class_name: self.runtime_class.map(str::to_owned),
            controller: controller.map(ControllerReference::from),
        }
    }
}

/// What the admission plugin ExtendedResourceToleration adds. No API says whether it is on. Where nodes are tainted
/// with a resource's name it nearly always is, and elsewhere these tolerations change nothing.
pub fn extended_resource_tolerations(pod_set: &PodSet) -> Vec<Toleration> {
    let is_extended = |name: &&str| name.contains('/') && !name.contains("kubernetes.io/");
    pod_set.requests().iter().map(|(name, _)| name).filter(is_extended).map(Toleration::of_no_schedule).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{from_json, store};

    fn node(name: &str, taint: Option<&str>, gpus: u32) -> Node {
        let taints: Vec<_> =
            taint.iter().map(|key| json!({"key": key, "value": "x", "effect": "NoSchedule"})).collect();
        from_json(json!({
            "metadata": {"name": name, "labels": {"pool": name}},
            "spec": {"taints": taints},
            "status": {
                "conditions": [{"type": "Ready", "status": "True"}],
                "allocatable": {"cpu": "4", "nvidia.com/gpu": gpus},
            },
        }))
    }

    #[test]
    fn a_new_node_is_expected_to_get_the_devices_that_it_is_marked_or_picked_for() {
        let gpu = json!([{"image": "app", "resources": {"limits": {"nvidia.com/gpu": 2}}}]);
        for (selector, second_taint, gpus, expected) in [
            (json!({}), None, 8, true),
            (json!({}), None, 1, false),
            (json!({}), None, 0, false),
            (json!({"pool": "new"}), None, 0, true),
            (json!({}), Some("nvidia.com/gpu"), 0, true),
            (json!({}), Some("dedicated"), 8, false),
        ] {
            let mut new = node("new", Some("warming"), gpus);
            new.taints.extend(node("", second_taint, 0).taints);
            let pod_set: PodSet =
                from_json(json!({"template": {"spec": {"containers": gpu, "nodeSelector": selector}}}));
            let classes = Store::new();
            let placement = PodPlacement::of(&pod_set, &classes);
            assert_eq!(
                placement.allows_once_started(&new, &["warming"]),
                expected,
                "{selector} {second_taint:?} {gpus}"
            );
            assert!(!placement.allows_once_started(&new, &[]));
        }
    }

    #[test]
    fn candidates_are_the_nodes_that_the_admitted_pod_could_use() {
        let nodes = [node("plain", None, 0), node("gpu", Some("nvidia.com/gpu"), 8), node("kata", Some("sandbox"), 0)];
        let classes = store([json!({
            "metadata": {"name": "kata"},
            "scheduling": {"nodeSelector": {"pool": "kata"}, "tolerations": [{"key": "sandbox", "operator": "Exists"}]},
            "overhead": {"podFixed": {"cpu": "1"}},
        })]);
        let asking = |resources: Value| json!([{"image": "app", "resources": resources}]);
        for (spec, expected) in [
            (json!({}), &["plain"][..]),
            (json!({"tolerations": [{"operator": "Exists"}]}), &["plain", "gpu", "kata"]),
            (json!({"containers": asking(json!({"limits": {"nvidia.com/gpu": 1}}))}), &["gpu"]),
            (json!({"initContainers": asking(json!({"limits": {"nvidia.com/gpu": 1}}))}), &["gpu"]),
            (json!({"containers": asking(json!({"limits": {"nvidia.com/gpu": 9}}))}), &[]),
            (json!({"runtimeClassName": "kata"}), &["kata"]),
            (json!({"runtimeClassName": "kata", "containers": asking(json!({"requests": {"cpu": 4}}))}), &[]),
            (json!({"runtimeClassName": "unknown"}), &["plain"]),
            (
                json!({"resourceClaims": [{"name": "a"}], "containers": asking(json!({"claims": [{"name": "a"}]}))}),
                &["plain"],
            ),
            (json!({"nodeName": "plain"}), &["plain"]),
            (json!({"nodeName": "gpu"}), &[]),
        ] {
            let pod_set: PodSet = from_json(json!({"template": {"spec": spec}}));
            let placement = PodPlacement::of(&pod_set, &classes);
            let allowed: Vec<_> = nodes.iter().filter(|node| placement.allows(node)).map(|node| &node.name).collect();
            assert_eq!(allowed, expected, "{spec}");
        }
    }
}
