//! Why a pull failed. Runtimes and the kubelet give only text.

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
    (PullFailure::NoSpace, &["no space left"]),
    (PullFailure::NoPlatform, &["no match for platform", "no matching manifest", "no image found in"]),
    (PullFailure::Other, &["dial tcp", "proxyconnect", "too many requests", "toomanyrequests", "content digest"]),
    (PullFailure::Denied, &["unauthorized", "forbidden", "access denied", "denied:", "authorization failed"]),
    (PullFailure::Denied, &["no basic auth credentials", "authentication required", "insufficient_scope"]),
    (PullFailure::Other, &["snapshot", "failed to extract", "executable file"]),
    (PullFailure::Missing, &["not found", "manifest unknown", "name unknown"]),
    (PullFailure::Missing, &["invalid reference format", "name must not be more than"]),
];

impl PullFailure {
    pub fn classify(message: &str) -> Self {
        // Names, URLs and paths are the user's text: an image called `unauthorized` proves nothing.
        let words: Vec<_> = message.split_whitespace().filter(|word| !word.contains(['/', '"'])).collect();
        let text = words.join(" ").to_lowercase();
        SIGNS.iter().find(|(_, signs)| signs.iter().any(|sign| text.contains(sign))).map_or(Self::Other, |row| row.0)
    }
}

#[cfg(test)]
mod tests {
    use super::PullFailure::{self, *};

    #[test]
    fn tells_a_bad_image_from_a_bad_day() {
        for (message, expected) in [
            (r#"failed to resolve reference "a.io/b:1": a.io/b:1: not found"#, Missing),
            ("reading manifest 1 in a.io/b: manifest unknown", Missing),
            (r#"failed to resolve reference "a.io/unauthorized:1": a.io/unauthorized:1: not found"#, Missing),
            ("pull access denied, repository does not exist or may require authorization", Denied),
            ("unexpected status from HEAD request to https://a.io/v2/b/manifests/1: 401 Unauthorized", Denied),
            ("failed to authorize: failed to fetch anonymous token: unexpected status: 403 Forbidden", Denied),
            ("failed to authorize: failed to fetch anonymous token: unexpected status: 503 Service Unavailable", Other),
            ("no match for platform in manifest: not found", NoPlatform),
            ("write /var/lib/containerd/x: no space left on device", NoSpace),
            (r#"Head "https://a.io/v2/forbidden/manifests/1": dial tcp 10.0.0.1:443: connection refused"#, Other),
            ("429 Too Many Requests - Server message: denied: rate limit", Other),
            ("content digest sha256:1: not found", Other),
            ("parent snapshot sha256:1 does not exist: not found", Other),
            (r#"Back-off pulling image "forbidden""#, Other),
            ("failed to parse image reference: repository name must not be more than 255 characters", Missing),
            ("pull QPS exceeded", Other),
        ] {
            assert_eq!(PullFailure::classify(message), expected, "{message}");
        }
    }
}
