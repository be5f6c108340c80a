//! Decoding of fields that a tenant writes, so that one odd or huge field does not hide the rest of its object.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{DeserializeOwned, Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::api::text;

/// A field, or why it cannot be decoded. Decoding it fails only on text that is not JSON.
pub struct Lenient<T>(Result<T, String>);

impl<T: Default> Lenient<T> {
    /// The value, or else its default, with the cause left in `problem` unless that holds an earlier one.
    pub fn or_note(self, field: &str, problem: &mut Option<String>) -> T {
        self.0.unwrap_or_else(|cause| {
            problem.get_or_insert_with(|| format!("{field}{cause}"));
            T::default()
        })
    }

    pub fn or_default(self) -> T {
        self.0.unwrap_or_default()
    }
}

impl<T: DeserializeOwned> Lenient<T> {
    pub fn decode<'de>(deserializer: impl Deserializer<'de>) -> Self {
        Self(serde_path_to_error::deserialize(deserializer).map_err(|error| {
            let path = match error.path().to_string() {
                root if root == "." => String::new(),
                indexed if indexed.starts_with('[') => indexed,
                named => format!(".{named}"),
            };
            // Both the path and the cause may quote the tenant's text.
            format!("{}: {}", text::clip(&path, 250), text::clip(&error.inner().to_string(), 250))
        }))
    }
}

impl<T: Default> Default for Lenient<T> {
    fn default() -> Self {
        Self(Ok(T::default()))
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self::decode(&mut serde_json::Deserializer::from_str(json.get())))
    }
}

/// Decodes a list, and stops with an error as soon as it has over `LIMIT` entries. Three bytes of JSON can decode into
/// a hundred, so a check afterwards would come too late.
pub fn at_most<'de, const LIMIT: usize, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    struct List<T> {
        limit: usize,
        entry: PhantomData<T>,
    }

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
            let mut list = Vec::new();
            while let Some(entry) = entries.next_element()? {
                if list.len() == self.limit {
                    return Err(A::Error::custom(format!("it has too many entries, and the limit is {}", self.limit)));
                }
                list.push(entry);
            }
            Ok(list)
        }
    }

    deserializer.deserialize_seq(List { limit: LIMIT, entry: PhantomData })
}

/// The start of `words`, unchanged if it is within the limit.
pub fn truncated(mut words: String, limit: usize) -> String {
    words.truncate(words.floor_char_boundary(limit));
    words.shrink_to_fit();
    words
}
