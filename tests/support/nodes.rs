//! Nodes, their runtimes, and images for them.

use std::sync::LazyLock;

use sha2::{Digest, Sha256};

use super::{CLUSTER, Json, Object, Undo, Value, cluster, env, json, list, run, undo};

static NODES: LazyLock<Vec<String>> = LazyLock::new(|| {
    list("v1", "Node", "", "").iter().map(|node| node["metadata"]["name"].text().to_owned()).collect()
});

/// The nodes that the cluster began with; there are at least three.
pub fn nodes() -> &'static [String] {
    &NODES
}

/// Counted from 1.
pub fn node(number: usize) -> &'static str {
    &nodes()[number - 1]
}

pub fn node_object(name: &str) -> Object {
    Object::named("v1", "Node", "", name)
}

/// Labels a node until the result is dropped.
pub fn label(node: &str, key: &str, value: &str) -> Undo {
    let (node, key) = (node_object(node), key.to_owned());
    node.patch(json!({"metadata": {"labels": {&key: value}}}));
    undo(move || drop(node.try_patch("", &json!({"metadata": {"labels": {key: Value::Null}}}))))
}

/// Starts `node{number}`, and waits for it to be Ready. `settings` are such as `CLUSTER_NODE_DISK=600M`.
pub fn add_node(number: usize, settings: &[&str]) -> Undo {
    nodes();
    let number = number.to_string();
    run("env", &[settings, &[CLUSTER, "add_node", &number]].concat());
    undo(move || drop(cluster(&["remove_node", &number])))
}

/// The same for a node that has this label and these taints from its first moment: a kubelet takes over its Node.
pub fn join_pool(number: usize, pool: &str, taints: &[&str], settings: &[&str]) -> Undo {
    nodes();
    let taints: Value = taints.iter().map(|key| json!({"key": key, "effect": "NoSchedule"})).collect();
    let metadata = json!({"name": format!("node{number}"), "labels": {"pool": pool}});
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}});
    super::request("POST", &super::collection("v1", "Node", ""), "application/json", &node).unwrap();
    add_node(number, settings)
}

/// Only Debian can install every version.
pub fn has_containerd(version: &str) -> bool {
    std::path::Path::new(&format!("{}/containerd-{version}", env("CLUSTER_TOOLS"))).exists()
}

/// Runs `ctr` on a node.
#[track_caller]
pub fn ctr(node: &str, arguments: &[&str]) -> String {
    cluster(&[&["on_node", node, "ctr", "-n", "k8s.io"], arguments].concat())
}

/// Every name and ID in the node's runtime.
pub fn images_on(node: &str) -> Vec<String> {
    ctr(node, &["images", "ls", "-q"]).lines().map(str::to_owned).collect()
}

pub fn has(node: &str, image: &str) -> bool {
    images_on(node).iter().any(|name| name == image)
}

/// The digest that a name has in a node's runtime.
pub fn digest_on(node: &str, image: &str) -> Option<String> {
    let listing = ctr(node, &["images", "ls", &format!("name=={image}")]);
    listing.split_whitespace().find(|word| word.starts_with("sha256:")).map(str::to_owned)
}

/// Which of the first nodes have an image, by number.
pub fn holders(image: &str) -> Vec<usize> {
    (1..=nodes().len()).filter(|number| has(node(*number), image)).collect()
}

/// How full the disk of a node that has `CLUSTER_NODE_DISK` set to a size is, as its kubelet reckons.
pub fn disk_percent(node: &str) -> u64 {
    percent_used(&cluster(&["on_node", node, "stat", "--file-system", "--format=%b %a", "/var/lib"]))
}

/// Fills such a disk to about this level, with the file `/var/lib/ballast`.
pub fn fill_disk(node: &str, percent: u64) {
    let blocks = cluster(&["on_node", node, "stat", "--file-system", "--format=%b", "/var/lib"]);
    let bytes = blocks.trim().parse::<u64>().unwrap() * 4096 / 100 * (percent - disk_percent(node));
    cluster(&["on_node", node, "fallocate", "--length", &bytes.to_string(), "/var/lib/ballast"]);
}

/// From a line of `stat`: all blocks, and those that are available.
pub fn percent_used(line: &str) -> u64 {
    let [all, free] = line.split_whitespace().map(|it| it.parse::<u64>().unwrap()).collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    ((all - free) * 100).div_ceil(all)
}

/// Gives a node's runtime a manifest with no layers for each name and config. Local driver only.
pub fn import(node: &str, images: impl IntoIterator<Item = (String, Value)>) {
    let layout = tempfile::tempdir_in(env("CLUSTER_DIR")).unwrap();
    let (root, blobs) = (layout.path().to_str().unwrap(), layout.path().join("blobs/sha256"));
    std::fs::create_dir_all(&blobs).unwrap();
    let blob = |kind: &str, content: Value| {
        let text = content.to_string();
        let hash = format!("{:x}", Sha256::digest(&text));
        std::fs::write(blobs.join(&hash), &text).unwrap();
        json!({"mediaType": format!("application/vnd.oci.image.{kind}.v1+json"), "digest": format!("sha256:{hash}"), "size": text.len()})
    };
    let manifest = |(name, config): (String, Value)| {
        let (config, annotations) = (blob("config", config), json!({"io.containerd.image.name": name}));
        let mut manifest =
            blob("manifest", json!({"schemaVersion": 2, "config": config, "layers": [], "annotations": annotations}));
        manifest["annotations"] = annotations;
        manifest
    };
    let index = json!({"schemaVersion": 2, "manifests": images.into_iter().map(manifest).collect::<Value>()});
    std::fs::write(layout.path().join("index.json"), index.to_string()).unwrap();
    std::fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
    let archive = format!("{root}/images.tar");
    run("tar", &["-C", root, "-cf", &archive, "blobs", "index.json", "oci-layout"]);
    ctr(node, &["images", "import", "--no-unpack", "--all-platforms", &archive]);
}

