//! Patterns: references in which `*` stands for any text, and image IDs.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::reference::{ID, Syntax, check_length};
use super::{Malformed, Name, Reference, StoredImage};

/// [`super::REFERENCE_SYNTAX`] with `*` as one more letter.
pub const PATTERN_SYNTAX: &str = concat!(
    r"^(([a-zA-Z0-9*]+((\.|-+)[a-zA-Z0-9*]+)*|\[[a-fA-F0-9:]+\])(:[0-9*]+)?/)?",
    r"[a-z0-9*]+(([._/]|__|-+)[a-z0-9*]+)*",
    r"(:[\w*][\w.*-]{0,127})?",
    r"(@(sha256:[a-f0-9]{64}|sha384:[a-f0-9]{96}|sha512:[a-f0-9]{128}))?$",
);

static PATTERN: LazyLock<Syntax> = LazyLock::new(|| Syntax::new(PATTERN_SYNTAX));
static WHOLE_ID: LazyLock<Syntax> = LazyLock::new(|| Syntax::new("^sha256:[a-f0-9]{64}$"));

/// An entry of `remove` or `keep`: a reference that may have `*` in it, or an image ID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(Form);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Everything,
    /// An image ID or a manifest digest.
    Hash(String),
    Named {
        host: String,
        path: String,
        version: Version,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Version {
    Any,
    Tag(String),
    Digest(String),
}

impl Pattern {
    pub const EVERYTHING: Self = Self(Form::Everything);

    /// The one image that a reference names.
    pub fn literal(reference: &Reference) -> Self {
        Self::named(reference.name())
    }

    /// What a pod's or a runtime's text for an image names. `*` has no power here.
    pub fn exactly(text: &str) -> Option<Self> {
        if WHOLE_ID.accepts(text) {
            return Some(Self(Form::Hash(text.to_owned())));
        }
        text.parse().ok().map(|reference| Self::literal(&reference))
    }

    /// Every image of a reference's repository.
    pub fn repository(reference: &Reference) -> Self {
        Self::named(Name { tag: Some("*"), digest: None, ..reference.name() })
    }

    fn named(name: Name<'_>) -> Self {
        let version = match (name.digest, name.tag) {
            // A digest is the same content under any repository.
            (Some(digest), _) if WHOLE_ID.accepts(digest) => return Self(Form::Hash(digest.to_owned())),
            (Some(digest), _) => Version::Digest(digest.to_owned()),
            (None, Some(tag)) if tag.bytes().all(|byte| byte == b'*') => Version::Any,
            (None, Some(tag)) => Version::Tag(tag.to_owned()),
            (None, None) if name.path.ends_with('*') => Version::Any,
            (None, None) => Version::Tag("latest".to_owned()),
        };
        Self(Form::Named { host: canonical_host(&name), path: name.path, version })
    }

    pub fn has_wildcard(&self) -> bool {
        match &self.0 {
            Form::Named { version: Version::Any, .. } => true,
            Form::Named { version: Version::Tag(tag), .. } if tag.contains('*') => true,
            _ => !self.spells_out_repository(),
        }
    }

    /// Whether it can match images of one repository only, or one image by its hash.
    pub fn spells_out_repository(&self) -> bool {
        match &self.0 {
            Form::Everything => false,
            Form::Hash(_) => true,
            Form::Named { host, path, .. } => !host.contains('*') && !path.contains('*'),
        }
    }

    pub fn matches(&self, image: &StoredImage) -> bool {
        match &self.0 {
            Form::Everything => true,
            Form::Hash(hash) => image.id == *hash || image.bare_digests().any(|digest| digest == hash),
            Form::Named { host, path, version } => image.names().any(|text| {
                // Most names fail here, before anything is allocated.
                if !path.rsplit('/').next().is_some_and(|last| last.contains('*') || text.contains(last)) {
                    return false;
                }
                let name = Name::split(text);
                let version_fits = match version {
                    Version::Any => true,
                    Version::Tag(tag) => name.tag.is_some_and(|text| glob(tag, text)),
                    Version::Digest(digest) => name.digest == Some(digest),
                };
                version_fits
                    && glob(path, &name.path)
                    && glob(&host.to_ascii_lowercase(), &name.host.to_ascii_lowercase())
            }),
        }
    }
}

/// The host in lower case, unless that would name another repository: `Registry/app` and `DOCKER.IO/app` are neither
/// `docker.io/registry/app` nor `docker.io/library/app`.
fn canonical_host(name: &Name<'_>) -> String {
    let lower = name.host.to_ascii_lowercase();
    if lower == name.host {
        return lower;
    }
    let repository = format!("{lower}/{}", name.path);
    let is_same = Name::split(&repository).repository() == repository && !ID.accepts(&repository);
    if is_same { lower } else { name.host.to_owned() }
}

/// Whether `text` fits `pattern`, where `*` is any run of characters. Never backtracks.
pub fn glob(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    inner.is_some_and(|inner| middle.split('*').try_fold(inner, |text, part| Some(text.split_once(part)?.1)).is_some())
}

impl FromStr for Pattern {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        check_length(text.strip_suffix(":*").unwrap_or(text))?;
        match text {
            "*" => Ok(Self::EVERYTHING),
            _ if WHOLE_ID.accepts(text) => Ok(Self(Form::Hash(text.to_owned()))),
            _ if PATTERN.accepts(text) && !ID.accepts(text) => Ok(Self::named(Name::split(text))),
            _ => Err(Malformed::Pattern(text.to_owned())),
        }
    }
}

