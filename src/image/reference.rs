//! References, completed the way the kubelet completes them.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::str::FromStr;
use std::sync::LazyLock;

use regex_lite::Regex;
use serde::{Deserialize, Serialize, Serializer};

use super::{MAX_LENGTH, Malformed};

/// The CRDs check this same expression, so the API server and the code cannot disagree.
pub const REFERENCE_SYNTAX: &str = concat!(
    r"^(([a-zA-Z0-9]+((\.|-+)[a-zA-Z0-9]+)*|\[[a-fA-F0-9:]+\])(:[0-9]+)?/)?",
    r"[a-z0-9]+(([._/]|__|-+)[a-z0-9]+)*",
    r"(:\w[\w.-]{0,127})?",
    r"(@(sha256:[a-f0-9]{64}|sha384:[a-f0-9]{96}|sha512:[a-f0-9]{128}))?$",
);

/// Text that was meant as an image ID, which no registry can serve.
pub const ID_SYNTAX: &str = "^(sha256:|[a-f0-9]{64}$)";

/// A reference whose repository path has at most 255 characters, which is as many as any runtime takes.
pub const PATH_FITS_SYNTAX: &str = r"^(([^/]*[.:A-Z\[][^/]*|localhost)/)?[^:@]{0,255}([:@][^/]*)?$";
/// A Docker Hub name that passes that limit only once `library/` is put before it.
pub const LONG_OFFICIAL_SYNTAX: &str = r"^((index\.)?docker\.io/)?[^/:@]{248,}([:@][^/]*)?$";

pub(super) const DOCKER_HUB: &str = "docker.io";

/// A regular expression that the CRDs use too.
pub(super) struct Syntax(Option<Regex>);

impl Syntax {
    pub(super) fn new(expression: &str) -> Self {
        Self(Regex::new(expression).ok())
    }

    pub(super) fn accepts(&self, text: &str) -> bool {
        self.0.as_ref().is_some_and(|regex| regex.is_match(text))
    }
}

static REFERENCE: LazyLock<Syntax> = LazyLock::new(|| Syntax::new(REFERENCE_SYNTAX));
pub(super) static ID: LazyLock<Syntax> = LazyLock::new(|| Syntax::new(ID_SYNTAX));

/// What completion adds does not count, so that a completed name can be read back.
pub(super) fn check_length(text: &str) -> Result<(), Malformed> {
    let text = text.strip_prefix("docker.io/").map_or(text, |path| path.strip_prefix("library/").unwrap_or(path));
    let text = text.strip_suffix(":latest").unwrap_or(text);
    if text.len() > MAX_LENGTH { Err(Malformed::TooLong) } else { Ok(()) }
}

/// The parts of a name, with the registry filled in. Nothing is checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name<'a> {
    pub host: &'a str,
    pub path: String,
    pub tag: Option<&'a str>,
    pub digest: Option<&'a str>,
}

impl<'a> Name<'a> {
    pub fn split(text: &'a str) -> Self {
        let (text, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) = match text.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (text, None),
        };
        // A bracket cannot be part of a path, so `[a]` is a host, although no runtime will find it.
        let is_host = |first: &str| {
            first.contains(['.', ':', '[']) || matches!(first, "localhost" | "*") || first.contains(char::is_uppercase)
        };
        let (host, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => (DOCKER_HUB, path),
            Some((first, path)) if is_host(first) => (first, path),
            _ => (DOCKER_HUB, name),
        };
        // `docker.io/*` means the whole registry, not its official images alone.
        let official = host == DOCKER_HUB && !path.contains('/') && !name.ends_with("/*");
        let path = if official { format!("library/{path}") } else { path.to_owned() };
        Self { host, path, tag, digest }
    }

    pub fn repository(&self) -> String {
        format!("{}/{}", self.host, self.path)
    }

    /// For caches. Two repositories that have one in common cost a pod that has nothing to serve. Never stored.
    pub fn short_hash_of_repository(&self) -> u32 {
        Fingerprint::of(&self.repository()).0 as u32
    }

    /// The repository as containerd records it on what it has downloaded, which is without the registry's port.
    pub fn source(&self) -> String {
        let without_port = self.host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
        let host = without_port.map_or(self.host, |(host, _)| host);
        format!("{}/{}", host.trim_matches(['[', ']']), self.path)
    }

    /// The name that a runtime lists once this is pulled: a digest wins over a tag.
    fn listed(&self) -> String {
        match self.digest {
            Some(digest) => format!("{}/{}@{digest}", self.host, self.path),
            None => format!("{}/{}:{}", self.host, self.path, self.tag.unwrap_or("latest")),
        }
    }
}

