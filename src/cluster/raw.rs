//! Any object, not yet decoded, as a resource for `kube::Api`.

use std::borrow::Cow;

use kube::api::{Api, ObjectMeta};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::api::Kind;

/// An object's JSON, with only its name, namespace and resource version decoded. With `Api<RawObject>`, one object
/// that cannot be decoded does not fail its whole list, and no field is decoded that Stowage does not keep.
#[derive(Clone, Debug, Default)]
pub struct RawObject {
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

impl RawObject {
    /// An empty namespace is the whole cluster.
    pub(super) fn api(client: kube::Client, kind: Kind, namespace: &str) -> Api<Self> {
        if namespace.is_empty() { Api::all_with(client, &kind) } else { Api::namespaced_with(client, namespace, &kind) }
    }

    pub(super) fn encode(object: &impl Serialize) -> serde_json::Result<Self> {
        Self::new(serde_json::value::to_raw_value(object)?)
    }

    fn new(json: Box<RawValue>) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct WithMetadata {
            #[serde(default)]
            metadata: Names,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Names {
            name: Option<String>,
            namespace: Option<String>,
            resource_version: Option<String>,
        }
        let Names { name, namespace, resource_version } = serde_json::from_str::<WithMetadata>(json.get())?.metadata;
        Ok(Self { metadata: ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() }, json })
    }

    pub fn decode<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.json.get())
    }

    /// `name`, or `namespace/name`.
    pub fn key(&self) -> String {
        let name = self.metadata.name.as_deref().unwrap_or_default();
        self.metadata.namespace.as_ref().map_or(name.to_owned(), |namespace| format!("{namespace}/{name}"))
    }

    /// The resource version. It is zero if it is no number, which only turns write-through off.
    pub(super) fn version_number(&self) -> u64 {
        self.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Box::<RawValue>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl Serialize for RawObject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

/// Makes a type with a `metadata` field a kube resource, whose kind is chosen at run time.
macro_rules! dynamic_resource {
    ($type:ty) => {
        impl kube::Resource for $type {
            type DynamicType = Kind;
            type Scope = kube::core::DynamicResourceScope;

            fn kind(kind: &Kind) -> Cow<'_, str> {
                kind.name.into()
            }

            fn group(kind: &Kind) -> Cow<'_, str> {
                kind.group().into()
            }

            fn version(kind: &Kind) -> Cow<'_, str> {
                kind.version().into()
            }

            fn plural(kind: &Kind) -> Cow<'_, str> {
                kind.plural.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

dynamic_resource!(RawObject);
dynamic_resource!(ObjectKey);

/// The name and namespace of an object to reconcile. It is all that kube's `Controller` stores of the object, which a
/// reconcile looks up in Stowage's own cache. The object may have been deleted.
#[derive(Clone, Debug, Deserialize)]
pub struct ObjectKey {
    metadata: ObjectMeta,
}

impl ObjectKey {
    /// `key` is `name`, or `namespace/name`.
    pub(super) fn new(key: &str) -> Self {
        let (namespace, name) = key.split_once('/').map_or((None, key), |(namespace, name)| (Some(namespace), name));
        let (name, namespace) = (Some(name.to_owned()), namespace.map(str::to_owned));
        Self { metadata: ObjectMeta { name, namespace, ..ObjectMeta::default() } }
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.metadata.namespace.as_deref()
    }

    /// The object's key in a cache.
    pub fn key(&self) -> String {
        self.namespace().map_or(self.name().to_owned(), |namespace| format!("{namespace}/{}", self.name()))
    }
}
