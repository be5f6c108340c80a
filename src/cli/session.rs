//! Requests to a cluster, and what their errors mean to a user.

use std::time::Duration;

use kube::api::{Api, ApiResource, DynamicObject, ListParams};
use kube::config::ExecConfig;
use kube::core::GroupVersionKind;
use serde::de::DeserializeOwned;

use super::connection::Connection;
use super::output::Format;
use super::plugin;
use crate::api::{Kind, text};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Inventories are large, so they are read a few at a time.
const PAGE_SIZE: u32 = 100;

/// What every command works with.
pub struct Session {
    pub client: kube::Client,
    pub format: Format,
    /// The namespace that `-n` names, as opposed to that of the context.
    pub namespace_flag: Option<String>,
    /// The server's URL, and the proxy on the way to it.
    route: String,
    plugin: Option<ExecConfig>,
}

impl Session {
    pub async fn open(flags: &Connection, format: Format) -> Result<Self, String> {
        let config = flags.config().await?;
        let route = match config.proxy_url.as_ref().and_then(http::Uri::host) {
            Some(proxy) => format!("{} through the proxy {proxy}", config.cluster_url),
            None => config.cluster_url.to_string(),
        };
        let plugin = config.auth_info.exec.clone();
        let client = kube::Client::try_from(config).map_err(|error| {
            let of_plugin = plugin.as_ref().and_then(|plugin| plugin::failure(plugin, &error));
            of_plugin.unwrap_or_else(|| format!("cannot use the kubeconfig: {error}"))
        })?;
        Ok(Self { client, format, namespace_flag: flags.namespace(), route, plugin })
    }

    /// For a command that removes nothing, and whose objects are in no namespace. kubectl accepts `-n` there too.
    pub fn warn_of_namespace_flag(&self) {
        if let Some(namespace) = &self.namespace_flag {
            eprintln!("Warning: -n {namespace} has no effect, since this concerns the whole cluster");
        }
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
            Failure::Passing(format!("cannot reach the cluster at {}: {cause}", self.route))
        };
        match tokio::time::timeout(TIMEOUT, request).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(kube::Error::Api(status))) => Err(refusal(kind, &status)),
            Ok(Err(error)) => {
                // A plugin runs again when its token expires, and may fail only then.
                if let Some(cause) = self.plugin.as_ref().and_then(|plugin| plugin::failure(plugin, &error)) {
                    return Err(Failure::Lasting(cause));
                }
                let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                Err(unreachable(&causes.last().unwrap_or(&error)))
            }
            Err(_) => Err(unreachable(&format_args!("no answer within {} s", TIMEOUT.as_secs()))),
        }
    }

    /// Calls `visit` with each object of a kind that has these labels.
    pub async fn for_each<T: DeserializeOwned>(
        &self,
        kind: Kind,
        labels: &str,
        visit: impl FnMut(T),
    ) -> Result<(), Failure> {
        self.for_each_in(kind, "", ListParams::default().labels(labels), visit).await
    }

    /// `fields` is a field selector, or empty.
    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: &str,
        fields: &str,
    ) -> Result<Vec<T>, Failure> {
        let mut all = Vec::new();
        self.for_each_in(kind, namespace, ListParams::default().fields(fields), |object| all.push(object)).await?;
        Ok(all)
    }

    /// An object that cannot be decoded is reported, and hides no other.
    pub async fn for_each_in<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: &str,
        params: ListParams,
        mut visit: impl FnMut(T),
    ) -> Result<(), Failure> {
        let (api, mut params) = (self.api(kind, namespace), params.limit(PAGE_SIZE));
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
        403 if message.contains(" cannot impersonate ") => Failure::Lasting(message),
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
