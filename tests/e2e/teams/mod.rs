//! What a team does for itself, as a user who has a role in one namespace, and the command line.

mod access;
mod alone;
mod commands;
mod pulling;
mod recipes;

use crate::support::tenant::*;
use crate::support::*;

/// Waits until a condition of the present generation is true, and returns it.
#[track_caller]
fn until_true(pull: &Object, kind: &str) -> Value {
    let holds = |it: &Value| {
        it.condition(kind)["status"] == "True"
            && it.condition(kind)["observedGeneration"] == it["metadata"]["generation"]
    };
    pull.until(kind, holds).condition(kind).clone()
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}
