//! What a configuration was written for, which decides what its missing fields mean. Pure.

use serde_json::Value;

use super::fields::{Fields, one_of};

const VERSIONS: [&str; 3] = ["eraser.sh/v1alpha1", "eraser.sh/v1alpha2", "eraser.sh/v1alpha3"];

/// The file's `apiVersion`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    V1Alpha1,
    V1Alpha2,
    #[default]
    V1Alpha3,
}

/// Where a configuration comes from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    pub version: Version,
    /// Whether it is the chart's `runtimeConfig`. Eraser's chart turns the collector and the scanner on by default,
    /// whereas in a file both are off by default.
    pub is_helm_values: bool,
}

impl Origin {
    pub fn read(root: &mut Fields<'_>, manager: &Fields<'_>, components: &Fields<'_>) -> Self {
        let is_helm_values = root.flag("fromHelmValues").unwrap_or(false);
        // Eraser 1.0 has no `apiVersion`, names the runtime by a string, and calls the remover `eraser`.
        let looks_like_1_0 = manager.peek("runtime").map_or(components.peek("eraser").is_some(), Value::is_string);
        let version = match root.text("apiVersion", |text| one_of(text, &VERSIONS)) {
            Some(text) if text == VERSIONS[0] => Version::V1Alpha1,
            Some(text) if text == VERSIONS[1] => Version::V1Alpha2,
            Some(_) => Version::V1Alpha3,
            None if looks_like_1_0 => Version::V1Alpha1,
            None => {
                if !is_helm_values && !root.has_errors() {
                    root.refuse("apiVersion", format!("it is missing: write {}", VERSIONS[2]));
                }
                Version::V1Alpha3
            }
        };
        Self { version, is_helm_values }
    }

    /// The minor number of the release of Eraser 1.x whose scanner the file was written for. The tag of the scanner's
    /// image tells exactly. Without one, it is the last release whose chart wrote this `apiVersion`.
    pub fn eraser_minor(self, scanner_tag: Option<&str>) -> u32 {
        let tagged = scanner_tag.and_then(|tag| tag.strip_prefix("v1.")?.split('.').next()?.parse().ok());
        tagged.unwrap_or(match self.version {
            Version::V1Alpha1 => 0,
            Version::V1Alpha2 => 2,
            Version::V1Alpha3 => 4,
        })
    }
}
