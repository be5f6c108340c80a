//! The manifests in the docs, and the guides as a reader would follow them.

use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::support::*;

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

/// The language and the text of each code block of a page.
fn blocks(page: &Path) -> Vec<(String, String)> {
    let (text, fence) = (std::fs::read_to_string(page).unwrap(), Regex::new(r"(?ms)^```(\w*)\n(.*?)^```$").unwrap());
    fence.captures_iter(&text).map(|found| (found[1].to_owned(), found[2].to_owned())).collect()
}

#[test]
fn the_api_server_accepts_every_manifest_in_the_docs_and_the_samples() {
    // This installs Kueue's CRDs.
    stand_in::version();
    let pages = [files("docs", "md"), files("docs/guides", "md"), vec!["README.md".into()]].concat();
    let in_docs = pages.iter().flat_map(|page| blocks(page).into_iter().map(move |(_, text)| (page.clone(), text)));
    let samples =
        files("config/samples", "yaml").into_iter().map(|it| (it.clone(), std::fs::read_to_string(it).unwrap()));
    let manifests: Vec<_> =
        in_docs.chain(samples).filter(|(_, text)| text.lines().any(|it| it.starts_with("kind: "))).collect();
    assert!(manifests.len() > 20);
    let knows_image_volumes = attempt("kubectl", &["explain", "pod.spec.volumes.image"], "").is_ok();
    for (path, text) in manifests.into_iter().filter(|(_, text)| knows_image_volumes || !text.contains("reference: ")) {
        // The stand-in serves one version of Kueue's API.
        let text = text.replace("namespace: shop", "namespace: default").replace(stand_in::BETA1, stand_in::version());
        let reply = attempt("kubectl", &["apply", "--dry-run=server", "--validate=strict", "-f", "-"], &text);
        assert!(reply.is_ok(), "{}: {reply:?}", path.display());
    }
}

mod alone {
    use super::*;
    use crate::support::tenant::STOWAGE;
    use crate::{local_only, skip_unless};

    /// A line of a guide's output. Ages, sizes and what `…` stands for may differ, and so may the spacing.
    fn pattern(line: &str) -> Regex {
        let amount = Regex::new(r"^[\d.]+(s|m|Ki|Mi|Gi)\b").unwrap();
        let word = |word| {
            if amount.is_match(word) { r"\S+".to_owned() } else { regex_lite::escape(word).replace('…', ".*") }
        };
        Regex::new(&line.split_whitespace().map(word).collect::<Vec<_>>().join(r"\s+")).unwrap()
    }

    /// Runs a command of a `console` block, and checks what it prints. One that only reads is repeated until it holds.
    fn run_as_written(folder: &Path, command: &str, expected: &[&str]) {
        let own_image = manager_pods()[0]["spec"]["containers"][0]["image"].text().to_owned();
        let variables = [
            format!("PATH={}:{}", STOWAGE.strip_suffix("/stowage").unwrap(), env("PATH")),
            format!("STOWAGE_IMAGE={own_image}"),
            format!("TOKEN={PASSWORD}"),
            "USERNAME=tester".to_owned(),
            "CHART=config/helm/stowage".to_owned(),
        ];
        let shell = ["-C", folder.to_str().unwrap()].into_iter().chain(variables.iter().map(String::as_str));
        let arguments: Vec<_> = shell.chain(["bash", "-c", command]).collect();
        let must_fail = expected.iter().any(|line| line.starts_with("stowage: ") || line.starts_with("Error: "));
        let look = || {
            let reply = attempt("env", &arguments, "");
            let (Ok(text) | Err(text)) = &reply;
            let holds = reply.is_err() == must_fail && expected.iter().all(|line| pattern(line).is_match(text));
            if holds {
                Ok(text.clone())
            } else {
                Err(format!("$ {command}\n{reply:?}\nand the guide says {expected:#?}"))
            }
        };
        let only_reads = [" get ", " where ", " images"].iter().any(|verb| command.contains(verb));
        println!(
            "$ {command}\n{}",
            if only_reads { until("the output", look) } else { look().unwrap_or_else(|it| panic!("{it}")) }
        );
    }

    /// Follows a guide, on the cluster that docs/guides/README.md describes. A `yaml` block that begins with a
    /// file's name is saved as that file.
    fn follow(guide: &str) {
        local_only!();
        let _values = helm_values(json!({}));
        let shop = create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}));
        let _labels = [2, 3].map(|number| label(node(number), "pool", "gpu"));
        let _objects = undo(move || {
            kubectl(&["delete", "nodeimagepolicies,imagejobs", "--all"]);
            shop.delete("Background");
            shop.until_gone();
        });
        let [web, ..] = ["web:1", "web:1.1", "web:2", "web:3", "trainer:2.4", "server:1"]
            .map(|it| sample_at(&format!("ghcr.io/acme/{it}"), 0));
        kubectl(&["-n", "shop", "create", "deployment", "web", "--replicas=2", "--image", &web]);
        kubectl(&["-n", "shop", "rollout", "status", "deployment/web"]);

        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(std::fs::canonicalize("config").unwrap(), folder.path().join("config")).unwrap();
        let mut commands = 0;
        for (language, text) in blocks(Path::new(&format!("docs/guides/{guide}.md"))) {
            if let Some(name) =
                text.lines().next().and_then(|line| line.strip_prefix("# ")).filter(|_| language == "yaml")
            {
                std::fs::write(folder.path().join(name), &text).unwrap();
            }
            for step in
                format!("\n{}", text.replace("\\\n", "")).split("\n$ ").skip(1).filter(|_| language == "console")
            {
                let lines: Vec<_> = step.lines().collect();
                run_as_written(folder.path(), lines[0], &lines[1..]);
                commands += 1;
            }
        }
        assert!(commands > 0);
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn rollout() {
        follow("rollout");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn autoscaler() {
        follow("autoscaler");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn outage() {
        follow("outage");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn clean() {
        local_only!();
        complete("leftovers", json!({"pull": [sample_at("ghcr.io/acme/web:pr-17", 0)]}));
        follow("clean");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn large_images() {
        local_only!();
        layered("ghcr.io/acme/llm:1", &[Layer::of(256); 1]);
        image_of("ghcr.io/acme/weights:1", &[("model.bin", b"0.25 0.75")], &[]);
        follow("large-images");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn gpu_queue() {
        skip_unless!(stand_in::is_real(), "it needs a real Kueue");
        let gpus = |count: Value| json!({"status": {"capacity": {"nvidia.com/gpu": count}, "allocatable": {"nvidia.com/gpu": count}}});
        let set = move |count: Value| {
            [2, 3].map(|number| node_object(node(number)).try_patch("/status", &gpus(count.clone())).unwrap())
        };
        let _gpus = (set(json!("1")), undo(move || drop(set(Value::Null))));
        follow("kueue");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn private_registries() {
        local_only!();
        for name in ["api:1", "base:1"] {
            sample_at(&format!("registry.example.com/acme/{name}"), 0);
        }
        follow("private-registries");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn moving() {
        follow("moving");
    }

    #[test]
    #[ignore = "slow: make test-guides"]
    fn platforms() {
        follow("platforms");
    }
}
