//! What an ImageJob knows of the team that it pulls for.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::bounded_list;
use super::{ImageJob, Kind, Meta, Owner, Resolved, Toleration, is_default};

/// On a team's job: no helper may start, since the team's own pods go first. Workers share what those pods download.
pub const HOLD_ANNOTATION: &str = "stowage.dev/hold-helpers";

impl ImageJob {
    pub fn holds_helpers(&self) -> bool {
        self.request().is_some() && self.metadata.annotations.get(HOLD_ANNOTATION).is_some()
    }
}

/// Set by Stowage: the ImagePull or Kueue Workload that asked for the job. The kubelet then pulls for a helper pod in
/// that namespace, with that namespace's credentials alone. The job is deleted when its requester no longer needs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// The requester's API version.
    #[schemars(length(min = 1, max = 64))]
    pub api_version: String,
    /// Its kind.
    pub kind: RequesterKind,
    /// Its namespace.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: String,
    /// Its name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// Its UID.
    #[schemars(length(max = 64))]
    pub uid: String,
    /// The digests that the registry has given it for its tags. A node that has those gets no helper.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 20))]
    pub resolved: Vec<Resolved>,
    /// Whether every node asks the registry, since it has copied the images while that was down.
    #[serde(default, skip_serializing_if = "is_default")]
    pub confirms: bool,
    /// When it began to want these images. What nodes have downloaded of them since then counts as the job's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    #[serde(flatten)]
    pub helper: HelperSpec,
}

/// The kinds of object that ask for a team's pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RequesterKind {
    ImagePull,
    Workload,
}

/// What a helper pod takes over from the team's own pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(description = "")]
pub struct HelperSpec {
    /// The helper's service account.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 253))]
    pub service_account_name: String,
    /// The names of its pull secrets.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(inner(length(max = 253)), transform = bounded_list)]
    pub image_pull_secrets: Vec<String>,
    /// Its node selector.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("maxProperties" = 500, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    pub node_selector: BTreeMap<String, String>,
    /// Its tolerations.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(transform = bounded_list)]
    pub tolerations: Vec<Toleration>,
    /// Its RuntimeClass, which decides the snapshotter that the images are unpacked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub runtime_class_name: Option<String>,
    /// The object that it names as its controller, so that Kueue does not queue it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<ControllerReference>,
}

/// An object in the requester's namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControllerReference {
    /// Its API version.
    #[schemars(length(max = 1024))]
    pub api_version: String,
    /// Its kind.
    #[schemars(length(max = 1024))]
    pub kind: String,
    /// Its name.
    #[schemars(length(max = 1024))]
    pub name: String,
    /// Its UID.
    #[schemars(length(max = 1024))]
    pub uid: String,
}

impl Request {
    /// `kind` is ImagePull, or Workload in the version that is served.
    pub fn new(kind: Kind, requester: &Meta, helper: HelperSpec) -> Self {
        Self {
            api_version: kind.api_version.to_owned(),
            kind: if kind == Kind::IMAGE_PULL { RequesterKind::ImagePull } else { RequesterKind::Workload },
            namespace: requester.namespace.clone(),
            name: requester.name.clone(),
            uid: requester.uid.clone(),
            resolved: Vec::new(),
            confirms: false,
            since: None,
            helper,
        }
    }

    /// A helper belongs to the requester, so that it goes with that even while the manager is down.
    pub fn helper_owners(&self) -> Vec<Owner> {
        let kind = match self.kind {
            RequesterKind::ImagePull => "ImagePull",
            RequesterKind::Workload => "Workload",
        };
        let requester = Owner {
            api_version: self.api_version.clone(),
            kind: kind.to_owned(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            controller: self.helper.controller.is_none(),
            block_owner_deletion: false,
        };
        [requester].into_iter().chain(self.helper.controller.clone().map(Owner::from)).collect()
    }

    /// The requester's key in its cache.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl From<Owner> for ControllerReference {
    fn from(Owner { api_version, kind, name, uid, .. }: Owner) -> Self {
        Self { api_version, kind, name, uid }
    }
}

impl From<ControllerReference> for Owner {
    fn from(ControllerReference { api_version, kind, name, uid }: ControllerReference) -> Self {
        Self { api_version, kind, name, uid, controller: true, block_owner_deletion: false }
    }
}
