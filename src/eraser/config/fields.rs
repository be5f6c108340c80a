//! Reads a YAML document field by field, so that every mistake and every field that nobody read is known by its path.

use std::cell::RefCell;

use serde_json::{Map, Value};

use crate::api::text::clip;
use crate::eraser::trim;

/// What has been noticed while a configuration was read.
#[derive(Debug, Default)]
pub struct Remarks {
    pub errors: Vec<String>,
    pub unused: Vec<String>,
    pub incomplete: Vec<String>,
}

/// A mapping. A field that is wrong is noted and reads as absent; one that is left when this is dropped is unused.
pub struct Fields<'a> {
    path: String,
    members: Map<String, Value>,
    notes: &'a RefCell<Remarks>,
}

impl<'a> Fields<'a> {
    pub fn parse(path: &str, yaml: &str, notes: &'a RefCell<Remarks>) -> Self {
        let mut fields = Self { path: path.to_owned(), members: Map::new(), notes };
        let problem = match serde_saphyr::from_str(yaml.trim_start_matches('\u{feff}')) {
            _ if trim(yaml).is_empty() => return fields,
            Ok(Value::Null) => return fields,
            Ok(Value::Object(members)) => {
                fields.members = members;
                return fields;
            }
            Ok(other) => expected("a mapping", &other),
            Err(error) => format!("not YAML: {}", error.without_snippet()),
        };
        notes.borrow_mut().errors.push(if path.is_empty() { problem } else { format!("{path}: {problem}") });
        fields
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    pub fn refuse(&self, key: &str, problem: impl std::fmt::Display) {
        self.notes.borrow_mut().errors.push(format!("{}: {problem}", self.path_of(key)));
    }

    /// Whether anything in the whole document has been refused so far.
    pub fn has_errors(&self) -> bool {
        !self.notes.borrow().errors.is_empty()
    }

    pub fn note_unused(&self, key: &str) {
        self.notes.borrow_mut().unused.push(self.path_of(key));
    }

    /// Says what is assumed for a field that is left open, and how to settle it.
    pub fn note_incomplete(&self, key: &str, advice: &str) {
        self.notes.borrow_mut().incomplete.push(format!("{} {advice}", self.path_of(key)));
    }

    /// Looks at a field without reading it.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.members.get(self.spelling_of(key)?)
    }

    /// Eraser reads keys in any case, as Go does, so a working file may spell them so.
    fn spelling_of(&self, key: &str) -> Option<&String> {
        self.members.keys().rfind(|written| trim(written).eq_ignore_ascii_case(key))
    }

    pub fn value<T>(&mut self, key: &str, read: impl FnOnce(Value) -> Result<T, String>) -> Option<T> {
        let written = self.spelling_of(key)?.clone();
        let value = self.members.remove(&written).filter(|value| !value.is_null() && *value != "")?;
        read(value).inspect_err(|problem| self.refuse(key, problem)).ok()
    }

    pub fn section(&mut self, key: &str) -> Self {
        let members = self.value(key, |value| match value {
            Value::Object(members) => Ok(members),
            other => Err(expected("a mapping", &other)),
        });
        Self { path: self.path_of(key), members: members.unwrap_or_default(), notes: self.notes }
    }

    /// A YAML document inside a string.
    pub fn document(&mut self, key: &str) -> Self {
        let yaml = self.value(key, |value| match value {
            Value::String(yaml) => Ok(yaml),
            _ => Err(format!("it must be one string: write `{key}: |` above the indented lines")),
        });
        Self::parse(&self.path_of(key), &yaml.unwrap_or_default(), self.notes)
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        self.value(key, |value| value.as_bool().ok_or_else(|| expected("true or false, without quotes", &value)))
    }

    pub fn text<T>(&mut self, key: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.value(key, |value| Some(scalar(&value)?).filter(|text| !text.is_empty()).map(|it| read(&it)).transpose())?
    }

    /// Empty entries are left out.
    pub fn list<T>(&mut self, key: &str, read: impl Fn(&Value) -> Result<T, String>) -> Option<Vec<T>> {
        let items = self.value(key, |value| match value {
            Value::Array(items) => Ok(items),
            other => Err(expected("a list", &other)),
        })?;
        let written = items.iter().enumerate().filter(|(_, item)| scalar(item) != Ok(String::new()));
        let read = |(at, item)| read(item).inspect_err(|problem| self.refuse(&format!("{key}[{at}]"), problem)).ok();
        Some(written.filter_map(read).collect())
    }

    pub fn keys(&self) -> Vec<String> {
        self.members.keys().cloned().collect()
    }

    /// Takes a field by its exact name, even an empty one.
    pub fn take(&mut self, key: &str) -> Value {
        self.members.remove(key).unwrap_or_default()
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        self.members.iter().filter(|(_, value)| says_something(value)).for_each(|(key, _)| self.note_unused(key));
    }
}

fn says_something(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => items.iter().any(says_something),
        Value::Object(members) => members.values().any(says_something),
        _ => true,
    }
}

pub fn scalar(value: &Value) -> Result<String, String> {
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(trim(text).to_owned()),
        // 1.10 has become 1.1 by now.
        Value::Number(number) if number.is_f64() => Err(format!("{number} was read as a number: put it in quotes")),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(expected("a text", value)),
    }
}

pub fn expected(what: &str, found: &Value) -> String {
    format!("expected {what}, found {}", clip(&found.to_string(), 80))
}

pub fn one_of(text: &str, choices: &[&'static str]) -> Result<&'static str, String> {
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
    found.copied().ok_or_else(|| format!("{text:?} is not one of {}", choices.join(", ")))
}
