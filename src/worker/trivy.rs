//! Runs Trivy, from its own image, against images in the node's runtime.

use std::process::Stdio;

use serde::Deserialize;
use tokio::process::Command;

use super::cri::Runtime;
use super::log::say;
use crate::image::StoredImage;
use crate::protocol::{
    Fault, Reason, Record, SCRATCH_DIR, SECRETS_DIR, SOCKET_PATH, Scan, Scanned, TrivyTask, Verdict, clip, short_id,
    some_of,
};

/// Marks an error that is not Trivy's own report of one.
const CRASHED: &str = "(crashed)";
const ANOTHER_IMAGE: &str = "the report is of another image";
/// Gravest first.
const SEVERITIES: [&str; 5] = ["CRITICAL", "HIGH", "MEDIUM", "LOW", "UNKNOWN"];

/// What came of trying one image.
#[derive(Debug, PartialEq)]
enum Attempt {
    Judged(Verdict),
    /// This node's runtime does not hand the image over, with Trivy's error. Another node's may.
    Unavailable(String),
}

/// An image that the runtime does not hand over gets no verdict, and the record's warning says why.
pub async fn scan(runtime: &Runtime, task: &TrivyTask, record: &mut Record) -> Result<(), Fault> {
    let source = image_source(&runtime.name)?;
    let cannot_run = |cause: String| {
        let what = if cause.contains(CRASHED) { "cannot run" } else { "has no vulnerability database" };
        Fault::new(Reason::ScannerFailed, format!("Trivy {what}: {cause}"))
    };
    trivy(task, &["--download-db-only".to_owned()]).await.map_err(cannot_run)?;
    let images = runtime.images().await?.into_iter().map(StoredImage::from);
    let (mut unavailable, mut first_cause) = (Vec::new(), None);
    for image in images.filter(|image| task.short_ids.iter().any(|id| id == short_id(&image.id))) {
        match scan_image(task, source, &image).await? {
            Attempt::Judged(verdict) => {
                say(&format!("Scanned {} {verdict:?}", image.title()));
                record.scanned.push(Scanned { image: image.title().to_owned(), id: image.id, verdict });
            }
            Attempt::Unavailable(cause) => {
                say(&format!("Cannot scan {} here: {cause}", image.title()));
                unavailable.push(image.title().to_owned());
                first_cause.get_or_insert(cause);
            }
        }
    }
    record.summary.warning = first_cause
        .map(|cause| Fault::new(Reason::CannotScan, format!("Trivy cannot read {}: {cause}", some_of(unavailable))));
    Ok(())
}

fn image_source(runtime: &str) -> Result<&'static str, Fault> {
    match runtime {
        // CRI-O's socket serves CRI alone, which has no call that exports an image.
        "cri-o" => Err(Fault::new(Reason::CannotScan, "Trivy cannot read images from CRI-O")),
        "docker" => Ok("docker"),
        _ => Ok("containerd"),
    }
}

/// A runtime may know an image by only some of its names, so each is tried until one works.
async fn scan_image(task: &TrivyTask, source: &str, image: &StoredImage) -> Result<Attempt, Fault> {
    let mut errors = Vec::new();
    for name in image.digests.iter().chain(&image.tags).chain([&image.id]) {
        let report = trivy(task, &scan_arguments(task, source, name)).await;
        match report.and_then(|json| judge(&json, &task.scan, &image.id)) {
            Ok(verdict) => return Ok(Attempt::Judged(verdict)),
            // A crash, a timeout or a missing database says nothing about the image.
            Err(error) if is_scanner_fault(&error.replace(name, "")) => {
                return Err(Fault::new(Reason::ScannerFailed, format!("while scanning {}: {error}", image.title())));
            }
            Err(error) => errors.push(error),
        }
    }
    Ok(blame(&errors))
}