impl TryFrom<String> for Pattern {
    type Error = Malformed;

    fn try_from(text: String) -> Result<Self, Malformed> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Everything => f.write_str("*"),
            Form::Hash(hash) => f.write_str(hash),
            Form::Named { host, path, version: Version::Any } => write!(f, "{host}/{path}:*"),
            Form::Named { host, path, version: Version::Tag(tag) } => write!(f, "{host}/{path}:{tag}"),
            Form::Named { host, path, version: Version::Digest(digest) } => write!(f, "{host}/{path}@{digest}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::image::MAX_LENGTH;
    use crate::testing::{hash, seeded, stored};

    #[test]
    fn matches_by_the_documented_table() {
        let by_digest = format!("docker.io/acme/app@{}", hash(7));
        for (pattern, name, expected) in [
            ("nginx", "docker.io/library/nginx:latest", true),
            ("nginx", "docker.io/library/nginx:1", false),
            ("nginx", "ghcr.io/library/nginx:latest", false),
            ("acme/app:*", "docker.io/acme/app:1", true),
            ("acme/app:*", &by_digest, true),
            ("acme/app:*", "docker.io/acme/app-db:1", false),
            ("acme/app:pr-*", "docker.io/acme/app:pr-12", true),
            ("acme/app:pr-*", "docker.io/acme/app:1", false),
            ("acme/app:pr-*", &by_digest, false),
            ("ghcr.io/acme/*", "ghcr.io/acme/team/app:1", true),
            ("ghcr.io/acme/*", "ghcr.io/acme2/app:1", false),
            ("*.example.com/app:*", "eu.example.com/app:1", true),
            ("*.example.com/app:*", "evil.io/x.example.com/app:1", false),
            ("*/app:1", "a.io/app:1", true),
            ("*/app:1", "a.io/team/app:1", false),
            ("*/*:dev", "a.io:5000/team/app:dev", true),
            ("docker.io/*", "docker.io/acme/app:1", true),
            ("GHCR.io/app", "ghcr.io/app:latest", true),
            ("DOCKER.IO/x", "DOCKER.IO/x:latest", true),
            ("DOCKER.IO/x", "docker.io/library/x:latest", false),
            ("Registry/x", "Registry/x:latest", true),
            ("Registry/x", "docker.io/registry/x:latest", false),
            ("host:5000/a:*", "host:5000/b:1", false),
            (&hash(7), &by_digest, true),
            (&hash(1), "a.io/app:1", true),
            (&by_digest, &by_digest, true),
            (&by_digest, &format!("mirror.io/app@{}", hash(7)), true),
            (&by_digest, "docker.io/acme/app:1", false),
        ] {
            assert_eq!(pattern.parse::<Pattern>().unwrap().matches(&stored(1, &[name])), expected, "{pattern} {name}");
        }
    }

    #[test]
    fn only_a_star_or_the_id_reaches_a_nameless_image() {
        let image = stored(1, &[]);
        assert!(Pattern::EVERYTHING.matches(&image));
        assert!(!"*/*".parse::<Pattern>().unwrap().matches(&image));
    }

    #[test]
    fn refuses_malformed_patterns() {
        for text in ["", "a b", "App:*", "a:**:b", "sha256:abc", "sha256:*", "a@sha256:*", "a/", "a?", &"a".repeat(64)]
        {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_tenants_star_is_not_a_pattern() {
        assert_eq!(Pattern::exactly("*"), None);
        assert_eq!(Pattern::exactly("acme/app:*"), None);
    }

    fn read_back<T: Serialize + serde::de::DeserializeOwned>(value: &T) -> Result<T, String> {
        serde_json::from_value(serde_json::to_value(value).unwrap()).map_err(|error| error.to_string())
    }

    /// Names at the edges of the syntax: odd hosts, and lengths around the limit.
    fn awkward_name() -> impl Strategy<Value = String> {
        let host = concat!(
            r"|((index\.|INDEX\.)?(docker|DOCKER)\.io|localhost|LOCALHOST|SHA256:5|\[[aA:1]{1,3}\](:5)?",
            r"|[aA*]{1,2}([._:-][aA1*])?)/",
        );
        let version = r"(:latest|:[1A*]{1,2})?(@sha256:a{64}|@sha512:a{128})?";
        let length = prop::option::of(MAX_LENGTH - 20..MAX_LENGTH + 28);
        (host, r"(library/|a/|docker\.io/)?", r"[a*]|sha256|a{64}", version, length).prop_map(
            |(host, folder, last, version, length)| {
                let used = host.len() + folder.len() + last.len() + version.len();
                let padding = "g".repeat(length.map_or(0, |length| length - used));
                format!("{host}{folder}{padding}{last}{version}")
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]

        #[test]
        fn whatever_is_accepted_is_read_back_as_the_same(text in awkward_name()) {
            let mut patterns: Vec<_> = text.parse().ok().into_iter().chain(Pattern::exactly(&text)).collect();
            if let Ok(reference) = text.parse::<Reference>() {
                prop_assert_eq!(read_back(&reference), Ok(reference.clone()));
                prop_assert_eq!(reference.as_written(), &text);
                prop_assert!(Pattern::literal(&reference).matches(&stored(1, &[reference.as_str()])));
                patterns.push(Pattern::repository(&reference));
            }
            for pattern in patterns {
                prop_assert_eq!(read_back(&pattern), Ok(pattern));
            }
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn glob_agrees_with_a_regular_expression(pattern in "[ab*]{0,8}", text in "[ab]{0,10}") {
            let regex = regex_lite::Regex::new(&format!("^{}$", pattern.replace('*', ".*"))).unwrap();
            prop_assert_eq!(glob(&pattern, &text), regex.is_match(&text));
        }

        #[test]
        fn a_pattern_means_the_same_when_read_back(text in r"(docker\.io/|A\.io:5/|\*/)?[ab*]{1,3}(/[ab*]{1,3})?(:[1*]{1,2})?") {
            let pattern: Pattern = text.parse().unwrap();
            prop_assert_eq!(pattern.to_string().parse::<Pattern>().unwrap(), pattern);
        }

        #[test]
        fn any_text_is_parsed_or_refused(text in r"[a-cA*:/@._\[\] é-]{0,12}|\PC{0,600}") {
            if let Ok(reference) = text.parse::<Reference>() {
                prop_assert!(text.parse::<Pattern>().unwrap().matches(&stored(1, &[reference.as_str()])));
                prop_assert_eq!(reference.as_str().parse::<Reference>().unwrap(), reference);
            }
        }
    }
}