/// Stands for a name in caches, where the names of every node's images would be too large. Never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(name: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(Name::split(name).listed().as_bytes());
        Self(hasher.finish())
    }
}

/// A well-formed reference. It is compared, shown and serialized in its complete form.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Reference {
    complete: Box<str>,
    /// `None` if it was written in its complete form.
    written: Option<Box<str>>,
}

impl Reference {
    /// The complete form, with a registry and a tag or digest.
    pub fn as_str(&self) -> &str {
        &self.complete
    }

    /// The name to give a runtime or a kubelet: CRI-O looks a short name up in registries of its own choice.
    pub fn as_written(&self) -> &str {
        self.written.as_deref().unwrap_or(&self.complete)
    }

    /// For `#[serde(serialize_with)]` on a field that passes the name on to a node.
    pub fn serialize_as_written<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_written())
    }

    /// The same reference, as if it had been written in its complete form.
    pub fn completed(&self) -> Self {
        Self { complete: self.complete.clone(), written: None }
    }

    /// [`Self::serialize_as_written`] for a list.
    pub fn serialize_all_as_written<S: Serializer>(references: &[Self], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(references.iter().map(Self::as_written))
    }

    pub fn name(&self) -> Name<'_> {
        Name::split(&self.complete)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.complete)
    }

    /// Whether it may stand for another image tomorrow, since it has no digest.
    pub fn can_move(&self) -> bool {
        !self.complete.contains('@')
    }

    /// The name of its repository's image that has this digest.
    pub fn at_digest(&self, digest: &str) -> String {
        format!("{}@{digest}", self.name().repository())
    }

    /// Whether a pod would ask the registry every time, given no `imagePullPolicy`.
    pub fn is_latest(&self) -> bool {
        self.name().tag == Some("latest")
    }
}

impl FromStr for Reference {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        check_length(text)?;
        if !REFERENCE.accepts(text) || ID.accepts(text) {
            return Err(Malformed::Reference(text.to_owned()));
        }
        let name = Name::split(text);
        let complete = match (name.tag, name.digest) {
            (Some(tag), Some(digest)) => format!("{}:{tag}@{digest}", name.repository()),
            _ => name.listed(),
        };
        let written = (complete != text).then(|| text.into());
        Ok(Self { complete: complete.into(), written })
    }
}

impl TryFrom<String> for Reference {
    type Error = Malformed;

    fn try_from(text: String) -> Result<Self, Malformed> {
        text.parse()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.complete)
    }
}

/// Names of stored objects are hashed from this text, so it must never change.
impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reference").field(&self.complete).finish()
    }
}

impl Serialize for Reference {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.complete)
    }
}

impl PartialEq for Reference {
    fn eq(&self, other: &Self) -> bool {
        self.complete == other.complete
    }
}

impl Eq for Reference {}

impl Ord for Reference {
    fn cmp(&self, other: &Self) -> Ordering {
        self.complete.cmp(&other.complete)
    }
}

