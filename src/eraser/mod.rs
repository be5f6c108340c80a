//! Eraser's formats, turned into our types. Nothing outside this module reads them.

pub mod config;
pub mod exclusions;
mod installed;
pub mod otlp;
pub mod runs;

pub use installed::{ActiveConfig, Eraser, EraserState, STATE_ROLE, state_name};

use std::collections::BTreeMap;

use base64::Engine;
use serde::Deserialize;

use crate::api::Meta;

/// A ConfigMap as the caches hold it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigMap {
    pub metadata: Meta,
    pub data: BTreeMap<String, String>,
    /// Where `kubectl create configmap` puts a file that is not UTF-8.
    binary_data: BTreeMap<String, String>,
}

impl ConfigMap {
    /// The files that a pod would see.
    fn files(&self) -> impl Iterator<Item = (&str, Result<String, String>)> {
        let decode = |encoded: &String| {
            let bytes = base64::engine::general_purpose::STANDARD.decode(encoded).ok();
            bytes.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or("it is not UTF-8: save it as UTF-8".to_owned())
        };
        let binary = self.binary_data.iter().map(move |(key, encoded)| (key.as_str(), decode(encoded)));
        self.data.iter().map(|(key, text)| (key.as_str(), Ok(text.clone()))).chain(binary)
    }
}

/// Without what editors and pasting leave around a text: spaces, line ends, a byte-order mark, zero-width spaces.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
}
