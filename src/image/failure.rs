//! Why a pull failed. Runtimes and the kubelet give only text.
//!
//! A pull fails only when every mirror and the registry itself have failed, and the text may quote any of them:
//!
//! - CRI-O lists its mirrors' errors apart from the registry's, so the registry's own answer is always known.
//! - containerd reports one error. Up to 1.7 it is the first that is not a 404. From 2.0 an HTTP error status outranks
//!   a 404, which outranks a network error or a refusal to authorize. A request to another host than the image names
//!   has `ns=` in its URL, but not every error quotes a URL.
//!
//! So two of containerd's answers are taken at their word, although a mirror may have given them. One is a refusal of
//! credentials, which reads the same from a mirror as from a registry that `server` in `hosts.toml` renames. The other
//! is `not found`, which from 2.0 may be a mirror's 404 while the registry is down or wants credentials.

/// What a failed pull says about the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullFailure {
    Missing,
    Denied,
    NoPlatform,
    NoSpace,
    /// The registry itself, and not a mirror of it, answered 429.
    Throttled,
    /// An outage, or anything else that may pass.
    Other,
}

/// The first row with a match wins. Local and network faults lead, since they borrow the registry's words.
const SIGNS: &[(PullFailure, &[&str])] = &[
    (PullFailure::NoSpace, &["no space left", "disk quota exceeded"]),
    (PullFailure::NoPlatform, &["no match for platform", "no matching manifest", "no image found in"]),
    (PullFailure::Other, &["dial tcp", "proxyconnect", "failed to do request", "the registry is unavailable"]),
    (PullFailure::Throttled, &["too many requests", "toomanyrequests", "statuscode: 429"]),
    // The node's store, its configuration, or its policy.
    (PullFailure::Other, &["content digest", "snapshot", "failed to extract", "executable file"]),
    (PullFailure::Other, &["no resolve hosts", "no pull hosts", "short-name", "short name mode"]),
    (PullFailure::Other, &["signature validation failed", "source image rejected"]),
    // CRI-O has not asked for the image yet, or quotes the page of a server that is down.
    (PullFailure::Other, &["pinging container registry", "statuscode: 5"]),
    (PullFailure::Denied, &["unauthorized", "forbidden", "access denied", "denied:", "authorization failed"]),
    (PullFailure::Denied, &["no basic auth credentials", "authentication required", "insufficient_scope"]),
    (PullFailure::Denied, &["requested access to the resource is denied", "unable to retrieve auth token"]),
    (PullFailure::Denied, &["statuscode: 401", "statuscode: 403"]),
    // A 404 from a token server is not about the image. For a blob, containerd reports the first host's 404.
    (PullFailure::Other, &["failed to authorize", "requesting bearer token", "could not fetch content"]),
    (PullFailure::Missing, &["not found", "manifest unknown", "name unknown", "statuscode: 404"]),
    (PullFailure::Missing, &["was deleted or has expired", "repository name not known to registry"]),
    (PullFailure::Missing, &["invalid reference format", "name must not be more than"]),
];

impl PullFailure {
    /// Reads an error of containerd, CRI-O or the kubelet.
    pub fn classify(message: &str) -> Self {
        let words = without_names(&without_crio_fallbacks(message));
        let row = SIGNS.iter().find(|(_, signs)| signs.iter().any(|sign| words.contains(sign)));
        let is_from_containerd_mirror = message.contains("?ns=") || message.contains("&ns=");
        match row.map_or(Self::Other, |(failure, _)| *failure) {
            Self::Denied if words.contains("401 unauthorized") => Self::Denied,
            Self::Missing | Self::Denied | Self::Throttled if is_from_containerd_mirror => Self::Other,
            failure => failure,
        }
    }

    /// Whether the error is a 429, from the registry or from a mirror that stands in for it.
    pub fn is_rate_limit(message: &str) -> bool {
        Self::classify(&message.replace("ns=", "")) == Self::Throttled
    }
}

