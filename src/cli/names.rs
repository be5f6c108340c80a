//! Names in arguments. Each is checked before it is put in a request, where a wrong one would fail for another reason.

use crate::image::{Malformed, Reference};

/// A value that a script has read from a file may end in a carriage return.
pub fn image(text: &str) -> Result<Reference, Malformed> {
    text.trim().parse()
}

/// The name of an object, which is a DNS subdomain.
pub fn object(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.len() <= 253 && name.split('.').all(is_dns_word) {
        Ok(name.to_owned())
    } else {
        Err("a name has up to 253 lower-case letters, digits, dashes and dots, with a letter or a digit at each end")
    }
}

/// As in kubectl, an empty namespace stands for that of the context.
pub fn namespace(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.is_empty() || name.len() <= 63 && is_dns_word(name) {
        Ok(name.to_owned())
    } else {
        Err("a namespace has up to 63 lower-case letters, digits and dashes, with a letter or a digit at each end")
    }
}

/// `kubectl get nodes -o name` writes `node/NAME`.
pub fn node(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        Some(("no" | "node" | "nodes", name)) => object(name),
        _ => object(text),
    }
}

/// An argument of the form `KIND/NAME`.
pub struct KindAndName {
    /// In lower case, and without the group that `kubectl get -o name` adds.
    pub kind: String,
    pub name: String,
}

impl KindAndName {
    /// `usage` is the error for a text that has no slash.
    pub fn parse(text: &str, usage: &'static str) -> Result<Self, &'static str> {
        let (resource, name) = text.trim().split_once('/').ok_or(usage)?;
        let kind = resource.split_once('.').map_or(resource, |(kind, _)| kind);
        Ok(Self { kind: kind.to_lowercase(), name: object(name)? })
    }
}

/// The key of a label or of a taint.
pub fn key(text: &str) -> Result<String, String> {
    let is_valid = match text.split_once('/') {
        Some((prefix, name)) => object(prefix).is_ok_and(|checked| checked == prefix) && is_label_word(name),
        None => is_label_word(text),
    };
    if is_valid { Ok(text.to_owned()) } else { Err(format!("{text:?} is not a key such as pool or acme.io/pool")) }
}

/// The value of a label or of a taint, which may be empty.
pub fn value(text: &str) -> Result<String, String> {
    if text.is_empty() || is_label_word(text) {
        Ok(text.to_owned())
    } else {
        Err(format!("{text:?} is not a value of up to 63 letters, digits, dashes, underscores and dots"))
    }
}

fn is_dns_word(word: &str) -> bool {
    has_plain_ends(word) && word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

fn is_label_word(word: &str) -> bool {
    word.len() <= 63 && has_plain_ends(word) && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn has_plain_ends(word: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    word.starts_with(is_plain) && word.ends_with(is_plain)
}