/// Puts a new sample image on a node from an archive, under a name that no registry has. Local driver only.
pub fn side_load(node: &str, path: &str) -> String {
    let (name, source) = (reference(path), format!("side-loaded/{}:1", fastrand::u32(..)));
    sample(&source);
    let folder = tempfile::tempdir_in(env("CLUSTER_DIR")).unwrap();
    let archive = format!("{}/image.tar", folder.path().display());
    let (from, to) = (format!("docker://{OPEN_REGISTRY}/{source}"), format!("docker-archive:{archive}:{name}"));
    run("skopeo", &["--insecure-policy", "copy", "--quiet", "--src-tls-verify=false", &from, &to]);
    ctr(node, &["images", "import", &archive]);
    name
}

/// Where the open registry listens. Local driver only.
pub const OPEN_REGISTRY: &str = "10.88.0.1:5000";

/// A full name in the open registry. Nothing is pushed.
pub fn reference(path: &str) -> String {
    format!("{}/{path}", env("CLUSTER_REGISTRY"))
}

/// Pushes a small image that runs until it is stopped, and returns its full name. Each push has a new ID.
pub fn sample(path: &str) -> String {
    sample_at(&reference(path), 0)
}

/// The same under a full name, padded with random data. `tests/cluster/images.sh` lists the registries.
pub fn sample_at(name: &str, mebibytes: u32) -> String {
    cluster(&["sample", name, &mebibytes.to_string()]);
    name.to_owned()
}

/// Pushes an image of these executable files alone.
pub fn image_of(name: &str, files: &[(&str, &[u8])], entrypoint: &[&str]) -> String {
    use std::os::unix::fs::PermissionsExt;
    let root = tempfile::tempdir().unwrap();
    std::fs::set_permissions(root.path(), PermissionsExt::from_mode(0o755)).unwrap();
    for (path, content) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    cluster(&[&["push", name, root.path().to_str().unwrap()], entrypoint].concat());
    name.to_owned()
}

/// A layer of random data, which images can have in common.
#[derive(Clone, Copy)]
pub struct Layer {
    seed: u64,
    pub bytes: u64,
}

impl Layer {
    pub fn of(mebibytes: u64) -> Self {
        Self { seed: fastrand::u64(..), bytes: mebibytes << 20 }
    }
}

/// Pushes an image of these layers, which has no program to run.
pub fn layered(name: &str, layers: &[Layer]) -> String {
    push_layers(name, layers, false)
}

/// The same, with a program in the first layer. It runs until it is stopped.
pub fn runnable(name: &str, layers: &[Layer]) -> String {
    push_layers(name, layers, true)
}

fn push_layers(name: &str, layers: &[Layer], runs: bool) -> String {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;
    let folder = |layer: &Layer| {
        let (root, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(layer.seed));
        std::fs::set_permissions(root.path(), PermissionsExt::from_mode(0o755)).unwrap();
        let mut file = std::fs::File::create(root.path().join(layer.seed.to_string())).unwrap();
        let mut block = vec![0; 1 << 20];
        // gzip looks back only 32 KiB, so a repeated block does not compress.
        random.fill(&mut block);
        (0..layer.bytes >> 20).for_each(|_| file.write_all(&block).unwrap());
        root
    };
    let folders: Vec<_> = layers.iter().map(folder).collect();
    let paths: Vec<_> = folders.iter().map(|folder| folder.path().to_str().unwrap()).collect();
    let program = format!("{}/sleep", paths[0]);
    if runs {
        std::fs::write(&program, busybox()).unwrap();
        std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let entrypoint: &[&str] = if runs { &["/sleep", "2147483647"] } else { &[] };
    cluster(&[&["push", name, &paths.join(":")], entrypoint].concat());
    name.to_owned()
}

/// A static busybox, for [`image_of`].
pub fn busybox() -> Vec<u8> {
    let tools = env("CLUSTER_TOOLS");
    ["bin", "usr/bin"].iter().find_map(|folder| std::fs::read(format!("{tools}/debian/{folder}/busybox")).ok()).unwrap()
}

pub const PASSWORD: &str = "open-sesame";

/// A pull secret for `private.test`.
pub fn pull_secret(namespace: &str, name: &str, password: &str) -> Object {
    let config = json!({"auths": {"private.test": {"username": "tester", "password": password}}});
    super::create(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": namespace},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": config.to_string()},
    }))
}
