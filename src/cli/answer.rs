//! What `stowage why` and `stowage doctor` say about one thing.

use serde::Serialize;

/// One thing that is so, with what to do about it, if anything.
#[derive(Debug, PartialEq, Serialize)]
pub struct Answer {
    pub cause: String,
    pub next: Option<String>,
}

impl Answer {
    pub fn fact(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), next: None }
    }

    pub fn with_next(cause: impl Into<String>, next: impl Into<String>) -> Self {
        Self { cause: cause.into(), next: Some(next.into()) }
    }
}
