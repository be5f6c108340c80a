//! The images that `keepReferenced` spares. Of each object, only hashes of its images are kept. Pure.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::app::Spec;
use crate::api::{Meta, Object, Outcome, PRE_PULL_LABEL, Store, text};
use crate::protect::{MAX_TENANT_IMAGES, TenantImages};
use crate::protocol::{ImageHash, Rule};

/// Of each owner: the one that runs, and the one that a rollback returns to.
const KEPT_REVISIONS: usize = 2;

/// A Deployment, StatefulSet, DaemonSet, CronJob or Job as the caches hold it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<Spec<Template>, Status>")]
pub struct AppImages {
    /// `namespace/name`.
    pub key: Box<str>,
    /// It shows that the spec has changed, which an ImagePull then reads whole.
    generation: i64,
    created: i64,
    /// What its own [`PRE_PULL_LABEL`] says.
    pub pre_pull: Option<bool>,
    pub is_scaled_to_zero: bool,
    /// It is empty for a Job that has finished.
    images: Box<[NamedImage]>,
}

/// A ReplicaSet or a ControllerRevision as the caches hold it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "EncodedRevision")]
pub struct Revision {
    /// A hash of its owner's UID, or of its own if it has none.
    owner: u64,
    /// A rollback gives an old object the highest number. It is 0 where the owner does not number them.
    number: i64,
    created: i64,
    images: Box<[NamedImage]>,
}

/// An image that a workload names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NamedImage {
    pub hash: ImageHash,
    /// `imagePullPolicy: Never`.
    pub is_never_pulled: bool,
}

impl AppImages {
    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>() + self.key.len() + size_of_val(&*self.images)
    }
}

impl Revision {
    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.images)
    }
}

/// The rule for all referenced images, which is the same on every node.
#[derive(Clone, Debug)]
pub struct ReferencedImages {
    pub rule: Rule,
    /// Those of them that no pod would pull again.
    pub never_pulled: Rule,
    /// Names the namespaces that are past the limit, if any is.
    pub warning: Option<String>,
}

/// One object's images, with what decides which are dropped first.
pub struct Referrer<'a> {
    pub namespace: &'a str,
    pub created: i64,
    pub images: &'a [NamedImage],
}

impl ReferencedImages {
    /// `others` are further objects that name images, such as Kueue's Workloads.
    pub fn of<'a>(
        apps: impl Iterator<Item = &'a Store<AppImages>>,
        revisions: impl Iterator<Item = &'a Store<Revision>>,
        others: impl Iterator<Item = Referrer<'a>>,
    ) -> Self {
        let namespace = |key: &'a str| key.split_once('/').map_or("", |(namespace, _)| namespace);
        let of_app =
            |app: &'a AppImages| Referrer { namespace: namespace(&app.key), created: app.created, images: &app.images };
        let mut all: Vec<_> = apps.flat_map(|apps| apps.values()).map(|app| of_app(app)).chain(others).collect();
        for store in revisions {
            let mut newest_first: Vec<_> = store.iter().collect();
            newest_first.sort_by_key(|(key, it)| (it.owner, namespace(key), Reverse((it.number, it.created))));
            let is_sibling = |a: &(&'a String, _), b: &(&'a String, _)| namespace(a.0) == namespace(b.0);
            for siblings in newest_first.chunk_by(|a, b| a.1.owner == b.1.owner && is_sibling(a, b)) {
                all.extend(siblings.iter().take(KEPT_REVISIONS).map(|(key, revision)| Referrer {
                    namespace: namespace(key),
                    created: revision.created,
                    images: &revision.images,
                }));
            }
        }
        all.sort_by_key(|referrer| Reverse(referrer.created));
        let mut images = TenantImages::with_namespace_limit(MAX_TENANT_IMAGES);
        let mut never_pulled = TenantImages::default();
        for Referrer { namespace, images: named, .. } in all {
            images.add_hashes(namespace, named.iter().map(|it| it.hash));
            never_pulled.add_hashes(namespace, named.iter().filter(|it| it.is_never_pulled).map(|it| it.hash));
        }
        let never_pulled = never_pulled.into_rule("a workload names it with imagePullPolicy: Never", Outcome::Kept);
        let (rule, curtailed) = images.into_rule_and_losers("a workload refers to it", Outcome::Kept);
        let warning = (!curtailed.is_empty()).then(|| {
            let namespaces = text::some_of(curtailed);
            format!("workloads name over {MAX_TENANT_IMAGES} images, so the oldest in {namespaces} are not spared")
        });
        Self { rule, never_pulled, warning }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    volumes: Vec<Volume>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(alias = "reference")]
    image: Option<String>,
    #[serde(rename = "imagePullPolicy", alias = "pullPolicy")]
    pull_policy: Option<String>,
}

