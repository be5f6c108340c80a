//! Any object, not yet decoded, in the form that kube's watcher takes.

mod items;

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::api::Kind;

#[derive(Clone, Debug)]
pub struct RawObject {
    metadata: ObjectMeta,
    pub json: Box<RawValue>,
}

impl RawObject {
    pub fn key(&self) -> String {
        let name = self.metadata.name.as_deref().unwrap_or_default();
        self.metadata.namespace.as_ref().map_or(name.to_owned(), |namespace| format!("{namespace}/{name}"))
    }

    /// Zero if it is no number, which only turns write-through off.
    pub fn version(&self) -> u64 {
        self.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct QueueHead {
            metadata: Names,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Names {
            name: Option<String>,
            namespace: Option<String>,
            resource_version: Option<String>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Names { name, namespace, resource_version } =
            serde_json::from_str::<QueueHead>(json.get()).map_err(serde::de::Error::custom)?.metadata;
        Ok(Self { metadata: ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() }, json })
    }
}

impl kube::Resource for RawObject {
    type DynamicType = Kind;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(kind: &Kind) -> Cow<'_, str> {
        kind.name.into()
    }

    fn group(kind: &Kind) -> Cow<'_, str> {
        kind.group_and_version().0.into()
    }

    fn version(kind: &Kind) -> Cow<'_, str> {
        kind.group_and_version().1.into()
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
