//! Schemas that several resources share. They are where `kubectl apply` refuses bad input.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::{Duration, MAX_ENTRIES};
use crate::image::{
    ID_SYNTAX, LONG_OFFICIAL_SYNTAX, MAX_LENGTH, PATH_FITS_SYNTAX, PATTERN_SYNTAX, Pattern, REFERENCE_SYNTAX, Reference,
};

macro_rules! checked_string {
    ($type:ty, $length:expr, $(($rule:expr, $message:expr)),+) => {
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                let rules = [$(serde_json::json!({"rule": $rule, "message": $message})),+];
                json_schema!({"type": "string", "maxLength": $length, "x-kubernetes-validations": rules})
            }
        }
    };
}

checked_string!(
    Reference,
    MAX_LENGTH,
    (
        format!("self.matches(r'{REFERENCE_SYNTAX}')"),
        "not an image reference: write [registry/]repository[:tag][@sha256:digest], with the repository in lower case"
    ),
    (format!("!self.matches('{ID_SYNTAX}')"), "an image ID cannot be pulled: write repository@sha256:digest")
);

checked_string!(
    Pattern,
    MAX_LENGTH,
    (
        format!("self.matches(r'{PATTERN_SYNTAX}')"),
        "not an image pattern: write a reference, in which * may stand for any text, such as ghcr.io/acme/app:pr-*"
    ),
    (
        format!("!self.matches('{ID_SYNTAX}') || self.matches('^sha256:[a-f0-9]{{64}}$')"),
        "write an image ID in full: sha256: and 64 hex digits"
    )
);

checked_string!(
    Duration,
    32,
    (
        r"self.matches(r'^(0|([0-9]{1,6}(\.[0-9]{1,9})?(ns|us|ms|s|m|h))+)$') && duration(self) <= duration('100000h')",
        "not a duration: write it like 90s, 10m or 1h30m, up to 100000h (there is no unit for days)"
    )
);

/// Bounds the number of entries, and in a list of references the length of each repository.
pub fn bounded_list(schema: &mut Schema) {
    schema.insert("maxItems".into(), MAX_ENTRIES.into());
    if schema.get("items") == Some(Reference::json_schema(&mut SchemaGenerator::default()).as_value()) {
        bounded_repositories(schema);
    }
}

/// A list that has not changed passes, so that an object which was stored without this rule still takes a status.
/// Only a rule on the list can see the old value; a rule on its entries cannot.
fn bounded_repositories(schema: &mut Schema) {
    let fits = format!("image.matches(r'{PATH_FITS_SYNTAX}') && !image.matches(r'{LONG_OFFICIAL_SYNTAX}')");
    let rule = serde_json::json!({
        "rule": format!("oldSelf.hasValue() && oldSelf.value() == self || self.all(image, {fits})"),
        "optionalOldSelf": true,
        "message": "a repository name is over 255 characters long, which no runtime can pull",
    });
    push_rule(schema, rule);
}

pub fn with_rule(schema: &mut Schema, rule: &str, message: &str) {
    push_rule(schema, serde_json::json!({"rule": rule, "message": message}));
}

fn push_rule(schema: &mut Schema, rule: serde_json::Value) {
    let rules = schema.ensure_object().entry("x-kubernetes-validations").or_insert_with(|| serde_json::json!([]));
    if let Some(rules) = rules.as_array_mut() {
        rules.push(rule);
    }
}

pub fn at_least_a_second(schema: &mut Schema) {
    with_rule(schema, "!self.matches('^[0-9.a-z]+$') || duration(self) >= duration('1s')", "must be 1s or longer");
}

/// An empty list could mean no node or every node; on a job that deletes, neither is a safe guess.
pub fn some_nodes(schema: &mut Schema) {
    with_rule(
        schema,
        "size(self) > 0",
        "an empty list is refused: name at least one, or leave the field out for all nodes",
    );
}

pub fn opaque(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "x-kubernetes-map-type": "atomic"})
}