#[derive(Deserialize)]
struct Volume {
    image: Option<Container>,
}

impl PodSpec {
    fn into_images(self) -> impl Iterator<Item = NamedImage> {
        let volumes = self.volumes.into_iter().filter_map(|volume| volume.image);
        let all = self.containers.into_iter().chain(self.init_containers).chain(volumes);
        all.filter_map(|container| {
            let is_never_pulled = container.pull_policy.as_deref() == Some("Never");
            Some(NamedImage { hash: ImageHash::of_reference(&container.image?), is_never_pulled })
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

impl From<Object<Spec<Template>, Status>> for AppImages {
    fn from(Object { metadata, spec, status }: Object<Spec<Template>, Status>) -> Self {
        let ends_a_job = |it: &Condition| matches!(it.r#type.as_str(), "Complete" | "Failed") && it.status == "True";
        let is_finished = status.conditions.iter().any(ends_a_job);
        Self {
            key: metadata.key().into(),
            generation: metadata.generation,
            pre_pull: metadata.labels.get(PRE_PULL_LABEL).and_then(|value| value.parse().ok()),
            is_scaled_to_zero: spec.replicas == Some(0),
            created: metadata.creation_timestamp.as_second(),
            images: spec.into_template().spec.into_images().filter(|_| !is_finished).collect(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EncodedRevision {
    metadata: RevisionMeta,
    /// A ReplicaSet's.
    spec: Spec<Template>,
    /// A ControllerRevision's, in whatever form its owner has chosen.
    data: Value,
    revision: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RevisionMeta {
    uid: String,
    creation_timestamp: Timestamp,
    annotations: BTreeMap<String, String>,
    owner_references: Vec<crate::api::Owner>,
}

impl From<EncodedRevision> for Revision {
    fn from(EncodedRevision { metadata, spec, data, revision }: EncodedRevision) -> Self {
        let RevisionMeta { uid, creation_timestamp, annotations, owner_references } = metadata;
        let mut owner = DefaultHasher::new();
        Meta { owner_references, ..Meta::default() }.controller().map_or(&uid, |owner| &owner.uid).hash(&mut owner);
        // Deployments and Argo Rollouts each have an annotation of their own with this ending.
        let annotated = annotations.iter().filter(|(key, _)| key.ends_with("/revision"));
        let mut images: Vec<_> = spec.into_template().spec.into_images().collect();
        find_images(&data, &mut images);
        Self {
            owner: owner.finish(),
            number: revision.or(annotated.filter_map(|(_, number)| number.parse().ok()).max()).unwrap_or(0),
            created: creation_timestamp.as_second(),
            images: images.into(),
        }
    }
}

/// Takes every object that has `containers` for a pod's spec, wherever it stands.
fn find_images(value: &Value, images: &mut Vec<NamedImage>) {
    match value {
        Value::Object(fields) if fields.contains_key("containers") => {
            images.extend(PodSpec::deserialize(value).unwrap_or_default().into_images());
        }
        Value::Object(fields) => fields.values().for_each(|field| find_images(field, images)),
        Value::Array(items) => items.iter().for_each(|item| find_images(item, images)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, store, stored};

    fn template(image: &str) -> Value {
        json!({"spec": {"containers": [{"image": image}]}})
    }

    fn object(namespace: &str, name: &str, created: i64, mut rest: Value) -> Value {
        let meta = &mut rest["metadata"];
        (meta["namespace"], meta["name"], meta["uid"]) = (json!(namespace), json!(name), json!(name));
        meta["creationTimestamp"] = json!(at(created));
        rest
    }

    fn referenced(apps: Vec<Value>, revisions: Vec<Value>) -> ReferencedImages {
        ReferencedImages::of([&store(apps)].into_iter(), [&store(revisions)].into_iter(), std::iter::empty())
    }

    fn is_spared(referenced: &ReferencedImages, name: &str) -> bool {
        referenced.rule.covers(&stored(1, &[&format!("docker.io/library/{name}:latest")]))
    }

    #[test]
    fn every_image_of_an_unfinished_workload_is_spared() {
        let pod = json!({"spec": {
            "containers": [{"image": "main"}, {}],
            "initContainers": [{"image": "init"}],
            "volumes": [{"image": {"reference": "weights"}}, {"emptyDir": {}}],
        }});
        let ended = |kind, status| json!({"conditions": [{"type": kind, "status": status}]});
        let apps = [
            json!({"spec": {"replicas": 0, "template": pod}}),
            json!({"spec": {"jobTemplate": {"spec": {"template": template("nightly")}}}}),
            json!({"spec": {"template": template("suspended")}, "status": ended("Suspended", "True")}),
            json!({"spec": {"template": template("complete")}, "status": ended("Complete", "True")}),
            json!({"spec": {"template": template("failed")}, "status": ended("Failed", "True")}),
        ];
        let apps = apps.into_iter().enumerate().map(|(n, app)| object("a", &n.to_string(), 0, app)).collect();
        let referenced = referenced(apps, Vec::new());
        let names = ["main", "init", "weights", "nightly", "suspended", "complete", "failed"];
        assert_eq!(names.map(|name| is_spared(&referenced, name)), [true, true, true, true, true, false, false]);
    }

    #[test]
    fn each_owners_two_newest_revisions_are_spared_whatever_its_kind() {
        let owned = |owner: &str| json!([{"uid": owner, "controller": true}]);
        let replica_set = |owner, image: &str, created, annotations: Value| {
            let metadata = json!({"ownerReferences": owned(owner), "annotations": annotations});
            object("a", image, created, json!({"metadata": metadata, "spec": {"template": template(image)}}))
        };
        let numbered = |number: &str| json!({"deployment.kubernetes.io/revision": number});
        let controller_revision = |image: &str, number: i64| {
            let data = json!({"spec": {"leaderWorkerTemplate": {"workerTemplate": template(image)}}});
            object(
                "a",
                image,
                0,
                json!({"metadata": {"ownerReferences": owned("set")}, "data": data, "revision": number}),
            )
        };
        let revisions = vec![
            replica_set("web", "rolled-back-to", 1, numbered("10")),
            replica_set("web", "old", 2, numbered("8")),
            replica_set("web", "previous", 3, numbered("9")),
            replica_set("other", "first", 1, json!({})),
            replica_set("other", "second", 2, json!({})),
            replica_set("other", "third", 3, json!({})),
            object("a", "bare", 0, json!({"spec": {"template": template("bare")}})),
            controller_revision("one", 1),
            controller_revision("two", 2),
            controller_revision("three", 3),
        ];
        let referenced = referenced(Vec::new(), revisions);
        for name in ["rolled-back-to", "previous", "second", "third", "bare", "two", "three"] {
            assert!(is_spared(&referenced, name), "{name}");
        }
        assert_eq!(["old", "first", "one"].map(|name| is_spared(&referenced, name)), [false; 3]);
    }

    #[test]
    fn past_the_limit_the_largest_namespace_loses_its_oldest_names() {
        let app = |namespace, name: String, created| {
            object(namespace, &name, created, json!({"spec": {"template": template(&name)}}))
        };
        let large = (1..=MAX_TENANT_IMAGES as i64).map(|n| app("large", format!("app{n}"), n));
        let referenced = referenced(large.chain([app("small", "ancient".into(), 0)]).collect(), Vec::new());
        assert_eq!(["ancient", "app1", "app2"].map(|name| is_spared(&referenced, name)), [true, false, true]);
        assert!(referenced.warning.unwrap().contains("oldest in large are"));
    }
}
