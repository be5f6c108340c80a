//! What a worker unpacks is what containerd's own pull would.

use super::*;
use crate::local_only;
use crate::support::crafted::{Compression, layer, push, tar};

/// Every file of an image on a node, with its type, mode, owner, links and extended attributes, and a hash of it all.
/// `options` are for tar.
pub fn tree_on(node: &str, image: &str, options: &str) -> String {
    let script = r#"folder=$(mktemp -d); ctr -n k8s.io images mount "$0" "$folder" >/dev/null
        pack() { tar -C "$folder" --xattrs --xattrs-include='*' --numeric-owner --sort=name --pax-option=delete=atime,delete=ctime $options -c .; }
        options=$1
        pack | tar --xattrs --xattrs-include='*' --numeric-owner -tvv; pack | tar -xO | sha256sum
        find "$folder" -type f -printf '%P has %n links\n' | sort
        ctr -n k8s.io images unmount --rm "$folder" >/dev/null; rmdir "$folder""#;
    // The root's time is that of the mount.
    cluster(&["on_node", node, "sh", "-ec", script, image, options]).split_once('\n').unwrap().1.to_owned()
}

#[test]
fn a_node_that_was_fed_has_the_files_of_containerds_own_pull() {
    local_only!();
    for compression in [Compression::Gzip, Compression::Zstd] {
        let base = "head -c 5M /dev/urandom >data; mkdir -p opaque/old sticky becomes-link; chmod 1777 sticky
            echo a >gone; echo b >opaque/hidden; echo c >first; ln first second; chmod 4750 first; ln -s first link; mkfifo pipe";
        let upper =
            "mkdir opaque; touch .wh.gone opaque/.wh..wh..opq opaque/new; rmdir becomes-link 2>/dev/null || true
            ln -s sticky becomes-link";
        let layers = [
            tar(base, &["--owner=123", "--group=456"]),
            tar(upper, &[]),
            tar("echo d >noted; chmod 600 noted", &["--pax-option=SCHILY.xattr.user.note:=kept"]),
        ];
        let name = format!("files-{compression:?}").to_lowercase();
        let registry = SlowRegistry::open(Some(4 * MIB));
        let image = push(&registry.name(&format!("share/{name}:1")), &layers.map(|it| layer(&it, compression)));
        let (job, first) = super::faults::paused_after_one_node(&name, &registry, &image);
        // The other nodes can now finish only by being fed.
        registry.trickle_after(0);
        job.patch(json!({"spec": {"parallelism": 2}}));
        assert_eq!(ends(&job, "Completed")["bytesFromPeers"].as_u64().unwrap() / MIB, 10);
        until_nothing_is_left(&job, &image, nodes());

        // A node that downloads every layer leaves the unpacking to its runtime's pull.
        let own = tree_on(first["spec"]["nodeName"].text(), &image, "");
        assert_says(&own, &["-rwsr-x--- ", "123/456", "second link to", "user.note", "opaque/new", "becomes-link ->"]);
        assert!(!own.contains("gone") && !own.contains("hidden"), "{own}");
        nodes().iter().for_each(|node| assert_eq!(tree_on(node, &image, ""), own, "{node}"));
        // A containerd that cannot rebase a snapshot would store it without its parent.
        let can_rebase = ctr(node(1), &["plugins", "list", "--detailed", "id==overlayfs"]).contains("rebase");
        let logs: String = pods_of(&job.uid).iter().map(|pod| log_of(pod, "worker")).collect();
        assert!(logs.contains("Received") && (can_rebase || !logs.contains("beside the layers below")), "{logs}");
    }
}

#[test]
fn a_layer_with_a_wrong_diff_id_is_never_committed() {
    local_only!();
    let registry = SlowRegistry::open(RATE);
    let mut forged = layer(&tar("head -c 5M /dev/urandom >data", &[]), Compression::Gzip);
    forged.diff_id = crafted::digest_of(b"the base of another image");
    // The forged layer is fed and unpacked while the origin's pull still waits for the one below it.
    let below = layer(&tar("head -c 5M /dev/urandom >below", &[]), Compression::Gzip);
    let chain_id = crafted::digest_of(format!("{} {}", below.diff_id, forged.diff_id).as_bytes());
    let image = push(&registry.name("share/forged:1"), &[below, forged]);
    let job = start_job("share-forged", json!({"pull": [image], "pullMethod": "Runtime", "retries": 0}));
    let status = ends(&job, "Failed");
    assert_eq!(status["failed"], 3);
    assert_says(status["failures"][0]["message"].text(), &["wrong diff id"]);
    until_nothing_is_left(&job, &image, nodes());
    assert!(nodes().iter().all(|node| !has(node, &image) && !ctr(node, &["snapshots", "list"]).contains(&chain_id)));
}
