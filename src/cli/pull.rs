//! `stowage pull`: makes or updates an ImagePull.

use kube::ResourceExt;
use kube::api::{Api, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams, TypeMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use super::names::{self, KindAndName};
use super::output::{Format, print, print_json};
use super::selection::{self, Selector};
use super::session::{Failure, Session};
use super::wait::{Awaited, TimeLimit, until_ended};
use crate::api::{
    AppKind, AppReference, Duration, ImagePullSpec, ImagePullStatus, Kind, MAX_PULL_IMAGES, SecretName, Toleration,
};
use crate::image::Reference;

const KIND: Kind = Kind::IMAGE_PULL;
const FIELD_MANAGER: &str = "stowage-cli";
const TTL_FIELD: &str = "ttlSecondsAfterFinished";
const DEFAULT_TTL_SECONDS: u32 = 3600;

/// The arguments of `stowage pull`.
#[derive(Debug, clap::Args)]
pub struct Pull {
    /// The images [default: those of --for]
    #[arg(value_name = "IMAGE", required_unless_present = "workload", value_parser = names::image)]
    images: Vec<Reference>,
    /// Take the nodes, pull secrets and service account of this workload, such as deploy/web
    #[arg(long = "for", value_name = "KIND/NAME", value_parser = workload)]
    workload: Option<AppReference>,
    /// Succeed, and pull nothing, if that workload does not exist
    #[arg(long, requires = "workload")]
    if_exists: bool,
    /// Labels that a node must have, such as pool=gpu,zone=a
    #[arg(short = 'l', long, visible_alias = "selector", value_name = "KEY=VALUE")]
    node_selector: Vec<Selector>,
    /// A taint that does not rule a node out, such as gpu or gpu=true:NoSchedule; may be repeated
    #[arg(long, value_name = "KEY[=VALUE][:EFFECT]", value_delimiter = ',', value_parser = selection::toleration)]
    tolerate: Vec<Toleration>,
    /// A Secret in the namespace with registry credentials; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = names::object)]
    image_pull_secret: Vec<String>,
    /// The service account to pull as
    #[arg(long, value_name = "NAME", value_parser = names::object)]
    service_account: Option<String>,
    /// Pull to at most this many nodes
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    node_limit: Option<u32>,
    /// The share of the nodes that must get the images [default: 90]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(..=100))]
    success_percent: Option<u32>,
    /// Create or update the ImagePull of this name [default: a new one]
    #[arg(long, value_parser = names::object)]
    name: Option<String>,
    /// How long the ImagePull stays once it has succeeded or failed. 0 is for ever [default: 1h, or what it has]
    #[arg(long, value_parser = ttl_seconds)]
    ttl: Option<u32>,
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
        let spec = self.spec()?;
        if let Some(wanted) = self.workload.as_ref().filter(|_| self.if_exists)
            && !exists(session, wanted).await?
        {
            // A mistyped namespace has no workload either. A dry run shows that, and needs no permission on namespaces.
            let trial = PostParams { dry_run: true, ..PostParams::default() };
            if let Err(Failure::NotFound(cause)) = self.create(session, spec, &trial).await {
                return Err(cause);
            }
            eprintln!("{wanted} does not exist in namespace {} yet, so nothing is pulled", session.namespace());
            return Ok(());
        }
        let stored = match &self.name {
            Some(name) => self.apply(session, name, spec).await?,
            None => self.create(session, spec, &PostParams::default()).await?,
        };
        let awaited = Awaited { kind: KIND, name: stored.name_any() };
        match (self.wait, session.format) {
            (true, _) => until_ended(session, &awaited, self.limit).await?.report(session, &awaited),
            (false, Format::Json) => print_json(&stored),
            (false, Format::Text) => print(&format!("{awaited}\n")),
        }
    }

    async fn create(&self, session: &Session, spec: Value, params: &PostParams) -> Result<DynamicObject, Failure> {
        let mut pull = self.manifest(spec, None);
        pull.metadata.generate_name = Some(format!("{}-", self.workload.as_ref().map_or("pull", |it| &it.name)));
        session.ask(KIND, image_pulls(session).create(params, &pull)).await
    }

    /// Applies server-side, so a flag that is dropped from the command is undone, and what others have set stays.
    async fn apply(&self, session: &Session, name: &str, spec: Value) -> Result<DynamicObject, Failure> {
        let api = image_pulls(session);
        let existing = match session.ask(KIND, api.get(name)).await {
            Err(Failure::NotFound(_)) => None,
            reply => Some(reply?),
        };
        let mut pull = self.manifest(spec, existing.as_ref());
        pull.metadata.name = Some(name.to_owned());
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let stored = session.ask(KIND, api.patch(name, &params, &Patch::Apply(&pull))).await?;

        let changes = self.changes_beyond_apply(&stored);
        if changes.is_empty() {
            return Ok(stored);
        }
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        session.ask(KIND, api.patch(name, &params, &Patch::Merge(json!({"spec": changes})))).await
    }

    /// The fields of a merge patch of the spec, for what applying cannot do.
    fn changes_beyond_apply(&self, stored: &DynamicObject) -> serde_json::Map<String, Value> {
        let spec = &stored.data["spec"];
        let mut changes = serde_json::Map::new();
        // Applying removes no field that someone else has set too.
        for (field, is_unwanted) in [("images", self.images.is_empty()), (TTL_FIELD, self.ttl == Some(0))] {
            if is_unwanted && !spec[field].is_null() {
                changes.insert(field.to_owned(), Value::Null);
            }
        }
        // The old result would stand, though the tag may have moved or been pushed since. Only a new generation asks
        // the registry again, and only a change of the spec makes one, so a field is written in other words.
        if let Some(timeout) = spec["nodeTimeout"].as_str().filter(|_| has_result(stored)) {
            changes.insert("nodeTimeout".to_owned(), respelled(timeout).into());
        }
        changes
    }

    /// The default TTL is only for a new ImagePull, since it would delete one that was made to stay.
    fn manifest(&self, mut spec: Value, existing: Option<&DynamicObject>) -> DynamicObject {
        let ttl = match (self.ttl, existing) {
            (Some(0), _) => Value::Null,
            (Some(seconds), _) => seconds.into(),
            (None, Some(existing)) => existing.data["spec"][TTL_FIELD].clone(),
            (None, None) => DEFAULT_TTL_SECONDS.into(),
        };
        if !ttl.is_null() {
            spec[TTL_FIELD] = ttl;
        }
        let types = TypeMeta { api_version: KIND.api_version.to_owned(), kind: KIND.name.to_owned() };
        DynamicObject { types: Some(types), metadata: ObjectMeta::default(), data: json!({"spec": spec}) }
    }

    /// Only what the flags say. The API server fills in the defaults, which so replace nobody's values.
    fn spec(&self) -> Result<Value, String> {
        let mut spec = json!(ImagePullSpec {
            images: self.images.clone(),
            workload: self.workload.clone(),
            node_selector: selection::labels(&self.node_selector)?,
            tolerations: self.tolerate.clone(),
            image_pull_secrets: self.image_pull_secret.iter().map(|name| SecretName { name: name.clone() }).collect(),
            service_account_name: self.service_account.clone(),
            node_limit: self.node_limit,
            ..ImagePullSpec::default()
        });
        let defaults = json!(ImagePullSpec::default());
        if let Some(fields) = spec.as_object_mut() {
            fields.retain(|field, value| *value != defaults[field]);
        }
        if let Some(percent) = self.success_percent {
            spec["successPercent"] = percent.into();
        }
        Ok(spec)
    }
}

