//! A look at a job whose nodes share layers. Local driver only.

use base64::Engine;

use super::{Json, MIB, NAMESPACE, Object, PASSWORD, SlowRegistry, Value, ctr, list, run, until};

/// An image's manifest, as the registry has it.
pub fn image_manifest(image: &str) -> Value {
    let (host, path) = image.split_once('/').unwrap();
    let (repository, tag) = path.split_once(':').unwrap();
    let port = if host.contains("cloud") { 5001 } else { 5000 };
    let url = format!("http://10.88.0.1:{port}/v2/{repository}/manifests/{tag}");
    let accept =
        "Accept: application/vnd.docker.distribution.manifest.v2+json, application/vnd.oci.image.manifest.v1+json";
    serde_json::from_str(&run("curl", &["-sSf", "-u", &format!("tester:{PASSWORD}"), "-H", accept, &url])).unwrap()
}

pub fn digests(manifest: &Value) -> Vec<String> {
    manifest["layers"].items().iter().map(|layer| layer["digest"].text().to_owned()).collect()
}

/// Which of these layers the node keeps in compressed form.
pub fn blobs_on(node: &str, digests: &[String]) -> Vec<String> {
    let all = ctr(node, &["content", "list", "--quiet"]);
    digests.iter().filter(|digest| all.contains(*digest)).cloned().collect()
}

#[track_caller]
pub fn assert_copies(registry: &SlowRegistry, mebibytes: u64, range: std::ops::Range<f64>) {
    let copies = registry.take_copies(mebibytes * MIB);
    assert!(range.contains(&copies), "the registry served {copies:.2} copies");
}

/// Waits until this many nodes know the size of their pull, and returns the job's `status.pulling`.
pub fn until_all_pull(job: &Object, nodes: usize) -> Vec<Value> {
    let rows = |job: &Value| job["status"]["pulling"].items().to_vec();
    rows(&job.until("every node to pull", |job| rows(job).iter().filter(|row| row["bytesTotal"] != 0).count() == nodes))
}

/// The job's key as one PEM file, for curl.
pub fn key_of(job: &Object) -> tempfile::NamedTempFile {
    let query = format!("labelSelector=stowage.dev/job-uid={}", job.uid);
    let secret = until("the job's key", || list("v1", "Secret", NAMESPACE, &query).pop().ok_or("there is none"));
    assert_eq!(secret["immutable"], true);
    let part = |name: &str| base64::prelude::BASE64_STANDARD.decode(secret["data"][name].text()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [part("tls.crt"), part("tls.key")].concat()).unwrap();
    file
}
