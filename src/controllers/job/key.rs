//! A job's key, by which its workers know each other and the manager knows them.

use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;

use super::logs::with_retries;
use super::names::secret_name;
use crate::api::{ImageJob, Kind};
use crate::cluster::ApiClient;
use crate::https::{self, Identity};
use crate::pods::{JOB_UID_LABEL, MANAGED_BY, MANAGED_BY_LABEL};
use crate::protocol::{CERTIFICATE_FILE, KEY_FILE};

/// Puts a new key into a Secret that the job owns, and returns the hash of its token. The manager keeps nothing else.
pub async fn create(api: &ApiClient, job: &ImageJob, namespace: &str) -> Result<String, https::Error> {
    let identity = Identity::generate()?;
    let token_hash = https::token_hash(&identity.token());
    let labels = [(MANAGED_BY_LABEL, MANAGED_BY), (JOB_UID_LABEL, &job.metadata.uid)];
    let secret = Secret {
        metadata: ObjectMeta {
            name: Some(secret_name(job, &token_hash)),
            namespace: Some(namespace.to_owned()),
            labels: Some(labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into()),
            owner_references: Some(vec![Kind::IMAGE_JOB.controller(&job.metadata).into()]),
            ..ObjectMeta::default()
        },
        immutable: Some(true),
        type_: Some("kubernetes.io/tls".to_owned()),
        string_data: Some(
            [(CERTIFICATE_FILE.to_owned(), identity.certificate), (KEY_FILE.to_owned(), identity.key)].into(),
        ),
        data: None,
    };
    // A try that timed out may have created it.
    let create = async || match api.create(Kind::SECRET, &secret).await {
        Err(error) if !error.is_conflict() => Err(error),
        _ => Ok(()),
    };
    with_retries(create).await?;
    Ok(token_hash)
}