fn image_pulls(session: &Session) -> Api<DynamicObject> {
    session.api(KIND, session.namespace())
}

async fn exists(session: &Session, workload: &AppReference) -> Result<bool, Failure> {
    let kind = workload.kind.kind();
    match session.ask(kind, session.api(kind, session.namespace()).get_metadata(&workload.name)).await {
        Err(Failure::NotFound(_)) => Ok(false),
        reply => reply.map(|_| true),
    }
}

/// Whether the present generation has been `Ready` or `Stalled`.
fn has_result(pull: &DynamicObject) -> bool {
    let status = ImagePullStatus::deserialize(&pull.data["status"]).unwrap_or_default();
    Some(status.observed_generation) == pull.metadata.generation && status.progress.settled.is_some()
}

/// The same duration in other words: `30m` becomes `30m0s`, and that becomes `30m`.
fn respelled(duration: &str) -> String {
    match duration.strip_suffix("0s").filter(|rest| rest.ends_with(char::is_alphabetic)) {
        Some(rest) => rest.to_owned(),
        None => format!("{duration}0s"),
    }
}

/// A part of a second is rounded up, since 0 is for ever.
fn ttl_seconds(text: &str) -> Result<u32, String> {
    let seconds = text.parse::<Duration>()?.as_std().as_nanos().div_ceil(1_000_000_000);
    i32::try_from(seconds).map(i32::unsigned_abs).map_err(|_| "that is over 68 years: write 0 for ever".to_owned())
}

fn workload(text: &str) -> Result<AppReference, &'static str> {
    let KindAndName { kind, name } = KindAndName::parse(text, "write KIND/NAME, such as deploy/web")?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_respelled_duration_is_as_long_and_does_not_grow() {
        for duration in ["30m", "30m0s", "30s", "1.0s", "1h30m10s", "1500ms"] {
            let other = respelled(duration);
            assert_ne!(other, duration);
            assert_eq!(other.parse::<Duration>().unwrap(), duration.parse().unwrap());
            assert_eq!(respelled(&other), duration);
        }
    }
}
