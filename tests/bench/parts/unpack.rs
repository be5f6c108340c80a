//! An image of real programs from a registry with no limit, where unpacking is the wait.

use std::cell::RefCell;
use std::os::unix::fs::PermissionsExt;

use super::late::{Pool, TAINT, Way};
use crate::figures::Goal::AtMost;
use crate::figures::{Page, alternate, rounds};
use crate::runtime::Runtimes;
use crate::support::*;
use crate::timing::{Until, pod_start_on, seconds, time_job};

const LEAST_BYTES: u64 = 1536 * MIB;

/// A layer for each folder of the cluster's own programs, and further ones of the same until there is enough.
fn programs() -> (String, String) {
    let name = reference("programs:1");
    let size = |folder: &str| run("du", &["-sb", folder]).split('\t').next().unwrap().parse::<u64>().unwrap();
    let folders =
        std::fs::read_dir(env("CLUSTER_TOOLS")).unwrap().map(|entry| entry.unwrap().path().display().to_string());
    let mut sources: Vec<_> =
        folders.map(|folder| (size(&folder), folder)).filter(|(bytes, _)| *bytes > 50 * MIB).collect();
    sources.sort_by(|a, b| a.1.cmp(&b.1));
    let (mut roots, mut bytes) = (Vec::new(), 0);
    for (size, folder) in sources.iter().cycle() {
        let root = tempfile::tempdir_in(env("CLUSTER_DIR")).unwrap();
        run("cp", &["-a", folder, &format!("{}/{}", root.path().display(), roots.len())]);
        std::fs::write(root.path().join("sleep"), busybox()).unwrap();
        std::fs::set_permissions(root.path().join("sleep"), PermissionsExt::from_mode(0o755)).unwrap();
        roots.push(root);
        bytes += size;
        if bytes >= LEAST_BYTES {
            break;
        }
    }
    let paths: Vec<_> = roots.iter().map(|root| root.path().to_str().unwrap()).collect();
    cluster(&["push", &name, &paths.join(":"), "/sleep", "2147483647"]);
    let runtime =
        node_object(node(1)).get()["status"]["nodeInfo"]["containerRuntimeVersion"].text().replace("://", " ");
    (name, format!("{} MiB of programs in {} layers, on {runtime}", bytes / MIB, roots.len()))
}

#[test]
fn one_node() {
    let (mut page, runtimes, (image, heading)) = (Page::new("unpack-one-node"), Runtimes::connect(), programs());
    let (images, first) = ([image], &nodes()[..1]);
    let job = |parallelism: u32| {
        let _values = helm_values(json!({"unpack": {"parallelism": parallelism}}));
        runtimes.wipe(&images);
        time_job(json!({"pull": images, "nodeNames": first}), 1).0
    };
    let floor = || {
        runtimes.wipe(&images);
        seconds(|| runtimes.pull_on(1, &images, 1)) + pod_start_on(first, &runtimes.resident, Until::ExitWithVolume)
    };
    let [floor, side_by_side, in_order] = alternate(rounds(), [&floor, &|| job(4), &|| job(1)]);
    runtimes.wipe(&images);
    page.table(&[&heading, "seconds"]);
    page.row("a pull through CRI, plus a pod start", &floor);
    page.row("a job on one node", &side_by_side);
    page.row("the same with `unpack.parallelism: 1`", &in_order);
    page.goals(&[
        ("the job over CRI", side_by_side.median() / floor.median(), AtMost(0.8)),
        ("the same in order", in_order.median() / floor.median(), AtMost(1.15)),
    ]);
}

#[test]
fn joining() {
    let (mut page, (image, heading)) = (Page::new("unpack-joining"), programs());
    let pool = Pool::of(SlowRegistry::open(None), image.clone());
    let policy = policy("programs", json!({"pull": [image], "nodeSelector": {"pool": "late"}, "startupTaint": TAINT}));
    let join = |way| pool.join(1, way, &policy, &RefCell::default());
    let [without, with] = alternate(rounds(), [&|| join(Way::WithoutStowage), &|| join(Way::Tainted)]);
    page.table(&[&heading, "seconds from Ready until a pod runs"]);
    page.row("a node joins, without Stowage", &without);
    page.row("a node joins two holders, with a startup taint", &with);
    page.goals(&[("with Stowage over without", with.median() / without.median(), AtMost(1.0))]);
}
