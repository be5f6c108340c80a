//! Which cluster to use, as whom, and through which proxy. Where kube's rules differ from kubectl's, these are kubectl's.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use http::Uri;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::names;
use crate::api::text;

/// The flags that choose a cluster, as kubectl has them. An empty value is as if the flag were left out.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The kubeconfig's context
    #[arg(long, global = true)]
    context: Option<String>,
    /// The namespace of an ImagePull or a pod [default: that of the context]
    #[arg(short, long, global = true, value_parser = names::namespace)]
    namespace: Option<String>,
    /// The user to act as
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
}

impl Connection {
    /// The namespace that `-n` names.
    pub fn namespace(&self) -> Option<String> {
        non_empty(&self.namespace)
    }

    pub async fn config(&self) -> Result<kube::Config, String> {
        let mut config =
            self.load().await.map_err(|cause| format!("no cluster is set up: {}", text::clip(&cause, 400)))?;
        if let Some(namespace) = self.namespace() {
            config.default_namespace = namespace;
        } else if config.default_namespace.is_empty() {
            config.default_namespace = "default".to_owned();
        }
        config.auth_info.impersonate = non_empty(&self.impersonate).or(non_empty(&config.auth_info.impersonate));
        Ok(config)
    }

    async fn load(&self) -> Result<kube::Config, String> {
        let chosen_file = self.kubeconfig.as_ref().filter(|path| !path.is_empty());
        let files = chosen_file.map_or_else(default_files, |path| vec![path.into()]);
        // A file that the flag names must exist, and the others may be missing.
        let found = files.iter().filter(|file| chosen_file.is_some() || !matches!(file.try_exists(), Ok(false)));
        let mut kubeconfig = Kubeconfig::default();
        for file in found {
            kubeconfig = merge(kubeconfig, file)?;
        }
        let Some(context) = non_empty(&self.context).or(kubeconfig.current_context.clone()) else {
            let in_pod = chosen_file.is_none().then(kube::Config::incluster).and_then(Result::ok);
            let paths = text::some_of(files.iter().map(|file| file.to_string_lossy()));
            return in_pod.ok_or(format!("no current context was found in [{paths}]"));
        };
        let proxy_url = proxy_url_of(&kubeconfig, &context);
        let options = KubeConfigOptions { context: Some(context), ..KubeConfigOptions::default() };
        let mut config =
            kube::Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(|error| match error {
                KubeconfigError::LoadContext(name) => format!("the kubeconfig has no context named {name}"),
                other => other.to_string(),
            })?;
        config.proxy_url = proxy(&config, proxy_url)?;
        Ok(config)
    }
}

fn non_empty(value: &Option<String>) -> Option<String> {
    value.clone().filter(|text| !text.is_empty())
}

fn default_files() -> Vec<PathBuf> {
    match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    }
}

fn merge(earlier: Kubeconfig, file: &Path) -> Result<Kubeconfig, String> {
    let describe = |error: KubeconfigError| match error {
        KubeconfigError::ReadConfig(cause, _) => format!("cannot read {}: {cause}", file.display()),
        // The lines after the first quote the file, which holds credentials.
        other => format!("cannot read {}: {}", file.display(), other.to_string().lines().next().unwrap_or_default()),
    };
    let mut next = Kubeconfig::read_from(file).map_err(describe)?;
    // kubectl writes an empty current context, which must not hide that of a later file.
    next.current_context = non_empty(&next.current_context);
    earlier.merge(next).map_err(describe)
}

fn proxy_url_of(kubeconfig: &Kubeconfig, context: &str) -> Option<String> {
    let context = kubeconfig.contexts.iter().find(|named| named.name == context)?.context.as_ref()?;
    let cluster = kubeconfig.clusters.iter().find(|named| named.name == context.cluster)?.cluster.as_ref()?;
    non_empty(&cluster.proxy_url)
}

/// A kubeconfig's `proxy-url` holds whatever `NO_PROXY` says. `HTTPS_PROXY` holds only for HTTPS to another machine.
fn proxy(config: &kube::Config, proxy_url: Option<String>) -> Result<Option<Uri>, String> {
    let is_remote_https = config.cluster_url.scheme_str() == Some("https") && !is_loopback(&config.cluster_url);
    let proxy = match proxy_url {
        Some(url) => Some(url.parse().map_err(|error| format!("the proxy-url is not valid: {error}"))?),
        None => config.proxy_url.clone().filter(|_| is_remote_https),
    };
    proxy.as_ref().map(with_defaults).transpose()
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Adds the scheme and the port that kubectl assumes.
fn with_defaults(proxy: &Uri) -> Result<Uri, String> {
    let authority = proxy.authority().ok_or("the proxy's URL has no host")?.as_str();
    let url = match proxy.scheme_str().unwrap_or("http") {
        "socks5" | "socks5h" if authority.contains('@') => {
            return Err("a SOCKS proxy with a user name is not supported".to_owned());
        }
        "socks5" | "socks5h" if proxy.port().is_none() => format!("socks5://{authority}:1080"),
        scheme @ ("socks5" | "socks5h" | "http" | "https") => format!("{scheme}://{authority}"),
        scheme => return Err(format!("the proxy's scheme is {scheme}, and must be http, https or socks5")),
    };
    url.parse().map_err(|error| format!("the proxy's URL is not valid: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_is_the_one_that_kubectl_would_use() {
        for (server, variable, proxy_url, expected) in [
            ("https://api.test", Some("proxy.test:3128"), None, Some("http://proxy.test:3128/")),
            ("https://api.test", None, Some("socks5://proxy.test"), Some("socks5://proxy.test:1080/")),
            ("https://127.0.0.1", None, Some("http://a:b@proxy.test"), Some("http://a:b@proxy.test/")),
            ("http://api.test", Some("http://proxy.test"), None, None),
            ("https://localhost:6443", Some("http://proxy.test"), None, None),
            ("https://[::1]:6443", Some("http://proxy.test"), None, None),
        ] {
            let mut config = kube::Config::new(server.parse().unwrap());
            config.proxy_url = variable.map(|url| url.parse().unwrap());
            let chosen = proxy(&config, proxy_url.map(str::to_owned)).unwrap();
            assert_eq!(chosen.map(|url| url.to_string()).as_deref(), expected, "{server}");
        }
    }
}
