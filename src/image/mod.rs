//! Image references, patterns over them, and the text that others write about images, such as pull errors. Pure.

mod failure;
pub mod go_json;
mod pattern;
mod reference;

pub use failure::{PullFailure, RegistryFailure};
pub use pattern::{PATTERN_SYNTAX, Pattern, glob};
pub use reference::{
    Fingerprint, ID_SYNTAX, LONG_OFFICIAL_SYNTAX, Name, PATH_FITS_SYNTAX, REFERENCE_SYNTAX, Reference,
};

use serde::{Deserialize, Serialize};

/// The longest reference or pattern that is accepted anywhere.
pub const MAX_LENGTH: usize = 512;

/// Why some text is not an image reference or pattern.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("an image name is over {MAX_LENGTH} characters long")]
    TooLong,
    #[error("{0:?} is not an image reference: write [registry/]repository[:tag][@sha256:digest], in lower case")]
    Reference(String),
    #[error("{0:?} is not an image pattern: write a reference, in which * may stand for any text, or a whole image ID")]
    Pattern(String),
}

/// An image as a node's runtime lists it. It may lack tags, digests or both.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredImage {
    pub id: String,
    pub tags: Vec<String>,
    /// Each is `repository@sha256:…`.
    pub digests: Vec<String>,
    pub bytes: u64,
}

impl StoredImage {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tags.iter().chain(&self.digests).map(String::as_str)
    }

    pub fn bare_digests(&self) -> impl Iterator<Item = &str> {
        self.digests.iter().filter_map(|name| Some(name.split_once('@')?.1))
    }

    /// What to call it in a report: the same on every node that has the same names.
    pub fn title(&self) -> &str {
        self.tags.iter().min().or(self.digests.iter().min()).unwrap_or(&self.id)
    }
}
