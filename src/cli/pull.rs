//! `stowage pull`: makes or updates an ImagePull.

use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};

use super::output::{Format, print, print_json};
use super::session::{Failure, Session};
use super::wait::{Awaited, TimeLimit, split_name, until_ended};
use crate::api::{
    AppKind, AppReference, Duration, ImagePullResource, ImagePullSpec, ImagePullStatus, Kind, MAX_PULL_IMAGES,
    SecretName, Toleration,
};
use crate::image::Reference;

const FIELD_MANAGER: &str = "stowage-cli";

/// The arguments of `stowage pull`.
#[derive(Debug, clap::Args)]
pub struct Pull {
    /// The images [default: those of --for]
    #[arg(value_name = "IMAGE", required_unless_present = "workload", value_parser = image)]
    images: Vec<Reference>,
    /// Take the nodes, pull secrets and service account of this workload, such as deploy/web
    #[arg(long = "for", value_name = "KIND/NAME", value_parser = workload)]
    workload: Option<AppReference>,
    /// Succeed, and pull nothing, if that workload does not exist
    #[arg(long, requires = "workload")]
    if_exists: bool,
    /// Labels that a node must have
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    node_selector: Vec<(String, String)>,
    /// The key of a taint that does not rule a node out; may be repeated
    #[arg(long, value_name = "KEY")]
    tolerate: Vec<String>,
    /// A Secret in the namespace with registry credentials; may be repeated
    #[arg(long, value_name = "NAME")]
    image_pull_secret: Vec<String>,
    /// The service account to pull as
    #[arg(long, value_name = "NAME")]
    service_account: Option<String>,
    /// Pull to at most this many nodes
    #[arg(long, value_name = "COUNT")]
    node_limit: Option<u32>,
    /// The share of the nodes that must get the images
    #[arg(long, value_name = "PERCENT", default_value_t = ImagePullSpec::default().success_percent)]
    success_percent: u32,
    /// Create or update the ImagePull of this name [default: a new one]
    #[arg(long)]
    name: Option<String>,
    /// How long the ImagePull stays once it has succeeded or failed. 0 is for ever
    #[arg(long, default_value = "1h")]
    ttl: Duration,
    /// Wait until the nodes have the images, and fail as soon as they cannot
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    limit: TimeLimit,
}

impl Pull {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        if self.images.len() > MAX_PULL_IMAGES {
            return Err(format!("there are {} images, and the limit is {MAX_PULL_IMAGES}", self.images.len()));
        }
        if let Some(wanted) = self.workload.as_ref().filter(|_| self.if_exists) {
            let (kind, namespace) = (wanted.kind.kind(), session.namespace());
            match session.ask(kind, session.api(kind, namespace).get_metadata(&wanted.name)).await {
                Err(Failure::NotFound(_)) => {
                    eprintln!("{wanted} does not exist in namespace {namespace} yet, so nothing is pulled");
                    return Ok(());
                }
                found => drop(found?),
            }
        }
        let stored = self.store(session).await?;
        let awaited = Awaited { kind: Kind::IMAGE_PULL, name: stored.name_any() };
        match (self.wait, session.format) {
            (true, _) => until_ended(session, &awaited, self.limit).await?.report(session, &awaited),
            (false, Format::Json) => print_json(&stored),
            (false, Format::Text) => print(&format!("{awaited}\n")),
        }
    }

    async fn store(&self, session: &Session) -> Result<ImagePullResource, Failure> {
        let (api, kind) = (Api::<ImagePullResource>::default_namespaced(session.client.clone()), Kind::IMAGE_PULL);
        let mut pull = ImagePullResource { metadata: ObjectMeta::default(), spec: self.spec(), status: None };
        let Some(name) = &self.name else {
            pull.metadata.generate_name = Some(format!("{}-", self.workload.as_ref().map_or("pull", |it| &it.name)));
            return session.ask(kind, api.create(&PostParams::default(), &pull)).await;
        };
        let (params, patch) = (PatchParams::apply(FIELD_MANAGER).force(), Patch::Apply(&pull));
        let stored = session.ask(kind, api.patch(name, &params, &patch)).await?;
        let is_answered = |it: &ImagePullStatus| {
            Some(it.observed_generation) == stored.metadata.generation && it.progress.settled.is_some()
        };
        if !stored.status.as_ref().is_some_and(is_answered) {
            return Ok(stored);
        }
        // The spec has not changed, so its old result would stand, though the tag may have moved or been pushed since.
        session.ask(kind, api.delete(name, &DeleteParams::default())).await?;
        session.ask(kind, api.patch(name, &params, &patch)).await
    }

    fn spec(&self) -> ImagePullSpec {
        let toleration =
            |key: &String| Toleration { key: key.clone(), operator: "Exists".to_owned(), ..Toleration::default() };
        ImagePullSpec {
            images: self.images.clone(),
            workload: self.workload.clone(),
            node_selector: self.node_selector.iter().cloned().collect(),
            tolerations: self.tolerate.iter().map(toleration).collect(),
            image_pull_secrets: self.image_pull_secret.iter().map(|name| SecretName { name: name.clone() }).collect(),
            service_account_name: self.service_account.clone(),
            node_limit: self.node_limit,
            success_percent: self.success_percent,
            ttl_seconds_after_finished: u32::try_from(self.ttl.as_secs()).ok().filter(|seconds| *seconds > 0),
            ..ImagePullSpec::default()
        }
    }
}

/// A value that a script has read from a file may end in a carriage return.
pub fn image(text: &str) -> Result<Reference, crate::image::Malformed> {
    text.trim().parse()
}

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').map(|(key, value)| (key.trim(), value.trim().trim_start_matches('=')));
    let (key, value) =
        pair.filter(|(key, _)| !key.is_empty() && !key.ends_with('!')).ok_or("write KEY=VALUE, such as pool=gpu")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn workload(text: &str) -> Result<AppReference, &'static str> {
    let (kind, name) = split_name(text).ok_or("write KIND/NAME, such as deploy/web")?;
    let kind = match kind.as_str() {
        "deploy" | "deployment" | "deployments" => AppKind::Deployment,
        "sts" | "statefulset" | "statefulsets" => AppKind::StatefulSet,
        "ds" | "daemonset" | "daemonsets" => AppKind::DaemonSet,
        "cj" | "cronjob" | "cronjobs" => AppKind::CronJob,
        "job" | "jobs" => AppKind::Job,
        _ => return Err("the kind must be deployment, statefulset, daemonset, cronjob or job"),
    };
    Ok(AppReference { kind, name })
}
