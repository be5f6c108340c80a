//! Layers that are unpacked side by side, which takes containerd 2.2 or later.

use std::collections::BTreeMap;

use tar::EntryType;

use super::super::files::tree_on;
use super::super::{pulling_pod, until_nothing_is_left};
use crate::skip_unless;
use crate::support::crafted::{Compression, Layer, layer, push, tar};
use crate::support::*;

const SIDE_BY_SIDE: &str = "beside the layers below it";

fn can_rebase() -> bool {
    env("CLUSTER_DRIVER") == "local"
        && ctr(node(1), &["plugins", "list", "--detailed", "id==overlayfs"]).contains("rebase")
}

/// What a layer has at one path.
#[derive(Clone, Debug)]
enum Entry {
    Folder,
    File,
    Symlink(String),
    HardLink(String),
}

/// An archive of just these entries, so with no folder that is not among them. Owners, modes and attributes are random.
fn archive(entries: &[(&str, Entry)], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, entry) in entries {
        let mut header = tar::Header::new_ustar();
        header.set_mode([0o755, 0o700, 0o1777, 0o2750, 0o4711][random.usize(..5)]);
        header.set_uid(random.u64(..3) * 500);
        header.set_gid(random.u64(..3) * 500);
        header.set_mtime(1);
        let content = if let Entry::File = entry { random.u64(..).to_string() } else { String::new() };
        header.set_size(content.len() as u64);
        if matches!(entry, Entry::File | Entry::Folder) && !path.contains(".wh.") && random.bool() {
            builder.append_pax_extensions([("SCHILY.xattr.user.note", random.u8(..).to_string().as_bytes())]).unwrap();
        }
        header.set_entry_type(match entry {
            Entry::Folder => EntryType::Directory,
            Entry::File => EntryType::Regular,
            Entry::Symlink(_) => EntryType::Symlink,
            Entry::HardLink(_) => EntryType::Link,
        });
        match entry {
            Entry::Symlink(target) | Entry::HardLink(target) => builder.append_link(&mut header, path, target),
            Entry::Folder | Entry::File => builder.append_data(&mut header, path, content.as_bytes()),
        }
        .unwrap();
    }
    builder.into_inner().unwrap()
}

/// Its paths are few, so that layers often replace, hide and imply what those below them have.
fn random_layer(random: &mut fastrand::Rng) -> Vec<u8> {
    let (mut entries, lists_folders) = (BTreeMap::<String, Entry>::new(), random.u8(..3) > 0);
    for _ in 0..random.usize(1..8) {
        let mut names: Vec<_> =
            (0..random.usize(1..4)).map(|_| random.choice(["a", "b", "c"]).unwrap().to_owned()).collect();
        let (last, plain_path) = (names.len() - 1, names.join("/"));
        let files: Vec<_> =
            entries.iter().filter(|(path, it)| matches!(it, Entry::File) && !path.contains(".wh.")).collect();
        let entry = match random.u8(..7) {
            0 => Entry::Folder,
            1 => Entry::Symlink(random.choice(["/many", "../base", "nowhere"]).unwrap().to_owned()),
            // An archive is written in the order of its paths, and a link must come after its target.
            2 if let Some((target, _)) = files.iter().find(|(path, _)| **path < plain_path) => {
                Entry::HardLink(target.to_string())
            }
            3 => (names[last] = format!(".wh.{}", names[last]), Entry::File).1,
            4 if last > 0 => (names[last] = ".wh..wh..opq".to_owned(), Entry::File).1,
            _ => Entry::File,
        };
        let folders: Vec<_> = (1..names.len()).map(|length| names[..length].join("/")).collect();
        let is_taken = |path: &String| entries.keys().any(|other| other.replace(".wh.", "").starts_with(path));
        let is_no_folder = |path: &String| {
            entries.iter().any(|(other, entry)| other.replace(".wh.", "") == *path && !matches!(entry, Entry::Folder))
        };
        if !is_taken(&plain_path) && !folders.iter().any(is_no_folder) {
            // containerd refuses a folder that is implied below what a lower layer has as a file.
            entries.extend(folders.into_iter().skip(usize::from(!lists_folders)).map(|path| (path, Entry::Folder)));
            entries.insert(names.join("/"), entry);
        }
    }
    archive(&Vec::from_iter(entries.iter().map(|(path, entry)| (path.as_str(), entry.clone()))), random)
}

