//! Names for kinds of object, and for single objects.

use super::{Meta, Owner};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub const CONFIG_MAP: Self = Self::new("v1", "ConfigMap", "configmaps");
    pub const EVENT: Self = Self::new("v1", "Event", "events");
    pub const LIMIT_RANGE: Self = Self::new("v1", "LimitRange", "limitranges");
    pub const NAMESPACE: Self = Self::new("v1", "Namespace", "namespaces");
    pub const NODE: Self = Self::new("v1", "Node", "nodes");
    pub const POD: Self = Self::new("v1", "Pod", "pods");
    pub const POD_TEMPLATE: Self = Self::new("v1", "PodTemplate", "podtemplates");
    pub const LEASE: Self = Self::new("coordination.k8s.io/v1", "Lease", "leases");
    pub const IMAGE_JOB: Self = Self::new("eraser.sh/v1", "ImageJob", "imagejobs");
    pub const IMAGE_LIST: Self = Self::new("eraser.sh/v1", "ImageList", "imagelists");
    pub const CHECK_CONFIG: Self = Self::new("stowage.dev/v1alpha1", "ImageCheckConfig", "imagecheckconfigs");
    pub const INVENTORY: Self = Self::new("stowage.dev/v1alpha1", "ImageInventory", "imageinventories");
    pub const POLICY: Self = Self::new("stowage.dev/v1alpha1", "NodeImagePolicy", "nodeimagepolicies");

    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural }
    }

    pub fn group_and_version(&self) -> (&'static str, &'static str) {
        self.api_version.split_once('/').unwrap_or(("", self.api_version))
    }

    /// The collection's URL path. An empty namespace is the whole cluster.
    pub fn path(&self, namespace: &str) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        format!("/{root}/{}{scope}/{}", self.api_version, self.plural)
    }

    pub fn target(self, meta: &Meta) -> Target {
        Target {
            kind: self,
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            resource_version: meta.resource_version.clone(),
        }
    }

    /// A reference that does not control.
    pub fn reference(self, meta: &Meta) -> Owner {
        Owner {
            api_version: self.api_version.to_owned(),
            kind: self.name.to_owned(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            ..Owner::default()
        }
    }

    /// The controller reference to an owner that Stowage alone reconciles.
    pub fn controller(self, meta: &Meta) -> Owner {
        Owner { block_owner_deletion: true, ..self.foreign_controller(meta) }
    }

    /// The same to an owner that is someone else's, and whose deletion is not ours to block.
    pub fn foreign_controller(self, meta: &Meta) -> Owner {
        Owner { controller: true, ..self.reference(meta) }
    }
}

/// One object as it was seen, so that a write cannot land on a namesake or on a newer state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
}