impl PartialOrd for Reference {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn completes_as_the_kubelet_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (written, complete) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("nginx:1.27", "docker.io/library/nginx:1.27"),
            ("acme/app", "docker.io/acme/app:latest"),
            ("docker.io/nginx", "docker.io/library/nginx:latest"),
            ("index.docker.io/acme/app:1", "docker.io/acme/app:1"),
            // Only the lower-case spelling is Docker Hub, and a capital letter makes a host of any first part.
            ("DOCKER.IO/x", "DOCKER.IO/x:latest"),
            ("Registry/x", "Registry/x:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("registry:5000/a/b__c/d--e:V_1", "registry:5000/a/b__c/d--e:V_1"),
            ("[::1]:5000/app", "[::1]:5000/app:latest"),
            (&format!("app@{digest}"), &format!("docker.io/library/app@{digest}")),
            (&format!("a.io/app:1@{digest}"), &format!("a.io/app:1@{digest}")),
        ] {
            assert_eq!(written.parse::<Reference>().unwrap().as_str(), complete);
        }
    }

    #[test]
    fn refuses_what_no_registry_could_serve() {
        let id = "a".repeat(64);
        for text in
            ["", " a", "a\n", "App", "acme/App", "a//b", "a:", "a:-1", "a:*", "https://a.io/b", "a@sha256:1", &id]
        {
            assert_eq!(text.parse::<Reference>(), Err(Malformed::Reference(text.to_owned())));
        }
        assert!(format!("sha256:{id}").parse::<Reference>().is_err());
        assert_eq!("a".repeat(513).parse::<Reference>(), Err(Malformed::TooLong));
    }

    #[test]
    fn the_longest_reference_survives_being_completed_and_read_back() {
        let reference: Reference = "g".repeat(MAX_LENGTH).parse().unwrap();
        let json = serde_json::to_string(&reference).unwrap();
        assert_eq!(serde_json::from_str::<Reference>(&json).unwrap(), reference);
    }

    #[test]
    fn the_written_name_shows_only_where_it_is_asked_for() {
        let [short, complete] =
            ["nginx", "docker.io/library/nginx:latest"].map(|text| text.parse::<Reference>().unwrap());
        assert_eq!((short.as_written(), complete.as_written()), ("nginx", complete.as_str()));
        assert_eq!((&short, short.cmp(&complete)), (&complete, Ordering::Equal));
        assert_eq!(format!("{short:?}"), r#"Reference("docker.io/library/nginx:latest")"#);
        assert_eq!(serde_json::to_value(&short).unwrap(), complete.to_string());

        let one = Reference::serialize_as_written(&short, serde_json::value::Serializer).unwrap();
        let all = Reference::serialize_all_as_written(&[short], serde_json::value::Serializer).unwrap();
        assert_eq!(all, serde_json::json!([one]));
        assert_eq!(serde_json::from_value::<Reference>(one).unwrap().as_written(), "nginx");
    }

    #[test]
    fn the_length_rule_measures_the_completed_path() {
        let (fits, long_official) = (Syntax::new(PATH_FITS_SYNTAX), Syntax::new(LONG_OFFICIAL_SYNTAX));
        let digest = format!(":1@sha256:{}", "a".repeat(64));
        for start in ["", "acme/", "docker.io/", "index.docker.io/", "a.io/", "a:5/b/", "localhost/", "A/", "[::1]/"] {
            for (length, end) in (246..258).flat_map(|length| ["", ":1", &digest].map(|end| (length, end))) {
                let text = format!("{start}{}{end}", "g".repeat(length));
                let path = text.parse::<Reference>().unwrap().name().path;
                assert_eq!(fits.accepts(&text) && !long_official.accepts(&text), path.len() <= 255, "{text}");
            }
        }
    }

    #[test]
    fn a_digest_outranks_a_tag_in_a_fingerprint() {
        let digest = format!("sha256:{}", "a".repeat(64));
        assert_eq!(Fingerprint::of(&format!("app:1@{digest}")), Fingerprint::of(&format!("docker.io/app@{digest}")));
        assert_ne!(Fingerprint::of("app:1"), Fingerprint::of("app:2"));
    }
}