/// How a registry, or a mirror that stands in for it, has failed a pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegistryFailure {
    /// It cannot be reached, or has answered 5xx or 429.
    Outage,
    /// It has answered 404.
    Missing,
    /// It has answered 401 or 403.
    Refusal,
}

const OUTAGE_SIGNS: [&str; 12] = [
    "dial tcp",
    "proxyconnect",
    "failed to do request",
    "connection reset",
    "unexpected eof",
    "the registry is unavailable",
    "too many requests",
    "toomanyrequests",
    "internal server error",
    "bad gateway",
    "service unavailable",
    "gateway timeout",
];

impl RegistryFailure {
    /// `None` for a fault of the node's own, and for any error that is not known. A refusal outranks all else.
    pub fn classify(message: &str) -> Option<Self> {
        let words = without_names(&without_crio_fallbacks(message));
        let says = |signs: &[&str]| signs.iter().any(|sign| words.contains(sign));
        let has_5xx = message.split(": ").any(|it| matches!(it.as_bytes(), [b'5', b'0'..=b'9', b'0'..=b'9', b' ', ..]));
        if SIGNS.iter().any(|(failure, signs)| *failure == PullFailure::Denied && says(signs)) {
            return Some(Self::Refusal);
        }
        match PullFailure::classify(&message.replace("ns=", "")) {
            PullFailure::Missing => Some(Self::Missing),
            PullFailure::Throttled | PullFailure::Other if has_5xx || says(&OUTAGE_SIGNS) => Some(Self::Outage),
            _ => None,
        }
    }
}

/// Leaves out what CRI-O's mirrors said, and its second try of the name as an OCI artifact.
fn without_crio_fallbacks(message: &str) -> String {
    let message = message.split_once("; artifact err: ").map_or(message, |(image_error, _)| image_error);
    let mut parts = message.split("(Mirrors also failed: ");
    let start = parts.next().unwrap_or_default();
    let registry_answers = parts.filter_map(|part| part.rsplit_once("]): ")).map(|(_mirrors, answer)| answer);
    [start].into_iter().chain(registry_answers).collect()
}