/// Whether the errors under all of an image's names lie with the image. That verdict holds on every node and may remove
/// the image, so it needs an error from after Trivy had found the image and got its layers.
fn blame(errors: &[String]) -> Attempt {
    const NOT_FOUND: [&str; 2] = ["unable to find the specified image", ANOTHER_IMAGE];
    const NOT_EXPORTED: [&str; 3] = ["unable to export the image", "failed to copy the image", "rpc error"];
    let has_any = |error: &str, signs: &[&str]| signs.iter().any(|sign| error.contains(sign));
    if errors.iter().any(|error| error.contains("content digest") && error.contains("not found")) {
        let cause = "containerd does not have the layers, as when discard_unpacked_layers is on";
        return Attempt::Unavailable(cause.to_owned());
    }
    match errors.iter().find(|error| !has_any(error, &NOT_FOUND)) {
        Some(error) if has_any(error, &NOT_EXPORTED) => Attempt::Unavailable(clip(error, 300)),
        Some(error) => Attempt::Judged(Verdict::Unscannable(clip(error, 300))),
        None => Attempt::Unavailable(errors.first().map(|error| clip(error, 300)).unwrap_or_default()),
    }
}

fn is_scanner_fault(error: &str) -> bool {
    const SIGNS: [&str; 7] =
        [CRASHED, "context deadline exceeded", "timeout", "DB error", "Java DB", "no space left", "connection refused"];
    SIGNS.iter().any(|sign| error.contains(sign))
}

fn scan_arguments(task: &TrivyTask, source: &str, name: &str) -> Vec<String> {
    let severities = task.scan.severities.iter().map(|severity| format!("{severity:?}").to_uppercase());
    let lists = [
        ("severity", severities.collect::<Vec<_>>().join(",")),
        ("pkg-types", task.options.package_types.join(",")),
        ("ignore-status", task.options.ignored_statuses.join(",")),
        ("image-src", source.to_owned()),
    ];
    let mut arguments: Vec<_> = lists.into_iter().filter_map(|(flag, value)| option(flag, &value)).collect();
    arguments.extend(task.scan.ignore_unfixed.then(|| "--ignore-unfixed".to_owned()));
    arguments.extend(
        ["--skip-db-update", "--offline-scan", "--scanners=vuln", "--format=json", "--", name].map(str::to_owned),
    );
    arguments
}

fn option(flag: &str, value: &str) -> Option<String> {
    (!value.is_empty()).then(|| format!("--{flag}={value}"))
}

