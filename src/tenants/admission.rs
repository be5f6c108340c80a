//! What admission makes of a pod template: a mesh fills in `image: auto`, a cache rewrites registries, and a namespace
//! adds its node selector. A dry run of the pod's creation shows all of that.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{PodSet, Template};
use crate::api::{Kind, Labels, Owner, Term, Toleration};
use crate::cluster::ApiClient;
use crate::image::MAX_LENGTH;

/// A workload with more is not pulled for, whatever its images are called.
const MAX_IMAGES: usize = 100;
const MAX_SECRETS: usize = 64;

/// How a pod differs from its template. It is empty for most, which keeps thousands of them small.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admission {
    /// All images that the pod would pull, if they are not the template's.
    pub images: Option<Vec<String>>,
    /// The labels that are added to its node selector.
    pub selector: Labels,
    /// Its required node affinity, if that is not the template's.
    pub terms: Option<Box<[Term]>>,
    /// The tolerations that are added for good. Every pod gets two that hold for five minutes.
    pub tolerations: Vec<Toleration>,
    /// The pull secrets that are added, usually those of its service account.
    pub secrets: Vec<String>,
    pub runtime_class: Option<Box<str>>,
}

impl Admission {
    pub fn between(written: &PodSet, admitted: &PodSet) -> Self {
        let images: BTreeSet<_> = admitted.images().collect();
        let is_within_limits = images.len() <= MAX_IMAGES && images.iter().all(|image| image.len() <= MAX_LENGTH);
        let is_renamed = is_within_limits && images != written.images().collect();
        let is_added = |it: &&Toleration| it.toleration_seconds.is_none() && !written.tolerations.contains(it);
        let secrets = admitted.access.secrets.iter().filter(|name| !written.access.secrets.contains(name));
        Self {
            images: is_renamed.then(|| images.into_iter().map(str::to_owned).collect()),
            selector: admitted
                .selector
                .iter()
                .filter(|(key, value)| written.selector.get(key) != Some(value))
                .collect(),
            terms: (admitted.terms != written.terms).then(|| admitted.terms.clone()),
            tolerations: admitted.tolerations.iter().filter(is_added).cloned().collect(),
            secrets: secrets.take(MAX_SECRETS).cloned().collect(),
            runtime_class: admitted.runtime_class.clone().filter(|_| admitted.runtime_class != written.runtime_class),
        }
    }

    /// The images that a pod made from `written` would pull.
    pub fn images_of<'a>(&'a self, written: &'a PodSet) -> Vec<&'a str> {
        match &self.images {
            Some(images) => images.iter().map(String::as_str).collect(),
            None => written.images().collect(),
        }
    }

    /// Has the API server admit `pod` without storing it. Returns `None` if it refuses, as a full quota makes it do.
    pub async fn of_dry_run(api: &ApiClient, pod: &Value) -> Option<Self> {
        let admitted = match api.dry_run(Kind::POD, pod).await {
            Ok(admitted) => admitted.decode::<Template>().ok()?,
            Err(error) => {
                tracing::info!(%error, "the dry run of a pod was refused, so its template's names are used");
                return None;
            }
        };
        let written: Template = serde_json::from_str(&pod.to_string()).ok()?;
        Some(Self::between(&written.into(), &admitted.into()))
    }
}

/// The pod that a controller would make from a `PodTemplateSpec`, in what matters to admission.
pub fn pod_from(template: &Value, namespace: &str, owner: Option<&Owner>) -> Value {
    let as_controller = |owner: &Owner| json!([{"apiVersion": owner.api_version, "kind": owner.kind, "name": owner.name, "uid": owner.uid, "controller": true}]);
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": format!("{}-", owner.map_or("stowage", |owner| &owner.name)),
            "namespace": namespace,
            "labels": template["metadata"]["labels"],
            "annotations": template["metadata"]["annotations"],
            "ownerReferences": owner.map(as_controller),
        },
        "spec": template["spec"],
    });
    add_missing_volumes(&mut pod["spec"]);
    crate::api::strip_nulls(&mut pod);
    pod
}

/// A StatefulSet's controller adds a volume for each claim template. Without those, the pod would not be valid.
fn add_missing_volumes(spec: &mut Value) {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let containers = items(&spec["containers"]).chain(items(&spec["initContainers"]));
    let uses = containers.flat_map(|it| items(&it["volumeMounts"]).chain(items(&it["volumeDevices"])));
    let mut missing: BTreeSet<_> = uses.filter_map(|it| it["name"].as_str()).collect();
    missing.retain(|name| items(&spec["volumes"]).all(|volume| volume["name"] != *name));
    if !missing.is_empty() {
        let claims =
            missing.into_iter().map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
        let volumes: Value = items(&spec["volumes"]).cloned().chain(claims).collect();
        spec["volumes"] = volumes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::from_json;

    fn pod_set(spec: Value) -> PodSet {
        from_json::<Template>(json!({"spec": spec})).into()
    }

    #[test]
    fn only_what_admission_changes_is_kept() {
        let written = pod_set(json!({"containers": [{"image": "auto"}], "nodeSelector": {"pool": "web"}}));
        let for_a_while =
            json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists", "tolerationSeconds": 300});
        let mut spec =
            json!({"containers": [{"image": "auto"}], "nodeSelector": {"pool": "web"}, "tolerations": [for_a_while]});
        assert_eq!(Admission::between(&written, &pod_set(spec.clone())), Admission::default());

        spec["containers"] = json!([{"image": "proxy:1"}, {"image": "local:1", "imagePullPolicy": "Never"}]);
        spec["initContainers"] = json!([{"image": "agent:1"}]);
        spec["nodeSelector"]["team"] = json!("a");
        spec["tolerations"] = json!([for_a_while, {"key": "gpu", "operator": "Exists"}]);
        spec["imagePullSecrets"] = json!([{"name": "accounts"}]);
        spec["runtimeClassName"] = json!("kata");
        let admission = Admission::between(&written, &pod_set(spec));
        assert_eq!(admission.images_of(&written), ["agent:1", "proxy:1"]);
        assert_eq!(admission.selector.iter().collect::<Vec<_>>(), [("team", "a")]);
        assert_eq!(admission.tolerations.iter().map(|it| it.key.as_str()).collect::<Vec<_>>(), ["gpu"]);
        assert_eq!(
            (admission.secrets, admission.runtime_class.as_deref()),
            (vec!["accounts".to_owned()], Some("kata"))
        );
    }

    #[test]
    fn a_pod_gets_the_volumes_that_claim_templates_stand_for() {
        let mounts = json!([{"name": "data"}, {"name": "config"}]);
        let template = json!({
            "metadata": {"labels": {"app": "db"}, "creationTimestamp": null},
            "spec": {"containers": [{"volumeMounts": mounts}], "volumes": [{"name": "config"}]},
        });
        let pod = pod_from(&template, "team", None);
        assert_eq!(pod["metadata"], json!({"generateName": "stowage-", "namespace": "team", "labels": {"app": "db"}}));
        let claim = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
        assert_eq!(pod["spec"]["volumes"], json!([{"name": "config"}, claim]));
    }
}
