//! Images that are put together by hand, and pushed to the open registry unchecked. Local driver only.

use std::io::Write;

use sha2::{Digest, Sha256};

use super::{OPEN_REGISTRY, Value, json, run};

#[derive(Clone, Copy, Debug)]
pub enum Compression {
    Gzip,
    Zstd,
}

#[derive(Clone)]
pub struct Layer {
    media_type: &'static str,
    content: Vec<u8>,
    pub diff_id: String,
}

pub fn digest_of(content: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(content))
}

/// An archive of what a shell script leaves in an empty folder. `options` are for tar.
pub fn tar(script: &str, options: &[&str]) -> Vec<u8> {
    let (root, archive) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let (folder, file) = (root.path().to_str().unwrap(), archive.path().to_str().unwrap());
    run("sh", &["-ec", &format!("cd \"$0\"; chmod 755 .; {script}"), folder]);
    run(
        "tar",
        &[&["-C", folder, "--format=pax", "--numeric-owner", "--sort=name", "-cf", file], options, &["."]].concat(),
    );
    std::fs::read(file).unwrap()
}

pub fn layer(tar: &[u8], compression: Compression) -> Layer {
    let (media_type, content) = match compression {
        Compression::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(tar).unwrap();
            ("layer.v1.tar+gzip", encoder.finish().unwrap())
        }
        Compression::Zstd => ("layer.v1.tar+zstd", zstd::encode_all(tar, 1).unwrap()),
    };
    Layer { media_type, content, diff_id: digest_of(tar) }
}

/// A layer of what a script leaves, which may be far too large for memory before it is compressed.
pub fn sparse_layer(script: &str) -> Layer {
    let (root, output) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let pack = format!("cd \"$0\"; {script}; tar -c . | gzip -1 >\"$1\"; tar -c . | sha256sum");
    let hash = run("sh", &["-ec", &pack, root.path().to_str().unwrap(), output.path().to_str().unwrap()]);
    Layer {
        media_type: "layer.v1.tar+gzip",
        content: std::fs::read(output).unwrap(),
        diff_id: format!("sha256:{}", &hash[..64]),
    }
}

impl Layer {
    pub fn digest(&self) -> String {
        digest_of(&self.content)
    }
}

/// Returns the response's Location.
fn send(method: &str, url: &str, content_type: &str, body: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, body).unwrap();
    let (header, data) = (format!("Content-Type: {content_type}"), format!("@{}", file.path().display()));
    run("curl", &["-sSf", "-X", method, "-H", &header, "--data-binary", &data, "-w", "%header{location}", url])
}

fn repository_and_tag(name: &str) -> (String, &str) {
    let (repository, tag) = name.split_once('/').unwrap().1.split_once(':').unwrap();
    (format!("http://{OPEN_REGISTRY}/v2/{repository}"), tag)
}

/// The image has no program to run.
pub fn push(name: &str, layers: &[Layer]) -> String {
    let (repository, tag) = repository_and_tag(name);
    let upload = |kind: &str, content: &[u8]| {
        let location = send("POST", &format!("{repository}/blobs/uploads/"), "application/octet-stream", &[]);
        let digest = digest_of(content);
        send("PUT", &format!("{location}&digest={digest}"), "application/octet-stream", content);
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": content.len()})
    };
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {"Labels": {"name": name}},
        "rootfs": {"type": "layers", "diff_ids": layers.iter().map(|it| it.diff_id.as_str()).collect::<Value>()},
    });
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type,
        "config": upload("config.v1+json", config.to_string().as_bytes()),
        "layers": layers.iter().map(|it| upload(it.media_type, &it.content)).collect::<Value>(),
    });
    send("PUT", &format!("{repository}/manifests/{tag}"), media_type, manifest.to_string().as_bytes());
    name.to_owned()
}

/// Leaves the image's manifest naming a layer that its repository does not have.
pub fn withdraw(name: &str, layer: &Layer) {
    send("DELETE", &format!("{}/blobs/{}", repository_and_tag(name).0, layer.digest()), "text/plain", &[]);
}

/// Copies an image of the open registry to the private one, digests and all.
pub fn copy_to_private(name: &str, path: &str) {
    let from = format!("docker://{OPEN_REGISTRY}/{}", name.split_once('/').unwrap().1);
    let (login, to) = (format!("--dest-creds=tester:{}", super::PASSWORD), format!("docker://10.88.0.1:5001/{path}"));
    let options = ["--quiet", "--preserve-digests", "--src-tls-verify=false", "--dest-tls-verify=false"];
    run("skopeo", &[&["--insecure-policy", "copy"], &options[..], &[&login, &from, &to]].concat());
}
