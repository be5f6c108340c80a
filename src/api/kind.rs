//! Names for kinds of object, and for single objects.

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{ConfigMap, Event, LimitRange, Namespace, Node, Pod, Secret};
use k8s_openapi::api::node::v1::RuntimeClass;

use super::{Meta, Owner};

/// A kind of object. It is kube's `DynamicType` for requests whose replies are not decoded into the kind's full type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub const CONFIG_MAP: Self = Self::of::<ConfigMap>();
    pub const EVENT: Self = Self::of::<Event>();
    pub const LIMIT_RANGE: Self = Self::of::<LimitRange>();
    pub const NAMESPACE: Self = Self::of::<Namespace>();
    pub const NODE: Self = Self::of::<Node>();
    pub const POD: Self = Self::of::<Pod>();
    pub const SECRET: Self = Self::of::<Secret>();
    pub const CONTROLLER_REVISION: Self = Self::of::<ControllerRevision>();
    pub const CRON_JOB: Self = Self::of::<CronJob>();
    pub const DAEMON_SET: Self = Self::of::<DaemonSet>();
    pub const DEPLOYMENT: Self = Self::of::<Deployment>();
    pub const JOB: Self = Self::of::<Job>();
    pub const REPLICA_SET: Self = Self::of::<ReplicaSet>();
    pub const RUNTIME_CLASS: Self = Self::of::<RuntimeClass>();
    pub const STATEFUL_SET: Self = Self::of::<StatefulSet>();
    pub const IMAGE_PULL: Self = Self::new("stowage.dev/v1alpha1", "ImagePull", "imagepulls");
    pub const IMAGE_JOB: Self = Self::new("eraser.sh/v1", "ImageJob", "imagejobs");
    pub const IMAGE_LIST: Self = Self::new("eraser.sh/v1", "ImageList", "imagelists");
    pub const CHECK_CONFIG: Self = Self::new("stowage.dev/v1alpha1", "ImageCheckConfig", "imagecheckconfigs");
    pub const INVENTORY: Self = Self::new("stowage.dev/v1alpha1", "ImageInventory", "imageinventories");
    pub const POLICY: Self = Self::new("stowage.dev/v1alpha1", "NodeImagePolicy", "nodeimagepolicies");

    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural }
    }

    const fn of<K: k8s_openapi::Resource>() -> Self {
        Self::new(K::API_VERSION, K::KIND, K::URL_PATH_SEGMENT)
    }

    /// It is empty for the core group.
    pub fn group(&self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn version(&self) -> &'static str {
        self.api_version.split_once('/').map_or(self.api_version, |(_, version)| version)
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

#[cfg(test)]
mod tests {
    use kube::Resource;

    use super::Kind;
    use crate::api::*;

    #[test]
    fn the_kinds_of_our_resources_agree_with_their_derives() {
        fn assert_agrees<K: Resource<DynamicType = ()>>(kind: Kind) {
            assert_eq!([K::api_version(&()), K::kind(&()), K::plural(&())], [kind.api_version, kind.name, kind.plural]);
        }
        assert_agrees::<ImageJobResource>(Kind::IMAGE_JOB);
        assert_agrees::<ImageListResource>(Kind::IMAGE_LIST);
        assert_agrees::<ImageCheckConfigResource>(Kind::CHECK_CONFIG);
        assert_agrees::<ImageInventoryResource>(Kind::INVENTORY);
        assert_agrees::<NodeImagePolicyResource>(Kind::POLICY);
    }
}
