//! Files that are generated from the types. `make crds` rewrites them; otherwise a difference fails the test.
#![cfg(test)]

use std::fmt::Write;

use serde_json::Value;
use stowage::api::crd;

fn check(path: &str, expected: &str) {
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(path, expected).unwrap();
    }
    assert!(std::fs::read_to_string(path).is_ok_and(|text| text == expected), "{path} is out of date: run `make crds`");
}

fn check_crd(folder: &str, crd: &Value) {
    let yaml = crd::to_yaml(crd).unwrap();
    assert_eq!(&serde_saphyr::from_str::<Value>(&yaml).unwrap(), crd);
    check(&format!("{folder}/{}.yaml", crd["metadata"]["name"].as_str().unwrap()), &yaml);
}

#[test]
fn the_crds_match_the_types() {
    for folder in ["crds", "config/helm/stowage/definitions"] {
        crd::ours().iter().for_each(|crd| check_crd(folder, crd));
        let files = std::fs::read_dir(folder).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_file());
        assert_eq!(files.count(), crd::ours().len(), "{folder} has a file of no CRD");
    }
    check_crd("crds/kueue", &crd::admission_check());
}

/// A row for each field. Every field must have a description, since that is what `kubectl explain` prints.
fn rows(page: &mut String, path: &str, schema: &Value) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        let (item, brackets) = if field["type"] == "array" { (&field["items"], "[]") } else { (field, "") };
        let choices = item["enum"]
            .as_array()
            .map(|all| all.iter().map(|it| format!("`{}`", it.as_str().unwrap())).collect::<Vec<_>>());
        let kind = choices.map_or(item["type"].as_str().unwrap().to_owned(), |choices| choices.join(", "));
        let kind = if brackets.is_empty() { kind } else { format!("list of {kind}") };
        let default = field.get("default").map_or(String::new(), |value| format!("`{value}`"));
        let meaning = field["description"].as_str().unwrap_or_else(|| panic!("{path} has no description"));
        writeln!(page, "| `{path}` | {kind} | {default} | {meaning} |").unwrap();
        if name != "conditions" && name != "nodeSelectorTerms" {
            rows(page, &format!("{path}{brackets}"), item);
        }
    }
}

#[test]
fn the_reference_matches_the_crds() {
    let mut page =
        "# API reference\n\nGenerated from the CRDs by `make crds`. An ImagePull is namespaced, and every other kind is\ncluster-scoped.\n".to_owned();
    for crd in crd::ours() {
        let (spec, text) = (&crd["spec"], |value: &Value| value.as_str().unwrap().to_owned());
        let (version, schema) = (&spec["versions"][0], &spec["versions"][0]["schema"]["openAPIV3Schema"]);
        let (kind, group, about) = (text(&spec["names"]["kind"]), text(&spec["group"]), text(&schema["description"]));
        writeln!(page, "\n## {kind}\n\n`{group}/{}`. {about}\n", text(&version["name"])).unwrap();
        page += "| field | type | default | meaning |\n|---|---|---|---|\n";
        ["spec", "status"].into_iter().for_each(|part| rows(&mut page, part, &schema["properties"][part]));
    }
    check("docs/api.md", &page);
}

/// The ways in which `ours` refuses what `theirs` accepts.
fn stricter(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    let required = |schema: &Value| schema["required"].as_array().cloned().unwrap_or_default();
    let bounds = ["type", "enum", "pattern", "minimum", "maximum", "maxLength", "maxItems"];
    let mut found: Vec<_> =
        bounds.iter().filter(|key| ours[key] != theirs[key]).map(|key| format!("{path}: {key}")).collect();
    found.extend(
        required(ours)
            .iter()
            .filter(|field| !required(theirs).contains(field))
            .map(|field| format!("{path}: requires {field}")),
    );
    for (name, field) in theirs["properties"].as_object().into_iter().flatten().filter(|field| field.0 != "conditions")
    {
        found.extend(stricter(&format!("{path}.{name}"), &ours["properties"][name], field));
    }
    if theirs["items"].is_object() {
        found.extend(stricter(&format!("{path}[]"), &ours["items"], &theirs["items"]));
    }
    found
}

#[test]
#[ignore = "needs STOWAGE_UPSTREAM: see docs/testing.md"]
fn our_crds_accept_what_the_originals_do() {
    let (folder, ours) = (std::env::var("STOWAGE_UPSTREAM").unwrap(), crd::ours());
    for (ours, file) in [
        (&ours[0], "eraser/eraser.sh_imagejobs.yaml"),
        (&ours[1], "eraser/eraser.sh_imagelists.yaml"),
        (&crd::admission_check(), "kueue-0.12.3/kueue.x-k8s.io_admissionchecks.yaml"),
    ] {
        let theirs: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(format!("{folder}/{file}")).unwrap()).unwrap();
        for (index, theirs) in theirs["spec"]["versions"].as_array().unwrap().iter().enumerate() {
            let ours = &ours["spec"]["versions"][index];
            for key in ["name", "served", "storage", "deprecationWarning", "subresources"] {
                assert_eq!(ours[key], theirs[key], "{file}: {key}");
            }
            assert_eq!(
                stricter(file, &ours["schema"]["openAPIV3Schema"], &theirs["schema"]["openAPIV3Schema"]),
                [""; 0]
            );
        }
    }
}
