//! Object metadata, cut down to what planners read.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::{Deserialize, Deserializer};

/// Objects of one kind by `name`, or by `namespace/name`.
pub type Store<T> = BTreeMap<String, Arc<T>>;

/// An object as a cache holds it: its spec and status, with only a part of its metadata.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Object<Spec, Status> {
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

/// The part of an object's metadata that planners read. It is far smaller than `ObjectMeta`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub creation_timestamp: Timestamp,
    pub deletion_timestamp: Option<Timestamp>,
    pub labels: Labels,
    /// Only Stowage's, Kueue's and schedulers', and only short ones.
    #[serde(deserialize_with = "few_annotations")]
    pub annotations: Labels,
    #[serde(deserialize_with = "without_spare_room")]
    pub owner_references: Vec<Owner>,
}

/// A growing `Vec` has room for four, and a cache would keep that for each object with one.
pub(super) fn without_spare_room<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    Box::<[T]>::deserialize(list).map(Vec::from)
}

impl Meta {
    pub fn key(&self) -> String {
        if self.namespace.is_empty() { self.name.clone() } else { format!("{}/{}", self.namespace, self.name) }
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn controller(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller)
    }

    pub fn is_owned_by(&self, owner: &Meta) -> bool {
        self.owner_references.iter().any(|reference| reference.uid == owner.uid)
    }

    pub fn owner_of_kind(&self, kind: &str) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.kind == kind)
    }

    /// Roughly how many bytes it holds on the heap.
    pub fn heap_bytes(&self) -> usize {
        let names = self.name.len() + self.namespace.len() + self.uid.len() + self.resource_version.len();
        let owners: usize = self.owner_references.iter().map(|owner| size_of::<Owner>() + owner.heap_bytes()).sum();
        names + owners + self.labels.heap_bytes() + self.annotations.heap_bytes()
    }
}

/// The names, labels and owners of an object that is being written, or that was read in its full type.
impl From<&ObjectMeta> for Meta {
    fn from(meta: &ObjectMeta) -> Self {
        Self {
            name: meta.name.clone().unwrap_or_default(),
            namespace: meta.namespace.clone().unwrap_or_default(),
            uid: meta.uid.clone().unwrap_or_default(),
            labels: meta.labels.iter().flatten().collect(),
            owner_references: meta.owner_references.iter().flatten().cloned().map(Owner::from).collect(),
            ..Self::default()
        }
    }
}

/// An owner reference.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    pub controller: bool,
    pub block_owner_deletion: bool,
}

impl From<OwnerReference> for Owner {
    fn from(OwnerReference { api_version, kind, name, uid, controller, block_owner_deletion }: OwnerReference) -> Self {
        let (controller, block_owner_deletion) = (controller == Some(true), block_owner_deletion == Some(true));
        Self { api_version, kind, name, uid, controller, block_owner_deletion }
    }
}

impl From<Owner> for OwnerReference {
    fn from(Owner { api_version, kind, name, uid, controller, block_owner_deletion }: Owner) -> Self {
        let (controller, block_owner_deletion) = (controller.then_some(true), block_owner_deletion.then_some(true));
        Self { api_version, kind, name, uid, controller, block_owner_deletion }
    }
}

impl Owner {
    /// The API server does not check a reference's length, and no real object has names as long as this.
    pub fn is_plausible(&self) -> bool {
        self.heap_bytes() <= 1024
    }

    fn heap_bytes(&self) -> usize {
        self.api_version.len() + self.kind.len() + self.name.len() + self.uid.len()
    }
}

/// A read-only string map in one allocation: thousands of nodes carry dozens of labels each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(own, value)| (own == key).then_some(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split_terminator('\0').filter_map(|entry| entry.split_once('='))
    }

    pub fn heap_bytes(&self) -> usize {
        self.0.len()
    }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut packed = String::new();
        for (key, value) in entries {
            if !value.as_ref().contains('\0') {
                packed.extend([key.as_ref(), "=", value.as_ref(), "\0"]);
            }
        }
        Self(packed.as_str().into())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(string_map(deserializer)?.into_iter().collect())
    }
}

fn string_map<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn few_annotations<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Labels, D::Error> {
    let wanted = |(key, value): &(String, String)| {
        ["stowage.dev/", "kueue.x-k8s.io/", "scheduling.k8s.io/"].iter().any(|prefix| key.starts_with(prefix))
            && value.len() <= 700
    };
    Ok(string_map(deserializer)?.into_iter().filter(wanted).collect())
}
