//! Rules about the tree itself.
#![cfg(test)]

use std::path::{Path, PathBuf};

use regex_lite::Regex;
use stowage::api::Reason;

const LAYERS: [&str; 14] = [
    "image",
    "api",
    "nodes",
    "protocol",
    "settings",
    "protect",
    "pods",
    "limits",
    "cluster",
    "kueue",
    "eraser",
    "controllers",
    "worker",
    "manager",
];

fn files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn a_module_imports_only_from_those_above_it() {
    let import = Regex::new(r"crate::(\w+)(?:::(\w+))?").unwrap();
    for path in files("src").into_iter().filter(|path| !path.iter().any(|part| part == "tests" || part == "tests.rs")) {
        let parts: Vec<_> = path.iter().map(|part| part.to_str().unwrap().trim_end_matches(".rs")).collect();
        let Some(own) = LAYERS.iter().position(|layer| *layer == parts[1]) else { continue };
        let text = std::fs::read_to_string(&path).unwrap();
        for found in import.captures_iter(text.split("#[cfg(test)]\nmod tests {").next().unwrap()) {
            let is_allowed = match (parts[1], &found[1]) {
                ("worker", other) => matches!(other, "image" | "protocol" | "limits" | "worker"),
                ("controllers", "controllers") => found[2] == *parts[2],
                (_, other) => LAYERS[..=own].contains(&other),
            };
            assert!(is_allowed, "{} imports {}", path.display(), &found[0]);
        }
    }
}

#[test]
fn every_reason_is_explained() {
    let page = std::fs::read_to_string("docs/troubleshooting.md").unwrap();
    let missing: Vec<_> = Reason::ALL.iter().filter(|reason| !page.contains(&format!("`{reason}`"))).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn every_link_in_the_docs_leads_somewhere() {
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap();
    for page in files("docs").into_iter().chain([PathBuf::from("README.md")]) {
        for found in link.captures_iter(&std::fs::read_to_string(&page).unwrap()) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            assert!(target.exists(), "{} links to {}", page.display(), &found[0]);
            if let Some(anchor) = found.get(2) {
                let slug = |heading: &str| {
                    heading
                        .trim_start_matches('#')
                        .trim()
                        .to_lowercase()
                        .replace(' ', "-")
                        .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
                };
                let text = std::fs::read_to_string(&target).unwrap();
                assert!(
                    text.lines().any(|line| line.starts_with('#') && slug(line) == anchor.as_str()),
                    "{} links to {}",
                    page.display(),
                    &found[0]
                );
            }
        }
    }
}
