//! The connection to a cluster, and what its errors mean to a user.

use std::path::PathBuf;
use std::time::Duration;

use kube::api::{Api, ApiResource, DynamicObject, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::GroupVersionKind;
use serde::de::DeserializeOwned;

use super::output::Format;
use crate::api::{Kind, text};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Inventories are large, so they are read a few at a time.
const PAGE_SIZE: u32 = 100;

/// The flags that choose a cluster, as kubectl has them.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true)]
    context: Option<String>,
    /// The namespace [default: that of the context]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The user to act as
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
}

/// What every command works with.
pub struct Session {
    pub client: kube::Client,
    pub format: Format,
    server: String,
}

impl Session {
    pub async fn open(flags: &Connection, format: Format) -> Result<Self, String> {
        let options = KubeConfigOptions { context: flags.context.clone(), ..KubeConfigOptions::default() };
        let loaded = match &flags.kubeconfig {
            Some(path) => {
                async { kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await }.await
            }
            None => kube::Config::from_kubeconfig(&options).await,
        };
        let is_chosen =
            flags.kubeconfig.is_some() || flags.context.is_some() || std::env::var_os("KUBECONFIG").is_some();
        let mut config = loaded
            .or_else(|error| kube::Config::incluster().ok().filter(|_| !is_chosen).ok_or(error))
            .map_err(|error| format!("no cluster is set up: {}", text::clip(&error.to_string(), 400)))?;
        config.default_namespace = flags.namespace.clone().unwrap_or(config.default_namespace);
        config.auth_info.impersonate = flags.impersonate.clone().or(config.auth_info.impersonate);
        let server = config.cluster_url.to_string();
        let client = kube::Client::try_from(config).map_err(|error| format!("cannot use the kubeconfig: {error}"))?;
        Ok(Self { client, format, server })
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// An empty namespace is the whole cluster.
    pub fn api(&self, kind: Kind, namespace: &str) -> Api<DynamicObject> {
        let gvk = GroupVersionKind::gvk(kind.group(), kind.version(), kind.name);
        let (client, resource) = (self.client.clone(), ApiResource::from_gvk_with_plural(&gvk, kind.plural));
        if namespace.is_empty() {
            Api::all_with(client, &resource)
        } else {
            Api::namespaced_with(client, namespace, &resource)
        }
    }

    /// Waits for a request about `kind`, and puts its failure into words.
    pub async fn ask<T>(&self, kind: Kind, request: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
        let unreachable = |cause: &dyn std::fmt::Display| {
            Failure::Passing(format!("cannot reach the cluster at {}: {cause}", self.server))
        };
        match tokio::time::timeout(TIMEOUT, request).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(kube::Error::Api(status))) => Err(refusal(kind, &status)),
            Ok(Err(error)) => {
                let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                Err(unreachable(&causes.last().unwrap_or(&error)))
            }
            Err(_) => Err(unreachable(&format_args!("no answer within {} s", TIMEOUT.as_secs()))),
        }
    }

    /// Calls `visit` with each object of a kind. One that cannot be decoded is reported, and hides no other.
    pub async fn for_each<T: DeserializeOwned>(
        &self,
        kind: Kind,
        labels: &str,
        mut visit: impl FnMut(T),
    ) -> Result<(), Failure> {
        let (api, mut params) = (self.api(kind, ""), ListParams::default().labels(labels).limit(PAGE_SIZE));
        loop {
            let page = self.ask(kind, api.list(&params)).await?;
            for object in page.items {
                match decode(&object) {
                    Ok(decoded) => visit(decoded),
                    Err(cause) => eprintln!("Warning: {cause}"),
                }
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }
}

pub fn decode<T: DeserializeOwned>(object: &DynamicObject) -> Result<T, String> {
    let name = object.metadata.name.as_deref().unwrap_or_default();
    serde_json::from_value(serde_json::json!(object)).map_err(|error| format!("cannot read {name}: {error}"))
}

/// A request that failed, in one sentence.
#[derive(Debug, PartialEq)]
pub enum Failure {
    /// The kind is there, and the object is not.
    NotFound(String),
    /// The same request may work in a moment.
    Passing(String),
    Lasting(String),
}

impl From<Failure> for String {
    fn from((Failure::NotFound(message) | Failure::Passing(message) | Failure::Lasting(message)): Failure) -> Self {
        message
    }
}

fn refusal(kind: Kind, status: &kube::core::Status) -> Failure {
    let (message, names_object) =
        (text::clip(&status.message, 600), status.details.as_ref().is_some_and(|it| !it.name.is_empty()));
    let remedy = match kind {
        Kind::IMAGE_PULL => "it takes the role edit in the namespace, and imagePull.enabled=true in Stowage's chart",
        Kind::INVENTORY | Kind::NODE | Kind::POLICY => "ask an administrator for the ClusterRole stowage-viewer",
        Kind::IMAGE_JOB => "the ClusterRole stowage-viewer may read these, and only an administrator may create one",
        _ => "ask an administrator for that permission",
    };
    match status.code {
        401 => Failure::Lasting("the cluster does not accept your credentials: log in again".to_owned()),
        403 if message.contains(" cannot ") => Failure::Lasting(format!("{message}: {remedy}")),
        404 if names_object => Failure::NotFound(message),
        404 => Failure::Lasting(format!(
            "this cluster has no {}.{}: install Stowage's chart, or upgrade it",
            kind.plural,
            kind.group()
        )),
        429 | 500.. => Failure::Passing(message),
        _ => Failure::Lasting(message),
    }
}