/// Puts a base below the layers that lands last and takes long to unpack, and enough above them to be worth the worker's while.
fn image_with(name: String, archives: &[Vec<u8>], compression: Compression) -> String {
    let base = tar("head -c 7M /dev/urandom >base; mkdir many; cd many; seq 8000 | xargs touch", &[]);
    let top = tar("head -c 5M /dev/urandom >top; touch .wh.many", &[]);
    let layers = [&base].into_iter().chain(archives).chain([&top]).map(|it| layer(it, compression));
    push(&name, &layers.collect::<Vec<_>>())
}

/// Runs a job on one node, and returns its status and its workers' logs.
fn pull_to(number: usize, image: &str) -> (Value, String) {
    let spec = json!({"pull": [image], "nodeNames": [node(number)], "pullMethod": "Runtime", "retries": 0});
    let job = start_job(&format!("unpack-{}", fastrand::u32(..)), spec);
    let status = final_status(&job);
    until_nothing_is_left(&job, image, &[node(number)]);
    (status, pods_of(&job.uid).iter().map(|pod| log_of(pod, "worker")).collect())
}

/// Has a worker unpack the image as an origin, and another as a peer. Returns their logs, and the tree that they share
/// with containerd's own pull.
fn compare_trees(name: &str, archives: &[Vec<u8>], compression: Compression) -> ([String; 2], String) {
    let registry = SlowRegistry::per_connection(4 * MIB);
    let image = &image_with(registry.name(&format!("unpacking/{name}:1")), archives, compression);
    let spec = json!({"pull": [image], "nodeNames": [node(2), node(3)], "parallelism": 1, "pullMethod": "Runtime"});
    let job = start_job(&format!("unpack-{}", fastrand::u32(..)), spec);
    assert!(ends(&job, "Completed")["bytesFromPeers"].as_u64() > Some(5 * MIB));
    until_nothing_is_left(&job, image, nodes());
    let pods = pods_of(&job.uid);
    let log_on = |number| {
        pods.iter().filter(|it| it["spec"]["nodeName"] == node(number)).map(|it| log_of(it, "worker")).collect()
    };
    let logs = [2, 3].map(log_on);

    let _pod = pulling_pod("default", node(1), image);
    eventually("containerd's own pull", || has(node(1), image));
    // A folder that no layer lists has the time at which it was made.
    let [own, origins, peers] = [1, 2, 3].map(|number| tree_on(node(number), image, "--mtime=@2 --clamp-mtime"));
    assert_eq!((&origins, &peers), (&own, &own), "{image}: {logs:#?}");
    (logs, own)
}

fn small_images() -> Undo {
    helm_values(json!({"share": {"minSize": "4Mi"}}))
}

#[test]
fn an_origin_and_a_peer_get_the_tree_of_containerds_own_pull_whatever_the_layers_do() {
    skip_unless!(can_rebase(), "it needs containerd 2.2 or later");
    use Entry::*;
    let (_values, random) = (small_images(), &mut fastrand::Rng::with_seed(1));
    let lower = [
        ("gone", File),
        ("first", File),
        ("second", HardLink("first".to_owned())),
        ("opaque", Folder),
        ("opaque/hidden", File),
        ("implied", Folder),
        ("implied/deeper", Folder),
        ("replaced", Folder),
        ("replaced/old", File),
    ];
    let repeated = archive(&[("twice", File), (".wh.between", File)], random);
    let archives = [
        archive(&lower, random),
        archive(&[(".wh.gone", File), ("opaque", Folder), ("opaque/.wh..wh..opq", File), ("opaque/new", File)], random),
        archive(&[("implied/deeper/file", File)], random),
        repeated.clone(),
        archive(&[("replaced", Symlink("opaque".to_owned())), ("between", File)], random),
        repeated,
    ];
    for compression in [Compression::Gzip, Compression::Zstd] {
        let (logs, tree) = compare_trees(&format!("{compression:?}").to_lowercase(), &archives, compression);
        assert_says(
            &tree,
            &["second link to", "opaque/new", "implied/deeper/file", "replaced -> opaque", "twice", "user.note"],
        );
        assert!(["gone", "hidden", "between", "many"].iter().all(|name| !tree.contains(name)), "{tree}");
        logs.iter().for_each(|log| {
            assert_says(log, &[SIDE_BY_SIDE, "in order: it has files in a folder that it does not list"])
        });
    }

    // overlayfs has no link from one layer into another, so containerd's own pull refuses this too.
    let archives = [archive(&lower, random), archive(&[("third", HardLink("first".to_owned()))], random)];
    let image = image_with(reference("unpacking/linked:1"), &archives, Compression::Gzip);
    let pod = pulling_pod("default", node(1), &image);
    pod.until_event(&["Failed", "link "]);
    assert_says(pull_to(2, &image).0["failures"][0]["message"].text(), &["link "]);
    assert!(!has(node(2), &image));
}