async fn trivy(task: &TrivyTask, arguments: &[String]) -> Result<Vec<u8>, String> {
    let options = &task.options;
    let mut command = Command::new("trivy");
    command.args([
        "image",
        "--quiet",
        &format!("--cache-dir={SCRATCH_DIR}/cache"),
        &format!("--timeout={}", options.image_timeout),
    ]);
    command
        .args(option("db-repository", &options.db_repository))
        .args(option("java-db-repository", &options.java_db_repository));
    // As variables, these are ignored by versions that do not have them.
    command.envs([
        ("TRIVY_SKIP_VERSION_CHECK", "true"),
        ("TRIVY_DISABLE_TELEMETRY", "true"),
        ("DOCKER_CONFIG", SECRETS_DIR),
    ]);
    command.envs([("CONTAINERD_ADDRESS", SOCKET_PATH), ("CONTAINERD_NAMESPACE", "k8s.io")]);
    command.env("DOCKER_HOST", format!("unix://{SOCKET_PATH}")).env("HOME", SCRATCH_DIR);
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|error| format!("trivy did not start {CRASHED}: {error}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let cause = errors
        .rsplit_once("FATAL")
        .map_or(&*errors, |(_, cause)| cause)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    match output.status.code() {
        Some(0) => Ok(output.stdout),
        Some(1) => Err(cause),
        _ => Err(format!("trivy ended with {} {CRASHED}: {cause}", output.status)),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Report {
    metadata: Metadata,
    results: Vec<Target>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    #[serde(rename = "ImageID")]
    image_id: String,
    #[serde(rename = "OS")]
    system: System,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct System {
    family: String,
    name: String,
    #[serde(rename = "EOSL")]
    end_of_life: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Target {
    vulnerabilities: Vec<Vulnerability>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Vulnerability {
    #[serde(rename = "VulnerabilityID")]
    id: String,
    pkg_name: String,
    severity: String,
}

fn judge(json: &[u8], scan: &Scan, id: &str) -> Result<Verdict, String> {
    let report: Report =
        serde_json::from_slice(json).map_err(|error| format!("unreadable report {CRASHED}: {error}"))?;
    // A tag may have moved since the image was listed.
    if short_id(&report.metadata.image_id) != short_id(id) {
        return Err(format!("{ANOTHER_IMAGE}, {}", report.metadata.image_id));
    }
    let mut found: Vec<_> = report.results.iter().flat_map(|target| &target.vulnerabilities).collect();
    found.sort_by_key(|each| (SEVERITIES.iter().position(|severity| *severity == each.severity), &each.id));
    let system = &report.metadata.system;
    let obsolete = (scan.end_of_life && system.end_of_life)
        .then(|| format!("{} {} is past its end of life", system.family, system.name));
    let found = found.iter().map(|each| format!("{} ({}, {})", each.id, each.severity, each.pkg_name));
    let findings = some_of(obsolete.into_iter().chain(found));
    Ok(if findings.is_empty() { Verdict::Clean } else { Verdict::Condemned(clip(&findings, 300)) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::hash;

    #[test]
    fn names_the_gravest_findings_first() {
        let found = |id, severity| json!({"VulnerabilityID": id, "PkgName": "lib", "Severity": severity});
        let report = json!({
            "Metadata": {"ImageID": hash(1), "OS": {"Family": "alpine", "Name": "3.10.0", "EOSL": true}},
            "Results": [{}, {"Vulnerabilities": [found("CVE-1", "LOW"), found("CVE-2", "CRITICAL")]}],
        })
        .to_string();
        let verdict = |end_of_life, id| judge(report.as_bytes(), &Scan { end_of_life, ..Scan::default() }, &hash(id));
        assert_eq!(verdict(false, 1), Ok(Verdict::Condemned("CVE-2 (CRITICAL, lib), CVE-1 (LOW, lib)".into())));
        assert!(matches!(verdict(true, 1), Ok(Verdict::Condemned(why)) if why.starts_with("alpine 3.10.0 is past")));
        assert!(verdict(false, 2).unwrap_err().contains("another image"));
    }

    #[test]
    fn only_an_image_that_trivy_got_hold_of_can_be_unscannable() {
        let unknown =
            r#"unable to find the specified image "x" in ["containerd"]: image not found in containerd store"#;
        let discarded = "failed to copy the image: failed to get reader: content digest sha256:1: not found";
        let corrupt = "failed to analyze layer: walk error: archive/tar: invalid tar header";
        for (errors, is_the_images_fault) in [
            (vec![discarded, unknown], false),
            (vec![corrupt, discarded], false),
            (vec![unknown, unknown], false),
            (vec![ANOTHER_IMAGE, unknown], false),
            (vec!["unable to open: failed to copy the image: input/output error", unknown], false),
            (vec![unknown, corrupt, unknown], true),
        ] {
            let attempt = blame(&Vec::from_iter(errors.iter().map(|error| error.to_string())));
            let expected = is_the_images_fault.then(|| Attempt::Judged(Verdict::Unscannable(corrupt.into())));
            assert_eq!(Some(attempt).filter(|it| matches!(it, Attempt::Judged(_))), expected, "{errors:?}");
        }
    }

    #[test]
    fn a_node_with_crio_cannot_be_scanned() {
        assert_eq!(image_source("cri-o").unwrap_err().reason, Reason::CannotScan);
    }

    #[test]
    fn a_scanner_that_prints_no_report_has_crashed() {
        assert!(is_scanner_fault(&judge(b"", &Scan::default(), &hash(1)).unwrap_err()));
    }
}
