//! What an ImagePull asks for, once its spec and its workload are put together. Pure.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::json;

use super::choice::{Choice, Chooser};
use super::rollout::Rollout;
use super::view::View;
use crate::api::{HelperSpec, ImagePull, MAX_PULL_IMAGES, NodeSet, PullPolicy, Reason, text};
use crate::image::Reference;
use crate::protocol::Fault;
use crate::tenants::{Access, Admission, App, PodPlacement, PodSet};

static PLAIN_POD: LazyLock<PodSet> = LazyLock::new(PodSet::default);

/// The images, the nodes that are to have them, and the credentials to pull them with.
pub struct Demand<'a> {
    /// As a pod would have them after admission.
    pub images: Vec<Reference>,
    /// As they were written, if that differs.
    pub written_images: Vec<String>,
    /// The workload's images that are left out, since it never pulls them.
    pub never_pulled: BTreeSet<&'a str>,
    pub asks_registry: bool,
    pub choice: Choice<'a>,
    pub rollout: Rollout<'a>,
    /// Whether any other node could run the pods once it is Ready and schedulable again.
    pub has_nodes_away: bool,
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
        let reads = view.reads;
        let written = written_images(pull, pod_set);
        let naming = if spec.images.is_empty() { &reads.workload_pod } else { &reads.plain_pod };
        let images = parse(admitted_images(pull, &written, naming.as_ref()))?;
        let is_renamed = !parse(written.clone()).is_ok_and(|written| written == images);
        let written_images =
            written.iter().filter(|_| is_renamed).take(MAX_PULL_IMAGES).map(|it| text::clip(it, 600)).collect();
        let preloaded = pod_set.members.iter().filter(|member| member.preloaded && spec.images.is_empty());

        let mut placement = PodPlacement::of(pod_set, view.runtime_classes);
        if let Some(admission) = if app.is_some() { &reads.workload_pod } else { &reads.plain_pod } {
            placement.add_admission(admission);
        }
        placement.selector.extend(spec.node_selector.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        placement.tolerations.extend(spec.tolerations.iter().cloned());
        let secrets = spec.image_pull_secrets.iter().map(|secret| &secret.name).chain(&pod_set.access.secrets);
        let account = spec.service_account_name.as_deref().filter(|name| !name.is_empty());
        let mut access = Access {
            account: account.unwrap_or(&pod_set.access.account).into(),
            secrets: secrets.cloned().collect::<BTreeSet<_>>().into_iter().collect(),
        };
        let queued = spec.workload.as_ref().zip(app.filter(|app| app.is_queued));
        let controller = queued.map(|(wanted, app)| wanted.kind.kind().reference(&app.metadata));

        let identity = json!([pull.metadata.generation, images, access.account, access.secrets]).to_string();
        let work = text::digest(&[&identity], 16);
        // Admission adds the service account's secrets only to a pod that has none.
        if let Some(plain) = reads.plain_pod.as_ref().filter(|_| !spec.image_pull_secrets.is_empty()) {
            let all: BTreeSet<_> = access.secrets.iter().chain(&plain.secrets).cloned().collect();
            access.secrets = all.into_iter().collect();
        }
        let expected = app.filter(|app| app.rolls_out && spec.follows_workload()).map_or(0, |app| app.replicas);
        let (rollout, is_new_work) = (Rollout::new(&reads.pods, &images, expected), work != pull.status.progress.work);
        let choice =
            Chooser { view, pull, app, placement: &placement, images: &images, rollout: &rollout, is_new_work }
                .choose();
        Ok(Self {
            images,
            written_images,
            never_pulled: preloaded.map(|member| &*member.image).collect(),
            asks_registry: spec.image_pull_policy == PullPolicy::Always,
            has_nodes_away: choice.nodes.is_empty() && view.nodes.values().any(|node| placement.could_allow(node)),
            choice,
            rollout,
            helper: placement.helper(&access, controller),
            work,
        })
    }

    pub fn members(&self) -> NodeSet {
        self.choice.nodes.iter().map(|node| node.uid.as_str()).collect()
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

fn written_images<'a>(pull: &'a ImagePull, pod_set: &'a PodSet) -> BTreeSet<&'a str> {
    if pull.spec.images.is_empty() {
        pod_set.images().collect()
    } else {
        pull.spec.images.iter().map(Reference::as_written).collect()
    }
}

/// `admission` is `None` if the dry run was refused.
fn admitted_images<'a>(
    pull: &'a ImagePull,
    written: &BTreeSet<&'a str>,
    admission: Option<&'a Admission>,
) -> BTreeSet<&'a str> {
    let names = match admission {
        Some(admission) => admission.images.as_ref(),
        // What an earlier manager has learned of the same names still holds.
        None => {
            let renamed = &pull.status.progress.written_images;
            (!renamed.is_empty() && renamed.iter().eq(written)).then_some(&pull.status.images)
        }
    };
    names.map_or_else(|| written.clone(), |names| names.iter().map(String::as_str).collect())
}

fn parse(names: BTreeSet<&str>) -> Result<Vec<Reference>, Fault> {
    let all: Result<BTreeSet<Reference>, _> = names.into_iter().map(str::parse::<Reference>).collect();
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
