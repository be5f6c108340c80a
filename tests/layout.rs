//! Rules about the tree itself.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex_lite::Regex;
use stowage::api::Reason;

const LAYERS: [&str; 19] = [
    "image",
    "api",
    "nodes",
    "protocol",
    "https",
    "settings",
    "protect",
    "pods",
    "share",
    "limits",
    "cluster",
    "tenants",
    "kueue",
    "eraser",
    "context",
    "controllers",
    "worker",
    "manager",
    "cli",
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
                ("worker", other) => matches!(other, "image" | "protocol" | "https" | "limits" | "worker"),
                ("cli", other) => matches!(other, "image" | "api" | "nodes" | "cli"),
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
    for page in files("docs")
        .into_iter()
        .chain(["README.md", "SECURITY.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(PathBuf::from))
    {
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

/// The modules of `folder` that the file at `path` imports, which may lie deeper. `mod` stands for the folder's own
/// `mod.rs`.
fn imports_from(folder: &Path, path: &Path) -> BTreeSet<String> {
    let text = std::fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let is_module = |name: &&str| folder.join(format!("{name}.rs")).exists() || folder.join(name).is_dir();
    let absolute = folder.to_str().unwrap().replace('/', "::").replacen("src", "crate", 1);
    let prefix = if path.parent() == Some(folder) { format!("(?:super|{absolute})") } else { absolute };
    let import = Regex::new(&format!(r"{prefix}::(?:(\w+)|\{{([^}}]*)\}})")).unwrap();
    let names = import.captures_iter(code).flat_map(|found| found.get(1).or(found.get(2)).unwrap().as_str().split(','));
    names.map(|name| Some(name.trim()).filter(is_module).unwrap_or("mod").to_owned()).collect()
}

#[test]
fn the_files_of_one_folder_import_each_other_in_no_circle() {
    let controllers = std::fs::read_dir("src/controllers").unwrap().map(|entry| entry.unwrap().path());
    let others = ["pods", "kueue", "share", "worker", "worker/containerd", "worker/fetch"];
    for folder in controllers.filter(|path| path.is_dir()).chain(others.map(|name| Path::new("src").join(name))) {
        let mut left = BTreeMap::<String, BTreeSet<String>>::new();
        for path in files(&folder) {
            let part = path.strip_prefix(&folder).unwrap().iter().next().unwrap().to_str().unwrap();
            let name = part.trim_end_matches(".rs");
            if name != "mod" && !path.iter().any(|part| part == "tests" || part == "tests.rs") {
                left.entry(name.to_owned()).or_default().extend(imports_from(&folder, &path));
            }
        }
        // `mod.rs` imports them all, so a file that imports it is in a circle and is never taken away.
        let mut taken = BTreeSet::new();
        while let Some(next) = left.iter().find_map(|(name, imports)| imports.is_subset(&taken).then(|| name.clone())) {
            left.remove(&next);
            taken.insert(next);
        }
        assert!(left.is_empty(), "{} has a circle among {left:?}", folder.display());
    }
}

#[test]
fn every_public_type_has_a_doc_comment() {
    let (declaration, mut missing) =
        (Regex::new(r"^pub(\([a-z]+\))? (struct|enum|trait|type) (\w+)").unwrap(), Vec::new());
    for path in files("src").into_iter().filter(|path| !path.iter().any(|part| part == "tests" || part == "tests.rs")) {
        let text = std::fs::read_to_string(&path).unwrap();
        // An item is set apart from the one before it by an empty line.
        for item in text.split("\n\n").filter(|item| !item.lines().any(|line| line.starts_with("///"))) {
            let names = item.lines().filter_map(|line| Some(declaration.captures(line)?[3].to_owned()));
            missing.extend(names.map(|name| format!("{}: {name}", path.display())));
        }
    }
    assert!(missing.is_empty(), "{missing:#?}");
}
