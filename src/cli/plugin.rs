//! What the failure of a kubeconfig's credential plugin means to a user.

use std::error::Error;
use std::io::ErrorKind;

use kube::client::AuthError;
use kube::config::ExecConfig;

use crate::api::text;

/// `None` if the plugin is not the cause. Its standard output is never shown, since that may hold a token.
pub fn failure(plugin: &ExecConfig, error: &kube::Error) -> Option<String> {
    let mut causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let what = match causes.find_map(|cause| cause.downcast_ref::<AuthError>())? {
        AuthError::AuthExecStart(cause) if cause.kind() == ErrorKind::NotFound => {
            with_detail("is not installed", plugin.install_hint.as_deref().unwrap_or_default())
        }
        AuthError::AuthExecStart(cause) => format!("cannot be started: {cause}"),
        // An interactive plugin has written to our standard error itself, and nothing of that is in `out`.
        AuthError::AuthExecRun { out, .. } => {
            with_detail(&format!("failed ({})", out.status), &String::from_utf8_lossy(&out.stderr))
        }
        AuthError::AuthExecParse(_) | AuthError::ExecPluginFailed => "printed no valid ExecCredential".to_owned(),
        AuthError::MalformedTokenExpirationDate(cause) => format!("printed an expiry that is not valid: {cause}"),
        _ => return None,
    };
    Some(format!("the kubeconfig's credential plugin {} {what}", plugin.command.as_deref()?))
}

fn with_detail(what: &str, detail: &str) -> String {
    if detail.trim().is_empty() { what.to_owned() } else { format!("{what}: {}", text::clip(detail, 1000)) }
}