#[test]
fn random_stacks_of_layers_get_the_tree_of_containerds_own_pull() {
    skip_unless!(can_rebase(), "it needs containerd 2.2 or later");
    let (_values, mut side_by_side) = (small_images(), 0);
    let first_seed = std::env::var("TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    for seed in first_seed..first_seed + 8 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let archives: Vec<_> = (0..12).map(|_| random_layer(random)).collect();
        let compression = [Compression::Gzip, Compression::Zstd][seed as usize % 2];
        let (logs, _) = compare_trees(&format!("seed-{seed}"), &archives, compression);
        side_by_side += logs.concat().matches(SIDE_BY_SIDE).count();
    }
    report(&format!("the random stacks had {side_by_side} layers unpacked side by side"));
    assert!(side_by_side >= 40);
}

/// Each layer is a few MiB, and unpacks to `size`.
fn layers_of_zeros(size: &str) -> Vec<Layer> {
    let one =
        |number| crafted::sparse_layer(&format!("head -c 2M /dev/urandom >{number}; truncate -s {size} zeros{number}"));
    (0..4).map(one).collect()
}

fn unfinished_snapshots(node: &str) -> usize {
    ctr(node, &["snapshots", "list"]).matches("extract-").count()
}

#[test]
fn the_guard_stops_layers_that_are_written_together_and_a_parallelism_of_one_keeps_the_order() {
    skip_unless!(can_rebase(), "it needs containerd 2.2 or later");
    let (values, _node) = (small_images(), add_node(8, &["CLUSTER_NODE_DISK=8G"]));
    let image = push(&reference("unpacking/too-large:1"), &layers_of_zeros("3G"));
    let job = start_job("unpack-full", json!({"pull": [image], "nodeNames": ["node8"], "retries": 0}));
    let (mut fullest, mut most_at_once) = (0, 0);
    eventually("the job to end", || {
        (fullest, most_at_once) = (fullest.max(disk_percent("node8")), most_at_once.max(unfinished_snapshots("node8")));
        job.get()["status"]["phase"] == "Failed"
    });
    assert_eq!(final_status(&job)["failures"][0]["reason"], "DiskFull");
    assert!(most_at_once >= 2 && fullest < 85, "{most_at_once} layers at once, and a disk of {fullest}%");
    eventually("the room to come back", || disk_percent("node8") < 10);
    assert_eq!(node_object("node8").get().condition("DiskPressure")["status"], "False");

    drop(values);
    let _values = helm_values(json!({"share": {"minSize": "4Mi"}, "unpack": {"parallelism": 1}}));
    let (status, log) = pull_to(2, &image_with(reference("unpacking/in-order:1"), &[], Compression::Gzip));
    assert!(status["succeeded"] == 1 && !log.contains(SIDE_BY_SIDE), "{log}");
}

#[test]
fn a_worker_that_is_stopped_or_killed_leaves_no_snapshot() {
    skip_unless!(can_rebase(), "it needs containerd 2.2 or later");
    let (_values, image) = (small_images(), push(&reference("unpacking/interrupted:1"), &layers_of_zeros("2G")));
    let committed = || ctr(node(2), &["snapshots", "list"]).matches("Committed").count();
    complete("unpack-ready", json!({"remove": ["none"], "nodeNames": [node(2)]}));
    let before = committed();
    let start = |name| {
        let job = start_job(name, json!({"pull": [image], "nodeNames": [node(2)]}));
        eventually("two layers at once", || unfinished_snapshots(node(2)) >= 2);
        job
    };
    let stopped = start("unpack-stopped");
    stopped.delete("Foreground");
    stopped.until_gone();
    eventually("its snapshots to go", || unfinished_snapshots(node(2)) == 0 && committed() <= before);

    let killed = start("unpack-killed");
    let is_running = |pod: &Value| pod["status"]["phase"] == "Running";
    signal(&until("its worker", || pods_of(&killed.uid).into_iter().find(is_running).ok_or("none runs")), "KILL");
    ends(&killed, "Completed");
    until_nothing_is_left(&killed, &image, &[node(2)]);
    eventually("only the image's snapshots to be left", || {
        unfinished_snapshots(node(2)) == 0 && committed() <= before + 4
    });
    complete("unpack-removal", json!({"remove": [image], "nodeNames": [node(2)]}));
}
