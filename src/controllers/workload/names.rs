//! The text from which the hash in a pod's name is made. Pure.
//!
//! A manager finds its predecessor's pods by name, so these formats must never change. `src/snapshots` pins them.

use std::collections::BTreeSet;

use crate::image::Reference;
use crate::kueue::Access;

/// What tells one of a workload's helpers or warmers from another.
pub fn pull_identity(node: &str, Access { account, secrets }: &Access, images: &BTreeSet<Reference>) -> String {
    let (account, secrets) = (quoted(account), listed(secrets.iter().map(|secret| quoted(secret))));
    let images = listed(images.iter().map(|image| format!("Reference({})", quoted(image.as_str()))));
    format!("{node} Access {{ account: {account}, secrets: [{secrets}] }} {{{images}}}")
}

/// What tells the placeholders for one node selector from those for another.
pub fn selector_identity(selector: &[(&str, &str)]) -> String {
    format!("[{}]", listed(selector.iter().map(|(key, value)| format!("({}, {})", quoted(key), quoted(value)))))
}

/// No name or label that a pod can have needs escaping.
fn quoted(text: &str) -> String {
    format!("\"{text}\"")
}

fn listed(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
