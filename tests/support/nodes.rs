//! Nodes, their runtimes, and images for them.

use std::sync::LazyLock;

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

/// Which of the first nodes have an image, by number.
pub fn holders(image: &str) -> Vec<usize> {
    (1..=nodes().len()).filter(|number| has(node(*number), image)).collect()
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

/// A static busybox, for [`image_of`].
pub fn busybox() -> Vec<u8> {
    let tools = std::env::var("CLUSTER_TOOLS").unwrap_or("/var/tmp/stowage-tools".to_owned());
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
