//! What an ImagePull asks for, once its spec and its workload are put together. Pure.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::json;

use super::view::View;
use crate::api::{HelperSpec, ImagePull, MAX_PULL_IMAGES, NodeSet, Reason, text};
use crate::image::Reference;
use crate::nodes::Node;
use crate::protocol::Fault;
use crate::tenants::{Access, App, PodPlacement, PodSet};

static PLAIN_POD: LazyLock<PodSet> = LazyLock::new(PodSet::default);

/// The images, the nodes that are to have them, and the credentials to pull them with.
pub struct Demand<'a> {
    pub images: Vec<Reference>,
    /// In name order.
    pub nodes: Vec<&'a Node>,
    pub helper: HelperSpec,
    /// A hash of what has to be pulled anew when it changes.
    pub work: String,
}

impl<'a> Demand<'a> {
    /// Fails with what someone has to put right first.
    pub fn of(view: &View<'a>, pull: &'a ImagePull) -> Result<Self, Fault> {
        if !view.settings.serves_image_pulls {
            let message =
                "ImagePulls are turned off: an administrator can set imagePull.enabled=true in Stowage's chart";
            return Err(Fault::new(Reason::PermissionMissing, message));
        }
        let (spec, app) = (&pull.spec, app_of(view, pull)?);
        let pod_set = app.map_or(&*PLAIN_POD, |app| &app.pod_set);
        let images = images_of(pull, pod_set)?;

        let mut placement = PodPlacement::of(pod_set, view.runtime_classes);
        placement.selector.extend(spec.node_selector.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        placement.tolerations.extend(spec.tolerations.iter().cloned());
        let secrets = spec.image_pull_secrets.iter().map(|secret| &secret.name).chain(&pod_set.access.secrets);
        let account = spec.service_account_name.as_deref().filter(|name| !name.is_empty());
        let access = Access {
            account: account.unwrap_or(&pod_set.access.account).into(),
            secrets: secrets.cloned().collect::<BTreeSet<_>>().into_iter().collect(),
        };
        let queued = spec.workload.as_ref().zip(app.filter(|app| app.is_queued));
        let controller = queued.map(|(wanted, app)| wanted.kind.kind().reference(&app.metadata));

        let identity = json!([pull.metadata.generation, images, access.account, access.secrets]).to_string();
        let (helper, work) = (placement.helper(&access, controller), text::digest(&[&identity], 16));
        let mut nodes: Vec<_> = view.nodes.values().map(|node| &**node).filter(|node| placement.allows(node)).collect();
        if let Some(limit) = spec.node_limit {
            limit_nodes(&mut nodes, limit as usize, view, pull, work != pull.status.progress.work);
        }
        Ok(Self { images, nodes, helper, work })
    }

    pub fn set_of(&self, is_wanted: impl Fn(&Node) -> bool) -> NodeSet {
        self.nodes.iter().filter(|node| is_wanted(node)).map(|node| node.uid.as_str()).collect()
    }
}

fn app_of<'a>(view: &View<'a>, pull: &ImagePull) -> Result<Option<&'a App>, Fault> {
    let Some(wanted) = &pull.spec.workload else { return Ok(None) };
    match &view.reads.app {
        Some(Ok(app)) => Ok(Some(app)),
        Some(Err(cause)) => Err(Fault::new(Reason::Unreadable, format!("{wanted} cannot be read: {cause}"))),
        None => Err(Fault::new(Reason::WorkloadNotFound, format!("{wanted} does not exist in this namespace"))),
    }
}

fn images_of(pull: &ImagePull, pod_set: &PodSet) -> Result<Vec<Reference>, Fault> {
    let of_workload = pod_set.images().filter(|_| pull.spec.images.is_empty()).map(str::parse::<Reference>);
    let all: Result<BTreeSet<_>, _> = of_workload.chain(pull.spec.images.iter().cloned().map(Ok)).collect();
    let images = all.map_err(|error| Fault::new(Reason::MalformedImage, error.to_string()))?;
    if images.len() > MAX_PULL_IMAGES {
        let message = format!(
            "the workload has {} images, and the limit is {MAX_PULL_IMAGES}: list some in images",
            images.len()
        );
        return Err(Fault::new(Reason::TooManyImages, message));
    }
    Ok(images.into_iter().collect())
}

/// A new generation starts with the nodes that run the workload. After that, a chosen node stays chosen.
fn limit_nodes(nodes: &mut Vec<&Node>, limit: usize, view: &View<'_>, pull: &ImagePull, is_new_work: bool) {
    nodes.sort_by_cached_key(|node| {
        let (is_chosen, is_running) =
            (pull.status.progress.chosen.contains(&node.uid), view.reads.running_on.contains(&node.name));
        let preference = if is_new_work { [is_running, is_chosen] } else { [is_chosen, is_running] };
        (std::cmp::Reverse(preference), text::digest(&[&pull.metadata.key(), &node.name], 8))
    });
    nodes.truncate(limit);
    nodes.sort_by_key(|node| &node.name);
}
