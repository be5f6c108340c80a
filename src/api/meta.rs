//! Object metadata, cut down to what planners read.

use std::collections::BTreeMap;
use std::rc::Rc;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

/// Objects of one kind by `name`, or by `namespace/name`.
pub type Store<T> = BTreeMap<String, Rc<T>>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Object<Spec, Status> {
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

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
    pub owner_references: Vec<Owner>,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    #[serde(skip_serializing_if = "super::is_default")]
    pub controller: bool,
    #[serde(skip_serializing_if = "super::is_default")]
    pub block_owner_deletion: bool,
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
        self.iter().find(|entry| entry.0 == key).map(|entry| entry.1)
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
            && value.len() <= 512
    };
    Ok(string_map(deserializer)?.into_iter().filter(wanted).collect())
}
