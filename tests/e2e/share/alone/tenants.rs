//! One team's private layers, and another team that knows their digests. The owner's helper is held in its download,
//! which would keep all other tests' helpers off that node.

use super::*;
use crate::local_only;
use crate::support::crafted::{Compression, layer, push, tar};
use crate::support::tenant::Tenant;

#[test]
fn a_team_that_names_anothers_image_or_layer_brings_no_byte_of_it_to_any_node() {
    local_only!();
    let _values = helm_values(json!({"share": {"minSize": "4Mi"}}));
    let (owner, thief) = (Tenant::new("share-owner"), Tenant::new("share-thief"));
    let secret = layer(&tar("head -c 8M /dev/urandom >weights", &[]), Compression::Gzip);
    let forged = push(&reference("share/thief:1"), std::slice::from_ref(&secret));
    crafted::copy_to_private(&forged, "share/owner:1");
    crafted::withdraw(&forged, &secret);
    // Under this name, the kubelets have no password for that registry.
    let registry = SlowRegistry::cloud(RATE);
    let host = registry.host.replace("-cloud", "");
    let login = [format!("--docker-server={host}"), format!("--docker-password={PASSWORD}")];
    owner
        .kubectl(&["create", "secret", "docker-registry", "own", "--docker-username=tester", &login[0], &login[1]])
        .unwrap();
    let private = format!("{host}/share/owner:1");

    registry.trickle_after(3 * MIB);
    let selector = json!({"kubernetes.io/hostname": node(2)});
    let own = owner
        .pull("app", json!({"images": [private], "imagePullSecrets": [{"name": "own"}], "nodeSelector": selector}));
    registry.until_trickling();
    let others = [node(1), node(3)];
    let assert_none_has_it = || {
        for node in others {
            let active = ctr(node, &["content", "active"]);
            let mut downloads = active.lines().filter(|line| line.contains(&secret.digest()));
            assert!(downloads.all(|line| line.split_whitespace().nth(1) == Some("0B")), "{active}");
            assert_eq!(blobs_on(node, &[secret.digest()]), [""; 0]);
            assert!(!ctr(node, &["snapshots", "list"]).lines().any(|line| line.starts_with(&secret.diff_id)));
        }
    };
    let steal = |name: &str, image: &str| {
        let pull = thief.pull(name, json!({"images": [image]}));
        pull.until("it to be refused", |pull| {
            assert_none_has_it();
            pull.condition("Stalled")["status"] == "True"
        });
        assert_none_has_it();
        pull
    };
    let _during = [steal("name-during", &private), steal("layer-during", &forged)];
    registry.go_on();
    until_true(&own, "Ready");
    let _after = steal("layer-after", &forged);
}