/// Blanks names, tags, URLs and paths, which are the user's text: an image called `unauthorized` proves nothing.
fn without_names(message: &str) -> String {
    let mut text = String::new();
    for word in message.to_lowercase().split_whitespace() {
        let is_tag = text.ends_with("reading manifest ") || text.ends_with(": tag ");
        text.push_str(if is_tag || word.contains(['/', '"']) { "_" } else { word });
        text.push(' ');
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::PullFailure::{self, *};

    fn check<const N: usize>(prefix: &str, table: [(&str, PullFailure); N]) {
        for (message, expected) in table {
            assert_eq!(PullFailure::classify(&format!("{prefix}{message}")), expected, "{message}");
        }
    }

    #[test]
    fn reads_containerds_errors() {
        let table = [
            (r#"failed to resolve reference "a.io/b:1": a.io/b:1: not found"#, Missing),
            (r#"failed to resolve reference "a.io/unauthorized:1": a.io/unauthorized:1: not found"#, Missing),
            ("failed to resolve image: a.io/b:1: not found", Missing),
            ("pull access denied, repository does not exist or may require authorization", Denied),
            ("authorization failed: no basic auth credentials", Denied),
            ("unexpected status from HEAD request to https://a.io/v2/b/manifests/1: 401 Unauthorized", Denied),
            ("unexpected status from HEAD request to https://a.io/v2/b/manifests/1: 403 Forbidden", Denied),
            ("pulling from host a.io failed with status code [manifests 1]: 403 Forbidden", Denied),
            ("failed to authorize: failed to fetch anonymous token: unexpected status: 403 Forbidden", Denied),
            ("failed to authorize: failed to fetch anonymous token: unexpected status: 404 Not Found", Other),
            ("failed to authorize: failed to fetch anonymous token: unexpected status: 503 Service Unavailable", Other),
            ("unexpected status from HEAD request to https://a.io/v2/b/manifests/1: 429 Too Many Requests", Throttled),
            ("429 Too Many Requests - Server message: denied: rate limit", Throttled),
            ("no match for platform in manifest: not found", NoPlatform),
            ("write /var/lib/containerd/x: no space left on device", NoSpace),
            (r#"Head "https://a.io/v2/forbidden/manifests/1": dial tcp 10.0.0.1:443: connection refused"#, Other),
            // An HTTP proxy that refuses the connection.
            (r#"failed to do request: Head "https://a.io/v2/b/manifests/1": Forbidden"#, Other),
            ("content digest sha256:1: not found", Other),
            ("parent snapshot sha256:1 does not exist: not found", Other),
            ("failed to extract layer sha256:1: mount callback failed: permission denied: unknown", Other),
            ("no resolve hosts: not found", Other),
            ("failed to parse image reference: repository name must not be more than 255 characters", Missing),
        ];
        check(r#"failed to pull and unpack image "a.io/b:1": "#, table);
    }

    #[test]
    fn what_a_mirror_of_containerd_answered_proves_nothing() {
        let statuses = [
            ("403 Forbidden", Other),
            ("403 Forbidden\ndenied: requested access to the resource is denied", Other),
            ("404 Not Found", Other),
            ("429 Too Many Requests", Other),
            ("500 Internal Server Error - Server message: unknown: upstream says unauthorized", Other),
            ("502 Bad Gateway - Server message: manifest unknown", Other),
            // A registry that is reached under another name refuses a password in just these words.
            ("401 Unauthorized", Denied),
        ];
        check("unexpected status from HEAD request to http://m.io/v2/b/manifests/1?ns=a.io: ", statuses);
        let blobs = [
            ("content at http://m.io/v2/b/blobs/sha256:1?ns=a.io not found: not found", Other),
            ("could not fetch content descriptor sha256:1 (application/x) from remote: not found", Other),
        ];
        check("failed to copy: httpReadSeeker: failed open: ", blobs);
    }

    #[test]
    fn only_a_registrys_own_failure_is_one_and_a_refusal_outranks_the_others() {
        use super::RegistryFailure::{self, Missing, Outage, Refusal};
        let status =
            |status| format!("unexpected status from HEAD request to http://m.io/v2/b/manifests/1?ns=a.io: {status}");
        for (message, expected) in [
            (status("503 Service Unavailable"), Some(Outage)),
            (status("522 <none>"), Some(Outage)),
            (status("429 Too Many Requests"), Some(Outage)),
            (status("404 Not Found"), Some(Missing)),
            (status("403 Forbidden"), Some(Refusal)),
            (status("401 Unauthorized"), Some(Refusal)),
            (status("500 Internal Server Error - Server message: upstream says unauthorized"), Some(Refusal)),
            (status("400 Bad Request"), None),
            (r#"Head "https://a.io/v2/forbidden/manifests/1": dial tcp: connection refused"#.to_owned(), Some(Outage)),
            (r#"failed to do request: Head "https://a.io/v2/b/manifests/1": Forbidden"#.to_owned(), Some(Refusal)),
            ("a.io/b:1: not found".to_owned(), Some(Missing)),
            ("no match for platform in manifest: not found".to_owned(), None),
            ("image verifier bindir blocked pull of a.io/b:1 for reason: not signed".to_owned(), None),
            ("failed to extract layer sha256:1: invalid tar header".to_owned(), None),
            ("write /var/lib/containerd/x: no space left on device".to_owned(), None),
        ] {
            assert_eq!(RegistryFailure::classify(&message), expected, "{message}");
        }
    }

    #[test]
    fn reads_crios_errors() {
        let table = [
            ("reading manifest 1 in a.io/b: manifest unknown", Missing),
            ("reading manifest 1.0-SNAPSHOT in a.io/b: manifest unknown", Missing),
            ("reading manifest forbidden in a.io/b: name unknown: repository not found", Missing),
            ("reading manifest 1 in a.io/b: repository name not known to registry", Missing),
            (
                "reading manifest 1 in a.io/b: unknown: Tag snapshot was deleted or has expired. To pull, revive",
                Missing,
            ),
            (r#"reading manifest 1 in a.io/b: StatusCode: 404, "<html>""#, Missing),
            ("reading manifest 1 in a.io/b: requested access to the resource is denied", Denied),
            ("reading manifest 1 in a.io/b: unauthorized: access to the requested resource is not authorized", Denied),
            ("reading manifest 1 in a.io/b: authentication required", Denied),
            (r#"reading manifest 1 in a.io/b: StatusCode: 403, """#, Denied),
            ("unable to retrieve auth token: invalid username/password: unknown: bad login", Denied),
            ("Requesting bearer token: invalid status code from registry 403 (Forbidden)", Denied),
            ("Requesting bearer token: invalid status code from registry 404 (Not Found)", Other),
            ("reading manifest 1 in a.io/b: toomanyrequests: You have reached your pull rate limit", Throttled),
            ("too many requests to registry", Throttled),
            ("reading manifest 1 in a.io/b: received unexpected HTTP status: 503 Service Unavailable", Other),
            ("pinging container registry a.io: received unexpected HTTP status: 404 Not Found", Other),
            (r#"no image found in image index for architecture "amd64", variant "", OS "linux""#, NoPlatform),
            ("Source image rejected: A signature was required, but no signature exists", Other),
            (r#"short-name "b:1" did not resolve to an alias and no unqualified-search registries are defined"#, Other),
            ("short name mode is enforcing, but image name forbidden:1 returns ambiguous list", Other),
            ("pull image err: manifest unknown; artifact err: get manifest: dial tcp: i/o timeout", Missing),
        ];
        check("initializing source docker://a.io/b:1: ", table);
    }

    #[test]
    fn reads_the_kubelets_errors() {
        let table = [
            (r#"Back-off pulling image "forbidden""#, Other),
            (
                r#"Back-off pulling image "b": ErrImagePull: rpc error: code = NotFound desc = a.io/b: not found"#,
                Missing,
            ),
            ("image pull failed for forbidden because the registry is unavailable", Other),
            ("image pull failed for b because the signature validation failed: signature not found", Other),
            ("Unable to retrieve some image pull secrets (a); attempting to pull the image may not succeed.", Other),
            ("pull QPS exceeded", Other),
        ];
        check("", table);
    }

    const CRIO_ANSWERS: [(&str, PullFailure); 5] = [
        ("reading manifest 1 in a.io/b: manifest unknown", Missing),
        ("reading manifest 1 in a.io/b: requested access to the resource is denied", Denied),
        ("too many requests to registry", Throttled),
        ("pinging container registry a.io: dial tcp [::1]:443: connect: connection refused", Other),
        ("received unexpected HTTP status: 500 Internal Server Error", Other),
    ];

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn whatever_crios_mirrors_say_the_registrys_answer_counts(
            mirrors in prop::collection::vec(prop::sample::select(&CRIO_ANSWERS[..]), 1..4),
            (answer, expected) in prop::sample::select(&CRIO_ANSWERS[..]),
        ) {
            let mirrors: Vec<_> = mirrors.iter().map(|(error, _)| format!("[m.io/b:1: {error}]")).collect();
            let cut_short = format!("initializing source: (Mirrors also failed: {}", mirrors.join("\n"));
            prop_assert_eq!(PullFailure::classify(&format!("{cut_short}): a.io/b:1: {answer}")), expected);
            prop_assert_eq!(PullFailure::classify(&cut_short), Other);
        }
    }
}
